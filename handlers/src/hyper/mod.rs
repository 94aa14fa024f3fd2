//! An HTTP/1.1 and HTTP/2 server from [hyper](https://docs.rs/hyper), on the loop itself and with no tokio runtime. It
//! needs the feature `hyper`.
//!
//! It serves a hyper service, or a tower service such as an axum router inside hyper-util's `TowerToHyperService`. A
//! route can hand its connection to a handler, as an [`Upgrade`] or a [`ResponseStream`], and can call out with the
//! [`client`].
//!
//! ```no_run
//! use hyper::{Response, service::service_fn};
//! use maypole::EventLoop;
//! use maypole_handlers::hyper::Server;
//! use std::convert::Infallible;
//!
//! # fn main() -> maypole::Result {
//! let hello = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("hello\n"))));
//!
//! let mut event_loop = EventLoop::new()?;
//! let server = event_loop.spawn(Server::new(hello));
//! event_loop.with(&server, |_, cx| cx.listen("127.0.0.1:8080"))??;
//! # Ok(event_loop.run()?) }
//! ```

mod activity;
mod body;
pub mod client;
mod connection;
mod events;
mod io;
mod protocol;
mod response_stream;
mod server;
mod service;
mod shared_frames;
mod sizes;
mod tasks;
mod upgrade;
mod wake;

pub use events::Event;
pub use response_stream::ResponseStream;
pub use server::{Server, ServerMessage};
pub use upgrade::Upgrade;

/// Returns the value for `alpn_protocols` in a rustls server configuration, so that clients use HTTP/2 over TLS.
pub fn alpn_protocols() -> Vec<Vec<u8>> {
    vec![b"h2".to_vec(), b"http/1.1".to_vec()]
}
