//! The insides of `maypole-echo` and `maypole-chat`. The programs' flags and protocol are stable; this library is no API.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod chat;
mod hangup;
mod program;
#[doc(hidden)]
pub mod server;
mod stderr;
#[doc(hidden)]
pub mod values;
