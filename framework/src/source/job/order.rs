//! When a job on files may start, by its lanes.

use super::{Job, Jobs, Stage};
use crate::base::table::{Key, fit_queue};
use crate::source::file::PathOperation;
use crate::source::lane::Lane;
use std::collections::BTreeSet;
use std::mem;
use std::path::Path;
use std::rc::Rc;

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
    pub fn plan_whole_file(&mut self, path: &Path, action: Action) -> FileUse {
        let lane = self.lanes.of(path);
        self.follow_folder(&lane);
        FileUse { action, lanes: vec![lane] }
    }

    /// Also returns the lanes for `note_folder_job`.
    pub fn plan_operation(&mut self, path: &Path, operation: &PathOperation) -> (FileUse, Vec<Rc<Lane>>) {
        let target = if let PathOperation::Rename { to, .. } = operation { Some(to.as_path()) } else { None };
        let moves_all = matches!(operation, PathOperation::Rename { .. } | PathOperation::Remove);
        let mut lanes = Vec::new();
        let mut parents = Vec::new();
        for path in [path].into_iter().chain(target) {
            let lane = self.lanes.of(path);
            self.follow_folder(&lane);
            lanes.push(lane);
            lanes.extend(self.lanes.below(path).into_iter().filter(|lane| moves_all || self.is_being_replaced(lane)));
            parents.extend(path.parent().filter(|_| operation.changes_names()).map(|parent| self.lanes.of(parent)));
        }
        let folders = match operation {
            PathOperation::Metadata => Vec::new(),
            PathOperation::CreateFolder => [&lanes[..], &parents].concat(),
            _ => lanes.clone(),
        };
        lanes.append(&mut parents);
        let mut seen = BTreeSet::new();
        lanes.retain(|lane| seen.insert(Rc::as_ptr(lane)));
        (FileUse { action: Action::Operations { changes: operation.changes_disk() }, lanes }, folders)
    }

    fn is_being_replaced(&self, lane: &Lane) -> bool {
        lane.jobs.borrow().iter().any(|&key| self.is(key, |job| job.does(Action::Replace)))
    }

    /// Makes later jobs on the paths below `folders` wait for this one.
    pub fn note_folder_job(&self, key: Key, folders: &[Rc<Lane>]) {
        for lane in folders {
            lane.folder_job.set(Some(key));
        }
    }

    /// Comes before a job that finds its file by the path of `lane`. An operation on a folder above it goes first.
    pub fn follow_folder(&mut self, lane: &Rc<Lane>) {
        // Its earlier jobs have done so, or that operation has taken the lane itself.
        if lane.jobs.borrow().iter().any(|&key| !self.has_ended(key)) {
            return;
        }
        let folder_job =
            self.lanes.above(&lane.path).find_map(|folder| folder.folder_job.get().filter(|&key| !self.has_ended(key)));
        if let Some(key) = folder_job
            && let Some(Job { file: Some(file), .. }) = self.table.get_mut(key)
        {
            file.lanes.push(lane.clone());
            lane.jobs.borrow_mut().push_back(key);
        }
    }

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
