//! The settings of QUIC, and what quinn is given for them.

use super::congestion;
use super::keepalive::PINGS_PER_TIMEOUT;
use super::resets::Secret;
use crate::source::quic::seam::ChannelSettings;
use crate::stream::{AddressLimit, ConnectionLimit, StreamOptions};
use quinn_proto::{IdleTimeout, TransportConfig, VarInt};
use std::sync::Arc;
use std::time::Duration;

/// So many streams can fill a connection's window with their input.
pub(super) const STREAMS_IN_WINDOW: usize = 4;
/// What a connection's datagrams may take in each direction.
pub(super) const DATAGRAM_BUFFER: usize = 256 * 1024;
/// quinn adds times to the clock unchecked.
const LONGEST_TIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The settings of [`listen_quic`](crate::Scope::listen_quic) and [`connect_quic`](crate::Scope::connect_quic).
#[derive(Debug, Clone)]
#[must_use]
pub struct QuicOptions {
    idle_timeout: Duration,
    keepalive: Duration,
    pub(super) handshake_timeout: Duration,
    streams: u32,
    pub(super) window: u32,
    stream: StreamOptions,
    pub(super) server_name: Option<String>,
    pub(super) limit: Option<ConnectionLimit>,
    pub(super) address_limit: Option<AddressLimit>,
    pub(super) handshakes: usize,
    pub(super) v6_only: bool,
    pub(super) reset_secret: Option<Secret>,
}

impl Default for QuicOptions {
    fn default() -> Self {
        Self {
            idle_timeout: Duration::from_secs(30),
            keepalive: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(10),
            streams: 100,
            window: 4 * 1024 * 1024,
            stream: StreamOptions::new(),
            server_name: None,
            limit: None,
            address_limit: None,
            handshakes: 256,
            v6_only: false,
            reset_secret: None,
        }
    }
}

impl QuicOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends a connection as [`IdleTimeout`](crate::ErrorKind::IdleTimeout) when no packet has come for this long. The
    /// shorter of the two ends' times holds. Default: 30 s.
    pub fn idle_timeout(mut self, time: Duration) -> Self {
        self.idle_timeout = time;
        self
    }

    /// Sends a ping after this long without a packet, or after a third of either end's idle timeout if that is
    /// less. Default: 10 s.
    ///
    /// With pings, only a dead peer times out, and routers keep the path open. [`Duration::MAX`] disables them.
    pub fn keepalive(mut self, interval: Duration) -> Self {
        self.keepalive = interval;
        self
    }

    /// How long a handshake may take. For a client that includes looking up the name. Default: 10 s.
    pub fn handshake_timeout(mut self, time: Duration) -> Self {
        self.handshake_timeout = time;
        self
    }

    /// How many two-way streams the peer may have open at once on a connection, and how many one-way streams. Up to a
    /// seventh more are let in, and further ones wait. Each costs a few dozen bytes even while it is not in use.
    /// Default: 100. At most 65,536.
    pub fn stream_limit(mut self, streams: u32) -> Self {
        self.streams = streams.min(1 << 16);
        self
    }

    /// Sets how many bytes a connection buffers in each direction: unread input, and unacknowledged output.
    ///
    /// One stream's input may use a quarter of the window, so a stream receives at most that much per round trip.
    /// Paused streams can have seven more windows, unless memory is tight, so that they hold up no others.
    /// Default: 4 MiB. From 16 KiB to 1 GiB.
    pub fn window(mut self, bytes: usize) -> Self {
        self.window = bytes.clamp(16 * 1024, 1 << 30) as u32;
        self
    }

    /// The settings of each stream of a connection. Those of a TCP socket have no effect.
    pub fn stream(mut self, options: StreamOptions) -> Self {
        self.stream = options;
        self
    }

    /// For a client: the name that the server's certificate must have. Default: the host that it connects to.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    /// For a listener: refuses connections beyond this limit. Handshakes in progress count as connections.
    /// Default: 10,000 for each listener.
    pub fn limit(mut self, limit: ConnectionLimit) -> Self {
        self.limit = Some(limit);
        self
    }

    /// For a listener: refuses further connections from an address that has this many. Each client must then first
    /// prove its address, which takes one more round trip. Default: no limit.
    pub fn limit_per_address(mut self, limit: AddressLimit) -> Self {
        self.address_limit = Some(limit);
        self
    }

    /// For a listener: limits the number of handshakes in progress. Default: 256.
    ///
    /// Further clients get no answer, and retry automatically. Once a quarter of the limit is in use, clients must
    /// first validate their address, so that spoofed addresses cannot use up the rest.
    pub fn handshake_limit(mut self, handshakes: usize) -> Self {
        self.handshakes = handshakes.max(1);
        self
    }

    /// For a listener on an IPv6 address: whether it accepts only IPv6 clients. Default: no.
    pub fn v6_only(mut self, v6_only: bool) -> Self {
        self.v6_only = v6_only;
        self
    }

    /// For a listener: the secret with which, after a restart on the same address, it tells its former clients at once
    /// that their connections are gone. Use at least 16 random bytes, and give no two running servers the same.
    ///
    /// On Linux the default lasts until the machine is rebooted or renamed. Elsewhere there is none, and those clients
    /// wait for their idle timeout.
    pub fn reset_secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.reset_secret = Some(Secret::new(secret.as_ref()));
        self
    }

    /// quinn tells the peer of free places only once they are over an eighth of its limit. The loop has the same limit,
    /// since streams that nobody reads would use up the connection's window.
    fn most_streams(&self) -> u32 {
        self.streams + self.streams / 7
    }

    pub(super) fn transport(&self) -> Arc<TransportConfig> {
        let streams = VarInt::from_u32(self.most_streams());
        let mut config = TransportConfig::default();
        config
            .max_idle_timeout(finite(self.idle_timeout).and_then(|time| IdleTimeout::try_from(time).ok()))
            .congestion_controller_factory(Arc::new(congestion::Factory::default()))
            .max_concurrent_bidi_streams(streams)
            .max_concurrent_uni_streams(streams)
            .receive_window(VarInt::from_u32(self.window))
            .stream_receive_window(VarInt::from_u32(self.window / STREAMS_IN_WINDOW as u32))
            .send_window(self.window.into())
            .datagram_receive_buffer_size(Some(DATAGRAM_BUFFER))
            .datagram_send_buffer_size(DATAGRAM_BUFFER);
        Arc::new(config)
    }

    pub(super) fn for_connections(&self) -> ConnectionSettings {
        ConnectionSettings {
            accepted: ChannelSettings::new(self.stream.clone(), false),
            opened: ChannelSettings::new(self.stream.clone(), true),
            window: self.window as usize,
            stream_limit: self.most_streams(),
            handshake_timeout: self.handshake_timeout,
            keepalive: finite(self.keepalive).and_then(|time| finite(time.min(self.idle_timeout / PINGS_PER_TIMEOUT))),
        }
    }
}

/// What a connection keeps of the options.
#[derive(Clone)]
pub(super) struct ConnectionSettings {
    pub accepted: ChannelSettings,
    pub opened: ChannelSettings,
    pub window: usize,
    pub stream_limit: u32,
    pub handshake_timeout: Duration,
    pub keepalive: Option<Duration>,
}

/// Never zero, which to QUIC means never.
fn finite(time: Duration) -> Option<Duration> {
    (time < LONGEST_TIME).then(|| time.max(Duration::from_millis(1)))
}
