//! The settings of a stream. `opening.rs` has those of the ways to open one, and `settings.rs` what a stream keeps of them.

mod opening;
mod settings;

pub use opening::{AddressLimit, ConnectOptions, ConnectionLimit, ListenOptions, UdpOptions};
pub(crate) use settings::{Settings, Transport};

use super::flow::rate::Rate;
use crate::driver::SocketOptions;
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
    pub(crate) read_timeout: Duration,
    pub(crate) byte_rate: Option<Rate>,
    pub(crate) frame_rate: Option<Rate>,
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
            read_timeout: Duration::MAX,
            byte_rate: None,
            frame_rate: None,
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

    /// Ends the stream once its peer has acknowledged nothing of what was sent for this long, or has had no room for it.
    ///
    /// A stream that keeps writing is never idle and sends no keepalive, so only this finds a vanished peer soon. Default: the
    /// OS's own time, about 15 minutes on Linux.
    ///
    /// macOS and Windows round it up to whole seconds, of at most a day, and count only what goes unacknowledged: there a
    /// peer that has no room stays. A system without the option logs one warning.
    ///
    /// A peer announces room only once it has read much of its buffer, so a short time also ends a slow reader.
    pub fn delivery_timeout(mut self, time: Duration) -> Self {
        self.socket.delivery_timeout = Some(time);
        self
    }

    /// Asks the OS for a send buffer of this size. Default: the OS's.
    pub fn send_buffer(mut self, bytes: usize) -> Self {
        self.socket.send_buffer = Some(bytes);
        self
    }

    /// Asks the OS for a receive buffer of this size. Default: the OS's.
    pub fn receive_buffer(mut self, bytes: usize) -> Self {
        self.socket.receive_buffer = Some(bytes);
        self
    }

    /// A stream whose `on_read` leaves this one's queue above `high` is paused until it drains to `low`.
    /// A `low` above `high` counts as `high`, and a `high` of `usize::MAX` pauses nobody.
    /// Default: 32 KiB and 64 KiB.
    pub fn marks(mut self, low: usize, high: usize) -> Self {
        self.low_mark = low.min(high);
        self.high_mark = high;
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
    /// output is stuck. Output that is stuck in the OS's buffer can take twice the time to notice. Default: never.
    pub fn idle_timeout(mut self, time: Duration) -> Self {
        self.idle_timeout = time;
        self
    }

    /// Aborts the stream with [`ReadTimeout`](crate::ErrorKind::ReadTimeout) once it has had no input for this long, however
    /// much is written to it. A protocol's keep-alive needs this.
    ///
    /// Time in which the loop [holds the stream back](crate::Scope::is_held_back) does not count, and time in which its
    /// handler [pauses](crate::Scope::pause) it does. It runs from the connection until `on_eof`. Default: never.
    pub fn read_timeout(mut self, time: Duration) -> Self {
        self.read_timeout = time;
        self
    }

    /// Reads at most `per_second` bytes a second from the socket, after the first `burst`. Time without input earns the
    /// burst back. A faster peer is slowed down and loses nothing, except that the OS drops datagrams.
    ///
    /// Zero counts as one, and a handshake is counted but not slowed. Default: `u64::MAX` a second, which means no limit.
    pub fn read_rate(mut self, per_second: u64, burst: u64) -> Self {
        self.byte_rate = Rate::new(per_second, burst);
        self
    }

    /// Like [`read_rate`](Self::read_rate), for the calls to `on_read` or `on_datagram`: lines, frames or messages.
    pub fn frame_rate(mut self, per_second: u64, burst: u64) -> Self {
        self.frame_rate = Rate::new(per_second, burst);
        self
    }

    /// Ends the stream with [`HandshakeTimeout`](crate::ErrorKind::HandshakeTimeout) if its [layers](crate::Layer) are
    /// not all ready this long after they started, however much moves meanwhile. Default: 30 s.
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
    ///
    /// It is also how long a paused stream whose peer has reset it waits to be resumed, if it has input left.
    pub fn linger(mut self, time: Duration) -> Self {
        self.linger = time;
        self
    }

    pub(crate) fn socket_for(&self, transport: Transport) -> SocketOptions {
        match transport {
            Transport::Tcp => self.socket,
            Transport::Unix | Transport::Udp => {
                SocketOptions { nodelay: None, keepalive: None, delivery_timeout: None, ..self.socket }
            }
            Transport::Pipe | Transport::Quic | Transport::QuicConnection => SocketOptions::default(),
        }
    }
}
