//! What threads share with a loop: wake-ups, replies and limits.

pub(crate) mod address_counts;
pub(crate) mod asker;
pub(crate) mod lull;
pub(crate) mod park;
pub(crate) mod pulse;
pub(crate) mod remote;
pub(crate) mod reply;
pub(crate) mod semaphore;
