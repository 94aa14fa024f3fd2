//! Noticing that the peer has gone while the stream is not being read: it is paused, or its input has ended.

use crate::base::error::Error;
use crate::driver::CloseMode;
use crate::stream::conn::Conn;
use crate::stream::output::WriteState;
use std::time::{Duration, Instant};

/// How often the socket is asked, where the poller says nothing of one that waits for no event.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ResetWatch {
    /// The next check or, once the connection is broken, the stream's end.
    due: Option<Instant>,
    is_broken: bool,
    /// Its handler has written to it since the reset, so what its input causes is work for nobody.
    is_answered: bool,
}

impl Conn<'_> {
    #[inline]
    fn is_unread_connection(&self) -> bool {
        let stream = &*self.stream;
        (stream.flow.is_paused() || stream.input.is_finished())
            && stream.is_open()
            && stream.kind.is_connection()
            && !stream.kind.is_connecting()
    }

    fn reset_watch(&self) -> Option<&ResetWatch> {
        self.shared.timeouts.resets.get(self.key.index())
    }

    fn watch_reset(&mut self, delay: Duration, is_broken: bool) {
        let due = self.shared.driver.now().checked_add(delay);
        *self.shared.timeouts.resets.get_or_default(self.key.index()) =
            ResetWatch { due, is_broken, is_answered: false };
        self.update_deadline();
    }

    /// Follows the stream's part of a turn, which also follows each pause and each failed write.
    #[inline]
    pub(in crate::stream) fn watch_for_reset(&mut self) {
        if self.is_unread_connection() {
            self.watch_unread_connection();
        }
    }

    #[inline(never)]
    fn watch_unread_connection(&mut self) {
        // The event may have come before the pause.
        if self.stream.input.may_have_hung_up() {
            self.check_for_reset();
        }
        if !self.stream.is_open() || self.reset_watch().is_some_and(|watch| watch.is_broken) {
            return;
        }
        if self.stream.output.state() == WriteState::Broken {
            self.limit_time_to_resume();
        } else if self.reset_watch().is_none() && !self.shared.driver.reports_resets() {
            self.watch_reset(CHECK_INTERVAL, false);
        }
    }

    #[inline(never)]
    pub(in crate::stream) fn check_for_reset(&mut self) {
        if self.is_unread_connection() && self.has_only_input_left() {
            if !self.reset_watch().is_some_and(|watch| watch.is_broken) {
                self.watch_reset(self.options().flush_timeout, true);
            }
            return;
        }
        // With output queued, the next write finds out.
        if self.is_unread_connection()
            && self.stream.output.state() != WriteState::Broken
            && !self.stream.output.has_queue()
            && let Some(error) = self.take_transport_error()
        {
            self.break_output_for(Error::plain_io("cannot read", error));
        }
    }

    /// Then a read finds out whether it has lost anything.
    fn has_only_input_left(&self) -> bool {
        self.stream.output.state() == WriteState::Shut
            && self.stream.kind.channel().is_some_and(|channel| channel.is_closed_by_peer())
    }

    /// The connection is broken, but what came before can still be delivered if the stream is resumed soon.
    fn limit_time_to_resume(&mut self) {
        if !self.was_reset() {
            // The peer had finished properly, so its input is whole.
            self.watch_reset(self.options().flush_timeout, true);
        } else if self.stream.pipeline.has_input() || self.unread_in_transport() > 0 {
            self.watch_reset(self.options().linger, true);
        } else {
            self.end(CloseMode::Fin);
        }
    }

    /// A write has come after the output failed.
    #[cold]
    pub(in crate::stream) fn note_write_after_failure(&mut self) {
        if !self.was_reset() {
            return;
        }
        if self.is_paused_for_tasks() && self.shared.writer.cause.source() == Some(self.key) {
            return self.end(CloseMode::Fin);
        }
        if !self.reset_watch().is_some_and(|watch| watch.is_broken) {
            self.watch_reset(self.options().linger, true);
        }
        if let Some(watch) = self.shared.timeouts.resets.get_mut(self.key.index()) {
            watch.is_answered = true;
        }
    }

    /// A pause may have ended.
    pub(in crate::stream) fn note_resumed(&mut self) {
        // Such a stream is resumed again and again, and a flood that ends in a reset must not outlast it so.
        let keeps_deadline = |watch: &ResetWatch| watch.is_answered || self.has_rate() && self.was_reset();
        if !self.stream.flow.is_paused() && self.reset_watch().is_some_and(|watch| !keeps_deadline(watch)) {
            self.shared.timeouts.resets.remove(self.key.index());
        }
    }

    pub(super) fn reset_deadline(&self) -> Option<Instant> {
        self.reset_watch()?.due.filter(|_| self.stream.is_open())
    }

    pub(super) fn on_reset_deadline(&mut self) {
        if self.shared.timeouts.resets.remove(self.key.index()).is_some_and(|watch| watch.is_broken) {
            if self.has_only_input_left()
                && let Some(error) = self.take_transport_error()
            {
                return self.fail(Error::plain_io("cannot read", error), CloseMode::Fin);
            }
            return self.end(CloseMode::Fin);
        }
        self.check_for_reset();
        self.watch_for_reset();
    }
}
