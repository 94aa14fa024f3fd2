//! A server that returns every byte.

#![forbid(unsafe_code)]

use clap::Parser;
use maypole::{Endpoint, EventLoop, StreamOptions};
use maypole_apps::{server, values};
use maypole_handlers::Echo;
use std::process::ExitCode;
use std::time::Duration;

const DEFAULT_ADDRESS: &str = "127.0.0.1:7000";

/// A server that returns every byte
#[derive(Parser)]
#[command(name = "maypole-echo", version, mut_arg("listen", |arg| arg.help(server::listen_help(DEFAULT_ADDRESS))))]
struct Command {
    #[command(flatten)]
    flags: server::Flags,

    #[arg(long, value_name = "ADDR", value_parser = values::ip_address)]
    #[arg(help = "Also return UDP datagrams here: PORT (on loopback), HOST:PORT or [IPV6]:PORT. May be repeated")]
    udp: Vec<Endpoint>,

    #[arg(long, value_name = "ADDR", value_parser = values::ip_address, requires = "tls_cert")]
    #[arg(help = "Also return QUIC streams and datagrams here, with the ALPN protocol `echo`. May be repeated")]
    quic: Vec<Endpoint>,
}

fn main() -> ExitCode {
    let Command { flags, udp, quic } = Command::parse();
    server::run(&flags, EventLoop::builder(), |server| {
        let echoes = server.group.each(|_, event_loop| event_loop.spawn(Echo));
        let (udp, quic) = server.udp_places(&udp, &quic);
        // A client that does not read is slowed down and never dropped, even once it has half-closed.
        let options = StreamOptions::new().flush_timeout(Duration::MAX);
        #[cfg(unix)]
        server.adopt_client(&echoes[0], options.clone())?;
        let places = server.main_places(&flags, DEFAULT_ADDRESS);
        server.listen(places, &echoes, options.clone())?;
        server.bind_udp(udp, &echoes[0])?;
        server.listen_quic(quic, &echoes[0], "echo", options)
    })
}
