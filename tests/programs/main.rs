//! The real programs and examples, run as processes.

mod chat;
mod examples;
mod flags;
mod program;
#[cfg(unix)] // The Windows builds get these from the Linux build of this test, under Wine.
mod stopping;
