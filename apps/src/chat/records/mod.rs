//! What is stored in JetStream. Every later release must read it: `docs/chat-nats.md` has the format.

pub mod backlog;
pub mod event;

use crate::chat::digest::{Digest, SessionId};
use crate::chat::sessions::{Said, Session};
use crate::chat::text::{Name, RoomKey, printable};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const FORMAT: u32 = 2;
/// Stands for the maker of a record after which the chat may have no running server.
pub const NO_SERVER: u64 = 0;
/// Each record has this many ids for its lines.
pub const MOST_LINES: usize = 64;
/// In bytes, about.
pub const LARGEST_RECORD: usize = 24 * 1024;
/// As much as any reader of JSON keeps.
const HIGHEST_ID: u64 = 1 << 53;
/// The log keeps a number of records for each subject. So few subjects leave its room to the lines.
const NAME_SUBJECTS: u64 = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Who made it: one run of one server.
    pub server: u64,
    /// With `server`, what it is known by. 0 if a repeat does no harm.
    pub ticket: u64,
    pub body: Body,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Name(NameChange),
    Lines(Lines),
    /// NATS has lost records, whose ids went up to this one.
    Lost(u64),
    /// Its server is running, or with `NO_SERVER` one has shut down.
    Mark,
    /// Of format 1: lines in records up to this sequence number may have been removed.
    Trimmed(u64),
}

/// With a holder it is a claim. Without, it frees the name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NameChange {
    pub key: Arc<str>,
    pub holder: Option<Holder>,
    /// The sequence number, in the stream of names, of the claim that it is or ends.
    #[serde(default)]
    pub revision: u64,
    /// The holder's session ends too.
    #[serde(default)]
    pub is_quit: bool,
    /// The holder is known to have been there for the lines up to this id.
    #[serde(default)]
    pub read_until: u64,
}

/// A member of the server that made the record.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Holder {
    pub member: u64,
    pub name: Name,
    pub room: Name,
    pub session: Option<Session>,
    /// The numbers of the session's latest lines, for a server that has missed those.
    #[serde(default)]
    pub said: Said,
}

/// One member's lines in a row.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lines {
    pub log: Log,
    pub speaker: u64,
    /// With the number that it gave the line.
    pub author: Option<(Session, u64)>,
    /// In a server's log, the member that they are for.
    pub to: Option<u64>,
    pub seconds: u64,
    /// Without their endings. That of a private message is stored apart.
    pub texts: Vec<String>,
}

/// Whose lines they are.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Log {
    Room(RoomKey),
    Session(SessionId),
    /// The private lines for those of its members that have no session.
    Server(u64),
}

impl Log {
    pub fn subject(&self) -> String {
        match self {
            Self::Room(key) => format!("room.{}", Digest::of(key)),
            Self::Session(id) => format!("session.{id}"),
            Self::Server(id) => format!("server.{id}"),
        }
    }

    pub fn is_private(&self) -> bool {
        !matches!(self, Self::Room(_))
    }
}

/// Those whom lines are for: a log's readers, or in a server's log one member.
pub type Readers = (Log, Option<u64>);

impl Lines {
    pub fn readers(&self) -> Readers {
        (self.log.clone(), self.to)
    }

    /// With their endings. Anyone who can reach NATS can store a text, so it is made safe again.
    pub fn texts(&self) -> impl Iterator<Item = String> {
        self.texts.iter().take(MOST_LINES).map(|text| printable(text) + "\n")
    }
}

impl NameChange {
    pub fn release(key: &Arc<str>, revision: u64) -> Self {
        Self { key: key.clone(), holder: None, revision, is_quit: false, read_until: 0 }
    }
}

impl Record {
    pub fn new(server: u64, ticket: u64, body: Body) -> Self {
        Self { format: FORMAT, server, ticket, body }
    }

    pub fn subject(&self) -> String {
        match &self.body {
            Body::Name(change) => {
                // One name's changes share a subject, so that the log drops a claim before its release.
                let sum: u64 = change.key.bytes().map(u64::from).sum();
                format!("state.names.{}", sum % NAME_SUBJECTS)
            }
            Body::Lines(lines) => format!("lines.{}", lines.log.subject()),
            Body::Lost(_) | Body::Trimmed(_) => "state.lost".into(),
            Body::Mark => "state.mark".into(),
        }
    }

    pub fn identity(&self) -> Option<(u64, u64)> {
        (self.ticket != 0).then_some((self.server, self.ticket))
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has no map, and so nothing that JSON cannot hold")
    }

    pub fn decode(payload: &[u8]) -> Result<Self, String> {
        let record: Self = serde_json::from_slice(payload).map_err(|error| error.to_string())?;
        match &record.body {
            _ if !(1..=FORMAT).contains(&record.format) => Err(format!("it has format {}", record.format)),
            Body::Name(NameChange { key, holder: Some(holder), .. }) if holder.name.key != *key => {
                Err("its key is wrong".into())
            }
            Body::Lost(id) if *id > HIGHEST_ID => Err("its id is too high".into()),
            Body::Trimmed(sequence) if *sequence > HIGHEST_ID => Err("its sequence number is too high".into()),
            _ => Ok(record),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_2_is_read_and_written_under_its_subjects() {
        let session = r#"{"id":"000102030405060708090a0b0c0d0e0f","start":5}"#;
        let holder = format!(r#"{{"member":3,"name":"Ann","room":"Den","session":{session},"said":[9,3]}}"#);
        let rest = r#""revision":4,"is_quit":false,"read_until":8"#;
        let name = |holder| format!(r#"{{"name":{{"key":"ann","holder":{holder},{rest}}}}}"#);
        let lines = |log| {
            format!(
                r#"{{"lines":{{"log":{log},"speaker":3,"author":[{session},9],"to":4,"seconds":6,"texts":["<Ann> hi"]}}}}"#
            )
        };
        for (body, subject) in [
            (name(&*holder), "state.names.5"),
            (name("null"), "state.names.5"),
            (r#"{"lost":7}"#.into(), "state.lost"),
            (r#""mark""#.into(), "state.mark"),
            (lines(r#"{"room":"a.*.>"}"#), "lines.room.c362237a8cd263e8e9d748d3e6855cfe"),
            (
                lines(r#"{"session":"000102030405060708090a0b0c0d0e0f"}"#),
                "lines.session.000102030405060708090a0b0c0d0e0f",
            ),
            (lines(r#"{"server":8}"#), "lines.server.8"),
        ] {
            let stored = format!(r#"{{"format":2,"server":1,"ticket":2,"body":{body}}}"#);
            let record = Record::decode(stored.as_bytes()).unwrap();
            assert_eq!((record.encode(), &*record.subject()), (stored.into_bytes(), subject));
        }
    }

    #[test]
    fn a_record_of_another_format_is_refused() {
        let stored = br#"{"format":3,"server":1,"ticket":2,"body":{"lost":7}}"#;
        assert_eq!(Record::decode(stored).unwrap_err(), "it has format 3");
    }
}
