//! Reaping a child's descendants in a program that inherits orphans, as the first process of a container does.

use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, WaitId, WaitIdOptions};
use std::thread;

const STACK: usize = 64 * 1024;

fn inherits_orphans() -> bool {
    #[cfg(target_os = "linux")]
    if process::child_subreaper().is_ok_and(|is_set| is_set.is_some()) {
        return true;
    }
    process::getpid().is_init()
}

/// False if no child matches.
fn wait(id: WaitId<'_>, options: WaitIdOptions) -> bool {
    retry_on_intr(|| process::waitid(id.clone(), WaitIdOptions::EXITED | options)).is_ok()
}

fn on_thread(work: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name("maypole-orphans".into()).stack_size(STACK).spawn(work) {
        log::warn!("cannot reap a child's descendants: {error}");
    }
}

/// Reaps the other members of a group as they end. Its leader must have been reaped.
pub(super) fn reap_group(leader: Pid) {
    let group = move || WaitId::Pgid(Some(leader));
    if inherits_orphans() && wait(group(), WaitIdOptions::NOHANG) {
        on_thread(move || while wait(group(), WaitIdOptions::empty()) {});
    }
}

/// Reaps processes that have been killed, which must be listed after their parents. `child` is left to its owner.
pub(super) fn reap_killed(killed: Vec<Pid>, child: Option<Pid>) {
    if killed.iter().any(|&pid| Some(pid) != child) && inherits_orphans() {
        on_thread(move || {
            // Each becomes ours when its parent has ended.
            for pid in killed {
                wait(WaitId::Pid(pid), if Some(pid) == child { WaitIdOptions::NOWAIT } else { WaitIdOptions::empty() });
            }
        });
    }
}
