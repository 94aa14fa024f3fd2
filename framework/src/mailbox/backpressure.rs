//! Finds the full mailboxes that an `on_read` sends to.
//!
//! `Address::send` takes no context, so it reports them through the thread.

use super::shared::MailboxShared;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Off,
    On,
    Found,
}

thread_local! {
    // Apart from the list, because a thread-local with no destructor is cheaper to reach.
    static MODE: Cell<Mode> = const { Cell::new(Mode::Off) };
    static FOUND: RefCell<Vec<Arc<MailboxShared>>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn report(mailbox: &Arc<MailboxShared>) {
    if MODE.get() != Mode::Off {
        MODE.set(Mode::Found);
        FOUND.with_borrow_mut(|found| {
            if !found.last().is_some_and(|last| Arc::ptr_eq(last, mailbox)) {
                found.push(mailbox.clone());
            }
        });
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

    /// True if the callback has sent to full mailboxes. Follow that with `take_found`.
    #[inline(always)]
    pub fn end(self) -> bool {
        MODE.replace(self.outer) == Mode::Found
    }
}

#[cold]
pub(crate) fn take_found() -> Vec<Arc<MailboxShared>> {
    FOUND.take()
}
