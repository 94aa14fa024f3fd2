//! Keeping a loop to its `MemoryBudget`. This file counts, `reading.rs` limits input, and `eviction.rs` closes streams.
//! Output is limited in `flow/`, by a lower high mark.

mod eviction;
mod reading;

use super::Streams;
use super::conn::{Conn, Phase, Stream};
use crate::base::deadline::Deadlines;
use crate::base::table::{Index, Sparse};
use crate::buffer::{Account, MemoryBudget, Pool};
use eviction::Eviction;
use reading::Turns;

/// What each stream may hold however full the budget is, so that small requests are always served.
const LEAST_SHARE: usize = 4 * 1024;
/// How much a loop's buffers may grow before it looks at the budget again.
const STEP: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    Low,
    Near,
    Full,
}

pub(super) struct Memory {
    account: Account,
    /// The budget is checked once the pool's total is above this.
    check_above: usize,
    level: Level,
    /// What one stream may hold before it, or whoever writes to it, is paused.
    share: usize,
    /// What each stream's layers last said that they hold.
    layers: Sparse<usize>,
    /// What the program last said that it holds for each.
    program: Sparse<usize>,
    turns: Turns,
    eviction: Eviction,
}

impl Memory {
    pub fn new(account: Account, deadlines: Deadlines) -> Self {
        Self {
            check_above: 0,
            account,
            level: Level::Low,
            share: usize::MAX,
            layers: Sparse::default(),
            program: Sparse::default(),
            turns: Turns::default(),
            eviction: Eviction::new(deadlines),
        }
    }

    #[inline]
    pub fn is_check_due(&self, in_use: usize) -> bool {
        in_use > self.check_above
    }

    #[inline]
    pub fn level(&self) -> Level {
        self.level
    }

    #[inline]
    pub fn share(&self) -> usize {
        self.share
    }

    /// No stream from `extent` on is left.
    pub fn fit(&mut self, extent: usize) {
        self.layers.fit(extent);
        self.program.fit(extent);
        self.eviction.fit(extent);
    }

    /// The stream's layers have been dropped.
    pub fn forget_layers(&mut self, stream: Index, pool: &Pool) {
        self.forget_program(stream, pool);
        recount(&mut self.layers, stream, 0, pool);
    }

    /// The stream's state has been dropped.
    pub fn forget_program(&mut self, stream: Index, pool: &Pool) {
        recount(&mut self.program, stream, 0, pool);
    }

    /// `bytes`, or as much of an absurd claim as cannot wrap a count around.
    #[inline]
    fn credible(&self, bytes: usize, pool: &Pool) -> usize {
        if bytes <= STEP {
            return bytes;
        }
        let most = usize::MAX / 4 / self.account.budget().loop_count();
        bytes.min(most.saturating_sub(pool.in_use()).max(STEP))
    }

    /// What a stream holds besides its queue.
    fn input_held(&self, index: Index, stream: &Stream) -> usize {
        let counted = |counts: &Sparse<usize>| counts.get(index).copied().unwrap_or(0);
        stream.pipeline.saved_len() + counted(&self.layers) + counted(&self.program)
    }
}

#[inline]
fn recount(counts: &mut Sparse<usize>, stream: Index, bytes: usize, pool: &Pool) {
    let before = if bytes == 0 {
        counts.remove(stream).unwrap_or(0)
    } else {
        std::mem::replace(counts.get_or_default(stream), bytes)
    };
    if before != bytes {
        pool.recount(before, bytes);
    }
}

impl Streams {
    pub fn memory_budget(&self) -> &MemoryBudget {
        self.shared.memory.account.budget()
    }

    /// The bytes in all buffers of this loop's streams.
    #[inline]
    pub fn bytes_buffered(&self) -> usize {
        self.shared.pool.in_use()
    }

    /// Ends each turn.
    #[inline]
    pub fn settle_memory(&mut self) {
        let memory = &self.shared.memory;
        if memory.level != Level::Low || memory.account.reported() != self.bytes_buffered() {
            self.check_memory();
            self.give_turn_to_read();
        }
    }

    /// The budget's total has passed one of its marks.
    pub fn on_memory_notice(&mut self) {
        self.shared.memory.account.note_woken();
        self.check_memory();
    }

    #[cold]
    pub fn check_memory(&mut self) {
        // What follows runs operations on streams, which must not come back here.
        self.shared.memory.check_above = usize::MAX;
        self.update_level();
        if self.shared.memory.level == Level::Full {
            self.make_room();
            self.update_level();
        }
        self.shared.memory.check_above = self.bytes_buffered().saturating_add(STEP);
    }

    fn update_level(&mut self) {
        let in_use = self.bytes_buffered();
        let memory = &mut self.shared.memory;
        memory.account.report(in_use);
        let budget = memory.account.budget();
        let used = budget.used();
        let marks = budget.marks();
        let was_low = memory.level == Level::Low;
        if used < if was_low { marks.near } else { marks.relaxed } {
            if !was_low {
                self.lift_memory_limits();
            }
            return;
        }
        memory.level = if used < marks.limit { Level::Near } else { Level::Full };
        let streams = self.table.len().saturating_mul(budget.loop_count()).max(1);
        memory.share = (marks.limit.saturating_sub(used) / streams).max(LEAST_SHARE);
        if was_low {
            memory.eviction.begin(self.shared.driver.now());
        }
    }

    fn lift_memory_limits(&mut self) {
        self.shared.memory.level = Level::Low;
        self.shared.memory.share = usize::MAX;
        self.shared.memory.eviction.end();
        self.end_turns_to_read();
        for key in self.table.keys_where(|_, stream| stream.output.has_queue()) {
            self.with(key, |conn| conn.relieve_if_drained());
        }
    }
}

impl Conn<'_> {
    /// Follows calls to the stream's layers.
    #[inline]
    pub(super) fn count_layers(&mut self) {
        if self.stream.pipeline.layers().is_some() && self.stream.phase < Phase::Ended {
            self.ask_layers();
        }
    }

    #[inline(never)]
    fn ask_layers(&mut self) {
        let bytes = self.stream.pipeline.layers().map_or(0, |layers| layers.buffered());
        self.set_layer_memory(bytes);
    }

    #[inline]
    pub(super) fn set_layer_memory(&mut self, bytes: usize) {
        let bytes = self.shared.memory.credible(bytes, &self.shared.pool);
        recount(&mut self.shared.memory.layers, self.key.index(), bytes, &self.shared.pool);
    }

    #[inline]
    pub fn set_program_memory(&mut self, bytes: usize) {
        let bytes = if self.owner.is_some() { self.shared.memory.credible(bytes, &self.shared.pool) } else { 0 };
        recount(&mut self.shared.memory.program, self.key.index(), bytes, &self.shared.pool);
    }

    /// The stream has ended. Its layers and its state count until they are dropped.
    #[inline]
    pub(super) fn leave_budget(&mut self) {
        if self.shared.memory.level != Level::Low {
            if self.owner.is_some() {
                self.shared.memory.eviction.ended.push_back(self.key);
            }
            self.shared.memory.turns.forget(self.key);
            self.shared.memory.eviction.forget(self.key.index());
        }
    }
}
