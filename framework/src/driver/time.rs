//! The time. Simulations and unit tests swap in a clock that moves only when told, or when the loop would sleep.

use super::replay::SharedJournal;
use super::{Event, Wait};
use crate::base::lock::lock;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

/// The date at which a virtual clock begins: 2030-01-01 00:00 UTC.
const VIRTUAL_START: Duration = Duration::from_secs(1_893_456_000);

/// A date that is ahead by `nanos`, plus `drift` millionths of the time since the start.
#[derive(Clone, Copy, Default)]
pub(crate) struct Skew {
    pub nanos: i128,
    pub drift: i128,
}

#[derive(Clone, Default)]
pub(crate) struct TimeSource {
    virtual_now: Option<Arc<Mutex<Instant>>>,
    /// When a virtual clock began.
    virtual_start: Option<Instant>,
    /// How a simulated host's date is wrong.
    skew: Option<Rc<Cell<Skew>>>,
    /// It takes the place of both.
    journal: Option<SharedJournal>,
}

impl TimeSource {
    pub(super) fn of_journal(journal: SharedJournal) -> Self {
        Self { journal: Some(journal), ..Self::default() }
    }

    pub fn now(&self) -> Instant {
        if let Some(journal) = &self.journal {
            return journal.as_driver().now();
        }
        read(self.virtual_now.as_deref())
    }

    pub fn is_virtual(&self) -> bool {
        self.virtual_now.is_some()
    }

    /// Tells any thread whether less than `time` has passed since this call. A recording does not keep the answers.
    pub fn countdown(&self, time: Duration) -> impl Fn() -> bool + Send + use<> {
        let virtual_now = self.virtual_now.clone();
        let start = read(virtual_now.as_deref());
        move || read(virtual_now.as_deref()) - start < time
    }

    pub fn system_time(&self) -> SystemTime {
        if let Some(journal) = &self.journal {
            return journal.system_time();
        }
        let Some(start) = self.virtual_start else { return SystemTime::now() };
        let Skew { nanos, drift } = self.skew.as_ref().map(|skew| skew.get()).unwrap_or_default();
        let elapsed = (self.now() - start).as_nanos() as i128;
        let date = VIRTUAL_START.as_nanos() as i128 + elapsed + nanos + elapsed * drift / 1_000_000;
        SystemTime::UNIX_EPOCH + Duration::from_nanos(date.clamp(0, i64::MAX.into()) as u64)
    }

    /// How long to really wait.
    pub(super) fn before_wait(&self, wait: Wait) -> Wait {
        if self.is_virtual() && wait != Wait::Forever { Wait::No } else { wait }
    }

    #[inline]
    pub(super) fn after_wait(&self, wait: Wait, events: &[Event]) {
        if let (Some(now), Wait::Until(deadline), []) = (&self.virtual_now, wait, events) {
            skip_to(now, deadline);
        }
    }
}

// Out of line, so that a real clock's turns do not pay for the lock.
#[cold]
fn skip_to(virtual_now: &Mutex<Instant>, deadline: Instant) {
    let mut now = lock(virtual_now);
    *now = deadline.max(*now);
}

fn read(virtual_now: Option<&Mutex<Instant>>) -> Instant {
    virtual_now.map_or_else(Instant::now, |now| *lock(now))
}

#[cfg(any(test, feature = "sim"))]
impl TimeSource {
    pub fn new_virtual() -> Self {
        let start = Instant::now();
        Self { virtual_now: Some(Arc::new(Mutex::new(start))), virtual_start: Some(start), ..Self::default() }
    }

    #[cfg(feature = "sim")]
    pub fn with_skew(&self, skew: Rc<Cell<Skew>>) -> Self {
        Self { skew: Some(skew), ..self.clone() }
    }

    pub fn advance(&self, by: Duration) {
        let now = self.virtual_now.as_ref().expect("only a virtual clock can be moved");
        *lock(now) += by;
    }
}
