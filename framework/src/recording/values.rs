//! The values in the entries of a recording of handlers. Variants are known by their order, so new ones go last.

use crate::base::error::Error;
use crate::base::id::{FileId, HandlerId, ListenerId, ProcessId, StreamId, TaskId, TimerId, WatchId};
use crate::base::table::Key;
use crate::base::text::Preview;
use crate::driver::os::recording::{StatusParts, status_from_parts};
use crate::driver::replay::format::SIGNALS;
use crate::sync::reply::{Reply, oneshot};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;
use std::net::SocketAddr;

/// Formats for people lack numbers of 128 bits.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum ReadableKey {
    Small(u64),
    Large(String),
}

fn serialize_key<S: Serializer>(key: Key, serializer: S) -> Result<S::Ok, S::Error> {
    let number = key.to_number();
    if !serializer.is_human_readable() {
        return serializer.serialize_u128(number);
    }
    number.try_into().map_or_else(|_| ReadableKey::Large(number.to_string()), ReadableKey::Small).serialize(serializer)
}

fn deserialize_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Key, D::Error> {
    let number = if deserializer.is_human_readable() {
        match ReadableKey::deserialize(deserializer)? {
            ReadableKey::Small(number) => number.into(),
            ReadableKey::Large(text) => text.parse().map_err(de::Error::custom)?,
        }
    } else {
        u128::deserialize(deserializer)?
    };
    Key::from_number(number).ok_or_else(|| de::Error::custom("no id has that number"))
}

macro_rules! ids {
    ($($id:ident),*) => {$(
        /// With the feature `record`, for a checkpoint or a recorded message. An id that is read reaches nothing
        /// outside a replay.
        impl Serialize for $id {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serialize_key(self.0, serializer)
            }
        }

        impl<'de> Deserialize<'de> for $id {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_key(deserializer).map(Self)
            }
        }
    )*};
}

ids!(StreamId, ListenerId, TimerId, HandlerId, TaskId, ProcessId, WatchId, FileId);

#[derive(Serialize, Deserialize, Clone, Copy, Default)]
pub(crate) struct Checkpoint {
    pub loops: usize,
    /// Since the run began.
    pub nanos: u64,
    /// When it began, since 1970.
    pub start_date: u64,
    /// How many of the loop's recorded callbacks have ended before it.
    pub callbacks: u64,
}

/// It comes before a handler's first callback after a checkpoint, with what the handler has saved.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub id: HandlerId,
    /// Its type.
    pub name: String,
    /// If no callback has spawned it, how many such handlers of its type came before.
    pub ordinal: Option<u64>,
    pub has_saved: bool,
    /// Something other than its recorded callbacks has changed it.
    pub was_changed: bool,
}

#[derive(Serialize, Deserialize, PartialEq)]
pub(crate) enum Outcome {
    Succeeded,
    Failed(String),
    Panicked(String),
}

impl Outcome {
    /// An `Instant` prints as the time since the machine started, which is another in a replay.
    pub fn is_like(&self, other: &Self) -> bool {
        let without_instants = |outcome: &Self| {
            let text = outcome.to_string();
            let mut parts = text.split("Instant {");
            let start = parts.next().unwrap_or_default().to_owned();
            parts.fold(start, |kept, part| kept + part.split_once('}').map_or(part, |(_, rest)| rest))
        };
        self == other || without_instants(self) == without_instants(other)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Succeeded => f.write_str("success"),
            Self::Failed(error) => write!(f, "the error {error:?}"),
            Self::Panicked(text) => write!(f, "the panic {text:?}"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reason {
    Finished,
    Aborted,
    OwnerStopped,
    Released,
    Moved,
    Failed(Error),
}

/// Input, and a message, are the entry's data.
#[derive(Serialize, Deserialize)]
pub(crate) enum Callback {
    Start,
    Restart,
    Accept(StreamId, ListenerId, Option<SocketAddr>),
    Connect(StreamId, Option<SocketAddr>),
    Adopt(StreamId, Option<SocketAddr>),
    Handshake(StreamId),
    Read(StreamId),
    BadFrame(StreamId, Error),
    Write(StreamId),
    Eof(StreamId),
    /// With the bytes that were discarded.
    Close(StreamId, Reason, usize),
    Datagram(StreamId, SocketAddr),
    Exit(ProcessId, Result<StatusParts, Error>),
    /// Whether it is readable, and writable.
    Ready(WatchId, bool, bool),
    BeforeSleep,
    Timer(TimerId),
    Signal(usize),
    Message,
    UnencodedMessage,
    ChildStop(HandlerId, Option<Error>),
    ListenerError(ListenerId, Error),
    StreamError(StreamId, Error),
    Shutdown,
    Stop,
}

impl Callback {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Start | Self::Restart => "on_start",
            Self::Accept(..) => "on_accept",
            Self::Connect(..) => "on_connect",
            Self::Adopt(..) => "on_adopt",
            Self::Handshake(_) => "on_handshake",
            Self::Read(_) => "on_read",
            Self::BadFrame(..) => "on_bad_frame",
            Self::Write(_) => "on_write",
            Self::Eof(_) => "on_eof",
            Self::Close(..) => "on_close",
            Self::Datagram(..) => "on_datagram",
            Self::Exit(..) => "on_exit",
            Self::Ready(..) => "on_ready",
            Self::BeforeSleep => "on_before_sleep",
            Self::Timer(_) => "on_timer",
            Self::Signal(_) => "on_signal",
            Self::Message | Self::UnencodedMessage => "on_message",
            Self::ChildStop(..) => "on_child_stop",
            Self::ListenerError(..) | Self::StreamError(..) => "on_error",
            Self::Shutdown => "on_shutdown",
            Self::Stop => "on_stop",
        }
    }

    pub fn stream(&self) -> Option<StreamId> {
        match *self {
            Self::Accept(stream, ..) | Self::Connect(stream, _) | Self::Adopt(stream, _) => Some(stream),
            Self::Handshake(stream) | Self::Read(stream) | Self::BadFrame(stream, _) => Some(stream),
            Self::Write(stream) | Self::Eof(stream) | Self::Close(stream, ..) => Some(stream),
            Self::Datagram(stream, _) | Self::StreamError(stream, _) => Some(stream),
            _ => None,
        }
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        match *self {
            Self::Accept(.., peer) | Self::Connect(_, peer) | Self::Adopt(_, peer) => peer,
            _ => None,
        }
    }

    /// Whether its `Err` costs more than a stream.
    pub fn can_fail_handler(&self) -> bool {
        self.stream().is_none() || matches!(self, Self::Close(..) | Self::StreamError(..))
    }

    pub fn arguments(&self, data: &[u8]) -> String {
        let details = match self {
            Self::Restart => "after a failure".into(),
            Self::Read(_) => Preview(data).to_string(),
            Self::Message if !data.is_empty() => Preview(data).to_string(),
            Self::Datagram(_, from) => format!("{from}, {}", Preview(data)),
            Self::BadFrame(_, error) | Self::ListenerError(_, error) | Self::StreamError(_, error) => error.to_string(),
            Self::Close(_, reason, _) => reason.describe(),
            Self::Exit(process, Ok(status)) => format!("{process}, {}", status_from_parts(*status)),
            Self::Exit(process, Err(error)) => format!("{process}, {error}"),
            Self::Ready(watch, ..) => watch.to_string(),
            Self::Timer(timer) => timer.to_string(),
            Self::Signal(signal) => SIGNALS.get(*signal).map(ToString::to_string).unwrap_or_default(),
            Self::ChildStop(child, None) => child.to_string(),
            Self::ChildStop(child, Some(failure)) => format!("{child}, {failure}"),
            _ => self.peer().map(|peer| peer.to_string()).unwrap_or_default(),
        };
        match self.stream() {
            Some(stream) if details.is_empty() => stream.to_string(),
            Some(stream) => format!("{stream}, {details}"),
            None => details,
        }
    }
}

impl Reason {
    fn describe(&self) -> String {
        match self {
            Self::Finished => "closed".into(),
            Self::Aborted => "aborted".into(),
            Self::OwnerStopped => "closed with its handler".into(),
            Self::Released => "released".into(),
            Self::Moved => "moved".into(),
            Self::Failed(error) => error.to_string(),
        }
    }
}

/// With the feature `record`, for a checkpoint or a recorded message. A reply that is read drops its answer.
impl<T> Serialize for Reply<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.is_wanted().serialize(serializer)
    }
}

impl<'de, T: Send + 'static> Deserialize<'de> for Reply<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        bool::deserialize(deserializer).map(|is_wanted| if is_wanted { Self::from_fn(drop) } else { oneshot().0 })
    }
}
