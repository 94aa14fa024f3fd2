//! What both servers do around their handler: flags, listeners, logs, signals and the exit code.

use crate::values;
use maypole::{ConnectionLimit, Endpoint, Error, EventLoop, Handler, ListenOptions, Result, Scope, StreamOptions};
use maypole_handlers::ShutdownOnCtrlC;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

/// The flags that both servers take.
#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Where to listen: PORT (on loopback), HOST:PORT or \[IPV6\]:PORT. May be repeated
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    #[arg(help = "Where to listen: PORT (on loopback), HOST:PORT or [IPV6]:PORT. May be repeated")]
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
}

/// Serves clients with `handler` until a signal says to finish. `options` are those of each client's stream.
pub fn run(flags: &Flags, handler: impl Handler, options: StreamOptions) -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn")).format_target(false).init();
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        log::warn!("cannot raise the limit on open files: {error}");
    }
    match serve(flags, handler, options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Here and below, `println!` would panic on a closed pipe.
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn serve(flags: &Flags, handler: impl Handler, options: StreamOptions) -> Result<(), Error> {
    let mut event_loop = EventLoop::builder().grace(flags.grace).build()?;
    event_loop.spawn(ShutdownOnCtrlC);
    let server = event_loop.spawn(handler);
    // If the server has stopped already, `run` says why.
    if let Ok(addresses) = event_loop.with(&server, |_, cx| listen(cx, flags, options)) {
        for address in addresses? {
            let _ = writeln!(io::stdout(), "listening on {address}");
        }
    }
    event_loop.run()
}

fn listen(cx: &mut Scope, flags: &Flags, stream: StreamOptions) -> Result<Vec<SocketAddr>, Error> {
    let stream = stream.nodelay(true).idle_timeout(flags.idle_timeout.unwrap_or(Duration::MAX));
    // So that `0.0.0.0:7000` and `[::]:7000` can be given together, while `[::]:7000` alone serves both kinds.
    let mut options = ListenOptions::new().v6_only(flags.listen.len() > 1).stream(stream);
    if let Some(most) = flags.max_connections {
        options = options.limit(ConnectionLimit::new(most.get()));
    }
    let bind = |endpoint: &Endpoint| cx.listen_with(endpoint.clone(), &options).and_then(|id| cx.listener_addr(id));
    flags.listen.iter().map(bind).collect()
}
