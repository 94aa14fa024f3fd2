//! Handing a connection from a route to a handler, as the body of a response.

use super::connection::client_has_left;
use super::events::Events;
use super::upgrade::SetState;
use hyper::header::{CACHE_CONTROL, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, DATE, HeaderValue, TRANSFER_ENCODING};
use hyper::http::response::Parts;
use hyper::{Response, Version};
use maypole::{Ending, HandlerId, Layer, Link, Result, Scope, StreamId};
use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

const UNAVAILABLE: &str = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// A response whose body is written by a handler on the server's loop.
///
/// The handler receives a stream in [`on_adopt`](maypole::Handler::on_adopt). What it writes there is the body, and a
/// close ends the response and the connection. The stream has the usual backpressure, counts in the memory budget, and
/// can join a [`Broadcast`](crate::Broadcast). It has no input, and the server's timeouts do not apply to it.
///
/// If the handler closes with an error, stops before its close, or gets an EOF, the client sees that the body is cut
/// short. Events just end at a stop. A shutdown takes the body for an endless feed, and does not wait for it: to finish
/// one, keep the handler running in [`on_shutdown`](maypole::Handler::on_shutdown).
///
/// The response takes a connection to itself, so a client of HTTP/2 is told to repeat its request in HTTP/1.1, which
/// browsers and curl do. If it has other requests under way, it is first told to repeat it on a new connection, and
/// they finish on the old one. The route runs again each time, so it should do nothing that cannot be repeated.
///
/// ```
/// use hyper::Response;
/// use maypole::HandlerId;
/// use maypole_handlers::hyper::ResponseStream;
///
/// fn route(news: HandlerId, user: String) -> Response<String> {
///     ResponseStream::events(news).state(user).into_response()
/// }
/// ```
#[derive(Clone)]
#[must_use]
pub struct ResponseStream {
    handler: HandlerId,
    has_events: bool,
    states: Vec<SetState>,
}

impl ResponseStream {
    /// Creates a response whose body `handler` writes. If that has stopped or is restarting, the status is 503.
    pub fn new(handler: HandlerId) -> Self {
        Self { handler, has_events: false, states: Vec::new() }
    }

    /// Like [`new`](Self::new), for Server-Sent Events.
    ///
    /// Each write is the data of one event, whatever lines it has. [`Event`](super::Event) can also give a name and an id.
    pub fn events(handler: HandlerId) -> Self {
        Self { has_events: true, ..Self::new(handler) }
    }

    /// Attaches `state` to the stream as its [state](Scope::state) of type `T`.
    pub fn state<T: Clone + Send + Sync + 'static>(mut self, state: T) -> Self {
        self.states.push(Arc::new(move |cx, stream| cx.set_state(stream, state.clone())));
        self
    }

    /// Converts it into the response for the route to return.
    ///
    /// Headers that are added to the response are sent, except `Content-Length`, `Transfer-Encoding` and `Connection`.
    /// A status other than 200, 201, 202, 203 or 206 cancels the stream.
    pub fn into_response<B: Default>(self) -> Response<B> {
        let mut response = Response::<B>::default();
        if self.has_events {
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
            headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
            // nginx would hold the events back.
            headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        }
        response.extensions_mut().insert(self);
        response
    }

    pub(super) fn take_from<B>(response: &mut Response<B>) -> Option<Self> {
        let has_body = matches!(response.status().as_u16(), 200..=203 | 206);
        let stream = response.extensions_mut().remove().filter(|_| has_body)?;
        // Routers add the length of the empty body that stands in for the stream.
        for name in [CONTENT_LENGTH, TRANSFER_ENCODING, CONNECTION] {
            response.headers_mut().remove(name);
        }
        Some(stream)
    }

    pub(super) fn has_events(&self) -> bool {
        self.has_events
    }

    pub(super) fn carry_out(self, cx: &mut Scope, stream: StreamId, head: &Parts) {
        if let Err(error) = cx.hand_over(stream, self.handler) {
            log::warn!("cannot hand a response over: {error}");
            cx.write(stream, UNAVAILABLE);
            return cx.close(stream);
        }
        let is_chunked = head.version == Version::HTTP_11;
        let ends_with_eof = !is_chunked && !self.has_events;
        // Its client has nothing more to send.
        let _ = cx.configure(stream, |options| options.read_timeout(Duration::MAX).reset_unless_closed(ends_with_eof));
        let mut text = format!("HTTP/1.1 {}\r\nconnection: close\r\n", head.status).into_bytes();
        if is_chunked {
            text.extend(b"transfer-encoding: chunked\r\n");
        }
        if !head.headers.contains_key(DATE) {
            text.extend(format!("date: {}\r\n", httpdate::fmt_http_date(cx.system_time())).bytes());
        }
        for (name, value) in &head.headers {
            text.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        text.extend(b"\r\n");
        cx.write(stream, text);
        let body = ResponseBody { is_chunked };
        if self.has_events {
            cx.add_layer(stream, Events(body))
        } else {
            cx.add_layer(stream, body)
        }
        for set_state in self.states {
            set_state(cx, stream);
        }
    }
}

impl fmt::Debug for ResponseStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseStream").field("handler", &self.handler).finish_non_exhaustive()
    }
}

/// HTTP/1.0 has no chunks, and its body ends with the connection.
pub(super) struct ResponseBody {
    is_chunked: bool,
}

impl Layer for ResponseBody {
    fn name(&self) -> &'static str {
        "an HTTP response"
    }

    fn read(&mut self, _: &mut Link, input: &[u8]) -> Result<usize> {
        Ok(input.len())
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        if !self.is_chunked {
            link.send(data);
        } else if !data.is_empty() {
            link.send(format!("{:x}\r\n", data.len()).as_bytes());
            link.send(data);
            link.send(b"\r\n");
        }
        Ok(())
    }

    fn encoding_key(&self, tag: Option<&dyn Any>, _: &[u8]) -> Option<u64> {
        tag.is_none().then_some(self.is_chunked.into())
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    // The default `on_eof` would close, and so end half a body as if it were whole.
    fn read_eof(&mut self, _: &mut Link, _: &[u8]) -> Result {
        Err(client_has_left().into())
    }

    fn finish(&mut self, link: &mut Link, ending: Ending) -> Result {
        if self.is_chunked && !link.is_cut_short() && ending == Ending::Finished {
            link.send(b"0\r\n\r\n");
        }
        Ok(())
    }
}
