//! Input: from the socket, through the layers and the framing, to one callback's worth at a time.

mod reader;

pub(crate) use reader::Reader;

use super::conn::{Conn, Phase};
use super::output::WriteState;
use super::pipeline::Decoded;
use super::schedule::Pending;
use crate::base::error::Error;
use crate::driver::{CloseMode, Readable};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::ops::Range;

/// What a stream's owner gets next.
pub(crate) enum ReadEvent {
    /// Where it lies in `Reader::lent`.
    Data(Range<usize>),
    /// It is the latest of `Reader::datagrams`.
    Datagram(SocketAddr),
    Handshake,
    BadFrame(Error),
    Eof,
}

/// How far a stream's input has come.
#[derive(Clone, Copy)]
pub(super) struct Input {
    readable: Readable,
    /// The owner has had its EOF.
    is_finished: bool,
}

impl Default for Input {
    fn default() -> Self {
        Self { readable: Readable::No, is_finished: false }
    }
}

impl Input {
    /// For a stream that can only be written.
    pub const FINISHED: Self = Self { readable: Readable::Eof, is_finished: true };

    #[inline]
    pub fn is_finished(self) -> bool {
        self.is_finished
    }

    /// A read has returned zero. There may still be input that has not been delivered.
    #[inline]
    pub fn has_socket_eof(self) -> bool {
        self.readable == Readable::Eof
    }

    /// An event has said more than that there are bytes.
    pub fn may_have_hung_up(self) -> bool {
        self.readable >= Readable::UntilBlocked
    }

    #[inline]
    fn is_readable(self) -> bool {
        matches!(self.readable, Readable::UntilShort | Readable::UntilBlocked)
    }

    #[inline]
    pub fn note_readable(&mut self, readable: Readable) {
        self.readable = self.readable.max(readable);
    }

    #[inline]
    pub fn note_short_read(&mut self) {
        if self.readable == Readable::UntilShort {
            self.readable = Readable::No;
        }
    }

    #[inline]
    pub fn note_would_block(&mut self) {
        self.readable = Readable::No;
    }
}

impl Conn<'_> {
    #[inline]
    pub(super) fn next_from_bytes(&mut self, reader: &mut Reader) -> Option<ReadEvent> {
        if reader.has_frames_left()
            && let Some(payload) = self.next_in_place(reader)
        {
            return Some(ReadEvent::Data(payload));
        }
        let event = self.next_for_owner(reader)?;
        if self.stream.pipeline.future().is_some() { self.feed_future(event, reader) } else { Some(event) }
    }

    #[inline(always)]
    pub(super) fn next_for_owner(&mut self, reader: &mut Reader) -> Option<ReadEvent> {
        while reader.has_frames_left() {
            self.stream.pipeline.restore_input(reader, &self.shared.pool);
            if self.stream.phase >= Phase::Closing {
                self.discard_input(reader);
            }
            if let Some(event) = self.take_layer_event() {
                return Some(event);
            }
            if self.stream.delivers() {
                if let Some(event) = self.next_frame(reader) {
                    reader.count_frame();
                    return Some(event);
                }
                if self.has_input_ended() {
                    return self.take_eof();
                }
            }
            if !self.stream.reads() {
                return None;
            }
            match self.decode(reader) {
                Decoded::Message(payload) => return Some(ReadEvent::Data(payload)),
                Decoded::Progress => {}
                Decoded::NeedsInput if self.read_socket(reader) => {}
                Decoded::NeedsInput => return None,
            }
        }
        None
    }

    /// Layers still get their input if output waits for their handshake.
    #[inline(never)]
    fn discard_input(&mut self, reader: &mut Reader) {
        let from_level = if self.stream.awaits_handshake() { self.stream.pipeline.depth() } else { 0 };
        reader.discard(from_level);
    }

    /// The next frame, or with no framing all there is.
    #[inline(always)]
    fn next_frame(&mut self, reader: &mut Reader) -> Option<ReadEvent> {
        let top = self.stream.pipeline.depth();
        if let Some(framer) = self.stream.pipeline.framer()
            && !reader.stage(top).is_empty()
        {
            match framer.skip(reader.stage(top).bytes()) {
                Ok(0) => {}
                Ok(count) => reader.stage(top).consume(count),
                Err(error) => return Some(ReadEvent::BadFrame(error)),
            }
        }
        let input = reader.stage(top).bytes();
        if input.is_empty() {
            return None;
        }
        let is_last = self.has_input_ended();
        let (payload, len) = match self.stream.pipeline.framer().map(|framer| framer.cut(input, is_last)) {
            None => (0..input.len(), input.len()),
            Some(Ok(found)) => found?,
            Some(Err(error)) => return Some(ReadEvent::BadFrame(error)),
        };
        reader.lend(top, len);
        Some(ReadEvent::Data(payload))
    }

    /// Nothing will follow what has passed the layers.
    #[inline]
    fn has_input_ended(&self) -> bool {
        match self.stream.pipeline.layers() {
            Some(layers) => layers.has_input_ended(),
            None => self.stream.input.has_socket_eof() && !self.stream.output.is_job_sending(),
        }
    }

    fn take_eof(&mut self) -> Option<ReadEvent> {
        self.stream.input.is_finished = true;
        if self.stream.output.state() == WriteState::Broken {
            self.end(CloseMode::Fin);
            return None;
        }
        Some(ReadEvent::Eof)
    }

    /// Follows `on_eof`: a stream closes itself when both directions have ended.
    pub fn after_eof(&mut self) {
        if !self.stream.output.takes_writes() && !self.awaits_answers() {
            self.close();
        }
    }

    /// False if there is no more to read in this turn.
    #[inline(always)]
    fn read_socket(&mut self, reader: &mut Reader) -> bool {
        if !reader.may_read(self.stream.input) {
            return false;
        }
        match self.read_transport(reader.socket_buffer(&self.shared.pool)) {
            Ok(0) => self.on_socket_eof(),
            Ok(count) => {
                reader.add_from_socket(count, &self.shared.pool);
                self.shared.bytes_read += count as u64;
                if self.stream.is_open() {
                    self.note_progress();
                }
                if let Some(layers) = self.stream.pipeline.layers_mut() {
                    layers.note_input(0);
                }
            }
            Err(error) => match error.kind() {
                ErrorKind::Interrupted => {}
                // The directions of a channel end one by one.
                ErrorKind::WouldBlock
                    if self.stream.output.state() != WriteState::Broken || self.stream.kind.channel().is_some() =>
                {
                    self.stream.input.note_would_block();
                }
                _ => self.fail(Error::plain_io("cannot read", error), CloseMode::Fin),
            },
        }
        true
    }

    fn on_socket_eof(&mut self) {
        self.stream.input.note_readable(Readable::Eof);
        // A reset is reported only once. If a write took it, this is no EOF, and a partial line is no last line.
        if self.stream.phase == Phase::Lingering && !self.ends_in_reset() || self.was_reset() {
            self.end(CloseMode::Fin);
        }
    }

    /// The stream has had its part of this turn. It takes what is left in the reader with it.
    #[inline]
    pub fn end_reading(&mut self, reader: &mut Reader) {
        reader.consume_lent();
        if self.stream.phase >= Phase::Closing {
            self.discard_input(reader);
        }
        self.stream.pipeline.save_input(reader, &self.shared.pool);
        if !reader.datagrams.is_empty() {
            self.save_datagrams(reader);
        }
        self.count_layers();
        self.note_input(reader);
        self.stream.pending.take(Pending::READ);
        if !reader.is_drained() && (self.stream.reads() || self.stream.has_handshake_to_announce()) {
            self.schedule_read();
        }
        self.update_interest();
        self.watch_for_reset();
    }

    /// Whether its owner has input or an EOF to come without the peer doing more.
    pub fn has_input_waiting(&self) -> bool {
        let stream = &*self.stream;
        if !stream.is_open() || stream.input.is_finished() {
            return false;
        }
        // Otherwise what it holds is the start of a frame.
        let may_hold_a_frame = stream.flow.is_paused() || stream.pending.has(Pending::READ);
        stream.input.has_socket_eof()
            || may_hold_a_frame && (stream.pipeline.has_input() || stream.kind.has_undelivered())
            || self.transport_has_input()
    }
}
