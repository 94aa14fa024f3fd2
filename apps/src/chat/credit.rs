//! How far speakers may run ahead of their slowest listener, and how far the hub may run ahead of the shards.
//!
//! Each line takes its size from its speaker's credit. That is released once it has been written to every member, and
//! none of those is behind.

use super::KIB;
use super::message::{HubMail, ShardMail, ToHub, ToShard};
use maypole::{Address, MemoryCharge, StreamId};
use std::fmt::Debug;
use std::sync::Arc;

/// The most that one speaker may take, before it is paused at its next line.
const MEMBER_CREDIT: usize = 32 * KIB;
/// Once a shard's speakers have taken this much together, each has only `LEAST_CREDIT`.
const SHARD_CREDIT: usize = 256 * KIB;
/// Never none, so that those who wait for a slow member hold up nobody else.
const LEAST_CREDIT: usize = 2 * KIB;
/// What a line costs beyond its bytes, for the name that goes with it and the memory that it takes.
pub const LINE_COST: usize = 64;

/// A speaker's credit, while all those of its shard have taken `lent`.
pub fn member_credit(lent: usize) -> usize {
    if lent < SHARD_CREDIT { MEMBER_CREDIT } else { LEAST_CREDIT }
}

/// Dropping it releases its credit.
#[derive(Debug)]
pub(super) struct Permit {
    pub shard: Address<ToShard>,
    pub member: StreamId,
    pub cost: usize,
    /// For the lines, which no stream holds any longer.
    pub memory: MemoryCharge,
}

impl Drop for Permit {
    fn drop(&mut self) {
        // A shard that has stopped needs no credit.
        let _ = self.shard.send(ToShard(ShardMail::Released { member: self.member, cost: self.cost }));
    }
}

/// What a bundle holds until its members have taken it: a speaker's permit, or a count of what NATS has sent.
pub(super) type Credit = Arc<dyn Debug + Send + Sync>;

/// Work that the hub has given a shard. Dropping it tells the hub that it is done.
#[derive(Debug)]
pub(super) struct Load {
    pub hub: Address<ToHub>,
    pub work: usize,
}

impl Drop for Load {
    fn drop(&mut self) {
        // The hub is gone only during a shutdown.
        let _ = self.hub.send(ToHub(HubMail::Done(self.work)));
    }
}
