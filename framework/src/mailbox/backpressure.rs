//! Finds the full mailboxes that a callback sends to, and the pauses that it begins.
//!
//! Neither takes a context, so they are reported through the thread.

use super::congestion::Sender;
use super::pause::{Pause, Waiters};
use super::shared::{MailboxShared, SystemMessage};
use crate::base::table::Key;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::task::Waker;

/// What holds back the source of a callback.
#[derive(Clone)]
pub(crate) enum Obstacle {
    Mailbox(Arc<MailboxShared>),
    Pause(Arc<Waiters>),
    /// A congestion, or a message on its way to one. With the streams that it must not pause.
    Congestion(Arc<Waiters>, Arc<[Key]>),
}

impl Obstacle {
    pub fn is_in_the_way(&self) -> bool {
        match self {
            Self::Mailbox(mailbox) => mailbox.holds_senders_back(),
            Self::Pause(waiters) | Self::Congestion(waiters, _) => waiters.is_paused(),
        }
    }

    pub fn spares(&self, stream: Key) -> bool {
        matches!(self, Self::Congestion(_, answers) if answers.contains(&stream))
    }

    /// Wakes `waker` exactly once.
    pub fn wake_when_gone(&self, waker: Waker) {
        match self {
            Self::Mailbox(mailbox) => mailbox.wake_when_low(waker),
            Self::Pause(waiters) | Self::Congestion(waiters, _) => waiters.add(waker),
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
    // A recording of the whole loop would not have the announcement.
    let Some(congestion) = mailbox.congestion().filter(|_| mailbox.remote.outside().is_none()) else { return };
    let sender = if has_source() {
        let (pause, waiters) = Pause::new();
        report(Obstacle::Congestion(waiters, congestion.answers));
        Some(Arc::new(Sender(pause)))
    } else if is_for(Tracked::Message) {
        report_once(mailbox);
        sender()
    } else {
        None
    };
    if let Some(sender) = sender {
        let _ = mailbox.post(SystemMessage::Sender(sender));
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
