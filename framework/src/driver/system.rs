//! What the loop needs of the OS besides sockets and waiting: processes, pipes, signals and randomness.

use super::{Child, OpenedPipe, PipeEnd, os};
use crate::base::error::Error;
use crate::base::table::Index;
use std::process::Command;
use std::task::Waker;
use std::{fmt, io};

/// How many of `limit` descriptors `accept` leaves for the program's own files and connections, which its clients may be
/// waiting for.
#[cfg(any(unix, feature = "sim"))]
pub(crate) fn descriptor_reserve(limit: usize) -> usize {
    (limit / 128).clamp(8, 64).min(limit / 8)
}

impl Error {
    /// Whether the process or the system had no descriptor left, which often passes. [`io::ErrorKind`] has no name for
    /// that.
    pub fn is_out_of_descriptors(&self) -> bool {
        self.downcast_ref().is_some_and(os::is_out_of_descriptors)
    }
}

pub(crate) trait System {
    fn is_simulated(&self) -> bool;

    /// Adds a line to a simulation's timeline.
    fn note(&self, _: &dyn fmt::Display) {}

    /// Says in a simulation's timeline what the message of the present callback is.
    fn note_message(&self, _: &str) {}

    /// For the random numbers of handlers.
    fn seed(&self) -> u64;

    /// How many descriptors the process may have open.
    fn descriptor_limit(&self) -> usize;

    /// Has the allocator give its free memory back to the OS, off the loop, if it does not by itself.
    fn trim_memory(&self);

    /// `on_exit` is woken once the child has exited.
    fn spawn(&self, command: &mut Command, launch: Launch, on_exit: Waker) -> io::Result<Child>;
    fn resize_terminal(&self, stream: Index, size: TerminalSize) -> io::Result<()>;
    /// From then on `Net` reads, writes and closes it, as `Token::Stream(stream)`.
    fn open_pipe(&self, stream: Index, pipe: PipeEnd) -> io::Result<OpenedPipe>;
    fn add_foreign(&self, watch: Index, descriptor: os::native::Duplicate, is_edge: bool) -> io::Result<()>;

    fn watch_signal(&self, signal: Signal) -> io::Result<()>;
    fn unwatch_signal(&self, signal: Signal);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// How to start a child, besides its command.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Launch {
    pub isolation: Isolation,
    #[cfg_attr(unix, expect(dead_code))]
    pub creation_flags: u32,
}

/// What a child does not share with its parent. Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Isolation {
    None,
    /// Its descendants can be found, to be killed with it. It keeps our terminal, if we have one.
    Descendants,
    Group,
    Session,
    Terminal(TerminalSize),
}

/// A signal that a handler can [watch](crate::Scope::watch_signal).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Signal {
    /// Ctrl-C. On Windows this is the only signal, and Ctrl-Break arrives as it too.
    Interrupt,
    /// `SIGTERM`, the usual request to finish.
    Terminate,
    /// `SIGHUP`: the terminal has gone, or a daemon is asked to reload.
    Hangup,
    /// `SIGQUIT`.
    Quit,
    /// `SIGUSR1`.
    User1,
    /// `SIGUSR2`.
    User2,
    /// `SIGWINCH`: the terminal changed its size.
    WindowChange,
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Interrupt => "SIGINT",
            Self::Terminate => "SIGTERM",
            Self::Hangup => "SIGHUP",
            Self::Quit => "SIGQUIT",
            Self::User1 => "SIGUSR1",
            Self::User2 => "SIGUSR2",
            Self::WindowChange => "SIGWINCH",
        })
    }
}
