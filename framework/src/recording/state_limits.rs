//! How much a loop's handlers may save, so that their checkpoints leave room for their callbacks.

use super::recorder::SEGMENTS;
use crate::base::error::Error;
use crate::driver::replay::writer::Writer;
use crate::driver::replay::{MOST_KEPT, RecordOptions};
use std::cell::Cell;
use std::sync::Arc;

/// A state of this size takes no more than a callback does, so it never waits for the disk.
const SMALL: usize = 256;

pub(crate) struct StateLimits {
    for_one: u64,
    /// For the states that are saved again after a checkpoint.
    for_all: u64,
    /// Since the latest checkpoint.
    saved_again: Cell<u64>,
    buffer: usize,
    writer: Arc<Writer>,
}

impl StateLimits {
    pub(super) fn new(options: &RecordOptions, loops: usize, writer: Arc<Writer>) -> Self {
        let segment = options.size_limit / SEGMENTS;
        let for_one = segment.min(options.buffer as u64 / 2).min(MOST_KEPT as u64);
        // One part is left for the callbacks of that file, and one for older files.
        let for_all = (2 * for_one).max((SEGMENTS - 2) * segment / loops as u64);
        Self { for_one, for_all, saved_again: Cell::new(0), buffer: options.buffer, writer }
    }

    pub(super) fn begin_checkpoint(&self) {
        self.saved_again.set(0);
    }

    /// Returns by how much the next checkpoint is put off. A large state would otherwise call for it at once.
    pub(super) fn count_repeat(&self, len: usize) -> u64 {
        let room = |sum: u64| sum.saturating_mul(2).min(self.for_all);
        let before = self.saved_again.get();
        self.saved_again.set(before + len as u64);
        room(self.saved_again.get()) - room(before)
    }

    pub fn check(&self, len: usize, is_repeat: bool) -> Result<(), Error> {
        let Self { for_one, for_all, .. } = *self;
        if len as u64 > for_one {
            Err(Error::invalid(format_args!("its state has {len} bytes, and the recording's limits allow {for_one}")))
        } else if is_repeat && len > SMALL && self.saved_again.get() + len as u64 > for_all {
            Err(Error::invalid(format_args!(
                "the recording's size limit allows {for_all} bytes for all states of its loop"
            )))
        } else {
            Ok(())
        }
    }

    /// Whether the state would nearly fill the write buffer. A full one stops the recording of all handlers.
    pub fn must_wait(&self, len: usize) -> bool {
        len > SMALL && self.writer.waiting() + len > self.buffer / 16 * 15
    }

    /// Whether the write buffer has room for any state.
    pub fn has_caught_up(&self) -> bool {
        self.writer.waiting() <= self.buffer / 4
    }
}
