//! Files and folders. Each call may block, so only jobs make them.

use crate::base::error::Error;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Of one folder's listing.
pub(crate) const MOST_NAMES: usize = 1 << 20;

/// How [`open_file`](crate::Scope::open_file) opens a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// For reading. It must exist.
    Read,
    /// For reading and writing. It is made if need be, and keeps its content.
    Write,
    /// The same, but it must not exist.
    CreateNew,
}

impl Access {
    pub(crate) fn writes(self) -> bool {
        self != Self::Read
    }
}

/// What [`metadata`](crate::Scope::metadata) finds. A symbolic link is followed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Metadata {
    /// In bytes.
    pub len: u64,
    /// Whether it is a folder.
    pub is_folder: bool,
    /// When it was last written. A time before 1970 is given as 1970.
    pub modified: SystemTime,
}

/// What an operation brings back.
#[derive(Clone)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Found {
    Nothing,
    Bytes(Vec<u8>),
    Names(Vec<OsString>),
    Metadata(Metadata),
}

/// Those of one job's operations.
pub(crate) type Findings = Vec<Result<Found, Error>>;

/// It returns false if it has written to something that cannot be replaced, such as a device.
pub(crate) type Replace = Box<dyn FnOnce(&[u8]) -> io::Result<bool> + Send>;

pub(crate) trait Disk: Send + Sync {
    /// It does not block. The other methods take its results.
    fn absolute(&self, path: &Path) -> PathBuf;

    /// It does not block. Returns what replaces the file, whole or not at all.
    fn begin_replacing(&self, path: PathBuf) -> Replace;

    /// At most `most` bytes of it.
    fn read(&self, path: &Path, most: u64) -> io::Result<Vec<u8>>;

    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>>;

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// A file, or an empty folder.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// With its parents, all durable.
    fn create_folder(&self, path: &Path) -> io::Result<()>;

    /// In any order, and at most one more than `MOST_NAMES`.
    fn list(&self, path: &Path) -> io::Result<Vec<OsString>>;

    fn metadata(&self, path: &Path) -> io::Result<Metadata>;

    fn sync_folder(&self, path: &Path) -> io::Result<()>;
}

pub(crate) trait DiskFile: Send {
    /// It gives less only at the end of the file.
    fn read_at(&mut self, offset: u64, len: usize) -> io::Result<Vec<u8>>;

    /// Without an offset, at the end.
    fn write(&mut self, offset: Option<u64>, data: &[u8]) -> io::Result<()>;

    fn truncate(&mut self, len: u64) -> io::Result<()>;

    fn sync(&mut self) -> io::Result<()>;
}
