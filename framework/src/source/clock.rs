//! The loop's time, for async code.

use crate::base::deadline::{Deadline, DeadlineKind, Deadlines};
use crate::base::table::{Index, Key, Table};
use crate::driver::TimeSource;
use crate::sync::reply::Reply;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

struct Sleepers {
    time: TimeSource,
    deadlines: Deadlines,
    waiting: RefCell<Table<Waker>>,
    /// How many sleeps have been made. Those with the same deadline end in that order.
    made: Cell<u64>,
}

impl Sleepers {
    fn remove(&self, key: Key) -> Option<Waker> {
        let mut waiting = self.waiting.borrow_mut();
        let waker = waiting.remove(key)?;
        self.deadlines.remove(DeadlineKind::Sleep, key.index());
        self.deadlines.fit(DeadlineKind::Sleep, waiting.extent());
        Some(waker)
    }
}

/// Lets a [future](crate::Scope::spawn_future) read the loop's time, and sleep. Made by
/// [`Scope::clock`](crate::Scope::clock).
#[derive(Clone)]
pub struct Clock(Rc<Sleepers>);

impl Clock {
    pub(crate) fn new(time: TimeSource, deadlines: Deadlines) -> Self {
        Self(Rc::new(Sleepers { time, deadlines, waiting: RefCell::new(Table::new()), made: Cell::new(0) }))
    }

    /// The same as [`Scope::now`](crate::Scope::now).
    pub fn now(&self) -> Instant {
        self.0.time.now()
    }

    /// Ends `delay` from now, never early. [`Duration::MAX`] means never.
    pub fn sleep(&self, delay: Duration) -> Sleep {
        let deadline = self.now().checked_add(delay);
        let serial = self.0.made.replace(self.0.made.get() + 1);
        Sleep { sleepers: self.0.clone(), deadline, serial, key: None }
    }

    /// Like [`Reply::from_fn`], for a requester that waits for `timeout` from now. After that the reply is not
    /// [wanted](Reply::is_wanted), but `deliver` still gets its outcome.
    pub fn reply_within<T>(&self, timeout: Duration, deliver: impl FnOnce(Option<T>) + Send + 'static) -> Reply<T> {
        Reply::relayed(self.0.time.countdown(timeout), deliver)
    }

    /// The deadline of the sleep at `index` has come.
    pub(crate) fn wake(&self, index: Index) {
        let key = self.0.waiting.borrow().key_at(index);
        if let Some(waker) = key.and_then(|key| self.0.remove(key)) {
            waker.wake();
        }
    }
}

/// A future that ends at a deadline. Even one that is due lets the loop take a turn first.
#[must_use = "it does nothing unless it is awaited"]
pub struct Sleep {
    sleepers: Rc<Sleepers>,
    deadline: Option<Instant>,
    serial: u64,
    /// Set by the first poll. It goes stale when the deadline comes.
    key: Option<Key>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(deadline) = self.deadline else { return Poll::Pending };
        let Self { sleepers, serial, key, .. } = &mut *self;
        // Declared first, so that a waker's destructor runs after the table is released.
        let mut waker = cx.waker().clone();
        let mut waiting = sleepers.waiting.borrow_mut();
        match *key {
            Some(key) => match waiting.get_mut(key) {
                Some(older) => std::mem::swap(older, &mut waker),
                None => return Poll::Ready(()),
            },
            None => {
                let index = key.insert(waiting.insert(None, waker)).index();
                let nanos = sleepers.deadlines.nanos_at(deadline);
                sleepers.deadlines.set(Deadline { nanos, kind: DeadlineKind::Sleep, serial: *serial, index });
            }
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.sleepers.remove(key);
        }
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").finish_non_exhaustive()
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").field("deadline", &self.deadline).finish()
    }
}
