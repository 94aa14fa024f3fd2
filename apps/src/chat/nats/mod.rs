//! One chat on several servers. `docs/chat-nats.md` says what is promised, and how.
//!
//! Every change is a record in one stream of JetStream, whose order is the chat's. The [`Backbone`] is the hub's side: it
//! turns changes into records and back. The [`link`] has a thread of its own, and stores and fetches those.

mod backbone;
mod backlog;
mod connection;
mod link;
mod peers;
mod record;
mod store;

pub(super) use backbone::{Backbone, Finished};
pub(super) use connection::UrlParser;

use backlog::Backlog;
use record::{Lines, Log, Record};
use std::sync::Arc;

/// From the hub to the link.
#[derive(Debug)]
enum Order {
    /// Answered by `Restored`. The log's new records come after that.
    Follow(Log),
    Unfollow(Log),
    /// Stores the record once, however long that takes.
    Store(Record, Expected),
    /// Finishes this ticket once the hub has been sent all that any server has seen by now.
    Sync(u64),
}

/// What must still hold for a record to be stored.
#[derive(Debug, Clone)]
struct Expected {
    /// That of the name which the record is for, or else of its speaker's.
    key: Arc<str>,
    /// That of the record which holds the name. `None` if it is free.
    id: Option<u64>,
}

/// From the link to the hub.
#[derive(Debug)]
pub(super) struct Event {
    news: News,
    backlog: Backlog,
}

#[derive(Debug)]
enum News {
    /// The hub has been sent every record up to this id.
    Up(u64),
    Down,
    /// With the id of its first line. If it has a ticket of this server's, that is finished.
    Record(u64, Record),
    /// What is stored of a log, which is all of it after that id.
    Restored(Log, u64, Vec<(u64, Lines)>),
    /// Any log may lack lines up to this id.
    Trimmed(u64),
    /// Lines of this log were removed before this server had them.
    Gap(Log),
    /// A ticket whose record the hub does not get.
    Finished(u64, Outcome),
}

#[derive(Debug)]
enum Outcome {
    Done,
    /// The name has changed since, as the hub has been told.
    Conflict,
    Refused(String),
}
