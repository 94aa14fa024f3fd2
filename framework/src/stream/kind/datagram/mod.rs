//! UDP sockets. Each is a stream whose input and output keep their boundaries, and whose errors end nothing.

mod asked;

use super::Kind;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::table::{Index, Key};
use crate::buffer::Buffer;
use crate::driver::{Origin, Outgoing, Route, SEND_BATCH, UdpCommand};
use crate::stream::Streams;
use crate::stream::conn::{Conn, Stream};
use crate::stream::input::{ReadEvent, Reader};
use crate::stream::memory::Level;
use crate::stream::options::{Settings, Transport, UdpOptions};
use crate::stream::output::Waiting;
use asked::Asked;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

const LONGEST_V4: usize = 65_507;
const LONGEST_V6: usize = 65_527;
/// Datagrams wait for the end of the turn only while they weigh no more than this.
const LONGEST_BATCH: usize = 128 * 1024;

pub(crate) struct Datagram {
    peer: Option<SocketAddr>,
    is_v6: bool,
    /// It stays empty unless the socket is on a wildcard address.
    asked: Asked,
    /// The rest of a batch that was received before a pause, or before the end of the turn's limit.
    undelivered: VecDeque<(Origin, Buffer)>,
}

/// Why a datagram is not sent.
type Refusal = (ErrorKind, String);

fn invalid(problem: impl Into<String>) -> Refusal {
    (ErrorKind::Io(io::ErrorKind::InvalidInput), problem.into())
}

fn cannot_send(to: Option<SocketAddr>, len: usize) -> String {
    format!("cannot send a datagram of {len} bytes{}", to.map_or(String::new(), |to| format!(" to {to}")))
}

impl Datagram {
    pub(super) fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    pub(super) fn has_undelivered(&self) -> bool {
        !self.undelivered.is_empty()
    }

    /// Only Linux lets an IPv6 socket take an IPv4 address as it is.
    fn in_own_family(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V4(v4) if self.is_v6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            _ => address,
        }
    }

    /// Returns the address to give the OS.
    fn check(&self, to: Option<SocketAddr>, len: usize) -> Result<Option<SocketAddr>, Refusal> {
        let (to, destination) = match (to.map(|to| self.in_own_family(to)), self.peer) {
            (None, None) => return Err(invalid("the socket is not connected; use `send_to`")),
            (Some(to), None) => (Some(to), to),
            (Some(to), Some(peer)) if to != peer => return Err(invalid(format!("the socket is connected to {peer}"))),
            // macOS refuses an address on a connected socket, even its peer's.
            (_, Some(peer)) => (None, peer),
        };
        let longest = if destination.ip().to_canonical().is_ipv4() { LONGEST_V4 } else { LONGEST_V6 };
        if len > longest {
            return Err((ErrorKind::FrameTooLong, format!("it is too large: the limit is {longest} bytes")));
        }
        Ok(to)
    }
}

/// The OS keeps what strangers sent before the socket was connected.
fn is_from_peer(peer: Option<SocketAddr>, sender: SocketAddr) -> bool {
    peer.is_none_or(|peer| {
        // To the OS, the unspecified address is this host.
        let ip = peer.ip().to_canonical();
        peer.port() == sender.port() && (ip.is_unspecified() || ip == sender.ip().to_canonical())
    })
}

pub(crate) fn bind(
    streams: &mut Streams,
    owner: Index,
    endpoint: &Endpoint,
    options: &UdpOptions,
) -> Result<Key, Error> {
    let settings = Arc::new(Settings::new(options.stream.clone(), Transport::Udp));
    let driver = streams.driver();
    let bind = |at| driver.bind_udp(streams.next_token(), at, &options.binding, &settings.socket());
    let bound = endpoint.bind_first(&**driver, bind);
    let local = bound.map_err(|error| Error::io(format_args!("cannot bind UDP to {endpoint}"), error))?;
    let kind = Kind::Datagram(Box::new(Datagram {
        peer: None,
        is_v6: local.is_ipv6(),
        asked: Asked::default(),
        undelivered: VecDeque::new(),
    }));
    Ok(streams.insert(owner, Stream::new(settings, kind), |conn| conn.begin()))
}

impl Conn<'_> {
    pub fn control_udp(&mut self, command: UdpCommand) -> Result<(), Error> {
        self.check_open()?;
        // They were checked against the socket as it is now.
        self.send_waiting_datagrams();
        let token = self.token();
        let Kind::Datagram(socket) = &mut self.stream.kind else {
            return Err(Error::invalid(format_args!("{} is not a UDP socket", self.id())));
        };
        let (command, what) = match command {
            UdpCommand::Connect(peer) => {
                (UdpCommand::Connect(socket.in_own_family(peer)), format!("connect to {peer}"))
            }
            UdpCommand::Join(group, _) => (command, format!("join {group}")),
            UdpCommand::Leave(group, _) => (command, format!("leave {group}")),
        };
        let result = self.shared.driver.control_udp(token, command);
        result.map_err(|error| Error::io(format_args!("cannot {what}"), error))?;
        if let UdpCommand::Connect(peer) = command {
            socket.peer = Some(peer);
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn next_datagram(&mut self, reader: &mut Reader) -> Option<ReadEvent> {
        while reader.has_frames_left() && reader.has_bytes_left() && self.stream.reads() {
            let Some(Origin { from, to }) = reader.datagrams.take_next() else {
                self.receive_datagrams(reader)?;
                continue;
            };
            reader.count_frame();
            if self.stream.delivers() && is_from_peer(self.stream.kind.peer(), from) {
                let len = reader.datagrams.latest().len();
                self.note_progress();
                self.shared.bytes_read += len as u64;
                reader.count_bytes(len);
                if let (Some(to), Kind::Datagram(socket)) = (to, &mut self.stream.kind) {
                    socket.asked.note(from, to);
                }
                return Some(ReadEvent::Datagram(from));
            }
        }
        None
    }

    /// Fills the reader's batch. `None` if there is no more to read in this turn.
    fn receive_datagrams(&mut self, reader: &mut Reader) -> Option<()> {
        if let Kind::Datagram(socket) = &mut self.stream.kind
            && let Some((origin, bytes)) = socket.undelivered.pop_front()
        {
            socket.undelivered.shrink_to(2 * socket.undelivered.len().next_power_of_two());
            reader.datagrams.set(origin, bytes.as_slice());
            return Some(());
        }
        if !reader.may_read(self.stream.input) {
            return None;
        }
        let most = reader.frames_left();
        match self.shared.driver.receive(self.token(), &mut reader.datagrams, most) {
            Ok(()) if reader.datagrams.is_drained() => self.stream.input.note_short_read(),
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.stream.input.note_would_block(),
            Err(error) => {
                reader.count_frame();
                self.on_receive_error(error);
            }
        }
        Some(())
    }

    /// Keeps what is left of the reader's batch.
    #[cold]
    pub(in crate::stream) fn save_datagrams(&mut self, reader: &mut Reader) {
        while let Some(origin) = reader.datagrams.take_next()
            && let Kind::Datagram(socket) = &mut self.stream.kind
        {
            socket.undelivered.push_back((origin, Buffer::copy_of(reader.datagrams.latest(), &self.shared.pool)));
        }
    }

    fn on_receive_error(&mut self, error: io::Error) {
        match self.stream.kind.peer() {
            Some(peer) => self.report_error(Error::io(format_args!("a datagram did not reach {peer}"), error)),
            // Only Windows tells a socket with no peer of a closed port, and it does not say whose.
            None if error.kind() == io::ErrorKind::ConnectionRefused => {}
            None => self.report_error(Error::io("cannot receive a datagram", error)),
        }
    }

    /// The address of this socket that `peer` last sent a datagram to.
    pub fn local_addr_for(&self, peer: SocketAddr) -> Option<SocketAddr> {
        let Kind::Datagram(socket) = &self.stream.kind else { return None };
        let local = self.shared.driver.local_addr(self.token()).ok()?;
        if !local.ip().to_canonical().is_unspecified() {
            return Some(local);
        }
        Some((socket.asked.by(socket.in_own_family(peer))?, local.port()).into())
    }

    #[inline(never)]
    pub fn send_datagram(&mut self, route: Route, data: &[u8]) {
        // Its peer may have moved since `route` was learnt.
        if matches!(self.stream.kind, Kind::Session(_)) {
            return self.send_to_session(data);
        }
        if !self.stream.output.takes_writes() {
            return;
        }
        if let Some((from, to)) = route.from.zip(route.to)
            && from.is_ipv4() != to.ip().to_canonical().is_ipv4()
        {
            let problem = format_args!("{}: {from} is of the other family", cannot_send(route.to, data.len()));
            return self.report_error(Error::invalid(problem));
        }
        let Some(to) = self.route(route.to, data.len()) else { return };
        let from = match (&self.stream.kind, to) {
            (Kind::Datagram(socket), Some(to)) => route.from.or_else(|| socket.asked.source_for(to)),
            _ => None,
        };
        let datagram = Waiting::Datagram(Route { to, from, ..route }, Buffer::copy_of(data, &self.shared.pool));
        let queue = self.queue();
        queue.push_waiting(datagram);
        let is_batch_full = queue.waiting_len() >= SEND_BATCH || queue.total() > LONGEST_BATCH;
        self.schedule_flush();
        // Datagrams that wait only for the end of the turn are no backlog.
        if is_batch_full || !self.stream.output.is_writable() {
            self.send_waiting_datagrams();
            self.apply_backpressure(data.len());
        }
    }

    /// The queue's limit. At that of the memory budget, it has room for only one batch.
    #[inline]
    fn datagram_limit(&self) -> usize {
        let limit = self.options().queue_limit;
        if self.shared.memory.level() == Level::Full { limit.min(LONGEST_BATCH) } else { limit }
    }

    /// The address to give the OS, or `None` if the datagram is refused.
    #[inline(always)]
    fn route(&mut self, to: Option<SocketAddr>, len: usize) -> Option<Option<SocketAddr>> {
        let is_usual = match (&self.stream.kind, to) {
            (Kind::Datagram(socket), Some(to)) => socket.peer.is_none() && to.is_ipv6() == socket.is_v6,
            (Kind::Datagram(socket), None) => socket.peer.is_some(),
            _ => false,
        };
        if is_usual && len <= LONGEST_V4 && self.stream.queued() <= self.datagram_limit() {
            return Some(to);
        }
        self.route_unusual(to, len)
    }

    #[inline(never)]
    fn route_unusual(&mut self, to: Option<SocketAddr>, len: usize) -> Option<Option<SocketAddr>> {
        if let Ok(to) = self.check_datagram(to, len) {
            return Some(to);
        }
        // That may make room, and it keeps errors in the order of the calls.
        self.send_waiting_datagrams();
        match self.check_datagram(to, len) {
            Ok(to) => Some(to),
            Err((kind, problem)) => {
                self.report_error(Error::new(kind, format_args!("{}: {problem}", cannot_send(to, len))));
                None
            }
        }
    }

    fn check_datagram(&self, to: Option<SocketAddr>, len: usize) -> Result<Option<SocketAddr>, Refusal> {
        let Kind::Datagram(socket) = &self.stream.kind else { return Err(invalid("the stream is not a UDP socket")) };
        let to = socket.check(to, len)?;
        let limit = self.datagram_limit();
        if self.stream.queued() > limit {
            return Err((ErrorKind::Overflow, format!("the queue's limit is {limit} bytes")));
        }
        Ok(to)
    }

    /// Sends until the queue is empty, the socket is full or the turn's limit is reached.
    pub(in crate::stream) fn send_waiting_datagrams(&mut self) {
        let mut room = self.shared.write_limit;
        let mut was_refused = false;
        while room > 0 && self.stream.output.is_writable() {
            let Some(result) = self.offer_datagrams(room) else { break };
            let count = match result {
                Ok(count) => count,
                Err(error) if self.waits_for_room(&error) => return,
                // That error is about an earlier datagram, and this one has not been sent.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && !was_refused => {
                    was_refused = true;
                    self.on_receive_error(error.kind().into());
                    continue;
                }
                Err(_) if self.leave_source_to_os() => continue,
                Err(error) => {
                    if let Some(lost @ Waiting::Datagram(route, _)) = &self.queue().pop_waiting() {
                        room = room.saturating_sub(lost.weight());
                        self.report_error(Error::io(cannot_send(route.to, lost.len()), error));
                    }
                    0
                }
            };
            was_refused = false;
            for _ in 0..count {
                let Some(sent) = self.queue().pop_waiting() else { break };
                room = room.saturating_sub(sent.weight());
                self.note_sent(sent.len());
            }
        }
    }

    /// The address that was asked may be a network's broadcast address, or one that the machine no longer has.
    /// Returns whether the first datagram was to be sent from it.
    fn leave_source_to_os(&mut self) -> bool {
        let first = self.stream.output.queue_mut().and_then(|queue| queue.first_waiting_mut());
        let Some(Waiting::Datagram(route, _)) = first else { return false };
        !route.is_from_chosen && route.from.take().is_some()
    }

    /// Offers the OS the first datagrams, up to a weight of about `room`. `None` if there is none.
    fn offer_datagrams(&self, mut room: usize) -> Option<io::Result<usize>> {
        let mut batch = SmallVec::<[Outgoing<'_>; SEND_BATCH]>::new();
        for waiting in self.stream.output.queue()?.waiting().take(SEND_BATCH) {
            match waiting {
                Waiting::Datagram(route, bytes) if room > 0 => {
                    batch.push(Outgoing { route: *route, bytes: bytes.as_slice() })
                }
                _ => break,
            }
            room = room.saturating_sub(waiting.weight());
        }
        (!batch.is_empty()).then(|| self.shared.driver.send(self.token(), &batch))
    }
}
