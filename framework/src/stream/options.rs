//! The settings of streams, and of the ways to open one.

use super::layer::{Layer, Recipe};
use crate::actor::desk::Desk;
use crate::driver::{Binding, Interface, SocketOptions, UdpBinding};
use crate::gauge::Gauge;
use crate::{Address, Endpoint};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

const KIB: usize = 1024;

/// The settings of one stream. Wherever one takes a time, [`Duration::MAX`] means never.
///
/// Give them to a listener with [`ListenOptions::stream`], to a connect with [`ConnectOptions::stream`], or change
/// them later with [`Scope::configure`](crate::Scope::configure).
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct StreamOptions {
    pub(crate) socket: SocketOptions,
    pub(crate) low_mark: usize,
    pub(crate) high_mark: usize,
    pub(crate) queue_limit: usize,
    pub(crate) stall_time: Duration,
    pub(crate) idle_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) flush_timeout: Duration,
    pub(crate) linger: Duration,
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self {
            socket: SocketOptions::default(),
            low_mark: 32 * KIB,
            high_mark: 64 * KIB,
            queue_limit: 64 * KIB * KIB,
            stall_time: Duration::MAX,
            idle_timeout: Duration::MAX,
            handshake_timeout: Duration::from_secs(30),
            flush_timeout: Duration::from_secs(30),
            linger: Duration::from_secs(2),
        }
    }
}

impl StreamOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `TCP_NODELAY`. The loop already gathers each turn's writes, so most programs want this. Streams
    /// other than TCP have no such delay. Default: off.
    pub fn nodelay(mut self, nodelay: bool) -> Self {
        self.socket.nodelay = Some(nodelay);
        self
    }

    /// Sends TCP keepalive probes after this much silence, in whole seconds from 1 to 32,767. Default: never.
    pub fn keepalive(mut self, idle: Duration) -> Self {
        self.socket.keepalive = Some(idle);
        self
    }

    /// Asks the system for a send buffer of this size. Default: the system's.
    pub fn send_buffer(mut self, bytes: usize) -> Self {
        self.socket.send_buffer = Some(bytes);
        self
    }

    /// Asks the system for a receive buffer of this size. Default: the system's.
    pub fn receive_buffer(mut self, bytes: usize) -> Self {
        self.socket.receive_buffer = Some(bytes);
        self
    }

    /// A stream whose `on_read` leaves this one's queue above `high` is paused until it drains to `low`.
    /// A `low` above `high` counts as `high`. Default: 32 KiB and 64 KiB.
    pub fn marks(mut self, low: usize, high: usize) -> Self {
        (self.low_mark, self.high_mark) = (low.min(high), high);
        self
    }

    /// A write that finds more than this queued aborts the stream with [`Overflow`](crate::ErrorKind::Overflow).
    /// A UDP socket only drops that datagram. Default: 64 MiB.
    pub fn queue_limit(mut self, bytes: usize) -> Self {
        self.queue_limit = bytes;
        self
    }

    /// How long this stream may keep others paused. After that it pauses no other until it has drained, and may run
    /// into its [limit](Self::queue_limit). A broadcast needs this, so that one member cannot hold up the rest.
    ///
    /// While the time runs, the write with which each source paused itself does not count against the limit: however
    /// many speak at once, a healthy reader survives. Default: never.
    pub fn stall_time(mut self, time: Duration) -> Self {
        self.stall_time = time;
        self
    }

    /// Ends the stream with [`IdleTimeout`](crate::ErrorKind::IdleTimeout) once no byte has moved in either direction
    /// for this long. Input that is waiting to be read counts as movement, unless the stream is paused while its own
    /// output is stuck. Output that is stuck in the system's buffer can take twice the time to notice. Default: never.
    pub fn idle_timeout(mut self, time: Duration) -> Self {
        self.idle_timeout = time;
        self
    }

    /// Ends the stream with [`HandshakeTimeout`](crate::ErrorKind::HandshakeTimeout) if its [layers](Layer) are not all
    /// ready this long after they started, however much moves meanwhile. Default: 30 s.
    pub fn handshake_timeout(mut self, time: Duration) -> Self {
        self.handshake_timeout = time;
        self
    }

    /// Aborts a closing stream with [`FlushTimeout`](crate::ErrorKind::FlushTimeout) once its peer has taken nothing
    /// for this long. Default: 30 s.
    pub fn flush_timeout(mut self, time: Duration) -> Self {
        self.flush_timeout = time;
        self
    }

    /// How long a closed stream waits for its peer to close too. Without that wait, late input would turn the close
    /// into a reset, which can destroy the last reply. Default: 2 s.
    pub fn linger(mut self, time: Duration) -> Self {
        self.linger = time;
        self
    }

    pub(crate) fn socket_for(&self, transport: Transport) -> SocketOptions {
        match transport {
            Transport::Tcp => self.socket,
            Transport::Unix | Transport::Udp => SocketOptions { nodelay: None, keepalive: None, ..self.socket },
            Transport::Pipe => SocketOptions::default(),
        }
    }
}

/// The settings of [`Scope::connect_with`](crate::Scope::connect_with).
#[derive(Debug, Clone)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) timeout: Duration,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) layers: Vec<Recipe>,
    pub(crate) stream: StreamOptions,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(30), source: None, layers: Vec::new(), stream: StreamOptions::default() }
    }
}

impl ConnectOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The time allowed for the look-up and all addresses together. An address that is not the last gets an equal
    /// part of what is left, and at most 5 s. Default: 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Connects from this local address. Port 0 lets the system choose the port.
    pub fn source(mut self, address: SocketAddr) -> Self {
        self.source = Some(address);
        self
    }

    /// Gives the stream the layer that `make` returns, on top of any named before.
    pub fn layer<L: Layer>(mut self, make: impl Fn() -> L + Send + Sync + 'static) -> Self {
        self.layers.push(Recipe::new(make));
        self
    }

    /// The settings of the stream.
    pub fn stream(mut self, options: StreamOptions) -> Self {
        self.stream = options;
        self
    }
}

/// The settings of [`Scope::listen_with`](crate::Scope::listen_with).
#[derive(Debug, Clone)]
#[must_use]
pub struct ListenOptions {
    pub(crate) binding: Binding,
    pub(crate) limit: Option<ConnectionLimit>,
    pub(crate) heirs: Vec<Arc<Desk>>,
    pub(crate) layers: Vec<Recipe>,
    pub(crate) stream: StreamOptions,
}

impl Default for ListenOptions {
    fn default() -> Self {
        Self {
            binding: Binding { backlog: u32::MAX, v6_only: false },
            limit: None,
            heirs: Vec::new(),
            layers: Vec::new(),
            stream: StreamOptions::default(),
        }
    }
}

impl ListenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many connections may wait to be accepted. Default: as many as the system allows.
    pub fn backlog(mut self, connections: u32) -> Self {
        self.binding.backlog = connections;
        self
    }

    /// Whether a listener on `[::]` refuses IPv4 clients. Default: it takes them, on every platform.
    pub fn v6_only(mut self, v6_only: bool) -> Self {
        self.binding.v6_only = v6_only;
        self
    }

    /// Counts accepted connections against `limit`. While it is full, new clients wait in the backlog.
    pub fn limit(mut self, limit: ConnectionLimit) -> Self {
        self.limit = Some(limit);
        self
    }

    /// Deals the connections to these handlers in turn, on whatever loops they are. Each gets its share in
    /// [`on_accept`](crate::Handler::on_accept). One that has stopped is passed over, and with none left clients are
    /// turned away. Default: the listener's owner gets them all.
    pub fn deal_to<M>(mut self, handlers: impl IntoIterator<Item = Address<M>>) -> Self {
        self.heirs = handlers.into_iter().map(|address| address.desk().clone()).collect();
        self
    }

    /// Gives each stream the layer that `make` returns, on top of any named before, ahead of its `on_accept`.
    pub fn layer<L: Layer>(mut self, make: impl Fn() -> L + Send + Sync + 'static) -> Self {
        self.layers.push(Recipe::new(make));
        self
    }

    /// The settings that each accepted stream starts with.
    pub fn stream(mut self, options: StreamOptions) -> Self {
        self.stream = options;
        self
    }
}

/// The settings of [`Scope::bind_udp_with`](crate::Scope::bind_udp_with).
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct UdpOptions {
    pub(crate) binding: UdpBinding,
    pub(crate) stream: StreamOptions,
}

impl UdpOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a socket on `[::]` is deaf to IPv4. Default: it hears both, on every platform.
    pub fn v6_only(mut self, v6_only: bool) -> Self {
        self.binding.v6_only = v6_only;
        self
    }

    /// Whether it may send to a broadcast address. Default: no.
    pub fn broadcast(mut self, broadcast: bool) -> Self {
        self.binding.broadcast = broadcast;
        self
    }

    /// Whether other sockets that ask for this may bind the same port, each to hear broadcasts and multicasts. Default: no.
    pub fn share_port(mut self, share: bool) -> Self {
        self.binding.is_shared = share;
        self
    }

    /// How many hops a datagram may travel. Default: the system's.
    pub fn ttl(mut self, hops: u8) -> Self {
        self.binding.ttl = Some(hops);
        self
    }

    /// How many hops a multicast may travel. Default: 1, the local network.
    pub fn multicast_ttl(mut self, hops: u8) -> Self {
        self.binding.multicast_ttl = hops;
        self
    }

    /// Whether its multicasts reach members on this machine too. Default: yes.
    pub fn multicast_loop(mut self, loops_back: bool) -> Self {
        self.binding.multicast_loop = loops_back;
        self
    }

    /// Where its multicasts leave. Default: [`Interface::Any`].
    pub fn multicast_interface(mut self, interface: Interface) -> Self {
        self.binding.multicast_interface = interface;
        self
    }

    /// Its buffers, marks, limit and timeouts.
    pub fn stream(mut self, options: StreamOptions) -> Self {
        self.stream = options;
        self
    }
}

/// The most connections that some listeners may have open together. Clones share one count, on any loop.
#[derive(Debug, Clone)]
pub struct ConnectionLimit(pub(crate) Arc<Gauge>);

impl ConnectionLimit {
    /// A connection counts from its accept until its socket is closed or released. A limit of zero counts as one.
    pub fn new(connections: usize) -> Self {
        Self(Arc::new(Gauge::new(connections.max(1))))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transport {
    Tcp,
    Unix,
    Udp,
    Pipe,
}

impl Transport {
    pub fn of(endpoint: &Endpoint) -> Self {
        if endpoint.as_unix().is_some() { Self::Unix } else { Self::Tcp }
    }

    /// It can be half-closed, and lingers.
    pub fn is_connection(self) -> bool {
        matches!(self, Self::Tcp | Self::Unix)
    }
}

/// What the streams of one listener share, until one of them is configured on its own.
#[derive(Clone)]
pub(crate) struct Settings {
    pub options: StreamOptions,
    /// The stream holds one place in it for as long as it has its socket.
    pub limit: Option<ConnectionLimit>,
    pub transport: Transport,
    /// For a stream that has just been accepted.
    pub layers: Vec<Recipe>,
}

impl Settings {
    pub fn new(options: StreamOptions, transport: Transport) -> Self {
        Self { options, limit: None, transport, layers: Vec::new() }
    }

    #[inline]
    pub fn socket(&self) -> SocketOptions {
        self.options.socket_for(self.transport)
    }

    pub fn leave_limit(&self) {
        self.limit.iter().for_each(|limit| limit.0.lower());
    }
}
