//! Streams that have no descriptor, because other code on the loop carries them: a `Session` is a connection of many
//! streams, and a `Channel` is one of those. That code reports readiness as a driver does, with `Streams::on_ready`.

#![cfg_attr(not(feature = "quic"), expect(dead_code))]

use super::Kind;
use crate::base::error::{Error, Result};
use crate::base::table::{Index, Key};
use crate::driver::{CloseMode, Received};
use crate::stream::Streams;
use crate::stream::conn::{Conn, Phase, Stream};
use crate::stream::input::{Input, ReadEvent, Reader};
use crate::stream::options::{Settings, StreamOptions, Transport};
use crate::stream::output::WriteState;
use crate::stream::schedule::Pending;
use std::any::Any;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

/// Its input and output are unreliable datagrams.
pub(crate) trait Session: Any {
    fn peer(&self) -> Option<SocketAddr>;
    fn local_addr(&self) -> io::Result<SocketAddr>;
    /// Puts the next datagram in `received`. False if there is none.
    fn receive(&self, received: &mut Received) -> bool;
    fn send(&self, datagram: &[u8]) -> Result<(), Error>;
    /// The bytes of all its streams that the peer has not acknowledged.
    fn unsent(&self) -> usize;
    /// Closes its streams. It would block until the peer has all of their output.
    fn finish(&self) -> io::Result<()>;
    fn close(&self, is_clean: bool);
}

/// Its methods are those of a socket in `Net`.
pub(crate) trait Channel: Any {
    fn session(&self) -> &dyn Session;
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize>;
    /// False once a read would block.
    fn may_have_input(&self) -> bool;
    fn take_error(&self) -> Option<io::Error>;
    /// Its session is, so the input that it has may be whole.
    fn is_closed_by_peer(&self) -> bool;
    /// Whether it waits behind other channels, and those have moved since the last call.
    fn is_nearer_its_turn(&self) -> bool;
    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize>;
    fn shutdown_write(&self) -> io::Result<()>;
    fn close(&self, mode: CloseMode);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Directions {
    Both,
    ReadOnly,
    WriteOnly,
}

/// The settings of the channels that one end opens.
#[derive(Clone)]
pub(crate) struct ChannelSettings(Arc<Settings>);

impl ChannelSettings {
    pub fn new(options: StreamOptions, is_outbound: bool) -> Self {
        Self(Arc::new(Settings { is_outbound, ..Settings::new(options, Transport::Quic) }))
    }
}

pub(crate) fn open_session(streams: &mut Streams, owner: Index, session: Rc<dyn Session>) -> Key {
    let settings = Arc::new(Settings::new(StreamOptions::new(), Transport::QuicConnection));
    streams.insert(owner, Stream::new(settings, Kind::Session(Box::new(session))), |conn| conn.begin())
}

pub(crate) fn open_channel(
    streams: &mut Streams,
    owner: Index,
    channel: Rc<dyn Channel>,
    settings: &ChannelSettings,
    directions: Directions,
) -> Key {
    let mut stream = Stream::new(settings.0.clone(), Kind::Channel(Box::new(channel)));
    match directions {
        Directions::Both => {}
        Directions::ReadOnly => stream.output.set_state(WriteState::Shut),
        Directions::WriteOnly => stream.input = Input::FINISHED,
    }
    streams.insert(owner, stream, |conn| conn.begin())
}

impl Kind {
    /// Its own, or that of its channel.
    pub fn session(&self) -> Option<&dyn Session> {
        match self {
            Self::Session(session) => Some(&***session),
            Self::Channel(channel) => Some(channel.session()),
            _ => None,
        }
    }

    #[inline]
    pub fn channel(&self) -> Option<&dyn Channel> {
        if let Self::Channel(channel) = self { Some(&***channel) } else { None }
    }
}

impl Stream {
    pub fn is_being_adopted(&self) -> bool {
        self.pending.has(Pending::ADOPTED)
    }

    pub fn is_about_to_read(&self) -> bool {
        self.pending.has(Pending::READ) && self.delivers()
    }
}

impl Conn<'_> {
    #[inline(never)]
    pub(super) fn next_from_session(&mut self, reader: &mut Reader) -> Option<ReadEvent> {
        if !reader.has_frames_left() || !reader.has_bytes_left() || !self.stream.reads() {
            return None;
        }
        while self.stream.kind.session()?.receive(&mut reader.datagrams) {
            let from = reader.datagrams.take_next()?.from;
            if self.stream.delivers() {
                let len = reader.datagrams.latest().len();
                reader.count_frame();
                reader.count_bytes(len);
                self.note_progress();
                self.shared.bytes_read += len as u64;
                return Some(ReadEvent::Datagram(from));
            }
        }
        reader.note_drained();
        None
    }

    #[inline(never)]
    pub(super) fn send_to_session(&mut self, datagram: &[u8]) {
        let Some(session) = self.stream.kind.session().filter(|_| self.stream.output.takes_writes()) else { return };
        match session.send(datagram) {
            Ok(()) => self.note_sent(datagram.len()),
            Err(error) => self.report_error(error),
        }
    }

    #[inline(never)]
    pub(super) fn read_channel(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let channel = self.stream.kind.channel().ok_or(io::ErrorKind::NotConnected)?;
        let count = channel.read(buffer)?;
        if !channel.may_have_input() {
            self.stream.input.note_would_block();
        }
        Ok(count)
    }

    /// A session holds `bytes` for its channels, and has passed `moved` on since it last said so.
    pub fn count_session_memory(&mut self, bytes: usize, moved: usize) {
        if self.stream.phase < Phase::Ended {
            self.note_fresh_start();
            self.set_layer_memory(bytes);
            self.note_moved(moved);
            if moved > 0 {
                self.note_progress();
            }
        }
    }

    /// Ends a session or a channel now, cleanly if there is no error.
    pub fn end_multiplexed(&mut self, error: Option<Error>) {
        match error {
            Some(error) => self.fail(error, CloseMode::Reset),
            None => self.end(CloseMode::Fin),
        }
    }
}
