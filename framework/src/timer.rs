//! Handlers' timers. Time is counted in nanoseconds from the loop's start, and the largest count means never.

mod heap;
#[cfg(test)]
mod tests;

use crate::error::discard;
use crate::table::{Index, Key, Table};
use heap::{Deadline, Heap};
use std::any::Any;
use std::rc::Rc;
use std::time::{Duration, Instant};

const NEVER: u64 = u64::MAX;

/// What a timer brings in place of `on_timer`. A message is of the owner's type.
pub(crate) enum Cargo {
    Once(Box<dyn Any>),
    /// Makes a copy for each tick.
    Each(Rc<dyn Fn() -> Box<dyn Any>>),
    /// The end of the owner's rest.
    Restart,
}

impl Cargo {
    pub fn into_message(self) -> Option<Box<dyn Any>> {
        match self {
            Self::Once(message) => Some(message),
            Self::Each(copy) => Some(copy()),
            Self::Restart => None,
        }
    }
}

struct Timer {
    /// `None` for a timer that fires once.
    period: Option<u64>,
    cargo: Option<Cargo>,
}

pub(crate) struct Tick {
    pub timer: Key,
    pub owner: Index,
    pub cargo: Option<Cargo>,
}

pub(crate) struct Timers {
    table: Table<Timer>,
    heap: Heap,
    epoch: Instant,
    /// The earliest deadline that has been set since `begin_round`.
    fresh: Option<Deadline>,
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(NEVER)
}

impl Timers {
    pub fn new(epoch: Instant) -> Self {
        Self { table: Table::new(), heap: Heap::default(), epoch, fresh: None }
    }

    /// Adds a timer that is due `at`, or never.
    pub fn add(&mut self, owner: Index, at: Option<Instant>, period: Option<Duration>, cargo: Option<Cargo>) -> Key {
        let key = self.table.insert(Some(owner), Timer { period: period.map(|period| nanos(period).max(1)), cargo });
        self.reset(key, at);
        key
    }

    pub fn reset(&mut self, key: Key, at: Option<Instant>) -> bool {
        let is_live = self.table.get(key).is_some();
        if is_live {
            let nanos = at.map_or(NEVER, |at| self.count(at));
            let deadline = Deadline { nanos, serial: key.serial(), timer: key.index() };
            self.fresh = Some(self.fresh.map_or(deadline, |fresh| fresh.min(deadline)));
            self.heap.set(deadline);
        }
        is_live
    }

    pub fn cancel(&mut self, key: Key) -> bool {
        let Some(timer) = self.table.remove(key) else { return false };
        self.heap.remove(key.index());
        discard(timer);
        true
    }

    pub fn cancel_all_of(&mut self, owner: Index) {
        while let Some(key) = self.table.first_of(Some(owner)) {
            self.cancel(key);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let first = self.heap.first().filter(|first| first.nanos != NEVER)?;
        self.epoch.checked_add(Duration::from_nanos(first.nanos))
    }

    /// A timer that is set from now on waits for the next round, even if the clock has not moved.
    pub fn begin_round(&mut self) {
        self.fresh = None;
    }

    /// The earliest timer that is due at `now`. Follow its callback with `finish`.
    pub fn next_tick(&mut self, now: Instant) -> Option<Tick> {
        let now = self.count(now);
        let due = self.heap.first().filter(|first| first.nanos <= now && self.fresh != Some(*first))?;
        let key = self.table.key_at(due.timer)?;
        let owner = self.table.owner(key)?;
        let timer = self.table.get_mut(key)?;
        match timer.period {
            // The next point on the timer's own grid: no drift, and no burst of missed ticks.
            Some(period) => {
                let last_point = now - (now - due.nanos) % period;
                self.heap.set(Deadline { nanos: last_point.saturating_add(period), ..due });
            }
            None => self.heap.remove(due.timer),
        }
        let cargo = match &timer.cargo {
            None => None,
            Some(Cargo::Each(copy)) => Some(Cargo::Each(copy.clone())),
            // With its message gone, there is nothing left to reset.
            Some(Cargo::Once(_) | Cargo::Restart) => self.table.remove(key)?.cargo,
        };
        Some(Tick { timer: key, owner, cargo })
    }

    /// Ends a timer that has fired once, unless its callback reset it.
    pub fn finish(&mut self, key: Key) {
        if !self.heap.contains(key.index()) {
            self.table.remove(key);
        }
    }

    fn count(&self, at: Instant) -> u64 {
        nanos(at.saturating_duration_since(self.epoch))
    }
}
