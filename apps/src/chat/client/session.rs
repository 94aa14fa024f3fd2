//! A client's side of a session: which lines the server has taken, and which it has sent. It does no I/O.

use crate::chat::command::{Command, is_join};
use crate::chat::text::printable;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

/// The server remembers twice as many.
const MOST_UNANSWERED: usize = 32;
/// After a longer time, a server may have started and stopped again, with lines of its own.
const LONGEST_RESTART: Duration = Duration::from_secs(30);

struct Outgoing {
    number: u64,
    line: String,
    /// The session's latest id when a connection first carried it. From then on it may have been said.
    sent_after: Option<u64>,
}

pub(super) struct Session {
    token: String,
    name: String,
    room: String,
    /// When the server says that the session began.
    start: Option<String>,
    /// How many lines it has given up.
    pub doubtful: usize,
    /// Why the server refused a `/join`, until the client has seen to that.
    pub refused_join: Option<String>,
    /// It has every line up to this id.
    latest: Option<u64>,
    /// When the server that gave that id stopped, with no more lines for the session. An `Instant` would miss a suspend.
    shutdown_at: Option<SystemTime>,
    outbox: VecDeque<Outgoing>,
    next_number: u64,
    /// How many of the outbox this connection has carried. `None` until it has caught up.
    sent: Option<usize>,
    /// Lines that come now were said earlier.
    is_catching_up: bool,
}

fn is_speech(line: &str) -> bool {
    Command::parse(line).is_ok_and(|command| command.is_speech())
}

/// With its day, unless that is today.
fn local_time(seconds: &str) -> Option<String> {
    let time = Timestamp::from_second(seconds.parse().ok()?).ok()?;
    let time = time.to_zoned(TimeZone::system());
    let format = if time.date() == Zoned::now().date() { "%H:%M" } else { "%Y-%m-%d %H:%M" };
    Some(time.strftime(format).to_string())
}

fn with_time(seconds: &str, text: &str) -> String {
    local_time(seconds).map_or(text.into(), |time| format!("* {time} {text}"))
}

impl Session {
    pub fn new(name: String) -> Self {
        Self {
            token: format!("{:032x}", rand::random::<u128>()),
            name,
            room: "lobby".into(),
            start: None,
            doubtful: 0,
            refused_join: None,
            latest: None,
            shutdown_at: None,
            outbox: VecDeque::new(),
            next_number: 1,
            sent: None,
            is_catching_up: true,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn has_begun(&self) -> bool {
        self.start.is_some()
    }

    /// The first line of a new connection.
    pub fn hello(&mut self, now: SystemTime) -> String {
        self.sent = None;
        self.is_catching_up = true;
        let sign = if self.shutdown_at.is_some_and(|then| now < then + LONGEST_RESTART) { "+" } else { "" };
        let latest = self.latest.map_or(String::new(), |latest| format!(" {sign}{latest}"));
        format!("/hello {} {} {}{latest}", self.token, self.name, self.room)
    }

    pub fn add(&mut self, line: &str) {
        let line = match Command::parse(line) {
            _ if line.trim().is_empty() => return,
            // So that these lines get local times, as those that it has missed do.
            Ok(Command::History(count, _)) => format!("/past {count}"),
            _ => line.into(),
        };
        self.outbox.push_back(Outgoing { number: self.next_number, line, sent_after: None });
        self.next_number += 1;
    }

    /// How many lines the server has not taken.
    pub fn waiting(&self) -> usize {
        self.outbox.len()
    }

    /// How many of those others were to read.
    pub fn undelivered(&self) -> usize {
        self.outbox.iter().filter(|outgoing| is_speech(&outgoing.line)).count()
    }

    pub fn next_to_send(&mut self) -> Option<String> {
        let sent = self.sent.as_mut().filter(|sent| **sent < MOST_UNANSWERED)?;
        // If it is refused, the lines behind it would be said in the old room.
        if self.outbox.iter().take(*sent).any(|outgoing| is_join(&outgoing.line)) {
            return None;
        }
        let outgoing = self.outbox.get_mut(*sent)?;
        // It ends the session, and with that the server's memory of the lines before it.
        if *sent > 0 && outgoing.line.trim().eq_ignore_ascii_case("/quit") {
            return None;
        }
        *sent += 1;
        let Outgoing { number, line, sent_after } = outgoing;
        if let (Ok(Command::Join(room, None)), Some(id)) = (Command::parse(line), *sent_after) {
            // The room may have seen it join, and have said more since than a newcomer gets.
            return Some(format!("/send {number} /rejoin {room} {id}"));
        }
        sent_after.get_or_insert(self.latest.unwrap_or(0));
        Some(format!("/send {number} {line}"))
    }

    /// `None` if that line was not waiting.
    fn settle(&mut self, number: &str) -> Option<Outgoing> {
        let number: u64 = number.parse().ok()?;
        let place = self.outbox.iter().take(MOST_UNANSWERED).position(|line| line.number == number)?;
        if let Some(sent) = self.sent.as_mut().filter(|sent| **sent > place) {
            *sent -= 1;
        }
        self.outbox.remove(place)
    }

    /// A `/join` takes with it what was to be said in its room.
    fn on_refusal(&mut self, number: &str, reason: &str) -> Vec<String> {
        let mut complaints = vec![format!("! {reason}")];
        let Some(join) = self.settle(number).filter(|refused| is_join(&refused.line)) else { return complaints };
        self.refused_join = Some(reason.into());
        let next_join = self.outbox.iter().find(|later| is_join(&later.line)).map_or(u64::MAX, |later| later.number);
        self.outbox.retain(|Outgoing { number, line, .. }| {
            let is_for_room = matches!(Command::parse(line), Ok(Command::Say(_) | Command::Me(_)));
            let is_stranded = is_for_room && (join.number..next_join).contains(number);
            if is_stranded {
                complaints.push(format!("! not sent, since the /join before it failed: {}", printable(line)));
            }
            !is_stranded
        });
        complaints
    }

    /// A server that does not know the session cannot tell which lines it has said.
    fn give_up_on_sent(&mut self) -> Vec<String> {
        let mut complaints = Vec::new();
        self.outbox.retain(|outgoing| {
            let is_in_doubt = outgoing.sent_after.is_some() && is_speech(&outgoing.line);
            if is_in_doubt {
                complaints.push(format!("! this may not have been delivered: {}", printable(&outgoing.line)));
            }
            !is_in_doubt
        });
        self.doubtful += complaints.len();
        complaints
    }

    /// Returns the lines to show for one from the server.
    pub fn receive(&mut self, line: &str) -> Vec<String> {
        let words: Vec<_> = line.splitn(4, ' ').collect();
        match words[..] {
            ["=", "session", start, _] if self.start.as_deref() != Some(start) => {
                self.start = Some(start.into());
                return self.give_up_on_sent();
            }
            ["=", "gap"] => return vec!["* some lines from here are no longer kept".into()],
            ["=", "at", id] => {
                self.latest = id.parse().ok();
                self.shutdown_at = None;
                self.is_catching_up = false;
                self.sent.get_or_insert(0);
            }
            ["=", "ok", number] => _ = self.settle(number),
            ["=", "refused", number, reason] => return self.on_refusal(number, reason),
            ["=", "past", seconds, text] => return vec![with_time(seconds, text)],
            ["=", ..] | [""] => {}
            [id, seconds, number, text] if id.starts_with('#') => {
                self.latest = self.latest.max(id[1..].parse().ok());
                // Its speaker has seen it already, in typing it.
                if self.settle(number).is_none() {
                    return vec![if self.is_catching_up { with_time(seconds, text) } else { text.into() }];
                }
            }
            _ => {
                self.note(line);
                return vec![line.into()];
            }
        }
        Vec::new()
    }

    fn note(&mut self, notice: &str) {
        if let Some(room) = notice.strip_prefix("* you are now in ") {
            self.room = room.into();
            self.is_catching_up = true;
        } else if let Some(name) = notice.strip_prefix("* you are now known as ") {
            self.name = name.into();
        } else if notice == "* the server is shutting down" {
            self.shutdown_at = Some(SystemTime::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_whose_answer_was_lost_asks_for_all_lines_since() {
        let mut session = Session::new("ann".into());
        session.receive("= at 7");
        session.add("/join den");
        assert_eq!(session.next_to_send().unwrap(), "/send 1 /join den");
        session.hello(SystemTime::now());
        session.receive("= at 90");
        assert_eq!(session.next_to_send().unwrap(), "/send 1 /rejoin den 7");
    }

    #[test]
    fn only_a_restart_soon_after_the_shutdown_counts_as_no_gap() {
        let mut session = Session::new("ann".into());
        session.receive("= at 7");
        let before = SystemTime::now();
        session.receive("* the server is shutting down");
        assert!(session.hello(before).ends_with(" +7"));
        assert!(session.hello(SystemTime::now() + LONGEST_RESTART).ends_with(" 7"));
    }
}
