//! TLS as a stream layer, built on [`rustls`]. It needs the feature `tls`. The helpers that build configurations need
//! `tls-config`.
//!
//! A handler needs no changes to run over TLS:
//!
//! ```no_run
//! use maypole::{EventLoop, ListenOptions};
//! use maypole_handlers::tls::{self, Tls};
//! use std::sync::Arc;
//!
//! # fn main() -> maypole::Result {
//! let config = Arc::new(tls::server_config("cert.pem", "key.pem")?);
//! let options = ListenOptions::new().layer(move || Tls::server(config.clone()));
//!
//! let mut event_loop = EventLoop::new()?;
//! let echo = event_loop.spawn(maypole_handlers::Echo);
//! event_loop.with(&echo, |_, cx| cx.listen_with("127.0.0.1:7000", &options))??;
//! # Ok(event_loop.run()?) }
//! ```

#[cfg(feature = "tls-config")]
mod config;
#[cfg(feature = "tls-keys")]
mod key;
mod pem;

#[cfg(feature = "tls-config")]
pub use config::{ServerCertificate, client_config, client_config_trusting, server_config};
#[cfg(feature = "tls-keys")]
pub use key::{Fingerprint, ServerKey, client_config_pinned};
pub use pem::{read_certificates, read_key};
pub use rustls;

use maypole::{Ending, Error, ErrorKind, Layer, Link, Result};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};
use std::io::{self, BufRead, Write};
use std::sync::Arc;

/// How much input one step decrypts, so that a pause takes effect soon.
const STEP: usize = 64 * 1024;
/// The most input that rustls holds, for a message of the handshake.
const LONGEST_MESSAGE: usize = 64 * 1024;
const IDLE_BUFFER: usize = 4 * 1024;

/// A layer that implements the client or server side of a TLS connection.
///
/// Writes are queued until the handshake has finished. If the handshake fails, none of them is sent.
///
/// For STARTTLS, add the layer to a stream that is already in use. Any further input that the peer has already sent is
/// treated as TLS, so plaintext cannot be mistaken for encrypted data.
///
/// Closing or half-closing the stream sends `close_notify`. When the peer's `close_notify` arrives, the loop calls
/// `on_eof`. A connection that ends without `close_notify` fails with [`Truncated`](ErrorKind::Truncated), after the
/// data that did arrive has been delivered. Any other TLS failure is a [`Protocol`](ErrorKind::Protocol) error, with a
/// [`rustls::Error`] as its [cause](Error::downcast_ref).
#[derive(Debug)]
pub struct Tls {
    connection: Option<Connection>,
    /// It is raised at the next call, once what came before it has been delivered.
    failure: Option<Error>,
    /// How much rustls has taken since it last gave plaintext, which it may still hold as part of a record.
    undecrypted: usize,
}

impl Tls {
    /// Creates the server side. It rejects early data (0-RTT), even if `config` allows it.
    pub fn server(config: Arc<ServerConfig>) -> Self {
        Self::new(ServerConnection::new(config).map_err(failure).map(|mut connection| {
            // It can be replayed, and a handler could not tell it from the rest. The client sends it again.
            connection.reject_early_data();
            connection.into()
        }))
    }

    /// Creates the client side.
    ///
    /// The server's certificate must be valid for `host`, which is a name or an IP address without a port.
    pub fn client(config: Arc<ClientConfig>, host: &str) -> Self {
        let name = ServerName::try_from(host.to_owned()).map_err(|_| {
            let message = format_args!("TLS: {host:?} is neither a host name nor an IP address");
            Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), message)
        });
        Self::new(name.and_then(|name| ClientConnection::new(config, name).map(Into::into).map_err(failure)))
    }

    fn new(connection: Result<Connection, Error>) -> Self {
        match connection {
            Ok(connection) => Self { connection: Some(connection), failure: None, undecrypted: 0 },
            Err(error) => Self { connection: None, failure: Some(error), undecrypted: 0 },
        }
    }

    /// Returns the rustls connection, which has the negotiated ALPN protocol, the version, the peer's certificates and
    /// more.
    ///
    /// It is available from [`on_handshake`](maypole::Handler::on_handshake) on. Get the layer with
    /// [`Scope::layer`](maypole::Scope::layer).
    pub fn connection(&self) -> Option<&Connection> {
        self.connection.as_ref().filter(|connection| !connection.is_handshaking())
    }

    fn usable(&mut self) -> Result<&mut Connection> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.connection.as_mut().ok_or_else(|| "the connection could not be set up".into())
    }
}

/// What is wrong with a certificate that `openssl` makes by default. rustls has only code names for these.
fn advice(error: &rustls::Error) -> Option<&'static str> {
    let text = error.to_string();
    if text.contains("CaUsedAsEndEntity") {
        Some("is marked as an authority's, and needs basicConstraints=CA:FALSE")
    } else if text.contains("UnsupportedCertVersion") {
        Some(
            "is X.509 version 1, and must be version 3; make it with a subjectAltName, by `openssl req -addext` or `openssl x509 -extfile`",
        )
    } else {
        None
    }
}

fn failure(error: rustls::Error) -> Error {
    let message = advice(&error).map_or("TLS".into(), |advice| format!("TLS: the peer's own certificate {advice}"));
    Error::new(ErrorKind::Protocol, message).caused_by(error)
}

fn send(connection: &mut Connection, link: &mut Link) -> Result {
    while connection.wants_write() {
        connection.write_tls(link)?;
    }
    Ok(())
}

/// Returns whether the peer has finished.
fn deliver(connection: &mut Connection, link: &mut Link) -> bool {
    let mut reader = connection.reader();
    loop {
        let Ok(plain) = reader.fill_buf() else { return false };
        if plain.is_empty() {
            link.end_input();
            return true;
        }
        link.deliver(plain);
        let len = plain.len();
        reader.consume(len);
    }
}

impl Layer for Tls {
    fn name(&self) -> &'static str {
        "TLS"
    }

    fn start(&mut self, link: &mut Link) -> Result {
        let connection = self.usable()?;
        // The loop's queue has the limits.
        connection.set_buffer_limit(None);
        send(connection, link)
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        let mut undecrypted = self.undecrypted;
        let connection = self.usable()?;
        let step = &input[..input.len().min(STEP)];
        let mut rest = step;
        let mut has_plain = false;
        while !rest.is_empty() {
            let too_long = |error| Error::new(ErrorKind::Protocol, "TLS").caused_by(error);
            let state = connection.read_tls(&mut rest).map_err(too_long).and_then(|count| {
                let was_handshaking = connection.is_handshaking();
                let state = connection.process_new_packets().map_err(failure);
                let has_more_plain = connection.reader().fill_buf().is_ok_and(|plain| !plain.is_empty());
                let has_used_input = has_more_plain || was_handshaking != connection.is_handshaking();
                undecrypted = if has_used_input { 0 } else { LONGEST_MESSAGE.min(undecrypted + count) };
                has_plain |= has_more_plain;
                state
            });
            let has_ended = deliver(connection, link);
            send(connection, link)?;
            match state {
                Err(error) if !has_plain => return Err(error.into()),
                Err(error) => {
                    self.failure = Some(error);
                    break;
                }
                Ok(_) if has_ended => break,
                Ok(_) => {}
            }
        }
        self.undecrypted = undecrypted;
        Ok(step.len() - rest.len())
    }

    fn buffered(&self) -> usize {
        // Up to that, it fits the buffer that rustls keeps even while it is idle.
        self.undecrypted.saturating_sub(IDLE_BUFFER)
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        // The peer has had a fatal alert, and the stream is about to close.
        let Some(connection) = self.connection.as_mut().filter(|_| self.failure.is_none()) else { return Ok(()) };
        for piece in data.chunks(STEP) {
            connection.writer().write_all(piece)?;
            send(connection, link)?;
        }
        Ok(())
    }

    fn joins_writes(&self) -> bool {
        true
    }

    fn is_deterministic(&self) -> bool {
        false
    }

    fn is_ready(&self) -> bool {
        self.connection().is_some()
    }

    fn read_eof(&mut self, _: &mut Link, _: &[u8]) -> Result {
        let message = if self.usable()?.is_handshaking() {
            "TLS: the connection ended during the handshake"
        } else {
            "TLS: the connection ended without close_notify, so its data may be cut short"
        };
        Err(Error::new(ErrorKind::Truncated, message).into())
    }

    fn finish(&mut self, link: &mut Link, _: Ending) -> Result {
        let connection = self.usable()?;
        if !link.is_cut_short() {
            connection.send_close_notify();
        }
        send(connection, link)
    }
}
