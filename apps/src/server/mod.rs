//! What both servers do around their handler: flags, listeners, TLS, metrics and signals.

mod datagrams;
#[cfg(unix)]
mod one_client;
mod recording;

pub use datagrams::UdpPlaces;

use crate::hangup::OnHangup;
use crate::{program, systemd, values};
use maypole::{
    AddressLimit, Builder, ConnectionLimit, Endpoint, Error, ErrorKind, Group, Handle, Handler, ListenOptions,
    MemoryBudget, QuicOptions, Result, Signal, StreamOptions,
};
use maypole_handlers::metrics::{self, Metrics};
use maypole_handlers::tls::{ServerCertificate, Tls};
use maypole_handlers::{Monitor, ProxyProtocol, ShutdownOnCtrlC};
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

const SLOW_CALLBACK: Duration = Duration::from_millis(100);

/// The flags that both servers take.
#[derive(Debug, clap::Args)]
pub struct Flags {
    /// The addresses of the program's own protocol. Each program gives it its help, from [`listen_help`].
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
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

    /// Close further connections from an address (IPv6: a /64) that has this many (off by default)
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_per_address: Option<NonZeroUsize>,

    /// The most memory for buffered input and output, over all threads, such as 32MiB, "1.5 GB" or none [default: 1GiB,
    /// or half of the machine's or container's memory if that is less]
    #[arg(long, value_name = "SIZE", value_parser = values::memory_limit, allow_hyphen_values = true)]
    memory_limit: Option<values::MemoryLimit>,

    /// Every connection starts with a PROXY header, version 1 or 2, whose address is then the client's
    #[arg(long)]
    proxy_protocol: bool,

    /// Serve /metrics for Prometheus and /health here, in the same forms as --listen, without TLS
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    metrics: Option<Endpoint>,

    /// With --metrics: also serve /dump, /dump.json and a live page at /. They show clients' addresses
    #[arg(long, requires = "metrics")]
    inspect: bool,
    /// How many threads serve clients, at most 1024
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,

    /// Print a line of counters to stderr this often, for each thread. SIGUSR1 then prints all that the server holds
    #[arg(long, value_name = "DURATION", value_parser = values::timeout, allow_hyphen_values = true)]
    stats: Option<Duration>,

    /// Speak TLS on every TCP and Unix listener, with the certificate chain in this file, the server's own first
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The private key of that certificate
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    #[command(flatten)]
    recording: recording::Flags,
}

impl Flags {
    /// Whether the server is only to replay a recording.
    pub fn is_replay(&self) -> bool {
        self.recording.is_replay()
    }

    /// For a program that no longer writes what it did when recordings had format 1.
    pub fn allow_other_output_than_in_format_1(&mut self) {
        self.recording.has_other_output = true;
    }

    fn budget(&self) -> Option<MemoryBudget> {
        match self.memory_limit {
            Some(limit) => limit.0.map(MemoryBudget::new),
            None if self.recording.must_repeat_anywhere() => Some(MemoryBudget::new(1 << 30)),
            None => Some(MemoryBudget::default()),
        }
    }
}

/// The help of `--listen`. Its default is not `clap`'s to fill in, since passed sockets take its place.
pub fn listen_help(default: &str) -> String {
    format!(
        "Where to listen: PORT (on loopback), HOST:PORT, [IPV6]:PORT or unix:PATH. May be repeated [default: {default}]"
    )
}

/// The places of one protocol: addresses to bind, and sockets that were passed.
#[derive(Debug)]
pub struct Places {
    addresses: Vec<Endpoint>,
    passed: Vec<systemd::PassedListener>,
}

impl Places {
    /// Whether there is nowhere to listen.
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty() && self.passed.is_empty()
    }
}

/// A server that is being set up.
#[derive(Debug)]
pub struct Server {
    /// Its loops, for the handlers to go on.
    pub group: Group,
    idle_timeout: Duration,
    /// What all listeners share.
    options: ListenOptions,
    /// With their real ports.
    bound: Vec<Endpoint>,
    /// The addresses of all flags for TCP.
    tcp_addresses: Vec<Endpoint>,
    /// Those that no protocol has claimed yet.
    passed: Vec<systemd::PassedListener>,
    /// A passed UDP socket or connection has been claimed.
    has_other_place: bool,
    #[cfg(unix)]
    has_proxy: bool,
    budget: Option<MemoryBudget>,
    certificate: Option<ServerCertificate>,
    /// With the same limits as `options`.
    quic: QuicOptions,
}

/// Lets `set_up` add handlers and listeners, and then serves clients until a signal says to finish.
pub fn run(flags: &Flags, builder: Builder, set_up: impl FnOnce(&mut Server) -> Result<(), Error>) -> ExitCode {
    program::run(|| {
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            log::warn!("cannot raise the limit on open files: {error}");
        }
        let passed = systemd::take_listeners()?;
        let service = systemd::Service::from_env()?;
        let mut server = Server::new(flags, builder, passed, &service)?;
        let metrics = server.places_named("metrics", flags.metrics.as_slice());
        match set_up(&mut server).and_then(|()| server.serve_metrics(metrics, flags.inspect)) {
            // A handler has stopped already, and `run` says why.
            Err(error) if error.kind() == ErrorKind::Gone => {}
            Err(error) => {
                drop(server);
                flags.recording.discard();
                return Err(error.into());
            }
            Ok(()) => {}
        }

        #[cfg(unix)]
        server.group.each(move |_, event_loop| event_loop.spawn(service.reporter()));
        if flags.recording.is_replay() {
            server.bound.clear();
        }
        for address in server.bound {
            // `println!` would panic on a closed pipe.
            let _ = writeln!(io::stdout(), "listening on {address}");
        }
        match server.group.run() {
            // The timeline's reader, such as `head`, has seen enough.
            Err(error) if flags.recording.is_replay() && error.kind() == ErrorKind::Io(io::ErrorKind::BrokenPipe) => {
                Ok(())
            }
            result => Ok(result?),
        }
    })
}

impl Server {
    fn new(
        flags: &Flags,
        builder: Builder,
        passed: Vec<systemd::PassedListener>,
        service: &systemd::Service,
    ) -> Result<Self, Error> {
        let mut options = ListenOptions::new();
        let mut quic = QuicOptions::new();
        if let Some(limit) = flags.max_connections.map(|most| ConnectionLimit::new(most.get())) {
            quic = quic.limit(limit.clone());
            options = options.limit(limit);
        }
        if let Some(limit) = flags.max_per_address.map(|most| AddressLimit::new(most.get())) {
            quic = quic.limit_per_address(limit.clone());
            options = if flags.proxy_protocol {
                options.limit_per_proxied_address(limit)
            } else {
                options.limit_per_address(limit)
            };
        }
        if flags.proxy_protocol {
            options = options.layer(ProxyProtocol::new);
        }
        let files = flags.tls_cert.as_ref().zip(flags.tls_key.as_ref());
        let certificate = files.map(|(chain, key)| ServerCertificate::unloaded(chain, key));
        if let Some(certificate) = &certificate {
            if !flags.recording.is_replay() {
                certificate.reload()?;
            }
            let config = Arc::new(certificate.server_config()?);
            options = options.layer(move || Tls::server(config.clone()));
        }
        let mut builder = builder.grace(flags.grace);
        let budget = flags.budget();
        builder = builder.memory_budget(budget.clone().unwrap_or_else(|| MemoryBudget::new(usize::MAX)));
        builder = builder.measure_time(flags.stats.is_some() || flags.inspect);
        if flags.stats.is_some() {
            builder = builder.slow_callback(SLOW_CALLBACK);
        }
        builder = flags.recording.apply(builder, budget.as_ref().map(MemoryBudget::limit));
        let mut group = builder.build_group(flags.threads.into())?;
        if let Some(period) = flags.stats {
            group.each(move |index, event_loop| {
                let monitor = Monitor::new().every(period).label(&format!("loop {index}"));
                event_loop.spawn(if cfg!(unix) && index == 0 { monitor.dump_group_on(Signal::User1) } else { monitor })
            });
        }
        group.first().spawn(ShutdownOnCtrlC);
        if cfg!(unix) {
            group.first().spawn(OnHangup::new(certificate.clone()).reporting_to(service.clone()));
        }
        Ok(Self {
            group,
            idle_timeout: flags.idle_timeout.unwrap_or(Duration::MAX),
            options,
            bound: Vec::new(),
            tcp_addresses: Vec::new(),
            has_other_place: false,
            passed,
            #[cfg(unix)]
            has_proxy: flags.proxy_protocol,
            budget,
            certificate,
            quic,
        })
    }

    /// That of `--memory-limit`, in bytes.
    pub fn memory_limit(&self) -> usize {
        self.budget.as_ref().map_or(usize::MAX, MemoryBudget::limit)
    }

    /// `addresses`, and the passed sockets of this name.
    pub fn places_named(&mut self, name: &str, addresses: &[Endpoint]) -> Places {
        self.tcp_addresses.extend_from_slice(addresses);
        Places {
            addresses: addresses.to_vec(),
            passed: self.passed.extract_if(.., |listener| listener.name() == name).collect(),
        }
    }

    /// Those of `--listen` and all passed sockets that are left. With no such flag, and no passed socket for the
    /// program's own protocol, `default`.
    pub fn main_places(&mut self, flags: &Flags, default: &str) -> Places {
        let has_none = flags.listen.is_empty() && self.passed.is_empty() && !self.has_other_place;
        let addresses = if has_none { vec![default.into()] } else { flags.listen.clone() };
        self.tcp_addresses.extend_from_slice(&addresses);
        Places { addresses, passed: std::mem::take(&mut self.passed) }
    }

    fn serve_metrics(&mut self, places: Places, shows_dump: bool) -> Result<(), Error> {
        if places.is_empty() {
            return Ok(());
        }
        let metrics = self.budget.iter().cloned().fold(Metrics::new(), Metrics::budget);
        let server = self.group.first().spawn(metrics.server().inspect(shows_dump));
        self.group.each(move |_, event_loop| event_loop.spawn(metrics.collector()));
        self.open(places, &server, &metrics::Server::listen_options())
    }

    /// Deals the clients of `places` to `handlers`, which are one on each loop, as streams with `options`.
    pub fn listen<H: Handler<M>, M: 'static>(
        &mut self,
        places: Places,
        handlers: &[Handle<H, M>],
        options: StreamOptions,
    ) -> Result<(), Error> {
        let stream = options.idle_timeout(self.idle_timeout);
        let mut options = self.options.clone().stream(stream);
        if handlers.len() > 1 {
            options = options.deal_to(handlers.iter().map(Handle::address));
        }
        self.open(places, &handlers[0], &options)
    }

    fn open<H: Handler<M>, M: 'static>(
        &mut self,
        places: Places,
        owner: &Handle<H, M>,
        options: &ListenOptions,
    ) -> Result<(), Error> {
        self.group.first().with(owner, |_, cx| {
            for address in places.addresses {
                let options = options.clone().v6_only(is_v6_only(&address, &self.tcp_addresses));
                let listener = cx.listen_with(address.clone(), &options)?;
                self.bound.push(if address.as_unix().is_some() { address } else { cx.listener_addr(listener)?.into() });
            }
            for listener in places.passed {
                let unknown = |error: io::Error| {
                    Error::new(ErrorKind::Io(error.kind()), "a passed socket has no address").caused_by(error)
                };
                self.bound.push(listener.endpoint().map_err(unknown)?);
                listener.adopt(cx, options)?;
            }
            Ok(())
        })?
    }
}

/// Whether `address` leaves IPv4 to another of `all`, so that `0.0.0.0:7000` and `[::]:7000` can be given together.
fn is_v6_only(address: &Endpoint, all: &[Endpoint]) -> bool {
    let Ok(own @ SocketAddr::V6(_)) = address.to_string().parse() else { return false };
    let others = all.iter().filter(|other| other.as_unix().is_none());
    let mut others = others.flat_map(|other| other.to_string().to_socket_addrs()).flatten();
    own.ip().is_unspecified() && own.port() != 0 && others.any(|other| other.is_ipv4() && other.port() == own.port())
}
