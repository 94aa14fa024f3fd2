//! Messages that come to a recorded loop from outside. They wait apart until its next wait, where they are recorded.
//! And those that a recorded handler sends.

use super::address::{Address, SendError};
use super::queue::{Mailbox, MailboxSender, Queue};
use super::shared::MailboxShared;
use crate::base::error::{Error, ErrorKind, drop_guarded};
use crate::base::id::HandlerId;
use crate::base::threading::lock;
use crate::driver::replay::{Encoding, Inlet, Journal, Op, Outside};
use crate::recording::sends::{self, Sends};
use crate::sync::remote::Inbox;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::any::type_name;
use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

/// The messages that wait to be recorded.
pub(super) struct FromOutside<M> {
    messages: VecDeque<M>,
    bytes: usize,
}

impl<M> FromOutside<M> {
    pub fn new() -> Self {
        Self { messages: VecDeque::new(), bytes: 0 }
    }

    fn take(&mut self) -> VecDeque<M> {
        mem::replace(self, Self::new()).messages
    }
}

/// The messages' encoding, if they have one and the loop is recorded or replayed.
pub(super) struct Codec<M>(Option<Encoding<M>>);

impl<M: 'static> Codec<M> {
    pub fn of(journal: Option<&Journal>) -> Self {
        Self(journal.and_then(|journal| journal.encodings.get()))
    }
}

impl<M: 'static> MailboxSender<M> {
    pub(super) fn open_inlet(self: &Arc<Self>, journal: &Journal) {
        if self.codec.0.is_some() {
            journal.add_inlet(self.shared.id.0.serial(), Arc::downgrade(self) as _);
        }
    }

    /// Also returns whether the mailbox is above its high mark.
    #[inline(always)]
    pub(super) fn send(&self, message: M) -> (Result<(), SendError<M>>, bool) {
        if sends::current() == Sends::Unwatched { self.push(message) } else { self.send_watched(message) }
    }

    #[cold]
    fn send_watched(&self, message: M) -> (Result<(), SendError<M>>, bool) {
        if sends::current() == Sends::Replayed {
            let refuse = |was_full| if was_full { SendError::Full } else { SendError::Gone };
            return (sends::replay().map_or(Ok(()), |was_full| Err(refuse(was_full)(message))), false);
        }
        let outcome = self.push(message);
        sends::record(outcome.0.as_ref().err().map(|error| matches!(error, SendError::Full(_))));
        outcome
    }

    /// Gives the message back if it is to be sent as any other.
    #[cold]
    pub(super) fn push_from_outside(
        &self,
        outside: &Outside,
        message: M,
    ) -> Result<(Result<(), SendError<M>>, bool), M> {
        if self.codec.0.is_none() && !outside.is_replay() {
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
        let waiting = self.shared.depth() + queue.from_outside.messages.len() as u64;
        let bytes = queue.from_outside.bytes.saturating_add(size);
        let is_high = waiting >= self.high_mark || sizes.is_some_and(|sizes| sizes.is_high(bytes));
        // Only `admit` clears that, and it is on its way only once a message waits.
        let is_first = queue.from_outside.messages.is_empty();
        let is_over_budget = !is_first && sizes.is_some_and(|sizes| sizes.passes_ceiling(bytes));
        let is_full = waiting >= self.limit || is_over_budget || sizes.is_some_and(|sizes| sizes.is_full(size));
        if is_high && !(is_full && is_first) {
            self.shared.set_full_for_outside(true);
        }
        if is_full {
            return Ok((Err(SendError::Full(message)), true));
        }
        queue.from_outside.messages.push_back(message);
        queue.from_outside.bytes = bytes;
        // Under the lock, so that nothing that a later sender does next can overtake its message.
        if is_first {
            let handler = self.shared.id.0.serial();
            outside.post(move |journal| journal.inlet(handler).into_iter().for_each(|inlet| inlet.admit(journal)));
        }
        Ok((Ok(()), is_high || self.shared.is_over_high_mark()))
    }

    fn encoding(&self) -> Encoding<M> {
        self.codec.0.expect("only a mailbox with an encoding is an inlet")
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
        let count = queue.from_outside.messages.len();
        if count > 0 {
            let problem = format_args!("{} stopped before {count} of its messages could be recorded", self.shared.id);
            self.shared.remote.report_loss(Error::new(ErrorKind::Gone, problem));
        }
    }

    pub(super) fn discard_unrecorded(&self) {
        let unrecorded = lock(&self.queue).from_outside.take();
        unrecorded.into_iter().for_each(drop_guarded);
    }
}

impl<M: 'static> Inlet for MailboxSender<M> {
    fn admit(&self, journal: &Journal) {
        let messages: VecDeque<M> = {
            let mut queue = lock(&self.queue);
            self.shared.set_full_for_outside(false);
            queue.from_outside.take()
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

impl<M: 'static> Address<M> {
    /// One of no loop. A replayed handler's sends to it fare as they did.
    pub(crate) fn unlisted(id: HandlerId) -> Self {
        thread_local! {
            static NOWHERE: Inbox = Inbox::new(Waker::noop().clone(), false);
        }
        let mailbox = NOWHERE.with(|inbox| {
            Mailbox::new(MailboxShared::new(id, inbox.remote.clone()), 1, None, inbox.local_wakeups.clone(), None)
        });
        Self(mailbox.sender().clone())
    }
}

/// With the feature `record`, for a checkpoint or a recorded message. An address that is read reaches nothing.
impl<M> Serialize for Address<M> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.id().serialize(serializer)
    }
}

impl<'de, M: 'static> Deserialize<'de> for Address<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        HandlerId::deserialize(deserializer).map(Self::unlisted)
    }
}
