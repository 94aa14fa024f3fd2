//! An HTTP/1.1 and HTTP/2 client on the loop.
//!
//! A [`Pool`] is the handler that has the connections. A [`Client`] makes requests through it, from a route, from a
//! handler's future or from any thread.
//!
//! ```no_run
//! use hyper::{Response, body::Bytes};
//! use maypole::{Context, Error, Handler, Result};
//! use maypole_handlers::hyper::client::{Client, Pool};
//!
//! struct Fetched(Result<Response<Bytes>, Error>);
//! struct Fetcher;
//!
//! impl Handler<Fetched> for Fetcher {
//!     fn on_start(&mut self, cx: &mut Context<Fetched>) -> Result {
//!         let client = Client::new(cx.spawn(Pool::new()).address());
//!         cx.spawn_request(async move { Fetched(client.get("http://127.0.0.1:8080/").await) });
//!         Ok(())
//!     }
//!
//!     fn on_message(&mut self, cx: &mut Context<Fetched>, Fetched(response): Fetched) -> Result {
//!         println!("{}", response?.status());
//!         cx.stop();
//!         Ok(())
//!     }
//! }
//! ```
//!
//! It follows no redirect, uses no proxy, and does not decompress. A request is sent again only if the server cannot
//! have acted on it, or if its method is idempotent and the server asks for HTTP/1.1 or ends a used connection without a
//! response (RFC 9110, section 9.2.2; RFC 9113, section 8.7). A streamed body is never sent twice.

mod body;
mod connection;
mod connections;
mod exchange;
mod origin;
mod pool;
#[cfg_attr(not(feature = "tls"), path = "no_secure.rs")]
mod secure;

pub use body::Body;
pub use pool::{Pool, PoolMessage};

use exchange::{Answer, Order};
use hyper::body::Bytes;
use hyper::{Request, Response};
use maypole::{Address, Error, ErrorKind};
use pool::Event;
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;

/// Makes requests through a [`Pool`]. Dropping a request's future cancels the request.
///
/// A response with any status is `Ok`. A timeout has the kind [`ReplyTimeout`](ErrorKind::ReplyTimeout), and a limit the
/// kind [`Overflow`](ErrorKind::Overflow). An error names the server, and never the path or the query.
#[derive(Debug, Clone)]
pub struct Client(Address<PoolMessage>);

impl Client {
    /// Creates a client of the pool at this address.
    pub fn new(pool: Address<PoolMessage>) -> Self {
        Self(pool)
    }

    /// Fetches `url` with `GET`. It reads the URL as a browser does, so that may have spaces and any letters.
    pub async fn get(&self, url: &str) -> Result<Response<Bytes>, Error> {
        let mut request = Request::new(Body::default());
        *request.uri_mut() = origin::parse(url)?;
        self.fetch(request).await
    }

    /// Sends `request`, whose URI is a whole URL, and returns the response with all its body.
    ///
    /// For a request with headers and no body, write `Request::get(url).header(name, value).body("")`.
    pub async fn fetch(&self, request: Request<impl Into<Body>>) -> Result<Response<Bytes>, Error> {
        self.order(request.map(Into::into), Answer::Whole).await
    }

    /// Like [`fetch`](Self::fetch), but returns with the head. The body has no limit, and comes as fast as it is taken.
    ///
    /// While the memory budget is full, a body that has not been read for a second fails with
    /// [`MemoryLimit`](ErrorKind::MemoryLimit).
    pub async fn stream(&self, request: Request<impl Into<Body>>) -> Result<Response<Body>, Error> {
        self.order(request.map(Into::into), Answer::Streamed).await
    }

    async fn order<T>(
        &self,
        request: Request<Body>,
        answer: fn(oneshot::Sender<Result<T, Error>>) -> Answer,
    ) -> Result<T, Error> {
        let (reply, response) = oneshot::channel();
        self.0.send(PoolMessage(Event::Order(Box::new(Order::new(request, answer(reply))?))))?;
        unconstrained(response).await.map_err(|_| pool_stopped())?
    }
}

fn pool_stopped() -> Error {
    Error::new(ErrorKind::Gone, "the HTTP client's pool has stopped")
}
