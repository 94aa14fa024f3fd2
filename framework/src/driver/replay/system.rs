//! `System` for a journal.

use super::blocking::relay;
use super::{Journal, Op, Outside, Source};
use crate::base::table::Index;
use crate::driver::os::{native, recording};
use crate::driver::{
    Child, ChildControl, Launch, OpenedPipe, PipeEnd, ProcessGroup, Readable, Signal, System, TerminalSize, Token,
};
use std::io;
use std::process::{Command, ExitStatus};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Wake, Waker};

/// A child process, or its group. A replay has no `real` one.
struct Recorded<T> {
    journal: Rc<Journal>,
    source: Source,
    real: Option<T>,
}

impl<T> Recorded<T> {
    fn kill(&self, signal: Option<Signal>, real: impl FnOnce(&T) -> io::Result<()>) -> io::Result<()> {
        let name = signal.map_or("SIGKILL".into(), |signal| signal.to_string());
        self.journal.call_io(Op::Kill, self.source, &name, || self.real.as_ref().map_or(Ok(()), real)).unwrap_or(Ok(()))
    }
}

impl ChildControl for Recorded<Box<dyn ChildControl>> {
    fn signal(&self, signal: Option<Signal>) -> io::Result<()> {
        self.kill(signal, |child| child.signal(signal))
    }

    fn reap(self: Box<Self>) -> (io::Result<ExitStatus>, Option<Box<dyn ProcessGroup>>) {
        let Self { journal, source, real } = *self;
        let (status, group) = real.map(ChildControl::reap).unzip();
        let group = group.flatten();
        let parts = || status.unwrap_or_else(|| journal.absent()).map(recording::status_to_parts);
        let status = journal.call_io(Op::Status, source, "", parts).unwrap_or_else(|| journal.absent());
        let has_group = journal.call(Op::GroupAlive, source, "", || group.is_some()) == Some(true);
        (
            status.map(recording::status_from_parts),
            has_group.then(|| Box::new(Recorded { journal, source, real: group }) as _),
        )
    }
}

impl ProcessGroup for Recorded<Box<dyn ProcessGroup>> {
    fn signal(&self, signal: Option<Signal>) -> io::Result<()> {
        self.kill(signal, |group| group.signal(signal))
    }

    fn has_members(&self) -> bool {
        let real = || self.real.as_ref().is_some_and(|group| group.has_members());
        self.journal.call(Op::GroupAlive, self.source, "", real) == Some(true)
    }
}

struct ExitRelay(Arc<Outside>, Source, Waker);

impl Wake for ExitRelay {
    fn wake(self: Arc<Self>) {
        let on_exit = self.2.clone();
        relay(&self.0, self.1, Ok((None, Vec::new())), || on_exit.wake());
    }
}

impl System for Journal {
    fn is_simulated(&self) -> bool {
        self.inner.is_simulated()
    }

    fn note(&self, text: &dyn std::fmt::Display) {
        self.inner.note(text);
    }

    fn note_message(&self, text: &str) {
        self.inner.note_message(text);
    }

    fn seed(&self) -> u64 {
        self.seed
    }

    /// It is not recorded, and must be the same in a replay.
    fn descriptor_limit(&self) -> usize {
        usize::MAX
    }

    fn trim_memory(&self) {
        self.inner.trim_memory();
    }

    fn spawn(&self, command: &mut Command, launch: Launch, on_exit: Waker) -> io::Result<Child> {
        // Without its arguments, which may hold secrets.
        let program = command.get_program().to_string_lossy().into_owned();
        let mut real = None;
        let (source, (pid, has_pipes)) = self.open(Op::Spawn, 0, &program, |source| {
            let on_exit = Arc::new(ExitRelay(self.outside.clone(), source, on_exit.clone()));
            let child = real.insert(self.inner.spawn(command, launch, on_exit.into())?);
            Ok((child.pid, child.pipes.each_ref().map(Option::is_some)))
        })?;
        let (pipes, real) = real.map(|child| (child.pipes, child.control)).unzip();
        let pipes = pipes.unwrap_or_else(|| {
            self.await_result(source, None, |_| {
                on_exit.wake();
                Ok(())
            });
            has_pipes.map(|has_pipe| has_pipe.then(|| PipeEnd::Reader(Box::new(io::empty()))))
        });
        Ok(Child { pid, pipes, control: Box::new(Recorded { journal: self.shared(), source, real }) })
    }

    fn resize_terminal(&self, stream: Index, size: TerminalSize) -> io::Result<()> {
        self.control(Token::Stream(stream), || self.inner.resize_terminal(stream, size))
    }

    fn open_pipe(&self, stream: Index, pipe: PipeEnd) -> io::Result<OpenedPipe> {
        let (source, (is_ready, can_write)) = self.open(Op::OpenPipe, 0, "", |_| {
            let OpenedPipe { readable, can_write } = self.inner.open_pipe(stream, pipe)?;
            Ok((readable.map(|readable| readable != Readable::No), can_write))
        })?;
        self.bind(Token::Stream(stream), source);
        let readable = is_ready.map(|is_ready| if is_ready { Readable::UntilBlocked } else { Readable::No });
        Ok(OpenedPipe { readable, can_write })
    }

    fn add_foreign(&self, watch: Index, descriptor: native::Duplicate, is_edge: bool) -> io::Result<()> {
        self.stop("a handler watches a descriptor, and does its own I/O on it");
        if self.is_replay() { Ok(()) } else { self.inner.add_foreign(watch, descriptor, is_edge) }
    }

    fn watch_signal(&self, signal: Signal) -> io::Result<()> {
        self.call_io(Op::WatchSignal, 0, &signal.to_string(), || self.inner.watch_signal(signal)).unwrap_or(Ok(()))
    }

    fn unwatch_signal(&self, signal: Signal) {
        if !self.is_replay() {
            self.inner.unwatch_signal(signal);
        }
    }
}
