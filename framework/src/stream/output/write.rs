//! Taking a write: checking it against the limits, and passing it through the layers into the queue.

use super::Waiting;
use crate::buffer::{Buffer, LARGE, Owned};
use crate::stream::conn::Conn;
use crate::stream::pipeline::Tag;
use crate::stream::schedule::Pending;
use std::io::{ErrorKind, IoSlice};

pub(in crate::stream) enum Payload<'a> {
    Borrowed(&'a [u8]),
    Owned(Owned),
}

impl Payload<'_> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(owned) => owned.bytes(),
        }
    }

    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Owned(owned) => owned.len(),
        }
    }
}

impl Conn<'_> {
    #[inline(never)]
    pub fn write(&mut self, data: &[u8]) {
        self.write_payload(None, Payload::Borrowed(data));
    }

    pub fn write_owned(&mut self, data: Owned) {
        self.write_payload(None, Payload::Owned(data));
    }

    #[inline(never)]
    pub fn write_tagged(&mut self, tag: &dyn Tag, data: &[u8]) {
        self.write_payload(Some(tag), Payload::Borrowed(data));
    }

    /// What the stream's future has written goes first.
    #[inline(never)]
    pub(in crate::stream) fn write_after_future(&mut self, tag: Option<&dyn Tag>, payload: Payload<'_>) {
        self.with_future_in_step(|conn| conn.write_bytes(tag, payload));
    }

    #[inline(always)]
    pub(in crate::stream) fn write_bytes(&mut self, tag: Option<&dyn Tag>, payload: Payload<'_>) {
        let len = payload.len();
        self.enforce_limit(len);
        if !self.stream.output.takes_writes() {
            if self.stream.is_open() {
                self.count_discarded(len);
                self.note_write_after_failure();
            }
        } else if self.stream.output.has_waiting() {
            let copy = Buffer::copy_of(payload.bytes(), &self.shared.pool);
            self.defer(Waiting::Write(tag.map(Tag::boxed), copy));
        } else {
            self.emit(tag, payload);
            self.apply_backpressure(len);
            self.allow_gathering();
        }
    }

    /// Lets further small writes skip the checks, as far as those would find nothing.
    #[inline]
    fn allow_gathering(&mut self) {
        let mark = self.high_mark().min(self.options().queue_limit);
        let stream = &mut *self.stream;
        if stream.output.takes_writes()
            && stream.pending.has(Pending::FLUSH)
            && stream.pipeline.takes_batches()
            && let Some(queue) = stream.output.queue_mut()
        {
            queue.set_room(mark.saturating_sub(queue.total()));
        }
    }

    pub(super) fn defer(&mut self, waiting: Waiting) {
        let weight = waiting.weight();
        self.queue().push_waiting(waiting);
        self.schedule_flush();
        self.apply_backpressure(weight);
    }

    /// Passes a write that is next in order through the layers, and into the queue.
    #[inline(always)]
    pub(super) fn emit(&mut self, tag: Option<&dyn Tag>, payload: Payload<'_>) {
        if self.stream.pipeline.layers().is_some() {
            self.write_to_layers(tag, payload.bytes());
        } else {
            self.enqueue(payload);
        }
    }

    /// Queues bytes for the socket, after the batch.
    #[inline(always)]
    pub(in crate::stream) fn enqueue(&mut self, payload: Payload<'_>) {
        if payload.len() < LARGE {
            self.add_to_batch(payload.bytes());
        } else if self.stream.output.has_queue() {
            self.store_batch();
            self.store(payload, 0);
        } else {
            self.send_or_store(payload);
        }
    }

    #[inline(always)]
    pub(in crate::stream) fn add_to_batch(&mut self, data: &[u8]) {
        self.stream.output.push_to_batch(data, &mut self.shared.spare_queues, &mut self.shared.gather);
        self.schedule_flush();
    }

    pub(in crate::stream) fn store_batch(&mut self) {
        if let Some(queue) = self.stream.output.queue_mut() {
            queue.store_batch(&mut self.shared.gather, &self.shared.pool);
        }
    }

    /// Sends at once if nothing is ahead, so that only the remainder has to be kept.
    #[inline(never)]
    pub(in crate::stream) fn send_or_store(&mut self, payload: Payload<'_>) {
        let bytes = payload.bytes();
        let output = &self.stream.output;
        let mut sent = 0;
        if output.is_writable() && output.queue().is_none_or(|queue| queue.ready() == 0) {
            let offered = IoSlice::new(&bytes[..bytes.len().min(self.shared.write_limit)]);
            match self.stream.kind.write(&self.shared.driver, self.token(), &[offered]) {
                Ok(count) => {
                    sent = count;
                    self.note_sent(count);
                }
                Err(error) if self.waits_for_room(&error) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    self.count_discarded(bytes.len());
                    return self.break_output(error);
                }
            }
        }
        if sent == bytes.len() {
            self.announce_written();
        } else {
            self.store(payload, sent);
        }
    }

    /// Adds a segment, of which the first `sent` bytes have gone out already.
    #[inline(never)]
    pub(in crate::stream) fn store(&mut self, payload: Payload<'_>, sent: usize) {
        let pool = self.shared.pool.clone();
        match payload {
            Payload::Borrowed(bytes) => self.queue().push_copy(&bytes[sent..], &pool),
            Payload::Owned(bytes) => self.queue().push_owned(bytes, sent, &pool),
        }
        self.schedule_flush();
    }
}
