//! Messages that come to a recorded loop from outside. They wait apart until its next wait, where they are recorded.

use super::address::SendError;
use super::queue::{MailboxSender, Queue};
use crate::base::error::{Error, ErrorKind, drop_guarded};
use crate::base::threading::lock;
use crate::driver::replay::{Encoding, Inlet, Journal, Op, Outside};
use std::any::type_name;
use std::collections::VecDeque;
use std::mem;

impl<M: 'static> MailboxSender<M> {
    /// Gives the message back if it is to be sent as any other.
    #[cold]
    pub(super) fn push_from_outside(
        &self,
        outside: &Outside,
        message: M,
    ) -> Result<(Result<(), SendError<M>>, bool), M> {
        if self.encoding.is_none() && !outside.is_replay() {
            outside.stop(&format_args!("a message from outside the loop, a {}, has no encoding", type_name::<M>()));
            return Err(message);
        }
        let sizes = self.sizes.as_deref();
        let size = sizes.map_or(0, |sizes| sizes.measure(&message));
        let mut queue = lock(&self.queue);
        if queue.is_closed || !self.shared.admits_caller() {
            return Ok((Err(SendError::Gone(message)), false));
        }
        // The recording has the messages.
        if outside.is_replay() {
            drop(queue);
            return Ok((Ok(()), false));
        }
        let waiting = self.shared.depth() + queue.from_outside.len() as u64;
        let bytes = queue.bytes_from_outside.saturating_add(size);
        let is_high = waiting >= self.high_mark || sizes.is_some_and(|sizes| sizes.is_high(bytes));
        // Only `admit` clears that, and it is on its way only once a message waits.
        let is_first = queue.from_outside.is_empty();
        let is_over_budget = !is_first && sizes.is_some_and(|sizes| sizes.passes_ceiling(bytes));
        let is_full = waiting >= self.limit || is_over_budget || sizes.is_some_and(|sizes| sizes.is_full(size));
        if is_high && !(is_full && is_first) {
            self.shared.set_full_for_outside(true);
        }
        if is_full {
            return Ok((Err(SendError::Full(message)), true));
        }
        queue.from_outside.push_back(message);
        queue.bytes_from_outside = bytes;
        // Under the lock, so that nothing that a later sender does next can overtake its message.
        if is_first {
            let handler = self.shared.id.0.serial();
            outside.post(move |journal| journal.inlet(handler).into_iter().for_each(|inlet| inlet.admit(journal)));
        }
        Ok((Ok(()), is_high || self.shared.is_over_high_mark()))
    }

    fn encoding(&self) -> Encoding<M> {
        self.encoding.expect("only a mailbox with an encoding is an inlet")
    }

    /// Its sender has been told that it was sent.
    fn push_admitted(&self, message: M) {
        if let (Err(closed), _) = self.push_under_lock(message, false) {
            drop_guarded(closed);
        }
    }
}

impl<M> MailboxSender<M> {
    /// The handler stops before the wait that would have admitted its messages from outside.
    pub(super) fn report_unrecorded(&self, queue: &Queue<M>) {
        let count = queue.from_outside.len();
        if count > 0 {
            let problem = format_args!("{} stopped before {count} of its messages could be recorded", self.shared.id);
            self.shared.remote.report_loss(Error::new(ErrorKind::Gone, problem));
        }
    }

    pub(super) fn discard_unrecorded(&self) {
        let unrecorded = mem::take(&mut lock(&self.queue).from_outside);
        unrecorded.into_iter().for_each(drop_guarded);
    }
}

impl<M: 'static> Inlet for MailboxSender<M> {
    fn admit(&self, journal: &Journal) {
        let messages: VecDeque<M> = {
            let mut queue = lock(&self.queue);
            self.shared.set_full_for_outside(false);
            queue.bytes_from_outside = 0;
            mem::take(&mut queue.from_outside)
        };
        for message in messages {
            match self.encoding().to_bytes(&message) {
                Ok(bytes) => journal.put(Op::Message, self.shared.id.0.serial(), &(), &bytes),
                Err(error) => journal.stop(error),
            }
            self.push_admitted(message);
        }
        if !self.shared.is_over_high_mark() {
            self.shared.wake_waiters();
        }
    }

    fn replay(&self, encoded: &[u8]) -> Result<(), Error> {
        self.encoding().to_value(encoded).map(|message| self.push_admitted(message))
    }
}
