//! A stream's part of a turn: from the socket, through the layers and the framing, to one callback's worth at a time.

use super::steady::Detour;
use super::{Conn, timeouts};
use crate::base::error::{Error, Result};
use crate::driver::{CloseMode, Readable};
use crate::stream::async_io::{AsyncShared, change_and_wake};
use crate::stream::codec::{Reader, Step};
use crate::stream::framing::Frame;
use crate::stream::layer::Decoded;
use crate::stream::limits::Cause;
use crate::stream::output::{Queue, Source};
use crate::stream::state::{Flags, Phase, Work, WriteState};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

/// What a stream's owner gets next, besides bytes.
pub(crate) enum ReadEvent {
    /// It is the latest of `Reader::datagrams`.
    Datagram(SocketAddr),
    Handshake,
    BadFrame(Error),
    Eof,
}

pub(crate) enum Found {
    /// At the start of the reader's stage for that level.
    Frame(usize, Frame),
    Event(ReadEvent),
}

/// What a stream may take in one turn, within its rates and the memory budget.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    pub bytes: usize,
    pub frames: usize,
    /// The loop's total before it.
    pub(super) bytes_read: u64,
}

/// A stream, and the reader that has its input.
pub(crate) struct Visit<'a, 'b> {
    conn: &'a mut Conn<'b>,
    reader: &'a mut Reader,
}

impl<'a, 'b> Visit<'a, 'b> {
    pub fn new(conn: &'a mut Conn<'b>, reader: &'a mut Reader) -> Self {
        reader.begin_detour();
        conn.stream.state.take(Work::Read.flag());
        Self { conn, reader }
    }

    /// Goes on from where `Stream::next_frame` has stopped.
    pub fn next(&mut self) -> Option<Found> {
        let found = match self.conn.shared.detour.take() {
            None if !self.conn.stream.kind.carries_bytes() => return self.next_datagram(),
            None => None,
            Some(Detour::Read(result)) => {
                self.on_read(result);
                None
            }
            Some(Detour::BadFrame(error)) => Some(Found::Event(ReadEvent::BadFrame(error))),
            Some(Detour::Decoded(outcome, start)) => {
                let layers = self.conn.stream.codec.layers_mut()?;
                let result = layers.after_call(0, outcome, &mut self.conn.shared.scratch);
                self.finish_step(0, result, start)
            }
        };
        let found = found.or_else(|| self.next_for_owner())?;
        if self.conn.stream.codec.future().is_some() { self.feed_future(found) } else { Some(found) }
    }

    fn next_for_owner(&mut self) -> Option<Found> {
        while self.reader.frames_left() > 0 {
            self.conn.stream.codec.restore_input(self.reader, &self.conn.shared.pool);
            self.discard_if_closing();
            if let Some(found) = self.take_layer_event() {
                return Some(found);
            }
            if self.conn.stream.state.delivers() {
                if let Some(found) = self.next_frame() {
                    self.reader.count_frame();
                    return Some(found);
                }
                if self.has_input_ended() {
                    return self.take_eof();
                }
            }
            if !self.conn.stream.reads() {
                if self.conn.stream.is_open() && self.remove_layer() {
                    continue;
                }
                return None;
            }
            if self.reader.take_spared_call() {
                continue;
            }
            if let Some(step) = self.next_step() {
                if let Some(found) = self.decode(step) {
                    return Some(found);
                }
            } else if !self.remove_layer() {
                let result = self.read_socket()?;
                self.on_read(result);
            }
        }
        None
    }

    /// Layers still get their input if output waits for their handshake.
    fn discard_if_closing(&mut self) {
        let stream = &*self.conn.stream;
        if stream.state.phase() >= Phase::Closing {
            self.reader.discard(if stream.awaits_handshake() { stream.codec.depth() } else { 0 });
        }
    }

    /// What the layers have for the owner besides bytes.
    fn take_layer_event(&mut self) -> Option<Found> {
        let stream = &mut *self.conn.stream;
        if stream.has_handshake_to_announce() {
            stream.codec.layers_mut()?.note_handshake_announced();
            return Some(Found::Event(ReadEvent::Handshake));
        }
        let is_empty_message = stream.state.delivers() && stream.codec.layers_mut()?.take_empty_message();
        (is_empty_message && stream.codec.framer().is_none()).then(|| Found::Frame(0, Frame::new(0..0, 0)))
    }

    /// The next frame, or with no framing all there is.
    fn next_frame(&mut self) -> Option<Found> {
        let top = self.conn.stream.codec.depth();
        let len = Some(self.reader.stage(top).bytes().len()).filter(|&len| len > 0)?;
        let is_last = self.has_input_ended();
        let Some(framer) = self.conn.stream.codec.framer() else {
            return Some(Found::Frame(top, Frame::new(0..len, len)));
        };
        let (input, skipped) = self.reader.stage(top).split();
        match framer.cut(input, is_last, skipped) {
            Ok(frame) => Some(Found::Frame(top, frame?)),
            Err(error) => Some(Found::Event(ReadEvent::BadFrame(error))),
        }
    }

    /// Nothing will follow what has passed the layers.
    fn has_input_ended(&self) -> bool {
        let stream = &*self.conn.stream;
        match stream.codec.layers() {
            Some(layers) => layers.has_ended(layers.len() - 1),
            None => stream.state.has_socket_eof() && !stream.is_job_sending(),
        }
    }

    fn take_eof(&mut self) -> Option<Found> {
        self.conn.stream.state.set(Flags::INPUT_FINISHED);
        if self.conn.stream.state.output() == WriteState::Broken {
            self.conn.end(CloseMode::Fin);
            return None;
        }
        Some(Found::Event(ReadEvent::Eof))
    }

    /// `None` if there is no more to read in this turn.
    fn read_socket(&mut self) -> Option<io::Result<usize>> {
        let token = self.conn.token();
        let Conn { stream, shared, .. } = &mut *self.conn;
        if !stream.state.is_readable() {
            self.reader.note_drained();
            return None;
        }
        if !self.reader.has_bytes_left() {
            return None;
        }
        self.reader.make_room(&shared.pool);
        let result = stream.kind.read(&shared.driver, token, self.reader.socket_buffer(), &mut stream.state);
        if let Ok(count @ 1..) = result {
            self.reader.add_from_socket(count, &shared.pool);
            stream.note_read(count, shared);
            if let Some(layers) = stream.codec.layers_mut() {
                layers.offer_input(0);
            }
        }
        Some(result)
    }

    fn on_read(&mut self, result: io::Result<usize>) {
        let conn = &mut *self.conn;
        let may_have_more = conn.stream.state.output() != WriteState::Broken || conn.stream.kind.fails_by_direction();
        match result {
            Ok(0) => {
                conn.stream.state.note_readable(Readable::Eof);
                // The OS reports a reset only once, and reads then return zero. If a write got that error, this is not
                // a real EOF, so a partial line must not be delivered as the last line.
                if conn.stream.state.phase() == Phase::Lingering && !conn.ends_in_reset() || conn.was_reset() {
                    conn.end(CloseMode::Fin);
                }
            }
            // With no output to protect, it can tell the peer that this is discarded.
            Ok(_) if conn.stream.state.phase() == Phase::Lingering && conn.stream.settings.is_read_only => {
                if !conn.shared.driver.has_old_turns() {
                    conn.end(CloseMode::Reset);
                }
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock && may_have_more => {
                conn.stream.state.note_would_block()
            }
            Err(error) => conn.fail(Error::plain_io("cannot read", error), CloseMode::Fin),
        }
    }

    /// The stream takes what is left in the reader with it.
    pub fn end(&mut self) {
        // Apply any pause that began during this visit now, so that the code below does not schedule another read.
        if self.conn.stream.rare.is_some() || !self.conn.stream.state.delivers() {
            self.conn.settle();
        }
        self.discard_if_closing();
        self.conn.count_layers();
        let Conn { stream, shared, .. } = &mut *self.conn;
        stream.codec.save_input(self.reader, &shared.pool);
        if let Some(layers) = stream.codec.layers_mut().filter(|_| self.reader.take_spared_call()) {
            layers.offer_input(layers.len() - 1);
        }
        if let Some(socket) = stream.kind.udp() {
            socket.save(self.reader.datagrams(), &shared.pool);
        }
        if stream.rare.is_some() && self.reader.has_had_input() {
            if let Some(silence) = &mut stream.rare().silence {
                silence.restart(|| shared.clock.now());
            }
            // A frame may have waited for long since it was read.
            if stream.is_open() {
                stream.note_progress(&shared.clock);
            }
        }
        shared.visiting = None;
        if !self.reader.is_drained() && (stream.reads() || stream.has_handshake_to_announce()) {
            self.conn.schedule(Work::Read);
        }
        timeouts::watch_for_reset(self.conn);
    }
}

/// Layers, one call at a time.
impl Visit<'_, '_> {
    /// The level of a layer that is to be removed before any other is called.
    fn removable(&mut self) -> Option<usize> {
        let layers = self.conn.stream.codec.layers()?;
        let state = &self.conn.stream.state;
        let is_input_over = state.has_socket_eof() && state.has(Flags::INPUT_FINISHED);
        layers
            .removable(is_input_over)
            .filter(|level| (level + 1..=layers.len()).all(|above| self.reader.stage(above).is_empty()))
    }

    /// False if there is none to remove.
    fn remove_layer(&mut self) -> bool {
        self.removable().map(|level| self.conn.remove_layer(level)).is_some()
    }

    fn next_step(&mut self) -> Option<Step> {
        if self.removable().is_some() {
            return None;
        }
        let stream = &*self.conn.stream;
        let layers = stream.codec.layers()?;
        let is_wanted = stream.state.delivers() || stream.awaits_handshake();
        let step = layers.next_step(stream.state.has_socket_eof()).filter(|_| is_wanted);
        // A layer that has ended its input gets no more, and nothing may pile up for it.
        for level in (0..layers.len()).filter(|&level| step.is_none() && layers.has_ended(level)) {
            self.reader.stage(level).clear();
        }
        step
    }

    fn decode(&mut self, step: Step) -> Option<Found> {
        let (Step::Decode(level) | Step::Eof(level)) = step;
        let has_input = matches!(step, Step::Eof(_)) || !self.reader.stage(0).is_empty();
        // What was written goes first, since the bottom layer may fail on its input.
        if level == 0 && has_input && self.conn.has_batch_to_encode() {
            self.conn.encode_batch(false);
            return None;
        }
        let Conn { stream, shared, .. } = &mut *self.conn;
        let peer = stream.awaits_handshake().then(|| stream.kind.peer()).flatten();
        let layers = stream.codec.layers_mut()?;
        let input = self.reader.stage(level).bytes();
        let start = shared.gather.len();
        let result = layers.take_step(step, input, peer, &mut shared.scratch, shared.gather.bytes_mut());
        self.finish_step(level, result, start)
    }

    /// Acts on what the layer at `level` has done. What it has sent is in the gather buffer from `start` on.
    fn finish_step(&mut self, level: usize, result: Result<Decoded, Error>, start: usize) -> Option<Found> {
        self.reader.count_frame();
        let Conn { stream, shared, .. } = &mut *self.conn;
        let layers = stream.codec.layers_mut()?;
        let result = layers.finish_decode(level, result, self.reader, &mut shared.scratch, shared.gather.bytes_mut());
        let answer = shared.gather.len() - start + shared.scratch.wire_len();
        let decoded = self.conn.after_layers(result, start)?;
        if answer > 0 {
            self.limit_answers(answer);
        }
        let Decoded::Message(frame) = decoded else { return None };
        let stream = &mut *self.conn.stream;
        let is_next_for_owner = level + 1 == stream.codec.depth()
            && stream.codec.framer().is_none()
            && stream.state.delivers()
            && !stream.has_handshake_to_announce()
            && self.reader.stage(level + 1).is_empty();
        if is_next_for_owner {
            return Some(Found::Frame(level, frame));
        }
        stream.codec.layers_mut()?.pass_message_up(level, frame, self.reader, &mut self.conn.shared.scratch);
        None
    }

    /// A layer answers on its own stream, so a peer that never reads those answers has to be paused too.
    fn limit_answers(&mut self, len: usize) {
        // A reader keeps the queue full for as long as it lasts, however fast the peer is.
        let is_only_reader = |queue: &Queue| queue.has_waiting() && queue.ready() <= Source::MOST_READY;
        if !self.conn.stream.queue.as_deref().is_some_and(is_only_reader) {
            self.conn.shared.writer.cause = Cause::Input(self.conn.key, 0);
            self.conn.apply_backpressure(len);
            self.conn.shared.writer.cause = Cause::Other;
        }
        // An outbound stream is never paused by that.
        self.conn.enforce_limit(0);
        self.conn.settle();
    }

    /// Gives the future the input that the owner would have had. Returns the first event that is still for the owner.
    fn feed_future(&mut self, mut found: Found) -> Option<Found> {
        let future = self.conn.stream.codec.future()?.clone();
        loop {
            match found {
                Found::Frame(level, frame) => {
                    change_and_wake(&future, |shared| shared.add_input(self.reader.take_frame(level, frame)));
                    if future.borrow_mut().take_hold_if_full() {
                        self.conn.hold();
                        self.conn.settle();
                    }
                }
                Found::Event(ReadEvent::Eof) => {
                    change_and_wake(&future, AsyncShared::end_input);
                    self.conn.with_future_in_step(Conn::after_eof);
                    return None;
                }
                Found::Event(_) => return Some(found),
            }
            found = self.next_for_owner()?;
        }
    }
}

/// Datagrams.
impl Visit<'_, '_> {
    fn next_datagram(&mut self) -> Option<Found> {
        while self.reader.frames_left() > 0 && self.reader.has_bytes_left() && self.conn.stream.reads() {
            if self.reader.datagrams().is_empty() {
                self.receive()?;
            } else if !self.conn.stream.state.delivers() {
                self.reader.datagrams().take_next();
                self.reader.count_frame();
            } else if let Some(from) = self.conn.stream.take_datagram(self.conn.shared, self.reader) {
                return Some(Found::Event(ReadEvent::Datagram(from)));
            }
        }
        None
    }

    /// Fills the reader's batch. `None` if there is no more to read in this turn.
    fn receive(&mut self) -> Option<()> {
        let token = self.conn.token();
        let most = self.reader.frames_left();
        let Conn { stream, shared, .. } = &mut *self.conn;
        match stream.kind.receive(&shared.driver, token, self.reader.datagrams(), most, &mut stream.state) {
            Ok(true) => {}
            Ok(false) => {
                self.reader.note_drained();
                return None;
            }
            Err(error) => {
                self.reader.count_frame();
                if let Some(error) = stream.kind.udp().and_then(|socket| socket.explain(error)) {
                    self.conn.report_error(error);
                }
            }
        }
        Some(())
    }
}
