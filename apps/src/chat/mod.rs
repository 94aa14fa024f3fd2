//! The chat server and its client. `docs/chat.md` has the protocol.
//!
//! One [`Hub`] owns the names, the rooms and the order of lines. One [`Shard`] on each loop reads from its members and
//! writes to them. One thread runs the same code as many. A browser is a member like any other, once `web` has given
//! its stream a WebSocket layer. With `--nats`, the hubs of several servers agree on every change through `nats`.

pub mod client;
mod command;
mod credit;
mod digest;
mod history;
mod hub;
mod listing;
mod member;
mod message;
mod nats;
mod records;
mod rooms;
mod rules;
mod schedule;
mod sessions;
mod shard;
mod telnet;
mod text;
mod web;

pub use history::HistoryLimits;
pub use hub::Hub;
pub use message::{ToHub, ToShard};
pub use shard::Shard;
pub use web::{Due, Web};

use crate::{server, values};
use maypole::{Closed, Endpoint, Error, ErrorKind, EventLoop, Scope, StreamId, StreamOptions};
use maypole_handlers::Broadcast;
use std::io;
use std::num::NonZeroU32;
use std::process::ExitCode;

/// Where `serve` listens unless it is told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7001";

const KIB: usize = 1024;
/// Under `--line-rate`, the burst is a second's worth of lines, and at least this many.
const LEAST_BURST: u64 = 5;

/// The flags of `serve`.
#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Flags {
    #[command(flatten)]
    server: server::Flags,

    /// Also serve the chat as a web page here, in the same forms as --listen. May be repeated
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    web: Vec<Endpoint>,

    /// Serve the page only under this name, such as chat.example.com. A proxy on this machine needs it. May be repeated
    #[arg(long, value_name = "NAME", value_parser = values::host)]
    web_host: Vec<String>,

    /// Read at most this many lines a second from each member, after a short burst (off by default)
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    line_rate: Option<NonZeroU32>,

    /// How many lines to keep for each room. All rooms together get 64 MiB, or a sixteenth of --memory-limit if that is
    /// less
    #[arg(long, value_name = "N", default_value_t = HistoryLimits::default().lines, allow_negative_numbers = true)]
    history: usize,

    #[command(flatten)]
    nats: nats::Flags,
}

/// The settings that a member's stream needs: the policy for slow members is all here.
pub fn stream_options() -> StreamOptions {
    Broadcast::new().apply_policy(StreamOptions::new())
}

/// Runs the server until a signal says to finish.
pub fn serve(mut flags: Flags) -> ExitCode {
    flags.server.allow_other_output_than_in_format_1();
    server::run(&flags.server, Shard::add_encodings(EventLoop::builder()), |server| {
        let bytes = HistoryLimits::default().bytes.min(server.memory_limit() / 16);
        let limits = HistoryLimits { lines: flags.history, bytes };
        // A recording has what NATS said.
        let servers = if flags.server.is_replay() { None } else { flags.nats.servers()? };
        let hub = match servers {
            Some(servers) => Hub::with_nats(&servers, limits, server.memory_limit())?,
            None => Hub::new(limits),
        };
        let hub = server.group.first().spawn(hub).address();
        let hosts = flags.web_host.clone();
        let handlers = server.group.each(move |index, event_loop| {
            let shard = event_loop.spawn(Shard::new(index, hub.clone()));
            (event_loop.spawn(Web::new(shard.id()).hosts(hosts.clone())), shard)
        });
        let (webs, shards): (Vec<_>, Vec<_>) = handlers.into_iter().unzip();
        let mut options = stream_options();
        if let Some(rate) = flags.line_rate.map(|rate| u64::from(rate.get())) {
            options = options.frame_rate(rate, rate.max(LEAST_BURST));
        }
        let web_places = server.places_named("web", &flags.web);
        if web_places.is_empty() && !flags.web_host.is_empty() {
            let kind = ErrorKind::Io(io::ErrorKind::InvalidInput);
            return Err(Error::new(kind, "--web-host needs --web, or a passed socket that is named web"));
        }
        let places = server.main_places(&flags.server, DEFAULT_ADDRESS);
        server.listen(places, &shards, options.clone())?;
        server.listen(web_places, &webs, options)
    })
}

fn log_close(cx: &Scope, stream: StreamId, closed: &Closed) {
    match cx.peer_addr(stream) {
        Ok(peer) => log::info!("{stream} with {peer}: {closed}"),
        Err(_) => log::info!("{stream}: {closed}"),
    }
}
