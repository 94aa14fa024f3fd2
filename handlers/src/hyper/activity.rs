//! What a connection's requests are doing, which hyper does not tell.

use super::shared_frames::SharedFrames;
use maypole::{Clock, Sleep};
use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

pub(super) struct Activity {
    clock: Clock,
    pub timeout: Duration,
    /// How often a request has begun, a response has, or part of a body has been sent.
    steps: Cell<u64>,
    /// Routes and bodies that the client is waiting for.
    pub waited_for: Total,
    /// Requests with a body, whose responses have not ended.
    pub uploads: Total,
    /// Response bodies that have not ended.
    pub open_bodies: Total,
    /// The bytes that response bodies have given to hyper, and that it still has. A shared frame may count as one.
    pub unsent: Total,
    /// About what the requests take whose responses have not ended.
    pub request_memory: Total,
    pub frames: SharedFrames,
}

impl Activity {
    pub fn new(clock: Clock, timeout: Duration, frames: SharedFrames) -> Self {
        Self {
            clock,
            timeout,
            steps: Cell::new(0),
            waited_for: Total::default(),
            uploads: Total::default(),
            open_bodies: Total::default(),
            unsent: Total::default(),
            request_memory: Total::default(),
            frames,
        }
    }

    pub fn steps(&self) -> u64 {
        self.steps.get()
    }

    pub fn note_step(&self) {
        self.steps.set(self.steps.get() + 1);
    }

    /// Ready once the timeout has passed since the first call. Only what has to wait gets a deadline.
    pub fn poll_timeout(&self, deadline: &mut Option<Sleep>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(deadline.get_or_insert_with(|| self.clock.sleep(self.timeout))).poll(cx)
    }
}

/// What a request counts as, until its response has ended.
pub(super) struct OpenRequest {
    pub _upload: Option<Share>,
    pub _memory: Share,
}

/// The sum of the shares that are alive.
#[derive(Default)]
pub(super) struct Total(Rc<Cell<usize>>);

pub(super) struct Share {
    total: Rc<Cell<usize>>,
    amount: usize,
}

impl Total {
    pub fn get(&self) -> usize {
        self.0.get()
    }

    pub fn share(&self, amount: usize) -> Share {
        self.0.set(self.0.get() + amount);
        Share { total: self.0.clone(), amount }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.total.set(self.total.get() - self.amount);
    }
}
