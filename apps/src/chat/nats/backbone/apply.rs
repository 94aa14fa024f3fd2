//! Turns records into changes, in the stream's order.

use super::{Backbone, Claim, Finished, NATS_AWAY, NATS_BACK, Wait};
use crate::chat::member::MemberId;
use crate::chat::records::backlog::Backlog;
use crate::chat::records::event::{Event, News, Outcome};
use crate::chat::records::{Body, Holder, Lines, Log, NameChange, Record};
use crate::chat::rules::{Audience, Change, Chat, Entry, Member, Speech};
use crate::chat::sessions::Said;

const LINES_MISSING: &str = "* lines may be missing here, since NATS no longer had them for this server\n";

impl Backbone {
    /// Applies the next event, if there is one.
    pub fn apply_next(&mut self, chat: &mut Chat) -> Option<(Backlog, Vec<Finished>)> {
        let Event { news, backlog } = self.events.pop_front()?;
        let mut finished = Vec::new();
        match news {
            News::Up(largest_message) => {
                if self.outage.take().is_some() {
                    chat.tell_sessions(NATS_BACK);
                }
                self.largest_message = largest_message;
                finished = self.end_waits(|wait| matches!(wait, Wait::Outage));
            }
            News::Down(_) => {
                self.outage = Some(0);
                chat.tell_sessions(NATS_AWAY);
                self.tickets.retain(|_, member| !matches!(self.waits.get(member), Some(Wait::Sync)));
                finished = self.end_waits(|wait| matches!(wait, Wait::Sync));
            }
            News::Record(id, record) => finished.extend(self.apply_record(chat, id, record)),
            News::Reached(id) => chat.history.advance_to(id),
            News::Skipped(id) => {
                chat.sessions.note_unseen(id);
                chat.history.note_unseen(id);
            }
            News::Trimmed(id) => chat.history.forget_up_to(id),
            News::Gap => {
                let local: Vec<_> = chat.local_members().map(|(&id, member)| (id, member.session)).collect();
                for (id, session) in local {
                    chat.send(id, if session.is_some() { "= gap\n" } else { LINES_MISSING }.into());
                }
            }
            News::Finished(ticket, outcome) => {
                finished.extend(self.take_wait(ticket).and_then(|(member, wait)| self.finish(member, wait, outcome)));
            }
        }
        Some((backlog, finished))
    }

    fn take_wait(&mut self, ticket: u64) -> Option<(MemberId, Wait)> {
        self.waits.remove_entry(&self.tickets.remove(&ticket)?)
    }

    /// Another server can announce a member's leaving first. It must then have the same place here as there.
    fn take_leave(&mut self, chat: &Chat, key: &str) -> Option<(MemberId, Wait)> {
        let member = *chat.names.get(key)?;
        self.waits.get(&member)?.leaving()?;
        let (&ticket, _) = self.tickets.iter().find(|(_, waiting)| **waiting == member)?;
        self.take_wait(ticket)
    }

    fn finish(&mut self, member: MemberId, wait: Wait, outcome: Outcome) -> Option<Finished> {
        match (wait, outcome) {
            (Wait::Reclaim { is_for_speech: true, .. }, Outcome::Refused(why)) => {
                Some(Finished::refused(member, 1, &why))
            }
            (Wait::Reclaim { has_requests, .. }, _) => has_requests.then(|| Finished::retry(member)),
            (Wait::Record { count, .. }, Outcome::Done) => Some(Finished { member, count, refusal: None }),
            (Wait::Record { count, .. }, Outcome::Refused(why)) => Some(Finished::refused(member, count, &why)),
            (Wait::Record { count, .. }, Outcome::Unknown) => {
                let refusal = "this server has lost track of your line, which may or may not have been delivered";
                Some(Finished { member, count, refusal: Some(refusal.into()) })
            }
            _ => {
                self.synced.insert(member);
                Some(Finished::retry(member))
            }
        }
    }

    fn apply_record(
        &mut self,
        chat: &mut Chat,
        id: u64,
        Record { format, server, ticket, body }: Record,
    ) -> Option<Finished> {
        let mut waiting = if server == self.server { self.take_wait(ticket) } else { None };
        self.applied = id;
        match body {
            Body::Name(mut change) => {
                chat.history.advance_to(id);
                if waiting.is_none() && change.holder.is_none() {
                    waiting = self.take_leave(chat, &change.key);
                }
                // The member's own request knows more than the record does, such as where a session goes on.
                let own = match &mut waiting {
                    Some((member, Wait::Record { change, .. })) => {
                        Some((*member, std::mem::replace(change, Change::Leave)))
                    }
                    _ => None,
                };
                match change.holder.take() {
                    Some(holder @ Holder { session, said, .. }) => {
                        self.apply_claim(chat, change.revision, server, holder, own);
                        if let Some(session) = session {
                            chat.sessions.note_said(session, said);
                        }
                    }
                    None => self.apply_release(chat, &change, own),
                }
            }
            // In format 1, NATS alone said what is a repeat.
            Body::Lines(lines) => self.apply_lines(chat, id, server, &lines, format > 1),
            Body::Lost(_) | Body::Mark | Body::Trimmed(_) => {}
        }
        waiting.and_then(|(member, wait)| self.finish(member, wait, Outcome::Done))
    }

    /// A member that this server has lost since is as one of another server, until its name is freed.
    fn member(&self, chat: &Chat, server: u64, number: u64) -> MemberId {
        let local = self.by_number.get(&number).filter(|id| server == self.server && chat.members.contains_key(id));
        local.copied().unwrap_or(MemberId::Remote { server, number })
    }

    fn apply_claim(
        &mut self,
        chat: &mut Chat,
        revision: u64,
        server: u64,
        holder: Holder,
        own: Option<(MemberId, Change)>,
    ) {
        let Holder { member, name, room, session, .. } = holder;
        let own =
            own.filter(|(member, change)| matches!(change, Change::Enter(_)) || chat.members.contains_key(member));
        let member = own.as_ref().map_or_else(|| self.member(chat, server, member), |(member, _)| *member);
        let same_session = session.and_then(|session| chat.sessions.member_of(session.id));
        let known = chat.members.get(&member).or_else(|| chat.members.get(&same_session?));
        // A server that starts can meet a claim that is about to be freed after the one that has replaced it.
        let is_replaced = known.is_some_and(|known| {
            known.name.key != name.key
                && self.claims.get(&known.name.key).is_some_and(|claim| claim.revision > revision)
        });
        // Only its own requests change a member of this server.
        let is_unasked = own.is_none() && member.connection().is_some();
        let is_stale = is_unasked && known.is_some_and(|known| known.name != name || known.place.room.key != room.key);
        self.claims.insert(name.key.clone(), Claim { revision, member, is_stale, is_being_freed: false });
        if is_unasked || is_replaced && own.is_none() {
            return;
        }
        if let Some(&former) =
            chat.names.get(&name.key).filter(|&&former| former != member && Some(former) != same_session)
        {
            chat.send(
                former,
                format!("! the name {name} was given to another while this server could not reach NATS\n"),
            );
            self.remove_member(chat, former, Change::Leave, 0);
        }
        match (own, chat.members.get(&member).cloned()) {
            (Some((_, change)), _) => chat.apply(member, change),
            (None, None) => chat.apply(member, Change::Enter(Entry { name, room, session, after: None })),
            (None, Some(known)) => {
                if known.name != name {
                    chat.apply(member, Change::Rename(name));
                }
                if known.place.room.key != room.key {
                    chat.apply(member, Change::Join(room, None));
                }
            }
        }
    }

    /// It has had the lines up to `read_until`. A session that only leaves gets the later ones when it is back.
    pub(super) fn remove_member(&mut self, chat: &mut Chat, id: MemberId, change: Change, read_until: u64) {
        if let Some(Member { name, session, .. }) = chat.members.get(&id).cloned()
            && (session.is_none() || matches!(change, Change::Quit))
        {
            let reader = self.readers_of(&chat.audience(id));
            for writer in self.whispers.take_unread(&reader, read_until) {
                chat.send(writer, format!("! your latest private messages to {name} may not have arrived\n"));
            }
        }
        chat.apply(id, change);
    }

    /// A member of this server that has not asked to leave stays, and takes its name again.
    fn apply_release(&mut self, chat: &mut Chat, release: &NameChange, own: Option<(MemberId, Change)>) {
        self.claims.remove(&release.key);
        if let Some((member, change)) = own {
            self.remove_member(chat, member, change, release.read_until);
        } else if let Some(&member @ MemberId::Remote { .. }) = chat.names.get(&release.key) {
            let change = if release.is_quit { Change::Quit } else { Change::Leave };
            self.remove_member(chat, member, change, release.read_until);
        }
    }

    fn apply_lines(&mut self, chat: &mut Chat, id: u64, server: u64, lines: &Lines, may_repeat: bool) {
        if let Some((session, number)) = lines.author {
            chat.learn_of(session);
            // Its client has sent it again, to another server.
            if may_repeat && chat.sessions.has_said(session, number) {
                return;
            }
            chat.sessions.note_said(session, Said::only(number));
        }
        let audience = match &lines.log {
            Log::Server(server) => Audience::Member(self.member(chat, *server, lines.to.unwrap_or(0))),
            Log::Room(key) => Audience::Room(key.clone()),
            Log::Session(session) => Audience::Session(*session),
        };
        let speaker = self.member(chat, server, lines.speaker);
        if lines.log.is_private() && speaker.connection().is_some() {
            self.whispers.note(lines.readers(), speaker, Some(id));
        }
        chat.history.advance_to(id - 1);
        for text in lines.texts() {
            let speech = Speech { audience: audience.clone(), author: lines.author, text, seconds: lines.seconds };
            chat.apply(speaker, Change::Say(speech));
        }
    }
}
