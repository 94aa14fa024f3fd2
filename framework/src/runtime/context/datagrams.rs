//! Methods for UDP.

use super::Scope;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::StreamId;
use crate::driver::{Interface, Output, Route, UdpCommand, UdpSource};
use crate::runtime::recorded::taped;
use crate::stream::{UdpOptions, datagrams};
use std::net::{IpAddr, SocketAddr, UdpSocket};

/// # UDP
///
/// A UDP socket is a stream whose input is delivered to [`on_datagram`](crate::Handler::on_datagram). It can be paused,
/// closed and handed over like any other stream. It receives `on_write` and `on_close`, and takes part in backpressure.
///
/// An error with a single datagram is passed to [`on_error`](crate::Handler::on_error), and never closes the socket.
/// Setting a framing or adding a layer closes the socket with an error.
impl<A: ?Sized> Scope<'_, A> {
    /// Opens a UDP socket. A name is looked up as by [`listen`](Self::listen).
    pub fn bind_udp(&mut self, at: impl Into<Endpoint>) -> Result<StreamId, Error> {
        self.bind_udp_with(at, &UdpOptions::new())
    }

    /// Like [`bind_udp`](Self::bind_udp), with options.
    pub fn bind_udp_with(&mut self, at: impl Into<Endpoint>, options: &UdpOptions) -> Result<StreamId, Error> {
        taped!(self.bind_udp() => {
            self.state.streams.open_udp(self.me, UdpSource::Bind(at.into()), options).map(StreamId)
        })
    }

    /// Adds an already bound UDP socket to the loop. Of `options`, only the [stream's](UdpOptions::stream) apply.
    pub fn adopt_udp(&mut self, socket: UdpSocket, options: &UdpOptions) -> Result<StreamId, Error> {
        taped!(self.bind_udp() => self.state.streams.open_udp(self.me, UdpSource::Adopt(socket), options).map(StreamId))
    }

    /// Connects the socket to `peer`, so that it receives datagrams from that address only.
    ///
    /// Each [`write`](Self::write) then sends one datagram to `peer`. `on_error` is called if the peer's port is
    /// closed.
    pub fn connect_udp(&mut self, socket: StreamId, peer: SocketAddr) -> Result<(), Error> {
        taped!(self.connect_udp(socket, peer) => {
            self.state.streams.try_command(socket.0, |conn| datagrams::control(conn, UdpCommand::Connect(peer)))
        })
    }

    /// Sends one datagram, of at most 65,507 bytes over IPv4 and 65,527 over IPv6.
    ///
    /// A socket bound to a wildcard address uses, if it can, the local address that `to`
    /// [last sent to](Self::local_addr_for) as the source.
    ///
    /// The datagrams of one turn are passed to the OS together. A datagram stays queued if the OS's buffer is full. It
    /// is dropped if the queue is over its [limit](crate::StreamOptions::queue_limit). A queued datagram counts as its
    /// size plus 64 bytes.
    pub fn send_to(&mut self, socket: StreamId, to: SocketAddr, data: impl AsRef<[u8]>) {
        self.send_datagram(socket, to, Route::to(to), data.as_ref());
    }

    /// Like [`send_to`](Self::send_to), but uses the local address `from` as the source.
    ///
    /// This is for an unconnected socket bound to a wildcard address. If `from` cannot be used, `on_error` is called.
    pub fn send_from(&mut self, socket: StreamId, from: IpAddr, to: SocketAddr, data: impl AsRef<[u8]>) {
        let route = Route { to: Some(to), from: Some(from.to_canonical()), is_from_chosen: true };
        self.send_datagram(socket, to, route, data.as_ref());
    }

    #[inline]
    fn send_datagram(&mut self, socket: StreamId, to: SocketAddr, route: Route, data: &[u8]) {
        if self.lets_out(socket, Output::Datagram(to), data) {
            self.state.streams.send_datagram(socket.0, route, data);
        }
    }

    /// Returns the destination address of the last datagram delivered from `peer`.
    ///
    /// This is a local, multicast or broadcast address. In `on_datagram`, it is the destination of the current
    /// datagram.
    ///
    /// A socket bound to a wildcard address remembers this for its last 4,096 peers. It returns an IPv4 destination as
    /// an IPv4 address, even if it is bound to `[::]`. Any other socket returns the address that it is bound to.
    pub fn local_addr_for(&mut self, socket: StreamId, peer: SocketAddr) -> Option<SocketAddr> {
        taped!(self.local_addr_for(socket, peer) => {
            self.state.streams.with(socket.0, |conn| datagrams::local_addr_for(conn, peer)).flatten()
        })
    }

    /// Makes the socket receive what is sent to `group` on its port. It should be bound to the unspecified address.
    pub fn join_multicast(&mut self, socket: StreamId, group: IpAddr, interface: Interface) -> Result<(), Error> {
        taped!(self.join_multicast(socket, group) => {
            self.state.streams.try_command(socket.0, |conn| datagrams::control(conn, UdpCommand::Join(group, interface)))
        })
    }

    /// Undoes [`join_multicast`](Self::join_multicast).
    pub fn leave_multicast(&mut self, socket: StreamId, group: IpAddr, interface: Interface) -> Result<(), Error> {
        taped!(self.leave_multicast(socket, group) => {
            self.state.streams.try_command(socket.0, |conn| datagrams::control(conn, UdpCommand::Leave(group, interface)))
        })
    }
}
