//! Faults on command.

use super::{Fault, Faults, Sim};
use crate::driver::Signal;
use crate::driver::sim::Strike;
use std::time::Duration;

/// # Faults
impl Sim {
    /// Chooses what goes wrong by itself from now on. A fault that has begun runs its course, except for the
    /// long ones of [`Faults::harsh`].
    pub fn set_faults(&mut self, faults: Faults) {
        self.world.borrow_mut().set_faults(faults);
    }

    /// Makes `fault` strike now, and end after `length`. With [`Duration::MAX`] it never ends.
    #[track_caller]
    pub fn inject(&mut self, fault: Fault<'_>, length: Duration) {
        let strike = Strike::new(self.elapsed(), length, fault);
        self.world.borrow_mut().strike(&strike);
        self.act();
    }

    /// Makes these faults strike, in place of those that [`Faults`] has at intervals. [`explore`](super::explore) prints
    /// such a call. Make it first, before the hosts are added. The run panics at a fault whose host is not there by then.
    ///
    /// Each fault comes with its time and its length, in milliseconds. A `variation` other than 0 gives the seed's
    /// other choices, such as latencies, other values. The script is skipped while the test has turned its timed faults
    /// off.
    pub fn script(&mut self, variation: u64, faults: &[(u64, u64, Fault<'_>)]) {
        let time = |millis| if millis == u64::MAX { Duration::MAX } else { Duration::from_millis(millis) };
        let strikes = faults.iter().map(|&(at, length, fault)| Strike::new(time(at), time(length), fault));
        self.world.borrow_mut().set_script(variation, strikes);
    }

    /// Gives the packets from one host to another faults of their own, or with `None` those of the whole network again.
    /// The way back keeps its own.
    ///
    /// Only the faults of a link count: latency, bandwidth, refusals, lost segments, and those of datagrams.
    #[track_caller]
    pub fn set_link_faults(&mut self, from: &str, to: &str, faults: Option<Faults>) {
        let from = self.index(from);
        let to = self.index(to);
        self.world.borrow_mut().set_link_faults(from, to, faults);
    }

    /// Like [`partition`](Self::partition), for the packets from one host to another alone.
    #[track_caller]
    pub fn partition_one_way(&mut self, from: &str, to: &str) {
        let from = self.index(from);
        let to = self.index(to);
        self.world.borrow_mut().cut(&[from], &[to], false);
    }

    /// Stops all packets between two hosts. TCP keeps trying for 15 minutes, or 127 s if it is connecting.
    #[track_caller]
    pub fn partition(&mut self, one: &str, other: &str) {
        let one = self.index(one);
        let other = self.index(other);
        self.world.borrow_mut().cut(&[one], &[other], true);
    }

    /// Ends a [partition](Self::partition), in both directions.
    #[track_caller]
    pub fn heal(&mut self, one: &str, other: &str) {
        let one = self.index(one);
        let other = self.index(other);
        self.world.borrow_mut().heal(one, other);
    }

    /// Cuts the host's power. Its handlers are dropped with no callback, and its peers are told nothing. Its disk
    /// loses or tears what was not synced.
    #[track_caller]
    pub fn crash(&mut self, host: &str) {
        let host = self.index(host);
        self.world.borrow_mut().cancel_restart(host);
        self.node(host).crash();
    }

    /// Boots the host on a new loop, first killing its program if it has one. What is sent to its old sockets is reset.
    #[track_caller]
    pub fn restart(&mut self, host: &str) {
        self.node_named(host).start();
    }

    /// Sends the host's program a signal. If no handler watches it, it kills the program, whose sockets are then closed.
    /// Only [`Signal::WindowChange`] does nothing by default.
    #[track_caller]
    pub fn signal(&mut self, host: &str, signal: Signal) {
        let host = self.index(host);
        let is_watched = self.world.borrow_mut().signal(host, signal);
        if !is_watched && signal != Signal::WindowChange {
            self.node(host).kill();
        }
    }

    /// Resets each of the host's connections, at both ends.
    #[track_caller]
    pub fn reset_connections(&mut self, host: &str) {
        let host = self.index(host);
        let mut world = self.world.borrow_mut();
        for socket in world.connections_of(host) {
            world.reset(socket);
        }
    }

    /// Whether the host refuses new connections although it listens.
    #[track_caller]
    pub fn refuse_connections(&mut self, host: &str, refuses: bool) {
        let host = self.index(host);
        self.world.borrow_mut().hosts[host].refuses = refuses;
    }

    /// The host's program can open no socket while it has `most` [open](Self::descriptors). As on a real system, it
    /// stops accepting a little earlier if that is 8 or more.
    #[track_caller]
    pub fn limit_descriptors(&mut self, host: &str, most: usize) {
        let host = self.index(host);
        self.world.borrow_mut().hosts[host].descriptor_limit = most;
    }
}
