//! TCP as a program on Linux sees it: finite buffers, a window, half-close, and a reset that is reported once.
//!
//! This file has the state and the program's calls. `tcp/segments.rs` has what goes over the wire.

mod keepalive;
mod segments;

pub(super) use segments::{Content, Segment};

use super::socket::{Holder, Role};
use super::world::{TESTER, World};
use super::{HostIndex, SocketId};
use crate::driver::{Binding, CloseMode, Keepalive, Readable, SocketOptions};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

const LONGEST_BACKLOG: u32 = 4096;

pub(super) struct Listener {
    pub backlog: VecDeque<SocketId>,
    pub v6_only: bool,
    room: usize,
    options: SocketOptions,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Connecting,
    /// With the socket at the other end, which may have gone.
    Established(SocketId),
    Broken,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sending {
    Open,
    /// The FIN waits for the output to leave.
    Finishing,
    Finished,
}

pub(super) struct Connection {
    stage: Stage,
    remote: SocketAddr,
    remote_host: HostIndex,
    /// The first call to meet it takes it.
    pub error: Option<ErrorKind>,
    keepalive: Option<Keepalive>,
    /// How many probes have had no answer. `None` while there is no reason to send any.
    lost_probes: Option<u32>,
    /// When the last segment arrived.
    heard_at: Duration,
    pub delivery_timeout: Option<Duration>,

    output: VecDeque<u8>,
    unacknowledged: usize,
    send_buffer: usize,
    /// How much more the other end has room for.
    window: usize,
    /// When the delivery timeout ends it, if the other end goes on having no room.
    room_deadline: Option<Instant>,
    sending: Sending,
    /// Of the latest segment that it sent, which the next must not overtake.
    last_arrival: Instant,
    last_departure: Instant,

    input: VecDeque<u8>,
    receive_buffer: usize,
    /// Room that reads have made, and the other end has not been told of.
    freed: usize,
    pub has_fin: bool,
    /// What a scripted peer has read.
    pub transcript: Vec<u8>,
}

impl Connection {
    pub fn is_established(&self) -> bool {
        matches!(self.stage, Stage::Established(_))
    }

    pub fn is_connecting_to(&self, host: HostIndex) -> bool {
        self.stage == Stage::Connecting && self.remote_host == host
    }

    pub fn is_broken(&self) -> bool {
        self.stage == Stage::Broken
    }

    pub fn unsent(&self) -> usize {
        self.output.len() + self.unacknowledged
    }

    pub fn has_input(&self) -> bool {
        !self.input.is_empty() || self.has_fin || self.is_broken() && self.error.is_none()
    }

    pub fn unread(&self) -> usize {
        self.input.len()
    }

    pub fn has_read_all(&self) -> bool {
        self.input.is_empty()
    }

    pub fn readiness(&self) -> (Readable, bool) {
        let readable = match self.input.is_empty() {
            _ if self.has_fin => Readable::UntilBlocked,
            false => Readable::UntilShort,
            true => Readable::No,
        };
        (readable, self.is_established() && self.unsent() < self.send_buffer)
    }

    fn take_error(&mut self, otherwise: ErrorKind) -> io::Error {
        self.error.take().unwrap_or(otherwise).into()
    }
}

impl World {
    pub(super) fn connection(&mut self, id: SocketId) -> io::Result<&mut Connection> {
        match self.sockets.get_mut(&id).map(|socket| &mut socket.role) {
            Some(Role::Connection(connection)) => Ok(connection),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }

    pub(super) fn listen(
        &mut self,
        host: HostIndex,
        address: SocketAddr,
        Binding { backlog, v6_only }: Binding,
        options: &SocketOptions,
    ) -> io::Result<SocketId> {
        let local = self.claim(host, address, |role| matches!(role, Role::Listener(_)))?;
        self.record(host, format_args!("listens on {local}"));
        let room = backlog.min(LONGEST_BACKLOG) as usize + 1;
        let listener = Listener { backlog: VecDeque::new(), v6_only, room, options: *options };
        Ok(self.add_socket(host, local, Role::Listener(listener)))
    }

    pub(super) fn accept(&mut self, listener: SocketId) -> io::Result<(SocketId, SocketAddr)> {
        let id = match self.sockets.get_mut(&listener).map(|socket| &mut socket.role) {
            Some(Role::Listener(listener)) => listener.backlog.pop_front().ok_or(ErrorKind::WouldBlock)?,
            _ => return Err(ErrorKind::InvalidInput.into()),
        };
        Ok((id, self.connection(id)?.remote))
    }

    pub(super) fn connect(
        &mut self,
        host: HostIndex,
        to: SocketAddr,
        from: Option<SocketAddr>,
        options: &SocketOptions,
    ) -> io::Result<SocketId> {
        let remote_host = self.host_at(host, to.ip()).ok_or(ErrorKind::HostUnreachable)?;
        // A script may claim any address, to stand for a client far away.
        if let Some(from) = from.filter(|_| host != TESTER) {
            self.check_route(host, from.ip(), to.ip())?;
        }
        let ip = from.map(|from| from.ip()).filter(|ip| !ip.is_unspecified()).unwrap_or(self.source_ip(host, to.ip()));
        let local =
            self.claim(host, (ip, from.map_or(0, |from| from.port())).into(), |role| !matches!(role, Role::Udp(_)))?;
        self.record(host, format_args!("{local} connects to {to}"));
        let id = self.add_connection(host, local, (remote_host, to), options);
        self.send_syn(id);
        Ok(id)
    }

    fn add_connection(
        &mut self,
        host: HostIndex,
        local: SocketAddr,
        (remote_host, remote): (HostIndex, SocketAddr),
        options: &SocketOptions,
    ) -> SocketId {
        let mut buffer =
            |size: Option<usize>| size.unwrap_or_else(|| self.rng.size(self.faults.buffers.clone())).max(1);
        let connection = Connection {
            send_buffer: buffer(options.send_buffer),
            receive_buffer: buffer(options.receive_buffer),
            stage: Stage::Connecting,
            remote,
            remote_host,
            error: None,
            keepalive: None,
            lost_probes: None,
            heard_at: Duration::ZERO,
            delivery_timeout: None,
            output: VecDeque::new(),
            unacknowledged: 0,
            window: 0,
            room_deadline: None,
            sending: Sending::Open,
            last_arrival: self.now(),
            last_departure: self.now(),
            input: VecDeque::new(),
            freed: 0,
            has_fin: false,
            transcript: Vec::new(),
        };
        let id = self.add_socket(host, local, Role::Connection(connection));
        let _ = self.configure(id, options);
        id
    }

    /// The window was agreed when it connected, so the receive buffer stays as it is.
    pub(super) fn configure(&mut self, id: SocketId, options: &SocketOptions) -> io::Result<()> {
        let connection = self.connection(id)?;
        connection.send_buffer = options.send_buffer.unwrap_or(connection.send_buffer).max(1);
        let timeout = options.delivery_timeout.filter(|&timeout| timeout != Duration::MAX);
        if mem::replace(&mut connection.delivery_timeout, timeout) != timeout {
            connection.room_deadline = None;
        }
        let keepalive = options.keepalive.map_or(connection.keepalive, Keepalive::after);
        if mem::replace(&mut connection.keepalive, keepalive) != keepalive {
            self.restart_probes(id);
        }
        self.wait_for_room(id);
        self.notify(id);
        Ok(())
    }

    pub(super) fn is_connected(&mut self, id: SocketId) -> io::Result<bool> {
        let connection = self.connection(id)?;
        if !connection.input.is_empty() {
            Ok(true)
        } else if connection.is_broken() {
            Err(connection.take_error(ErrorKind::BrokenPipe))
        } else {
            Ok(connection.is_established())
        }
    }

    pub(super) fn read(&mut self, id: SocketId, buffer: &mut [u8]) -> io::Result<usize> {
        let connection = self.connection(id)?;
        let available = connection.input.len().min(buffer.len());
        match available {
            0 if connection.has_input() => return Ok(0),
            0 => return Err(connection.take_error(ErrorKind::WouldBlock)),
            _ => {}
        }
        let count = if self.rng.chance(self.faults.split_reads) { self.rng.size(1..=available) } else { available };
        self.connection(id)?.input.read_exact(&mut buffer[..count])?;
        self.free_window(id, count);
        // As if the rest arrived just after the read.
        if count < available {
            self.notify(id);
        }
        Ok(count)
    }

    pub(super) fn read_for_script(&mut self, id: SocketId) {
        if let Ok(connection) = self.connection(id) {
            let count = connection.input.len();
            connection.transcript.extend(connection.input.drain(..));
            self.free_window(id, count);
        }
    }

    pub(super) fn write(&mut self, id: SocketId, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let connection = self.connection(id)?;
        if connection.is_broken() || connection.sending != Sending::Open {
            return Err(connection.take_error(ErrorKind::BrokenPipe));
        }
        if !connection.readiness().1 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let fits =
            slices.iter().map(|slice| slice.len()).sum::<usize>().min(connection.send_buffer - connection.unsent());
        let count = if self.rng.chance(self.faults.short_writes) { self.rng.size(1..=fits).min(fits) } else { fits };
        let output = &mut self.connection(id)?.output;
        let mut left = count;
        for slice in slices {
            let part = &slice[..slice.len().min(left)];
            output.extend(part);
            left -= part.len();
        }
        self.transmit(id);
        Ok(count)
    }

    /// A scripted peer's send buffer has no limit.
    pub fn write_for_script(&mut self, id: SocketId, data: &[u8]) {
        if let Some(connection) = self.connection(id).ok().filter(|c| !c.is_broken() && c.sending == Sending::Open) {
            connection.output.extend(data);
            self.transmit(id);
        }
    }

    pub(super) fn shutdown_write(&mut self, id: SocketId) -> io::Result<()> {
        let connection = self.connection(id)?;
        if connection.is_broken() {
            return Err(connection.take_error(ErrorKind::NotConnected));
        }
        self.finish_sending(id);
        Ok(())
    }

    pub fn finish_sending(&mut self, id: SocketId) {
        if let Ok(connection) = self.connection(id) {
            connection.sending = connection.sending.max(Sending::Finishing);
        }
        self.transmit(id);
    }

    pub(super) fn close_connection(&mut self, id: SocketId, mode: CloseMode) {
        // A script stands for a blocking client, which would have finished connecting before it went on.
        let is_script = self.sockets.get(&id).is_some_and(|socket| matches!(socket.holder, Holder::Script { .. }));
        let Ok(connection) = self.connection(id) else { return };
        let is_open = connection.is_established() || is_script && !connection.is_broken();
        if is_open && mode == CloseMode::Fin && connection.input.is_empty() {
            self.sockets.set_holder(id, Holder::Closed);
            return self.finish_sending(id);
        }
        self.send_reset(id);
        self.sockets.remove(&id);
    }
}
