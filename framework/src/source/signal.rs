//! Which handlers watch which signals.

use crate::base::error::{Error, Result};
use crate::base::table::Key;
use crate::driver::{SharedDriver, Signal};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub(crate) struct Signals {
    driver: SharedDriver,
    watchers: BTreeMap<Signal, BTreeSet<Key>>,
    /// Signals that have arrived, and the handler that is to get each.
    pub due: VecDeque<(Key, Signal)>,
    /// Those whose handler is waiting for its restart.
    held: BTreeSet<(Key, Signal)>,
}

impl Signals {
    pub fn new(driver: SharedDriver) -> Self {
        Self { driver, watchers: BTreeMap::new(), due: VecDeque::new(), held: BTreeSet::new() }
    }

    pub fn watch(&mut self, handler: Key, signal: Signal) -> Result<(), Error> {
        if !self.watchers.contains_key(&signal) {
            self.driver
                .watch_signal(signal)
                .map_err(|error| Error::io(format_args!("cannot watch {signal}"), error))?;
        }
        self.watchers.entry(signal).or_default().insert(handler);
        Ok(())
    }

    pub fn hold(&mut self, handler: Key, signal: Signal) {
        self.held.insert((handler, signal));
    }

    /// For a handler that has restarted.
    pub fn release(&mut self, handler: Key) {
        self.due.extend(self.held.extract_if(.., |(its, _)| *its == handler));
    }

    pub fn unwatch(&mut self, handler: Key) {
        self.held.retain(|(its, _)| *its != handler);
        self.watchers.retain(|&signal, watchers| {
            if watchers.remove(&handler) && watchers.is_empty() {
                self.driver.unwatch_signal(signal);
            }
            !watchers.is_empty()
        });
    }

    /// The next signal whose handler still watches it.
    pub fn next_due(&mut self) -> Option<(Key, Signal)> {
        let is_watched = |(handler, signal): &(Key, Signal)| {
            self.watchers.get(signal).is_some_and(|watchers| watchers.contains(handler))
        };
        std::iter::from_fn(|| self.due.pop_front()).find(is_watched)
    }

    pub fn watched_by(&self, handler: Key) -> impl Iterator<Item = Signal> {
        self.watchers.iter().filter(move |(_, watchers)| watchers.contains(&handler)).map(|(&signal, _)| signal)
    }

    pub fn on_signal(&mut self, signal: Signal) {
        self.due.extend(self.watchers.get(&signal).into_iter().flatten().map(|&handler| (handler, signal)));
    }
}
