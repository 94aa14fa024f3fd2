//! The program on a simulated host: its descriptors, its poller and its sleep.

use super::event_queue::SimEvent;
use super::injection::Recovery;
use super::socket::Holder;
use super::world::{SimAction, World};
use super::{HostIndex, SocketId};
use crate::base::lock::lock;
use crate::driver::{CloseMode, Event, Interest, Readable, Signal, Token, Wait};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;
use std::time::{Duration, Instant};

/// What a turn takes, so that a loop that never sleeps still lets the time pass.
const TURN_TIME: Duration = Duration::from_micros(1);

#[derive(Default)]
pub(super) struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Process {
    pub descriptors: BTreeMap<Token, SocketId>,
    pub watched_signals: BTreeSet<Signal>,
    /// When each busy job thread will be free.
    job_threads: BinaryHeap<Reverse<Instant>>,
    /// How many seeded shortages of descriptors are under way.
    pub shortages: usize,
    pub wake_flag: Arc<WakeFlag>,
    /// Whether its poller is in level mode, as poll(2) is, or in edge mode, as epoll is.
    pub is_level: bool,
    /// `None` while it is awake.
    sleep: Option<Wait>,
    /// A turn is on the agenda.
    has_turn_scheduled: bool,
    signals: Vec<Signal>,
    /// Sockets that may have an event.
    changed: VecDeque<SocketId>,
    last_turn: Option<Instant>,
}

impl Process {
    pub fn begin_sleep(&mut self, wait: Wait) {
        self.sleep = (!self.has_turn_scheduled).then_some(wait);
    }

    /// Gives a job to the first thread to be free, and returns when it will end.
    pub fn book_job(&mut self, threads: usize, now: Instant, length: Duration) -> Instant {
        self.job_threads.retain(|&Reverse(free)| free > now);
        let busy_thread = (self.job_threads.len() >= threads).then(|| self.job_threads.pop()).flatten();
        let start = busy_thread.map_or(now, |Reverse(free)| free);
        let end = start.checked_add(length).unwrap_or(start);
        self.job_threads.push(Reverse(end));
        end
    }

    pub fn wake_time(&self) -> Option<Instant> {
        if let Some(Wait::Until(deadline)) = self.sleep { Some(deadline) } else { None }
    }

    fn must_wake(&self, now: Instant) -> bool {
        let has_events = self.wake_flag.0.load(Relaxed) || !self.changed.is_empty() || !self.signals.is_empty();
        self.sleep.is_some_and(|wait| {
            has_events || wait == Wait::No || self.wake_time().is_some_and(|wake_time| wake_time <= now)
        })
    }
}

impl World {
    pub(super) fn wake_hosts(&mut self) {
        let dropped_sockets = std::mem::take(&mut *lock(&self.dropped_sockets));
        for socket in dropped_sockets {
            self.close(socket, CloseMode::Fin);
        }
        let now = self.now();
        for host in 0..self.hosts.len() {
            let process = &mut self.hosts[host].process;
            if process.must_wake(now) {
                process.sleep = None;
                process.has_turn_scheduled = true;
                let least = process.last_turn.map_or(Duration::ZERO, |last| (last + TURN_TIME) - now);
                let most = if self.rng.chance(0.25) { self.faults.lag } else { least };
                let lag = self.rng.time(least..=most);
                self.schedule(lag, SimEvent::Turn(host));
            }
        }
    }

    pub(super) fn begin_turn(&mut self, host: HostIndex) -> SimAction {
        let now = self.now();
        let process = &mut self.hosts[host].process;
        process.last_turn = Some(now);
        process.has_turn_scheduled = false;
        SimAction::Turn { host, is_cut_short: !self.faults.lag.is_zero() && self.rng.chance(0.125) }
    }

    /// False if the program does not watch it.
    pub fn signal(&mut self, host: HostIndex, signal: Signal) -> bool {
        self.record(host, format_args!("{signal}"));
        let process = &mut self.hosts[host].process;
        let is_watched = process.watched_signals.contains(&signal);
        process.signals.extend(is_watched.then_some(signal));
        is_watched
    }

    /// Closes the program's sockets, and forgets it.
    pub fn end_process(&mut self, host: HostIndex) {
        let descriptors = std::mem::take(&mut self.hosts[host].process).descriptors;
        for socket in descriptors.into_values() {
            self.close(socket, CloseMode::Fin);
        }
        self.queue.cancel(|event| match event {
            SimEvent::Turn(owner) | SimEvent::Job(owner, _) | SimEvent::Lookup(owner, _) => *owner == host,
            SimEvent::Recovery(Recovery::Descriptors(owner)) => *owner == host,
            _ => false,
        });
    }

    pub fn descriptors(&self, host: HostIndex) -> usize {
        self.hosts[host].process.descriptors.len()
    }

    pub(super) fn check_descriptors(&self, host: HostIndex) -> io::Result<()> {
        let is_short =
            self.hosts[host].process.shortages > 0 || self.descriptors(host) >= self.hosts[host].descriptor_limit;
        if is_short { Err(io::Error::other("Too many open files")) } else { Ok(()) }
    }

    pub(super) fn give(&mut self, id: SocketId, host: HostIndex, token: Token) {
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.holder = Holder::Loop(host, token);
            socket.interest = Interest::default();
            socket.has_changed = false;
            self.hosts[host].process.descriptors.insert(token, id);
        }
    }

    pub(super) fn watch(&mut self, id: SocketId, wanted: Interest) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        let (Holder::Loop(host, _), had) = (socket.holder, socket.interest) else { return };
        socket.interest = if self.hosts[host].process.is_level {
            wanted
        } else {
            Interest { read: wanted.read || had.read, write: wanted.write || had.write }
        };
        if socket.interest != had {
            self.notify(id);
        }
    }

    /// Something about the socket has changed.
    pub(super) fn notify(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        match socket.holder {
            Holder::Loop(host, _) if !socket.has_changed && socket.event().is_some() => {
                socket.has_changed = true;
                self.hosts[host].process.changed.push_back(id);
            }
            Holder::Script { is_paused: false } => self.read_for_script(id),
            _ => {}
        }
    }

    pub(super) fn collect_events(&mut self, host: HostIndex, most: usize, events: &mut Vec<Event>) {
        let process = &mut self.hosts[host].process;
        process.wake_flag.0.store(false, Relaxed);
        if !self.faults.lag.is_zero() {
            self.rng.shuffle(process.changed.make_contiguous());
        }
        for _ in 0..process.changed.len().min(most) {
            let Some(id) = process.changed.pop_front() else { break };
            let Some(socket) = self.sockets.get_mut(&id) else { continue };
            let event = socket.event().filter(|_| matches!(socket.holder, Holder::Loop(..)));
            socket.has_changed = process.is_level && event.is_some() && socket.interest != Interest::default();
            process.changed.extend(socket.has_changed.then_some(id));
            if let (Holder::Loop(_, token), Some((readable, writable))) = (socket.holder, event) {
                let readable = if process.is_level { readable.min(Readable::UntilShort) } else { readable };
                events.push(Event::Ready { token, readable, writable });
            }
        }
        events.extend(process.signals.drain(..).map(Event::Signal));
    }
}
