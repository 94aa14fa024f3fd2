//! Reaping a child's descendants in a program that inherits orphans, as the first process of a container does.

use crate::base::lock::lock;
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, RawPid, WaitId, WaitIdOptions};
use std::collections::BTreeMap;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::Duration;
use std::{io, thread};

const STACK: usize = 64 * 1024;
/// A wait for a group would not end when its last member leaves it.
const GROUP_CHECK: Duration = Duration::from_millis(100);

/// Our own children, whose statuses are for their owners, with their groups.
static CHILDREN: Mutex<BTreeMap<RawPid, RawPid>> = Mutex::new(BTreeMap::new());

fn inherits_orphans() -> bool {
    #[cfg(target_os = "linux")]
    if process::child_subreaper().is_ok_and(|is_set| is_set.is_some()) {
        return true;
    }
    process::getpid().is_init()
}

pub(super) fn spawn(command: &mut Command) -> io::Result<Child> {
    if !inherits_orphans() {
        return command.spawn();
    }
    // Under the lock, since it may end at once.
    let mut children = lock(&CHILDREN);
    let child = command.spawn()?;
    let pid = Pid::from_child(&child);
    children.insert(pid.as_raw_pid(), group_of(pid));
    Ok(child)
}

/// Reaps the other members of the child's group as they end.
pub(super) fn on_reaped(child: Pid) {
    let is_known = lock(&CHILDREN).remove(&child.as_raw_pid()).is_some();
    if is_known && reap_members(child) {
        on_thread(move || {
            while reap_members(child) {
                thread::sleep(GROUP_CHECK);
            }
        });
    }
}

/// False once we have no child in the group.
fn reap_members(leader: Pid) -> bool {
    let children = lock(&CHILDREN);
    if children.values().any(|&group| group == leader.as_raw_pid()) {
        return true;
    }
    loop {
        match process::waitid(WaitId::Pgid(Some(leader)), WaitIdOptions::EXITED | WaitIdOptions::NOHANG) {
            Ok(Some(_)) => {}
            left => return left.is_ok(),
        }
    }
}

/// Parents must be listed first: each process becomes ours when its parent has ended.
pub(super) fn reap_killed(killed: Vec<Pid>) {
    let is_ours = |pid: Pid| lock(&CHILDREN).contains_key(&pid.as_raw_pid());
    if !inherits_orphans() || killed.iter().copied().all(is_ours) {
        return;
    }
    on_thread(move || {
        for pid in killed {
            let keep = if is_ours(pid) { WaitIdOptions::NOWAIT } else { WaitIdOptions::empty() };
            _ = retry_on_intr(|| process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | keep));
        }
    });
}

fn on_thread(work: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name("maypole-orphans".into()).stack_size(STACK).spawn(work) {
        log::warn!("cannot reap a child's descendants: {error}");
    }
}

/// Not through `rustix`, which has no value for the zero of a kernel's thread, or of a leader in another namespace.
#[allow(unsafe_code)]
pub(super) fn group_of(pid: Pid) -> libc::pid_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::getpgid(pid.as_raw_pid()) }
}
