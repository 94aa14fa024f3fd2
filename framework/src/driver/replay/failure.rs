//! An error, as a recording keeps it: its kind and its text.

use crate::base::error::{Error, ErrorKind};
#[cfg(feature = "quic")]
use crate::base::quic_close::QuicClose;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::io;

#[derive(Serialize, Deserialize)]
pub(crate) enum Failure {
    WouldBlock,
    Other(Box<Details>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Details {
    /// As `Debug` shows an [`ErrorKind`].
    kind: String,
    text: String,
    os_code: Option<i32>,
    /// The code and the reason of a QUIC peer.
    quic_close: Option<(u64, String)>,
}

fn kind_named(name: &str) -> ErrorKind {
    use io::ErrorKind as Io;
    #[rustfmt::skip]
    const IO: &[Io] = &[
        Io::NotFound, Io::PermissionDenied, Io::ConnectionRefused, Io::ConnectionReset, Io::HostUnreachable,
        Io::NetworkUnreachable, Io::ConnectionAborted, Io::NotConnected, Io::AddrInUse, Io::AddrNotAvailable,
        Io::NetworkDown, Io::BrokenPipe, Io::AlreadyExists, Io::WouldBlock, Io::NotADirectory, Io::IsADirectory,
        Io::DirectoryNotEmpty, Io::ReadOnlyFilesystem, Io::StaleNetworkFileHandle, Io::InvalidInput, Io::InvalidData,
        Io::TimedOut, Io::WriteZero, Io::StorageFull, Io::NotSeekable, Io::QuotaExceeded, Io::FileTooLarge,
        Io::ResourceBusy, Io::ExecutableFileBusy, Io::Deadlock, Io::CrossesDevices, Io::TooManyLinks,
        Io::InvalidFilename, Io::ArgumentListTooLong, Io::Interrupted, Io::Unsupported, Io::UnexpectedEof,
        Io::OutOfMemory, Io::Other,
    ];
    use ErrorKind::*;
    #[rustfmt::skip]
    const OURS: &[ErrorKind] = &[
        IdleTimeout, HandshakeTimeout, FlushTimeout, ShutdownTimeout, Overflow, FrameTooLong, Truncated, Protocol, Gone,
        ReplyTimeout, ReplyDropped, Restarting, RestartLimit, Custom, Panic, ReadTimeout, MemoryLimit, BadMessage,
        ReplayDiffers,
    ];
    let mut kinds = IO.iter().copied().map(ErrorKind::Io).chain(OURS.iter().copied());
    kinds.find(|kind| format!("{kind:?}") == name).unwrap_or(ErrorKind::Io(io::ErrorKind::Other))
}

#[cfg(feature = "quic")]
fn quic_close_in(error: &(dyn std::error::Error + 'static)) -> Option<(u64, String)> {
    let close: &QuicClose = error.downcast_ref().or_else(|| error.downcast_ref::<Error>()?.downcast_ref())?;
    Some((close.code, close.reason.clone()))
}

#[cfg(not(feature = "quic"))]
fn quic_close_in(_: &dyn std::error::Error) -> Option<(u64, String)> {
    None
}

impl Failure {
    #[inline]
    pub fn of_io(error: &io::Error) -> Self {
        if error.kind() == io::ErrorKind::WouldBlock {
            return Self::WouldBlock;
        }
        Self::Other(Box::new(Details {
            kind: format!("{:?}", ErrorKind::Io(error.kind())),
            text: error.to_string(),
            os_code: error.raw_os_error(),
            quic_close: error.get_ref().and_then(|inner| quic_close_in(inner)),
        }))
    }

    pub fn of(error: &Error) -> Self {
        Self::Other(Box::new(Details {
            kind: format!("{:?}", error.kind()),
            text: error.to_string(),
            os_code: error.downcast_ref().and_then(io::Error::raw_os_error),
            quic_close: quic_close_in(error),
        }))
    }

    pub fn into_io(self) -> io::Error {
        let Self::Other(details) = &self else { return io::ErrorKind::WouldBlock.into() };
        // Another OS has another meaning for the code.
        if let Some(error) = details.os_code.map(io::Error::from_raw_os_error)
            && error.to_string() == details.text
        {
            return error;
        }
        #[cfg(feature = "quic")]
        if let Some(close) = details.quic_close().filter(|close| close.to_string() == details.text) {
            return io::Error::new(self.into_error().io_kind(), close);
        }
        let error = self.into_error();
        io::Error::new(error.io_kind(), error)
    }

    pub fn into_error(self) -> Error {
        let Self::Other(details) = self else { return Error::io("cannot go on", io::ErrorKind::WouldBlock.into()) };
        let kind = kind_named(&details.kind);
        let with = |cause: crate::base::error::BoxError| {
            Some(Error::new(kind, details.text.strip_suffix(&format!(": {cause}"))?).caused_by(cause))
        };
        let error = details.os_code.and_then(|code| with(io::Error::from_raw_os_error(code).into()));
        #[cfg(feature = "quic")]
        let error = error.or_else(|| with(details.quic_close()?.into()));
        error.unwrap_or_else(|| Error::new(kind, &details.text))
    }
}

#[cfg(feature = "quic")]
impl Details {
    fn quic_close(&self) -> Option<QuicClose> {
        self.quic_close.clone().map(|(code, reason)| QuicClose { code, reason })
    }
}

/// With the feature `record`. It keeps the kind, the text and the OS's code.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Failure::of(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Failure::deserialize(deserializer).map(Failure::into_error)
    }
}
