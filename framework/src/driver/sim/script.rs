//! The sockets of scripted peers, which a test works by hand.

use super::SocketId;
use super::socket::Holder;
use super::world::{TESTER, World};
use crate::driver::{Binding, SocketOptions, UdpBinding};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};

/// How a scripted peer's connection stands.
#[derive(Default)]
pub(crate) struct PeerStatus {
    pub has_eof: bool,
    pub error: Option<io::ErrorKind>,
    pub unsent: usize,
}

impl World {
    pub fn connect_script(&mut self, from: Option<SocketAddr>, to: SocketAddr) -> io::Result<SocketId> {
        if let Some(from) = from.filter(|from| self.host_at(TESTER, from.ip()).is_none()) {
            self.testers_addresses.insert(from.ip().to_canonical());
        }
        self.connect(TESTER, to, from, &SocketOptions::default()).inspect(|&id| self.pause_script(id, false))
    }

    pub fn listen_for_script(&mut self, port: u16) -> io::Result<SocketId> {
        let binding = Binding { backlog: u32::MAX, v6_only: false };
        self.listen(TESTER, (Ipv4Addr::UNSPECIFIED, port).into(), binding, &SocketOptions::default())
    }

    pub fn bind_for_script(&mut self, port: u16) -> io::Result<SocketId> {
        let binding = UdpBinding { broadcast: true, ..UdpBinding::default() };
        let options = SocketOptions { send_buffer: Some(usize::MAX), ..SocketOptions::default() };
        let bound = self.bind_udp(TESTER, (self.hosts[TESTER].ip, port).into(), &binding, &options);
        bound.inspect(|&id| self.pause_script(id, false))
    }

    pub fn accept_script(&mut self, listener: SocketId) -> Option<SocketId> {
        self.accept(listener).ok().map(|(id, _)| id).inspect(|&id| self.pause_script(id, false))
    }

    pub fn pause_script(&mut self, id: SocketId, is_paused: bool) {
        self.sockets.set_holder(id, Holder::Script { is_paused });
        self.notify(id);
    }

    pub fn take_transcript(&mut self, id: SocketId) -> Vec<u8> {
        self.connection(id).map(|connection| std::mem::take(&mut connection.transcript)).unwrap_or_default()
    }

    pub fn peer_status(&mut self, id: SocketId) -> PeerStatus {
        self.connection(id).map_or(PeerStatus::default(), |connection| PeerStatus {
            has_eof: connection.has_fin && connection.has_read_all(),
            error: connection.error,
            unsent: connection.unsent(),
        })
    }
}
