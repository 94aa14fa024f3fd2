//! What a member is known by.

use maypole::StreamId;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum MemberId {
    Local {
        shard: usize,
        stream: StreamId,
    },
    /// It has no connection to this server, and what is sent to it here is dropped: its own server sends the same.
    Remote {
        server: u64,
        number: u64,
    },
}

impl MemberId {
    /// Its shard and stream.
    pub fn connection(self) -> Option<(usize, StreamId)> {
        if let Self::Local { shard, stream } = self { Some((shard, stream)) } else { None }
    }
}
