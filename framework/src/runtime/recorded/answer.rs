//! The arguments and the answers of the context's calls, as a recording keeps them.

use crate::base::endpoint::Endpoint;
use crate::base::error::Error;
use crate::base::id::{FileId, HandlerId, ListenerId, ProcessId, StreamId, TaskId, TimerId, WatchId};
use crate::base::table::Key;
use crate::driver::Signal;
use crate::driver::replay::format::push_value;
use crate::runtime::diagnostics::Stats;
use crate::source::process::Process;
use crate::source::watch::Readiness;
use crate::stream::{AsyncStream, Drained};
use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io::{self, Seek};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

/// A checked replay must give the same.
pub(crate) trait Argument {
    fn number(&self) -> u64;
}

pub(crate) trait Answer: Sized {
    fn put(&self, bytes: &mut Vec<u8>);

    fn take(bytes: &[u8]) -> Option<Self>;

    /// For a call that the recording lacks. `new` is an id that nothing else has.
    fn guess(new: Key) -> Option<Self>;
}

macro_rules! arguments {
    ($($type:ty => $number:expr),* $(,)?) => {$(
        impl Argument for $type {
            #[inline]
            fn number(&self) -> u64 {
                let number: fn(&Self) -> u64 = $number;
                number(self)
            }
        }
    )*};
}

macro_rules! answers {
    ($($type:ty => $guess:expr),* $(,)?) => {$(
        impl Answer for $type {
            fn put(&self, bytes: &mut Vec<u8>) {
                push_value(bytes, self);
            }

            fn take(bytes: &[u8]) -> Option<Self> {
                postcard::from_bytes(bytes).ok()
            }

            fn guess(new: Key) -> Option<Self> {
                let guess: fn(Key) -> Option<Self> = $guess;
                guess(new)
            }
        }
    )*};
}

macro_rules! ids {
    ($($id:ident),*) => {$(
        arguments!($id => |id| id.0.serial());
        answers!($id => |new| Some($id(new)));
    )*};
}

fn checksum(text: &impl ToString) -> u64 {
    crc32fast::hash(text.to_string().as_bytes()).into()
}

/// The discriminant of an enum's variant, or 0. Rust shows it only to a hasher.
pub(super) fn variant_of<T>(value: &T) -> u64 {
    struct Number(u64);

    impl Hasher for Number {
        fn write(&mut self, bytes: &[u8]) {
            self.0 = bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut number = Number(0);
    std::mem::discriminant(value).hash(&mut number);
    number.finish()
}

ids!(StreamId, ListenerId, TimerId, HandlerId, TaskId, ProcessId, WatchId, FileId);

arguments! {
    u64 => |number| *number,
    usize => |number| *number as u64,
    Duration => |time| time.as_nanos().try_into().unwrap_or(u64::MAX),
    Endpoint => checksum,
    SocketAddr => checksum,
    IpAddr => checksum,
    Signal => checksum,
    Readiness => |wanted| u64::from(wanted.readable) | u64::from(wanted.writable) << 1,
    str => |text| text.as_bytes().number(),
    // How much of it is left. To know its bytes, a recorder would have to give up `sendfile`.
    File => |mut file| {
        let len = file.metadata().map_or(0, |metadata| metadata.len());
        len.saturating_sub(file.stream_position().unwrap_or(0))
    },
    // A replay may be given another folder. So a path that may be that folder's is no argument.
    Path => |path| path.file_name().unwrap_or_default().as_encoded_bytes().number(),
    // Any of its arguments may be such a path.
    Command => |command| {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        words.flat_map(|word| Path::new(word).number().to_le_bytes()).collect::<Vec<_>>().number()
    },
    [u8] => |data| crc32fast::hash(data).into(),
    (u64, &[u8]) => |(offset, data)| offset.rotate_left(32) ^ data.number(),
}

answers! {
    () => |_| Some(()),
    bool => |_| Some(false),
    u64 => |_| Some(0),
    usize => |_| Some(0),
    Duration => |_| Some(Duration::ZERO),
    String => |_| Some(String::new()),
    Stats => |_| Some(Stats::default()),
    Vec<usize> => |_| Some(Vec::new()),
    SocketAddr => |_| None,
    Process => |_| None,
}

impl<T: Answer> Answer for Option<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        if let Some(value) = self {
            bytes.push(1);
            value.put(bytes);
        }
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        bytes.split_first().map_or(Some(None), |(_, value)| T::take(value).map(Some))
    }

    fn guess(_: Key) -> Option<Self> {
        Some(None)
    }
}

impl<T: Answer> Answer for Result<T, Error> {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.is_err().into());
        match self {
            Ok(value) => value.put(bytes),
            Err(error) => push_value(bytes, error),
        }
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        match bytes.split_first()? {
            (0, value) => T::take(value).map(Ok),
            (_, error) => postcard::from_bytes(error).ok().map(Err),
        }
    }

    fn guess(new: Key) -> Option<Self> {
        Some(T::guess(new).ok_or_else(|| Error::io("it is not in the recording", io::ErrorKind::NotFound.into())))
    }
}

/// A replay polls no future.
impl Answer for Drained {
    fn put(&self, _: &mut Vec<u8>) {}

    fn take(_: &[u8]) -> Option<Self> {
        Some(Self::already())
    }

    fn guess(_: Key) -> Option<Self> {
        None
    }
}

impl Answer for AsyncStream {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.id().put(bytes);
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        StreamId::take(bytes).map(Self::detached)
    }

    fn guess(new: Key) -> Option<Self> {
        Some(Self::detached(StreamId(new)))
    }
}

#[cfg(feature = "quic")]
impl Answer for crate::source::quic::QuicInfo {
    fn put(&self, bytes: &mut Vec<u8>) {
        push_value(bytes, &self.clone().into_parts());
    }

    fn take(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok().map(Self::from_parts)
    }

    fn guess(_: Key) -> Option<Self> {
        None
    }
}
