//! The real programs and examples, run as processes.

mod chat;
mod examples;
mod flags;
mod program;
#[cfg(unix)]
mod stopping;
