//! Backpressure through handlers that pass plain messages on.
//!
//! A message does not know who sent it, since that would cost every message. But once a handler's messages have
//! congested a queue, each new one brings its `Sender` along, who is paused meanwhile. If the message adds to that
//! queue, the pause lasts until the queue has drained. So those who send for other queues go on.

use super::backpressure::Obstacle;
use super::pause::Pause;
use super::shared::MailboxShared;
use crate::base::table::Key;
use std::sync::Arc;
use std::task::Wake;

/// The stream or producer that a message goes back to. It is paused until this is dropped.
pub(crate) struct Sender(#[expect(dead_code, reason = "it acts by being dropped")] pub(super) Pause);

/// As a waker, it is kept until it is woken.
impl Wake for Sender {
    fn wake(self: Arc<Self>) {}
}

/// A queue or mailbox that is well on its way to its hard limit.
#[derive(Clone)]
pub(crate) struct Congestion {
    /// It is in the way until the congestion ends.
    pub obstacle: Obstacle,
    /// The streams on which the queue's reader answers. If they were paused, it might stop reading.
    pub answers: Arc<[Key]>,
}

impl Congestion {
    /// It lasts until the `Pause` is dropped.
    pub fn begin(answers: Arc<[Key]>) -> (Self, Pause) {
        let (pause, waiters) = Pause::new();
        (Self { obstacle: Obstacle::Congestion(waiters, answers.clone()), answers }, pause)
    }

    /// A message of this mailbox has led to the queue. The mailbox notes only one congestion at a time.
    pub fn spread_to(&self, mailbox: &Arc<MailboxShared>) {
        if mailbox.begin_congestion(self) {
            self.obstacle.wake_when_gone(Arc::new(Relief(mailbox.clone())).into());
        }
    }
}

struct Relief(Arc<MailboxShared>);

impl Wake for Relief {
    fn wake(self: Arc<Self>) {
        self.0.end_congestion();
    }
}
