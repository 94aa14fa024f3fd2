//! What a stream keeps of how it was opened.

use super::{AddressLimit, ConnectionLimit, StreamOptions};
use crate::base::endpoint::Endpoint;
use crate::base::table::Key;
use crate::driver::SocketOptions;
use crate::stream::layer::LayerFactory;
use std::net::SocketAddr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transport {
    Tcp,
    Unix,
    Udp,
    Pipe,
    /// By other code on the loop, which gives it this name.
    #[cfg_attr(not(feature = "quic"), expect(dead_code))]
    Carried(&'static str),
}

impl Transport {
    pub fn of(endpoint: &Endpoint) -> Self {
        if endpoint.as_unix().is_some() { Self::Unix } else { Self::Tcp }
    }

    /// For one that carries datagrams.
    pub fn noun(self) -> String {
        format!("a {}", if self == Self::Udp { "UDP socket" } else { self.name() })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Unix => "Unix socket",
            Self::Udp => "UDP",
            Self::Pipe => "pipe",
            Self::Carried(name) => name,
        }
    }
}

/// What the streams of one listener share, until one of them is configured on its own.
#[derive(Clone)]
pub(crate) struct Settings {
    pub options: StreamOptions,
    /// The stream holds one place in it for as long as it has its socket.
    pub limit: Option<ConnectionLimit>,
    pub address_limit: Option<AddressLimit>,
    /// Replaces `address_limit` once a layer has set the peer's address.
    pub proxied_limit: Option<AddressLimit>,
    pub transport: Transport,
    /// This end made the connection, or started the process.
    pub is_outbound: bool,
    /// It is a connection that never has output, as QUIC's one-way streams from a peer are.
    pub is_read_only: bool,
    /// It is a pipe to or from a child process.
    pub is_of_child: bool,
    /// Other streams on which its peer speaks, as a child process does on its outputs.
    pub peers_outputs: Vec<Key>,
    /// The stream's name, if it carries the program's results, as stdout does. Losing such output makes `run` fail.
    pub results: Option<&'static str>,
    /// Its writer may write more when it is dropped, as an encoder does.
    pub has_trailer: bool,
    /// For a stream that has just been accepted.
    pub layers: Vec<LayerFactory>,
}

impl Settings {
    pub fn new(options: StreamOptions, transport: Transport) -> Self {
        Self {
            options,
            limit: None,
            address_limit: None,
            proxied_limit: None,
            transport,
            is_outbound: false,
            is_read_only: false,
            is_of_child: false,
            peers_outputs: Vec::new(),
            results: None,
            has_trailer: false,
            layers: Vec::new(),
        }
    }

    #[inline]
    pub fn socket(&self) -> SocketOptions {
        self.options.socket_for(self.transport)
    }

    /// Takes a place for `peer` under the limit per address. False if there is none.
    #[inline]
    pub fn admits(&self, peer: Option<SocketAddr>) -> bool {
        self.address_limit.as_ref().zip(peer).is_none_or(|(limit, peer)| limit.0.acquire(peer.ip()))
    }

    /// For a connection that was admitted.
    #[inline]
    pub fn leave_limits(&self, peer: impl FnOnce() -> Option<SocketAddr>) {
        self.leave_connection_limit();
        if self.address_limit.is_some() {
            self.leave_address_limit(peer());
        }
    }

    pub fn leave_address_limit(&self, peer: Option<SocketAddr>) {
        if let Some((limit, peer)) = self.address_limit.as_ref().zip(peer) {
            limit.0.release(peer.ip());
        }
    }

    pub fn leave_connection_limit(&self) {
        if let Some(limit) = &self.limit {
            limit.0.release();
        }
    }
}
