//! What the OS's thread notes, until the handler reports it.

use super::links::Resolved;
use super::lock;
use super::stamps::Stamp;
use maypole::Address;
use notify::event::ModifyKind;
use notify::{Event, EventKind};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{io, mem};
use walkdir::WalkDir;

const MOST_PATHS: usize = 4096;

type Filter = Box<dyn Fn(&Path) -> bool + Send>;

#[derive(Default)]
pub(super) struct Changes {
    pub roots: BTreeSet<PathBuf>,
    /// Each root as it was when it was last reported, or found changed.
    pub stamps: BTreeMap<PathBuf, Option<Stamp>>,
    /// The links on the way to the roots.
    links: BTreeSet<PathBuf>,
    /// One of them, or a root, may have been replaced.
    pub may_have_moved: bool,
    is_ignored: Option<Filter>,
    /// What to report.
    changed: Paths,
    /// Made or moved in. The OS tells nothing of what they held before they were watched.
    new_folders: BTreeSet<PathBuf>,
    /// Roots whose watch may have ended, by their replacement or by an error.
    stale: Paths,
    /// Present while the handler is waiting for a change.
    waiter: Option<Address<()>>,
    /// From `is_ignored`. It would have ended the OS's thread, or on Windows the process.
    panic: Option<Box<dyn Any + Send>>,
}

#[derive(Default)]
struct Paths {
    known: BTreeSet<PathBuf>,
    /// Any path may be among them.
    has_lost_count: bool,
}

/// A root whose watch is to be renewed.
pub(super) struct Stale {
    pub root: PathBuf,
    pub has_lost_count: bool,
}

impl Changes {
    pub fn set_paths(&mut self, paths: &[Resolved]) {
        self.roots = paths.iter().map(|path| path.root.clone()).collect();
        self.stamps = self
            .roots
            .iter()
            .map(|root| (root.clone(), self.stamps.remove(root).unwrap_or_else(|| Stamp::of(root))))
            .collect();
        self.links = paths.iter().flat_map(|path| path.links.keys().cloned()).collect();
    }

    /// A watched path now leads to `root`, or nowhere.
    pub fn note_moved(&mut self, root: &Path) {
        self.changed.known.insert(root.to_owned());
    }

    /// The folders that hold links, and that no root's watch covers.
    pub fn link_folders(&self) -> BTreeSet<PathBuf> {
        self.links
            .iter()
            .filter(|link| !self.is_below_root(link))
            .filter_map(|link| Some(link.parent()?.to_owned()))
            .collect()
    }

    pub fn ignore(&mut self, is_ignored: Filter) {
        self.changed.known.retain(|path| !is_ignored(path));
        self.is_ignored = Some(is_ignored);
    }

    /// Asks to be told of the next change, and carries on the filter's panic if there was one.
    pub fn listen(&mut self, waiter: Address<()>) {
        if let Some(panic) = self.panic.take() {
            panic::resume_unwind(panic);
        }
        self.waiter = Some(waiter);
    }

    pub fn on_event(&mut self, event: notify::Result<Event>) {
        let noted = panic::catch_unwind(AssertUnwindSafe(|| self.note(event)));
        let is_change = noted.map_err(|panic| self.panic = Some(panic)).unwrap_or(true);
        if let Some(waiter) = self.waiter.take_if(|_| is_change) {
            let _ = waiter.send(());
        }
    }

    /// Does nothing if a report has covered the change since `old` was read.
    pub fn on_new_stamp(&mut self, root: PathBuf, old: Option<Stamp>, new: Option<Stamp>) {
        if let Some(stamp) = self.stamps.get_mut(&root).filter(|stamp| **stamp == old) {
            *stamp = new;
            self.on_event(Ok(Event::new(EventKind::Modify(ModifyKind::Any)).add_path(root)));
        }
    }

    /// Notes what new folders hold. The lock is not held while the disk is asked.
    pub fn look_into_new_folders(changes: &Mutex<Self>) {
        let folders = mem::take(&mut lock(changes).new_folders);
        for entry in folders.iter().flat_map(|folder| WalkDir::new(folder).min_depth(1)).flatten() {
            let mut changes = lock(changes);
            if changes.changed.has_lost_count {
                return;
            }
            changes.on_event(Ok(Event::new(EventKind::Modify(ModifyKind::Any)).add_path(entry.into_path())));
        }
    }

    /// Comes before a report of `paths`, so that their changes are not found again.
    pub fn renew_stamps(&mut self, paths: &[PathBuf]) {
        for path in paths {
            if let Some(stamp) = self.stamps.get_mut(path) {
                *stamp = Stamp::of(path);
            }
        }
    }

    /// Returns whether it is a change.
    fn note(&mut self, event: notify::Result<Event>) -> bool {
        let (mut is_change, has_gaps) = match event {
            Ok(event) => (self.note_paths(&event), event.need_rescan()),
            Err(error) => {
                log::warn!("a change of a watched file may have been missed: {error}");
                (false, !self.is_closed_subfolder(&error))
            }
        };
        if has_gaps || self.changed.known.len().max(self.new_folders.len()) > MOST_PATHS {
            self.changed.known.clear();
            self.new_folders.clear();
            self.changed.has_lost_count = true;
            self.stale.has_lost_count |= has_gaps;
            self.may_have_moved |= has_gaps;
            is_change = true;
        }
        is_change
    }

    fn note_paths(&mut self, event: &Event) -> bool {
        let may_replace =
            matches!(event.kind, EventKind::Create(_) | EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)));
        let mut is_change = false;
        for path in &event.paths {
            let is_root = self.roots.contains(path);
            if may_replace && (is_root || self.links.contains(path)) {
                self.may_have_moved = true;
                is_change = true;
            }
            is_change |= is_root && may_replace && self.stale.known.insert(path.clone());
            if may_replace && self.is_new_folder(path) {
                is_change |= self.new_folders.insert(path.clone());
            }
            if (is_root || self.is_below_root(path)) && !self.is_ignored.as_ref().is_some_and(|filter| filter(path)) {
                self.changed.known.insert(path.clone());
                is_change = true;
            }
        }
        is_change
    }

    /// Whether `error` is about an unreadable subfolder. That is not a change, and every walk of the root would repeat
    /// it.
    fn is_closed_subfolder(&self, error: &notify::Error) -> bool {
        matches!(&error.kind, notify::ErrorKind::Io(cause) if cause.kind() == io::ErrorKind::PermissionDenied)
            && error.paths.first().is_some_and(|path| self.is_below_root(path))
    }

    fn is_new_folder(&self, path: &Path) -> bool {
        self.is_below_root(path)
            && !path.ancestors().any(|folder| self.new_folders.contains(folder))
            && path.symlink_metadata().is_ok_and(|found| found.is_dir())
    }

    fn is_below_root(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|ancestor| self.roots.contains(ancestor))
    }

    /// The roots that need a watch of their own.
    pub fn outermost(&self) -> Vec<PathBuf> {
        self.roots.iter().filter(|root| !self.is_below_root(root)).cloned().collect()
    }

    /// Follow each with `on_renewed`.
    pub fn take_stale(&mut self) -> Vec<Stale> {
        let Paths { known, has_lost_count } = mem::take(&mut self.stale);
        let roots = self.outermost().into_iter().filter(|root| has_lost_count || known.contains(root));
        roots.map(|root| Stale { root, has_lost_count }).collect()
    }

    /// The next report names the folder, which covers what changed in it while it had no watch.
    pub fn on_renewed(&mut self, Stale { root, has_lost_count }: Stale) {
        self.changed.has_lost_count |= has_lost_count;
        self.changed.known.extend(Some(root).filter(|root| root.is_dir()));
    }

    pub fn list(&self) -> Vec<PathBuf> {
        if self.changed.has_lost_count { &self.roots } else { &self.changed.known }.iter().cloned().collect()
    }

    pub fn on_reported(&mut self) {
        self.changed = Paths::default();
    }
}
