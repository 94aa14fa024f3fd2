//! Values that only some entries of a table have, kept beside it so that the others pay nothing.

use super::{Index, fit};

const PAGE: usize = 64;

struct Page<T> {
    slots: [Option<T>; PAGE],
    len: usize,
}

/// Its owner must remove an entry's value along with the entry, since indices are reused.
pub(crate) struct Sparse<T> {
    pages: Vec<Option<Box<Page<T>>>>,
    /// An empty page, so that a value that comes and goes allocates nothing.
    spare: Option<Box<Page<T>>>,
}

fn split(index: Index) -> (usize, usize) {
    (index as usize / PAGE, index as usize % PAGE)
}

impl<T> Default for Sparse<T> {
    fn default() -> Self {
        Self { pages: Vec::new(), spare: None }
    }
}

impl<T> Sparse<T> {
    #[inline]
    pub fn get(&self, index: Index) -> Option<&T> {
        let (number, slot) = split(index);
        self.pages.get(number)?.as_ref()?.slots[slot].as_ref()
    }

    pub fn get_or_default(&mut self, index: Index) -> &mut T
    where
        T: Default,
    {
        let (number, slot) = split(index);
        if self.pages.len() <= number {
            self.pages.resize_with(number + 1, || None);
        }
        let new_page = || Box::new(Page { slots: [const { None }; PAGE], len: 0 });
        let page = self.pages[number].get_or_insert_with(|| self.spare.take().unwrap_or_else(new_page));
        page.len += usize::from(page.slots[slot].is_none());
        page.slots[slot].get_or_insert_default()
    }

    #[inline]
    pub fn remove(&mut self, index: Index) -> Option<T> {
        let (number, slot) = split(index);
        let page = self.pages.get_mut(number)?.as_mut()?;
        let value = page.slots[slot].take()?;
        page.len -= 1;
        if page.len == 0 {
            self.spare = self.pages[number].take();
        }
        Some(value)
    }

    /// No entry from `extent` on is left.
    #[inline]
    pub fn fit(&mut self, extent: usize) {
        fit(&mut self.pages, extent.div_ceil(PAGE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn agrees_with_a_map_and_keeps_no_page_once_empty() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut sparse = Sparse::<u32>::default();
        let mut model = BTreeMap::new();
        for _ in 0..20_000 {
            let index = random.u32(0..3) + 50 * random.u32(0..10);
            if random.bool() {
                *sparse.get_or_default(index) += 1;
                *model.entry(index).or_default() += 1;
            } else {
                assert_eq!(sparse.remove(index), model.remove(&index));
            }
            assert_eq!(sparse.get(index), model.get(&index));
        }
        for (index, value) in model {
            assert_eq!(sparse.remove(index), Some(value));
        }
        assert!(sparse.pages.iter().all(Option::is_none));
    }
}
