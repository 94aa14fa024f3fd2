//! Loom's primitives, with which a test runs once for every order in which threads can see each other's steps.

pub(crate) use loom::sync::atomic::{AtomicU8, AtomicU64};
pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard};
pub(crate) use loom::thread::{self, ThreadId};

use loom::sync::atomic::fence;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// Checks every run in which threads are interrupted at most three times, or `LOOM_MAX_PREEMPTIONS` times.
pub(crate) fn check(test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(test);
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub(crate) fn this_thread() -> ThreadId {
    thread::current().id()
}

/// Time does not pass in a model.
pub(crate) fn park_timeout(_: Duration) {
    thread::park();
}

/// Loom takes a `SeqCst` access for `AcqRel`, but knows the fence. So this puts each such write between two.
#[derive(Default)]
pub(crate) struct AtomicBool(loom::sync::atomic::AtomicBool);

impl AtomicBool {
    pub fn load(&self, order: Ordering) -> bool {
        self.0.load(order)
    }

    pub fn store(&self, value: bool, order: Ordering) {
        // Loom gives plain stores from two threads no one order, as every real atomic has. It does for swaps.
        self.swap(value, order);
    }

    pub fn swap(&self, value: bool, order: Ordering) -> bool {
        fence_if_sequential(order);
        let old = self.0.swap(value, order);
        fence_if_sequential(order);
        old
    }
}

fn fence_if_sequential(order: Ordering) {
    if order == Ordering::SeqCst {
        fence(order);
    }
}
