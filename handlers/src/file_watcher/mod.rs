mod changes;
mod links;
mod stamps;

use changes::Changes;
use links::Resolved;
use maypole::{Address, Context, Handler, Result, SendError, TimerId};
use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use stamps::Checker;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

/// How many times the debounce time a report may be put off.
const MOST_DELAYS: u32 = 10;

type Report = Box<dyn FnMut(Vec<PathBuf>) -> Result<(), SendError<()>>>;

/// Watches files and folders, and sends a handler the changed paths after a debounce time. It needs the feature
/// `watch`.
///
/// - A folder is watched recursively. Symbolic links inside it are not followed. A folder that is made or moved in is
///   reported with what it holds, and one that is moved away only by its own name.
/// - Each path is watched by name. The watch survives when the path is replaced, as when an editor saves a file. A
///   watched folder that is replaced may be reported only by its own name. The watch does not survive when the parent
///   folder is replaced.
/// - A file that you name is also checked twice a second, on a thread. That finds writes of which the OS says nothing:
///   through a hard link, a bind mount, a memory map or a network file system, or in a folder that cannot be listed.
/// - If a symbolic link anywhere in a watched path gets a new target, the watch follows the link and reports a change.
/// - Reported paths are absolute and sorted, with links resolved.
/// - If more than 4,096 paths change at once, or the OS loses events, the report lists the watched paths instead.
///
/// ```no_run
/// # use maypole::{Context, Result};
/// # use std::path::PathBuf;
/// enum Message { Changed(Vec<PathBuf>) }
///
/// # fn on_start(cx: &mut Context<Message>) -> Result {
/// cx.spawn(maypole_handlers::FileWatcher::new(["src", "Cargo.toml"], cx.address(), Message::Changed)?);
/// # Ok(()) }
/// ```
pub struct FileWatcher {
    watcher: RecommendedWatcher,
    _checker: Checker,
    paths: Vec<Resolved>,
    changes: Arc<Mutex<Changes>>,
    report: Report,
    debounce: Duration,
    /// The timer of the next report, and when it was first set.
    pending: Option<(TimerId, Instant)>,
    /// `watcher` is for where the paths led before, since no new one could be made.
    is_outdated: bool,
}

fn lock(changes: &Mutex<Changes>) -> MutexGuard<'_, Changes> {
    changes.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch(watcher: &mut RecommendedWatcher, root: &Path, with_parent: bool) -> io::Result<()> {
    let parent = root.parent().filter(|_| with_parent);
    let parent = parent.map_or(Ok(()), |parent| watcher.watch(parent, RecursiveMode::NonRecursive));
    // For a folder, ignore a failure to watch the parent, which may be unreadable. That watch only detects the folder
    // being recreated.
    let watched = if root.is_dir() { watcher.watch(root, RecursiveMode::Recursive) } else { parent };
    watched.or_else(|error| match error.kind {
        // The folder may be closed to listing, as that of a server's keys is. The checker finds the file's changes.
        notify::ErrorKind::Io(cause) if cause.kind() == io::ErrorKind::PermissionDenied && root.is_file() => Ok(()),
        notify::ErrorKind::Io(cause) => Err(cannot_watch(root, cause)),
        kind => Err(cannot_watch(root, io::Error::other(notify::Error::new(kind)))),
    })
}

/// A new watcher for `paths`, and what it could not watch of their roots.
fn watch_all(paths: &[Resolved], changes: &Arc<Mutex<Changes>>) -> io::Result<(RecommendedWatcher, Vec<io::Error>)> {
    lock(changes).set_paths(paths);
    let roots = lock(changes).outermost();
    let link_folders = lock(changes).link_folders();
    // Leave out read events. Otherwise reading a changed file would be reported as another change.
    let config = Config::default().with_event_kinds(EventKindMask::CORE).with_follow_symlinks(false);
    let shared = changes.clone();
    let mut watcher = RecommendedWatcher::new(move |event| lock(&shared).on_event(event), config)
        .map_err(|error| io::Error::other(format!("cannot watch files: {error}")))?;
    for folder in link_folders {
        // It may be out of bounds, and the files can be watched all the same.
        if let Err(error) = watcher.watch(&folder, RecursiveMode::NonRecursive) {
            log::warn!("a link in {folder:?} will not be followed if it changes: {error}");
        }
    }
    let failures = roots.iter().filter_map(|root| watch(&mut watcher, root, true).err()).collect();
    Ok((watcher, failures))
}

fn cannot_watch(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot watch {path:?}: {error}"))
}

impl FileWatcher {
    /// Starts watching `paths`, which must exist.
    ///
    /// Once spawned, the watcher sends each report to the address `to`, as `message(changed_paths)`.
    ///
    /// On Linux this call blocks while it walks the folders. On every platform, the handler blocks while it walks
    /// a folder that has been added or replaced.
    pub fn new<M: 'static>(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        to: Address<M>,
        mut message: impl FnMut(Vec<PathBuf>) -> M + 'static,
    ) -> io::Result<Self> {
        let resolve = |path: &Path| Resolved::new(path).map_err(|error| cannot_watch(path, error));
        let paths = paths.into_iter().map(|path| resolve(path.as_ref())).collect::<io::Result<Vec<_>>>()?;
        let changes = Arc::<Mutex<Changes>>::default();
        let (watcher, failures) = watch_all(&paths, &changes)?;
        if let Some(error) = failures.into_iter().next() {
            return Err(error);
        }
        let report = Box::new(move |paths| {
            to.send(message(paths)).map_err(|error| match error {
                SendError::Full(_) => SendError::Full(()),
                _ => SendError::Gone(()),
            })
        });
        let _checker = Checker::start(changes.clone())?;
        Ok(Self {
            watcher,
            _checker,
            paths,
            changes,
            report,
            debounce: Duration::from_millis(100),
            pending: None,
            is_outdated: false,
        })
    }

    /// Sets how long the files must stay unchanged before a report is sent. Default: 100 ms.
    ///
    /// If changes never stop, they are reported after ten times this duration.
    #[must_use]
    pub fn debounce(mut self, time: Duration) -> Self {
        self.debounce = time;
        self
    }

    /// Ignores the paths for which `is_ignored` returns `true`, such as build output.
    ///
    /// `is_ignored` may run on another thread, but a panic in it counts as a panic of this handler. If a watched folder is
    /// replaced, the folder itself is still reported, instead of its new contents.
    #[must_use]
    pub fn ignore(self, is_ignored: impl Fn(&Path) -> bool + Send + 'static) -> Self {
        lock(&self.changes).ignore(Box::new(is_ignored));
        self
    }

    /// Starts afresh if a path leads elsewhere. Returns whether to look again.
    fn follow_links(&mut self) -> bool {
        if !mem::take(&mut lock(&self.changes).may_have_moved) {
            return false;
        }
        let mut has_moved = false;
        for path in &mut self.paths {
            if path.update() {
                lock(&self.changes).note_moved(&path.root);
                has_moved = true;
            }
        }
        if !has_moved && !self.is_outdated {
            return false;
        }
        match watch_all(&self.paths, &self.changes) {
            Ok((watcher, failures)) => {
                self.watcher = watcher;
                // What has changed meanwhile is not known.
                if mem::take(&mut self.is_outdated) {
                    self.paths.iter().for_each(|path| lock(&self.changes).note_moved(&path.root));
                }
                for error in failures {
                    log::warn!("{error}");
                }
            }
            Err(error) if !mem::replace(&mut self.is_outdated, true) => log::warn!("{error}; trying again"),
            Err(_) => {}
        }
        // A link may have changed again before its folder was watched.
        lock(&self.changes).may_have_moved = true;
        true
    }

    /// Follows replaced folders, and makes up for watches that an error ended.
    fn renew_watches(&mut self) {
        // The lock is let go, since the OS's thread needs it, and `watch` waits for that thread.
        let all_stale = lock(&self.changes).take_stale();
        for stale in all_stale {
            if !stale.root.exists() {
                // Windows would follow a folder to its new name, and report it under the old one.
                let _ = self.watcher.unwatch(&stale.root);
            }
            if let Err(error) = watch(&mut self.watcher, &stale.root, stale.has_lost_count) {
                log::warn!("{error}");
            }
            lock(&self.changes).on_renewed(stale);
        }
    }
}

impl Handler for FileWatcher {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.end_recording("a handler watches files");
        self.on_message(cx, ())
    }

    fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
        lock(&self.changes).listen(cx.address());
        let (timer, since) = *self.pending.get_or_insert_with(|| (cx.set_timer(self.debounce), cx.now()));
        let left = self.debounce.saturating_mul(MOST_DELAYS).saturating_sub(cx.now() - since);
        cx.reset_timer(timer, self.debounce.min(left));
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        self.pending = None;
        if self.follow_links() {
            self.pending = Some((cx.set_timer(self.debounce), cx.now()));
        }
        self.renew_watches();
        Changes::look_into_new_folders(&self.changes);
        let mut changes = lock(&self.changes);
        let paths = changes.list();
        changes.renew_stamps(&paths);
        match if paths.is_empty() { Ok(()) } else { (self.report)(paths) } {
            Ok(()) => changes.on_reported(),
            Err(SendError::Full(())) => _ = self.pending.get_or_insert_with(|| (cx.set_timer(self.debounce), cx.now())),
            Err(_) => cx.stop(),
        }
        Ok(())
    }
}

impl fmt::Debug for FileWatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileWatcher").field("paths", &lock(&self.changes).roots).finish_non_exhaustive()
    }
}
