//! The order between an operation on a folder and the jobs below that folder. The newer of two that conflict waits.

use super::{Action, FileUse, Jobs};
use crate::base::table::Key;
use crate::source::file::PathOperation;
use crate::source::lane::{Lane, lane_path};
use std::path::Path;
use std::rc::Rc;

/// What a job does with its path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PathUse {
    /// Its file is open.
    Nothing,
    Looks,
    Makes,
    Moves,
}

impl PathUse {
    /// `self` is that of the operation on the folder.
    fn conflicts_with(self, below: Self) -> bool {
        match self {
            Self::Nothing => false,
            Self::Looks => below >= Self::Makes,
            Self::Makes => below >= Self::Looks,
            Self::Moves => true,
        }
    }
}

/// A path that an operation is on, and how many levels below it that concerns.
pub(crate) type Folder = (Rc<Lane>, usize);

const ALL_LEVELS: usize = usize::MAX;

impl Jobs {
    pub fn plan_operation(&self, path: &Path, operation: &PathOperation) -> FileUse {
        let path_use = match operation {
            PathOperation::Rename { .. } | PathOperation::Remove => PathUse::Moves,
            PathOperation::CreateFolder => PathUse::Makes,
            PathOperation::List | PathOperation::Metadata | PathOperation::SyncFolder => PathUse::Looks,
        };
        let target = match operation {
            PathOperation::Rename { to, .. } if lane_path(to) != lane_path(path) => Some(to.as_path()),
            _ => None,
        };
        let mut lanes: Vec<_> = [path].into_iter().chain(target).map(|path| self.lanes.of(path)).collect();
        let mut folders: Vec<_> = lanes.iter().map(|lane| (lane.clone(), ALL_LEVELS)).collect();
        if path_use == PathUse::Makes {
            // It may make these too.
            folders.extend(lanes[0].path.ancestors().skip(1).map(|above| (self.lanes.of(above), 1)));
        }
        // The names of one folder change in the order of the calls.
        let parents = lanes.iter().filter_map(|lane| lane.path.parent()).filter(|_| path_use >= PathUse::Makes);
        for parent in Vec::from_iter(parents.map(|parent| self.lanes.of(parent))) {
            if lanes.iter().all(|lane| lane.path != parent.path) {
                lanes.push(parent);
            }
        }
        let changes = path_use >= PathUse::Makes || matches!(operation, PathOperation::SyncFolder);
        FileUse { folders, ..FileUse::new(Action::Operations { changes }, path_use, lanes) }
    }

    /// An older job that this one must wait for. It looks for the newest, after which there are seldom others.
    pub(super) fn blocker(&self, key: Key, file: &FileUse) -> Option<Key> {
        if self.folder_job_count == 0 && file.folders.is_empty() {
            return None;
        }
        let above = file.lanes.iter().filter_map(|lane| self.blocker_above(key, file.path_use, &lane.path));
        let own_folders = file.folders.iter().filter(|(_, levels)| *levels == ALL_LEVELS);
        let below = own_folders.flat_map(|(folder, _)| self.lanes.below(&folder.path));
        above.chain(below.filter_map(|lane| self.blocker_in(key, file.path_use, &lane))).max()
    }

    fn path_use(&self, key: Key) -> Option<PathUse> {
        Some(self.table.get(key).filter(|_| !self.has_ended(key))?.file.as_ref()?.path_use)
    }

    fn blocker_above(&self, key: Key, path_use: PathUse, path: &Path) -> Option<Key> {
        let blockers = path.ancestors().enumerate().skip(1).filter_map(|(level, folder)| {
            let conflicts = |older| self.path_use(older).is_some_and(|older| older.conflicts_with(path_use));
            let folder = self.lanes.find(folder)?;
            let jobs = folder.folder_jobs.borrow();
            jobs.range(..key).rfind(|&(&older, &levels)| level <= levels && conflicts(older)).map(|(&older, _)| older)
        });
        blockers.max()
    }

    fn blocker_in(&self, key: Key, path_use: PathUse, below: &Lane) -> Option<Key> {
        let conflicts = |older| self.path_use(older).is_some_and(|older| path_use.conflicts_with(older));
        below.jobs.borrow().iter().copied().rfind(|&older| older < key && conflicts(older))
    }
}
