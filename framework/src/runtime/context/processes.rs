//! Methods for child processes.

use super::Scope;
use crate::base::error::{Error, Result};
use crate::base::id::ProcessId;
use crate::driver::Signal;
use crate::runtime::recorded::taped;
use crate::source::process::{Process, ProcessOptions};
use std::process::Command;

/// # Child processes
///
/// When the handler that owns a process stops, the process is killed and `on_exit` is not called. Its descendants are
/// killed too, even if the process itself has already exited. Only daemons that have left both their parent and their
/// process group survive. [`ProcessOptions::own_group`] and [`detached`](ProcessOptions::detached) opt out. Processes
/// are always reaped. In a program that inherits orphans, as the first process of a container does, so are the
/// descendants that it kills, and the members of a child's own process group.
///
/// A process that the input of a connection or a [`Pipe`](crate::Pipe) starts counts as one of that stream's
/// [tasks](crate::StreamOptions::task_limit) until its `on_exit`, unless it is detached. So the stream stays open for its
/// answer after the peer's EOF, and in a shutdown. Its pipes pause that source as [connections](Self::connect) do.
///
/// One that `on_accept` starts counts too, unless it has a piped stdin or a terminal. For such a process, close its
/// stdin in the client's `on_eof`, and the client in `on_exit`.
///
/// To let a process exit cleanly during a shutdown, signal it in [`on_shutdown`](crate::Handler::on_shutdown) and stop
/// the handler in `on_exit`.
///
/// A process inherits none of the loop's file descriptors, and no blocked signals. One small thread waits for each
/// process.
///
/// If this program has a terminal, the process shares it: it can prompt there, and Ctrl-C reaches it. Its orphans are
/// then found by a variable `MAYPOLE_CHILD_OF_…`, so one that has cleared its environment survives. Otherwise it leads a
/// process group, which takes a `fork`: that is slow in a program with gigabytes of memory. On Windows it is in a job
/// object.
impl<A: ?Sized> Scope<'_, A> {
    /// Starts `command` as a child process.
    ///
    /// Each [piped](std::process::Stdio::piped) standard stream becomes a stream owned by this handler.
    /// [`on_exit`](crate::Handler::on_exit) is called when the process exits. Returns an error if the program cannot be
    /// run. Each start may add a hook to `command`, so make a new one each time.
    pub fn spawn_process(&mut self, command: &mut Command) -> Result<Process, Error> {
        self.spawn_process_with(command, &ProcessOptions::new())
    }

    /// Like [`spawn_process`](Self::spawn_process), with options.
    pub fn spawn_process_with(&mut self, command: &mut Command, options: &ProcessOptions) -> Result<Process, Error> {
        taped!(self.spawn_process(*command) => {
            let spawned = self.state.processes.spawn(self.me, command, options, &mut self.state.streams);
            spawned.inspect(|process| self.state.note_process(self.key(), process, options.is_detached))
        })
    }

    /// Kills the process and its descendants immediately, as `SIGKILL` does.
    ///
    /// Killing a process that has already exited succeeds until its `on_exit` is called, and after that for as long as
    /// it has descendants.
    ///
    /// After a kill, `on_exit` waits only 250 ms for a paused output stream, so a slow reader cannot delay it further.
    /// The remaining output is delivered to `on_read` afterwards, unless the stream is closed.
    pub fn kill_process(&mut self, process: ProcessId) -> Result<(), Error> {
        taped!(self.kill_process(process) => self.state.processes.signal(process.0, None))
    }

    /// Sends the process a signal that it can catch. Unsupported on Windows.
    ///
    /// `on_exit` still waits until all of the process's output has been delivered, even if a slow reader has paused
    /// that output. [`kill_process`](Self::kill_process) ends the wait.
    pub fn signal_process(&mut self, process: ProcessId, signal: Signal) -> Result<(), Error> {
        taped!(self.signal_process(process, signal) => self.state.processes.signal(process.0, Some(signal)))
    }
}
