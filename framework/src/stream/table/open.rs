//! The ways in which a stream comes to a loop.

use super::Streams;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::ListenerId;
use crate::base::table::{Index, Key};
use crate::driver::{CloseMode, PipeEnd, Readable, Token, UdpSource};
use crate::stream::conn::{Conn, Stream};
use crate::stream::detached::DetachedStream;
use crate::stream::options::{ConnectOptions, Settings, StreamOptions, Transport, UdpOptions};
use crate::stream::state::{Flags, State};
use crate::stream::transport::{Connecting, Kind, UdpSocket};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

fn adopted() -> State {
    let mut state = State::new();
    state.set(Flags::ADOPTED | Flags::HAS_WRITTEN);
    state
}

impl Streams {
    /// The token for the socket of the next stream to be inserted.
    fn next_token(&self) -> Token {
        Token::Stream(self.next_key().index())
    }

    fn insert(&mut self, owner: Index, stream: Stream, begin: impl FnOnce(&mut Conn<'_>)) -> Key {
        let key = self.table.insert(Some(owner), stream);
        self.with(key, begin);
        key
    }

    /// With `may_wait`, a lack of descriptors fails it only at its timeout.
    pub fn connect(&mut self, owner: Index, endpoint: Endpoint, options: &ConnectOptions, may_wait: bool) -> Key {
        let settings =
            Settings { is_outbound: true, ..Settings::new(options.stream.clone(), Transport::of(&endpoint)) };
        let kind = Kind::Connecting(Connecting::new(endpoint, options, may_wait, self.shared.clock.now()));
        self.insert(owner, Stream::new(Arc::new(settings), kind, State::new()), |conn| {
            conn.begin_connecting(&options.layers)
        })
    }

    /// Accepts a socket under the next stream's token. A client over the per-address limit is closed, and reported as
    /// `ConnectionAborted`.
    fn accept_socket(&self, listener: Key, settings: &Settings) -> io::Result<Option<SocketAddr>> {
        let token = self.next_token();
        let peer = self.shared.driver.accept(Token::Listener(listener.index()), token, &settings.socket())?;
        if let Some(refused) = peer.filter(|_| !settings.admits(peer)) {
            log::info!("{refused} is turned away: its address has too many connections");
            self.shared.driver.close(token, CloseMode::Fin);
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(peer)
    }

    pub fn accept(&mut self, owner: Index, listener: Key, settings: &Arc<Settings>) -> io::Result<Key> {
        let kind = Kind::connected(settings.transport, self.accept_socket(listener, settings)?);
        Ok(self
            .insert(owner, Stream::new(settings.clone(), kind, State::new()), |conn| conn.begin(&[], &settings.layers)))
    }

    /// Accepts a connection that is not to stay on this loop.
    pub fn accept_detached(
        &self,
        listener: Key,
        id: ListenerId,
        settings: &Arc<Settings>,
    ) -> io::Result<Box<DetachedStream>> {
        let peer = self.accept_socket(listener, settings)?;
        let socket =
            self.shared.driver.detach(self.next_token()).inspect_err(|_| settings.leave_address_limit(peer))?;
        Ok(DetachedStream::new(socket, settings.clone(), peer, Vec::new(), Some(id)))
    }

    pub fn attach(&mut self, owner: Index, detached: &mut DetachedStream) -> Option<Key> {
        let (settings, peer, unread) = detached.attach(&self.shared.driver, self.next_token())?;
        let (state, layers) =
            if detached.listener().is_some() { (State::new(), &*settings.layers) } else { (adopted(), &[][..]) };
        let stream = Stream::new(settings.clone(), Kind::connected(settings.transport, peer), state);
        Some(self.insert(owner, stream, |conn| {
            if let Some(usage) = detached.usage.take() {
                conn.set_usage(usage);
            }
            conn.begin(&unread, layers);
        }))
    }

    pub fn adopt(&mut self, owner: Index, socket: TcpStream) -> Result<Key, Error> {
        let settings = Arc::new(Settings::new(StreamOptions::new(), Transport::Tcp));
        let kind = Kind::connected(Transport::Tcp, socket.peer_addr().ok());
        let result = self.shared.driver.adopt(self.next_token(), socket.into(), &settings.socket());
        result.map_err(|error| Error::io("cannot adopt a stream", error))?;
        Ok(self.insert(owner, Stream::new(settings, kind, adopted()), |conn| conn.begin(&[], &[])))
    }

    pub fn open_udp(&mut self, owner: Index, source: UdpSource, options: &UdpOptions) -> Result<Key, Error> {
        let settings = Arc::new(Settings::new(options.stream.clone(), Transport::Udp));
        let place = source.to_string();
        let peer = source.peer();
        let opened = source.open(&*self.shared.driver, self.next_token(), &options.binding, &settings.socket());
        let local = opened.map_err(|error| Error::io(format_args!("cannot bind UDP to {place}"), error))?;
        let stream = Stream::new(settings, Kind::Udp(UdpSocket::new(local, peer)), State::new());
        Ok(self.insert(owner, stream, |conn| conn.begin(&[], &[])))
    }

    pub fn open_pipe(&mut self, owner: Index, pipe: PipeEnd, is_of_child: bool) -> Result<Key, Error> {
        let options = match pipe {
            PipeEnd::Stdout | PipeEnd::Stderr => StreamOptions::new().flush_timeout(Duration::MAX),
            _ => StreamOptions::new(),
        };
        let results = match pipe {
            PipeEnd::Stdout => Some("stdout"),
            PipeEnd::Writer(_) => Some("a `Pipe::writer`"),
            _ => None,
        };
        let has_trailer = matches!(pipe, PipeEnd::Writer(_));
        let opened = self.shared.driver.open_pipe(self.next_key().index(), pipe);
        let opened = opened.map_err(|error| Error::io("cannot open a pipe", error))?;
        let settings =
            Arc::new(Settings { results, has_trailer, is_of_child, ..Settings::new(options, Transport::Pipe) });
        let mut state = State::with_directions(opened.readable.is_some(), opened.can_write);
        state.note_readable(opened.readable.unwrap_or(Readable::No));
        Ok(self.insert(owner, Stream::new(settings, Kind::Pipe { received: 0 }, state), |conn| conn.begin_pipe()))
    }

    /// For a stream that other code on the loop carries.
    #[cfg(feature = "quic")]
    pub fn open_carried(
        &mut self,
        owner: Index,
        settings: Arc<Settings>,
        kind: Kind,
        can_read: bool,
        can_write: bool,
    ) -> Key {
        let stream = Stream::new(settings, kind, State::with_directions(can_read, can_write));
        self.insert(owner, stream, |conn| conn.begin(&[], &[]))
    }
}
