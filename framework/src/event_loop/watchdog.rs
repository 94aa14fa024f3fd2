//! A thread that notices when a loop of its group is stuck. It sleeps while all of them do.
//!
//! It counts its own checks instead of elapsed time. Otherwise a process that was suspended as a whole would seem to
//! have stuck loops when it resumed.

use super::EventLoop;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::lock::lock;
use crate::driver::os::END_SIGNALS;
use crate::runtime::handler::Handler;
use crate::source::listener::{Spare, Spares};
use crate::sync::pulse::Pulse;
use crate::sync::remote::{Notice, Remote, ShutdownHandle};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use std::io::{self, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process};

const PERIOD: Duration = Duration::from_secs(1);
/// A turn that lasts this many periods is stuck.
const STUCK_AFTER: u32 = 5;

/// What the watchdog has of one loop.
pub(super) struct Ward {
    pub remote: Arc<Remote>,
    pulse: Arc<Pulse>,
    spares: Spares,
    turn: Option<u64>,
    /// For how many periods it has been in that turn.
    periods: u32,
    /// How many signals there had been before that turn.
    signals: usize,
    stand_in: Option<StandIn>,
}

impl Ward {
    pub fn of(event_loop: &EventLoop) -> Self {
        let spares = event_loop.state.listeners.spares.clone();
        let pulse = event_loop.state.pulse.clone();
        Self { remote: event_loop.remote(), pulse, spares, turn: None, periods: 0, signals: 0, stand_in: None }
    }

    fn is_stuck(&self) -> bool {
        self.periods >= STUCK_AFTER
    }

    /// `signals` is the count at the last look.
    fn look(&mut self, index: usize, signals: usize) {
        let turn = self.pulse.turn();
        if turn.is_none() || mem::replace(&mut self.turn, turn) != turn {
            if self.is_stuck() {
                self.remote.set_stuck_in(None);
                self.stand_in = None;
                log::warn!("loop {index} goes on, after about {:?}", (self.periods + 1) * PERIOD);
            }
            self.periods = 0;
            self.signals = signals;
            return;
        }
        self.periods += 1;
        if self.periods == STUCK_AFTER {
            let place = self.pulse.place();
            self.remote.set_stuck_in(Some(place.clone()));
            self.stand_in = StandIn::start(&self.spares);
            warn(format!("loop {index} has been stuck for {:?}, in {place}", STUCK_AFTER * PERIOD));
        }
    }
}

/// On a thread of its own, since the loop may be stuck in the logger. Without a logger it goes to stderr.
fn warn(text: String) {
    let write = move || match log::max_level() {
        log::LevelFilter::Off => _ = writeln!(io::stderr(), "maypole: {text}"),
        _ => log::warn!("{text}"),
    };
    let _ = thread::Builder::new().spawn(write);
}

/// A loop that deals out the clients of a stuck loop's listeners, until this is dropped.
struct StandIn(ShutdownHandle);

struct SpareOwner;

impl Handler for SpareOwner {}

impl StandIn {
    fn start(spares: &Spares) -> Option<Self> {
        let spares = Some(lock(spares).clone()).filter(|spares| !spares.is_empty())?;
        let (report, started) = crossbeam_channel::bounded(1);
        let work = move || {
            if let Err(error) = Self::run(&spares, &report) {
                drop(report);
                log::warn!("cannot accept in the place of a stuck loop: {error}");
            }
        };
        thread::Builder::new().name("maypole-stand-in".into()).spawn(work).ok()?;
        started.recv().ok()
    }

    fn run(spares: &[Weak<Spare>], report: &Sender<Self>) -> Result {
        let mut event_loop = EventLoop::new()?;
        let owner = event_loop.spawn(SpareOwner).id().0.index();
        for spare in spares.iter().filter_map(Weak::upgrade) {
            event_loop.state.listeners.stand_in(owner, &spare)?;
        }
        let _ = report.send(Self(event_loop.shutdown_handle()));
        Ok(event_loop.run()?)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.0.shutdown();
    }
}

/// Dropping it ends its thread.
pub(super) struct Watchdog {
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Watchdog {
    /// `give_up` gets each loop but the first that is stuck past the end of a shutdown's `grace`.
    pub fn start(wards: Vec<Ward>, grace: Duration, give_up: impl Fn(usize, Error) + Send + 'static) -> Self {
        let (stop, stopped) = crossbeam_channel::bounded(0);
        let thread = thread::Builder::new().name("maypole-watch".into());
        let thread = thread.spawn(move || watch(wards, grace, &stopped, give_up));
        let thread = thread.inspect_err(|error| log::warn!("cannot watch for stuck loops: {error}"));
        Self { running: thread.ok().map(|thread| (stop, thread)) }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

fn watch(mut wards: Vec<Ward>, grace: Duration, stopped: &Receiver<()>, give_up: impl Fn(usize, Error)) {
    let group = wards[0].remote.clone();
    let mut signals = END_SIGNALS.load(SeqCst);
    let mut in_shutdown = Duration::ZERO;
    while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        let earlier_signals = mem::replace(&mut signals, END_SIGNALS.load(SeqCst));
        let is_overdue = group.has_shutdown_request() && in_shutdown >= grace || group.is_shutdown_urgent();
        let mut are_all_idle = true;
        for (index, ward) in wards.iter_mut().enumerate() {
            ward.look(index, earlier_signals);
            are_all_idle &= ward.pulse.await_turn() && ward.pulse.turn().is_none();
            if !ward.is_stuck() {
                continue;
            }
            // Act on SIGINT and SIGTERM here, because the handler that watches them may be on the stuck loop.
            match signals - ward.signals {
                0 => {}
                1 if group.has_shutdown_request() => {}
                1 => {
                    ward.pulse.note_served_signal();
                    group.shut_down_all(Notice::Shutdown);
                }
                _ => group.shut_down_all(Notice::ShutdownNow),
            }
            if group.has_shutdown_request() {
                ward.stand_in = None;
            }
            if is_overdue {
                let place = ward.pulse.place();
                let problem = format_args!("loop {index} was stuck in {place} at the end of the shutdown's grace time");
                let failure = Error::new(ErrorKind::ShutdownTimeout, problem);
                if index == 0 { exit(&failure) } else { give_up(index, failure) }
            }
        }
        if group.has_shutdown_request() {
            in_shutdown += PERIOD;
        }
        if are_all_idle && stopped.try_recv().is_err_and(|error| error.is_empty()) {
            thread::park();
        }
    }
}

/// Exits the process when the first loop is stuck. That loop runs on the caller's thread, so `run` cannot return.
fn exit(failure: &Error) -> ! {
    warn(format!("{failure}, so the process exits"));
    // For that warning, and for the other loops to end.
    thread::sleep(PERIOD);
    process::exit(1)
}
