//! UDP sockets. Each is a stream whose input and output keep their boundaries, and whose errors end nothing.

use super::asked::Asked;
use crate::base::error::{Error, ErrorKind, Result};
use crate::buffer::{Buffer, Pool};
use crate::driver::{Origin, Outgoing, Received, Route, SEND_BATCH, SharedDriver, Token, UdpCommand};
use crate::stream::state::State;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

const LONGEST_V4: usize = 65_507;
const LONGEST_V6: usize = 65_527;
/// What a queued datagram counts as beyond its bytes, so that a flood of empty ones is bounded too.
const OVERHEAD: usize = 64;
const INVALID: ErrorKind = ErrorKind::Io(io::ErrorKind::InvalidInput);

#[derive(Default)]
pub(crate) struct UdpSocket {
    peer: Option<SocketAddr>,
    is_v6: bool,
    /// It stays empty unless the socket is on a wildcard address.
    asked: Asked,
    /// The rest of a batch that was received before a pause, or before the end of the turn's limit.
    undelivered: VecDeque<(Origin, Buffer)>,
    unsent: VecDeque<(Route, Buffer)>,
    unsent_weight: usize,
    /// The latest send only reported that an earlier datagram was refused.
    was_refused: bool,
}

/// The result of one system call.
pub(crate) enum Sent {
    Bytes(usize),
    /// The socket is to be tried again at once.
    Failed(Option<Error>),
    Later(io::Error),
}

fn cannot_send(to: Option<SocketAddr>, len: usize) -> String {
    format!("cannot send a datagram of {len} bytes{}", to.map_or(String::new(), |to| format!(" to {to}")))
}

impl UdpSocket {
    /// Datagrams wait for the end of the turn only while they weigh no more than this.
    pub const LONGEST_BATCH: usize = 128 * 1024;

    pub fn new(local: SocketAddr, peer: Option<SocketAddr>) -> Box<Self> {
        Box::new(Self { peer, is_v6: local.is_ipv6(), ..Self::default() })
    }

    pub(super) fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Only Linux lets an IPv6 socket take an IPv4 address as it is.
    fn in_own_family(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V4(v4) if self.is_v6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            _ => address,
        }
    }

    pub fn control(&mut self, driver: &SharedDriver, token: Token, command: UdpCommand) -> Result<(), Error> {
        let (command, what) = match command {
            UdpCommand::Connect(peer) => (UdpCommand::Connect(self.in_own_family(peer)), format!("connect to {peer}")),
            UdpCommand::Join(group, _) => (command, format!("join {group}")),
            UdpCommand::Leave(group, _) => (command, format!("leave {group}")),
        };
        driver.control_udp(token, command).map_err(|error| Error::io(format_args!("cannot {what}"), error))?;
        if let UdpCommand::Connect(peer) = command {
            self.peer = Some(peer);
        }
        Ok(())
    }

    /// The address of this socket that `peer` last sent a datagram to.
    pub fn local_addr_for(&self, driver: &SharedDriver, token: Token, peer: SocketAddr) -> Option<SocketAddr> {
        let local = driver.local_addr(token).ok()?;
        if !local.ip().to_canonical().is_unspecified() {
            return Some(local);
        }
        Some((self.asked.by(self.in_own_family(peer))?, local.port()).into())
    }
}

/// Input.
impl UdpSocket {
    pub(super) fn has_undelivered(&self) -> bool {
        !self.undelivered.is_empty()
    }

    pub(super) fn receive(
        &mut self,
        driver: &SharedDriver,
        token: Token,
        into: &mut Received,
        most: usize,
        state: &mut State,
    ) -> io::Result<bool> {
        if let Some((origin, bytes)) = self.undelivered.pop_front() {
            self.undelivered.shrink_to(2 * self.undelivered.len().next_power_of_two());
            into.set(origin, bytes.as_slice());
            return Ok(true);
        }
        if !state.is_readable() {
            return Ok(false);
        }
        match driver.receive(token, into, most) {
            Ok(()) if into.is_drained() => state.note_short_read(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => state.note_would_block(),
            result => result?,
        }
        Ok(true)
    }

    /// Whether to deliver a datagram. The OS keeps what strangers sent before the socket was connected.
    pub fn admits(&mut self, Origin { from, to }: Origin) -> bool {
        let is_from_peer = self.peer.is_none_or(|peer| {
            // To the OS, the unspecified address is this host.
            let ip = peer.ip().to_canonical();
            peer.port() == from.port() && (ip.is_unspecified() || ip == from.ip().to_canonical())
        });
        if let Some(to) = to.filter(|_| is_from_peer) {
            self.asked.note(from, to);
        }
        is_from_peer
    }

    /// Keeps what is left of a batch.
    pub fn save(&mut self, received: &mut Received, pool: &Pool) {
        while let Some(origin) = received.take_next() {
            self.undelivered.push_back((origin, Buffer::copy_of(received.latest(), pool)));
        }
    }

    /// What to tell the owner of a failed receive.
    pub fn explain(&self, error: io::Error) -> Option<Error> {
        match self.peer {
            Some(peer) => Some(Error::io(format_args!("a datagram did not reach {peer}"), error)),
            // Only Windows tells a socket with no peer of a closed port, and it does not say whose.
            None if error.kind() == io::ErrorKind::ConnectionRefused => None,
            None => Some(Error::io("cannot receive a datagram", error)),
        }
    }
}

/// Output.
impl UdpSocket {
    pub fn queued(&self) -> usize {
        self.unsent_weight
    }

    pub fn would_fill_batch(&self, len: usize) -> bool {
        self.unsent.len() + 1 >= SEND_BATCH || self.unsent_weight + len + OVERHEAD > Self::LONGEST_BATCH
    }

    #[cold]
    pub fn refusal(route: Route, len: usize, kind: ErrorKind, problem: std::fmt::Arguments<'_>) -> Error {
        Error::new(kind, format_args!("{}: {problem}", cannot_send(route.to, len)))
    }

    pub fn check_families(route: Route, len: usize) -> Result<(), Error> {
        match route.from.zip(route.to) {
            Some((from, to)) if from.is_ipv4() != to.ip().to_canonical().is_ipv4() => {
                Err(Self::refusal(route, len, INVALID, format_args!("{from} is of the other family")))
            }
            _ => Ok(()),
        }
    }

    /// Queues a datagram, unless more than `limit` is queued.
    pub fn push(&mut self, route: Route, data: &[u8], limit: usize, pool: &Pool) -> Result<(), Error> {
        let refuse = |kind, problem: std::fmt::Arguments<'_>| Err(Self::refusal(route, data.len(), kind, problem));
        let (to, destination) = match (route.to.map(|to| self.in_own_family(to)), self.peer) {
            (None, None) => return refuse(INVALID, format_args!("the socket is not connected; use `send_to`")),
            (Some(to), None) => (Some(to), to),
            (Some(to), Some(peer)) if to != peer => {
                return refuse(INVALID, format_args!("the socket is connected to {peer}"));
            }
            // macOS refuses an address on a connected socket, even its peer's.
            (_, Some(peer)) => (None, peer),
        };
        let is_v4 = destination.ip().to_canonical().is_ipv4();
        let longest = if is_v4 { LONGEST_V4 } else { LONGEST_V6 };
        if data.len() > longest {
            return refuse(ErrorKind::FrameTooLong, format_args!("it is too large: the limit is {longest} bytes"));
        }
        if self.unsent_weight > limit {
            return refuse(ErrorKind::Overflow, format_args!("the queue's limit is {limit} bytes"));
        }
        let from = to.and_then(|to| route.from.or_else(|| self.asked.source_for(to)));
        self.unsent.push_back((Route { to, from, ..route }, Buffer::copy_of(data, pool)));
        self.unsent_weight += data.len() + OVERHEAD;
        Ok(())
    }

    /// Returns its length.
    fn pop(&mut self) -> usize {
        let len = self.unsent.pop_front().map_or(0, |(_, bytes)| bytes.len());
        self.unsent_weight -= len + OVERHEAD;
        len
    }

    /// Returns how many bytes that lost.
    pub fn discard(&mut self) -> usize {
        (0..self.unsent.len()).map(|_| self.pop()).sum()
    }

    /// Offers the OS the first datagrams, up to a weight of about `room`. There must be one.
    pub fn send(&mut self, driver: &SharedDriver, token: Token, mut room: usize) -> Sent {
        let mut batch = SmallVec::<[Outgoing<'_>; SEND_BATCH]>::new();
        for (route, bytes) in self.unsent.iter().take(SEND_BATCH) {
            batch.push(Outgoing { route: *route, bytes: bytes.as_slice() });
            room = room.saturating_sub(bytes.len() + OVERHEAD);
            if room == 0 {
                break;
            }
        }
        let result = driver.send(token, &batch);
        drop(batch);
        let was_refused = std::mem::take(&mut self.was_refused);
        let route = &mut self.unsent[0].0;
        match result {
            Ok(count) => {
                let bytes = (0..count).map(|_| self.pop()).sum();
                self.unsent.shrink_to(2 * self.unsent.len().next_power_of_two().max(SEND_BATCH));
                Sent::Bytes(bytes)
            }
            Err(error) if super::is_passing(&error) => Sent::Later(error),
            // That error is about an earlier datagram, and this one has not been sent.
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && !was_refused => {
                self.was_refused = true;
                Sent::Failed(self.explain(error.kind().into()))
            }
            // The address that was asked may be a network's broadcast address, or one that the machine no longer has.
            Err(_) if !route.is_from_chosen && route.from.take().is_some() => Sent::Failed(None),
            Err(error) => {
                let to = route.to;
                Sent::Failed(Some(Error::io(cannot_send(to, self.pop()), error)))
            }
        }
    }
}
