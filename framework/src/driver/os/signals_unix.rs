//! Signals through `signal-hook`: each watch of each loop is a socket pair that gets a byte per signal.

use super::poll::{Poll, Source};
use crate::driver::{Event, Interest, Signal};
use crate::lock::lock;
use libc::c_int;
use signal_hook::{SigId, low_level};
use socket2::Socket;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// More of one signal than this within a turn are merged.
const MOST_AT_ONCE: usize = 8;

/// `signal-hook` never gives a signal back, so with no watch left it has to act out the default.
struct Takeover {
    watches: usize,
    unwatched: Arc<AtomicBool>,
}

static TAKEOVERS: Mutex<BTreeMap<c_int, Takeover>> = Mutex::new(BTreeMap::new());

pub(super) fn number(signal: Signal) -> c_int {
    match signal {
        Signal::Interrupt => libc::SIGINT,
        Signal::Terminate => libc::SIGTERM,
        Signal::Hangup => libc::SIGHUP,
        Signal::Quit => libc::SIGQUIT,
        Signal::User1 => libc::SIGUSR1,
        Signal::User2 => libc::SIGUSR2,
        Signal::WindowChange => libc::SIGWINCH,
    }
}

#[allow(unsafe_code)]
fn has_default_action(number: c_int) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_DFL
    }
}

fn hook(number: c_int, writer: UnixStream) -> io::Result<SigId> {
    let mut takeovers = lock(&TAKEOVERS);
    let takeover = match takeovers.entry(number) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let unwatched = Arc::new(AtomicBool::new(true));
            // An ignored signal (`nohup`) stays ignored, and `signal-hook` keeps calling an earlier handler.
            if has_default_action(number) {
                signal_hook::flag::register_conditional_default(number, unwatched.clone())?;
            }
            entry.insert(Takeover { watches: 0, unwatched })
        }
    };
    let id = low_level::pipe::register(number, writer)?;
    takeover.watches += 1;
    takeover.unwatched.store(false, SeqCst);
    Ok(id)
}

fn unhook(number: c_int, id: SigId) {
    if let Some(takeover) = lock(&TAKEOVERS).get_mut(&number) {
        takeover.watches -= 1;
        takeover.unwatched.store(takeover.watches == 0, SeqCst);
    }
    low_level::unregister(id);
}

pub(super) struct Signals {
    poll: Arc<Poll>,
    watches: BTreeMap<Signal, (SigId, Socket)>,
}

impl Signals {
    pub fn new(poll: Arc<Poll>) -> Self {
        Self { poll, watches: BTreeMap::new() }
    }

    pub fn watch(&mut self, signal: Signal) -> io::Result<()> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        let reader = Socket::from(OwnedFd::from(reader));
        self.poll.watch(&reader, Source::Signals, &mut Interest::default(), Interest::READ)?;
        let id = hook(number(signal), writer).inspect_err(|_| self.poll.delete(&reader))?;
        self.watches.insert(signal, (id, reader));
        Ok(())
    }

    pub fn unwatch(&mut self, signal: Signal) {
        if let Some((id, reader)) = self.watches.remove(&signal) {
            unhook(number(signal), id);
            self.poll.delete(&reader);
        }
    }

    /// `signalled` says whether the poller reported `Source::Signals`.
    #[inline]
    pub fn collect(&self, signalled: bool, events: &mut Vec<Event>) {
        if signalled {
            self.read_all(events);
        }
    }

    #[cold]
    fn read_all(&self, events: &mut Vec<Event>) {
        for (&signal, (_, reader)) in &self.watches {
            let (mut count, mut bytes) = (0, [0; 4096]);
            while let Ok(read @ 1..) = (&*reader).read(&mut bytes) {
                count += read;
            }
            events.extend(std::iter::repeat_n(Event::Signal(signal), count.min(MOST_AT_ONCE)));
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        while let Some(&signal) = self.watches.keys().next() {
            self.unwatch(signal);
        }
    }
}
