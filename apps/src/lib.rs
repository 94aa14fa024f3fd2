//! The insides of `maypole-echo` and `maypole-chat`. The programs' flags and protocol are stable; this library is not.

#![forbid(unsafe_code)]

pub mod chat;
mod program;
pub mod server;
pub mod values;
