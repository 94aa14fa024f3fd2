//! Handlers' jobs, from their start until their results are delivered: how many may wait, and who is paused for them.
//!
//! The jobs of streams and all others are counted apart, so that no client can use up the room of a timer or a mailbox.

use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::error::{Error, ErrorKind, Result, drop_guarded};
use crate::base::table::{Key, Table};
use crate::driver::{SharedDriver, Wanted};
use crate::stream::{MOST_TASKS, STALL_TIME};
use crate::sync::remote::{Notice, Remote};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

#[derive(Debug, Clone, Copy)]
pub(crate) struct PoolSize {
    pub threads: usize,
    /// How many jobs may wait for a thread.
    pub waiting: usize,
}

impl PoolSize {
    fn capacity(self) -> usize {
        self.threads.saturating_add(self.waiting)
    }
}

/// What stops giving the loop jobs while it is paused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Stream(Key),
    Mailbox(Key),
}

/// What a job does to a file.
#[derive(Clone)]
pub(crate) enum FileUse {
    Read(PathBuf),
    Write(PathBuf),
}

impl FileUse {
    fn path(&self) -> &PathBuf {
        let (Self::Read(path) | Self::Write(path)) = self;
        path
    }
}

/// Gives a job to the driver, which posts `Notice::JobEnded` with this key after its result.
pub(crate) type Submit = Box<dyn FnOnce(&SharedDriver, Weak<Wanted>, Key) -> Result<(), Error>>;

enum Stage {
    /// An earlier job has its file.
    Behind(Submit),
    Submitted,
    /// With the failure of a write, until a handler has been told.
    Ended(Option<Error>),
}

struct Job {
    wanted: Arc<Wanted>,
    stage: Stage,
    file: Option<FileUse>,
    is_for_stream: bool,
    /// Its handler has stopped, and the loop finishes it alone.
    is_detached: bool,
}

/// The jobs of one kind that have not ended.
#[derive(Default)]
struct Queue {
    len: usize,
    paused: BTreeSet<Source>,
}

pub(crate) struct Jobs {
    driver: SharedDriver,
    remote: Arc<Remote>,
    deadlines: Deadlines,
    size: PoolSize,
    table: Table<Job>,
    /// By `is_for_stream`.
    queues: [Queue; 2],
    /// For each file that is being written, its jobs in the order of the calls. The first has been submitted.
    files: BTreeMap<PathBuf, VecDeque<Key>>,
    added: u64,
    detached: usize,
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
            files: BTreeMap::new(),
            added: 0,
            detached: 0,
            resumed: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    #[inline]
    pub fn detached(&self) -> usize {
        self.detached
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

    pub fn add(&mut self, is_for_stream: bool, file: Option<FileUse>, submit: Submit) -> Result<Key, Error> {
        let key = self.table.next_key();
        let wanted = Wanted::new();
        let stage = match file.as_ref().and_then(|file| self.files.get_mut(file.path())) {
            Some(earlier) => {
                earlier.push_back(key);
                Stage::Behind(submit)
            }
            None => {
                submit(&self.driver, Arc::downgrade(&wanted), key)?;
                if let Some(FileUse::Write(path)) = &file {
                    self.files.insert(path.clone(), [key].into());
                }
                Stage::Submitted
            }
        };
        self.queues[usize::from(is_for_stream)].len += 1;
        self.added += 1;
        Ok(self.table.insert(None, Job { wanted, stage, file, is_for_stream, is_detached: false }))
    }

    /// Follows `add`. True if `source` is to be paused until `take_resumed` returns it.
    pub fn pauses(&mut self, source: Source) -> bool {
        let high_mark = self.high_mark();
        let queue = &mut self.queues[usize::from(matches!(source, Source::Stream(_)))];
        if queue.len < high_mark || !queue.paused.insert(source) {
            return false;
        }
        self.deadlines.set_no_later_than(DeadlineKind::Jobs, self.driver.now() + STALL_TIME);
        true
    }

    fn high_mark(&self) -> usize {
        self.size.threads.saturating_add(self.size.waiting / 2)
    }

    /// The stream has no job left. However busy the others keep the pool, it may start more.
    pub fn resume(&mut self, stream: Key) {
        self.resumed.extend(self.queues[1].paused.take(&Source::Stream(stream)));
    }

    /// How many jobs there have been.
    pub fn added(&self) -> u64 {
        self.added
    }

    /// Jobs start in their order, so those with lower numbers have a thread or have ended.
    pub fn running_below(&self) -> u64 {
        let unfinished: usize = self.queues.iter().map(|queue| queue.len).sum();
        self.added - unfinished.saturating_sub(self.size.threads) as u64
    }

    pub fn take_resumed(&mut self) -> Vec<Source> {
        mem::take(&mut self.resumed)
    }

    /// No job has ended for a while. Those that run may be waiting for what the paused sources have yet to deliver.
    pub fn on_deadline(&mut self) {
        self.deadlines.remove(DeadlineKind::Jobs, 0);
        for queue in &mut self.queues {
            self.resumed.extend(mem::take(&mut queue.paused));
        }
    }

    pub fn on_end(&mut self, key: Key, failure: Option<Error>) {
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
        let low_mark = self.high_mark() - self.size.waiting / 4;
        let Some(job) = self.table.get_mut(key).filter(|job| !matches!(job.stage, Stage::Ended(_))) else { return };
        drop_guarded(mem::replace(&mut job.stage, Stage::Ended(failure)));
        let queue = &mut self.queues[usize::from(job.is_for_stream)];
        queue.len -= 1;
        if queue.len < low_mark {
            self.resumed.extend(mem::take(&mut queue.paused));
        }
        if let Some(path) = job.file.as_ref().map(FileUse::path).cloned() {
            self.submit_next(&path);
        }
    }

    fn submit_next(&mut self, path: &PathBuf) {
        let Some(in_order) = self.files.get_mut(path) else { return };
        let has_ended = |key: &mut Key| self.table.get(*key).is_none_or(|job| matches!(job.stage, Stage::Ended(_)));
        while in_order.pop_front_if(has_ended).is_some() {}
        // Of writes that no handler waits for, the newest goes first. The others then have nothing to do, so a backlog
        // cannot use up the grace time.
        let is_unawaited_write = |job: &Job| {
            job.is_detached && matches!((&job.file, &job.stage), (Some(FileUse::Write(_)), Stage::Behind(_)))
        };
        let run = in_order.iter().take_while(|&&key| self.table.get(key).is_some_and(is_unawaited_write)).count();
        let Some(key) = in_order.remove(run.saturating_sub(1)) else {
            self.files.remove(path);
            return;
        };
        in_order.push_front(key);
        if let Some(job) = self.table.get_mut(key)
            && let Stage::Behind(submit) = mem::replace(&mut job.stage, Stage::Submitted)
            && let Err(error) = submit(&self.driver, Arc::downgrade(&job.wanted), key)
        {
            self.remote.post(Notice::JobEnded(key, Some(error)));
        }
    }

    /// Its result is being delivered, or is not wanted. If it has not started, it never does.
    pub fn remove(&mut self, key: Key) {
        self.end(key, None);
        if let Some(job) = self.table.remove(key) {
            self.detached -= usize::from(job.is_detached);
        }
    }

    /// Its handler has stopped. A write goes on in any case.
    pub fn disown(&mut self, key: Key, goes_on: bool) {
        let Some(job) = self.table.get_mut(key) else { return };
        let goes_on = goes_on || matches!(job.file, Some(FileUse::Write(_)));
        if goes_on && !matches!(job.stage, Stage::Ended(_)) {
            job.is_detached = true;
            self.detached += 1;
        } else {
            self.abandon(key);
        }
    }

    /// Removes a job whose result no handler will get.
    fn abandon(&mut self, key: Key) {
        if let Some(Job { file: Some(FileUse::Write(path)), stage, .. }) = self.table.get(key) {
            let unfinished = || {
                let problem = format_args!("the shutdown's grace time ended before {path:?} was written");
                Error::new(ErrorKind::ShutdownTimeout, problem)
            };
            match stage {
                Stage::Ended(None) => {}
                Stage::Ended(Some(failure)) => self.remote.report_loss(failure.clone()),
                Stage::Behind(_) | Stage::Submitted => self.remote.report_loss(unfinished()),
            }
        }
        self.remove(key);
    }

    /// The grace time has ended.
    pub fn abandon_detached(&mut self) {
        // The newest first, so that none is submitted for a file that has come free.
        for key in self.table.keys().into_iter().rev() {
            if self.table.get(key).is_some_and(|job| job.is_detached) {
                self.abandon(key);
            }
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

impl Drop for Jobs {
    fn drop(&mut self) {
        for key in self.table.keys() {
            drop_guarded(self.table.remove(key));
        }
    }
}
