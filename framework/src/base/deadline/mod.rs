//! The loop's one queue of deadlines. It knows when something is due, and the turn asks its source to act on it.
//!
//! Time is counted in nanoseconds from the loop's start.

mod heap;

use super::table::Index;
use heap::Heap;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// The count of a deadline that never comes.
pub(crate) const NEVER: u64 = u64::MAX;

/// Who set a deadline. Of two that are due at the same time, the earlier variant goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DeadlineKind {
    /// The earliest of one stream's timeouts.
    Stream,
    Sleep,
    /// The earliest of one QUIC connection's timers.
    #[cfg_attr(not(feature = "quic"), expect(dead_code))]
    Quic,
    /// The next try of all listeners that fail to accept.
    ListenerRetry,
    /// The next check of all exited processes whose output is still open.
    ProcessRecheck,
    /// The next check of the process groups that have outlived their leaders.
    GroupRecheck,
    /// The next search for stuck streams at the memory limit.
    Memory,
    /// The end of a pause for a full queue of jobs, of which none ends.
    Jobs,
    /// The next check of the handlers that have many requests under way.
    Requests,
    /// The end of a pause for a source that has opened many connections.
    Outbound,
    /// The next check whether the queues that messages have congested are stuck.
    Congested,
    /// The time at which a shutdown stops waiting for work under way.
    Cutoff,
    /// The end of the wait before free memory goes back to the OS.
    Trim,
    /// The last, since timers can keep each other due.
    Timer,
}

impl DeadlineKind {
    const COUNT: usize = Self::Timer as usize + 1;
}

/// Sorts by time, then by kind, then by age. There is at most one for each kind and index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Deadline {
    pub nanos: u64,
    pub kind: DeadlineKind,
    pub serial: u64,
    /// Its place in the table of its source.
    pub index: Index,
}

/// A time by the loop's count. The default is one that never comes, so a timeout that counts from it is never due.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub u64);

impl Default for Moment {
    fn default() -> Self {
        Self::NEVER
    }
}

impl Moment {
    pub const NEVER: Self = Self(NEVER);

    pub fn is_set(self) -> bool {
        self != Self::NEVER
    }

    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(nanos(time)))
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A handle to the queue. Each source of deadlines keeps a clone.
#[derive(Clone)]
pub(crate) struct Deadlines {
    heap: Rc<RefCell<Heap>>,
    epoch: Instant,
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(NEVER)
}

impl Deadlines {
    pub fn new(epoch: Instant) -> Self {
        Self { heap: Rc::default(), epoch }
    }

    #[inline]
    pub fn nanos_at(&self, at: Instant) -> u64 {
        nanos(at.saturating_duration_since(self.epoch))
    }

    /// Adds the deadline, or moves the one of its kind and index.
    #[inline]
    pub fn set(&self, deadline: Deadline) {
        self.heap.borrow_mut().set(deadline);
    }

    /// For a kind that has only one deadline: moves it to `at`, unless it is earlier already.
    pub fn set_no_later_than(&self, kind: DeadlineKind, at: Instant) {
        let nanos = self.nanos_at(at).min(self.get(kind, 0).unwrap_or(NEVER));
        self.set(Deadline { nanos, kind, serial: 0, index: 0 });
    }

    #[inline]
    pub fn remove(&self, kind: DeadlineKind, index: Index) {
        self.heap.borrow_mut().remove(kind, index);
    }

    #[inline]
    pub fn get(&self, kind: DeadlineKind, index: Index) -> Option<u64> {
        self.heap.borrow().get(kind, index)
    }

    /// Gives memory back. No index of this kind from `extent` on is in use.
    #[inline]
    pub fn fit(&self, kind: DeadlineKind, extent: usize) {
        self.heap.borrow_mut().fit(kind, extent);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.heap.borrow_mut().first().is_none()
    }

    #[inline]
    pub fn next(&self) -> Option<Instant> {
        let first = self.heap.borrow().first().filter(|first| first.nanos != NEVER)?;
        self.epoch.checked_add(Duration::from_nanos(first.nanos))
    }

    /// The earliest deadline, if it has come. It stays in the queue until its source moves or removes it.
    #[inline]
    pub fn first_due(&self, now_nanos: u64) -> Option<Deadline> {
        self.heap.borrow().first().filter(|first| first.nanos <= now_nanos)
    }
}
