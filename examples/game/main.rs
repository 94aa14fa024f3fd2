//! A 60 Hz fixed-step game over QUIC, in which players race for a coin. Handlers change the host's `World` directly.
//!
//! `cargo run --example game -- serve --bots 3` needs no window, and prints its frame times.
//! `cargo run --example game --features window -- play` joins it.

mod bots;
mod client;
mod players;
mod protocol;
mod server;
#[cfg(feature = "window")]
mod window;
mod world;

use clap::Parser;
use maypole::Result;
use maypole_handlers::tls::Fingerprint;

/// Players race for a coin
#[derive(Parser)]
enum Command {
    /// Run the game, with no window, until Ctrl-C
    Serve {
        #[arg(default_value = "127.0.0.1:7002")]
        address: String,
        /// How many bots to add, at most 250
        #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=250))]
        bots: u8,
    },
    /// Open a window, and steer with the arrow keys
    Play {
        #[arg(default_value = "127.0.0.1:7002")]
        address: String,
        /// What the server printed, if it is not on loopback
        #[arg(long)]
        key: Option<Fingerprint>,
    },
}

fn main() -> Result {
    match Command::parse() {
        Command::Serve { address, bots } => server::serve(&address, bots),
        #[cfg(feature = "window")]
        Command::Play { address, key } => window::play(client::Client::new(&address, key)?),
        #[cfg(not(feature = "window"))]
        Command::Play { .. } => Err("playing needs a window: build with `--features window`".into()),
    }
}
