//! hyper's side of one connection.

use super::Body;
use crate::hyper::sizes::{BUFFER, CONNECTION_WINDOW, MOST_STREAMS, STREAM_WINDOW};
use crate::hyper::tasks::Tasks;
use futures_util::FutureExt;
use futures_util::future::select;
use futures_util::io::{AsyncBufRead, AsyncWrite};
use hyper::client::conn::{http1, http2};
use hyper::rt::{Read, ReadBufCursor, Write};
use maypole::{AsyncStream, Clock};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::sync::oneshot;

/// How long a connection of HTTP/2 has to take its leave, once no request needs it.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// Its drop ends the connection. hyper would first wait for the server to take the rest of an upload.
type Open = oneshot::Sender<()>;

pub(super) enum Sender {
    Http1 {
        sender: http1::SendRequest<Body>,
        _open: Open,
    },
    /// The count is of its clones.
    Http2(http2::SendRequest<Body>, Arc<Open>),
}

impl Sender {
    pub fn is_closed(&self) -> bool {
        match self {
            Self::Http1 { sender, .. } => sender.is_closed(),
            Self::Http2(sender, _) => sender.is_closed(),
        }
    }

    pub fn has_room(&self) -> bool {
        !self.is_closed()
            && !matches!(self, Self::Http2(_, clones) if Arc::strong_count(clones) > MOST_STREAMS as usize)
    }

    /// Another for the same connection, if that is of HTTP/2.
    pub fn share(&self) -> Option<Self> {
        if let Self::Http2(sender, clones) = self { Some(Self::Http2(sender.clone(), clones.clone())) } else { None }
    }

    pub fn shares_with(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Http2(_, own), Self::Http2(_, others)) if Arc::ptr_eq(own, others))
    }

    /// How much hyper may hold of a response that is not read.
    pub fn window(&self) -> usize {
        if self.is_http1() { BUFFER } else { STREAM_WINDOW as usize }
    }

    pub fn is_http1(&self) -> bool {
        matches!(self, Self::Http1 { .. })
    }
}

/// Runs until the connection ends. Its requests are told of its errors.
pub(super) async fn run(stream: AsyncStream, is_http2: bool, clock: Clock, opened: impl FnOnce(hyper::Result<Sender>)) {
    let (open, dropped) = oneshot::channel();
    if is_http2 {
        let overdue = dropped.then(|_| clock.sleep(CLOSING_TIME));
        select(pin!(run_http2(Io(stream), open, opened)), pin!(overdue)).await;
        return;
    }
    match http1::Builder::new().max_buf_size(BUFFER).handshake(Io(stream)).await {
        Ok((sender, connection)) => {
            opened(Ok(Sender::Http1 { sender, _open: open }));
            select(connection, dropped).await;
        }
        Err(error) => opened(Err(error)),
    }
}

async fn run_http2(io: Io, open: Open, opened: impl FnOnce(hyper::Result<Sender>)) {
    let mut tasks = Tasks::default();
    let mut builder = http2::Builder::new(tasks.spawner());
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    builder.max_header_list_size(BUFFER as u32).max_send_buf_size(BUFFER);
    let connection = async {
        match builder.handshake(io).await {
            Ok((sender, connection)) => {
                opened(Ok(Sender::Http2(sender, Arc::new(open))));
                let _ = connection.await;
            }
            Err(error) => opened(Err(error)),
        }
    };
    let mut connection = pin!(connection.fuse());
    let mut has_ended = false;
    poll_fn(|cx| {
        has_ended |= connection.poll_unpin(cx).is_ready();
        ready!(tasks.poll(cx));
        if has_ended { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

struct Io(AsyncStream);

impl Read for Io {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, mut into: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        let input = ready!(Pin::new(&mut self.0).poll_fill_buf(cx))?;
        let count = input.len().min(into.remaining());
        into.put_slice(&input[..count]);
        Pin::new(&mut self.0).consume(count);
        Poll::Ready(Ok(()))
    }
}

impl Write for Io {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, data)
    }

    // The loop sends it at the end of the turn.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    // The stream closes when it is dropped.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
