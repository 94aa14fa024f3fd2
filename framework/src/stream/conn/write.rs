//! Output: checking a write against the limits, queueing it, and sending what is queued.

use super::{Conn, Deferred, Unwritten, datagrams, sources, timeouts};
use crate::base::error::{self, Error};
use crate::base::table::Key;
use crate::buffer::{Buffer, LARGE, Owned, Unreadable};
use crate::driver::{CloseMode, Route};
use crate::stream::layer::Tag;
use crate::stream::limits::{Cause, Drained, Flushes, Pressure, Target};
use crate::stream::options::{DEFAULT_FLUSH_TIMEOUT, DEFAULT_QUEUE_LIMIT};
use crate::stream::output::{Payload, Queue, Waiting};
use crate::stream::state::{Flags, Work, WriteState};
use std::io::{self, ErrorKind, IoSlice};
use std::time::Duration;

/// How soon to send again after the OS had no memory for it.
const RETRY: Duration = Duration::from_millis(10);

/// Taking writes.
impl Conn<'_> {
    /// Goes on from where `Stream::try_encode` has stopped.
    pub fn finish_write(&mut self, tag: Option<&dyn Tag>, data: &[u8], rest: Unwritten) {
        let Unwritten::Encoded(result, start) = rest else { return self.write(tag, Payload::Borrowed(data)) };
        self.stream.state.set(Flags::WROTE);
        self.after_encoding(result, start, data.len());
        self.apply_backpressure(data.len());
    }

    pub fn write_owned(&mut self, data: Owned) {
        self.write(None, Payload::Owned(data));
    }

    fn write(&mut self, tag: Option<&dyn Tag>, payload: Payload<'_>) {
        if self.stream.kind.carries_bytes() {
            self.with_future_in_step(|conn| conn.write_bytes(tag, payload));
        } else {
            datagrams::send(self, Route::default(), payload.bytes());
        }
    }

    pub(super) fn write_bytes(&mut self, tag: Option<&dyn Tag>, payload: Payload<'_>) {
        let len = payload.len();
        self.stream.state.set(Flags::WROTE);
        self.enforce_limit(len);
        if !self.stream.takes_writes() {
            if self.stream.is_open() {
                self.count_discarded(len);
                timeouts::note_write_after_failure(self);
            }
        } else if self.stream.has_waiting() {
            let copy = Buffer::copy_of(payload.bytes(), &self.shared.pool);
            self.defer(Waiting::Write(tag.map(Tag::boxed), copy));
        } else {
            self.emit(tag, payload);
            self.apply_backpressure(len);
        }
    }

    /// The stream's queue, in order to add to it.
    pub(super) fn queue(&mut self) -> &mut Queue {
        self.schedule(Work::Flush);
        self.stream.queue.get_or_insert_with(|| self.shared.spare_queues.take())
    }

    pub(super) fn defer(&mut self, waiting: Waiting) {
        let weight = waiting.weight();
        self.queue().push_waiting(waiting);
        self.apply_backpressure(weight);
    }

    /// Passes a write that is next in order through the layers, and into the queue.
    pub(super) fn emit(&mut self, tag: Option<&dyn Tag>, payload: Payload<'_>) {
        if self.stream.codec.layers().is_some() {
            self.write_to_layers(tag, payload.bytes());
        } else if payload.len() < LARGE {
            self.add_to_batch(payload.bytes());
        } else {
            self.store_batch();
            self.send_or_store(payload, self.stream.queue.is_none());
        }
    }

    pub(super) fn add_to_batch(&mut self, data: &[u8]) {
        self.queue();
        if let Some(queue) = &mut self.stream.queue {
            queue.push_to_batch(data, &mut self.shared.gather);
        }
    }

    pub(super) fn store_batch(&mut self) {
        if let Some(queue) = &mut self.stream.queue {
            queue.store_batch(&mut self.shared.gather, &self.shared.pool);
        }
    }

    /// Adds a segment. With `may_send` it goes out at once if nothing is ahead, so that only its remainder is kept.
    pub(super) fn send_or_store(&mut self, payload: Payload<'_>, may_send: bool) {
        if let Some(sent) = self.send_start(payload.bytes(), may_send) {
            let pool = self.shared.pool.clone();
            self.queue().push_segment(payload, sent, &pool);
        }
    }

    /// Like `send_or_store`, for bytes that other streams may get too. Those that cannot send them all share one copy.
    pub(super) fn send_or_share(&mut self, bytes: &[u8]) {
        if let Some(sent) = self.send_start(bytes, self.stream.queue.is_none()) {
            let pool = self.shared.pool.clone();
            let shared = self.shared.gather.share_large(bytes);
            self.queue().push_shared(shared, bytes.len() - sent, &pool);
        }
    }

    /// Returns how much has gone out, if there is a remainder to keep.
    fn send_start(&mut self, bytes: &[u8], may_send: bool) -> Option<usize> {
        let mut sent = 0;
        if may_send && !self.stream.state.has(Flags::FULL) && self.ready() == 0 {
            let offered = IoSlice::new(&bytes[..bytes.len().min(self.shared.write_limit)]);
            let result = self.stream.kind.write(&self.shared.driver, self.token(), &[offered]);
            sent = self.after_send(result, bytes.len())?;
        }
        if sent == bytes.len() && self.stream.queue.is_none() {
            self.stream.state.note_written();
        }
        (sent < bytes.len()).then_some(sent)
    }

    pub fn is_past_limit(&self) -> bool {
        let pressure = self.stream.rare.as_ref().and_then(|rare| rare.pressure.as_ref());
        let limit =
            self.stream.options().queue_limit.saturating_add(pressure.map_or(0, |pressure| pressure.allowance()));
        self.stream.queued() > limit && self.stream.takes_writes()
    }

    /// Aborts the stream if a write of `len` bytes finds its queue past the hard limit.
    pub(super) fn enforce_limit(&mut self, len: usize) {
        if !self.is_past_limit() {
            return;
        }
        // What was gathered in this turn has not been offered to the peer yet.
        self.send_queued();
        if self.is_past_limit() {
            self.count_discarded(len);
            let headroom = self.pressure().map_or(0, |pressure| pressure.headroom);
            let limit = self.stream.options().queue_limit.saturating_add(headroom);
            let problem = format!("the peer fell too far behind: the queue's limit is {limit} bytes");
            self.fail(Error::new(error::ErrorKind::Overflow, problem), CloseMode::Reset);
        }
    }

    /// Follows a write of `len` bytes: if it left the queue above its high mark, holds the writer back.
    pub(super) fn apply_backpressure(&mut self, len: usize) {
        let Self { key, stream, shared, .. } = self;
        if stream.queued() <= shared.high_mark(stream.options()) {
            return;
        }
        let settings = stream.settings.clone();
        let target = Target {
            key: *key,
            peers_outputs: &settings.peers_outputs,
            is_outbound: settings.is_outbound,
            is_accepted: stream.is_accepted() && !shared.driver.has_old_turns(),
            is_upstream: (settings.is_outbound || stream.kind.is_pipe())
                && !stream.options().has_own_limit
                && !shared.driver.has_old_turns(),
            stall_time: stream.options().stall_time,
        };
        // A stall time says that the stream may lose data rather than hold others up.
        if matches!(shared.writer.cause, Cause::Mail | Cause::Task)
            && target.is_upstream
            && target.stall_time == Duration::MAX
            && stream.queued() > DEFAULT_QUEUE_LIMIT.min(shared.memory.budget().marks().limit) / 4
        {
            shared.writer.congested = Some(*key);
        }
        let rare = stream.rare();
        if rare.pressure.as_ref().is_none_or(|pressure| pressure.is_low()) {
            rare.rearm();
        }
        let pressure = rare.pressure.get_or_insert_default();
        let other = pressure.hold_writer(&target, len, &mut shared.writer, &shared.pool, || shared.clock.now());
        shared.deferred.extend(other.map(Deferred::Hold));
    }

    /// Returns what ends the congestion, the streams on which the peer answers, and for how long it may be stuck.
    pub fn begin_congestion(&mut self) -> Option<(Drained, Vec<Key>, Duration)> {
        let flushed = self.flushed()?;
        let settings = &self.stream.settings;
        let answers = settings.peers_outputs.iter().copied().chain([self.key]).collect();
        // A close waits for a child however long, but that holds up nobody else.
        let most = if settings.is_outbound { DEFAULT_FLUSH_TIMEOUT } else { Duration::MAX };
        let timeout = settings.options.flush_timeout;
        Some((flushed, answers, if timeout == Duration::MAX { most } else { timeout }))
    }

    /// Raises the hard limit by at least so many times its default, until the queue drains.
    pub fn raise_limit(&mut self, limits: usize) {
        if let Some(pressure) = self.pressure() {
            // What an earlier congestion has let in may still be there.
            pressure.headroom = pressure.headroom.max(DEFAULT_QUEUE_LIMIT.saturating_mul(limits));
        }
    }

    pub fn restore_limit(&mut self) {
        if let Some(pressure) = self.pressure() {
            pressure.headroom = 0;
        }
    }

    /// A future that ends once what is queued has been sent or the stream has ended. `None` if nothing is queued.
    pub fn flushed(&mut self) -> Option<Drained> {
        self.stream.queue.as_ref()?;
        let flushed = self.stream.rare().pressure.get_or_insert_default().flushes().add();
        self.mark_flushes();
        flushed
    }

    fn pressure(&mut self) -> Option<&mut Pressure> {
        self.stream.rare.as_mut()?.pressure.as_deref_mut()
    }

    fn flushes(&mut self) -> Option<&mut Flushes> {
        self.pressure().map(Pressure::flushes)
    }

    /// How many bytes a flush has to wait for is known only while the queue holds nothing but those for the socket.
    fn mark_flushes(&mut self) {
        let len = self.ready();
        if len == self.stream.queued()
            && !self.has_batch_to_encode()
            && !self.shared.driver.has_old_turns()
            && let Some(flushes) = self.flushes()
        {
            flushes.mark(len);
        }
    }
}

/// Sending.
impl Conn<'_> {
    fn ready(&self) -> usize {
        self.stream.queue.as_deref().map_or(0, Queue::ready)
    }

    /// The turn's limit has left output behind, for which the socket has room.
    pub(super) fn has_backlog_to_send(&self) -> bool {
        let has_more = || if self.stream.kind.carries_bytes() { self.ready() > 0 } else { self.stream.queued() > 0 };
        self.stream.queue.is_some() && !self.stream.state.has(Flags::FULL | Work::Flush.flag()) && has_more()
    }

    /// Sends older output for which there is room again, unless a flush is about to.
    pub fn serve_backlog(&mut self) {
        self.stream.state.take(Work::Backlog.flag());
        if self.stream.state.assign(Work::Flush.flag(), true) {
            self.flush(None);
        }
    }

    /// Goes on from where `Stream::try_flush` has stopped. Afterwards the stream refers to the gather buffer no longer.
    pub fn flush(&mut self, first_send: Option<io::Result<usize>>) {
        if let Some(result) = first_send {
            self.after_send(result, 0);
        }
        if self.stream.state.output() == WriteState::Finishing {
            self.finish_layers();
        }
        self.send_queued();
        self.stream.state.take(Work::Flush.flag());
        self.count_layers();
        if let Some(queue) = self.stream.queue.take_if(|queue| queue.total() == 0) {
            self.shared.spare_queues.give(queue);
            self.stream.state.note_written();
        }
        if self.stream.queue.is_some() {
            self.store_batch();
            self.mark_flushes();
        } else if self.stream.state.output() == WriteState::Finishing {
            self.finish_output();
        }
    }

    /// Sends until the queue is empty, the socket is full or the turn's limit is reached.
    fn send_queued(&mut self) {
        self.encode_batch(true);
        datagrams::send_queued(self);
        let token = self.token();
        let mut room = self.shared.write_limit;
        while room > 0
            && !self.stream.state.has(Flags::FULL)
            && let Some(queue) = self.stream.queue.as_mut().filter(|queue| queue.ready() > 0)
        {
            let result = queue
                .send(room, &self.shared.gather, |slices| self.stream.kind.write(&self.shared.driver, token, slices));
            room -= self.after_send(result, 0).unwrap_or(room);
        }
        sources::request_chunk(self);
    }

    /// Returns how much has gone out, or `None` if the output is broken. Then `unqueued` bytes are lost with the queue.
    fn after_send(&mut self, result: io::Result<usize>, unqueued: usize) -> Option<usize> {
        let error = match result {
            Ok(0) => ErrorKind::WriteZero.into(),
            Ok(count) => {
                self.note_sent(count);
                return Some(count);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted || self.waits_for_room(&error) => return Some(0),
            Err(error) => error,
        };
        self.count_discarded(unqueued);
        if error.get_ref().is_some_and(|cause| cause.is::<Unreadable>()) {
            self.fail(Error::new(error::ErrorKind::Panic, error), CloseMode::Reset);
        } else {
            self.break_output(Error::plain_io("cannot write", error));
        }
        None
    }

    pub(super) fn note_sent(&mut self, count: usize) {
        self.shared.counts.bytes_written += count as u64;
        self.stream.note_progress(&self.shared.clock);
        self.note_moved(count);
        if let Some(flushes) = self.flushes() {
            flushes.note_sent(count);
        }
    }

    /// Whether the error of a send means only "later". If so, the stream now waits for that.
    pub(super) fn waits_for_room(&mut self, error: &io::Error) -> bool {
        if self.stream.kind.is_out_of_buffers(error) {
            self.stream.rare().retry_at = self.shared.clock.now().after(RETRY);
        } else if error.kind() != ErrorKind::WouldBlock {
            return false;
        }
        self.stream.state.set(Flags::FULL);
        true
    }

    /// Comes before a timeout, since the peer may have made room that is too small, or too recent, for an event.
    pub(super) fn retry_output(&mut self) {
        // A retry would then only start a job to send a file, and the peer is blamed for nothing during that.
        let has_only_source = self.ready() == 0 && self.stream.has_waiting();
        if self.stream.queue.is_some() && !has_only_source && !self.stream.kind.is_connecting() {
            self.stream.state.take(Flags::FULL);
            self.schedule(Work::Flush);
            self.send_queued();
        }
    }
}
