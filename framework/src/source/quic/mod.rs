//! QUIC: quinn-proto's state machines, driven by the loop's sockets and deadlines.
//!
//! `receive.rs` gives them packets early in a turn, and tells the loop's streams what is ready. Those read and write
//! through `stream.rs` and `connection.rs`, which put the connection on the agenda. Each flush then runs `send.rs` for it.

mod congestion;
mod connect;
mod connection;
mod endpoint;
mod info;
mod keepalive;
mod listen;
mod memory;
mod options;
mod receive;
#[cfg_attr(not(feature = "record"), path = "no_record.rs")]
mod recorded;
mod report;
mod resets;
mod seam;
mod send;
mod socket;
mod stream;

pub use info::QuicInfo;
pub use options::QuicOptions;
pub(crate) use receive::Arrival;
pub(crate) use recorded::QuicSource;

use crate::base::deadline::Deadlines;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::StreamId;
use crate::base::table::{Index, Key, Table};
use crate::driver::{Received, SharedDriver};
use crate::stream::Streams;
use connection::Connection;
use endpoint::Endpoint;
use quinn_proto::{Dir, VarInt};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

/// How many of a connection's streams of one kind may wait for the peer's limit.
const MOST_WAITING: usize = 65_536;
/// So that it fits in a packet.
const LONGEST_REASON: usize = 1000;

/// What the next flush is to look at.
#[derive(Default)]
struct Agenda {
    connections: RefCell<Vec<Key>>,
    /// By their endpoints.
    closed_listeners: RefCell<Vec<Key>>,
    /// Every turn asks this.
    has_work: Cell<bool>,
}

impl Agenda {
    fn add_connection(&self, key: Key) {
        self.connections.borrow_mut().push(key);
        self.has_work.set(true);
    }

    fn add_closed_listener(&self, endpoint: Key) {
        self.closed_listeners.borrow_mut().push(endpoint);
        self.has_work.set(true);
    }

    fn take_closed_listeners(&self) -> Vec<Key> {
        self.closed_listeners.take()
    }

    /// Follows `take_closed_listeners`.
    fn take_connections(&self) -> Vec<Key> {
        self.has_work.set(false);
        self.connections.take()
    }
}

pub(crate) struct Quic {
    driver: SharedDriver,
    deadlines: Deadlines,
    endpoints: Table<Endpoint>,
    connections: Table<Rc<Connection>>,
    agenda: Rc<Agenda>,
    /// Endpoints that may have packets.
    readable: VecDeque<Key>,
    received: Received,
    /// Whose packets those are, and when they came.
    batch: Option<(Key, Instant)>,
    /// How many more this turn may take.
    batches_left: usize,
    /// Connections that are new, or may have new streams.
    arrivals: VecDeque<Key>,
    /// Endpoints whose packets wait to share a system call.
    unsent: Vec<Key>,
    /// Only a simulated loop has it, once it has an endpoint.
    seeds: Option<fastrand::Rng>,
    /// Whether handshakes count in the memory budget. A replay has none, and must find the budget as it was.
    charges_handshakes: bool,
}

impl Quic {
    pub fn new(driver: SharedDriver, deadlines: Deadlines) -> Self {
        Self {
            driver,
            deadlines,
            endpoints: Table::new(),
            connections: Table::new(),
            agenda: Rc::default(),
            readable: VecDeque::new(),
            received: Received::default(),
            batch: None,
            batches_left: 0,
            arrivals: VecDeque::new(),
            unsent: Vec::new(),
            seeds: None,
            charges_handshakes: true,
        }
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        !self.endpoints.is_empty()
            && (!self.readable.is_empty() || !self.received.is_empty() || !self.arrivals.is_empty())
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        self.agenda.has_work.get()
    }

    #[inline(never)]
    pub fn on_event(&mut self, index: Index, readable: bool, writable: bool) {
        let Some(key) = self.endpoints.key_at(index) else { return };
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        if readable && !std::mem::replace(&mut endpoint.is_readable, true) {
            self.readable.push_back(key);
        }
        if writable && endpoint.socket.is_blocked() {
            endpoint.socket.on_writable();
            for connection in
                std::mem::take(&mut endpoint.blocked).into_iter().filter_map(|key| self.connections.get(key))
            {
                connection.schedule();
            }
        }
    }

    fn next_seed(&mut self) -> Option<u64> {
        let seed = || fastrand::Rng::with_seed(self.driver.seed());
        self.driver.is_simulated().then(|| self.seeds.get_or_insert_with(seed).u64(..))
    }

    fn note_unsent(&mut self, endpoint: Key) {
        if self.unsent.last() != Some(&endpoint) {
            self.unsent.push(endpoint);
        }
        self.agenda.has_work.set(true);
    }

    fn send_unsent(&mut self) {
        for key in self.unsent.drain(..) {
            if let Some(endpoint) = self.endpoints.get_mut(key) {
                endpoint.socket.send();
            }
        }
        let is_empty = self.agenda.connections.borrow().is_empty() && self.agenda.closed_listeners.borrow().is_empty();
        self.agenda.has_work.set(!is_empty);
    }

    fn remove_endpoint_if_unused(&mut self, key: Key) {
        if self
            .endpoints
            .get(key)
            .is_some_and(|endpoint| endpoint.acceptor.is_none() && endpoint.connections.is_empty())
        {
            self.endpoints.remove(key);
        }
        if self.endpoints.is_empty() {
            self.received = Received::default();
        }
    }
}

/// The connection that `key` is, or is a stream of.
fn connection_at(streams: &Streams, key: Key) -> Option<&Connection> {
    recorded::real_session(streams.get(key)?.kind().session()?)
}

fn stream_at(streams: &Streams, key: Key) -> Option<&stream::Stream> {
    recorded::real_channel(streams.get(key)?.kind().channel()?)
}

fn not_a_connection(id: StreamId) -> Error {
    Error::invalid(format_args!("{id} is not a QUIC connection"))
}

/// What handlers ask, by the keys of streams.
impl Quic {
    pub fn quic_connection(streams: &Streams, key: Key) -> Option<Key> {
        connection_at(streams, key)?.last_stream.get()
    }

    pub fn info(streams: &Streams, key: Key) -> Option<QuicInfo> {
        connection_at(streams, key)?.info()
    }

    pub fn open_quic_stream(
        &self,
        streams: &mut Streams,
        owner: Index,
        key: Key,
        is_two_way: bool,
    ) -> Result<Key, Error> {
        let id = StreamId(key);
        streams.get(key).filter(|stream| stream.is_open()).ok_or_else(|| Error::gone(id))?;
        let connection = connection_at(streams, key).filter(|connection| connection.stream.get() == Some(key));
        let connection = connection.and_then(|connection| self.connections.get(connection.key));
        let connection = connection.ok_or_else(|| not_a_connection(id))?;
        let dir = if is_two_way { Dir::Bi } else { Dir::Uni };
        if connection.streams.borrow().waiting[dir as usize].len() >= MOST_WAITING {
            let problem = format!("{id} has {MOST_WAITING} streams that wait for its peer's limit");
            streams.driver().end_recording(&problem);
            return Err(Error::new(ErrorKind::Overflow, problem));
        }
        Ok(connection.open_quic_stream(streams, owner, dir))
    }

    /// For the close or abort that follows.
    pub fn set_quic_close_code(streams: &Streams, key: Key, code: u32, reason: &str) {
        let code = VarInt::from_u32(code);
        if let Some(stream) = stream_at(streams, key) {
            stream.abort_code.set(code);
        } else if let Some(connection) = connection_at(streams, key) {
            let reason = reason[..reason.floor_char_boundary(LONGEST_REASON)].to_owned();
            connection.close_code.replace(Some((code, reason.into())));
        }
    }
}

impl Drop for Quic {
    // The loop's streams have ended by now.
    fn drop(&mut self) {
        let now = self.driver.now();
        for connection in self.connections.values().cloned().collect::<Vec<_>>() {
            connection.tell_peer(now);
            self.transmit(&connection, now);
        }
    }
}
