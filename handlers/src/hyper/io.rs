//! What hyper takes for a socket: two buffers, which the connection fills and empties around each poll.

use hyper::rt::{Read, ReadBufCursor, Write};
use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

#[derive(Default)]
pub(super) struct Buffers {
    pub input: Vec<u8>,
    /// How much of `input` hyper has taken.
    pub consumed: usize,
    pub has_eof: bool,
    pub output: Vec<u8>,
    /// How long `output` may get.
    pub room: usize,
    /// A write has found no room.
    pub is_blocked: bool,
}

impl Buffers {
    pub fn unread(&self) -> &[u8] {
        &self.input[self.consumed..]
    }
}

/// It keeps no waker, since the connection is polled after any input, and when there is room again.
#[derive(Clone, Default)]
pub(super) struct Io(pub Rc<RefCell<Buffers>>);

impl Read for Io {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, mut into: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        let mut buffers = self.0.borrow_mut();
        let unread = buffers.unread();
        if unread.is_empty() && !buffers.has_eof {
            return Poll::Pending;
        }
        let count = unread.len().min(into.remaining());
        into.put_slice(&unread[..count]);
        buffers.consumed += count;
        Poll::Ready(Ok(()))
    }
}

impl Write for Io {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Buffers { output, room, is_blocked, .. } = &mut *self.0.borrow_mut();
        let before = output.len();
        if before == *room {
            *is_blocked = true;
            return Poll::Pending;
        }
        for slice in slices {
            output.extend_from_slice(&slice[..slice.len().min(*room - output.len())]);
        }
        Poll::Ready(Ok(output.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
