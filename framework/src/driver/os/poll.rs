//! Readiness through `polling`: edge mode where the back end has it, level mode elsewhere.
//!
//! An event's flags are only hints, since on kqueue data and EOF can share one event. The end of a stream is a read of
//! zero, and an error is what a call returns.

use super::direct::{self, DirectEpoll};
use super::helper;
use crate::base::table::Index;
use crate::driver::{Interest, Readable, Token, Wait};
use polling::{AsSource, Event, Events, PollMode, Poller};
use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

/// Longer waits are made in parts, since kqueue refuses a timeout of more than about three years.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);

/// What a poller's key stands for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Source {
    Token(Token),
    Signals,
}

impl Source {
    /// Keys that end in the bits 11 stand for no source, and are free for waking the poller.
    fn key(self) -> usize {
        match self {
            Self::Token(Token::Stream(index)) => (index as usize) << 3,
            Self::Token(Token::Listener(index)) => (index as usize) << 3 | 1,
            Self::Signals => 2,
            Self::Token(Token::Watch(index)) => (index as usize) << 3 | 4,
            Self::Token(Token::Quic(index)) => (index as usize) << 3 | 5,
        }
    }

    #[inline(never)]
    fn from_key(key: usize) -> Option<Self> {
        let index = (key >> 3) as Index;
        match key & 7 {
            0 => Some(Self::Token(Token::Stream(index))),
            1 => Some(Self::Token(Token::Listener(index))),
            2 => Some(Self::Signals),
            4 => Some(Self::Token(Token::Watch(index))),
            5 => Some(Self::Token(Token::Quic(index))),
            _ => None,
        }
    }
}

pub(super) struct Poll {
    poller: Poller,
    mode: PollMode,
    direct_epoll: Option<DirectEpoll>,
    /// Tells a helper thread a wake-up from a wait that ended for no reason.
    woken: AtomicBool,
}

/// The events of one wait.
pub(super) struct Batch {
    portable: Events,
    has_portable: bool,
    /// What `portable` means by readable.
    readable: Readable,
    direct: direct::Batch,
}

impl Batch {
    #[inline(always)]
    pub fn drain(&mut self, mut report: impl FnMut(Source, Readable, bool)) {
        let mut report = |key: usize, readable, writable| {
            // Most events are streams', and they are spared the jump by the key's kind.
            if key & 7 == 0 {
                report(Source::Token(Token::Stream((key >> 3) as Index)), readable, writable);
            } else if let Some(source) = Source::from_key(key) {
                report(source, readable, writable);
            }
        };
        self.direct.drain(&mut report);
        if self.has_portable {
            for event in self.portable.iter() {
                report(event.key, if event.readable { self.readable } else { Readable::No }, event.writable);
            }
            self.portable.clear();
        }
    }
}

impl Poll {
    pub fn new() -> io::Result<Self> {
        let poller = Poller::new()?;
        let mode = if poller.supports_edge() { PollMode::Edge } else { PollMode::Level };
        let direct_epoll = if cfg!(maypole_test_portable_wait) { None } else { DirectEpoll::new(&poller)? };
        Ok(Self { poller, mode, direct_epoll, woken: AtomicBool::new(false) })
    }

    pub fn batch(&self, capacity: NonZeroUsize) -> Batch {
        // Data and FIN can share one edge, and `polling` does not say when they do.
        let readable = if self.mode == PollMode::Edge { Readable::UntilBlocked } else { Readable::UntilShort };
        let portable = Events::with_capacity(if self.direct_epoll.is_some() { NonZeroUsize::MIN } else { capacity });
        Batch {
            portable,
            has_portable: self.direct_epoll.is_none(),
            readable,
            direct: direct::Batch::with_capacity(capacity.get()),
        }
    }

    pub fn has_edge_mode(&self) -> bool {
        self.mode == PollMode::Edge
    }

    /// Makes `watched`, which is what the poller knows of `socket`, cover `wanted`.
    /// Before the socket is dropped, `delete` it.
    pub fn watch(
        &self,
        socket: &impl AsSource,
        source: Source,
        watched: &mut Interest,
        wanted: Interest,
    ) -> io::Result<()> {
        // An edge that nobody wants costs less than the system call to silence it.
        let wanted = match self.mode {
            PollMode::Edge => Interest { read: wanted.read || watched.read, write: wanted.write || watched.write },
            _ => wanted,
        };
        if wanted == *watched { Ok(()) } else { self.watch_exactly(socket, source, self.mode, watched, wanted) }
    }

    /// Like `watch`, with no more than is wanted. In edge mode it also raises an event for what is ready now.
    pub fn watch_exactly(
        &self,
        socket: &impl AsSource,
        source: Source,
        mode: PollMode,
        watched: &mut Interest,
        wanted: Interest,
    ) -> io::Result<()> {
        let mut event =
            self.direct_epoll.as_ref().filter(|_| wanted.read).map_or(Event::none(0), DirectEpoll::blank_event);
        event.key = source.key();
        event.readable = wanted.read;
        event.writable = wanted.write;
        match (*watched != Interest::default(), wanted != Interest::default()) {
            (false, false) => {}
            // In level mode a hung-up socket fires even with no interest.
            (true, false) => self.poller.delete(socket.source())?,
            // SAFETY: `polling` asks that a source be deleted before it is dropped. Each caller owns its sources and
            // does so, except where `forgets_closed_sockets` says that the back end has no such need.
            #[allow(unsafe_code)]
            (false, true) => unsafe { self.poller.add_with_mode(&socket.source(), event, mode) }
                // On kqueue `polling` would remember the number, and refuse each later socket that gets it.
                .inspect_err(|_| _ = self.poller.delete(socket.source()))?,
            (true, true) => self.poller.modify_with_mode(socket.source(), event, mode)?,
        }
        *watched = wanted;
        Ok(())
    }

    #[cfg(target_vendor = "apple")]
    pub fn can_watch(&self, descriptor: &impl AsSource) -> bool {
        let mut watched = Interest::default();
        let added = self.watch_exactly(descriptor, Source::Signals, self.mode, &mut watched, Interest::READ);
        added.inspect(|()| self.delete(descriptor)).is_ok()
    }

    pub fn delete(&self, socket: &impl AsSource) {
        if let Err(error) = self.poller.delete(socket.source()) {
            log::warn!("cannot take a socket out of the poller: {error}");
        }
    }

    /// epoll drops a socket by itself when its last descriptor closes, which saves a system call.
    pub fn forgets_closed_sockets(&self) -> bool {
        self.direct_epoll.is_some()
    }

    #[inline(always)]
    pub fn wait(&self, batch: &mut Batch, wait: Wait) -> io::Result<()> {
        if let Some(direct_epoll) = &self.direct_epoll {
            return direct_epoll.wait(&self.poller, &mut batch.direct, wait);
        }
        self.wait_portably(batch, wait)
    }

    #[inline(never)]
    fn wait_portably(&self, batch: &mut Batch, wait: Wait) -> io::Result<()> {
        let timeout = match wait {
            Wait::No => Some(Duration::ZERO),
            Wait::Until(deadline) => Some(deadline.saturating_duration_since(Instant::now()).min(LONGEST_WAIT)),
            Wait::Forever => None,
        };
        self.poller.wait(&mut batch.portable, timeout).map(drop)
    }

    pub fn wake(&self) {
        self.woken.store(true, SeqCst);
        self.interrupt();
    }

    /// Ends the current or the next wait.
    pub fn interrupt(&self) {
        let result = self.direct_epoll.as_ref().map_or_else(|| self.poller.notify(), DirectEpoll::wake);
        if let Err(error) = result {
            log::error!("cannot wake the loop: {error}");
        }
    }

    /// The poller's own descriptor, where wake-ups and deadlines can make that readable too.
    #[cfg(unix)]
    pub fn descriptor(&self) -> Option<io::Result<std::os::fd::OwnedFd>> {
        self.direct_epoll.as_ref().map(|direct_epoll| direct_epoll.descriptor(&self.poller))
    }

    /// Makes that descriptor readable when `wait` would return.
    pub fn arm_descriptor(&self, batch: &mut Batch, wait: Wait) {
        let armed = self.direct_epoll.as_ref().map_or(Ok(()), |direct_epoll| direct_epoll.arm(&mut batch.direct, wait));
        // The host's pump will meet the same error, and can report it.
        if wait == Wait::No || armed.is_err() {
            self.interrupt();
        }
    }

    /// The waker does not keep the poller's descriptors open, however long addresses outlive their loop.
    pub fn waker(self: &Arc<Self>) -> Waker {
        struct PollWaker(Weak<Poll>);
        impl Wake for PollWaker {
            fn wake(self: Arc<Self>) {
                if let Some(poll) = self.0.upgrade() {
                    poll.wake();
                }
            }
        }
        Arc::new(PollWaker(Arc::downgrade(self))).into()
    }
}

impl helper::Poller for Poll {
    type Batch = Batch;
    type Event = (Source, Readable, bool);

    fn spare_batch(&self) -> Batch {
        self.batch(NonZeroUsize::MIN)
    }

    fn wait(&self, batch: &mut Batch, wait: Wait) -> io::Result<()> {
        self.wait(batch, wait)
    }

    fn drain(batch: &mut Batch, events: &mut Vec<Self::Event>) {
        batch.drain(|source, readable, writable| events.push((source, readable, writable)));
    }

    fn interrupt(&self) {
        self.interrupt();
    }

    fn was_woken(&self) -> bool {
        self.woken.load(SeqCst)
    }

    fn forget_wake(&self) {
        self.woken.store(false, SeqCst);
    }
}

/// On Windows `polling` frees a deleted socket only when a wait meets its cancellation, and not when it is dropped.
#[cfg(windows)]
impl Drop for Poll {
    fn drop(&mut self) {
        // A wait works through the queue as far as a wake-up, and there may be an earlier one in it.
        for _ in 0..2 {
            let _ =
                self.poller.notify().and_then(|()| self.poller.wait(&mut Events::new(), Some(Duration::from_secs(1))));
        }
    }
}
