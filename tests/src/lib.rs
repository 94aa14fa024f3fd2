//! What the tests share.

#![allow(missing_docs, missing_debug_implementations)]

mod certificates;
mod files;
mod logging;
mod nats;
mod nats_logins;
mod peer;
mod probe;
mod process;
#[cfg(unix)]
mod pty;
mod rig;

pub use certificates::*;
pub use files::*;
pub use logging::*;
pub use nats::*;
pub use nats_logins::*;
pub use peer::*;
pub use probe::*;
pub use process::*;
#[cfg(unix)]
pub use pty::*;
pub use rig::*;

use std::thread;
use std::time::{Duration, Instant};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;
pub const MS: Duration = Duration::from_millis(1);
/// How long a test waits for something that should come at once. Only a failing test ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls for a state that no event reports.
#[track_caller]
pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(50 * MS);
    }
}

/// Compiles the snippets of the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/actors.md")]
    struct Actors;
    #[doc = include_str!("../../docs/diagnostics.md")]
    struct Diagnostics;
    #[doc = include_str!("../../docs/tutorial.md")]
    struct Tutorial;
    #[doc = include_str!("../../docs/ecosystem.md")]
    struct Ecosystem;
    #[doc = include_str!("../../docs/embedding.md")]
    struct Embedding;
    #[doc = include_str!("../../docs/from-libuv.md")]
    struct FromLibuv;
    #[doc = include_str!("../../docs/handlers.md")]
    struct Handlers;
    #[doc = include_str!("../../docs/nats.md")]
    struct Nats;
    #[doc = include_str!("../../docs/recipes.md")]
    struct Recipes;
    #[doc = include_str!("../../docs/overload.md")]
    struct Overload;
    #[doc = include_str!("../../docs/production.md")]
    struct Production;
    #[doc = include_str!("../../docs/quic.md")]
    struct Quic;
    #[doc = include_str!("../../docs/recording.md")]
    struct Recording;
    #[doc = include_str!("../../docs/testing.md")]
    struct Testing;
}
