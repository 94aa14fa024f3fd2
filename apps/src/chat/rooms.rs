//! Who is in which room, and so which shards must get what.

use super::listing::Listing;
use super::member::MemberId;
use super::message::{Delivery, Form, Texts};
use super::text::{Name, RoomKey};
use maypole::StreamId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Work is counted in bytes that a broadcast writes. This is what each write costs besides.
const WRITE_WORK: usize = 64;
/// A text for one member is also put together for it alone, and takes a system call of its own.
const DIRECT_WORK: usize = 4096;
const DIRECT_WORK_PER_BYTE: usize = 16;

/// Deliveries that are yet to be sent.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Outgoing {
    /// With the work that they are.
    by_shard: BTreeMap<usize, (Vec<Delivery>, usize)>,
}

impl Outgoing {
    fn add(&mut self, shard: usize, delivery: Delivery, work: usize) {
        let (deliveries, total) = self.by_shard.entry(shard).or_default();
        deliveries.push(delivery);
        *total += work;
    }

    fn add_for(&mut self, member: MemberId, delivery: impl FnOnce(StreamId) -> Delivery, work: usize) {
        if let Some((shard, stream)) = member.connection() {
            self.add(shard, delivery(stream), work);
        }
    }

    pub fn send_to(&mut self, member: MemberId, text: String) {
        let work = DIRECT_WORK + DIRECT_WORK_PER_BYTE * text.len();
        self.add_for(member, |stream| Delivery::Member(stream, text), work);
    }

    pub fn send_page(&mut self, member: MemberId, text: String, rest: Option<Listing>) {
        self.send_to(member, text);
        if let Some(rest) = rest {
            self.add_for(member, |stream| Delivery::MorePages(stream, rest), 0);
        }
    }

    pub fn admit(&mut self, member: MemberId, form: Form) {
        self.add_for(member, |stream| Delivery::Admit(stream, form), 0);
    }

    pub fn close(&mut self, member: MemberId) {
        self.add_for(member, Delivery::Close, DIRECT_WORK);
    }

    /// A line, in both forms, for the listeners of `room` on one shard.
    fn send_to_room(
        &mut self,
        shard: usize,
        listeners: Listeners,
        room: &RoomKey,
        except: Option<StreamId>,
        [plain, numbered]: [&str; 2],
    ) {
        let plain = if listeners.plain > 0 { plain } else { "" };
        let numbered = if listeners.numbered > 0 { numbered } else { "" };
        let (deliveries, work) = self.by_shard.entry(shard).or_default();
        *work = work.saturating_add(listeners.plain * plain.len() + listeners.numbered * numbered.len());
        match deliveries.last_mut() {
            // A speaker's lines in a row take one write to each member.
            Some(Delivery::Room(key, skipped, texts)) if key == room && *skipped == except => {
                texts.plain.push_str(plain);
                texts.numbered.push_str(numbered);
            }
            _ => {
                let texts = Texts { plain: plain.into(), numbered: numbered.into() };
                let work = (listeners.plain + listeners.numbered) * WRITE_WORK;
                self.add(shard, Delivery::Room(room.clone(), except, texts), work);
            }
        }
    }

    pub fn work(&self) -> usize {
        self.by_shard.values().map(|(_, work)| work).sum()
    }

    pub fn collect(&mut self) -> BTreeMap<usize, (Vec<Delivery>, usize)> {
        std::mem::take(&mut self.by_shard)
    }
}

/// How many members of a room get its lines on one shard, in each form.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Listeners {
    plain: usize,
    numbered: usize,
}

impl Listeners {
    fn of(&mut self, form: Form) -> &mut usize {
        if form == Form::Plain { &mut self.plain } else { &mut self.numbered }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Room {
    /// As its first member spelled it.
    name: Name,
    /// By their numbers, and so in the order in which they came.
    members: BTreeMap<u64, MemberId>,
    /// For each shard that has any.
    shards: BTreeMap<usize, Listeners>,
}

impl Room {
    fn new(name: &Name) -> Self {
        Self { name: name.clone(), members: BTreeMap::new(), shards: BTreeMap::new() }
    }
}

/// Where a member is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Place {
    /// As those who are there know it.
    pub room: Name,
    number: u64,
    /// `None` while it does not get the room's lines as they are said.
    pub listens: Option<Form>,
}

/// A room exists while it has members. The lobby always does.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Rooms {
    pub lobby: Name,
    pub outgoing: Outgoing,
    rooms: BTreeMap<RoomKey, Room>,
    entries: u64,
}

impl Default for Rooms {
    fn default() -> Self {
        let lobby = Name::new("lobby").expect("it follows the rules for names");
        let rooms = [(lobby.key.clone(), Room::new(&lobby))].into();
        Self { rooms, outgoing: Outgoing::default(), lobby, entries: 0 }
    }
}

impl Rooms {
    /// Tells those who are there. Follow it with `listen`.
    pub fn enter(&mut self, room: &Name, id: MemberId, member: &Name) -> Place {
        self.notify(room, id, &format!("* {member} joined\n"));
        self.entries += 1;
        let room = self.rooms.entry(room.key.clone()).or_insert_with(|| Room::new(room));
        room.members.insert(self.entries, id);
        Place { room: room.name.clone(), number: self.entries, listens: None }
    }

    /// From now on the member gets the room's lines.
    pub fn listen(&mut self, place: &mut Place, id: MemberId, form: Form) {
        let Some(room) = self.rooms.get_mut(&place.room.key).filter(|_| place.listens.is_none()) else { return };
        let Some((shard, stream)) = id.connection() else { return };
        place.listens = Some(form);
        *room.shards.entry(shard).or_default().of(form) += 1;
        self.outgoing.add(shard, Delivery::Enter(place.room.key.clone(), stream, form), 0);
    }

    fn stop_listening(&mut self, place: &Place, id: MemberId) {
        let Some((form, room)) = place.listens.zip(self.rooms.get_mut(&place.room.key)) else { return };
        let Some((shard, stream)) = id.connection() else { return };
        *room.shards.entry(shard).or_default().of(form) -= 1;
        room.shards.retain(|_, listeners| *listeners != Listeners::default());
        self.outgoing.add(shard, Delivery::Exit(place.room.key.clone(), stream), 0);
    }

    pub fn leave(&mut self, place: &Place, id: MemberId, member: &Name) {
        self.stop_listening(place, id);
        let Place { room, number, .. } = place;
        if let Some(Room { members, .. }) = self.rooms.get_mut(&room.key) {
            members.remove(number);
            if members.is_empty() && room.key != self.lobby.key {
                self.rooms.remove(&room.key);
            }
        }
        self.notify(room, id, &format!("* {member} left\n"));
    }

    /// Gives a member's place to its new connection, and tells nobody. Follow it with `listen`.
    pub fn replace(&mut self, place: &Place, old: MemberId, new: MemberId) -> Place {
        self.stop_listening(place, old);
        if let Some(room) = self.rooms.get_mut(&place.room.key) {
            room.members.insert(place.number, new);
        }
        Place { listens: None, ..place.clone() }
    }

    /// Sends a notice to everyone in the room but `cause`.
    pub fn notify(&mut self, room: &Name, cause: MemberId, line: &str) {
        self.tell(&room.key, Some(cause), line, || line.into());
    }

    /// Sends a line to everyone in the room but `speaker`.
    pub fn tell(&mut self, room: &RoomKey, speaker: Option<MemberId>, plain: &str, numbered: impl FnOnce() -> String) {
        let Some(Room { shards, .. }) = self.rooms.get(room) else { return };
        let numbered = shards.values().any(|listeners| listeners.numbered > 0).then(numbered).unwrap_or_default();
        for (&shard, &listeners) in shards {
            let except =
                speaker.and_then(MemberId::connection).and_then(|(own, stream)| (own == shard).then_some(stream));
            self.outgoing.send_to_room(shard, listeners, room, except, [plain, &numbered]);
        }
    }

    /// As those who are there know it.
    pub fn spelling<'a>(&'a self, room: &'a Name) -> &'a Name {
        self.rooms.get(&room.key).map_or(room, |room| &room.name)
    }

    pub fn size(&self, room: &Name) -> usize {
        self.rooms.get(&room.key).map_or(0, |room| room.members.len())
    }

    /// The room's members with their numbers, from `first` on.
    pub fn members(&self, room: &Name, first: u64) -> impl Iterator<Item = (&u64, &MemberId)> {
        self.rooms.get(&room.key).into_iter().flat_map(move |room| room.members.range(first..))
    }

    /// Each room's name and size, from the key `first` on.
    pub fn list(&self, first: RoomKey) -> impl Iterator<Item = (&Name, usize)> {
        self.rooms.range(first..).map(|(_, room)| (&room.name, room.members.len()))
    }
}
