//! A host's disk, which knows what has been synced, for data and for names.
//!
//! Paths are resolved without looking at the disk. A file's folder need not have been made, so that a program can keep
//! the paths that it has in production.

use super::rng::SimRng;
use crate::base::lock::lock;
use crate::driver::disk::{Access, Disk, DiskFile, Metadata, Replace};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{self, Component, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

/// A file takes its whole length of memory, twice.
const LONGEST_FILE: u64 = 1 << 30;
const SECTOR: usize = 512;
const LONGEST_NAME: usize = 255;

enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, content: &mut Vec<u8>) {
        match self {
            Self::Resize(len) => content.resize(*len, 0),
            Self::Write(offset, data) => write_to(content, *offset, data),
        }
    }
}

fn write_to(content: &mut Vec<u8>, offset: usize, data: &[u8]) {
    if !data.is_empty() {
        content.resize(content.len().max(offset + data.len()), 0);
        content[offset..][..data.len()].copy_from_slice(data);
    }
}

struct Content {
    current: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<Change>,
    modified: SystemTime,
}

type Inode = Arc<Mutex<Content>>;

impl Content {
    fn new(data: &[u8], modified: SystemTime) -> Inode {
        Arc::new(Mutex::new(Self { current: data.into(), synced: data.into(), unsynced: Vec::new(), modified }))
    }

    fn change(&mut self, change: Change) {
        change.apply(&mut self.current);
        self.unsynced.push(change);
    }

    /// Keeps none of what was not synced, a first part of it, or any version of each sector.
    fn lose_power(&mut self, rng: &mut SimRng) {
        let changes = std::mem::take(&mut self.unsynced);
        match rng.number(0..=2) {
            0 => {}
            1 => self.keep_first(&changes[..rng.number(1..=changes.len() as u64) as usize], rng),
            _ => self.keep_scattered(&changes, rng),
        }
        self.current = self.synced.clone();
    }

    /// The last may be torn. A sector is overwritten whole or not at all, but a file can end anywhere.
    fn keep_first(&mut self, changes: &[Change], rng: &mut SimRng) {
        for (place, change) in changes.iter().enumerate() {
            match change {
                Change::Write(offset, data) if place + 1 == changes.len() => {
                    let mut end = offset + rng.number(0..=data.len() as u64) as usize;
                    if end < self.synced.len().min(offset + data.len()) {
                        end = (end - end % SECTOR).max(*offset);
                    }
                    write_to(&mut self.synced, *offset, &data[..end - offset]);
                }
                change => change.apply(&mut self.synced),
            }
        }
    }

    fn keep_scattered(&mut self, changes: &[Change], rng: &mut SimRng) {
        // The sectors that were written out before a change, and so lack it and all later ones.
        let mut left_behind = BTreeSet::new();
        for change in changes {
            match change {
                Change::Resize(_) if rng.chance(0.5) => {}
                Change::Resize(_) => change.apply(&mut self.synced),
                Change::Write(offset, data) => {
                    let (first, rest) = data.split_at(data.len().min(SECTOR - offset % SECTOR));
                    let mut at = *offset;
                    for part in [first].into_iter().chain(rest.chunks(SECTOR)) {
                        if left_behind.contains(&(at / SECTOR)) || rng.chance(0.5) {
                            left_behind.insert(at / SECTOR);
                        } else {
                            write_to(&mut self.synced, at, part);
                        }
                        at += part.len();
                    }
                }
            }
        }
    }
}

#[derive(Clone)]
enum Entry {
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
    pub(super) errors: usize,
    pub(super) shortages: usize,
    pub(super) life: Life,
    pub(super) date: Option<SystemTime>,
    /// For the timeline, with whether each line tells of a failure.
    pub(super) log: Vec<(String, bool)>,
    replacements: u64,
    /// The number of each file's latest replacement. An earlier one that comes late does nothing.
    replaced: BTreeMap<PathBuf, u64>,
    pub(super) is_used: bool,
}

/// The same on every platform.
fn shown(path: &Path) -> String {
    path.iter().skip(1).map(|name| format!("/{}", name.display())).collect()
}

/// Only a folder may be named so.
fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().last().is_some_and(|&last| path::is_separator(last.into()))
}

/// What Linux refuses, whatever the disk holds.
fn check_path(path: &Path) -> io::Result<()> {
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
    fn date(&self) -> SystemTime {
        self.date.unwrap_or(SystemTime::UNIX_EPOCH)
    }

    fn begin(&mut self, what: std::fmt::Arguments<'_>) -> io::Result<()> {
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

    fn begin_sync(&mut self, path: &Path) -> io::Result<()> {
        self.reach_sync()?;
        self.begin(format_args!("sync {}", shown(path)))
    }

    /// Follows `begin`.
    fn check_room(&mut self) -> io::Result<()> {
        let Some((line, fails)) = self.log.last_mut().filter(|_| self.shortages > 0) else { return Ok(()) };
        *line += " finds no room";
        *fails = true;
        Err(ErrorKind::StorageFull.into())
    }

    fn below(&self, folder: &Path) -> impl Iterator<Item = (&PathBuf, &Entry)> {
        let from_folder = self.names.range(folder.to_owned()..).take_while(move |(path, _)| path.starts_with(folder));
        from_folder.filter(move |(path, _)| *path != folder)
    }

    fn find(&self, path: &Path) -> io::Result<Entry> {
        check_path(path)?;
        let mut folders = path.ancestors().skip(usize::from(!ends_in_slash(path)));
        if folders.any(|folder| matches!(self.names.get(folder), Some(Entry::File(_)))) {
            return Err(ErrorKind::NotADirectory.into());
        }
        let is_folder = || path.parent().is_none() || self.below(path).next().is_some();
        self.names.get(path).cloned().or_else(|| is_folder().then_some(Entry::Folder)).ok_or(ErrorKind::NotFound.into())
    }

    /// `None` if a file can be made there.
    fn find_file(&self, path: &Path) -> io::Result<Option<Inode>> {
        check_path(path)?;
        match self.find(path) {
            Ok(Entry::File(file)) => Ok(Some(file)),
            Ok(Entry::Folder) => Err(ErrorKind::IsADirectory.into()),
            Err(error) if error.kind() == ErrorKind::NotFound && !ends_in_slash(path) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn find_folder(&self, path: &Path) -> io::Result<()> {
        if let Entry::Folder = self.find(path)? { Ok(()) } else { Err(ErrorKind::NotADirectory.into()) }
    }

    fn change_names(&mut self, renaming: Renaming) {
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
    fn sync_names(&mut self, folder: &Path) {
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

    /// Whole, and synced.
    pub fn put(&mut self, path: &Path, data: &[u8]) {
        self.change_names(vec![(path.into(), Some(Entry::File(Content::new(data, self.date()))))]);
        self.sync_names(path.parent().unwrap_or(path));
    }

    /// The program may end at the sync of the draft, or at that of the folder.
    fn replace(&mut self, path: &Path, data: &[u8], number: u64) -> io::Result<()> {
        if let Err(error) = self.reach_sync() {
            let draft = Content::new(&[], self.date());
            lock(&draft).change(Change::Write(0, data.into()));
            self.change_names(vec![(path.with_file_name(format!(".{number}.tmp")), Some(Entry::File(draft)))]);
            return Err(error);
        }
        self.change_names(vec![(path.into(), Some(Entry::File(Content::new(data, self.date()))))]);
        self.reach_sync()?;
        self.sync_names(path.parent().unwrap_or(path));
        Ok(())
    }

    pub fn get(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(lock(&*self.find_file(path)?.ok_or(ErrorKind::NotFound)?).current.clone())
    }

    /// A first part of the changes of names stays, as with a journal.
    pub(super) fn lose_power(&mut self, rng: &mut SimRng) {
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
            if !content.unsynced.is_empty() {
                let (written, synced) = (content.current.len(), content.synced.len());
                content.lose_power(rng);
                let (path, left) = (shown(path), content.current.len());
                let line =
                    format!("disk: {path} had {written} B, {synced} B when last synced, and is left with {left} B");
                self.log.push((line, false));
            }
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct SimDisk(Arc<Mutex<State>>);

impl SimDisk {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    fn begin(&self, verb: &str, path: &Path) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        state.begin(format_args!("{verb} {}", shown(path))).map(|()| state)
    }
}

impl Disk for SimDisk {
    fn absolute(&self, path: &Path) -> PathBuf {
        self.state().is_used = true;
        if path.as_os_str().is_empty() {
            return PathBuf::new();
        }
        let mut absolute = PathBuf::from("/");
        for component in path.components() {
            match component {
                Component::Normal(name) => absolute.push(name),
                Component::ParentDir => _ = absolute.pop(),
                Component::Prefix(_) | Component::RootDir | Component::CurDir => {}
            }
        }
        if ends_in_slash(path) {
            absolute.push("");
        }
        absolute
    }

    fn begin_replacing(&self, path: PathBuf) -> Replace {
        let disk = self.clone();
        self.state().replacements += 1;
        let number = self.state().replacements;
        Box::new(move |data| {
            if disk.state().replaced.get(&path).is_some_and(|&latest| latest > number) {
                return Ok(true);
            }
            let mut state = disk.begin("replace", &path)?;
            state.find_file(&path).and_then(|_| state.check_room())?;
            state.replaced.insert(path.clone(), number);
            state.replace(&path, data, number).map(|()| true)
        })
    }

    fn read(&self, path: &Path, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = self.begin("read", path)?.get(path)?;
        bytes.truncate(most.try_into().unwrap_or(usize::MAX));
        Ok(bytes)
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        let mut state = self.begin("open", path)?;
        let content = match (state.find_file(path)?, access) {
            (Some(_), Access::CreateNew) => return Err(ErrorKind::AlreadyExists.into()),
            (None, Access::Read) => return Err(ErrorKind::NotFound.into()),
            (Some(content), _) => content,
            (None, _) => {
                state.check_room()?;
                let content = Content::new(&[], state.date());
                state.change_names(vec![(path.into(), Some(Entry::File(content.clone())))]);
                content
            }
        };
        Ok(Box::new(SimFile { disk: self.clone(), path: path.into(), content, access }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.begin(&format!("rename {} to", shown(from)), to)?;
        let entry = state.find(from)?;
        check_path(to)?;
        if let Entry::File(_) = entry {
            state.find_file(to)?;
        }
        match (&entry, state.find(to)) {
            _ if from == to => return Ok(()),
            _ if to.starts_with(from) => return Err(ErrorKind::InvalidInput.into()),
            (Entry::Folder, Ok(Entry::File(_))) => return Err(ErrorKind::NotADirectory.into()),
            (Entry::Folder, _) if state.below(to).next().is_some() => return Err(ErrorKind::DirectoryNotEmpty.into()),
            _ => {}
        }
        let mut renaming = vec![(from.into(), None), (to.into(), Some(entry))];
        for (path, entry) in state.below(from) {
            let moved = to.join(path.strip_prefix(from).unwrap_or(path));
            renaming.extend([(path.clone(), None), (moved, Some(entry.clone()))]);
        }
        state.change_names(renaming);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.begin("remove", path)?;
        state.find(path)?;
        if state.below(path).next().is_some() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        state.change_names(vec![(path.into(), None)]);
        Ok(())
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        let mut state = self.begin("create the folder", path)?;
        match state.find(path) {
            Ok(Entry::Folder) => return Ok(()),
            // It is the parent of a bare name.
            _ if path.as_os_str().is_empty() => return Ok(()),
            Ok(Entry::File(_)) => return Err(ErrorKind::AlreadyExists.into()),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(_) => state.check_room()?,
        }
        state.change_names(vec![(path.into(), Some(Entry::Folder))]);
        state.sync_names(path.parent().unwrap_or(path));
        Ok(())
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let state = self.begin("list", path)?;
        state.find_folder(path)?;
        let names = state.below(path).filter_map(|(below, _)| below.strip_prefix(path).ok()?.iter().next());
        Ok(names.map(OsString::from).collect::<BTreeSet<_>>().into_iter().collect())
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let state = self.begin("look up", path)?;
        let Entry::File(file) = state.find(path)? else {
            return Ok(Metadata { len: 0, is_folder: true, modified: state.date() });
        };
        let content = lock(&file);
        Ok(Metadata { len: content.current.len() as u64, is_folder: false, modified: content.modified })
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        let mut state = self.state();
        state.begin_sync(path).and_then(|()| state.find_folder(path))?;
        state.sync_names(path);
        Ok(())
    }
}

struct SimFile {
    disk: SimDisk,
    path: PathBuf,
    content: Inode,
    access: Access,
}

impl SimFile {
    fn change(&self, state: &State, end: u64, change: impl FnOnce() -> Change) -> io::Result<()> {
        if !self.access.writes() {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "it is open only for reading"));
        }
        if end > LONGEST_FILE {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let content = &mut *lock(&self.content);
        content.change(change());
        content.modified = state.date();
        Ok(())
    }
}

impl DiskFile for SimFile {
    fn read_at(&mut self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        drop(self.disk.begin(&format!("read {len} B at {offset} of"), &self.path)?);
        let content = lock(&self.content);
        let rest = usize::try_from(offset).ok().and_then(|offset| content.current.get(offset..)).unwrap_or_default();
        Ok(rest[..rest.len().min(len)].into())
    }

    fn write(&mut self, offset: Option<u64>, data: &[u8]) -> io::Result<()> {
        let len = lock(&self.content).current.len() as u64;
        let offset = offset.unwrap_or(len);
        let end = offset.saturating_add(data.len() as u64);
        let mut state = self.disk.begin(&format!("write {} B at {offset} of", data.len()), &self.path)?;
        let room = if end > len { state.check_room() } else { Ok(()) };
        // A full disk takes a part.
        let data = if room.is_ok() { data } else { &data[..data.len() / 2] };
        self.change(&state, end, || Change::Write(offset as usize, data.into())).and(room)
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        let state = self.disk.begin(&format!("truncate to {len} B"), &self.path)?;
        self.change(&state, len, || Change::Resize(len as usize))
    }

    fn sync(&mut self) -> io::Result<()> {
        self.disk.state().begin_sync(&self.path)?;
        let content = &mut *lock(&self.content);
        for change in content.unsynced.drain(..) {
            change.apply(&mut content.synced);
        }
        Ok(())
    }
}
