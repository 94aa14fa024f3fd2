//! Methods for files, which run on the job pool.

use super::{Context, Scope};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::{FileId, TaskId};
use crate::driver::disk::{Access, Findings, Found, Metadata};
use crate::runtime::recorded::taped;
use crate::source::file::{Audience, Operation, PathOperation};
use crate::source::job::{Action, FileUse, PathUse};
use crate::source::lane::has_parent_step;
use crate::source::task::{Claims, Work};
use std::any::Any;
use std::ffi::OsString;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use std::path::{Path, PathBuf};

fn nothing(found: Result<Found, Error>) -> Result<(), Error> {
    found.map(drop)
}

fn failure_in(result: &Result<Findings, Error>) -> Option<Error> {
    result.as_ref().map_or_else(Some, |findings| findings.first()?.as_ref().err()).cloned()
}

/// Only a damaged recording gives one.
fn wrong_result<T>() -> Result<T, Error> {
    Err(Error::new(ErrorKind::Protocol, "the result is that of another operation"))
}

/// # Open files
///
/// A file belongs to the handler that opens it. Its operations run on the [job pool](crate::Builder::job_threads), in
/// the order of the calls, and are finished even if the handler stops. That order goes by the path, so it also holds
/// for a restarted handler, a [`rename`](Self::rename) or a [`write_file`](Self::write_file) on this loop.
///
/// A write has no result of its own. If it or the open fails, so does every later operation of that [`FileId`], and
/// new writes are refused with that error. Call [`sync_file`](Self::sync_file) to wait for the outcome. Unless such a
/// result tells of a failed write, it is logged and `run` fails. That does not hold if the handler fails and is restarted.
///
/// While 1 MiB waits for a file, the stream or the mailbox that a callback is for is paused. Other callbacks get an
/// [`Overflow`](ErrorKind::Overflow) error at 64 MiB. The bytes count in the memory budget.
impl<A: ?Sized> Scope<'_, A> {
    /// Starts to open a file. It can be used at once.
    pub fn open_file(&mut self, path: impl AsRef<Path>, access: Access) -> Result<FileId, Error> {
        taped!(self.open_file(*path.as_ref(), access as u64) => {
            let remote = self.state.inbox.remote.clone();
            let file = self.state.files.add(self.me, path.as_ref(), &self.state.driver, &self.state.jobs.lanes, remote);
            let opened = self.state.operate(self.key(), file, Operation::Open(access), None);
            opened.map(|()| FileId(file)).inspect_err(|_| _ = self.state.files.remove(file))
        })
    }

    /// Adds `data` at the end of the file. On Windows, only one writer at a time may do that. The first append to a
    /// FIFO waits for a reader.
    pub fn append(&mut self, file: FileId, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        let data = data.into();
        taped!(self.append(file, data[..]) => {
            self.state.operate(self.key(), file.0, Operation::Write { offset: None, data }, None)
        })
    }

    /// Writes `data` at `offset`. A gap before it reads as zeros.
    pub fn write_at(&mut self, file: FileId, offset: u64, data: impl Into<Vec<u8>>) -> Result<(), Error> {
        let data = data.into();
        taped!(self.write_at(file, (offset, &data[..])) => {
            self.state.operate(self.key(), file.0, Operation::Write { offset: Some(offset), data }, None)
        })
    }

    /// Cuts the file to `len` bytes, or extends it with zeros.
    pub fn truncate(&mut self, file: FileId, len: u64) -> Result<(), Error> {
        taped!(self.truncate(file, len) => self.state.operate(self.key(), file.0, Operation::Truncate(len), None))
    }

    /// Closes the file after its operations. That does not sync it.
    pub fn close_file(&mut self, file: FileId) {
        taped!(self.close_file(file) => self.state.close_file(self.key(), file.0));
    }
}

impl<M: 'static> Context<'_, M> {
    /// Reads `len` bytes at `offset`, 64 MiB at most. There are fewer only at the end of the file.
    pub fn read_at(
        &mut self,
        file: FileId,
        offset: u64,
        len: usize,
        done: impl FnOnce(Result<Vec<u8>, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let bytes = |found| if let Found::Bytes(bytes) = found { Ok(bytes) } else { wrong_result() };
        taped!(self.read_at(file, (offset, &len.to_le_bytes()[..4])) => {
            self.await_operation(file, Operation::Read { offset, len }, move |found| done(found.and_then(bytes)))
        })
    }

    /// Its result comes once all earlier writes would survive a power cut, and with them the name that the file was
    /// opened by.
    ///
    /// Syncs that wait together, with only appends between them, cost one `fdatasync`. The first needs a descriptor
    /// for the folder. If it finds none, it fails but the file does not, so it can be repeated.
    pub fn sync_file(
        &mut self,
        file: FileId,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        taped!(self.sync_file(file) => self.await_operation(file, Operation::Sync, |found| done(nothing(found))))
    }

    fn await_operation(
        &mut self,
        file: FileId,
        operation: Operation,
        done: impl FnOnce(Result<Found, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let loss_check = self.state.files.get_mut(file.0).ok_or_else(|| Error::gone(file))?.loss_check.clone();
        let audience = Audience::Task(self.state.tasks.next_key());
        self.state.operate(self.key(), file.0, operation, Some(audience))?;
        let claims = Claims { is_awaited: true, ..Claims::of("a file operation for", &done) };
        let to_message = move |found: Result<Found, Error>| -> Box<dyn Any> {
            Box::new(done(found.inspect_err(|error| loss_check.note_told(error))))
        };
        let work = Work::FileOperation(None, Some(Box::new(to_message)));
        Ok(TaskId(self.state.add_task(self.address.shared(), work, claims)))
    }
}

/// # Paths
///
/// These are [jobs](crate::Scope::spawn_job). Each comes after this loop's earlier operations on the same path and on
/// the folders above it. One on a folder comes after those that change its names. A change goes on if this handler
/// stops, and `run` fails if the change then does. For a file too large to hold, see also
/// [`write_from`](crate::Scope::write_from) and [`Pipe`](crate::Pipe).
impl<M: 'static> Context<'_, M> {
    /// Gives a file or a folder another name, in place of a file that has it.
    ///
    /// It goes ahead even if an earlier write has failed, so first wait for [`sync_file`](Self::sync_file). Only a
    /// [`sync_folder`](Self::sync_folder) makes it survive a power cut.
    pub fn rename(
        &mut self,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let (from, to) = (from.as_ref(), to.as_ref());
        taped!(self.rename(*from, *to) => {
            let disk = self.state.driver.disk();
            let lanes = &self.state.jobs.lanes;
            let (rename, report) = self.state.files.begin_rename(&disk.absolute(from), disk.absolute(to), lanes);
            self.operate_on(from, rename, |found| {
                report.finish(found.is_ok());
                done(nothing(found))
            })
        })
    }

    /// Removes a file, or an empty folder. Only a [`sync_folder`](Self::sync_folder) makes that survive a power cut.
    pub fn remove(
        &mut self,
        path: impl AsRef<Path>,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let path = path.as_ref();
        taped!(self.remove(*path) => self.operate_on(path, PathOperation::Remove, |found| done(nothing(found))))
    }

    /// Makes a folder and those above it, unless they exist. They then survive a power cut.
    pub fn create_folder(
        &mut self,
        path: impl AsRef<Path>,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let path = path.as_ref();
        taped!(self.create_folder() => self.operate_on(path, PathOperation::CreateFolder, |found| done(nothing(found))))
    }

    /// Makes the folder's renames and removals survive a power cut. On Windows it does nothing.
    pub fn sync_folder(
        &mut self,
        path: impl AsRef<Path>,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let path = path.as_ref();
        taped!(self.sync_folder() => self.operate_on(path, PathOperation::SyncFolder, |found| done(nothing(found))))
    }

    /// Gives the names in a folder, sorted. Over 1,048,576 are an error.
    pub fn list_folder(
        &mut self,
        path: impl AsRef<Path>,
        done: impl FnOnce(Result<Vec<OsString>, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let names = |found| if let Found::Names(names) = found { Ok(names) } else { wrong_result() };
        let done = move |found: Result<Found, Error>| done(found.and_then(names));
        taped!(self.list_folder() => self.operate_on(path.as_ref(), PathOperation::List, done))
    }

    /// Gives the size and the age of a file or a folder.
    pub fn metadata(
        &mut self,
        path: impl AsRef<Path>,
        done: impl FnOnce(Result<Metadata, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let metadata = |found| if let Found::Metadata(metadata) = found { Ok(metadata) } else { wrong_result() };
        let done = move |found: Result<Found, Error>| done(found.and_then(metadata));
        taped!(self.metadata() => self.operate_on(path.as_ref(), PathOperation::Metadata, done))
    }

    fn operate_on(
        &mut self,
        shown: &Path,
        operation: PathOperation,
        done: impl FnOnce(Result<Found, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let disk = self.state.driver.disk();
        let path = disk.absolute(shown);
        let file = self.state.jobs.plan_operation(&path, &operation);
        let loss_in = match operation {
            // What is not there need not be removed.
            PathOperation::Remove => {
                |result: &_| failure_in(result).filter(|error| error.kind() != ErrorKind::Io(io::ErrorKind::NotFound))
            }
            _ if file.changes() => failure_in,
            _ => |_: &_| None,
        };
        let action = operation.describe(shown);
        let explain = move |error| Error::io(format_args!("cannot {action}"), error);
        let work = move || -> Findings { vec![operation.run(&*disk, &path).map_err(explain)] };
        let first = |findings: Findings| findings.into_iter().next().unwrap_or_else(wrong_result);
        self.start_job(Some(file), work, loss_in, move |findings| done(findings.and_then(first)))
    }

    /// Reads a whole file. One of more than `limit` bytes is an error of kind [`Overflow`](ErrorKind::Overflow).
    ///
    /// It comes after this loop's earlier writes to the same path. While 64 jobs wait for a thread, it pauses the mailbox
    /// or producer whose callback makes it, so that results do not pile up.
    pub fn read_file(
        &mut self,
        path: impl Into<PathBuf>,
        limit: usize,
        done: impl FnOnce(Result<Vec<u8>, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let path = path.into();
        taped!(self.read_file(*path) => self.start_reading(path, limit, done))
    }

    fn start_reading(
        &mut self,
        path: PathBuf,
        limit: usize,
        done: impl FnOnce(Result<Vec<u8>, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let disk = self.state.driver.disk();
        let place = disk.absolute(&path);
        let file = FileUse::new(Action::Read, PathUse::Looks, vec![self.state.jobs.lanes.of(&place)]);
        let read = move || match disk.read(&place, (limit as u64).saturating_add(1)) {
            Ok(bytes) if bytes.len() <= limit => Ok(bytes),
            Ok(_) => Err(Error::new(ErrorKind::Overflow, format!("{path:?} is too large: the limit is {limit} bytes"))),
            Err(error) => Err(Error::io(format_args!("cannot read {path:?}"), error)),
        };
        self.start_job(Some(file), read, |_| None, |result| done(result.flatten()))
    }

    /// Creates or replaces a file, whole or not at all. The result comes once it is on the disk.
    ///
    /// Writes to one file take effect in the order of the calls. A write goes on if this handler stops, and `run` waits
    /// for it. `run` fails if the write then does, or if it outlasts a shutdown's
    /// [grace period](crate::Builder::grace). While 64 MiB wait for the disk, a write pauses the stream, mailbox or
    /// producer whose callback makes it.
    ///
    /// The data goes to a new file in the same folder, which then takes the old one's name. So the folder must be
    /// writable, the file must not be mounted by itself, and other hard links keep the old content. The file keeps its
    /// permissions, and its owner and Linux's extended attributes if this process may set them. A symbolic link is
    /// followed. A device or a FIFO is simply written to.
    ///
    /// A crash can leave the new file behind, as `.*.tmp`. After an error, the file may have either content.
    pub fn write_file(
        &mut self,
        path: impl Into<PathBuf>,
        data: impl AsRef<[u8]> + Send + 'static,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let path = path.into();
        taped!(self.write_file(data.as_ref()[..], *path) => self.replace_file(path, data, done))
    }

    fn replace_file(
        &mut self,
        path: PathBuf,
        data: impl AsRef<[u8]> + Send + 'static,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let disk = self.state.driver.disk();
        let place = disk.absolute(&path);
        let lane = self.state.jobs.lanes.of(&place);
        let is_replaceable = lane.is_replaceable.clone();
        let mut file = FileUse::new(Action::Replace, PathUse::Makes, vec![lane]);
        file.bytes = data.as_ref().len();
        file.may_be_elsewhere = has_parent_step(&place);
        let replace = disk.begin_replacing(place);
        let write = move || {
            let replaced = replace(data.as_ref());
            is_replaceable.store(matches!(replaced, Ok(true)), Relaxed);
            replaced.map(drop).map_err(|error| Error::io(format_args!("cannot write {path:?}"), error))
        };
        self.start_job(Some(file), write, |result| result.clone().flatten().err(), |result| done(result.flatten()))
    }
}
