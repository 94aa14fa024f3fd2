//! Calls the user's service, and answers in its place if it fails, panics or takes too long.

use super::activity::{Activity, OpenRequest, Share};
use super::body::WatchedBody;
use super::response_stream::ResponseStream;
use super::upgrade::{self, Agreed, Upgrade};
use crate::panic::panic_error;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_LENGTH, COOKIE, DATE, EXPECT, HeaderMap, HeaderValue, UPGRADE, USER_AGENT};
use hyper::service::Service;
use hyper::{Method, Request, Response, StatusCode, Version};
use maypole::{BoxError, Clock, Scope, Sleep};
use std::cell::{Cell, RefCell};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Instant, SystemTime};

/// About what hyper, a router and this server allocate for a request, and for each of its headers.
const REQUEST_MEMORY: usize = 4096;
const HEADER_MEMORY: usize = 160;

/// A short name for the bounds on a service.
pub(super) trait Routes:
    Service<Request<Incoming>, Response = Response<Self::Body>, Error: Into<BoxError>, Future: 'static> + 'static
{
    type Body: Body<Error: Into<BoxError>> + 'static;
}

impl<S, B> Routes for S
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: 'static> + 'static,
    B: Body<Error: Into<BoxError>> + 'static,
{
    type Body = B;
}

/// What a connection shares with its requests.
pub(super) struct Requests {
    pub activity: Rc<Activity>,
    /// Whether the latest request of HTTP/1 has a body.
    pub has_upload: Cell<bool>,
    /// Whether it is of HTTP/1.0, where a body may end with the connection.
    pub is_old: Cell<bool>,
    /// Set by a response that asks for it. hyper never gets that response.
    pub upgrade: RefCell<Option<Agreed>>,
    /// A client of HTTP/2 has been sent to another connection. It repeats there what has no response yet.
    pub is_abandoned: Cell<bool>,
    /// Only in a recorded or simulated loop, where hyper must not read the wall clock.
    pub dates: Option<Dates>,
}

impl Requests {
    /// Returns how to reset a request of HTTP/2 that needs a connection of its own.
    ///
    /// Chromium drops the whole connection at `HTTP_1_1_REQUIRED`: it cuts off other responses, and repeats other
    /// requests. So a request that is not alone is first sent to a new connection.
    fn way_to_http1(&self) -> h2::Reason {
        let Activity { waited_for, open_bodies, unsent, .. } = &*self.activity;
        let is_alone = waited_for.get() + open_bodies.get() + unsent.get() == 0;
        if is_alone { h2::Reason::HTTP_1_1_REQUIRED } else { h2::Reason::REFUSED_STREAM }
    }
}

pub(super) struct Dates {
    clock: Clock,
    start: (Instant, SystemTime),
}

impl Dates {
    pub fn new(cx: &Scope) -> Option<Self> {
        let must_repeat = cx.is_recorded() || cx.is_simulated();
        must_repeat.then(|| Self { clock: cx.clock(), start: (cx.now(), cx.system_time()) })
    }

    fn add_to(&self, headers: &mut HeaderMap) {
        let date = httpdate::fmt_http_date(self.start.1 + (self.clock.now() - self.start.0));
        headers.entry(DATE).or_insert(date.parse().expect("a date is ASCII"));
    }
}

pub(super) struct Guarded<S> {
    pub service: S,
    pub requests: Rc<Requests>,
}

impl<S: Routes> Service<Request<Incoming>> for Guarded<S> {
    type Response = Response<WatchedBody<S::Body>>;
    type Error = h2::Error;
    type Future = Responding<S::Future, S::Body>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let activity = &self.requests.activity;
        activity.note_step();
        let upgrade_head = upgrade::head_of(&request);
        let has_body = !request.body().is_end_stream();
        let open = OpenRequest {
            _upload: has_body.then(|| activity.uploads.share(1)),
            _memory: activity.request_memory.share(memory_of(&request) + size_of::<Self::Future>()),
        };
        let version = request.version();
        let is_http2 = version == Version::HTTP_2;
        let is_head = request.method() == Method::HEAD;
        let is_curl =
            is_http2 && request.headers().get(USER_AGENT).is_some_and(|name| name.as_bytes().starts_with(b"curl/"));
        let expects_continue = has_body && !is_http2 && request.headers().contains_key(EXPECT);
        self.requests.has_upload.set(has_body && !is_http2);
        self.requests.is_old.set(version == Version::HTTP_10);
        if is_http2 {
            join_cookies(request.headers_mut());
        }
        let is_refused = self.requests.is_abandoned.get();
        let call = || {
            let called = catch_unwind(AssertUnwindSafe(|| self.service.call(request)));
            called.inspect_err(|panic| log::error!("{}", panic_error("a route", &**panic))).ok()
        };
        Responding {
            route: if is_refused { None } else { call() },
            stage: if is_refused { Stage::Refused } else { Stage::Routing },
            requests: self.requests.clone(),
            upgrade_head,
            version,
            is_head,
            is_curl,
            expects_continue,
            deadline: None,
            waited_for: (!is_refused).then(|| activity.waited_for.share(1)),
            open: Some(open),
        }
    }
}

/// HTTP/2 lets a client send each cookie in a field of its own, and routes expect one field (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let mut joined = HeaderValue::from_bytes(&cookies.join(&b"; "[..])).expect("its parts are values");
        joined.set_sensitive(headers.get_all(COOKIE).iter().any(HeaderValue::is_sensitive));
        headers.insert(COOKIE, joined);
    }
}

/// With header compression, a few bytes of input can make a large head, and hold it for long.
fn memory_of<B>(request: &Request<B>) -> usize {
    let headers = request.headers().iter().map(|(name, value)| HEADER_MEMORY + name.as_str().len() + value.len());
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    REQUEST_MEMORY + target + headers.sum::<usize>()
}

enum Stage<B: Body> {
    Routing,
    /// Its connection is abandoned.
    Refused,
    /// Its response takes a connection to itself, which HTTP/2 cannot give.
    NeedsHttp1,
    /// The connection is about to leave hyper.
    Upgrading,
    /// A response to an upload, while hyper has one more look at the request's body.
    Held(Box<Response<WatchedBody<B>>>),
}

pin_project_lite::pin_project! {
    pub(super) struct Responding<F, B: Body> {
        // `None` if the request is refused, calling the service has panicked, or the response is held.
        #[pin]
        route: Option<F>,
        stage: Stage<B>,
        requests: Rc<Requests>,
        upgrade_head: Option<Vec<u8>>,
        version: Version,
        is_head: bool,
        is_curl: bool,
        expects_continue: bool,
        deadline: Option<Sleep>,
        waited_for: Option<Share>,
        open: Option<OpenRequest>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B: Body, E: Into<BoxError>> Responding<F, B> {
    /// The error is the status to answer with.
    fn poll_route(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Response<B>, StatusCode>> {
        let this = self.project();
        let Some(route) = this.route.as_pin_mut() else { return Poll::Ready(Err(StatusCode::INTERNAL_SERVER_ERROR)) };
        match catch_unwind(AssertUnwindSafe(|| route.poll(cx))) {
            Ok(Poll::Ready(Ok(response))) => return Poll::Ready(Ok(response)),
            Ok(Poll::Ready(Err(error))) => log::error!("a route failed: {}", error.into()),
            Err(panic) => log::error!("{}", panic_error("a route", &*panic)),
            Ok(Poll::Pending) => {
                let activity = &this.requests.activity;
                ready!(activity.poll_timeout(this.deadline, cx));
                log::info!("a request had no response within {:?}", activity.timeout);
                return Poll::Ready(Err(StatusCode::SERVICE_UNAVAILABLE));
            }
        }
        Poll::Ready(Err(StatusCode::INTERNAL_SERVER_ERROR))
    }
}

impl<F, B, E> Future for Responding<F, B>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Body<Error: Into<BoxError>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<WatchedBody<B>>, h2::Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.as_mut().project();
        match mem::replace(this.stage, Stage::Routing) {
            Stage::Routing => {}
            Stage::Refused => return Poll::Ready(Err(h2::Reason::REFUSED_STREAM.into())),
            Stage::NeedsHttp1 => return Poll::Ready(Err(this.requests.way_to_http1().into())),
            Stage::Held(response) => return Poll::Ready(Ok(*response)),
            Stage::Upgrading => {
                *this.stage = Stage::Upgrading;
                return Poll::Pending;
            }
        }
        let mut outcome = ready!(self.as_mut().poll_route(cx));
        let mut this = self.project();
        let stream = outcome.as_mut().ok().and_then(ResponseStream::take_from).filter(|_| !*this.is_head);
        let mut response = match outcome {
            Err(status) => empty_response(status),
            Ok(mut response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                match (response.extensions_mut().remove::<Upgrade>(), this.upgrade_head.take()) {
                    (Some(upgrade), Some(head)) => {
                        this.requests.upgrade.replace(Some(upgrade.agree(head, response.headers())));
                        *this.stage = Stage::Upgrading;
                        return Poll::Pending;
                    }
                    (Some(_), None) => {
                        let mut refusal = empty_response(StatusCode::UPGRADE_REQUIRED);
                        refusal.headers_mut().insert(UPGRADE, HeaderValue::from_static("websocket"));
                        refusal
                    }
                    (None, _) => {
                        log::error!("a route answered 101 without maypole's `Upgrade`, so nothing could take over");
                        empty_response(StatusCode::INTERNAL_SERVER_ERROR)
                    }
                }
            }
            // curl keeps its connection, and version 7 repeats nothing if a GOAWAY comes too.
            Ok(_) if stream.is_some() && *this.is_curl => {
                return Poll::Ready(Err(h2::Reason::HTTP_1_1_REQUIRED.into()));
            }
            Ok(_) if stream.is_some() && *this.version == Version::HTTP_2 => {
                this.requests.is_abandoned.set(true);
                *this.stage = Stage::NeedsHttp1;
                *this.waited_for = None;
                // The requests that came with it are polled first, since they may be leaving too.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Ok(response) if *this.version == Version::HTTP_2 => without_forbidden_body(response, *this.is_head),
            Ok(response) => response.map(Some),
        };
        if let Some(dates) = &this.requests.dates {
            dates.add_to(response.headers_mut());
        }
        if let Some(stream) = stream {
            *response.version_mut() = *this.version;
            this.requests.upgrade.replace(Some(Agreed::Body(stream, Box::new(response.into_parts().0))));
            *this.stage = Stage::Upgrading;
            return Poll::Pending;
        }
        let activity = &this.requests.activity;
        activity.note_step();
        let mut response = response.map(|body| WatchedBody::new(body, activity.clone(), this.open.take()));
        if !this.requests.has_upload.get() {
            return Poll::Ready(Ok(response));
        }
        // Before it writes the head, hyper must learn what has become of the upload. If that is dropped, the head says
        // that the connection closes. If the response's body waits for it, `100 Continue` goes first.
        this.route.set(None);
        if *this.expects_continue {
            response.body_mut().start(cx);
        }
        *this.stage = Stage::Held(Box::new(response));
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

/// Removes the body of a response that must not have one, such as a reply to `HEAD`. hyper does this only for HTTP/1.
fn without_forbidden_body<B: Body>(mut response: Response<B>, is_head: bool) -> Response<Option<B>> {
    let has_none = matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    if is_head
        && !has_none
        && let Some(len) = response.body().size_hint().exact().filter(|&len| len > 0)
    {
        response.headers_mut().entry(CONTENT_LENGTH).or_insert(len.into());
    }
    response.map(|body| (!is_head && !has_none).then_some(body))
}

fn empty_response<B>(status: StatusCode) -> Response<Option<B>> {
    let mut response = Response::new(None);
    *response.status_mut() = status;
    response
}
