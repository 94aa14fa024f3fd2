//! The time. Simulations and unit tests swap in a clock that moves only when told, or when the loop would sleep.

use super::{Event, Wait};
use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

/// The date at which a virtual clock begins: 2030-01-01 00:00 UTC.
const VIRTUAL_START: Duration = Duration::from_secs(1_893_456_000);

#[derive(Clone, Default)]
pub(crate) struct TimeSource {
    virtual_now: Option<Rc<Cell<Instant>>>,
    /// When a virtual clock began.
    virtual_start: Option<Instant>,
    /// It takes the place of both.
    #[cfg(feature = "record")]
    journal: Option<Rc<super::replay::Journal>>,
}

impl TimeSource {
    #[cfg(feature = "record")]
    pub(super) fn of_journal(journal: Rc<super::replay::Journal>) -> Self {
        Self { journal: Some(journal), ..Self::default() }
    }

    pub fn now(&self) -> Instant {
        #[cfg(feature = "record")]
        if let Some(journal) = &self.journal {
            return super::Reactor::now(&**journal);
        }
        self.virtual_now.as_ref().map_or_else(Instant::now, |now| now.get())
    }

    pub fn system_time(&self) -> SystemTime {
        #[cfg(feature = "record")]
        if let Some(journal) = &self.journal {
            return journal.system_time();
        }
        self.virtual_start
            .map_or_else(SystemTime::now, |start| SystemTime::UNIX_EPOCH + VIRTUAL_START + (self.now() - start))
    }

    /// How long to really wait.
    pub(super) fn before_wait(&self, wait: Wait) -> Wait {
        if self.virtual_now.is_some() && wait != Wait::Forever { Wait::No } else { wait }
    }

    pub(super) fn after_wait(&self, wait: Wait, events: &[Event]) {
        if let (Some(now), Wait::Until(deadline), []) = (&self.virtual_now, wait, events) {
            now.set(now.get().max(deadline));
        }
    }
}

#[cfg(any(test, feature = "sim"))]
impl TimeSource {
    pub fn new_virtual() -> Self {
        let start = Instant::now();
        Self {
            virtual_now: Some(Rc::new(Cell::new(start))),
            virtual_start: Some(start),
            #[cfg(feature = "record")]
            journal: None,
        }
    }

    pub fn advance(&self, by: Duration) {
        let now = self.virtual_now.as_ref().expect("only a virtual clock can be moved");
        now.set(now.get() + by);
    }
}
