//! What waits for the task that owns a real connection.

use super::router::{MESSAGE_OVERHEAD, Outgoing, Router, lock};
use maypole::{Error, ErrorKind, Pause};
use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

/// A thousand sources may each publish once before they are paused, so they get this many times the limit.
const OVERRUN: usize = 8;

pub(super) enum Command {
    /// With the number of outages before it.
    Publish(Outgoing, u64),
    /// `take_changes` has something. It goes by this queue, so that later messages find their subscriptions.
    Changes,
    Close,
}

pub(super) enum Change {
    Subscribe { subject: String, is_shared: bool },
    Unsubscribe,
}

pub(super) struct Outbox {
    router: Arc<Router>,
    commands: UnboundedSender<Command>,
    bytes: AtomicUsize,
    limit: usize,
    /// They are woken once half of the limit is free.
    waiting: Mutex<Vec<Waker>>,
    /// Of the sources that have published with over half of the limit in use. They end at a quarter.
    pauses: Mutex<Vec<Pause>>,
    /// By the ids of subscriptions, so that those that come and go in an outage leave nothing. `None` unless a
    /// `Changes` is in the queue.
    changes: Mutex<Option<BTreeMap<u64, Change>>>,
}

pub(super) fn size_of(message: &Outgoing) -> usize {
    message.payload.len() + MESSAGE_OVERHEAD
}

impl Outbox {
    pub fn new(router: Arc<Router>, limit: usize) -> (Arc<Self>, UnboundedReceiver<Command>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        let (bytes, waiting, pauses, changes) = Default::default();
        (Arc::new(Self { router, commands, bytes, limit, waiting, pauses, changes }), receiver)
    }

    pub fn publish(&self, message: Outgoing) -> Result<(), Error> {
        let size = size_of(&message);
        let pause = (self.bytes().saturating_add(size) > self.limit / 2).then(Pause::begin).flatten();
        let limit = if pause.is_some() { self.limit.saturating_mul(OVERRUN) } else { self.limit };
        let add = |bytes| (bytes == 0 || bytes + size <= limit).then_some(bytes + size);
        if self.bytes.fetch_update(SeqCst, SeqCst, add).is_err() {
            let problem = format_args!("the send buffer is full: {limit} bytes may wait for NATS");
            return Err(Error::new(ErrorKind::Overflow, problem));
        }
        // Before the message is queued, so that its release comes later.
        if let Some(pause) = pause {
            lock(&self.pauses).push(pause);
        }
        self.push(Command::Publish(message, self.router.outages()));
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.bytes.load(SeqCst)
    }

    pub fn release(&self, size: usize) {
        let before = self.bytes.fetch_sub(size, SeqCst);
        if (before - size..before).contains(&(self.limit / 2)) {
            let waiting = std::mem::take(&mut *lock(&self.waiting));
            waiting.into_iter().for_each(Waker::wake);
        }
        if before - size <= self.limit / 4 {
            self.end_pauses();
        }
    }

    pub fn end_pauses(&self) {
        let _ended = std::mem::take(&mut *lock(&self.pauses));
    }

    pub fn poll_room(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut waiting = lock(&self.waiting);
        if self.bytes() <= self.limit / 2 {
            return Poll::Ready(());
        }
        if !waiting.iter().any(|waker| waker.will_wake(cx.waker())) {
            waiting.push(cx.waker().clone());
        }
        Poll::Pending
    }

    pub fn change(&self, id: u64, change: Change) {
        let mut changes = lock(&self.changes);
        let changes = changes.get_or_insert_with(|| {
            self.push(Command::Changes);
            BTreeMap::new()
        });
        // A second change undoes the first.
        if changes.remove(&id).is_none() {
            changes.insert(id, change);
        }
    }

    pub fn take_changes(&self) -> BTreeMap<u64, Change> {
        lock(&self.changes).take().unwrap_or_default()
    }

    pub fn push(&self, command: Command) {
        // The task ends only after `Close`.
        let _ = self.commands.send(command);
    }
}
