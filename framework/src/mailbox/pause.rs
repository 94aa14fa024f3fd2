//! Backpressure from a queue that the loop does not know.

use super::backpressure::{self, Obstacle};
use crate::base::lock::lock;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::Waker;

/// Pauses the stream or producer that caused the current callback, until it is dropped on any thread.
///
/// Write queues and mailboxes do this by themselves. Use it for a queue of your own, such as a client library's send
/// buffer: when that is full, keep a `Pause` until it has drained. It ends the recording of a whole loop.
#[must_use = "the pause ends when this is dropped"]
pub struct Pause(Arc<Waiters>);

impl Pause {
    /// Returns `None` except in `on_read`, `on_datagram`, and `on_message` for a producer's item or the result of a
    /// stream's or producer's task.
    pub fn begin() -> Option<Self> {
        backpressure::has_source().then(|| {
            let (pause, waiters) = Self::new();
            backpressure::report(Obstacle::Pause(waiters));
            pause
        })
    }

    pub(super) fn new() -> (Self, Arc<Waiters>) {
        let waiters = Arc::new(Waiters(Mutex::new(Some(Vec::new()))));
        (Self(waiters.clone()), waiters)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let wakers = lock(&self.0.0).take();
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}

impl fmt::Debug for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pause").finish_non_exhaustive()
    }
}

/// `None` once the pause has ended.
pub(crate) struct Waiters(Mutex<Option<Vec<Waker>>>);

impl Waiters {
    pub(super) fn is_paused(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub(super) fn add(&self, waker: Waker) {
        if let Some(wakers) = &mut *lock(&self.0) {
            return wakers.push(waker);
        }
        waker.wake();
    }
}
