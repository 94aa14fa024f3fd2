//! Futures and producers that handlers run on their loop. Requests and blocking jobs are futures too.
//!
//! A task is woken through its owner's mailbox, so it shares that mailbox's part of a turn.

use crate::base::error::drop_guarded;
use crate::base::table::{Index, Key, Table};
use crate::mailbox::shared::{MailboxShared, SystemMessage};
use crate::stream::flow::pacing::Drained;
use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::AcqRel};
use std::task::{Context, Poll, Wake, Waker, ready};

/// Its output is a message of the owner's type.
pub(crate) type BoxFuture = Pin<Box<dyn Future<Output = Box<dyn Any>>>>;

/// Its items are messages of the owner's type.
type PollNext = Box<dyn FnMut(&mut Context<'_>) -> Poll<Option<Box<dyn Any>>>>;

pub(crate) enum Work {
    Future(BoxFuture),
    Producer(Box<Producer>),
}

pub(crate) struct Producer {
    poll_next: PollNext,
    /// What the callback for its last message has filled.
    full_queues: Option<Drained>,
    full_mailboxes: Vec<Arc<MailboxShared>>,
}

impl Producer {
    pub fn new(poll_next: PollNext) -> Box<Self> {
        Box::new(Self { poll_next, full_queues: None, full_mailboxes: Vec::new() })
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Box<dyn Any>>> {
        if let Some(drained) = &mut self.full_queues {
            ready!(Pin::new(drained).poll(cx));
            self.full_queues = None;
        }
        if let Some(mailbox) = self.full_mailboxes.last() {
            if mailbox.is_over_high_mark() {
                mailbox.wake_when_low(cx.waker().clone());
            } else {
                self.full_mailboxes.pop();
                cx.waker().wake_by_ref();
            }
            return Poll::Pending;
        }
        (self.poll_next)(cx)
    }
}

/// A message from a task.
pub(crate) enum Output {
    /// The task has ended with it.
    Last(Box<dyn Any>),
    /// Follow it with `Tasks::resume_after`.
    Item(Box<dyn Any>),
}

struct TaskWaker {
    mailbox: Arc<MailboxShared>,
    task: Key,
    /// A system message is under way.
    is_scheduled: AtomicBool,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.mailbox.remote.admits(|| "a future was woken from outside the loop") {
            return;
        }
        if !self.is_scheduled.swap(true, AcqRel) {
            let _ = self.mailbox.post(SystemMessage::Task(self.task));
        }
    }
}

struct Task {
    work: Work,
    waker: Arc<TaskWaker>,
}

pub(crate) struct Tasks(Table<Task>);

impl Tasks {
    pub fn new() -> Self {
        Self(Table::new())
    }

    /// Follow it with `wake` or `poll`.
    pub fn add(&mut self, mailbox: Arc<MailboxShared>, work: Work) -> Key {
        let owner = mailbox.id.0.index();
        let waker = Arc::new(TaskWaker { mailbox, task: self.0.next_key(), is_scheduled: AtomicBool::new(false) });
        self.0.insert(Some(owner), Task { work, waker })
    }

    pub fn wake(&self, key: Key) {
        if let Some(task) = self.0.get(key) {
            task.waker.wake_by_ref();
        }
    }

    /// This runs users' code, which may panic.
    pub fn poll(&mut self, key: Key) -> Option<Output> {
        let Task { work, waker } = self.0.get_mut(key)?;
        waker.is_scheduled.swap(false, AcqRel);
        let waker = Waker::from(waker.clone());
        let cx = &mut Context::from_waker(&waker);
        let last = match work {
            Work::Future(future) => match future.as_mut().poll(cx) {
                Poll::Pending => return None,
                Poll::Ready(message) => Some(message),
            },
            Work::Producer(producer) => match producer.poll(cx) {
                Poll::Pending => return None,
                Poll::Ready(Some(message)) => return Some(Output::Item(message)),
                Poll::Ready(None) => None,
            },
        };
        self.0.remove(key);
        last.map(Output::Last)
    }

    /// Asks a producer for its next message once these have drained.
    pub fn resume_after(&mut self, key: Key, queues: Option<Drained>, mailboxes: Vec<Arc<MailboxShared>>) {
        if let Some(Task { work: Work::Producer(producer), waker }) = self.0.get_mut(key) {
            producer.full_queues = queues;
            producer.full_mailboxes = mailboxes;
            waker.wake_by_ref();
        }
    }

    pub fn cancel(&mut self, key: Key) -> bool {
        self.0.remove(key).map(drop_guarded).is_some()
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.0.fit_owners(extent);
    }

    pub fn keys_of(&self, owner: Index) -> impl Iterator<Item = Key> {
        self.0.keys_of(Some(owner))
    }

    /// Cancels one of the owner's tasks. False if it has none.
    pub fn cancel_one_of(&mut self, owner: Index) -> bool {
        self.0.first_of(Some(owner)).is_some_and(|key| self.cancel(key))
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        for key in self.0.keys() {
            self.cancel(key);
        }
    }
}
