//! A handler's queue of messages. Senders fill one buffer under a lock, while the loop empties another without it.
//!
//! A sender on the loop's own thread takes the `LocalQueue` instead, whenever that overtakes nothing. So the order of
//! delivery is the loop's batch, then the local queue, then the locked buffer, and that is the order of sending.

use super::address::SendError;
use super::local::{self, LocalQueue};
use super::recorded::{Codec, FromOutside};
use super::shared::{MailboxShared, Senders, SystemMessage};
use super::sizes::Sizes;
use crate::base::error::drop_guarded;
use crate::base::table::Key;
use crate::base::threading::{Mutex, ThreadId, lock, this_thread};
use crate::driver::replay::Journal;
use crate::sync::remote::LocalWakeups;
use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

/// The high mark of a mailbox is this, or half its limit if that is less. It drains to half the high mark.
const HIGH_MARK: u64 = 1024;
/// A handler holds its senders back from this many requests on, or from a sixteenth of its limit if that is more.
const LEAST_REQUESTS: u64 = 4096;
/// An empty mailbox gives up a buffer that has room for more messages than this.
const ROOM_KEPT: usize = 2 * HIGH_MARK as usize;

pub(super) struct Queue<M> {
    messages: VecDeque<M>,
    pub from_outside: FromOutside<M>,
    /// An old reading of `MailboxShared::taken`, which senders would otherwise have to fetch from another core each time.
    taken: u64,
    /// The loop knows that there are messages, or a notice is on its way.
    is_notified: bool,
    pub is_closed: bool,
}

/// The senders' end.
pub(crate) struct MailboxSender<M> {
    pub shared: Arc<MailboxShared>,
    pub(super) queue: Mutex<Queue<M>>,
    thread: ThreadId,
    local_queue: Option<Key>,
    pub(super) limit: u64,
    pub(super) high_mark: u64,
    /// With these, no message takes the local queue.
    pub(super) sizes: Option<Box<Sizes<M>>>,
    pub(super) codec: Codec<M>,
}

impl<M: 'static> MailboxSender<M> {
    /// Also returns whether the mailbox is above its high mark.
    #[inline]
    pub(super) fn push(&self, mut message: M) -> (Result<(), SendError<M>>, bool) {
        let shared = &*self.shared;
        if self.thread == this_thread()
            && let Some(key) = self.local_queue
            && shared.is_all_fetched()
            && shared.admits_caller()
            && !shared.is_over_high_mark()
            && shared.depth() < self.high_mark
        {
            match local::push(key, shared, message) {
                None => return (Ok(()), false),
                Some(refused) => message = refused,
            }
        }
        if let Some(outside) = shared.remote.outside() {
            match self.push_from_outside(outside, message) {
                Ok(outcome) => return outcome,
                Err(returned) => message = returned,
            }
        }
        self.push_under_lock(message, true)
    }

    pub(super) fn push_under_lock(&self, message: M, may_refuse: bool) -> (Result<(), SendError<M>>, bool) {
        let sized = self.sizes.as_deref().map(|sizes| (sizes, sizes.measure(&message)));
        let mut queue = lock(&self.queue);
        let shared = &*self.shared;
        if queue.is_closed || may_refuse && !shared.admits_caller() {
            return (Err(SendError::Gone(message)), false);
        }
        let sent = shared.sent.get() + shared.local.depth();
        if sent - queue.taken >= self.high_mark {
            queue.taken = shared.taken().get();
        }
        let is_over_high_mark =
            sent - queue.taken >= self.high_mark || sized.is_some_and(|(sizes, size)| sizes.is_high(size));
        if is_over_high_mark {
            shared.set_over_high_mark();
            let is_full = sent - queue.taken >= self.limit || sized.is_some_and(|(sizes, size)| sizes.is_full(size));
            if is_full && may_refuse {
                return (Err(SendError::Full(message)), true);
            }
        }
        if let Some((sizes, size)) = sized {
            sizes.add(size);
        }
        queue.messages.push_back(message);
        shared.sent.add_one();
        let was_notified = mem::replace(&mut queue.is_notified, true);
        drop(queue);
        if !was_notified {
            shared.notify_loop();
        }
        (Ok(()), is_over_high_mark)
    }
}

/// What is next in a mailbox.
pub(crate) enum Mail {
    Message,
    SystemMessage,
    /// Another thread is busy sending. Fetching again in this turn would only contend for the lock, and get little.
    Later,
    /// The next mail will be announced.
    Nothing,
}

/// The loop's end.
pub(crate) struct Mailbox<M> {
    sender: Arc<MailboxSender<M>>,
    /// Its own way there, since the slot's is on the cache line of the lock.
    shared: Arc<MailboxShared>,
    batch: VecDeque<M>,
    local_queue: LocalQueue<M>,
    low_mark: usize,
    /// Senders announce nothing until the loop has checked the locked buffer and found it empty.
    must_check_queue: bool,
    is_batch_new: bool,
    /// A copy, for the same reason as `shared`.
    has_sizes: bool,
    /// What `next` has set aside.
    pub message: Option<M>,
    pub system_message: Option<SystemMessage>,
}

impl<M: 'static> Mailbox<M> {
    pub fn new(
        mut shared: MailboxShared,
        limit: usize,
        sizes: Option<Sizes<M>>,
        local_wakeups: LocalWakeups,
        journal: Option<&Journal>,
    ) -> Self {
        let limit = limit.max(1) as u64;
        shared.request_limit = (limit / 16).max(LEAST_REQUESTS).try_into().unwrap_or(u32::MAX);
        let shared = Arc::new(shared);
        let local_queue = LocalQueue::new(local_wakeups);
        let high_mark = HIGH_MARK.min(limit / 2);
        let queue = Mutex::new(Queue {
            messages: VecDeque::new(),
            from_outside: FromOutside::new(),
            taken: 0,
            is_notified: false,
            is_closed: false,
        });
        // In a recorded loop, the host's messages have to be told from those of handlers.
        let may_be_local = sizes.is_none() && journal.is_none();
        let sender = Arc::new(MailboxSender {
            shared: shared.clone(),
            queue,
            thread: this_thread(),
            local_queue: local_queue.key.filter(|_| may_be_local),
            limit,
            high_mark,
            sizes: sizes.map(Box::new),
            codec: Codec::of(journal),
        });
        if let Some(journal) = journal {
            sender.open_inlet(journal);
        }
        Self {
            has_sizes: sender.sizes.is_some(),
            sender,
            shared,
            batch: VecDeque::new(),
            local_queue,
            low_mark: high_mark as usize / 2,
            must_check_queue: false,
            is_batch_new: false,
            message: None,
            system_message: None,
        }
    }

    pub fn sender(&self) -> &Arc<MailboxSender<M>> {
        &self.sender
    }

    #[inline(always)]
    pub fn next(&mut self) -> Mail {
        loop {
            if self.batch.len() == self.low_mark && self.shared.is_over_high_mark() {
                self.check_queue(false);
            }
            // After any fetch, so that a system message is seen no later than a message that followed it.
            let shared = &*self.shared;
            if shared.has_system_messages() {
                self.system_message = shared.take_system_message();
                if self.system_message.is_some() {
                    return Mail::SystemMessage;
                }
            }
            let batched = self.batch.pop_front().inspect(|_| {
                shared.taken().add_one();
                if self.has_sizes
                    && let Some(sizes) = &self.sender.sizes
                {
                    sizes.remove_first();
                }
            });
            if let Some(message) = batched.or_else(|| self.local_queue.pop().inspect(|_| shared.local.taken.add_one()))
            {
                self.message = Some(message);
                return Mail::Message;
            }
            let has_more = !shared.is_all_fetched();
            if mem::take(&mut self.is_batch_new) && has_more {
                return Mail::Later;
            }
            if !(has_more || self.must_check_queue || shared.has_system_messages()) {
                return Mail::Nothing;
            }
            self.check_queue(true);
        }
    }

    /// Lets waiting senders go on if few messages are left, and with `fetches` takes the next batch.
    #[inline(never)]
    fn check_queue(&mut self, fetches: bool) {
        let mut queue = lock(&self.sender.queue);
        let shared = &*self.shared;
        let has_room = self.sender.sizes.as_deref().is_none_or(Sizes::has_room);
        let has_drained = shared.depth() <= self.low_mark as u64 && has_room && shared.clear_over_high_mark();
        if fetches {
            mem::swap(&mut self.batch, &mut queue.messages);
            shared.note_fetch();
            let has_batch = !self.batch.is_empty();
            queue.is_notified = has_batch;
            self.must_check_queue = has_batch;
            self.is_batch_new = has_batch;
            for buffer in [&mut self.batch, &mut queue.messages] {
                if !has_batch && buffer.capacity() > ROOM_KEPT {
                    *buffer = VecDeque::new();
                }
            }
        }
        drop(queue);
        if has_drained {
            shared.wake_waiters();
        }
    }
}

impl<M> Mailbox<M> {
    /// Refuses all senders but the handler itself, and returns how many messages it has accepted.
    pub fn seal(&self) -> u64 {
        let queue = lock(&self.sender.queue);
        self.shared.admit_only(Senders::Itself);
        self.sender.report_unrecorded(&queue);
        self.shared.depth()
    }

    /// Refuses further messages, and drops up to `most` of those that wait. Returns whether any may be left.
    pub fn discard(&mut self, most: usize) -> bool {
        self.local_queue.close();
        lock(&self.sender.queue).is_closed = true;
        self.shared.close();
        self.sender.discard_unrecorded();
        for _ in 0..most {
            if self.batch.is_empty() {
                mem::swap(&mut self.batch, &mut lock(&self.sender.queue).messages);
            }
            // Dropped outside the lock, since a message's destructor may send.
            if let Some(message) = self.batch.pop_front().or_else(|| self.local_queue.pop()) {
                drop_guarded(message);
                if let Some(sizes) = &self.sender.sizes {
                    sizes.remove_first();
                }
            } else if !self.shared.discard_system_message() {
                return false;
            }
        }
        true
    }
}

impl<M> Drop for Mailbox<M> {
    fn drop(&mut self) {
        self.discard(usize::MAX);
    }
}
