//! The small, copyable names that handlers hold in place of sockets and timers.

use super::table::Key;
use std::fmt;

macro_rules! id {
    ($name:ident, $noun:literal) => {
        #[doc = concat!("Names one ", $noun, " of one loop.")]
        ///
        /// An id is never reused: once its subject has ended, or on another loop, it reaches nothing.
        /// Ids of one loop sort in the order they were made.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(crate) Key);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!($noun, " {}"), self.0.serial())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(self, f)
            }
        }
    };
}

id!(StreamId, "stream");
id!(ListenerId, "listener");
id!(TimerId, "timer");
id!(HandlerId, "handler");
id!(TaskId, "task");
id!(ProcessId, "process");
id!(WatchId, "watch");
id!(FileId, "file");
