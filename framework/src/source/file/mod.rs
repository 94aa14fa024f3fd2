//! Handlers' open files. The operations that a file gets until its next job can start go into that one job.

mod operation;

pub(crate) use operation::{Operation, PathOperation};

use crate::base::error::{Error, run_guarded};
use crate::base::lock::lock;
use crate::base::table::{Index, Key, Table};
use crate::driver::SharedDriver;
use crate::driver::disk::{Findings, Found};
use crate::source::job::Submit;
use crate::sync::remote::{Notice, Remote};
use crate::sync::reply::Reply;
use operation::{Opened, Operations, SharedFile};
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

/// A job takes no more operations once it has this many bytes to read or write.
const FULL_BATCH: usize = 1024 * 1024;

/// Who is told of an operation's result.
enum Audience {
    Nobody,
    Task(Reply<Found>),
    /// `run`, of a failure that no task has had.
    Host,
}

#[derive(Default)]
pub(crate) struct Batch {
    operations: Vec<Operation>,
    audiences: Vec<Audience>,
    bytes: usize,
}

impl Batch {
    pub fn takes(&self, operation: &Operation) -> bool {
        // A read would wait for the disk to sync.
        let is_read = |operation: &Operation| matches!(operation, Operation::Read { .. });
        self.bytes < FULL_BATCH && (is_read(operation) || !self.operations.last().is_some_and(is_read))
    }

    pub fn add(&mut self, operation: Operation, reply: Option<Reply<Found>>, bytes: usize) {
        self.bytes += bytes;
        if let (Some(Operation::Write { offset: None, data: earlier }), Operation::Write { offset: None, data }) =
            (self.operations.last_mut(), &operation)
        {
            return earlier.extend_from_slice(data);
        }
        self.audiences.push(match reply {
            Some(reply) => Audience::Task(reply),
            None if matches!(operation, Operation::Close) => Audience::Host,
            None => Audience::Nobody,
        });
        self.operations.push(operation);
    }
}

pub(crate) struct OpenFile {
    shared: SharedFile,
    /// The latest error that a task has had of it.
    told: Arc<Mutex<String>>,
    /// What its jobs wait their turn by. It follows a rename.
    pub path: PathBuf,
    /// Its latest job.
    pub batch: Option<(Key, Rc<RefCell<Batch>>)>,
}

impl OpenFile {
    pub fn new(driver: &SharedDriver, shown: &Path) -> Self {
        let disk = driver.disk();
        let path = disk.absolute(shown);
        Self { shared: Opened::new(disk, shown, path.clone()), told: Arc::default(), path, batch: None }
    }

    /// What gives the driver all that `batch` has by then.
    pub fn submitter(&self, batch: Rc<RefCell<Batch>>, remote: Arc<Remote>) -> Submit {
        let file = self.shared.clone();
        let told = self.told.clone();
        Box::new(move |driver, wanted, key| {
            let Batch { operations, audiences, .. } = batch.take();
            let operations = Operations { file, list: operations };
            // The loop hands out the results. From here, each could wake it and split the next batch.
            let deliver = move |findings: Result<Findings, Error>| {
                let tell = Box::new(move || tell(audiences, findings, &mut lock(&told)));
                remote.post(Notice::JobEnded(key, tell));
            };
            let submitted = driver.submit_job(wanted, || Ok(operations.run()), deliver);
            submitted.map_err(|error| Error::io("cannot start a job", error))
        })
    }
}

/// Returns a failure that no handler gets.
fn tell(audiences: Vec<Audience>, findings: Result<Findings, Error>, told: &mut String) -> Option<Error> {
    let mut loss = None;
    for (audience, found) in audiences.into_iter().zip(findings.unwrap_or_default()) {
        match audience {
            Audience::Task(reply) => {
                if let Some(error) = found.as_ref().err().filter(|_| reply.is_wanted()) {
                    *told = error.to_string();
                }
                run_guarded(|| reply.finish(found));
            }
            Audience::Host => loss = found.err().filter(|failure| failure.to_string() != *told),
            Audience::Nobody => {}
        }
    }
    loss
}

pub(crate) struct Files(Table<OpenFile>);

impl Files {
    pub fn new() -> Self {
        Self(Table::new())
    }

    pub fn insert(&mut self, owner: Index, file: OpenFile) -> Key {
        self.0.insert(Some(owner), file)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut OpenFile> {
        self.0.get_mut(key)
    }

    pub fn remove(&mut self, key: Key) -> Option<OpenFile> {
        self.0.remove(key)
    }

    pub fn first_of(&self, owner: Index) -> Option<Key> {
        self.0.first_of(Some(owner))
    }

    pub fn follow_rename(&mut self, from: &Path, to: &Path) {
        for key in self.0.keys_where(|file| file.path == from) {
            if let Some(file) = self.0.get_mut(key) {
                file.path = to.into();
            }
        }
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.0.fit_owners(extent);
    }
}
