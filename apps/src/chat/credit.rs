//! How far speakers may run ahead of their slowest listener.
//!
//! Each line takes its size from its speaker's credit. That is released once it has been written to every member, and
//! none of those is behind.

use super::KIB;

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
