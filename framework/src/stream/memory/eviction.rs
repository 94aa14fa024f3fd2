//! Closing streams at the budget's limit.

use super::{LEAST_SHARE, Level};
use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::error::{Error, ErrorKind};
use crate::base::table::{Index, Key, Sparse};
use crate::buffer::MemoryBudget;
use crate::driver::{CloseMode, PEEK_SIZE};
use crate::stream::Streams;
use crate::stream::conn::{Conn, Phase};
use crate::stream::events::StreamEvent;
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A stream is stuck once it has not moved `LEAST_SHARE` bytes for this long.
const PATIENCE: Duration = Duration::from_secs(1);
/// How often a loop at the limit looks for stuck streams.
const RECHECK: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Progress {
    latest: Option<Instant>,
    /// Since then.
    bytes: usize,
    has_had_extra_read: bool,
}

pub(super) struct Eviction {
    deadlines: Deadlines,
    /// Progress is noted only near the limit. This is when that began.
    start: Option<Instant>,
    progress: Sparse<Progress>,
    /// The pool's total after the latest search. Each takes time for every stream, so another needs a reason.
    searched_at: Option<usize>,
    is_recheck_due: bool,
    /// Streams that have ended near the limit. Only their `on_close` frees what they hold, so it comes before other work.
    pub ended: VecDeque<Key>,
}

impl Eviction {
    pub fn new(deadlines: Deadlines) -> Self {
        Self {
            deadlines,
            start: None,
            progress: Sparse::default(),
            searched_at: None,
            is_recheck_due: false,
            ended: VecDeque::new(),
        }
    }

    pub fn begin(&mut self, now: Instant) {
        self.start = Some(now);
    }

    pub fn end(&mut self) {
        self.deadlines.remove(DeadlineKind::Memory, 0);
        *self = Self::new(self.deadlines.clone());
    }

    pub fn forget(&mut self, stream: Index) {
        self.progress.remove(stream);
    }

    pub fn fit(&mut self, extent: usize) {
        self.progress.fit(extent);
    }
}

/// A stream that holds memory.
struct Holder {
    key: Key,
    bytes: usize,
    /// For how long it has made no progress, by its own fault.
    stuck_for: Duration,
}

impl Streams {
    pub fn on_memory_deadline(&mut self) {
        self.shared.memory.eviction.deadlines.remove(DeadlineKind::Memory, 0);
        self.shared.memory.eviction.is_recheck_due = true;
        self.check_memory();
    }

    #[inline]
    pub fn has_memory_to_free(&self) -> bool {
        !self.shared.memory.eviction.ended.is_empty()
    }

    /// The next event of a stream that ended near the limit. Follow `Closed` with `disown`.
    pub fn next_event_to_free(&mut self) -> Option<(Key, StreamEvent)> {
        let key = *self.shared.memory.eviction.ended.front()?;
        let event = self.with(key, |conn| conn.take_event()).flatten();
        if matches!(event, None | Some(StreamEvent::Closed(_))) {
            self.shared.memory.eviction.ended.pop_front_if(|first| *first == key);
        }
        Some((key, event?))
    }

    /// What streams that have ended still hold.
    fn bytes_to_free(&self) -> usize {
        let memory = &self.shared.memory;
        let held = |&key: &Key| Some(memory.input_held(key.index(), self.table.get(key)?));
        memory.eviction.ended.iter().filter_map(held).sum::<usize>().min(self.bytes_buffered())
    }

    /// The budget is full.
    pub(super) fn make_room(&mut self) {
        let budget = self.memory_budget().clone();
        let in_use = self.bytes_buffered();
        let is_urgent = is_urgent(&budget, in_use);
        let kept = in_use - self.bytes_to_free();
        let eviction = &mut self.shared.memory.eviction;
        let has_grown = |before: usize| kept >= before.saturating_add(budget.limit() / 16);
        let may_close_more = std::mem::take(&mut eviction.is_recheck_due)
            || eviction.searched_at.is_none_or(|before| is_urgent && has_grown(before));
        let mut may_have_stuck = eviction.searched_at != Some(in_use);
        if may_close_more {
            may_have_stuck = self.evict(&budget);
            self.shared.memory.eviction.searched_at = Some(self.bytes_buffered() - self.bytes_to_free());
        }
        if may_have_stuck {
            let next = self.shared.driver.now() + RECHECK;
            self.shared.memory.eviction.deadlines.set_no_later_than(DeadlineKind::Memory, next);
        }
    }

    /// Returns whether streams are left that time alone can make stuck.
    fn evict(&mut self, budget: &MemoryBudget) -> bool {
        let mut holders = self.find_holders();
        self.update_level();
        if self.shared.memory.level != Level::Full {
            return true;
        }
        // Closing many small holders would not make up for a few large ones, or for a mailbox.
        let total = holders.iter().fold(budget.charged(), |sum, holder| sum.saturating_add(holder.bytes));
        let average = total / (holders.len() + 1);
        holders.retain(|holder| holder.bytes >= average / 2);
        holders.sort_by_key(|holder| Reverse(holder.bytes as u128 * (holder.stuck_for + RECHECK).as_millis()));

        let marks = budget.marks();
        let in_use = self.bytes_buffered();
        let is_urgent = is_urgent(budget, in_use);
        // Each loop gives up its part of the excess.
        let goal = (in_use as u128 * marks.target as u128 / budget.used().max(1) as u128) as usize;
        let mut to_free = self.bytes_to_free();
        for holder in &holders {
            if self.bytes_buffered().saturating_sub(to_free) <= goal {
                break;
            }
            if is_urgent || holder.stuck_for >= PATIENCE {
                to_free += self.with(holder.key, |conn| conn.evict(holder, marks.limit)).unwrap_or(0);
            }
        }
        !holders.is_empty() || self.shared.memory.turns.has_waiting()
    }

    /// First offers each peer its output, since what it takes is progress and may be room enough.
    fn find_holders(&mut self) -> Vec<Holder> {
        let now = self.shared.driver.now();
        let memory = &self.shared.memory;
        let keys = self.table.keys_where(|index, stream| {
            let holds = stream.queued() > 0 || memory.input_held(index, stream) > 0;
            holds && stream.phase < Phase::Ended && stream.kind.has_one_peer()
        });
        keys.into_iter().filter_map(|key| self.with(key, |conn| conn.as_holder(now))?).collect()
    }
}

/// Whether this loop, which has `in_use` bytes, must close streams that still move.
fn is_urgent(budget: &MemoryBudget, in_use: usize) -> bool {
    let in_pools = budget.used().saturating_sub(budget.charged());
    budget.used() >= budget.marks().ceiling && in_use.saturating_mul(budget.loop_count()) >= in_pools
}

impl Conn<'_> {
    /// Bytes have been sent, or read while the output is not stuck.
    #[inline]
    pub(in crate::stream) fn note_moved(&mut self, bytes: usize) {
        if self.shared.memory.level != Level::Low {
            self.add_progress(bytes);
        }
    }

    #[cold]
    fn add_progress(&mut self, bytes: usize) {
        let progress = self.shared.memory.eviction.progress.get_or_default(self.key.index());
        progress.bytes += bytes;
        if progress.bytes >= LEAST_SHARE || progress.latest.is_none() {
            *progress = Progress { latest: Some(self.shared.driver.now()), ..Progress::default() };
        }
    }

    pub(super) fn note_memory_progress(&mut self) {
        if self.stream.phase < Phase::Ended {
            self.add_progress(LEAST_SHARE);
        }
    }

    /// The time since `start` was not the stream's own to use.
    pub(super) fn excuse_wait(&mut self, start: Instant) {
        let now = self.shared.driver.now();
        let eviction = &mut self.shared.memory.eviction;
        let progress = eviction.progress.get_or_default(self.key.index());
        progress.latest = progress.latest.or(eviction.start).map(|latest| now.min(latest + (now - start)));
    }

    fn time_without_progress(&self, now: Instant) -> Duration {
        let eviction = &self.shared.memory.eviction;
        let latest = eviction.progress.get(self.key.index()).and_then(|progress| progress.latest).or(eviction.start);
        latest.map_or(Duration::ZERO, |latest| now.saturating_duration_since(latest))
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.time_without_progress(self.shared.driver.now()) >= PATIENCE
    }

    /// Comes before a read. A stream that holds nothing has not been stuck, however long it has been quiet.
    pub(in crate::stream) fn note_fresh_start(&mut self) {
        let memory = &self.shared.memory;
        if memory.level != Level::Low && self.stream.queued() + memory.input_held(self.key.index(), self.stream) == 0 {
            self.note_memory_progress();
        }
    }

    /// Whether it is for want of its peer, if the stream does not move.
    fn depends_on_peer(&mut self) -> bool {
        if !self.shared.memory.turns.is_waiting(self.key) {
            return !self.stream.kind.is_connecting()
                && (self.stream.output.is_blocked() || !self.stream.flow.is_paused());
        }
        if self.unread_in_transport() == PEEK_SIZE {
            return self.stream.output.is_blocked();
        }
        let memory = &mut self.shared.memory;
        // That little is the end of its frame, or else its peer sends a byte now and then, and no turn would help.
        let progress = memory.eviction.progress.get_or_default(self.key.index());
        let has_had_its_chance = std::mem::replace(&mut progress.has_had_extra_read, true);
        if !has_had_its_chance {
            memory.turns.allow_extra_read(self.key);
            self.release_hold();
        }
        has_had_its_chance
    }

    fn as_holder(&mut self, now: Instant) -> Option<Holder> {
        self.retry_output();
        if let Some(queue) = self.stream.output.queue_mut() {
            queue.free_sent_batch();
        }
        let bytes = self.stream.queued() + self.shared.memory.input_held(self.key.index(), self.stream);
        let stuck_for = if self.depends_on_peer() { self.time_without_progress(now) } else { Duration::ZERO };
        (bytes > 0).then_some(Holder { key: self.key, bytes, stuck_for })
    }

    /// Returns how much it holds until its `on_close`.
    fn evict(&mut self, &Holder { bytes, stuck_for, .. }: &Holder, limit: usize) -> usize {
        let state = if stuck_for >= PATIENCE { " and made no progress" } else { "" };
        let message = format_args!("the memory limit of {limit} bytes is reached, and this stream held {bytes}{state}");
        self.fail(Error::new(ErrorKind::MemoryLimit, message), CloseMode::Reset);
        self.stream.pipeline.discard_saved();
        if self.owner.is_some() { self.shared.memory.input_held(self.key.index(), self.stream) } else { 0 }
    }
}
