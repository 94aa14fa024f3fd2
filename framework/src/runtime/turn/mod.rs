//! One turn of the loop. This module is the only place that calls handlers.
//!
//! `calls.rs` makes each callback, `io.rs` serves streams and listeners, `mail.rs` serves mailboxes, `external.rs`
//! serves foreign descriptors and processes, `lifecycle.rs` starts and stops handlers, and `pump.rs` takes turns for a
//! host.

pub(crate) mod budget;
mod calls;
mod external;
mod io;
mod lifecycle;
mod mail;
pub(crate) mod observer;
pub(crate) mod pump;
#[cfg(feature = "record")]
mod replay;
#[cfg_attr(not(feature = "tracing"), path = "no_tracing.rs")]
mod tracing;

use super::dyn_handler::{Call, DynHandler};
use super::state::{Shutdown, State};
use crate::base::deadline::{DeadlineKind, Moment};
use crate::base::error::{Error, Result};
use crate::base::id::TimerId;
use crate::base::table::Index;
use crate::driver::{Event, Readable, Signal, Token, Wait};
use crate::runtime::config::{Config, TurnLimits};
use crate::source::timer::{Tick, TimerPayload};
use crate::stream::{Reader, Work};
use budget::Budget;
use observer::Observer;
use pump::CatchUp;
use std::any::Any;
use std::time::Duration;

/// The parts of a turn, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Waiting,
    Signals,
    Listeners,
    Quic,
    Streams,
    Watches,
    Mail,
    Deadlines,
    Backlogs,
    StreamEvents,
    Exits,
}

/// What a loop keeps apart from its `State`, so that a callback can borrow from both.
pub(crate) struct Runner {
    /// Handlers that have started, at their indices.
    handlers: Vec<Option<Box<dyn DynHandler>>>,
    events: Vec<Event>,
    limits: TurnLimits,
    /// The latest to begin. A turn that ran out of budget goes on with the next, so that no flood starves the others.
    phase: Phase,
    catch_up: CatchUp,
    /// The last wait may have left events behind.
    batch_was_full: bool,
    /// For `on_before_sleep` after a callback of the host's, or for the next step of a shutdown.
    is_turn_due: bool,
    /// In `EventLoop::run`, which has a budget only during a shutdown.
    is_in_run: bool,
    /// The rest of the turn then calls no handler.
    has_replay_ended: bool,
    /// What flushing one stream takes.
    flush_cost: Duration,
    slow_callback: Option<Duration>,
    /// The first failure of a top-level handler.
    pub failure: Option<Error>,
    /// A copy, once the host has taken that.
    pub taken_failure: Option<Error>,
    observer: Option<Box<dyn Observer>>,
    /// Callbacks are observed or timed.
    is_watched: bool,
}

impl Runner {
    pub fn new(&Config { limits, slow_callback, .. }: &Config, observer: Option<Box<dyn Observer>>) -> Self {
        let phase = Phase::Waiting;
        let flush_cost = budget::FIRST_FLUSH_COST;
        Self {
            handlers: Vec::new(),
            events: Vec::new(),
            limits,
            phase,
            catch_up: CatchUp::default(),
            batch_was_full: false,
            is_turn_due: false,
            is_in_run: false,
            has_replay_ended: false,
            flush_cost,
            slow_callback,
            failure: None,
            taken_failure: None,
            is_watched: observer.is_some() || slow_callback.is_some(),
            observer,
        }
    }

    /// A handler's failure, or else what was lost.
    pub fn take_failure(&mut self, state: &State) -> Option<Error> {
        let loss = state.inbox.remote.take_loss();
        let Some(failure) = self.failure.take() else {
            return loss.inspect(|loss| state.tape.note_failure(None, loss));
        };
        self.taken_failure = Some(failure.clone());
        Some(failure)
    }

    fn insert(&mut self, index: Index, handler: Box<dyn DynHandler>) {
        self.handlers.resize_with(self.handlers.len().max(index as usize + 1), || None);
        self.handlers[index as usize] = Some(handler);
    }

    fn has_started(&self, handler: Index) -> bool {
        self.handlers.get(handler as usize).is_some_and(Option::is_some)
    }

    #[inline(always)]
    fn has_work(&self, state: &State) -> bool {
        let sources =
            state.listeners.waiting() | state.signals.due.len() | state.watches.waiting() | state.processes.waiting();
        (sources | state.actors.mail_waiting()) > 0
            || !state.streams.work().is_empty()
            || state.quic.has_input()
            || state.quic.has_output()
            || self.is_turn_due
            || !state.is_settled()
            || state.only_background_is_left()
    }

    /// Whether a turn now would find something to do, as far as is known without asking the OS.
    #[inline]
    pub fn is_due(&self, state: &State) -> bool {
        let is_late = || state.next_deadline().is_some_and(|deadline| deadline <= state.driver.now());
        !state.is_finished() && (self.has_work(state) || self.batch_was_full || !state.inbox.is_empty() || is_late())
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        for handler in self.handlers.drain(..) {
            crate::base::error::drop_guarded(handler);
        }
        if let Some(failure) = &self.failure {
            log::error!("{failure}");
        }
    }
}

pub(crate) struct Turn<'a> {
    pub runner: &'a mut Runner,
    pub state: &'a mut State,
    pub budget: Budget,
    pub host: Option<&'a mut dyn Any>,
    /// It does not sleep, so a job's result may have to wait for the host's next frame.
    pub is_pump: bool,
}

impl<'a> Turn<'a> {
    /// With no limit on its time, and nothing lent.
    pub fn new(runner: &'a mut Runner, state: &'a mut State) -> Self {
        Self { runner, state, budget: Budget::default(), host: None, is_pump: false }
    }

    pub fn run(&mut self, reader: &mut Reader) -> Result<(), Error> {
        self.runner.is_in_run = true;
        let result = self.run_turns(reader);
        self.state.pulse.end_turn();
        self.runner.is_in_run = false;
        result
    }

    fn run_turns(&mut self, reader: &mut Reader) -> Result<(), Error> {
        while !self.state.is_finished() {
            let wait = self.prepare_to_sleep();
            self.state.pulse.end_turn();
            self.wait(wait)?;
            self.state.pulse.begin_turn(self.state.meter.turns);
            if self.state.shutdown != Shutdown::No {
                self.begin_turn_of_shutdown();
            }
            self.serve(reader);
        }
        Ok(())
    }

    /// Serves each source up to its per-turn limit, as far as the budget goes.
    #[inline(always)]
    fn serve(&mut self, reader: &mut Reader) {
        self.settle();
        self.phase(Phase::Signals, !self.state.signals.due.is_empty(), Self::serve_signals);
        self.phase(Phase::Listeners, self.state.listeners.waiting() > 0, Self::serve_listeners);
        self.phase(Phase::Quic, self.state.quic.has_input(), Self::serve_quic);
        self.phase(Phase::Streams, self.state.streams.work().has(Work::Read), |turn| turn.serve_streams(reader));
        self.phase(Phase::Watches, self.state.watches.waiting() > 0, Self::serve_watches);
        self.phase(Phase::Mail, self.state.actors.mail_waiting() > 0 || !self.state.inbox.is_empty(), Self::serve_mail);
        self.phase(Phase::Deadlines, self.state.has_deadlines(), Self::serve_deadlines);
        self.phase(Phase::Backlogs, self.state.streams.work().has(Work::Backlog), Self::serve_backlogs);
        // After all the reads, so that each stream's replies take one system call.
        self.flush();
        self.phase(Phase::StreamEvents, self.state.streams.work().has(Work::Event), Self::serve_stream_events);
        self.phase(Phase::Exits, self.state.processes.waiting() > 0, Self::serve_exits);
        self.finish_turn();
    }

    #[inline(always)]
    fn phase(&mut self, phase: Phase, has_work: bool, serve: impl FnOnce(&mut Self)) {
        if has_work && self.runner.phase < phase && !self.budget.is_spent {
            self.runner.phase = phase;
            serve(self);
        }
    }

    /// Takes up to `most` steps. `step` returns false if there was nothing to do.
    #[inline(always)]
    fn steps(&mut self, most: usize, mut step: impl FnMut(&mut Self) -> bool) {
        for _ in 0..most {
            if self.budget.is_spent || !step(self) {
                break;
            }
            self.end_step();
        }
    }

    /// Follows a callback or other piece of work, and carries out the starts and stops that it asked for.
    #[inline]
    fn end_step(&mut self) {
        self.check_budget();
        self.settle();
    }

    /// Whether `end_step` would do nothing.
    #[inline(always)]
    fn is_step_done(&self) -> bool {
        self.budget.deadline.is_none() && self.state.is_settled()
    }

    #[inline]
    fn check_budget(&mut self) {
        if self.budget.deadline.is_some() {
            self.budget.check(
                self.state.driver.now(),
                self.state.streams.work().len(Work::Flush),
                self.runner.flush_cost,
            );
        }
    }

    /// How long the loop may sleep. From now on a notice wakes it.
    #[inline(always)]
    fn prepare_to_sleep(&mut self) -> Wait {
        if self.runner.has_work(self.state) || !self.state.inbox.may_sleep() {
            Wait::No
        } else if self.state.has_deadlines() {
            self.state.next_deadline().map_or(Wait::Forever, Wait::Until)
        } else {
            Wait::Forever
        }
    }

    #[inline(always)]
    fn wait(&mut self, wait: Wait) -> Result<(), Error> {
        self.state.meter.turns += 1;
        let may_sleep = wait != Wait::No;
        if may_sleep {
            self.state.note_busy(false);
        }
        let waited = self.state.driver.wait(wait, &mut self.runner.events);
        if may_sleep {
            self.state.note_busy(true);
        }
        // Wake-ups take places in the batch too.
        self.runner.batch_was_full = self.runner.events.len() > self.runner.limits.events / 2;
        self.note_events();
        waited.map_err(|error| Error::io("cannot wait for events", error))
    }

    #[inline(always)]
    fn note_events(&mut self) {
        self.state.inbox.wake_up();
        self.state.drain.note_wait();
        for event in &self.runner.events {
            match *event {
                Event::Ready { token: Token::Stream(index), readable, writable } => {
                    self.state.streams.on_ready(index, readable, writable);
                }
                _ => Self::note_other_event(self.state, event),
            }
        }
        self.runner.events.clear();
    }

    #[inline(never)]
    fn note_other_event(state: &mut State, event: &Event) {
        match *event {
            Event::Ready { token: Token::Stream(_), .. } => {}
            Event::Ready { token: Token::Listener(index), .. } => state.listeners.on_event(index),
            Event::Ready { token: Token::Watch(index), readable, writable } => {
                state.watches.on_event(index, readable != Readable::No, writable);
            }
            Event::Ready { token: Token::Quic(index), readable, writable } => {
                state.quic.on_event(index, readable != Readable::No, writable);
            }
            Event::Signal(Signal::Interrupt | Signal::Terminate) if state.pulse.take_served_signal() => {}
            Event::Signal(signal) => state.signals.on_signal(signal),
        }
    }

    #[inline(never)]
    fn serve_signals(&mut self) {
        self.steps(usize::MAX, |turn| {
            let Some((handler, signal)) = turn.state.signals.next_due() else { return false };
            if turn.state.actors.is_running(handler) {
                turn.call(handler.index(), Call::Signal(signal));
            } else {
                turn.state.signals.hold(handler, signal);
            }
            true
        });
    }

    #[inline(never)]
    fn serve_deadlines(&mut self) {
        if self.state.next_deadline().is_none() {
            return;
        }
        let now = self.state.driver.now();
        let now_nanos = self.state.deadlines.nanos_at(now);
        // A timer that starts a job in each frame would leave a shutdown no turn that ends in a lull.
        let holds_timers = self.is_pump && self.state.has_just_drained();
        self.state.timers.begin_round();
        self.steps(self.runner.limits.callbacks, |turn| {
            let Some(due) = turn.state.deadlines.first_due(now_nanos) else { return false };
            match due.kind {
                DeadlineKind::Stream => {
                    turn.state.processes.report_to(due.index, &mut turn.state.streams);
                    turn.state.streams.on_deadline(due.index, Moment(now_nanos));
                }
                DeadlineKind::Quic => turn.state.quic.on_deadline(due.index, now, &mut turn.state.streams),
                DeadlineKind::Sleep => turn.state.clock.wake(due.index),
                DeadlineKind::ListenerRetry => turn.state.listeners.retry(),
                DeadlineKind::ProcessRecheck => turn.state.processes.recheck(),
                DeadlineKind::GroupRecheck => turn.state.processes.recheck_groups(),
                DeadlineKind::Memory => turn.state.streams.on_memory_deadline(),
                DeadlineKind::Jobs => turn.state.on_jobs_deadline(),
                DeadlineKind::Requests => turn.state.requests.on_deadline(&mut turn.state.tasks),
                DeadlineKind::Congested => turn.state.congested.on_deadline(&mut turn.state.streams),
                DeadlineKind::Outbound => turn.state.on_outbound_deadline(),
                DeadlineKind::Cutoff => turn.state.on_cutoff(),
                DeadlineKind::Trim => turn.state.on_trim_deadline(),
                DeadlineKind::Timer if holds_timers => return false,
                DeadlineKind::Timer => match turn.state.timers.tick(due, now_nanos) {
                    Some(tick) => turn.fire_timer(tick),
                    None => return false,
                },
            }
            true
        });

        if self.state.grace_deadline().is_some_and(|deadline| deadline <= now) {
            self.end_grace();
        }
    }

    fn fire_timer(&mut self, tick: Tick) {
        match tick.payload {
            None => self.call(tick.owner, Call::Timer(TimerId(tick.timer))),
            Some(TimerPayload::Restart) => self.restart(tick.owner),
            Some(message) => self.call(tick.owner, Call::TimedMessage(message)),
        }
        self.state.timers.finish(tick.timer);
    }

    /// Sends what the last callbacks wrote.
    #[inline(always)]
    fn finish_turn(&mut self) {
        if self.runner.is_turn_due || !self.state.sleep_watchers.is_empty() {
            if !self.budget.is_spent {
                self.runner.phase = Phase::Exits;
            }
            self.call_before_sleep();
        }
        if self.state.shutdown != Shutdown::No {
            self.end_turn_of_shutdown();
        }
        self.flush();
        self.state.streams.settle_memory();
        self.state.watch_memory();
        if self.state.streams.take_freed_descriptor() {
            self.state.listeners.retry();
            self.state.remove_outbound();
        }
        if self.state.only_background_is_left() && self.state.is_settled() && !self.state.actors.is_empty() {
            self.state.stop_background();
            self.settle();
            self.flush();
        }
        if !self.budget.is_spent || !self.runner.is_due(self.state) {
            self.runner.phase = Phase::Waiting;
            self.runner.catch_up.end();
        }
    }
}
