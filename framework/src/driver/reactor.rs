//! Waiting for events, reading the time, and being woken.

use super::{Signal, TimeSource};
use crate::base::table::Index;
use std::io;
use std::task::Waker;
use std::time::Instant;

pub(crate) trait Reactor {
    fn now(&self) -> Instant;
    fn time_source(&self) -> TimeSource;

    /// Says which events are wanted for `token`. A new socket has none. Repeating the last call costs no system call.
    fn watch(&self, token: Token, interest: Interest) -> io::Result<()>;
    /// Whether a socket that has been watched raises an event at a reset even while no event is wanted for it.
    fn reports_resets(&self) -> bool;
    /// Appends at most about one batch of events. It may return early, and with none.
    fn wait(&self, wait: Wait, events: &mut Vec<Event>) -> io::Result<()>;
    /// Ends the current or the next `wait`, from any thread.
    fn waker(&self) -> Waker;

    /// Makes `hand_off` wake the host through a closure.
    fn wake_with(&self, wake: Box<dyn FnMut() + Send>) -> io::Result<()>;
    /// Makes `hand_off` wake the host through a descriptor.
    #[cfg(unix)]
    fn descriptor(&self) -> io::Result<std::os::fd::OwnedFd>;
    /// Returns at once, and wakes the host when `wait` would have returned. Follow it with `take_back`.
    fn hand_off(&self, wait: Wait);
    /// Appends the events that were taken from the OS since `hand_off`.
    fn take_back(&self, events: &mut Vec<Event>);
}

/// Names a socket, pipe or foreign descriptor by its place in the loop's own tables.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Token {
    Stream(Index),
    Listener(Index),
    Watch(Index),
    /// The UDP socket of a QUIC endpoint.
    Quic(Index),
}

/// How far to read before waiting for the next event. Later variants win when two are combined.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Readable {
    No,
    /// Anything behind a read that does not fill its buffer will raise an event of its own.
    UntilShort,
    /// Only `WouldBlock` proves that nothing is left.
    UntilBlocked,
    /// A read has returned zero. Drivers never report this; streams remember it.
    Eof,
}

/// A hint. It may be spurious, and only the operation's result says what happened.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Event {
    Ready { token: Token, readable: Readable, writable: bool },
    Signal(Signal),
}

/// What the loop is waiting for. A driver may report more, but never in a way that keeps it from sleeping.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(crate) struct Interest {
    pub read: bool,
    pub write: bool,
}

impl Interest {
    pub const READ: Self = Self { read: true, write: false };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    No,
    Until(Instant),
    Forever,
}

impl Wait {
    /// The same, but ending no later than `limit`.
    pub fn until(self, limit: Option<Instant>) -> Self {
        match (self, limit) {
            (Self::Until(deadline), Some(limit)) => Self::Until(deadline.min(limit)),
            (Self::Forever, Some(limit)) => Self::Until(limit),
            _ => self,
        }
    }
}
