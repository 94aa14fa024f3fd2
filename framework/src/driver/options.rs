//! What the loop asks of a socket.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

/// `None` leaves the OS's setting alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(crate) struct SocketOptions {
    pub nodelay: Option<bool>,
    /// `Duration::MAX` turns it off.
    pub keepalive: Option<Duration>,
    /// `Duration::MAX` leaves it to the OS.
    pub delivery_timeout: Option<Duration>,
    pub send_buffer: Option<usize>,
    pub receive_buffer: Option<usize>,
}

/// When a silent peer is probed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Keepalive {
    pub idle: Duration,
    pub interval: Duration,
}

impl Keepalive {
    /// The peer is dropped once it has answered none of this many.
    pub const PROBES: u32 = 6;

    /// `None` for never.
    pub fn after(idle: Duration) -> Option<Self> {
        // Linux takes whole seconds up to this many.
        let seconds = Some(idle).filter(|&idle| idle != Duration::MAX)?.as_secs().clamp(1, 32_767);
        let interval = (seconds / u64::from(Self::PROBES)).clamp(1, 10);
        Some(Self { idle: Duration::from_secs(seconds), interval: Duration::from_secs(interval) })
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Binding {
    pub backlog: u32,
    pub v6_only: bool,
}

/// A network interface, for multicast.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interface {
    /// The one that the OS's routes choose.
    Any,
    /// For IPv4: the one that has this address.
    Address(Ipv4Addr),
    /// For IPv6: the one that has this index.
    Index(u32),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct UdpBinding {
    pub v6_only: bool,
    pub broadcast: bool,
    pub is_shared: bool,
    /// Where the OS can: a datagram that is too large for its path is lost, and never sent in fragments.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub is_unfragmented: bool,
    pub ttl: Option<u8>,
    pub multicast_ttl: u8,
    pub multicast_loop: bool,
    pub multicast_interface: Interface,
}

impl Default for UdpBinding {
    fn default() -> Self {
        let multicast_interface = Interface::Any;
        Self {
            v6_only: false,
            broadcast: false,
            is_shared: false,
            is_unfragmented: false,
            ttl: None,
            multicast_ttl: 1,
            multicast_loop: true,
            multicast_interface,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum UdpCommand {
    Connect(SocketAddr),
    Join(IpAddr, Interface),
    Leave(IpAddr, Interface),
}
