//! What the hub and the link say to each other.

use super::Record;
use super::backlog::Backlog;
use crate::chat::digest::SessionId;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Debug)]
pub enum Order {
    /// Stores the record once, however long that takes.
    Store(Record, Expected),
    /// Finishes this ticket once the hub has been sent all that is stored by now.
    Sync(u64),
    /// Removes the texts of the session's private messages.
    Forget(SessionId),
    /// The hub stops, and its members have had the lines up to this id.
    Stop(u64),
}

/// What must still hold for a record to be stored: the keys of names, each with its claim's revision unless it is free.
/// The first is the name that the record is for, or else its speaker's.
pub type Expected = Vec<(Arc<str>, Option<u64>)>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    pub news: News,
    #[serde(skip)]
    pub backlog: Backlog,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    /// The hub has been sent every record so far. With the most bytes that NATS takes in a message.
    Up(usize),
    /// The hub has been sent every record up to this id.
    Reached(u64),
    /// With the reason.
    Down(String),
    /// With the id of its first line. If it has a ticket of this server's, that is finished.
    Record(u64, Record),
    /// This server has not read some records up to this id.
    Skipped(u64),
    /// Lines up to this id may be missing.
    Trimmed(u64),
    /// They include lines that members here should have got.
    Gap,
    /// A ticket whose record the hub does not get.
    Finished(u64, Outcome),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// The name has changed since, as the hub has been told.
    Conflict,
    Refused(String),
    /// It may have been stored, among records that were removed unread.
    Unknown,
}
