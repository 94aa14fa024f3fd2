//! How much of what NATS has sent is yet to be taken by members.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Debug, Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

/// It counts until it is dropped.
#[derive(Debug, Default)]
pub struct Backlog {
    counters: [Option<Counter>; 2],
    bytes: usize,
}

impl Backlog {
    pub fn new(counters: [Option<Counter>; 2], bytes: usize) -> Self {
        for counter in counters.iter().flatten() {
            counter.0.fetch_add(bytes, Ordering::Relaxed);
        }
        Self { counters, bytes }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        for counter in self.counters.iter().flatten() {
            counter.0.fetch_sub(self.bytes, Ordering::Relaxed);
        }
    }
}
