//! Packets on their way in, and what they mean for the loop's streams.

use super::Quic;
use super::connection::{Connection, Handshake, Role, Stage};
use super::info::Loss;
use super::report::{self, Change};
use super::stream::{FAILURE, Stream};
use crate::base::error::{Error, ErrorKind, catch};
use crate::base::id::ListenerId;
use crate::base::table::{Index, Key};
use crate::driver::Origin;
use crate::source::listener::Listeners;
use crate::source::quic::seam::Directions;
use crate::stream::Session;
use crate::stream::Streams;
use bytes::BytesMut;
use quinn_proto::{ConnectionEvent, DatagramEvent, Dir, Event, StreamEvent};
use std::io;
use std::rc::Rc;
use std::time::Instant;

/// What a handler is to be told of.
pub(crate) enum Arrival {
    Connection(Key),
    /// With the listener, at a server.
    Stream(Key, Option<ListenerId>),
}

impl Quic {
    /// In a short turn, each endpoint gets one batch.
    pub fn begin_receiving(&mut self, is_short: bool) {
        self.batches_left = if is_short { self.readable.len() } else { usize::MAX };
    }

    /// Takes one packet. False if there is none.
    pub fn receive_one(&mut self, streams: &mut Streams, listeners: &Listeners) -> bool {
        let Some(Origin { from, to }) = self.received.take_next() else { return self.receive_batch() };
        let Some((key, now)) = self.batch else { return true };
        let Some(endpoint) = self.endpoints.get_mut(key) else { return true };
        let packet = BytesMut::from(self.received.latest());
        let len = packet.len();
        let mut buffer = Vec::new();
        match endpoint.protocol.handle(now, from, to, None, packet, &mut buffer) {
            None => {}
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                let connection = endpoint.connections.get(&handle).and_then(|&key| self.connections.get(key));
                if let Some(connection) = connection.cloned() {
                    connection.keepalive.restart(now);
                    connection.on_packet(event, len);
                    self.report_events(&connection, streams);
                }
            }
            Some(DatagramEvent::NewConnection(client)) => {
                if let Some(connection) = self.on_client(key, client, now, listeners) {
                    self.report_events(&connection, streams);
                }
                self.note_unsent(key);
            }
            Some(DatagramEvent::Response(transmit)) => {
                endpoint.answer(Some(transmit), buffer);
                self.note_unsent(key);
            }
        }
        true
    }

    /// Endpoints take turns. False if there is no more for this turn.
    fn receive_batch(&mut self) -> bool {
        if self.batches_left == 0 {
            return false;
        }
        self.batches_left -= 1;
        let Some(key) = self.readable.pop_front() else { return false };
        let Some(endpoint) = self.endpoints.get_mut(key) else { return true };
        endpoint.is_readable = match self.driver.receive(endpoint.socket.token, &mut self.received, endpoint.batch_size)
        {
            Ok(()) => !self.received.is_drained(),
            Err(error) => {
                self.received.clear();
                // Windows tells of a closed port so. Packets may wait behind that.
                matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::Interrupted)
            }
        };
        endpoint.note_batch(self.received.len());
        if endpoint.is_readable {
            self.readable.push_back(key);
        }
        self.batch = Some((key, self.driver.now()));
        true
    }

    /// Passes on what quinn has to say.
    pub(super) fn report_events(&mut self, connection: &Rc<Connection>, streams: &mut Streams) {
        while let Some(event) = connection.with_protocol(quinn_proto::Connection::poll).flatten() {
            match event {
                Event::Connected => {
                    connection.handshake.set(Handshake::Finished);
                    if let Some(interval) = connection.settings.keepalive {
                        connection.with_protocol(|protocol| connection.keepalive.start(interval, protocol));
                    }
                    if let Role::Client(dialer) = &mut *connection.role.borrow_mut() {
                        *dialer = None;
                    }
                    connection.open_waiting_streams(streams);
                    self.note_arrival(connection);
                }
                Event::Stream(StreamEvent::Opened { .. }) => self.note_arrival(connection),
                Event::Stream(StreamEvent::Available { .. }) => connection.open_waiting_streams(streams),
                Event::Stream(StreamEvent::Readable { id }) => {
                    if let Some(stream) = connection.stream_with(id) {
                        stream.note_readable();
                        Change::READABLE.apply(streams, stream.key);
                    }
                }
                Event::Stream(StreamEvent::Writable { id }) => {
                    if let Some(stream) = connection.stream_with(id) {
                        stream.had_credit.set(true);
                        Change::WRITABLE.apply(streams, stream.key);
                    }
                }
                Event::Stream(StreamEvent::Stopped { id, error_code }) => match connection.stream_with(id) {
                    Some(stream) => {
                        stream.on_stopped(error_code);
                        Change::BOTH.apply(streams, stream.key);
                    }
                    None if !connection.is_unaccepted(id) => connection.give_up_output(id, error_code),
                    None => {}
                },
                Event::DatagramReceived => connection.note_datagrams(streams),
                Event::ConnectionLost { reason } => connection.lose(Loss::of(reason)),
                Event::HandshakeDataReady | Event::DatagramsUnblocked | Event::Stream(StreamEvent::Finished { .. }) => {
                }
            }
        }
    }

    pub(super) fn note_arrival(&mut self, connection: &Connection) {
        if connection.handshake.get() > Handshake::UnderWay && !connection.has_arrivals.replace(true) {
            self.arrivals.push_back(connection.key);
        }
    }

    /// Makes the next new connection or stream one of the loop's streams. Until then quinn holds it.
    pub fn next_arrival(&mut self, streams: &mut Streams, listeners: &mut Listeners) -> Option<Arrival> {
        loop {
            if let Some(connection) = self.connections.get(*self.arrivals.front()?) {
                // Its new owner gets `on_adopt` before any of its streams.
                if connection
                    .stream
                    .get()
                    .and_then(|key| streams.get(key))
                    .is_some_and(|stream| stream.is_being_adopted())
                {
                    return None;
                }
                let announced = connection.announce(streams, listeners);
                if let Some(arrival) = announced.or_else(|| connection.accept_stream(streams)) {
                    return Some(arrival);
                }
                connection.has_arrivals.set(false);
                connection.schedule();
            }
            self.arrivals.pop_front();
        }
    }
}

impl Connection {
    fn on_packet(&self, event: ConnectionEvent, len: usize) {
        self.memory.note_peak();
        self.with_dialer(|dialer| dialer.next_attempt = None);
        self.guard(|protocol| {
            let before = protocol.stats().frame_rx;
            protocol.handle_event(event);
            let after = protocol.stats().frame_rx;
            let datagrams = after.datagram - before.datagram;
            let frames = after.stream - before.stream + datagrams;
            self.memory.add_datagrams(datagrams);
            // A closing connection drops its input, and that must not look like progress.
            if frames > 0 && self.stage.get() == Stage::Open {
                self.memory.note_packet(len, frames as usize, self.settings.window);
            }
            self.note_peer(protocol.remote_address());
        });
        self.schedule();
    }

    pub fn on_timer(&self, now: Instant) {
        self.guard(|protocol| protocol.handle_timeout(now));
        if self.keepalive.next_ping().is_some_and(|due| due <= now) {
            self.keepalive.restart(now);
            self.with_protocol(quinn_proto::Connection::ping);
        }
        self.schedule();
    }

    /// A panic, as in the user's check of a certificate, costs this connection.
    pub fn guard<T>(&self, operation: impl FnOnce(&mut quinn_proto::Connection) -> T) -> Option<T> {
        catch(|| self.with_protocol(operation)).unwrap_or_else(|panic| {
            self.drop_protocol();
            self.lose(Loss::Failed(ErrorKind::Panic, Error::panic("it", panic).to_string()));
            None
        })
    }

    fn stream_with(&self, id: quinn_proto::StreamId) -> Option<Rc<Stream>> {
        self.streams.borrow().open.get(&id).cloned()
    }

    fn note_datagrams(&self, streams: &mut Streams) {
        if let Some(key) = self.stream.get() {
            Change::READABLE.apply(streams, key);
        }
    }

    /// `None` if its owner knows of it, or no longer wants to.
    fn announce(self: &Rc<Self>, streams: &mut Streams, listeners: &mut Listeners) -> Option<Arrival> {
        if self.handshake.replace(Handshake::Announced) == Handshake::Announced || self.has_ended() {
            return None;
        }
        let mut role = self.role.borrow_mut();
        if let Role::Server { listener, admission } = &mut *role {
            let owner = listeners.owner(listener.0);
            if let Some(admission) = admission {
                admission.handshake = None;
            }
            drop(role);
            let Some(owner) = owner else {
                self.close(false);
                return None;
            };
            listeners.accepts += 1;
            self.open_as_stream(streams, owner);
        } else {
            drop(role);
        }
        self.note_datagrams(streams);
        let key = self.stream.get()?;
        streams.get(key)?.is_open().then_some(Arrival::Connection(key))
    }

    fn is_unaccepted(&self, id: quinn_proto::StreamId) -> bool {
        self.is_peers(id) && id.index() >= self.streams.borrow().accepted[id.dir() as usize]
    }

    /// Whether a stream has ended that may have kept another waiting.
    pub fn has_room_again(&self) -> bool {
        let lists = self.streams.borrow();
        (0..2).any(|dir| lists.is_at_limit[dir] && lists.peers_open[dir] < self.settings.stream_limit)
    }

    fn next_of_peer(&self, limit: u32) -> Option<quinn_proto::StreamId> {
        let mut lists = self.streams.borrow_mut();
        [Dir::Bi, Dir::Uni].into_iter().find_map(|dir| {
            lists.is_at_limit[dir as usize] = lists.peers_open[dir as usize] >= limit;
            if lists.is_at_limit[dir as usize] {
                return None;
            }
            let id = self.with_protocol(|protocol| protocol.streams().accept(dir))??;
            lists.accepted[dir as usize] += 1;
            Some(id)
        })
    }

    fn refuse_streams(&self) {
        while let Some(id) = self.next_of_peer(u32::MAX) {
            self.with_protocol(|protocol| {
                let _ = protocol.recv_stream(id).stop(FAILURE);
                if id.dir() == Dir::Bi {
                    let _ = protocol.send_stream(id).reset(FAILURE);
                }
            });
        }
    }

    fn accept_stream(self: &Rc<Self>, streams: &mut Streams) -> Option<Arrival> {
        let open = self.stream.get().filter(|&key| streams.get(key).is_some_and(|stream| stream.is_open()));
        let Some(owner) = open.and_then(|key| streams.owner(key)) else {
            self.refuse_streams();
            return None;
        };
        let id = self.next_of_peer(self.settings.stream_limit)?;
        self.streams.borrow_mut().peers_open[id.dir() as usize] += 1;
        let stream = Stream::new(self.clone(), streams.next_key(), id.dir(), Some(id));
        self.streams.borrow_mut().open.insert(id, stream.clone());
        let directions = if id.dir() == Dir::Bi { Directions::Both } else { Directions::ReadOnly };
        let key = report::open_channel(streams, owner, stream, &self.settings.accepted, directions);
        Change::READABLE.apply(streams, key);
        let listener = if let Role::Server { listener, .. } = &*self.role.borrow() { Some(*listener) } else { None };
        Some(Arrival::Stream(key, listener))
    }

    /// The stream can be written to at once, and gets its id when the peer allows.
    pub fn open_quic_stream(self: &Rc<Self>, streams: &mut Streams, owner: Index, dir: Dir) -> Key {
        let stream = Stream::new(self.clone(), streams.next_key(), dir, None);
        self.streams.borrow_mut().waiting[dir as usize].insert(stream.key, stream.clone());
        let directions = if dir == Dir::Bi { Directions::Both } else { Directions::WriteOnly };
        let key = report::open_channel(streams, owner, stream, &self.settings.opened, directions);
        self.open_waiting_streams(streams);
        if self.is_lost() {
            Change::BOTH.apply(streams, key);
        }
        key
    }

    fn open_waiting_streams(&self, streams: &mut Streams) {
        if self.handshake.get() == Handshake::UnderWay {
            return;
        }
        for dir in [Dir::Bi, Dir::Uni] {
            while let Some(key) = self.open_first_waiting(dir) {
                Change::WRITABLE.apply(streams, key);
            }
        }
    }

    fn open_first_waiting(&self, dir: Dir) -> Option<Key> {
        let mut lists = self.streams.borrow_mut();
        let first = lists.waiting[dir as usize].first_entry()?;
        let id = self.with_protocol(|protocol| protocol.streams().open(dir))??;
        let stream = first.remove();
        let key = stream.key;
        stream.id.set(Some(id));
        lists.open.insert(id, stream);
        lists.opened[dir as usize] += 1;
        Some(key)
    }
}
