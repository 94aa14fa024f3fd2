use rustls::ClientConfig;
use std::fmt;
use std::sync::Arc;

/// The settings of a [`Nats`](super::Nats). Its `Debug` shows no secret.
#[derive(Clone)]
#[must_use]
pub struct NatsOptions {
    pub(super) namespace: String,
    pub(super) buffer: usize,
    pub(super) credentials: Option<Credentials>,
    pub(super) tls: Option<Arc<ClientConfig>>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Credentials {
    Password { user: String, password: String },
    Token(String),
}

impl Default for NatsOptions {
    fn default() -> Self {
        Self { namespace: "default".into(), buffer: 8 * 1024 * 1024, credentials: None, tls: None }
    }
}

impl NatsOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only connections with the same namespace share names and topics. It is any text of 1 to 256 bytes.
    /// Default: `default`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// How many bytes may wait to be sent, and how many may wait for the handler in each subscription. A message counts
    /// 128 bytes more than it has, and one always fits. Default: 8 MiB.
    pub fn buffer(mut self, bytes: usize) -> Self {
        self.buffer = bytes;
        self
    }

    /// Logs in so, whatever the URL says.
    pub fn password(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.credentials = Some(Credentials::Password { user: user.into(), password: password.into() });
        self
    }

    /// Logs in so, whatever the URL says.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credentials = Some(Credentials::Token(token.into()));
        self
    }

    /// Requires TLS, with these roots and any client certificate. Default: the system's roots, if the URL starts with
    /// `tls://` or the server asks for TLS.
    pub fn tls(mut self, config: Arc<ClientConfig>) -> Self {
        self.tls = Some(config);
        self
    }
}

impl fmt::Debug for NatsOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NatsOptions")
            .field("namespace", &self.namespace)
            .field("buffer", &self.buffer)
            .finish_non_exhaustive()
    }
}
