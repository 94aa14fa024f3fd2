//! The tasks that a stream has started. Many of them pause it, and they hold its end open after the peer's EOF.
//!
//! A task may be waiting for later input of the same stream, or may never end, and the loop cannot tell. So while the
//! stream is paused and none of its tasks ends, its limit doubles every second. Many streams that wait for one slow
//! resource look the same, and must not all do that: see `served.rs` and `crowd.rs`.

use super::crowd::{Crowd, Place};
use super::memory::{Level, Memory};
use super::served::{Start, Tail};
use crate::base::deadline::Moment;
use crate::stream::options::StreamOptions;
use std::time::Duration;

/// A task counts as one for each this many bytes of the input that started it.
const TASK_SIZE: usize = 16 * 1024;
const CONNECTION_LIMIT: usize = 64;
/// A UDP socket has all its peers' requests.
const UDP_LIMIT: usize = 4096;
/// However tight the budget, a future that reads a stream and one that writes it must not pause it.
const LEAST_LIMIT: usize = 3;
/// What a connection's job counts as if it finds the pool busy. More jobs would finish no sooner, and their answers, of
/// any size, would all be queued before the first could pause the stream.
const QUEUED_JOB_WEIGHT: usize = 16;
/// The limit doubles no further than this.
pub(crate) const MOST_TASKS: usize = 16 * 1024;
/// How long a source stays paused for tasks of which none ends.
pub(crate) const STALL_TIME: Duration = Duration::from_secs(1);
/// So many do not wait for a `Crowd`, whose requests would time out if they do wait for later input.
const PROMPT_DOUBLINGS: u32 = 2;
/// A stream that does need its doubled limit stalls again once that is undone, so this is not tried sooner.
const DOUBLED_TIME: Duration = Duration::from_secs(10);

/// What one task adds to its stream's load.
#[derive(Clone, Copy)]
pub(crate) struct TaskShare {
    pub start: Start,
    /// If it ends then, no queue has moved.
    pub times_out_at: Moment,
    /// The length of the input that started it.
    pub input: usize,
    /// If it is a job, how many the loop had started before it.
    pub job: Option<u64>,
    /// It is a job of a connection, and many others wait before it.
    pub is_queued: bool,
    pub is_request: bool,
    /// It is sure to end, which a future is not.
    pub ends: bool,
}

impl TaskShare {
    fn weight(self) -> usize {
        self.input.div_ceil(TASK_SIZE).max(if self.is_queued { QUEUED_JOB_WEIGHT } else { 1 })
    }
}

/// How many tasks a stream may have before its limit doubles.
#[derive(Clone, Copy)]
pub(crate) struct TaskLimit {
    chosen: usize,
    within_budget: usize,
    is_budget_full: bool,
}

impl TaskLimit {
    pub fn new(options: &StreamOptions, has_one_peer: bool, memory: &Memory) -> Self {
        let chosen = options.task_limit.unwrap_or(if has_one_peer { CONNECTION_LIMIT } else { UDP_LIMIT });
        let within_budget = chosen.clamp(1, (memory.share() / TASK_SIZE).max(LEAST_LIMIT));
        Self { chosen, within_budget, is_budget_full: memory.level() == Level::Full }
    }
}

/// A paused stream goes on below this.
fn low_mark(limit: usize) -> usize {
    limit - limit / 4
}

/// It begins anew when the load falls to a new low. A task that ends and starts another does not lower the load, so it
/// does not count as progress.
struct Pause {
    /// When it began, or was last checked.
    since: Moment,
    /// How many checks in a row have found that nothing moves.
    stalls: u32,
    weight: usize,
    /// Jobs with lower numbers had a thread at that time, or had ended.
    jobs_running_below: u64,
    place: Place,
}

/// What is to be done about tasks of which none ends.
pub(crate) enum Stall {
    Wait,
    Close,
    Overflow { tasks: usize },
}

#[derive(Default)]
pub(crate) struct Load {
    tasks: usize,
    jobs: usize,
    tail: Tail,
    latest_job: u64,
    requests: usize,
    ending: usize,
    weight: usize,
    doublings: u32,
    doubled_at: Moment,
    pause: Option<Pause>,
    /// When the peer finished, if the stream is to close once its tasks have ended.
    eof: Moment,
    /// The loop is shutting down, and wants no new requests.
    is_draining: bool,
}

impl Load {
    pub fn is_blank(&self) -> bool {
        self.tasks == 0 && !self.awaits_answers() && !self.is_draining
    }

    pub fn jobs(&self) -> usize {
        self.jobs
    }

    pub fn has_tasks(&self) -> bool {
        self.tasks > 0
    }

    /// Whether tasks that its input or `on_write` has started are under way.
    pub fn has_requests(&self) -> bool {
        self.requests > 0
    }

    /// Whether a job, a request or a file operation is under way.
    pub fn has_ending_tasks(&self) -> bool {
        self.ending > 0
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    /// It waits for its tasks, in order to close.
    pub fn awaits_answers(&self) -> bool {
        self.eof.is_set()
    }

    pub fn await_answers(&mut self, now: Moment) {
        self.eof = now;
    }

    pub fn add(&mut self, share: TaskShare) {
        self.tasks += 1;
        self.tail.on_start(share.start, self.tasks, self.is_paused());
        self.jobs += usize::from(share.job.is_some());
        self.latest_job = share.job.unwrap_or(self.latest_job);
        self.requests += usize::from(share.is_request);
        self.ending += usize::from(share.ends);
        self.weight += share.weight();
    }

    pub fn remove(&mut self, share: TaskShare, limit: TaskLimit, crowd: &mut Crowd, now: impl FnOnce() -> Moment) {
        self.tasks -= 1;
        self.jobs -= usize::from(share.job.is_some());
        self.requests -= usize::from(share.is_request);
        self.ending -= usize::from(share.ends);
        self.weight -= share.weight();
        self.tail.on_end(share.start);
        let limit = self.limit(limit);
        let mut is_limit_too_high = self.weight <= limit / 4;
        // A shutdown pauses every stream that has tasks.
        if let Some(pause) = self.pause.as_ref().filter(|_| !self.is_draining) {
            let now = now();
            // A chain of tasks may never end. The loop does see the queue of jobs.
            if (share.input > 0 || self.weight < pause.weight) && share.job.is_none() && now < share.times_out_at {
                crowd.served.note_end(share.start, now);
            }
            // Tasks that end while the stream is not read need no more input.
            is_limit_too_high |= self.weight < low_mark(limit) && now.since(self.doubled_at) >= DOUBLED_TIME;
        }
        if is_limit_too_high {
            self.doublings = self.doublings.saturating_sub(1);
        }
    }

    /// Reads no more requests, unless the tasks under way turn out to need more input.
    pub fn begin_draining(&mut self) {
        if !std::mem::replace(&mut self.is_draining, true) {
            self.doublings = 0;
        }
    }

    fn limit(&self, limit: TaskLimit) -> usize {
        if self.is_draining && self.doublings == 0 {
            return 0;
        }
        limit.within_budget.saturating_mul(1 << self.doublings).min(MOST_TASKS.max(limit.chosen))
    }

    pub fn update_pause(&mut self, limit: TaskLimit, crowd: &Crowd, now: impl FnOnce() -> Moment) {
        let limit = self.limit(limit);
        if self.pause.as_ref().map_or(self.weight >= limit, |pause| self.weight < pause.weight) {
            self.pause = Some(self.new_pause(crowd, now(), 0));
        }
        if self.weight < low_mark(limit) {
            self.pause = None;
        }
    }

    fn new_pause(&self, crowd: &Crowd, now: Moment, stalls: u32) -> Pause {
        let place = crowd.enter(if self.is_draining { 0 } else { self.ending });
        Pause { since: now, stalls, weight: self.weight, jobs_running_below: crowd.jobs_running_below, place }
    }

    /// Puts off the next doubling.
    pub fn restart_pause(&mut self, now: Moment) {
        if let Some(pause) = &mut self.pause {
            pause.since = now;
            pause.stalls = 0;
        }
    }

    /// `is_in_closing_handshake` is asked only of a stream that waits for answers.
    pub fn deadline(
        &self,
        limit: TaskLimit,
        options: &StreamOptions,
        has_tasks_to_await: bool,
        is_in_closing_handshake: impl Fn() -> bool,
    ) -> Moment {
        let since = self.pause.as_ref().map_or(Moment::NEVER, |pause| pause.since);
        match self.eof {
            // While draining, do not raise the limit for jobs. Unlike futures, they seldom wait for more input.
            Moment::NEVER if self.is_draining && self.tasks == self.jobs => Moment::NEVER,
            Moment::NEVER if self.limit(limit) >= MOST_TASKS => since.after(options.flush_timeout),
            Moment::NEVER => since.after(STALL_TIME),
            eof if !has_tasks_to_await => eof,
            // This EOF is a closing message, not a half-close. The peer is waiting for ours, so the tasks get little
            // time.
            eof if is_in_closing_handshake() => eof.after(options.linger),
            _ => Moment::NEVER,
        }
    }

    /// Follow it with `update_pause`.
    pub fn on_deadline(&mut self, limit: TaskLimit, flush_timeout: Duration, crowd: &Crowd, now: Moment) -> Stall {
        if self.awaits_answers() {
            return Stall::Close;
        }
        let Some(pause) = self.pause.take() else { return Stall::Wait };
        let is_pool_moving = pause.jobs_running_below != crowd.jobs_running_below;
        let is_behind_jobs = self.jobs > 0 && self.latest_job >= crowd.jobs_running_below && is_pool_moving;
        let is_moving = is_behind_jobs || crowd.served.has_moved(&self.tail, pause.since);
        let stalls = if is_moving { 0 } else { pause.stalls.saturating_add(1) };
        let present = self.limit(limit);
        let lacks_memory = limit.is_budget_full && self.tasks >= limit.chosen.max(CONNECTION_LIMIT);
        let may_double = present < MOST_TASKS && !lacks_memory;
        // Futures may be subscriptions, of which a crowd of new clients needs many at once.
        let waits_with_crowd = !self.is_draining && self.ending > self.tasks / 2 && self.doublings >= PROMPT_DOUBLINGS;
        let checks = if waits_with_crowd { pause.place.checks_before_doubling() } else { 1 };
        if may_double && stalls as usize >= checks {
            self.doublings += 1;
            self.doubled_at = now;
            return Stall::Wait;
        }
        // At `MOST_TASKS`, one check takes the whole flush timeout.
        let has_failed = !may_double && !is_moving && (present >= MOST_TASKS || STALL_TIME * stalls >= flush_timeout);
        self.pause = Some(self.new_pause(crowd, now, if has_failed { 0 } else { stalls }));
        if has_failed { Stall::Overflow { tasks: self.tasks } } else { Stall::Wait }
    }
}
