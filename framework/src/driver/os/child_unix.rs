//! What `std` lacks for child processes, on Unix.

use super::signals::number;
use crate::driver::Signal;
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, WaitId, WaitIdOptions};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{io, mem, ptr};

pub(super) fn prepare(command: &mut Command, leads_group: bool) -> io::Result<()> {
    if leads_group {
        command.process_group(0);
    }
    unblock_signals(command);
    Ok(())
}

/// A child inherits the signals that this thread blocks. Undoing that costs a `fork`, so it is done only if there are any.
#[allow(unsafe_code)]
fn unblock_signals(command: &mut Command) {
    // SAFETY: all zeroes is a valid signal set, and each call gets pointers to live ones, or null. The closure makes one
    // call, which is safe between `fork` and `exec`.
    unsafe {
        let (mut blocked, mut none) = mem::zeroed();
        libc::sigemptyset(&raw mut none);
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &raw mut blocked);
        if (1..=64).any(|signal| libc::sigismember(&raw const blocked, signal) == 1) {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &raw const none, ptr::null_mut());
                Ok(())
            });
        }
    }
}

pub(super) fn id(child: &Child) -> Pid {
    Pid::from_child(child)
}

/// An error will meet the loop too, when it asks for the status.
pub(super) fn wait_for_exit(pid: Pid) {
    let _ = retry_on_intr(|| process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
}

pub(super) fn signal(child: &mut Child, leads_group: bool, signal: Option<Signal>) -> io::Result<()> {
    let signal = process::Signal::from_named_raw(signal.map_or(libc::SIGKILL, number)).ok_or(Errno::INVAL)?;
    // It may have left its group, and macOS refuses a group that has only the dead in it.
    if leads_group && process::kill_process_group(id(child), signal).is_ok() {
        return Ok(());
    }
    match process::kill_process(id(child), signal) {
        Err(Errno::SRCH) => Ok(()),
        result => Ok(result?),
    }
}
