//! The library's error, and how a callback's failure or panic becomes one.

use std::borrow::Cow;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

/// Any error at all. Callbacks return it, so that `?` works on every error type.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The return type of callbacks. The library's own methods use [`Error`] as the error type `E`.
pub type Result<T = (), E = BoxError> = std::result::Result<T, E>;

/// What went wrong, for a program to match on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system refused, or lacks the feature ([`io::ErrorKind::Unsupported`]).
    Io(io::ErrorKind),
    /// A stream made no progress for its [idle timeout](crate::StreamOptions::idle_timeout).
    IdleTimeout,
    /// A stream's layers were not ready within its [handshake timeout](crate::StreamOptions::handshake_timeout).
    HandshakeTimeout,
    /// A closing stream made no progress for its [flush timeout](crate::StreamOptions::flush_timeout).
    FlushTimeout,
    /// A stream was still there when the [grace time](crate::Builder::grace) of a shutdown ended.
    ShutdownTimeout,
    /// A write found the stream's queue past its [hard limit](crate::StreamOptions::queue_limit), a mailbox or the
    /// queue of jobs was full, or a file was too large.
    Overflow,
    /// A frame was longer than its framing allows, or a datagram than UDP does.
    FrameTooLong,
    /// The input ended in the middle of a frame or another unit of the protocol.
    Truncated,
    /// The peer broke the protocol of a layer or a framing, or one side refused the other in a handshake.
    Protocol,
    /// The id names something that has ended, or that belongs to another loop.
    Gone,
    /// A request had no reply within its timeout.
    ReplyTimeout,
    /// A request's [`Reply`](crate::Reply) was dropped unsent, as it is when the responder stops or panics.
    ReplyDropped,
    /// A supervised handler has failed and is waiting to restart. Until then it accepts only messages.
    Restarting,
    /// A supervised handler failed once more than its [limit](crate::Restart::limit) allows.
    RestartLimit,
    /// A callback, framing or layer returned an error of its own. See [`Error::downcast_ref`].
    Custom,
    /// A callback, future, job, framing or layer panicked.
    Panic,
    /// A stream had no input for its [read timeout](crate::StreamOptions::read_timeout).
    ReadTimeout,
    /// A stream was closed to keep to a [`MemoryBudget`](crate::MemoryBudget).
    MemoryLimit,
    /// A whole frame could not be decoded. If `on_read` returns this kind, it goes to
    /// [`on_bad_frame`](crate::Handler::on_bad_frame) before the stream closes.
    BadMessage,
    /// During a replay, the program behaved differently from the recording.
    ReplayDiffers,
}

/// An error that names the operation, the value and the cause.
///
/// `Debug` prints the same sentence as `Display`, so it reads well when `main` returns it.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Cow<'static, str>,
    /// Shared with its clones.
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// How many errors of this type are underneath.
    depth: usize,
}

/// Printing and dropping an error recurse through its causes, and each supervisor in a chain adds one.
const MOST_CAUSES: usize = 32;
const LONGEST_SUMMARY: usize = 4096;

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the underlying error if it is an `E`, such as the OS's [`io::Error`] or the error that a callback
    /// returned.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        let cause = self.0.cause.as_ref()?;
        // An `io::Error` does not give what it wraps as its source.
        let inner = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref).unwrap_or(&**cause);
        cause.downcast_ref().or_else(|| inner.downcast_ref()).or_else(|| inner.downcast_ref::<Error>()?.downcast_ref())
    }

    /// Creates an error for a [`Layer`](crate::Layer), a [framing](crate::framing) or a callback to return.
    ///
    /// The loop reports it with the given `kind`. Errors of other types are reported as [`Custom`](ErrorKind::Custom).
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string().into(), cause: None, depth: 0 }))
    }

    /// Adds the error underneath, which is printed after the message.
    ///
    /// A long chain of this crate's errors keeps the newest error and the oldest 32, and omits those in between.
    #[must_use]
    pub fn caused_by(mut self, cause: impl Into<BoxError>) -> Self {
        let mut cause: Arc<dyn std::error::Error + Send + Sync> = cause.into().into();
        let chain = std::iter::successors(Some(&*cause as &(dyn std::error::Error + 'static)), |error| error.source());
        self.0.depth = chain.filter_map(|error| error.downcast_ref::<Self>()).next().map_or(0, |ours| ours.0.depth + 1);
        if self.0.depth > MOST_CAUSES {
            match cause.downcast_ref::<Self>().map(|newest| Details::clone(&newest.0)) {
                Some(Details { cause: older, message, depth, .. }) => {
                    cause = older.unwrap_or_else(|| BoxError::from(message).into());
                    self.0.depth = depth;
                }
                // It cannot be taken apart, so only its text stays.
                None => {
                    cause = BoxError::from(format!("{:.LONGEST_SUMMARY$}", cause.to_string())).into();
                    self.0.depth = 0;
                }
            }
        }
        self.0.cause = Some(cause);
        self
    }

    pub(crate) fn io(operation: impl fmt::Display, cause: io::Error) -> Self {
        Self::new(ErrorKind::Io(cause.kind()), operation).caused_by(cause)
    }

    /// For what every reset causes, so it formats nothing.
    pub(crate) fn plain_io(operation: &'static str, cause: io::Error) -> Self {
        Self(Box::new(Details {
            kind: ErrorKind::Io(cause.kind()),
            message: operation.into(),
            cause: Some(Arc::new(cause)),
            depth: 0,
        }))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Io(io::ErrorKind::InvalidInput), message)
    }

    pub(crate) fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Io(io::ErrorKind::Unsupported), message)
    }

    pub(crate) fn gone(id: impl fmt::Debug) -> Self {
        Self::new(ErrorKind::Gone, format_args!("{id:?} has ended, or belongs to another loop"))
    }

    /// Wraps what users' code returned. One of our own errors keeps its kind.
    pub(crate) fn custom(place: impl fmt::Display, cause: BoxError) -> Self {
        let kind = cause.downcast_ref::<Error>().map_or(ErrorKind::Custom, Error::kind);
        Self::new(kind, place).caused_by(cause)
    }

    /// Undoes `custom`, for one of our own errors.
    pub(crate) fn into_cause(self) -> Self {
        self.0.cause.as_ref().and_then(|cause| cause.downcast_ref().cloned()).unwrap_or(self)
    }

    /// What a framing or a layer returned. One of our own errors stays as it is.
    pub(crate) fn returned_by(place: &str, error: BoxError) -> Self {
        error.downcast().map_or_else(|error| Self::custom(place, error), |ours| *ours)
    }

    pub(crate) fn panic(place: impl fmt::Display, panic: Panic) -> Self {
        Self::new(ErrorKind::Panic, format_args!("{place} panicked: {}", panic.0))
    }

    pub(crate) fn restart_limit(restarts: u32, last: Self) -> Self {
        let plural = if restarts == 1 { "" } else { "s" };
        Self::new(ErrorKind::RestartLimit, format_args!("gave up after {restarts} restart{plural}")).caused_by(last)
    }

    /// The nearest of the standard kinds.
    pub(crate) fn io_kind(&self) -> io::ErrorKind {
        match self.kind() {
            ErrorKind::Io(kind) => kind,
            ErrorKind::IdleTimeout | ErrorKind::FlushTimeout | ErrorKind::ShutdownTimeout => io::ErrorKind::TimedOut,
            ErrorKind::HandshakeTimeout | ErrorKind::ReadTimeout => io::ErrorKind::TimedOut,
            ErrorKind::MemoryLimit => io::ErrorKind::OutOfMemory,
            ErrorKind::Protocol | ErrorKind::BadMessage => io::ErrorKind::InvalidData,
            ErrorKind::Truncated => io::ErrorKind::UnexpectedEof,
            _ => io::ErrorKind::Other,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::io("I/O failed", error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.cause.iter().try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        std::iter::successors(std::error::Error::source(self), |error| error.source())
            .try_for_each(|error| write!(f, ": {error}"))
    }
}

impl std::error::Error for Error {
    // The direct cause is part of the message, so a report that walks the chain starts below it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_ref()?.source()
    }
}

/// The text of a caught panic.
#[derive(Clone)]
pub(crate) struct Panic(pub String);

impl Panic {
    #[cold]
    pub fn of(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        Self(text.unwrap_or("(no message)").to_owned())
    }
}

/// Runs users' code. Whatever it was working on is discarded after a panic, so no broken state is seen again.
#[inline(always)]
pub(crate) fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Panic> {
    panic::catch_unwind(AssertUnwindSafe(code)).map_err(text_of)
}

#[cold]
fn text_of(payload: Box<dyn std::any::Any + Send>) -> Panic {
    Panic::of(&*payload)
}

/// Runs a framing, whose error or panic costs only its stream.
#[inline(always)]
pub(crate) fn catch_as<T>(place: &str, code: impl FnOnce() -> Result<T>) -> Result<T, Error> {
    match catch(code) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(Error::returned_by(place, error)),
        Err(panic) => Err(Error::panic(place, panic)),
    }
}

/// Drops something that holds users' values, whose destructors may panic.
pub(crate) fn drop_guarded<T>(value: T) {
    run_guarded(|| drop(value));
}

/// Runs code in which only the destructors of users' values may panic, and logs such a panic.
pub(crate) fn run_guarded(code: impl FnOnce()) {
    if let Err(panic) = catch(code) {
        log::error!("{}", Error::panic("a destructor", panic));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_io_error_converts_with_its_kind_and_its_text() {
        let error = Error::from(io::Error::new(io::ErrorKind::NotFound, "no such key"));
        assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::NotFound));
        assert_eq!(error.to_string(), "I/O failed: no such key");
    }
}
