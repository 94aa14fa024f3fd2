//! How streams end. Every way leads through `end`, and every owner is told once, through `take_outcome`.

mod counts;
mod outcome;
mod shutdown;

pub use counts::CloseCounts;
pub use outcome::{CloseReason, Closed};

use super::conn::{Conn, Deferred, Phase};
use super::kind::Kind;
use super::output::WriteState;
use super::pipeline::layer::Ending;
use super::schedule::Pending;
use crate::base::error::{Error, ErrorKind};
use crate::base::table::{Index, Sparse};
use crate::driver::CloseMode;
use crate::mailbox::shared::MailboxShared;
use std::sync::Arc;
use std::{io, mem};

/// What is known so far of how a stream ends.
#[derive(Default)]
struct Outcome {
    /// `None` stands for a clean close.
    reason: Option<CloseReason>,
    discarded: usize,
    /// Its output may end in the middle of a reply, so a reset follows it in place of an EOF.
    is_cut_short: bool,
    /// Where it goes once it is released.
    destination: Option<Arc<MailboxShared>>,
}

/// How a stream's owner has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OwnerEnd {
    Stopped,
    Failed(ErrorKind),
    Panicked,
}

#[derive(Default)]
pub(super) struct Outcomes(Sparse<Outcome>);

impl Outcomes {
    /// No other stream from `extent` on is left.
    pub fn remove(&mut self, stream: Index, extent: usize) {
        self.0.remove(stream);
        self.0.fit(extent);
    }
}

/// The outcome.
impl Conn<'_> {
    fn outcome(&self) -> Option<&Outcome> {
        self.shared.outcomes.0.get(self.key.index())
    }

    fn outcome_mut(&mut self) -> &mut Outcome {
        self.shared.outcomes.0.get_or_default(self.key.index())
    }

    pub(super) fn reason(&self) -> Option<&CloseReason> {
        self.outcome()?.reason.as_ref()
    }

    /// The first reason is the cause of any later one.
    pub(super) fn set_reason(&mut self, reason: CloseReason) {
        self.outcome_mut().reason.get_or_insert(reason);
    }

    pub(super) fn discarded(&self) -> usize {
        self.outcome().map_or(0, |outcome| outcome.discarded)
    }

    pub(super) fn count_discarded(&mut self, bytes: usize) {
        self.outcome_mut().discarded += bytes;
    }

    pub(super) fn is_cut_short(&self) -> bool {
        self.outcome().is_some_and(|outcome| outcome.is_cut_short)
    }

    /// Comes before a close. Output that has been ended already is whole, and so is reported by a closing handshake.
    fn mark_cut_short(&mut self, cause: ErrorKind) {
        if !self.stream.output.takes_writes() {
            return;
        }
        self.shared.driver.note_ending();
        self.outcome_mut().is_cut_short = !self.stream.has_closing_handshake();
        let is_cut_short = self.is_cut_short();
        if let Some(layers) = self.stream.pipeline.layers_mut() {
            layers.set_ending(Ending::Failed(cause), is_cut_short);
        }
    }

    /// Whether the output is to end in a reset, and the transport has one.
    pub(super) fn ends_in_reset(&self) -> bool {
        self.is_cut_short() && matches!(self.stream.kind, Kind::Tcp(_) | Kind::Channel(_))
    }

    pub(super) fn set_destination(&mut self, destination: Arc<MailboxShared>) {
        self.outcome_mut().destination = Some(destination);
    }

    pub(super) fn take_destination(&mut self) -> Option<Arc<MailboxShared>> {
        self.outcome_mut().destination.take()
    }

    /// It is promised to another handler, whatever becomes of its owner.
    fn is_moving(&self) -> bool {
        self.stream.phase == Phase::Releasing && self.outcome().is_some_and(|outcome| outcome.destination.is_some())
    }

    /// A write failed, and not with the broken pipe that follows a proper FIN.
    pub(super) fn was_reset(&self) -> bool {
        let broken_pipe = ErrorKind::Io(io::ErrorKind::BrokenPipe);
        self.stream.output.state() == WriteState::Broken
            && !matches!(self.reason(), Some(CloseReason::Failed(error)) if error.kind() == broken_pipe)
    }

    pub(super) fn take_outcome(&mut self) -> Closed {
        self.detach_future();
        let mut closed = Closed { reason: CloseReason::Finished, discarded: 0 };
        if let Some(outcome) = self.shared.outcomes.0.get_mut(self.key.index()) {
            closed.reason = outcome.reason.take().unwrap_or(CloseReason::Finished);
            closed.discarded = mem::take(&mut outcome.discarded);
        }
        // Without an owner it has been counted, and is only being flushed.
        if self.owner.is_some() {
            self.shared.closes.add(&closed.reason);
        }
        closed
    }
}

/// The ways to end.
impl Conn<'_> {
    pub fn close(&mut self) {
        self.wind_down(Phase::Closing);
    }

    /// Closes like `close`, but reports `error`.
    pub fn close_with(&mut self, error: Error) {
        if self.reason().is_none() {
            self.set_reason(CloseReason::Failed(error));
        } else {
            log::log!(outcome::level_of(error.kind()), "{}, which had failed already: {error}", self.id());
        }
        self.close();
    }

    /// Like `close_with`, but the peer sees that its reply is not whole.
    pub fn cut_short(&mut self, error: Error) {
        self.mark_cut_short(error.kind());
        self.close_with(error);
    }

    /// Closes a stream because its owner is stopping, and says what to tell the owner. Follow it with `disown`.
    pub fn close_for_owner(&mut self, owner_end: OwnerEnd) -> Closed {
        if self.is_moving() {
            self.set_reason(CloseReason::Moved);
        } else if self.stream.phase < Phase::Lingering {
            self.set_reason(CloseReason::OwnerStopped);
            // What was closed before the panic is whole.
            if owner_end == OwnerEnd::Panicked && self.stream.phase < Phase::Closing {
                self.end(CloseMode::Reset);
            } else {
                if let OwnerEnd::Failed(cause) = owner_end {
                    self.mark_cut_short(cause);
                }
                self.with_future_in_step(Self::close);
            }
        }
        self.take_outcome()
    }

    /// Takes no more writes, and flushes, in order to close or to release.
    pub(super) fn wind_down(&mut self, phase: Phase) {
        self.withdraw_on_connect();
        // A layer may turn out to need its handshake for what has been written, or may fail on it.
        self.encode_batch();
        if self.stream.phase >= phase {
            return;
        }
        self.stream.phase = phase;
        self.set_layers_ending();
        match self.stream.output.state() {
            WriteState::Broken => return self.end(CloseMode::Fin),
            _ if self.stream.kind.is_connecting() && self.stream.queued() == 0 => return self.end(CloseMode::Fin),
            // That has ended only the datagrams of a session.
            WriteState::Shut if !matches!(self.stream.kind, Kind::Session(_)) => return self.linger(),
            WriteState::Open | WriteState::Finishing | WriteState::Shut => {
                self.stream.output.set_state(WriteState::Finishing)
            }
        }
        self.schedule_flush();
        if !self.stream.input.has_socket_eof() {
            self.schedule_read();
        }
        let stream = &*self.stream;
        if stream.output.has_queue() || stream.pipeline.layers().is_some() || stream.kind.may_finish_late() {
            self.restart_progress();
        }
        self.relieve();
    }

    /// The reason may have gone to the owner by the time that the layers finish.
    fn set_layers_ending(&mut self) {
        let ending = match self.reason() {
            None => return,
            Some(CloseReason::Failed(error)) => Ending::Failed(error.kind()),
            Some(_) => Ending::OwnerStopped,
        };
        if let Some(layers) = self.stream.pipeline.layers_mut() {
            layers.set_ending(ending, false);
        }
    }

    /// No `on_connect` follows a call that ends the stream, even if it has failed already, which its owner cannot know.
    fn withdraw_on_connect(&mut self) {
        self.stream.pending.take(Pending::CONNECTED);
    }

    /// All output has gone to the OS, so the owner can be told. The socket stays until the peer has finished too.
    pub(super) fn linger(&mut self) {
        // A reset would destroy what the OS has yet to deliver.
        let is_done = if self.ends_in_reset() { self.in_transit() == 0 } else { self.stream.input.has_socket_eof() };
        if is_done || !self.stream.kind.is_connection() {
            return self.end(CloseMode::Fin);
        }
        self.stream.phase = Phase::Lingering;
        self.restart_progress();
        self.schedule_event();
        self.schedule_read();
        self.update_deadline();
    }

    pub fn abort(&mut self) {
        self.withdraw_on_connect();
        if self.owner.is_some() && self.stream.phase < Phase::Lingering {
            self.set_reason(CloseReason::Aborted);
            self.end(CloseMode::Reset);
        }
    }

    /// Ends the stream because its loop is ending.
    pub fn end_for(&mut self, reason: impl FnOnce() -> CloseReason, mode: CloseMode) {
        // Its output is whole, and the OS may yet deliver it.
        if self.stream.phase >= Phase::Lingering {
            return self.end(CloseMode::Fin);
        }
        self.set_reason(reason());
        self.end(mode);
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error, mode: CloseMode) {
        // What a peer does while we linger is no failure of the stream's.
        if self.stream.phase < Phase::Lingering {
            self.set_reason(CloseReason::Failed(error));
        }
        self.end(mode);
    }

    /// Closes the socket, now. If that loses output the peer gets a reset, so that half a reply never looks whole.
    pub(super) fn end(&mut self, mode: CloseMode) {
        if self.stream.phase == Phase::Ended {
            return;
        }
        self.before_end();
        self.stream.phase = Phase::Ended;
        let is_whole = self.stream.queued() == 0 && !self.ends_in_reset();
        self.close_transport(if is_whole { mode } else { CloseMode::Reset });
        self.shared.freed_descriptor = true;
        self.stream.settings.leave_limits(|| self.stream.kind.peer());

        self.discard_output();
        if self.stream.output.can_send() {
            self.stream.output.set_state(WriteState::Shut);
        }
        self.cancel_timeouts();
        self.leave_budget();
        if self.owner.is_some() {
            return self.schedule_event();
        }
        let closed = self.take_outcome();
        if closed.error().is_some() || closed.discarded > 0 {
            closed.log(self.id(), self.stream.kind.peer());
        }
        self.report_lost_output(&closed);
        self.shared.deferred.push(Deferred::Remove(self.key));
    }

    /// No handler is told how the stream has ended. If that lost the program's results, `run` must fail.
    pub fn report_lost_output(&self, closed: &Closed) {
        let Some(place) = self.stream.settings.results else { return };
        let Some(error) = closed.error() else { return };
        let is_lost = match error.kind() {
            // Its reader has had enough.
            ErrorKind::Io(io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => false,
            ErrorKind::Io(_) | ErrorKind::Panic => true,
            _ => closed.discarded > 0,
        };
        if is_lost {
            let loss = Error::new(error.kind(), format_args!("output to {place} was lost"));
            self.shared.remote.report_loss(loss.caused_by(error.clone()));
        }
    }
}
