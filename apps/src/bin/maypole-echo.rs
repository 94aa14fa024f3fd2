//! A TCP server that returns every byte.

use clap::Parser;
use maypole::StreamOptions;
use maypole_apps::server;
use maypole_handlers::Echo;
use std::process::ExitCode;
use std::time::Duration;

/// A TCP server that returns every byte
#[derive(Parser)]
#[command(name = "maypole-echo", version, mut_arg("listen", |arg| arg.default_value("127.0.0.1:7000")))]
struct Command {
    #[command(flatten)]
    flags: server::Flags,
}

fn main() -> ExitCode {
    // A client that does not read is slowed down and never dropped, even once it has half-closed.
    let options = StreamOptions::new().flush_timeout(Duration::MAX);
    server::run(&Command::parse().flags, |group| group.each(|_, event_loop| event_loop.spawn(Echo)), options)
}
