//! What `std` lacks for child processes, on Unix.

use super::descendants::{self, Mark};
use super::orphans::{self, group_of};
use super::signals::number;
use super::{native, pty};
use crate::driver::{Isolation, Launch, PipeEnd, Signal};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, WaitId, WaitIdOptions};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, mem, ptr, thread};

/// How often a child that is stopped is checked, where waiting returns for that too.
const WHILE_STOPPED: Duration = Duration::from_millis(50);
const LAST_SIGNAL: libc::c_int = 64;

/// What the child does between `fork` and `exec`.
struct SetUp {
    isolation: Isolation,
    terminal: Option<OwnedFd>,
    our_group: libc::pid_t,
}

/// Also returns the master of the child's terminal, if it has one.
pub(super) fn spawn(command: &mut Command, launch: Launch) -> io::Result<(Child, Option<Group>, Option<PipeEnd>)> {
    // Only our own group may read our terminal, and any program may ask for a password there.
    let mark = (launch.isolation == Isolation::Descendants && has_terminal()).then(Mark::new);
    let isolation = if mark.is_some() { Isolation::None } else { launch.isolation };
    let (master, terminal) = match isolation {
        Isolation::Terminal(size) => Some(pty::open(size)?).unzip(),
        _ => (None, None),
    };
    // A `Command` forgets no setting, so the set-up is one that ends with this call.
    let set_up = Arc::new(SetUp { isolation, terminal, our_group: group_of(process::getpid()) });
    // It costs a `fork`, so it is added only if there is something to do.
    if isolation != Isolation::None || blocks_signals() {
        add_set_up(command, Arc::downgrade(&set_up));
    }
    let child = match &mark {
        Some(mark) => mark.spawn(command)?,
        None => orphans::spawn(command)?,
    };
    let leader = id(&child);
    let shares_signals = launch.isolation != Isolation::Descendants;
    let group = match mark {
        // The command may have asked for a group.
        Some(mark) if !leads_group(leader) => Some(Group::Marked(mark)),
        _ => (launch.isolation != Isolation::None).then_some(Group::Own { leader, shares_signals }),
    };
    Ok((child, group, master.map(native::pipe_reader)))
}

fn leads_group(pid: Pid) -> bool {
    group_of(pid) == pid.as_raw_pid()
}

fn has_terminal() -> bool {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty").is_ok()
}

#[allow(unsafe_code)]
fn blocks_signals() -> bool {
    // SAFETY: all zeroes is a valid signal set, and each call gets a pointer to a live one, or null.
    unsafe {
        let mut blocked = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &raw mut blocked);
        (1..=LAST_SIGNAL).any(|signal| libc::sigismember(&raw const blocked, signal) == 1)
    }
}

#[allow(unsafe_code)]
fn add_set_up(command: &mut Command, set_up: Weak<SetUp>) {
    let check = |result| if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) };
    // SAFETY: the closure makes only calls that are safe between `fork` and `exec`. It frees nothing, since `spawn`
    // has the other reference. All zeroes is a valid signal set.
    unsafe {
        command.pre_exec(move || {
            let Some(set_up) = set_up.upgrade() else { return Ok(()) };
            // A child inherits the signals that its parent's thread blocks.
            let mut none = mem::zeroed();
            libc::sigemptyset(&raw mut none);
            libc::sigprocmask(libc::SIG_SETMASK, &raw const none, ptr::null_mut());
            match set_up.isolation {
                Isolation::None => {}
                // The program's own `pre_exec` may have done it, and it cannot be done twice.
                _ if libc::getsid(0) == libc::getpid() => {}
                // The command has chosen a group.
                Isolation::Descendants if libc::getpgrp() != set_up.our_group => {}
                Isolation::Descendants | Isolation::Group => check(libc::setpgid(0, 0))?,
                Isolation::Session | Isolation::Terminal(_) => check(libc::setsid())?,
            }
            if let Some(terminal) = &set_up.terminal {
                // Under `nohup` or a shell's `&` it would inherit ignored signals, and survive Ctrl-C and a hang-up.
                for signal in 1..=LAST_SIGNAL {
                    libc::signal(signal, libc::SIG_DFL);
                }
                process::ioctl_tiocsctty(terminal)?;
                for standard in 0..3 {
                    check(libc::dup2(terminal.as_raw_fd(), standard))?;
                }
            }
            Ok(())
        });
    }
}

pub(super) fn id(child: &Child) -> Pid {
    Pid::from_child(child)
}

pub(super) fn wait_for_exit(pid: Pid) {
    wait_until_ended(pid, WaitIdOptions::EXITED);
}

/// An error will meet the loop too, when it asks for the status.
fn wait_until_ended(pid: Pid, events: WaitIdOptions) {
    let wait = || retry_on_intr(|| process::waitid(WaitId::Pid(pid), events | WaitIdOptions::NOWAIT));
    // macOS returns for a child that is only stopped, though that was not asked for.
    while wait().ok().flatten().is_some_and(|status| !(status.exited() || status.killed() || status.dumped())) {
        thread::sleep(WHILE_STOPPED);
    }
}

fn os_signal(signal: Option<Signal>) -> io::Result<process::Signal> {
    Ok(process::Signal::from_named_raw(signal.map_or(libc::SIGKILL, number)).ok_or(Errno::INVAL)?)
}

pub(super) fn signal(child: &mut Child, group: Option<&Group>, signal: Option<Signal>) -> io::Result<()> {
    let pid = id(child);
    if signal.is_none() && group.is_some() {
        descendants::kill_with_descendants(pid);
    }
    // It may have left its group, and macOS refuses a group that has only the dead in it.
    if group.is_some_and(|group| group.signal(signal).is_ok()) && leads_group(pid) {
        return Ok(());
    }
    match process::kill_process(pid, os_signal(signal)?) {
        Err(Errno::SRCH) => Ok(()),
        result => Ok(result?),
    }
}

/// A child's descendants, even those whose parents have exited.
pub(crate) enum Group {
    /// A process group.
    Own {
        leader: Pid,
        /// All of it gets the signals for its leader, and not only a kill.
        shares_signals: bool,
    },
    /// They share our process group.
    Marked(Mark),
}

impl Group {
    /// `None` kills its members. `NotFound` if it reaches none.
    pub fn signal(&self, signal: Option<Signal>) -> io::Result<()> {
        match self {
            &Self::Own { leader, shares_signals } if shares_signals || signal.is_none() => {
                Ok(process::kill_process_group(leader, os_signal(signal)?)?)
            }
            Self::Marked(mark) if signal.is_none() && mark.kill_bearers() => Ok(()),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// For once the leader has been reaped.
    pub fn has_members(&self) -> bool {
        match *self {
            // No process gets the group's number while it has members, so one that has it shows that the group is another.
            Self::Own { leader, .. } => {
                process::test_kill_process_group(leader).is_ok()
                    && process::test_kill_process(leader) == Err(Errno::SRCH)
            }
            Self::Marked(ref mark) => mark.may_have_bearers(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_returns_for_a_stopped_child_goes_on_until_its_end() {
        let mut child = Command::new("sh").args(["-c", "kill -STOP $$"]).spawn().unwrap();
        let pid = id(&child);
        process::waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT).unwrap();
        let waiter = thread::spawn(move || {
            wait_until_ended(pid, WaitIdOptions::EXITED | WaitIdOptions::STOPPED);
            child.try_wait().unwrap()
        });
        // Time for a wait that is wrong to return.
        thread::sleep(2 * WHILE_STOPPED);
        process::kill_process(pid, process::Signal::CONT).unwrap();
        assert!(waiter.join().unwrap().is_some_and(|status| status.success()));
    }
}
