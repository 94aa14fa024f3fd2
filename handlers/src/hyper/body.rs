//! A response's body, watched for the idle timeout and the memory budget.

use super::activity::{Activity, OpenRequest, Share};
use super::shared_frames::Sending;
use crate::panic::panic_error;
use hyper::body::{Body, Buf, Frame, SizeHint};
use maypole::{BoxError, Sleep};
use std::io::IoSlice;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

type Next<B> = Option<Result<Frame<Counted<<B as Body>::Data>>, BoxError>>;

pub(super) struct WatchedBody<B: Body> {
    /// `None` is the empty body of a response that the server makes itself.
    body: Option<Pin<Box<B>>>,
    /// What [`start`](Self::start) has got, and the size of the body before that.
    first: Option<Box<(Next<B>, SizeHint)>>,
    activity: Rc<Activity>,
    _open: Share,
    _request: Option<OpenRequest>,
    deadline: Option<Sleep>,
    waited_for: Option<Share>,
}

impl<B: Body<Error: Into<BoxError>>> WatchedBody<B> {
    pub fn new(body: Option<B>, activity: Rc<Activity>, request: Option<OpenRequest>) -> Self {
        Self {
            body: body.map(Box::pin),
            first: None,
            _open: activity.open_bodies.share(1),
            activity,
            _request: request,
            deadline: None,
            waited_for: None,
        }
    }

    /// Polls the body ahead of hyper. If it is made from the request's body, that asks the client for the upload.
    pub fn start(&mut self, cx: &mut Context<'_>) {
        let size = self.size_hint();
        if !self.is_end_stream()
            && let Poll::Ready(next) = self.poll_next(cx)
        {
            self.first = Some(Box::new((next, size)));
        }
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Next<B>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let polled = match catch_unwind(AssertUnwindSafe(|| body.as_mut().poll_frame(cx))) {
            Ok(Poll::Pending) => {
                let timeout = self.activity.timeout;
                let expired = self.activity.poll_timeout(&mut self.deadline, cx);
                expired.map(|()| Some(Err(format!("it gave nothing for {timeout:?}").into())))
            }
            Ok(ready) => {
                self.deadline = None;
                ready.map_err(Into::into)
            }
            Err(panic) => Poll::Ready(Some(Err(panic_error("it", &*panic).into()))),
        };
        if let Poll::Ready(Some(Err(error))) = &polled {
            log::warn!("the body of a response failed: {error}");
        }
        self.waited_for = polled.is_pending().then(|| self.activity.waited_for.share(1));
        let count = |data: B::Data| {
            let sending = self.activity.frames.begin(&data);
            let len = if sending.as_ref().is_none_or(|sending| sending.is_first) { data.remaining() } else { 1 };
            Counted {
                _unsent: self.activity.unsent.share(len),
                _sending: sending,
                activity: self.activity.clone(),
                data,
            }
        };
        polled.map_ok(|frame| frame.map_data(count))
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for WatchedBody<B> {
    type Data = Counted<B::Data>;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next<B>> {
        match self.first.take() {
            Some(first) => Poll::Ready(first.0),
            None => self.poll_next(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.body.as_deref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.first {
            Some(first) => first.1,
            None => self.body.as_deref().map_or(SizeHint::with_exact(0), B::size_hint),
        }
    }
}

/// Data that counts as unsent until hyper drops it.
pub(super) struct Counted<D> {
    data: D,
    activity: Rc<Activity>,
    _unsent: Share,
    _sending: Option<Sending>,
}

impl<D: Buf> Buf for Counted<D> {
    fn remaining(&self) -> usize {
        self.data.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.data.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.data.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
        self.activity.note_step();
    }
}
