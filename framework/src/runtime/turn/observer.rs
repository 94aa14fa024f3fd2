//! A witness of every callback, for a simulation's timeline and for a recording.

use crate::base::error::Error;
use crate::base::id::{HandlerId, StreamId};
use std::fmt::Display;

/// What a callback is about.
pub(crate) enum Subject<'a> {
    Input(StreamId, &'a [u8]),
    /// A message from the mailbox.
    Mail,
    Other(&'a dyn Display),
}

impl Display for Subject<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Input(stream, data) => write!(f, "{stream}, {}", crate::base::text::Preview(data)),
            Self::Mail => Ok(()),
            Self::Other(subject) => subject.fmt(f),
        }
    }
}

pub(crate) trait Observer {
    /// `handler` is the name of its type. False if neither this callback nor any later one is to be made.
    fn begin(&mut self, id: HandlerId, handler: &'static str, callback: &'static str, subject: Subject<'_>) -> bool;
    /// A handler has failed.
    fn fail(&mut self, failure: &Error);
}
