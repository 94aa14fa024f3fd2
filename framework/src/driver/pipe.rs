//! What can be a stream besides a socket.

use super::Readable;
use super::os::native;
use std::fmt;
use std::io::{PipeReader, PipeWriter, Read, Write};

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

    /// Standard output. It has no [flush timeout](crate::StreamOptions::flush_timeout), since a pager may wait for long.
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
    /// A close is done once the writer has been dropped, so an encoder's last bytes are out by `on_close`, or if
    /// the owner stops first, by the end of `run`. Timeouts see its progress in steps of 4 KiB.
    pub fn writer(writer: impl Write + Send + 'static) -> Self {
        Self(PipeEnd::Writer(Box::new(writer)))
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

pub(crate) enum PipeEnd {
    Stdin,
    Stdout,
    Stderr,
    Reader(Box<dyn Read + Send>),
    Writer(Box<dyn Write + Send>),
    /// The OS can poll it.
    #[cfg_attr(windows, expect(dead_code))]
    Native(native::Handle),
}

/// How a pipe starts out.
#[derive(Clone, Copy)]
pub(crate) struct OpenedPipe {
    /// `None` if it cannot be read.
    pub readable: Option<Readable>,
    pub can_write: bool,
}
