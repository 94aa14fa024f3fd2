//! Ready-made handlers for [`maypole`], written on its public API alone.

#![forbid(unsafe_code)]

mod ctrl_c;
mod echo;
#[cfg(feature = "watch")]
mod file_watcher;

pub use ctrl_c::ShutdownOnCtrlC;
pub use echo::Echo;
#[cfg(feature = "watch")]
pub use file_watcher::FileWatcher;
