//! What the streams that their tasks have paused know of each other, and of the job pool.

use super::served::Served;
use std::cell::Cell;
use std::rc::Rc;

/// A limit doubles after one more check for each this many requests of other paused streams. So when a resource that
/// they share stalls, they start about this many more for each check, however many they are.
const STEP: usize = 4096;

#[derive(Default)]
pub(crate) struct Crowd {
    /// Jobs with lower numbers have a thread, or have ended.
    pub jobs_running_below: u64,
    pub(super) served: Served,
    /// How many of their tasks are sure to end.
    requests: Rc<Cell<usize>>,
}

/// A stream's part of those.
pub(super) struct Place {
    total: Rc<Cell<usize>>,
    requests: usize,
}

impl Crowd {
    pub(super) fn enter(&self, requests: usize) -> Place {
        self.requests.update(|total| total + requests);
        Place { total: self.requests.clone(), requests }
    }
}

impl Place {
    /// How many checks in a row must find its stream stalled.
    pub fn checks_before_doubling(&self) -> usize {
        1 + (self.total.get() - self.requests) / STEP
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.total.update(|total| total - self.requests);
    }
}
