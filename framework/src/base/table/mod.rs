//! A slab whose keys go stale and whose entries are listed by owner, so that ending a handler costs only what it owns.

mod pages;
mod sparse;

pub(crate) use sparse::Sparse;

use pages::Pages;
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering};

/// A position in a table. Positions are reused; keys are not.
pub(crate) type Index = u32;

/// The index of the handler that owns an entry, or `None` for the loop itself.
pub(crate) type Owner = Option<Index>;

/// It has two words, so that it is passed in registers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    serial: NonZeroU64,
    /// The table's number in the high half, and the index in the low.
    place: u64,
}

impl Key {
    #[inline]
    fn new(serial: NonZeroU64, index: Index, table: u32) -> Self {
        Self { serial, place: u64::from(table) << 32 | u64::from(index) }
    }

    #[inline]
    fn table(self) -> u32 {
        (self.place >> 32) as u32
    }

    /// Counts the table's insertions, from 1.
    pub fn serial(self) -> u64 {
        self.serial.get()
    }

    pub fn index(self) -> Index {
        self.place as Index
    }
}

/// How a recording keeps a key.
impl Key {
    const TABLE_BITS: u32 = 24;

    pub fn to_number(self) -> u128 {
        u128::from(self.serial.get()) << Self::TABLE_BITS | u128::from(self.table() % (1 << Self::TABLE_BITS))
    }

    /// It sorts and compares among its like as the recorded key did, and is in no table.
    pub fn from_number(number: u128) -> Option<Self> {
        let serial = NonZeroU64::new((number >> Self::TABLE_BITS).try_into().ok()?)?;
        Some(Self::new(serial, Index::MAX, number as u32 % (1 << Self::TABLE_BITS)))
    }

    pub fn unlisted(serial: NonZeroU64) -> Self {
        Self::new(serial, Index::MAX, 0)
    }
}

impl Hash for Key {
    // Leaves out the table's number, which depends on what else the process has run.
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.serial.hash(hasher);
    }
}

struct Entry<T> {
    serial: NonZeroU64,
    /// Which ring the entry is in: see `ring_of`.
    ring: u32,
    previous: Index,
    next: Index,
    value: T,
}

pub(crate) struct Table<T> {
    entries: Pages<Entry<T>>,
    /// The oldest entry of each owner's ring.
    firsts: Vec<Option<Index>>,
    next_serial: NonZeroU64,
    number: u32,
}

/// A list of this many items is not worth shrinking.
const SMALL: usize = 1024;

/// Gives back the memory of a list whose items from `len` on are of no use, if that is most of it.
#[inline]
pub(crate) fn fit<T>(list: &mut Vec<T>, len: usize) {
    if list.capacity() > 4 * len.max(SMALL) {
        list.truncate(len);
        list.shrink_to(2 * len);
    }
}

#[inline]
pub(crate) fn fit_queue<T>(queue: &mut VecDeque<T>) {
    if queue.capacity() > 4 * queue.len().max(SMALL) {
        queue.shrink_to(2 * queue.len());
    }
}

fn ring_of(owner: Owner) -> usize {
    owner.map_or(0, |index| index as usize + 1)
}

impl<T> Table<T> {
    pub fn new() -> Self {
        static TABLES: AtomicU32 = AtomicU32::new(0);
        let number = TABLES.fetch_add(1, Ordering::Relaxed);
        Self { entries: Pages::new(), firsts: Vec::new(), next_serial: NonZeroU64::MIN, number }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Every index in use is below this.
    pub fn extent(&self) -> usize {
        self.entries.extent()
    }

    /// No owner from `extent` on is left.
    pub fn fit_owners(&mut self, extent: usize) {
        fit(&mut self.firsts, extent + 1);
    }

    /// The key that the next insertion will return.
    pub fn next_key(&self) -> Key {
        Key::new(self.next_serial, self.entries.next_index(), self.number)
    }

    pub fn insert(&mut self, owner: Owner, value: T) -> Key {
        let key = self.next_key();
        self.next_serial = key.serial.saturating_add(1);
        self.entries.insert(Entry { serial: key.serial, ring: 0, previous: key.index(), next: key.index(), value });
        self.link(key.index(), owner);
        key
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.entry(key)?;
        self.unlink(key.index());
        Some(self.entries.remove(key.index()).value)
    }

    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.entry(key).map(|entry| &entry.value)
    }

    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let entry = self.entries.get_mut(key.index())?;
        (entry.serial == key.serial && self.number == key.table()).then_some(&mut entry.value)
    }

    #[inline]
    pub fn get_mut_with_owner(&mut self, key: Key) -> Option<(&mut T, Owner)> {
        let entry = self.entries.get_mut(key.index())?;
        let is_current = entry.serial == key.serial && self.number == key.table();
        is_current.then_some((&mut entry.value, entry.ring.checked_sub(1)))
    }

    /// `None` also for an entry that belongs to the loop itself.
    #[inline]
    pub fn get_owned(&self, key: Key) -> Option<&T> {
        self.entry(key).filter(|entry| entry.ring > 0).map(|entry| &entry.value)
    }

    /// The key of whatever is at `index` now.
    #[inline]
    pub fn key_at(&self, index: Index) -> Option<Key> {
        self.entries.get(index).map(|entry| Key::new(entry.serial, index, self.number))
    }

    #[inline]
    pub fn entry_at(&mut self, index: Index) -> Option<(Key, &mut T)> {
        let entry = self.entries.get_mut(index)?;
        Some((Key::new(entry.serial, index, self.number), &mut entry.value))
    }

    /// Every key, oldest first.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.entries.iter().filter_map(|(index, _)| self.key_at(index)).collect();
        keys.sort_unstable();
        keys
    }

    /// The keys of the entries that `is_wanted` picks, by their indices.
    pub fn keys_where(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Key> {
        let wanted = self.entries.iter().filter(|(_, entry)| is_wanted(&entry.value));
        wanted.filter_map(|(index, _)| self.key_at(index)).collect()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|(_, entry)| &entry.value)
    }

    /// From the one that `owner` has had for longest.
    pub fn entries_of(&self, owner: Owner) -> impl Iterator<Item = (Key, &T)> {
        self.keys_of(owner).filter_map(|key| Some((key, self.get(key)?)))
    }

    pub fn keys_of(&self, owner: Owner) -> impl Iterator<Item = Key> {
        let first = self.first_of(owner);
        std::iter::successors(first, move |&key| self.key_at(self.entry(key)?.next).filter(|&next| Some(next) != first))
    }

    /// `None` also for a stale key.
    #[inline]
    pub fn owner(&self, key: Key) -> Owner {
        self.entry(key)?.ring.checked_sub(1)
    }

    pub fn set_owner(&mut self, key: Key, owner: Owner) {
        if self.entry(key).is_some() {
            self.unlink(key.index());
            self.link(key.index(), owner);
        }
    }

    /// The entry that `owner` has had for longest.
    pub fn first_of(&self, owner: Owner) -> Option<Key> {
        self.key_at((*self.firsts.get(ring_of(owner))?)?)
    }

    #[inline]
    fn entry(&self, key: Key) -> Option<&Entry<T>> {
        self.entries.get(key.index()).filter(|entry| entry.serial == key.serial && self.number == key.table())
    }

    fn at(&mut self, index: Index) -> &mut Entry<T> {
        self.entries.get_mut(index).expect("a ring links only live entries")
    }

    fn link(&mut self, index: Index, owner: Owner) {
        let ring = ring_of(owner);
        if self.firsts.len() <= ring {
            self.firsts.resize(ring + 1, None);
        }
        let first = *self.firsts[ring].get_or_insert(index);
        let last = if first == index { index } else { self.at(first).previous };
        let entry = self.at(index);
        entry.ring = ring as u32;
        entry.previous = last;
        entry.next = first;
        self.at(last).next = index;
        self.at(first).previous = index;
    }

    fn unlink(&mut self, index: Index) {
        let Entry { ring, previous, next, .. } = *self.at(index);
        self.at(previous).next = next;
        self.at(next).previous = previous;
        let first = &mut self.firsts[ring as usize];
        if *first == Some(index) {
            *first = (next != index).then_some(next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_foreign_key_reaches_nothing() {
        let mut table = Table::new();
        let mut other = Table::new();
        let old = table.insert(None, "old");
        let foreign = other.insert(None, "foreign");
        assert_eq!(table.get(foreign), None);
        table.remove(old);
        let new = table.insert(None, "new");
        assert_eq!(new.index(), old.index());
        assert_eq!((table.remove(old), table.get(new)), (None, Some(&"new")));
    }

    #[test]
    fn owners_keep_their_entries_in_order_through_random_changes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut table = Table::new();
        let mut model = Vec::new();
        for _ in 0..20_000 {
            let owner = random.u32(0..4).checked_sub(1);
            match random.u8(0..3) {
                1 if !model.is_empty() => {
                    let (key, _) = model.remove(random.usize(..model.len()));
                    assert_eq!(table.remove(key), Some(()));
                }
                2 if !model.is_empty() => {
                    let (key, _) = model.remove(random.usize(..model.len()));
                    table.set_owner(key, owner);
                    model.push((key, owner));
                }
                _ => model.push((table.insert(owner, ()), owner)),
            }
            assert_eq!(table.first_of(owner), model.iter().find(|entry| entry.1 == owner).map(|entry| entry.0));
        }
    }
}
