//! A host's disk, which knows what has been synced, for data and for names.
//!
//! Paths are resolved without looking at the disk. A file's folder need not have been made, so that a program can keep
//! the paths that it has in production.

mod content;
mod state;

pub(crate) use state::Life;

use crate::base::lock::lock;
use crate::driver::disk::{Access, Disk, DiskFile, Metadata, Replace};
use content::{Change, Inode};
use state::{Entry, State, check_path, ends_in_slash, shown};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

/// A file takes its whole length of memory, twice.
const LONGEST_FILE: u64 = 1 << 30;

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
        if access == Access::Read && matches!(state.find(path), Ok(Entry::Folder)) {
            return Ok(Box::new(SimFolder { disk: self.clone(), path: path.into() }));
        }
        let content = match (state.find_file(path)?, access) {
            (Some(_), Access::CreateNew) => return Err(ErrorKind::AlreadyExists.into()),
            (None, Access::Read) => return Err(ErrorKind::NotFound.into()),
            (Some(content), _) => content,
            (None, _) => {
                state.check_room()?;
                state.add_file(path, &[])
            }
        };
        Ok(Box::new(SimFile { disk: self.clone(), path: path.into(), content, access }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.begin(&format!("rename {} to", shown(from)), to)?;
        let entry = state.find(from)?;
        match entry {
            Entry::File(_) => _ = state.find_file(to)?,
            Entry::Folder => check_path(to)?,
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

/// Unix lets a folder be opened, in order to sync it.
struct SimFolder {
    disk: SimDisk,
    path: PathBuf,
}

impl DiskFile for SimFolder {
    fn read_at(&mut self, _: u64, _: usize) -> io::Result<Vec<u8>> {
        Err(ErrorKind::IsADirectory.into())
    }

    fn write(&mut self, _: Option<u64>, _: &[u8]) -> io::Result<()> {
        Err(ErrorKind::IsADirectory.into())
    }

    fn truncate(&mut self, _: u64) -> io::Result<()> {
        Err(ErrorKind::IsADirectory.into())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.disk.sync_folder(&self.path)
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
        lock(&self.content).sync();
        Ok(())
    }
}
