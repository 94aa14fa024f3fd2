//! Ways to cut a stream's input into frames, so that `on_read` gets one whole frame at a time.
//!
//! Choose one with [`Scope::set_framing`](crate::Scope::set_framing), at any point in the stream.

use crate::base::error::{Error, ErrorKind, Result, catch_as};
use std::ops::Range;

/// The position of the first frame in the input.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    payload: Range<usize>,
    len: usize,
}

impl Frame {
    /// Creates a frame that consumes the first `len` bytes of the input. `len` must be at least one.
    ///
    /// `on_read` receives the bytes in the range `payload`.
    #[inline]
    pub fn new(payload: Range<usize>, len: usize) -> Self {
        Self { payload, len }
    }

    /// Returns the frame's payload range and length, for a framing that builds on another.
    #[inline]
    pub fn into_parts(self) -> (Range<usize>, usize) {
        (self.payload, self.len)
    }

    /// Its payload, unless it is empty or does not lie within `input`.
    #[inline(always)]
    pub(crate) fn payload_in<'a>(&self, input: &'a [u8]) -> Option<&'a [u8]> {
        input.get(..self.len).filter(|frame| !frame.is_empty())?.get(self.payload.clone())
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Refuses a frame that is empty, or does not lie within `available` bytes.
    #[inline]
    pub(crate) fn checked(self, available: usize) -> Result<Self, Error> {
        let Range { start, end } = self.payload;
        if start <= end && end <= self.len && (1..=available).contains(&self.len) {
            Ok(self)
        } else {
            Err(Self::misplaced(start, end, self.len, available))
        }
    }

    #[cold]
    fn misplaced(start: usize, end: usize, len: usize, available: usize) -> Error {
        Error::invalid(format_args!("a framing found {:?} in {available} bytes", Self::new(start..end, len)))
    }
}

/// Finds the frames in a stream's input, in place.
///
/// An error or a panic goes to [`Handler::on_bad_frame`](crate::Handler::on_bad_frame), and then closes the stream.
///
/// ```
/// use maypole::Result;
/// use maypole::framing::{Frame, Framing};
///
/// struct NulTerminated;
///
/// impl Framing for NulTerminated {
///     fn max_len(&self) -> usize {
///         1024
///     }
///
///     fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
///         let end = input[seen..].iter().position(|&byte| byte == 0).map(|offset| seen + offset);
///         Ok(end.map(|end| Frame::new(0..end, end + 1)))
///     }
/// }
/// ```
pub trait Framing: 'static {
    /// The most bytes that one frame may take, with its header and ending. The loop refuses a longer frame once
    /// that many bytes have arrived. If your header gives the length, return a
    /// [`FrameTooLong`](crate::ErrorKind::FrameTooLong) error from [`find`](Self::find) to refuse it at once.
    fn max_len(&self) -> usize;

    /// Returns the frame at the start of `input`, or `None` until all of it has arrived. `input` is never empty.
    ///
    /// `seen` is the number of bytes for which the previous call returned `None`. It is zero for each new frame. Resume
    /// the search there to keep the total time linear, however the input is split.
    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>>;

    /// Returns how many bytes to discard at the start of `input`, such as blank lines between frames.
    ///
    /// This is called before each new frame, and again if it has discarded all there was. A read may end anywhere, so
    /// take every such byte that `input` starts with, without waiting for the next.
    fn skip(&mut self, input: &[u8]) -> usize {
        let _ = input;
        0
    }

    /// Called at EOF to make a last frame from `rest`, which is not empty and contains no complete frame.
    ///
    /// The default implementation returns a [`Truncated`](ErrorKind::Truncated) error.
    fn find_last(&mut self, rest: &[u8]) -> Result<Frame> {
        Err(truncated(rest).into())
    }
}

fn truncated(rest: &[u8]) -> Error {
    Error::new(ErrorKind::Truncated, format_args!("the input ended {} bytes into a frame", rest.len()))
}

fn too_long(what: &str, limit: usize) -> Error {
    Error::new(ErrorKind::FrameTooLong, format_args!("{what} too long: the limit is {limit} bytes"))
}

/// Lines that end in LF or CRLF, delivered without the ending. A last line needs no ending, unless you
/// [require one](Self::require_ending).
#[derive(Debug, Clone)]
pub struct Lines {
    limit: usize,
    requires_ending: bool,
}

impl Lines {
    /// A line may have `limit` bytes, not counting its ending. A longer one is refused as soon as that is certain.
    pub fn new(limit: usize) -> Self {
        Self { limit, requires_ending: false }
    }

    /// Makes input that ends within a line a [`Truncated`](ErrorKind::Truncated) error.
    ///
    /// Use it for commands: a peer that dies while it sends `SET balance 1000` may leave `SET balance 10`.
    #[must_use]
    pub fn require_ending(mut self) -> Self {
        self.requires_ending = true;
        self
    }

    fn frame(&self, line: &[u8], len: usize) -> Result<Frame> {
        let text = line.strip_suffix(b"\r").unwrap_or(line);
        if text.len() > self.limit {
            Err(too_long("line", self.limit).into())
        } else {
            Ok(Frame::new(0..text.len(), len))
        }
    }
}

impl Framing for Lines {
    fn max_len(&self) -> usize {
        self.limit.saturating_add(2)
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        match memchr::memchr(b'\n', &input[seen..]) {
            Some(offset) => self.frame(&input[..seen + offset], seen + offset + 1).map(Some),
            None => self.frame(input, input.len()).map(|_| None),
        }
    }

    fn find_last(&mut self, rest: &[u8]) -> Result<Frame> {
        if self.requires_ending {
            return Err(truncated(rest).into());
        }
        self.frame(rest, rest.len())
    }
}

/// Frames that begin with the length of their payload, delivered without that prefix.
#[derive(Debug, Clone)]
pub struct LengthPrefix {
    width: usize,
    little_endian: bool,
    limit: usize,
}

impl LengthPrefix {
    /// A big-endian prefix of four bytes. A payload over `limit` is refused as soon as its prefix arrives.
    pub fn new(limit: usize) -> Self {
        Self { width: 4, little_endian: false, limit }
    }

    /// Makes the prefix `bytes` wide.
    ///
    /// # Panics
    /// Unless `bytes` is from 1 to 8.
    #[must_use]
    pub fn width(mut self, bytes: usize) -> Self {
        assert!((1..=8).contains(&bytes), "a length prefix is 1 to 8 bytes wide, not {bytes}");
        self.width = bytes;
        self
    }

    /// Puts the least significant byte first.
    #[must_use]
    pub fn little_endian(mut self) -> Self {
        self.little_endian = true;
        self
    }

    /// Returns the prefix followed by `payload`, in one buffer.
    ///
    /// Returns an error if the length exceeds the limit or does not fit in the prefix.
    pub fn encode(&self, payload: impl AsRef<[u8]>) -> Result<Vec<u8>, Error> {
        Ok([self.prefix(payload.as_ref().len())?.as_ref(), payload.as_ref()].concat())
    }

    /// Returns only the prefix for a payload of `len` bytes. Use it when the payload is too large to copy.
    pub fn prefix(&self, len: usize) -> Result<impl AsRef<[u8]> + use<>, Error> {
        struct Prefix([u8; 8], Range<usize>);
        impl AsRef<[u8]> for Prefix {
            fn as_ref(&self) -> &[u8] {
                &self.0[self.1.clone()]
            }
        }
        let len = self.check(len as u64)? as u64;
        Ok(Prefix(if self.little_endian { len.to_le_bytes() } else { len.to_be_bytes() }, self.significant_bytes()))
    }

    fn significant_bytes(&self) -> Range<usize> {
        if self.little_endian { 0..self.width } else { 8 - self.width..8 }
    }

    fn check(&self, len: u64) -> Result<usize, Error> {
        let limit = (self.limit as u64).min(u64::MAX >> (64 - 8 * self.width));
        if len > limit { Err(too_long(&format!("frame of {len} bytes"), limit as usize)) } else { Ok(len as usize) }
    }
}

impl Framing for LengthPrefix {
    fn max_len(&self) -> usize {
        self.limit.saturating_add(self.width)
    }

    fn find(&mut self, input: &[u8], _: usize) -> Result<Option<Frame>> {
        let Some((prefix, rest)) = input.split_at_checked(self.width) else { return Ok(None) };
        let mut bytes = [0; 8];
        bytes[self.significant_bytes()].copy_from_slice(prefix);
        let len = self.check(if self.little_endian { u64::from_le_bytes(bytes) } else { u64::from_be_bytes(bytes) })?;
        Ok((len <= rest.len()).then(|| Frame::new(self.width..self.width + len, self.width + len)))
    }
}

/// Frames of one size.
#[derive(Debug, Clone)]
pub struct Exactly {
    len: usize,
}

impl Exactly {
    /// Creates a framing for frames of exactly `len` bytes.
    ///
    /// The loop buffers each frame, so set `limit` to the most that you are willing to buffer for one peer.
    ///
    /// Returns an error if `len` is zero or exceeds `limit`. It does not panic, because `len` often comes from a peer's
    /// header.
    pub fn new(len: usize, limit: usize) -> Result<Self, Error> {
        match len {
            0 => Err(Error::invalid("a frame cannot be exactly 0 bytes long")),
            _ if len > limit => Err(too_long(&format!("frame of {len} bytes"), limit)),
            _ => Ok(Self { len }),
        }
    }
}

impl Framing for Exactly {
    fn max_len(&self) -> usize {
        self.len
    }

    fn find(&mut self, input: &[u8], _: usize) -> Result<Option<Frame>> {
        Ok((self.len <= input.len()).then(|| Frame::new(0..self.len, self.len)))
    }
}

/// A framing, and how much of the input it has seen.
struct Search<F> {
    seen: usize,
    framing: F,
}

/// All the calls for one frame, behind one indirect call.
trait Cut {
    fn restart(&mut self);
    fn cut(&mut self, input: &[u8], is_last: bool, skipped: &mut usize) -> Result<Option<Frame>, Error>;
}

impl<F: Framing> Cut for Search<F> {
    fn restart(&mut self) {
        self.seen = 0;
    }

    fn cut(&mut self, input: &[u8], is_last: bool, skipped: &mut usize) -> Result<Option<Frame>, Error> {
        catch_as("bad frame", || self.find(input, is_last, skipped))
    }
}

impl<F: Framing> Search<F> {
    #[inline(always)]
    fn find(&mut self, mut input: &[u8], is_last: bool, skipped: &mut usize) -> Result<Option<Frame>> {
        if self.seen == 0 && !input.is_empty() {
            let count = self.framing.skip(input).min(input.len());
            *skipped += count;
            input = &input[count..];
        }
        if input.is_empty() {
            return Ok(None);
        }
        let mut frame = if self.seen < input.len() { self.framing.find(input, self.seen)? } else { None };
        let max_len = self.framing.max_len();
        if frame.is_none() && is_last && input.len() <= max_len {
            frame = Some(self.framing.find_last(input)?);
        }
        if frame.as_ref().map_or(input.len(), |frame| frame.len) > max_len {
            return Err(too_long("frame", max_len).into());
        }
        self.seen = if frame.is_some() { 0 } else { input.len() };
        Ok(frame.map(|frame| frame.checked(input.len())).transpose()?)
    }
}

/// Runs a stream's framing, and holds it to its limit and its input.
pub(crate) struct Framer(Box<dyn Cut>);

impl Framer {
    pub(crate) fn new(framing: impl Framing) -> Self {
        Self(Box::new(Search { seen: 0, framing }))
    }

    /// The undelivered input has been replaced.
    pub(crate) fn restart(&mut self) {
        self.0.restart();
    }

    /// Adds the bytes that come before the first frame to `skipped`, and returns that frame of the rest. With `is_last`, no
    /// more input will come.
    #[inline(always)]
    pub(crate) fn cut(&mut self, input: &[u8], is_last: bool, skipped: &mut usize) -> Result<Option<Frame>, Error> {
        self.0.cut(input, is_last, skipped)
    }
}

#[cfg(test)]
mod tests;
