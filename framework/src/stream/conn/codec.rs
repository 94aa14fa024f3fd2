//! Adding, calling and finishing a stream's layers, and giving the stream a framing or a future.
//!
//! If the bottom layer joins writes, the queue's batch holds its input, and is encoded when the stream is flushed.

use super::Conn;
use crate::base::deadline::Moment;
use crate::base::error::{Error, Result};
use crate::buffer::LARGE;
use crate::driver::Output;
use crate::stream::async_io::{AsyncShared, AsyncStream, CloseRequest, Status, change_and_wake};
use crate::stream::codec::{Handshake, Scratch, Stack};
use crate::stream::framing::Framer;
use crate::stream::layer::{Ending, Layer, LayerFactory, Tag};
use crate::stream::outcome::CloseReason;
use crate::stream::output::Payload;
use crate::stream::state::{Flags, Phase, Work, WriteState};
use crate::sync::remote::Notice;
use std::cell::RefCell;
use std::io;
use std::rc::Rc;

/// A write passes down by recursion, so this keeps it to a small part of a thread's stack.
const MOST_LAYERS: usize = 128;

impl Conn<'_> {
    /// Closes a stream of datagrams that is given `what`, since ignoring a layer could send a secret in the clear.
    /// Returns whether the stream is open, and can take it.
    pub(super) fn accepts(&mut self, what: &str) -> bool {
        if self.stream.is_open() && !self.stream.kind.carries_bytes() {
            self.close_with(Error::invalid(format_args!(
                "{} cannot take {what}",
                self.stream.settings.transport.noun()
            )));
        }
        self.stream.is_open()
    }

    pub fn set_framing(&mut self, framer: Option<Framer>) {
        let may_change = if framer.is_some() { self.accepts("a framing") } else { self.stream.is_open() };
        if may_change {
            self.stream.codec.set_framer(framer);
            self.schedule(Work::Read);
        }
    }

    pub fn add_layer(&mut self, layer: Box<dyn Layer>) {
        if !self.accepts("a layer") {
            return;
        }
        if self.stream.has_waiting() {
            return self.close_with(Error::invalid("cannot add a layer before `write_from` has finished"));
        }
        // The future would take that input for the layer's, as if it had come over TLS.
        if self.stream.codec.is_held_by_future() {
            return self.close_with(Error::invalid("cannot add a layer: the `AsyncStream` has unread input"));
        }
        if self.stream.codec.depth() == MOST_LAYERS {
            return self.close_with(Error::invalid(format_args!("cannot add a layer: the limit is {MOST_LAYERS}")));
        }
        if self.stream.codec.depth() == 0 {
            // What was written before must not be taken for writes that the layer is to join.
            self.store_batch();
        }
        let token = self.token();
        self.stream.codec.add_layer(layer, &self.shared.driver, token);
        self.start_layers();
        self.schedule(Work::Read);
    }

    pub(super) fn add_layers(&mut self, factories: &[LayerFactory]) {
        for factory in factories {
            match factory.make() {
                Ok(layer) => self.add_layer(layer),
                Err(error) => return self.close_with(error),
            }
        }
    }

    pub(super) fn start_layers(&mut self) {
        while !self.stream.kind.is_connecting()
            && let peer = self.stream.kind.peer()
            && let Some((started, start)) =
                self.call_layers(|layers, scratch, batch| layers.start_next(peer, scratch, batch))
        {
            self.after_layers(started, start);
        }
    }

    pub(super) fn remove_layer(&mut self, level: usize) {
        // The batch is for the old bottom layer or for the socket, and the new one must not take it for its own.
        self.encode_batch(false);
        self.store_batch();
        // Encoding may have failed, and then all layers are gone.
        if self.stream.codec.layers().is_some() {
            self.stream.codec.remove_layer(level);
            self.set_layer_memory(0);
        }
    }

    /// Lets the layers send their last bytes, unless there is something to wait for first.
    pub(super) fn finish_layers(&mut self) {
        self.encode_batch(false);
        if self.stream.has_waiting() || self.stream.awaits_handshake() {
            return;
        }
        while let Some((finished, start)) = self.call_layers(Stack::finish_next) {
            if let Err(error) = &finished {
                self.note_hole(Ending::Failed(error.kind()));
            }
            self.after_layers(finished, start);
            self.encode_batch(false);
        }
    }

    /// Also returns where the layers' output starts in the gather buffer.
    fn call_layers<T>(
        &mut self,
        call: impl FnOnce(&mut Stack, &mut Scratch, &mut Vec<u8>) -> Option<T>,
    ) -> Option<(T, usize)> {
        let start = self.shared.gather.len();
        Some((call(self.stream.codec.layers_mut()?, &mut self.shared.scratch, self.shared.gather.bytes_mut())?, start))
    }

    /// Follows each call to the layers. Queues what they have sent, and closes the stream if they failed.
    pub(super) fn after_layers<T>(&mut self, result: Result<T, Error>, start: usize) -> Option<T> {
        let queued = self.queue_layer_output(start);
        let value = result.and_then(|value| queued.map(|()| value)).map_err(|error| self.fail_layers(error)).ok()?;
        if self.stream.codec.layers_mut().is_some_and(Stack::take_changes) {
            self.take_requests();
            self.update_handshake();
            // The layers' other requests are carried out while reading. Schedule a read, since no input may come to
            // cause one.
            self.schedule(Work::Read);
        }
        Some(value)
    }

    fn take_requests(&mut self) {
        if let Some(peer) = self.shared.scratch.take_peer() {
            self.set_proxied_peer(peer);
        }
        self.stream.codec.save_delivered(&mut self.shared.scratch);
    }

    fn update_handshake(&mut self) {
        let Some(layers) = self.stream.codec.layers_mut() else { return };
        let held = layers.held();
        let has_changed = layers.update_handshake();
        if has_changed {
            let is_in_progress = layers.handshake() == Handshake::InProgress;
            self.stream.rare().handshake_start = if is_in_progress { self.shared.clock.now() } else { Moment::NEVER };
        }
        if held != self.stream.queue.as_ref().map_or(0, |queue| queue.held()) && self.stream.state.can_send() {
            self.queue().set_held(held);
        } else if !has_changed {
            return;
        }
        self.schedule(Work::Flush);
    }

    /// Finishes the layers under the one that failed, and then removes them all.
    #[cold]
    fn fail_layers(&mut self, error: Error) {
        if self.stream.has_waiting() || self.stream.awaits_close() {
            self.note_hole(Ending::Failed(error.kind()));
        }
        if let Some(layers) = self.stream.codec.layers_mut() {
            layers.set_ending(Ending::Failed(error.kind()), false);
        }
        // Any further failure ends this, and only the first is reported.
        while self.try_to_encode_batch(false).is_ok()
            && let Some((finished, start)) = self.call_layers(Stack::finish_next)
            && self.queue_layer_output(start).and(finished).is_ok()
        {}
        self.take_requests();

        // With the layers gone, what is not encoded yet would go out as it is.
        if self.stream.takes_writes() {
            self.stream.state.set_output(WriteState::Finishing);
        }
        let layers = self.stream.codec.take_layers();
        let mut lost = layers.held();
        if let Some(queue) = &mut self.stream.queue {
            queue.set_held(0);
            lost += queue.discard_waiting();
            if layers.joins_writes() {
                lost += queue.take_batch().len();
            }
        }
        self.count_discarded(lost);
        let kept = self.owner.filter(|_| !self.shared.driver.has_old_turns()).map(|_| Box::new(layers));
        self.set_layer_memory(kept.as_ref().map_or(0, |layers| layers.buffered()));
        self.stream.rare().failed_layers = kept;

        self.schedule(Work::Flush);
        self.schedule(Work::Read);
        self.with_future_in_step(|conn| conn.close_with(error));
    }
}

/// Passing writes down.
impl Conn<'_> {
    pub(super) fn write_to_layers(&mut self, tag: Option<&dyn Tag>, data: &[u8]) {
        let is_for_joiner = self.stream.codec.depth() == 1 && self.stream.codec.joins_writes();
        // A future gathers its own writes.
        if is_for_joiner && tag.is_none() && self.stream.codec.future().is_none() && data.len() < LARGE {
            return self.add_to_batch(data);
        }
        if is_for_joiner {
            self.encode_batch(false);
        }
        let may_repeat = self.shared.may_repeat(self.key);
        match self
            .call_layers(|layers, scratch, batch| Some(layers.write_to_top(tag, data, may_repeat, scratch, batch)))
        {
            Some((result, start)) => self.after_encoding(result, start, data.len()),
            None => self.count_discarded(data.len()),
        }
    }

    /// Like `after_layers`, for a write of `len` bytes.
    pub(super) fn after_encoding(&mut self, result: Result<(), Error>, start: usize, len: usize) {
        if let Err(error) = &result {
            self.count_discarded(len);
            self.note_hole(Ending::Failed(error.kind()));
        }
        self.after_layers(result, start);
        // Otherwise the flush does this. A layer may have had nothing to send, but `on_write` is still owed.
        if self.stream.queue.is_none() {
            self.stream.state.note_written();
            self.count_layers();
        }
    }

    pub(super) fn has_batch_to_encode(&self) -> bool {
        self.stream.codec.joins_writes() && self.stream.queue.as_ref().is_some_and(|queue| queue.has_batch())
    }

    /// Has the bottom layer encode the writes that were joined for it, if there are any.
    pub(super) fn encode_batch(&mut self, sends_now: bool) {
        if self.has_batch_to_encode() {
            let result = self.try_to_encode_batch(sends_now);
            self.after_layers(result, self.shared.gather.len());
        }
    }

    fn try_to_encode_batch(&mut self, sends_now: bool) -> Result<(), Error> {
        let has_batch = self.has_batch_to_encode();
        let (true, Some(queue), Some(layers)) = (has_batch, &mut self.stream.queue, self.stream.codec.layers_mut())
        else {
            return Ok(());
        };
        let mut batch = queue.take_batch();
        let result = layers.write_joined(batch.contiguous(&self.shared.gather), &mut self.shared.scratch);
        self.finish_joined(result, batch.len(), sends_now)
    }

    /// `result` is that of `Stack::write_joined` for `len` bytes.
    fn finish_joined(&mut self, result: Result<bool, Error>, len: usize, sends_now: bool) -> Result<(), Error> {
        if !matches!(result, Ok(true)) {
            self.count_discarded(len);
        }
        self.queue_wire(sends_now);
        result.map(drop)
    }

    /// Queues what a bottom layer that joins writes has sent.
    fn queue_wire(&mut self, sends_now: bool) {
        if self.shared.scratch.wire_len() == 0 {
            return;
        }
        let wire = self.shared.scratch.take_wire();
        if self.stream.state.can_send() {
            let may_send = sends_now || wire.len() >= LARGE && self.stream.queue.is_none();
            self.send_or_store(Payload::Borrowed(&wire), may_send);
        }
        self.shared.scratch.give_wire(wire);
    }

    /// Takes what the layers have put in the gather buffer from `start` on.
    fn queue_layer_output(&mut self, start: usize) -> Result<(), Error> {
        self.queue_wire(false);
        let len = self.shared.gather.len() - start;
        if len == 0 {
            return Ok(());
        }
        if len < LARGE && self.stream.state.can_send() {
            self.queue();
            if let Some(queue) = &mut self.stream.queue {
                queue.claim(start, self.shared.may_repeat(self.key), &mut self.shared.gather);
            }
            return Ok(());
        }
        let mut result = self.try_to_encode_batch(false);
        self.store_batch();
        let bytes = self.shared.gather.take_tail();
        match self.stream.codec.layers_mut().filter(|layers| layers.joins_writes()) {
            _ if result.is_err() || !self.stream.state.can_send() => {}
            Some(layers) => {
                let written = layers.write_joined(&bytes[start..], &mut self.shared.scratch);
                result = self.finish_joined(written, len, false);
            }
            None if self.shared.may_repeat(self.key) => self.send_or_share(&bytes[start..]),
            None => self.send_or_store(Payload::Borrowed(&bytes[start..]), self.stream.queue.is_none()),
        }
        self.shared.gather.drop_tail(bytes, start);
        result
    }
}

/// The stream's future. It is involved in four places: calls that end the output, events, input, and the outcome.
impl Conn<'_> {
    pub fn add_future(&mut self) -> Result<AsyncStream, Error> {
        self.check_open()?;
        if !self.stream.kind.carries_bytes() {
            return Err(Error::invalid(format_args!("{} is {}", self.id(), self.stream.settings.transport.noun())));
        }
        if self.stream.codec.future().is_some() {
            return Err(Error::invalid(format_args!("{} has an `AsyncStream` already", self.id())));
        }
        let notifier = self.shared.remote.waker(Notice::AsyncIo, self.key);
        let has_eof = self.stream.state.has(Flags::INPUT_FINISHED);
        let future = Rc::new(RefCell::new(AsyncShared::new(notifier, has_eof, self.shared.pool.clone())));
        self.stream.codec.set_future(Some(future.clone()));
        // The future is woken by the same event.
        self.stream.state.take(Flags::NO_ON_WRITE);
        self.set_framing(None);
        self.update_future();
        Ok(AsyncStream::new(self.id(), future))
    }

    /// Carries out what the future has asked for.
    pub fn serve_future(&mut self) {
        let Some(future) = self.stream.codec.future().cloned() else { return };
        future.borrow_mut().set_notifier(self.shared.remote.waker(Notice::AsyncIo, self.key));
        if future.borrow_mut().take_hold_if_drained() {
            self.release_hold();
        }
        let request = future.borrow().close_request();
        self.with_future_in_step(|conn| match request {
            CloseRequest::None => {}
            CloseRequest::ShutdownWrite => conn.shutdown_write(),
            // A move or a release goes on without the future.
            CloseRequest::Close if conn.stream.state.phase() == Phase::Releasing => {}
            CloseRequest::Close => conn.close(),
        });
    }

    /// Runs `operation` after what the future has written, and then shows the future the result.
    pub fn with_future_in_step<T>(&mut self, operation: impl FnOnce(&mut Self) -> T) -> T {
        if let Some(future) = self.stream.codec.future() {
            let output = future.borrow_mut().take_output();
            if !output.is_empty() {
                self.shared.driver.note_output(self.id(), Output::Write, output.as_slice());
                self.write_bytes(None, Payload::Borrowed(output.as_slice()));
            }
        }
        let result = operation(self);
        self.update_future();
        result
    }

    /// Shows the future what has become of the stream. False if there is none.
    pub(super) fn update_future(&self) -> bool {
        let Some(future) = self.stream.codec.future() else { return false };
        let failure = match self.reason() {
            Some(CloseReason::Failed(error)) => Some((error.io_kind(), error.to_string())),
            Some(CloseReason::Aborted) => Some((io::ErrorKind::ConnectionAborted, "aborted".into())),
            _ => None,
        };
        let may_finish_late = self.stream.kind.may_finish_late() || self.stream.codec.layers().is_some();
        let status = Status {
            queued: self.stream.queued(),
            high_mark: self.shared.high_mark(self.stream.options()),
            takes_writes: self.stream.takes_writes(),
            is_closed: !self.stream.is_open(),
            is_finishing_late: may_finish_late && self.stream.state.can_send(),
            failure,
        };
        change_and_wake(future, |shared| shared.set_status(status));
        true
    }

    /// The loop will not act for the future again.
    pub(super) fn detach_future(&mut self) {
        let Some(future) = self.stream.codec.future().cloned() else { return };
        self.update_future();
        self.stream.codec.set_future(None);
        future.borrow_mut().detach(self.stream.outcome().is_some_and(|outcome| outcome.discarded() > 0));
    }
}
