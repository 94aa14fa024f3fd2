//! The record of what happened in a simulation.

use crate::base::text::{Preview, escape_controls};
use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

const ENTRIES_KEPT: usize = 10_000;
/// How many lines are kept from each fault on, however early it was.
const LINES_OF_FAULT: usize = 3;
const MOST_LINES_OF_FAULTS: usize = 1000;

/// What happened in a simulation: callbacks, packets, faults and notes, a line each.
///
/// It keeps the last 10,000 lines. `{}` shows them all, and `{:.20}` the last twenty. For all lines, see
/// [`Sim::write_timeline`](crate::sim::Sim::write_timeline).
#[derive(Clone, Default)]
pub struct Timeline {
    entries: VecDeque<(Duration, String)>,
    count: usize,
    hasher: DefaultHasher,
    /// With their numbers.
    around_faults: VecDeque<(usize, (Duration, String))>,
    lines_to_keep: usize,
}

pub(super) fn line((at, text): &(Duration, String)) -> impl fmt::Display {
    fmt::from_fn(move |f| writeln!(f, "{:>4}.{:06}s  {text}", at.as_secs(), at.subsec_micros()))
}

/// The end of the line, if it is about a packet.
pub(super) fn show_packet(packet: Option<&[u8]>) -> impl fmt::Display {
    fmt::from_fn(move |f| packet.map_or(Ok(()), |bytes| write!(f, " {}", Preview(bytes))))
}

impl Timeline {
    pub(super) fn add(
        &mut self,
        at: Duration,
        host: &str,
        what: fmt::Arguments<'_>,
        packet: Option<&[u8]>,
    ) -> &(Duration, String) {
        // The oldest line gives its memory.
        let oldest = if self.entries.len() == ENTRIES_KEPT { self.entries.pop_front() } else { None };
        let mut text = oldest.map_or_else(|| String::with_capacity(128), |(_, text)| text);
        text.clear();
        // Writing to a `String` cannot fail.
        let _ = write!(text, "{host:<10} {what}");
        (at, &text, packet.map(<[u8]>::len)).hash(&mut self.hasher);
        let mut text = escape_controls(text);
        let _ = write!(text, "{}", show_packet(packet));
        let entry = (at, text);
        if let Some(left) = self.lines_to_keep.checked_sub(1) {
            self.lines_to_keep = left;
            self.around_faults.drain(..self.around_faults.len().saturating_sub(MOST_LINES_OF_FAULTS));
            self.around_faults.push_back((self.count, entry.clone()));
        }
        self.count += 1;
        self.entries.push_back(entry);
        &self.entries[self.entries.len() - 1]
    }

    /// A fault begins or ends, or something fails.
    pub(super) fn mark(&mut self) {
        self.lines_to_keep = LINES_OF_FAULT;
    }

    /// The last `last` lines, and before them as many of those around faults as make `most` lines.
    pub(crate) fn summary(&self, last: usize, most: usize) -> String {
        let last = last.min(self.entries.len());
        let first = self.count - last;
        let early =
            self.around_faults.iter().filter(|(number, _)| *number < first).map(|(number, entry)| (*number, entry));
        let mut lines = Vec::new();
        let mut next = 0;
        for (number, entry) in early.chain((first..).zip(self.entries.range(self.entries.len() - last..))) {
            lines.extend((number != next).then(|| format!("({} lines)\n", number - next)));
            lines.push(line(entry).to_string());
            next = number + 1;
        }
        lines[lines.len().saturating_sub(most)..].concat()
    }

    /// A hash of every line, kept or not. Two runs of one build that have the same went the same way.
    ///
    /// A packet counts by its length alone, since the keys of TLS and the masks of WebSockets differ from run to run.
    pub fn fingerprint(&self) -> u64 {
        self.hasher.finish()
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.entries.len().min(f.precision().unwrap_or(usize::MAX));
        if shown < self.count {
            writeln!(f, "({} earlier lines)", self.count - shown)?;
        }
        let mut last = self.entries.range(self.entries.len() - shown..);
        last.try_for_each(|entry| line(entry).fmt(f))
    }
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
