//! Sending what is queued, and shutting the output down after the last of it.

use super::{Queue, Waiting, WriteState};
use crate::base::error::Error;
use crate::buffer::Unreadable;
use crate::driver::{CloseMode, Readable};
use crate::stream::close::CloseReason;
use crate::stream::conn::{Conn, Phase};
use crate::stream::schedule::Pending;
use std::io::{self, ErrorKind};

impl Conn<'_> {
    /// Sends older output for which there is room again, unless a flush is about to.
    pub(in crate::stream) fn serve_backlog(&mut self) {
        self.stream.pending.take(Pending::BACKLOG);
        if self.stream.pending.set(Pending::FLUSH) {
            self.flush();
        }
    }

    /// Afterwards the stream refers to the gather buffer no longer.
    #[inline(always)]
    pub(in crate::stream) fn flush(&mut self) {
        if self.stream.output.state == WriteState::Finishing {
            self.finish_layers();
        }
        self.send_queued();
        self.stream.pending.take(Pending::FLUSH);
        self.count_layers();
        if let Some(queue) = self.stream.output.queue.take_if(|queue| queue.total() == 0) {
            self.shared.spare_queues.give(queue);
            self.announce_written();
        }
        if self.stream.output.has_queue() {
            self.keep_backlog();
        } else if self.stream.output.state == WriteState::Finishing {
            self.finish_output();
        }
        self.update_interest();
        if !self.stream.is_open() {
            self.update_deadline();
        }
    }

    #[inline(never)]
    fn keep_backlog(&mut self) {
        self.store_batch();
        self.stream.output.stop_gathering();
        let has_more =
            |queue: &Queue| queue.ready() > 0 || matches!(queue.first_waiting(), Some(Waiting::Datagram(..)));
        if self.stream.output.is_writable && self.stream.output.queue().is_some_and(has_more) {
            self.schedule_backlog();
        }
    }

    /// Sends until the queue is empty, the socket is full or the turn's limit is reached.
    #[inline(always)]
    pub(in crate::stream) fn send_queued(&mut self) {
        if self.stream.pipeline.joins_writes() {
            self.encode_batch_and_send();
        }
        let token = self.token();
        let mut room = self.shared.write_limit;
        while room > 0
            && self.stream.output.is_writable
            && let Some(queue) = self.stream.output.queue_mut().filter(|queue| queue.ready() > 0)
        {
            match queue.send(
                room,
                &self.shared.gather,
                #[inline(always)]
                |slices| self.stream.kind.write(&self.shared.driver, token, slices),
            ) {
                Ok(0) => return self.break_output(ErrorKind::WriteZero.into()),
                Ok(count) => {
                    room -= count;
                    self.note_sent(count);
                }
                Err(error) if self.waits_for_room(&error) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return self.break_output(error),
            }
        }
        match self.stream.output.queue().and_then(Queue::first_waiting) {
            None => {}
            Some(Waiting::Datagram(..)) => self.send_waiting_datagrams(),
            Some(Waiting::Source(_) | Waiting::Write(..)) => self.request_chunk(),
        }
        self.relieve_if_drained();
    }

    /// Comes before a timeout, since the peer may have made room that is too small, or too recent, for an event.
    pub(in crate::stream) fn retry_output(&mut self) {
        if self.stream.output.has_queue() && !self.stream.kind.is_connecting() {
            self.stream.output.is_writable = true;
            self.schedule_flush();
            self.send_queued();
        }
    }

    pub fn shutdown_write(&mut self) {
        if !self.stream.output.takes_writes() {
            return;
        }
        if self.stream.input.is_finished() {
            return self.close();
        }
        self.stream.output.set_state(WriteState::Finishing);
        self.schedule_flush();
    }

    /// The last byte has gone to the OS.
    #[inline(never)]
    fn finish_output(&mut self) {
        if self.stream.kind.is_connecting() || self.stream.awaits_handshake() {
            return;
        }
        if self.stream.phase == Phase::Releasing {
            return self.finish_release();
        }
        let is_closing = self.stream.phase == Phase::Closing;
        let is_about_to_close = is_closing && self.stream.input.has_socket_eof();
        let shut_down = if self.ends_in_reset() { Ok(()) } else { self.shut_down_transport(is_about_to_close) };
        match shut_down {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return self.stream.output.set_writable(false),
            Err(error) => return self.break_output(error),
        }
        self.stream.output.set_state(WriteState::Shut);
        self.schedule_event();
        if is_closing {
            self.linger();
        }
    }

    #[cold]
    pub(super) fn break_output(&mut self, error: io::Error) {
        if error.get_ref().is_some_and(|cause| cause.is::<Unreadable>()) {
            return self.fail(Error::new(crate::base::error::ErrorKind::Panic, error), CloseMode::Reset);
        }
        self.break_output_for(Error::plain_io("cannot write", error));
    }

    pub(in crate::stream) fn break_output_for(&mut self, error: Error) {
        self.discard_output();
        self.stream.output.set_state(WriteState::Broken);
        self.set_reason(CloseReason::Failed(error));
        if !self.stream.is_open() || self.stream.input.is_finished() {
            return self.end(CloseMode::Fin);
        }
        self.stream.input.note_readable(Readable::UntilBlocked);
        self.schedule_event();
        self.schedule_read();
    }

    pub(in crate::stream) fn discard_output(&mut self) {
        self.relieve();
        if let Some(mut queue) = self.stream.output.queue.take() {
            let lost = queue.discard_waiting() + queue.total();
            self.count_discarded(lost);
        }
    }
}
