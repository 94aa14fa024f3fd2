//! Handlers' open files.

mod batch;
mod loss;
mod operation;
mod place;

pub(crate) use batch::{Audience, Batch};
pub(crate) use operation::{Operation, PathOperation};
pub(crate) use place::RenameReport;

use crate::base::table::{Index, Key, Table};
use crate::driver::SharedDriver;
use crate::source::lane::{Lanes, lane_path};
use crate::sync::remote::Remote;
use loss::{Excuse, LossCheck};
use operation::{Opened, SharedFile};
use place::Place;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

pub(crate) struct OpenFile {
    shared: SharedFile,
    pub loss_check: Rc<LossCheck>,
    pub place: Place,
    /// Its latest, unless that is its open.
    pub job: Option<Key>,
}

impl OpenFile {
    pub fn new_batch(&self) -> Box<Batch> {
        Box::new(Batch::new(self.shared.clone(), self.loss_check.clone()))
    }
}

pub(crate) struct Files {
    table: Table<OpenFile>,
    /// Of the running handlers that have opened any.
    excuses: BTreeMap<Index, Excuse>,
}

impl Files {
    pub fn new() -> Self {
        Self { table: Table::new(), excuses: BTreeMap::new() }
    }

    /// Follow it with its `Operation::Open`.
    pub fn add(
        &mut self,
        owner: Index,
        shown: &Path,
        driver: &SharedDriver,
        lanes: &Lanes,
        remote: Arc<Remote>,
    ) -> Key {
        let disk = driver.disk();
        let path = disk.absolute(shown);
        let place = Place::new(self.table.next_key(), lanes.of(&path));
        let loss_check = LossCheck::new(self.excuses.entry(owner).or_default().clone(), remote);
        self.table
            .insert(Some(owner), OpenFile { shared: Opened::new(disk, shown, path), loss_check, place, job: None })
    }

    /// The handler has stopped. That concerns the files which it has closed too.
    pub fn end_owner(&mut self, owner: Index, is_excused: bool) {
        if let Some(excuse) = self.excuses.remove(&owner) {
            excuse.set(is_excused);
        }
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
        let from = &*lane_path(from);
        let report = RenameReport::new(from.into(), lane_path(&to).into());
        let mut files = Vec::new();
        for key in lanes.files_in(from) {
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
