//! Remembers which local address each peer of a wildcard UDP socket has sent to. A peer accepts a reply only from that
//! address.

use std::collections::HashMap;
use std::mem;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// It remembers at least this many peers, and at most twice as many.
const GENERATION: usize = 4096;

#[derive(Default)]
pub(super) struct Asked {
    /// Most answers are to the latest, and so need no look-up.
    latest: Option<(SocketAddr, IpAddr)>,
    newer: HashMap<SocketAddr, IpAddr>,
    older: HashMap<SocketAddr, IpAddr>,
}

impl Asked {
    #[inline]
    pub fn note(&mut self, peer: SocketAddr, at: IpAddr) {
        if self.latest.replace((peer, at)) == Some((peer, at)) {
            return;
        }
        if self.newer.len() == GENERATION {
            mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(peer, at);
    }

    #[inline]
    pub fn by(&self, peer: SocketAddr) -> Option<IpAddr> {
        match self.latest? {
            (latest, at) if latest == peer => Some(at),
            _ => self.newer.get(&peer).or_else(|| self.older.get(&peer)).copied(),
        }
    }

    /// The address to answer `peer` from.
    #[inline]
    pub fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        self.by(peer).filter(|&ip| !ip.is_multicast() && ip != Ipv4Addr::BROADCAST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_peers_are_remembered_in_bounded_memory() {
        let mut asked = Asked::default();
        let peer = |port: usize| SocketAddr::from(([10, 0, 0, 1], port as u16));
        let at = |port: usize| IpAddr::from([127, 0, 0, port as u8]);
        for port in 0..5 * GENERATION + 1 {
            asked.note(peer(port), at(port));
        }
        assert!((4 * GENERATION + 1..=5 * GENERATION).all(|port| asked.source_for(peer(port)) == Some(at(port))));
        assert_eq!(asked.source_for(peer(3 * GENERATION)), None);
    }
}
