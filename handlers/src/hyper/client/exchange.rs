//! One request, from its wait for a connection to the end of its response.

use super::body::{Body, Piece};
use super::connection::Sender;
use super::connections::{Connections, Lease};
use super::origin::{self, Origin};
use super::pool::Limits;
use futures_util::future::{Either, select};
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::header::{CONTENT_LENGTH, HOST, HeaderValue, TRANSFER_ENCODING};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, Uri, Version};
use maypole::{Error, ErrorKind, MemoryCharge};
use std::error::Error as _;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::time::Duration;
use std::{io, iter, mem};
use tokio::sync::{mpsc, oneshot, watch};

/// How often one request is sent at most, besides one more try in HTTP/1.1 if HTTP/2 refuses it.
const MOST_TRIES: usize = 3;
/// A body up to this size is collected however full the memory budget is.
const SMALL_BODY: usize = 16 * 1024;
/// The reader of a streamed body is stuck once it has taken nothing for this long.
const STUCK_TIME: Duration = Duration::from_secs(1);

pub(super) type Reply<T> = oneshot::Sender<Result<T, Error>>;

pub(super) enum Answer {
    Whole(Reply<Response<Bytes>>),
    Streamed(Reply<Response<Body>>),
}

pub(super) struct Order {
    origin: Origin,
    request: Request<Body>,
    answer: Answer,
}

impl Order {
    pub fn new(mut request: Request<Body>, answer: Answer) -> Result<Self, Error> {
        // A route may pass on a request that came in another version.
        *request.version_mut() = Version::HTTP_11;
        let origin = Origin::of(request.uri())?;
        origin::make_sendable(request.uri_mut())?;
        Ok(Self { origin, request, answer })
    }

    pub fn is_streamed(&self) -> bool {
        matches!(self.answer, Answer::Streamed(_))
    }

    pub fn refuse(self, error: Error) {
        match self.answer {
            Answer::Whole(reply) => _ = reply.send(Err(error)),
            Answer::Streamed(reply) => _ = reply.send(Err(error)),
        }
    }

    pub async fn carry_out(self, connections: &Connections, limits: Limits, memory: MemoryCharge) {
        let mut exchange = Exchange { connections, limits, origin: self.origin, memory, lease: None, upload: None };
        let is_whole = match self.answer {
            Answer::Whole(reply) => exchange.fetch(self.request, reply).await,
            Answer::Streamed(reply) => exchange.stream(self.request, reply).await,
        };
        exchange.finish(is_whole.is_some()).await;
    }
}

/// `None` if `ended` comes first.
async fn unless<T>(ended: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(ended)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

impl Limits {
    async fn in_time<T>(self, connections: &Connections, work: impl Future<Output = T>) -> Result<T, Error> {
        let output = unless(connections.clock.sleep(self.timeout), work).await;
        output.ok_or_else(|| Error::new(ErrorKind::ReplyTimeout, format_args!("timed out after {:?}", self.timeout)))
    }
}

struct Exchange<'a> {
    connections: &'a Connections,
    limits: Limits,
    origin: Origin,
    memory: MemoryCharge,
    lease: Option<Lease>,
    upload: Option<Upload>,
}

/// The body of the request, once hyper has it.
struct Upload {
    progress: watch::Receiver<()>,
    /// What it counts in the memory budget.
    size: usize,
}

/// `fetch` and `stream` return `Some` if all of the response has come.
impl Exchange<'_> {
    async fn fetch(&mut self, request: Request<Body>, mut reply: Reply<Response<Bytes>>) -> Option<()> {
        let (limits, connections) = (self.limits, self.connections);
        let work = async {
            let (head, body) = self.send(request).await?.into_parts();
            Ok(Response::from_parts(head, self.collect(body).await?))
        };
        let result = unless(reply.closed(), limits.in_time(connections, work)).await?.flatten();
        let is_whole = result.is_ok();
        let _ = reply.send(result.map_err(|error| self.note_failure(error)));
        is_whole.then_some(())
    }

    async fn stream(&mut self, request: Request<Body>, mut reply: Reply<Response<Body>>) -> Option<()> {
        let (limits, connections) = (self.limits, self.connections);
        let (head, mut body) =
            match unless(reply.closed(), limits.in_time(connections, self.send(request))).await?.flatten() {
                Ok(response) => response.into_parts(),
                Err(error) => {
                    let _ = reply.send(Err(self.note_failure(error)));
                    return None;
                }
            };
        // Its reader sets its pace, and must not keep other requests waiting.
        let lease = self.lease.as_mut()?;
        lease.permit = None;
        let window = lease.sender.window();
        let (pieces, receiver) = mpsc::channel(1);
        reply.send(Ok(Response::from_parts(head, Body::received(receiver)))).ok()?;
        loop {
            let piece = unless(pieces.closed(), limits.in_time(connections, next_piece(&mut body))).await?;
            let piece = piece.unwrap_or_else(|timeout| Some(Err(timeout)));
            let piece = piece.map(|frame| frame.map_err(|error| self.note_failure(error)));
            let is_last = !matches!(piece, Some(Ok(_)));
            let is_end = piece.is_none();
            if let Err(error) = self.wait_for_reader(&pieces, window).await {
                drop((body, piece, self.lease.take()));
                let _ = pieces.send(Some(Err(self.note_failure(error)))).await;
                return None;
            }
            if pieces.send(piece).await.is_err() || is_last {
                return is_end.then_some(());
            }
        }
    }

    /// An upload may still be under way. It keeps its connection while it moves, and only the end of that can stop it.
    async fn finish(mut self, is_whole: bool) {
        let Self { connections, limits, .. } = self;
        let Some(lease) = self.lease.take().filter(|lease| is_whole || !lease.sender.is_http1()) else { return };
        if let Some(Upload { mut progress, size }) = self.upload {
            self.memory.resize(size);
            loop {
                match limits.in_time(connections, progress.changed()).await {
                    Ok(Ok(())) => {}
                    Ok(Err(_ended)) => break,
                    Err(_timeout) => return connections.distrust(&self.origin),
                }
            }
        }
        let _ = limits.in_time(connections, connections.give_back(&self.origin, lease)).await;
    }

    /// While the reader is behind, the server fills hyper's buffer. At a full budget, a stuck reader loses that.
    async fn wait_for_reader(&mut self, pieces: &mpsc::Sender<Piece>, window: usize) -> Result<(), Error> {
        let mut result = Ok(());
        while pieces.capacity() == 0 && !pieces.is_closed() && result.is_ok() {
            self.memory.resize(window);
            let is_stuck = unless(self.connections.clock.sleep(STUCK_TIME), pieces.reserve()).await.is_none();
            if is_stuck && self.memory.is_over_budget() {
                result = Err(Error::new(
                    ErrorKind::MemoryLimit,
                    "the memory budget is full, and its body is not being read",
                ));
            }
        }
        self.memory.resize(0);
        result
    }

    fn note_failure(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::ReplyTimeout {
            self.connections.distrust(&self.origin);
        }
        Error::new(error.kind(), format_args!("a request to {} failed", self.origin)).caused_by(error)
    }

    async fn collect(&mut self, mut body: Incoming) -> Result<Bytes, Error> {
        let limit = self.limits.body;
        let mut whole = Vec::new();
        // A 304 may state the length of a body that it does not have.
        while body.is_end_stream() || body.size_hint().lower() <= (limit - whole.len()) as u64 {
            let Some(frame) = next_piece(&mut body).await else { return Ok(whole.into()) };
            let data = frame?.into_data().unwrap_or_default();
            if data.len() > limit - whole.len() {
                break;
            }
            whole.extend_from_slice(&data);
            self.memory.resize(whole.capacity());
            if whole.len() > SMALL_BODY && self.memory.is_over_budget() {
                return Err(Error::new(ErrorKind::MemoryLimit, "the memory budget has no room for the body"));
            }
        }
        Err(Error::new(ErrorKind::Overflow, format_args!("the body is over the limit of {limit} bytes")))
    }

    async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Incoming>, Error> {
        let upload = request.body().bytes();
        let sending = upload.and_then(|bytes| self.connections.uploads.begin(bytes));
        let is_counted = sending.as_ref().is_none_or(|sending| sending.is_first);
        let size = upload.filter(|_| is_counted).map_or(0, Bytes::len);
        self.memory.resize(size);
        let url = request.uri().clone();
        let host = request.headers().get(HOST).cloned();
        let mut tries = 0;
        loop {
            tries += 1;
            self.lease = None;
            let may_be_http2 = self.origin.is_secure || self.limits.is_plain_http2;
            let lease = self.lease.insert(self.connections.lease(&self.origin, may_be_http2).await?);
            let is_idempotent = request.method().is_idempotent();
            let is_http2 = !lease.sender.is_http1();
            let copy = (lease.is_reused && is_idempotent || is_http2).then(|| copy_of(&request)).flatten();
            let body = request.body_mut();
            self.upload = (!body.is_end_stream()).then(|| Upload { progress: body.watch(), size });
            let sent = match &mut lease.sender {
                Sender::Http1 { sender, .. } => sender.try_send_request(in_http1(request, &self.origin)).await,
                Sender::Http2(sender, _) => sender.try_send_request(in_http2(request)).await,
            };
            let mut failure = match sent {
                Ok(response) => {
                    self.connections.note_answer(&lease.sender);
                    return Ok(response);
                }
                Err(failure) => failure,
            };
            let unsent = failure.take_message();
            let error = failure.into_error();
            let has_ended = has_connection_ended(&error);
            if has_ended {
                self.connections.distrust(&self.origin);
            }
            let needs_http1 = cause(&error).and_then(h2::Error::reason) == Some(h2::Reason::HTTP_1_1_REQUIRED);
            let is_refused = was_refused(&error);
            // A server may refuse it for as long as it shares its connection, which in HTTP/1 it does not.
            let has_extra_try =
                tries == MOST_TRIES && is_idempotent && (needs_http1 || is_refused && self.origin.is_secure);
            self.origin.needs_http1 |= needs_http1 || has_extra_try;
            let is_safe = is_refused || is_idempotent && (needs_http1 || has_ended && lease.is_reused);
            let may_try = tries < MOST_TRIES || has_extra_try;
            request = unsent.or(copy.filter(|_| is_safe)).filter(|_| may_try).ok_or_else(|| explain(error))?;
            *request.uri_mut() = url.clone();
            request.headers_mut().remove(HOST);
            request.headers_mut().extend(host.clone().map(|host| (HOST, host)));
        }
    }
}

async fn next_piece(body: &mut Incoming) -> Piece {
    poll_fn(|cx| Pin::new(&mut *body).poll_frame(cx)).await.map(|frame| frame.map_err(explain))
}

/// `None` if its body is streamed.
fn copy_of(request: &Request<Body>) -> Option<Request<Body>> {
    let mut copy = Request::new(request.body().bytes()?.clone().into());
    copy.method_mut().clone_from(request.method());
    copy.headers_mut().clone_from(request.headers());
    copy.extensions_mut().clone_from(request.extensions());
    Some(copy)
}

fn in_http1(mut request: Request<Body>, origin: &Origin) -> Request<Body> {
    let host = || HeaderValue::from_str(origin.authority.as_str()).expect("an authority is visible ASCII");
    request.headers_mut().entry(HOST).or_insert_with(host);
    // Many servers refuse these without a length.
    if matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH) && request.body().is_end_stream() {
        request.headers_mut().entry(CONTENT_LENGTH).or_insert(0.into());
    }
    // Otherwise hyper would drop the body of a `GET`.
    if request.body().size_hint().exact().is_none() && !request.headers().contains_key(CONTENT_LENGTH) {
        request.headers_mut().entry(TRANSFER_ENCODING).or_insert(HeaderValue::from_static("chunked"));
    }
    let target = mem::take(request.uri_mut()).into_parts().path_and_query;
    *request.uri_mut() = target.map(Uri::from).unwrap_or_default();
    request
}

/// There the URL names the host, and a `Host` header must not differ from it.
fn in_http2(mut request: Request<Body>) -> Request<Body> {
    if let Some(host) = request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()) {
        request.headers_mut().remove(HOST);
        let mut url = mem::take(request.uri_mut()).into_parts();
        url.authority = Some(host);
        *request.uri_mut() = Uri::from_parts(url).expect("only its host has changed");
    }
    request
}

fn cause<E: std::error::Error + 'static>(error: &hyper::Error) -> Option<&E> {
    iter::successors(error.source(), |&cause| cause.source()).find_map(|cause| cause.downcast_ref())
}

/// The server has said that it did nothing with the request.
fn was_refused(error: &hyper::Error) -> bool {
    let is_refusal = |error: &h2::Error| error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM);
    !error.is_user() && cause(error).is_some_and(|error: &h2::Error| error.is_remote() && is_refusal(error))
}

fn has_connection_ended(error: &hyper::Error) -> bool {
    let in_http2 = cause(error).is_some_and(|error: &h2::Error| error.is_io() || error.is_go_away());
    let in_any = error.is_incomplete_message() || error.is_canceled() || cause::<io::Error>(error).is_some();
    !error.is_user() && (in_http2 || in_any)
}

fn explain(error: hyper::Error) -> Error {
    let kind = match cause::<io::Error>(&error).map(io::Error::kind) {
        _ if error.is_user() => ErrorKind::Custom,
        _ if error.is_parse_too_large() => ErrorKind::Overflow,
        Some(io::ErrorKind::UnexpectedEof) => ErrorKind::Truncated,
        Some(kind) => ErrorKind::Io(kind),
        None if has_connection_ended(&error) => ErrorKind::Truncated,
        None => ErrorKind::Protocol,
    };
    Error::new(kind, "HTTP").caused_by(error)
}
