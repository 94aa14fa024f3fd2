//! Keeping a loop to its `MemoryBudget`: turns to read near the limit, and closing streams at it.

use super::Streams;
use crate::base::deadline::DeadlineKind;
use crate::base::table::Key;
use crate::buffer::MemoryBudget;
use crate::stream::conn::{Stream, StreamEvent};
use crate::stream::limits::{Eviction, Holder, Level, PATIENCE};
use std::mem;

impl Streams {
    pub fn is_memory_tight(&self) -> bool {
        self.shared.memory.is_tight()
    }

    /// What each stream may hold.
    #[cfg(feature = "quic")]
    pub fn memory_share(&self) -> usize {
        self.shared.memory.share()
    }

    pub fn memory_budget(&self) -> &MemoryBudget {
        self.shared.memory.budget()
    }

    /// The bytes in all buffers of this loop's streams.
    pub fn bytes_buffered(&self) -> usize {
        self.shared.pool.in_use()
    }

    /// Ends each turn.
    #[inline(always)]
    pub fn settle_memory(&mut self) {
        if self.is_memory_tight() || self.shared.memory.account().reported() != self.bytes_buffered() {
            self.check_memory();
            self.give_turn_to_read();
        }
    }

    /// The budget's total has passed one of its marks.
    pub fn on_memory_notice(&mut self) {
        self.shared.memory.account().note_woken();
        self.check_memory();
    }

    pub fn on_memory_deadline(&mut self) {
        self.shared.clock.deadlines.remove(DeadlineKind::Memory, 0);
        self.shared.eviction.note_recheck_due();
        self.check_memory();
    }

    #[inline(always)]
    pub(super) fn check_memory_if_grown(&mut self) {
        if self.shared.memory.is_check_due(self.shared.pool.in_use()) {
            self.check_memory();
        }
    }

    #[cold]
    pub fn check_memory(&mut self) {
        // What follows runs operations on streams, which must not come back here.
        self.shared.memory.check_after(usize::MAX);
        self.update_level();
        if self.shared.memory.level() == Level::Full {
            self.make_room();
            self.update_level();
        }
        self.shared.memory.check_after(self.bytes_buffered());
    }

    fn update_level(&mut self) {
        let was_tight = self.shared.memory.is_tight();
        self.shared.memory.update(self.bytes_buffered(), self.table.len());
        if self.shared.memory.is_tight() == was_tight {
            return;
        }
        self.shared.eviction = if was_tight { Eviction::default() } else { Eviction::new(self.shared.clock.now()) };
        if was_tight {
            self.shared.clock.deadlines.remove(DeadlineKind::Memory, 0);
            for key in mem::take(&mut self.shared.turns).into_waiting() {
                self.with(key, |conn| conn.release_hold());
            }
            // Their marks have risen.
            for key in self.table.keys_where(|stream| stream.queued() > 0) {
                self.with(key, |_| ());
            }
        }
    }

    #[cold]
    fn give_turn_to_read(&mut self) {
        if self.shared.turns.current().and_then(|key| self.with(key, |conn| conn.keeps_turn())) != Some(true)
            && let Some((key, since)) = self.shared.turns.pass_on(!self.shared.driver.has_old_turns())
        {
            self.shared.eviction.excuse_wait(key.index(), since, self.shared.clock.now());
            self.with(key, |conn| conn.release_hold());
        }
    }

    /// How many streams have ended near the limit, and wait for their `on_close`.
    pub fn waiting_to_be_freed(&self) -> usize {
        self.shared.eviction.ended().len()
    }

    /// The next event of a stream that ended near the limit. Follow `Closed` with `disown`.
    pub fn next_event_to_free(&mut self) -> Option<(Key, StreamEvent)> {
        let key = *self.shared.eviction.ended().front()?;
        let event = self.with(key, |conn| conn.take_event()).flatten();
        if matches!(event, None | Some(StreamEvent::Closed(_))) {
            self.shared.eviction.note_freed(key);
        }
        Some((key, event?))
    }

    /// What streams that have ended still hold.
    fn bytes_to_free(&self) -> usize {
        let ended = self.shared.eviction.ended().iter().filter_map(|&key| self.table.get(key));
        ended.map(Stream::input_held).sum::<usize>().min(self.bytes_buffered())
    }

    /// The budget is full.
    fn make_room(&mut self) {
        let budget = self.memory_budget().clone();
        let in_use = self.bytes_buffered();
        let mut may_have_stuck = !self.shared.eviction.has_searched_at(in_use);
        if self.shared.eviction.take_search_if_due(&budget, in_use, in_use - self.bytes_to_free()) {
            may_have_stuck = self.evict(&budget);
            self.shared.eviction.note_search(self.bytes_buffered() - self.bytes_to_free());
        }
        if may_have_stuck {
            self.shared
                .clock
                .deadlines
                .set_no_later_than(DeadlineKind::Memory, self.shared.driver.now() + Eviction::RECHECK);
        }
    }

    /// Closes streams to free memory. Returns whether to check again later, because remaining streams may become stuck.
    fn evict(&mut self, budget: &MemoryBudget) -> bool {
        let mut holders = self.find_holders();
        self.update_level();
        if self.shared.memory.level() != Level::Full {
            return true;
        }
        Eviction::rank(&mut holders, budget);
        let marks = budget.marks();
        let in_use = self.bytes_buffered();
        let is_urgent = Eviction::is_urgent(budget, in_use);
        // Each loop gives up its part of the excess.
        let goal = (in_use as u128 * marks.target as u128 / budget.used().max(1) as u128) as usize;
        let mut to_free = self.bytes_to_free();
        for holder in holders.iter().filter(|holder| is_urgent || holder.stuck_for >= PATIENCE) {
            if self.bytes_buffered().saturating_sub(to_free) <= goal {
                break;
            }
            to_free += self.with(holder.key, |conn| conn.evict(holder, marks.limit)).unwrap_or(0);
        }
        !holders.is_empty() || self.shared.turns.has_waiting()
    }

    fn find_holders(&mut self) -> Vec<Holder> {
        let now = self.shared.clock.now();
        let keys = self.table.keys_where(|stream| {
            stream.queued() + stream.input_held() > 0 && !stream.has_ended() && stream.kind().has_one_peer()
        });
        keys.into_iter().filter_map(|key| self.with(key, |conn| conn.as_holder(now))?).collect()
    }
}
