//! The sizes of a mailbox's messages, as they count in a memory budget.

use crate::base::lock::lock;
use crate::base::table::fit_queue;
use crate::buffer::{MemoryBudget, MemoryCharge};
use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Near the budget's limit, a mailbox that holds more than this is over its high mark. It drains to half of this.
const HIGH_MARK: usize = 64 * 1024;

pub(crate) struct Sizes<M> {
    size_of: fn(&M) -> usize,
    budget: MemoryBudget,
    /// One for each waiting message, in their order.
    charges: Mutex<VecDeque<MemoryCharge>>,
    bytes: AtomicUsize,
}

impl<M> Sizes<M> {
    pub fn new(size_of: fn(&M) -> usize, budget: MemoryBudget) -> Self {
        Self { size_of, budget, charges: Mutex::default(), bytes: AtomicUsize::new(0) }
    }

    /// This runs users' code, so no lock may be held.
    pub(super) fn measure(&self, message: &M) -> usize {
        (self.size_of)(message).saturating_add(size_of::<M>() + size_of::<MemoryCharge>())
    }

    /// Whether a message of `size` would leave the mailbox over its high mark.
    pub(super) fn is_high(&self, size: usize) -> bool {
        self.passes(size, self.budget.marks().near)
    }

    /// Whether that message is to be refused. One that finds the mailbox low never is, so that its sender can go on.
    pub(super) fn is_full(&self, size: usize) -> bool {
        !self.is_low() && self.passes_ceiling(size)
    }

    pub(super) fn passes_ceiling(&self, size: usize) -> bool {
        self.passes(size, self.budget.marks().ceiling)
    }

    pub(super) fn is_low(&self) -> bool {
        self.bytes.load(Relaxed) <= HIGH_MARK / 2
    }

    fn passes(&self, size: usize, mark: usize) -> bool {
        self.bytes.load(Relaxed).saturating_add(size) > HIGH_MARK && self.budget.used().saturating_add(size) >= mark
    }

    /// Whether senders that were held back may go on.
    pub(super) fn has_room(&self) -> bool {
        self.is_low() || self.budget.used() < self.budget.marks().relaxed
    }

    /// Under the lock of the messages.
    pub(super) fn add(&self, size: usize) {
        let charge = self.budget.charge(size);
        self.bytes.fetch_add(charge.bytes(), Relaxed);
        lock(&self.charges).push_back(charge);
    }

    pub(super) fn remove_first(&self) {
        let mut charges = lock(&self.charges);
        let charge = charges.pop_front().unwrap_or_default();
        fit_queue(&mut charges);
        drop(charges);
        self.bytes.fetch_sub(charge.bytes(), Relaxed);
    }
}
