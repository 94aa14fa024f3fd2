//! Turns the requests of this server's members into records.

use super::{Backbone, NATS_AWAY, TICKS_TO_WAIT, Wait};
use crate::chat::KIB;
use crate::chat::command::Command;
use crate::chat::digest::SessionId;
use crate::chat::member::MemberId;
use crate::chat::message::Request;
use crate::chat::records::event::Order;
use crate::chat::records::{Body, Holder, Lines, Log, MOST_LINES, NameChange, Readers, Record};
use crate::chat::rules::{Audience, Change, Chat, Entry, Speech};
use crate::chat::sessions::Session;
use crate::chat::text::Name;
use std::collections::VecDeque;
use std::iter;
use std::sync::Arc;
use std::time::SystemTime;

/// A record ends with the line that reaches this size.
const RECORD_SIZE: usize = 16 * KIB;
/// More than a record's other fields and its headers take.
const RECORD_OVERHEAD: usize = KIB;

/// How long a line is in JSON. It has no control characters but tab.
fn stored_size(text: &str) -> usize {
    text.len() + text.matches(['"', '\\', '\t']).count() + 3
}

/// Whether its answer could be wrong for a client that has just seen something on another server.
fn needs_sync(chat: &Chat, request: &Request) -> bool {
    let is_taken = |name: &Name| chat.names.contains_key(&name.key);
    match (request, request.command()) {
        (Request::Register(name), _) | (_, Some(Command::Nick(name))) => is_taken(name),
        (Request::Hello(_), _) | (_, Some(Command::Who | Command::Rooms | Command::History(..))) => true,
        (_, Some(Command::Msg(name, _))) => !is_taken(name),
        _ => false,
    }
}

impl Backbone {
    /// Answers the member's first request, and removes it. False if it must wait, until it is `Finished`.
    pub fn answer_first(
        &mut self,
        chat: &mut Chat,
        id: MemberId,
        requests: &mut VecDeque<Request>,
        now: SystemTime,
    ) -> bool {
        if let Some(Wait::Reclaim { has_requests, .. }) = self.waits.get_mut(&id) {
            *has_requests = true;
            return false;
        }
        match self.try_first(chat, id, requests, now) {
            Some(wait) => {
                self.waits.insert(id, wait);
                false
            }
            None => {
                requests.pop_front();
                true
            }
        }
    }

    fn try_first(
        &mut self,
        chat: &mut Chat,
        id: MemberId,
        requests: &VecDeque<Request>,
        now: SystemTime,
    ) -> Option<Wait> {
        let request = requests.front()?;
        let is_synced = self.synced.remove(&id);
        if matches!(request, Request::Hello(hello) if self.is_abandoned(id, hello.session)) {
            chat.rooms.outgoing.close(id);
            return None;
        }
        if !is_synced && self.outage.is_none() && needs_sync(chat, request) {
            let ticket = self.new_ticket(id);
            self.connection.send(Order::Sync(ticket));
            return Some(Wait::Sync);
        }
        let change = chat.decide(id, request, now)?;
        if matches!(change, Change::Leave | Change::Quit) {
            return self.release(chat, id, change);
        }
        if let Some(ticks) = self.outage {
            if matches!(request, Request::Hello(_)) {
                chat.send(id, NATS_AWAY.into());
            }
            if ticks < TICKS_TO_WAIT {
                return Some(Wait::Outage);
            }
            // A session's client would take an error for a refusal of its name. This way it tries again.
            if matches!(request, Request::Hello(_)) {
                chat.rooms.outgoing.close(id);
            } else {
                chat.refuse(id, request, "not done, since this server cannot reach NATS; try again later");
            }
            return None;
        }
        if let Change::Enter(Entry { name, .. }) = &change
            && self.claims.len() >= self.most_names
            && !self.claims.contains_key(&name.key)
        {
            chat.refuse(
                id,
                request,
                &format!("the chat is full: this server has memory for {} names", self.most_names),
            );
            return None;
        }
        // A cluster of NATS 2.9 lets several replace one claim at once, but only one take a free name. So a name that
        // somebody has just given up is freed first.
        if let Change::Enter(Entry { name, .. }) | Change::Rename(name) = &change
            && let Some(claim) = self.claims.get(&name.key).filter(|_| !chat.names.contains_key(&name.key))
        {
            self.store(id, Body::Name(NameChange::release(&name.key, claim.revision)), [&name.key]);
            return Some(Wait::Sync);
        }
        if let (Change::Say(_), Some(member)) = (&change, chat.members.get(&id))
            && !self.claims.contains_key(&member.name.key)
        {
            self.claim(chat, id, &member.name, &member.place.room, member.session);
            return Some(Wait::Reclaim { has_requests: true, is_for_speech: true });
        }
        let mut count = 1;
        match (&change, chat.members.get(&id)) {
            (Change::Enter(Entry { name, room, session, .. }), _) => self.claim(chat, id, name, room, *session),
            (Change::Join(room, _), Some(member)) => self.claim(chat, id, &member.name, room, member.session),
            (Change::Rename(name), Some(member)) => self.claim(chat, id, name, &member.place.room, member.session),
            (Change::Say(speech), Some(member)) => {
                let speaker = member.name.key.clone();
                let lines = self.lines_of(chat, id, speech, requests, now);
                count = lines.texts.len();
                self.store(id, Body::Lines(lines), [&speaker]);
            }
            _ => return None,
        }
        Some(Wait::Record { change, count })
    }

    /// Whether the session has connected again while this hello waited, which must not take the session back.
    fn is_abandoned(&mut self, id: MemberId, session: SessionId) -> bool {
        let number = self.number_of(id);
        let latest = self.latest_hellos.entry(session).or_default();
        *latest = number.max(*latest);
        number < *latest
    }

    fn release(&mut self, chat: &mut Chat, id: MemberId, change: Change) -> Option<Wait> {
        let key = chat.members.get(&id).map(|member| member.name.key.clone());
        let claim = key.as_ref().and_then(|key| self.claims.get(key)).filter(|claim| claim.member == id);
        let (Some(key), Some(claim)) = (&key, claim) else {
            self.remove_member(chat, id, change, self.applied);
            return None;
        };
        let is_quit = matches!(change, Change::Quit);
        let release = NameChange { is_quit, read_until: self.applied, ..NameChange::release(key, claim.revision) };
        self.store(id, Body::Name(release), [key]);
        if let Some(session) = chat.members.get(&id).and_then(|member| member.session).filter(|_| is_quit) {
            self.connection.send(Order::Forget(session.id));
        }
        // It is closed once its name is free, so that its client can take that again at once.
        Some(Wait::Record { change, count: 1 })
    }

    pub(super) fn claim(&mut self, chat: &Chat, id: MemberId, name: &Name, room: &Name, session: Option<Session>) {
        let room = chat.rooms.spelling(room).clone();
        let said = session.map(|session| chat.sessions.said(session)).unwrap_or_default();
        let holder = Holder { member: self.number_of(id), name: name.clone(), room, session, said };
        let claim = NameChange { holder: Some(holder), ..NameChange::release(&name.key, 0) };
        // If the former name has changed meanwhile, the member's session may have moved to another server.
        let former = chat.members.get(&id).map(|member| &member.name.key);
        self.store(id, Body::Name(claim), iter::once(&name.key).chain(former));
    }

    /// `speech` is that of the first request. Speech for the room that follows it goes into the same record.
    fn lines_of(
        &mut self,
        chat: &mut Chat,
        id: MemberId,
        speech: &Speech,
        requests: &VecDeque<Request>,
        now: SystemTime,
    ) -> Lines {
        let (log, to) = self.readers_of(&speech.audience);
        if log.is_private() {
            self.whispers.note((log.clone(), to), id, None);
        }
        let without_ending = |speech: &Speech| speech.text.trim_end_matches('\n').to_owned();
        let mut texts = vec![without_ending(speech)];
        let mut size = stored_size(&speech.text);
        let is_plain_speech =
            |request: &&Request| matches!(request, Request::Command(Command::Say(_) | Command::Me(_)));
        for request in requests.iter().take(MOST_LINES).take_while(is_plain_speech).skip(1) {
            if size >= RECORD_SIZE {
                break;
            }
            let Some(Change::Say(next)) = chat.decide(id, request, now) else { break };
            size += stored_size(&next.text);
            if size + RECORD_OVERHEAD > self.largest_message {
                break;
            }
            texts.push(without_ending(&next));
        }
        Lines { log, speaker: self.number_of(id), author: speech.author, to, seconds: speech.seconds, texts }
    }

    pub(super) fn readers_of(&mut self, audience: &Audience) -> Readers {
        match *audience {
            Audience::Room(ref key) => (Log::Room(key.clone()), None),
            Audience::Session(session) => (Log::Session(session), None),
            Audience::Member(MemberId::Remote { server, number }) => (Log::Server(server), Some(number)),
            Audience::Member(local) => (Log::Server(self.server), Some(self.number_of(local))),
        }
    }

    /// The record is stored only while the names of these keys stay as they are.
    fn store<'a>(&mut self, id: MemberId, body: Body, keys: impl IntoIterator<Item = &'a Arc<str>>) {
        let as_it_is = |key: &Arc<str>| (key.clone(), self.claims.get(key).map(|claim| claim.revision));
        let expected = keys.into_iter().map(as_it_is).collect();
        let record = Record::new(self.server, self.new_ticket(id), body);
        self.connection.send(Order::Store(record, expected));
    }

    fn new_ticket(&mut self, id: MemberId) -> u64 {
        self.count += 1;
        self.tickets.insert(self.count, id);
        self.count
    }

    fn number_of(&mut self, id: MemberId) -> u64 {
        *self.numbers.entry(id).or_insert_with(|| {
            self.count += 1;
            self.by_number.insert(self.count, id);
            self.count
        })
    }
}
