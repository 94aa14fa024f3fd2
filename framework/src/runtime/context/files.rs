//! Methods for files, which run on the job pool.

use super::Context;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::TaskId;
use crate::driver::os::replace::Replacement;
use crate::source::job::FileUse;
use std::fs::File;
use std::io::Read;
use std::path::{self, PathBuf};

/// # Files
///
/// These are [jobs](crate::Scope::spawn_job), as any other call of [`std::fs`] should be. For a file too large to hold,
/// see [`write_from`](crate::Scope::write_from) and [`Pipe`](crate::Pipe).
impl<M: 'static> Context<'_, M> {
    /// Reads a whole file. One of more than `limit` bytes is an error of kind [`Overflow`](ErrorKind::Overflow).
    ///
    /// It comes after this loop's earlier writes to the same path.
    pub fn read_file(
        &mut self,
        path: impl Into<PathBuf>,
        limit: usize,
        done: impl FnOnce(Result<Vec<u8>, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let path = path.into();
        let place = path::absolute(&path).unwrap_or_else(|_| path.clone());
        let file = FileUse::Read(place.clone());
        let read = move || {
            let mut bytes = Vec::new();
            let most = (limit as u64).saturating_add(1);
            match File::open(place).and_then(|file| file.take(most).read_to_end(&mut bytes)) {
                Ok(len) if len <= limit => Ok(bytes),
                Ok(_) => {
                    Err(Error::new(ErrorKind::Overflow, format!("{path:?} is too large: the limit is {limit} bytes")))
                }
                Err(error) => Err(Error::io(format_args!("cannot read {path:?}"), error)),
            }
        };
        self.start_job(Some(file), read, |_| None, |result| done(result.flatten()))
    }

    /// Creates or replaces a file, whole or not at all. The result comes once it is on the disk.
    ///
    /// Writes to one file take effect in the order of the calls. A write goes on if this handler stops, and `run` waits
    /// for it. `run` fails if the write then does, or if it outlasts a shutdown's grace period.
    ///
    /// The data goes to a new file in the same folder, which then takes the old one's name. So the folder must be
    /// writable, and other hard links keep the old content. The file keeps its permissions, and its owner if this
    /// process may set that. A symbolic link is followed. A device or a FIFO is simply written to.
    pub fn write_file(
        &mut self,
        path: impl Into<PathBuf>,
        data: impl AsRef<[u8]> + Send + 'static,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let path = path.into();
        let place = path::absolute(&path).unwrap_or_else(|_| path.clone());
        let file = FileUse::Write(place.clone());
        let memory = self.charge_memory(data.as_ref().len());
        let replacement = Replacement::new(place);
        let write = move || {
            replacement.write(data.as_ref()).map_err(|error| Error::io(format_args!("cannot write {path:?}"), error))
        };
        self.start_job(
            Some(file),
            write,
            |result| result.clone().flatten().err(),
            move |result| {
                drop(memory);
                done(result.flatten())
            },
        )
    }
}
