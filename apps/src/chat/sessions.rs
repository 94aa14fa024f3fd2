//! Sessions: what the hub remembers of a client from one connection to the next. `docs/chat.md` has their lines.

use super::command::{Command, first_word};
use super::digest::{Digest, SessionId};
use super::history::since_1970;
use super::member::MemberId;
use super::telnet::LONGEST_LINE;
use super::text::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::SystemTime;

/// How many sessions without a connection are remembered.
const MOST_AWAY: usize = 10_000;
/// How many of a session's latest numbers are remembered. A client must have fewer lines unanswered.
const WINDOW: u64 = u64::BITS as u64;
/// What a session's line may have beyond a plain one, for `/send N /say `.
pub(super) const LINE_SLACK: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Session {
    pub id: SessionId,
    /// When it began, in microseconds. A client that knows another has had a session that is forgotten.
    pub start: u64,
}

/// `/hello TOKEN NAME ROOM [ID]`, in place of a name.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub session: SessionId,
    pub name: Name,
    pub room: Name,
    /// The client has every line up to this id.
    pub after: Option<u64>,
    /// It was there when the server that gave that id shut down, so it has that server's last line.
    pub saw_shutdown: bool,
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
            [token, name, room, after] => (token, name, room, Some(after)),
            _ => return Err(usage()),
        };
        let saw_shutdown = after.is_some_and(|after| after.starts_with('+'));
        let after = after.map(str::parse).transpose().map_err(|_| usage())?;
        if !(16..=64).contains(&token.len()) || !token.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(usage());
        }
        let name = Name::new(name).map_err(|rule| format!("{rule}; try another"))?;
        Ok(Self { session: Digest::of(token), name, room: Name::new(room)?, after, saw_shutdown })
    }
}

/// A command with the number that its session has given it.
type Numbered = (u64, Result<Command, String>);

/// For `/send N LINE`. `None` if the line is something else.
pub(super) fn parse_send(line: &str) -> Option<Result<Numbered, String>> {
    let arguments = arguments_of("/send", line)?;
    let (number, line) = arguments.split_once(char::is_whitespace).unwrap_or((arguments, ""));
    let Ok(number @ 1..) = number.parse() else { return Some(Err("usage: /send N LINE, with N from 1".into())) };
    let command = if line.trim().is_empty() {
        Err("the line is blank".into())
    } else if line.strip_prefix("/say ").unwrap_or(line).len() > LONGEST_LINE {
        Err(format!("line too long: the limit is {LONGEST_LINE} bytes"))
    } else {
        Command::parse_numbered(line)
    };
    Some(Ok((number, command)))
}

/// The highest number of a line that a session has said, and a bit for it and each of those before it.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Said(u64, u64);

impl Said {
    pub fn only(number: u64) -> Self {
        Self(number, 1)
    }

    /// A number from before the window counts as said.
    fn has(self, number: u64) -> bool {
        let Self(highest, bits) = self;
        highest.checked_sub(number).is_some_and(|age| age >= WINDOW || bits >> age & 1 == 1)
    }

    fn and(self, other: Self) -> Self {
        let highest = self.0.max(other.0);
        let aligned = |Self(own, bits)| u64::unbounded_shl(bits, (highest - own).min(WINDOW) as u32);
        Self(highest, aligned(self) | aligned(other))
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct State {
    start: u64,
    presence: Presence,
    said: Said,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Presence {
    Here(MemberId),
    /// With its place among those who are.
    Away(u64),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Sessions {
    by_id: BTreeMap<SessionId, State>,
    /// The longest away first.
    away: BTreeMap<u64, SessionId>,
    departures: u64,
    /// Sessions may have said lines up to this id that this server has never seen.
    unseen_up_to: u64,
}

impl Sessions {
    pub fn member_of(&self, id: SessionId) -> Option<MemberId> {
        if let Presence::Here(member) = self.by_id.get(&id)?.presence { Some(member) } else { None }
    }

    pub fn note_unseen(&mut self, up_to: u64) {
        self.unseen_up_to = up_to;
    }

    /// The client has had the answers to its lines up to the id `after`. If a later one may be unseen, the session starts
    /// anew, so that the client does not send that again.
    pub fn resume_or_start(&self, id: SessionId, after: Option<u64>, now: SystemTime) -> Session {
        let state = self.by_id.get(&id).filter(|_| after.is_none_or(|after| after >= self.unseen_up_to));
        Session { id, start: state.map_or(since_1970(now).as_micros() as u64, |state| state.start) }
    }

    pub fn attach(&mut self, Session { id, start }: Session, member: MemberId) {
        let presence = Presence::Here(member);
        self.set_presence(id, presence);
        if self.current(Session { id, start }).is_none() {
            self.by_id.insert(id, State { start, presence, said: Said::default() });
        }
    }

    pub fn is_known(&self, id: SessionId) -> bool {
        self.by_id.contains_key(&id)
    }

    /// `None` if the session that is known by its id is an earlier or later one with the same token.
    fn current(&self, Session { id, start }: Session) -> Option<&State> {
        self.by_id.get(&id).filter(|state| state.start == start)
    }

    pub fn highest_said(&self, id: SessionId) -> u64 {
        self.by_id.get(&id).map_or(0, |state| state.said.0)
    }

    fn set_presence(&mut self, id: SessionId, presence: Presence) {
        if let Some(state) = self.by_id.get_mut(&id)
            && let Presence::Away(place) = std::mem::replace(&mut state.presence, presence)
        {
            self.away.remove(&place);
        }
    }

    /// Returns the session that is to be removed to make room, if any.
    pub fn detach(&mut self, id: SessionId) -> Option<SessionId> {
        self.departures += 1;
        self.set_presence(id, Presence::Away(self.departures));
        self.away.insert(self.departures, id);
        self.away.values().next().copied().filter(|_| self.away.len() > MOST_AWAY)
    }

    pub fn remove(&mut self, id: SessionId) {
        if let Some(State { presence: Presence::Away(place), .. }) = self.by_id.remove(&id) {
            self.away.remove(&place);
        }
    }

    pub fn has_said(&self, session: Session, number: u64) -> bool {
        self.current(session).is_some_and(|state| state.said.has(number))
    }

    pub fn said(&self, session: Session) -> Said {
        self.current(session).map(|state| state.said).unwrap_or_default()
    }

    pub fn note_said(&mut self, session: Session, more: Said) {
        if let Some(state) = self.by_id.get_mut(&session.id).filter(|state| state.start == session.start) {
            state.said = state.said.and(more);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_10_000_sessions_away_the_longest_away_is_forgotten() {
        let mut sessions = Sessions::default();
        let id = |number: u32| Digest::of(&number.to_string());
        let mut come_and_go = |number| {
            sessions.attach(Session { id: id(number), start: 1 }, MemberId::Remote { server: 1, number: 1 });
            sessions.detach(id(number))
        };
        assert!((0..10_000).all(|number| come_and_go(number).is_none()));
        assert_eq!(come_and_go(0), None);
        assert_eq!(come_and_go(10_000), Some(id(1)));
    }
}
