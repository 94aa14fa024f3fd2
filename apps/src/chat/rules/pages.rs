//! Answers that can be long, a page at a time.

use super::{Chat, Member};
use crate::chat::command::Times;
use crate::chat::history::{History, LogKey, since_1970};
use crate::chat::listing::{self, Listing, PAGE_SIZE, Position, Stamps};
use crate::chat::member::MemberId;
use crate::chat::message::Form;
use crate::chat::text::Name;
use std::fmt;
use std::time::SystemTime;

const LINES_IN_ANY_PAGE: usize = 4;
const SECONDS_IN_DAY: u64 = 24 * 60 * 60;

/// Its text, and how the list goes on.
type Page = (String, Option<Listing>);

impl Chat {
    pub(super) fn send_page(&mut self, id: MemberId, listing: Listing) {
        let Some(member) = self.members.get(&id).filter(|_| id.connection().is_some()) else { return };
        let room = &member.place.room;
        let is_catching_up = matches!(listing, Listing::Missed(_) | Listing::MoreMissed(_));
        let (text, rest) = match listing {
            Listing::Members(first) => {
                let names = self.rooms.members(room, first).map(|(&number, other)| (number, &self.members[other].name));
                let (text, next) = listing::page(format_args!("members of {room}"), names);
                (text, next.map(Listing::Members))
            }
            Listing::Rooms(first) => {
                let rooms = self.rooms.list(first);
                let rooms = rooms.map(|(room, size)| (&room.key, fmt::from_fn(move |f| write!(f, "{room} ({size})"))));
                let (text, next) = listing::page("rooms", rooms);
                (text, next.cloned().map(Listing::Rooms))
            }
            Listing::History(after, last, stamps) => self.history_page(room, after, last, stamps),
            Listing::Missed(position) => self.missed_page(member, position, History::whole_after, usize::MAX),
            // A session that is slower than the lines come would otherwise never catch up.
            Listing::MoreMissed(position) => {
                self.missed_page(member, position, History::kept_after, LINES_IN_ANY_PAGE / 2)
            }
        };
        let has_caught_up = is_catching_up && rest.is_none();
        self.rooms.outgoing.send_page(id, text, rest);
        // In the same step as the last page, so that no line is left out or comes twice.
        if has_caught_up && let Some(member) = self.members.get_mut(&id) {
            self.rooms.listen(&mut member.place, id, Form::Numbered);
        }
    }

    pub(super) fn last_lines(&self, room: &Name, count: usize, times: Times, now: SystemTime) -> Listing {
        let key = LogKey::Room(room.key.clone());
        let after = self.history.before_last(&key, count);
        let first = self.history.after(&key, after).next();
        let age = first.map_or(0, |line| since_1970(now).as_secs().saturating_sub(line.seconds));
        let stamps = match times {
            Times::Unix => Stamps::Seconds,
            Times::Utc if age < SECONDS_IN_DAY => Stamps::Time,
            Times::Utc => Stamps::Day(None),
        };
        Listing::History(after, self.history.latest(), stamps)
    }

    fn history_page(&self, room: &Name, mut after: u64, last: u64, mut stamps: Stamps) -> Page {
        let mut text = String::new();
        for line in self.history.after(&LogKey::Room(room.key.clone()), after).take_while(|line| line.id <= last) {
            if text.len() >= PAGE_SIZE {
                return (text, Some(Listing::History(after, last, stamps)));
            }
            if let Stamps::Day(named) = &mut stamps
                && let Some(day) = line.day()
                && named.replace(day) != Some(day)
            {
                text += &format!("* on {day}, in UTC:\n");
            }
            text += &if matches!(stamps, Stamps::Seconds) { line.as_past() } else { line.as_notice() };
            after = line.id;
        }
        if text.is_empty() {
            text = format!("* there are no earlier lines of {room}\n");
        }
        (text, None)
    }

    /// The room's lines and the session's private ones, in the order of their ids. A position below `gap_below` in either
    /// is a gap, after which it gives only the last `after_gap` of those.
    fn missed_page(
        &self,
        Member { place, session, .. }: &Member,
        mut position: Position,
        gap_below: fn(&History, &LogKey) -> u64,
        after_gap: usize,
    ) -> Page {
        let Some(session) = session.map(|session| session.id) else { return (String::new(), None) };
        let room = LogKey::Room(place.room.key.clone());
        let private = LogKey::Private(session);
        let mut text = String::new();
        for (key, after) in [(&room, &mut position.room), (&private, &mut position.private)] {
            if *after < gap_below(&self.history, key) {
                text = "= gap\n".into();
                *after = self.history.before_last(key, after_gap).max(*after);
            }
        }
        let mut room = self.history.after(&room, position.room).peekable();
        let mut private = self.history.after(&private, position.private).peekable();
        while let Some(line) =
            room.next_if(|line| private.peek().is_none_or(|other| line.id < other.id)).or_else(|| private.next())
        {
            if text.len() >= PAGE_SIZE {
                return (text, Some(Listing::MoreMissed(position)));
            }
            text += &line.numbered(Some(session));
            position = Position { room: position.room.max(line.id), private: position.private.max(line.id) };
        }
        text += &format!("= at {}\n", self.history.latest());
        (text, None)
    }
}
