//! The order of jobs on files. Each path has a lane, and a job starts once it is the first in all of its lanes.

use crate::base::table::Key;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

/// It lasts as long as a job or an open file has it.
pub(crate) struct Lane {
    pub path: PathBuf,
    pub(super) jobs: RefCell<VecDeque<Key>>,
    /// What they have to read or write.
    pub(super) bytes: Cell<usize>,
    /// The latest operation on this path, for which jobs on the paths below it wait.
    pub(super) folder_job: Cell<Option<Key>>,
    all: Lanes,
}

impl Lane {
    pub(super) fn is_in_use(&self) -> bool {
        !self.jobs.borrow().is_empty()
    }

    pub fn bytes_waiting(&self) -> usize {
        self.bytes.get()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.all.0.borrow_mut().remove(&self.path);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Lanes(Rc<RefCell<BTreeMap<PathBuf, Weak<Lane>>>>);

impl Lanes {
    pub fn of(&self, path: &Path) -> Rc<Lane> {
        self.find(path).unwrap_or_else(|| {
            let lane = Rc::new(Lane {
                path: path.into(),
                jobs: RefCell::default(),
                bytes: Cell::new(0),
                folder_job: Cell::new(None),
                all: self.clone(),
            });
            self.0.borrow_mut().insert(path.into(), Rc::downgrade(&lane));
            lane
        })
    }

    /// Those that exist, `folder`'s own too.
    pub fn below(&self, folder: &Path) -> Vec<Rc<Lane>> {
        let all = self.0.borrow();
        let below = all.range(folder.to_owned()..).take_while(|(path, _)| path.starts_with(folder));
        below.filter_map(|(_, lane)| lane.upgrade()).collect()
    }

    /// Those that exist, the nearest first.
    pub(super) fn above(&self, path: &Path) -> impl Iterator<Item = Rc<Lane>> {
        path.ancestors().skip(1).filter_map(|folder| self.find(folder))
    }

    fn find(&self, path: &Path) -> Option<Rc<Lane>> {
        self.0.borrow().get(path)?.upgrade()
    }
}
