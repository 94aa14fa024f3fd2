//! Backpressure for writes that no stream's input caused. Each full queue keeps a clone of one permit, and dropping
//! the last ends the future.

use crate::sync::reply::{Reply, Response, oneshot};
use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

/// A future that ends when some queues have drained. Made by [`Scope::pace`](crate::Scope::pace) and
/// [`Scope::flushed`](crate::Scope::flushed).
#[derive(Debug)]
#[must_use = "it holds nobody back unless it is awaited"]
pub struct Drained(Response<()>);

impl Drained {
    pub(crate) fn already() -> Self {
        Self(oneshot().1)
    }
}

impl Future for Drained {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx).map(drop)
    }
}

/// Dropping it ends the futures that wait for it.
#[derive(Default)]
pub(super) struct Waiters(RefCell<Vec<Reply<()>>>);

impl Waiters {
    pub fn is_wanted(&self) -> bool {
        self.0.borrow().iter().any(Reply::is_wanted)
    }
}

pub(super) type Permit = Rc<Waiters>;

/// The permit is made when the first full queue is met.
#[derive(Default)]
pub(crate) struct Pacing(Option<Permit>);

impl Pacing {
    pub(super) fn permit(&mut self) -> &Permit {
        self.0.get_or_insert_default()
    }

    /// `None` if no full queue was met. It does not end before this has been dropped.
    pub fn drained(&self) -> Option<Drained> {
        let permit = self.0.as_ref()?;
        let (reply, response) = oneshot();
        permit.0.borrow_mut().push(reply);
        Some(Drained(response))
    }
}
