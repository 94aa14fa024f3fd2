//! `System` on the operating system.

use super::{OsDriver, allocator, child, native};
use crate::base::table::Index;
use crate::driver::{Child, Launch, OpenedPipe, PipeEnd, Signal, System, TerminalSize};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::process::Command;
use std::task::Waker;

#[cfg(unix)]
pub(super) fn descriptor_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

#[cfg(windows)]
fn descriptor_limit() -> usize {
    usize::MAX
}

impl System for OsDriver {
    fn is_simulated(&self) -> bool {
        false
    }

    fn seed(&self) -> u64 {
        RandomState::new().hash_one(())
    }

    fn descriptor_limit(&self) -> usize {
        descriptor_limit()
    }

    fn trim_memory(&self) {
        allocator::trim(&self.lookups);
    }

    fn spawn(&self, command: &mut Command, launch: Launch, on_exit: Waker) -> io::Result<Child> {
        child::spawn(command, launch, on_exit)
    }

    fn resize_terminal(&self, stream: Index, size: TerminalSize) -> io::Result<()> {
        self.pipes.borrow().resize(stream, size)
    }

    fn open_pipe(&self, stream: Index, pipe: PipeEnd) -> io::Result<OpenedPipe> {
        self.pipes.borrow_mut().open(stream, pipe)
    }

    fn add_foreign(&self, watch: Index, descriptor: native::Duplicate, is_edge: bool) -> io::Result<()> {
        self.foreign.borrow_mut().add(watch, descriptor, is_edge)
    }

    fn watch_signal(&self, signal: Signal) -> io::Result<()> {
        self.signals.borrow_mut().watch(signal)
    }

    fn unwatch_signal(&self, signal: Signal) {
        self.signals.borrow_mut().unwatch(signal);
    }
}
