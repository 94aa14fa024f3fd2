//! Finding a child's descendants on Unix, where no process group of its own holds them all.

use super::orphans::{self, group_of};
use rustix::process::{self, Pid, Signal};
use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// The longest that one kill or search waits for processes that are in the middle of a `fork` or an `exec`.
const PATIENCE: Duration = Duration::from_millis(500);

/// Each is stopped before its children are listed, so that it can neither start another nor free their ids.
pub(super) fn kill_with_descendants(root: Pid) {
    let deadline = Instant::now() + PATIENCE;
    let mut unlisted = vec![root];
    let mut stopped = Vec::new();
    while let Some(pid) = unlisted.pop() {
        if process::kill_process(pid, Signal::STOP).is_ok() {
            // A `fork` that has begun goes on in spite of the signal.
            retry_until(deadline, || threads_of(pid).all(|thread| has_stopped(&thread)).then_some(()));
            unlisted.extend(children_of(pid));
            stopped.push(pid);
        }
    }
    for &pid in stopped.iter().rev() {
        _ = process::kill_process(pid, Signal::KILL);
    }
    orphans::reap_killed(stopped);
}

fn retry_until<T>(deadline: Instant, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    loop {
        let result = attempt();
        if result.is_some() || Instant::now() >= deadline {
            return result;
        }
        thread::sleep(Duration::from_micros(50));
    }
}

fn folder_of(pid: Pid) -> PathBuf {
    format!("/proc/{}", pid.as_raw_pid()).into()
}

fn threads_of(pid: Pid) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder_of(pid).join("task")).into_iter().flatten().flatten().map(|thread| thread.path())
}

/// The fields of a process's or thread's `stat` with these numbers in proc(5), which must be 3 or more.
fn stat_fields<const N: usize>(folder: &Path, numbers: [usize; N]) -> Option<[String; N]> {
    let stat = fs::read(folder.join("stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(')')?;
    let fields: Vec<_> = after_name.split_whitespace().collect();
    Some(numbers.map(|number| fields.get(number - 3).copied().unwrap_or_default().to_owned()))
}

/// Also true if it has ended.
fn has_stopped(thread: &Path) -> bool {
    stat_fields(thread, [3]).is_none_or(|[state]| !matches!(state.as_str(), "R" | "S" | "D"))
}

/// Empty if it cannot be read, and `None` if the process was starting a program, which hides it for a moment.
fn environment_of(pid: Pid) -> Option<Vec<u8>> {
    let folder = folder_of(pid);
    // Where its code and its stack start. The kernel sets the first after the environment.
    let layout = || stat_fields(&folder, [26, 28]);
    let before = layout();
    let Ok(environment) = fs::read(folder.join("environ")) else { return Some(Vec::new()) };
    let has_memory = || stat_fields(&folder, [23]).is_some_and(|[size]| size != "0");
    let is_loading = before.as_ref().is_some_and(|[code, _]| code == "0") && has_memory();
    (!is_loading && layout() == before).then_some(environment)
}

#[cfg(not(target_vendor = "apple"))]
fn children_of(parent: Pid) -> Vec<Pid> {
    let lists = threads_of(parent).filter_map(|thread| fs::read_to_string(thread.join("children")).ok());
    let lists: Vec<_> = lists.collect();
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

/// A mark is taken to have bearers for this long, so that a child's exit costs no search of its own.
const DOUBT: Duration = Duration::from_millis(1500);
/// All marks are checked together, and one search serves them. No id is used twice in so short a time.
const SEARCH_LIFE: Duration = Duration::from_millis(250);

/// The processes of our group, with the values of their marks.
struct Search {
    time: Instant,
    values: HashMap<Pid, Option<String>>,
}

impl Search {
    fn is_fresh(&self) -> bool {
        self.time.elapsed() <= SEARCH_LIFE
    }
}

thread_local! {
    static LATEST_SEARCH: RefCell<Option<Search>> = const { RefCell::new(None) };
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
        let child = orphans::spawn(command.env(&self.name, &self.value));
        command.env_remove(&self.name);
        child
    }

    /// Only those in our process group count, as a daemon leaves its group in order to be left alone. It reads no
    /// environment that `latest` has read, which would make killing many children slow. This needs `/proc`.
    fn search(&self, latest: Option<Search>) -> Search {
        let mut known = latest.filter(Search::is_fresh).map(|latest| latest.values).unwrap_or_default();
        let prefix = format!("{}=", self.name);
        let our_group = group_of(process::getpid());
        let deadline = Instant::now() + PATIENCE;
        let with_value = |pid: Pid| {
            if let Some(value) = known.remove(&pid) {
                return Some((pid, value));
            }
            let environment = retry_until(deadline, || environment_of(pid))?;
            let value = environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(prefix.as_bytes()));
            Some((pid, value.map(|value| String::from_utf8_lossy(value).into_owned())))
        };
        let folders = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = folders.filter_map(|folder| parse_pid(folder.file_name().to_str()?));
        let values = all.filter(|&pid| group_of(pid) == our_group).filter_map(with_value).collect();
        Search { time: Instant::now(), values }
    }

    fn bearers(&self, may_reuse: bool) -> Vec<Pid> {
        LATEST_SEARCH.with_borrow_mut(|latest| {
            let search = match latest.take() {
                Some(search) if may_reuse && search.is_fresh() => search,
                older => self.search(older),
            };
            let values = latest.insert(search).values.iter();
            values.filter(|(_, value)| value.as_ref() == Some(&self.value)).map(|(&pid, _)| pid).collect()
        })
    }

    pub(super) fn may_have_bearers(&self) -> bool {
        self.first_asked.get_or_init(Instant::now).elapsed() < DOUBT || !self.bearers(true).is_empty()
    }

    /// False if there were none.
    pub(super) fn kill_bearers(&self) -> bool {
        // One that exits during a search may leave a child that the search has passed.
        let mut killed = HashSet::new();
        loop {
            let count = killed.len();
            for pid in self.bearers(false).into_iter().filter(|&pid| killed.insert(pid)) {
                kill_with_descendants(pid);
            }
            if killed.len() == count {
                return count > 0;
            }
        }
    }
}
