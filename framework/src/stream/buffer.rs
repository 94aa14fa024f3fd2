//! Input that waits for the rest of its frame, or for its stream to be resumed.

use std::borrow::Cow;

/// Bytes are appended at the back and consumed from the front, in amortised constant time each.
#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.bytes.len()
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    pub fn append(&mut self, data: &[u8]) {
        // Moving the rest only when it is no longer than what was consumed keeps the total linear.
        if self.start >= self.as_slice().len() {
            self.bytes.drain(..self.start);
            self.start = 0;
        }
        self.bytes.extend_from_slice(data);
    }

    /// Saves the copy if it can.
    pub fn append_cow(&mut self, data: Cow<[u8]>) {
        match data {
            Cow::Owned(bytes) if self.is_empty() => *self = Self { bytes, start: 0 },
            _ => self.append(&data),
        }
    }

    /// Gives back the memory of a long frame that has been delivered.
    pub fn shrink(&mut self) {
        if self.as_slice().len() < self.bytes.capacity() / 4 {
            *self = Self { bytes: self.as_slice().to_vec(), start: 0 };
        }
    }
}
