//! One answer to one question, between any two threads.

use super::asker::Asker;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::threading::{Mutex, lock};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::{fmt, mem};

enum Stage<T> {
    Waiting(Option<Waker>),
    /// It has no `Response`.
    Relayed(Box<dyn Relay<T>>),
    Answered(Result<T, Error>),
    Dropped,
    /// The asker has the outcome, or wants none.
    Done,
}

trait Relay<T>: Send {
    fn is_wanted(&self) -> bool;
    fn deliver(self: Box<Self>, answer: Option<T>);
}

impl<T, W: Fn() -> bool + Send, D: FnOnce(Option<T>) + Send> Relay<T> for (W, D) {
    fn is_wanted(&self) -> bool {
        self.0()
    }

    fn deliver(self: Box<Self>, answer: Option<T>) {
        self.1(answer);
    }
}

struct Oneshot<T>(Mutex<Stage<T>>);

impl<T> Oneshot<T> {
    /// Only the first outcome counts.
    fn complete(&self, outcome: Stage<T>) {
        let mut stage = lock(&self.0);
        match mem::replace(&mut *stage, Stage::Done) {
            Stage::Waiting(waker) => {
                *stage = outcome;
                drop(stage);
                waker.into_iter().for_each(Waker::wake);
            }
            Stage::Relayed(relay) => {
                drop(stage);
                relay.deliver(if let Stage::Answered(answer) = outcome { answer.ok() } else { None });
            }
            ended => {
                *stage = ended;
                drop(stage);
            }
        }
    }
}

/// The sender for the answer to one request, like the sending half of a oneshot channel.
///
/// It is carried in the request message. It can be stored, and used from any thread.
///
/// If it is dropped without an answer, the requester receives a [`ReplyDropped`](ErrorKind::ReplyDropped) error. This
/// happens when the responder stops or panics. A `Reply` is created by [`Context::ask`](crate::Scope::ask),
/// [`Address::ask`](crate::Address::ask) or [`Address::request`](crate::Address::request).
pub struct Reply<T>(Arc<Oneshot<T>>);

/// A future that resolves to the answer sent through a [`Reply`]. It works on any runtime.
#[must_use = "dropping it tells the responder that no answer is wanted"]
pub struct Response<T> {
    oneshot: Arc<Oneshot<T>>,
    asker: Option<Asker>,
}

pub(crate) fn reply_dropped() -> Error {
    Error::new(ErrorKind::ReplyDropped, "the request was dropped without a reply")
}

pub(crate) fn oneshot<T>() -> (Reply<T>, Response<T>) {
    let oneshot = Arc::new(Oneshot(Mutex::new(Stage::Waiting(None))));
    (Reply(oneshot.clone()), Response { oneshot, asker: None })
}

impl<T> Reply<T> {
    /// Creates a reply that passes its answer to `deliver`, for requests that arrive by your own transport, such as a
    /// network.
    ///
    /// `deliver` is called once, on the thread that answers. It receives the answer, or `None` if the reply is dropped.
    /// If the requester has a timeout, use [`Clock::reply_within`](crate::Clock::reply_within).
    pub fn from_fn(deliver: impl FnOnce(Option<T>) + Send + 'static) -> Self
    where
        T: Send + 'static,
    {
        Self::relayed(|| true, deliver)
    }

    pub(crate) fn relayed(
        is_wanted: impl Fn() -> bool + Send + 'static,
        deliver: impl FnOnce(Option<T>) + Send + 'static,
    ) -> Self {
        Self(Arc::new(Oneshot(Mutex::new(Stage::Relayed(Box::new((is_wanted, deliver)))))))
    }

    /// Sends the answer. Mailbox limits do not apply. It is not an error if the requester has stopped waiting.
    pub fn send(self, answer: T) {
        self.0.complete(Stage::Answered(Ok(answer)));
    }

    /// Returns `false` once the requester has stopped waiting or has ended, so that the work can be skipped.
    pub fn is_wanted(&self) -> bool {
        match &*lock(&self.0.0) {
            Stage::Waiting(_) => true,
            Stage::Relayed(relay) => relay.is_wanted(),
            Stage::Answered(_) | Stage::Dropped | Stage::Done => false,
        }
    }

    pub(crate) fn finish(self, result: Result<T, Error>) {
        self.0.complete(Stage::Answered(result));
    }

    /// A way to fail the exchange after this has gone into a message.
    pub(crate) fn fail_handle(&self) -> impl FnOnce(Error) + use<T> {
        let oneshot = self.0.clone();
        move |error| oneshot.complete(Stage::Answered(Err(error)))
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        self.0.complete(Stage::Dropped);
    }
}

impl<T> Response<T> {
    /// Counts it among the requests of the stream whose future is being polled.
    pub(crate) fn count_for_asker(&mut self) {
        self.asker = Asker::current();
    }
}

impl<T> Future for Response<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let waiting = Stage::Waiting(Some(cx.waker().clone()));
        let mut stage = lock(&self.oneshot.0);
        let next = if matches!(*stage, Stage::Waiting(_)) { waiting } else { Stage::Done };
        let was = mem::replace(&mut *stage, next);
        drop(stage);
        self.asker.take_if(|_| !matches!(was, Stage::Waiting(_)));
        match was {
            Stage::Waiting(_) => Poll::Pending,
            Stage::Answered(result) => Poll::Ready(result),
            Stage::Relayed(_) | Stage::Dropped | Stage::Done => Poll::Ready(Err(reply_dropped())),
        }
    }
}

impl<T> Drop for Response<T> {
    fn drop(&mut self) {
        let _unread = mem::replace(&mut *lock(&self.oneshot.0), Stage::Done);
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("is_wanted", &self.is_wanted()).finish()
    }
}

impl<T> fmt::Debug for Response<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Response").finish_non_exhaustive()
    }
}
