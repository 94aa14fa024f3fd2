//! `Disk` on the operating system.

use super::fifo::Fifo;
use super::replace::{Replacement, sync_folder};
use crate::driver::disk::{Access, Disk, DiskFile, MOST_NAMES, Metadata, Replace};
use crate::driver::retry::until_descriptor_is_free;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

/// A read allocates no more than this until the file proves to have it.
const READ_STEP: usize = 1024 * 1024;

pub(super) struct OsDisk;

impl Disk for OsDisk {
    fn absolute(&self, path: &Path) -> PathBuf {
        path::absolute(path).unwrap_or_else(|_| path.into())
    }

    fn begin_replacing(&self, path: PathBuf) -> Replace {
        let replacement = Replacement::new(path);
        Box::new(move |data| replacement.write(data))
    }

    fn read(&self, path: &Path, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        until_descriptor_is_free(|| File::open(path))?.take(most).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        let writes = access.writes();
        if access == Access::Write
            && let Some(fifo) = Fifo::at(path)
        {
            return Ok(Box::new(fifo));
        }
        let mut options = File::options();
        options.read(true).write(writes).create(writes).truncate(false).create_new(access == Access::CreateNew);
        Ok(Box::new(OsFile { file: until_descriptor_is_free(|| options.open(path))?, appends: false }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        if path.symlink_metadata()?.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) }
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(path)?;
        path.ancestors().skip(1).take(missing).try_for_each(sync_folder)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let entries = until_descriptor_is_free(|| path.read_dir())?;
        entries.take(MOST_NAMES + 1).map(|entry| Ok(entry?.file_name())).collect()
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let found = path.metadata()?;
        Ok(Metadata {
            len: found.len(),
            is_folder: found.is_dir(),
            modified: found.modified()?.max(SystemTime::UNIX_EPOCH),
        })
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        if path.metadata()?.is_dir() { sync_folder(path) } else { Err(ErrorKind::NotADirectory.into()) }
    }
}

#[cfg(unix)]
fn read_some(file: &File, into: &mut [u8], offset: u64) -> io::Result<usize> {
    std::os::unix::fs::FileExt::read_at(file, into, offset)
}

#[cfg(windows)]
fn read_some(file: &File, into: &mut [u8], offset: u64) -> io::Result<usize> {
    std::os::windows::fs::FileExt::seek_read(file, into, offset)
}

struct OsFile {
    file: File,
    /// The last write was at the end.
    appends: bool,
}

impl OsFile {
    /// Says where the next write goes. Only the system can find the end of a file that others append to.
    fn aim(&mut self, offset: Option<u64>) -> io::Result<()> {
        #[cfg(unix)]
        if self.appends != offset.is_none() {
            use rustix::fs::{OFlags, fcntl_setfl};
            fcntl_setfl(&self.file, if self.appends { OFlags::empty() } else { OFlags::APPEND })?;
        }
        self.appends = offset.is_none();
        if cfg!(unix) && self.appends {
            return Ok(());
        }
        self.file.seek(offset.map_or(SeekFrom::End(0), SeekFrom::Start)).map(drop)
    }
}

impl DiskFile for OsFile {
    fn read_at(&mut self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut filled = 0;
        while filled < len {
            bytes.resize(len.min(filled + READ_STEP), 0);
            let read = || read_some(&self.file, &mut bytes[filled..], offset.saturating_add(filled as u64));
            match crate::driver::retry::until_uninterrupted(read)? {
                0 => break,
                count => filled += count,
            }
        }
        bytes.truncate(filled);
        bytes.shrink_to_fit();
        Ok(bytes)
    }

    fn write(&mut self, offset: Option<u64>, data: &[u8]) -> io::Result<()> {
        self.aim(offset)?;
        self.file.write_all(data)
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        self.file.set_len(len)
    }

    fn sync(&mut self) -> io::Result<()> {
        match self.file.sync_data() {
            // A terminal or `/dev/null` has nothing to sync.
            Err(error) if error.kind() == ErrorKind::InvalidInput && !self.file.metadata()?.is_file() => Ok(()),
            result => result,
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn an_append_overwrites_nothing_that_another_writer_adds_just_before_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut file = OsFile { file: File::create(&path).unwrap(), appends: false };
        file.aim(None).unwrap();
        OsDisk.open(&path, Access::Write).unwrap().write(None, b"theirs ").unwrap();
        file.file.write_all(b"ours").unwrap();
        file.write(Some(0), b"T").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"Theirs ours");
    }
}
