//! A slab in pages, so that it never moves what it holds and gives memory back after a burst.
//!
//! A new value goes to the lowest page with room. The higher ones therefore empty out, even under steady traffic.

use super::Index;
use slab::Slab;
use std::collections::BTreeSet;
use std::mem;

const PAGE: usize = 256;

pub(super) struct Pages<T> {
    /// Except for the first, the last is not empty, and an empty one holds no memory.
    pages: Vec<Slab<T>>,
    with_room: BTreeSet<usize>,
    /// The lowest page with room, or the one after the last.
    open: usize,
    /// An empty page's memory, so that going to and fro across the end of a page allocates nothing.
    spare: Slab<T>,
    len: usize,
}

fn split(index: Index) -> (usize, usize) {
    (index as usize / PAGE, index as usize % PAGE)
}

impl<T> Pages<T> {
    pub fn new() -> Self {
        Self { pages: Vec::new(), with_room: BTreeSet::new(), open: 0, spare: Slab::new(), len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Every index in use is below this.
    pub fn extent(&self) -> usize {
        self.pages.len() * PAGE
    }

    #[inline]
    pub fn next_index(&self) -> Index {
        let index = self.open * PAGE + self.pages.get(self.open).map_or(0, Slab::vacant_key);
        index.try_into().expect("a table holds at most 2^32 entries")
    }

    /// Puts `value` at `next_index`.
    #[inline]
    pub fn insert(&mut self, value: T) {
        if self.pages.get(self.open).is_none_or(|page| page.capacity() == 0) {
            self.allocate_page();
        }
        let page = &mut self.pages[self.open];
        page.insert(value);
        self.len += 1;
        if page.len() == PAGE {
            self.with_room.remove(&self.open);
            self.open = self.with_room.first().copied().unwrap_or(self.pages.len());
        }
    }

    #[cold]
    fn allocate_page(&mut self) {
        if self.open == self.pages.len() {
            self.pages.push(Slab::new());
            self.with_room.insert(self.open);
        }
        self.pages[self.open] = mem::take(&mut self.spare);
        self.pages[self.open].reserve_exact(PAGE);
    }

    /// There must be a value at `index`.
    #[inline]
    pub fn remove(&mut self, index: Index) -> T {
        let (number, slot) = split(index);
        let value = self.pages[number].remove(slot);
        self.len -= 1;
        match self.pages[number].len() {
            // Many tables go to and fro between one value and none.
            0 if number == 0 => self.pages[0].clear(),
            0 => self.free_page(number),
            len if len == PAGE - 1 => {
                self.with_room.insert(number);
                self.open = self.open.min(number);
            }
            _ => {}
        }
        value
    }

    #[cold]
    fn free_page(&mut self, number: usize) {
        self.spare = mem::take(&mut self.pages[number]);
        self.spare.clear();
        while self.pages.pop_if(|last| last.capacity() == 0).is_some() {
            self.with_room.remove(&self.pages.len());
        }
        let len = self.pages.len();
        super::fit(&mut self.pages, len);
    }

    #[inline]
    pub fn get(&self, index: Index) -> Option<&T> {
        let (number, slot) = split(index);
        self.pages.get(number)?.get(slot)
    }

    #[inline]
    pub fn get_mut(&mut self, index: Index) -> Option<&mut T> {
        let (number, slot) = split(index);
        self.pages.get_mut(number)?.get_mut(slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Index, &T)> {
        let pages = self.pages.iter().enumerate();
        pages.flat_map(|(number, page)| page.iter().map(move |(slot, value)| ((number * PAGE + slot) as Index, value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_stay_put_through_random_bursts_and_traffic_sinks_to_the_first_page() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut pages = Pages::new();
        let mut model = Vec::new();
        for size in [1000, 3, 2000, 257, 0, 700, 1500, 10] {
            for value in 0..10_000 {
                if model.len() < size + random.usize(..3) {
                    model.push((pages.next_index(), value));
                    pages.insert(value);
                } else if !model.is_empty() {
                    let (index, value) = model.swap_remove(random.usize(..model.len()));
                    assert_eq!((pages.remove(index), pages.get(index)), (value, None));
                }
            }
            model.sort_unstable();
            assert!(pages.iter().map(|(index, &value)| (index, value)).eq(model.iter().copied()));
            assert_eq!(pages.len(), model.len());
        }
        assert_eq!(pages.extent(), PAGE);
    }
}
