//! Input near the budget's limit.
//!
//! Pausing a stream that holds half a frame frees nothing, and if all were paused none could finish. So those that hold
//! their share take turns to read on, the fullest first.

use crate::base::deadline::Moment;
use crate::base::table::Key;
use std::collections::{BTreeMap, BTreeSet};

/// One turn in this many goes to the stream that has waited longest, since a turn need not empty the fullest.
const FAIR_TURNS: u64 = 4;

#[derive(Default)]
pub(crate) struct Turns {
    /// The stream that may read past its share.
    current: Option<Key>,
    /// Paused streams, by the input that they hold.
    waiting: BTreeSet<(usize, Key)>,
    /// The same, by the time since which they wait.
    arrivals: BTreeSet<(Moment, Key)>,
    given: u64,
    /// What each holds, and since when it waits.
    places: BTreeMap<Key, (usize, Moment)>,
    /// Streams that may read once without a turn, since their peers have sent only a little more.
    with_extra_read: BTreeSet<Key>,
}

impl Turns {
    pub fn current(&self) -> Option<Key> {
        self.current
    }

    pub fn is_waiting(&self, stream: Key) -> bool {
        self.places.contains_key(&stream)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn has_extra_read(&self, stream: Key) -> bool {
        self.with_extra_read.contains(&stream)
    }

    pub fn wait(&mut self, stream: Key, held: usize, now: Moment) {
        self.waiting.insert((held, stream));
        self.arrivals.insert((now, stream));
        self.places.insert(stream, (held, now));
    }

    /// Returns who gets the turn, and since when that has waited. Unless it `is_fair`, that is always the fullest.
    pub fn pass_on(&mut self, is_fair: bool) -> Option<(Key, Moment)> {
        let oldest = self.arrivals.first().filter(|_| is_fair && self.given % FAIR_TURNS == FAIR_TURNS - 1);
        self.current = oldest.map(|&(_, stream)| stream).or(self.waiting.last().map(|&(_, stream)| stream));
        let stream = self.current?;
        self.given += 1;
        Some((stream, self.leave_queue(stream)?))
    }

    /// Returns since when it has waited.
    fn leave_queue(&mut self, stream: Key) -> Option<Moment> {
        let (held, since) = self.places.remove(&stream)?;
        self.waiting.remove(&(held, stream));
        self.arrivals.remove(&(since, stream));
        Some(since)
    }

    /// The stream leaves the queue for one short read.
    pub fn allow_extra_read(&mut self, stream: Key) {
        self.forget(stream);
        self.with_extra_read.insert(stream);
    }

    /// A turn lasts until a frame is delivered.
    pub fn note_read(&mut self, stream: Key, has_delivered: bool) {
        self.with_extra_read.remove(&stream);
        self.current.take_if(|current| has_delivered && *current == stream);
    }

    pub fn forget(&mut self, stream: Key) {
        self.note_read(stream, true);
        self.leave_queue(stream);
    }

    pub fn into_waiting(self) -> impl Iterator<Item = Key> {
        self.places.into_keys()
    }
}
