//! What nodes and clients say, a datagram each.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub term: u64,
    /// Zero for the entry with which a leader begins.
    pub value: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// With the term of the candidate's last entry, and the length of its log.
    AskVote {
        term: u64,
        log: (u64, usize),
    },
    Vote {
        term: u64,
    },
    /// The entries follow `after` others, the last of which has `after_term`. `sent` is on the leader's clock.
    Replicate {
        term: u64,
        after: usize,
        after_term: u64,
        entries: Vec<Entry>,
        sent: Duration,
    },
    /// With how many entries match the leader's, or else where to try next.
    Replicated {
        term: u64,
        matched: Result<usize, usize>,
        sent: Duration,
    },
    /// With a value, which is also the request's number.
    Append(u64),
    Appended {
        value: u64,
        index: usize,
    },
    Read(u64),
    /// With how many entries are committed.
    Length {
        request: u64,
        len: usize,
    },
}
