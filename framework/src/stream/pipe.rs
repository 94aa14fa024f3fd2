//! Streams that are no sockets, and may work in one direction only.

use super::Streams;
use super::options::{Settings, StreamOptions, Transport};
use super::state::{Origin, Output, Stream};
use crate::driver::{PipeEnd, Readable, os::native};
use crate::error::{Error, Result};
use crate::table::{Index, Key};
use std::fmt;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::time::Duration;

/// Something other than a socket that [`Scope::open_pipe`](crate::Scope::open_pipe) can make a stream of.
///
/// The ends of a [`std::io::pipe`] convert into one. The standard streams work whether they are a terminal, a pipe, a
/// file or `/dev/null`. Their flags are left alone, and closing the stream leaves them open for the rest of the program.
pub struct Pipe(pub(crate) PipeEnd);

impl Pipe {
    /// Standard input. Do not mix it with [`std::io::stdin`], which reads ahead. Waiting for a line delays no exit.
    pub fn stdin() -> Self {
        Self(PipeEnd::Stdin)
    }

    /// Standard output. It has no [flush timeout](StreamOptions::flush_timeout), since a pager may wait for long.
    pub fn stdout() -> Self {
        Self(PipeEnd::Stdout)
    }

    /// Standard error, as [`stdout`](Self::stdout).
    pub fn stderr() -> Self {
        Self(PipeEnd::Stderr)
    }

    /// Anything that blocks, such as a file. It gets a thread, which reads only while the stream is not paused.
    pub fn reader(reader: impl Read + Send + 'static) -> Self {
        Self(PipeEnd::Reader(Box::new(reader)))
    }

    /// Anything that blocks, such as a file. It gets a thread, and bytes count as sent once that has flushed them.
    pub fn writer(writer: impl Write + Send + 'static) -> Self {
        Self(PipeEnd::Writer(Box::new(writer)))
    }

    /// A FIFO, pty, serial port or the like, in the directions that it was opened for. It needs no thread, and is
    /// non-blocking until the stream ends.
    #[cfg(unix)]
    pub fn descriptor(descriptor: impl Into<std::os::fd::OwnedFd>) -> Self {
        Self(PipeEnd::Native(descriptor.into()))
    }
}

impl From<PipeReader> for Pipe {
    fn from(pipe: PipeReader) -> Self {
        Self(native::pipe_reader(pipe))
    }
}

impl From<PipeWriter> for Pipe {
    fn from(pipe: PipeWriter) -> Self {
        Self(native::pipe_writer(pipe))
    }
}

impl fmt::Debug for Pipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipe").finish_non_exhaustive()
    }
}

impl Streams {
    pub fn open_pipe(&mut self, owner: Index, pipe: PipeEnd) -> Result<Key, Error> {
        let options = match pipe {
            PipeEnd::Stdout | PipeEnd::Stderr => StreamOptions::new().flush_timeout(Duration::MAX),
            _ => StreamOptions::new(),
        };
        let opened = self.driver.open_pipe(self.table.next_key().index(), pipe);
        let directions = opened.map_err(|error| Error::io("cannot open a pipe", error))?;
        let mut stream = Stream::new(Arc::new(Settings::new(options, Transport::Pipe)), Origin::Inbound, None);
        // A thread raises no event before it has been asked to read.
        stream.readable = if directions.read { Readable::UntilBlocked } else { Readable::Eof };
        stream.eof_delivered = !directions.read;
        stream.output = if directions.write { Output::Open } else { Output::Shut };
        let key = self.table.insert(Some(owner), stream);
        self.begin(key);
        self.resume_input(key);
        Ok(key)
    }

    /// How many bytes have been read from a pipe. `None` once its owner will hear of no more.
    pub fn received(&self, key: Key) -> Option<u64> {
        self.owned(key).ok().map(|stream| stream.extras.as_ref().map_or(0, |extras| extras.received))
    }
}
