//! Without the `record` feature, no message waits to be recorded.

use super::address::SendError;
use super::queue::{MailboxSender, Queue};

impl<M> MailboxSender<M> {
    pub(super) fn report_unrecorded(&self, _: &Queue<M>) {}

    pub(super) fn discard_unrecorded(&self) {}
}

impl<M: 'static> MailboxSender<M> {
    #[inline(always)]
    pub(super) fn send(&self, message: M) -> (Result<(), SendError<M>>, bool) {
        self.push(message)
    }
}
