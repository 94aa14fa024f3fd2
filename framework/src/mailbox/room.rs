//! Waiting for room in a mailbox, from async code.

use super::shared::MailboxShared;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

/// Ends at its second poll, by when the mailbox may have room.
pub(super) struct Room<'a> {
    mailbox: &'a MailboxShared,
    waiter: Option<Arc<Waiter>>,
}

/// One task can wait twice, so each wait needs a waker that can be told from the other's.
struct Waiter {
    task: Waker,
    /// The mailbox has then forgotten it, so no search for it is needed.
    is_woken: AtomicBool,
}

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Relaxed);
        self.task.wake_by_ref();
    }
}

impl<'a> Room<'a> {
    pub fn in_mailbox(mailbox: &'a MailboxShared) -> Self {
        Self { mailbox, waiter: None }
    }
}

impl Future for Room<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.waiter.is_some() {
            return Poll::Ready(());
        }
        let waiter = Arc::new(Waiter { task: cx.waker().clone(), is_woken: AtomicBool::new(false) });
        self.mailbox.wake_when_low(waiter.clone().into());
        self.waiter = Some(waiter);
        Poll::Pending
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        if let Some(waiter) = self.waiter.take().filter(|waiter| !waiter.is_woken.load(Relaxed)) {
            self.mailbox.forget_waiter(&waiter.into());
        }
    }
}
