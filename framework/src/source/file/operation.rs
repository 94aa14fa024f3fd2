//! What a job does to a file or a folder.

use super::place::moved;
use crate::base::error::Error;
use crate::base::lock::lock;
use crate::driver::disk::{Access, Disk, DiskFile, Findings, Found, MOST_NAMES};
use crate::driver::os::is_out_of_descriptors;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// On an open file.
pub(crate) enum Operation {
    Open(Access),
    Read {
        offset: u64,
        len: usize,
    },
    /// Without an offset, at the end.
    Write {
        offset: Option<u64>,
        data: Vec<u8>,
    },
    Truncate(u64),
    Sync,
    Close,
}

impl Operation {
    /// How many bytes it reads or writes.
    pub fn len(&self) -> usize {
        match self {
            Self::Read { len, .. } => *len,
            Self::Write { data, .. } => data.len(),
            _ => 0,
        }
    }

    pub fn changes_file(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::Truncate(_))
    }

    pub(super) fn is_append(&self) -> bool {
        matches!(self, Self::Write { offset: None, .. })
    }
}

/// The side of an open file that jobs have.
pub(crate) struct Opened {
    disk: Arc<dyn Disk>,
    /// As the handler has named it.
    shown: PathBuf,
    /// It follows the loop's renames.
    path: PathBuf,
    file: Option<Box<dyn DiskFile>>,
    /// Nothing is known of the file after it, so every later operation gets it too.
    failure: Option<Error>,
    /// Without that, its failure is no loss.
    has_been_changed: bool,
    /// The file may be new, so its first sync is for its name too.
    must_sync_name: bool,
}

pub(super) type SharedFile = Arc<Mutex<Opened>>;

impl Opened {
    pub fn new(disk: Arc<dyn Disk>, shown: &Path, path: PathBuf) -> SharedFile {
        let shown = shown.into();
        Arc::new(Mutex::new(Self {
            disk,
            shown,
            path,
            file: None,
            failure: None,
            has_been_changed: false,
            must_sync_name: false,
        }))
    }

    fn explain(&self, verb: &str, error: io::Error) -> Error {
        Error::io(format_args!("cannot {verb} {:?}", self.shown), error)
    }

    /// Runs a step whose failure ends the use of the file.
    fn change(&mut self, verb: &str, step: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<Found, Error> {
        if self.failure.is_none()
            && let Err(error) = step(self)
        {
            self.failure = Some(self.explain(verb, error));
        }
        self.failure.clone().map_or(Ok(Found::Nothing), Err)
    }

    fn file(&mut self) -> io::Result<&mut Box<dyn DiskFile>> {
        self.file.as_mut().ok_or_else(|| io::Error::other("it is not open"))
    }

    fn sync(&mut self) -> Result<Found, Error> {
        self.change("sync", |this| this.file()?.sync())?;
        let Some(folder) = self.path.parent().filter(|_| self.must_sync_name) else { return Ok(Found::Nothing) };
        match self.disk.sync_folder(folder) {
            // Nothing has been lost, so the next sync tries again.
            Err(error) if is_out_of_descriptors(&error) => return Err(self.explain("sync", error)),
            // The file has been removed with it, or another program has moved both.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => _ = self.change("sync", |_| result)?,
        }
        self.must_sync_name = false;
        Ok(Found::Nothing)
    }

    fn run(&mut self, operation: &Operation) -> Result<Found, Error> {
        self.has_been_changed |= operation.changes_file();
        match *operation {
            Operation::Open(access) => self.change("open", |this| {
                this.must_sync_name = access.writes();
                this.disk.open(&this.path, access).map(|file| this.file = Some(file))
            }),
            Operation::Write { offset, ref data } => self.change("write", |this| this.file()?.write(offset, data)),
            Operation::Truncate(len) => self.change("truncate", |this| this.file()?.truncate(len)),
            Operation::Sync => self.sync(),
            Operation::Read { offset, len } => self.failure.clone().map_or(Ok(()), Err).and_then(|()| {
                let read = self.file().and_then(|file| file.read_at(offset, len));
                read.map(Found::Bytes).map_err(|error| self.explain("read", error))
            }),
            Operation::Close => {
                self.file = None;
                self.failure.clone().filter(|_| self.has_been_changed).map_or(Ok(Found::Nothing), Err)
            }
        }
    }
}

/// The operations of one job. If that never runs, the file fails, so that no later sync succeeds.
pub(super) struct Operations {
    pub file: SharedFile,
    pub list: Vec<Operation>,
}

impl Operations {
    pub fn run(mut self) -> Findings {
        let list = std::mem::take(&mut self.list);
        let mut file = lock(&self.file);
        list.iter().map(|operation| file.run(operation)).collect()
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        // A job that is running has the lock, and then the loop itself is ending.
        if !self.list.is_empty()
            && let Ok(mut file) = self.file.try_lock()
        {
            let _ = file.change("use", |_| Err(io::Error::other("no thread could run its operations")));
        }
    }
}

/// On a path.
pub(crate) enum PathOperation {
    /// With the open files that it may move.
    Rename {
        to: PathBuf,
        files: Vec<SharedFile>,
    },
    Remove,
    CreateFolder,
    List,
    Metadata,
    SyncFolder,
}

impl PathOperation {
    /// What it does to `path`.
    pub fn describe(&self, path: &Path) -> String {
        let verb = match self {
            Self::Rename { to, .. } => return format!("rename {path:?} to {to:?}"),
            Self::Remove => "remove",
            Self::CreateFolder => "create the folder",
            Self::List => "list",
            Self::Metadata => "look up",
            Self::SyncFolder => "sync the folder",
        };
        format!("{verb} {path:?}")
    }

    pub fn run(self, disk: &dyn Disk, path: &Path) -> io::Result<Found> {
        let nothing = |()| Found::Nothing;
        match self {
            Self::Rename { to, files } => rename(disk, path, &to, &files).map(nothing),
            Self::Remove => disk.remove(path).map(nothing),
            Self::CreateFolder => disk.create_folder(path).map(nothing),
            Self::List => list(disk, path),
            Self::Metadata => disk.metadata(path).map(Found::Metadata),
            Self::SyncFolder => disk.sync_folder(path).map(nothing),
        }
    }
}

fn rename(disk: &dyn Disk, from: &Path, to: &Path, files: &[SharedFile]) -> io::Result<()> {
    disk.rename(from, to)?;
    for file in files {
        let mut file = lock(file);
        if let Some(path) = moved(&file.path, from, to) {
            file.path = path;
        }
    }
    Ok(())
}

fn list(disk: &dyn Disk, path: &Path) -> io::Result<Found> {
    let mut names = disk.list(path)?;
    if names.len() > MOST_NAMES {
        return Err(io::Error::other(format!("it has over {MOST_NAMES} names")));
    }
    names.sort_unstable();
    Ok(Found::Names(names))
}
