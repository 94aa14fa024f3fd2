//! How streams end. Every way leads through `end`, and every owner is told once, through `take_outcome`.

use super::{Conn, Deferred, Stream, datagrams};
use crate::base::error::{Error, ErrorKind, Result};
use crate::driver::{CloseMode, Readable};
use crate::mailbox::shared::{MailboxShared, SystemMessage};
use crate::stream::detached::DetachedStream;
use crate::stream::layer::Ending;
use crate::stream::limits::Load;
use crate::stream::options::Transport;
use crate::stream::outcome::{CloseReason, Closed, Outcome, level_of};
use crate::stream::state::{Flags, Phase, Work, WriteState};
use std::io;
use std::sync::Arc;

/// How a stream's owner has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OwnerEnd {
    Stopped,
    Failed(ErrorKind),
    Panicked,
}

/// The outcome.
impl Conn<'_> {
    pub(super) fn reason(&self) -> Option<&CloseReason> {
        self.stream.outcome()?.reason()
    }

    fn set_reason(&mut self, reason: CloseReason) {
        self.stream.rare().outcome.set_reason(reason);
    }

    pub(super) fn count_discarded(&mut self, bytes: usize) {
        self.stream.rare().outcome.count_discarded(bytes);
    }

    /// Call this before a close, to mark the output as incomplete so that it ends in a reset. No reset is needed if the
    /// output has already ended, or if a closing handshake tells the peer of the failure.
    fn mark_cut_short(&mut self, cause: ErrorKind) {
        if self.stream.takes_writes() {
            self.note_hole(Ending::Failed(cause));
        }
    }

    /// Like `mark_cut_short`, for output that has been written and will not be sent.
    pub(super) fn note_hole(&mut self, ending: Ending) {
        self.shared.driver.note_ending();
        let is_cut_short = !self.stream.has_closing_handshake();
        self.stream.rare().outcome.set_cut_short(is_cut_short);
        if let Some(layers) = self.stream.codec.layers_mut() {
            layers.set_ending(ending, is_cut_short);
        }
    }

    fn is_cut_short(&self) -> bool {
        self.stream.outcome().is_some_and(Outcome::is_cut_short)
    }

    /// Whether the output is to end in a reset, and the transport has one.
    pub(super) fn ends_in_reset(&self) -> bool {
        self.is_cut_short() && self.stream.kind.has_reset()
    }

    /// A write failed, and not with the broken pipe that follows a proper FIN.
    pub(super) fn was_reset(&self) -> bool {
        let broken_pipe = ErrorKind::Io(io::ErrorKind::BrokenPipe);
        self.stream.state.output() == WriteState::Broken
            && !matches!(self.reason(), Some(CloseReason::Failed(error)) if error.kind() == broken_pipe)
    }

    pub(super) fn take_outcome(&mut self) -> Closed {
        self.detach_future();
        let closed = self.stream.rare.as_mut().map_or(&mut Outcome::default(), |rare| &mut rare.outcome).take_report();
        // Without an owner it has been counted, and is only being flushed.
        if self.owner.is_some() {
            self.shared.counts.closes.add(&closed.reason);
        }
        closed
    }
}

/// The ways to end.
impl Conn<'_> {
    pub fn shutdown_write(&mut self) {
        if self.stream.takes_writes() && self.stream.state.has(Flags::INPUT_FINISHED) {
            self.close();
        } else if self.stream.takes_writes() {
            self.stream.state.set_output(WriteState::Finishing);
            self.schedule(Work::Flush);
        }
    }

    /// Follows `on_eof`: a stream closes itself when both directions have ended.
    pub fn after_eof(&mut self) {
        let has_output_ended = self.stream.is_open() && !self.stream.takes_writes();
        if has_output_ended && !self.stream.load().is_some_and(Load::awaits_answers) {
            self.close();
        }
    }

    pub fn close(&mut self) {
        self.wind_down(Phase::Closing);
    }

    /// Closes like `close`, but reports `error`.
    pub fn close_with(&mut self, error: Error) {
        if self.reason().is_none() {
            self.set_reason(CloseReason::Failed(error));
        } else {
            log::log!(level_of(error.kind()), "{}, which had failed already: {error}", self.id());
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
        let phase = self.stream.state.phase();
        // It is promised to another handler, whatever becomes of its owner.
        if phase == Phase::Releasing && self.stream.outcome().is_some_and(Outcome::has_destination) {
            self.set_reason(CloseReason::Moved);
        } else if phase < Phase::Lingering {
            self.set_reason(CloseReason::OwnerStopped);
            // What was closed before the panic is whole.
            if owner_end == OwnerEnd::Panicked && phase < Phase::Closing {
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
    fn wind_down(&mut self, phase: Phase) {
        // Cancel any pending `on_connect`. Do so even if the stream has already failed, since its owner cannot know
        // that yet.
        self.stream.state.take(Flags::CONNECTED);
        // A layer may turn out to need its handshake for what has been written, or may fail on it.
        self.encode_batch(false);
        if self.stream.state.phase() >= phase {
            return;
        }
        self.note_ending();
        self.stream.state.set_phase(phase);
        match self.stream.state.output() {
            WriteState::Broken => return self.end(CloseMode::Fin),
            _ if self.stream.kind.is_connecting() && self.stream.queued() == 0 => return self.end(CloseMode::Fin),
            WriteState::Shut if !self.stream.kind.has_substreams() => return self.linger(),
            _ => self.stream.state.set_output(WriteState::Finishing),
        }
        self.schedule(Work::Flush);
        if !self.stream.state.has_socket_eof() {
            self.schedule(Work::Read);
        }
        if self.stream.queue.is_some() || self.stream.codec.layers().is_some() || self.stream.kind.may_finish_late() {
            self.stream.rare().progress.restart(self.shared.clock.now());
        } else {
            // With an idle timeout, the flush timeout would otherwise count from the last byte.
            self.stream.note_progress(&self.shared.clock);
        }
    }

    /// Tells the layers now why the stream is ending. By the time they finish, `on_close` may have taken the reason.
    fn note_ending(&mut self) {
        let ending = match self.reason() {
            None => return,
            Some(CloseReason::Failed(error)) => Ending::Failed(error.kind()),
            Some(_) => Ending::OwnerStopped,
        };
        if self.stream.awaits_close() {
            self.note_hole(ending);
        } else if let Some(layers) = self.stream.codec.layers_mut() {
            layers.set_ending(ending, false);
        }
    }

    /// The last byte has gone to the OS.
    pub(super) fn finish_output(&mut self) {
        if self.stream.kind.is_connecting() || self.stream.awaits_handshake() {
            return;
        }
        if self.stream.state.phase() == Phase::Releasing {
            return self.finish_release();
        }
        let is_closing = self.stream.state.phase() == Phase::Closing;
        if !self.ends_in_reset() {
            let Stream { kind, state, .. } = &*self.stream;
            let finished = if is_closing {
                kind.finish(&self.shared.driver, self.token(), state.has_socket_eof(), self.is_cut_short())
            } else {
                kind.shutdown_write(&self.shared.driver, self.token())
            };
            match finished {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return self.stream.state.set(Flags::FULL),
                Err(error) => return self.break_output(Error::plain_io("cannot write", error)),
            }
        }
        self.stream.state.set_output(WriteState::Shut);
        if is_closing {
            self.linger();
        }
    }

    /// All output has gone to the OS, so the owner can be told. The socket stays until the peer has finished too.
    fn linger(&mut self) {
        // A reset would destroy what the OS has yet to deliver.
        let is_done = if self.ends_in_reset() { self.in_transit() == 0 } else { self.stream.state.has_socket_eof() };
        if is_done || !self.stream.kind.is_connection() {
            return self.end(CloseMode::Fin);
        }
        self.stream.state.set_phase(Phase::Lingering);
        self.stream.rare().progress.restart(self.shared.clock.now());
        self.schedule(Work::Read);
    }

    /// Input that can still be read is delivered before the stream ends.
    pub(super) fn break_output(&mut self, error: Error) {
        self.discard_output();
        self.stream.state.set_output(WriteState::Broken);
        self.set_reason(CloseReason::Failed(error));
        if !self.stream.is_open() || self.stream.state.has(Flags::INPUT_FINISHED) {
            return self.end(CloseMode::Fin);
        }
        self.stream.state.note_readable(Readable::UntilBlocked);
        self.schedule(Work::Read);
    }

    pub(super) fn discard_output(&mut self) {
        if self.stream.has_waiting() {
            self.stream.rare().outcome.note_unfinished();
        }
        if let Some(mut queue) = self.stream.queue.take() {
            let lost =
                self.stream.kind.udp().map_or_else(|| queue.discard_waiting() + queue.total(), |udp| udp.discard());
            self.count_discarded(lost);
        }
    }

    pub fn abort(&mut self) {
        self.stream.state.take(Flags::CONNECTED);
        if self.owner.is_some() && self.stream.state.phase() < Phase::Lingering {
            self.set_reason(CloseReason::Aborted);
            self.end(CloseMode::Reset);
        }
    }

    /// Ends the stream because its loop is ending.
    pub fn end_for(&mut self, reason: impl FnOnce() -> CloseReason, mode: CloseMode) {
        // Its output is whole, and the OS may yet deliver it.
        if self.stream.state.phase() >= Phase::Lingering {
            return self.end(CloseMode::Fin);
        }
        self.set_reason(reason());
        self.end(mode);
    }

    /// Comes before a timeout ends the stream.
    pub fn note_late_finish(&mut self) {
        if self.stream.settings.has_trailer && self.stream.state.can_send() {
            self.stream.rare().outcome.note_unfinished();
        }
    }

    pub fn fail(&mut self, error: Error, mode: CloseMode) {
        // What a peer does while we linger is no failure of the stream's.
        if self.stream.state.phase() < Phase::Lingering {
            self.set_reason(CloseReason::Failed(error));
        }
        self.end(mode);
    }

    /// Closes the socket, now. If that loses output the peer gets a reset, so that half a reply never looks whole.
    pub fn end(&mut self, mode: CloseMode) {
        if self.stream.has_ended() {
            return;
        }
        // Send queued datagrams first. Each is complete, and was waiting only to share a system call.
        datagrams::send_queued(self);
        self.stream.state.set_phase(Phase::Ended);
        let is_whole = self.stream.queued() == 0 && !self.ends_in_reset() && !self.stream.awaits_close();
        let mode = if is_whole { mode } else { CloseMode::Reset };
        let has_failed = self.is_cut_short() || matches!(self.reason(), Some(CloseReason::Failed(_)));
        // Unlike the OS, nothing goes on sending what its streams have left with it.
        if self.stream.kind.has_substreams()
            && (has_failed || mode == CloseMode::Reset)
            && let bytes @ 1.. = self.in_transit()
        {
            self.count_discarded(bytes);
        }
        let token = self.token();
        self.stream.kind.close(&self.shared.driver, token, mode, has_failed);
        self.shared.freed_descriptor = true;
        self.stream.settings.leave_limits(|| self.stream.kind.peer());

        self.discard_output();
        if self.stream.state.can_send() {
            self.stream.state.set_output(WriteState::Shut);
        }
        self.leave_limits();
        if self.owner.is_none() {
            let closed = self.take_outcome();
            if closed.error().is_some() || closed.discarded > 0 {
                self.stream.log_close(self.id(), &closed, &self.shared.remote);
            }
            self.shared.deferred.push(Deferred::Remove(self.key));
        }
    }
}

/// Giving a connection away: to its owner as a socket, or to a handler on any loop.
impl Conn<'_> {
    pub fn release(&mut self) -> Result<(), Error> {
        self.check_open()?;
        if self.stream.settings.transport != Transport::Tcp {
            return Err(Error::invalid(format_args!("cannot release {}: it is not a TCP connection", self.id())));
        }
        self.begin_release("release")
    }

    pub fn move_to(&mut self, new_owner: &Arc<MailboxShared>) -> Result<(), Error> {
        if new_owner.is_closed() {
            return Err(Error::gone(new_owner.id));
        }
        self.check_open()?;
        self.begin_release("move")?;
        self.stream.rare().outcome.replace_destination(Some(new_owner.clone()));
        Ok(())
    }

    fn begin_release(&mut self, verb: &str) -> Result<(), Error> {
        let stream = &*self.stream;
        let problem = if matches!(stream.settings.transport, Transport::Carried(_)) {
            "it shares its socket with other streams"
        } else if !stream.kind.is_connection() {
            "it is not a connection"
        } else if stream.codec.layers().is_some() {
            "it has a layer, such as TLS, which cannot leave its loop; use `hand_over` within one loop, or \
                 `ListenOptions::deal_to` to choose the loop before any layer is added"
        } else if stream.codec.is_held_by_future() {
            "its `AsyncStream` has unread input"
        } else if stream.kind.is_connecting() {
            "it is still connecting"
        } else if !stream.takes_writes() {
            "it can no longer be written to"
        } else {
            self.wind_down(Phase::Releasing);
            return Ok(());
        };
        Err(Error::invalid(format_args!("cannot {verb} {}: {problem}", self.id())))
    }

    /// The stream has been flushed.
    fn finish_release(&mut self) {
        let unread = self.stream.codec.undelivered().to_vec();
        let reason = match self.stream.rare().outcome.replace_destination(None) {
            Some(new_owner) => self.send_to(&new_owner, unread).map(|()| CloseReason::Moved),
            None => match self.shared.driver.release(self.token()) {
                Ok(socket) => Ok(CloseReason::Released { socket: socket.into(), unread }),
                Err(error) => Err(Error::io("cannot release the socket", error)),
            },
        };
        self.set_reason(reason.unwrap_or_else(CloseReason::Failed));
        self.end(CloseMode::Fin);
    }

    fn send_to(&mut self, new_owner: &MailboxShared, unread: Vec<u8>) -> Result<(), Error> {
        if !Arc::ptr_eq(&new_owner.remote, &self.shared.remote) {
            self.shared.driver.end_recording("a stream moves to another loop");
        }
        if !new_owner.remote.admits(|| "a stream comes from another loop") {
            return Err(Error::gone(new_owner.id));
        }
        let socket =
            self.shared.driver.detach(self.token()).map_err(|error| Error::io("cannot move the stream", error))?;
        let mut detached =
            DetachedStream::new(socket, self.stream.settings.clone(), self.stream.kind.peer(), unread, None);
        detached.usage = self.take_usage();
        // Its places under the limits go with it.
        let settings = Arc::make_mut(&mut self.stream.settings);
        settings.limit = None;
        settings.address_limit = None;
        new_owner.post(SystemMessage::Stream(detached)).map_err(|_| Error::gone(new_owner.id))
    }
}

/// A graceful shutdown. A client's stream is read no more, and closes once it has been answered.
impl Conn<'_> {
    /// Returns whether the shutdown has to follow it. An outbound stream is still read, since it may bring replies.
    pub fn begin_draining(&mut self) -> bool {
        let is_followed = self.is_followed_by_shutdown();
        if is_followed && !self.stream.settings.is_outbound {
            self.stream.rare().load.get_or_insert_default().begin_draining();
            self.apply_task_limit();
        }
        is_followed
    }

    pub fn is_followed_by_shutdown(&self) -> bool {
        self.stream.is_open()
            && (self.stream.kind.is_connection() || self.stream.load().is_some_and(Load::has_requests))
    }

    pub fn close_for_shutdown(&mut self, is_unfinished: bool) {
        if is_unfinished {
            self.cut_short(Error::new(
                ErrorKind::ShutdownTimeout,
                "the shutdown could not wait for its tasks or the rest of its output",
            ));
        } else if self.would_confirm_unread_input() {
            self.cut_short(Error::new(ErrorKind::Truncated, "the shutdown has come before the end of its input"));
        } else if self.stream.is_open() {
            self.set_reason(CloseReason::OwnerStopped);
            self.close();
        }
    }

    /// A client that gets no replies takes an EOF to mean that all has arrived. Others may lose a reply to a reset.
    fn would_confirm_unread_input(&self) -> bool {
        !self.stream.state.has(Flags::HAS_WRITTEN) && !self.stream.has_closing_handshake() && self.has_input_waiting()
    }

    /// Comes before the end of the grace time. The OS goes on sending, but discards the rest if the peer sends anything.
    pub fn warn_if_undelivered(&self) {
        if self.stream.state.phase() == Phase::Lingering
            && !self.shared.driver.has_old_turns()
            && let bytes @ 1.. = self.in_transit()
        {
            log::warn!("{}: the shutdown's grace time ended, and its last {bytes} bytes may not arrive", self.id());
        }
    }

    /// What to tell the owner of a closing stream that is yet to be flushed. `None` if `on_adopt` must come first.
    pub fn take_early_outcome(&mut self) -> Option<Closed> {
        (!self.stream.is_open() && !self.stream.state.has(Flags::ADOPTED)).then(|| self.take_outcome())
    }
}
