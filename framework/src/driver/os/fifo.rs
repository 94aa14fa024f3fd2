//! A FIFO that is opened as a file to write to, as `/dev/stdout` may be.

use super::native;
use crate::driver::disk::DiskFile;
use crate::driver::retry::until_descriptor_is_free;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

#[cfg(unix)]
fn is_fifo(found: &fs::Metadata) -> bool {
    std::os::unix::fs::FileTypeExt::is_fifo(&found.file_type())
}

#[cfg(windows)]
fn is_fifo(_: &fs::Metadata) -> bool {
    false
}

/// It is opened only for writing, since as its own reader it would lose data or wait for ever. That waits for a
/// reader, so it is left to the first write.
pub(super) struct Fifo {
    path: PathBuf,
    writer: Option<Box<dyn Write + Send>>,
}

impl Fifo {
    /// `None` if `path` is no FIFO.
    pub fn at(path: &Path) -> Option<Self> {
        is_fifo(&path.metadata().ok()?).then(|| Self { path: path.into(), writer: None })
    }
}

impl DiskFile for Fifo {
    fn read_at(&mut self, _: u64, _: usize) -> io::Result<Vec<u8>> {
        Err(ErrorKind::NotSeekable.into())
    }

    fn write(&mut self, offset: Option<u64>, data: &[u8]) -> io::Result<()> {
        match &mut self.writer {
            _ if offset.is_some() => Err(ErrorKind::NotSeekable.into()),
            Some(writer) => writer.write_all(data),
            None => {
                let file = until_descriptor_is_free(|| File::options().write(true).open(&self.path))?;
                self.writer.insert(native::output(file)?).write_all(data)
            }
        }
    }

    fn truncate(&mut self, _: u64) -> io::Result<()> {
        Err(ErrorKind::NotSeekable.into())
    }

    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}
