//! A response's body, watched for the idle timeout and the memory budget.

use super::activity::{Activity, OpenRequest, Share};
use crate::panic::panic_error;
use hyper::body::{Body, Buf, Frame, SizeHint};
use maypole::{BoxError, Sleep};
use std::io::IoSlice;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

pin_project_lite::pin_project! {
    pub(super) struct WatchedBody<B> {
        // `None` is the empty body of a response that the server makes itself.
        #[pin]
        body: Option<B>,
        activity: Rc<Activity>,
        _open: Share,
        _request: Option<OpenRequest>,
        deadline: Option<Sleep>,
        waited_for: Option<Share>,
    }
}

impl<B> WatchedBody<B> {
    pub fn new(body: Option<B>, activity: Rc<Activity>, request: Option<OpenRequest>) -> Self {
        Self {
            body,
            _open: activity.open_bodies.share(1),
            activity,
            _request: request,
            deadline: None,
            waited_for: None,
        }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for WatchedBody<B> {
    type Data = Counted<B::Data>;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Self::Data>, BoxError>>> {
        let this = self.project();
        let Some(body) = this.body.as_pin_mut() else { return Poll::Ready(None) };
        let polled = match catch_unwind(AssertUnwindSafe(|| body.poll_frame(cx))) {
            Ok(Poll::Pending) => {
                let timeout = this.activity.timeout;
                let expired = this.activity.poll_timeout(this.deadline, cx);
                expired.map(|()| Some(Err(format!("it gave nothing for {timeout:?}").into())))
            }
            Ok(ready) => {
                *this.deadline = None;
                ready.map_err(Into::into)
            }
            Err(panic) => Poll::Ready(Some(Err(panic_error("it", &*panic).into()))),
        };
        if let Poll::Ready(Some(Err(error))) = &polled {
            log::warn!("the body of a response failed: {error}");
        }
        *this.waited_for = polled.is_pending().then(|| this.activity.waited_for.share(1));
        let count = |data: B::Data| Counted {
            _unsent: this.activity.unsent.share(data.remaining()),
            activity: this.activity.clone(),
            data,
        };
        polled.map_ok(|frame| frame.map_data(count))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), B::size_hint)
    }
}

/// Data that counts as unsent until hyper drops it.
pub(super) struct Counted<D> {
    data: D,
    activity: Rc<Activity>,
    _unsent: Share,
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
