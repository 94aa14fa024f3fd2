//! Methods for QUIC.

use super::Scope;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::{ListenerId, StreamId};
use crate::driver::UdpSource;
use crate::runtime::recorded::taped;
use crate::source::quic::{Quic, QuicInfo, QuicOptions, QuicSource};
use std::net::UdpSocket;
use std::sync::Arc;

/// # QUIC
///
/// These need the feature `quic`. A *connection* has a [`StreamId`], and so has each of its streams.
///
/// A connection is like a connected UDP socket: each [`write`](Self::write) is one unreliable datagram, and those of
/// the peer come to [`on_datagram`](crate::Handler::on_datagram). One that cannot be sent is an error for
/// [`on_error`](crate::Handler::on_error). It gets [`on_connect`](crate::Handler::on_connect) at both ends.
///
/// Its streams are like TCP connections, with the same callbacks, framings and backpressure. Those that the peer opens
/// go to the connection's owner: in [`on_accept`](crate::Handler::on_accept) at a server, and in
/// [`on_adopt`](crate::Handler::on_adopt) at a client.
///
/// [`close`](Self::close) on a connection closes its streams, and waits until the peer has their output. Its `on_close`
/// comes after theirs, as it does when the peer closes. [`abort`](Self::abort) ends all of them at once.
impl<A: ?Sized> Scope<'_, A> {
    /// Listens for QUIC connections on a UDP port. A name is looked up as by [`listen`](Self::listen).
    ///
    /// `tls` must allow TLS 1.3. Once the listener has closed, its port stays in use until its connections have ended.
    /// Meanwhile only this loop can listen there again, and keeps the earlier `v6_only` and `reset_secret`.
    pub fn listen_quic(
        &mut self,
        at: impl Into<Endpoint>,
        tls: Arc<rustls::ServerConfig>,
        options: &QuicOptions,
    ) -> Result<ListenerId, Error> {
        self.open_quic_listener(UdpSource::Bind(at.into()), &tls, options)
    }

    /// Like [`listen_quic`](Self::listen_quic), on an already bound UDP socket.
    pub fn adopt_quic_listener(
        &mut self,
        socket: UdpSocket,
        tls: Arc<rustls::ServerConfig>,
        options: &QuicOptions,
    ) -> Result<ListenerId, Error> {
        self.open_quic_listener(UdpSource::Adopt(socket), &tls, options)
    }

    fn open_quic_listener(
        &mut self,
        source: UdpSource,
        tls: &rustls::ServerConfig,
        options: &QuicOptions,
    ) -> Result<ListenerId, Error> {
        let budget = self.state.streams.memory_budget().clone();
        taped!(self.listen_quic() => {
            self.state.quic.listen(&mut self.state.listeners, self.me, source, tls, options, budget).map(ListenerId)
        })
    }

    /// Starts a QUIC connection, and returns at once. It gets `on_connect`, or else `on_close` with the reason.
    ///
    /// Streams can be opened and written to before that. Datagrams cannot be sent. It pauses its source as
    /// [`connect`](Self::connect) does.
    pub fn connect_quic(
        &mut self,
        to: impl Into<Endpoint>,
        tls: Arc<rustls::ClientConfig>,
        options: &QuicOptions,
    ) -> StreamId {
        let to = to.into();
        taped!(self.connect_quic(to) => {
            let state = &mut *self.state;
            let connection = state.quic.connect(&mut state.streams, &state.inbox.remote, self.me, to, tls, options);
            self.state.add_outbound(self.key(), connection);
            StreamId(connection)
        })
    }

    /// Opens a two-way stream on a QUIC connection. The peer learns of it with its first bytes, or its end.
    ///
    /// It gets no `on_connect`. While the peer's [limit](QuicOptions::stream_limit) is full, its writes are queued.
    /// A stream or producer that has opened 8,192 is paused, as by [`connect`](Self::connect). With 65,536 streams
    /// waiting, this fails with [`Overflow`](crate::ErrorKind::Overflow).
    pub fn open_quic_stream(&mut self, connection: StreamId) -> Result<StreamId, Error> {
        taped!(self.open_quic_stream(connection) => self.open_channel(connection, true))
    }

    /// Like [`open_quic_stream`](Self::open_quic_stream), for a stream that only this end writes to.
    pub fn open_one_way_quic_stream(&mut self, connection: StreamId) -> Result<StreamId, Error> {
        taped!(self.open_quic_stream(connection, 1_u64) => self.open_channel(connection, false))
    }

    fn open_channel(&mut self, connection: StreamId, is_two_way: bool) -> Result<StreamId, Error> {
        let stream = self.state.quic.open_quic_stream(&mut self.state.streams, self.me, connection.0, is_two_way)?;
        self.state.add_outbound(self.key(), stream);
        Ok(StreamId(stream))
    }

    /// The QUIC connection that `stream` belongs to, or is.
    pub fn quic_connection(&self, stream: StreamId) -> Option<StreamId> {
        taped!(self.quic_connection(stream) => QuicSource::quic_connection(&self.state.streams, stream.0).map(StreamId))
    }

    /// Returns the round-trip time, packet loss and other details of the QUIC connection that `stream` belongs to, or
    /// is.
    ///
    /// They are available once the handshake has finished.
    pub fn quic_info(&self, stream: StreamId) -> Option<QuicInfo> {
        taped!(self.quic_info(stream) => QuicSource::info(&self.state.streams, stream.0))
    }

    /// Sets the error code and reason sent when a QUIC connection is closed or aborted, or a QUIC stream is aborted.
    ///
    /// The peer receives them as a [`QuicClose`](crate::QuicClose).
    ///
    /// The default code is 0 (no error) for a close, and 1 for an abort or a failure. The reason is sent only for a
    /// connection, and is truncated to 1,000 bytes.
    pub fn set_quic_close_code(&mut self, stream: StreamId, code: u32, reason: &str) {
        taped!(self.set_quic_close_code(stream, u64::from(code)) => {
            Quic::set_quic_close_code(&self.state.streams, stream.0, code, reason);
        });
    }
}
