//! Queueing the operations of open files, with backpressure on whatever the present callback is for.

use super::state::State;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::FileId;
use crate::base::table::{Index, Key};
use crate::source::file::{Audience, Operation, SharedBatch};
use crate::source::job::{Action, FileUse};

/// From this many waiting bytes on, an operation pauses its source.
const HIGH_MARK: usize = 1024 * 1024;
const QUEUE_LIMIT: usize = 64 * 1024 * 1024;
/// What an operation counts as, beyond its bytes.
const OVERHEAD: usize = 128;

impl State {
    /// A close always succeeds, unless the file is gone.
    pub fn operate(
        &mut self,
        me: Key,
        key: Key,
        operation: Operation,
        audience: Option<Audience>,
    ) -> Result<(), Error> {
        let file = self.files.get_mut(key).ok_or_else(|| Error::gone(FileId(key)))?;
        let len = match &operation {
            Operation::Read { len, .. } => *len,
            Operation::Write { data, .. } => data.len(),
            _ => 0,
        };
        let is_close = matches!(operation, Operation::Close);
        let waiting = file.lane.bytes_waiting().saturating_add(len);
        // A sync is let through, since that is how a handler waits for room.
        if waiting > if len > 0 { QUEUE_LIMIT } else { 2 * QUEUE_LIMIT }
            && !is_close
            && !self.may_be_paused(waiting - len, len)
        {
            let problem = format_args!("over {QUEUE_LIMIT} bytes would be waiting for {}", FileId(key));
            return Err(Error::new(ErrorKind::Overflow, problem));
        }
        let (job, batch) = self.batch_for(me, key, &operation)?;
        self.jobs.add_load(job, len + OVERHEAD, operation.changes_file(), self.streams.memory_budget());
        batch.borrow_mut().add(operation, audience, len + OVERHEAD);
        if let Some(source) = self.source_of_work(me).filter(|_| waiting >= HIGH_MARK && !is_close)
            && self.jobs.pauses_for(job, source)
        {
            self.pause_source(source);
        }
        Ok(())
    }

    /// A thousand streams may each write once before they are paused, and must not fail for that.
    fn may_be_paused(&mut self, earlier: usize, len: usize) -> bool {
        len <= QUEUE_LIMIT && earlier < 4 * QUEUE_LIMIT && self.streams.writer().cause.origin().is_some()
    }

    fn batch_for(&mut self, me: Key, key: Key, operation: &Operation) -> Result<(Key, SharedBatch), Error> {
        let file = self.files.get_mut(key).ok_or_else(|| Error::gone(FileId(key)))?;
        if let Some((job, batch)) = &file.batch
            && self.jobs.is_last_waiting(*job, &file.lane)
            && batch.borrow().takes(operation)
        {
            return Ok((*job, batch.clone()));
        }
        let (batch, submit) = file.new_batch(self.inbox.remote.clone());
        let mut lanes = vec![file.lane.clone()];
        // An open may add a name to the folder.
        if matches!(operation, Operation::Open(access) if access.writes()) {
            lanes.extend(file.lane.path.parent().map(|folder| self.jobs.lane(folder)));
        }
        let file_use = Some(FileUse { action: Action::Operations { changes: false }, lanes });
        let job = match operation {
            Operation::Open(_) => self.add_job(me, file_use, submit)?,
            _ => self.add_unlimited_job(file_use, submit)?,
        };
        // No task owns it, and it is finished whatever becomes of the handler.
        self.jobs.disown(job, true);
        self.files.add_batch(job, batch.clone());
        if let Some(file) = self.files.get_mut(key) {
            // An open has a job of its own, so that the folder does not wait for the file's operations.
            file.batch = Some((job, batch.clone())).filter(|_| !matches!(operation, Operation::Open(_)));
        }
        Ok((job, batch))
    }

    /// Returns the job that closes it.
    pub fn close_file(&mut self, me: Key, file: Key) -> Option<Key> {
        let _ = self.operate(me, file, Operation::Close, Some(Audience::Host));
        self.files.remove(file)?.batch.map(|(job, _)| job)
    }

    /// Closes one of the files of a handler that has stopped. False if it has none.
    pub fn close_one_file_of(&mut self, owner: Index) -> bool {
        let Some(file) = self.files.first_of(owner) else { return false };
        if let Some(job) = self.close_file(self.actors.key_at(owner), file).filter(|_| self.may_be_restarted(owner)) {
            self.jobs.excuse(job);
        }
        true
    }
}
