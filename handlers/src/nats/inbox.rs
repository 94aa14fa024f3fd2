//! What waits for the handler of one subscription.

use super::patience::{Backlog, Patience};
use super::router::{CONNECTION_LOST, Incoming, MESSAGE_OVERHEAD, lock};
use maypole::{Error, ErrorKind, MemoryCharge};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

/// The capacity that an empty queue keeps.
const IDLE_CAPACITY: usize = 64;

/// Questions wait while those that have no answer yet take this many times the limit.
const UNANSWERED_LIMITS: usize = 8;

pub(super) type Item = Result<Incoming, Error>;

enum Entry {
    Message(Incoming),
    /// All that went wrong between two messages, so that errors cannot fill the queue.
    Errors {
        first: Option<Error>,
        others: usize,
        refused: usize,
    },
}

impl Entry {
    fn patience(&self) -> Option<Patience> {
        if let Self::Message(message) = self { message.patience } else { None }
    }

    fn into_message(self) -> Option<Incoming> {
        if let Self::Message(message) = self { Some(message) } else { None }
    }
}

pub(super) struct Inbox {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// The payloads of the questions whose `Reply` the handler has. It probably has those too.
    unanswered: usize,
    charge: MemoryCharge,
    waker: Option<Waker>,
    backlog: Backlog,
    is_closed: bool,
}

fn size_of(message: &Incoming) -> usize {
    message.payload.len() + message.reply_to.as_deref().map_or(0, str::len) + MESSAGE_OVERHEAD
}

impl State {
    fn set_bytes(&mut self, bytes: usize) {
        self.bytes = bytes;
        self.charge.resize(bytes + self.unanswered);
    }

    fn pop_late(&mut self, now: Instant) -> Option<Incoming> {
        let oldest = self.entries.front()?.patience()?;
        let is_late = self.backlog.skips(oldest, now);
        let message = self.entries.pop_front_if(|_| is_late)?.into_message()?;
        self.set_bytes(self.bytes - size_of(&message));
        Some(message)
    }

    /// `None` stands for a message that was refused.
    fn add_error(&mut self, error: Option<Error>) {
        if !matches!(self.entries.back(), Some(Entry::Errors { .. })) {
            self.entries.push_back(Entry::Errors { first: None, others: 0, refused: 0 });
        }
        if let Some(Entry::Errors { first, others, refused }) = self.entries.back_mut() {
            match error {
                None => *refused += 1,
                Some(error) => {
                    *others += usize::from(first.is_some());
                    // A server's complaint often comes just before it hangs up, which matters more.
                    if first.is_none() || error.kind() == CONNECTION_LOST {
                        *first = Some(error);
                    }
                }
            }
        }
    }
}

impl Inbox {
    pub fn new(limit: usize, charge: MemoryCharge) -> Self {
        Self { limit, state: Mutex::new(State { charge, ..State::default() }) }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
        result
    }

    /// Gives back a message that does not fit.
    pub fn push(&self, message: Incoming) -> Result<(), Incoming> {
        self.change(|state| {
            let bytes = state.bytes + size_of(&message);
            if state.is_closed || state.bytes > 0 && bytes > self.limit {
                state.add_error(None);
                return Err(message);
            }
            state.set_bytes(bytes);
            state.backlog.on_arrival(message.patience);
            state.entries.push_back(Entry::Message(message));
            Ok(())
        })
    }

    pub fn report(&self, error: Error) {
        self.change(|state| if state.is_closed { log::warn!("NATS: {error}") } else { state.add_error(Some(error)) });
    }

    pub fn add_unanswered(self: &Arc<Self>, len: usize) -> Unanswered {
        let state = &mut *lock(&self.state);
        state.unanswered += len;
        state.set_bytes(state.bytes);
        Unanswered { inbox: self.clone(), len }
    }

    fn has_many_unanswered(&self, state: &State) -> bool {
        state.unanswered > self.limit.saturating_mul(UNANSWERED_LIMITS)
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.state).entries.is_empty()
    }

    /// Takes the asks at the front that the handler is not to get.
    pub fn take_late(&self, now: Instant) -> Vec<Incoming> {
        let mut state = lock(&self.state);
        std::iter::from_fn(|| state.pop_late(now)).collect()
    }

    /// With `must_wait` it gives only errors.
    pub fn poll_next(&self, cx: &mut Context<'_>, must_wait: bool) -> Poll<Item> {
        let mut state = lock(&self.state);
        let must_wait = must_wait || self.has_many_unanswered(&state);
        match state.entries.pop_front_if(|entry| !must_wait || matches!(entry, Entry::Errors { .. })) {
            None => {
                if state.entries.is_empty() {
                    state.entries.shrink_to(IDLE_CAPACITY);
                    state.backlog = Backlog::default();
                }
                state.waker = Some(cx.waker().clone());
                Poll::Pending
            }
            Some(Entry::Message(message)) => {
                state.backlog.on_delivery();
                let bytes = state.bytes - size_of(&message);
                state.set_bytes(bytes);
                Poll::Ready(Ok(message))
            }
            Some(Entry::Errors { first: Some(first), others, refused }) => {
                if refused > 0 {
                    state.entries.push_front(Entry::Errors { first: None, others: 0, refused });
                }
                let summed = |first: Error| Error::new(first.kind(), format_args!("{first}, and {others} more errors"));
                Poll::Ready(Err(if others == 0 { first } else { summed(first) }))
            }
            Some(Entry::Errors { first: None, refused, .. }) => {
                let problem = format_args!("{refused} messages did not fit in the buffer of {} bytes", self.limit);
                Poll::Ready(Err(Error::new(ErrorKind::Overflow, problem)))
            }
        }
    }

    /// Returns the messages that the handler never got.
    pub fn close(&self) -> Vec<Incoming> {
        let state = std::mem::replace(&mut *lock(&self.state), State { is_closed: true, ..State::default() });
        state.entries.into_iter().filter_map(Entry::into_message).collect()
    }
}

/// Counts a question until it is dropped.
pub(super) struct Unanswered {
    inbox: Arc<Inbox>,
    len: usize,
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        let mut state = lock(&self.inbox.state);
        let waker = if self.inbox.has_many_unanswered(&state) { state.waker.take() } else { None };
        // A close has forgotten it.
        state.unanswered = state.unanswered.saturating_sub(self.len);
        let bytes = state.bytes;
        state.set_bytes(bytes);
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}
