//! The fast path: reading, writing and flushing a stream to which nothing unusual is happening. These steps change
//! nothing that `settle` derives, so they need no `Conn`. Each hands the rest of its work to a `Conn` (the slow path)
//! as soon as it meets anything else.

use super::{Shared, Stream};
use crate::base::error::{Error, Result, catch};
use crate::base::table::{Index, Key};
use crate::buffer::LARGE;
use crate::driver::{Readable, Route, Token};
use crate::stream::codec::{Cutter, Outcome, Reader, Stack};
use crate::stream::layer::{Decoded, Tag};
use crate::stream::output::Queue;
use crate::stream::state::{Flags, Work, WriteState};
use std::io::{self, IoSlice};
use std::net::SocketAddr;

/// For how many turns after a large read the loop looks out for the next.
pub(crate) const BULK_TURNS: u8 = 64;

/// What comes next in a stream's part of a turn.
#[derive(Clone, Copy)]
pub(crate) enum Steady<'a> {
    /// Bytes, for the handler at that index.
    Frame(Index, &'a [u8]),
    /// That part is over.
    End,
    /// A `Visit` has to find out.
    Unknown,
}

/// Something that `next_frame` has met and leaves to a `Visit`. It is stored in `Shared` instead of being returned, so
/// that the fast path's return value needs no drop code.
pub(crate) enum Detour {
    /// A read has brought no bytes.
    Read(io::Result<usize>),
    BadFrame(Error),
    /// The layer has done more than decode a message. Its output is in the gather buffer from that place on.
    Decoded(Outcome<Decoded>, usize),
}

#[cold]
fn leave_detour(detour: Detour, shared: &mut Shared) -> Steady<'static> {
    shared.detour = Some(detour);
    Steady::Unknown
}

/// What is left to do of a write.
pub(crate) enum Unwritten {
    All,
    /// The layers have had it, and their output is in the gather buffer from that place on.
    Encoded(Result<(), Error>, usize),
}

impl Stream {
    /// The part of `settle` that says which of these steps the stream may take.
    pub(super) fn note_if_steady(&mut self) {
        let has_waiting = self.has_waiting();
        let state = &mut self.state;
        let has_input = state.delivers() && !state.has_socket_eof() && state.output() != WriteState::Broken;
        let is_steady = has_input && self.kind.is_tcp() && self.codec.is_single_step();
        state.assign(Flags::STEADY, is_steady);
        state.assign(Flags::RAW, is_steady && self.codec.depth() == 0 && !self.codec.has_framer());
        let rare = self.rare.as_deref();
        let has_room =
            state.takes_writes() && !state.has(Flags::FULL) && rare.is_none_or(|rare| rare.pressure.is_none());
        state.assign(Flags::CALM, has_input && has_room);
        state.assign(Flags::ENDS_PLAINLY, is_steady && has_room && rare.is_none_or(|rare| rare.silence.is_none()));

        let has_one_layer = self.codec.layers().is_some_and(Stack::is_single_step);
        let is_wire = (has_one_layer || self.codec.depth() == 0) && rare.is_none_or(|rare| rare.layer_memory.is_none());
        state.assign(Flags::ONE_LAYER, has_one_layer);
        state.assign(Flags::FLUSHES_PLAINLY, has_room && is_wire && self.kind.is_tcp());

        let takes_bytes =
            state.takes_writes() && self.kind.carries_bytes() && self.codec.future().is_none() && !has_waiting;
        let is_direct = self.codec.layers().is_none_or(|layers| layers.len() == 1 && layers.joins_writes());
        state.assign(Flags::BATCHES, takes_bytes && is_direct);
        state.assign(Flags::ENCODES, takes_bytes && !is_direct);
        if let Some(queue) = &mut self.queue {
            queue.set_room(0);
        }
    }

    /// False if that is left to `Conn::on_ready`.
    #[inline(always)]
    pub fn try_on_ready(&mut self, key: Key, readable: Readable, shared: &mut Shared) -> bool {
        let is_calm = self.state.has(Flags::CALM);
        if is_calm && readable != Readable::No {
            self.state.note_readable(readable);
            shared.work.add(Work::Read, key, &mut self.state);
        }
        is_calm
    }

    #[inline(always)]
    pub fn next_frame<'a>(
        &mut self,
        key: Key,
        owner: Index,
        shared: &mut Shared,
        reader: &'a mut Reader,
    ) -> Steady<'a> {
        if !self.state.has(Flags::STEADY) || reader.frames_left() == 0 {
            return Steady::Unknown;
        }
        self.state.take(Work::Read.flag());
        if self.state.has(Flags::RAW) {
            // Its framing may just have been cleared.
            if !reader.is_plain() || reader.has_window() {
                return Steady::Unknown;
            }
            return match self.read(key, shared, reader) {
                Ok(count) => {
                    shared.is_visit_over = self.is_drained() && reader.frames_left() > 1;
                    Steady::Frame(owner, reader.take_whole_read(count))
                }
                Err(step) => step,
            };
        }
        if reader.may_have_decoded() {
            return Steady::Unknown;
        }
        if reader.stage(0).is_empty() {
            reader.take_spared_call();
            if reader.frames_left() == 0 || self.codec.layers().is_some_and(|layers| layers.has_work(0)) {
                return Steady::Unknown;
            }
            match self.read(key, shared, reader) {
                Ok(count) => reader.add_from_socket(count, &shared.pool),
                Err(step) => return step,
            }
            if let Some(layers) = self.codec.layers_mut() {
                layers.offer_input(0);
            }
        }
        self.cut(owner, shared, reader)
    }

    /// Whether its part of the turn ends with the input that the reader has, and needs no `Visit::end`.
    #[inline(always)]
    fn is_drained(&self) -> bool {
        self.state.has(Flags::ENDS_PLAINLY) && !self.state.is_readable()
    }

    /// Reads from the socket into the reader, which must be empty. If no bytes come, `Err` holds the next step.
    #[inline(always)]
    fn read(&mut self, key: Key, shared: &mut Shared, reader: &mut Reader) -> Result<usize, Steady<'static>> {
        if !self.state.is_readable() {
            return Err(if self.is_drained() && reader.is_plain() { Steady::End } else { Steady::Unknown });
        }
        let into = Some(reader.socket_buffer()).filter(|into| !into.is_empty()).ok_or(Steady::Unknown)?;
        match shared.driver.read(Token::Stream(key.index()), into) {
            Ok(count @ 1..) => {
                if count < into.len() {
                    self.state.note_short_read();
                }
                self.note_read(count, shared);
                Ok(count)
            }
            result => Err(leave_detour(Detour::Read(result), shared)),
        }
    }

    /// Takes a frame from the start of the socket's stage.
    #[inline(always)]
    fn cut<'a>(&mut self, owner: Index, shared: &mut Shared, reader: &'a mut Reader) -> Steady<'a> {
        let is_plain = reader.is_plain();
        let (input, consumed, frames_left, has_spared_call) = reader.split_socket_stage();
        match self.codec.cutter() {
            Some(Cutter::Layer(layers)) => {
                let start = shared.gather.len();
                let (layer, mut link, true) = layers.only_layer(&mut shared.scratch, shared.gather.bytes_mut()) else {
                    return Steady::Unknown;
                };
                let outcome = catch(|| layer.decode(&mut link, input));
                let input: &[u8] = input;
                if let Ok(Ok(Decoded::Message(frame))) = &outcome
                    && link.side.is_quiet()
                    && link.down.len() == start
                    && let Some(payload) = frame.payload_in(input)
                {
                    *consumed += frame.len();
                    *frames_left -= 1;
                    if frame.len() == input.len() && layers.spare_next_call() {
                        *has_spared_call = true;
                        shared.is_visit_over = is_plain && self.is_drained() && *frames_left > 1;
                    }
                    return Steady::Frame(owner, payload);
                }
                leave_detour(Detour::Decoded(outcome, start), shared)
            }
            Some(Cutter::Framer(framer)) => {
                let start = *consumed;
                match framer.cut(input, false, consumed) {
                    Ok(Some(frame)) => {
                        let payload = frame.payload_in(&input[*consumed - start..]).unwrap_or_default();
                        *consumed += frame.len();
                        *frames_left -= 1;
                        Steady::Frame(owner, payload)
                    }
                    Ok(None) => Steady::Unknown,
                    Err(error) => leave_detour(Detour::BadFrame(error), shared),
                }
            }
            None => Steady::Unknown,
        }
    }

    #[inline(always)]
    pub(super) fn note_read(&mut self, count: usize, shared: &mut Shared) {
        shared.counts.bytes_read += count as u64;
        if count >= LARGE {
            self.state.set(Flags::BULK);
            shared.bulk_turns = BULK_TURNS;
        }
        if self.rare.is_some() && self.is_open() {
            self.note_progress(&shared.clock);
        }
    }

    pub fn take_bulk(&mut self) -> bool {
        self.state.take(Flags::BULK)
    }

    /// Takes the next datagram of the reader's batch. Returns its sender, if it is for the owner.
    pub fn take_datagram(&mut self, shared: &mut Shared, reader: &mut Reader) -> Option<SocketAddr> {
        if reader.frames_left() == 0 || !reader.has_bytes_left() || !self.state.delivers() {
            return None;
        }
        let origin = reader.datagrams().take_next()?;
        reader.count_frame();
        if !self.kind.udp().is_none_or(|socket| socket.admits(origin)) {
            return None;
        }
        let len = reader.datagrams().latest().len();
        reader.count_bytes(len);
        shared.counts.bytes_read += len as u64;
        self.note_progress(&shared.clock);
        Some(origin.from)
    }

    /// Adds to the datagrams that wait for the end of the turn. False if that is left to `datagrams::send`.
    pub fn try_send_datagram(&mut self, route: Route, data: &[u8], shared: &Shared) -> bool {
        let may_wait = self.state.has(Flags::CALM) && self.state.has(Work::Flush.flag()) && !shared.memory.is_tight();
        if may_wait
            && route.from.is_none()
            && let Some(queue) = &mut self.queue
            && let Some(socket) = self.kind.udp().filter(|socket| !socket.would_fill_batch(data.len()))
            && socket.push(route, data, self.settings.options.queue_limit, &shared.pool).is_ok()
        {
            queue.set_held(socket.queued());
            return true;
        }
        false
    }

    /// The queue, if a write of `len` bytes can join its batch as it is. Otherwise the write is left to `try_encode`.
    #[inline(always)]
    pub fn plain_batch(&mut self, key: Key, len: usize, shared: &mut Shared) -> Option<&mut Queue> {
        if self.state.has(Flags::BATCHES) { self.batch(key, len, shared) } else { None }
    }

    /// Returns what is left to `Conn::finish_write`.
    #[inline(always)]
    pub fn try_encode(
        &mut self,
        key: Key,
        tag: Option<&dyn Tag>,
        data: &[u8],
        shared: &mut Shared,
    ) -> Option<Unwritten> {
        // A queue is made only once there is output for it.
        if !self.state.has(Flags::ENCODES) || self.queue.is_some() && self.batch(key, data.len(), shared).is_none() {
            return Some(Unwritten::All);
        }
        let has_one_layer = self.state.has(Flags::ONE_LAYER);
        if has_one_layer && shared.scratch.has_encoding() && self.try_repeat(key, tag, data, shared) {
            return None;
        }
        let Some(layers) = self.codec.layers_mut() else { return Some(Unwritten::All) };
        let start = shared.gather.len();
        let may_repeat = shared.may_repeat(key);
        if may_repeat || !has_one_layer {
            let result = layers.write_to_top(tag, data, may_repeat, &mut shared.scratch, shared.gather.bytes_mut());
            if result.is_err() || layers.has_changes() {
                return Some(Unwritten::Encoded(result, start));
            }
        } else {
            let (layer, mut link, _) = layers.only_layer(&mut shared.scratch, shared.gather.bytes_mut());
            let outcome = catch(|| layer.encode(&mut link, tag, data));
            // Each arm takes the outcome apart, so that the usual one has nothing to drop.
            let unusual = match outcome {
                Ok(Ok(())) if link.side.is_quiet() => None,
                Ok(Ok(())) => Some(layers.after_call(0, Ok(Ok(())), &mut shared.scratch)),
                Ok(Err(error)) => Some(layers.after_call(0, Ok(Err(error)), &mut shared.scratch)),
                Err(panic) => Some(layers.after_call(0, Err(panic), &mut shared.scratch)),
            };
            if let Some(result) = unusual {
                return Some(Unwritten::Encoded(result, start));
            }
        }
        let len = shared.gather.len() - start;
        if len > 0
            && let Some(queue) = self.batch(key, len, shared)
        {
            queue.claim(start, may_repeat, &mut shared.gather);
            return None;
        }
        Some(Unwritten::Encoded(Ok(()), start))
    }

    /// Gives the stream the latest encoding, if its layer says that this write would come out the same.
    #[inline(never)]
    fn try_repeat(&mut self, key: Key, tag: Option<&dyn Tag>, data: &[u8], shared: &mut Shared) -> bool {
        let Some(len) = self.codec.layers().and_then(|layers| layers.repeats_latest(tag, data, &shared.scratch)) else {
            return false;
        };
        let Some(queue) = self.batch(key, len, shared) else { return false };
        let (encoded, place) = shared.scratch.latest_encoding();
        queue.push_again(encoded, place, &mut shared.gather);
        true
    }

    /// The queue, if a write of `len` bytes may skip the checks, since those would find nothing.
    #[inline(always)]
    fn batch(&mut self, key: Key, len: usize, shared: &mut Shared) -> Option<&mut Queue> {
        if self.queue.as_ref().is_some_and(|queue| queue.has_room(len)) {
            return self.queue.as_deref_mut();
        }
        let most = shared.high_mark(self.options()).min(self.options().queue_limit);
        let room = self.queue.as_ref().map_or(most, |queue| most.saturating_sub(queue.total()));
        if len >= room || len >= LARGE {
            return None;
        }
        let queue = self.queue.get_or_insert_with(|| shared.spare_queues.take());
        queue.set_room(room);
        self.state.set(Flags::WROTE);
        shared.work.add(Work::Flush, key, &mut self.state);
        Some(queue)
    }

    /// Flushes on the fast path. `Err` leaves the rest to `Conn::flush`, and holds the result of the send if one was
    /// made.
    #[inline(always)]
    pub fn try_flush(&mut self, key: Key, shared: &mut Shared) -> Result<(), Option<io::Result<usize>>> {
        let holds_memory = || self.codec.layers().is_some_and(Stack::only_layer_buffers);
        if !self.state.has(Flags::FLUSHES_PLAINLY)
            || shared.memory.is_tight()
            || self.state.has(Flags::ONE_LAYER) && holds_memory()
        {
            return Err(None);
        }
        let Some(queue) = &mut self.queue else { return Err(None) };
        let Some(bytes) = queue.only_batch(&shared.gather) else { return Err(None) };
        if !(1..=shared.write_limit).contains(&bytes.len()) {
            return Err(None);
        }
        match shared.driver.write(Token::Stream(key.index()), &[IoSlice::new(bytes)]) {
            Ok(count) if count == bytes.len() => shared.counts.bytes_written += count as u64,
            result => return Err(Some(result.inspect(|&count| queue.consume_batch(count)))),
        }
        self.note_progress(&shared.clock);
        if let Some(queue) = self.queue.take() {
            shared.spare_queues.give_sent(queue);
        }
        self.state.take(Work::Flush.flag());
        if !self.state.has(Flags::NO_ON_WRITE) {
            self.state.set(Flags::WRITTEN);
            shared.work.add(Work::Event, key, &mut self.state);
        }
        Ok(())
    }
}
