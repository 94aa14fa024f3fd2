//! The chat server and its client. `docs/programs.md` has the protocol.
//!
//! One [`Hub`] owns the names, the rooms and the order of lines. One [`Shard`] on each loop reads from its members and
//! writes to them. One thread runs the same code as many.

pub mod client;
mod command;
mod credit;
mod hub;
mod message;
mod rooms;
mod shard;
mod text;

pub use hub::Hub;
pub use message::{ToHub, ToShard};
pub use shard::Shard;

use maypole::{Group, Handle, StreamOptions};
use std::time::Duration;

const KIB: usize = 1024;

/// The settings that a member's stream needs: the policy for slow members is all here.
pub fn stream_options() -> StreamOptions {
    StreamOptions::new().marks(64 * KIB, 256 * KIB).stall_time(Duration::from_secs(1)).queue_limit(1024 * KIB)
}

/// Puts a chat on the group, and returns the handlers that take its clients.
pub fn spawn(group: &mut Group) -> Vec<Handle<Shard, ToShard>> {
    let hub = group.first().spawn(Hub::default()).address();
    group.each(move |index, event_loop| event_loop.spawn(Shard::new(index, hub.clone())))
}
