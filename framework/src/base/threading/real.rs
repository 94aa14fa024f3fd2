//! The standard library's primitives.

pub(crate) use crate::base::lock::lock;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard};
pub(crate) use std::thread::{self, ThreadId, park_timeout};

#[inline]
pub(crate) fn this_thread() -> ThreadId {
    // `thread::current` counts a reference each time.
    thread_local!(static ID: ThreadId = thread::current().id());
    ID.with(|id| *id)
}
