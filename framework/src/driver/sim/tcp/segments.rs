//! What the two ends of a simulated connection say to each other.

use super::{Listener, Sending, Stage};
use crate::driver::sim::SocketId;
use crate::driver::sim::event_queue::SimEvent;
use crate::driver::sim::link::Packet;
use crate::driver::sim::socket::{Holder, Role, Socket};
use crate::driver::sim::world::{TESTER, World};
use std::io::ErrorKind;
use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

const LONGEST_SEGMENT: usize = 16 * 1024;
const SYN_RETRY: Duration = Duration::from_secs(1);

pub(in crate::driver::sim) enum Segment {
    Syn { from: SocketAddr, to: SocketAddr, window: usize },
    To(SocketId, Content),
}

pub(in crate::driver::sim) enum Content {
    SynAck { window: usize },
    Data(Vec<u8>),
    Ack { received: usize, freed: usize },
    Fin,
    Keepalive,
    Reset,
}

impl World {
    fn send_segment(&mut self, id: SocketId, segment: Segment) {
        let Some(Socket { host: from, role: Role::Connection(connection), .. }) = self.sockets.get(&id) else { return };
        let from = *from;
        let to = connection.remote_host;
        let earliest = connection.last_arrival;
        let len = if let Segment::To(_, Content::Data(bytes)) = &segment { bytes.len() } else { 0 };
        let (leaves, arrival) = self.travel(from, to, len);
        let delay = self.retransmit_delay(from, to, &segment);
        let mut leaves = leaves + delay;
        let arrival = (arrival + delay).max(earliest);
        if let Ok(connection) = self.connection(id) {
            connection.last_arrival = arrival;
            leaves = leaves.max(connection.last_departure);
            connection.last_departure = leaves;
        }
        self.queue.add(arrival, SimEvent::Arrival(Packet { from, to, sender: id, segment, sent: self.now(), leaves }));
    }

    pub(in crate::driver::sim) fn send_syn(&mut self, id: SocketId) {
        if let Some(Socket { local, role: Role::Connection(connection), .. }) = self.sockets.get(&id) {
            self.send_segment(
                id,
                Segment::Syn { from: *local, to: connection.remote, window: connection.receive_buffer },
            );
        }
    }

    pub(super) fn send_to_peer(&mut self, id: SocketId, content: Content) {
        if let Ok(Stage::Established(peer)) = self.connection(id).map(|connection| connection.stage) {
            self.send_segment(id, Segment::To(peer, content));
        }
    }

    pub(super) fn send_reset(&mut self, id: SocketId) {
        self.send_to_peer(id, Content::Reset);
    }

    /// Sends what the window allows.
    pub(in crate::driver::sim) fn transmit(&mut self, id: SocketId) {
        while let Some(connection) = self.connection(id).ok().filter(|connection| connection.is_established()) {
            let len = connection.output.len().min(connection.window).min(LONGEST_SEGMENT);
            let content = if len > 0 {
                connection.window -= len;
                connection.unacknowledged += len;
                connection.room_deadline = None;
                Content::Data(connection.output.drain(..len).collect())
            } else if connection.output.is_empty() && connection.sending == Sending::Finishing {
                connection.sending = Sending::Finished;
                Content::Fin
            } else {
                break;
            };
            self.send_to_peer(id, content);
        }
        // Stands for the retransmissions and window probes that would find out a peer that is gone.
        if let Ok((Stage::Established(peer), 1..)) = self.connection(id).map(|own| (own.stage, own.unsent()))
            && !self.sockets.contains_key(&peer)
        {
            self.send_to_peer(id, Content::Keepalive);
        }
        self.wait_for_room(id);
        self.forget_if_done(id);
    }

    pub(super) fn wait_for_room(&mut self, id: SocketId) {
        let now = self.now();
        if let Ok(connection) = self.connection(id)
            && connection.is_established()
            && (connection.window, connection.output.is_empty(), connection.room_deadline) == (0, false, None)
            && let Some(deadline) = connection.delivery_timeout.and_then(|timeout| now.checked_add(timeout))
        {
            connection.room_deadline = Some(deadline);
            self.queue.add(deadline, SimEvent::NoRoom(id));
        }
    }

    pub(in crate::driver::sim) fn give_up_on_room(&mut self, id: SocketId) {
        let now = self.now();
        if self.connection(id).is_ok_and(|connection| connection.room_deadline == Some(now)) {
            self.send_reset(id);
            self.break_connection(id, ErrorKind::TimedOut);
        }
    }

    fn forget_if_done(&mut self, id: SocketId) {
        if let Some(Socket { holder: Holder::Closed, role: Role::Connection(connection), .. }) = self.sockets.get(&id)
            && (connection.is_broken()
                || connection.sending == Sending::Finished && connection.has_fin && connection.unsent() == 0)
        {
            self.sockets.remove(&id);
        }
    }

    pub(super) fn free_window(&mut self, id: SocketId, count: usize) {
        let Ok(connection) = self.connection(id) else { return };
        connection.freed += count;
        if count > 0 && 2 * (connection.input.len() + connection.freed) >= connection.receive_buffer {
            let freed = mem::take(&mut connection.freed);
            self.send_to_peer(id, Content::Ack { received: 0, freed });
        }
    }

    /// As something in the middle of the network would: both ends learn of it.
    pub fn reset(&mut self, id: SocketId) {
        if let Some(&Socket { host, local, .. }) = self.sockets.get(&id) {
            self.record(host, format_args!("FAULT: the connection of {local} is reset"));
            self.send_reset(id);
            self.break_connection(id, ErrorKind::ConnectionReset);
        }
    }

    /// Input that has arrived can still be read.
    pub(in crate::driver::sim) fn break_connection(&mut self, id: SocketId, error: ErrorKind) {
        let Some(connection) = self.connection(id).ok().filter(|connection| !connection.is_broken()) else { return };
        connection.error = Some(match error {
            ErrorKind::ConnectionReset if connection.stage == Stage::Connecting => ErrorKind::ConnectionRefused,
            ErrorKind::ConnectionReset if connection.has_fin => ErrorKind::BrokenPipe,
            _ => error,
        });
        connection.stage = Stage::Broken;
        connection.unacknowledged = 0;
        connection.output = [].into();
        self.notify(id);
        self.forget_if_done(id);
    }

    pub(in crate::driver::sim) fn on_segment(&mut self, packet: Packet) {
        match packet.segment {
            Segment::Syn { from, to, window } => self.on_syn(packet, from, to, window),
            Segment::To(id, ref content)
                if self.connection(id).ok().is_none_or(|connection| connection.is_broken()) =>
            {
                if !matches!(content, Content::Reset | Content::Ack { .. }) {
                    self.refuse(&packet, id);
                }
            }
            Segment::To(id, content) => {
                if let Content::Data(bytes) = &content {
                    self.record_packet(packet.from, packet.sent, packet.to, bytes);
                }
                self.on_content(id, packet.sender, content);
            }
        }
    }

    /// Answers with a reset, in the name of a socket that is gone or never was.
    fn refuse(&mut self, packet: &Packet, sender: SocketId) {
        // A reset that overtook the socket's last words would lose them.
        let earliest = self.queue.last_arrival_from(sender).unwrap_or(self.now());
        let (leaves, arrival) = self.travel(packet.to, packet.from, 0);
        let segment = Segment::To(packet.sender, Content::Reset);
        let reset = Packet { from: packet.to, to: packet.from, sender, segment, sent: self.now(), leaves };
        self.queue.add(arrival.max(earliest), SimEvent::Arrival(reset));
    }

    fn on_syn(&mut self, packet: Packet, from: SocketAddr, to: SocketAddr, window: usize) {
        let host = packet.to;
        // A script reaches a server on loopback too, so that a handler needs no other address for its test.
        let is_within_reach = |socket: &Socket| {
            socket.serves(to)
                || packet.from == TESTER && socket.local.port() == to.port() && socket.local.ip().is_loopback()
        };
        let found = self.sockets.bound_to(to.port()).find_map(|(id, socket)| match &socket.role {
            Role::Listener(Listener { backlog, room, options, .. })
                if socket.host == host && is_within_reach(socket) =>
            {
                Some((id, backlog.len() < *room, *options))
            }
            _ => None,
        });
        let refusals = self.faults_between(packet.from, host).refusals;
        match found.filter(|_| !self.hosts[host].refuses && !self.rng.chance(refusals)) {
            None => {
                self.record(host, format_args!("{}{to} refuses {from}", if found.is_some() { "FAULT: " } else { "" }));
                self.refuse(&packet, SocketId::NOBODY);
            }
            Some((_, false, _)) if self.sockets.contains_key(&packet.sender) => {
                self.schedule(SYN_RETRY, SimEvent::Retry(packet))
            }
            Some((_, false, _)) => {}
            Some((listener, true, options)) => {
                let id = self.add_connection(host, to, (packet.from, from), &options);
                if let Ok(connection) = self.connection(id) {
                    connection.stage = Stage::Established(packet.sender);
                    connection.window = window;
                    let window = connection.receive_buffer;
                    self.send_to_peer(id, Content::SynAck { window });
                }
                if let Some(Socket { role: Role::Listener(listener), .. }) = self.sockets.get_mut(&listener) {
                    listener.backlog.push_back(id);
                }
                self.notify(listener);
            }
        }
    }

    fn on_content(&mut self, id: SocketId, sender: SocketId, content: Content) {
        let now = self.elapsed();
        let Some(Socket { host, local, holder, role: Role::Connection(connection), .. }) = self.sockets.get_mut(&id)
        else {
            return;
        };
        let host = *host;
        let local = *local;
        let remote = connection.remote;
        let was_writable = connection.readiness().1;
        connection.heard_at = now;
        match content {
            Content::Keepalive => {}
            Content::SynAck { window } => (connection.stage, connection.window) = (Stage::Established(sender), window),
            Content::Ack { received, freed } => {
                connection.unacknowledged -= received;
                connection.window += freed;
            }
            Content::Data(_) if *holder == Holder::Closed => {
                self.record(host, format_args!("{local} is closed, so it resets {remote}"));
                self.send_reset(id);
                self.break_connection(id, ErrorKind::ConnectionReset);
            }
            Content::Data(bytes) => {
                connection.input.extend(&bytes);
                let freed = mem::take(&mut connection.freed);
                self.record_with(host, format_args!("{local} <- {remote}"), Some(&bytes));
                self.send_to_peer(id, Content::Ack { received: bytes.len(), freed });
                self.notify(id);
            }
            Content::Fin => {
                connection.has_fin = true;
                self.record(host, format_args!("{local} <- {remote} EOF"));
                self.notify(id);
            }
            Content::Reset => {
                self.record(host, format_args!("{local} <- {remote} reset"));
                self.break_connection(id, ErrorKind::ConnectionReset);
            }
        }
        self.transmit(id);
        if !was_writable && self.connection(id).is_ok_and(|connection| connection.readiness().1) {
            self.notify(id);
        }
    }
}
