//! The buffers of the stream that is being read. They are apart from `Streams`, so that a callback can borrow both.

use crate::buffer::{Buffer, Pool, reset_scratch};
use crate::driver::Received;
use crate::stream::framing::Frame;
use std::mem;
use std::ops::Range;

/// The undelivered input at one level: 0 is what the socket gave, and each layer's output is the next.
///
/// It is in the buffer that all streams share or, once a frame spans two reads, in the stream's own. Never in both.
#[derive(Default)]
pub(crate) struct Stage {
    shared: Vec<u8>,
    window: Range<usize>,
    own: Option<Buffer>,
}

impl Stage {
    /// Its bytes, and the count to add to in order to consume some.
    #[inline(always)]
    pub fn split(&mut self) -> (&mut [u8], &mut usize) {
        match &mut self.own {
            Some(own) => own.split(),
            None => (&mut self.shared[self.window.clone()], &mut self.window.start),
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        self.split().0
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.own.as_ref().map_or(self.window.is_empty(), Buffer::is_empty)
    }

    /// Returns the bytes, which stay where they are until more come.
    pub fn consume(&mut self, count: usize) -> &[u8] {
        let (bytes, consumed) = self.split();
        *consumed += count;
        &bytes[..count]
    }

    /// Appends a layer's output, and leaves `output` empty. If there is nothing to append to, that takes no copy.
    pub(super) fn append_output(&mut self, output: &mut Vec<u8>, pool: &Pool) {
        if self.is_empty() {
            self.own = None;
            self.window = 0..output.len();
            mem::swap(&mut self.shared, output);
        } else {
            self.own(pool).append(output, pool);
        }
        reset_scratch(output);
    }

    /// The stream's own buffer, with all that the stage holds.
    pub(super) fn own(&mut self, pool: &Pool) -> &mut Buffer {
        let own = self.own.get_or_insert_default();
        if !self.window.is_empty() {
            own.append(&self.shared[mem::take(&mut self.window)], pool);
        }
        own
    }

    /// Follows a read into the shared buffer.
    #[inline(never)]
    fn join_own(&mut self, pool: &Pool) {
        if self.own.take_if(|own| own.is_empty()).is_none() {
            self.own(pool);
        }
    }

    pub fn clear(&mut self) {
        self.window = 0..0;
        self.own = None;
    }
}

/// What a stream may take in its part of a turn.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Share {
    bytes: usize,
    frames: usize,
}

pub(crate) struct Reader {
    socket: Stage,
    /// The outputs of as many layers as any stream has had.
    decoded: Vec<Stage>,
    datagrams: Received,
    left: Share,
    /// What any stream may take in a turn.
    turn: Share,
    /// What this one may read, if that is less.
    granted_bytes: Option<usize>,
    /// How much more the layers have delivered than they have consumed.
    growth: usize,
    /// The stream has nothing more until its next event.
    is_drained: bool,
    /// The call that the top layer would get next, with empty input, was skipped. It still counts against the frame
    /// limit, because recordings depend on where the stream's part of the turn ends.
    has_spared_call: bool,
    /// False only if all of `decoded` is empty.
    may_have_decoded: bool,
    /// Since the last `end`, only the shared buffer of the socket's stage has been used, so there is little to clean
    /// up.
    is_plain: bool,
}

impl Reader {
    pub const READ_SIZE: usize = 64 * 1024;

    /// A stream may read up to `bytes` and deliver up to `frames` in a turn.
    pub fn new(bytes: usize, frames: usize) -> Self {
        Self {
            socket: Stage { shared: vec![0; Self::READ_SIZE], ..Stage::default() },
            decoded: Vec::new(),
            datagrams: Received::default(),
            left: Share::default(),
            turn: Share { bytes, frames },
            granted_bytes: None,
            growth: 0,
            is_drained: false,
            has_spared_call: false,
            may_have_decoded: false,
            is_plain: true,
        }
    }

    /// Starts on a stream.
    pub fn begin(&mut self) {
        self.left = self.turn;
        self.has_spared_call = false;
    }

    /// Lowers the bytes that the stream may read from its socket. What it holds already is still delivered.
    pub fn limit_bytes(&mut self, bytes: usize) {
        self.left.bytes = *self.granted_bytes.insert(self.left.bytes.min(bytes));
        self.is_plain = false;
    }

    /// Whether anything has been read or delivered since `begin`.
    pub fn has_had_input(&self) -> bool {
        self.left != Share { bytes: self.granted_bytes.unwrap_or(self.turn.bytes), ..self.turn }
    }

    /// Comes before any use of more than the socket's stage.
    pub fn begin_detour(&mut self) {
        self.is_plain = false;
        self.may_have_decoded = !self.decoded.iter().all(Stage::is_empty);
    }

    pub fn may_have_decoded(&self) -> bool {
        self.may_have_decoded
    }

    /// If so, and the socket's stage is empty, `end` has nothing to do.
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    pub fn has_window(&self) -> bool {
        !self.socket.window.is_empty()
    }

    /// Leaves nothing of one stream for the next.
    pub fn end(&mut self) {
        self.discard(0);
        self.datagrams.clear();
        self.may_have_decoded = false;
        self.growth = 0;
        self.granted_bytes = None;
        self.is_plain = true;
        self.is_drained = false;
        for stage in &mut self.decoded {
            reset_scratch(&mut stage.shared);
        }
    }

    #[inline(always)]
    pub fn stage(&mut self, level: usize) -> &mut Stage {
        let Some(layer) = level.checked_sub(1) else { return &mut self.socket };
        if self.decoded.len() <= layer {
            self.decoded.resize_with(level, Stage::default);
        }
        &mut self.decoded[layer]
    }

    /// Like `Stage::split`, with the number of frames that are left and the mark of a spared call.
    #[inline(always)]
    pub fn split_socket_stage(&mut self) -> (&mut [u8], &mut usize, &mut usize, &mut bool) {
        let (input, consumed) = self.socket.split();
        (input, consumed, &mut self.left.frames, &mut self.has_spared_call)
    }

    /// Counts a spared call as a frame, if there is one.
    pub fn take_spared_call(&mut self) -> bool {
        let has_spared_call = mem::take(&mut self.has_spared_call);
        if has_spared_call {
            self.count_frame();
        }
        has_spared_call
    }

    /// Like `stage`, in order to add to it.
    pub(super) fn stage_to_fill(&mut self, level: usize) -> &mut Stage {
        self.may_have_decoded |= level > 0;
        self.stage(level)
    }

    /// Consumes the first frame at `level`, and returns its payload.
    pub fn take_frame(&mut self, level: usize, frame: Frame) -> &[u8] {
        let (payload, len) = frame.into_parts();
        &self.stage(level).consume(len)[payload]
    }

    pub fn discard(&mut self, from_level: usize) {
        for stage in std::iter::once(&mut self.socket).chain(&mut self.decoded).skip(from_level) {
            stage.clear();
        }
    }

    pub fn datagrams(&mut self) -> &mut Received {
        &mut self.datagrams
    }

    pub fn frames_left(&self) -> usize {
        self.left.frames
    }

    /// A call to a layer counts as one too.
    pub fn count_frame(&mut self) {
        self.left.frames = self.left.frames.saturating_sub(1);
    }

    /// Counts bytes that a layer has added to its input, as by decompressing it. Once they reach the turn's byte limit,
    /// the stream may deliver only one more frame in this turn.
    pub fn count_growth(&mut self, len: usize) {
        self.growth = self.growth.saturating_add(len);
        if self.growth >= self.turn.bytes {
            self.left.frames = self.left.frames.min(1);
        }
    }

    pub fn has_bytes_left(&self) -> bool {
        self.left.bytes > 0
    }

    pub fn count_bytes(&mut self, len: usize) {
        self.left.bytes = self.left.bytes.saturating_sub(len);
    }

    pub fn note_drained(&mut self) {
        self.is_drained = true;
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained
    }

    /// Where to read to, if the socket's stage is empty or has been through `make_room`.
    #[inline(always)]
    pub fn socket_buffer(&mut self) -> &mut [u8] {
        let len = self.left.bytes.min(self.socket.shared.len());
        &mut self.socket.shared[..len]
    }

    pub fn make_room(&mut self, pool: &Pool) {
        if !self.socket.window.is_empty() {
            self.socket.own(pool);
        }
    }

    /// Takes all of a read as one frame, so that no stage has to know of it.
    #[inline(always)]
    pub fn take_whole_read(&mut self, count: usize) -> &[u8] {
        self.left.bytes -= count;
        self.left.frames -= 1;
        &self.socket.shared[..count]
    }

    #[inline(always)]
    pub fn add_from_socket(&mut self, count: usize, pool: &Pool) {
        self.left.bytes -= count;
        self.socket.window = 0..count;
        if self.socket.own.is_some() {
            self.socket.join_own(pool);
        }
    }
}
