//! A file's bytes, and what a power cut leaves of those that were not synced.

use crate::driver::sim::rng::SimRng;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

const SECTOR: usize = 512;

pub(super) enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, content: &mut Vec<u8>) {
        match self {
            Self::Resize(len) => content.resize(*len, 0),
            Self::Write(offset, data) => write_to(content, *offset, data),
        }
    }
}

fn write_to(content: &mut Vec<u8>, offset: usize, data: &[u8]) {
    if !data.is_empty() {
        content.resize(content.len().max(offset + data.len()), 0);
        content[offset..][..data.len()].copy_from_slice(data);
    }
}

pub(super) struct Content {
    pub current: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<Change>,
    pub modified: SystemTime,
}

pub(super) type Inode = Arc<Mutex<Content>>;

impl Content {
    pub fn new(data: &[u8], modified: SystemTime) -> Inode {
        Arc::new(Mutex::new(Self { current: data.into(), synced: data.into(), unsynced: Vec::new(), modified }))
    }

    pub fn change(&mut self, change: Change) {
        change.apply(&mut self.current);
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            change.apply(&mut self.synced);
        }
    }

    /// `None` if nothing has changed since.
    pub fn len_at_sync(&self) -> Option<usize> {
        (!self.unsynced.is_empty()).then_some(self.synced.len())
    }

    /// Keeps none of what was not synced, a first part of it, or any version of each sector.
    pub fn lose_power(&mut self, rng: &mut SimRng) {
        let changes = std::mem::take(&mut self.unsynced);
        match rng.number(0..=2) {
            0 => {}
            1 => self.keep_first(&changes[..rng.number(1..=changes.len() as u64) as usize], rng),
            _ => self.keep_scattered(&changes, rng),
        }
        self.current = self.synced.clone();
    }

    /// The last may be torn. A sector is overwritten whole or not at all, but a file can end anywhere.
    fn keep_first(&mut self, changes: &[Change], rng: &mut SimRng) {
        for (place, change) in changes.iter().enumerate() {
            match change {
                Change::Write(offset, data) if place + 1 == changes.len() => {
                    let mut end = offset + rng.number(0..=data.len() as u64) as usize;
                    if end < self.synced.len().min(offset + data.len()) {
                        end = (end - end % SECTOR).max(*offset);
                    }
                    write_to(&mut self.synced, *offset, &data[..end - offset]);
                }
                change => change.apply(&mut self.synced),
            }
        }
    }

    fn keep_scattered(&mut self, changes: &[Change], rng: &mut SimRng) {
        // The sectors that were written out before a change, and so lack it and all later ones.
        let mut left_behind = BTreeSet::new();
        for change in changes {
            match change {
                Change::Resize(_) if rng.chance(0.5) => {}
                Change::Resize(_) => change.apply(&mut self.synced),
                Change::Write(offset, data) => {
                    let (first, rest) = data.split_at(data.len().min(SECTOR - offset % SECTOR));
                    let mut at = *offset;
                    for part in [first].into_iter().chain(rest.chunks(SECTOR)) {
                        if left_behind.contains(&(at / SECTOR)) || rng.chance(0.5) {
                            left_behind.insert(at / SECTOR);
                        } else {
                            write_to(&mut self.synced, at, part);
                        }
                        at += part.len();
                    }
                }
            }
        }
    }
}
