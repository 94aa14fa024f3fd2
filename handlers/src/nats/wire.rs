//! Subjects and payloads, as `docs/nats.md` describes them.

use super::router::Outgoing;
use crate::Postcard;
use bytes::Bytes;
use maypole::{Error, ErrorKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;

/// It is in every subject, so that releases with different formats do not meet.
const VERSION: u8 = 1;
const LONGEST_NAME: usize = 256;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// The first byte of a payload, which postcard's bytes follow.
pub(super) const PUBLISH: u8 = b'p';
pub(super) const SEND: u8 = b's';
pub(super) const ASK: u8 = b'q';

#[derive(Debug, Clone)]
pub(super) struct Subject {
    /// As the user gave it.
    pub name: Arc<str>,
    pub text: Arc<str>,
}

impl Subject {
    pub fn new(namespace: &str, kind: &str, name: &str) -> Result<Self, Error> {
        let text = format!("maypole.{VERSION}.{}.{kind}.{}", escape("namespace", namespace)?, escape(kind, name)?);
        Ok(Self { name: name.into(), text: text.into() })
    }

    pub fn explain(&self, operation: &str, error: &Error) -> Error {
        Error::new(error.kind(), format_args!("{operation} {:?}: {error}", self.name))
    }
}

fn escape(what: &str, text: &str) -> Result<String, Error> {
    if !(1..=LONGEST_NAME).contains(&text.len()) {
        let problem = format_args!("a NATS {what} has 1 to {LONGEST_NAME} bytes, not {}", text.len());
        return Err(Error::new(ErrorKind::Io(std::io::ErrorKind::InvalidInput), problem));
    }
    Ok(utf8_percent_encode(text, ESCAPED).to_string())
}

pub(super) fn check_size(len: usize, limit: usize) -> Result<(), Error> {
    if len > limit {
        let problem = format_args!("a message of {len} bytes is too large: the NATS server's limit is {limit}");
        return Err(Error::new(ErrorKind::FrameTooLong, problem));
    }
    Ok(())
}

pub(super) fn encode(kind: u8, message: &impl Serialize) -> Result<Bytes, Error> {
    let payload = postcard::to_extend(message, vec![kind])
        .map_err(|error| Error::new(ErrorKind::Custom, "cannot encode a message as postcard").caused_by(error))?;
    Ok(payload.into())
}

/// Returns which of `kinds` it is, too.
pub(super) fn decode<T: DeserializeOwned>(kinds: &[u8], payload: &[u8]) -> Result<(u8, T), Error> {
    match payload {
        [kind, body @ ..] if kinds.contains(kind) => Ok((*kind, Postcard::new(body.len()).decode(body)?)),
        _ => Err(Error::new(ErrorKind::BadMessage, "the message is not in maypole's format")),
    }
}

/// The first byte of an answer. Only `Answered` has more.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Outcome {
    Answered = b'a',
    Full = b'f',
    Undecodable = b'b',
    Dropped = b'd',
    TooLarge = b'l',
}

impl Outcome {
    pub fn to(self, sender: Arc<str>) -> Outgoing {
        Outgoing::one_way(sender, vec![self as u8].into())
    }

    pub fn decode<A: DeserializeOwned>(payload: &[u8]) -> Result<A, Error> {
        let failures = [
            (Self::Full, ErrorKind::Overflow, "it has too many messages waiting"),
            (Self::Undecodable, ErrorKind::BadMessage, "it cannot decode the message"),
            (Self::Dropped, ErrorKind::ReplyDropped, "it dropped the request without a reply"),
            (Self::TooLarge, ErrorKind::FrameTooLong, "its answer is too large for NATS"),
        ];
        match failures.into_iter().find(|(outcome, ..)| payload == [*outcome as u8]) {
            Some((_, kind, problem)) => Err(Error::new(kind, problem)),
            None => Ok(decode(&[Self::Answered as u8], payload)?.1),
        }
    }
}
