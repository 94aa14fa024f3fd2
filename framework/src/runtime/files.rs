//! Queueing the operations of open files, with backpressure on whatever the present callback is for.

use super::state::State;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::FileId;
use crate::base::table::{Index, Key};
use crate::source::file::{Audience, Operation};
use crate::source::job::{Action, FileUse, PathUse, Work};

/// From this many waiting bytes on, an operation pauses its source.
const HIGH_MARK: usize = 1024 * 1024;
const QUEUE_LIMIT: usize = 64 * 1024 * 1024;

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
        if operation.changes_file() {
            file.loss_check.check()?;
        }
        let len = operation.len();
        let is_close = matches!(operation, Operation::Close);
        let lanes = file.place.lanes(&self.jobs.lanes);
        let waiting = lanes[0].bytes_waiting().saturating_add(len);
        let takes_it = |&job: &Key| self.jobs.waiting_batch(job).is_some_and(|batch| batch.takes(&operation));
        let open_job = file.job.filter(|&job| self.jobs.is_last(job, lanes)).filter(takes_it);
        // A sync is let through, since that is how a handler waits for room.
        if waiting > if len > 0 { QUEUE_LIMIT } else { 2 * QUEUE_LIMIT }
            && !is_close
            && !self.may_be_paused(waiting - len, len)
        {
            let problem =
                format_args!("with {len} more, over {QUEUE_LIMIT} bytes would be waiting for {}", FileId(key));
            return Err(Error::new(ErrorKind::Overflow, problem));
        }
        let job = open_job.map_or_else(|| self.add_batch(me, key, &operation), Ok)?;
        self.jobs.add_operation(job, operation, audience, self.streams.memory_budget());
        if waiting >= HIGH_MARK && !is_close {
            self.pause_until_end(me, job);
        }
        Ok(())
    }

    /// One large save pauses nothing.
    pub(super) fn add_whole_write(&mut self, me: Key, job: Key, bytes: usize) {
        if self.jobs.bytes() >= QUEUE_LIMIT {
            self.pause_until_end(me, job);
        }
        self.jobs.add_load(job, bytes, self.streams.memory_budget());
    }

    fn pause_until_end(&mut self, me: Key, job: Key) {
        if let Some(source) = self.source_of_work(me).filter(|&source| self.jobs.pauses_for(job, source)) {
            self.pause_source(source);
        }
    }

    /// A thousand streams may each write once before they are paused, and must not fail for that.
    fn may_be_paused(&mut self, earlier: usize, len: usize) -> bool {
        len <= QUEUE_LIMIT && earlier < 4 * QUEUE_LIMIT && self.streams.writer().cause.origin().is_some()
    }

    fn add_batch(&mut self, me: Key, key: Key, operation: &Operation) -> Result<Key, Error> {
        let file = self.files.get_mut(key).ok_or_else(|| Error::gone(FileId(key)))?;
        let batch = Work::Batch(file.new_batch());
        let lanes = file.place.lanes(&self.jobs.lanes).to_vec();
        let file_use = |path_use| FileUse::new(Action::Operations { changes: false }, path_use, lanes);
        let job = match operation {
            // An open has a job of its own, so that an operation on its folder waits for no more.
            Operation::Open(access) => {
                let mut open = file_use(if access.writes() { PathUse::Makes } else { PathUse::Looks });
                open.is_open = true;
                self.add_job(me, Some(open), batch)?
            }
            _ => {
                let job = self.add_unlimited_job(Some(file_use(PathUse::Nothing)), batch)?;
                if let Some(file) = self.files.get_mut(key) {
                    file.job = Some(job);
                }
                job
            }
        };
        // No task owns it, and it is finished whatever becomes of the handler.
        self.jobs.disown(job, true);
        if self.actors.is_running(me) && !self.actors.is_in_foreground(me) {
            self.jobs.move_to_background(job);
        }
        Ok(job)
    }

    pub fn close_file(&mut self, me: Key, file: Key) {
        let _ = self.operate(me, file, Operation::Close, Some(Audience::Host));
        self.files.remove(file);
    }

    /// Closes one of the files of a handler that has stopped. False if it has none.
    pub fn close_one_file_of(&mut self, owner: Index) -> bool {
        self.files.end_owner(owner, self.may_be_restarted(owner));
        let Some(file) = self.files.first_of(owner) else { return false };
        self.close_file(self.actors.key_at(owner), file);
        true
    }
}
