//! Which servers are alive.
//!
//! Time is counted in this server's own heartbeats, as NATS returns them. So none passes while NATS is away or this
//! server is stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this many heartbeats without one of its own, a server is dead.
const DEAD: u32 = 6;
/// In a cluster it must have time to leave a node that hangs or is cut off for another.
const DEAD_IN_CLUSTER: u32 = 15;
/// After this many, its chores go to the next.
const LATE: u32 = 3;

pub struct Peers {
    own: u64,
    dead_after: u32,
    /// How many heartbeats each has missed.
    missed: BTreeMap<u64, u32>,
    last_counted: Instant,
}

impl Peers {
    pub fn new(own: u64, is_cluster: bool, now: Instant) -> Self {
        Self {
            own,
            dead_after: if is_cluster { DEAD_IN_CLUSTER } else { DEAD },
            missed: BTreeMap::new(),
            last_counted: now,
        }
    }

    /// How many servers there are, this one included.
    pub fn count(&self) -> usize {
        self.missed.len() + 1
    }

    /// Since when this server has not heard itself.
    pub fn last_counted(&self) -> Instant {
        self.last_counted
    }

    /// Returns whether time has passed.
    pub fn on_heartbeat(&mut self, server: u64, now: Instant) -> bool {
        if server != self.own {
            self.missed.insert(server, 0);
            return false;
        }
        // Those that were held up arrive together.
        if now - self.last_counted < HEARTBEAT * 3 / 4 {
            return false;
        }
        self.last_counted = now;
        self.missed.values_mut().for_each(|missed| *missed += 1);
        true
    }

    /// The dead among `holders`, which are the servers that hold names.
    pub fn dead(&mut self, mut holders: BTreeSet<u64>) -> BTreeSet<u64> {
        self.missed.retain(|server, missed| *missed < self.dead_after || holders.contains(server));
        holders.retain(|&server| server != self.own && *self.missed.entry(server).or_default() >= self.dead_after);
        holders
    }

    /// One server frees the names of the dead. Two at once do no harm.
    pub fn has_chores(&self) -> bool {
        let is_first = self.missed.range(..self.own).all(|(_, &missed)| missed >= LATE);
        // The first may be alive, and yet unable to do them.
        is_first || self.missed.values().any(|&missed| missed >= self.dead_after + 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_heartbeats_that_come_back_one_by_one_count_as_time() {
        let mut now = Instant::now();
        let mut peers = Peers::new(2, false, now);
        let holders = BTreeSet::from([1, 2, 3]);
        assert!(peers.dead(holders.clone()).is_empty() && !peers.has_chores());

        now += 100 * HEARTBEAT;
        assert_eq!((0..100).filter(|_| peers.on_heartbeat(2, now)).count(), 1);
        for _ in 1..DEAD {
            assert!(peers.dead(holders.clone()).is_empty());
            now += HEARTBEAT;
            peers.on_heartbeat(3, now);
            peers.on_heartbeat(2, now);
        }
        assert_eq!(peers.dead(holders), [1].into());
        assert!(peers.has_chores());
    }
}
