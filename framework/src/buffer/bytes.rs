//! A growing buffer from the pool.

use super::Pool;

/// Bytes are appended at the back and consumed from the front, in amortised constant time each.
#[derive(Default)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    /// `None` until it has memory.
    pool: Option<Pool>,
}

impl Buffer {
    /// A short one gets a spare buffer, and a long one no room to spare.
    #[inline]
    pub fn copy_of(data: &[u8], pool: &Pool) -> Self {
        let mut bytes = pool.take(if data.len() <= 2048 { data.len().next_power_of_two().max(64) } else { data.len() });
        bytes.extend_from_slice(data);
        Self { bytes, start: 0, pool: Some(pool.clone()) }
    }

    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it holds memory, which it can do while empty.
    #[inline]
    pub fn is_allocated(&self) -> bool {
        self.pool.is_some()
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// Its bytes, and the count to add to in order to consume some.
    #[inline]
    pub fn split(&mut self) -> (&mut [u8], &mut usize) {
        (&mut self.bytes[self.start..], &mut self.start)
    }

    /// How much it holds, with what has been consumed but not yet overwritten.
    pub(super) fn filled(&self) -> usize {
        self.bytes.len()
    }

    pub fn append(&mut self, data: &[u8], pool: &Pool) {
        // Moving the rest only when it is no longer than what was consumed keeps the total linear.
        if self.start > 0 && self.start >= self.len() {
            self.bytes.drain(..self.start);
            self.start = 0;
        }
        let len = self.bytes.len() + data.len();
        if len > self.bytes.capacity() {
            self.pool.get_or_insert_with(|| pool.clone()).grow(&mut self.bytes, len);
        }
        self.bytes.extend_from_slice(data);
    }

    /// Saves the copy if this one is empty.
    pub fn append_buffer(&mut self, other: Self, pool: &Pool) {
        if self.is_empty() {
            *self = other;
        } else {
            self.append(other.as_slice(), pool);
        }
    }

    /// Gives back its memory if most of that is unused, as it is after a long frame.
    pub fn shrink(&mut self) {
        if let Some(pool) = &self.pool
            && self.len() < self.bytes.capacity() / 4
        {
            let mut smaller = Self::default();
            smaller.append(self.as_slice(), pool);
            *self = smaller;
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(pool) = &self.pool {
            pool.give(std::mem::take(&mut self.bytes));
        }
    }
}
