//! The settings of connects, listeners and UDP sockets.

use super::StreamOptions;
use crate::driver::{Binding, Interface, UdpBinding};
use crate::mailbox::address::Address;
use crate::mailbox::shared::MailboxShared;
use crate::stream::layer::{Layer, LayerFactory};
use crate::sync::address_counts::AddressCounts;
use crate::sync::semaphore::Semaphore;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// The settings of [`Scope::connect_with`](crate::Scope::connect_with).
#[derive(Debug, Clone)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) timeout: Duration,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) layers: Vec<LayerFactory>,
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

    /// Sets the total timeout for name resolution and all connection attempts. Default: 30 s.
    ///
    /// Each address except the last gets an equal share of the remaining time, up to 5 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Connects from this local address. Port 0 lets the OS choose the port.
    pub fn source(mut self, address: SocketAddr) -> Self {
        self.source = Some(address);
        self
    }

    /// Adds the layer that `make` returns to the stream, on top of any layers added earlier.
    pub fn layer<L: Layer>(mut self, make: impl Fn() -> L + Send + Sync + 'static) -> Self {
        self.layers.push(LayerFactory::new(make));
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
    pub(crate) address_limit: Option<AddressLimit>,
    pub(crate) proxied_limit: Option<AddressLimit>,
    pub(crate) stays_open: bool,
    pub(crate) targets: Vec<Arc<MailboxShared>>,
    pub(crate) layers: Vec<LayerFactory>,
    pub(crate) stream: StreamOptions,
}

impl Default for ListenOptions {
    fn default() -> Self {
        Self {
            binding: Binding { backlog: u32::MAX, v6_only: false },
            limit: None,
            address_limit: None,
            proxied_limit: None,
            stays_open: false,
            targets: Vec::new(),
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

    /// How many connections may wait to be accepted. Default: as many as the OS allows.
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

    /// Limits the TCP connections from each client address. A connection over `limit` is closed immediately, with no
    /// callback.
    pub fn limit_per_address(mut self, limit: AddressLimit) -> Self {
        self.address_limit = Some(limit);
        self
    }

    /// Limits the connections from each client address, for a listener behind a proxy.
    ///
    /// A connection is counted once a layer has [set its peer address](crate::Link::set_peer_addr). The proxy's own
    /// address is not counted. A connection over the limit fails with a [`Protocol`](crate::ErrorKind::Protocol) error.
    pub fn limit_per_proxied_address(mut self, limit: AddressLimit) -> Self {
        self.proxied_limit = Some(limit);
        self
    }

    /// Sets whether the listener keeps accepting during a shutdown, for example for health checks. Default: no.
    ///
    /// The listener still closes when its owner stops, so the owner must not stop in
    /// [`on_shutdown`](crate::Handler::on_shutdown).
    pub fn open_during_shutdown(mut self, stays_open: bool) -> Self {
        self.stays_open = stays_open;
        self
    }

    /// Distributes accepted connections round-robin among `handlers`, which may be on any loop.
    ///
    /// Each handler receives its connections in [`on_accept`](crate::Handler::on_accept). Stopped handlers are skipped.
    /// If all have stopped, new clients are rejected. Default: the listener's owner receives every connection.
    pub fn deal_to<M>(mut self, handlers: impl IntoIterator<Item = Address<M>>) -> Self {
        self.targets = handlers.into_iter().map(|address| address.shared().clone()).collect();
        self
    }

    /// Adds the layer that `make` returns to each accepted stream, before `on_accept`. It goes on top of any layers
    /// added earlier.
    pub fn layer<L: Layer>(mut self, make: impl Fn() -> L + Send + Sync + 'static) -> Self {
        self.layers.push(LayerFactory::new(make));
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

    /// Whether a socket on `[::]` refuses IPv4. Default: it takes both, on every platform.
    pub fn v6_only(mut self, v6_only: bool) -> Self {
        self.binding.v6_only = v6_only;
        self
    }

    /// Whether it may send to a broadcast address. Default: no.
    pub fn broadcast(mut self, broadcast: bool) -> Self {
        self.binding.broadcast = broadcast;
        self
    }

    /// Sets whether other sockets with this option may bind the same port. Each of them receives broadcasts and
    /// multicasts. Default: no.
    pub fn share_port(mut self, share: bool) -> Self {
        self.binding.is_shared = share;
        self
    }

    /// How many hops a datagram may travel. Default: the OS's.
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

    /// Sets the interface that multicast datagrams are sent from. Default: [`Interface::Any`].
    pub fn multicast_interface(mut self, interface: Interface) -> Self {
        self.binding.multicast_interface = interface;
        self
    }

    /// Sets the socket's buffer sizes, water marks, queue limit and timeouts.
    pub fn stream(mut self, options: StreamOptions) -> Self {
        self.stream = options;
        self
    }
}

/// A limit on the total number of open connections of one or more listeners. Clones share the count, even across loops.
#[derive(Debug, Clone)]
pub struct ConnectionLimit(pub(crate) Arc<Semaphore>);

impl ConnectionLimit {
    /// A connection counts from its accept until its socket is closed or released. A limit of zero counts as one.
    pub fn new(connections: usize) -> Self {
        Self(Arc::new(Semaphore::new(connections.max(1))))
    }
}

/// A limit on the open connections from each client address to one or more listeners.
///
/// Clones share the counts, even across loops.
///
/// A whole IPv6 /64 counts as one address, because a single client can own such a prefix.
#[derive(Debug, Clone)]
pub struct AddressLimit(pub(crate) Arc<AddressCounts>);

impl AddressLimit {
    /// A connection counts from its accept until its socket is closed or released. A limit of zero counts as one.
    pub fn new(connections: usize) -> Self {
        Self(Arc::new(AddressCounts::new(connections.max(1))))
    }
}
