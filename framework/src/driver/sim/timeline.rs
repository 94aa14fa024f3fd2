//! The record of what happened in a simulation.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

const ENTRIES_KEPT: usize = 10_000;
const BYTES_SHOWN: usize = 48;

/// What happened in a simulation: callbacks, packets, faults and notes, a line each.
///
/// It keeps the last 10,000 lines. `{}` shows them all, and `{:.20}` the last twenty.
#[derive(Clone, Default)]
pub struct Timeline {
    entries: VecDeque<(Duration, String)>,
    count: usize,
    hasher: DefaultHasher,
}

impl Timeline {
    pub(super) fn add(&mut self, at: Duration, host: &str, what: fmt::Arguments<'_>) {
        let mut text = format!("{host:<10} {what}");
        if text.contains(char::is_control) {
            text = text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect();
        }
        (at, &text).hash(&mut self.hasher);
        self.count += 1;
        if self.entries.len() == ENTRIES_KEPT {
            self.entries.pop_front();
        }
        self.entries.push_back((at, text));
    }

    /// A hash of every line, kept or not. Two runs of one build that have the same went the same way.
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
        last.try_for_each(|(at, text)| writeln!(f, "{:>4}.{:06}s  {text}", at.as_secs(), at.subsec_micros()))
    }
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The size and the start of some bytes.
pub(crate) struct Preview<'a>(pub &'a [u8]);

impl fmt::Display for Preview<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = self.0.split_at(self.0.len().min(BYTES_SHOWN));
        write!(f, "{} B \"{}\"{}", self.0.len(), start.escape_ascii(), if rest.is_empty() { "" } else { "…" })
    }
}
