//! Finding a child's descendants on Unix, where no process group of its own holds them all.

use rustix::process::{self, Pid, Signal};
use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io};

/// Each is stopped before its children are listed, so that it can neither start another nor free their ids.
pub(super) fn kill_with_descendants(root: Pid) {
    let mut unlisted = vec![root];
    let mut stopped = Vec::new();
    while let Some(pid) = unlisted.pop() {
        if process::kill_process(pid, Signal::STOP).is_ok() {
            unlisted.extend(children_of(pid));
            stopped.push(pid);
        }
    }
    for pid in stopped.into_iter().rev() {
        _ = process::kill_process(pid, Signal::KILL);
    }
}

#[cfg(not(target_vendor = "apple"))]
fn children_of(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{}/task", parent.as_raw_pid())).into_iter().flatten().flatten();
    let lists: Vec<_> = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(parse_pid).collect()
}

#[cfg(target_vendor = "apple")]
#[allow(unsafe_code)]
fn children_of(parent: Pid) -> Vec<Pid> {
    let mut ids: [libc::pid_t; 4096] = [0; _];
    // SAFETY: the call writes no more bytes than it is told of.
    unsafe { libc::proc_listchildpids(parent.as_raw_pid(), ids.as_mut_ptr().cast(), size_of_val(&ids) as i32) };
    ids.into_iter().map_while(Pid::from_raw).collect()
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

/// An environment variable, which a child's descendants inherit. It finds those whose parents have exited.
pub(crate) struct Mark {
    /// It has our id, since a descendant may use this library too.
    name: String,
    value: String,
    /// When it was first asked for its bearers, which is at the child's exit.
    first_asked: OnceCell<Instant>,
}

/// A process shows no environment while it starts a program, as one that was left behind by a child often just does.
const DOUBT: Duration = Duration::from_millis(1500);
/// All marks are checked together, and one search serves them.
const SEARCH_LIFE: Duration = Duration::from_millis(250);

thread_local! {
    static LATEST_SEARCH: RefCell<Option<(Instant, HashSet<String>)>> = const { RefCell::new(None) };
}

impl Mark {
    pub(super) fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self {
            name: format!("MAYPOLE_CHILD_OF_{}", std::process::id()),
            value: COUNT.fetch_add(1, Relaxed).to_string(),
            first_asked: OnceCell::new(),
        }
    }

    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let child = command.env(&self.name, &self.value).spawn();
        command.env_remove(&self.name);
        child
    }

    /// The bearers of all our marks, with their values. Only those in our process group count, as a daemon leaves its
    /// group in order to be left alone. This needs `/proc`.
    fn search(&self) -> impl Iterator<Item = (Pid, String)> {
        let prefix = format!("{}=", self.name);
        let our_group = process::getpgrp().as_raw_pid();
        let with_value = move |pid: Pid| {
            let environment = fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).ok()?;
            let value = environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(prefix.as_bytes()))?;
            Some((pid, String::from_utf8_lossy(value).into_owned()))
        };
        let folders = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = folders.filter_map(|folder| parse_pid(folder.file_name().to_str()?));
        all.filter(move |&pid| group_of(pid) == our_group).filter_map(with_value)
    }

    pub(super) fn bearers(&self) -> Vec<Pid> {
        self.search().filter(|(_, value)| *value == self.value).map(|(pid, _)| pid).collect()
    }

    pub(super) fn may_have_bearers(&self) -> bool {
        if self.first_asked.get_or_init(Instant::now).elapsed() < DOUBT {
            return true;
        }
        LATEST_SEARCH.with_borrow_mut(|latest| {
            latest.take_if(|(time, _)| time.elapsed() > SEARCH_LIFE);
            let (_, values) =
                latest.get_or_insert_with(|| (Instant::now(), self.search().map(|(_, value)| value).collect()));
            values.contains(&self.value)
        })
    }

    /// False if there were none.
    pub(super) fn kill_bearers(&self) -> bool {
        // One that exits during a search may leave a child that the search has passed.
        let mut killed = HashSet::new();
        loop {
            let count = killed.len();
            for pid in self.bearers().into_iter().filter(|&pid| killed.insert(pid)) {
                kill_with_descendants(pid);
            }
            if killed.len() == count {
                return count > 0;
            }
        }
    }
}

/// Not through `rustix`, which has no value for the zero that the kernel's own threads give.
#[allow(unsafe_code)]
fn group_of(pid: Pid) -> libc::pid_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::getpgid(pid.as_raw_pid()) }
}
