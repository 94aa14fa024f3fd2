//! Finds the full mailboxes that a callback sends to, and the pauses that it begins.
//!
//! Neither takes a context, so they are reported through the thread.

use super::congestion::Sender;
use super::pause::Waiters;
use super::shared::MailboxShared;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

/// What holds back the source of a callback.
#[derive(Clone)]
pub(crate) enum Obstacle {
    Mailbox(Arc<MailboxShared>),
    Pause(Arc<Waiters>),
    /// A congestion, or a message on its way to one.
    Congestion(Arc<Waiters>),
}

impl Obstacle {
    pub fn is_in_the_way(&self) -> bool {
        match self {
            Self::Mailbox(mailbox) => mailbox.holds_senders_back(),
            Self::Pause(waiters) | Self::Congestion(waiters) => waiters.is_paused(),
        }
    }

    pub fn poll_gone(&self, cx: &Context<'_>) -> Poll<()> {
        if !self.is_in_the_way() {
            return Poll::Ready(());
        }
        self.wake_when_gone(cx.waker().clone());
        Poll::Pending
    }

    /// Wakes `waker` exactly once.
    pub fn wake_when_gone(&self, waker: Waker) {
        match self {
            Self::Mailbox(mailbox) => mailbox.wake_when_low(waker),
            Self::Pause(waiters) | Self::Congestion(waiters) => waiters.add(waker),
        }
    }
}

/// What the present callback is for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Tracked {
    /// A stream or a producer, which can be paused.
    Source = 1,
    /// A plain message, or the result of a task that has no source.
    Message = 2,
}

const FOUND_ANY: u8 = 4;

thread_local! {
    // Apart from the rest, because a thread-local with no destructor is cheaper to reach.
    static MODE: Cell<u8> = const { Cell::new(0) };
    static FOUND: RefCell<Vec<Obstacle>> = const { RefCell::new(Vec::new()) };
    static SENDER: RefCell<Option<Arc<Sender>>> = const { RefCell::new(None) };
}

fn is_for(tracked: Tracked) -> bool {
    MODE.get() & tracked as u8 != 0
}

pub(super) fn has_source() -> bool {
    is_for(Tracked::Source)
}

pub(super) fn report(obstacle: Obstacle) {
    MODE.set(MODE.get() | FOUND_ANY);
    FOUND.with_borrow_mut(|found| found.push(obstacle));
}

fn report_once(mailbox: &Arc<MailboxShared>) {
    let is_same = |last: &Obstacle| matches!(last, Obstacle::Mailbox(last) if Arc::ptr_eq(last, mailbox));
    if !FOUND.with_borrow(|found| found.last().is_some_and(is_same)) {
        report(Obstacle::Mailbox(mailbox.clone()));
    }
}

/// Follows a send to a mailbox that holds its senders back.
pub(super) fn report_mailbox(mailbox: &Arc<MailboxShared>) {
    if has_source() || is_for(Tracked::Message) && mailbox.is_overloaded() {
        report_once(mailbox);
    }
}

/// Comes before a send to a congested mailbox.
#[cold]
pub(super) fn announce_sender(mailbox: &Arc<MailboxShared>) {
    if has_source() {
        report(Sender::announce_new(mailbox));
    } else if is_for(Tracked::Message) {
        report_once(mailbox);
        sender().into_iter().for_each(|sender| sender.announce(mailbox));
    }
}

/// Whom the present message goes back to, if that is known.
pub(crate) fn sender() -> Option<Arc<Sender>> {
    SENDER.with_borrow(Clone::clone)
}

/// Returns the one before, which is to be put back.
pub(crate) fn replace_sender(sender: Option<Arc<Sender>>) -> Option<Arc<Sender>> {
    SENDER.replace(sender)
}

/// It lasts for one callback, which must not unwind.
#[must_use]
pub(crate) struct Tracking {
    outer: u8,
}

impl Tracking {
    #[inline(always)]
    pub fn begin(tracked: Tracked) -> Self {
        Self { outer: MODE.replace(tracked as u8) }
    }

    /// True if the callback has met obstacles. Follow that with `take_found`.
    #[inline(always)]
    pub fn end(self) -> bool {
        MODE.replace(self.outer) & FOUND_ANY != 0
    }
}

#[cold]
pub(crate) fn take_found() -> Vec<Obstacle> {
    FOUND.take()
}
