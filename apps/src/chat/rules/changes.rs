//! What each change does, and who is told.

use super::{Audience, Change, Chat, Entry, Member, Speech};
use crate::chat::digest::SessionId;
use crate::chat::history::LogKey;
use crate::chat::listing::{Listing, Position};
use crate::chat::member::MemberId;
use crate::chat::message::Form;
use crate::chat::rooms::Place;
use crate::chat::sessions::{Said, Session};
use crate::chat::text::Name;

/// How many of a room's lines a session gets on entering it.
const RECENT_LINES: usize = 50;

impl Chat {
    pub fn apply(&mut self, id: MemberId, change: Change) {
        match change {
            Change::Enter(entry) => self.enter(id, entry),
            Change::Join(room, after) => self.join(id, &room, after),
            Change::Rename(name) => self.rename(id, name),
            Change::Leave | Change::Quit => self.leave(id, &change),
            Change::Say(speech) => self.say(id, speech),
        }
    }

    fn enter(&mut self, id: MemberId, Entry { name, room, session, after }: Entry) {
        let kept_place = session.and_then(|session| self.take_over(session, id, &name, &room));
        let mut place = kept_place.unwrap_or_else(|| self.rooms.enter(&room, id, &name));
        let Some(session) = session else {
            self.rooms.listen(&mut place, id, Form::Plain);
            return self.admit(id, Member { name, place, session: None });
        };
        let is_known = self.sessions.is_known(session.id);
        self.sessions.attach(session, id);
        self.send(id, format!("= session {} {}\n", session.start, self.sessions.highest_said(session.id)));
        self.admit(id, Member { name, place, session: Some(session) });

        let latest = self.history.latest();
        let position = match after {
            None => self.recent_lines(&room),
            // An id from the future is another chat's, or from before the clock was set back.
            Some(after) if after > latest => Position { room: 0, private: latest },
            Some(after) if is_known => Position { room: after, private: after },
            // It may never have had a private line, so it is told of no gap in those.
            Some(after) => {
                Position { room: after, private: after.max(self.history.kept_after(&LogKey::Private(session.id))) }
            }
        };
        self.send_page(id, Listing::Missed(position));
    }

    /// A connection that the session still has is one whose loss has not been noticed yet. Returns its place, if the
    /// new one can have that.
    fn take_over(&mut self, session: Session, id: MemberId, name: &Name, room: &Name) -> Option<Place> {
        let old_id = self.sessions.member_of(session.id)?;
        let old = self.members.remove(&old_id)?;
        self.names.remove(&old.name.key);
        let is_unchanged = old.name == *name && old.place.room.key == room.key;
        let place = is_unchanged.then(|| self.rooms.replace(&old.place, old_id, id));
        if !is_unchanged {
            self.rooms.leave(&old.place, old_id, &old.name);
        }
        self.send(old_id, "= replaced\n".into());
        self.rooms.outgoing.close(old_id);
        place
    }

    fn admit(&mut self, id: MemberId, member: Member) {
        let Member { name, place, session } = &member;
        self.rooms.outgoing.admit(id, if session.is_some() { Form::Numbered } else { Form::Plain });
        self.send(id, format!("* welcome, {name}: you are in {}, and /help lists the commands\n", place.room));
        self.names.insert(name.key.clone(), id);
        self.members.insert(id, member);
    }

    fn recent_lines(&self, room: &Name) -> Position {
        let room = self.history.before_last(&LogKey::Room(room.key.clone()), RECENT_LINES);
        Position { room, private: self.history.latest() }
    }

    /// The room is told now, however long the stream takes to flush.
    fn leave(&mut self, id: MemberId, change: &Change) {
        self.see_off(id, change);
        let Some(Member { name, place, session }) = self.members.remove(&id) else { return };
        self.names.remove(&name.key);
        self.rooms.leave(&place, id, &name);
        match session {
            Some(session) if matches!(change, Change::Quit) => self.forget(session.id),
            Some(session) => self.detach(session.id),
            None => {}
        }
    }

    /// Ends the connection of a member who leaves or quits.
    pub fn see_off(&mut self, id: MemberId, change: &Change) {
        if matches!(change, Change::Quit) {
            self.send(id, "* goodbye\n".into());
        }
        self.rooms.outgoing.close(id);
    }

    /// For a session that has come before the oldest record of names, so that what it has said is remembered.
    pub fn learn_of(&mut self, session: Session) {
        if !self.sessions.is_known(session.id) {
            self.sessions.attach(session, MemberId::Remote { server: 0, number: 0 });
            self.detach(session.id);
        }
    }

    fn detach(&mut self, session: SessionId) {
        if let Some(longest_away) = self.sessions.detach(session) {
            self.forget(longest_away);
        }
    }

    fn forget(&mut self, session: SessionId) {
        self.sessions.remove(session);
        self.history.remove(&LogKey::Private(session));
    }

    fn say(&mut self, speaker: MemberId, Speech { audience, author, text, seconds }: Speech) {
        if let Some((session, number)) = author {
            self.sessions.note_said(session, Said::only(number));
        }
        match audience {
            Audience::Room(room) => {
                let author = author.map(|(session, number)| (session.id, number));
                // The session may have come back on another connection since it spoke.
                let speaker = author.and_then(|(session, _)| self.sessions.member_of(session)).unwrap_or(speaker);
                let line = self.history.new_line(seconds, author, text);
                self.rooms.tell(&room, Some(speaker), &line.text, || line.numbered(None));
                if let Some(Member { place, session: Some(session), .. }) = self.members.get(&speaker)
                    && place.listens.is_some()
                    && place.room.key == room
                {
                    self.send(speaker, line.numbered(Some(session.id)));
                }
                self.history.keep(LogKey::Room(room), line);
            }
            Audience::Session(session) => {
                let line = self.history.new_line(seconds, None, text);
                // Otherwise it comes in its place among the lines that the session has missed.
                if let Some(id) = self.sessions.member_of(session)
                    && self.members[&id].place.listens.is_some()
                {
                    self.send(id, line.numbered(None));
                }
                self.history.keep(LogKey::Private(session), line);
            }
            Audience::Member(id) => self.send(id, text),
        }
    }

    fn join(&mut self, id: MemberId, room: &Name, after: Option<u64>) {
        let Some(mut member) = self.members.get(&id).cloned() else { return };
        self.rooms.leave(&member.place, id, &member.name);
        member.place = self.rooms.enter(room, id, &member.name);
        self.send(id, format!("* you are now in {}\n", member.place.room));
        let has_session = member.session.is_some();
        if !has_session {
            self.rooms.listen(&mut member.place, id, Form::Plain);
        }
        self.members.insert(id, member);
        if has_session {
            let mut position = self.recent_lines(room);
            if let Some(after) = after {
                // As in a hello, an id from the future says nothing of what the session has.
                position.room = if after > self.history.latest() { 0 } else { after };
            }
            self.send_page(id, Listing::Missed(position));
        }
    }

    fn rename(&mut self, id: MemberId, new: Name) {
        let Some(member) = self.members.get(&id).cloned() else { return };
        self.names.remove(&member.name.key);
        self.names.insert(new.key.clone(), id);
        self.rooms.notify(&member.place.room, id, &format!("* {} is now known as {new}\n", member.name));
        self.send(id, format!("* you are now known as {new}\n"));
        self.members.insert(id, Member { name: new, ..member });
    }
}
