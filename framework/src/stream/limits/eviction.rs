//! Which streams to close at the budget's limit, and when to look for them.

use super::LEAST_SHARE;
use crate::base::deadline::Moment;
use crate::base::table::{Index, Key, Sparse};
use crate::buffer::MemoryBudget;
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

/// A stream is stuck once it has not moved `LEAST_SHARE` bytes for this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Progress {
    latest: Moment,
    /// Since then.
    bytes: usize,
    has_had_extra_read: bool,
}

/// A stream that holds memory.
pub(crate) struct Holder {
    pub key: Key,
    pub bytes: usize,
    /// For how long it has made no progress, by its own fault.
    pub stuck_for: Duration,
}

/// It is made anew whenever the budget becomes tight, or stops being so.
#[derive(Default)]
pub(crate) struct Eviction {
    /// Progress is noted only near the limit. This is when that began.
    start: Moment,
    progress: Sparse<Progress>,
    /// The pool's total after the latest search for streams to close. A search visits every stream, so the next waits
    /// for the recheck timer, or until memory is urgent and has grown well past this.
    searched_at: Option<usize>,
    is_recheck_due: bool,
    /// Streams that have ended near the limit. Only their `on_close` frees what they hold, so it comes before other work.
    ended: VecDeque<Key>,
}

impl Eviction {
    /// How often a loop at the limit looks for stuck streams.
    pub const RECHECK: Duration = Duration::from_millis(250);

    pub fn new(start: Moment) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn ended(&self) -> &VecDeque<Key> {
        &self.ended
    }

    pub fn note_ended(&mut self, stream: Key, has_owner: bool) {
        self.progress.remove(stream.index());
        if has_owner {
            self.ended.push_back(stream);
        }
    }

    pub fn note_freed(&mut self, stream: Key) {
        self.ended.pop_front_if(|first| *first == stream);
    }

    pub fn add_progress(&mut self, stream: Index, bytes: usize, now: impl FnOnce() -> Moment) {
        let progress = self.progress.get_or_default(stream);
        progress.bytes += bytes;
        if progress.bytes >= LEAST_SHARE || !progress.latest.is_set() {
            *progress = Progress { latest: now(), ..Progress::default() };
        }
    }

    fn latest_progress(&self, stream: Index) -> Moment {
        self.progress.get(stream).map(|progress| progress.latest).filter(|latest| latest.is_set()).unwrap_or(self.start)
    }

    pub fn time_without_progress(&self, stream: Index, now: Moment) -> Duration {
        now.since(self.latest_progress(stream))
    }

    /// The stream has waited for its turn to read since `start`. That time does not count as time without progress.
    pub fn excuse_wait(&mut self, stream: Index, start: Moment, now: Moment) {
        self.progress.get_or_default(stream).latest = now.min(self.latest_progress(stream).after(now.since(start)));
    }

    /// True once between two steps of progress.
    pub fn take_extra_read(&mut self, stream: Index) -> bool {
        !mem::replace(&mut self.progress.get_or_default(stream).has_had_extra_read, true)
    }

    pub fn note_recheck_due(&mut self) {
        self.is_recheck_due = true;
    }

    /// The loop has `in_use` bytes, and will keep `kept` once the streams that have ended are freed.
    pub fn take_search_if_due(&mut self, budget: &MemoryBudget, in_use: usize, kept: usize) -> bool {
        let has_grown = |before: usize| kept >= before.saturating_add(budget.limit() / 16);
        mem::take(&mut self.is_recheck_due)
            || self.searched_at.is_none_or(|before| Self::is_urgent(budget, in_use) && has_grown(before))
    }

    pub fn note_search(&mut self, kept: usize) {
        self.searched_at = Some(kept);
    }

    pub fn has_searched_at(&self, in_use: usize) -> bool {
        self.searched_at == Some(in_use)
    }

    /// Whether this loop, which has `in_use` bytes, must close streams that still move.
    pub fn is_urgent(budget: &MemoryBudget, in_use: usize) -> bool {
        let in_pools = budget.used().saturating_sub(budget.charged());
        budget.used() >= budget.marks().ceiling && in_use.saturating_mul(budget.loop_count()) >= in_pools
    }

    /// Keeps those that are worth closing, in the order in which to close them.
    pub fn rank(holders: &mut Vec<Holder>, budget: &MemoryBudget) {
        // Closing many small holders would not make up for a few large ones, or for a mailbox.
        let total = holders.iter().fold(budget.charged(), |sum, holder| sum.saturating_add(holder.bytes));
        let average = total / (holders.len() + 1);
        holders.retain(|holder| holder.bytes >= average / 2);
        holders.sort_by_key(|holder| Reverse(holder.bytes as u128 * (holder.stuck_for + Self::RECHECK).as_millis()));
    }
}
