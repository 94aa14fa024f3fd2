//! A bounded count that threads share and can wait on: the depth of a mailbox, or the connections under a limit.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::task::Waker;

#[derive(Debug)]
pub(crate) struct Gauge {
    level: AtomicUsize,
    limit: usize,
    /// Waiters are woken at or below this level.
    low: usize,
    closed: AtomicBool,
    has_waiters: AtomicBool,
    waiters: Mutex<Vec<Waker>>,
}

impl Gauge {
    pub fn new(limit: usize, low: usize) -> Self {
        let (level, closed, has_waiters, waiters) = Default::default();
        Self { level, limit, low, closed, has_waiters, waiters }
    }

    pub fn level(&self) -> usize {
        self.level.load(SeqCst)
    }

    /// Adds one and returns the new level, unless the gauge is full.
    pub fn raise(&self) -> Option<usize> {
        self.level.fetch_update(SeqCst, SeqCst, |level| (level < self.limit).then(|| level + 1)).ok().map(|was| was + 1)
    }

    pub fn lower(&self) {
        if self.level.fetch_sub(1, SeqCst) - 1 <= self.low && self.has_waiters.load(SeqCst) {
            self.wake_all();
        }
    }

    /// Nothing will lower it any more, so nobody may wait for that.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.wake_all();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Wakes `waker` exactly once, as soon as the gauge is low or closed.
    pub fn wake_when_low(&self, waker: Waker) {
        let mut waiters = self.waiters.lock().unwrap_or_else(PoisonError::into_inner);
        waiters.push(waker);
        self.has_waiters.store(true, SeqCst);
        drop(waiters);
        // The level may have fallen before the flag was up.
        if self.level() <= self.low || self.is_closed() {
            self.wake_all();
        }
    }

    fn wake_all(&self) {
        let mut waiters = self.waiters.lock().unwrap_or_else(PoisonError::into_inner);
        self.has_waiters.store(false, SeqCst);
        let woken = std::mem::take(&mut *waiters);
        drop(waiters);
        woken.into_iter().for_each(Waker::wake);
    }
}
