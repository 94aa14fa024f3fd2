//! A bounded count that threads share and can wait on: the connections under a limit.

use crate::base::threading::{Mutex, lock};
use std::task::Waker;

#[derive(Debug, Default)]
struct Count {
    in_use: usize,
    waiters: Vec<Waker>,
}

#[derive(Debug)]
pub(crate) struct Semaphore {
    limit: usize,
    count: Mutex<Count>,
}

impl Semaphore {
    pub fn new(limit: usize) -> Self {
        Self { limit, count: Mutex::default() }
    }

    /// Adds one. If it is full it returns false, and wakes `waiter` once there is room.
    pub fn acquire_or_wait(&self, waiter: impl FnOnce() -> Waker) -> bool {
        let mut count = lock(&self.count);
        let has_room = count.in_use < self.limit;
        if has_room {
            count.in_use += 1
        } else {
            count.waiters.push(waiter())
        }
        has_room
    }

    /// Adds one, unless it is full.
    #[cfg(feature = "quic")]
    pub fn try_acquire(&self) -> bool {
        let mut count = lock(&self.count);
        let has_room = count.in_use < self.limit;
        count.in_use += usize::from(has_room);
        has_room
    }

    pub fn release(&self) {
        let mut count = lock(&self.count);
        count.in_use -= 1;
        let waiters = std::mem::take(&mut count.waiters);
        drop(count);
        for waker in waiters {
            waker.wake();
        }
    }
}
