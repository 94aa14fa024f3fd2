//! Backpressure through handlers that pass plain messages on.
//!
//! A message does not know who sent it, since that would cost every message. But once a handler's messages have
//! congested a queue, each new one brings its `Sender` along, who is paused meanwhile. If the message adds to that
//! queue, the pause lasts until the queue has drained. So those who send for other queues go on.

use super::backpressure::Obstacle;
use super::pause::Pause;
use super::shared::{MailboxShared, SystemMessage};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Wake;

/// The stream, producer, thread or future that a message goes back to. It waits until this is dropped.
pub(crate) struct Sender(#[expect(dead_code, reason = "it acts by being dropped")] Pause);

impl Sender {
    /// Comes before a send to a congested mailbox. Returns what the sender is then to wait for.
    pub(super) fn announce_new(mailbox: &MailboxShared) -> Obstacle {
        let (pause, waiters) = Pause::new();
        Arc::new(Self(pause)).announce(mailbox);
        Obstacle::Congestion(waiters)
    }

    pub(super) fn announce(self: Arc<Self>, mailbox: &MailboxShared) {
        // A recording of the whole loop would not have the announcement.
        if mailbox.remote.outside().is_none() {
            let _ = mailbox.post(SystemMessage::Sender(self));
        }
    }
}

/// As a waker, it is kept until it is woken.
impl Wake for Sender {
    fn wake(self: Arc<Self>) {}
}

/// A queue or mailbox that is well on its way to its hard limit.
#[derive(Clone)]
pub(crate) struct Congestion {
    /// It is in the way until the congestion ends.
    pub obstacle: Obstacle,
    /// How many mailboxes it has passed on its way here.
    distance: usize,
    reach: Arc<AtomicUsize>,
}

impl Congestion {
    /// It lasts until the `Pause` is dropped.
    pub fn begin() -> (Self, Pause) {
        let (pause, waiters) = Pause::new();
        (Self { obstacle: Obstacle::Congestion(waiters), distance: 0, reach: Arc::default() }, pause)
    }

    /// A message of this mailbox has led to the queue. The mailbox notes only one congestion at a time.
    pub fn spread_to(&self, mailbox: &Arc<MailboxShared>) {
        let distance = self.distance + 1;
        if mailbox.begin_congestion(Self { distance, ..self.clone() }) {
            self.reach.fetch_max(distance, Relaxed);
            self.obstacle.wake_when_gone(Arc::new(Relief(mailbox.clone())).into());
        }
    }

    /// The length of the longest chain of mailboxes that it has spread through.
    pub fn reach(&self) -> usize {
        self.reach.load(Relaxed)
    }
}

struct Relief(Arc<MailboxShared>);

impl Wake for Relief {
    fn wake(self: Arc<Self>) {
        self.0.end_congestion();
    }
}
