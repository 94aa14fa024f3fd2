//! Who is in which room.

use super::text::Name;
use maypole::{Scope, StreamId};
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Debug)]
struct Room {
    /// As its first member spelled it.
    name: Name,
    members: Vec<StreamId>,
}

/// A room exists while it has members. The lobby always does.
#[derive(Debug)]
pub struct Rooms {
    pub lobby: Name,
    rooms: BTreeMap<Rc<str>, Room>,
}

impl Default for Rooms {
    fn default() -> Self {
        let lobby = Name::new("lobby").expect("it follows the rules for names");
        Self { rooms: [(lobby.key.clone(), Room { name: lobby.clone(), members: Vec::new() })].into(), lobby }
    }
}

impl Rooms {
    /// Tells those who are there, and returns the room's name as they know it.
    pub fn enter(&mut self, cx: &mut Scope, room: &Name, stream: StreamId, member: &Name) -> Name {
        self.tell(cx, room, stream, &format!("* {member} joined\n"));
        let room =
            self.rooms.entry(room.key.clone()).or_insert_with(|| Room { name: room.clone(), members: Vec::new() });
        room.members.push(stream);
        room.name.clone()
    }

    pub fn leave(&mut self, cx: &mut Scope, room: &Name, stream: StreamId, member: &Name) {
        self.tell(cx, room, stream, &format!("* {member} left\n"));
        if let Some(Room { members, .. }) = self.rooms.get_mut(&room.key) {
            members.retain(|&other| other != stream);
            if members.is_empty() && room.key != self.lobby.key {
                self.rooms.remove(&room.key);
            }
        }
    }

    /// Sends `line` to everyone in the room but `speaker`. The loop pauses a speaker who gets too far ahead.
    pub fn tell(&self, cx: &mut Scope, room: &Name, speaker: StreamId, line: &str) {
        for &member in self.members(room).iter().filter(|&&member| member != speaker) {
            cx.write(member, line);
        }
    }

    pub fn members(&self, room: &Name) -> &[StreamId] {
        self.rooms.get(&room.key).map_or(&[], |room| &room.members)
    }

    /// Each room's name and size.
    pub fn list(&self) -> impl Iterator<Item = (&Name, usize)> {
        self.rooms.values().map(|room| (&room.name, room.members.len()))
    }
}
