//! A disk's names, which of them have been synced, and its faults.

use super::content::{Change, Content, Inode};
use crate::base::lock::lock;
use crate::driver::sim::rng::SimRng;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

const LONGEST_NAME: usize = 255;

#[derive(Clone)]
pub(super) enum Entry {
    File(Inode),
    Folder,
}

type Names = BTreeMap<PathBuf, Entry>;

/// Names that change together. `None` removes one.
type Renaming = Vec<(PathBuf, Option<Entry>)>;

fn apply(renaming: &Renaming, names: &mut Names) {
    for (path, entry) in renaming {
        match entry {
            Some(entry) => names.insert(path.clone(), entry.clone()),
            None => names.remove(path),
        };
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(crate) enum Life {
    #[default]
    Running,
    /// The program ends in mid-job: at a sync, after this many others.
    Ending(usize),
    Ended,
}

#[derive(Default)]
pub(crate) struct State {
    names: Names,
    synced_names: Names,
    unsynced_names: Vec<Renaming>,
    /// How many faults of each kind are under way.
    pub errors: usize,
    pub shortages: usize,
    pub life: Life,
    pub date: Option<SystemTime>,
    /// For the timeline, with whether each line tells of a failure.
    pub log: Vec<(String, bool)>,
    pub(super) replacements: u64,
    /// The number of each file's latest replacement. An earlier one that comes late does nothing.
    pub(super) replaced: BTreeMap<PathBuf, u64>,
    pub is_used: bool,
}

/// The same on every platform.
pub(super) fn shown(path: &Path) -> String {
    path.iter().skip(1).map(|name| format!("/{}", name.display())).collect()
}

/// Only a folder may be named so.
pub(super) fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().last().is_some_and(|&last| path::is_separator(last.into()))
}

/// What Linux refuses, whatever the disk holds.
pub(super) fn check_path(path: &Path) -> io::Result<()> {
    if path.as_os_str().is_empty() {
        Err(ErrorKind::NotFound.into())
    } else if path.as_os_str().as_encoded_bytes().contains(&0) {
        Err(io::Error::new(ErrorKind::InvalidInput, "the path has a NUL byte"))
    } else if path.iter().any(|name| name.len() > LONGEST_NAME) {
        Err(ErrorKind::InvalidFilename.into())
    } else {
        Ok(())
    }
}

impl State {
    pub(super) fn date(&self) -> SystemTime {
        self.date.unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub(super) fn begin(&mut self, what: std::fmt::Arguments<'_>) -> io::Result<()> {
        self.check_life()?;
        let fails = self.errors > 0;
        self.log.push((format!("disk: {what}{}", if fails { " fails" } else { "" }), fails));
        if fails { Err(io::Error::other("Input/output error")) } else { Ok(()) }
    }

    fn check_life(&self) -> io::Result<()> {
        if self.life == Life::Ended { Err(io::Error::other("the program has ended")) } else { Ok(()) }
    }

    fn reach_sync(&mut self) -> io::Result<()> {
        if let Life::Ending(syncs) = self.life {
            self.life = syncs.checked_sub(1).map_or(Life::Ended, Life::Ending);
        }
        self.check_life()
    }

    pub(super) fn begin_sync(&mut self, path: &Path) -> io::Result<()> {
        self.reach_sync()?;
        self.begin(format_args!("sync {}", shown(path)))
    }

    /// Follows `begin`.
    pub(super) fn check_room(&mut self) -> io::Result<()> {
        let Some((line, fails)) = self.log.last_mut().filter(|_| self.shortages > 0) else { return Ok(()) };
        *line += " finds no room";
        *fails = true;
        Err(ErrorKind::StorageFull.into())
    }

    pub(super) fn below(&self, folder: &Path) -> impl Iterator<Item = (&PathBuf, &Entry)> {
        let from_folder = self.names.range(folder.to_owned()..).take_while(move |(path, _)| path.starts_with(folder));
        from_folder.filter(move |(path, _)| *path != folder)
    }

    pub(super) fn find(&self, path: &Path) -> io::Result<Entry> {
        check_path(path)?;
        let mut folders = path.ancestors().skip(usize::from(!ends_in_slash(path)));
        if folders.any(|folder| matches!(self.names.get(folder), Some(Entry::File(_)))) {
            return Err(ErrorKind::NotADirectory.into());
        }
        let is_folder = || path.parent().is_none() || self.below(path).next().is_some();
        self.names.get(path).cloned().or_else(|| is_folder().then_some(Entry::Folder)).ok_or(ErrorKind::NotFound.into())
    }

    /// `None` if a file can be made there.
    pub(super) fn find_file(&self, path: &Path) -> io::Result<Option<Inode>> {
        check_path(path)?;
        match self.find(path) {
            Ok(Entry::File(file)) => Ok(Some(file)),
            Ok(Entry::Folder) => Err(ErrorKind::IsADirectory.into()),
            Err(error) if error.kind() == ErrorKind::NotFound && !ends_in_slash(path) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn find_folder(&self, path: &Path) -> io::Result<()> {
        if let Entry::Folder = self.find(path)? { Ok(()) } else { Err(ErrorKind::NotADirectory.into()) }
    }

    pub(super) fn change_names(&mut self, renaming: Renaming) {
        let named: BTreeSet<&Path> = renaming.iter().map(|(path, _)| &**path).collect();
        // A folder that was only implied stays once it is empty.
        for folder in renaming.iter().flat_map(|(path, _)| path.ancestors().skip(1)) {
            if !self.names.contains_key(folder) && !named.contains(folder) {
                self.names.insert(folder.into(), Entry::Folder);
                self.synced_names.insert(folder.into(), Entry::Folder);
            }
        }
        apply(&renaming, &mut self.names);
        self.unsynced_names.push(renaming);
    }

    /// The changes in `folder`, and the earlier ones that those depend on.
    pub(super) fn sync_names(&mut self, folder: &Path) {
        let mut needed = BTreeSet::<PathBuf>::new();
        let mut synced = Vec::new();
        for place in (0..self.unsynced_names.len()).rev() {
            let paths = || self.unsynced_names[place].iter().map(|(path, _)| path);
            let is_above_needed =
                |path: &PathBuf| needed.range(path.clone()..).next().is_some_and(|next| next.starts_with(path));
            let is_needed =
                |path: &PathBuf| is_above_needed(path) || path.ancestors().any(|above| needed.contains(above));
            if paths().any(|path| path.parent() == Some(folder) || is_needed(path)) {
                needed.extend(paths().cloned());
                synced.push(self.unsynced_names.remove(place));
            }
        }
        for renaming in synced.iter().rev() {
            apply(renaming, &mut self.synced_names);
        }
    }

    /// Its data is synced, and its name is not.
    pub(super) fn add_file(&mut self, path: &Path, data: &[u8]) -> Inode {
        let content = Content::new(data, self.date());
        self.change_names(vec![(path.into(), Some(Entry::File(content.clone())))]);
        content
    }

    /// Whole, and synced.
    pub fn put(&mut self, path: &Path, data: &[u8]) {
        self.add_file(path, data);
        self.sync_names(path.parent().unwrap_or(path));
    }

    /// The program may end at the sync of the draft, or at that of the folder.
    pub(super) fn replace(&mut self, path: &Path, data: &[u8], number: u64) -> io::Result<()> {
        if let Err(error) = self.reach_sync() {
            let draft = self.add_file(&path.with_file_name(format!(".{number}.tmp")), &[]);
            lock(&draft).change(Change::Write(0, data.into()));
            return Err(error);
        }
        self.add_file(path, data);
        self.reach_sync()?;
        self.sync_names(path.parent().unwrap_or(path));
        Ok(())
    }

    pub fn get(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(lock(&*self.find_file(path)?.ok_or(ErrorKind::NotFound)?).current.clone())
    }

    /// A first part of the changes of names stays, as with a journal.
    pub(in crate::driver::sim) fn lose_power(&mut self, rng: &mut SimRng) {
        let changes = std::mem::take(&mut self.unsynced_names);
        let kept = rng.number(0..=changes.len() as u64) as usize;
        for renaming in &changes[..kept] {
            apply(renaming, &mut self.synced_names);
        }
        for (path, _) in changes[kept..].iter().flatten() {
            self.log.push((format!("disk: a change of the name {} is lost", shown(path)), false));
        }
        self.names = self.synced_names.clone();
        for (path, entry) in &self.names {
            let Entry::File(file) = entry else { continue };
            let mut content = lock(file);
            if let Some(synced) = content.len_at_sync() {
                let written = content.current.len();
                content.lose_power(rng);
                let (path, left) = (shown(path), content.current.len());
                let line =
                    format!("disk: {path} had {written} B, {synced} B when last synced, and is left with {left} B");
                self.log.push((line, false));
            }
        }
    }
}
