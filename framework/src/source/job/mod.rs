//! Handlers' jobs, from their start until their results are delivered: how many may wait, and who is paused for them.
//!
//! The jobs of streams and all others are counted apart, so that no client can use up the room of a timer or a mailbox.

mod detached;
mod folders;
mod order;

pub(crate) use folders::PathUse;
pub(crate) use order::{Action, FileUse};

use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::error::{Error, ErrorKind, Result, drop_guarded};
use crate::base::table::{Key, Table};
use crate::buffer::{MemoryBudget, MemoryCharge};
use crate::driver::{SharedDriver, Wanted};
use crate::source::Source;
use crate::source::file::{Audience, Batch, Operation};
use crate::source::lane::{Lane, Lanes};
use crate::stream::{MOST_TASKS, STALL_TIME};
use crate::sync::remote::{Notice, Remote};

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::rc::Rc;
use std::sync::{Arc, Weak};

/// How far a producer may run ahead. More jobs would finish no sooner, and their results, of any size, would pile up.
const AHEAD_OF_POOL: usize = 64;

#[derive(Debug, Clone, Copy)]
pub(crate) struct PoolSize {
    pub threads: usize,
    /// How many jobs may wait for a thread.
    pub waiting: usize,
}

impl PoolSize {
    /// From this many jobs on, one more pauses its source.
    fn high_mark(self, source: Source, is_read: bool) -> usize {
        self.threads.saturating_add(self.room_for(source, is_read))
    }

    fn low_mark(self, source: Source) -> usize {
        self.threads.saturating_add(self.room_for(source, false) / 2)
    }

    fn room_for(self, source: Source, is_read: bool) -> usize {
        let half = self.waiting / 2;
        match source {
            Source::Producer(_) => half.min(AHEAD_OF_POOL),
            // Other jobs may be slow, and a message that cancels them must get through.
            Source::Mailbox(_) if is_read => half.min(AHEAD_OF_POOL),
            Source::Mailbox(_) | Source::Stream(_) => half,
        }
    }

    fn capacity(self) -> usize {
        self.threads.saturating_add(self.waiting)
    }
}

/// What the operations of a job hold, until it ends.
#[derive(Default)]
struct Load {
    bytes: usize,
    memory: Option<MemoryCharge>,
    paused: BTreeSet<Source>,
}

/// Gives a job to the driver, which posts a notice with this key at its end.
pub(crate) type Submit = Box<dyn FnOnce(&SharedDriver, Weak<Wanted>, Key) -> Result<(), Error>>;

pub(crate) enum Work {
    Closure(Submit),
    Batch(Box<Batch>),
}

impl Work {
    /// Also returns what is left of it on the loop.
    fn submit(
        self,
        driver: &SharedDriver,
        remote: &Arc<Remote>,
        wanted: &Arc<Wanted>,
        key: Key,
    ) -> (Stage, Result<(), Error>) {
        let wanted = Arc::downgrade(wanted);
        match self {
            Self::Closure(submit) => (Stage::Submitted(None), submit(driver, wanted, key)),
            Self::Batch(mut batch) => {
                let submitted = batch.submit(driver, remote.clone(), wanted, key);
                (Stage::Submitted(Some(batch)), submitted)
            }
        }
    }
}

enum Stage {
    /// An earlier job has its file.
    Behind(Work),
    Submitted(Option<Box<Batch>>),
    /// With the failure of a write, until a handler has been told.
    Ended(Option<Error>),
}

struct Job {
    wanted: Arc<Wanted>,
    stage: Stage,
    file: Option<FileUse>,
    load: Load,
    is_closure: bool,
    is_for_stream: bool,
    /// The task that delivers its result.
    task: Option<Key>,
    /// Its source, if it found the queue full.
    source: Option<Source>,
    /// Its handler has stopped, and the loop finishes it alone.
    is_detached: bool,
    /// It is detached from the start, and its handler runs in the background.
    is_in_background: bool,
    /// Its handler has failed and is restarted, as after a crash, so `run` does not fail with it.
    is_excused: bool,
}

impl Job {
    fn is_behind(&self) -> bool {
        matches!(self.stage, Stage::Behind(_))
    }
}

/// The jobs of one kind that have not ended.
#[derive(Default)]
struct Queue {
    len: usize,
    /// Each with its jobs that found the queue full. However busy others keep the pool, it goes on once those have ended.
    paused: BTreeMap<Source, BTreeSet<Key>>,
}

pub(crate) struct Jobs {
    driver: SharedDriver,
    remote: Arc<Remote>,
    deadlines: Deadlines,
    size: PoolSize,
    table: Table<Job>,
    /// By `is_for_stream`.
    queues: [Queue; 2],
    pub lanes: Lanes,
    /// How many operations on paths have not ended.
    folder_job_count: usize,
    /// Those that have got or lost a job in this turn.
    due: Vec<Rc<Lane>>,
    /// How many opens of files have been submitted, and have not ended.
    opens: usize,
    waiting_opens: BTreeSet<Key>,
    added: u64,
    closures: usize,
    /// How many sources their loads have paused.
    pauses: usize,
    detached: usize,
    /// Those of them that are `is_in_background`.
    in_background: usize,
    /// The sum of their loads.
    bytes: usize,
    /// A job on files has ended since `take_file_progress`, or that is yet to be called.
    has_file_progress: bool,
    /// Sources that may go on.
    resumed: Vec<Source>,
}

impl Jobs {
    pub fn new(driver: SharedDriver, remote: Arc<Remote>, deadlines: Deadlines, size: PoolSize) -> Self {
        Self {
            driver,
            remote,
            deadlines,
            size,
            table: Table::new(),
            queues: Default::default(),
            lanes: Lanes::default(),
            folder_job_count: 0,
            due: Vec::new(),
            opens: 0,
            waiting_opens: BTreeSet::new(),
            added: 0,
            closures: 0,
            pauses: 0,
            detached: 0,
            in_background: 0,
            bytes: 0,
            has_file_progress: true,
            resumed: Vec::new(),
        }
    }

    /// A batch leads to one only by resuming a source. Its results go to tasks, which are counted as such.
    pub fn may_lead_to_callbacks(&self) -> bool {
        self.closures > 0 || self.pauses > 0 || self.queues.iter().any(|queue| !queue.paused.is_empty())
    }

    #[inline]
    pub fn detached(&self) -> usize {
        self.detached
    }

    pub fn in_background(&self) -> usize {
        self.in_background
    }

    /// For a job that no stream has started.
    pub fn check_room(&self) -> Result<(), Error> {
        check_limit(self.queues[0].len, self.size.capacity(), self.size.waiting)
    }

    /// For a handler that is stopping, whose last messages cannot be paused.
    pub fn check_room_at_stop(&self) -> Result<(), Error> {
        let most = self.size.capacity().saturating_add(4 * MOST_TASKS);
        check_limit(self.queues[0].len, most, most)
    }

    /// For a stream that has `own` jobs, among `streams`. Pausing keeps it far from these limits, unless one callback
    /// starts very many jobs, or clients that have left keep leaving jobs behind.
    pub fn check_room_for_stream(&self, own: usize, streams: usize) -> Result<(), Error> {
        let most = self.size.capacity().max(MOST_TASKS);
        let most_of_all = most.saturating_mul(4).saturating_add(streams);
        check_limit(own, most, most).and_then(|()| check_limit(self.queues[1].len, most_of_all, most_of_all))
    }

    pub fn add(&mut self, is_for_stream: bool, file: Option<FileUse>, work: Work) -> Result<Key, Error> {
        let key = self.table.next_key();
        let wanted = Wanted::new();
        let is_closure = matches!(work, Work::Closure(_));
        let stage = if file.as_ref().is_some_and(|file| self.must_wait(key, file)) {
            Stage::Behind(work)
        } else {
            let (stage, submitted) = work.submit(&self.driver, &self.remote, &wanted, key);
            submitted.map(|()| stage)?
        };
        if let Some(file) = &file {
            self.enter_lanes(key, file);
        }
        self.queues[usize::from(is_for_stream)].len += 1;
        self.added += 1;
        self.closures += usize::from(is_closure);
        let job = Job {
            wanted,
            stage,
            file,
            load: Load::default(),
            is_closure,
            is_for_stream,
            task: None,
            source: None,
            is_detached: false,
            is_in_background: false,
            is_excused: false,
        };
        Ok(self.table.insert(None, job))
    }

    pub fn set_task(&mut self, key: Key, task: Key) {
        if let Some(job) = self.table.get_mut(key) {
            job.task = Some(task);
        }
    }

    pub fn task(&self, key: Key) -> Option<Key> {
        self.table.get(key)?.task
    }

    /// Whether jobs end in the order in which they were started.
    pub fn is_serial(&self) -> bool {
        self.size.threads == 1
    }

    /// The job's batch, unless that has started.
    pub fn waiting_batch(&self, key: Key) -> Option<&Batch> {
        if let Stage::Behind(Work::Batch(batch)) = &self.table.get(key)?.stage { Some(batch) } else { None }
    }

    /// For a job that has a `waiting_batch`.
    pub fn add_operation(&mut self, key: Key, operation: Operation, audience: Option<Audience>, budget: &MemoryBudget) {
        let Some(Job { file: Some(file), stage: Stage::Behind(Work::Batch(batch)), .. }) = self.table.get_mut(key)
        else {
            return;
        };
        if operation.changes_file() {
            file.action = Action::Operations { changes: true };
        }
        let bytes = batch.add(operation, audience);
        file.lanes[0].bytes.update(|waiting| waiting + bytes);
        self.add_load(key, bytes, budget);
    }

    /// The job holds that many more bytes, until it ends.
    pub fn add_load(&mut self, key: Key, bytes: usize, budget: &MemoryBudget) {
        let Some(Job { load, .. }) = self.table.get_mut(key) else { return };
        load.bytes += bytes;
        load.memory.get_or_insert_with(|| budget.charge(0)).resize(load.bytes);
        self.bytes += bytes;
    }

    /// What waits to be read or written, for all files.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Comes before `on_end`.
    pub fn take_batch(&mut self, key: Key) -> Option<Box<Batch>> {
        if let Stage::Submitted(batch) = &mut self.table.get_mut(key)?.stage { batch.take() } else { None }
    }

    /// True if `source` is to be paused until `take_resumed` returns it, at the job's end.
    pub fn pauses_for(&mut self, key: Key, source: Source) -> bool {
        let is_new = self.table.get_mut(key).is_some_and(|job| job.load.paused.insert(source));
        self.pauses += usize::from(is_new);
        is_new
    }

    /// Follows `add`. True if `source` is to be paused until `take_resumed` returns it.
    pub fn pauses(&mut self, key: Key, source: Source) -> bool {
        let Some(job) = self.table.get_mut(key) else { return false };
        let queue = &mut self.queues[usize::from(job.is_for_stream)];
        if queue.len < self.size.high_mark(source, job.does(Action::Read)) {
            return false;
        }
        job.source = Some(source);
        self.deadlines.set_no_later_than(DeadlineKind::Jobs, self.driver.now() + STALL_TIME);
        let jobs = queue.paused.entry(source).or_default();
        jobs.insert(key);
        jobs.len() == 1
    }

    /// How many jobs there have been.
    pub fn added(&self) -> u64 {
        self.added
    }

    /// Jobs start in their order, so those with lower numbers have a thread or have ended.
    pub fn running_below(&self) -> u64 {
        self.added - self.waiting() as u64
    }

    /// How many have no thread yet, at least.
    pub fn waiting(&self) -> usize {
        self.queues.iter().map(|queue| queue.len).sum::<usize>().saturating_sub(self.size.threads)
    }

    pub fn take_resumed(&mut self) -> Vec<Source> {
        mem::take(&mut self.resumed)
    }

    /// No job has ended for a while. Those that run may be waiting for what the paused sources have yet to deliver.
    pub fn on_deadline(&mut self) {
        self.deadlines.remove(DeadlineKind::Jobs, 0);
        for queue in &mut self.queues {
            self.resumed.extend(mem::take(&mut queue.paused).into_keys());
        }
    }

    pub fn on_end(&mut self, key: Key, failure: Option<Error>) {
        self.has_file_progress |= self.is(key, |job| job.file.is_some());
        if failure.is_none() {
            self.remove_overtaken(key);
        }
        self.end(key, failure);
        if self.table.get(key).is_some_and(|job| job.is_detached) {
            self.abandon(key);
        }
        self.deadlines.remove(DeadlineKind::Jobs, 0);
        if self.queues.iter().any(|queue| !queue.paused.is_empty()) {
            self.deadlines.set_no_later_than(DeadlineKind::Jobs, self.driver.now() + STALL_TIME);
        }
    }

    /// Gives up the job's place in its queue, and its file.
    fn end(&mut self, key: Key, failure: Option<Error>) {
        let Some(job) = self.table.get_mut(key).filter(|job| !matches!(job.stage, Stage::Ended(_))) else { return };
        self.opens -= usize::from(job.is_open() && !job.is_behind());
        drop_guarded(mem::replace(&mut job.stage, Stage::Ended(failure)));
        let queue = &mut self.queues[usize::from(job.is_for_stream)];
        queue.len -= 1;
        while let Some(first) = queue.paused.first_entry().filter(|first| queue.len < self.size.low_mark(*first.key()))
        {
            self.resumed.push(first.remove_entry().0);
        }
        if let Some(source) = job.source
            && queue.paused.get_mut(&source).is_some_and(|jobs| jobs.remove(&key) && jobs.is_empty())
        {
            queue.paused.remove(&source);
            self.resumed.push(source);
        }
        let load = mem::take(&mut job.load);
        self.pauses -= load.paused.len();
        self.resumed.extend(load.paused);
        self.bytes -= load.bytes;
        if let Some(file) = job.file.as_ref().filter(|file| file.is_deferred()) {
            file.lanes[0].bytes.update(|waiting| waiting - load.bytes);
        }
        self.leave_lanes(key);
    }

    fn submit(&mut self, key: Key) {
        let Some(job) = self.table.get_mut(key).filter(|job| job.is_behind()) else { return };
        let Stage::Behind(work) = mem::replace(&mut job.stage, Stage::Submitted(None)) else { return };
        let (stage, submitted) = work.submit(&self.driver, &self.remote, &job.wanted, key);
        job.stage = stage;
        self.opens += usize::from(job.is_open());
        if let Err(error) = submitted {
            self.remote.post(Notice::JobEnded { job: key, outcome: Err(error), may_overtake: true });
        }
    }

    pub fn is_changing_files(&self, key: Key) -> bool {
        let is_changing = |job: &Job| job.file.as_ref().is_some_and(FileUse::changes);
        self.is(key, |job| matches!(job.stage, Stage::Submitted(_)) && is_changing(job))
    }

    /// Its result is being delivered, or is not wanted. If it has not started, it never does.
    pub fn remove(&mut self, key: Key) {
        self.end(key, None);
        if let Some(job) = self.table.remove(key) {
            self.closures -= usize::from(job.is_closure);
            self.detached -= usize::from(job.is_detached);
            self.in_background -= usize::from(job.is_in_background);
        }
    }
}

fn check_limit(count: usize, most: usize, stated: usize) -> Result<(), Error> {
    if count < most {
        return Ok(());
    }
    let problem = format_args!("cannot start a job: the limit of {stated} waiting jobs is reached");
    Err(Error::new(ErrorKind::Overflow, problem))
}
