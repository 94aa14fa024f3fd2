//! Finds the full mailboxes that a callback sends to, and the pauses that it begins.
//!
//! Neither takes a context, so they are reported through the thread.

use super::pause::Waiters;
use super::shared::MailboxShared;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::task::Waker;

/// What holds back the source of a callback.
#[derive(Clone)]
pub(crate) enum Obstacle {
    Mailbox(Arc<MailboxShared>),
    Pause(Arc<Waiters>),
}

impl Obstacle {
    pub fn is_in_the_way(&self) -> bool {
        match self {
            Self::Mailbox(mailbox) => mailbox.holds_senders_back(),
            Self::Pause(waiters) => waiters.is_paused(),
        }
    }

    /// Wakes `waker` exactly once.
    pub fn wake_when_gone(&self, waker: Waker) {
        match self {
            Self::Mailbox(mailbox) => mailbox.wake_when_low(waker),
            Self::Pause(waiters) => waiters.add(waker),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Off,
    On,
    Found,
}

thread_local! {
    // Apart from the list, because a thread-local with no destructor is cheaper to reach.
    static MODE: Cell<Mode> = const { Cell::new(Mode::Off) };
    static FOUND: RefCell<Vec<Obstacle>> = const { RefCell::new(Vec::new()) };
}

/// False if the present callback has no source that could be paused.
pub(super) fn is_tracked() -> bool {
    MODE.get() != Mode::Off
}

pub(super) fn report(obstacle: Obstacle) {
    MODE.set(Mode::Found);
    FOUND.with_borrow_mut(|found| found.push(obstacle));
}

pub(super) fn report_mailbox(mailbox: &Arc<MailboxShared>) {
    let is_same = |last: &Obstacle| matches!(last, Obstacle::Mailbox(last) if Arc::ptr_eq(last, mailbox));
    if is_tracked() && !FOUND.with_borrow(|found| found.last().is_some_and(is_same)) {
        report(Obstacle::Mailbox(mailbox.clone()));
    }
}

/// It lasts for one callback, which must not unwind.
#[must_use]
pub(crate) struct Tracking {
    outer: Mode,
}

impl Tracking {
    #[inline(always)]
    pub fn begin() -> Self {
        Self { outer: MODE.replace(Mode::On) }
    }

    /// True if the callback has met obstacles. Follow that with `take_found`.
    #[inline(always)]
    pub fn end(self) -> bool {
        MODE.replace(self.outer) == Mode::Found
    }
}

#[cold]
pub(crate) fn take_found() -> Vec<Obstacle> {
    FOUND.take()
}
