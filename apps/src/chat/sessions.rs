//! Sessions: what the hub remembers of a client from one connection to the next. `docs/chat.md` has their lines.

use super::command::{Command, first_word};
use super::history::since_1970;
use super::rooms::MemberId;
use super::shard::LONGEST_LINE;
use super::text::Name;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

/// How many sessions without a connection are remembered.
const MOST_AWAY: usize = 10_000;
/// How many of a session's latest numbers are remembered. A client must have fewer lines unanswered.
const WINDOW: u64 = u64::BITS as u64;
/// What a session's line may have beyond a plain one, for `/send N /say `.
pub(super) const LINE_SLACK: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SessionId(u64);

/// `/hello TOKEN NAME ROOM [ID]`, in place of a name.
#[derive(Debug)]
pub(super) struct Hello {
    pub token: Arc<str>,
    pub name: Name,
    pub room: Name,
    /// The client has every line up to this id.
    pub after: Option<u64>,
}

fn arguments_of<'a>(command: &str, line: &'a str) -> Option<&'a str> {
    let (word, rest) = first_word(line.trim_start());
    word.eq_ignore_ascii_case(command).then_some(rest)
}

impl Hello {
    /// `None` if the line is something else.
    pub fn parse(line: &str) -> Option<Result<Self, String>> {
        arguments_of("/hello", line).map(Self::from_arguments)
    }

    fn from_arguments(arguments: &str) -> Result<Self, String> {
        let usage = || "usage: /hello TOKEN NAME ROOM [ID], with a TOKEN of 16 to 64 letters and digits".to_owned();
        let (token, name, room, after) = match arguments.split_whitespace().collect::<Vec<_>>()[..] {
            [token, name, room] => (token, name, room, None),
            [token, name, room, after] => (token, name, room, Some(after.parse().map_err(|_| usage())?)),
            _ => return Err(usage()),
        };
        if !(16..=64).contains(&token.len()) || !token.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(usage());
        }
        let name = Name::new(name).map_err(|rule| format!("{rule}; try another"))?;
        Ok(Self { token: token.into(), name, room: Name::new(room)?, after })
    }
}

/// The number and the command of `/send N LINE`. `None` if the line is something else.
pub(super) fn parse_send(line: &str) -> Option<(u64, Result<Command, String>)> {
    let (number, line) = arguments_of("/send", line)?.split_once(' ')?;
    let number = number.parse().ok().filter(|&number| number > 0)?;
    let command = if line.trim().is_empty() {
        Err("the line is blank".into())
    } else if line.strip_prefix("/say ").unwrap_or(line).len() > LONGEST_LINE {
        Err(format!("line too long: the limit is {LONGEST_LINE} bytes"))
    } else {
        Command::parse(line)
    };
    Some((number, command))
}

#[derive(Debug)]
struct Session {
    token: Arc<str>,
    presence: Presence,
    /// When it began, in microseconds. A client that knows another has had a session that is forgotten.
    start: u128,
    highest_said: u64,
    /// Bit `i` is set if the line numbered `highest_said - i` has been said.
    said: u64,
}

#[derive(Debug, Clone, Copy)]
enum Presence {
    Here(MemberId),
    /// With its place among those who are.
    Away(u64),
}

#[derive(Debug, Default)]
pub(super) struct Sessions {
    by_id: BTreeMap<SessionId, Session>,
    by_token: BTreeMap<Arc<str>, SessionId>,
    /// The longest away first.
    away: BTreeMap<u64, SessionId>,
    /// For ids, and for places among those who are away.
    count: u64,
}

impl Sessions {
    /// The member that has this token now.
    pub fn member_with(&self, token: &str) -> Option<MemberId> {
        self.member_of(*self.by_token.get(token)?)
    }

    fn member_of(&self, id: SessionId) -> Option<MemberId> {
        if let Presence::Here(member) = self.by_id.get(&id)?.presence { Some(member) } else { None }
    }

    /// Returns the session, and whether it was known.
    pub fn attach(&mut self, token: Arc<str>, member: MemberId, now: SystemTime) -> (SessionId, bool) {
        if let Some(&id) = self.by_token.get(&token) {
            self.set_presence(id, Presence::Here(member));
            return (id, true);
        }
        self.count += 1;
        let id = SessionId(self.count);
        self.by_token.insert(token.clone(), id);
        let start = since_1970(now).as_micros();
        self.by_id.insert(id, Session { token, presence: Presence::Here(member), start, highest_said: 0, said: 0 });
        (id, false)
    }

    /// The rest of the line `= session`.
    pub fn describe(&self, id: SessionId) -> String {
        self.by_id.get(&id).map(|session| format!("{} {}", session.start, session.highest_said)).unwrap_or_default()
    }

    fn set_presence(&mut self, id: SessionId, presence: Presence) {
        if let Some(session) = self.by_id.get_mut(&id)
            && let Presence::Away(place) = std::mem::replace(&mut session.presence, presence)
        {
            self.away.remove(&place);
        }
    }

    /// Returns the session that is to be removed to make room, if any.
    pub fn detach(&mut self, id: SessionId) -> Option<SessionId> {
        self.count += 1;
        self.set_presence(id, Presence::Away(self.count));
        self.away.insert(self.count, id);
        self.away.values().next().copied().filter(|_| self.away.len() > MOST_AWAY)
    }

    pub fn remove(&mut self, id: SessionId) {
        let Some(session) = self.by_id.remove(&id) else { return };
        self.by_token.remove(&session.token);
        if let Presence::Away(place) = session.presence {
            self.away.remove(&place);
        }
    }

    /// A number from before the window counts as said.
    pub fn has_said(&self, id: SessionId, number: u64) -> bool {
        let Some(session) = self.by_id.get(&id) else { return false };
        session.highest_said.checked_sub(number).is_some_and(|age| age >= WINDOW || session.said >> age & 1 == 1)
    }

    /// For a number that `has_said` denies.
    pub fn note_said(&mut self, id: SessionId, number: u64) {
        let Some(session) = self.by_id.get_mut(&id) else { return };
        if number > session.highest_said {
            session.said = session.said.unbounded_shl((number - session.highest_said).min(WINDOW) as u32);
            session.highest_said = number;
        }
        session.said |= 1 << (session.highest_said - number);
    }
}
