//! A line-based chat, for `nc` or `telnet`.

use clap::Parser;
use maypole_apps::{chat, server};
use std::process::ExitCode;

/// A line-based chat, for nc or telnet
#[derive(Parser)]
#[command(name = "maypole-chat", version)]
enum Command {
    /// Run the server
    #[command(mut_arg("listen", |arg| arg.default_value("127.0.0.1:7001")))]
    Serve(server::Flags),
}

fn main() -> ExitCode {
    let Command::Serve(flags) = Command::parse();
    server::run(&flags, chat::spawn, chat::stream_options())
}
