//! Child processes. A thread waits for each one alone, so no other child's status is ever taken.
//!
//! The thread leaves the child unreaped, which keeps its pid from being reused while it may still be sent a signal.

use super::child_calls::{self as calls, Group};
use super::native;
use crate::base::error::catch;
use crate::base::lock::lock;
use crate::driver::{Child, ChildControl, Launch, ProcessGroup, Signal};
use std::io;
use std::process::{self, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread;

const STACK: usize = 128 * 1024;

/// Whoever is last to drop it, the thread or the loop, reaps the child.
struct Shared(Mutex<process::Child>);

impl Drop for Shared {
    fn drop(&mut self) {
        let child = &mut *lock(&self.0);
        let _ = child.try_wait();
        #[cfg(unix)]
        super::orphans::on_reaped(calls::id(child));
    }
}

struct Control {
    shared: Arc<Shared>,
    group: Option<Group>,
}

pub(super) fn spawn(command: &mut Command, launch: Launch, on_exit: Waker) -> io::Result<Child> {
    // The thread comes first, since a child that was started could not be taken back.
    let (sender, started) = crossbeam_channel::bounded::<Arc<Shared>>(1);
    thread::Builder::new().name("maypole-child".into()).stack_size(STACK).spawn(move || {
        if let Ok(shared) = started.recv() {
            let id = calls::id(&lock(&shared.0));
            calls::wait_for_exit(id);
            on_exit.wake();
        }
    })?;
    // `std` panics when it cannot reap a child whose `exec` failed, as it cannot while SIGCHLD is ignored.
    let lost = |_| io::Error::other("it did not start, and other code took the reason, as ignoring SIGCHLD does");
    let (mut child, group, terminal) = catch(|| calls::spawn(command, launch)).map_err(lost)??;
    let stdout = child.stdout.take().map(native::pipe_reader);
    let stderr = child.stderr.take().map(native::pipe_reader);
    let pid = child.id();
    let stdin = child.stdin.take().map(native::pipe_writer);
    // A terminal replaces the others.
    let pipes = if terminal.is_some() { [None, None, None, terminal] } else { [stdin, stdout, stderr, None] };
    let shared = Arc::new(Shared(Mutex::new(child)));
    let _ = sender.send(shared.clone());
    Ok(Child { pid, pipes, control: Box::new(Control { shared, group }) })
}

impl ChildControl for Control {
    fn signal(&self, signal: Option<Signal>) -> io::Result<()> {
        calls::signal(&mut lock(&self.shared.0), self.group.as_ref(), signal)
    }

    fn reap(self: Box<Self>) -> (io::Result<ExitStatus>, Option<Box<dyn ProcessGroup>>) {
        let waited = lock(&self.shared.0).try_wait();
        let status =
            waited.and_then(|status| status.ok_or_else(|| io::Error::other("the system would not wait for it")));
        (status, self.group.filter(Group::has_members).map(|group| Box::new(group) as _))
    }
}

impl ProcessGroup for Group {
    fn signal(&self, signal: Option<Signal>) -> io::Result<()> {
        Group::signal(self, signal)
    }

    fn has_members(&self) -> bool {
        Group::has_members(self)
    }
}
