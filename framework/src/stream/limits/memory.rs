//! A loop's part in its `MemoryBudget`: how near the limit is, and what each stream may hold.

use crate::buffer::{Account, Counted, MemoryBudget, Pool};

/// What each stream may hold however full the budget is, so that small requests are always served.
pub(crate) const LEAST_SHARE: usize = 4 * 1024;
/// How much a loop's buffers may grow before it looks at the budget again.
const STEP: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Low,
    Near,
    Full,
}

pub(crate) struct Memory {
    account: Account,
    /// The budget is checked once the pool's total is above this.
    check_above: usize,
    level: Level,
    /// What one stream may hold before it, or whoever writes to it, is paused.
    share: usize,
}

impl Memory {
    pub fn new(account: Account) -> Self {
        Self { check_above: 0, account, level: Level::Low, share: usize::MAX }
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn budget(&self) -> &MemoryBudget {
        self.account.budget()
    }

    pub fn level(&self) -> Level {
        self.level
    }

    pub fn is_tight(&self) -> bool {
        self.level != Level::Low
    }

    pub fn share(&self) -> usize {
        self.share
    }

    pub fn is_check_due(&self, in_use: usize) -> bool {
        in_use > self.check_above
    }

    /// The next check comes once the pool has grown well past `in_use`.
    pub fn check_after(&mut self, in_use: usize) {
        self.check_above = in_use.saturating_add(STEP);
    }

    /// The loop has `in_use` bytes, and so many `streams`.
    pub fn update(&mut self, in_use: usize, streams: usize) {
        self.account.report(in_use);
        let budget = self.account.budget();
        let used = budget.used();
        let marks = budget.marks();
        if used < if self.is_tight() { marks.relaxed } else { marks.near } {
            self.level = Level::Low;
            self.share = usize::MAX;
        } else {
            let streams = streams.saturating_mul(budget.loop_count()).max(1);
            self.level = if used < marks.limit { Level::Near } else { Level::Full };
            self.share = (marks.limit.saturating_sub(used) / streams).max(LEAST_SHARE);
        }
    }

    /// Counts the bytes that a layer or the program says it holds. An absurd figure is capped, so that no total
    /// overflows.
    pub fn count_claim(&self, bytes: usize, pool: &Pool) -> Option<Counted> {
        let most = usize::MAX / 4 / self.budget().loop_count();
        (bytes > 0).then(|| Counted::new(bytes.min(most.saturating_sub(pool.in_use()).max(STEP)), pool))
    }
}
