//! How a stream ends: what is known of it so far, and what its owner and the statistics are told.

mod closed;
mod counts;

pub(crate) use closed::level_of;
pub use closed::{CloseReason, Closed};
pub use counts::CloseCounts;

use crate::mailbox::shared::MailboxShared;
use std::mem;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Outcome {
    /// `None` stands for a clean close.
    reason: Option<CloseReason>,
    discarded: usize,
    /// Its output may end in the middle of a reply, so a reset follows it in place of an EOF.
    is_cut_short: bool,
    /// It has lost output that `discarded` cannot count: the rest of a reader or a file, or a writer's last bytes.
    is_unfinished: bool,
    /// Where it goes once it is released.
    destination: Option<Arc<MailboxShared>>,
}

impl Outcome {
    pub fn is_blank(&self) -> bool {
        let is_whole = self.discarded == 0 && !self.is_cut_short && !self.is_unfinished;
        self.reason.is_none() && is_whole && self.destination.is_none()
    }

    pub fn reason(&self) -> Option<&CloseReason> {
        self.reason.as_ref()
    }

    /// The first reason is the cause of any later one.
    pub fn set_reason(&mut self, reason: CloseReason) {
        self.reason.get_or_insert(reason);
    }

    pub fn discarded(&self) -> usize {
        self.discarded
    }

    pub fn count_discarded(&mut self, bytes: usize) {
        self.discarded += bytes;
    }

    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    pub fn set_cut_short(&mut self, is_cut_short: bool) {
        self.is_cut_short = is_cut_short;
    }

    pub fn is_unfinished(&self) -> bool {
        self.is_unfinished
    }

    pub fn note_unfinished(&mut self) {
        self.is_unfinished = true;
    }

    pub fn has_destination(&self) -> bool {
        self.destination.is_some()
    }

    pub fn replace_destination(&mut self, destination: Option<Arc<MailboxShared>>) -> Option<Arc<MailboxShared>> {
        mem::replace(&mut self.destination, destination)
    }

    /// What has not been reported yet.
    pub fn take_report(&mut self) -> Closed {
        Closed {
            reason: self.reason.take().unwrap_or(CloseReason::Finished),
            discarded: mem::take(&mut self.discarded),
        }
    }
}
