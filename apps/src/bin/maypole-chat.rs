//! A line-based chat, for `nc`, `telnet` or a browser.

#![forbid(unsafe_code)]

use clap::Parser;
use maypole_apps::{chat, server};
use std::process::ExitCode;

/// A line-based chat, for nc, telnet or a browser
#[derive(Parser)]
#[command(name = "maypole-chat", version)]
enum Command {
    /// Run the server
    #[command(mut_arg("listen", |arg| arg.help(server::listen_help(chat::DEFAULT_ADDRESS))))]
    Serve(Box<chat::Flags>),
    /// Join a server, from a terminal or with piped lines
    Join(chat::client::Flags),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Join(flags) => chat::client::run(flags),
        Command::Serve(flags) => chat::serve(*flags),
    }
}
