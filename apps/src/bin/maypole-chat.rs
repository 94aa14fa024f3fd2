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
    /// Join a server, from a terminal or with piped lines
    Join(chat::client::Flags),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Join(flags) => chat::client::run(flags),
        Command::Serve(flags) => server::run(&flags, chat::spawn, chat::stream_options()),
    }
}
