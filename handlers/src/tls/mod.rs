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
mod connection;
#[cfg(feature = "tls-keys")]
mod key;
mod pem;
mod server_name;

#[cfg(feature = "tls-config")]
pub use config::{ServerCertificate, client_config, client_config_trusting, server_config};
#[cfg(feature = "tls-keys")]
pub use key::{Fingerprint, ServerKey, client_config_pinned};
pub use pem::{read_certificates, read_key};
pub use rustls;

use connection::{Connection, FULL_RECORD, Outgoing, Progress};
use maypole::{Decoded, Ending, Error, ErrorKind, Layer, Link, Result};
use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::UnbufferedServerConnection;
use rustls::{ClientConfig, CommonState, InvalidMessage, ServerConfig};
use server_name::{NameKeeper, SharedName};
use std::io;
use std::sync::Arc;

/// How much input one step decrypts, so that a pause takes effect soon. It fits four full records, or the longest that
/// a header can announce.
const READ_STEP: usize = 65 * 1024;
const WRITE_STEP: usize = 4 * FULL_RECORD;
/// The most input that is kept for an unfinished message of the handshake.
const LONGEST_MESSAGE: usize = 64 * 1024;
const HEADER_LEN: usize = 5;
const NOT_SET_UP: &str = "the connection could not be set up";

/// A layer that implements the client or server side of a TLS connection.
///
/// Writes are queued until the handshake has finished. If the handshake fails, none of them is sent.
///
/// For STARTTLS, add the layer to a stream that is already in use. Any further input that the peer has already sent is
/// treated as TLS, so plaintext cannot be mistaken for encrypted data.
///
/// After the handshake, closing or half-closing sends `close_notify`. When the peer's `close_notify` arrives, the loop
/// calls `on_eof`. A connection that ends without `close_notify` fails with [`Truncated`](ErrorKind::Truncated), after
/// the data that did arrive has been delivered. Any other TLS failure is a [`Protocol`](ErrorKind::Protocol) error,
/// with a [`rustls::Error`] as its [cause](Error::downcast_ref).
#[derive(Debug)]
pub struct Tls {
    connection: Option<Connection>,
    /// It is raised at the next call, once what came before it has been delivered.
    failure: Option<Error>,
    /// The records of a handshake message whose end has not arrived. rustls needs them in every call, also to write.
    unfinished: Vec<u8>,
    server_name: Option<SharedName>,
    /// In place of a connection, in a replay.
    view: Option<Box<View>>,
}

#[derive(Debug)]
struct View {
    alpn_protocol: Option<Vec<u8>>,
    peer_certificates: Vec<CertificateDer<'static>>,
}

/// The ALPN protocol, the server's name, and the peer's certificates.
type SavedView<'a> = (Option<&'a [u8]>, Option<&'a str>, Vec<&'a [u8]>);

impl Tls {
    /// Creates the server side. It rejects early data (0-RTT), even if `config` allows it.
    pub fn server(config: Arc<ServerConfig>) -> Self {
        let mut config = Arc::unwrap_or_clone(config);
        // An attacker can replay early data, and a handler could not tell it from other input. A client whose early
        // data is rejected sends it again after the handshake.
        config.max_early_data_size = 0;
        let name = SharedName::default();
        config.cert_resolver = Arc::new(NameKeeper { resolver: config.cert_resolver, name: name.clone() });
        let connection = UnbufferedServerConnection::new(config.into()).map(Connection::Server).map_err(failure);
        Self { server_name: Some(name), ..Self::new(connection) }
    }

    /// Creates the client side.
    ///
    /// The server's certificate must be valid for `host`, which is a name or an IP address without a port.
    pub fn client(config: Arc<ClientConfig>, host: &str) -> Self {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|_| {
            let message = format_args!("TLS: {host:?} is neither a host name nor an IP address");
            Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), message)
        });
        let connect = |name| UnbufferedClientConnection::new(config, name).map(Connection::Client).map_err(failure);
        Self::new(name.and_then(connect))
    }

    fn new(connection: Result<Connection, Error>) -> Self {
        let (connection, failure) = match connection {
            Ok(connection) => (Some(connection), None),
            Err(error) => (None, Some(error)),
        };
        Self { connection, failure, unfinished: Vec::new(), server_name: None, view: None }
    }

    /// Returns the state of the rustls connection, which has the negotiated ALPN protocol, the version, the peer's
    /// certificates and more.
    ///
    /// It is available from [`on_handshake`](maypole::Handler::on_handshake) on. Get the layer with
    /// [`Scope::layer`](maypole::Scope::layer). A replay has none, but the other methods here work in one.
    pub fn connection(&self) -> Option<&CommonState> {
        self.connection.as_deref().filter(|connection| !connection.is_handshaking())
    }

    /// Returns the protocol that ALPN has agreed on.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.view.as_ref().map_or_else(|| self.connection()?.alpn_protocol(), |view| view.alpn_protocol.as_deref())
    }

    /// Returns the peer's chain, its own certificate first. It is empty if the peer sent none.
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        match &self.view {
            Some(view) => &view.peer_certificates,
            None => self.connection().and_then(CommonState::peer_certificates).unwrap_or_default(),
        }
    }

    /// At a server, returns the host name that the client asked for (SNI), in lower case.
    ///
    /// It is available from [`on_handshake`](maypole::Handler::on_handshake) on, if the client sent one.
    pub fn server_name(&self) -> Option<&str> {
        Some(self.server_name.as_ref()?.get()?)
    }

    fn raise_failure(&mut self) -> Result {
        Ok(self.failure.take().map_or(Ok(()), Err)?)
    }

    /// Gives rustls some whole records, and keeps those that it has not finished with.
    fn receive(&mut self, link: &mut Link, records: &mut [u8]) -> Result {
        let connection = self.connection.as_mut().ok_or(NOT_SET_UP)?;
        let mut progress;
        if self.unfinished.is_empty() {
            progress = connection.run(link, records, Outgoing::Nothing);
            self.unfinished.extend_from_slice(&records[progress.used..]);
        } else {
            self.unfinished.extend_from_slice(records);
            progress = connection.run(link, &mut self.unfinished, Outgoing::Nothing);
            if progress.used > 0 {
                self.unfinished = self.unfinished[progress.used..].to_vec();
            }
        }
        if self.unfinished.len() > LONGEST_MESSAGE {
            progress.failure.get_or_insert(InvalidMessage::HandshakePayloadTooLarge.into());
        }
        if progress.has_peer_closed {
            link.end_input();
        }
        self.failure = progress.failure.map(failure);
        if progress.has_delivered { Ok(()) } else { self.raise_failure() }
    }

    /// Has rustls refuse a bad header at once, and not when the rest of its record has arrived.
    fn check_header(&mut self, link: &mut Link, input: &mut [u8]) -> Result {
        // Amid a message, the limit on its length is check enough.
        if input.is_empty() || !self.unfinished.is_empty() {
            return Ok(());
        }
        let connection = self.connection.as_mut().ok_or(NOT_SET_UP)?;
        outcome(connection.run(link, input, Outgoing::Nothing))
    }

    fn send(&mut self, link: &mut Link, outgoing: Outgoing<'_>) -> Result {
        let connection = self.connection.as_mut().ok_or(NOT_SET_UP)?;
        outcome(connection.run(link, &mut self.unfinished, outgoing))
    }
}

/// The usual mistakes in making and trusting a certificate. rustls has only code names for these.
fn advice(error: &rustls::Error) -> Option<&'static str> {
    let text = error.to_string();
    if text.contains("CaUsedAsEndEntity") {
        Some("is marked as an authority's, and needs basicConstraints=CA:FALSE")
    } else if text.contains("UnsupportedCertVersion") {
        Some(
            "is X.509 version 1, and must be version 3; make it with a subjectAltName, by `openssl req -addext` or `openssl x509 -extfile`",
        )
    } else if text.contains("UnknownIssuer") {
        Some(
            "leads to no trusted authority; trust the certificate of the one that signed it, and have the peer send any between",
        )
    } else {
        None
    }
}

fn failure(error: rustls::Error) -> Error {
    let message = match (advice(&error), &error) {
        (Some(advice), _) => format!("TLS: the peer's own certificate {advice}"),
        (_, rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
            "TLS: the peer has sent something else, such as plain text".into()
        }
        _ => "TLS".into(),
    };
    Error::new(ErrorKind::Protocol, message).caused_by(error)
}

fn outcome(progress: Progress) -> Result {
    progress.failure.map_or(Ok(()), |error| Err(failure(error).into()))
}

/// The length of the whole records at the start of `input`, for one step.
fn whole_records(input: &[u8]) -> usize {
    let step = &input[..input.len().min(READ_STEP)];
    let mut rest = step;
    while let &[_, _, _, high, low, ..] = rest
        && let Some(after) = rest.get(HEADER_LEN + usize::from(u16::from_be_bytes([high, low]))..)
    {
        rest = after;
    }
    step.len() - rest.len()
}

impl Layer for Tls {
    fn name(&self) -> &'static str {
        "TLS"
    }

    fn start(&mut self, link: &mut Link) -> Result {
        self.raise_failure()?;
        self.send(link, Outgoing::Nothing)
    }

    fn decode(&mut self, link: &mut Link, input: &mut [u8]) -> Result<Decoded> {
        self.raise_failure()?;
        let len = whole_records(input);
        if len > 0 {
            self.receive(link, &mut input[..len])?;
        } else {
            self.check_header(link, input)?;
        }
        Ok(Decoded::Consumed(len))
    }

    // The loop does not call this, but a layer that wraps this one may, and the default would not decrypt.
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        let len = whole_records(input);
        let mut copy = input[..len.max(HEADER_LEN).min(input.len())].to_vec();
        self.decode(link, &mut copy).map(|_| len)
    }

    fn buffered(&self) -> usize {
        self.unfinished.capacity()
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        // The peer has had a fatal alert, and the stream is about to close.
        if self.failure.is_some() {
            return Ok(());
        }
        data.chunks(WRITE_STEP).try_for_each(|piece| self.send(link, Outgoing::Data(piece)))
    }

    fn joins_writes(&self) -> bool {
        true
    }

    fn is_deterministic(&self) -> bool {
        false
    }

    fn save_view(&self) -> Option<Vec<u8>> {
        let chain = self.peer_certificates().iter().map(|certificate| &**certificate).collect();
        postcard::to_stdvec::<SavedView<'_>>(&(self.alpn_protocol(), self.server_name(), chain)).ok()
    }

    fn restore_view(view: &[u8]) -> Option<Self> {
        let (alpn_protocol, name, chain): SavedView<'_> = postcard::from_bytes(view).ok()?;
        let peer_certificates = chain.into_iter().map(|certificate| certificate.to_vec().into()).collect();
        Some(Self {
            connection: None,
            failure: None,
            unfinished: Vec::new(),
            server_name: name.map(|name| SharedName::new(Box::<str>::from(name).into())),
            view: Some(Box::new(View { alpn_protocol: alpn_protocol.map(Vec::from), peer_certificates })),
        })
    }

    fn is_ready(&self) -> bool {
        self.connection().is_some()
    }

    fn read_eof(&mut self, _: &mut Link, _: &[u8]) -> Result {
        self.raise_failure()?;
        let message = if self.is_ready() {
            "TLS: the connection ended without close_notify, so its data may be cut short"
        } else {
            "TLS: the connection ended during the handshake"
        };
        Err(Error::new(ErrorKind::Truncated, message).into())
    }

    fn finish(&mut self, link: &mut Link, _: Ending) -> Result {
        self.raise_failure()?;
        if link.is_cut_short() { Ok(()) } else { self.send(link, Outgoing::CloseNotify) }
    }
}
