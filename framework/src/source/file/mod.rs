//! Handlers' open files.

mod batch;
mod operation;
mod place;

pub(crate) use batch::{Audience, Batch};
pub(crate) use operation::{Operation, PathOperation};
pub(crate) use place::RenameReport;

use crate::base::table::{Index, Key, Table};
use crate::driver::SharedDriver;
use crate::source::lane::Lanes;
use operation::{Opened, SharedFile};
use place::Place;
use std::cell::RefCell;

use std::path::{Path, PathBuf};
use std::rc::Rc;

pub(crate) struct OpenFile {
    shared: SharedFile,
    /// For its batches.
    told: Rc<RefCell<String>>,
    pub place: Place,
    /// Its latest, unless that is its open.
    pub job: Option<Key>,
}

impl OpenFile {
    pub fn new(driver: &SharedDriver, lanes: &Lanes, shown: &Path) -> Self {
        let disk = driver.disk();
        let path = disk.absolute(shown);
        let place = Place::new(lanes.of(&path));
        Self { shared: Opened::new(disk, shown, path), told: Rc::default(), place, job: None }
    }

    pub fn new_batch(&self) -> Box<Batch> {
        Box::new(Batch::new(self.shared.clone(), self.told.clone()))
    }
}

pub(crate) struct Files {
    table: Table<OpenFile>,
}

impl Files {
    pub fn new() -> Self {
        Self { table: Table::new() }
    }

    pub fn insert(&mut self, owner: Index, file: OpenFile) -> Key {
        self.table.insert(Some(owner), file)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut OpenFile> {
        self.table.get_mut(key)
    }

    pub fn remove(&mut self, key: Key) -> Option<OpenFile> {
        self.table.remove(key)
    }

    pub fn first_of(&self, owner: Index) -> Option<Key> {
        self.table.first_of(Some(owner))
    }

    /// The open files at or below `from` follow it.
    pub fn begin_rename(&mut self, from: &Path, to: PathBuf, lanes: &Lanes) -> (PathOperation, RenameReport) {
        let report = RenameReport::new(from.into(), to.clone());
        let mut files = Vec::new();
        for key in self.table.keys_where(|file| file.place.is_in(from)) {
            if let Some(file) = self.table.get_mut(key) {
                file.place.follow(&report.0, lanes);
                files.push(file.shared.clone());
            }
        }
        (PathOperation::Rename { to, files }, report)
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }
}
