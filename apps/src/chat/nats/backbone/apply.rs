//! Turns records into changes, in the stream's order.

use super::{Backbone, Claim, Finished, NATS_AWAY, NATS_BACK, Restore, Wait};
use crate::chat::history::Line;
use crate::chat::nats::backlog::Backlog;
use crate::chat::nats::record::{Body, Holder, Lines, Log, Record};
use crate::chat::nats::{Event, News, Outcome};
use crate::chat::rooms::MemberId;
use crate::chat::rules::{Audience, Change, Chat, Entry, Speech};

use std::sync::Arc;

impl Backbone {
    /// Applies the next event, if there is one.
    pub fn apply_next(&mut self, chat: &mut Chat) -> Option<(Backlog, Vec<Finished>)> {
        let Event { news, backlog } = self.events.pop_front()?;
        let mut finished = Vec::new();
        match news {
            News::Up(id) => {
                if self.outage.take().is_some() {
                    chat.tell_sessions(NATS_BACK);
                }
                chat.history.advance_to(id);
                finished = self.end_waits(|wait| matches!(wait, Wait::Outage));
            }
            News::Down => {
                self.outage = Some(0);
                chat.tell_sessions(NATS_AWAY);
                self.tickets.retain(|_, member| !matches!(self.waits.get(member), Some(Wait::Sync)));
                finished = self.end_waits(|wait| matches!(wait, Wait::Sync));
            }
            News::Record(id, record) => finished.extend(self.apply_record(chat, id, record)),
            News::Restored(log, whole_after, records) => finished = self.restore(chat, log, whole_after, &records),
            News::Trimmed(id) => chat.history.forget_up_to(id),
            News::Gap(Log::Room(room)) => {
                let notice = "* lines may be missing here, since this server could not reach NATS\n";
                chat.rooms.tell(&room, None, notice, || "= gap\n".into());
            }
            News::Gap(Log::Session(session)) => {
                chat.sessions.member_of(session).inspect(|&member| chat.send(member, "= gap\n".into()));
            }
            News::Gap(Log::Server(_)) => {
                let local = chat.local_members();
                let plain: Vec<_> = local.filter(|(_, member)| member.session.is_none()).map(|(&id, _)| id).collect();
                for id in plain {
                    chat.send(id, "* private lines may be missing, since this server could not reach NATS\n".into());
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

    fn finish(&mut self, member: MemberId, wait: Wait, outcome: Outcome) -> Option<Finished> {
        match (wait, outcome) {
            (Wait::Reclaim { has_requests: true }, Outcome::Refused(why)) => Some(Finished::refused(member, 1, &why)),
            (Wait::Reclaim { has_requests }, _) => has_requests.then(|| Finished::retry(member)),
            (Wait::Record { count, .. }, Outcome::Done) => Some(Finished { member, count, refusal: None }),
            (Wait::Record { count, .. }, Outcome::Refused(why)) => Some(Finished::refused(member, count, &why)),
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
        Record { server, ticket, body, .. }: Record,
    ) -> Option<Finished> {
        let mut waiting = if server == self.server { self.take_wait(ticket) } else { None };
        match body {
            Body::Name { key, holder } => {
                chat.history.advance_to(id);
                // The member's own request knows more than the record does, such as where a session goes on.
                let own = match &mut waiting {
                    Some((member, Wait::Record { change, .. })) => {
                        Some((*member, std::mem::replace(change, Change::Leave)))
                    }
                    _ => None,
                };
                match holder {
                    Some(holder) => self.apply_claim(chat, id, server, holder, own),
                    None => self.apply_release(chat, &key, own),
                }
            }
            Body::Lines(lines) => self.apply_lines(chat, id, server, &lines),
            Body::Trimmed(_) => {}
        }
        waiting.and_then(|(member, wait)| self.finish(member, wait, Outcome::Done))
    }

    /// A member that this server has lost since is as one of another server, until its name is freed.
    fn member(&self, chat: &Chat, server: u64, number: u64) -> MemberId {
        let local = self.by_number.get(&number).filter(|id| server == self.server && chat.members.contains_key(id));
        local.copied().unwrap_or(MemberId::Remote { server, number })
    }

    fn apply_claim(&mut self, chat: &mut Chat, id: u64, server: u64, holder: Holder, own: Option<(MemberId, Change)>) {
        let Holder { member, name, room, session } = holder;
        let own =
            own.filter(|(member, change)| matches!(change, Change::Enter(_)) || chat.members.contains_key(member));
        let member = own.as_ref().map_or_else(|| self.member(chat, server, member), |(member, _)| *member);
        self.claims.insert(name.key.clone(), Claim { id, member });

        let same_session = session.and_then(|session| chat.sessions.member_of(session.id));
        if let Some(&former) =
            chat.names.get(&name.key).filter(|&&former| former != member && Some(former) != same_session)
        {
            chat.send(
                former,
                format!("! the name {name} was given to another while this server could not reach NATS\n"),
            );
            chat.apply(former, Change::Leave);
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

    /// A member of this server that has not asked to leave stays, and takes its name again.
    fn apply_release(&mut self, chat: &mut Chat, key: &Arc<str>, own: Option<(MemberId, Change)>) {
        self.claims.remove(key);
        if let Some((member, change)) = own {
            chat.apply(member, change);
        } else if let Some(&member @ MemberId::Remote { .. }) = chat.names.get(key) {
            chat.apply(member, Change::Leave);
        }
    }

    fn apply_lines(&mut self, chat: &mut Chat, id: u64, server: u64, lines: &Lines) {
        let audience = match &lines.log {
            Log::Server(server) => Audience::Member(self.member(chat, *server, lines.to.unwrap_or(0))),
            log if !self.is_restored(log) => return,
            Log::Room(key) => Audience::Room(key.clone()),
            Log::Session(session) => Audience::Session(*session),
        };
        let speaker = self.member(chat, server, lines.speaker);
        chat.history.advance_to(id - 1);
        for text in lines.texts() {
            let speech = Speech { audience: audience.clone(), author: lines.author, text, seconds: lines.seconds };
            chat.apply(speaker, Change::Say(speech));
        }
    }

    fn restore(&mut self, chat: &mut Chat, log: Log, whole_after: u64, records: &[(u64, Lines)]) -> Vec<Finished> {
        for (session, number) in records.iter().filter_map(|(_, lines)| lines.author) {
            chat.sessions.note_said(session, number);
        }
        let is_room = matches!(log, Log::Room(_));
        let lines = records.iter().flat_map(|(first, lines)| {
            let author = lines.author.filter(|_| is_room).map(|(session, number)| (session.id, number));
            (*first..).zip(lines.texts()).map(move |(id, text)| Line {
                id,
                seconds: lines.seconds,
                author,
                text: text.into(),
            })
        });
        if let Some(key) = log.history_key() {
            chat.history.restore(&key, whole_after, lines);
        }
        let Some(Restore::Awaited(members)) = self.logs.insert(log, Restore::Done) else { return Vec::new() };
        let mut finished = Vec::new();
        for member in members {
            if matches!(self.waits.get(&member), Some(Wait::Logs(logs)) if logs.iter().all(|log| self.is_restored(log)))
                && let Some(wait) = self.waits.remove(&member)
            {
                finished.extend(self.finish(member, wait, Outcome::Done));
            }
        }
        finished
    }
}
