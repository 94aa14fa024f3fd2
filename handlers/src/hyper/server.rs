//! The handler: its connections, their idle timeout, and the shutdown.

use super::connection::{Connection, End, Progress, Spares, client_has_left};
use super::service::Routes;
use super::shared_frames::SharedFrames;
use hyper::body::{Body, Incoming};
use hyper::service::Service;
use hyper::{Request, Response};
use maypole::{BoxError, Closed, Context, Error, ErrorKind, Handler, ListenerId, Result, Scope, StreamId, TimerId};
use std::collections::BTreeSet;
use std::fmt;
use std::task::Poll;
use std::time::Duration;

/// How often in its idle timeout a connection is looked at. That spares each request a look at the clock.
const IDLE_CHECKS: u32 = 4;
/// How long a shutdown waits for the first request of a client that has connected.
const FIRST_REQUEST_TIME: Duration = Duration::from_secs(1);
/// How long an idle client of HTTP/2 has to confirm that its connection is closing.
const GOAWAY_TIME: Duration = Duration::from_secs(5);
/// How long a route has to answer after the client's EOF. That may be a half-close, or the client may have gone.
const TIME_AFTER_EOF: Duration = Duration::from_secs(2);

type Factory<S> = Box<dyn FnMut(&mut Scope, StreamId) -> S>;

/// Serves HTTP on every stream that it accepts or is given.
///
/// Routes run on the loop, so they need not be `Send` and must not block. They can await a handler's
/// [reply](maypole::Address::request), a [`Clock`](maypole::Clock) or a channel, but nothing that needs a tokio
/// runtime. If a route fails or panics, the error is logged and the client receives status 500. If the client
/// disconnects, the route's future is dropped. In HTTP/1 it first gets 2 s, since a client that only half-closes looks
/// the same. An EOF behind an upload that the route has not read is seen only once it does.
///
/// During a graceful shutdown, the server finishes the requests in progress and then stops. The handlers that its
/// routes ask keep running until then, unless their `on_shutdown` stops them.
pub struct Server<S> {
    factory: Factory<S>,
    idle_timeout: Duration,
    request_timeout: Duration,
    streams: BTreeSet<StreamId>,
    spares: Spares,
    /// From its first client on.
    frames: Option<SharedFrames>,
}

/// The message type of a [`Server`]. Only the server creates these messages.
#[derive(Debug)]
pub struct ServerMessage(pub(super) Event);

#[derive(Debug)]
pub(super) enum Event {
    Woken(StreamId),
    CheckIdle(StreamId),
    CheckAfterEof(StreamId),
    ShutDown(StreamId),
}

/// A stream's state is `Option<Client>`, which is `None` once hyper has done its part.
struct Client<S: Routes> {
    connection: Connection<S>,
    idle_timer: TimerId,
    checks_without_progress: u32,
    at_idle_check: Progress,
    at_eof_check: Progress,
}

impl<S> Server<S> {
    /// Creates a server that serves each connection with a clone of `service`.
    pub fn new(service: S) -> Self
    where
        S: Clone + 'static,
    {
        Self::per_connection(move |_, _| service.clone())
    }

    /// Creates a server that calls `factory` to make the service for each connection.
    ///
    /// `factory` is called after any handshake, so it can read the [peer's address](Scope::peer_addr) or certificates.
    pub fn per_connection(factory: impl FnMut(&mut Scope, StreamId) -> S + 'static) -> Self {
        Self {
            factory: Box::new(factory),
            idle_timeout: Duration::from_secs(60),
            request_timeout: Duration::from_secs(300),
            streams: BTreeSet::new(),
            spares: Spares::default(),
            frames: None,
        }
    }

    /// Sets how long a connection may be idle before it is closed. Default: 60 s.
    ///
    /// A connection is idle while the client does not begin a request, complete its head, or read any output. Time
    /// spent waiting for a route or a streamed body does not count, nor in HTTP/1 for a rate or the memory budget. The
    /// close can come up to a quarter of the timeout late, and a client of HTTP/2 then has 5 s to confirm it. A request
    /// that crosses that notice is still answered.
    ///
    /// The OS shows a client's reading in large steps, so one that takes only a few KB a second counts as idle.
    #[must_use]
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// Sets how long a route has to begin its response, counted from the request head. Default: 300 s.
    ///
    /// The time includes any upload. On timeout, the route's future is dropped and the client receives status 503. A
    /// streamed body that produces no data for this long also fails. After an early response, the rest of an upload is
    /// discarded for at most this long.
    #[must_use]
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.request_timeout = timeout;
        self
    }
}

fn add<S: Routes>(server: &mut Server<S>, cx: &mut Context<ServerMessage>, stream: StreamId) -> Result {
    server.streams.insert(stream);
    if cx.is_shutting_down() {
        shut_down_every(FIRST_REQUEST_TIME, cx, stream);
    }
    if cx.is_handshaking(stream) || !cx.is_open(stream) {
        return Ok(());
    }
    cx.clear_framing(stream);
    let service = (server.factory)(cx, stream);
    let frames = server.frames.get_or_insert_with(|| SharedFrames::new(cx.charge_memory(0))).clone();
    let connection = Connection::new(cx, stream, service, server.request_timeout, frames);
    let idle_timer = cx.send_every(server.idle_timeout / IDLE_CHECKS, move || ServerMessage(Event::CheckIdle(stream)));
    cx.tie_timer(idle_timer, stream);
    let start = Progress::default();
    let client =
        Client { connection, idle_timer, checks_without_progress: 0, at_idle_check: start, at_eof_check: start };
    cx.set_state(stream, Some(client));
    Ok(())
}

fn shut_down_every(period: Duration, cx: &mut Context<ServerMessage>, stream: StreamId) {
    let timer = cx.send_every(period, move || ServerMessage(Event::ShutDown(stream)));
    cx.tie_timer(timer, stream);
}

/// Runs `step` on the stream's client, and acts on its end.
fn serve<S: Routes>(
    server: &mut Server<S>,
    cx: &mut Scope,
    stream: StreamId,
    step: impl FnOnce(&mut Client<S>, &mut Scope, &mut Spares) -> Poll<End>,
) {
    let end = cx.with_state(stream, |state: &mut Option<Client<S>>, cx| {
        let client = state.as_mut()?;
        let Poll::Ready(end) = step(client, cx, &mut server.spares) else { return None };
        cx.cancel_timer(client.idle_timer);
        *state = None;
        Some(end)
    });
    let Some(end) = end.flatten() else { return };
    cx.set_buffered(stream, 0);
    match end {
        End::Closed => cx.close(stream),
        End::Failed(error) => cx.close_with_error(stream, error),
        End::Broken(error) => {
            cx.close_with_error(stream, error);
            cx.abort(stream);
        }
        End::Upgraded(upgrade, unread) => {
            cx.resume(stream);
            upgrade.carry_out(cx, stream, unread);
            forget(server, cx, stream);
        }
    }
}

fn poll<S: Routes>(client: &mut Client<S>, cx: &mut Scope, spares: &mut Spares) -> Poll<End> {
    client.connection.poll(cx, spares)
}

fn check_idle<S: Routes>(
    client: &mut Client<S>,
    cx: &mut Scope,
    spares: &mut Spares,
    timeout: Duration,
    has_timed_out: &mut bool,
) -> Poll<End> {
    let has_progress = client.at_idle_check.advance_to(client.connection.progress(cx));
    if has_progress || client.connection.is_busy() || client.connection.is_held_back(cx) {
        client.checks_without_progress = 0;
        return Poll::Pending;
    }
    client.checks_without_progress += 1;
    if client.checks_without_progress < IDLE_CHECKS {
        return Poll::Pending;
    }
    if client.connection.has_unfinished_response() {
        let problem = format_args!("HTTP: the client took none of its response for {timeout:?}");
        return Poll::Ready(End::Broken(Error::new(ErrorKind::IdleTimeout, problem)));
    }
    // `Event::ShutDown` takes it from here.
    if client.connection.is_shutting_down() {
        return Poll::Pending;
    }
    let error = Error::new(ErrorKind::IdleTimeout, format_args!("HTTP: no request for {timeout:?}"));
    let polled = client.connection.time_out(cx, spares, error);
    *has_timed_out = polled.is_pending();
    polled
}

fn check_after_eof<S: Routes>(client: &mut Client<S>, cx: &mut Scope, _: &mut Spares) -> Poll<End> {
    let has_progress = client.at_eof_check.advance_to(client.connection.progress(cx));
    if !has_progress && client.connection.is_busy() {
        return Poll::Ready(End::Failed(client_has_left()));
    }
    Poll::Pending
}

fn forget<S>(server: &mut Server<S>, cx: &mut Scope, stream: StreamId) {
    server.streams.remove(&stream);
    if cx.is_shutting_down() && server.streams.is_empty() {
        cx.stop();
    }
}

impl<S, B> Handler<ServerMessage> for Server<S>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: 'static> + 'static,
    B: Body<Error: Into<BoxError>> + 'static,
{
    fn on_accept(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, _: ListenerId) -> Result {
        add(self, cx, stream)
    }

    fn on_adopt(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId) -> Result {
        add(self, cx, stream)
    }

    fn on_handshake(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId) -> Result {
        add(self, cx, stream)
    }

    fn on_read(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, data: &[u8]) -> Result {
        serve(self, cx, stream, |client, cx, spares| {
            client.connection.add_input(data, spares);
            poll(client, cx, spares)
        });
        Ok(())
    }

    fn on_eof(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId) -> Result {
        serve(self, cx, stream, |client, cx, spares| {
            client.connection.end_input();
            let polled = poll(client, cx, spares);
            // The checks that follow count from here.
            client.at_eof_check = client.connection.progress(cx);
            polled
        });
        if cx.is_open(stream) {
            let timer = cx.send_every(TIME_AFTER_EOF, move || ServerMessage(Event::CheckAfterEof(stream)));
            cx.tie_timer(timer, stream);
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context<ServerMessage>, stream: StreamId, closed: Closed) -> Result {
        cx.log_close(stream, &closed);
        // The server is stopping, and the loop would end half a response as if it were whole.
        if let Some(Some(client)) = cx.state::<Option<Client<S>>>(stream)
            && client.connection.has_unfinished_response()
        {
            cx.abort(stream);
        }
        forget(self, cx, stream);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<ServerMessage>, ServerMessage(event): ServerMessage) -> Result {
        match event {
            Event::Woken(stream) => serve(self, cx, stream, poll),
            Event::CheckIdle(stream) => {
                let timeout = self.idle_timeout;
                let mut has_timed_out = false;
                serve(self, cx, stream, |client, cx, spares| {
                    check_idle(client, cx, spares, timeout, &mut has_timed_out)
                });
                if has_timed_out {
                    shut_down_every(GOAWAY_TIME, cx, stream);
                }
            }
            Event::CheckAfterEof(stream) => serve(self, cx, stream, check_after_eof),
            Event::ShutDown(stream) if self.streams.contains(&stream) && cx.is_handshaking(stream) => cx.close(stream),
            Event::ShutDown(stream) => {
                serve(self, cx, stream, |client, cx, spares| client.connection.shut_down(cx, spares))
            }
        }
        Ok(())
    }

    fn on_shutdown(&mut self, cx: &mut Context<ServerMessage>) -> Result {
        if self.streams.is_empty() {
            cx.stop();
        }
        for stream in self.streams.clone() {
            shut_down_every(FIRST_REQUEST_TIME, cx, stream);
            serve(self, cx, stream, poll);
        }
        Ok(())
    }

    // Each connection has about one wake-up waiting, and none may be refused.
    fn mailbox_limit(&self) -> usize {
        usize::MAX
    }
}

impl<S> fmt::Debug for Server<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("connections", &self.streams.len()).finish_non_exhaustive()
    }
}
