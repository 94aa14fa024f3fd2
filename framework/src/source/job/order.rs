//! When a job on files may start, by its lanes.

use super::folders::{Folder, PathUse};
use super::{Job, Jobs, Stage};
use crate::base::table::{Key, fit_queue};
use crate::source::lane::Lane;
use std::collections::BTreeSet;
use std::mem;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

/// With this many opens under way, or one for each thread, others wait. The pool would otherwise open all the files of a
/// burst before it has written and closed any.
const MOST_OPENS: usize = 32;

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
    pub(super) action: Action,
    pub(super) path_use: PathUse,
    /// The first is that of the path which it is named by.
    pub(super) lanes: Vec<Rc<Lane>>,
    pub(super) folders: Vec<Folder>,
    /// The jobs whose `blocker` it is.
    pub(super) followers: BTreeSet<Key>,
    pub is_open: bool,
    /// What a write of a whole file holds.
    pub bytes: usize,
    /// Its path has a `..`, so it may not mean the same file as others in its lane.
    pub may_be_elsewhere: bool,
}

impl FileUse {
    pub fn new(action: Action, path_use: PathUse, lanes: Vec<Rc<Lane>>) -> Self {
        Self {
            action,
            path_use,
            lanes,
            folders: Vec::new(),
            followers: BTreeSet::new(),
            is_open: false,
            bytes: 0,
            may_be_elsewhere: false,
        }
    }

    pub fn changes(&self) -> bool {
        matches!(self.action, Action::Replace | Action::Operations { changes: true })
    }

    pub(super) fn is_deferred(&self) -> bool {
        matches!(self.action, Action::Operations { .. })
    }
}

impl Job {
    pub(super) fn is_open(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.is_open)
    }

    pub(super) fn does(&self, action: Action) -> bool {
        self.file.as_ref().is_some_and(|file| file.action == action)
    }
}

impl Jobs {
    /// Whether nothing has come after the job in `lanes`.
    pub fn is_last(&self, key: Key, lanes: &[Rc<Lane>]) -> bool {
        lanes.iter().all(|lane| lane.jobs.borrow().back() == Some(&key))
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
        while self.has_room_for_open()
            && let Some(key) = self.waiting_opens.pop_first()
        {
            self.submit(key);
        }
    }

    fn has_room_for_open(&self) -> bool {
        self.opens < MOST_OPENS.max(self.size.threads)
    }

    pub(super) fn is(&self, key: Key, test: impl FnOnce(&Job) -> bool) -> bool {
        self.table.get(key).is_some_and(test)
    }

    pub(super) fn has_ended(&self, key: Key) -> bool {
        self.table.get(key).is_none_or(|job| matches!(job.stage, Stage::Ended(_)))
    }

    /// For a new job.
    pub(super) fn must_wait(&self, key: Key, file: &FileUse) -> bool {
        let is_reading = |key| self.is(key, |job| job.does(Action::Read) && !job.is_behind());
        let is_in_the_way = |lane: &Rc<Lane>| match file.action {
            Action::Read => {
                lane.jobs.borrow().iter().rfind(|&&key| !self.has_ended(key)).is_some_and(|&last| !is_reading(last))
            }
            _ => lane.is_in_use(),
        };
        file.is_deferred()
            || file.lanes.iter().any(is_in_the_way) && !self.driver.has_old_turns()
            || self.blocker(key, file).is_some()
    }

    pub(super) fn enter_lanes(&mut self, key: Key, file: &FileUse) {
        for lane in &file.lanes {
            lane.jobs.borrow_mut().push_back(key);
        }
        for (folder, levels) in &file.folders {
            folder.folder_jobs.borrow_mut().insert(key, *levels);
        }
        self.folder_job_count += usize::from(!file.folders.is_empty());
        self.due.extend(file.lanes.first().filter(|_| file.is_deferred() || self.folder_job_count > 0).cloned());
    }

    /// For a job that has ended.
    pub(super) fn leave_lanes(&mut self, key: Key) {
        let Some(file) = self.table.get_mut(key).and_then(|job| job.file.as_mut()) else { return };
        self.folder_job_count -= usize::from(!file.folders.is_empty());
        for (folder, _) in mem::take(&mut file.folders) {
            folder.folder_jobs.borrow_mut().remove(&key);
        }
        let followers = mem::take(&mut file.followers);
        // What this job's results lead to can then still join the next.
        if file.is_deferred() {
            self.due.extend_from_slice(&file.lanes);
        } else {
            for lane in file.lanes.clone() {
                self.submit_next(&lane);
            }
        }
        self.due
            .extend(followers.into_iter().filter_map(|key| self.table.get(key)?.file.as_ref()?.lanes.first().cloned()));
    }

    fn blocker_of(&self, key: Key) -> Option<Key> {
        self.blocker(key, self.table.get(key)?.file.as_ref()?)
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
            if let Some(blocker) = self.blocker_of(key).and_then(|blocker| self.table.get_mut(blocker)?.file.as_mut()) {
                blocker.followers.insert(key);
                return;
            }
            if self.is(key, Job::is_open) && !(self.has_room_for_open() && self.waiting_opens.is_empty()) {
                self.waiting_opens.insert(key);
            } else {
                self.submit(key);
            }
        }
    }

    /// Comes before the end of a job that has succeeded. Only `choose_first` leaves older jobs behind it in its lane.
    pub(super) fn remove_overtaken(&mut self, key: Key) {
        let Some(file) = self.table.get(key).filter(|job| job.does(Action::Replace)).and_then(|job| job.file.as_ref())
        else {
            return;
        };
        let lane = file.lanes[0].jobs.borrow();
        let older = lane.iter().copied().skip_while(|&first| first != key).skip(1).take_while(|&other| other < key);
        let older = Vec::from_iter(older);
        drop(lane);
        older.into_iter().for_each(|older| self.remove(older));
    }

    /// Of writes to a plain file that no handler waits for, the newest goes first. The others then have nothing to do,
    /// so a backlog does not use up the grace time.
    fn choose_first(&self, lane: &Lane) -> Option<Key> {
        while lane.jobs.borrow_mut().pop_front_if(|key| self.has_ended(*key)).is_some() {}
        // A replay of the whole loop runs no job, and so could not tell a file from a device.
        let may_skip = lane.is_replaceable.load(Relaxed) && !self.driver.is_recorded();
        let replaces_it = |file: &FileUse| file.action == Action::Replace && !file.may_be_elsewhere;
        let is_unawaited_write =
            |job: &Job| may_skip && job.is_detached && job.file.as_ref().is_some_and(replaces_it) && job.is_behind();
        let unawaited =
            Vec::from_iter(lane.jobs.borrow().iter().copied().take_while(|&key| self.is(key, is_unawaited_write)));
        // What blocks one write blocks the later ones too.
        let run = unawaited.partition_point(|&key| self.blocker_of(key).is_none());
        let mut jobs = lane.jobs.borrow_mut();
        fit_queue(&mut jobs);
        let key = jobs.remove(run.saturating_sub(1))?;
        jobs.push_front(key);
        Some(key)
    }
}
