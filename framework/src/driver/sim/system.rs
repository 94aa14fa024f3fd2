//! `System` on the simulated network.

use super::{SimDriver, unsupported};
use crate::base::table::Index;
use crate::driver::{Child, Launch, OpenedPipe, PipeEnd, Signal, System, TerminalSize, os};
use std::io;
use std::process::Command;
use std::task::Waker;

impl System for SimDriver {
    fn is_simulated(&self) -> bool {
        true
    }

    fn note(&self, text: &dyn std::fmt::Display) {
        let text = text.to_string();
        self.world.borrow_mut().record(self.host, format_args!("note: {text}"));
    }

    fn note_message(&self, text: &str) {
        self.world.borrow_mut().record(self.host, format_args!("the message is {text}"));
    }

    fn seed(&self) -> u64 {
        self.world.borrow_mut().rng.number(0..=u64::MAX)
    }

    fn descriptor_limit(&self) -> usize {
        self.world.borrow().hosts[self.host].descriptor_limit
    }

    fn trim_memory(&self) {}

    fn spawn(&self, _: &mut Command, _: Launch, _: Waker) -> io::Result<Child> {
        unsupported("a child process")
    }

    fn resize_terminal(&self, _: Index, _: TerminalSize) -> io::Result<()> {
        unsupported("a terminal")
    }

    fn open_pipe(&self, _: Index, _: PipeEnd) -> io::Result<OpenedPipe> {
        unsupported("a pipe")
    }

    fn add_foreign(&self, _: Index, _: os::native::Duplicate, _: bool) -> io::Result<()> {
        unsupported("a real descriptor")
    }

    fn watch_signal(&self, signal: Signal) -> io::Result<()> {
        self.world.borrow_mut().process(self.place).watched_signals.insert(signal);
        Ok(())
    }

    fn unwatch_signal(&self, signal: Signal) {
        self.world.borrow_mut().process(self.place).watched_signals.remove(&signal);
    }
}
