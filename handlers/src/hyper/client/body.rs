//! The body of a request, or of a streamed response.

use super::pool_stopped;
use crate::hyper::sizes::BUFFER;
use futures_util::FutureExt;
use hyper::body::{Body as HttpBody, Bytes, Frame, SizeHint};
use maypole::{BoxError, Error};
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::sync::{mpsc, watch};
use tokio::task::coop::unconstrained;

/// What the pool passes on of a response. `None` is its end.
pub(super) type Piece = Option<Result<Frame<Bytes>, Error>>;

/// Bytes that are all there, or a stream of them. Make it from a `String`, a `Vec<u8>` or `Bytes`, or with
/// [`stream`](Self::stream).
pub struct Body {
    source: Source,
    progress: Option<watch::Sender<()>>,
}

enum Source {
    Whole(Bytes),
    Streamed(Pin<Box<dyn HttpBody<Data = Bytes, Error = BoxError> + Send>>),
    Received(mpsc::Receiver<Piece>),
}

pin_project_lite::pin_project! {
    struct BoxErrors<B> {
        #[pin]
        body: B,
    }
}

impl<B: HttpBody<Data = Bytes, Error: Into<BoxError>>> HttpBody for BoxErrors<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.project().body.poll_frame(cx).map_err(Into::into)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Body {
    /// Creates a body that is read from `body` as fast as the server takes it, such as that of a route's request.
    pub fn stream(body: impl HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        if body.is_end_stream() { Self::default() } else { Self::new(Source::Streamed(Box::pin(BoxErrors { body }))) }
    }

    /// Returns the next bytes, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, BoxError> {
        while let Some(frame) = poll_fn(|cx| Pin::new(&mut *self).poll_frame(cx)).await {
            if let Ok(data) = frame?.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    fn new(source: Source) -> Self {
        Self { source, progress: None }
    }

    /// The channel changes whenever a part of the body is taken, and closes at its drop.
    pub(super) fn watch(&mut self) -> watch::Receiver<()> {
        self.progress.insert(watch::Sender::new(())).subscribe()
    }

    pub(super) fn received(pieces: mpsc::Receiver<Piece>) -> Self {
        Self::new(Source::Received(pieces))
    }

    /// `None` if it is streamed.
    pub(super) fn bytes(&self) -> Option<&Bytes> {
        if let Source::Whole(bytes) = &self.source { Some(bytes) } else { None }
    }
}

impl HttpBody for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let polled = match &mut self.source {
            // hyper counts a frame as sent once it has it, and would reuse a connection whose upload is under way.
            Source::Whole(bytes) => {
                let part = bytes.split_to(bytes.len().min(BUFFER));
                Poll::Ready((!part.is_empty()).then(|| Ok(Frame::data(part))))
            }
            Source::Streamed(body) => body.as_mut().poll_frame(cx),
            Source::Received(pieces) => {
                let piece = ready!(unconstrained(poll_fn(|cx| pieces.poll_recv(cx))).poll_unpin(cx));
                let piece = piece.unwrap_or_else(|| Some(Err(pool_stopped())));
                if piece.is_none() {
                    self.source = Source::Whole(Bytes::new());
                }
                Poll::Ready(piece).map_err(Into::into)
            }
        };
        if let Some(progress) = self.progress.as_ref().filter(|_| polled.is_ready()) {
            progress.send_replace(());
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.bytes().is_some_and(Bytes::is_empty)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::Streamed(body) => body.size_hint(),
            Source::Received(_) => SizeHint::new(),
        }
    }
}

impl Default for Body {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(bytes: T) -> Self {
        Self::new(Source::Whole(bytes.into()))
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").field("len", &self.size_hint().exact()).finish_non_exhaustive()
    }
}
