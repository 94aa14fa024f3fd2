//! What both servers do around their handler: flags, listeners and signals.

use crate::{program, values};
use maypole::{
    ConnectionLimit, Endpoint, Error, EventLoop, Group, Handle, Handler, ListenOptions, Result, Scope, StreamOptions,
    UdpOptions,
};
use maypole_handlers::ShutdownOnCtrlC;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

/// The flags that both servers take.
#[derive(Debug, clap::Args)]
pub struct Flags {
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    #[arg(help = "Where to listen: PORT (on loopback), HOST:PORT, [IPV6]:PORT or unix:PATH. May be repeated")]
    listen: Vec<Endpoint>,

    /// Drop a client once no byte has moved for this long, such as 30s or "2 min" (off by default)
    #[arg(long, value_name = "DURATION", value_parser = values::timeout, allow_hyphen_values = true)]
    idle_timeout: Option<Duration>,

    /// How long to go on flushing after Ctrl-C or SIGTERM
    #[arg(long, value_name = "DURATION", value_parser = values::duration, allow_hyphen_values = true)]
    #[arg(default_value = "5s")]
    grace: Duration,

    /// Serve at most this many clients at once; the rest wait their turn
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_connections: Option<NonZeroUsize>,

    /// How many threads serve clients, at most 1024
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,

    /// Where to bind UDP sockets. Only the echo server has a flag for this.
    #[arg(skip)]
    pub udp: Vec<Endpoint>,
}

/// Serves clients until a signal says to finish. `spawn` puts a handler for them on each loop, and `options` are those
/// of each client's stream.
pub fn run<H: Handler<M>, M: 'static>(
    flags: &Flags,
    spawn: fn(&mut Group) -> Vec<Handle<H, M>>,
    options: StreamOptions,
) -> ExitCode {
    program::run(|| {
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            log::warn!("cannot raise the limit on open files: {error}");
        }
        Ok(serve(flags, spawn, options)?)
    })
}

fn serve<H: Handler<M>, M: 'static>(
    flags: &Flags,
    spawn: fn(&mut Group) -> Vec<Handle<H, M>>,
    options: StreamOptions,
) -> Result<(), Error> {
    let mut group = EventLoop::builder().grace(flags.grace).build_group(flags.threads.into())?;
    group.first().spawn(ShutdownOnCtrlC);
    let servers = spawn(&mut group);
    let mut options = listen_options(flags, options);
    if servers.len() > 1 {
        options = options.deal_to(servers.iter().map(Handle::address));
    }
    // If the server has stopped already, `run` says why.
    if let Ok(addresses) = group.first().with(&servers[0], |_, cx| listen(cx, flags, &options)) {
        for address in addresses? {
            // `println!` would panic on a closed pipe.
            let _ = writeln!(io::stdout(), "listening on {address}");
        }
    }
    group.run()
}

fn listen_options(flags: &Flags, stream: StreamOptions) -> ListenOptions {
    let stream = stream.nodelay(true).idle_timeout(flags.idle_timeout.unwrap_or(Duration::MAX));
    let mut options = ListenOptions::new().v6_only(is_v6_only(&flags.listen)).stream(stream);
    if let Some(most) = flags.max_connections {
        options = options.limit(ConnectionLimit::new(most.get()));
    }
    options
}

/// So that `0.0.0.0:7000` and `[::]:7000` can be given together, while `[::]:7000` alone serves both kinds.
fn is_v6_only(addresses: &[Endpoint]) -> bool {
    addresses.iter().filter(|address| address.as_unix().is_none()).count() > 1
}

/// Returns the addresses, with their real ports.
fn listen(cx: &mut Scope, flags: &Flags, options: &ListenOptions) -> Result<Vec<Endpoint>, Error> {
    let mut bound = Vec::new();
    for address in &flags.listen {
        let listener = cx.listen_with(address.clone(), options)?;
        bound.push(if address.as_unix().is_some() { address.clone() } else { cx.listener_addr(listener)?.into() });
    }
    for address in &flags.udp {
        let socket = cx.bind_udp_with(address.clone(), &UdpOptions::new().v6_only(is_v6_only(&flags.udp)))?;
        bound.push(cx.local_addr(socket)?.into());
    }
    Ok(bound)
}
