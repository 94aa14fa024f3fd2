//! What each request asks for, and whether it may.

use super::{Audience, Change, Chat, Entry, Member, Speech};
use crate::chat::command::{Command, HELP};
use crate::chat::history::since_1970;
use crate::chat::listing::Listing;
use crate::chat::member::MemberId;
use crate::chat::message::Request;
use crate::chat::sessions::{Hello, Said};
use crate::chat::text::Name;
use std::time::SystemTime;

/// The error is for the member to read.
type Decision = Result<Option<Change>, String>;

impl Chat {
    /// Gives the change that the request asks for. Follow that with `apply` and `acknowledge`. Without one, the request
    /// has been answered.
    pub fn decide(&mut self, id: MemberId, request: &Request, now: SystemTime) -> Option<Change> {
        let decision = match (request, self.members.get(&id).cloned()) {
            (Request::Register(name), _) => self.register(name),
            (Request::Hello(hello), _) => self.open_session(hello, now),
            (Request::Disconnect, _) => Ok(Some(Change::Leave)),
            (Request::Refuse(refusal), _) => Err(refusal.clone()),
            (Request::Command(_) | Request::Numbered(..) | Request::NextPage(_), None) => return None,
            (Request::Command(command), Some(member)) => self.run(id, &member, command, None, now),
            (Request::Numbered(_, Err(refusal)), Some(_)) => Err(refusal.clone()),
            // Speech that is sent again is not said again. Other commands are run again, since a session that has missed
            // their answers comes back with its former name and room.
            (Request::Numbered(number, Ok(command)), Some(member)) => {
                if command.is_speech() && self.has_said(id, *number) {
                    Ok(None)
                } else if command.is_speech() && self.is_overtaken(&member, *number) {
                    Err("later lines have been said since, so send it anew".into())
                } else {
                    self.run(id, &member, command, Some(*number), now)
                }
            }
            (Request::NextPage(listing), Some(_)) => {
                self.send_page(id, listing.clone());
                Ok(None)
            }
        };
        match (&decision, request) {
            (Err(refusal), _) => self.refuse(id, request, refusal),
            (Ok(None), Request::Numbered(number, _)) => self.send(id, format!("= ok {number}\n")),
            (Ok(_), _) => {}
        }
        decision.ok().flatten()
    }

    pub fn refuse(&mut self, id: MemberId, request: &Request, refusal: &str) {
        match request {
            Request::Numbered(number, _) => self.send(id, format!("= refused {number} {refusal}\n")),
            _ => self.send(id, format!("! {refusal}\n")),
        }
    }

    /// Tells a session that the change of its request has been made.
    pub fn acknowledge(&mut self, id: MemberId, request: &Request) {
        let Request::Numbered(number, Ok(command)) = request else { return };
        let Some(session) = self.members.get(&id).and_then(|member| member.session) else { return };
        // The speaker's own copy of the line has said so, if there was one.
        if matches!(command, Command::Say(_) | Command::Me(_)) && self.has_said(id, *number) {
            return;
        }
        if command.is_speech() {
            self.sessions.note_said(session, Said::only(*number));
        }
        self.send(id, format!("= ok {number}\n"));
    }

    fn has_said(&self, id: MemberId, number: u64) -> bool {
        let session = self.members.get(&id).and_then(|member| member.session);
        session.is_some_and(|session| self.sessions.has_said(session, number))
    }

    fn is_overtaken(&self, member: &Member, number: u64) -> bool {
        member.session.is_some_and(|session| number < self.sessions.highest_said(session.id))
    }

    /// `own` may hold it already.
    fn check_is_free(&self, name: &Name, own: Option<MemberId>) -> Result<(), String> {
        match self.names.get(&name.key) {
            Some(&holder) if Some(holder) != own => Err(format!("the name {name} is taken")),
            _ => Ok(()),
        }
    }

    fn register(&self, name: &Name) -> Decision {
        self.check_is_free(name, None).map_err(|refusal| format!("{refusal}; try another"))?;
        let entry = Entry { name: name.clone(), room: self.rooms.lobby.clone(), session: None, after: None };
        Ok(Some(Change::Enter(entry)))
    }

    fn open_session(&self, hello: &Hello, now: SystemTime) -> Decision {
        let Hello { session, name, room, after, saw_shutdown } = hello;
        let own = self.sessions.member_of(*session);
        self.check_is_free(name, own).map_err(|refusal| format!("{refusal}; try another"))?;
        let session = Some(self.sessions.resume_or_start(*session, *after, now));
        let mut after = *after;
        if *saw_shutdown {
            // Nothing was said between that shutdown and this server's start.
            after = after.max(self.history.start_id());
        }
        Ok(Some(Change::Enter(Entry { name: name.clone(), room: room.clone(), session, after })))
    }

    fn run(
        &mut self,
        id: MemberId,
        member: &Member,
        command: &Command,
        number: Option<u64>,
        now: SystemTime,
    ) -> Decision {
        let Member { name, place, session } = member;
        let room = &place.room;
        let say = |audience, text| {
            let seconds = since_1970(now).as_secs();
            Ok(Some(Change::Say(Speech { audience, author: session.zip(number), text, seconds })))
        };
        match command {
            Command::Say(text) => return say(Audience::Room(room.key.clone()), format!("<{name}> {text}\n")),
            Command::Me(text) => return say(Audience::Room(room.key.clone()), format!("~ {name} {text}\n")),
            Command::Msg(target, text) => return say(self.audience_of(target)?, format!("[{name}] {text}\n")),
            Command::Join(new, _) if new.key == room.key => self.send(id, format!("* you are already in {room}\n")),
            Command::Join(new, after) => return Ok(Some(Change::Join(new.clone(), *after))),
            Command::Nick(new) if new == name => self.send(id, format!("* you are now known as {new}\n")),
            Command::Nick(new) => return self.check_is_free(new, Some(id)).map(|()| Some(Change::Rename(new.clone()))),
            Command::Quit => return Ok(Some(Change::Quit)),
            Command::History(count, times) => self.send_page(id, self.last_lines(room, *count, *times, now)),
            Command::Mark if session.is_none() => return Err("unknown command /mark; try /help".into()),
            Command::Mark => self.send_mark(id),
            Command::Who => self.send_page(id, Listing::Members(0)),
            Command::Rooms => self.send_page(id, Listing::Rooms("".into())),
            Command::Help => self.send(id, HELP.into()),
        }
        Ok(None)
    }

    pub fn send_mark(&mut self, id: MemberId) {
        self.send(id, format!("= at {}\n", self.history.latest()));
    }

    fn audience_of(&self, name: &Name) -> Result<Audience, String> {
        self.names.get(&name.key).map(|&id| self.audience(id)).ok_or_else(|| format!("nobody is called {name}"))
    }

    /// That of a private message to the member.
    pub fn audience(&self, id: MemberId) -> Audience {
        self.members[&id].session.map_or(Audience::Member(id), |session| Audience::Session(session.id))
    }
}
