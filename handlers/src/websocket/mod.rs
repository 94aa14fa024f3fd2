//! WebSocket as a stream layer. It needs the feature `websocket`, and for compression `websocket-deflate`.
//!
//! Each incoming message is one call to `on_read`. Each write sends one message. For `wss`, add this layer on top of a
//! TLS layer.
//!
//! ```
//! use maypole::{Context, Handler, ListenOptions, Result, StreamId};
//! use maypole_handlers::websocket::{self, Options, WebSocket};
//!
//! struct Echo;
//!
//! impl Handler for Echo {
//!     fn on_start(&mut self, cx: &mut Context) -> Result {
//!         cx.listen_with("127.0.0.1:7000", &ListenOptions::new().layer(|| WebSocket::server(Options::new())))?;
//!         Ok(())
//!     }
//!
//!     fn on_read(&mut self, cx: &mut Context, stream: StreamId, message: &[u8]) -> Result {
//!         let kind = cx.layer::<WebSocket>(stream).ok_or("no WebSocket")?.kind();
//!         websocket::send(cx, stream, kind, message);
//!         Ok(())
//!     }
//! }
//! ```

mod close;
mod deflate;
mod frame;
mod handshake;
mod layer;
mod message;
mod options;
mod origin;
mod session;
mod terms;
mod view;

#[cfg(feature = "websocket-deflate")]
pub use deflate::Compression;
pub use layer::WebSocket;
pub use options::Options;

use maypole::{Scope, StreamId};

const LONGEST_REASON: usize = 123;

/// The type of a WebSocket message: text or binary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
pub enum Kind {
    /// UTF-8 text.
    ///
    /// Writing invalid UTF-8 as text closes the stream with an error. That includes a partial character, which a proxy
    /// or `write_from` may write.
    Text,
    /// Any bytes.
    Binary,
}

/// The tag of a write that is no message. Its data is empty, so that no other layer can pass it on as one.
#[derive(Clone, Copy)]
enum Control {
    Ping,
    Close { code: u16, reason: [u8; LONGEST_REASON], len: usize },
}

/// Writes one message of the given kind. A plain write uses [the kind set in the options](Options::kind).
pub fn send(cx: &mut Scope, stream: StreamId, kind: Kind, message: impl AsRef<[u8]>) {
    cx.write_tagged(stream, kind, message);
}

/// Sends a ping, after any data already written. [`WebSocket::awaits_pong`] returns `true` while the ping is
/// unanswered.
///
/// To detect dead peers, send pings on a timer, and abort any stream that has not answered the previous ping.
pub fn ping(cx: &mut Scope, stream: StreamId) {
    cx.write_tagged(stream, Control::Ping, []);
}

/// [Closes](Scope::close) the stream with the given status code and reason.
///
/// The reason is truncated to 123 bytes. The valid codes are 1000 to 1003, 1007 to 1014, and 3000 to 4999. Any other
/// code closes the stream with an error.
///
/// Without this function, the code is 1000 for a plain close, 1001 when the owning handler stops, 1009 for a frame that
/// is too long, and 1011 for any other error. A timeout, an overflow or a panic ends the connection without a code, which
/// a browser shows as 1006.
pub fn close(cx: &mut Scope, stream: StreamId, code: u16, reason: &str) {
    let len = reason.floor_char_boundary(LONGEST_REASON);
    let mut bytes = [0; LONGEST_REASON];
    bytes[..len].copy_from_slice(&reason.as_bytes()[..len]);
    cx.write_tagged(stream, Control::Close { code, reason: bytes, len }, []);
    cx.close(stream);
}
