//! What an owner is told of a stream's end.

use crate::base::error::{Error, ErrorKind};
use std::net::TcpStream;
use std::{fmt, io};

/// How a stream ended. [`Handler::on_close`](crate::Handler::on_close) gets one for each stream.
#[derive(Debug)]
#[non_exhaustive]
pub struct Closed {
    /// Why it ended.
    pub reason: CloseReason,
    /// How many written bytes never reached the operating system.
    pub discarded: usize,
}

/// Why a stream ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum CloseReason {
    /// It was [closed](crate::Scope::close), or both directions ended.
    Finished,
    /// It was [aborted](crate::Scope::abort).
    Aborted,
    /// Its owner is stopping. The loop goes on to flush it.
    OwnerStopped,
    /// It was [released](crate::Scope::release).
    #[non_exhaustive]
    Released {
        /// The socket, in blocking mode.
        socket: TcpStream,
        /// Input that the loop had read but not delivered.
        unread: Vec<u8>,
    },
    /// It has [moved](crate::Scope::move_to) to another handler.
    Moved,
    /// It could not connect, broke, timed out or overflowed, or a callback returned this error for it.
    Failed(Error),
}

impl Closed {
    /// The error, if the stream failed.
    pub fn error(&self) -> Option<&Error> {
        match &self.reason {
            CloseReason::Failed(error) => Some(error),
            _ => None,
        }
    }

    /// At which to log it.
    pub(crate) fn level(&self, has_lost_output: bool) -> log::Level {
        match self.error().map(Error::kind) {
            Some(ErrorKind::ShutdownTimeout) if !has_lost_output => log::Level::Info,
            Some(kind) => level_of(kind),
            None if has_lost_output => log::Level::Info,
            None => log::Level::Debug,
        }
    }
}

/// A peer cannot cause a warning just by leaving, going quiet or sending junk.
pub(crate) fn level_of(failure: ErrorKind) -> log::Level {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, NotConnected};
    match failure {
        ErrorKind::Io(BrokenPipe | ConnectionAborted | ConnectionReset | NotConnected) => log::Level::Info,
        ErrorKind::IdleTimeout | ErrorKind::ReadTimeout | ErrorKind::HandshakeTimeout => log::Level::Info,
        ErrorKind::FrameTooLong | ErrorKind::Truncated | ErrorKind::Protocol | ErrorKind::BadMessage => {
            log::Level::Info
        }
        _ => log::Level::Warn,
    }
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            CloseReason::Finished => f.write_str("closed")?,
            CloseReason::Aborted => f.write_str("aborted")?,
            CloseReason::OwnerStopped => f.write_str("closed with its handler")?,
            CloseReason::Released { .. } => f.write_str("released")?,
            CloseReason::Moved => f.write_str("moved")?,
            CloseReason::Failed(error) => error.fmt(f)?,
        }
        if self.discarded > 0 { write!(f, " ({} unsent bytes discarded)", self.discarded) } else { Ok(()) }
    }
}
