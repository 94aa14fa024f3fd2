//! The sources of events other than streams and mailboxes. Each keeps its own state, and calls no handler.

pub(crate) mod clock;
pub(crate) mod congested;
pub(crate) mod file;
pub(crate) mod job;
pub(crate) mod lane;
pub(crate) mod listener;
pub(crate) mod outbound;
pub(crate) mod process;
#[cfg_attr(not(feature = "quic"), path = "no_quic.rs")]
pub(crate) mod quic;
pub(crate) mod requests;
pub(crate) mod signal;
pub(crate) mod task;
pub(crate) mod timer;
pub(crate) mod watch;

use crate::base::table::Key;

/// What stops starting jobs and connections while it is paused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Stream(Key),
    Mailbox(Key),
    /// It sorts last, since it has the lowest marks for jobs.
    Producer(Key),
}
