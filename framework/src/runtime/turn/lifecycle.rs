//! The part of a turn that starts, warns and stops handlers.
//!
//! This comes before all other work, so nothing else ever meets a handler that has not started or is half stopped.

use super::{Turn, tracing};
use crate::base::error::{Error, Panic, Result, drop_guarded};
use crate::base::id::{HandlerId, StreamId};
use crate::base::table::{Index, Key, fit};
use crate::sync::pulse::Site;

use crate::mailbox::shared::{ChildExit, SystemMessage};
use crate::runtime::actors::Stage;
use crate::runtime::context::Context;
use crate::runtime::dyn_handler::{Call, DynHandler, HandlerCell};
use crate::runtime::shutdown::{Next, Parting};
use crate::runtime::state::Shutdown;
use crate::source::timer::TimerPayload;
use crate::stream::{OwnerEnd, StreamEvent};
use std::time::Instant;

/// How many timers, tasks or messages of a stopping handler are dropped between two looks at a pump's budget.
const DROPS_PER_STEP: usize = 64;

impl Turn<'_> {
    #[inline(always)]
    pub(super) fn settle(&mut self) {
        if !self.state.is_settled() {
            self.take_lifecycle_steps();
        }
    }

    #[cold]
    fn take_lifecycle_steps(&mut self) {
        while !self.state.is_settled() && !self.budget.is_spent {
            self.lifecycle_step();
            self.check_budget();
        }
    }

    /// Makes at most one callback.
    #[cold]
    fn lifecycle_step(&mut self) {
        if let Some((handler, dyn_handler)) = self.state.pending_start.pop_front() {
            self.start(handler.index(), dyn_handler);
        } else if self.state.drain.has_just_begun() {
            self.state.note_backlogs();
            self.keep_to_grace();
        } else if let Some((stream, parting)) = self.state.streams_to_end.pop_front() {
            self.end_stream(stream, parting);
        } else if self.state.actors.is_tearing_down() {
            if let Some(handler) = self.state.actors.next_to_tear_down() {
                self.tear_down(handler);
            }
        } else if self.state.streams.waiting_to_be_freed() > 0 {
            if let Some((stream, event)) = self.state.streams.next_event_to_free() {
                self.deliver_stream_event(stream, event);
            }
            if self.state.streams.waiting_to_be_freed() == 0 {
                self.state.streams.check_memory();
            }
        } else if let Some(handler) = self.state.actors.next_to_shut_down() {
            self.keep_to_grace();
            // One that started after the shutdown began may have opened some.
            if self.state.listeners.close_one_for_shutdown(handler.index()) {
                return self.state.actors.queue_shutdown(handler);
            }
            self.call(handler.index(), Call::Shutdown);
            self.state.note_warned(handler);
        }
    }

    fn end_stream(&mut self, stream: Key, parting: Parting) {
        match parting {
            Parting::Overdue => self.state.abort_overdue_stream(stream),
            // A handler that has failed meanwhile gets no more callbacks, and its teardown closes the stream.
            Parting::Client if !self.state.has_sound_owner(stream) => {}
            Parting::Client => {
                if let Some(closed) = self.state.streams.with(stream, |conn| conn.take_early_outcome()).flatten() {
                    self.deliver_stream_event(stream, StreamEvent::Closed(closed));
                }
            }
        }
    }

    fn start(&mut self, handler: Index, dyn_handler: Box<dyn DynHandler>) {
        self.runner.insert(handler, dyn_handler);
        self.call(handler, Call::Start);
    }

    /// Takes a handler whose children are gone one step further. Every handler ends here.
    fn tear_down(&mut self, handler: Key) {
        let index = handler.index();
        let is_stopping = self.state.actors.table().get(handler).is_some_and(|actor| actor.stage == Stage::Stopping);
        let is_loop_ending = self.state.shutdown != Shutdown::No || self.state.actors.is_stopping_all();
        if is_stopping && is_loop_ending && self.deliver_last_message(handler) {
            return;
        }
        let streams = &mut self.state.streams;
        let Some(actor) = self.state.actors.get_mut(handler) else { return };
        match (actor.stage, streams.first_of(Some(index))) {
            (Stage::Running | Stage::AwaitingRestart | Stage::Stopping, _) => {
                actor.stage = Stage::Closing { newer: streams.next_key() }
            }
            (stage, Some(stream)) => {
                let end = match actor.failure_kind() {
                    _ if stage == Stage::Panicked => OwnerEnd::Panicked,
                    Some(kind) => OwnerEnd::Failed(kind),
                    None => OwnerEnd::Stopped,
                };
                let closed = streams.with(stream, |conn| conn.close_for_owner(end));
                let closed = closed.expect("the key was just found");
                tracing::closed(self.state, stream, &closed);
                match stage {
                    Stage::Closing { newer } if stream.serial() < newer.serial() => {
                        self.call(index, Call::Close(StreamId(stream), closed));
                    }
                    _ => self.state.streams.log_close(StreamId(stream), &closed),
                }
                self.state.disown(stream);
            }
            (Stage::Closing { .. }, None) => {
                actor.stage = Stage::Stopped;
                self.call(index, Call::Stop);
            }
            (Stage::Stopped | Stage::Panicked, None) => self.remove(handler),
        }
    }

    /// Ends a few of the things that the handler still owns, or else the handler.
    fn remove(&mut self, handler: Key) {
        let index = handler.index();
        let state = &mut *self.state;
        if state.listeners.close_one_of(index)
            || state.processes.abandon_one_of(index, &mut state.streams)
            || state.watches.remove_one_of(index)
            || state.close_one_file_of(index)
        {
            return;
        }
        if (0..DROPS_PER_STEP).all(|_| state.timers.cancel_one_of(index) || state.end_one_task_of(index)) {
            return;
        }
        state.sleep_watchers.remove(&handler);
        let is_restarted = self.schedule_restart(handler);
        // Otherwise a signal that came before the restart would kill the process.
        if !is_restarted || self.state.driver.has_old_turns() {
            self.state.signals.unwatch(handler);
        }
        if is_restarted || self.dyn_handler(index).discard_mail(DROPS_PER_STEP) {
            return;
        }
        drop_guarded(self.runner.handlers[handler.index() as usize].take());
        let end = self.state.actors.remove(handler);
        self.state.fit_owners();
        fit(&mut self.runner.handlers, self.state.actors.table().extent());
        match end {
            // A parent that is stopping would only drop it.
            (Some(parent), None) if !self.state.actors.is_running(self.state.actors.key_at(parent)) => {}
            (Some(parent), failure) => {
                let exit = ChildExit { child: HandlerId(handler), failure, remote: self.state.inbox.remote.clone() };
                _ = self.dyn_handler(parent).shared().post(SystemMessage::ChildStopped(exit));
            }
            (None, None) => {}
            (None, Some(failure)) => {
                self.state.tape.note_failure(Some(handler), &failure);
                self.state.inbox.remote.failed_at.get_or_init(Instant::now);
                match self.runner.failure {
                    None => self.runner.failure = Some(failure),
                    Some(_) => log::error!("{failure}"),
                }
                self.state.shut_down();
            }
        }
    }

    /// Arranges a restart, if the handler is supervised and within its limit.
    fn schedule_restart(&mut self, handler: Key) -> bool {
        let now = self.state.driver.now();
        let Some(actor) = self.state.actors.get_mut(handler).filter(|_| !self.state.drain.is_announced()) else {
            return false;
        };
        let Some(supervision) = &mut actor.supervision else { return false };
        let Some(failure) = actor.failure.take() else { return false };
        let Some(delay) = supervision.next_delay(now) else {
            actor.failure = Some(Error::restart_limit(supervision.restarts, failure));
            actor.supervision = None;
            return false;
        };
        log::error!("{failure}; restarting it in {delay:?}");
        actor.stage = Stage::AwaitingRestart;
        self.dyn_handler(handler.index()).drop_handler();
        self.state.timers.add(handler.index(), now, delay, None, Some(TimerPayload::Restart));
        true
    }

    pub(super) fn restart(&mut self, handler: Index) {
        let key = self.state.actors.key_at(handler);
        let now = self.state.driver.now();
        if let Some(actor) = self.state.actors.get_mut(key) {
            actor.stage = Stage::Running;
            if let Some(supervision) = &mut actor.supervision {
                supervision.started = now;
            }
        }
        self.state.meter.restarts += 1;
        tracing::restarted(self.state, handler);
        self.state.actors.on_mail(key);
        self.state.signals.release(key);
        self.call(handler, Call::Restart);
    }

    #[cold]
    pub(super) fn on_panic(&mut self, handler: Index, callback: &str, panic: Panic) {
        self.state.streams.writer().end_pacing(None);
        let error = Error::panic(format_args!("{}::{callback}", self.state.actors.name_at(handler)), panic);
        let key = self.state.actors.key_at(handler);
        self.fail_if_tested(&error);
        self.fail(handler, error);
        if let Some(actor) = self.state.actors.get_mut(key) {
            actor.stage = Stage::Panicked;
        }
    }

    /// Cuts the present turn short at the cutoff or the end of the grace time, however much each source still has.
    fn keep_to_grace(&mut self) {
        if let Some(deadline) = self.state.grace_deadline()
            && self.runner.is_in_run
        {
            let deadline = self.state.drain.cutoff().map_or(deadline, |cutoff| cutoff.min(deadline));
            self.budget.end_at(self.state.driver.now(), deadline);
        }
    }

    /// Once the cutoff or the end of the grace time has come, that goes before all other work.
    #[cold]
    pub(super) fn begin_turn_of_shutdown(&mut self) {
        self.state.drain.membership.begin_turn();
        let Some(deadline) = self.state.grace_deadline() else { return };
        let now = self.state.driver.now();
        if self.state.drain.cutoff().is_some_and(|cutoff| cutoff <= now) {
            self.state.on_cutoff();
        }
        self.keep_to_grace();
        if deadline <= now {
            self.end_grace();
        }
    }

    #[cold]
    pub(super) fn end_turn_of_shutdown(&mut self) {
        loop {
            let next = self.state.advance_shutdown();
            self.settle();
            if next != Next::Again {
                self.runner.is_turn_due |= next == Next::Turn;
                return;
            }
        }
    }

    /// Aborts what is left of a shutdown. A stream opened by the last callbacks meets the same end a turn later.
    pub(super) fn end_grace(&mut self) {
        self.state.on_cutoff();
        self.settle();
        self.state.streams.flush_all();
        self.state.streams_to_end = self.state.streams.keys().into_iter().map(|key| (key, Parting::Overdue)).collect();
        self.state.actors.stop_all();
        self.settle();
        if self.state.is_settled() && !(self.is_pump && self.state.extend_grace_for_files()) {
            self.state.abandon_jobs();
        }
    }

    /// Runs the host's code as if it were one of the handler's callbacks.
    pub fn lend<H: ?Sized + 'static, M: 'static, T>(
        &mut self,
        handler: HandlerId,
        code: impl FnOnce(&mut H, &mut Context<M>) -> T,
    ) -> Result<T, Error> {
        let index = handler.0.index();
        while self.state.actors.is_running(handler.0) && !self.runner.has_started(index) {
            self.lifecycle_step();
        }
        self.state.actors.check_running(handler).inspect_err(|_| self.flush())?;
        let lent = self.enter(index, Site::With, None, |dyn_handler, scope| {
            dyn_handler.cell().downcast_mut::<HandlerCell<H, M>>().map(|cell| cell.lend(scope, code))
        });
        let result = match lent {
            Ok(value) => value.ok_or_else(|| Error::gone(handler)),
            Err(panic) => {
                self.on_panic(index, "with", panic.clone());
                // Before the flush, which would send half a reply.
                self.settle();
                Err(Error::panic("the closure given to `with`", panic))
            }
        };
        self.runner.is_turn_due = !self.state.sleep_watchers.is_empty() || self.state.shutdown != Shutdown::No;
        self.flush();
        result
    }
}
