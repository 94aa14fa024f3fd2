//! The order of jobs on files. Each path has a lane, and a job starts once it is the first in all of its lanes.

use super::{Job, Jobs, Stage};
use crate::base::table::{Key, fit_queue};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

pub(super) type Lanes = Rc<RefCell<BTreeMap<PathBuf, Weak<Lane>>>>;

/// It lasts as long as a job or an open file has it.
pub(crate) struct Lane {
    pub path: PathBuf,
    jobs: RefCell<VecDeque<Key>>,
    /// What they have to read or write.
    pub(super) bytes: Cell<usize>,
    all: Lanes,
}

impl Lane {
    pub fn is_in_use(&self) -> bool {
        !self.jobs.borrow().is_empty()
    }

    pub fn bytes_waiting(&self) -> usize {
        self.bytes.get()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.all.borrow_mut().remove(&self.path);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    /// Of a whole file. These run side by side.
    Read,
    Replace,
    /// It starts at the end of the turn, so that more operations can join it.
    Operations {
        changes: bool,
    },
}

/// What a job does to files.
pub(crate) struct FileUse {
    pub action: Action,
    /// The first is that of the path which it is named by.
    pub lanes: Vec<Rc<Lane>>,
}

impl FileUse {
    pub(super) fn changes(&self) -> bool {
        matches!(self.action, Action::Replace | Action::Operations { changes: true })
    }

    pub(super) fn is_deferred(&self) -> bool {
        matches!(self.action, Action::Operations { .. })
    }
}

impl Job {
    fn does(&self, action: Action) -> bool {
        self.file.as_ref().is_some_and(|file| file.action == action)
    }
}

impl Jobs {
    pub fn lane(&self, path: &Path) -> Rc<Lane> {
        let mut all = self.lanes.borrow_mut();
        all.get(path).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lane =
                Lane { path: path.into(), jobs: RefCell::default(), bytes: Cell::new(0), all: self.lanes.clone() };
            let lane = Rc::new(lane);
            all.insert(path.into(), Rc::downgrade(&lane));
            lane
        })
    }

    /// The files below `folder` that are being read or replaced whole.
    pub fn whole_files_in(&self, folder: &Path) -> Vec<PathBuf> {
        let is_whole = |&key: &Key| self.is(key, |job| job.does(Action::Read) || job.does(Action::Replace));
        let all = self.lanes.borrow();
        let below = all.range(folder.to_owned()..).take_while(|(path, _)| path.starts_with(folder));
        let lanes = below.filter_map(|(_, lane)| lane.upgrade());
        lanes.filter(|lane| lane.jobs.borrow().iter().any(is_whole)).map(|lane| lane.path.clone()).collect()
    }

    /// Whether the job has not started, and nothing has come after it in `lane`.
    pub fn is_last_waiting(&self, key: Key, lane: &Lane) -> bool {
        lane.jobs.borrow().back() == Some(&key) && self.is(key, Job::is_behind)
    }

    #[inline(always)]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Ends a turn.
    #[cold]
    pub fn start_due(&mut self) {
        for lane in mem::take(&mut self.due) {
            self.submit_next(&lane);
        }
    }

    fn is(&self, key: Key, test: impl FnOnce(&Job) -> bool) -> bool {
        self.table.get(key).is_some_and(test)
    }

    fn has_ended(&self, key: Key) -> bool {
        self.table.get(key).is_none_or(|job| matches!(job.stage, Stage::Ended(_)))
    }

    /// For a new job.
    pub(super) fn must_wait(&self, file: &FileUse) -> bool {
        let is_reading = |key| self.is(key, |job| job.does(Action::Read) && !job.is_behind());
        let is_in_the_way = |lane: &Rc<Lane>| match file.action {
            Action::Read => {
                lane.jobs.borrow().iter().rfind(|&&key| !self.has_ended(key)).is_some_and(|&last| !is_reading(last))
            }
            _ => lane.is_in_use(),
        };
        file.is_deferred() || file.lanes.iter().any(is_in_the_way) && !self.driver.has_old_turns()
    }

    pub(super) fn enter_lanes(&mut self, key: Key, file: &FileUse) {
        for lane in &file.lanes {
            lane.jobs.borrow_mut().push_back(key);
        }
        self.due.extend(file.lanes.first().filter(|_| file.is_deferred()).cloned());
    }

    /// For a job that has ended.
    pub(super) fn leave_lanes(&mut self, key: Key) {
        let Some(file) = self.table.get(key).and_then(|job| job.file.as_ref()) else { return };
        // What this job's results lead to can then still join the next.
        if file.is_deferred() {
            return self.due.extend_from_slice(&file.lanes);
        }
        for lane in file.lanes.clone() {
            self.submit_next(&lane);
        }
    }

    fn submit_next(&mut self, lane: &Lane) {
        let Some(key) = self.choose_first(lane) else { return };
        let is_first = |lane: &Rc<Lane>| lane.jobs.borrow().front() == Some(&key);
        if !self.is(key, |job| job.is_behind() && job.file.iter().flat_map(|file| &file.lanes).all(is_first)) {
            return;
        }
        let may_share = |&key: &Key| self.is(key, |job| job.does(Action::Read)) || self.has_ended(key);
        let together: Vec<_> = lane.jobs.borrow().iter().copied().take_while(may_share).skip(1).collect();
        for key in [key].into_iter().chain(together) {
            self.submit(key);
        }
    }

    /// Of writes that no handler waits for, the newest goes first. The others then have nothing to do, so a backlog
    /// cannot use up the grace time.
    fn choose_first(&self, lane: &Lane) -> Option<Key> {
        let mut jobs = lane.jobs.borrow_mut();
        while jobs.pop_front_if(|key| self.has_ended(*key)).is_some() {}
        fit_queue(&mut jobs);
        let is_unawaited_write = |job: &Job| job.is_detached && job.does(Action::Replace) && job.is_behind();
        let run = jobs.iter().take_while(|&&key| self.is(key, is_unawaited_write)).count();
        let key = jobs.remove(run.saturating_sub(1))?;
        jobs.push_front(key);
        Some(key)
    }
}
