//! The way into a loop from any thread: a channel of notices, and a wake-up that is skipped while the loop is awake.

use crate::table::Key;
use crossbeam_channel::{Receiver, Sender};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};
use std::{fmt, io};

/// Each source has at most one notice under way, which is what bounds the channel.
pub(crate) enum Notice {
    /// This handler's mailbox is no longer empty.
    Mail(Key),
    /// A mailbox that paused this stream has drained.
    Drained(Key),
    /// This listener's connection limit has room again.
    Room(Key),
    /// The name that this stream connects to has been looked up.
    Resolved(Key, io::Result<Vec<SocketAddr>>),
    Shutdown,
}

pub(crate) struct Remote {
    notices: Sender<Notice>,
    asleep: AtomicBool,
    shutdown_requested: AtomicBool,
    waker: Waker,
    thread: ThreadId,
}

impl Remote {
    pub fn post(&self, notice: Notice) {
        if self.notices.send(notice).is_ok() {
            self.wake();
        }
    }

    pub fn wake(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.waker.wake_by_ref();
        }
    }

    /// A waker that posts `notice(key)`.
    pub fn waker(self: &Arc<Self>, notice: fn(Key) -> Notice, key: Key) -> Waker {
        struct Poster(Arc<Remote>, fn(Key) -> Notice, Key);
        impl Wake for Poster {
            fn wake(self: Arc<Self>) {
                self.0.post(self.1(self.2));
            }
        }
        Arc::new(Poster(self.clone(), notice, key)).into()
    }

    pub fn is_on_this_thread(&self) -> bool {
        self.thread == thread::current().id()
    }
}

/// The loop's end of the channel.
pub(crate) struct Inbox {
    pub remote: Arc<Remote>,
    notices: Receiver<Notice>,
}

impl Inbox {
    pub fn new(waker: Waker) -> Self {
        let (sender, notices) = crossbeam_channel::unbounded();
        let (asleep, shutdown_requested) = Default::default();
        let remote = Remote { notices: sender, asleep, shutdown_requested, waker, thread: thread::current().id() };
        Self { remote: Arc::new(remote), notices }
    }

    /// Asks to be woken by the next notice. False if one is already here, so that sleeping would miss it.
    pub fn may_sleep(&self) -> bool {
        self.remote.asleep.store(true, SeqCst);
        self.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.notices.is_empty()
    }

    pub fn wake_up(&self) {
        // Seeing this late costs a sender one needless wake-up, no more.
        self.remote.asleep.store(false, std::sync::atomic::Ordering::Relaxed);
    }

    pub fn next(&self) -> Option<Notice> {
        // Cheaper than a failed `try_recv`, which has a fence.
        if self.notices.is_empty() { None } else { self.notices.try_recv().ok() }
    }
}

/// Asks a loop to shut down, from any thread. Made by [`EventLoop::shutdown_handle`](crate::EventLoop::shutdown_handle).
#[derive(Clone)]
pub struct ShutdownHandle(pub(crate) Arc<Remote>);

impl ShutdownHandle {
    /// Does what [`Scope::shutdown`](crate::Scope::shutdown) does. The request holds even if the loop has not run yet.
    pub fn shutdown(&self) {
        if !self.0.shutdown_requested.swap(true, SeqCst) {
            self.0.post(Notice::Shutdown);
        }
    }
}

impl fmt::Debug for ShutdownHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShutdownHandle").finish_non_exhaustive()
    }
}
