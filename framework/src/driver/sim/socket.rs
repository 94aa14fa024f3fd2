//! What all simulated sockets have: an address, a holder and a poller's interest.

use super::tcp::{Connection, Listener};
use super::udp::Udp;
use super::world::{TESTER, World};
use super::{HostIndex, LoopPlace, SocketId};
use crate::driver::{CloseMode, Interest, Readable, Token};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

/// Where the ports that a host chooses begin.
const FIRST_FREE_PORT: u16 = 49_152;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Loop(LoopPlace, Token),
    Script {
        is_paused: bool,
    },
    /// In a backlog, or between two handlers.
    Nobody,
    /// It was closed, and stays to deliver its output.
    Closed,
}

pub(super) enum Role {
    Listener(Listener),
    Connection(Connection),
    Udp(Udp),
}

pub(super) struct Socket {
    pub host: HostIndex,
    pub local: SocketAddr,
    pub holder: Holder,
    pub interest: Interest,
    /// It is in its process's list.
    pub has_changed: bool,
    pub role: Role,
}

impl Socket {
    /// What a poller would report now.
    pub fn event(&self) -> Option<(Readable, bool)> {
        let (readable, writable) = match &self.role {
            Role::Listener(listener) if listener.backlog.is_empty() => return None,
            Role::Listener(_) => (Readable::UntilBlocked, false),
            // A poller reports this whatever it was asked for.
            Role::Connection(connection) if connection.is_broken() => return Some((Readable::UntilBlocked, true)),
            Role::Connection(connection) => connection.readiness(),
            Role::Udp(udp) => udp.readiness(),
        };
        let event = (if self.interest.read { readable } else { Readable::No }, writable && self.interest.write);
        (event != (Readable::No, false)).then_some(event)
    }

    /// Whether what is sent to `to` comes here.
    pub fn serves(&self, to: SocketAddr) -> bool {
        let own = self.local.ip();
        let ip = to.ip().to_canonical();
        let takes_v4 = match &self.role {
            Role::Listener(listener) => own.is_ipv4() || !listener.v6_only,
            Role::Udp(udp) => own.is_ipv4() || !udp.binding.v6_only,
            Role::Connection(_) => true,
        };
        let is_wildcard = own.is_unspecified() && if ip.is_ipv4() { takes_v4 } else { own.is_ipv6() };
        self.local.port() == to.port() && (own == ip || is_wildcard)
    }
}

impl World {
    pub(super) fn add_socket(&mut self, host: HostIndex, local: SocketAddr, role: Role) -> SocketId {
        self.sockets_made += 1;
        self.hosts[host].has_had_socket = true;
        let id = SocketId(self.sockets_made);
        let holder = Holder::Nobody;
        self.sockets
            .insert(id, Socket { host, local, holder, interest: Interest::default(), has_changed: false, role });
        id
    }

    /// Checks that the host has this address, and that no `rival` has taken it. Port 0 becomes a free one.
    pub(super) fn claim(
        &mut self,
        host: HostIndex,
        mut address: SocketAddr,
        conflicts: impl Fn(&Role) -> bool,
    ) -> io::Result<SocketAddr> {
        if self.host_at(host, address.ip()) != Some(host) {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let tries = if address.port() == 0 { u16::MAX - FIRST_FREE_PORT } else { 0 };
        for _ in 0..=tries {
            if tries > 0 {
                let next_port = &mut self.hosts[host].next_port;
                address.set_port((*next_port).max(FIRST_FREE_PORT));
                *next_port = address.port().wrapping_add(1);
            }
            let overlaps = |other: &Socket| {
                let is_covered = address.ip().is_unspecified() && address.is_ipv4() == other.local.is_ipv4();
                other.serves(address) || is_covered && other.local.port() == address.port()
            };
            let mut rivals = self.sockets.bound_to(address.port()).chain(self.sockets.connections_from(address.port()));
            if !rivals.any(|(_, other)| other.host == host && conflicts(&other.role) && overlaps(other)) {
                return Ok(address);
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }

    /// The address that `host` sends from in order to reach `to`.
    pub(super) fn source_ip(&self, host: HostIndex, to: IpAddr) -> IpAddr {
        if to.is_loopback() { to } else { self.hosts[host].ip }
    }

    /// Checks that a socket of `host` that is bound to `from` can send to `to`.
    pub(super) fn check_route(&self, host: HostIndex, from: IpAddr, to: IpAddr) -> io::Result<()> {
        let (from, to) = (from.to_canonical(), to.to_canonical());
        if from.is_ipv4() && to.is_ipv6() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "an IPv4 socket cannot reach an IPv6 address"));
        }
        if from.is_ipv6() && !from.is_unspecified() && to.is_ipv4() {
            return Err(ErrorKind::NetworkUnreachable.into());
        }
        // A script reaches a socket on loopback, and so must get its replies.
        if from.is_loopback() && self.host_at(host, to).is_some_and(|other| other != host && other != TESTER) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "a socket on loopback cannot reach another host"));
        }
        Ok(())
    }

    pub fn close(&mut self, id: SocketId, mode: CloseMode) {
        match self.sockets.get_mut(&id).map(|socket| &mut socket.role) {
            None | Some(Role::Udp(_)) => self.sockets.remove(&id),
            Some(Role::Connection(_)) => self.close_connection(id, mode),
            Some(Role::Listener(listener)) => {
                let waiting = std::mem::take(&mut listener.backlog);
                self.sockets.remove(&id);
                for client in waiting {
                    self.close(client, CloseMode::Reset);
                }
            }
        }
    }

    pub fn local_addr(&self, id: SocketId) -> io::Result<SocketAddr> {
        self.sockets.get(&id).map(|socket| socket.local).ok_or(ErrorKind::NotConnected.into())
    }
}
