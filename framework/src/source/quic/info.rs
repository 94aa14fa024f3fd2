//! What a handler is told about a connection.

use crate::base::error::{Error, ErrorKind};
use crate::base::quic_close::QuicClose;
use quinn_proto::crypto::rustls::HandshakeData;
use quinn_proto::{ConnectionError, TransportErrorCode};
use rustls::pki_types::CertificateDer;
use std::time::Duration;
use std::{fmt, io};

/// The state of a QUIC connection. Made by [`Scope::quic_info`](crate::Scope::quic_info).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct QuicInfo {
    /// The smoothed round-trip time.
    pub rtt: Duration,
    /// How many packets this end has sent.
    pub sent_packets: u64,
    /// How many of those were lost.
    pub lost_packets: u64,
    /// The longest datagram that can be sent now: over 1,100 bytes, unless the peer takes fewer. `None` if it takes none.
    pub max_datagram: Option<usize>,
    /// The protocol that ALPN has agreed on.
    pub protocol: Option<Vec<u8>>,
    /// The peer's chain, its own certificate first. Empty if it sent none.
    pub peer_certificates: Vec<CertificateDer<'static>>,
}

impl QuicInfo {
    pub(super) fn of(connection: &mut quinn_proto::Connection) -> Self {
        let path = connection.stats().path;
        let max_datagram = connection.datagrams().max_size();
        let session = connection.crypto_session();
        let handshake = session.handshake_data().and_then(|data| data.downcast::<HandshakeData>().ok());
        let chain = session.peer_identity().and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok());
        Self {
            rtt: path.rtt,
            // Probes for the path's packet size are meant to be lost, and are not among the lost.
            sent_packets: path.sent_packets.saturating_sub(path.lost_plpmtud_probes),
            lost_packets: path.lost_packets,
            max_datagram,
            protocol: handshake.and_then(|handshake| handshake.protocol),
            peer_certificates: chain.map(|chain| *chain).unwrap_or_default(),
        }
    }
}

impl QuicClose {
    pub(super) fn for_stream(kind: io::ErrorKind, code: quinn_proto::VarInt) -> io::Error {
        io::Error::new(kind, Self { code: code.into(), reason: String::new() })
    }
}

/// Why a connection has ended, other than by this end's choice. Each of its streams gets an error from it.
#[derive(Clone)]
pub(super) enum Loss {
    ClosedByPeer(QuicClose),
    Failed(ErrorKind, String),
}

impl Loss {
    pub fn of(error: ConnectionError) -> Self {
        let reset = ErrorKind::Io(io::ErrorKind::ConnectionReset);
        match error {
            ConnectionError::ApplicationClosed(close) => Self::ClosedByPeer(QuicClose {
                code: close.error_code.into(),
                reason: String::from_utf8_lossy(&close.reason).into(),
            }),
            ConnectionError::ConnectionClosed(close) if close.error_code == TransportErrorCode::CONNECTION_REFUSED => {
                Self::Failed(ErrorKind::Io(io::ErrorKind::ConnectionRefused), "the server refused".into())
            }
            ConnectionError::TimedOut => {
                Self::Failed(ErrorKind::IdleTimeout, "no packet has come for the idle timeout".into())
            }
            ConnectionError::Reset => Self::Failed(reset, "the peer no longer knows the connection".into()),
            // It may quote the peer.
            other => Self::Failed(ErrorKind::Protocol, other.to_string().replace(char::is_control, " ")),
        }
    }

    pub fn is_clean(&self) -> bool {
        matches!(self, Self::ClosedByPeer(QuicClose { code: 0, reason }) if reason.is_empty())
    }

    pub fn to_error(&self, operation: impl fmt::Display) -> Error {
        match self {
            Self::ClosedByPeer(close) => {
                Error::new(ErrorKind::Io(io::ErrorKind::ConnectionAborted), operation).caused_by(close.clone())
            }
            Self::Failed(kind, cause) => Error::new(*kind, format_args!("{operation}: {cause}")),
        }
    }

    /// After a clean close it is a broken pipe, as it is after TCP's FIN.
    pub fn to_stream_error(&self) -> io::Error {
        let kind = if self.is_clean() { io::ErrorKind::BrokenPipe } else { io::ErrorKind::ConnectionReset };
        io::Error::new(kind, self.to_error("the QUIC connection has ended"))
    }
}
