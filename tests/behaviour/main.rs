//! The loop's rules, through the public API and real sockets. The same tests run on every back end.

// `Ok(cx.stop())` keeps a one-line reaction on one line.
#![allow(clippy::unit_arg)]

mod backpressure;
mod closing;
mod connecting;
mod datagrams;
mod descendants;
mod diagnostics;
mod draining;
mod embedding;
mod files;
mod flight;
mod flight_calls;
mod flight_failures;
mod flight_folder;
mod foreign;
mod framing;
mod futures;
mod groups;
mod hosts;
mod jobs;
mod layer_shortcuts;
mod layers;
mod layout;
mod lifecycle;
mod listening;
mod messages;
#[cfg(target_os = "linux")] // Only there can a test take options away.
mod missing_options;
#[cfg(target_os = "linux")] // Only there can a test make a network of its own.
mod multicast;
mod on_write;
mod open_files;
mod overload;
mod pipes;
mod process_tasks;
mod processes;
mod quic;
mod replay;
mod replay_changes;
mod replay_files;
mod replay_format_1;
mod replay_rig;
mod requests;
mod saving;
mod signals;
mod streams;
mod supervision;
mod timeouts;
mod timers;
mod turns;
#[cfg(unix)] // Windows has no process groups, signal masks, zombies or ptys.
mod unix_processes;
#[cfg(unix)] // Windows has no signal but Ctrl-C.
mod unix_signals;
mod unix_sockets;

mod prelude {
    pub use maypole::*;
    pub use maypole_tests::*;
    pub use std::io::{self, Read, Write};
    pub use std::net::{Shutdown, SocketAddr, TcpStream};
    pub use std::sync::mpsc;
    pub use std::thread;
    pub use std::time::{Duration, Instant};

    /// With all three standard streams piped.
    pub fn puppet(steps: &[&str]) -> std::process::Command {
        let (mut command, pipe) =
            (std::process::Command::new(env!("CARGO_BIN_EXE_puppet")), std::process::Stdio::piped);
        command.args(steps).stdin(pipe()).stdout(pipe()).stderr(pipe());
        command
    }
}
