//! Running handlers: what they can call, how they start and stop, and the turn that dispatches their events.

pub(crate) mod actors;
pub(crate) mod config;
mod congestion;
pub(crate) mod context;
pub(crate) mod diagnostics;
pub(crate) mod dyn_handler;
mod files;
pub(crate) mod handle;
pub(crate) mod handler;
mod outbound;
#[cfg_attr(not(feature = "record"), path = "no_record.rs")]
pub(crate) mod recorded;
pub(crate) mod restart;
pub(crate) mod shutdown;
pub(crate) mod state;
mod tasks;
mod trim;
pub(crate) mod turn;
