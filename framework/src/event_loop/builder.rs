//! The settings of a loop.

use super::EventLoop;
use super::group::Group;
use crate::base::error::{Error, Result};
use crate::buffer::MemoryBudget;
use crate::driver::os::OsDriver;
use crate::driver::{SharedDriver, TimeSource};
use crate::runtime::config::Config;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::time::Duration;

/// Builds an [`EventLoop`] with custom settings.
///
/// A *turn* is one iteration of the loop. The per-turn limits cap the work done for one source before the loop serves
/// the others. Larger limits increase throughput. Smaller limits reduce the latency that a busy source causes for
/// others. Zero is treated as one.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Builder {
    pub(crate) config: Config,
}

impl Builder {
    /// How many events to take from the OS, and how many streams and mailboxes to serve, in a turn.
    /// Default: 1,024. At most 65,536.
    pub fn event_batch(mut self, events: usize) -> Self {
        self.config.limits.events = events.clamp(1, 65_536);
        self
    }

    /// Sets the per-turn limit on bytes read from one stream. Default: 256 KiB.
    ///
    /// While other streams have small reads, one with large reads gets at most 64 KiB.
    pub fn read_share(mut self, bytes: usize) -> Self {
        self.config.limits.read = bytes.max(1);
        self
    }

    /// Sets the per-turn limit on one stream's frames, on one mailbox's messages, and on timers. Default: 1,024.
    ///
    /// It also holds for one listener's connections, of which a turn takes 128 at most.
    pub fn callback_share(mut self, callbacks: usize) -> Self {
        self.config.limits.callbacks = callbacks.max(1);
        self
    }

    /// How many bytes to send to one stream at a time. Default: 1 MiB.
    pub fn write_share(mut self, bytes: usize) -> Self {
        self.config.limits.write = bytes.max(1);
        self
    }

    /// Limits the memory in the loop's buffers to `budget`. The loops of a group share the budget.
    ///
    /// Default: [`MemoryBudget::default`]. It is 1 GiB in a simulation and in a recording of a whole loop, so that they
    /// repeat on any machine.
    pub fn memory_budget(mut self, budget: MemoryBudget) -> Self {
        self.config.memory = Some(budget);
        self
    }

    /// How long a shutdown waits for handlers to stop, jobs to end and streams to flush, before it aborts what is left.
    /// [`Duration::MAX`] waits for ever. Default: 5 s.
    ///
    /// Handlers that [drain](crate::Scope::stop_when_drained) are stopped after four fifths of it at the latest.
    /// A loop that is [pumped](crate::EventLoop::pump) goes on with its file writes after it, while one ends each second.
    pub fn grace(mut self, time: Duration) -> Self {
        self.config.grace = time;
        self
    }

    /// The most threads that run this loop's [jobs](crate::Scope::spawn_job). They start when needed, and end after 10 s
    /// without work. Name look-ups have threads of their own. Default: 8.
    pub fn job_threads(mut self, threads: usize) -> Self {
        self.config.jobs.threads = threads.max(1);
        self
    }

    /// How many jobs may wait for a thread. Default: 4,096.
    ///
    /// Once half this many are waiting, each new job pauses the stream or the mailbox that caused it. Jobs caused by
    /// streams are counted separately, and are not refused at this limit. All other jobs are.
    pub fn job_limit(mut self, jobs: usize) -> Self {
        self.config.jobs.waiting = jobs;
        self
    }

    /// Sets whether to measure [busy and idle time](crate::Stats::busy). Measuring reads the clock twice per turn.
    /// Default: no.
    pub fn measure_time(mut self, measures: bool) -> Self {
        self.config.measures_time = measures;
        self
    }

    /// Logs a warning when a callback, or one poll of a future, takes at least this long.
    ///
    /// The warning names the handler and the callback. Measuring reads the clock twice per call.
    /// Default: [`Duration::MAX`], which means never.
    pub fn slow_callback(mut self, time: Duration) -> Self {
        self.config.slow_callback = Some(time).filter(|&time| time != Duration::MAX);
        self
    }

    /// Makes a [`Group`] of 1 to 1,024 loops, each with these settings.
    pub fn build_group(self, loops: usize) -> Result<Group, Error> {
        Group::start(&self, loops)
    }

    /// Makes the loop. This fails only if the OS will not give it a poller, or a recording cannot be opened.
    pub fn build(self) -> Result<EventLoop, Error> {
        self.build_with(TimeSource::default())
    }

    pub(crate) fn build_with(self, clock: TimeSource) -> Result<EventLoop, Error> {
        let batch = NonZeroUsize::new(self.config.limits.events).unwrap_or(NonZeroUsize::MIN);
        let driver = OsDriver::new(batch, self.config.jobs.threads, clock)
            .map_err(|error| Error::io("cannot make an event loop", error))?;
        EventLoop::on(SharedDriver::Os(Rc::new(driver)), &self.config, None)
    }
}
