//! Puts live records into the stream's order. Before 2.10, NATS can publish a record ahead of one that another server
//! stored a moment earlier.
//!
//! A gap in the sequence numbers is such a record, or else one of a room that this server does not follow. So a record
//! after a gap waits a short time.

use super::signals::Signal;
use crate::chat::nats::store::Stored;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

pub struct Waiting {
    pub stored: Stored,
    /// The sequence number of the record before it, under its subject.
    pub previous: u64,
    pub since: Instant,
}

pub struct Reorder {
    wait: Duration,
    /// The highest sequence number that has been taken.
    taken: u64,
    records: BTreeMap<u64, Waiting>,
    /// Each with the sequence number of the last record that it follows.
    signals: VecDeque<(u64, Signal)>,
}

impl Reorder {
    pub fn new(wait: Duration, taken: u64) -> Self {
        Self { wait, taken, records: BTreeMap::new(), signals: VecDeque::new() }
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn add_record(&mut self, waiting: Waiting) {
        self.records.insert(waiting.stored.0, waiting);
    }

    pub fn add_signal(&mut self, signal: Signal) {
        self.signals.push_back((self.records.keys().next_back().copied().unwrap_or(0), signal));
    }

    pub fn first(&self) -> Option<&Waiting> {
        self.records.values().next()
    }

    /// When the first record stops waiting for a gap to be filled.
    pub fn deadline(&self) -> Option<Instant> {
        self.first().map(|first| first.since + self.wait)
    }

    pub fn next_record(&mut self, now: Instant) -> Option<Stored> {
        let first = self.records.first_entry()?;
        if *first.key() > self.taken + 1 && now < first.get().since + self.wait {
            return None;
        }
        self.taken = self.taken.max(*first.key());
        Some(first.remove().stored)
    }

    pub fn next_signal(&mut self) -> Option<Signal> {
        let first = self.records.keys().next().copied().unwrap_or(u64::MAX);
        self.signals.pop_front_if(|(follows, _)| *follows < first).map(|(_, signal)| signal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::nats::record::{Body, Record};

    const WAIT: Duration = Duration::from_millis(20);

    #[test]
    fn a_record_after_a_gap_waits_with_its_signals_and_a_late_one_is_not_lost() {
        let start = Instant::now();
        let mut reorder = Reorder::new(WAIT, 0);
        let mut add = |sequence: u64, now| {
            let stored = (sequence, Record::new(1, 0, Body::Trimmed(0)));
            reorder.add_record(Waiting { stored, previous: 0, since: start });
            reorder.add_signal(Signal::Synced(sequence));
            let records: Vec<_> = std::iter::from_fn(|| reorder.next_record(now)).map(|stored| stored.0).collect();
            (records, std::iter::from_fn(|| reorder.next_signal()).count())
        };
        assert_eq!(add(2, start), (vec![], 0));
        assert_eq!(add(1, start), (vec![1, 2], 2));
        assert_eq!(add(5, start), (vec![], 0));
        assert_eq!(add(4, start + WAIT), (vec![4, 5], 2));
        assert_eq!(add(3, start + WAIT), (vec![3], 1));
    }
}
