//! The source of a loop's buffers. It counts those in use, and keeps some small ones for reuse.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;

/// Spare buffers come in the powers of two from this size to the next.
const SMALLEST: usize = 64;
const LARGEST: usize = 16 * 1024;
const SIZES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
const LONGEST_DOUBLED: usize = 256 * 1024;
/// The most memory that a loop keeps in spare buffers.
const SPARE_LIMIT: usize = 1024 * 1024;

/// A handle to the pool. Each buffer keeps a clone, to give its memory back when it is dropped.
#[derive(Clone, Default)]
pub(crate) struct Pool(Rc<Inner>);

#[derive(Default)]
struct Inner {
    in_use: Cell<usize>,
    spares: RefCell<Spares>,
    /// How many queues hold each of the users' own buffers, by its address and length.
    shared: RefCell<BTreeMap<(usize, usize), usize>>,
}

#[derive(Default)]
struct Spares {
    by_size: [Vec<Vec<u8>>; SIZES],
    bytes: usize,
}

fn size_class(capacity: usize) -> Option<usize> {
    let is_kept = capacity.is_power_of_two() && (SMALLEST..=LARGEST).contains(&capacity);
    is_kept.then(|| (capacity / SMALLEST).ilog2() as usize)
}

impl Pool {
    /// The bytes of memory in all buffers that are in use. One that many streams share counts once.
    #[inline]
    pub fn in_use(&self) -> usize {
        self.0.in_use.get()
    }

    /// Gives `bytes` room for `len` in all, rounded up so that growing takes linear time.
    pub(super) fn grow(&self, bytes: &mut Vec<u8>, len: usize) {
        // Doubling a long frame would take a large part of a budget at once.
        let capacity = if len <= LONGEST_DOUBLED { len.next_power_of_two().max(SMALLEST) } else { len + len / 4 };
        if capacity <= LARGEST {
            let mut larger = self.take(capacity);
            larger.extend_from_slice(bytes);
            self.give(std::mem::replace(bytes, larger));
        } else {
            let before = bytes.capacity();
            bytes.reserve_exact(capacity - bytes.len());
            self.count(bytes.capacity() - before);
        }
    }

    /// An empty buffer of this capacity.
    pub(super) fn take(&self, capacity: usize) -> Vec<u8> {
        let mut spares = self.0.spares.borrow_mut();
        let spare = size_class(capacity).and_then(|class| spares.by_size[class].pop());
        spares.bytes -= spare.as_ref().map_or(0, Vec::capacity);
        let bytes = spare.unwrap_or_else(|| Vec::with_capacity(capacity));
        self.count(bytes.capacity());
        bytes
    }

    /// `bytes` came from `take` or `grow`.
    pub(super) fn give(&self, mut bytes: Vec<u8>) {
        self.uncount(bytes.capacity());
        let mut spares = self.0.spares.borrow_mut();
        if let Some(class) = size_class(bytes.capacity())
            && spares.bytes + bytes.capacity() <= SPARE_LIMIT
        {
            bytes.clear();
            spares.bytes += bytes.capacity();
            spares.by_size[class].push(bytes);
        }
    }

    /// Counts a user's own buffer, by its address and length, for as long as any of its charges lives.
    pub(super) fn charge(&self, buffer @ (_, len): (usize, usize)) -> Charge {
        let mut shared = self.0.shared.borrow_mut();
        let holders = shared.entry(buffer).or_default();
        if *holders == 0 {
            self.count(len);
        }
        *holders += 1;
        Charge { pool: self.clone(), buffer }
    }

    fn count(&self, bytes: usize) {
        self.0.in_use.set(self.in_use() + bytes);
    }

    fn uncount(&self, bytes: usize) {
        self.0.in_use.set(self.in_use() - bytes);
    }
}

/// Counts memory that is allocated elsewhere, until it is dropped.
pub(crate) struct Counted {
    pool: Pool,
    bytes: usize,
}

impl Counted {
    pub fn new(bytes: usize, pool: &Pool) -> Self {
        pool.count(bytes);
        Self { pool: pool.clone(), bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, bytes: usize) {
        self.pool.count(bytes);
        self.bytes += bytes;
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.pool.uncount(self.bytes);
    }
}

pub(super) struct Charge {
    pool: Pool,
    buffer: (usize, usize),
}

impl Charge {
    /// How many charges its buffer has.
    pub fn holders(&self) -> usize {
        self.pool.0.shared.borrow()[&self.buffer]
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Entry::Occupied(mut holders) = self.pool.0.shared.borrow_mut().entry(self.buffer) {
            *holders.get_mut() -= 1;
            if *holders.get() == 0 {
                let ((_, len), _) = holders.remove_entry();
                self.pool.uncount(len);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_buffer_counts_once_and_until_its_last_charge_is_dropped() {
        let pool = Pool::default();

        let first = pool.charge((8, 1000));
        let second = pool.charge((8, 1000));
        assert_eq!(pool.in_use(), 1000);
        drop(first);
        assert_eq!(pool.in_use(), 1000);
        drop(second);
        assert_eq!(pool.in_use(), 0);
    }

    #[test]
    fn spares_are_reused_and_stay_within_their_limit() {
        let pool = Pool::default();
        let buffers: Vec<_> = (0..1000).map(|_| pool.take(4096)).collect();
        assert_eq!(pool.in_use(), 1000 * 4096);
        for buffer in buffers {
            pool.give(buffer);
        }
        assert_eq!((pool.in_use(), pool.0.spares.borrow().bytes), (0, SPARE_LIMIT));
        let _reused = pool.take(4096);
        assert_eq!(pool.0.spares.borrow().bytes, SPARE_LIMIT - 4096);
    }
}
