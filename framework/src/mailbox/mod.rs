//! Handlers' mailboxes, and the addresses that send to them from any thread.

pub(crate) mod address;
pub(crate) mod backpressure;
pub(crate) mod congestion;
pub(crate) mod local;
pub(crate) mod pause;
pub(crate) mod queue;
#[cfg_attr(not(feature = "record"), path = "no_record.rs")]
mod recorded;
mod room;
pub(crate) mod shared;
pub(crate) mod sizes;

#[cfg(all(test, maypole_test_loom))]
mod loom_tests;
