//! What is stored in JetStream. Every later release must read it: `docs/chat-nats.md` has the format.

use crate::chat::digest::Digest;
use crate::chat::history::LogKey;
use crate::chat::message::RoomKey;
use crate::chat::sessions::{Session, SessionId};
use crate::chat::text::{Name, printable};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const FORMAT: u32 = 1;
/// Each record has this many ids for its lines.
pub const MOST_LINES: usize = 64;

pub const NAMES: &str = "state.name";
pub const TRIMMED: &str = "state.trimmed";

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Who stored it: one run of one server.
    pub server: u64,
    /// By which that server knows it again. 0 if no member waits for it.
    pub ticket: u64,
    pub body: Body,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    /// Without a holder, the name is free.
    Name {
        key: Arc<str>,
        holder: Option<Holder>,
    },
    Lines(Lines),
    /// Lines in records up to this sequence number may have been removed.
    Trimmed(u64),
}

/// A member of the server that stored the record.
#[derive(Debug, Serialize, Deserialize)]
pub struct Holder {
    pub member: u64,
    pub name: Name,
    pub room: Name,
    pub session: Option<Session>,
}

/// One member's lines in a row.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lines {
    pub log: Log,
    pub speaker: u64,
    /// With the number that it gave the line.
    pub author: Option<(Session, u64)>,
    /// In a server's log, the member that they are for.
    pub to: Option<u64>,
    pub seconds: u64,
    /// Without their endings.
    pub texts: Vec<String>,
}

/// The lines that a server can ask to get.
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
            Self::Room(key) => format!("lines.room.{}", Digest::of(key)),
            Self::Session(id) => format!("lines.session.{id}"),
            Self::Server(id) => format!("lines.server.{id}"),
        }
    }

    pub fn history_key(&self) -> Option<LogKey> {
        match self {
            Self::Room(key) => Some(LogKey::Room(key.clone())),
            Self::Session(id) => Some(LogKey::Private(*id)),
            Self::Server(_) => None,
        }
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

impl Record {
    pub fn new(server: u64, ticket: u64, body: Body) -> Self {
        Self { format: FORMAT, server, ticket, body }
    }

    pub fn subject(&self) -> String {
        match &self.body {
            Body::Name { key, .. } => format!("{NAMES}.{}", Digest::of(key)),
            Body::Lines(lines) => lines.log.subject(),
            Body::Trimmed(_) => TRIMMED.into(),
        }
    }

    /// JetStream stores one record with this id. A session's line has the same on every server.
    pub fn message_id(&self) -> Option<String> {
        match &self.body {
            Body::Lines(Lines { author: Some((Session { id, start }, number)), texts, .. }) => {
                Some(Digest::of(&format!("{id} {start} {number} {}", texts.concat())).to_string())
            }
            Body::Lines(_) => Some(format!("{}.{}", self.server, self.ticket)),
            Body::Name { .. } | Body::Trimmed(_) => None,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has no map, and so nothing that JSON cannot hold")
    }

    pub fn decode(payload: &[u8]) -> Result<Self, String> {
        let record: Self = serde_json::from_slice(payload).map_err(|error| error.to_string())?;
        match &record.body {
            _ if record.format != FORMAT => Err(format!("it has format {}", record.format)),
            Body::Name { key, holder: Some(holder) } if holder.name.key != *key => Err("its key is wrong".into()),
            _ => Ok(record),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_written_under_its_subjects() {
        let session = r#"{"id":"000102030405060708090a0b0c0d0e0f","start":5}"#;
        let holder = format!(r#"{{"member":3,"name":"Ann","room":"Den","session":{session}}}"#);
        let lines = |log| {
            format!(
                r#"{{"lines":{{"log":{log},"speaker":3,"author":[{session},9],"to":4,"seconds":6,"texts":["<Ann> hi"]}}}}"#
            )
        };
        for (body, subject) in [
            (format!(r#"{{"name":{{"key":"ann","holder":{holder}}}}}"#), "state.name.49915e0d7d4b402e3017d010bc1c0e83"),
            (r#"{"name":{"key":"ann","holder":null}}"#.into(), "state.name.49915e0d7d4b402e3017d010bc1c0e83"),
            (r#"{"trimmed":7}"#.into(), "state.trimmed"),
            (lines(r#"{"room":"a.*.>"}"#), "lines.room.c362237a8cd263e8e9d748d3e6855cfe"),
            (
                lines(r#"{"session":"000102030405060708090a0b0c0d0e0f"}"#),
                "lines.session.000102030405060708090a0b0c0d0e0f",
            ),
            (lines(r#"{"server":8}"#), "lines.server.8"),
        ] {
            let stored = format!(r#"{{"format":1,"server":1,"ticket":2,"body":{body}}}"#);
            let record = Record::decode(stored.as_bytes()).unwrap();
            assert_eq!((record.encode(), &*record.subject()), (stored.into_bytes(), subject));
        }
    }

    #[test]
    fn a_record_of_another_format_is_refused() {
        let stored = br#"{"format":2,"server":1,"ticket":2,"body":{"trimmed":7}}"#;
        assert_eq!(Record::decode(stored).unwrap_err(), "it has format 2");
    }
}
