//! Datagrams in batches, so that one system call can move many.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

/// The most datagrams that one call sends.
pub(crate) const SEND_BATCH: usize = 64;
/// Room for any datagram. It is no power of two, so that the slots' first bytes do not compete for one place in the cache.
pub(super) const SLOT: usize = 64 * 1024 + 192;

/// The two ends of a datagram that is to be sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Route {
    /// `None` for the peer that the socket is connected to.
    pub to: Option<SocketAddr>,
    /// `None` leaves it to the OS. An IPv4 address is never mapped to IPv6.
    pub from: Option<IpAddr>,
    /// The handler asked for `from`, so no other will do.
    pub is_from_chosen: bool,
}

impl Route {
    pub fn to(address: SocketAddr) -> Self {
        Self { to: Some(address), ..Self::default() }
    }
}

/// The two ends of a datagram that has arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Origin {
    pub from: SocketAddr,
    /// Only a socket on a wildcard address is told. An IPv4 address is never mapped to IPv6.
    pub to: Option<IpAddr>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Outgoing<'a> {
    pub route: Route,
    pub bytes: &'a [u8],
}

/// The result of one `Net::receive`.
#[derive(Default)]
pub(crate) struct Received {
    /// In slots. Only the pages that datagrams have reached are resident.
    pub(super) buffer: Vec<u8>,
    pub(super) datagrams: Vec<(Origin, Range<usize>)>,
    /// The socket had no more.
    pub(super) is_drained: bool,
    taken: usize,
}

impl Received {
    /// Empties it, and gives it at least this many slots.
    pub(super) fn reset(&mut self, slots: usize) {
        if self.buffer.len() < slots * SLOT {
            self.buffer = vec![0; slots * SLOT];
        }
        self.clear();
    }

    #[inline]
    pub fn clear(&mut self) {
        self.datagrams.clear();
        self.is_drained = false;
        self.taken = 0;
    }

    #[cfg(feature = "quic")]
    pub fn len(&self) -> usize {
        self.datagrams.len()
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.taken == self.datagrams.len()
    }

    /// The ends of the next datagram, whose bytes are then `latest`.
    #[inline]
    pub fn take_next(&mut self) -> Option<Origin> {
        let (origin, _) = self.datagrams.get(self.taken)?;
        self.taken += 1;
        Some(*origin)
    }

    #[inline]
    pub fn latest(&self) -> &[u8] {
        &self.buffer[self.datagrams[self.taken - 1].1.clone()]
    }

    #[cfg(feature = "quic")]
    pub fn first(&self) -> Option<(Origin, &[u8])> {
        self.datagrams.first().map(|(origin, range)| (*origin, &self.buffer[range.clone()]))
    }

    /// Makes it hold just this datagram.
    pub fn set(&mut self, origin: Origin, bytes: &[u8]) {
        self.reset(1);
        self.buffer[..bytes.len()].copy_from_slice(bytes);
        self.datagrams.push((origin, 0..bytes.len()));
    }
}
