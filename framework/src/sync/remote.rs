//! The way into a loop from any thread: a channel of notices, and a wake-up that is skipped while the loop is awake.

use super::lull::Lull;
use super::reply::Reply;
use crate::base::error::Error;
use crate::base::id::HandlerId;
use crate::base::table::{Key, fit_queue};
use crate::base::threading::{AtomicBool, AtomicU8, Mutex, ThreadId, lock, this_thread};
use crate::driver::Chunk;
use crate::driver::disk::Findings;
use crate::driver::replay::{self, Outside};
use crossbeam_channel::{Receiver, Sender};
use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::Instant;
use std::{fmt, io};

/// The handlers of one loop that have been sent something on its own thread since they last ran out of mail.
pub(crate) type LocalWakeups = Rc<RefCell<VecDeque<Key>>>;

thread_local! {
    /// The receivers of the latest messages, while a simulation writes a trace.
    pub(crate) static TRACED_SENDS: RefCell<Option<Vec<HandlerId>>> = const { RefCell::new(None) };
}

/// Each source has at most one notice under way, which is what bounds the channel.
pub(crate) enum Notice {
    /// This handler's mailbox is no longer empty. These go by a list of their own, which allocates nothing.
    Mail(Key),
    /// A mailbox that paused this stream has drained.
    Drained(Key),
    /// The congestion that paused this handler's mailbox has ended.
    Relieved(Key),
    /// The future of this stream has written to it, read from it or closed it.
    AsyncIo(Key),
    /// This listener's connection limit has room again.
    Room(Key),
    /// The name that this stream connects to has been looked up.
    Resolved(Key, io::Result<Vec<SocketAddr>>),
    /// The same for this QUIC connection.
    #[cfg_attr(not(feature = "quic"), expect(dead_code))]
    QuicResolved(Key, io::Result<Vec<SocketAddr>>),
    /// A job has read more of what this stream is sending.
    Chunk(Key, Box<Chunk>),
    /// This job has ended: with the results of a batch of operations, or with the failure of a write or of its start.
    /// With `may_overtake`, no message that waits for its handler can have come from it.
    JobEnded {
        job: Key,
        outcome: Result<Findings, Error>,
        may_overtake: bool,
    },
    /// This child process has exited.
    Exited(Key),
    /// The total of the memory budget has passed one of its marks.
    Memory,
    Shutdown,
    ShutdownNow,
    /// Another loop of the group has found that the shutdown can go on.
    Lull(Lull),
    /// Another loop of the group has finished.
    PeerFinished,
    /// A handler of the group wants this loop's part of a dump.
    Dump(Reply<Box<dyn Any + Send>>),
}

impl Notice {
    /// What has happened, if it comes from outside a recorded loop.
    fn cause(&self) -> &'static str {
        match self {
            Self::Drained(_) => "a mailbox of another loop has paused a stream",
            Self::Room(_) => "a connection limit is shared with another loop",
            Self::Memory => "the memory budget is shared with another thread",
            _ => "another thread has woken the loop",
        }
    }
}

pub(crate) struct Remote {
    notices: Sender<Notice>,
    mail: Mutex<VecDeque<Key>>,
    /// Something may have been added to either since the loop last looked.
    has_posts: AtomicBool,
    asleep: AtomicBool,
    /// How many of `Shutdown` and `ShutdownNow` it has been sent.
    shutdowns: AtomicU8,
    /// Its group has only mail left. Draining handlers then refuse threads that run no loop, or one of those could keep
    /// a mailbox from ever draining.
    is_sealed: AtomicBool,
    /// Every loop of its group, itself too.
    group: OnceLock<Arc<[Weak<Remote>]>>,
    /// Where its watchdog has found it stuck.
    stuck_in: Mutex<Option<String>>,

    waker: Waker,
    thread: ThreadId,
    /// Only a simulated loop has it. It is set when another thread sends.
    foreign_send: Option<AtomicBool>,
    /// In a simulated loop, the first failure that no handler has dealt with.
    unhandled: Mutex<Option<Error>>,
    /// The first loss that no handler has been told of.
    loss: Mutex<Option<Error>>,
    /// When a top-level handler first failed. What fails later in its group may be only a consequence.
    pub failed_at: OnceLock<Instant>,
    /// Only a recorded or replayed loop has it.
    outside: OnceLock<Arc<Outside>>,
}

impl Remote {
    #[inline]
    pub fn post(&self, notice: Notice) {
        if !self.admits(|| notice.cause()) {
            return;
        }
        self.note_sender();
        match notice {
            Notice::Mail(handler) => lock(&self.mail).push_back(handler),
            // It fails only once the loop is gone.
            _ => _ = self.notices.send(notice),
        }
        self.has_posts.store(true, SeqCst);
        self.wake();
    }

    pub fn set_outside(&self, outside: Arc<Outside>) {
        _ = self.outside.set(outside);
    }

    /// `Some` if the loop is recorded or replayed, and the caller is not the loop itself.
    #[inline]
    pub fn outside(&self) -> Option<&Outside> {
        let outside = replay::IS_BUILT.then(|| self.outside.get())??;
        (!self.is_on_this_thread() || outside.is_host_in_control()).then_some(outside)
    }

    /// Comes before something that cannot be recorded if it comes from outside the loop. It ends a recording, and a
    /// replay ignores it.
    #[inline]
    pub fn admits<D: fmt::Display>(&self, what: impl FnOnce() -> D) -> bool {
        if let Some(outside) = self.outside() {
            outside.stop(&what());
            return !outside.is_replay();
        }
        true
    }

    #[inline]
    pub fn note_sender(&self) {
        if cfg!(feature = "sim")
            && let Some(foreign_send) = &self.foreign_send
            && !self.is_on_this_thread()
        {
            foreign_send.store(true, SeqCst);
        }
    }

    /// A message has been sent to `receiver`.
    #[inline]
    pub fn note_message(&self, receiver: HandlerId) {
        if cfg!(feature = "sim") && self.is_simulated() {
            TRACED_SENDS.with_borrow_mut(|sends| sends.as_mut().map(|sends| sends.push(receiver)));
        }
    }

    pub fn is_simulated(&self) -> bool {
        self.foreign_send.is_some()
    }

    #[cfg(feature = "sim")]
    pub fn take_foreign_send(&self) -> bool {
        self.foreign_send
            .as_ref()
            .is_some_and(|foreign_send| foreign_send.load(SeqCst) && foreign_send.swap(false, SeqCst))
    }

    pub fn report_unhandled(&self, failure: &Error) {
        log::error!("{failure}");
        if self.is_simulated() {
            lock(&self.unhandled).get_or_insert_with(|| failure.clone());
        }
    }

    #[cfg(feature = "sim")]
    pub fn take_unhandled(&self) -> Option<Error> {
        lock(&self.unhandled).take()
    }

    /// `run` returns the first, but that may be long after.
    pub fn report_loss(&self, loss: Error) {
        log::error!("{loss}");
        lock(&self.loss).get_or_insert(loss);
    }

    pub fn take_loss(&self) -> Option<Error> {
        lock(&self.loss).take()
    }

    /// Whether the loop has yet to look at something that was posted.
    pub fn has_posts(&self) -> bool {
        self.has_posts.load(SeqCst)
    }

    pub fn set_sealed(&self, is_sealed: bool) {
        self.is_sealed.store(is_sealed, SeqCst);
    }

    pub fn is_sealed(&self) -> bool {
        self.is_sealed.load(SeqCst)
    }

    pub fn has_shutdown_request(&self) -> bool {
        self.shutdowns.load(SeqCst) > 0
    }

    pub fn is_shutdown_urgent(&self) -> bool {
        self.shutdowns.load(SeqCst) > 1
    }

    pub fn set_stuck_in(&self, place: Option<String>) {
        *lock(&self.stuck_in) = place;
    }

    pub fn stuck_in(&self) -> Option<String> {
        lock(&self.stuck_in).clone()
    }

    /// The loops of its group in their order, or itself alone. `None` for one that is gone.
    pub fn group(self: &Arc<Self>) -> Vec<Option<Arc<Self>>> {
        self.group.get().map_or_else(|| vec![Some(self.clone())], |group| group.iter().map(Weak::upgrade).collect())
    }

    #[inline]
    pub fn wake(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.waker.wake_by_ref();
        }
    }

    /// A waker that posts `notice(key)`.
    pub fn waker<K: Copy + Send + Sync + 'static>(self: &Arc<Self>, notice: fn(K) -> Notice, key: K) -> Waker {
        struct Poster<K>(Arc<Remote>, fn(K) -> Notice, K);
        impl<K: Copy> Wake for Poster<K> {
            fn wake(self: Arc<Self>) {
                self.0.post(self.1(self.2));
            }
        }
        Arc::new(Poster(self.clone(), notice, key)).into()
    }

    /// A waker that does what a `ShutdownHandle` does.
    pub fn shutdown_waker(self: &Arc<Self>) -> Waker {
        struct Requester(Arc<Remote>);
        impl Wake for Requester {
            fn wake(self: Arc<Self>) {
                self.0.shut_down_all(Notice::Shutdown);
            }
        }
        Arc::new(Requester(self.clone())).into()
    }

    pub fn link_group(group: &[Arc<Self>]) {
        let members: Arc<[_]> = group.iter().map(Arc::downgrade).collect();
        for remote in group.iter() {
            _ = remote.group.set(members.clone());
        }
    }

    /// Sends `Shutdown` or `ShutdownNow` to every loop of the group that has not had it.
    pub fn shut_down_all(&self, notice: Notice) {
        let is_urgent = matches!(notice, Notice::ShutdownNow);
        let notify = |remote: &Self| {
            let level = 1 + u8::from(is_urgent);
            if remote.shutdowns.fetch_max(level, SeqCst) < level {
                remote.post(if is_urgent { Notice::ShutdownNow } else { Notice::Shutdown });
            }
        };
        notify(self);
        for peer in self.group.get().into_iter().flat_map(|group| group.iter()).filter_map(Weak::upgrade) {
            notify(&peer);
        }
    }

    #[inline]
    pub fn is_on_this_thread(&self) -> bool {
        self.thread == this_thread()
    }
}

/// The loop's end of the channel.
pub(crate) struct Inbox {
    pub remote: Arc<Remote>,
    notices: Receiver<Notice>,
    pub local_wakeups: LocalWakeups,
    /// Taken from `Remote::mail`.
    mail: VecDeque<Key>,
    /// How many of `notices` were there when `mail` was taken. Later ones wait, so that a flood of them starves no mail.
    notices_left: usize,
}

impl Inbox {
    pub fn new(waker: Waker, is_simulated: bool) -> Self {
        let (sender, notices) = crossbeam_channel::unbounded();
        let thread = this_thread();
        let foreign_send = is_simulated.then(AtomicBool::default);
        let remote = Remote {
            notices: sender,
            mail: Mutex::default(),
            has_posts: AtomicBool::default(),
            asleep: AtomicBool::default(),
            shutdowns: AtomicU8::new(0),
            is_sealed: AtomicBool::default(),
            group: OnceLock::new(),
            stuck_in: Mutex::default(),
            waker,
            thread,
            foreign_send,
            unhandled: Mutex::default(),
            loss: Mutex::default(),
            failed_at: OnceLock::new(),
            outside: OnceLock::new(),
        };
        Self {
            remote: Arc::new(remote),
            notices,
            local_wakeups: LocalWakeups::default(),
            mail: VecDeque::new(),
            notices_left: 0,
        }
    }

    /// Asks to be woken by the next notice. False if one is already here, so that sleeping would miss it.
    pub fn may_sleep(&self) -> bool {
        self.remote.asleep.store(true, SeqCst);
        self.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_notices() && self.local_wakeups.borrow().is_empty()
    }

    #[inline]
    pub fn has_notices(&self) -> bool {
        self.is_behind() || self.remote.has_posts.load(SeqCst)
    }

    #[inline]
    fn is_behind(&self) -> bool {
        self.notices_left + self.mail.len() > 0
    }

    /// A handler that has mail from this thread.
    #[inline]
    pub fn next_local_wakeup(&self) -> Option<Key> {
        self.local_wakeups.borrow_mut().pop_front()
    }

    pub fn wake_up(&self) {
        // Seeing this late costs a sender one needless wake-up, no more.
        self.remote.asleep.store(false, Relaxed);
    }

    #[inline]
    pub fn next(&mut self) -> Option<Notice> {
        if !self.is_behind() && self.remote.has_posts.load(SeqCst) {
            self.remote.has_posts.store(false, SeqCst);
            std::mem::swap(&mut self.mail, &mut lock(&self.remote.mail));
            self.notices_left = self.notices.len();
        }
        let handler = self.mail.pop_front();
        fit_queue(&mut self.mail);
        handler.map(Notice::Mail).or_else(|| {
            self.notices_left = self.notices_left.checked_sub(1)?;
            self.notices.try_recv().ok()
        })
    }
}

/// Asks a loop to shut down, from any thread. Made by [`EventLoop::shutdown_handle`](crate::EventLoop::shutdown_handle).
#[derive(Clone)]
pub struct ShutdownHandle(pub(crate) Arc<Remote>);

impl ShutdownHandle {
    /// Does what [`Scope::shutdown`](crate::Scope::shutdown) does. The request holds even if the loop has not run yet.
    pub fn shutdown(&self) {
        if let Some(outside) = self.0.outside() {
            return outside.request_shutdown();
        }
        self.0.shut_down_all(Notice::Shutdown);
    }
}

impl fmt::Debug for ShutdownHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShutdownHandle").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::table::Table;

    #[test]
    fn notices_that_never_end_starve_no_mail() {
        let mut inbox = Inbox::new(Waker::noop().clone(), false);
        let key = Table::new().insert(None, ());
        for _ in 0..2 {
            inbox.remote.post(Notice::Drained(key));
        }
        inbox.next();
        inbox.remote.post(Notice::Mail(key));
        assert!((0..4).any(|_| {
            inbox.remote.post(Notice::Drained(key));
            matches!(inbox.next(), Some(Notice::Mail(_)))
        }));
    }
}
