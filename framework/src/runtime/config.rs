//! The settings of a loop, which [`Builder`](crate::Builder) documents.

use super::recorded;
use crate::buffer::MemoryBudget;
use crate::driver::os::memory_limit;
use crate::source::job::PoolSize;
use crate::sync::lull::Board;
use std::time::Duration;

const DEFAULT_MEMORY: usize = 1 << 30;
const MOST_ACCEPTS: usize = 128;

/// How much each source may do in one turn.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TurnLimits {
    pub events: usize,
    pub read: usize,
    pub write: usize,
    pub callbacks: usize,
}

impl TurnLimits {
    pub fn accepts(&self) -> usize {
        self.callbacks.min(MOST_ACCEPTS)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub limits: TurnLimits,
    pub grace: Duration,
    pub jobs: PoolSize,
    /// With `None`, loops that are built apart do not share a budget.
    pub memory: Option<MemoryBudget>,
    /// That of the loop's group, if it has one.
    pub board: Option<Board>,
    /// Its place there.
    pub index: usize,
    pub measures_time: bool,
    pub slow_callback: Option<Duration>,
    pub recording: recorded::Settings,
}

impl Config {
    /// A run that `must_repeat` on other machines does not follow this one's limits.
    pub fn memory_budget(&self, must_repeat: bool) -> MemoryBudget {
        match &self.memory {
            Some(budget) => budget.clone(),
            None if must_repeat => MemoryBudget::new(DEFAULT_MEMORY),
            None => MemoryBudget::default(),
        }
    }
}

impl Default for MemoryBudget {
    /// A budget of 1 GiB, or half of the memory that the process may use if that is less.
    ///
    /// On Linux that memory is the least of the machine's, the limit of its container or service, `ulimit -v` and
    /// `ulimit -d`. Other systems are not asked.
    fn default() -> Self {
        Self::new(memory_limit().map_or(DEFAULT_MEMORY, |limit| DEFAULT_MEMORY.min(limit / 2)))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            limits: TurnLimits { events: 1024, read: 256 * 1024, write: 1024 * 1024, callbacks: 1024 },
            grace: Duration::from_secs(5),
            jobs: PoolSize { threads: 8, waiting: 4096 },
            memory: None,
            board: None,
            index: 0,
            measures_time: false,
            slow_callback: None,
            recording: recorded::Settings::default(),
        }
    }
}
