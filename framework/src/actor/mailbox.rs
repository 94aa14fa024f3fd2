//! A handler's queue of messages. Senders fill one buffer under a lock, while the loop empties another without it.

use super::address::SendError;
use super::desk::{Desk, Letter};
use crate::lock::lock;
use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex};

/// The high mark of a mailbox is this, or half its limit if that is less. It drains to half the high mark.
const HIGH_MARK: u64 = 1024;
/// An empty mailbox gives up a buffer that has room for more messages than this.
const ROOM_KEPT: usize = 2 * HIGH_MARK as usize;

struct Queue<M> {
    messages: VecDeque<M>,
    /// An old reading of `Desk::taken`, which senders would otherwise have to fetch from another core each time.
    taken: u64,
    /// The loop knows that there are messages, or a notice is on its way.
    is_announced: bool,
    is_closed: bool,
}

/// The senders' end.
pub(crate) struct Slot<M> {
    pub desk: Arc<Desk>,
    queue: Mutex<Queue<M>>,
    limit: u64,
    high_mark: u64,
}

impl<M> Slot<M> {
    /// Also returns whether the mailbox is above its high mark.
    #[inline]
    pub(super) fn push(&self, message: M) -> (Result<(), SendError<M>>, bool) {
        let (mut queue, desk) = (lock(&self.queue), &*self.desk);
        if queue.is_closed {
            return (Err(SendError::Gone(message)), false);
        }
        let sent = desk.sent();
        if sent - queue.taken >= self.high_mark {
            queue.taken = desk.taken();
        }
        let is_crowded = sent - queue.taken >= self.high_mark;
        if is_crowded {
            desk.crowd();
            if sent - queue.taken >= self.limit {
                return (Err(SendError::Full(message)), true);
            }
        }
        queue.messages.push_back(message);
        desk.set_sent(sent + 1);
        let was_announced = mem::replace(&mut queue.is_announced, true);
        drop(queue);
        if !was_announced {
            desk.announce();
        }
        (Ok(()), is_crowded)
    }
}

pub(crate) enum Mail<M> {
    Message(M),
    Letter(Letter),
}

/// The loop's end.
pub(crate) struct Mailbox<M> {
    slot: Arc<Slot<M>>,
    batch: VecDeque<M>,
    taken: u64,
    low_mark: usize,
}

impl<M> Mailbox<M> {
    pub fn new(desk: Desk, limit: usize) -> Self {
        let (limit, desk) = (limit.max(1) as u64, Arc::new(desk));
        let high_mark = HIGH_MARK.min(limit / 2);
        let queue = Mutex::new(Queue { messages: VecDeque::new(), taken: 0, is_announced: false, is_closed: false });
        let slot = Arc::new(Slot { desk, queue, limit, high_mark });
        Self { slot, batch: VecDeque::new(), taken: 0, low_mark: high_mark as usize / 2 }
    }

    pub fn slot(&self) -> &Arc<Slot<M>> {
        &self.slot
    }

    /// After `None`, the next mail comes with a notice.
    #[inline]
    pub fn next(&mut self) -> Option<Mail<M>> {
        loop {
            let may_rest = !self.slot.desk.has_letters();
            if self.batch.is_empty() || self.batch.len() == self.low_mark {
                self.visit_queue(may_rest);
            }
            // After the visit, so that a letter is seen no later than a message that followed it.
            let desk = &*self.slot.desk;
            if desk.has_letters()
                && let Some(letter) = desk.take_letter(self.taken)
            {
                return Some(Mail::Letter(letter));
            }
            if let Some(message) = self.batch.pop_front() {
                self.taken += 1;
                desk.set_taken(self.taken);
                return Some(Mail::Message(message));
            }
            if may_rest && !desk.has_letters() {
                return None;
            }
        }
    }

    /// Fetches the next batch if this one is done, and lets waiting senders go on if few messages are left.
    fn visit_queue(&mut self, may_rest: bool) {
        let mut queue = lock(&self.slot.queue);
        let is_relieved = self.batch.len() + queue.messages.len() <= self.low_mark && self.slot.desk.uncrowd();
        if self.batch.is_empty() {
            mem::swap(&mut self.batch, &mut queue.messages);
            if self.batch.is_empty() && may_rest {
                queue.is_announced = false;
                for buffer in [&mut self.batch, &mut queue.messages] {
                    if buffer.capacity() > ROOM_KEPT {
                        *buffer = VecDeque::new();
                    }
                }
            }
        }
        drop(queue);
        if is_relieved {
            self.slot.desk.wake_waiters();
        }
    }
}

impl<M> Drop for Mailbox<M> {
    fn drop(&mut self) {
        let mut queue = lock(&self.slot.queue);
        queue.is_closed = true;
        // Dropped outside the lock, since a message's destructor may send.
        let _unread = mem::take(&mut queue.messages);
        drop(queue);
        self.slot.desk.close();
    }
}
