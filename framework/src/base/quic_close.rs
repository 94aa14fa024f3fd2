//! What a QUIC peer says when it closes.

use std::fmt;

/// The code with which a QUIC peer has closed a connection or reset a stream. Get it from the error in `on_close`, with
/// [`Error::downcast_ref`](crate::Error::downcast_ref).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuicClose {
    /// Its meaning is up to the application.
    pub code: u64,
    /// The peer's own text. A stream has none.
    pub reason: String,
}

impl fmt::Display for QuicClose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the peer gave the code {}", self.code)?;
        if self.reason.is_empty() { Ok(()) } else { write!(f, " and the reason {:?}", self.reason) }
    }
}

impl std::error::Error for QuicClose {}
