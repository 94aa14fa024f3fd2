//! Handing a connection from a route to a handler, as a WebSocket.

use super::response_stream::ResponseStream;
use crate::websocket::{self, Options, WebSocket};
use hyper::header::{CONTENT_LENGTH, HeaderMap, UPGRADE};
use hyper::http::response::Parts;
use hyper::{Request, Response, StatusCode, Version};
use maypole::{HandlerId, Layer, Link, Result, Scope, StreamId};
use std::fmt;
use std::sync::Arc;

/// The status code for a handler that is not there to take the connection.
const TRY_AGAIN_LATER: u16 = 1013;

pub(super) type SetState = Arc<dyn Fn(&mut Scope, StreamId) + Send + Sync>;

/// A response that upgrades the connection to a [`WebSocket`] and hands it over to a handler on the server's loop.
///
/// The handler receives the connection in [`on_adopt`](maypole::Handler::on_adopt), and then each message in `on_read`.
///
/// The request must pass the checks of [`WebSocket::server`], including the `Origin` check. Otherwise the client
/// receives an HTTP error, and the handler is not called. The request must use HTTP/1.1, which browsers choose
/// automatically for WebSockets.
///
/// ```
/// use hyper::Response;
/// use maypole::HandlerId;
/// use maypole_handlers::hyper::Upgrade;
/// use maypole_handlers::websocket::Options;
///
/// fn route(chat: HandlerId, user: String) -> Response<String> {
///     Upgrade::new(chat, Options::new()).state(user).into_response()
/// }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Upgrade {
    handler: HandlerId,
    options: Options,
    states: Vec<SetState>,
}

impl Upgrade {
    /// Creates an upgrade that hands the connection over to `handler`.
    ///
    /// If `handler` has stopped or is restarting, the WebSocket is closed with the status code 1013.
    pub fn new(handler: HandlerId, options: Options) -> Self {
        Self { handler, options, states: Vec::new() }
    }

    /// Attaches `state` to the stream as its [state](Scope::state) of type `T`, for example to tell the handler who the
    /// user is.
    pub fn state<T: Clone + Send + Sync + 'static>(mut self, state: T) -> Self {
        self.states.push(Arc::new(move |cx, stream| cx.set_state(stream, state.clone())));
        self
    }

    /// Converts the upgrade into the response for the route to return.
    ///
    /// Headers that the route or a middleware adds to the response are sent. Changing the status cancels the upgrade.
    pub fn into_response<B: Default>(self) -> Response<B> {
        let mut response = Response::default();
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        response.extensions_mut().insert(self);
        response
    }

    pub(super) fn agree(mut self, head: Vec<u8>, headers: &HeaderMap) -> Agreed {
        // Routers add a length to every response, and this one may have none.
        for (name, value) in headers.iter().filter(|(name, _)| *name != CONTENT_LENGTH) {
            self.options = self.options.header_of_bytes(name.to_string(), value.as_bytes().into());
        }
        Agreed::WebSocket(self, head)
    }
}

impl fmt::Debug for Upgrade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upgrade").field("handler", &self.handler).finish_non_exhaustive()
    }
}

/// The head of a request that asks for an upgrade, written out again for the WebSocket layer to check.
pub(super) fn head_of<B>(request: &Request<B>) -> Option<Vec<u8>> {
    if request.version() != Version::HTTP_11 || !request.headers().contains_key(UPGRADE) {
        return None;
    }
    let mut head = format!("{} {} HTTP/1.1\r\n", request.method(), request.uri()).into_bytes();
    for (name, value) in request.headers() {
        head.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    Some(head)
}

/// What a route has agreed to hand its connection over as.
pub(super) enum Agreed {
    /// With the request's head.
    WebSocket(Upgrade, Vec<u8>),
    /// With the response's.
    Body(ResponseStream, Box<Parts>),
}

impl Agreed {
    /// Whether it lasts until the client's EOF.
    pub fn awaits_eof(&self) -> bool {
        match self {
            Self::WebSocket(..) => true,
            Self::Body(body, _) => body.has_events(),
        }
    }

    /// `unread` is what the client has sent after its request.
    pub fn carry_out(self, cx: &mut Scope, stream: StreamId, unread: Vec<u8>) {
        match self {
            Self::WebSocket(upgrade, head) => upgrade.carry_out(cx, stream, &head, unread),
            Self::Body(body, head) => body.carry_out(cx, stream, &head),
        }
    }
}

impl Upgrade {
    fn carry_out(self, cx: &mut Scope, stream: StreamId, head: &[u8], unread: Vec<u8>) {
        let Self { handler, options, states } = self;
        if !unread.is_empty() {
            cx.add_layer(stream, Unread(unread));
        }
        cx.add_layer(stream, WebSocket::upgrade(head, options));
        if !cx.is_open(stream) {
            return;
        }
        for set_state in states {
            set_state(cx, stream);
        }
        if let Err(error) = cx.hand_over(stream, handler) {
            log::warn!("cannot hand a WebSocket over: {error}");
            websocket::close(cx, stream, TRY_AGAIN_LATER, "");
        }
    }
}

/// Puts input back in front of the stream's.
struct Unread(Vec<u8>);

impl Layer for Unread {
    fn start(&mut self, link: &mut Link) -> Result {
        link.deliver(&std::mem::take(&mut self.0));
        link.remove_layer();
        Ok(())
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        link.deliver(input);
        Ok(input.len())
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        link.send(data);
        Ok(())
    }
}
