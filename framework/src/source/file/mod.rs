//! Handlers' open files.

mod batch;
mod operation;

pub(crate) use batch::{Audience, Batch, Slot};
pub(crate) use operation::{Operation, PathOperation};

use crate::base::error::Error;
use crate::base::table::{Index, Key, Table};
use crate::driver::SharedDriver;
use crate::source::job::{Jobs, Lane, Submit};
use crate::sync::remote::{Notice, Remote};
use operation::{Opened, Operations, SharedFile};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) type SharedBatch = Rc<RefCell<Batch>>;

pub(crate) struct OpenFile {
    shared: SharedFile,
    /// For its batches.
    told: Rc<RefCell<String>>,
    /// Where its jobs wait their turn. It follows a rename.
    pub lane: Rc<Lane>,
    /// Its latest job.
    pub batch: Option<(Key, SharedBatch)>,
}

impl OpenFile {
    pub fn new(driver: &SharedDriver, jobs: &Jobs, shown: &Path) -> Self {
        let disk = driver.disk();
        let path = disk.absolute(shown);
        let lane = jobs.lane(&path);
        Self { shared: Opened::new(disk, shown, path), told: Rc::default(), lane, batch: None }
    }

    /// Also returns what gives the driver all that the batch has by then.
    pub fn new_batch(&self, remote: Arc<Remote>) -> (SharedBatch, Submit) {
        let batch = Rc::new(RefCell::new(Batch::new(self.told.clone())));
        let shared = batch.clone();
        let file = self.shared.clone();
        let submit: Submit = Box::new(move |driver, wanted, key| {
            let operations = Operations { file, list: mem::take(&mut shared.borrow_mut().operations) };
            // The loop hands out the results. From here, each could wake it and split the next batch.
            let deliver = move |findings| remote.post(Notice::JobEnded(key, findings));
            let submitted = driver.submit_job(wanted, || Ok(operations.run()), deliver);
            submitted.map_err(|error| Error::io("cannot start a job", error))
        });
        (batch, submit)
    }
}

pub(crate) struct Files {
    table: Table<OpenFile>,
    /// By their jobs, until those end.
    batches: BTreeMap<Key, SharedBatch>,
}

impl Files {
    pub fn new() -> Self {
        Self { table: Table::new(), batches: BTreeMap::new() }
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

    pub fn add_batch(&mut self, job: Key, batch: SharedBatch) {
        self.batches.insert(job, batch);
    }

    pub fn take_batch(&mut self, job: Key) -> Option<SharedBatch> {
        self.batches.remove(&job)
    }

    pub fn follow_rename(&mut self, from: &Path, to: &Rc<Lane>) {
        for key in self.table.keys_where(|file| file.lane.path == from) {
            if let Some(file) = self.table.get_mut(key) {
                file.lane = to.clone();
            }
        }
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }
}
