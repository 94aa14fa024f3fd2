use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The digest of a session's token, so that the token is never stored.
pub(super) type SessionId = Digest;

/// The first half of a text's SHA-256. It is written in hexadecimal, which is safe in a subject or a header of NATS.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Digest(#[serde(with = "hex")] [u8; 16]);

impl Digest {
    pub fn of(text: &str) -> Self {
        Self(*digest(&SHA256, text.as_bytes()).as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
