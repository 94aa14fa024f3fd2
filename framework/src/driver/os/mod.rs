//! The driver for the operating system. All of the crate's platform code and `unsafe` blocks are in this folder.
//!
//! `reactor.rs`, `net.rs`, `blocking.rs` and `system.rs` implement the four traits, on the parts in the other files.

mod allocator;
mod blocking;
mod child;
mod control;
mod disk;
mod fifo;
mod foreign;
mod helper;
mod host;
pub(crate) mod inject;
mod memory;
mod net;
#[cfg(unix)]
mod nonblocking;
#[cfg(unix)]
mod orphans;
mod pipes;
mod poll;
mod pool;
#[cfg(unix)]
mod pty;
mod reactor;
pub(crate) mod recording;
mod relay;
mod replace;
#[cfg(unix)]
mod reserve;
mod sendfile;
mod shortage;
#[cfg(unix)]
mod sigaction;
#[cfg(unix)]
mod sigpipe;
mod sigxfsz;
mod socket;
mod sockets;
mod sockopt;
mod system;
mod udp;

#[cfg_attr(unix, path = "child_unix.rs")]
#[cfg_attr(windows, path = "child_windows.rs")]
mod child_calls;
#[cfg(unix)]
mod descendants;
#[cfg_attr(all(target_os = "linux", not(polling_test_poll_backend)), path = "direct_epoll.rs")]
#[cfg_attr(not(all(target_os = "linux", not(polling_test_poll_backend))), path = "direct_none.rs")]
mod direct;
#[cfg_attr(unix, path = "native_unix.rs")]
#[cfg_attr(windows, path = "native_windows.rs")]
pub(crate) mod native;
#[cfg_attr(unix, path = "signals_unix.rs")]
#[cfg_attr(windows, path = "signals_windows.rs")]
mod signals;
#[cfg_attr(all(target_os = "linux", not(maypole_test_portable_wait)), path = "udp_linux.rs")]
#[cfg_attr(not(all(target_os = "linux", not(maypole_test_portable_wait))), path = "udp_portable.rs")]
mod udp_batching;
#[cfg_attr(unix, path = "unix_socket_unix.rs")]
#[cfg_attr(windows, path = "unix_socket_windows.rs")]
mod unix_socket;

pub(crate) use memory::memory_limit;
pub(crate) use sendfile::FileSender;
#[cfg(feature = "sim")]
pub(crate) use shortage::NO_DESCRIPTORS;
pub(crate) use shortage::{is_out_of_buffers, is_out_of_descriptors};
pub(crate) use sigxfsz::block_file_size_signal;

use super::{Interest, TimeSource, Token};
use foreign::Foreign;
use host::Host;
use pipes::Pipes;
use poll::{Batch, Poll};
use pool::Pool;
use signals::Signals;

/// How often the process has been asked to end, by signals that a loop watches.
pub(crate) static END_SIGNALS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);

use socket2::Socket;
use sockets::{Entry, Sockets};
use std::cell::RefCell;
use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

pub(crate) struct OsDriver {
    poll: Arc<Poll>,
    host: RefCell<Host>,
    batch: RefCell<Batch>,
    sockets: RefCell<Sockets>,
    batching: RefCell<udp_batching::Batching>,
    pipes: RefCell<Pipes>,
    foreign: RefCell<Foreign>,
    signals: RefCell<Signals>,
    jobs: Pool,
    lookups: Pool,
    clock: TimeSource,
}

impl OsDriver {
    pub fn new(event_batch: NonZeroUsize, job_threads: usize, clock: TimeSource) -> io::Result<Self> {
        let poll = Arc::new(Poll::new()?);
        Ok(Self {
            batch: RefCell::new(poll.batch(event_batch)),
            signals: RefCell::new(Signals::new(poll.clone())),
            host: RefCell::default(),
            sockets: RefCell::default(),
            batching: RefCell::default(),
            pipes: RefCell::new(Pipes::new(poll.clone())),
            foreign: RefCell::new(Foreign::new(poll.clone())),
            jobs: Pool::new("maypole-job", job_threads),
            lookups: Pool::new("maypole-resolver", 8),
            poll,
            clock,
        })
    }

    fn insert(&self, token: Token, socket: Socket, adopted: bool) {
        self.sockets.borrow_mut().insert(token, socket, adopted);
    }

    #[inline]
    fn with<T>(&self, token: Token, operation: impl FnOnce(&mut Entry) -> io::Result<T>) -> io::Result<T> {
        operation(self.sockets.borrow_mut().get(token).ok_or(io::ErrorKind::NotConnected)?)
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

impl Drop for OsDriver {
    fn drop(&mut self) {
        drop(self.host.take());
        for entry in self.sockets.take().entries() {
            self.unwatch(entry);
        }
    }
}
