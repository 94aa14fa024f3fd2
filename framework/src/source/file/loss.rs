//! Whether a file's failure is a loss: `run` fails with one that no handler has been told of.

use crate::base::error::Error;
use crate::sync::remote::Remote;
use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

/// It is set once the files' handler has failed and is restarted, which is as a crash.
pub(super) type Excuse = Rc<Cell<bool>>;

/// The file, its batches and their tasks share it, so it decides after the last result has been delivered or dropped.
pub(crate) struct LossCheck {
    failure: OnceCell<Error>,
    /// The latest error that a handler has had of the file.
    told: RefCell<String>,
    excuse: Excuse,
    remote: Arc<Remote>,
}

impl LossCheck {
    pub(super) fn new(excuse: Excuse, remote: Arc<Remote>) -> Rc<Self> {
        Rc::new(Self { failure: OnceCell::new(), told: RefCell::default(), excuse, remote })
    }

    pub(super) fn note_failure(&self, failure: &Error) {
        self.failure.get_or_init(|| failure.clone());
    }

    /// The file may stay open for days, and its handler may never sync it.
    pub(super) fn note_lost_write(&self, failure: &Error, is_reported_soon: bool) {
        if self.failure.set(failure.clone()).is_ok() && !is_reported_soon {
            log::warn!("{failure}, so the file takes no more writes");
        }
    }

    /// Fails once the file is known to have lost a write.
    pub fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    #[cold]
    pub fn note_told(&self, error: &Error) {
        self.told.replace(error.to_string());
    }
}

impl Drop for LossCheck {
    fn drop(&mut self) {
        match self.failure.take().filter(|failure| failure.to_string() != *self.told.get_mut()) {
            Some(failure) if self.excuse.get() => log::error!("{failure}"),
            Some(failure) => self.remote.report_loss(failure),
            None => {}
        }
    }
}
