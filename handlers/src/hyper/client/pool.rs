//! The handler: it starts each request's task, and opens the connections that those ask for.

use super::connection;
use super::connections::{Connections, Dial};
use super::exchange::Order;
use super::pool_stopped;
use super::secure::Secure;
use crate::hyper::shared_frames::SharedFrames;
use crate::panic::panic_error;
use futures_util::FutureExt;
use maypole::{CloseReason, Closed, Context, Error, ErrorKind, Handler, Result};
use maypole::{StreamId, StreamOptions, TimerId};
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, mem};
use tokio::task::coop::unconstrained;

/// How often in the idle timeout the connections are looked at.
const IDLE_CHECKS: u32 = 4;
/// Short, because no request is waiting for what a closing connection has left to send.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub timeout: Duration,
    pub body: usize,
    pub is_plain_http2: bool,
}

/// The connections of one or more [`Client`](super::Client)s. It does not keep its loop alive.
///
/// It keeps at most 256 connections open for later requests. HTTPS needs the feature `tls-config`, or `tls` and a
/// configuration, and uses HTTP/2 if the server offers it.
#[must_use]
pub struct Pool {
    limits: Limits,
    most_connections: usize,
    most_requests: usize,
    idle_timeout: Duration,
    pub(super) secure: Secure,
    connections: Option<Rc<Connections>>,
    requests: usize,
    has_timer: bool,
}

/// The message type of a [`Pool`]. Only its clients create these messages.
pub struct PoolMessage(pub(super) Event);

pub(super) enum Event {
    Order(Box<Order>),
    Connect(Dial),
    RequestEnded,
    Nothing,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            limits: Limits { timeout: Duration::from_secs(30), body: 8 << 20, is_plain_http2: false },
            most_connections: 32,
            most_requests: 4096,
            idle_timeout: Duration::from_secs(30),
            secure: Secure::default(),
            connections: None,
            requests: 0,
            has_timer: false,
        }
    }
}

impl Pool {
    /// Creates a pool with the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how long a request may take, with its wait for a connection and its upload. Default: 30 s.
    ///
    /// A [streamed](super::Client::stream) response has this long for its head, and again for each part of its body.
    /// So has the rest of an upload that is answered early. A connection that has answered nothing for this long gets
    /// no more requests.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// Sets the largest body of a response that is not streamed. Default: 8 MiB.
    pub fn body_limit(mut self, bytes: usize) -> Self {
        self.limits.body = bytes;
        self
    }

    /// Sets how many connections of HTTP/1.1 one server gets. Further requests wait in their order. Default: 32.
    ///
    /// A [streamed](super::Client::stream) response counts only until its head has come. HTTP/2 opens a connection for
    /// each 100 requests under way. If the process has no descriptor for a new connection, the request waits up to 5 s
    /// for one, or for a connection that is free.
    pub fn connection_limit(mut self, connections: usize) -> Self {
        self.most_connections = connections.clamp(1, 1 << 20);
        self
    }

    /// Sets how many requests may be under way or waiting. Further ones fail at once. Default: 4,096.
    pub fn request_limit(mut self, requests: usize) -> Self {
        self.most_requests = requests;
        self
    }

    /// Sets how long a connection stays open unused. The close can come a quarter of this late. Default: 30 s.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// Sets whether to speak HTTP/2 for `http://` URLs, whose servers must be known to take it. Default: no.
    pub fn plain_http2(mut self, is_used: bool) -> Self {
        self.limits.is_plain_http2 = is_used;
        self
    }

    fn connections(&mut self, cx: &Context<PoolMessage>) -> Rc<Connections> {
        let new = || {
            let uploads = SharedFrames::new(cx.charge_memory(0));
            Rc::new(Connections::new(cx.clock(), uploads, cx.address(), self.most_connections, self.limits.timeout))
        };
        self.connections.get_or_insert_with(new).clone()
    }

    fn start(&mut self, cx: &mut Context<PoolMessage>, order: Box<Order>) {
        if self.requests >= self.most_requests {
            let problem = format_args!("the HTTP client has its limit of {} requests under way", self.most_requests);
            return order.refuse(Error::new(ErrorKind::Overflow, problem));
        }
        self.requests += 1;
        let connections = self.connections(cx);
        let limits = self.limits;
        let memory = cx.charge_memory(0);
        let is_streamed = order.is_streamed();
        let work = guard(async move { order.carry_out(&connections, limits, memory).await }, Event::RequestEnded);
        // A streamed response may never end.
        if is_streamed {
            cx.spawn_future(work)
        } else {
            cx.spawn_request(work)
        };
    }

    fn connect(&mut self, cx: &mut Context<PoolMessage>, dial: Dial) {
        let Some((options, dial)) = self.secure.prepare(cx, dial) else { return };
        let timeout = self.limits.timeout;
        let stream = StreamOptions::new().handshake_timeout(timeout).flush_timeout(FLUSH_TIMEOUT);
        let stream = cx.connect_with(dial.origin.place(), &options.timeout(timeout).stream(stream));
        cx.set_state(stream, dial);
    }

    fn set_timer(&mut self, cx: &mut Context<PoolMessage>) {
        if !mem::replace(&mut self.has_timer, true) {
            cx.set_timer(self.idle_timeout / IDLE_CHECKS);
        }
    }
}

/// A streamed body is the user's code, and its panic is to cost only its connection.
fn guard(work: impl Future<Output = ()>, end: Event) -> impl Future<Output = PoolMessage> {
    AssertUnwindSafe(unconstrained(work)).catch_unwind().map(|result| {
        if let Err(panic) = result {
            log::error!("{}", panic_error("the body of a request", &*panic));
        }
        PoolMessage(end)
    })
}

impl Handler<PoolMessage> for Pool {
    fn on_start(&mut self, cx: &mut Context<PoolMessage>) -> Result {
        cx.run_in_background();
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<PoolMessage>, PoolMessage(event): PoolMessage) -> Result {
        match event {
            Event::Order(order) => self.start(cx, order),
            Event::Connect(dial) => self.connect(cx, dial),
            Event::RequestEnded => {
                self.requests -= 1;
                self.connections(cx).forget_servers();
                self.set_timer(cx);
            }
            Event::Nothing => {}
        }
        Ok(())
    }

    fn on_connect(&mut self, cx: &mut Context<PoolMessage>, stream: StreamId) -> Result {
        if cx.is_handshaking(stream) { Ok(()) } else { self.on_handshake(cx, stream) }
    }

    fn on_handshake(&mut self, cx: &mut Context<PoolMessage>, stream: StreamId) -> Result {
        // If it has failed already, `on_close` is about to say why.
        let Ok(io) = cx.async_stream(stream) else { return Ok(()) };
        let dial: Dial = cx.take_state(stream).ok_or("a connection that nobody has asked for")?;
        let is_http2 =
            Secure::has_agreed_on_http2(cx, stream).unwrap_or(self.limits.is_plain_http2 && !dial.origin.needs_http1);
        let connections = self.connections(cx);
        let opened = move |sender| match sender {
            Ok(sender) => connections.on_opened(dial, sender),
            Err(error) => dial.fail(Error::new(ErrorKind::Protocol, "HTTP").caused_by(error)),
        };
        cx.spawn_future(guard(connection::run(io, is_http2, cx.clock(), opened), Event::Nothing));
        self.set_timer(cx);
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context<PoolMessage>, stream: StreamId, closed: Closed) -> Result {
        if let Some(dial) = cx.take_state::<Dial>(stream) {
            dial.fail(match closed.reason {
                CloseReason::Failed(error) => error,
                CloseReason::OwnerStopped => pool_stopped(),
                _ => Error::new(ErrorKind::Truncated, "the server has closed the connection"),
            });
        }
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context<PoolMessage>, _: TimerId) -> Result {
        self.has_timer = false;
        if self.connections(cx).close_idle(self.idle_timeout) {
            self.set_timer(cx);
        }
        Ok(())
    }

    // Stays, since the handlers that are finishing their work may need it.
    fn on_shutdown(&mut self, _: &mut Context<PoolMessage>) -> Result {
        Ok(())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("requests", &self.requests).finish_non_exhaustive()
    }
}

impl fmt::Debug for PoolMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolMessage").finish_non_exhaustive()
    }
}
