//! Waiting on a thread that runs no loop, and knowing which threads those are.

use crate::base::threading::thread::{self, Thread};
use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};

/// A paused mailbox waits for jobs to end, so a job's reports must not wait for it. A stream of messages still does.
const SPARE_SENDS_OF_A_JOB: u32 = 64;

thread_local! {
    static IS_IN_LOOP: Cell<bool> = const { Cell::new(false) };
    static SPARE_SENDS: Cell<u32> = const { Cell::new(0) };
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
    SPARE_SENDS.set(SPARE_SENDS_OF_A_JOB);
    let result = job();
    SPARE_SENDS.set(0);
    result
}

/// Whether this thread runs a job that may still send past the high mark of a paused mailbox.
pub(crate) fn has_spare_send() -> bool {
    SPARE_SENDS.get() > 0
}

pub(crate) fn use_spare_send() {
    SPARE_SENDS.set(SPARE_SENDS.get() - 1);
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
