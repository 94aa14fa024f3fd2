//! UDP as a program on Linux sees it, over a network that loses, repeats and reorders.

use super::event_queue::SimEvent;
use super::socket::{Holder, Role, Socket};
use super::world::{TESTER, World};
use super::{HostIndex, SocketId};
use crate::driver::{Origin, Readable, Route, SocketOptions, UdpBinding, UdpCommand};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

const DEFAULT_BUFFER: usize = 256 * 1024;
/// What a datagram takes of a buffer, beyond its size.
const OVERHEAD: usize = 256;
/// How many times the longest latency a reordered datagram may be held back.
const REORDER_FACTOR: u32 = 10;

pub(super) struct Udp {
    pub binding: UdpBinding,
    pub inbox: VecDeque<(Origin, Vec<u8>)>,
    peer: Option<SocketAddr>,
    groups: BTreeSet<IpAddr>,
    /// Its peer's port was closed. The first call to meet this takes it.
    is_refused: bool,
    received: usize,
    receive_buffer: usize,
    /// What has not left the host yet.
    leaving: usize,
    send_buffer: usize,
    /// Of the latest datagram that it sent in order to each host.
    last_arrivals: BTreeMap<HostIndex, Instant>,
}

impl Udp {
    pub fn readiness(&self) -> (Readable, bool) {
        let has_input = self.is_refused || !self.inbox.is_empty();
        (if has_input { Readable::UntilBlocked } else { Readable::No }, self.leaving < self.send_buffer)
    }

    pub fn configure(&mut self, options: &SocketOptions) {
        self.send_buffer = options.send_buffer.unwrap_or(self.send_buffer).max(1);
        self.receive_buffer = options.receive_buffer.unwrap_or(self.receive_buffer).max(1);
    }

    fn check_refusal(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_refused) { Err(ErrorKind::ConnectionRefused.into()) } else { Ok(()) }
    }
}

#[derive(Clone)]
pub(super) struct Datagram {
    sender: SocketId,
    hosts: (HostIndex, HostIndex),
    from: SocketAddr,
    to: SocketAddr,
    bytes: Vec<u8>,
    sent: Instant,
}

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

fn is_for_many(to: SocketAddr) -> bool {
    to.ip().is_multicast() || to.ip() == Ipv4Addr::BROADCAST
}

impl Socket {
    fn accepts(&self, &Datagram { hosts: (source, host), from, to, .. }: &Datagram) -> bool {
        let Role::Udp(udp) = &self.role else { return false };
        // As with TCP, a script reaches a socket on loopback too.
        let is_within_reach = source == TESTER && self.local.port() == to.port() && self.local.ip().is_loopback();
        self.host == host
            && (self.serves(to) || is_within_reach)
            && udp.peer.is_none_or(|peer| peer == from)
            && (!to.ip().is_multicast() || udp.groups.contains(&to.ip()))
    }
}

impl World {
    pub(super) fn udp(&mut self, id: SocketId) -> io::Result<&mut Udp> {
        match self.sockets.get_mut(&id).map(|socket| &mut socket.role) {
            Some(Role::Udp(udp)) => Ok(udp),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }

    pub(super) fn bind_udp(
        &mut self,
        host: HostIndex,
        address: SocketAddr,
        &binding: &UdpBinding,
        options: &SocketOptions,
    ) -> io::Result<SocketId> {
        let may_share = binding.is_shared && address.port() != 0;
        let conflicts = |role: &Role| matches!(role, Role::Udp(other) if !(may_share && other.binding.is_shared));
        let local = self.claim(host, address, conflicts)?;
        self.record(host, format_args!("binds UDP to {local}"));
        let receive_buffer = DEFAULT_BUFFER;
        let send_buffer = DEFAULT_BUFFER;

        let mut udp = Udp {
            binding,
            inbox: VecDeque::new(),
            peer: None,
            groups: Default::default(),
            is_refused: false,
            received: 0,
            receive_buffer,
            leaving: 0,
            send_buffer,
            last_arrivals: BTreeMap::new(),
        };
        udp.configure(options);
        Ok(self.add_socket(host, local, Role::Udp(udp)))
    }

    pub(super) fn control_udp(&mut self, id: SocketId, command: UdpCommand) -> io::Result<()> {
        let udp = self.udp(id)?;
        match command {
            UdpCommand::Connect(peer) => udp.peer = Some(canonical(peer)),
            UdpCommand::Join(group, _) if !group.is_multicast() => return Err(ErrorKind::InvalidInput.into()),
            UdpCommand::Join(group, _) => udp.groups.insert(group).then_some(()).ok_or(ErrorKind::AddrInUse)?,
            UdpCommand::Leave(group, _) => {
                udp.groups.remove(&group).then_some(()).ok_or(ErrorKind::AddrNotAvailable)?
            }
        }
        Ok(())
    }

    pub fn send_datagram(&mut self, id: SocketId, route: Route, bytes: &[u8]) -> io::Result<()> {
        let udp = self.udp(id)?;
        udp.check_refusal()?;
        let to = canonical(route.to.or(udp.peer).ok_or(ErrorKind::NotConnected)?);
        let binding = udp.binding;
        if !udp.readiness().1 {
            return Err(ErrorKind::WouldBlock.into());
        }
        if to.ip() == Ipv4Addr::BROADCAST && !binding.broadcast {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let &Socket { host, local, .. } = self.sockets.get(&id).ok_or(ErrorKind::NotConnected)?;
        self.check_route(host, local.ip(), to.ip())?;
        if binding.v6_only && local.is_ipv6() && to.is_ipv4() {
            return Err(ErrorKind::NetworkUnreachable.into());
        }
        let is_target = |&other: &HostIndex| other != host || binding.multicast_loop || !to.ip().is_multicast();
        let targets: Vec<_> = if is_for_many(to) {
            (0..self.hosts.len()).filter(is_target).collect()
        } else {
            vec![self.host_at(host, to.ip()).ok_or(ErrorKind::HostUnreachable)?]
        };
        let is_own = |ip: IpAddr| self.host_at(host, ip) == Some(host) && ip.is_ipv4() == to.is_ipv4();
        let ip = match route.from {
            Some(ip) if is_own(ip) => ip,
            Some(_) => return Err(ErrorKind::AddrNotAvailable.into()),
            None if local.ip().is_unspecified() => self.source_ip(host, to.ip()),
            None => local.ip(),
        };
        let from = (ip, local.port()).into();
        for target in targets {
            self.launch(Datagram {
                sender: id,
                hosts: (host, target),
                from,
                to,
                bytes: bytes.to_vec(),
                sent: self.now(),
            });
        }
        if self.hosts[host].busy_until > self.now() {
            self.udp(id)?.leaving += bytes.len() + OVERHEAD;
            self.queue.add(self.hosts[host].busy_until, SimEvent::Departure(id, bytes.len() + OVERHEAD));
        }
        Ok(())
    }

    fn launch(&mut self, datagram: Datagram) {
        let Datagram { sender, hosts: (host, target), from, to, .. } = datagram;
        let (_, mut arrival) = self.travel(host, target, datagram.bytes.len());
        if let Ok(udp) = self.udp(sender) {
            let last = udp.last_arrivals.entry(target).or_insert(arrival);
            arrival = arrival.max(*last);
            *last = arrival;
        }
        let faults = self.faults_between(host, target);
        let longest_hold = faults.latency.end().saturating_mul(REORDER_FACTOR);
        let chances = [faults.losses, faults.duplicates, faults.reorderings];
        let [is_lost, is_repeated, is_late] = chances.map(|chance| host != target && self.rng.chance(chance));
        let effects = [(is_lost, "lost"), (is_repeated, "repeated"), (is_late, "held back")];
        for (_, effect) in effects.into_iter().filter(|(happened, _)| *happened).take(if is_lost { 1 } else { 2 }) {
            self.record(host, format_args!("FAULT: a datagram from {from} to {to} is {effect}"));
        }
        for _ in 0..if is_lost { 0 } else { 1 + usize::from(is_repeated) } {
            let longest = if is_late { longest_hold } else { Duration::ZERO };
            let delay = self.rng.time(Duration::ZERO..=longest);
            self.queue.add(arrival + delay, SimEvent::Datagram(datagram.clone()));
        }
    }

    pub(super) fn on_departure(&mut self, id: SocketId, size: usize) {
        if let Ok(udp) = self.udp(id) {
            udp.leaving -= size;
        }
        self.notify(id);
    }

    pub(super) fn on_datagram(&mut self, datagram: Datagram) {
        let Datagram { sender, hosts: (source, host), from, to, ref bytes, sent } = datagram;
        if !self.can_reach(source, host) {
            return;
        }
        self.record_packet(source, sent, host, bytes);
        let receivers =
            self.sockets.bound_to(to.port()).rev().filter(|(_, socket)| socket.accepts(&datagram)).map(|(id, _)| id);
        let receivers: Vec<_> = receivers.take(if is_for_many(to) { usize::MAX } else { 1 }).collect();
        if receivers.is_empty() && !is_for_many(to) {
            self.record(host, format_args!("{to} is closed, so it refuses a datagram from {from}"));
            let (_, arrival) = self.travel(host, source, 0);
            self.queue.add(arrival, SimEvent::Unreachable(sender));
        }
        for id in receivers {
            let Some(Socket { local, holder, role: Role::Udp(udp), .. }) = self.sockets.get_mut(&id) else { continue };
            let has_room = udp.received < udp.receive_buffer || matches!(holder, Holder::Script { .. });
            if has_room {
                let shown = match from {
                    SocketAddr::V4(v4) if local.is_ipv6() => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
                    _ => from,
                };
                udp.received += bytes.len() + OVERHEAD;
                let origin = Origin { from: shown, to: local.ip().is_unspecified().then_some(to.ip()) };
                udp.inbox.push_back((origin, bytes.clone()));
            }
            let outcome = if has_room { "" } else { ", dropped by a full buffer:" };
            self.record_with(host, format_args!("{to} <- {from} UDP{outcome}"), Some(bytes));
            self.notify(id);
        }
    }

    pub(super) fn on_unreachable(&mut self, id: SocketId) {
        if let Ok(udp) = self.udp(id) {
            udp.is_refused = udp.peer.is_some();
        }
        self.notify(id);
    }

    pub fn receive_datagram(&mut self, id: SocketId) -> io::Result<(Origin, Vec<u8>)> {
        let udp = self.udp(id)?;
        udp.check_refusal()?;
        let (origin, bytes) = udp.inbox.pop_front().ok_or(ErrorKind::WouldBlock)?;
        udp.received -= bytes.len() + OVERHEAD;
        Ok((origin, bytes))
    }
}
