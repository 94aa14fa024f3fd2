//! Futures and producers that handlers run on their loop. Requests and blocking jobs are futures too.
//!
//! A task is woken through its owner's mailbox, so it shares that mailbox's part of a turn.

use crate::base::error::{Error, drop_guarded};
use crate::base::id::{StreamId, TaskId};
use crate::base::table::{Index, Key, Table};
use crate::buffer::MemoryCharge;
use crate::driver::disk::Found;
use crate::mailbox::backpressure::Obstacle;
use crate::mailbox::congestion::Sender;
use crate::mailbox::shared::{MailboxShared, SystemMessage};
use crate::stream::{Drained, Origin, Streams, TaskShare};
use std::any::{Any, type_name};
use std::collections::BTreeSet;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

/// Its output is a message of the owner's type.
pub(crate) type BoxFuture = Pin<Box<dyn Future<Output = Box<dyn Any>>>>;

/// Its items are messages of the owner's type.
type PollNext = Box<dyn FnMut(&mut Context<'_>) -> Poll<Option<Box<dyn Any>>>>;

type ToMessage = Box<dyn FnOnce(Result<Found, Error>) -> Box<dyn Any>>;

pub(crate) enum Work {
    Future(BoxFuture),
    Producer(PollNext),
    /// Its batch ends it with `Tasks::finish`.
    FileOperation(Option<Result<Found, Error>>, Option<ToMessage>),
}

/// What a callback has filled. A task that comes from that callback waits until it has drained.
#[derive(Default)]
struct Backlog {
    queues: Vec<Drained>,
    obstacles: Vec<Obstacle>,
}

impl Backlog {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(drained) = self.queues.last_mut() {
            ready!(Pin::new(drained).poll(cx));
            self.queues.pop();
        }
        while let Some(obstacle) = self.obstacles.last() {
            ready!(obstacle.poll_gone(cx));
            self.obstacles.pop();
        }
        Poll::Ready(())
    }
}

/// What a task has besides its work, and gives back when it ends.
#[derive(Default)]
pub(crate) struct Claims {
    pub purpose: Purpose,
    pub stream: Option<StreamClaim>,
    pub job: Option<Key>,
    /// It is a request or a look-up, which a shutdown waits for.
    pub is_awaited: bool,
    /// That of an `ask`.
    pub timeout: Option<Duration>,
    /// The handler among whose `Requests` it counts.
    pub requester: Option<Key>,
    /// The producer whose item has led to it.
    pub producer: Option<Key>,
    /// That of the message which has started it, if it is a job and the mailbox was congested.
    pub sender: Option<Arc<Sender>>,
    /// A producer has led to it after its stream's `on_close`.
    pub is_after_close: bool,
    /// If it is a job, it runs even though its handler stops.
    pub outlives_owner: bool,
}

/// What a task is, and the type that says most about it.
#[derive(Default, Clone, Copy)]
pub(crate) struct Purpose(pub &'static str, pub &'static str);

/// A task's part in the stream that started it.
pub(crate) struct StreamClaim {
    pub stream: Key,
    pub share: TaskShare,
    /// For the input that started it, of which it probably has a copy.
    pub _memory: MemoryCharge,
}

impl StreamClaim {
    pub fn release(self, streams: &mut Streams) {
        streams.with(self.stream, |conn| conn.end_task(self.share));
    }
}

impl Claims {
    pub fn of<T>(kind: &'static str, _: &T) -> Self {
        Self { purpose: Purpose(kind, type_name::<T>()), ..Self::default() }
    }

    /// Whether it is sure to end, which a plain future or a producer is not.
    pub fn ends(&self) -> bool {
        self.is_awaited || self.job.is_some()
    }

    pub fn origin(&self) -> Option<Origin> {
        self.stream.as_ref().map(|claim| Origin { stream: claim.stream, is_request: claim.share.is_request })
    }
}

pub(crate) enum Output {
    /// The task has ended, with a message unless it is a producer.
    Last(Option<Box<dyn Any>>, Claims),
    /// Follow it with `Tasks::wake`.
    Item(Box<dyn Any>, Option<Origin>),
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
    mailbox: Arc<MailboxShared>,
    /// It is made when the task first waits. Most file operations never do.
    waker: Option<Arc<TaskWaker>>,
    backlog: Option<Box<Backlog>>,
    /// For a producer: how many queues of jobs or file writes its messages have filled.
    holds: u32,
    claims: Claims,
}

impl Task {
    fn waker(&mut self, task: Key) -> &Arc<TaskWaker> {
        let new = || Arc::new(TaskWaker { mailbox: self.mailbox.clone(), task, is_scheduled: AtomicBool::new(false) });
        self.waker.get_or_insert_with(new)
    }

    fn poll(&mut self, key: Key) -> Poll<Option<Box<dyn Any>>> {
        let is_plain = self.backlog.is_none() && matches!(self.work, Work::FileOperation(..));
        let waker = (!is_plain).then(|| {
            let waker = self.waker(key);
            waker.is_scheduled.swap(false, AcqRel);
            Waker::from(waker.clone())
        });
        let cx = &mut Context::from_waker(waker.as_ref().unwrap_or(Waker::noop()));
        if self.holds > 0 {
            return Poll::Pending;
        }
        if let Some(backlog) = &mut self.backlog {
            ready!(backlog.poll(cx));
            self.backlog = None;
        }
        match &mut self.work {
            Work::Future(future) => future.as_mut().poll(cx).map(Some),
            Work::Producer(poll_next) => poll_next(cx),
            Work::FileOperation(None, _) => Poll::Pending,
            Work::FileOperation(found, to_message) => {
                Poll::Ready(found.take().zip(to_message.take()).map(|(found, to_message)| to_message(found)))
            }
        }
    }
}

pub(crate) struct Tasks {
    table: Table<Task>,
    awaited: usize,
    /// Producers that work for no stream, and wait for a backlog.
    held_producers: BTreeSet<Key>,
    /// The tasks that the present callback has started, if that is for a task's result.
    pub follow_ups: Vec<Key>,
    /// The producer whose item the present callback has, or has the result of.
    pub producing: Option<Key>,
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            table: Table::new(),
            awaited: 0,
            held_producers: BTreeSet::new(),
            follow_ups: Vec::new(),
            producing: None,
        }
    }

    /// It does nothing until `wake` or `poll`.
    pub fn add(&mut self, mailbox: Arc<MailboxShared>, work: Work, claims: Claims) -> Key {
        let owner = mailbox.id.0.index();

        self.awaited += usize::from(claims.is_awaited);
        self.table.insert(Some(owner), Task { work, mailbox, waker: None, backlog: None, holds: 0, claims })
    }

    pub fn next_key(&self) -> Key {
        self.table.next_key()
    }

    /// How many a shutdown waits for.
    pub fn awaited(&self) -> usize {
        self.awaited
    }

    /// How many producers may have items that only backpressure keeps back. A shutdown waits for them too.
    pub fn held_producers(&self) -> usize {
        self.held_producers.len()
    }

    /// Whether one of its tasks is ready to go on, or is a job or a request with a serial number from `first` on. An older
    /// one is only stuck.
    pub fn is_busy(&self, owner: Index, first: u64) -> bool {
        self.table.entries_of(Some(owner)).any(|(key, task)| {
            let is_woken = task.waker.as_ref().is_some_and(|waker| waker.is_scheduled.load(Relaxed));
            let is_held = task.backlog.is_some() || task.holds > 0;
            is_woken || is_held || task.claims.ends() && key.serial() >= first
        })
    }

    pub fn wake(&mut self, key: Key) {
        if let Some(task) = self.table.get_mut(key) {
            task.waker(key).wake_by_ref();
        }
    }

    pub fn wake_producers(&mut self, owner: Index) {
        let producers = self.table.entries_of(Some(owner)).filter(|(_, task)| matches!(task.work, Work::Producer(_)));
        for key in Vec::from_iter(producers.map(|(key, _)| key)) {
            self.wake(key);
        }
    }

    pub fn add_holds(&mut self, key: Key, change: i32) {
        if let Some(task) = self.table.get_mut(key) {
            task.holds = task.holds.strict_add_signed(change);
            self.wake(key);
        }
    }

    /// `None` once it has ended.
    pub fn owner(&self, key: Key) -> Option<Key> {
        self.table.get(key).map(|task| task.mailbox.id.0)
    }

    /// The stream that it works for.
    pub fn stream(&self, key: Key) -> Option<Key> {
        Some(self.table.get(key)?.claims.stream.as_ref()?.stream)
    }

    /// Gives a file operation its result, if anyone waits for it.
    pub fn finish(&mut self, key: Key, found: Result<Found, Error>) {
        if let Some(Task { work: Work::FileOperation(result, _), mailbox, .. }) = self.table.get_mut(key) {
            *result = Some(found);
            let _ = mailbox.post(SystemMessage::Task(key));
        }
    }

    /// This runs users' code, which may panic.
    pub fn poll(&mut self, key: Key) -> Option<Output> {
        let task = self.table.get_mut(key)?;
        let polled = task.poll(key);
        if task.backlog.is_none() {
            self.held_producers.remove(&key);
        }
        match polled {
            Poll::Pending => None,
            Poll::Ready(Some(message)) if matches!(task.work, Work::Producer(_)) => {
                Some(Output::Item(message, task.claims.origin()))
            }
            Poll::Ready(last) => Some(Output::Last(last, self.remove(key)?)),
        }
    }

    /// The task is not polled until these have drained.
    pub fn wait_for(&mut self, key: Key, queues: Option<Drained>, obstacles: &[Obstacle]) {
        if (queues.is_some() || !obstacles.is_empty())
            && let Some(task) = self.table.get_mut(key)
        {
            if matches!(task.work, Work::Producer(_)) && task.claims.stream.is_none() {
                self.held_producers.insert(key);
            }
            let backlog = task.backlog.get_or_insert_default();
            backlog.queues.extend(queues);
            backlog.obstacles.extend_from_slice(obstacles);
        }
    }

    pub fn remove(&mut self, key: Key) -> Option<Claims> {
        let Task { work, claims, .. } = self.table.remove(key)?;
        self.awaited -= usize::from(claims.is_awaited);
        self.held_producers.remove(&key);
        drop_guarded(work);
        Some(claims)
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }

    pub fn describe(&self, owner: Index) -> impl Iterator<Item: fmt::Display> {
        self.table.entries_of(Some(owner)).map(|(key, Task { claims, .. })| {
            let Purpose(kind, name) = claims.purpose;
            fmt::from_fn(move |f| {
                write!(f, "{}, {kind} {}", TaskId(key), name.trim_end_matches("::{{closure}}"))?;
                claims.origin().map_or(Ok(()), |origin| write!(f, ", for {}", StreamId(origin.stream)))
            })
        })
    }

    pub fn keys_of(&self, owner: Index) -> impl Iterator<Item = Key> {
        self.table.keys_of(Some(owner))
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        for key in self.table.keys() {
            self.remove(key);
        }
    }
}
