//! The part of a mailbox that does not depend on its type of message, and so is `Send` even if that is not.
//!
//! It takes the loop's own system messages, which no limit refuses. Each notes how many messages came before it, so that
//! replies and children's exits keep their place among what the same sender sent.

use super::congestion::{Congestion, Sender};
use crate::base::error::{Error, Panic};
use crate::base::id::HandlerId;
use crate::base::table::Key;
use crate::base::threading::{AtomicBool, AtomicU8, AtomicU64, Mutex, lock};
use crate::sync::park::is_in_loop;
use crate::sync::remote::{Notice, Remote};
use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;
use std::{fmt, mem};

/// A mailbox this deep is overloaded. It is well above the high mark, which bursts pass.
const OVERLOAD: u64 = 4096;

/// The end of a child, on its way to the parent. A failure that the parent never gets is logged.
pub(crate) struct ChildExit {
    pub child: HandlerId,
    pub failure: Option<Error>,
    pub remote: Arc<Remote>,
}

impl Drop for ChildExit {
    fn drop(&mut self) {
        if let Some(failure) = &self.failure {
            self.remote.report_unhandled(failure);
        }
    }
}

pub(crate) enum SystemMessage {
    ChildStopped(ChildExit),
    /// This task was woken.
    Task(Key),
    /// A buffer that the handler gave to `write_owned` has panicked in a flush.
    BufferPanic(Panic),
    /// A `DetachedStream`, of which mailboxes need know nothing.
    Stream(Box<dyn Any + Send>),
    /// That of the next message.
    Sender(Arc<Sender>),
}

/// Whose messages a mailbox accepts. A shutdown goes down this list.
#[derive(Clone, Copy)]
pub(crate) enum Senders {
    /// Callbacks and futures of any loop, and other threads until the loop is sealed.
    Loops = 1,
    /// Those on the handler's own thread, where only the handler runs by then.
    Itself = 2,
}

/// A sender that waits for the mailbox to drain.
struct Waiter {
    waker: Waker,
    ends_at_pause: bool,
}

#[derive(Default)]
struct ControlQueue {
    /// With `sent` and `local.sent` as they were.
    system_messages: VecDeque<([u64; 2], SystemMessage)>,
    waiters: Vec<Waiter>,
    is_closed: bool,
}

/// A count that only one thread at a time changes, so that it takes no atomic exchange.
#[derive(Default)]
pub(super) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn add_one(&self) {
        self.0.store(self.get() + 1, Relaxed);
    }
}

/// The messages that take the local queue.
#[derive(Default)]
pub(super) struct LocalCounts {
    pub sent: Count,
    pub taken: Count,
}

impl LocalCounts {
    #[inline]
    pub fn depth(&self) -> u64 {
        self.sent.get().saturating_sub(self.taken.get())
    }
}

/// What the loop touches for each message, on a cache line apart from what senders do.
#[derive(Default)]
#[repr(align(64))]
struct LoopSide {
    taken: Count,
    /// `sent`, at the last fetch.
    fetched: AtomicU64,
    /// While it is set the loop keeps coming back, so a system message needs no notice.
    has_system_messages: AtomicBool,
    /// How many queues of jobs or file writes its messages have filled.
    holds: AtomicU64,
    /// In a recorded loop, with the messages that have come from outside since its last wait.
    is_full_for_outside: AtomicBool,
    /// This and the flag before it are seldom used, and are here because the line has room.
    congestion: Mutex<Option<Box<Congestion>>>,
}

pub(crate) struct MailboxShared {
    pub id: HandlerId,
    pub remote: Arc<Remote>,
    /// These two change only under the lock of the messages.
    pub(super) sent: Count,
    is_over_high_mark: AtomicBool,
    /// Its handler has `request_limit` requests under way, or had a moment ago.
    is_busy: AtomicBool,
    /// Its messages have led to `LoopSide::congestion`.
    is_congested: AtomicBool,
    /// It fits beside the flags, so a handler is no larger for it.
    pub(super) request_limit: u32,
    /// A `Senders`, or zero for all.
    senders: AtomicU8,
    pub(super) local: LocalCounts,
    loop_side: LoopSide,
    control: Mutex<ControlQueue>,
}

impl MailboxShared {
    pub fn new(id: HandlerId, remote: Arc<Remote>) -> Self {
        Self {
            id,
            remote,
            sent: Count::default(),
            is_over_high_mark: AtomicBool::default(),
            is_busy: AtomicBool::default(),
            is_congested: AtomicBool::default(),
            request_limit: u32::MAX,
            senders: AtomicU8::new(0),
            local: LocalCounts::default(),
            loop_side: LoopSide::default(),
            control: Mutex::default(),
        }
    }

    /// Hands it back if the handler has gone.
    pub fn post(&self, system_message: SystemMessage) -> Result<(), SystemMessage> {
        let mut control = lock(&self.control);
        if control.is_closed {
            return Err(system_message);
        }
        control.system_messages.push_back(([self.sent.get(), self.local.sent.get()], system_message));
        let was_notified = self.has_system_messages();
        self.loop_side.has_system_messages.store(true, Release);
        drop(control);
        if !was_notified {
            self.notify_loop();
        }
        Ok(())
    }

    /// The first system message, if the messages that came before it have been taken.
    pub(super) fn take_system_message(&self) -> Option<SystemMessage> {
        let mut control = lock(&self.control);
        if control.system_messages.is_empty() {
            self.loop_side.has_system_messages.store(false, Release);
            control.system_messages.shrink_to(16);
        }
        let is_due = |[sent, local]: [u64; 2]| sent <= self.taken().get() && local <= self.local.taken.get();
        control.system_messages.pop_front_if(|(place, _)| is_due(*place)).map(|(_, system_message)| system_message)
    }

    /// Forgets the system messages about what a failed handler owned.
    pub fn clear_for_restart(&self) {
        let mut control = lock(&self.control);
        let (kept, _stale): (_, VecDeque<_>) = mem::take(&mut control.system_messages)
            .into_iter()
            .partition(|(_, system_message)| matches!(system_message, SystemMessage::Stream(_)));
        control.system_messages = kept;
        drop(control);
    }

    /// Wakes `waker` exactly once, as soon as the mailbox has drained to its low mark, or has gone.
    pub fn wake_when_low(&self, waker: Waker) {
        self.wait(waker, false);
    }

    /// Like `wake_when_low`. With `ends_at_pause`, the next pause of the mailbox wakes it too.
    pub(super) fn wait(&self, waker: Waker, ends_at_pause: bool) {
        let mut control = lock(&self.control);
        if self.holds_senders_back() && !control.is_closed {
            return control.waiters.push(Waiter { waker, ends_at_pause });
        }
        drop(control);
        waker.wake();
    }

    /// Undoes `wake_when_low`.
    pub(super) fn forget_waiter(&self, waker: &Waker) {
        lock(&self.control).waiters.retain(|waiter| waiter.waker.data() != waker.data());
    }

    #[cfg(all(test, unix))]
    pub(crate) fn waiters(&self) -> usize {
        lock(&self.control).waiters.len()
    }

    pub(super) fn wake_waiters(&self) {
        let waiters = mem::take(&mut lock(&self.control).waiters);
        for waiter in waiters {
            waiter.waker.wake();
        }
    }

    /// How many messages are waiting.
    #[inline]
    pub fn depth(&self) -> u64 {
        self.sent.get().saturating_sub(self.taken().get()) + self.local.depth()
    }

    /// How many messages it has accepted.
    pub fn sent_in_all(&self) -> u64 {
        self.sent.get() + self.local.sent.get()
    }

    /// How many messages have left it.
    pub fn taken_in_all(&self) -> u64 {
        self.taken().get() + self.local.taken.get()
    }

    /// A send that holds the lock of the messages may yet get in: see `Mailbox::seal`.
    pub fn admit_only(&self, senders: Senders) {
        self.senders.store(senders as u8, Relaxed);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.senders.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn admits_caller(&self) -> bool {
        match self.senders.load(Relaxed) {
            0 => true,
            senders if senders == Senders::Loops as u8 => is_in_loop() || !self.remote.is_sealed(),
            _ => is_in_loop() && self.remote.is_on_this_thread(),
        }
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.control).is_closed
    }

    pub(super) fn close(&self) {
        let mut control = lock(&self.control);
        // Under the lock, so that a sender that finds the mailbox closed does not also find it full, and spin.
        self.clear_over_high_mark();
        self.set_full_for_outside(false);
        self.is_busy.store(false, Relaxed);
        control.is_closed = true;
        drop(control);
        self.wake_waiters();
    }

    /// Drops the first one. False if there is none.
    pub(super) fn discard_system_message(&self) -> bool {
        let mut control = lock(&self.control);
        let first = control.system_messages.pop_front();
        if first.is_none() {
            control.system_messages = VecDeque::new();
        }
        drop(control);
        first.is_some()
    }

    #[inline]
    pub(super) fn notify_loop(&self) {
        self.remote.post(Notice::Mail(self.id.0));
    }

    #[inline]
    pub(super) fn has_system_messages(&self) -> bool {
        self.loop_side.has_system_messages.load(Acquire)
    }

    /// Its messages have started too many jobs or overfilled an upstream, so the loop takes no more for now.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.loop_side.holds.load(Relaxed) > 0
    }

    /// For the loop's thread.
    pub fn add_holds(&self, change: i64) {
        let before = self.loop_side.holds.load(Relaxed);
        self.loop_side.holds.store(before.strict_add_signed(change), Relaxed);
        // A job that waits for room may be one that the mailbox now waits for.
        if before == 0 {
            let jobs = Vec::from_iter(lock(&self.control).waiters.extract_if(.., |waiter| waiter.ends_at_pause));
            jobs.into_iter().for_each(|job| job.waker.wake());
        }
    }

    /// It has passed its high mark, and has not drained since.
    #[inline]
    pub(super) fn is_over_high_mark(&self) -> bool {
        self.is_over_high_mark.load(Relaxed)
    }

    pub fn request_limit(&self) -> u64 {
        self.request_limit.into()
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// For the loop's thread.
    pub fn set_busy(&self, is_busy: bool) {
        self.is_busy.store(is_busy, Relaxed);
        if !is_busy {
            self.wake_waiters();
        }
    }

    /// Whether plain messages that lead here are a congestion.
    pub fn is_overloaded(&self) -> bool {
        self.is_busy() || self.is_over_high_mark() && self.depth() >= OVERLOAD
    }

    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        self.is_congested.load(Relaxed)
    }

    pub fn congestion(&self) -> Option<Congestion> {
        lock(&self.loop_side.congestion).as_deref().cloned()
    }

    /// False if it has one already.
    pub(super) fn begin_congestion(&self, congestion: Congestion) -> bool {
        let mut present = lock(&self.loop_side.congestion);
        let is_first = present.is_none();
        if is_first {
            *present = Some(Box::new(congestion));
            self.is_congested.store(true, Relaxed);
        }
        is_first
    }

    pub(super) fn end_congestion(&self) {
        let mut present = lock(&self.loop_side.congestion);
        *present = None;
        self.is_congested.store(false, Relaxed);
    }

    /// Whether the caller should wait before it sends.
    #[inline]
    pub fn holds_senders_back(&self) -> bool {
        if self.remote.outside().is_some() && self.loop_side.is_full_for_outside.load(Relaxed) {
            return true;
        }
        self.is_over_high_mark() || self.is_busy()
    }

    pub(super) fn set_full_for_outside(&self, is_full: bool) {
        self.loop_side.is_full_for_outside.store(is_full, Relaxed);
    }

    pub(super) fn set_over_high_mark(&self) {
        self.is_over_high_mark.store(true, Relaxed);
    }

    /// True if it was over its high mark. Follow that with `wake_waiters`.
    #[inline]
    pub(super) fn clear_over_high_mark(&self) -> bool {
        self.is_over_high_mark() && self.is_over_high_mark.swap(false, Relaxed)
    }

    #[inline]
    pub(super) fn taken(&self) -> &Count {
        &self.loop_side.taken
    }

    /// Under the lock of the messages.
    pub(super) fn note_fetch(&self) {
        self.loop_side.fetched.store(self.sent.get(), Relaxed);
    }

    /// For the loop's thread: nothing that it could know of is waiting under the lock.
    #[inline]
    pub(super) fn is_all_fetched(&self) -> bool {
        self.sent.get() == self.loop_side.fetched.load(Relaxed)
    }
}

impl fmt::Debug for MailboxShared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
