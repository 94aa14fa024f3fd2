//! The boundary between the loop's rules and the outside. Everything that enters a loop passes one of four traits.
//!
//! `os/` implements them on the operating system, and `sim/` on a simulated network. `replay/` records either, or
//! answers from a recording. No operation keeps a caller's
//! buffer. What cannot be polled uses threads behind this boundary.

mod blocking;
mod chunk;
mod datagrams;
pub(crate) mod disk;
mod net;
mod options;
pub(crate) mod os;
mod pipe;
mod process;
mod reactor;
#[cfg_attr(not(feature = "record"), path = "no_record.rs")]
pub(crate) mod replay;
mod resolve;
mod retry;
mod sent_file;
#[cfg(feature = "sim")]
pub(crate) mod sim;
mod system;
mod time;
mod udp_source;

pub(crate) use blocking::{Blocking, Job, Lookup, Wanted};
pub(crate) use chunk::{Chunk, ChunkSource, Progress};
pub(crate) use datagrams::{Origin, Outgoing, Received, Route, SEND_BATCH};
pub(crate) use net::{CloseMode, Detached, Net, Output, PEEK_SIZE};
pub use options::Interface;
pub(crate) use options::{Binding, Keepalive, SocketOptions, UdpBinding, UdpCommand};
pub(crate) use os::FileSender;
pub use pipe::Pipe;
pub(crate) use pipe::{OpenedPipe, PipeEnd};
pub(crate) use process::{Child, ChildControl, ProcessGroup};
pub(crate) use reactor::{Event, Interest, Reactor, Readable, Token, Wait};
pub(crate) use sent_file::SentFile;
pub use system::Signal;
pub(crate) use system::{Isolation, Launch, System, TerminalSize};
pub(crate) use time::TimeSource;
pub(crate) use udp_source::UdpSource;

use crate::base::id::StreamId;
use std::fmt::Display;
use std::io::{self, IoSlice};
use std::ops::Deref;
use std::rc::Rc;

pub(crate) trait Driver: Reactor + Net + Blocking + System {}

impl<D: Reactor + Net + Blocking + System> Driver for D {}

/// A loop's driver.
#[derive(Clone)]
pub(crate) enum SharedDriver {
    Os(Rc<os::OsDriver>),
    #[cfg(feature = "sim")]
    Sim(Rc<sim::SimDriver>),
    Journal(replay::SharedJournal),
}

/// The calls of every turn are direct and inlined, since just after a system call an indirect one is mispredicted, and
/// so is a return.
impl SharedDriver {
    #[inline(always)]
    pub fn wait(&self, wait: Wait, events: &mut Vec<Event>) -> io::Result<()> {
        match self {
            Self::Os(driver) => driver.wait(wait, events),
            _ => (**self).wait(wait, events),
        }
    }

    #[inline(always)]
    pub fn read(&self, token: Token, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Os(driver) => driver.read(token, buffer),
            _ => (**self).read(token, buffer),
        }
    }

    #[inline(always)]
    pub fn write(&self, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self {
            Self::Os(driver) => driver.write(token, slices),
            _ => (**self).write(token, slices),
        }
    }
}

/// What a recording has to know of besides the driver's own calls.
impl SharedDriver {
    #[inline(always)]
    pub fn journal(&self) -> Option<&replay::Journal> {
        if let Self::Journal(journal) = self { Some(journal) } else { None }
    }

    #[inline(always)]
    pub fn note_output(&self, stream: StreamId, output: Output, data: &[u8]) {
        if let Some(journal) = self.journal() {
            journal.note_output(stream, output, data);
        }
    }

    /// Comes before something that a replay could not repeat.
    pub fn end_recording(&self, reason: impl Display) {
        if let Some(journal) = self.journal() {
            journal.stop(reason);
        }
    }

    /// Comes before a shutdown, or the reset of a failed reply.
    pub fn note_ending(&self) {
        if let Some(journal) = self.journal() {
            journal.note_ending();
        }
    }

    /// True in the replay of a recording of format 1, whose loop had other rules for what it calls when, and how long
    /// it waits.
    pub fn has_old_turns(&self) -> bool {
        self.journal().is_some_and(replay::Journal::has_old_turns)
    }

    pub fn is_recorded(&self) -> bool {
        self.journal().is_some()
    }

    pub fn has_stopped_recording(&self) -> bool {
        self.journal().is_some_and(replay::Journal::has_stopped_recording)
    }

    /// What a layer has made of a tagged write.
    pub fn note_tagged(&self, encoded: &[u8]) {
        if let Some(journal) = self.journal() {
            journal.note_tagged(encoded);
        }
    }

    pub fn is_replay(&self) -> bool {
        self.journal().is_some_and(replay::Journal::is_replay)
    }
}

impl Deref for SharedDriver {
    type Target = dyn Driver;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Os(driver) => &**driver,
            #[cfg(feature = "sim")]
            Self::Sim(driver) => &**driver,
            Self::Journal(journal) => journal.as_driver(),
        }
    }
}
