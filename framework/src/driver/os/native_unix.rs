//! Descriptors that are no sockets, on Unix.

use super::nonblocking::NonBlocking;
use super::pipes::BlockingEnds;
use super::poll::{Poll, Source};
use crate::driver::{Interest, Pipe, PipeEnd, TerminalSize, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::termios::{LocalModes, tcgetattr};
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

pub use std::os::fd::{AsFd as Pollable, OwnedFd as Handle, OwnedFd as Duplicate};

pub fn duplicate(descriptor: &impl Pollable) -> io::Result<Duplicate> {
    descriptor.as_fd().try_clone_to_owned()
}

#[allow(unsafe_code)]
pub(super) fn interface_index(name: &str) -> Option<u32> {
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: it reads a string that ends in NUL.
    Some(unsafe { libc::if_nametoindex(name.as_ptr()) }).filter(|&index| index != 0)
}

/// kqueue refuses `/dev/tty`, and never reports the end of a FIFO that has a name.
#[cfg(target_vendor = "apple")]
pub(super) fn needs_threads(descriptor: &Handle, poll: &Poll) -> bool {
    use rustix::fs::{FileType, fstat, getpath};
    match fstat(descriptor).map(|status| FileType::from_raw_mode(status.st_mode)) {
        Ok(FileType::Fifo) => getpath(descriptor).is_ok(),
        Ok(FileType::CharacterDevice) => !poll.can_watch(descriptor),
        _ => false,
    }
}

#[cfg(not(target_vendor = "apple"))]
pub(super) fn needs_threads(_: &Handle, _: &Poll) -> bool {
    false
}

/// A blocking reader and writer, for the directions in which it works.
pub(super) fn into_blocking(descriptor: Handle) -> io::Result<BlockingEnds> {
    let flags = rustix::fs::fcntl_getfl(&descriptor)?;
    rustix::fs::fcntl_setfl(&descriptor, flags - OFlags::NONBLOCK)?;
    let access = flags & OFlags::RWMODE;
    let writer = (access != OFlags::RDONLY).then(|| output(&descriptor)).transpose()?;
    Ok(((access != OFlags::WRONLY).then(|| Box::new(File::from(descriptor)) as _), writer))
}

pub fn pipe_reader(pipe: impl Into<Handle>) -> PipeEnd {
    PipeEnd::Native(pipe.into())
}

pub fn pipe_writer(pipe: impl Into<Handle>) -> PipeEnd {
    PipeEnd::Native(pipe.into())
}

impl Pipe {
    /// A FIFO, pty, serial port or the like, in the directions that it was opened for. It needs no thread, and is
    /// non-blocking until the stream ends.
    ///
    /// On macOS a named FIFO or `/dev/tty` does get threads, and is made blocking. There a FIFO with no writer reads as
    /// ended, and a read that is waiting at the close takes one more piece of input.
    pub fn descriptor(descriptor: impl Into<OwnedFd>) -> Self {
        Self(PipeEnd::Native(descriptor.into()))
    }
}

/// A descriptor in the poller.
pub(super) struct Polled {
    open: NonBlocking,
    poll: Arc<Poll>,
    watched: Interest,
}

impl Polled {
    /// Also returns the directions in which it works.
    pub fn new(descriptor: Handle, poll: Arc<Poll>) -> io::Result<(Self, Interest)> {
        let file = File::from(descriptor);
        if file.metadata().is_ok_and(|metadata| metadata.is_file() || metadata.is_dir()) {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "a file cannot be polled; use `Pipe::reader` or `writer`",
            ));
        }
        let open = NonBlocking::new(file)?;
        let directions = Interest { read: open.access != OFlags::WRONLY, write: open.access != OFlags::RDONLY };
        Ok((Self { open, poll, watched: Interest::default() }, directions))
    }

    pub fn watch(&mut self, token: Token, interest: Interest) -> io::Result<()> {
        self.poll.watch(&self.open.file, Source::Token(token), &mut self.watched, interest)
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match rustix::io::read(&self.open.file, buffer) {
            // How Linux tells a pty's master that the other side has closed.
            Err(Errno::IO) => Ok(0),
            Ok(0) if self.is_raw_terminal() && !self.events(PollFlags::IN).contains(PollFlags::HUP) => {
                Err(ErrorKind::WouldBlock.into())
            }
            result => Ok(result?),
        }
    }

    /// It has no key for an EOF. With `VMIN` at 0, as serial ports often have it, a read of zero means "nothing yet".
    fn is_raw_terminal(&self) -> bool {
        tcgetattr(&self.open.file).is_ok_and(|settings| !settings.local_modes.contains(LocalModes::ICANON))
    }

    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match super::sigpipe::write(&self.open.file, slices) {
            // A pty whose other side has closed is always reported as writable, and never has room again.
            Err(error)
                if error.kind() == ErrorKind::WouldBlock && self.events(PollFlags::OUT).contains(PollFlags::HUP) =>
            {
                Err(ErrorKind::BrokenPipe.into())
            }
            result => result,
        }
    }

    pub fn resize(&self, size: TerminalSize) -> io::Result<()> {
        super::pty::resize(&self.open.file, size)
    }

    pub fn has_input(&self) -> bool {
        !self.events(PollFlags::IN).is_empty()
    }

    fn events(&self, wanted: PollFlags) -> PollFlags {
        let mut sources = [PollFd::new(&self.open.file, wanted)];
        poll(&mut sources, Some(&Timespec::default())).map_or(PollFlags::empty(), |_| sources[0].revents())
    }
}

impl Drop for Polled {
    fn drop(&mut self) {
        if self.watched != Interest::default() {
            self.poll.delete(&self.open.file);
        }
    }
}

struct Stdin {
    file: File,
    cancel: PipeReader,
}

impl Read for Stdin {
    // It waits before it reads, so that once the stream has closed the next line is left for someone else.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut sources = [PollFd::new(&self.file, PollFlags::IN), PollFd::new(&self.cancel, PollFlags::IN)];
        poll(&mut sources, None)?;
        if !sources[1].revents().is_empty() {
            return Ok(0);
        }
        // Someone else may have made it non-blocking, and taken the input.
        self.file.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => ErrorKind::Interrupted.into(),
            _ => error,
        })
    }
}

/// Dropping the second part ends a read that is waiting.
pub(super) fn stdin() -> io::Result<(Box<dyn Read + Send>, Option<PipeWriter>)> {
    let (cancel, trigger) = io::pipe()?;
    Ok((Box::new(Stdin { file: duplicate(&io::stdin())?.into(), cancel }), Some(trigger)))
}

struct Output(File);

impl Write for Output {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        // Apple's way around SIGPIPE is a flag, which other processes would share.
        let written = if cfg!(target_vendor = "apple") {
            self.0.write(data)
        } else {
            super::sigpipe::write(&self.0, &[IoSlice::new(data)])
        };
        match written {
            // Someone else has made it non-blocking.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], None)?;
                Err(ErrorKind::Interrupted.into())
            }
            result => result,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Not through `std`'s own handle, whose lock a stuck write would keep from the rest of the program.
pub(super) fn output(standard: impl AsFd) -> io::Result<Box<dyn Write + Send>> {
    Ok(Box::new(Output(duplicate(&standard)?.into())))
}
