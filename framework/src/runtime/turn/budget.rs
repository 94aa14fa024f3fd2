//! How long a pump may go on calling handlers, given that it must still flush what they wrote.

use std::time::{Duration, Instant};

/// What one stream's flush is taken to cost, until one has been timed.
pub(super) const FIRST_FLUSH_COST: Duration = Duration::from_micros(10);

/// How far callbacks may go once it is time to flush.
#[derive(Clone, Copy)]
struct FlushWindow {
    unflushed: usize,
    until: Instant,
}

#[derive(Default)]
pub(crate) struct Budget {
    /// `None` for no limit.
    pub(super) deadline: Option<Instant>,
    length: Duration,
    flush_window: Option<FlushWindow>,
    /// No more callbacks until `renew`. Starting and stopping may be half done, so this must be obeyed.
    pub(super) is_spent: bool,
    /// How long the flushes since `renew` took.
    flush_time: Duration,
}

impl Budget {
    #[inline]
    pub fn new(now: Instant, length: Duration) -> Self {
        Self { deadline: now.checked_add(length), length, ..Self::default() }
    }

    /// From `now` until `deadline`, or with no limit once that has passed.
    pub(super) fn end_at(&mut self, now: Instant, deadline: Instant) {
        *self = if now < deadline { Self::new(now, deadline - now) } else { Self::default() };
    }

    /// Follows a step of work, after which `unflushed` streams have output that costs about `flush_cost` each.
    pub(super) fn check(&mut self, now: Instant, unflushed: usize, flush_cost: Duration) {
        let Some(deadline) = self.deadline else { return };
        // Twice the estimate, which is rough. What this leaves over is used after the flush.
        let reserve = flush_cost.saturating_mul(unflushed.try_into().unwrap_or(u32::MAX)).saturating_mul(2);
        if self.flush_window.is_none() && deadline.saturating_duration_since(now) <= reserve {
            // Allow a few more callbacks, as long as they write to few new streams. Further messages of a broadcast add
            // almost nothing to the flush that the first has already made necessary.
            self.flush_window =
                Some(FlushWindow { unflushed: unflushed + unflushed / 8, until: now + self.length / 4 });
        }
        self.is_spent |=
            now >= deadline || self.flush_window.is_some_and(|last| unflushed > last.unflushed || now >= last.until);
    }

    /// Notes that flushing `streams` took `time`, and returns the new cost of one. It rises at once and falls slowly.
    pub(super) fn note_flush(&mut self, streams: usize, time: Duration, cost: Duration) -> Duration {
        self.flush_time += time;
        self.flush_window = None;
        let measured = time / streams.try_into().unwrap_or(u32::MAX).max(1);
        measured.max((cost * 3 + measured) / 4)
    }

    pub(super) fn has_ended(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| now >= deadline)
    }

    /// Whether more callbacks, and then a flush like the last one, would overrun by much.
    pub(super) fn is_too_short(&self, now: Instant) -> bool {
        self.has_ended(now + self.flush_time / 2)
    }

    pub(super) fn renew(&mut self) {
        self.is_spent = false;
        self.flush_window = None;
        self.flush_time = Duration::ZERO;
    }
}
