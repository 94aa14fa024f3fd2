//! Compressing and inflating messages. A thread keeps one spare of each, since making one costs more than most messages.

use crate::websocket::close::Violation;
use crate::websocket::message::append;
use flate2::{Compress, Decompress, FlushCompress, FlushDecompress, Status};
use maypole::Result;
use std::cell::Cell;

/// What a flush ends with. It is left off on the wire.
const TRAILER: [u8; 4] = [0, 0, 0xff, 0xff];
/// An empty block that is marked as the last.
const LAST_BLOCK: [u8; 2] = [3, 0];
/// How far back a message may refer.
const WINDOW: usize = 32 * 1024;
const DAMAGED: Violation = Violation::InvalidData("a compressed message is damaged");

thread_local! {
    static SPARE_DEFLATER: Cell<Option<Deflater>> = const { Cell::new(None) };
    static SPARE_INFLATER: Cell<Option<Inflater>> = const { Cell::new(None) };
}

#[derive(Debug)]
pub(in crate::websocket) struct Deflater {
    stream: Box<Compress>,
    window_bits: u8,
}

impl Deflater {
    /// One that knows no earlier message. `window_bits` is from 9 to 15.
    pub fn take(window_bits: u8) -> Self {
        let spare = SPARE_DEFLATER.try_with(Cell::take).ok().flatten();
        spare.filter(|spare| spare.window_bits == window_bits).unwrap_or_else(|| {
            let stream = Compress::new_with_window_bits(flate2::Compression::default(), false, window_bits);
            Self { stream: Box::new(stream), window_bits }
        })
    }

    pub fn deflate(&mut self, mut message: &[u8]) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        // It has flushed once it leaves room unused.
        while !message.is_empty() || output.len() == output.capacity() {
            output.reserve(message.len() / 2 + 64);
            let before = self.stream.total_in();
            self.stream.compress_vec(message, &mut output, FlushCompress::Sync)?;
            message = &message[(self.stream.total_in() - before) as usize..];
        }
        output.truncate(output.len().saturating_sub(TRAILER.len()));
        Ok(output)
    }

    pub fn recycle(mut self) {
        self.stream.reset();
        let _ = SPARE_DEFLATER.try_with(|spare| spare.set(Some(self)));
    }
}

#[derive(Debug)]
pub(in crate::websocket) struct Inflater {
    stream: Box<Decompress>,
    /// The latest block was marked as the last, so any more input begins a new stream.
    has_ended: bool,
    /// How often that has happened in the present message.
    restarts: usize,
    /// The end of the earlier messages, which a new stream may refer to.
    history: Vec<u8>,
}

fn last_window(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.len().saturating_sub(WINDOW)..]
}

impl Inflater {
    /// One that knows no earlier message.
    pub fn take() -> Self {
        let spare = SPARE_INFLATER.try_with(Cell::take).ok().flatten();
        spare.unwrap_or_else(|| Self {
            stream: Box::new(Decompress::new(false)),
            has_ended: true,
            restarts: 0,
            history: Vec::new(),
        })
    }

    /// Appends the next part of a message to `message`, and stops as soon as that is longer than `limit`.
    pub fn inflate(
        &mut self,
        mut part: &[u8],
        is_last: bool,
        message: &mut Vec<u8>,
        limit: usize,
    ) -> Result<(), Violation> {
        while !part.is_empty() {
            if self.has_ended {
                self.restart(message)?;
            }
            part = self.feed(part, message, limit)?;
        }
        if is_last { self.end_message(message) } else { Ok(()) }
    }

    fn restart(&mut self, message: &[u8]) -> Result<(), Violation> {
        // Each restart copies the window, so limit restarts in proportion to the message's size.
        self.restarts += 1;
        if self.restarts > 16 + message.len() / 1024 {
            return Err(Violation::InvalidData("a compressed message has too many last blocks"));
        }
        self.has_ended = false;
        self.stream.reset(false);
        for earlier in [&self.history, message].into_iter().filter(|earlier| !earlier.is_empty()) {
            self.stream.set_dictionary(last_window(earlier)).map_err(|_| DAMAGED)?;
        }
        Ok(())
    }

    /// Returns what is left of `input` after a last block.
    fn feed<'a>(&mut self, mut input: &'a [u8], message: &mut Vec<u8>, limit: usize) -> Result<&'a [u8], Violation> {
        let mut buffer = [0; 8 * 1024];
        while !self.has_ended {
            let read_before = self.stream.total_in();
            let written_before = self.stream.total_out();
            let room = buffer.len().min(limit + 1 - message.len());
            let status = self.stream.decompress(input, &mut buffer[..room], FlushDecompress::None);
            let written = (self.stream.total_out() - written_before) as usize;
            input = &input[(self.stream.total_in() - read_before) as usize..];
            append(message, &buffer[..written], limit);
            if message.len() > limit {
                return Err(Violation::TooLong(limit));
            }
            self.has_ended = status.map_err(|_| DAMAGED)? == Status::StreamEnd;
            if input.is_empty() && written < room {
                break;
            }
        }
        Ok(input)
    }

    /// Checks that the message is complete: feeding the trailer and then a final block must end the stream with no
    /// output.
    fn end_message(&mut self, message: &[u8]) -> Result<(), Violation> {
        for ending in [&TRAILER[..], &LAST_BLOCK] {
            self.feed(ending, &mut Vec::new(), 0).map_err(|_| DAMAGED)?;
        }
        if !self.has_ended {
            return Err(DAMAGED);
        }
        self.restarts = 0;
        self.history.extend_from_slice(last_window(message));
        if self.history.len() > 2 * WINDOW {
            self.history.drain(..self.history.len() - WINDOW);
        }
        Ok(())
    }

    /// Follows the end of a message.
    pub fn recycle(mut self) {
        self.history.clear();
        let _ = SPARE_INFLATER.try_with(|spare| spare.set(Some(self)));
    }
}
