//! The tasks that hyper starts for a connection of HTTP/2. They are polled with it, and end with it.

use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper::rt::Executor;
use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};

type Task = LocalBoxFuture<'static, ()>;

#[derive(Default)]
pub(super) struct Tasks {
    spawned: Rc<RefCell<Vec<Task>>>,
    running: FuturesUnordered<Task>,
}

impl Tasks {
    pub fn spawner(&self) -> Spawner {
        Spawner(Rc::downgrade(&self.spawned))
    }

    /// Follows each poll of the connection. Ready while there is no task.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.running.extend(self.spawned.borrow_mut().drain(..));
        while ready!(self.running.poll_next_unpin(cx)).is_some() {}
        Poll::Ready(())
    }
}

#[derive(Clone)]
pub(super) struct Spawner(Weak<RefCell<Vec<Task>>>);

impl<F: Future<Output = ()> + 'static> Executor<F> for Spawner {
    fn execute(&self, task: F) {
        if let Some(spawned) = self.0.upgrade() {
            spawned.borrow_mut().push(Box::pin(task));
        }
    }
}
