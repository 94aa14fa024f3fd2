//! The buffers of the stream that is being read. They are apart from `Streams`, so that a callback can borrow both.

use super::Input;
use crate::buffer::{Buffer, Pool, reset_scratch};
use crate::driver::Received;
use std::mem;
use std::ops::Range;

const READ_SIZE: usize = 64 * 1024;

/// The undelivered input at one level: 0 is what the socket gave, and each layer's output is the next.
///
/// It is in the buffer that all streams share or, once a frame spans two reads, in the stream's own. Never in both.
#[derive(Default)]
pub(in crate::stream) struct Stage {
    shared: Vec<u8>,
    window: Range<usize>,
    own: Buffer,
}

impl Stage {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        if self.own.is_empty() { &self.shared[self.window.clone()] } else { self.own.as_slice() }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        if self.own.is_empty() { &mut self.shared[self.window.clone()] } else { self.own.as_mut_slice() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.window.is_empty() && self.own.is_empty()
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        if self.own.is_empty() {
            self.window.start += count;
        } else {
            self.own.consume(count);
        }
    }

    /// Appends a layer's output, and leaves `output` empty. If there is nothing to append to, that takes no copy.
    #[inline]
    pub fn append_output(&mut self, output: &mut Vec<u8>, pool: &Pool) {
        if self.is_empty() {
            self.window = 0..output.len();
            mem::swap(&mut self.shared, output);
        } else {
            self.free_shared(pool);
            self.own.append(output, pool);
        }
        reset_scratch(output);
    }

    pub fn append_saved(&mut self, saved: Buffer, pool: &Pool) {
        self.free_shared(pool);
        self.own.append_buffer(saved, pool);
    }

    /// All that it holds, in a buffer that is not much larger.
    pub fn take(&mut self, pool: &Pool) -> Buffer {
        self.free_shared(pool);
        let mut own = mem::take(&mut self.own);
        own.shrink();
        own
    }

    #[inline]
    fn free_shared(&mut self, pool: &Pool) {
        if !self.window.is_empty() {
            self.own.append(&self.shared[mem::take(&mut self.window)], pool);
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.window = 0..0;
        if self.own.is_allocated() {
            self.own = Buffer::default();
        }
    }
}

pub(crate) struct Reader {
    socket: Stage,
    /// The outputs of as many layers as any stream has had.
    decoded: Vec<Stage>,
    pub datagrams: Received,
    /// The level of the frame that was last handed out, and its length. It is still at the front.
    lent_level: usize,
    lent_len: usize,
    bytes_left: usize,
    frames_left: usize,
    /// How much more the layers may deliver than they consume.
    growth_left: usize,
    is_drained: bool,
    /// `bytes_left` and `frames_left`, as they were at the start.
    limits: (usize, usize),
}

impl Reader {
    pub fn new() -> Self {
        Self {
            socket: Stage { shared: vec![0; READ_SIZE], ..Stage::default() },
            decoded: Vec::new(),
            datagrams: Received::default(),
            lent_level: 0,
            lent_len: 0,
            bytes_left: 0,
            frames_left: 0,
            growth_left: 0,
            is_drained: false,
            limits: (0, 0),
        }
    }

    /// Starts on a stream, which may read up to `bytes` and deliver up to `frames` in this turn.
    #[inline]
    pub fn begin(&mut self, bytes: usize, frames: usize) {
        self.bytes_left = bytes;
        self.frames_left = frames;
        self.growth_left = bytes;
        self.is_drained = false;
        self.limits = (bytes, frames);
    }

    /// Lowers the bytes that the stream may read from its socket. What it holds already is still delivered.
    pub fn limit_bytes(&mut self, bytes: usize) {
        self.bytes_left = self.bytes_left.min(bytes);
        self.limits.0 = self.bytes_left;
    }

    /// Whether anything has been read or delivered since `begin`.
    pub(in crate::stream) fn has_had_input(&self) -> bool {
        (self.bytes_left, self.frames_left) != self.limits
    }

    /// Leaves nothing of one stream for the next.
    #[inline]
    pub fn end(&mut self) {
        self.lent_len = 0;
        self.socket.clear();
        self.datagrams.clear();
        for stage in &mut self.decoded {
            stage.clear();
            reset_scratch(&mut stage.shared);
        }
    }

    /// What the latest `ReadEvent` refers to.
    #[inline]
    pub fn lent(&self) -> &[u8] {
        self.lent_level.checked_sub(1).map_or(&self.socket, |layer| &self.decoded[layer]).bytes()
    }

    #[inline]
    pub(in crate::stream) fn lend(&mut self, level: usize, len: usize) {
        self.lent_level = level;
        self.lent_len = len;
    }

    #[inline]
    pub(in crate::stream) fn consume_lent(&mut self) {
        let count = mem::take(&mut self.lent_len);
        self.stage(self.lent_level).consume(count);
    }

    #[inline(always)]
    pub(in crate::stream) fn stage(&mut self, level: usize) -> &mut Stage {
        let Some(layer) = level.checked_sub(1) else { return &mut self.socket };
        if self.decoded.len() <= layer {
            self.add_stages(level);
        }
        &mut self.decoded[layer]
    }

    #[cold]
    fn add_stages(&mut self, depth: usize) {
        self.decoded.resize_with(depth, Stage::default);
    }

    pub(super) fn discard(&mut self, from_level: usize) {
        for stage in std::iter::once(&mut self.socket).chain(&mut self.decoded).skip(from_level) {
            stage.clear();
        }
    }

    #[inline]
    pub(in crate::stream) fn has_frames_left(&self) -> bool {
        self.frames_left > 0
    }

    #[inline]
    pub(in crate::stream) fn count_frame(&mut self) {
        self.frames_left -= 1;
    }

    /// A layer has made its input longer, as by inflating it. Past the turn's limit, the next frame is the last.
    pub(in crate::stream) fn count_growth(&mut self, len: usize) {
        self.growth_left = self.growth_left.saturating_sub(len);
        if self.growth_left == 0 {
            self.frames_left = self.frames_left.min(1);
        }
    }

    #[inline]
    pub(in crate::stream) fn has_bytes_left(&self) -> bool {
        self.bytes_left > 0
    }

    /// Whether the socket may have more, and the turn's limit allows another read.
    #[inline]
    pub(in crate::stream) fn may_read(&mut self, input: Input) -> bool {
        self.is_drained = !input.is_readable();
        !self.is_drained && self.bytes_left > 0
    }

    pub(in crate::stream) fn note_drained(&mut self) {
        self.is_drained = true;
    }

    /// The stream has nothing more until its next event.
    #[inline]
    pub(super) fn is_drained(&self) -> bool {
        self.is_drained
    }

    /// Where to read to. Follow it with `add_from_socket`.
    #[inline]
    pub(super) fn socket_buffer(&mut self, pool: &Pool) -> &mut [u8] {
        self.socket.free_shared(pool);
        &mut self.socket.shared[..self.bytes_left.min(READ_SIZE)]
    }

    #[inline]
    pub(super) fn add_from_socket(&mut self, count: usize, pool: &Pool) {
        self.bytes_left -= count;
        if self.socket.own.is_empty() {
            self.socket.window = 0..count;
        } else {
            self.socket.own.append(&self.socket.shared[..count], pool);
        }
    }

    #[inline]
    pub(in crate::stream) fn frames_left(&self) -> usize {
        self.frames_left
    }

    #[inline]
    pub(in crate::stream) fn count_bytes(&mut self, len: usize) {
        self.bytes_left = self.bytes_left.saturating_sub(len);
    }
}
