//! A stream for async code, through the `futures-io` traits.

use super::AsyncHandle;
use super::shared::CloseRequest;
use crate::base::id::StreamId;
use crate::buffer::Buffer;
use futures_io::{AsyncBufRead, AsyncRead, AsyncWrite};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

/// One of a loop's streams, read and written by a future. Made by [`Scope::async_stream`](crate::Scope::async_stream).
///
/// The stream is paused while 64 KiB are waiting to be read, and a write waits while the queue is at its
/// [high mark](crate::StreamOptions::marks). `close` half-closes. Dropping it [closes](crate::Scope::close) the stream,
/// which still delivers what was written. That looks like a whole reply, so a future that can fail halfway should return
/// its `AsyncStream` with the error, for the handler to [abort](crate::Scope::abort) the stream first.
pub struct AsyncStream {
    id: StreamId,
    shared: AsyncHandle,
    chunk: Buffer,
}

impl AsyncStream {
    pub(crate) fn new(id: StreamId, shared: AsyncHandle) -> Self {
        Self { id, shared, chunk: Buffer::default() }
    }

    /// One of no loop, at its end.
    pub(crate) fn detached(id: StreamId) -> Self {
        let shared = super::AsyncShared::new(std::task::Waker::noop().clone(), true, Default::default());
        Self::new(id, AsyncHandle::new(shared.into()))
    }

    /// The stream's id, with which a handler can still configure or abort it.
    pub fn id(&self) -> StreamId {
        self.id
    }
}

impl AsyncBufRead for AsyncStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        if this.chunk.is_empty() {
            this.chunk = Buffer::default();
            this.chunk = ready!(this.shared.borrow_mut().poll_read(cx))?;
        }
        Poll::Ready(Ok(this.chunk.as_slice()))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        let count = count.min(self.chunk.len());
        self.chunk.consume(count);
        self.shared.borrow_mut().taken = self.chunk.len();
    }
}

impl AsyncRead for AsyncStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let count = io::Read::read(&mut ready!(self.as_mut().poll_fill_buf(cx))?, buffer)?;
        self.consume(count);
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for AsyncStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.shared.borrow_mut().poll_write(cx, data)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shared.borrow_mut().poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shared.borrow_mut().poll_close(cx)
    }
}

impl Drop for AsyncStream {
    fn drop(&mut self) {
        let mut shared = self.shared.borrow_mut();
        shared.taken = 0;
        shared.request(CloseRequest::Close);
    }
}

impl fmt::Debug for AsyncStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncStream").field(&self.id).finish()
    }
}
