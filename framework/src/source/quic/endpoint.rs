//! One UDP socket, and quinn's table of the connections on it. A listener has one, and so has each client's connection.

use super::listen::Acceptor;
use super::socket::Socket;
use crate::base::table::Key;
use quinn_proto::{ConnectionHandle, EndpointConfig, ServerConfig, Transmit};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const LARGEST_BATCH: usize = 32;
/// About how many packets a batch should have at most, so that they fit in the CPU's cache.
const BATCH_PACKETS: usize = 128;

pub(super) struct Endpoint {
    pub socket: Socket,
    pub protocol: quinn_proto::Endpoint,
    pub connections: BTreeMap<ConnectionHandle, Key>,
    pub is_servers: bool,
    /// `None` for a client, and once the listener has closed.
    pub acceptor: Option<Acceptor>,
    /// Connections that have packets to send once the socket has room.
    pub blocked: BTreeSet<Key>,
    /// It is in the queue of those to receive from.
    pub is_readable: bool,
    /// How many datagrams to ask the OS for. Each can be a run of many packets.
    pub batch_size: usize,
}

impl Endpoint {
    /// `seed` makes a simulation repeatable. It must be `None` anywhere else, since quinn's secrets come from it.
    pub fn new(socket: Socket, config: EndpointConfig, server: Option<ServerConfig>, seed: Option<u64>) -> Self {
        let seed = seed.map(|seed| std::array::from_fn(|index| seed.to_le_bytes()[index % 8]));
        Self {
            is_servers: server.is_some(),
            protocol: quinn_proto::Endpoint::new(Arc::new(config), server.map(Arc::new), socket.can_probe(), seed),
            socket,
            connections: BTreeMap::new(),
            acceptor: None,
            blocked: BTreeSet::new(),
            is_readable: false,
            batch_size: LARGEST_BATCH,
        }
    }

    pub fn note_batch(&mut self, packets: usize) {
        self.batch_size = (self.batch_size * BATCH_PACKETS / packets.max(1)).clamp(2, LARGEST_BATCH);
    }

    /// Sends an answer that belongs to no connection. Nothing limits those, so none waits for room.
    pub fn answer(&mut self, transmit: Option<Transmit>, buffer: Vec<u8>) {
        match transmit {
            Some(transmit) if !self.socket.is_blocked() => self.socket.push(transmit, buffer),
            _ => self.socket.recycle(buffer),
        }
    }
}
