//! Waiting on a thread that runs no loop, and knowing which threads those are.

use crate::base::threading::thread::{self, Thread};
use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};

thread_local! {
    static IS_IN_LOOP: Cell<bool> = const { Cell::new(false) };
    static IS_IN_JOB: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as being inside a loop, until it is dropped.
pub(crate) struct InLoop {
    was: bool,
}

impl InLoop {
    #[inline]
    pub fn enter() -> Self {
        Self { was: IS_IN_LOOP.replace(true) }
    }
}

impl Drop for InLoop {
    #[inline]
    fn drop(&mut self) {
        IS_IN_LOOP.set(self.was);
    }
}

pub(crate) fn is_in_loop() -> bool {
    IS_IN_LOOP.get()
}

/// `job` must not unwind.
pub(crate) fn run_as_job<T>(job: impl FnOnce() -> T) -> T {
    IS_IN_JOB.set(true);
    let result = job();
    IS_IN_JOB.set(false);
    result
}

pub(crate) fn is_in_job() -> bool {
    IS_IN_JOB.get()
}

/// A waker that unparks this thread.
pub(crate) fn unparker() -> Waker {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    Arc::new(Unpark(thread::current())).into()
}
