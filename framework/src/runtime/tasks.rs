//! Starting and ending tasks, on behalf of whatever the present callback is for.

use super::state::{Shutdown, State};
use crate::base::deadline::Moment;
use crate::base::error::{Error, Result};
use crate::base::table::{Index, Key};
use crate::driver::disk::Findings;
use crate::mailbox::backpressure;
use crate::mailbox::shared::MailboxShared;
use crate::source::Source;
use crate::source::job::{self, FileUse};
use crate::source::process::Process;
use crate::source::task::{Claims, StreamClaim, Work};
use crate::stream::{Cause, Origin, Start, TaskShare};
use std::sync::Arc;

/// About what the loop allocates for a task.
const TASK_MEMORY: usize = 512;
/// With this many jobs waiting, the pool is busy.
const BUSY_POOL: usize = 64;

impl State {
    /// It does nothing until `Tasks::wake` or `Tasks::poll`.
    pub fn add_task(&mut self, owner: &Arc<MailboxShared>, work: Work, mut claims: Claims) -> Key {
        claims.stream = self.streams.writer().cause.origin().and_then(|origin| self.claim_stream(origin, &claims));
        claims.producer = self.tasks.producing;
        let fed = claims.producer.and(claims.origin());
        claims.is_after_close = fed.is_some_and(|origin| self.streams.get(origin.stream).is_none());
        // Pausing a stream does not slow a producer that it has started. Files have their own limits.
        let is_unpaced = claims.stream.is_none() || self.tasks.producing.is_some();
        if claims.is_awaited && is_unpaced && matches!(work, Work::Future(_)) {
            claims.requester = Some(owner.id.0);
            self.requests.add(owner, &mut self.tasks);
        }
        if self.shutdown != Shutdown::No {
            self.note_new_task(claims.origin());
        }
        claims.outlives_owner = !self.actors.is_running(owner.id.0);
        if let Some(job) = claims.job {
            self.jobs.set_task(job, self.tasks.next_key());
            // Other tasks may never end, or wait for what the sender has yet to send.
            claims.sender = backpressure::sender();
        }
        let task = self.tasks.add(owner.clone(), work, claims);
        if matches!(self.streams.writer().cause, Cause::Result(_) | Cause::Task) {
            self.tasks.follow_ups.push(task);
        }
        task
    }

    /// The claim outlasts the stream, so that what follows from the task still counts as the work of a client.
    fn claim_stream(&mut self, origin: Origin, claims: &Claims) -> Option<StreamClaim> {
        if self.driver.has_old_turns() {
            return None;
        }
        let cause = &mut self.streams.writer().cause;
        // If one input starts several tasks, only the first is charged for the input's size.
        let input = if let Cause::Input(_, len) = cause { std::mem::take(len) } else { 0 };
        let job = claims.job.map(|_| self.jobs.added() - 1);
        let is_queued = job.is_some()
            && self.jobs.waiting() > BUSY_POOL
            && self.streams.get(origin.stream).is_some_and(|stream| stream.kind().has_one_peer());
        let ends = claims.ends();
        let start = Start { at: Moment(self.deadlines.nanos_at(self.driver.now())), kind: claims.purpose.1 };
        let times_out_at = claims.timeout.map_or(Moment::NEVER, |timeout| start.at.after(timeout));
        let share = TaskShare { start, times_out_at, input, job, is_queued, is_request: origin.is_request, ends };
        self.streams.with(origin.stream, |conn| conn.add_task(share));
        let _memory = self.streams.memory_budget().charge(TASK_MEMORY + input);
        Some(StreamClaim { stream: origin.stream, share, _memory })
    }

    /// Follows the start of a process. One that answers a peer counts as a request's future does, since it may never end.
    pub fn note_process(&mut self, owner: Key, process: &Process, is_detached: bool) {
        for pipe in [process.stdin, process.stdout, process.stderr, process.terminal].into_iter().flatten() {
            self.add_outbound(owner, pipe.0);
        }
        let Some(origin) = self.streams.writer().cause.origin().filter(|_| !is_detached) else { return };
        // One that is fed may serve the whole connection, and end only after it.
        let is_fed = process.stdin.or(process.terminal).is_some();
        let Some(stream) = self.streams.get(origin.stream) else { return };
        let is_awaited = if origin.is_request { stream.awaits_processes() } else { stream.is_accepted() && !is_fed };
        if is_awaited && let Some(claim) = self.claim_stream(Origin { is_request: true, ..origin }, &Claims::default())
        {
            self.processes.set_claim(process.id, claim);
        }
    }

    /// Pauses the job's source if many wait. Follow it with `add_task`.
    pub fn add_job(&mut self, owner: Key, file: Option<FileUse>, work: job::Work) -> Result<Key, Error> {
        match self.streams.writer().cause.origin() {
            Some(Origin { stream, .. }) => {
                let own = self.streams.with(stream, |conn| conn.job_count()).unwrap_or(0);
                self.jobs.check_room_for_stream(own, self.streams.len())?;
            }
            _ if !self.actors.is_running(owner) => self.jobs.check_room_at_stop()?,
            _ => self.jobs.check_room()?,
        }
        let bytes = file.as_ref().map_or(0, |file| file.bytes);
        let job = self.add_unlimited_job(file, work)?;
        if bytes > 0 {
            self.add_whole_write(owner, job, bytes);
        }
        if let Some(source) = self.source_of_work(owner).filter(|&source| self.jobs.pauses(job, source)) {
            self.pause_source(source);
        }
        Ok(job)
    }

    pub(super) fn add_unlimited_job(&mut self, file: Option<FileUse>, work: job::Work) -> Result<Key, Error> {
        // The job may run before its task is added.
        if self.shutdown != Shutdown::No {
            self.drain.membership.note_work();
        }
        let job = self.jobs.add(self.streams.writer().cause.origin().is_some(), file, work)?;
        self.streams.note_pool(self.jobs.running_below());
        Ok(job)
    }

    /// What the present callback of `handler` is for, if that can be paused.
    pub(super) fn source_of_work(&mut self, handler: Key) -> Option<Source> {
        let cause = self.streams.writer().cause;
        let mailbox =
            (matches!(cause, Cause::Mail) && self.actors.is_running(handler)).then_some(Source::Mailbox(handler));
        let stream = cause.origin().map(|origin| Source::Stream(origin.stream));
        self.tasks.producing.map(Source::Producer).or(stream).or(mailbox)
    }

    pub(super) fn pause_source(&mut self, source: Source) {
        match source {
            Source::Stream(stream) => _ = self.streams.with(stream, |conn| conn.hold()),
            Source::Mailbox(handler) => self.actors.add_holds(handler, 1),
            Source::Producer(task) => self.tasks.add_holds(task, 1),
        }
    }

    pub(super) fn resume_source(&mut self, source: Source) {
        match source {
            Source::Stream(stream) => _ = self.streams.with(stream, |conn| conn.release_hold()),
            Source::Mailbox(handler) => self.actors.add_holds(handler, -1),
            Source::Producer(task) => self.tasks.add_holds(task, -1),
        }
    }

    /// Gives back what a task had, once its last message has been handled or is not wanted.
    pub fn release(&mut self, claims: Claims) {
        if let Some(claim) = claims.stream {
            claim.release(&mut self.streams);
        }
        if let Some(job) = claims.job {
            self.jobs.remove(job);
        }
        if let Some(handler) = claims.requester {
            self.requests.remove(handler, &mut self.tasks);
        }
        self.resume_job_sources();
    }

    /// False if it had ended.
    pub fn cancel_task(&mut self, task: Key) -> bool {
        let Some(mut claims) = self.tasks.remove(task) else { return false };
        if let Some(job) = claims.job.take_if(|job| self.jobs.is_changing_files(*job)) {
            self.jobs.excuse(job);
            self.jobs.disown(job, true);
        }
        self.release(claims);
        true
    }

    /// Ends one of the tasks of a handler that has stopped. False if it has none.
    pub fn end_one_task_of(&mut self, owner: Index) -> bool {
        let first = self.tasks.keys_of(owner).next();
        let Some(mut claims) = first.and_then(|task| self.tasks.remove(task)) else { return false };
        if let Some(job) = claims.job.take() {
            if self.may_be_restarted(owner) {
                self.jobs.excuse(job);
            }
            self.jobs.disown(job, claims.outlives_owner || self.shutdown != Shutdown::No);
        }
        self.release(claims);
        true
    }

    /// For a handler that has stopped. In a shutdown a restart may be scheduled, and yet never come.
    pub(super) fn may_be_restarted(&self, handler: Index) -> bool {
        let actor = self.actors.table().get(self.actors.key_at(handler));
        self.shutdown == Shutdown::No
            && actor.is_some_and(|actor| actor.failure.is_some() && actor.supervision.is_some())
    }

    pub fn on_job_end(&mut self, job: Key, outcome: Result<Findings, Error>, may_overtake: bool) {
        let failure = match self.jobs.take_batch(job) {
            Some(batch) => {
                batch.tell(outcome, |task, found| {
                    self.tasks.finish(task, found);
                    self.list_result(task);
                });
                None
            }
            None => outcome.err(),
        };
        if let Some(task) = self.jobs.task(job) {
            self.tasks.wake(task);
            if may_overtake {
                self.list_result(task);
            }
        }
        self.jobs.on_end(job, failure);
        self.streams.note_pool(self.jobs.running_below());
        self.resume_job_sources();
    }

    /// Lets the task's result overtake a backlog of messages. Those would start more jobs, whose results would pile up.
    fn list_result(&mut self, task: Key) {
        // A replay of the whole loop runs no job, and so cannot tell whether one has sent anything.
        if let Some(owner) = self.tasks.owner(task).filter(|_| !self.driver.is_recorded()) {
            self.actors.list_result(owner, task, |task| self.tasks.owner(task).is_some());
        }
    }

    pub fn on_jobs_deadline(&mut self) {
        self.jobs.on_deadline();
        self.resume_job_sources();
    }

    fn resume_job_sources(&mut self) {
        for source in self.jobs.take_resumed() {
            self.resume_source(source);
        }
    }
}
