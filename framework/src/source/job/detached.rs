//! Jobs that outlast their handlers, and the losses that those leave.

use super::{FileUse, Job, Jobs, Stage};
use crate::base::error::{Error, ErrorKind, drop_guarded};
use crate::base::table::Key;
use crate::driver::replay::Journal;
use std::collections::BTreeSet;
use std::mem;

impl Jobs {
    /// Its handler has stopped. A write goes on in any case.
    pub fn disown(&mut self, key: Key, goes_on: bool) {
        let Some(job) = self.table.get_mut(key) else { return };
        let goes_on = goes_on || job.file.as_ref().is_some_and(FileUse::changes);
        if goes_on && !matches!(job.stage, Stage::Ended(_)) {
            job.is_detached = true;
            self.detached += 1;
        } else {
            self.abandon(key);
        }
    }

    /// Follows `disown`.
    pub fn move_to_background(&mut self, key: Key) {
        if let Some(job) = self.table.get_mut(key) {
            job.is_in_background = true;
            self.in_background += 1;
        }
    }

    /// A failure of the job is then only logged.
    pub fn excuse(&mut self, key: Key) {
        if let Some(job) = self.table.get_mut(key) {
            job.is_excused = true;
        }
    }

    /// Removes a job whose result no handler will get.
    pub(super) fn abandon(&mut self, key: Key) {
        if let Some(Job { file: Some(file), stage, is_excused, .. }) = self.table.get(key) {
            let unfinished = || {
                let path = &file.lanes[0].path;
                let problem = format_args!("the shutdown's grace time ended before {path:?} was written");
                Error::new(ErrorKind::ShutdownTimeout, problem)
            };
            match stage {
                Stage::Ended(None) => {}
                Stage::Ended(Some(failure)) if *is_excused => log::error!("{failure}"),
                Stage::Ended(Some(failure)) => self.remote.report_loss(failure.clone()),
                Stage::Behind(_) | Stage::Submitted(_) if file.changes() => self.remote.report_loss(unfinished()),
                Stage::Behind(_) | Stage::Submitted(_) => {}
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

    /// Whether jobs on files have ended since the last call, and others are yet to change some.
    pub fn take_file_progress(&mut self) -> bool {
        mem::take(&mut self.has_file_progress) && self.unfinished_changes().next().is_some()
    }

    fn unfinished_changes(&self) -> impl Iterator<Item = &FileUse> {
        let unfinished = self.table.values().filter(|job| !matches!(job.stage, Stage::Ended(_)));
        unfinished.filter_map(|job| job.file.as_ref()).filter(|file| file.changes())
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        // A simulated kill drops the loop too, and a replay changes no file.
        let is_real = !self.driver.is_simulated() && !self.driver.journal().is_some_and(Journal::is_replay);
        let lost = self.unfinished_changes().filter(|_| is_real);
        for path in BTreeSet::from_iter(lost.map(|file| &file.lanes[0].path)) {
            log::error!("the loop was dropped with a change of {path:?} unfinished");
        }
        for key in self.table.keys() {
            drop_guarded(self.table.remove(key));
        }
    }
}
