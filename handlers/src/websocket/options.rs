use super::Kind;
use super::deflate::Compression;

/// The settings of a [`WebSocket`](super::WebSocket).
#[derive(Debug, Clone)]
#[must_use]
pub struct Options {
    pub(super) kind: Kind,
    pub(super) is_lines: bool,
    pub(super) message_limit: usize,
    pub(super) origins: Vec<String>,
    pub(super) hosts: Vec<String>,
    pub(super) protocols: Vec<String>,
    pub(super) requires_protocol: bool,
    pub(super) compression: Option<Compression>,
    pub(super) headers: Vec<(String, Vec<u8>)>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            kind: Kind::Binary,
            is_lines: false,
            message_limit: 1024 * 1024,
            origins: Vec::new(),
            hosts: Vec::new(),
            protocols: Vec::new(),
            requires_protocol: false,
            compression: None,
            headers: Vec::new(),
        }
    }
}

impl Options {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the kind of message that a plain write sends. Default: binary.
    ///
    /// [Text](Kind::Text) that is not UTF-8 closes the stream, so check what you pass on from clients.
    pub fn kind(mut self, kind: Kind) -> Self {
        self.kind = kind;
        self
    }

    /// Converts between messages and lines, so that a line-based handler runs unchanged. Default: off.
    ///
    /// An LF is appended to each incoming message that does not end in one. Plain writes are sent as one message per
    /// line, without the LF. A last line without one is sent at the close, unless the stream has failed.
    pub fn lines(mut self, is_lines: bool) -> Self {
        self.is_lines = is_lines;
        self
    }

    /// Sets the maximum size in bytes of an incoming message. Default: 1 MiB. At most 1 GiB.
    ///
    /// The limit also applies to an unfinished outgoing [line](Self::lines). For a compressed message, it applies to
    /// the decompressed size. Exceeding it closes the stream with [`FrameTooLong`](maypole::ErrorKind::FrameTooLong).
    pub fn message_limit(mut self, bytes: usize) -> Self {
        self.message_limit = bytes.min(1 << 30);
        self
    }

    /// Adds an origin from which a server accepts browsers, such as `https://example.com`. `*` allows all origins.
    ///
    /// By default, a request whose `Origin` does not match its `Host` receives status 403, because any web page can
    /// make a browser connect to any server. Clients other than browsers send no `Origin`, and are accepted.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.origins.push(origin.into());
        self
    }

    /// Adds a host name that a server accepts, such as `example.com` (any port) or `example.com:8000`.
    ///
    /// Once a host has been added, a request for an unlisted host receives status 421.
    ///
    /// Without this list, only a browser that [comes over loopback under a foreign
    /// name](crate::http::Target::may_be_rebound) does, unless its origin is [allowed](Self::allow_origin). So a server
    /// behind a proxy on the same machine needs its public name here. On a private network, the list stops DNS
    /// rebinding too.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Adds a subprotocol. Subprotocols added earlier are preferred.
    ///
    /// A client offers all its subprotocols, and fails unless the server selects one of them. A server selects the
    /// first of its own that the client offers. If there is no match, the server continues without a subprotocol.
    pub fn protocol(mut self, name: impl Into<String>) -> Self {
        self.protocols.push(name.into());
        self
    }

    /// Sets whether a server responds with status 400 to a client that offers none of the server's
    /// [subprotocols](Self::protocol). Default: `false`.
    pub fn require_protocol(mut self, is_required: bool) -> Self {
        self.requires_protocol = is_required;
        self
    }

    /// Compresses messages with permessage-deflate, if the peer agrees. It needs the feature `websocket-deflate`.
    /// Default: no compression.
    ///
    /// A message's length then says something about its content, even under TLS. So do not compress a secret
    /// together with text that an attacker chooses.
    #[cfg(feature = "websocket-deflate")]
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = Some(compression);
        self
    }

    /// Adds a header to a client's handshake request, or to a server's 101 response.
    ///
    /// A malformed header closes the stream with an error. A client's values must be ASCII, and its `Host` header replaces
    /// the default one.
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.header_of_bytes(name.into(), value.into().into())
    }

    pub(crate) fn header_of_bytes(mut self, name: String, value: Vec<u8>) -> Self {
        self.headers.push((name, value));
        self
    }
}
