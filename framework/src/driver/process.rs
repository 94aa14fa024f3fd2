//! A child process, as a driver gives it.

use super::{PipeEnd, Signal};
use std::io;
use std::process::ExitStatus;

pub(crate) struct Child {
    pub pid: u32,
    /// Its stdin, stdout and stderr, where the command asked for a pipe, and the master of its terminal.
    pub pipes: [Option<PipeEnd>; 4],
    pub control: Box<dyn ChildControl>,
}

pub(crate) trait ChildControl {
    /// `None` kills it.
    fn signal(&self, signal: Option<Signal>) -> io::Result<()>;
    /// For once it has exited. Also returns its group, if that has other members left.
    fn reap(self: Box<Self>) -> (io::Result<ExitStatus>, Option<Box<dyn ProcessGroup>>);
}

pub(crate) trait ProcessGroup {
    /// `None` kills its members. `NotFound` if it turns out to have none.
    fn signal(&self, signal: Option<Signal>) -> io::Result<()>;
    /// For once its leader has been reaped.
    fn has_members(&self) -> bool;
}
