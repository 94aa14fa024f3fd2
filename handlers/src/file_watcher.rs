use maypole::{Address, Context, Handler, Result, SendError, TimerId};
use notify::event::ModifyKind;
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use std::any::Any;
use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

const MOST_PATHS: usize = 4096;
/// How many times the debounce time a report may be put off.
const MOST_DELAYS: u32 = 10;

type Report = Box<dyn FnMut(Vec<PathBuf>) -> Result<(), SendError<()>>>;

/// Tells a handler which files have changed, once they have been still for a moment. It needs the feature `watch`.
///
/// A folder is watched with all that is in it, but not through the links in it. Each path is watched by its name, so it
/// survives being replaced, as an editor does to save a file, though not its parent being so. Paths are reported absolute
/// and sorted, with links resolved. If more than 4,096 change at once, or the system loses count, the report names the
/// watched paths themselves.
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
    changes: Arc<Mutex<Changes>>,
    report: Report,
    debounce: Duration,
    /// The timer of the next report, and when it was first set.
    pending: Option<(TimerId, Instant)>,
}

/// What the system's thread and the handler share.
struct Changes {
    roots: BTreeSet<PathBuf>,
    is_ignored: Box<dyn Fn(&Path) -> bool + Send>,
    paths: BTreeSet<PathBuf>,
    has_lost_count: bool,
    /// Roots that may have been replaced, ignored or not.
    stale: BTreeSet<PathBuf>,
    /// An error may have ended any watch.
    are_all_stale: bool,
    /// Present while the handler is waiting to hear of a change.
    bell: Option<Address<()>>,
    /// From `is_ignored`. It would have ended the system's thread, or on Windows the process.
    panic: Option<Box<dyn Any + Send>>,
}

impl Changes {
    fn on_event(&mut self, event: notify::Result<Event>) {
        let noted = panic::catch_unwind(AssertUnwindSafe(|| self.note(event)));
        let is_news = noted.map_err(|panic| self.panic = Some(panic)).unwrap_or(true);
        self.bell.take_if(|_| is_news).map(|bell| bell.send(()));
    }

    /// Returns whether it is news.
    fn note(&mut self, event: notify::Result<Event>) -> bool {
        let event = event.inspect_err(|error| log::warn!("a change of a watched file may have been missed: {error}"));
        let mut is_news = false;
        let may_replace = event.as_ref().is_ok_and(|event| {
            matches!(event.kind, EventKind::Create(_) | EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)))
        });
        for path in event.iter().flat_map(|event| &event.paths) {
            is_news |= may_replace && self.roots.contains(path) && self.stale.insert(path.clone());
            if path.ancestors().any(|ancestor| self.roots.contains(ancestor)) && !(self.is_ignored)(path) {
                self.paths.insert(path.clone());
                is_news = true;
            }
        }
        let has_gaps = event.map_or_else(|error| !self.is_closed_subfolder(&error), |event| event.need_rescan());
        if self.paths.len() > MOST_PATHS || has_gaps {
            (self.has_lost_count, self.are_all_stale, self.paths, is_news) = (true, true, BTreeSet::new(), true);
        }
        is_news
    }

    /// That is no change, and each walk of its root would meet it again.
    fn is_closed_subfolder(&self, error: &notify::Error) -> bool {
        matches!(&error.kind, notify::ErrorKind::Io(cause) if cause.kind() == io::ErrorKind::PermissionDenied)
            && error.paths.first().is_some_and(|path| is_below(path, &self.roots))
    }

    fn list(&self) -> Vec<PathBuf> {
        if self.has_lost_count { &self.roots } else { &self.paths }.iter().cloned().collect()
    }
}

fn lock(changes: &Mutex<Changes>) -> MutexGuard<'_, Changes> {
    changes.lock().unwrap_or_else(PoisonError::into_inner)
}

fn outermost(roots: &BTreeSet<PathBuf>) -> impl Iterator<Item = &PathBuf> {
    roots.iter().filter(|root| !is_below(root, roots))
}

fn is_below(path: &Path, roots: &BTreeSet<PathBuf>) -> bool {
    path.ancestors().skip(1).any(|ancestor| roots.contains(ancestor))
}

fn watch(watcher: &mut RecommendedWatcher, root: &Path, with_parent: bool) -> io::Result<()> {
    let parent = root.parent().filter(|_| with_parent);
    let parent = parent.map_or(Ok(()), |parent| watcher.watch(parent, RecursiveMode::NonRecursive));
    // A folder needs its parent only to tell of its return, and that may be out of bounds.
    let watched = if root.is_dir() { watcher.watch(root, RecursiveMode::Recursive) } else { parent };
    watched.map_err(|error| match error.kind {
        notify::ErrorKind::Io(cause) => cannot_watch(root, cause),
        kind => cannot_watch(root, io::Error::other(notify::Error::new(kind))),
    })
}

fn cannot_watch(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot watch {path:?}: {error}"))
}

impl FileWatcher {
    /// Starts watching `paths`, which must exist. Once it is spawned, it sends `to` what `message` makes of each report.
    ///
    /// On Linux this blocks while it walks the folders, and so does the handler after one of them is replaced.
    pub fn new<M: 'static>(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        to: Address<M>,
        mut message: impl FnMut(Vec<PathBuf>) -> M + 'static,
    ) -> io::Result<Self> {
        let resolve = |path: &Path| path.canonicalize().map_err(|error| cannot_watch(path, error));
        let roots: BTreeSet<_> = paths.into_iter().map(|path| resolve(path.as_ref())).collect::<io::Result<_>>()?;
        let (paths, has_lost_count, stale, are_all_stale, bell, panic) = Default::default();
        let changes = Changes {
            roots: roots.clone(),
            is_ignored: Box::new(|_| false),
            paths,
            has_lost_count,
            stale,
            are_all_stale,
            bell,
            panic,
        };
        let changes = Arc::new(Mutex::new(changes));
        // Without reads, which whoever acts on a change would cause anew.
        let (shared, config) =
            (changes.clone(), Config::default().with_event_kinds(EventKindMask::CORE).with_follow_symlinks(false));
        let mut watcher = RecommendedWatcher::new(move |event| lock(&shared).on_event(event), config)
            .map_err(|error| io::Error::other(format!("cannot watch files: {error}")))?;
        outermost(&roots).try_for_each(|root| watch(&mut watcher, root, true))?;
        let report = Box::new(move |paths| {
            to.send(message(paths)).map_err(|error| match error {
                SendError::Full(_) => SendError::Full(()),
                _ => SendError::Gone(()),
            })
        });
        Ok(Self { watcher, changes, report, debounce: Duration::from_millis(100), pending: None })
    }

    /// How long the files must be still. Changes that never stop are reported after ten times this. Default: 100 ms.
    #[must_use]
    pub fn debounce(mut self, time: Duration) -> Self {
        self.debounce = time;
        self
    }

    /// Leaves out the paths that `is_ignored` picks, such as a build's output. It runs on another thread, but its panic
    /// is this handler's. A watched folder that is replaced is reported all the same, in place of what the new one holds.
    #[must_use]
    pub fn ignore(self, is_ignored: impl Fn(&Path) -> bool + Send + 'static) -> Self {
        let mut changes = lock(&self.changes);
        changes.paths.retain(|path| !is_ignored(path));
        changes.is_ignored = Box::new(is_ignored);
        drop(changes);
        self
    }

    /// Follows replaced folders, and makes up for watches that an error ended. The next report names them, which
    /// covers what changed before.
    fn renew_watches(&mut self) {
        let mut changes = lock(&self.changes);
        let (touched, are_all_stale) = (mem::take(&mut changes.stale), mem::take(&mut changes.are_all_stale));
        let is_stale = |root: &&PathBuf| are_all_stale || touched.contains(*root);
        let stale: Vec<_> = outermost(&changes.roots).filter(is_stale).cloned().collect();
        // The system's thread needs the lock, and `watch` waits for that thread.
        drop(changes);
        for root in stale {
            if !root.exists() {
                // Windows would follow a folder to its new name, and report it under the old one.
                let _ = self.watcher.unwatch(&root);
            }
            if let Err(error) = watch(&mut self.watcher, &root, are_all_stale) {
                log::warn!("{error}");
            }
            let mut changes = lock(&self.changes);
            changes.has_lost_count |= are_all_stale;
            changes.paths.extend(Some(root).filter(|root| root.is_dir()));
        }
    }
}

impl Handler for FileWatcher {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        self.on_message(cx, ())
    }

    fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
        let mut changes = lock(&self.changes);
        if let Some(panic) = changes.panic.take() {
            panic::resume_unwind(panic);
        }
        changes.bell = Some(cx.address());
        let (timer, since) = *self.pending.get_or_insert_with(|| (cx.set_timer(self.debounce), cx.now()));
        let left = self.debounce.saturating_mul(MOST_DELAYS).saturating_sub(cx.now() - since);
        cx.reset_timer(timer, self.debounce.min(left));
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        self.pending = None;
        self.renew_watches();
        let mut changes = lock(&self.changes);
        let paths = changes.list();
        match if paths.is_empty() { Ok(()) } else { (self.report)(paths) } {
            Ok(()) => _ = (mem::take(&mut changes.paths), mem::take(&mut changes.has_lost_count)),
            Err(SendError::Full(())) => self.pending = Some((cx.set_timer(self.debounce), cx.now())),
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
