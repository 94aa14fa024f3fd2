//! The kinds of stream, and all that differs between them. To add one, add a variant, and a file here that opens it.

mod connecting;
pub(crate) mod datagram;
pub(crate) mod multiplexed;
pub(crate) mod pipe;
pub(crate) mod socket;

pub(crate) use connecting::connect;

use super::close::CloseReason;
use super::conn::{Conn, Phase, Stream};
use super::input::{ReadEvent, Reader};
use super::options::Transport;
use super::output::Payload;
use super::pipeline::Tag;
use crate::base::error::{Error, Result};
use crate::base::id::StreamId;
use crate::driver::{CloseMode, Driver, PEEK_SIZE, Route, SharedDriver, Token};
use connecting::Connecting;
use datagram::Datagram;
use multiplexed::{Channel, Session};
use socket::Peer;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

pub(crate) enum Kind {
    /// It becomes `Tcp` or `Unix`.
    Connecting(Box<Connecting>),
    Tcp(Peer),
    /// It has a peer only if a proxy has named one. A second `Peer` would make every stream larger.
    Unix(Option<Box<SocketAddr>>),
    Pipe {
        received: u64,
    },
    Datagram(Box<Datagram>),
    // Boxed, since a wide pointer would make every stream larger.
    Session(Box<Rc<dyn Session>>),
    Channel(Box<Rc<dyn Channel>>),
}

impl Kind {
    /// The kind of a connection that is established.
    pub(super) fn connected(transport: Transport, peer: Option<SocketAddr>) -> Self {
        if transport == Transport::Unix { Self::Unix(peer.map(Box::new)) } else { Self::Tcp(Peer::new(peer)) }
    }

    #[inline]
    pub(super) fn is_connecting(&self) -> bool {
        matches!(self, Self::Connecting(_))
    }

    /// It can be half-closed, and lingers.
    pub(super) fn is_connection(&self) -> bool {
        matches!(self, Self::Connecting(_) | Self::Tcp(_) | Self::Unix(_) | Self::Channel(_))
    }

    /// Ending its output can take time even with nothing queued, since a writer may write more when it is dropped, a
    /// channel may have to wait to be opened, and a session waits for its channels.
    pub(super) fn may_finish_late(&self) -> bool {
        matches!(self, Self::Pipe { .. } | Self::Session(_) | Self::Channel(_))
    }

    /// Its input and output have no boundaries, so it can take a framing, layers, a reader and a future.
    pub(super) fn carries_bytes(&self) -> bool {
        !matches!(self, Self::Datagram(_) | Self::Session(_))
    }

    /// What it holds is for one peer, so it can be closed for that.
    pub(super) fn has_one_peer(&self) -> bool {
        !matches!(self, Self::Datagram(_))
    }

    #[inline]
    pub(super) fn has_socket(&self) -> bool {
        match self {
            Self::Connecting(connecting) => connecting.has_socket(),
            Self::Session(_) | Self::Channel(_) => false,
            _ => true,
        }
    }

    pub(super) fn peer(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(peer) => peer.address(),
            Self::Unix(peer) => peer.as_deref().copied(),
            Self::Datagram(datagram) => datagram.peer(),
            Self::Session(_) | Self::Channel(_) => self.session()?.peer(),
            Self::Connecting(_) | Self::Pipe { .. } => None,
        }
    }

    pub(super) fn connect_deadline(&self) -> Option<Instant> {
        match self {
            Self::Connecting(connecting) => connecting.step_deadline(),
            _ => None,
        }
    }

    /// For one that does not carry bytes.
    pub(super) fn noun(&self) -> &'static str {
        if self.session().is_some() { "a QUIC connection" } else { "a UDP socket" }
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self, Self::Pipe { .. })
    }

    /// How many bytes have been read, if it is a pipe.
    pub fn bytes_received(&self) -> u64 {
        match self {
            Self::Pipe { received } => *received,
            _ => 0,
        }
    }

    #[inline(always)]
    pub(super) fn write(&self, driver: &SharedDriver, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.channel() {
            None => driver.write(token, slices),
            Some(channel) => channel.write(slices),
        }
    }

    /// How many bytes the transport has taken but the peer has not. A channel's count only in its session's.
    pub(super) fn in_transit(&self, driver: &dyn Driver, token: Token) -> usize {
        match self {
            Self::Session(session) => session.unsent(),
            Self::Channel(_) => 0,
            _ => driver.unsent(token),
        }
    }

    /// Whether it holds input that it has taken from the OS.
    pub(super) fn has_undelivered(&self) -> bool {
        matches!(self, Self::Datagram(datagram) if datagram.has_undelivered())
    }
}

impl Stream {
    /// What handlers are told is queued. Datagrams that wait only to share a system call count as sent.
    pub(super) fn backlog(&self) -> usize {
        match self.kind {
            Kind::Datagram(_) if self.output.is_writable() => 0,
            _ => self.queued(),
        }
    }

    pub(super) fn peer_addr(&self, id: StreamId) -> Result<SocketAddr, Error> {
        if let Some(peer) = self.kind.peer() {
            return Ok(peer);
        }
        self.check_has_ip_address(id)?;
        Err(Error::io(format_args!("{id} has no peer"), io::ErrorKind::NotConnected.into()))
    }

    pub(super) fn local_addr(&self, id: StreamId, driver: &dyn Driver) -> Result<SocketAddr, Error> {
        self.check_has_ip_address(id)?;
        let address = match self.kind.session() {
            Some(session) => session.local_addr(),
            None => driver.local_addr(Token::Stream(id.0.index())),
        };
        address.map_err(|error| Error::io(format_args!("{id} has no local address"), error))
    }

    fn check_has_ip_address(&self, id: StreamId) -> Result<(), Error> {
        match self.settings.transport {
            Transport::Tcp | Transport::Udp | Transport::Quic | Transport::QuicConnection => Ok(()),
            Transport::Unix | Transport::Pipe => {
                Err(Error::unsupported(format_args!("{id} is a pipe or a Unix socket")))
            }
        }
    }
}

impl Conn<'_> {
    /// What the owner gets next in this turn, between `Reader::begin` and `end_reading`.
    #[inline]
    pub(super) fn next_input(&mut self, reader: &mut Reader) -> Option<ReadEvent> {
        reader.consume_lent();
        match self.stream.kind {
            Kind::Datagram(_) => self.next_datagram(reader),
            Kind::Session(_) => self.next_from_session(reader),
            _ => self.next_from_bytes(reader),
        }
    }

    #[inline(always)]
    pub(super) fn write_payload(&mut self, tag: Option<&dyn Tag>, payload: Payload<'_>) {
        match self.stream.kind {
            Kind::Datagram(_) => self.send_datagram(Route::default(), payload.bytes()),
            Kind::Session(_) => self.send_to_session(payload.bytes()),
            _ if self.stream.pipeline.future().is_some() => self.write_after_future(tag, payload),
            _ => self.write_bytes(tag, payload),
        }
    }

    /// Where all input of a byte stream comes from.
    #[inline(always)]
    pub(super) fn read_transport(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.stream.kind.channel().is_some() {
            return self.read_channel(buffer);
        }
        let count = self.shared.driver.read(self.token(), buffer)?;
        match &mut self.stream.kind {
            // Only with TCP: a terminal stops at the end of a line, and a Unix socket where a descriptor was passed.
            Kind::Tcp(_) if count < buffer.len() => self.stream.input.note_short_read(),
            Kind::Pipe { received } => *received += count as u64,
            _ => {}
        }
        Ok(count)
    }

    /// Whether a read would return bytes, or zero.
    pub(super) fn transport_has_input(&self) -> bool {
        self.stream.kind.channel().map_or_else(|| self.shared.driver.has_input(self.token()), Channel::may_have_input)
    }

    /// How many bytes there are to read, as far as `PEEK_SIZE`. A channel knows only whether there may be any.
    pub(super) fn unread_in_transport(&self) -> usize {
        match self.stream.kind.channel() {
            Some(channel) if channel.may_have_input() => PEEK_SIZE,
            Some(_) => 0,
            None => self.shared.driver.unread(self.token()),
        }
    }

    pub(super) fn take_transport_error(&self) -> Option<io::Error> {
        self.stream.kind.channel().map_or_else(|| self.shared.driver.take_error(self.token()), Channel::take_error)
    }

    pub(super) fn close_transport(&self, mode: CloseMode) {
        match &self.stream.kind {
            Kind::Session(session) => {
                session.close(mode == CloseMode::Fin && !matches!(self.reason(), Some(CloseReason::Failed(_))));
            }
            Kind::Channel(channel) => channel.close(mode),
            _ => self.shared.driver.close(self.token(), mode),
        }
    }

    /// Ends the output of the transport. With `is_about_to_close`, the socket will be closed next.
    pub(super) fn shut_down_transport(&mut self, is_about_to_close: bool) -> io::Result<()> {
        match &self.stream.kind {
            Kind::Session(session) if self.stream.phase == Phase::Closing => session.finish(),
            Kind::Datagram(_) | Kind::Session(_) => Ok(()),
            Kind::Channel(channel) => channel.shutdown_write(),
            // Closing the socket sends the FIN just as well.
            Kind::Tcp(_) | Kind::Unix(_) if is_about_to_close => Ok(()),
            _ => self.shared.driver.shutdown_write(self.token()),
        }
    }

    /// The socket is about to be closed.
    pub(super) fn before_end(&mut self) {
        match &mut self.stream.kind {
            Kind::Connecting(connecting) => connecting.cancel_lookup(),
            // Each is whole by itself, and waits only to share a system call.
            Kind::Datagram(_) => self.send_waiting_datagrams(),
            _ => {}
        }
    }

    /// Closes a stream of datagrams that is given `what`, since ignoring a layer could send a secret in the clear.
    /// Returns whether the stream is open, and can take it.
    pub(super) fn accepts(&mut self, what: &str) -> bool {
        if self.stream.is_open() && !self.stream.kind.carries_bytes() {
            self.close_with(Error::invalid(format_args!("{} cannot take {what}", self.stream.kind.noun())));
        }
        self.stream.is_open()
    }
}
