//! What each fault does, and how it ends.

use super::event_queue::SimEvent;
use super::socket::Role;
use super::strike::{Effect, Strike};
use super::world::{SimAction, TESTER, World};
use super::{HostIndex, SocketId};
use crate::driver::time::Skew;
use std::time::Duration;

pub(super) enum Recovery {
    Of(Effect, HostIndex),
    /// Of the cuts with this number.
    Heal(u64),
    Restart(HostIndex),
    /// Of the seeded fault at this place, which the test may cut short.
    Long(usize, Box<Recovery>),
}

impl Recovery {
    fn is_of_program_on(&self, host: HostIndex) -> bool {
        match self {
            Self::Of(Effect::NoDescriptors | Effect::Pause, its) => *its == host,
            Self::Long(_, end) => end.is_of_program_on(host),
            _ => false,
        }
    }
}

impl World {
    #[track_caller]
    pub fn index(&self, host: &str) -> HostIndex {
        let Some(index) = self.host_named(host) else {
            let names: Vec<_> = self.hosts.iter().map(|host| &host.name).collect();
            panic!("the simulation has no host called {host:?}, only {names:?}");
        };
        index
    }

    // A closure would hide the caller.
    #[track_caller]
    fn indices(&self, hosts: &[String]) -> Vec<HostIndex> {
        let mut indices = Vec::new();
        for host in hosts {
            indices.push(self.index(host));
        }
        indices
    }

    #[track_caller]
    pub fn strike(&mut self, strike: &Strike) {
        let (hosts, others) = (self.indices(&strike.hosts), self.indices(&strike.others));
        self.timeline.mark();
        if matches!(strike.effect, Effect::Split | Effect::OneWay) {
            let number = self.cut(&hosts, &others, strike.effect == Effect::Split);
            return self.schedule(strike.length, SimEvent::Recovery(Recovery::Heal(number)));
        }
        for host in hosts.into_iter().filter(|&host| host != TESTER) {
            self.strike_host(strike.effect, host, strike.length);
        }
    }

    fn strike_host(&mut self, effect: Effect, host: HostIndex, length: Duration) {
        let recovery = match effect {
            Effect::Reset(which) => {
                let connections = self.connections_of(host);
                if let Some(place) = (which as usize).checked_rem(connections.len()) {
                    self.reset(connections[place]);
                }
                return;
            }
            Effect::PowerCut | Effect::Kill if !self.hosts[host].is_up => return,
            Effect::PowerCut | Effect::Kill => {
                self.cancel_restart(host);
                self.hosts[host].is_killed = true;
                self.actions.push_back(if effect == Effect::Kill {
                    SimAction::Kill(host)
                } else {
                    SimAction::Crash(host)
                });
                Recovery::Restart(host)
            }
            _ => {
                self.change(effect, host, true);
                Recovery::Of(effect, host)
            }
        };
        self.schedule(length, SimEvent::Recovery(recovery));
    }

    fn change(&mut self, effect: Effect, index: HostIndex, begins: bool) {
        let elapsed = self.elapsed().as_nanos() as i128;
        let host = &mut self.hosts[index];
        let count = |count: &mut usize| *count = if begins { *count + 1 } else { count.saturating_sub(1) };
        let sign = if begins { 1 } else { -1 };
        let Skew { nanos, drift } = host.skew.get();
        let (fault, end) = match effect {
            Effect::NoDescriptors => {
                count(&mut host.shortages);
                ("runs out of descriptors".into(), "has descriptors again")
            }
            Effect::Pause => {
                count(&mut host.pauses);
                ("is paused".into(), "goes on")
            }
            Effect::SlowDisk => {
                count(&mut host.stalls);
                ("its disk stalls".into(), "its disk goes on")
            }
            Effect::DiskErrors => {
                count(&mut host.disk.state().errors);
                ("its disk has errors".into(), "its disk works again")
            }
            Effect::FullDisk => {
                count(&mut host.disk.state().shortages);
                ("its disk is full".into(), "its disk has room again")
            }
            Effect::ClockStep(millis) => {
                host.skew.set(Skew { nanos: nanos + sign * i128::from(millis) * 1_000_000, drift });
                (format!("its wall clock steps by {millis} ms"), "its wall clock steps back")
            }
            Effect::ClockDrift(millionths) => {
                let more = sign * i128::from(millionths);
                host.skew.set(Skew { nanos: nanos - elapsed * more / 1_000_000, drift: drift + more });
                (format!("its wall clock drifts by {millionths} millionths"), "its wall clock drifts no more")
            }
            Effect::Reset(_) | Effect::Split | Effect::OneWay | Effect::PowerCut | Effect::Kill => return,
        };
        if begins {
            self.record(index, format_args!("FAULT: {fault}"));
        } else {
            self.record(index, format_args!("{end}"));
            self.release_jobs(index);
        }
    }

    /// Adds a line that the report of a failed seed shows, however early it was.
    pub fn record_failure(&mut self, host: HostIndex, what: std::fmt::Arguments<'_>) {
        self.timeline.mark();
        self.record(host, what);
    }

    pub(super) fn recover(&mut self, recovery: Recovery) {
        self.timeline.mark();
        match recovery {
            Recovery::Of(effect, host) => self.change(effect, host, false),
            Recovery::Heal(number) => self.end_cut(number),
            Recovery::Restart(host) => self.actions.push_back(SimAction::Restart(host)),
            Recovery::Long(_, end) => self.recover(*end),
        }
    }

    /// Neither a shortage of descriptors nor a pause outlasts the program that had it.
    pub fn end_faults_of_program(&mut self, host: HostIndex) {
        self.queue.cancel(|event| matches!(event, SimEvent::Recovery(recovery) if recovery.is_of_program_on(host)));
        self.hosts[host].shortages = 0;
        self.hosts[host].pauses = 0;
    }

    pub fn cancel_restart(&mut self, host: HostIndex) {
        self.queue.cancel(|event| matches!(*event, SimEvent::Recovery(Recovery::Restart(its)) if its == host));
    }

    pub fn connections_of(&self, host: HostIndex) -> Vec<SocketId> {
        let is_live = |role: &Role| matches!(role, Role::Connection(connection) if connection.is_established());
        let live = self.sockets.iter().filter(|(_, socket)| socket.host == host && is_live(&socket.role));
        live.map(|(id, _)| *id).collect()
    }
}
