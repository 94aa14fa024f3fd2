use maypole::{Error, ErrorKind};
use std::any::Any;

/// The error for a panic that was caught in `place`.
pub(crate) fn panic_error(place: &str, payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    Error::new(ErrorKind::Panic, format_args!("{place} panicked: {}", text.unwrap_or("(no message)")))
}
