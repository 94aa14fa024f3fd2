//! hyper's side of a connection, in whichever version of HTTP the client speaks.

use super::io::Io;
use super::service::{Guarded, Routes};
use super::sizes::{BUFFER, CONNECTION_WINDOW, MOST_STREAMS, STREAM_WINDOW};
use super::tasks::{Spawner, Tasks};
use hyper::server::conn::{http1, http2};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

/// How a client of HTTP/2 begins, with ALPN or without.
const HTTP2_START: &[u8] = b"PRI * HTTP/2.0";
const LONGEST_HEAD: usize = 16 * 1024;
/// Requests that arrive together with their cancellation. A browser that leaves one page after another sends hundreds.
const HTTP2_CANCELLED: usize = 1000;

pub(super) enum Protocol<S: Routes> {
    Unknown(Guarded<S>, Io),
    Http1(Box<http1::Connection<Io, Guarded<S>>>),
    Http2(Box<Http2<S>>),
    Ended,
}

/// hyper runs each request as a task. Here they are part of their connection, and end with it.
pub(super) struct Http2<S: Routes> {
    connection: Pin<Box<http2::Connection<Io, Guarded<S>, Spawner>>>,
    tasks: Tasks,
}

impl<S: Routes> Http2<S> {
    fn new(service: Guarded<S>, io: Io) -> Self {
        let tasks = Tasks::default();
        let connection = http2::Builder::new(tasks.spawner())
            .auto_date_header(service.requests.dates.is_none())
            .max_header_list_size(LONGEST_HEAD as u32)
            .max_concurrent_streams(MOST_STREAMS)
            .max_pending_accept_reset_streams(HTTP2_CANCELLED)
            .max_send_buf_size(BUFFER)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(io, service);
        Self { connection: Box::pin(connection), tasks }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        let polled = self.connection.as_mut().poll(cx);
        let _ = self.tasks.poll(cx);
        polled
    }
}

impl<S: Routes> Protocol<S> {
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        if matches!(self, Self::Unknown(..)) {
            *self = mem::replace(self, Self::Ended).detect();
        }
        match self {
            Self::Unknown(..) => Poll::Pending,
            Self::Http1(connection) => Pin::new(&mut **connection).poll(cx),
            Self::Http2(connection) => connection.poll(cx),
            Self::Ended => Poll::Ready(Ok(())),
        }
    }

    fn detect(self) -> Self {
        let Self::Unknown(service, io) = self else { return self };
        let buffers = io.0.borrow();
        let is_http2 = buffers.unread().starts_with(HTTP2_START);
        let needs_more = HTTP2_START.starts_with(buffers.unread()) && !buffers.has_eof;
        drop(buffers);
        if is_http2 {
            Self::Http2(Box::new(Http2::new(service, io)))
        } else if needs_more {
            Self::Unknown(service, io)
        } else {
            let mut builder = http1::Builder::new();
            builder.auto_date_header(service.requests.dates.is_none());
            builder.max_header_size(LONGEST_HEAD).max_buf_size(BUFFER).header_read_timeout(None).half_close(true);
            Self::Http1(Box::new(builder.serve_connection(io, service)))
        }
    }

    /// Takes no more requests, and ends after those that it has.
    pub fn shut_down(&mut self) {
        match self {
            Self::Http1(connection) => Pin::new(&mut **connection).graceful_shutdown(),
            Self::Http2(http2) => http2.connection.as_mut().graceful_shutdown(),
            Self::Unknown(..) | Self::Ended => *self = Self::Ended,
        }
    }

    pub fn is_http2(&self) -> bool {
        matches!(self, Self::Http2(_))
    }

    /// The most input that hyper can be holding.
    pub fn input_limit(&self, uploads: usize) -> usize {
        BUFFER + if self.is_http2() { uploads * STREAM_WINDOW as usize } else { 0 }
    }

    /// Ends it, and returns the input after the present request.
    pub fn take_unread(&mut self) -> Vec<u8> {
        match mem::replace(self, Self::Ended) {
            Self::Http1(connection) => connection.into_parts().read_buf.into(),
            _ => Vec::new(),
        }
    }
}
