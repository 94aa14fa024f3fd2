//! The limit on memory that loops share, and its count. `stream/table/budget.rs` acts on it.

use crate::base::lock::lock;
use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::Waker;

/// What one stream may read in a turn by default, twice over. A small budget is always this near to its limit.
const LEAST_MARGIN: usize = 512 * 1024;
/// Room over the limit for one stream to finish its frame.
const LEAST_RESERVE: usize = 2 * 1024 * 1024;

/// A limit on the total buffer memory of one or more loops. Clones share the count.
///
/// Each loop or group has a [default](Self::default) one, unless you give another to
/// [`Builder::memory_budget`](crate::Builder::memory_budget). It counts queued output, undelivered input, input that
/// tasks are working on, file writes, what [layers hold](crate::Layer::buffered),
/// [messages that have a size](crate::Handler::message_size), and [charges](crate::Scope::charge_memory).
///
/// - **From three quarters of the limit,** each stream is allowed an equal share of the remaining memory, and at least
///   4 KiB. A stream buffers no more input than its share. Its [high-water mark](crate::StreamOptions::marks) is half
///   of its share. Streams that need more to complete a frame take turns.
/// - **At the limit,** streams that have transferred less than 4 KiB in a second are closed with
///   [`MemoryLimit`](crate::ErrorKind::MemoryLimit), until an eighth of the budget is free. Streams that have held the
///   most memory for the longest are closed first. A UDP socket drops datagrams instead.
/// - **Over the limit by an eighth, and by at least 2 MiB,** active streams are closed too, in the same order. This
///   happens only with writers that cannot be paused, very many connections, a frame too large for the budget, or many
///   large replies that are written at once, and not [from a reader](crate::Scope::write_from).
///
/// ```
/// # use maypole::{EventLoop, MemoryBudget};
/// let budget = MemoryBudget::new(256 << 20);
/// let group = EventLoop::builder().memory_budget(budget.clone()).build_group(2)?;
/// assert_eq!(budget.used(), 0);
/// # Ok::<(), maypole::Error>(())
/// ```
#[derive(Clone)]
pub struct MemoryBudget(Arc<Shared>);

struct Shared {
    marks: Marks,
    used: AtomicUsize,
    /// The part of `used` that is in charges, and not in the loops' pools.
    charged: AtomicUsize,
    loops: Mutex<Vec<Arc<LoopWaker>>>,
    loop_count: AtomicUsize,
}

/// The totals at which something changes, in rising order.
#[derive(Clone, Copy)]
pub(crate) struct Marks {
    /// Below this, loops that were near the limit no longer are.
    pub relaxed: usize,
    pub near: usize,
    /// What closing streams at the limit aims for.
    pub target: usize,
    pub limit: usize,
    pub ceiling: usize,
}

impl Marks {
    fn new(limit: usize) -> Self {
        let eighth = limit / 8;
        let near = limit.saturating_sub(LEAST_MARGIN.max(2 * eighth));
        let ceiling = limit.saturating_add(eighth.max(LEAST_RESERVE));
        Self { relaxed: near.saturating_sub(eighth), near, target: limit - eighth, limit, ceiling }
    }

    fn passed_by(self, used: usize) -> usize {
        [self.relaxed, self.near, self.limit, self.ceiling].into_iter().filter(|&mark| used >= mark).count()
    }
}

struct LoopWaker {
    waker: Waker,
    is_woken: AtomicBool,
}

impl MemoryBudget {
    /// A budget of this many bytes. Make it several times the largest frame or message. `usize::MAX` means no limit.
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared {
            marks: Marks::new(limit),
            used: AtomicUsize::new(0),
            charged: AtomicUsize::new(0),
            loops: Mutex::default(),
            loop_count: AtomicUsize::new(0),
        }))
    }

    /// Its size in bytes.
    pub fn limit(&self) -> usize {
        self.marks().limit
    }

    /// Returns the number of bytes in use. The value can lag by up to 64 KiB for each loop that is in the middle of a
    /// turn.
    pub fn used(&self) -> usize {
        self.0.used.load(SeqCst)
    }

    pub(crate) fn marks(&self) -> Marks {
        self.0.marks
    }

    pub(crate) fn charged(&self) -> usize {
        self.0.charged.load(SeqCst)
    }

    pub(crate) fn loop_count(&self) -> usize {
        self.0.loop_count.load(SeqCst)
    }

    pub(crate) fn charge(&self, bytes: usize) -> MemoryCharge {
        let mut charge = MemoryCharge { budget: Some(self.clone()), bytes: 0 };
        charge.resize(bytes);
        charge
    }

    /// Changes one part of the total. A loop may be asleep while it holds the most, so all are woken at each mark.
    fn replace(&self, old: usize, new: usize) {
        let change = new.wrapping_sub(old);
        let before = self.0.used.fetch_add(change, SeqCst);
        if self.marks().passed_by(before) != self.marks().passed_by(before.wrapping_add(change)) {
            for member in lock(&self.0.loops).iter() {
                if !member.is_woken.swap(true, SeqCst) {
                    member.waker.wake_by_ref();
                }
            }
        }
    }
}

impl fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryBudget").field("limit", &self.limit()).field("used", &self.used()).finish()
    }
}

/// A guard that counts bytes against a [`MemoryBudget`] until it is dropped, on any thread.
///
/// Created by [`Scope::charge_memory`](crate::Scope::charge_memory). The default value counts nothing.
#[derive(Debug, Default)]
#[must_use = "the bytes count only while it is kept"]
pub struct MemoryCharge {
    budget: Option<MemoryBudget>,
    bytes: usize,
}

impl MemoryCharge {
    /// Changes the charge to `bytes`, in the same budget.
    pub fn resize(&mut self, bytes: usize) {
        let Some(budget) = &self.budget else { return };
        // No memory is larger, and so absurd sizes cannot wrap the count around.
        let room = (usize::MAX / 4).saturating_sub(budget.charged());
        let bytes = bytes.min(self.bytes + room);
        budget.0.charged.fetch_add(bytes.wrapping_sub(self.bytes), SeqCst);
        budget.replace(self.bytes, bytes);
        self.bytes = bytes;
    }

    /// Returns whether its budget is used up. No closing of streams frees a charge, so its holder should then give up.
    pub fn is_over_budget(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| budget.used() > budget.limit())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// One loop's part in a budget.
pub(crate) struct Account {
    budget: MemoryBudget,
    waker: Arc<LoopWaker>,
    reported: usize,
}

impl Account {
    /// `waker` is woken when the total passes a mark, and then not again before `note_woken`.
    pub fn open(budget: MemoryBudget, waker: Waker) -> Self {
        let waker = Arc::new(LoopWaker { waker, is_woken: AtomicBool::new(false) });
        lock(&budget.0.loops).push(waker.clone());
        budget.0.loop_count.fetch_add(1, SeqCst);
        Self { budget, waker, reported: 0 }
    }

    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }

    #[inline]
    pub fn reported(&self) -> usize {
        self.reported
    }

    pub fn report(&mut self, in_use: usize) {
        if in_use != self.reported {
            self.budget.replace(self.reported, in_use);
            self.reported = in_use;
        }
    }

    pub fn note_woken(&self) {
        self.waker.is_woken.store(false, SeqCst);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        lock(&self.budget.0.loops).retain(|member| !Arc::ptr_eq(member, &self.waker));
        self.budget.0.loop_count.fetch_sub(1, SeqCst);
        self.report(0);
    }
}
