//! What each request does.

use super::{Hub, Member};
use crate::chat::command::{Command, HELP};
use crate::chat::history::LogKey;
use crate::chat::listing::{Listing, Position};
use crate::chat::message::{Form, Request};
use crate::chat::rooms::MemberId;
use crate::chat::sessions::{Hello, SessionId};
use crate::chat::text::Name;
use std::time::SystemTime;

/// How many of a room's lines a session gets on entering it.
const RECENT_LINES: usize = 50;

/// An error for the member to read.
type Refusal = String;

/// When a command came, and the number that its session gave it.
#[derive(Clone, Copy)]
struct Sent {
    time: SystemTime,
    number: Option<u64>,
}

impl Hub {
    pub(super) fn answer(&mut self, id: MemberId, request: Request, time: SystemTime) {
        let result = match (request, self.members.get(&id).cloned()) {
            (Request::Register(name), _) => self.register(id, name),
            (Request::Hello(hello), _) => self.open_session(id, *hello, time),
            (Request::Command(command), Some(member)) => self.run(id, member, command, Sent { time, number: None }),
            (Request::Numbered(number, command), Some(member)) => {
                return self.run_once(id, member, number, command, time);
            }
            (Request::NextPage(listing), Some(_)) => return self.send_page(id, listing),
            (Request::Command(_) | Request::Numbered(..) | Request::NextPage(_), None) => Ok(()),
            (Request::Refuse(refusal), _) => Err(refusal),
            (Request::Disconnect, _) => return self.disconnect(id),
        };
        if let Err(refusal) = result {
            self.send(id, format!("! {refusal}\n"));
        }
    }

    fn send(&mut self, id: MemberId, text: String) {
        self.rooms.outgoing.send_to(id, text);
    }

    /// `own` may hold it already.
    fn check_is_free(&self, name: &Name, own: Option<MemberId>) -> Result<(), Refusal> {
        match self.names.get(&name.key) {
            Some(&holder) if Some(holder) != own => Err(format!("the name {name} is taken")),
            _ => Ok(()),
        }
    }

    fn admit(&mut self, id: MemberId, member: Member) {
        let Member { name, place, session } = &member;
        self.rooms.outgoing.admit(id, if session.is_some() { Form::Numbered } else { Form::Plain });
        self.send(id, format!("* welcome, {name}: you are in {}, and /help lists the commands\n", place.room));
        self.names.insert(name.key.clone(), id);
        self.members.insert(id, member);
    }

    fn register(&mut self, id: MemberId, name: Name) -> Result<(), Refusal> {
        self.check_is_free(&name, None).map_err(|refusal| format!("{refusal}; try another"))?;
        let mut place = self.rooms.enter(&self.rooms.lobby.clone(), id, &name);
        self.rooms.listen(&mut place, id, Form::Plain);
        self.admit(id, Member { name, place, session: None });
        Ok(())
    }

    /// A connection that the session still has is one whose loss the server has not noticed yet.
    fn open_session(
        &mut self,
        id: MemberId,
        Hello { token, name, room, after }: Hello,
        time: SystemTime,
    ) -> Result<(), Refusal> {
        let old_id = self.sessions.member_with(&token);
        self.check_is_free(&name, old_id).map_err(|refusal| format!("{refusal}; try another"))?;
        let mut kept_place = None;
        if let Some(old_id) = old_id
            && let Some(old) = self.members.remove(&old_id)
        {
            self.names.remove(&old.name.key);
            if old.name == name && old.place.room.key == room.key {
                kept_place = Some(self.rooms.replace(&old.place, old_id, id));
            } else {
                self.rooms.leave(&old.place, old_id, &old.name);
            }
            self.send(old_id, "= replaced\n".into());
            self.rooms.outgoing.close(old_id);
        }
        let place = kept_place.unwrap_or_else(|| self.rooms.enter(&room, id, &name));
        let (session, is_known) = self.sessions.attach(token, id, time);
        self.send(id, format!("= session {}\n", self.sessions.describe(session)));
        self.admit(id, Member { name, place, session: Some(session) });

        let latest = self.history.latest();
        let position = match after {
            None => self.recent_lines(&room),
            // An id from the future is another server's, or from before the clock was set back.
            Some(after) if after > latest => Position { room: 0, private: latest },
            Some(after) => Position { room: after, private: if is_known { after } else { latest } },
        };
        self.send_page(id, Listing::Missed(position));
        Ok(())
    }

    fn recent_lines(&self, room: &Name) -> Position {
        let room = self.history.before_last(&LogKey::Room(room.key.clone()), RECENT_LINES);
        Position { room, private: self.history.latest() }
    }

    /// The room is told now, however long the stream takes to flush.
    fn disconnect(&mut self, id: MemberId) {
        if let Some(Member { name, place, session }) = self.members.remove(&id) {
            self.names.remove(&name.key);
            self.rooms.leave(&place, id, &name);
            if let Some(longest_away) = session.and_then(|session| self.sessions.detach(session)) {
                self.forget(longest_away);
            }
        }
        self.rooms.outgoing.close(id);
    }

    fn forget(&mut self, session: SessionId) {
        self.sessions.remove(session);
        self.history.remove(&LogKey::Private(session));
    }

    /// Speech that is sent again is not said again. Other commands are run again, since a session that has missed
    /// their answers comes back with its former name and room.
    fn run_once(
        &mut self,
        id: MemberId,
        member: Member,
        number: u64,
        command: Result<Command, Refusal>,
        time: SystemTime,
    ) {
        let Some(session) = member.session else { return };
        let is_speech = command.as_ref().is_ok_and(Command::is_speech);
        if is_speech && self.sessions.has_said(session, number) {
            return self.send(id, format!("= ok {number}\n"));
        }
        // The speaker's own copy of the line says so.
        let needs_no_answer = matches!(command, Ok(Command::Say(_) | Command::Me(_) | Command::Quit));
        if let Err(refusal) =
            command.and_then(|command| self.run(id, member, command, Sent { time, number: Some(number) }))
        {
            return self.send(id, format!("= refused {number} {refusal}\n"));
        }
        if is_speech {
            self.sessions.note_said(session, number);
        }
        if !needs_no_answer {
            self.send(id, format!("= ok {number}\n"));
        }
    }

    fn run(&mut self, id: MemberId, member: Member, command: Command, sent: Sent) -> Result<(), Refusal> {
        let Member { name, place, .. } = &member;
        let room = &place.room;
        match command {
            Command::Say(text) => self.say(id, &member, format!("<{name}> {text}\n"), sent),
            Command::Me(text) => self.say(id, &member, format!("~ {name} {text}\n"), sent),
            Command::Msg(target, text) => self.say_in_private(&target, format!("[{name}] {text}\n"), sent)?,
            Command::Join(new) if new.key == room.key => self.send(id, format!("* you are already in {room}\n")),
            Command::Join(new) => self.join(id, member, &new),
            Command::Nick(new) => self.rename(id, member, new)?,
            Command::History(count) => {
                let after = self.history.before_last(&LogKey::Room(room.key.clone()), count);
                self.send_page(id, Listing::History(after, self.history.latest()));
            }
            Command::Mark if member.session.is_none() => return Err("unknown command /mark; try /help".into()),
            Command::Mark => self.send(id, format!("= at {}\n", self.history.latest())),
            Command::Who => self.send_page(id, Listing::Members(0)),
            Command::Rooms => self.send_page(id, Listing::Rooms("".into())),
            Command::Help => self.send(id, HELP.into()),
            Command::Quit => {
                self.send(id, "* goodbye\n".into());
                self.disconnect(id);
                if let Some(session) = member.session {
                    self.forget(session);
                }
            }
        }
        Ok(())
    }

    fn say(&mut self, id: MemberId, Member { place, session, .. }: &Member, text: String, sent: Sent) {
        let line = self.history.new_line(sent.time, session.zip(sent.number), text);
        self.rooms.tell(&place.room, id, &line.text, || line.numbered(None));
        if session.is_some() {
            self.send(id, line.numbered(*session));
        }
        self.history.keep(LogKey::Room(place.room.key.clone()), line);
    }

    fn say_in_private(&mut self, target: &Name, text: String, sent: Sent) -> Result<(), Refusal> {
        let &id = self.names.get(&target.key).ok_or_else(|| format!("nobody is called {target}"))?;
        let Member { place, session: Some(session), .. } = &self.members[&id] else {
            self.send(id, text);
            return Ok(());
        };
        let key = LogKey::Private(*session);
        let line = self.history.new_line(sent.time, None, text);
        // Otherwise it comes in its place among the lines that the session has missed.
        if place.listens.is_some() {
            self.send(id, line.numbered(None));
        }
        self.history.keep(key, line);
        Ok(())
    }

    fn join(&mut self, id: MemberId, mut member: Member, room: &Name) {
        self.rooms.leave(&member.place, id, &member.name);
        member.place = self.rooms.enter(room, id, &member.name);
        self.send(id, format!("* you are now in {}\n", member.place.room));
        let has_session = member.session.is_some();
        if !has_session {
            self.rooms.listen(&mut member.place, id, Form::Plain);
        }
        self.members.insert(id, member);
        if has_session {
            self.send_page(id, Listing::Missed(self.recent_lines(room)));
        }
    }

    fn rename(&mut self, id: MemberId, member: Member, new: Name) -> Result<(), Refusal> {
        self.check_is_free(&new, Some(id))?;
        self.names.remove(&member.name.key);
        self.names.insert(new.key.clone(), id);
        self.rooms.notify(&member.place.room, id, &format!("* {} is now known as {new}\n", member.name));
        self.send(id, format!("* you are now known as {new}\n"));
        self.members.insert(id, Member { name: new, ..member });
        Ok(())
    }
}
