//! A loop of the program on a simulated host: its descriptors, its poller and its sleep.

use super::event_queue::SimEvent;

use super::socket::{Holder, Socket};
use super::world::{SimAction, World};
use super::{HostIndex, LoopPlace, SocketId};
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

    /// Gives a job to the first thread to be free, and returns when it will start.
    pub fn book_job(&mut self, threads: usize, now: Instant, length: Duration) -> Instant {
        self.job_threads.retain(|&Reverse(free)| free > now);
        let busy_thread = (self.job_threads.len() >= threads).then(|| self.job_threads.pop()).flatten();
        let start = busy_thread.map_or(now, |Reverse(free)| free);
        let end = start.checked_add(length).unwrap_or(start);
        self.job_threads.push(Reverse(end));
        start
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
    pub(super) fn process(&mut self, (host, index): LoopPlace) -> &mut Process {
        &mut self.hosts[host].loops[index]
    }

    pub(super) fn wake_hosts(&mut self) {
        let dropped_sockets = std::mem::take(&mut *lock(&self.dropped_sockets));
        for socket in dropped_sockets {
            self.close(socket, CloseMode::Fin);
        }
        let now = self.now();
        for (index, host) in self.hosts.iter_mut().enumerate().filter(|(_, host)| host.pauses == 0) {
            for (number, process) in host.loops.iter_mut().enumerate().filter(|(_, process)| process.must_wake(now)) {
                process.sleep = None;
                process.has_turn_scheduled = true;
                let least = process.last_turn.map_or(Duration::ZERO, |last| (last + TURN_TIME) - now);
                let most = if self.rng.chance(0.25) { self.faults.lag } else { least };
                self.queue.add(now + self.rng.time(least..=most), SimEvent::Turn((index, number)));
            }
        }
    }

    pub(super) fn begin_turn(&mut self, place: LoopPlace) {
        let now = self.now();
        let is_paused = self.hosts[place.0].pauses > 0;
        let process = self.process(place);
        process.has_turn_scheduled = false;
        if is_paused {
            return process.begin_sleep(Wait::No);
        }
        process.last_turn = Some(now);
        let is_cut_short = !self.faults.lag.is_zero() && self.rng.chance(0.125);
        self.actions.push_back(SimAction::Turn { place, is_cut_short });
    }

    /// False if the program does not watch it.
    pub fn signal(&mut self, host: HostIndex, signal: Signal) -> bool {
        self.record(host, format_args!("{signal}"));
        let watchers = self.hosts[host].loops.iter_mut().filter(|process| process.watched_signals.contains(&signal));
        watchers.map(|process| process.signals.push(signal)).count() > 0
    }

    /// Closes the program's sockets, and forgets it.
    pub fn end_process(&mut self, host: HostIndex) {
        for index in 0..self.hosts[host].loops.len() {
            for socket in std::mem::take(self.process((host, index))).descriptors.into_values() {
                self.close(socket, CloseMode::Fin);
            }
        }
        self.queue.cancel(|event| match event {
            SimEvent::Turn((owner, _)) | SimEvent::JobStart(owner, ..) | SimEvent::Lookup(owner, _) => *owner == host,
            _ => false,
        });
    }

    pub fn descriptors(&self, host: HostIndex) -> usize {
        self.hosts[host].loops.iter().map(|process| process.descriptors.len()).sum()
    }

    pub(super) fn check_descriptors(&self, host: HostIndex, limit: usize) -> io::Result<()> {
        let is_short = self.hosts[host].shortages > 0 || self.descriptors(host) >= limit;
        if is_short { Err(io::Error::other(crate::driver::os::NO_DESCRIPTORS)) } else { Ok(()) }
    }

    pub(super) fn give(&mut self, id: SocketId, place: LoopPlace, token: Token) {
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.holder = Holder::Loop(place, token);
            socket.interest = Interest::default();
            socket.has_changed = false;
            self.process(place).descriptors.insert(token, id);
        }
    }

    pub(super) fn watch(&mut self, id: SocketId, wanted: Interest) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        let (Holder::Loop((host, index), _), had) = (socket.holder, socket.interest) else { return };
        socket.interest = if self.hosts[host].loops[index].is_level {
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
            Holder::Loop(place, _) if !socket.has_changed && socket.event().is_some() => {
                socket.has_changed = true;
                self.process(place).changed.push_back(id);
            }
            Holder::Script { is_paused: false } => self.read_for_script(id),
            _ => {}
        }
    }

    pub(super) fn collect_events(&mut self, place: LoopPlace, most: usize, events: &mut Vec<Event>) {
        let process = &mut self.hosts[place.0].loops[place.1];
        process.wake_flag.0.store(false, Relaxed);
        if !self.faults.lag.is_zero() {
            self.rng.shuffle(process.changed.make_contiguous());
        }
        for _ in 0..process.changed.len().min(most) {
            let Some(id) = process.changed.pop_front() else { break };
            // It may have moved to another loop.
            let is_own = |socket: &&mut Socket| matches!(socket.holder, Holder::Loop(holder, _) if holder == place);
            let Some(socket) = self.sockets.get_mut(&id).filter(is_own) else { continue };
            let event = socket.event();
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
