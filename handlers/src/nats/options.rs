use super::Credentials;
use rustls::ClientConfig;
use std::fmt;
use std::sync::Arc;

/// The settings of a [`Nats`](super::Nats) connection. The `Debug` output contains no secrets.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(super) namespace: String,
    pub(super) buffer: usize,
    pub(super) credentials: Option<Credentials>,
    pub(super) tls: Option<Arc<ClientConfig>>,
}

impl Default for Options {
    fn default() -> Self {
        Self { namespace: "default".into(), buffer: 8 * 1024 * 1024, credentials: None, tls: None }
    }
}

impl Options {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the namespace, which is any text of 1 to 256 bytes. Default: `default`.
    ///
    /// Only connections with the same namespace share names and topics.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// Sets the size in bytes of the send buffer, and of each subscription's receive buffer. Default: 8 MiB.
    ///
    /// Each message counts as its size plus 128 bytes. A single message always fits.
    pub fn buffer_limit(mut self, bytes: usize) -> Self {
        self.buffer = bytes;
        self
    }

    /// Authenticates with a user name and password, overriding any credentials in the URL.
    pub fn password(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.credentials = Some(Credentials::Password { user: user.into(), password: password.into() });
        self
    }

    /// Authenticates with a token, overriding any credentials in the URL.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credentials = Some(Credentials::Token(token.into()));
        self
    }

    /// Authenticates with `credentials`, such as those [of a file](Credentials::read), overriding any in the URL.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Requires TLS, using the root certificates and any client certificate in `config`.
    ///
    /// By default, TLS is used with the system's roots if the URL starts with `tls://` or the server asks for TLS.
    pub fn tls(mut self, config: Arc<ClientConfig>) -> Self {
        self.tls = Some(config);
        self
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("namespace", &self.namespace)
            .field("buffer", &self.buffer)
            .finish_non_exhaustive()
    }
}
