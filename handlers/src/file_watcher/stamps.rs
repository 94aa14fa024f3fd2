//! Notices writes of which the OS tells no watch: under another name, through a memory map, or from another machine.

use super::changes::Changes;
use super::lock;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{io, thread};

const PERIOD: Duration = Duration::from_millis(500);
/// Two writes that are closer than this can leave a file with the same time.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// What a write changes about a file.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// Unlike the time of modification, no program can set it back.
    changed: (i64, i64),
}

#[cfg(unix)]
fn change_time(metadata: &Metadata) -> (i64, i64) {
    use std::os::unix::fs::MetadataExt;
    (metadata.ctime(), metadata.ctime_nsec())
}

#[cfg(not(unix))]
fn change_time(_: &Metadata) -> (i64, i64) {
    (0, 0)
}

impl Stamp {
    /// `None` unless `path` is a file.
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok().filter(Metadata::is_file)?;
        Some(Self { len: metadata.len(), modified: metadata.modified().ok(), changed: change_time(&metadata) })
    }

    fn is_fresh(&self) -> bool {
        self.modified.and_then(|time| time.elapsed().ok()).is_some_and(|age| age < CLOCK_TICK)
    }
}

/// A thread that compares the watched files with their stamps. Dropping this ends it.
pub(super) struct Checker {
    _stop: mpsc::Sender<()>,
}

impl Checker {
    pub fn start(changes: Arc<Mutex<Changes>>) -> io::Result<Self> {
        // The next write must get another time than the one in the stamp.
        if lock(&changes).stamps.values().flatten().any(Stamp::is_fresh) {
            thread::sleep(CLOCK_TICK);
        }
        let (stop, stopped) = mpsc::channel();
        thread::Builder::new().name("maypole-files".into()).spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                check(&changes);
            }
        })?;
        Ok(Self { _stop: stop })
    }
}

/// The lock is not held while the disk is asked, since the loop needs it too.
fn check(changes: &Mutex<Changes>) {
    let known: Vec<(PathBuf, Option<Stamp>)> = lock(changes).stamps.clone().into_iter().collect();
    for (path, old) in known {
        let new = Stamp::of(&path);
        if new != old {
            lock(changes).on_new_stamp(path, old, new);
        }
    }
}
