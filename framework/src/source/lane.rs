//! The order of jobs on files. Each path has a lane, and a job starts once it is the first in all of its lanes.

use crate::base::table::Key;
use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::path::{Component, Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// It lasts as long as a job or an open file has it.
pub(crate) struct Lane {
    pub path: PathBuf,
    pub(super) jobs: RefCell<VecDeque<Key>>,
    /// What the operations of open files among them have to read or write.
    pub(super) bytes: Cell<usize>,
    /// The unfinished operations on this path as a folder, with how many levels below it each concerns.
    pub(super) folder_jobs: RefCell<BTreeMap<Key, usize>>,
    /// The open files that may be here.
    pub(super) files: RefCell<BTreeSet<Key>>,
    /// Set by a job that has replaced its file. Writes to a device each count, and must keep their order.
    pub is_replaceable: Arc<AtomicBool>,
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

pub(crate) fn has_parent_step(path: &Path) -> bool {
    path.components().any(|component| component == Component::ParentDir)
}

/// The path without `..`. Behind a link that is another file, so it is good only for ordering.
pub(crate) fn lane_path(path: &Path) -> Cow<'_, Path> {
    if !has_parent_step(path) {
        return path.into();
    }
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = plain.pop(),
            other => plain.push(other),
        }
    }
    plain.into()
}

#[derive(Clone, Default)]
pub(crate) struct Lanes(Rc<RefCell<BTreeMap<PathBuf, Weak<Lane>>>>);

impl Lanes {
    pub fn of(&self, path: &Path) -> Rc<Lane> {
        let path = &*lane_path(path);
        self.find(path).unwrap_or_else(|| {
            let lane = Rc::new(Lane {
                path: path.into(),
                jobs: RefCell::default(),
                bytes: Cell::new(0),
                folder_jobs: RefCell::default(),
                files: RefCell::default(),
                is_replaceable: Arc::default(),
                all: self.clone(),
            });
            self.0.borrow_mut().insert(path.into(), Rc::downgrade(&lane));
            lane
        })
    }

    /// The open files that may be at or below `path`.
    pub(super) fn files_in(&self, path: &Path) -> BTreeSet<Key> {
        self.find(path).into_iter().chain(self.below(path)).flat_map(|lane| lane.files.borrow().clone()).collect()
    }

    /// Those that exist.
    pub(super) fn below(&self, folder: &Path) -> Vec<Rc<Lane>> {
        let all = self.0.borrow();
        let below =
            all.range::<Path, _>((Excluded(folder), Unbounded)).take_while(|(path, _)| path.starts_with(folder));
        below.filter_map(|(_, lane)| lane.upgrade()).collect()
    }

    pub(super) fn find(&self, path: &Path) -> Option<Rc<Lane>> {
        self.0.borrow().get(path)?.upgrade()
    }
}
