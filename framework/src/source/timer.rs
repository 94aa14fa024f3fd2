//! Handlers' timers.

use crate::base::deadline::{Deadline, DeadlineKind, Deadlines, NEVER, nanos};
use crate::base::error::drop_guarded;
use crate::base::id::TimerId;
use crate::base::table::{Index, Key, Table};
use std::any::Any;
use std::fmt::{self, Display};
use std::num::NonZeroU64;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// What a timer brings in place of `on_timer`. A message is of the owner's type.
pub(crate) enum TimerPayload {
    Once(Box<dyn Any>),
    /// Makes one for each tick.
    Each(Rc<dyn Fn() -> Box<dyn Any>>),
    /// The end of the owner's wait for its restart.
    Restart,
}

impl TimerPayload {
    pub fn into_message(self) -> Option<Box<dyn Any>> {
        match self {
            Self::Once(message) => Some(message),
            Self::Each(make) => Some(make()),
            Self::Restart => None,
        }
    }
}

/// `None` for a plain one that fires once, of which there may be millions.
type Timer = Option<Box<Details>>;

struct Details {
    period: Option<NonZeroU64>,
    payload: Option<TimerPayload>,
    /// It is a message without a delay.
    is_deferred: bool,
}

pub(crate) struct Tick {
    pub timer: Key,
    pub owner: Index,
    pub payload: Option<TimerPayload>,
}

pub(crate) struct Timers {
    table: Table<Timer>,
    deadlines: Deadlines,
    /// The earliest deadline that has been set since `begin_round`.
    fresh: Option<Deadline>,
    deferred: usize,
}

impl Timers {
    pub fn new(deadlines: Deadlines) -> Self {
        Self { table: Table::new(), deadlines, fresh: None, deferred: 0 }
    }

    /// Adds a timer that is due `delay` after `start`.
    #[inline]
    pub fn add(
        &mut self,
        owner: Index,
        start: Instant,
        delay: Duration,
        period: Option<Duration>,
        payload: Option<TimerPayload>,
    ) -> Key {
        let period = period.map(|period| NonZeroU64::new(nanos(period)).unwrap_or(NonZeroU64::MIN));
        let is_deferred = delay.is_zero() && matches!(payload, Some(TimerPayload::Once(_)));
        self.deferred += usize::from(is_deferred);
        let timer = (period.is_some() || payload.is_some()).then(|| Box::new(Details { period, payload, is_deferred }));
        let key = self.table.insert(Some(owner), timer);
        self.schedule(key, start, delay);
        key
    }

    pub fn reset(&mut self, key: Key, start: Instant, delay: Duration) -> bool {
        let Some(timer) = self.table.get_mut(key) else { return false };
        if let Some(details) = timer.as_mut().filter(|details| details.is_deferred && !delay.is_zero()) {
            details.is_deferred = false;
            self.deferred -= 1;
        }
        self.schedule(key, start, delay);
        true
    }

    #[inline]
    fn schedule(&mut self, key: Key, start: Instant, delay: Duration) {
        let nanos = self.deadlines.nanos_at(start).saturating_add(nanos(delay));
        let deadline = Deadline { nanos, kind: DeadlineKind::Timer, serial: key.serial(), index: key.index() };
        self.fresh = Some(self.fresh.map_or(deadline, |fresh| fresh.min(deadline)));
        self.deadlines.set(deadline);
    }

    pub fn cancel(&mut self, key: Key) -> bool {
        let Some(timer) = self.table.remove(key) else { return false };
        self.deadlines.remove(DeadlineKind::Timer, key.index());
        self.deadlines.fit(DeadlineKind::Timer, self.table.extent());
        if let Some(details) = timer {
            self.deferred -= usize::from(details.is_deferred);
            drop_guarded(details);
        }
        true
    }

    /// Cancels one of the owner's timers. False if it has none.
    pub fn cancel_one_of(&mut self, owner: Index) -> bool {
        self.table.first_of(Some(owner)).is_some_and(|key| self.cancel(key))
    }

    pub fn has_deferred(&self) -> bool {
        self.deferred > 0
    }

    pub fn is_live(&self, key: Key) -> bool {
        self.table.get(key).is_some()
    }

    /// A timer that is set from now on waits for the next round, even if the clock has not moved.
    pub fn begin_round(&mut self) {
        self.fresh = None;
    }

    /// Fires the timer of a deadline that has come, unless that was set in this round. Follow its callback with `finish`.
    pub fn tick(&mut self, due: Deadline, now: u64) -> Option<Tick> {
        if self.fresh == Some(due) {
            return None;
        }
        let key = self.table.key_at(due.index)?;
        let owner = self.table.owner(key)?;
        let timer = self.table.get(key)?.as_deref();
        match timer.and_then(|timer| timer.period) {
            // The next point on the timer's own grid: no drift, and no burst of missed ticks.
            Some(period) => {
                let last_point = now - (now - due.nanos) % period;
                self.deadlines.set(Deadline { nanos: last_point.saturating_add(period.get()), ..due });
            }
            None => self.deadlines.remove(due.kind, due.index),
        }
        let payload = match timer.and_then(|timer| timer.payload.as_ref()) {
            None => None,
            Some(TimerPayload::Each(make)) => Some(TimerPayload::Each(make.clone())),
            // With its message gone, there is nothing left to reset.
            Some(TimerPayload::Once(_) | TimerPayload::Restart) => {
                let details = self.table.remove(key)??;
                self.deferred -= usize::from(details.is_deferred);
                details.payload
            }
        };
        Some(Tick { timer: key, owner, payload })
    }

    /// Ends a timer that has fired once, unless its callback reset it.
    pub fn finish(&mut self, key: Key) {
        if self.deadlines.get(DeadlineKind::Timer, key.index()).is_none() {
            self.table.remove(key);
            self.deadlines.fit(DeadlineKind::Timer, self.table.extent());
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }

    pub fn describe(&self, owner: Index, now: Instant) -> impl Iterator<Item: Display> {
        self.table.entries_of(Some(owner)).map(move |(key, timer)| {
            fmt::from_fn(move |f| {
                write!(f, "{}", TimerId(key))?;
                match self.deadlines.get(DeadlineKind::Timer, key.index()) {
                    None => {}
                    Some(NEVER) => write!(f, ", never due")?,
                    Some(due) => write!(
                        f,
                        ", due in {:.1?}",
                        Duration::from_nanos(due.saturating_sub(self.deadlines.nanos_at(now)))
                    )?,
                }
                let period = timer.as_ref().and_then(|timer| timer.period).filter(|period| period.get() < NEVER);
                period.map_or(Ok(()), |period| write!(f, ", every {:?}", Duration::from_nanos(period.get())))
            })
        })
    }
}
