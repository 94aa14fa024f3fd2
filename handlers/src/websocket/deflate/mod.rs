//! The extension permessage-deflate, of RFC 7692.

#[cfg_attr(feature = "websocket-deflate", path = "codec.rs")]
#[cfg_attr(not(feature = "websocket-deflate"), path = "absent.rs")]
mod codec;
mod negotiation;

pub(super) use codec::{Deflater, Inflater};
pub(super) use negotiation::{Agreement, accept, check_answer, offer};

/// How messages are compressed, if the peer agrees. See [`Options::compression`](super::Options::compression).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Compresses each message of 64 bytes or more independently.
    ///
    /// An idle connection holds no memory for compression. A broadcast is compressed once.
    PerMessage,
    /// Keeps the compression context between messages, so small, similar messages compress much better.
    ///
    /// Each connection holds several hundred KiB for the context. A broadcast is compressed separately for each
    /// connection.
    WithContext,
}
