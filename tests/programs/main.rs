//! The real programs and examples, run as processes.

mod chat;
#[cfg(unix)] // Its servers are stopped by signals.
mod chat_nats;
#[cfg(unix)]
mod emulator;
mod examples;
mod flags;
#[cfg(unix)] // As for `stopping`.
mod flight;
mod join;
mod join_session;
#[cfg(unix)] // Windows has no ptys.
mod join_terminal;
#[cfg(unix)] // As for `stopping`.
mod logging;
mod program;
#[cfg(unix)] // As for `stopping`.
mod replay;
#[cfg(unix)] // Windows has no systemd or SIGHUP.
mod service;
mod stdio;
#[cfg(unix)] // The Windows builds get these from the Linux build of this test, under Wine.
mod stopping;
mod tls;
mod transports;
mod web;

// The game's own client plays against its server. It finds its modules at the crate's root.
#[path = "../../examples/game/client.rs"]
mod client;
#[allow(dead_code)]
#[path = "../../examples/game/protocol.rs"]
mod protocol;
#[allow(dead_code)]
#[path = "../../examples/game/world.rs"]
mod world;
