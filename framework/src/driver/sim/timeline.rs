//! The record of what happened in a simulation.

use crate::base::text::escape_controls;
use std::collections::VecDeque;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

const ENTRIES_KEPT: usize = 10_000;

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
        let text = escape_controls(format!("{host:<10} {what}"));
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
