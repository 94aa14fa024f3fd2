//! All that QUIC does to the loop's streams. A recording has these, in place of packets.

use super::connection::Connection;
use super::stream::Stream;
use crate::base::error::{Error, ErrorKind};
use crate::base::table::{Index, Key};
use crate::driver::{CloseMode, Readable};
use crate::source::quic::seam;
use crate::source::quic::seam::ChannelSettings;
use crate::source::quic::seam::Directions;
use crate::stream::Streams;
use std::io;
use std::rc::Rc;

pub(super) enum Change {
    Ready {
        readable: bool,
        writable: bool,
    },
    /// What a connection holds, and has freed since it last said so.
    Memory {
        held: usize,
        freed: usize,
    },
    Close,
    CutShort,
    End(Option<Error>),
}

impl Change {
    pub const READABLE: Self = Self::Ready { readable: true, writable: false };
    pub const WRITABLE: Self = Self::Ready { readable: false, writable: true };
    pub const BOTH: Self = Self::Ready { readable: true, writable: true };

    #[inline]
    pub fn apply(self, streams: &mut Streams, key: Key) {
        super::recorded::note_change(streams, key, &self);
        match self {
            Self::Ready { readable, writable } => {
                streams.on_ready(key.index(), if readable { Readable::UntilBlocked } else { Readable::No }, writable);
            }
            Self::Memory { held, freed } => _ = streams.with(key, |conn| conn.set_transport_memory(held, freed)),
            Self::Close => _ = streams.command(key, |conn| conn.close()),
            Self::CutShort => {
                let kind = ErrorKind::Io(io::ErrorKind::ConnectionAborted);
                let error = Error::new(kind, "the QUIC connection has failed");
                // Output that has ended is whole.
                let is_whole = !streams.get(key).is_some_and(|stream| stream.takes_writes());
                streams.command(key, |conn| if is_whole { conn.close() } else { conn.cut_short(error) });
            }
            Self::End(Some(error)) => _ = streams.with(key, |conn| conn.fail(error, CloseMode::Reset)),
            Self::End(None) => _ = streams.with(key, |conn| conn.end(CloseMode::Fin)),
        }
    }
}

pub(super) fn open_session(streams: &mut Streams, owner: Index, connection: Rc<Connection>) -> Key {
    let connection = super::recorded::wrap_session(streams, connection);
    seam::open_session(streams, owner, connection)
}

pub(super) fn open_channel(
    streams: &mut Streams,
    owner: Index,
    stream: Rc<Stream>,
    settings: &ChannelSettings,
    directions: Directions,
) -> Key {
    let stream = super::recorded::wrap_channel(streams, stream, directions);
    seam::open_channel(streams, owner, stream, settings, directions)
}
