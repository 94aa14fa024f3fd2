//! The small writes of one turn, end to end in one buffer that all streams share.
//!
//! A stream only notes which range is its own. Bytes that are written to many streams in a row are stored once, so
//! a broadcast copies nothing for each member, and the OS reads it all from memory that is in the cache.

use super::{Buffer, Pool};
use std::mem;
use std::ops::Range;
use std::rc::Rc;

/// Beyond this, a turn's writes are copied to their own streams' buffers.
const LIMIT: usize = 1024 * 1024;

pub(crate) struct Gather {
    bytes: Vec<u8>,
    /// Where the latest write starts.
    latest: usize,
    /// The latest batch that a socket had no room for.
    unsent: Option<Rc<Buffer>>,
    /// The same for a large write that layers have encoded.
    large: Option<Rc<Buffer>>,
    pool: Pool,
}

impl Gather {
    pub fn new(pool: Pool) -> Self {
        Self { bytes: Vec::new(), latest: 0, unsent: None, large: None, pool }
    }

    /// No batch may have a range left.
    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.latest = 0;
        self.unsent = None;
        self.large = None;
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// For layers to append to. What they add must be given to `Batch::claim`, or taken with `take_tail`.
    pub fn bytes_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Lends the whole buffer, for the bytes at its end. No batch can be read until `drop_tail`.
    pub fn take_tail(&mut self) -> Vec<u8> {
        mem::take(&mut self.bytes)
    }

    /// Takes the buffer back, without the bytes from `start` on.
    pub fn drop_tail(&mut self, mut bytes: Vec<u8>, start: usize) {
        bytes.truncate(start);
        bytes.shrink_to(2 * LIMIT);
        self.bytes = bytes;
    }

    /// A copy that ends in the bytes of `batch`. After a broadcast, the members that are behind get the same one.
    pub fn share(&mut self, batch: &mut Batch) -> Rc<Buffer> {
        let data = batch.contiguous(self);
        if let Some(unsent) = self.unsent.as_ref().filter(|unsent| unsent.as_slice().ends_with(data)) {
            return unsent.clone();
        }
        let copy = Rc::new(Buffer::copy_of(data, &self.pool));
        self.unsent.insert(copy).clone()
    }

    /// Like `share`, for what is too large for a batch.
    pub fn share_large(&mut self, data: &[u8]) -> Rc<Buffer> {
        self.large.take_if(|large| large.as_slice() != data);
        self.large.get_or_insert_with(|| Rc::new(Buffer::copy_of(data, &self.pool))).clone()
    }

    /// Where `data` now is, unless there is no room for it. `after` is where the stream's range ends so far.
    #[inline(always)]
    fn place(&mut self, data: &[u8], after: u32) -> Option<Range<u32>> {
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
    fn get(&self, range: &Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }
}

/// One stream's small writes of this turn: `copied`, and then `range`. It must be empty before the `Gather` is cleared.
#[derive(Default)]
pub(crate) struct Batch {
    range: Range<u32>,
    /// Earlier ranges that the latest one does not continue.
    copied: Buffer,
}

impl Batch {
    #[inline]
    pub fn len(&self) -> usize {
        self.copied.len() + (self.range.end - self.range.start) as usize
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn clear(&mut self) {
        self.range = 0..0;
        if self.copied.is_allocated() {
            self.copied = Buffer::default();
        }
    }

    #[inline(always)]
    pub fn append(&mut self, data: &[u8], gather: &mut Gather) {
        match gather.place(data, self.range.end) {
            Some(place) => self.extend(place, gather),
            None => self.append_copy(data, gather),
        }
    }

    /// Like `append`, for bytes that many streams get. `place` saves comparing them again: it must be `None` at first, and
    /// once `gather` has been cleared.
    #[inline(always)]
    pub fn append_again(&mut self, data: &[u8], place: &mut Option<usize>, gather: &mut Gather) {
        if *place == Some(gather.latest) && self.range.end as usize != gather.len() {
            return self.extend(gather.latest as u32..gather.len() as u32, gather);
        }
        self.append(data, gather);
        *place = (!data.is_empty() && !self.range.is_empty()).then_some(gather.latest);
    }

    /// Like `append`, for the bytes of `gather` from `start` on. With `may_repeat`, other streams may have had the same.
    #[inline(always)]
    pub fn claim(&mut self, start: usize, may_repeat: bool, gather: &mut Gather) {
        let is_repeat = may_repeat && self.range.end as usize != start && {
            let (earlier, tail) = gather.bytes.split_at(start);
            earlier[gather.latest..] == *tail
        };
        if is_repeat {
            gather.bytes.truncate(start);
        } else if gather.len() > LIMIT {
            self.append_copy(&gather.bytes[start..], gather);
            return gather.bytes.truncate(start);
        } else {
            gather.latest = start;
        }
        self.extend(gather.latest as u32..gather.len() as u32, gather);
    }

    #[inline(always)]
    fn extend(&mut self, place: Range<u32>, gather: &Gather) {
        if place.start != self.range.end {
            if !self.range.is_empty() {
                self.copy_range(gather);
            }
            self.range.start = place.start;
        }
        self.range.end = place.end;
    }

    #[cold]
    fn append_copy(&mut self, data: &[u8], gather: &Gather) {
        self.copy_range(gather);
        self.copied.append(data, &gather.pool);
    }

    #[inline(never)]
    fn copy_range(&mut self, gather: &Gather) {
        let range = mem::take(&mut self.range);
        self.copied.append(gather.get(&range), &gather.pool);
    }

    /// Its bytes, if it has never had to copy any.
    #[inline(always)]
    pub fn only_range<'a>(&self, gather: &'a Gather) -> Option<&'a [u8]> {
        if self.copied.is_allocated() {
            None
        } else {
            gather.bytes.get(self.range.start as usize..self.range.end as usize)
        }
    }

    pub fn clear_range(&mut self) {
        self.range = 0..0;
    }

    /// Its bytes in order. Either part may be empty.
    #[inline]
    pub fn parts<'a>(&'a self, gather: &'a Gather) -> [&'a [u8]; 2] {
        [self.copied.as_slice(), gather.get(&self.range)]
    }

    /// Its bytes in one piece.
    #[inline]
    pub fn contiguous<'a>(&'a mut self, gather: &'a Gather) -> &'a [u8] {
        if self.copied.is_empty() {
            return gather.get(&self.range);
        }
        if !self.range.is_empty() {
            self.copy_range(gather);
        }
        self.copied.as_slice()
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        let from_copied = count.min(self.copied.len());
        self.copied.consume(from_copied);
        self.range.start += (count - from_copied) as u32;
    }
}
