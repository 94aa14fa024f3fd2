//! What a connection's requests are doing, which hyper does not tell.

use std::cell::Cell;
use std::rc::Rc;

#[derive(Default)]
pub(super) struct Activity {
    pub has_had_request: Cell<bool>,
    /// Routes and bodies that the client is waiting for.
    pub waited_for: Total,
    /// Requests with a body, and no response yet.
    pub uploads: Total,
    /// Response bodies that have not ended.
    pub open_bodies: Total,
    /// The bytes that response bodies have given to hyper, and that it still has.
    pub unsent: Total,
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
