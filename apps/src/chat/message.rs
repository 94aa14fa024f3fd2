//! What the hub and the shards say to each other.

use super::command::Command;
use super::listing::Listing;
use super::records::event::Event;
use super::sessions::Hello;
use super::text::{Name, RoomKey};
use maypole::{Address, MemoryCharge, StreamId};
use serde::{Deserialize, Serialize};
use std::fmt::Debug;
use std::sync::Arc;

/// The hub's message.
#[derive(Debug, Serialize, Deserialize)]
pub struct ToHub(pub(super) HubMail);

/// A shard's message.
#[derive(Debug, Serialize, Deserialize)]
pub struct ToShard(pub(super) ShardMail);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum HubMail {
    /// A shard's first word.
    Hello(usize, Address<ToShard>),
    /// What the members of that shard asked for in one turn.
    Requests(usize, Vec<Run>),
    /// A shard is shutting down, and has sent all requests that it had.
    Closing,
    /// A shard has written this much of its work.
    Done(usize),
    /// The requests of this turn have been answered, and those that waited can go on.
    Resume,
    /// The link's news, or `None` once its thread has ended.
    Nats(Option<Vec<Event>>),
    /// Comes each second, with NATS.
    Tick,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ShardMail {
    /// The turn's reads are over.
    SendBatch,
    Deliveries(Vec<Bundle>, Load),
    /// The turn that wrote it is ending.
    Written(Load),
    /// The member has taken a page. The permit keeps it paused until the list is whole.
    NextPage(StreamId, Listing, #[serde(skip, default = "no_credit")] Credit),
    Released {
        member: StreamId,
        cost: usize,
    },
    /// A bundle's members have caught up, and its credit has been given back.
    CaughtUp,
    HubStopped,
}

/// One member's requests in a row.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub member: StreamId,
    pub requests: Vec<Request>,
    pub permit: Permit,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Register(Name),
    Hello(Box<Hello>),
    Command(Command),
    /// A session's line, with its number. The error is for the member to read.
    Numbered(u64, Result<Command, String>),
    NextPage(Listing),
    /// The line was wrong. Through the hub, the answer keeps its place among the others.
    Refuse(String),
    Disconnect,
}

impl Request {
    pub fn command(&self) -> Option<&Command> {
        match self {
            Self::Command(command) | Self::Numbered(_, Ok(command)) => Some(command),
            _ => None,
        }
    }

    /// Whether it has no effect but an answer to its member.
    pub fn is_question(&self) -> bool {
        use Command::{Help, History, Mark, Rooms, Who};
        matches!(self, Self::NextPage(_) | Self::Refuse(_) | Self::Numbered(_, Err(_)))
            || matches!(self.command(), Some(Help | History(..) | Mark | Rooms | Who))
    }
}

/// How a member gets a room's lines.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Form {
    Plain,
    /// With their ids, for a session.
    Numbered,
}

/// Lines for a room, in each form. A form that no member of the shard takes is empty.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Texts {
    pub plain: String,
    pub numbered: String,
}

/// What one run means for one shard. The credit goes back when every shard has dropped its clone.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Bundle {
    pub deliveries: Vec<Delivery>,
    #[serde(skip, default = "no_credit")]
    pub permit: Credit,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Delivery {
    /// To each member of the room, except one.
    Room(RoomKey, Option<StreamId>, Texts),
    Member(StreamId, String),
    /// Its name is accepted.
    Admit(StreamId, Form),
    Enter(RoomKey, StreamId, Form),
    Exit(RoomKey, StreamId),
    /// The list that was just written has another page.
    MorePages(StreamId, Listing),
    Close(StreamId),
}

/// Dropping it releases its credit.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Permit {
    pub shard: Address<ToShard>,
    pub member: StreamId,
    pub cost: usize,
    /// For the lines, which no stream holds any longer.
    #[serde(skip)]
    pub memory: MemoryCharge,
}

impl Drop for Permit {
    fn drop(&mut self) {
        // A shard that has stopped needs no credit.
        let _ = self.shard.send(ToShard(ShardMail::Released { member: self.member, cost: self.cost }));
    }
}

/// What a bundle holds until its members have taken it: a speaker's permit, or a count of what NATS has sent.
pub(super) type Credit = Arc<dyn Debug + Send + Sync>;

pub(super) fn no_credit() -> Credit {
    Arc::new(())
}

/// Work that the hub has given a shard. Dropping it tells the hub that it is done.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Load {
    pub hub: Address<ToHub>,
    pub work: usize,
}

impl Drop for Load {
    fn drop(&mut self) {
        // The hub is gone only during a shutdown.
        let _ = self.hub.send(ToHub(HubMail::Done(self.work)));
    }
}
