//! The driver for real sockets. All of the crate's platform code and `unsafe` are in this folder.

mod helper;
mod host;
mod poll;
mod pool;
mod socket;

#[cfg_attr(all(target_os = "linux", not(polling_test_poll_backend)), path = "shortcut_epoll.rs")]
#[cfg_attr(not(all(target_os = "linux", not(polling_test_poll_backend))), path = "shortcut_none.rs")]
mod shortcut;
#[cfg_attr(unix, path = "signals_unix.rs")]
#[cfg_attr(windows, path = "signals_windows.rs")]
mod signals;

use super::{
    Binding, Detached, Driver, Event, Farewell, Interest, Job, Lookup, PoolSize, Readable, Signal, SocketOptions,
    TimeSource, Token, Wait,
};
use host::Host;
use poll::{Batch, Poll, Source};
use pool::Pool;
use signals::Signals;
use socket2::Socket;
use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

struct Entry {
    socket: Socket,
    /// What the poller has been told; nothing means that it does not know the socket.
    watched: Interest,
    /// Made elsewhere, so it may have duplicates, and connections that predate its options.
    adopted: bool,
}

#[derive(Default)]
struct Sockets {
    streams: Vec<Option<Entry>>,
    listeners: Vec<Option<Entry>>,
}

impl Sockets {
    #[inline]
    fn list(&mut self, token: Token) -> (&mut Vec<Option<Entry>>, usize) {
        match token {
            Token::Stream(index) => (&mut self.streams, index as usize),
            Token::Listener(index) => (&mut self.listeners, index as usize),
        }
    }

    #[inline]
    fn slot(&mut self, token: Token) -> Option<&mut Option<Entry>> {
        let (list, index) = self.list(token);
        list.get_mut(index)
    }

    fn insert(&mut self, token: Token, entry: Entry) {
        let (list, index) = self.list(token);
        list.resize_with(list.len().max(index + 1), || None);
        list[index] = Some(entry);
    }

    fn remove(&mut self, token: Token) -> Option<Entry> {
        self.slot(token)?.take()
    }
}

/// Turns what the poller reports into events.
struct Collector<'a> {
    events: &'a mut Vec<Event>,
    signalled: bool,
}

impl Collector<'_> {
    #[inline(always)]
    fn report(&mut self) -> impl FnMut(Source, Readable, bool) {
        |source, readable, writable| match source {
            Source::Socket(token) => self.events.push(Event::Ready { token, readable, writable }),
            Source::Signals => self.signalled = true,
        }
    }
}

pub(crate) struct OsDriver {
    poll: Arc<Poll>,
    host: RefCell<Host>,
    batch: RefCell<Batch>,
    sockets: RefCell<Sockets>,
    signals: RefCell<Signals>,
    jobs: Pool,
    lookups: Pool,
    clock: TimeSource,
}

impl OsDriver {
    pub fn new(event_batch: NonZeroUsize, jobs: PoolSize, clock: TimeSource) -> io::Result<Self> {
        let poll = Arc::new(Poll::new()?);
        Ok(Self {
            batch: RefCell::new(poll.batch(event_batch)),
            signals: RefCell::new(Signals::new(poll.clone())),
            host: RefCell::default(),
            sockets: RefCell::default(),
            jobs: Pool::new("maypole-job", jobs),
            lookups: Pool::new("maypole-resolver", PoolSize { threads: 8, waiting: usize::MAX }),
            poll,
            clock,
        })
    }

    fn insert(&self, token: Token, socket: Socket, adopted: bool) {
        self.sockets.borrow_mut().insert(token, Entry { socket, watched: Interest::default(), adopted });
    }

    #[inline]
    fn with<T>(&self, token: Token, operation: impl FnOnce(&mut Entry) -> io::Result<T>) -> io::Result<T> {
        operation(self.sockets.borrow_mut().slot(token).and_then(Option::as_mut).ok_or(io::ErrorKind::NotConnected)?)
    }

    #[inline(always)]
    fn collect(&self, events: &mut Vec<Event>, gather: impl FnOnce(&mut Collector)) {
        let mut collector = Collector { events, signalled: false };
        gather(&mut collector);
        self.signals.borrow().collect(collector.signalled, events);
    }

    fn take_out(&self, token: Token) -> io::Result<Entry> {
        let entry = self.sockets.borrow_mut().remove(token).ok_or(io::ErrorKind::NotConnected)?;
        self.unwatch(&entry);
        Ok(entry)
    }

    fn unwatch(&self, entry: &Entry) {
        if entry.watched != Interest::default() {
            self.poll.delete(&entry.socket);
        }
    }
}

impl Driver for OsDriver {
    #[inline]
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn time_source(&self) -> TimeSource {
        self.clock.clone()
    }

    fn seed(&self) -> u64 {
        RandomState::new().hash_one(())
    }

    fn is_simulated(&self) -> bool {
        false
    }

    #[inline]
    fn wait(&self, wait: Wait, events: &mut Vec<Event>) -> io::Result<()> {
        let mut batch = self.batch.borrow_mut();
        self.poll.wait(&mut batch, self.clock.before_wait(wait))?;
        self.collect(events, |collector| batch.drain(collector.report()));
        self.clock.after_wait(wait, events);
        Ok(())
    }

    fn waker(&self) -> Waker {
        self.poll.waker()
    }

    fn wake_with(&self, wake: Box<dyn FnMut() + Send>) -> io::Result<()> {
        self.host.borrow_mut().wake_with(&self.poll, wake)
    }

    #[cfg(unix)]
    fn descriptor(&self) -> io::Result<std::os::fd::OwnedFd> {
        self.host.borrow_mut().descriptor(&self.poll)
    }

    fn hand_off(&self, wait: Wait) {
        self.host.borrow_mut().hand_off(&self.poll, &mut self.batch.borrow_mut(), wait);
    }

    fn take_back(&self, events: &mut Vec<Event>) {
        let (mut host, mut batch) = (self.host.borrow_mut(), self.batch.borrow_mut());
        self.collect(events, |collector| host.take_back(&mut batch, collector.report()));
    }

    fn resolve_now(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        name.to_socket_addrs().map(Vec::from_iter)
    }

    fn resolve(&self, Lookup { name, wanted, answer }: Lookup) -> io::Result<()> {
        self.lookups.submit(Job { wanted, run: Box::new(move || answer(name.to_socket_addrs().map(Vec::from_iter))) })
    }

    fn submit(&self, job: Job) -> io::Result<()> {
        self.jobs.submit(job)
    }

    fn listen(&self, token: Token, address: SocketAddr, binding: Binding, options: &SocketOptions) -> io::Result<()> {
        self.insert(token, socket::listen(address, binding, options)?, false);
        Ok(())
    }

    fn accept(&self, listener: Token, stream: Token, options: &SocketOptions) -> io::Result<Option<SocketAddr>> {
        let (socket, peer) = self.with(listener, |entry| socket::accept(&entry.socket, entry.adopted, options))?;
        self.insert(stream, socket, false);
        Ok(peer)
    }

    fn connect(
        &self,
        token: Token,
        to: SocketAddr,
        from: Option<SocketAddr>,
        options: &SocketOptions,
    ) -> io::Result<()> {
        self.insert(token, socket::connect(to, from, options)?, false);
        Ok(())
    }

    fn is_connected(&self, token: Token) -> io::Result<bool> {
        self.with(token, |entry| socket::is_connected(&entry.socket))
    }

    fn adopt(&self, token: Token, socket: Socket, options: &SocketOptions) -> io::Result<()> {
        socket::prepare(&socket, options)?;
        self.insert(token, socket, true);
        Ok(())
    }

    fn release(&self, token: Token) -> io::Result<Socket> {
        let Entry { socket, .. } = self.take_out(token)?;
        socket.set_nonblocking(false)?;
        Ok(socket)
    }

    fn detach(&self, token: Token) -> io::Result<Detached> {
        Ok(Box::new(self.take_out(token)?))
    }

    fn attach(&self, token: Token, socket: Detached) {
        if let Ok(entry) = socket.downcast::<Entry>() {
            self.insert(token, entry.socket, entry.adopted);
        }
    }

    fn close(&self, token: Token, farewell: Farewell) {
        let Some(entry) = self.sockets.borrow_mut().remove(token) else { return };
        if entry.adopted || !self.poll.forgets_closed_sockets() {
            self.unwatch(&entry);
        }
        if farewell == Farewell::Reset {
            socket::reset_on_close(&entry.socket);
        }
    }

    fn watch(&self, token: Token, interest: Interest) -> io::Result<()> {
        self.with(token, |entry| self.poll.watch(&entry.socket, Source::Socket(token), &mut entry.watched, interest))
    }

    fn configure(&self, token: Token, options: &SocketOptions) -> io::Result<()> {
        self.with(token, |entry| socket::configure(&entry.socket, options))
    }

    fn local_addr(&self, token: Token) -> io::Result<SocketAddr> {
        self.with(token, |entry| entry.socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported.into()))
    }

    #[inline]
    fn read(&self, token: Token, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(token, |entry| socket::read(&entry.socket, buffer))
    }

    fn has_input(&self, token: Token) -> bool {
        self.with(token, |entry| entry.socket.peek(&mut [MaybeUninit::uninit()])).is_ok()
    }

    #[inline]
    fn write(&self, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.with(token, |entry| socket::write(&entry.socket, slices))
    }

    fn unsent(&self, token: Token) -> usize {
        self.with(token, |entry| Ok(socket::unsent(&entry.socket))).unwrap_or(0)
    }

    fn shutdown_write(&self, token: Token) -> io::Result<()> {
        // After a reset the call itself says only "not connected"; the socket knows why.
        self.with(token, |Entry { socket, .. }| {
            socket.shutdown(Shutdown::Write).map_err(|error| socket.take_error().ok().flatten().unwrap_or(error))
        })
    }

    fn watch_signal(&self, signal: Signal) -> io::Result<()> {
        self.signals.borrow_mut().watch(signal)
    }

    fn unwatch_signal(&self, signal: Signal) {
        self.signals.borrow_mut().unwatch(signal);
    }
}

impl Drop for OsDriver {
    fn drop(&mut self) {
        drop(self.host.take());
        let Sockets { streams, listeners } = self.sockets.take();
        streams.into_iter().chain(listeners).flatten().for_each(|entry| self.unwatch(&entry));
    }
}
