//! How many streams have ended for each reason.

use super::CloseReason;
use crate::base::error::ErrorKind;

#[derive(Clone, Copy)]
enum Group {
    Finished,
    Aborted,
    OwnerStopped,
    Transferred,
    Io,
    Timeout,
    Overflow,
    MemoryLimit,
    Protocol,
    Error,
}

/// In the order of `Group`.
const NAMES: [&str; 10] = [
    "finished",
    "aborted",
    "owner_stopped",
    "transferred",
    "io",
    "timeout",
    "overflow",
    "memory_limit",
    "protocol",
    "error",
];

impl Group {
    fn of(reason: &CloseReason) -> Self {
        let kind = match reason {
            CloseReason::Finished => return Self::Finished,
            CloseReason::Aborted => return Self::Aborted,
            CloseReason::OwnerStopped => return Self::OwnerStopped,
            CloseReason::Released { .. } | CloseReason::Moved => return Self::Transferred,
            CloseReason::Failed(error) => error.kind(),
        };
        match kind {
            ErrorKind::Io(std::io::ErrorKind::TimedOut)
            | ErrorKind::IdleTimeout
            | ErrorKind::ReadTimeout
            | ErrorKind::HandshakeTimeout
            | ErrorKind::FlushTimeout
            | ErrorKind::ShutdownTimeout => Self::Timeout,
            ErrorKind::Io(_) => Self::Io,
            ErrorKind::Overflow => Self::Overflow,
            ErrorKind::MemoryLimit => Self::MemoryLimit,
            ErrorKind::Protocol | ErrorKind::FrameTooLong | ErrorKind::Truncated | ErrorKind::BadMessage => {
                Self::Protocol
            }
            _ => Self::Error,
        }
    }
}

/// Part of [`Stats`](crate::Stats).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
pub struct CloseCounts([u64; NAMES.len()]);

impl CloseCounts {
    /// Each reason with its count, always in the same order.
    ///
    /// They are `finished`, `aborted`, `owner_stopped` and `transferred` (released or moved), and the failures `io`,
    /// `timeout`, `overflow`, `memory_limit`, `protocol` and `error` (a callback's, or any other). More may be added.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.into_iter().zip(self.0)
    }

    pub(crate) fn add(&mut self, reason: &CloseReason) {
        self.0[Group::of(reason) as usize] += 1;
    }
}
