//! An incoming message that cannot be used where it lies: it comes in fragments, in several reads, or compressed.

use super::Kind;
use super::close::Violation;
use super::deflate::Inflater;
use super::frame::{Header, Mask, apply_mask};

/// It grows by what has arrived, never by what a header announces.
#[derive(Debug)]
pub(super) struct Message {
    pub kind: Kind,
    pub bytes: Vec<u8>,
    /// Present if the message is compressed.
    pub inflater: Option<Inflater>,
    limit: usize,
    /// How much of a text is known to be whole characters.
    checked: usize,
    /// Of the present frame.
    payload_left: u64,
    mask: Option<Mask>,
    is_last_frame: bool,
}

impl Message {
    pub fn new(kind: Kind, inflater: Option<Inflater>, limit: usize) -> Self {
        Self { kind, bytes: Vec::new(), inflater, limit, checked: 0, payload_left: 0, mask: None, is_last_frame: false }
    }

    pub fn is_amid_frame(&self) -> bool {
        self.payload_left > 0
    }

    pub fn is_whole(&self) -> bool {
        self.is_last_frame && !self.is_amid_frame()
    }

    /// Follow it with `take_payload`, even if there is none.
    pub fn begin_frame(&mut self, header: &Header) -> Result<(), Violation> {
        if self.inflater.is_none() && header.payload_len > (self.limit - self.bytes.len()) as u64 {
            return Err(Violation::TooLong(self.limit));
        }
        self.payload_left = header.payload_len;
        self.mask = header.mask;
        self.is_last_frame = header.is_final;
        Ok(())
    }

    /// Takes as much of `input` as belongs to the present frame, and returns how much that is.
    pub fn take_payload(&mut self, input: &[u8]) -> Result<usize, Violation> {
        let part = &input[..self.payload_left.min(input.len() as u64) as usize];
        self.payload_left -= part.len() as u64;
        let is_whole = self.is_whole();
        let mut unmask = |bytes: &mut [u8]| self.mask = self.mask.map(|mask| apply_mask(bytes, mask));
        let mut inflated = Ok(());
        if let Some(inflater) = &mut self.inflater {
            let mut compressed = part.to_vec();
            unmask(&mut compressed);
            inflated = inflater.inflate(&compressed, is_whole, &mut self.bytes, self.limit);
        } else {
            let start = self.bytes.len();
            append(&mut self.bytes, part, self.limit);
            unmask(&mut self.bytes[start..]);
        }
        // The fault that comes first in the message is the one to report, however the input is split.
        self.check_text(is_whole && inflated.is_ok())?;
        inflated.map(|()| part.len())
    }

    /// Refuses text as soon as nothing that follows could make it UTF-8.
    fn check_text(&mut self, is_whole: bool) -> Result<(), Violation> {
        if self.kind == Kind::Text {
            self.checked += match simdutf8::compat::from_utf8(&self.bytes[self.checked..]) {
                Ok(text) => text.len(),
                Err(error) if error.error_len().is_none() && !is_whole => error.valid_up_to(),
                Err(_) => return Err(Violation::NOT_UTF_8),
            };
        }
        Ok(())
    }
}

/// Grows `message` by doubling, but not past `limit`.
pub(super) fn append(message: &mut Vec<u8>, part: &[u8], limit: usize) {
    let len = message.len() + part.len();
    if len > message.capacity() {
        message.reserve_exact((2 * message.capacity()).min(limit).max(len) - message.len());
    }
    message.extend_from_slice(part);
}
