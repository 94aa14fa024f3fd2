//! An endpoint's UDP socket, and the packets that wait for it.

use crate::driver::{
    CloseMode, Interest, Outgoing, Route, SEND_BATCH, SharedDriver, SocketOptions, Token, UdpBinding, UdpSource,
};
use quinn_proto::Transmit;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

/// Asked of the OS, which may give less. A burst that does not fit is lost.
const RECEIVE_BUFFER: usize = 2 * 1024 * 1024;
/// The most that a socket keeps of buffers for reuse.
const MOST_SPARE: usize = 256 * 1024;

/// Packets of one size for one peer, but for a shorter last.
struct Packets {
    route: Route,
    bytes: Vec<u8>,
    size: usize,
    /// How many bytes have gone.
    sent: usize,
}

pub(super) struct Socket {
    driver: SharedDriver,
    pub token: Token,
    pub address: SocketAddr,
    waiting: VecDeque<Packets>,
    waiting_packets: usize,
    is_blocked: bool,
    spares: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Socket {
    /// Whether the OS leaves packets whole, without which a probe for a larger size proves nothing.
    pub fn can_probe(&self) -> bool {
        cfg!(target_os = "linux") && !self.driver.is_simulated()
    }

    pub fn open(driver: &SharedDriver, token: Token, source: UdpSource, v6_only: bool) -> io::Result<Self> {
        let binding = UdpBinding { v6_only, is_unfragmented: true, ..UdpBinding::default() };
        let options = SocketOptions { receive_buffer: Some(RECEIVE_BUFFER), ..SocketOptions::default() };
        let at = source.open(&**driver, token, &binding, &options)?;
        let mut socket = Self {
            driver: driver.clone(),
            token,
            address: at,
            waiting: VecDeque::new(),
            waiting_packets: 0,
            is_blocked: false,
            spares: Vec::new(),
            spare_bytes: 0,
        };
        socket.address = driver.local_addr(token)?;
        driver.watch(token, Interest::READ)?;
        Ok(socket)
    }

    /// The OS has no room, so no more packets should be made.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// An empty one, for `push` or `recycle`.
    pub fn take_buffer(&mut self) -> Vec<u8> {
        let buffer = self.spares.pop().unwrap_or_default();
        self.spare_bytes -= buffer.capacity();
        buffer
    }

    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.spare_bytes + buffer.capacity() <= MOST_SPARE {
            buffer.clear();
            self.spare_bytes += buffer.capacity();
            self.spares.push(buffer);
        }
    }

    /// Packets wait to share a system call, until a batch is full or `send` is called.
    pub fn push(&mut self, transmit: Transmit, mut bytes: Vec<u8>) {
        bytes.truncate(transmit.size);
        let size = transmit.segment_size.unwrap_or(transmit.size).max(1);
        let route = Route { to: Some(transmit.destination), from: transmit.src_ip, is_from_chosen: false };
        self.waiting_packets += bytes.len().div_ceil(size);
        self.waiting.push_back(Packets { route, bytes, size, sent: 0 });
        // A long run fills most of a batch, and the next would be split.
        if self.waiting_packets >= SEND_BATCH || transmit.size > size * SEND_BATCH / 4 {
            self.send();
        }
    }

    pub fn on_writable(&mut self) {
        self.set_blocked(false);
        self.send();
    }

    fn set_blocked(&mut self, is_blocked: bool) {
        if self.is_blocked != is_blocked {
            let watched = self.driver.watch(self.token, Interest { read: true, write: is_blocked });
            // With no event to wait for, the packets can only be lost.
            self.is_blocked = is_blocked && watched.is_ok();
        }
    }

    pub fn send(&mut self) {
        while !self.is_blocked && self.has_waiting() {
            let result = self.offer();
            if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                self.set_blocked(true);
                if self.is_blocked {
                    return;
                }
            }
            // QUIC sends again what is lost, and gives up on a path that loses all.
            let count = result.inspect_err(|error| log::debug!("cannot send a QUIC packet: {error}")).unwrap_or(1);
            self.remove_first(count);
        }
    }

    fn offer(&self) -> io::Result<usize> {
        let packets = self.waiting.iter().flat_map(|packets| {
            packets.bytes[packets.sent..].chunks(packets.size).map(|bytes| Outgoing { route: packets.route, bytes })
        });
        let batch: SmallVec<[_; SEND_BATCH]> = packets.take(SEND_BATCH).collect();
        self.driver.send(self.token, &batch)
    }

    fn remove_first(&mut self, count: usize) {
        self.waiting_packets -= count;
        for _ in 0..count {
            let done = self.waiting.pop_front_if(|packets| {
                packets.sent += packets.size;
                packets.sent >= packets.bytes.len()
            });
            if let Some(packets) = done {
                self.recycle(packets.bytes);
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.send();
        self.driver.close(self.token, CloseMode::Fin);
    }
}
