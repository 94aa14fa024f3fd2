//! What carries a stream's bytes or datagrams, and all that differs between the kinds. To add one, add a variant.

mod asked;
mod carried;
mod connecting;
mod udp;

pub(crate) use carried::{Channel, Session};
pub(crate) use connecting::{Attempt, Connecting, Dialler};
pub(crate) use udp::{Sent, UdpSocket};

use super::options::Transport;
use super::state::State;
use crate::base::error::{Error, Result};
use crate::driver::os::is_out_of_buffers;
use crate::driver::{CloseMode, PEEK_SIZE, Received, SharedDriver, Token};
use std::io::{self, ErrorKind, IoSlice};
use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};
use std::rc::Rc;

/// Kept from the start, since the OS forgets it at a reset. Half the size of a `SocketAddr`.
pub(crate) enum Peer {
    Unknown,
    V4(SocketAddrV4),
    V6(Box<SocketAddrV6>),
}

pub(crate) enum Kind {
    /// It becomes `Tcp` or `Unix`.
    Connecting(Box<Connecting>),
    Tcp(Peer),
    /// It has a peer only if a proxy has named one. A second `Peer` would make every stream larger.
    Unix(Option<Box<SocketAddr>>),
    Pipe {
        received: u64,
    },
    Udp(Box<UdpSocket>),
    // Boxed, since a wide pointer would make every stream larger.
    #[cfg_attr(not(feature = "quic"), expect(dead_code))]
    Session(Box<Rc<dyn Session>>),
    #[cfg_attr(not(feature = "quic"), expect(dead_code))]
    Channel(Box<Rc<dyn Channel>>),
}

/// What kind it is.
impl Kind {
    /// The kind of a connection that is established.
    pub fn connected(transport: Transport, peer: Option<SocketAddr>) -> Self {
        match peer {
            _ if transport == Transport::Unix => Self::Unix(peer.map(Box::new)),
            None => Self::Tcp(Peer::Unknown),
            Some(SocketAddr::V4(address)) => Self::Tcp(Peer::V4(address)),
            Some(SocketAddr::V6(address)) => Self::Tcp(Peer::V6(Box::new(address))),
        }
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self, Self::Connecting(_))
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self, Self::Tcp(_))
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self, Self::Pipe { .. })
    }

    /// It is connected, and has a descriptor of its own.
    pub fn is_socket(&self) -> bool {
        matches!(self, Self::Tcp(_) | Self::Unix(_))
    }

    /// It can be half-closed, and lingers.
    pub fn is_connection(&self) -> bool {
        matches!(self, Self::Connecting(_) | Self::Tcp(_) | Self::Unix(_) | Self::Channel(_))
    }

    /// Its input and output have no boundaries, so it can take a framing, layers, a reader and a future.
    pub fn carries_bytes(&self) -> bool {
        !matches!(self, Self::Udp(_) | Self::Session(_))
    }

    /// What it holds is for one peer, so it can be closed for that.
    pub fn has_one_peer(&self) -> bool {
        !matches!(self, Self::Udp(_))
    }

    /// Other streams run inside it. Its memory is theirs, and it has to finish them even once its own output has ended.
    pub fn has_substreams(&self) -> bool {
        matches!(self, Self::Session(_))
    }

    /// Ending its output can take time even with nothing queued, since a writer may write more when it is dropped, a
    /// channel may have to wait to be opened, and a session waits for its channels.
    pub fn may_finish_late(&self) -> bool {
        matches!(self, Self::Pipe { .. } | Self::Session(_) | Self::Channel(_))
    }

    pub fn has_reset(&self) -> bool {
        matches!(self, Self::Tcp(_) | Self::Channel(_))
    }

    /// More input may come after a write has failed.
    pub fn fails_by_direction(&self) -> bool {
        matches!(self, Self::Channel(_))
    }

    pub fn has_descriptor(&self) -> bool {
        match self {
            Self::Connecting(connecting) => connecting.has_socket(),
            _ => self.session().is_none(),
        }
    }

    /// Its own, or that of its channel.
    pub fn session(&self) -> Option<&dyn Session> {
        match self {
            Self::Session(session) => Some(&***session),
            Self::Channel(channel) => Some(channel.session()),
            _ => None,
        }
    }

    pub fn channel(&self) -> Option<&dyn Channel> {
        if let Self::Channel(channel) = self { Some(&***channel) } else { None }
    }

    pub fn udp(&mut self) -> Option<&mut UdpSocket> {
        if let Self::Udp(socket) = self { Some(socket) } else { None }
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(Peer::V4(address)) => Some((*address).into()),
            Self::Tcp(Peer::V6(address)) => Some((**address).into()),
            Self::Unix(peer) => peer.as_deref().copied(),
            Self::Udp(socket) => socket.peer(),
            _ => self.session()?.peer(),
        }
    }

    pub fn local_addr(&self, driver: &SharedDriver, token: Token) -> io::Result<SocketAddr> {
        self.session().map_or_else(|| driver.local_addr(token), Session::local_addr)
    }

    /// How many bytes have been read, if it is a pipe.
    pub fn bytes_received(&self) -> u64 {
        if let Self::Pipe { received } = self { *received } else { 0 }
    }
}

/// Its input.
impl Kind {
    /// Notes in `state` if that was the last for now.
    pub fn read(
        &mut self,
        driver: &SharedDriver,
        token: Token,
        into: &mut [u8],
        state: &mut State,
    ) -> io::Result<usize> {
        let count = match self {
            Self::Channel(channel) => channel.read(into)?,
            _ => driver.read(token, into)?,
        };
        match self {
            // Only with TCP: a terminal stops at the end of a line, and a Unix socket where a descriptor was passed.
            Self::Tcp(_) if count < into.len() => state.note_short_read(),
            Self::Channel(channel) if !channel.may_have_input() => state.note_would_block(),
            Self::Pipe { received } => *received += count as u64,
            _ => {}
        }
        Ok(count)
    }

    /// Fills `into` with about `most` datagrams at most. False if there are none for now.
    pub fn receive(
        &mut self,
        driver: &SharedDriver,
        token: Token,
        into: &mut Received,
        most: usize,
        state: &mut State,
    ) -> io::Result<bool> {
        match self {
            Self::Udp(socket) => socket.receive(driver, token, into, most, state),
            _ => Ok(self.session().is_some_and(|session| session.receive(into))),
        }
    }

    /// Whether it holds input that it has taken from the OS.
    pub fn has_undelivered(&self) -> bool {
        matches!(self, Self::Udp(socket) if socket.has_undelivered())
    }

    /// Whether a read would return bytes, or zero.
    pub fn has_input(&self, driver: &SharedDriver, token: Token) -> bool {
        self.channel().map_or_else(|| driver.has_input(token), Channel::may_have_input)
    }

    /// How many bytes there are to read, as far as `PEEK_SIZE`. A channel knows only whether there may be any.
    pub fn unread(&self, driver: &SharedDriver, token: Token) -> usize {
        match self.channel() {
            Some(channel) if channel.may_have_input() => PEEK_SIZE,
            Some(_) => 0,
            None => driver.unread(token),
        }
    }

    pub fn take_error(&self, driver: &SharedDriver, token: Token) -> Option<io::Error> {
        self.channel().map_or_else(|| driver.take_error(token), Channel::take_error)
    }

    /// The peer is gone, but the input that it has sent may be whole.
    pub fn is_closed_by_peer(&self) -> bool {
        self.channel().is_some_and(Channel::is_closed_by_peer)
    }
}

/// Its output, and its end.
impl Kind {
    pub fn write(&self, driver: &SharedDriver, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self {
            Self::Channel(channel) => channel.write(slices),
            _ => driver.write(token, slices),
        }
    }

    /// Whether a send failed only because the OS had no memory for it. No event tells when that has passed.
    pub fn is_out_of_buffers(&self, error: &io::Error) -> bool {
        is_out_of_buffers(error) && !self.is_pipe()
    }

    /// `None` unless it has a queue of its own for datagrams.
    pub fn send_directly(&self, datagram: &[u8]) -> Option<Result<(), Error>> {
        if let Self::Session(session) = self { Some(session.send(datagram)) } else { None }
    }

    /// How many bytes the transport has taken but the peer has not. A channel's count in its session's too.
    pub fn in_transit(&self, driver: &SharedDriver, token: Token) -> usize {
        match self {
            Self::Session(session) => session.unsent(),
            Self::Channel(channel) => channel.unsent(),
            _ => driver.unsent(token),
        }
    }

    /// Whether its output waits behind that of other streams, and those have moved since the last call.
    pub fn is_nearer_its_turn(&self) -> bool {
        self.channel().is_some_and(Channel::is_nearer_its_turn)
    }

    pub fn shutdown_write(&self, driver: &SharedDriver, token: Token) -> io::Result<()> {
        match self {
            Self::Udp(_) | Self::Session(_) => Ok(()),
            Self::Channel(channel) => channel.shutdown_write(),
            _ => driver.shutdown_write(token),
        }
    }

    /// Like `shutdown_write`, for a stream that is closing.
    pub fn finish(&self, driver: &SharedDriver, token: Token, has_eof: bool, is_cut_short: bool) -> io::Result<()> {
        match self {
            Self::Session(session) => session.finish(is_cut_short),
            // The socket is closed next, which sends the FIN just as well.
            Self::Tcp(_) | Self::Unix(_) if has_eof => Ok(()),
            _ => self.shutdown_write(driver, token),
        }
    }

    pub fn close(&mut self, driver: &SharedDriver, token: Token, mode: CloseMode, has_failed: bool) {
        match self {
            Self::Session(session) => return session.close(mode == CloseMode::Fin && !has_failed),
            Self::Channel(channel) => return channel.close(mode),
            Self::Connecting(connecting) => connecting.cancel_lookup(),
            _ => {}
        }
        driver.close(token, mode);
    }
}

/// Whether the error of a send means only "later".
fn is_passing(error: &io::Error) -> bool {
    error.kind() == ErrorKind::WouldBlock || is_out_of_buffers(error)
}
