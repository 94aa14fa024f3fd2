//! The lines that are kept: those of each room, and each session's private ones.
//!
//! All lines take their ids from one count, so one id says how far a member has come.

use super::digest::SessionId;
use super::text::RoomKey;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

/// What a line and a log take beyond their text.
const LINE_OVERHEAD: usize = 192;
const LOG_OVERHEAD: usize = 512;
const PRIVATE_LINES: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum LogKey {
    Room(RoomKey),
    Private(SessionId),
}

impl LogKey {
    /// What its log takes beyond its lines.
    fn log_size(&self) -> usize {
        LOG_OVERHEAD + if let Self::Room(key) = self { key.len() } else { 0 }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Line {
    pub id: u64,
    /// Since 1970.
    pub seconds: u64,
    /// With the number that it gave the line.
    pub author: Option<(SessionId, u64)>,
    /// As a member without a session gets it, with its ending.
    pub text: Box<str>,
}

impl Line {
    /// As a session gets it.
    pub fn numbered(&self, reader: Option<SessionId>) -> String {
        let number = self.author.filter(|(author, _)| Some(*author) == reader).map_or(0, |(_, number)| number);
        format!("#{} {} {number} {}", self.id, self.seconds, self.text)
    }

    /// As `/history` shows it.
    pub fn as_notice(&self) -> String {
        let minutes = self.seconds / 60;
        format!("* {:02}:{:02} {}", minutes / 60 % 24, minutes % 60, self.text)
    }

    /// As `/past` shows it.
    pub fn as_past(&self) -> String {
        format!("= past {} {}", self.seconds, self.text)
    }

    /// In UTC. `None` for a time beyond the calendar.
    pub fn day(&self) -> Option<Date> {
        let time = Timestamp::from_second(self.seconds.try_into().ok()?).ok()?;
        Some(Offset::UTC.to_datetime(time).date())
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Log {
    lines: VecDeque<Line>,
    /// It has all of its lines after this id.
    whole_after: u64,
}

/// How much is kept.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct HistoryLimits {
    /// For each room.
    pub lines: usize,
    /// For all together. Beyond it, the oldest lines go.
    pub bytes: usize,
}

impl Default for HistoryLimits {
    fn default() -> Self {
        Self { lines: 200, bytes: 64 * 1024 * 1024 }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    limits: HistoryLimits,
    /// None is empty.
    logs: BTreeMap<LogKey, Log>,
    /// The logs, by the ids of their first lines.
    oldest: BTreeMap<u64, LogKey>,
    bytes: usize,
    /// The id before the first line of this run. `None` where ids are given elsewhere, and outlast a restart.
    start_id: Option<u64>,
    latest: u64,
    /// Logs that are gone may have had lines up to this id.
    forgotten: u64,
    /// So may rooms that have no log, in records that this server has not read.
    unseen: u64,
}

pub(super) fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

impl History {
    pub fn new(limits: HistoryLimits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// Ids count on from the time in microseconds, so an id from before a restart is one whose lines are gone.
    pub fn start(&mut self, now: SystemTime) {
        self.latest = since_1970(now).as_micros() as u64;
        self.forgotten = self.latest;
        self.start_id = Some(self.latest);
    }

    pub fn start_id(&self) -> Option<u64> {
        self.start_id
    }

    /// For ids that are given elsewhere: the next line gets the one after `id`.
    pub fn advance_to(&mut self, id: u64) {
        self.latest = self.latest.max(id);
    }

    /// Any log may lack lines up to `id`.
    pub fn forget_up_to(&mut self, id: u64) {
        self.forgotten = self.forgotten.max(id);
        for log in self.logs.values_mut() {
            log.whole_after = log.whole_after.max(id);
        }
    }

    /// Records before `id` have been removed. They were a room's oldest, so it is one that has had no line yet.
    pub fn note_unseen(&mut self, id: u64) {
        self.unseen = self.unseen.max(id);
    }

    pub fn latest(&self) -> u64 {
        self.latest
    }

    /// Follow it with `keep`.
    pub fn new_line(&mut self, seconds: u64, author: Option<(SessionId, u64)>, text: String) -> Line {
        self.latest += 1;
        Line { id: self.latest, seconds, author, text: text.into() }
    }

    pub fn keep(&mut self, key: LogKey, line: Line) {
        let most_lines = if matches!(key, LogKey::Room(_)) { self.limits.lines } else { PRIVATE_LINES };
        let whole_after = self.whole_if_absent(&key);
        let log = self.logs.entry(key.clone()).or_insert_with(|| {
            self.bytes += key.log_size();
            self.oldest.insert(line.id, key.clone());
            Log { lines: VecDeque::new(), whole_after }
        });
        self.bytes += LINE_OVERHEAD + line.text.len();
        log.lines.push_back(line);
        if log.lines.len() > most_lines {
            self.drop_first(&key);
        }
        while self.bytes > self.limits.bytes
            && let Some(key) = self.oldest.values().next().cloned()
        {
            self.drop_first(&key);
        }
    }

    fn drop_first(&mut self, key: &LogKey) {
        let Some(log) = self.logs.get_mut(key) else { return };
        let Some(line) = log.lines.pop_front() else { return };
        log.whole_after = log.whole_after.max(line.id);
        if log.lines.capacity() > 3 * log.lines.len() {
            log.lines.shrink_to_fit();
        }
        self.bytes -= LINE_OVERHEAD + line.text.len();
        self.oldest.remove(&line.id);
        if let Some(next) = log.lines.front() {
            self.oldest.insert(next.id, key.clone());
        } else {
            self.logs.remove(key);
            self.bytes -= key.log_size();
            self.forgotten = self.forgotten.max(line.id);
        }
    }

    /// For a log that nobody here can ask for.
    pub fn remove(&mut self, key: &LogKey) {
        let Some(log) = self.logs.remove(key) else { return };
        self.bytes -= key.log_size() + log.lines.iter().map(|line| LINE_OVERHEAD + line.text.len()).sum::<usize>();
        if let Some(first) = log.lines.front() {
            self.oldest.remove(&first.id);
        }
    }

    /// The lines after `id`, the oldest first.
    pub fn after(&self, key: &LogKey, id: u64) -> impl Iterator<Item = &Line> + use<'_> {
        let lines = self.logs.get(key).map(|log| &log.lines);
        lines.into_iter().flat_map(move |lines| lines.range(lines.partition_point(|line| line.id <= id)..))
    }

    /// The id after which the log has all of its lines.
    pub fn whole_after(&self, key: &LogKey) -> u64 {
        self.logs.get(key).map_or_else(|| self.whole_if_absent(key), |log| log.whole_after)
    }

    fn whole_if_absent(&self, key: &LogKey) -> u64 {
        if matches!(key, LogKey::Room(_)) { self.forgotten.max(self.unseen) } else { self.forgotten }
    }

    /// The id after which its kept lines come. It is below `whole_after` if lines have been lost among them.
    pub fn kept_after(&self, key: &LogKey) -> u64 {
        let first = self.logs.get(key).and_then(|log| log.lines.front());
        first.map_or(u64::MAX, |first| first.id - 1).min(self.whole_after(key))
    }

    /// The id after which its last `count` lines come, or all that it has.
    pub fn before_last(&self, key: &LogKey, count: usize) -> u64 {
        let Some(log) = self.logs.get(key) else { return self.latest };
        log.lines.iter().rev().nth(count).map_or_else(|| self.kept_after(key), |line| line.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn say(history: &mut History, room: &str, len: usize) -> u64 {
        let line = history.new_line(0, None, "x".repeat(len));
        history.keep(LogKey::Room(room.into()), line);
        history.latest()
    }

    #[test]
    fn a_room_keeps_its_last_lines_and_knows_where_they_begin() {
        let mut history = History::new(HistoryLimits { lines: 3, ..HistoryLimits::default() });
        let ids: Vec<_> = (0..5).map(|_| (say(&mut history, "other", 1), say(&mut history, "room", 1)).1).collect();
        let room = LogKey::Room("room".into());
        assert!(history.after(&room, 0).map(|line| line.id).eq(ids[2..].iter().copied()));
        assert_eq!(history.whole_after(&room), ids[1]);
        assert_eq!([1, 3, 99].map(|count| history.before_last(&room, count)), [ids[3], ids[1], ids[1]]);
    }

    #[test]
    fn any_number_of_rooms_stays_under_the_total_and_the_oldest_lines_go_first() {
        let mut history = History::new(HistoryLimits { lines: 200, bytes: 100_000 });
        let first = say(&mut history, "first", 10);
        for room in 0..10_000 {
            say(&mut history, &room.to_string(), room % 500);
            assert!(history.bytes <= 100_000 && history.logs.len() <= 100_000 / LOG_OVERHEAD);
        }
        assert_eq!(history.oldest.len(), history.logs.len());
        let [gone, last] = ["first", "9999"].map(|room| LogKey::Room(room.into()));
        assert!(history.after(&gone, 0).next().is_none() && history.whole_after(&gone) >= first);
        assert_eq!(history.after(&last, 0).count(), 1);
    }
}
