//! Pings that keep a quiet connection within both ends' idle timeouts. quinn's own know only this end's.

use quinn_proto::VarInt;
use quinn_proto::coding::Codec;
use std::cell::Cell;
use std::time::{Duration, Instant};

/// So that two pings can be lost.
pub(super) const PINGS_PER_TIMEOUT: u32 = 3;
/// However short a peer's timeout is.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// Its id among the transport parameters (RFC 9000, section 18.2).
const MAX_IDLE_TIMEOUT: u64 = 1;

pub(super) struct Keepalive {
    /// `None` until the handshake is over, and if there are no pings.
    interval: Cell<Option<Duration>>,
    /// Of the latest packet from the peer, or ping to it.
    since: Cell<Instant>,
}

impl Keepalive {
    pub fn new(now: Instant) -> Self {
        Self { interval: Cell::new(None), since: Cell::new(now) }
    }

    pub fn start(&self, own_interval: Duration, protocol: &quinn_proto::Connection) {
        let for_peer = peers_idle_timeout(protocol).map(|timeout| (timeout / PINGS_PER_TIMEOUT).max(SHORTEST_INTERVAL));
        self.interval.set(Some(own_interval.min(for_peer.unwrap_or(Duration::MAX))));
    }

    pub fn restart(&self, now: Instant) {
        self.since.set(now);
    }

    pub fn next_ping(&self) -> Option<Instant> {
        self.since.get().checked_add(self.interval.get()?)
    }
}

/// quinn shows the peer's parameters only in their encoding: an id, a length and a value for each.
fn peers_idle_timeout(protocol: &quinn_proto::Connection) -> Option<Duration> {
    let mut encoded = Vec::new();
    protocol.crypto_session().transport_parameters().ok()??.write(&mut encoded);
    let mut rest = &encoded[..];
    let number = |bytes: &mut &[u8]| VarInt::decode(bytes).ok().map(VarInt::into_inner);
    loop {
        let id = number(&mut rest)?;
        let len = number(&mut rest)?;
        if id == MAX_IDLE_TIMEOUT {
            return number(&mut rest).filter(|&millis| millis > 0).map(Duration::from_millis);
        }
        rest = rest.get(len as usize..)?;
    }
}
