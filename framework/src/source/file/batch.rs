//! The operations that a file gets until its next job can start, and who waits for their results.

use super::loss::LossCheck;
use super::operation::{Operation, Operations, SharedFile};
use crate::base::error::Error;
use crate::base::table::Key;
use crate::driver::disk::{Findings, Found};
use crate::driver::{SharedDriver, Wanted};
use crate::sync::remote::{Notice, Remote};
use std::iter::repeat_n;
use std::mem;
use std::rc::Rc;
use std::sync::{Arc, Weak};

/// It takes no more operations once it has this many bytes to read or write.
const FULL: usize = 1024 * 1024;
/// What an operation counts as, beyond its bytes.
const OVERHEAD: usize = 128;

/// Who is told of an operation's result.
pub(crate) enum Audience {
    Task(Key),
    /// `run`, of a failure that no task has had.
    Host,
}

pub(crate) struct Batch {
    file: SharedFile,
    operations: Vec<Operation>,
    /// For each operation, how many of `audiences` get its result.
    counts: Vec<usize>,
    audiences: Vec<Audience>,
    bytes: usize,
    /// Once it is submitted, the place of its last operation that changes the file.
    last_change: Option<usize>,
    loss_check: Rc<LossCheck>,
}

impl Batch {
    pub(super) fn new(file: SharedFile, loss_check: Rc<LossCheck>) -> Self {
        let (operations, counts, audiences) = Default::default();
        Self { file, operations, counts, audiences, bytes: 0, last_change: None, loss_check }
    }

    pub fn takes(&self, operation: &Operation) -> bool {
        // A read would wait for the disk to sync.
        let is_read = |operation: &Operation| matches!(operation, Operation::Read { .. });
        self.bytes < FULL && (is_read(operation) || !self.operations.last().is_some_and(is_read))
    }

    /// Returns how many bytes it counts as.
    pub fn add(&mut self, operation: Operation, audience: Option<Audience>) -> usize {
        let bytes = operation.len() + OVERHEAD;
        self.bytes += bytes;
        let earlier = if matches!(operation, Operation::Sync) { self.take_last_sync() } else { 0 };
        self.push(operation, earlier + usize::from(audience.is_some()));
        self.audiences.extend(audience);
        bytes
    }

    /// A sync with only appends after it gives way to the next. Returns how many wait for it.
    fn take_last_sync(&mut self) -> usize {
        let append = self.pop_if(Operation::is_append);
        let sync = self.pop_if(|operation| matches!(operation, Operation::Sync));
        if let Some((append, count)) = append {
            self.push(append, count);
        }
        sync.map_or(0, |(_, count)| count)
    }

    fn pop_if(&mut self, test: impl FnOnce(&Operation) -> bool) -> Option<(Operation, usize)> {
        Some((self.operations.pop_if(|last| test(last))?, self.counts.pop()?))
    }

    fn push(&mut self, operation: Operation, count: usize) {
        if let (Some(Operation::Write { offset: None, data: earlier }), Operation::Write { offset: None, data }) =
            (self.operations.last_mut(), &operation)
        {
            return earlier.extend_from_slice(data);
        }
        self.operations.push(operation);
        self.counts.push(count);
    }

    pub fn submit(
        &mut self,
        driver: &SharedDriver,
        remote: Arc<Remote>,
        wanted: Weak<Wanted>,
        job: Key,
    ) -> Result<(), Error> {
        self.last_change = self.operations.iter().rposition(Operation::changes_file);
        let operations = Operations { file: self.file.clone(), list: mem::take(&mut self.operations) };
        // The loop hands out the results. From the job's thread, each could wake it and split the next batch.
        let deliver = move |outcome| remote.post(Notice::JobEnded { job, outcome, may_overtake: true });
        let submitted = driver.submit_job(wanted, || Ok(operations.run()), deliver);
        submitted.map_err(|error| Error::io("cannot start a job", error))
    }

    /// Hands out the results of its job.
    pub fn tell(self, outcome: Result<Findings, Error>, mut finish: impl FnMut(Key, Result<Found, Error>)) {
        let findings = outcome.unwrap_or_else(|error| {
            self.loss_check.note_failure(&error);
            vec![Err(error); self.counts.len()]
        });
        if let Some(Err(failure)) = self.last_change.and_then(|place| findings.get(place)) {
            self.loss_check.note_lost_write(failure, !self.audiences.is_empty());
        }
        let results = findings.into_iter().zip(self.counts).flat_map(|(found, count)| repeat_n(found, count));
        for (audience, found) in self.audiences.into_iter().zip(results) {
            match (audience, found) {
                (Audience::Task(task), found) => finish(task, found),
                (Audience::Host, Err(failure)) => self.loss_check.note_failure(&failure),
                (Audience::Host, Ok(_)) => {}
            }
        }
    }
}
