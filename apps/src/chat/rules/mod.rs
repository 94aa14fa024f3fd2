//! The chat's state and rules, which are the same on one server and on many.
//!
//! A request is carried out in two steps. [`Chat::decide`] checks it, and gives the [`Change`] that it asks for.
//! [`Chat::apply`] makes that. A lone server takes both steps at once. With NATS, the change is stored between them, and
//! each server that it concerns applies it.

mod answers;
mod changes;
mod pages;

use super::digest::SessionId;
use super::history::{History, HistoryLimits};
use super::member::MemberId;
use super::rooms::{Place, Rooms};
use super::sessions::{Session, Sessions};
use super::text::{Name, RoomKey};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Member {
    pub name: Name,
    pub place: Place,
    pub session: Option<Session>,
}

/// What others can see of a request.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Change {
    Enter(Entry),
    /// With the id up to which a session has the room's lines.
    Join(Name, Option<u64>),
    Rename(Name),
    Leave,
    /// As `Leave`, and its session ends too.
    Quit,
    Say(Speech),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub name: Name,
    pub room: Name,
    pub session: Option<Session>,
    /// The session has every line up to this id.
    pub after: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Speech {
    pub audience: Audience,
    /// With the number that it gave the line.
    pub author: Option<(Session, u64)>,
    /// As a member without a session gets it, with its ending.
    pub text: String,
    /// Since 1970.
    pub seconds: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Audience {
    Room(RoomKey),
    Session(SessionId),
    /// One that has no session.
    Member(MemberId),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Chat {
    pub members: BTreeMap<MemberId, Member>,
    /// Members by the keys of their names.
    pub names: BTreeMap<Arc<str>, MemberId>,
    pub rooms: Rooms,
    pub history: History,
    pub sessions: Sessions,
}

impl Chat {
    pub fn new(limits: HistoryLimits) -> Self {
        Self { history: History::new(limits), ..Self::default() }
    }

    /// Those connected to this server. Their ids sort before all remote ones.
    pub fn local_members(&self) -> impl Iterator<Item = (&MemberId, &Member)> {
        self.members.iter().take_while(|(id, _)| id.connection().is_some())
    }

    /// Sends a notice to each session that is connected to this server.
    pub fn tell_sessions(&mut self, notice: &str) {
        let sessions = self.local_members().filter(|(_, member)| member.session.is_some());
        let ids: Vec<_> = sessions.map(|(&id, _)| id).collect();
        for id in ids {
            self.send(id, notice.into());
        }
    }

    pub fn send(&mut self, id: MemberId, text: String) {
        self.rooms.outgoing.send_to(id, text);
    }
}
