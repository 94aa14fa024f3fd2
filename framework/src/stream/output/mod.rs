//! What a stream has yet to send: its queue, and readers and files that jobs turn into bytes.

mod queue;
mod source;

pub(crate) use queue::{Queue, SpareQueues, Waiting};
pub(crate) use source::Source;

use crate::buffer::Owned;

/// The bytes of one write.
pub(crate) enum Payload<'a> {
    Borrowed(&'a [u8]),
    Owned(Owned),
}

impl Payload<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(owned) => owned.bytes(),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Owned(owned) => owned.len(),
        }
    }
}
