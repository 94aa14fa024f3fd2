//! Ready-made handlers for [`maypole`], written on its public API alone.

#![forbid(unsafe_code)]

mod ctrl_c;
mod echo;

pub use ctrl_c::ShutdownOnCtrlC;
pub use echo::Echo;
