//! The small writes of one turn, end to end in one buffer that all streams share.
//!
//! A stream only notes which stretch is its own. Bytes that are written to many streams in a row are stored once, so
//! a broadcast copies nothing for each member, and the system reads it all from memory that is in the cache.

use std::ops::Range;

/// Beyond this, a turn's writes are copied to their own streams' queues.
const LIMIT: usize = 1024 * 1024;

pub(super) type Stretch = Range<u32>;

#[derive(Default)]
pub(super) struct Gathered {
    bytes: Vec<u8>,
    /// Where the latest write starts.
    latest: usize,
}

impl Gathered {
    /// Where `data` now is, unless there is no room for it. `after` is where the stream's stretch ends so far.
    #[inline(always)]
    pub fn place(&mut self, data: &[u8], after: u32) -> Option<Stretch> {
        // A stream that has the latest write already wants it a second time.
        if after as usize == self.bytes.len() || self.bytes[self.latest..] != *data {
            if self.bytes.len() + data.len() > LIMIT {
                return None;
            }
            self.latest = self.bytes.len();
            self.bytes.extend_from_slice(data);
        }
        Some(self.latest as u32..self.bytes.len() as u32)
    }

    #[inline]
    pub fn get(&self, stretch: Stretch) -> &[u8] {
        &self.bytes[stretch.start as usize..stretch.end as usize]
    }

    /// No stream may have a stretch left.
    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.latest = 0;
    }
}
