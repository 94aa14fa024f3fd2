//! Passing writes down through a stream's layers, into its queue.
//!
//! If the bottom layer joins writes, the queue's batch holds its input, and is encoded when the stream is flushed.

use super::Tag;
use crate::base::error::{Error, Result};
use crate::buffer::{LARGE, reset_scratch};
use crate::stream::conn::Conn;
use crate::stream::output::{Payload, Queue};
use std::mem;

impl Conn<'_> {
    #[inline(never)]
    pub(in crate::stream) fn write_to_layers(&mut self, tag: Option<&dyn Tag>, data: &[u8]) {
        let result = if !self.stream.pipeline.takes_batches() {
            self.write_to_top_layer(tag, data)
        } else if tag.is_none() {
            self.join(data)
        } else {
            self.try_to_encode_batch().and_then(|()| self.write_to_top_layer(tag, data))
        };
        self.after_layers(result);
        // A layer may have had nothing to send, but `on_write` is still owed.
        self.announce_written();
        // Otherwise the flush does this.
        if !self.stream.output.has_queue() {
            self.count_layers();
        }
    }

    #[inline(always)]
    fn write_to_top_layer(&mut self, tag: Option<&dyn Tag>, data: &[u8]) -> Result<(), Error> {
        // An answer to the stream that is being read is seldom one that others get too.
        let may_repeat = self.shared.writer.cause.source() != Some(self.key);
        match self.stream.pipeline.layers_mut() {
            Some(layers) => layers.write(tag, data, may_repeat, &mut self.shared.layer_buffers),
            None => Ok(()),
        }
    }

    /// Takes a write for a bottom layer that joins them.
    #[inline]
    fn join(&mut self, data: &[u8]) -> Result<(), Error> {
        if data.len() < LARGE {
            self.add_to_batch(data);
            return Ok(());
        }
        self.try_to_encode_batch()?;
        let Some(layers) = self.stream.pipeline.layers_mut() else { return Ok(()) };
        let result = layers.write_joined(data, &mut self.shared.layer_buffers);
        self.finish_joined(result, data.len(), false)
    }

    /// Has the bottom layer encode the writes that were joined for it, if there are any.
    #[inline]
    pub(in crate::stream) fn encode_batch(&mut self) {
        if self.has_batch_to_encode() {
            let result = self.encode_joined(false);
            self.after_layers(result);
        }
    }

    /// Like `encode_batch`, in a flush, where nothing is gained by waiting for more.
    #[inline(never)]
    pub(in crate::stream) fn encode_batch_and_send(&mut self) {
        if self.has_batch_to_encode() {
            let result = self.encode_joined(true);
            self.after_layers(result);
        }
    }

    pub(super) fn try_to_encode_batch(&mut self) -> Result<(), Error> {
        if self.has_batch_to_encode() { self.encode_joined(false) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn has_batch_to_encode(&self) -> bool {
        self.stream.pipeline.joins_writes() && self.stream.output.queue().is_some_and(Queue::has_batch)
    }

    #[inline]
    fn encode_joined(&mut self, sends_now: bool) -> Result<(), Error> {
        let mut batch = self.queue().take_batch();
        let Some(layers) = self.stream.pipeline.layers_mut() else { return Ok(()) };
        let result = layers.write_joined(batch.contiguous(&self.shared.gather), &mut self.shared.layer_buffers);
        self.finish_joined(result, batch.len(), sends_now)
    }

    /// `result` is that of `Stack::write_joined` for `len` bytes.
    #[inline]
    fn finish_joined(&mut self, result: Result<bool, Error>, len: usize, sends_now: bool) -> Result<(), Error> {
        if !matches!(result, Ok(true)) {
            self.count_discarded(len);
        }
        self.queue_wire(sends_now);
        result.map(drop)
    }

    #[inline(always)]
    pub(super) fn queue_layer_output(&mut self) -> Result<(), Error> {
        self.queue_wire(false);
        if self.shared.layer_buffers.to_join.is_empty() { Ok(()) } else { self.queue_to_join() }
    }

    #[inline(never)]
    fn queue_to_join(&mut self) -> Result<(), Error> {
        let mut to_join = mem::take(&mut self.shared.layer_buffers.to_join);
        let result = if self.stream.output.can_send() { self.join(&to_join) } else { Ok(()) };
        reset_scratch(&mut to_join);
        self.shared.layer_buffers.to_join = to_join;
        result
    }

    /// Queues what the bottom layer has sent.
    #[inline(always)]
    fn queue_wire(&mut self, sends_now: bool) {
        let Some(link) = self.shared.layer_buffers.links.first_mut().filter(|link| !link.down.is_empty()) else {
            return;
        };
        let output = &mut self.stream.output;
        if link.down.len() < LARGE && output.can_send() && !self.stream.pipeline.joins_writes() {
            output.push_to_batch(&link.down, &mut self.shared.spare_queues, &mut self.shared.gather);
            link.down.clear();
            self.schedule_flush();
        } else {
            self.send_or_store_wire(sends_now);
        }
    }

    #[inline(never)]
    fn send_or_store_wire(&mut self, sends_now: bool) {
        let mut wire = mem::take(&mut self.shared.layer_buffers.links[0].down);
        if self.stream.output.can_send() {
            let payload = Payload::Borrowed(&wire);
            if !self.stream.pipeline.joins_writes() {
                self.enqueue(payload);
            } else if sends_now || wire.len() >= LARGE && !self.stream.output.has_queue() {
                self.send_or_store(payload);
            } else {
                self.store(payload, 0);
            }
        }
        reset_scratch(&mut wire);
        self.shared.layer_buffers.links[0].down = wire;
    }
}
