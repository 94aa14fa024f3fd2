//! A deterministic simulated network, with a disk and a clock for each host, in which the same handlers run on the real
//! loop. It needs the feature `sim`.
//!
//! All hosts share one thread and a virtual clock, and every choice comes from one seed.
//!
//! ```
//! # use maypole::{Context, Handler, Result, StreamId};
//! # struct Echo;
//! # impl Handler for Echo {
//! #     fn on_start(&mut self, cx: &mut Context) -> Result { Ok(cx.listen("127.0.0.1:7000").map(drop)?) }
//! #     fn on_read(&mut self, cx: &mut Context, id: StreamId, data: &[u8]) -> Result { Ok(cx.write(id, data)) }
//! # }
//! # fn main() -> Result {
//! let mut sim = maypole::sim::Sim::new(1);
//! sim.host("server", |event_loop| _ = event_loop.spawn(Echo));
//! let client = sim.connect("server:7000");
//! client.write("hello");
//! sim.run_until_quiet()?;
//! assert_eq!(client.take_text(), "hello");
//! # Ok(()) }
//! ```
//!
//! [`Faults`] says what goes wrong by itself, and [`explore`] tries many seeds.

mod commands;
mod explore;
mod failure;
mod files;
mod node;
mod peer;
mod search;
mod shrink;

pub use crate::driver::sim::{Fault, Faults, Timeline};
pub use explore::explore;
pub use failure::Failure;
pub use node::BootResult;
pub use peer::{Peer, PeerListener, UdpPeer};

use crate::base::error::{Error, ErrorKind, Result, run_guarded};
use crate::driver::sim::{HostIndex, SimAction, SimDisk, TESTER, World};
use crate::event_loop::EventLoop;
use crate::event_loop::builder::Builder;
use crate::event_loop::group::Group;
use node::{Node, Program};
use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

/// How many things may happen before a run with no time limit decides that they will never end.
const MOST_STEPS: u64 = 1_000_000;

/// Some named hosts, each with an [`EventLoop`], and the network between them.
///
/// Scripted [`Peer`]s live on a host of their own, called `tester`.
///
/// # Errors and panics
///
/// The `run` methods return an error as soon as a host's top-level handler fails. They also fail if another thread
/// sends to a handler, or if a loop runs three million turns and callbacks without sleeping.
///
/// A child's failure fails the run too, unless a supervisor restarts the child or its parent implements
/// [`on_child_stop`](crate::Handler::on_child_stop).
///
/// Methods panic if they are given an unknown host name.
pub struct Sim {
    seed: u64,
    is_strict: Option<bool>,
    /// At their hosts' indices, less the tester's.
    nodes: Vec<Node>,
    world: Rc<RefCell<World>>,
    /// What is lent to hosts that are yet to be added, by their names in lower case.
    pending_loans: BTreeMap<String, Rc<RefCell<dyn Any>>>,
    /// The same for their disks.
    pending_disks: BTreeMap<String, SimDisk>,
}

impl Sim {
    /// An empty network with no faults.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            is_strict: None,
            nodes: Vec::new(),
            world: Rc::new(RefCell::new(World::new(seed))),
            pending_loans: BTreeMap::new(),
            pending_disks: BTreeMap::new(),
        }
    }

    /// Returns the seed that the simulation was created with.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Adds a host, and starts it. `boot` is its `main`: it spawns handlers, now and at each [restart](Self::restart).
    ///
    /// It may return a [`Result`]. An error ends the program, and the next run returns it.
    ///
    /// Its name resolves to its [address](Self::ip), in any letter case.
    ///
    /// # Panics
    /// If the name is taken.
    #[track_caller]
    pub fn host<R: BootResult>(&mut self, name: &str, boot: impl FnMut(&mut EventLoop) -> R + 'static) {
        self.host_with(name, EventLoop::builder(), boot);
    }

    /// Like [`host`](Self::host), with settings for its loop.
    #[track_caller]
    pub fn host_with<R: BootResult>(
        &mut self,
        name: &str,
        builder: Builder,
        mut boot: impl FnMut(&mut EventLoop) -> R + 'static,
    ) {
        self.group_host(name, builder, 1, move |group| boot(group.first()));
    }

    /// Like [`host_with`](Self::host_with), for a program with a [`Group`] of `loops` loops. They take turns on this
    /// thread.
    ///
    /// `boot` is all of `main` between `build_group` and `run`.
    #[track_caller]
    pub fn group_host<R: BootResult>(
        &mut self,
        name: &str,
        builder: Builder,
        loops: usize,
        mut boot: impl FnMut(&mut Group) -> R + 'static,
    ) {
        let boot = Box::new(move |group: &mut Group| boot(group).into_result());
        self.add_host(name, Program { builder, loops, is_pumped: false, boot });
    }

    /// Like [`host_with`](Self::host_with), for a host that the test pumps frame by frame, as a game does.
    ///
    /// The host's handlers run only inside [`pump`](EventLoop::pump), [`pump_with`](EventLoop::pump_with) and
    /// [`with`](EventLoop::with). The test calls these inside [`Sim::with`], and the pump returns any failure. Virtual
    /// time does not advance during a pump. A pump therefore ends after at most 100 turns, or after one step if its
    /// budget is zero.
    ///
    /// ```
    /// # use maypole::{EventLoop, sim::Sim};
    /// # use std::time::Duration;
    /// # fn main() -> maypole::Result {
    /// # let mut world = ();
    /// let mut sim = Sim::new(1);
    /// sim.pumped_host("player", EventLoop::builder(), |_| ());
    /// for _frame in 0..60 {
    ///     sim.with("player", |network| network.pump_with(Duration::from_millis(2), &mut world)).transpose()?;
    ///     sim.run_for(Duration::from_millis(16))?;
    /// }
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn pumped_host<R: BootResult>(
        &mut self,
        name: &str,
        builder: Builder,
        mut boot: impl FnMut(&mut EventLoop) -> R + 'static,
    ) {
        let boot = Box::new(move |group: &mut Group| boot(group.first()).into_result());
        self.add_host(name, Program { builder, loops: 1, is_pumped: true, boot });
    }

    /// Changes which failures fail the run.
    ///
    /// With `false`, that of a child never does. With `true`, that of a [pumped](Self::pumped_host) host's top-level
    /// handler does too, and its pump does not return it.
    pub fn set_strict(&mut self, is_strict: bool) {
        self.is_strict = Some(is_strict);
        for node in &mut self.nodes {
            node.is_strict = Some(is_strict);
        }
    }

    #[track_caller]
    fn add_host(&mut self, name: &str, program: Program) {
        assert!(self.world.borrow().host_named(name).is_none(), "the simulation has a host called {name:?} already");
        let host = self.world.borrow_mut().add_host(name);
        self.world.borrow_mut().hosts[host].disk =
            self.pending_disks.remove(&name.to_ascii_lowercase()).unwrap_or_default();
        self.nodes.push(Node::new(self.world.clone(), host, program));
        self.node(host).lent = self.pending_loans.remove(&name.to_ascii_lowercase());

        self.node(host).is_strict = self.is_strict;
        self.node(host).start();
    }

    /// The host's address. They are given out in order, from 10.0.0.1 for the tester.
    #[track_caller]
    pub fn ip(&self, host: &str) -> IpAddr {
        self.world.borrow().hosts[self.index(host)].ip
    }

    /// Calls `code` with the host's first loop, for example to spawn or [access](EventLoop::with) a handler.
    ///
    /// Returns `None` if the host's program is not running.
    #[track_caller]
    pub fn with<T>(&mut self, host: &str, code: impl FnOnce(&mut EventLoop) -> T) -> Option<T> {
        self.node_named(host).group.as_mut().map(Group::first).map(code)
    }

    /// Lends `state` to the host's handlers in every turn, as [`EventLoop::pump_with`] does.
    ///
    /// Call it before the host is added, if the first `on_start` needs the state.
    #[track_caller]
    pub fn lend(&mut self, host: &str, state: Rc<RefCell<dyn Any>>) {
        let index = self.world.borrow().host_named(host);
        match index {
            Some(index) => self.node(index).lent = Some(state),
            None => _ = self.pending_loans.insert(host.to_ascii_lowercase(), state),
        }
    }

    /// False once the host's loop has finished, or its program has crashed or been killed.
    #[track_caller]
    pub fn is_running(&self, host: &str) -> bool {
        self.index(host).checked_sub(1).is_some_and(|node| self.nodes[node].is_running())
    }

    /// How many sockets the host's program has open, listeners included.
    #[track_caller]
    pub fn descriptors(&self, host: &str) -> usize {
        self.world.borrow().descriptors(self.index(host))
    }

    /// Runs until no packet, job, callback or seeded fault is in progress.
    ///
    /// It does not wait for timers, but timers that expire in the meantime do fire. Seeded faults go on striking, so
    /// with [`Faults::harsh`] that can take many virtual minutes: turn them off first.
    ///
    /// Returns an error if the simulation is still busy after a million steps.
    pub fn run_until_quiet(&mut self) -> Result<(), Error> {
        for _ in 0..MOST_STEPS {
            self.check()?;
            if self.world.borrow_mut().is_quiet() || !self.step(None) {
                return Ok(());
            }
        }
        Err(timed_out(format_args!("the network is not quiet after {MOST_STEPS} steps")))
    }

    /// Lets `time` pass. [`Duration::MAX`] runs until nothing is left to happen, for a million steps at most.
    pub fn run_for(&mut self, time: Duration) -> Result<(), Error> {
        self.run_while(time, |_| true).map(drop)
    }

    /// Runs until `is_done`, which is asked after every step. It is an error if `limit` passes first.
    pub fn run_until(&mut self, limit: Duration, mut is_done: impl FnMut(&Self) -> bool) -> Result<(), Error> {
        if self.run_while(limit, |sim| !is_done(sim))? {
            Ok(())
        } else {
            Err(timed_out(format_args!("the condition did not hold within {limit:?}")))
        }
    }

    /// How much virtual time has passed.
    pub fn elapsed(&self) -> Duration {
        self.world.borrow().elapsed()
    }

    /// A number from the seed, for the test's own choices. An empty range gives its start.
    pub fn random(&mut self, range: Range<u64>) -> u64 {
        self.world.borrow_mut().testers_rng.number(range.start..=range.end.saturating_sub(1))
    }

    /// Adds a line of the test's own to the timeline.
    pub fn note(&mut self, text: impl fmt::Display) {
        let text = text.to_string();
        self.world.borrow_mut().record(TESTER, format_args!("{text}"));
    }

    /// What has happened so far.
    pub fn timeline(&self) -> Timeline {
        self.world.borrow().timeline.clone()
    }

    /// False if the time ran out.
    fn run_while(&mut self, time: Duration, mut goes_on: impl FnMut(&Self) -> bool) -> Result<bool, Error> {
        let limit = self.world.borrow().now().checked_add(time);
        for _ in 0..if limit.is_some() { u64::MAX } else { MOST_STEPS } {
            self.check()?;
            if !goes_on(self) {
                return Ok(true);
            }
            if !self.step(limit) {
                // The clock has moved to the limit.
                return Ok(!goes_on(self));
            }
        }
        Err(timed_out(format_args!("a run with no time limit has not ended after {MOST_STEPS} steps")))
    }

    /// False if nothing more happens by `limit`.
    fn step(&mut self, limit: Option<std::time::Instant>) -> bool {
        if !self.world.borrow_mut().advance(limit) {
            return false;
        }
        self.world.borrow_mut().step();
        self.act();
        true
    }

    /// Does what the world cannot do by itself.
    fn act(&mut self) {
        loop {
            let Some(action) = self.world.borrow_mut().actions.pop_front() else { return };
            match action {
                SimAction::Turn { place: (host, index), is_cut_short } => {
                    self.node(host).take_turn(index, is_cut_short)
                }
                SimAction::Run(host, code) => {
                    run_guarded(code);
                    self.world.borrow_mut().record_disk(host);
                }
                SimAction::Crash(host) => self.node(host).crash(),
                SimAction::Kill(host) => {
                    self.world.borrow_mut().record(host, format_args!("FAULT: SIGKILL"));
                    self.node(host).kill();
                }
                SimAction::Restart(host) => self.node(host).start(),
            }
        }
    }

    fn check(&mut self) -> Result<(), Error> {
        self.nodes.iter_mut().try_for_each(Node::check)
    }

    #[track_caller]
    fn index(&self, host: &str) -> HostIndex {
        self.world.borrow().index(host)
    }

    #[track_caller]
    fn node(&mut self, host: HostIndex) -> &mut Node {
        assert!(host != TESTER, "the tester runs no program");
        &mut self.nodes[host - 1]
    }

    #[track_caller]
    fn node_named(&mut self, host: &str) -> &mut Node {
        self.node(self.index(host))
    }
}

fn timed_out(message: fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::TimedOut), message)
}

impl Drop for Sim {
    fn drop(&mut self) {
        if let Ok(mut world) = self.world.try_borrow_mut() {
            world.finish_transcripts();
        }
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("seed", &self.seed).field("elapsed", &self.elapsed()).finish_non_exhaustive()
    }
}
