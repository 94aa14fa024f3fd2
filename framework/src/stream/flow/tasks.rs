//! The tasks that a stream has started. Many of them pause it, and they hold its end open after the peer's EOF.
//!
//! A task may be waiting for later input of the same stream, or may never end, and the loop cannot tell. So while the
//! stream is paused and none of its tasks ends, its limit doubles every second.

use crate::base::error::{Error, ErrorKind};
use crate::base::table::Sparse;
use crate::driver::Output;
use crate::stream::Streams;
use crate::stream::conn::{Conn, Phase};
use std::time::{Duration, Instant};

/// A task counts as one for each this many bytes of the input that started it.
const TASK_SIZE: usize = 16 * 1024;
const CONNECTION_LIMIT: usize = 64;
/// A UDP socket has all its peers' requests.
const UDP_LIMIT: usize = 4096;
/// The limit doubles no further than this.
pub(crate) const MOST_TASKS: usize = 16 * 1024;
/// How long a source stays paused for tasks of which none ends.
pub(crate) const STALL_TIME: Duration = Duration::from_secs(1);

/// What one task adds to its stream's load.
#[derive(Clone, Copy)]
pub(crate) struct TaskShare {
    /// The length of the input that started it.
    pub input: usize,
    /// If it is a job, how many the loop had started before it.
    pub job: Option<u64>,
    pub is_request: bool,
}

impl TaskShare {
    fn weight(self) -> usize {
        self.input.div_ceil(TASK_SIZE).max(1)
    }
}

#[derive(Clone, Copy)]
struct Pause {
    /// The start of the pause, or when the load last fell to a new low. A task that only replaces itself does not do that.
    since: Instant,
    weight: usize,
    /// `Loads::jobs_running_below` at that time.
    jobs_running_below: u64,
}

#[derive(Default)]
struct Load {
    tasks: usize,
    jobs: usize,
    latest_job: u64,
    requests: usize,
    weight: usize,
    doublings: u32,
    pause: Option<Pause>,
    /// When the peer finished, if the stream is to close once its tasks have ended.
    eof: Option<Instant>,
    /// The loop is shutting down, and wants no new requests.
    is_draining: bool,
}

#[derive(Default)]
pub(in crate::stream) struct Loads {
    by_stream: Sparse<Load>,
    /// Jobs with lower numbers have a thread, or have ended.
    jobs_running_below: u64,
}

impl Loads {
    /// No stream from `extent` on is left.
    pub fn fit(&mut self, extent: usize) {
        self.by_stream.fit(extent);
    }
}

impl Streams {
    /// While the pool is getting on, a stream whose jobs wait there is not stalled.
    pub fn note_pool(&mut self, jobs_running_below: u64) {
        self.shared.loads.jobs_running_below = jobs_running_below;
    }
}

impl Conn<'_> {
    fn load(&self) -> Option<&Load> {
        self.shared.loads.by_stream.get(self.key.index())
    }

    fn load_mut(&mut self) -> Option<&mut Load> {
        self.shared.loads.by_stream.get_mut(self.key.index())
    }

    pub fn job_count(&self) -> usize {
        self.load().map_or(0, |load| load.jobs)
    }

    pub(in crate::stream) fn has_tasks(&self) -> bool {
        self.load().is_some_and(|load| load.tasks > 0)
    }

    /// Whether tasks that its input has started are under way.
    pub(in crate::stream) fn has_requests(&self) -> bool {
        self.load().is_some_and(|load| load.requests > 0)
    }

    /// False if the stream has ended. Otherwise follow it with `end_task`.
    pub fn add_task(&mut self, share: TaskShare) -> bool {
        if self.stream.phase == Phase::Ended {
            return false;
        }
        let load = self.shared.loads.by_stream.get_or_default(self.key.index());
        load.tasks += 1;
        load.jobs += usize::from(share.job.is_some());
        load.latest_job = share.job.unwrap_or(load.latest_job);
        load.requests += usize::from(share.is_request);
        load.weight += share.weight();
        self.apply_task_limit();
        true
    }

    pub fn end_task(&mut self, share: TaskShare) {
        let Some(limit) = self.load().map(|load| self.task_limit(load)) else { return };
        let Some(load) = self.load_mut() else { return };
        load.tasks -= 1;
        load.jobs -= usize::from(share.job.is_some());
        load.requests -= usize::from(share.is_request);
        load.weight -= share.weight();
        if load.weight <= limit / 4 {
            load.doublings = load.doublings.saturating_sub(1);
        }
        if load.pause.is_some_and(|pause| load.weight < pause.weight) {
            self.restart_task_pause();
        }
        // Its results may go to another stream. Those of a chain of tasks do not count, since that may never end.
        if share.input > 0 && self.awaits_answers() {
            self.note_progress();
        }
        self.apply_task_limit();
        match self.load() {
            Some(Load { tasks: 0, eof: Some(_), .. }) => self.update_deadline(),
            Some(Load { tasks: 0, is_draining: false, .. }) => self.forget_tasks(),
            _ => {}
        }
    }

    pub(in crate::stream) fn forget_tasks(&mut self) {
        self.shared.loads.by_stream.remove(self.key.index());
    }

    /// Reads no more requests, unless the tasks under way turn out to need more input.
    pub(in crate::stream) fn stop_taking_requests(&mut self) {
        let load = self.shared.loads.by_stream.get_or_default(self.key.index());
        if !std::mem::replace(&mut load.is_draining, true) {
            load.doublings = 0;
            self.apply_task_limit();
        }
    }

    pub(in crate::stream) fn is_paused_for_tasks(&self) -> bool {
        self.load().is_some_and(|load| load.pause.is_some())
    }

    fn task_limit(&self, load: &Load) -> usize {
        if load.is_draining && load.doublings == 0 {
            return 0;
        }
        let default = if self.stream.kind.has_one_peer() { CONNECTION_LIMIT } else { UDP_LIMIT };
        let chosen = self.options().task_limit.unwrap_or(default);
        let within_budget = chosen.min(self.shared.memory.share() / TASK_SIZE).max(1);
        within_budget.saturating_mul(1 << load.doublings).min(MOST_TASKS.max(chosen))
    }

    /// Pauses the stream at its limit, and resumes it at three quarters of that.
    pub(in crate::stream) fn apply_task_limit(&mut self) {
        let Some(load) = self.load() else { return };
        let limit = self.task_limit(load);
        if load.pause.is_none() && load.weight >= limit {
            self.restart_task_pause();
            self.hold();
            self.update_deadline();
        } else if load.pause.is_some() && load.weight < limit - limit / 4 {
            self.end_task_pause();
        }
    }

    fn end_task_pause(&mut self) {
        if self.load_mut().and_then(|load| load.pause.take()).is_some() {
            self.release_hold();
        }
    }

    fn restart_task_pause(&mut self) {
        let since = self.shared.driver.now();
        let jobs_running_below = self.shared.loads.jobs_running_below;
        if let Some(load) = self.load_mut() {
            load.pause = Some(Pause { since, weight: load.weight, jobs_running_below });
        }
    }

    /// Closes the stream once its tasks have ended, or once nothing has been sent for the flush timeout.
    pub fn close_after_tasks(&mut self) {
        if self.load().is_none_or(|load| load.tasks == 0) || !self.stream.is_open() {
            return self.close_as_asked();
        }
        let now = self.shared.driver.now();
        if self.load_mut().is_some_and(|load| load.eof.replace(now).is_none()) {
            self.restart_progress();
            self.update_deadline();
        }
    }

    /// It waits for its tasks, in order to close.
    pub(in crate::stream) fn awaits_answers(&self) -> bool {
        self.load().is_some_and(|load| load.eof.is_some())
    }

    fn close_as_asked(&mut self) {
        self.shared.driver.note_output(self.id(), Output::Close, &[]);
        self.with_future_in_step(Self::close);
    }

    pub(in crate::stream) fn task_deadline(&self) -> Option<Instant> {
        let load = self.load().filter(|_| self.stream.is_open())?;
        match load.eof {
            Some(eof) if load.tasks == 0 => Some(eof),
            // The peer has not half-closed: it waits for the end of the handshake.
            Some(eof) if self.stream.input.is_finished() && self.stream.has_closing_handshake() => {
                eof.checked_add(self.options().linger)
            }
            Some(_) => None,
            // Jobs end without more input, unless they are written to wait for it.
            None if load.is_draining && load.tasks == load.jobs => None,
            None if self.task_limit(load) >= MOST_TASKS => load.pause?.since.checked_add(self.options().flush_timeout),
            None => Some(load.pause?.since + STALL_TIME),
        }
    }

    pub(in crate::stream) fn on_task_deadline(&mut self) {
        let Some(load) = self.load() else { return };
        if load.eof.is_some() {
            return self.close_as_asked();
        }
        let running_below = self.shared.loads.jobs_running_below;
        let is_pool_moving = load.pause.is_some_and(|pause| pause.jobs_running_below != running_below);
        if load.jobs > 0 && load.latest_job >= running_below && is_pool_moving {
            return self.restart_task_pause();
        }
        if self.task_limit(load) >= MOST_TASKS {
            let timeout = self.options().flush_timeout;
            let problem = format_args!("it has started {} tasks, and none has ended for {timeout:?}", load.tasks);
            return self.cut_short(Error::new(ErrorKind::Overflow, problem));
        }
        if let Some(load) = self.load_mut() {
            load.doublings += 1;
        }
        self.end_task_pause();
        self.apply_task_limit();
    }
}
