//! What keeps streams bounded. Each part counts and decides, and `conn/` or `table/` acts on what it says.

mod crowd;
mod eviction;
mod flushes;
mod memory;
mod pacing;
mod pressure;
mod rate;
mod served;
mod tasks;
mod timers;
mod turns;
mod writer;

pub(crate) use crowd::Crowd;
pub(crate) use eviction::{Eviction, Holder, PATIENCE};
pub(crate) use flushes::Flushes;
pub(crate) use memory::{LEAST_SHARE, Level, Memory};
pub use pacing::Drained;
pub(crate) use pressure::{Pressure, Target};
pub(crate) use rate::Usage;
pub(crate) use served::Start;
pub(crate) use tasks::{Load, MOST_TASKS, STALL_TIME, Stall, TaskLimit, TaskShare};
pub(crate) use timers::{Progress, ResetWatch, Silence};
pub(crate) use turns::Turns;
pub(crate) use writer::{Cause, Origin, Writer};
