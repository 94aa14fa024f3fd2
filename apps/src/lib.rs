//! The insides of `maypole-echo` and `maypole-chat`. The programs' flags and protocol are stable; this library is no API.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod chat;
mod hangup;
pub mod program;
#[doc(hidden)]
pub mod server;
mod stderr;
#[cfg(not(unix))]
#[path = "no_systemd.rs"]
mod systemd;
#[doc(hidden)]
pub mod values;

#[cfg(unix)]
use maypole_handlers::systemd;
