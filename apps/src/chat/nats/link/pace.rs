//! Holds speakers back while those who read their lines are behind: a member on any server, or a server in the log.

use super::signals::{LONGEST_HOLD, Signal};
use crate::chat::KIB;
use crate::chat::records::backlog::Counter;
use crate::chat::records::{LARGEST_RECORD, Readers};
use std::collections::BTreeMap;
use std::time::Instant;

/// From this much that its members have not taken, a server asks their speakers to wait.
const BEHIND: usize = 128 * KIB;
/// How many records a server may be behind the others. The log must still have them all, whatever their rooms.
const WINDOW: std::ops::RangeInclusive<u64> = 8..=512;

pub struct Pace {
    server: u64,
    pub window: u64,
    /// Each other server's place in the log, and when it said so.
    places: BTreeMap<u64, (u64, Instant)>,
    own_place: (u64, Instant),
    /// This server's members that are behind, and when it last said so.
    behind: BTreeMap<Readers, Instant>,
    /// Those of any server, and since when.
    holds: BTreeMap<Readers, BTreeMap<u64, Instant>>,
    /// For the other servers.
    pub signals: Vec<Signal>,
}

impl Pace {
    pub fn new(server: u64, log_size: u64) -> Self {
        Self {
            server,
            window: (log_size / LARGEST_RECORD as u64 / 2).clamp(*WINDOW.start(), *WINDOW.end()),
            places: BTreeMap::new(),
            own_place: (0, Instant::now()),
            behind: BTreeMap::new(),
            holds: BTreeMap::new(),
            signals: Vec::new(),
        }
    }

    pub fn is_ahead(&self, sequence: u64) -> bool {
        self.places.values().any(|(place, _)| place.saturating_add(self.window) < sequence)
    }

    pub fn holds(&self, readers: &Readers) -> bool {
        self.holds.contains_key(readers)
    }

    pub fn has_members_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    /// This server is reading, and has come so far.
    pub fn note_place(&mut self, sequence: u64, now: Instant) {
        let (said, when) = self.own_place;
        if sequence >= said + self.window / 4 || now > when + LONGEST_HOLD / 4 {
            self.own_place = (sequence, now);
            self.signals.push(Signal::At { server: self.server, sequence });
        }
    }

    pub fn note_backlog(&mut self, readers: Readers, backlog: usize) {
        if backlog > BEHIND && !self.behind.contains_key(&readers) {
            self.say_behind(readers, true);
        }
    }

    fn say_behind(&mut self, readers: Readers, is_behind: bool) {
        self.signals.push(Signal::Behind { server: self.server, readers: readers.clone(), is_behind });
        if is_behind {
            self.behind.insert(readers, Instant::now());
        } else {
            self.behind.remove(&readers);
        }
    }

    pub fn on_place(&mut self, server: u64, sequence: u64) {
        if server != self.server {
            self.places.insert(server, (sequence, Instant::now()));
        }
    }

    pub fn on_behind(&mut self, server: u64, readers: Readers, is_behind: bool) {
        let servers = self.holds.entry(readers.clone()).or_default();
        if is_behind {
            servers.insert(server, Instant::now());
        } else {
            servers.remove(&server);
        }
        if servers.is_empty() {
            self.holds.remove(&readers);
        }
    }

    /// Renews or ends what this server has asked for, and forgets what others have not renewed.
    pub fn check(&mut self, backlogs: &BTreeMap<Readers, Counter>) {
        for (readers, said) in self.behind.clone() {
            let is_behind = backlogs.get(&readers).is_some_and(|backlog| backlog.bytes() > BEHIND / 2);
            if !is_behind || said.elapsed() > LONGEST_HOLD / 4 {
                self.say_behind(readers, is_behind);
            }
        }
        self.places.retain(|_, (_, said)| said.elapsed() < LONGEST_HOLD);
        self.holds.retain(|_, servers| {
            servers.retain(|_, since| since.elapsed() < LONGEST_HOLD);
            !servers.is_empty()
        });
    }
}
