//! How far a shard's speakers may run ahead of their slowest listener.
//!
//! Each line borrows its size. It is repaid once it has been written to every member, and none of those is behind.

use super::KIB;
use super::message::{ShardMail, ToShard};
use maypole::{Address, StreamId};

/// The most that a shard's speakers may owe together, before each is paused at its next line.
pub const SHARD_CREDIT: usize = 256 * KIB;
/// The most that one may owe, so that a room with a slow member does not use up the credit of the others.
pub const MEMBER_CREDIT: usize = 32 * KIB;
/// What a line costs beyond its bytes, for the name that goes with it and the memory that it takes.
pub const LINE_COST: usize = 64;

/// Dropping it repays it.
#[derive(Debug)]
pub(super) struct Loan {
    pub lender: Address<ToShard>,
    pub member: StreamId,
    pub cost: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // A shard that has stopped is owed nothing.
        let _ = self.lender.send(ToShard(ShardMail::Repaid { member: self.member, cost: self.cost }));
    }
}
