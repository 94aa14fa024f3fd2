//! A min-heap that knows where each deadline sits, so that a cancelled one leaves nothing behind.

use super::{Deadline, DeadlineKind};
use crate::base::table::{Index, fit};

/// With many children a node, most deadlines are leaves, which come and go without moving others.
const FAN: usize = 16;
const ABSENT: u32 = u32::MAX;

/// No serial needs more.
const SERIAL_BITS: u32 = 60;
const _: () = assert!(DeadlineKind::COUNT <= 1 << (64 - SERIAL_BITS));

/// A deadline's order in one number, which compares without a branch.
#[inline]
fn rank(deadline: &Deadline) -> u128 {
    u128::from(deadline.nanos) << 64 | u128::from((deadline.kind as u64) << SERIAL_BITS | deadline.serial)
}

#[derive(Default)]
pub(super) struct Heap {
    nodes: Vec<Deadline>,
    /// Places in `nodes`, by kind and index.
    positions: [Vec<u32>; DeadlineKind::COUNT],
}

impl Heap {
    #[inline]
    pub fn first(&self) -> Option<Deadline> {
        self.nodes.first().copied()
    }

    pub fn get(&self, kind: DeadlineKind, index: Index) -> Option<u64> {
        self.position(kind, index).map(|position| self.nodes[position].nanos)
    }

    #[inline]
    pub fn fit(&mut self, kind: DeadlineKind, extent: usize) {
        let len = self.nodes.len();
        fit(&mut self.nodes, len);
        fit(&mut self.positions[kind as usize], extent);
    }

    pub fn set(&mut self, deadline: Deadline) {
        let positions = &mut self.positions[deadline.kind as usize];
        if positions.len() <= deadline.index as usize {
            positions.resize(deadline.index as usize + 1, ABSENT);
        }
        let position = self.position(deadline.kind, deadline.index).unwrap_or_else(|| {
            self.nodes.push(deadline);
            self.nodes.len() - 1
        });
        self.sift(position, deadline);
    }

    pub fn remove(&mut self, kind: DeadlineKind, index: Index) {
        let Some(position) = self.position(kind, index) else { return };
        self.positions[kind as usize][index as usize] = ABSENT;
        if let Some(last) = self.nodes.pop()
            && position < self.nodes.len()
        {
            self.sift(position, last);
        }
    }

    #[inline]
    fn position(&self, kind: DeadlineKind, index: Index) -> Option<usize> {
        let position = *self.positions[kind as usize].get(index as usize)?;
        (position != ABSENT).then_some(position as usize)
    }

    /// Moves the hole up or down to where `deadline` belongs, and fills it.
    fn sift(&mut self, mut hole: usize, deadline: Deadline) {
        while let Some(parent) = hole.checked_sub(1).map(|before| before / FAN)
            && rank(&deadline) < rank(&self.nodes[parent])
        {
            self.place(hole, self.nodes[parent]);
            hole = parent;
        }
        while let Some(child) = self.earliest_child(hole)
            && rank(&self.nodes[child]) < rank(&deadline)
        {
            self.place(hole, self.nodes[child]);
            hole = child;
        }
        self.place(hole, deadline);
    }

    fn earliest_child(&self, parent: usize) -> Option<usize> {
        let first = parent * FAN + 1;
        let children = self.nodes.get(first..)?.iter().take(FAN).zip(first..);
        children.min_by_key(|(node, _)| rank(node)).map(|(_, child)| child)
    }

    fn place(&mut self, position: usize, deadline: Deadline) {
        self.nodes[position] = deadline;
        self.positions[deadline.kind as usize][deadline.index as usize] = position as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn agrees_with_a_plain_search_through_random_changes() {
        let kinds = [DeadlineKind::Stream, DeadlineKind::Sleep, DeadlineKind::Timer];
        let mut random = fastrand::Rng::with_seed(2);
        let mut heap = Heap::default();
        let mut model = BTreeMap::new();
        for serial in 0..20_000 {
            let (kind, index) = match heap.first() {
                Some(first) if random.u8(0..4) == 0 => (first.kind, first.index),
                _ => (kinds[random.usize(..kinds.len())], random.u32(0..70)),
            };
            if random.u8(0..3) == 0 {
                heap.remove(kind, index);
                model.remove(&(kind, index));
            } else {
                let deadline = Deadline { nanos: random.u64(0..50), kind, serial, index };
                heap.set(deadline);
                model.insert((kind, index), deadline);
            }
            assert_eq!((heap.first(), heap.nodes.len()), (model.values().min().copied(), model.len()));
        }
    }
}
