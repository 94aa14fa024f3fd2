//! The settings of a stream. `opening.rs` has those of the ways to open one, and `settings.rs` what a stream keeps of them.

mod opening;
mod settings;

pub use opening::{AddressLimit, ConnectOptions, ConnectionLimit, ListenOptions, UdpOptions};
pub(crate) use settings::{Settings, Transport};

use crate::driver::SocketOptions;
use std::time::Duration;

const KIB: usize = 1024;
pub(crate) const DEFAULT_QUEUE_LIMIT: usize = 64 * KIB * KIB;
pub(crate) const DEFAULT_FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(60);

/// The settings of one stream. For every duration, [`Duration::MAX`] means never.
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
    /// The program has chosen that, if only the default value.
    pub(crate) has_own_limit: bool,
    pub(crate) task_limit: Option<usize>,
    pub(crate) stall_time: Duration,
    pub(crate) idle_timeout: Duration,
    pub(crate) read_timeout: Duration,
    pub(crate) byte_rate: Option<Rate>,
    pub(crate) frame_rate: Option<Rate>,
    pub(crate) handshake_timeout: Duration,
    pub(crate) flush_timeout: Duration,
    pub(crate) linger: Duration,
    pub(crate) reset_unless_closed: bool,
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self {
            socket: SocketOptions { nodelay: Some(true), keepalive: Some(KEEPALIVE), ..SocketOptions::default() },
            low_mark: 32 * KIB,
            high_mark: 64 * KIB,
            queue_limit: DEFAULT_QUEUE_LIMIT,
            has_own_limit: false,
            task_limit: None,
            stall_time: Duration::MAX,
            idle_timeout: Duration::MAX,
            read_timeout: Duration::MAX,
            byte_rate: None,
            frame_rate: None,
            handshake_timeout: Duration::from_secs(30),
            flush_timeout: DEFAULT_FLUSH_TIMEOUT,
            linger: Duration::from_secs(2),
            reset_unless_closed: false,
        }
    }
}

impl StreamOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `TCP_NODELAY`. Default: on, since the loop already batches each turn's writes.
    pub fn nodelay(mut self, nodelay: bool) -> Self {
        self.socket.nodelay = Some(nodelay);
        self
    }

    /// Sends TCP keepalive probes after this much silence, in whole seconds from 1 to 32,767. Default: 60 s.
    ///
    /// Up to six probes are sent. The interval between them is a sixth of this time, clamped to between 1 and 10 s. A
    /// peer that answers none is dropped, so by default a silent peer that has vanished is detected after two minutes.
    /// A live peer's OS answers the probes, even if the peer does not read.
    pub fn keepalive(mut self, idle: Duration) -> Self {
        self.socket.keepalive = Some(idle);
        self
    }

    /// Closes the stream when sent data stays unacknowledged, or the peer's receive window stays full, for this long.
    ///
    /// No keepalive probes are sent while data is unacknowledged. Default: the OS's timeout, which does not apply to a
    /// full window. On Linux that is about 15 minutes.
    ///
    /// macOS and Windows round the time up to whole seconds, and cap it at one day. They count only unacknowledged
    /// data, so a full receive window does not close the stream there. On a system without this socket option, one
    /// warning is logged.
    ///
    /// A peer reopens its receive window only after reading much of its buffer, so a short timeout also disconnects
    /// slow readers. On Linux this time also replaces [keepalive's](Self::keepalive) count of probes.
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

    /// Sets the low-water and high-water marks of the write queue, for backpressure. Default: 32 KiB and 64 KiB.
    ///
    /// A write that leaves this queue above `high` [pauses the stream that caused it](crate::Scope::write). Reading
    /// resumes when the queue has drained to `low`.
    ///
    /// A `low` above `high` is treated as `high`. A `high` of `usize::MAX` never pauses any stream.
    #[doc(alias("watermarks", "high_water_mark"))]
    pub fn marks(mut self, low: usize, high: usize) -> Self {
        self.low_mark = low.min(high);
        self.high_mark = high;
        self
    }

    /// Sets the hard limit of the write queue, in bytes. Default: 64 MiB.
    ///
    /// A write made while more than this is already queued aborts the stream with
    /// [`Overflow`](crate::ErrorKind::Overflow). A UDP socket drops the datagram instead. The answers of an accepted
    /// stream's own tasks do not count, since the [task limit](Self::task_limit) bounds them. Unless this is
    /// called, a pipe or an outbound connection also takes the results of other streams' tasks, and their input for a
    /// second after it fills, since each such write pauses its source. It then also pauses those whose messages lead
    /// to it, and meanwhile takes four times the limit, or more behind a chain of handlers.
    pub fn queue_limit(mut self, bytes: usize) -> Self {
        self.queue_limit = bytes;
        self.has_own_limit = true;
        self
    }

    /// Pauses the stream while this many of the [tasks](crate::Scope#futures-requests-and-jobs) that it has started are
    /// under way. Default: 64, and 4,096 for a UDP socket. Zero is treated as one.
    ///
    /// A task counts once for each 16 KiB of the input that started it. A connection's job counts 16 times if over 64
    /// jobs are waiting for a thread.
    ///
    /// A task may be waiting for later input from the same stream, so a fixed limit could deadlock. The limit therefore
    /// doubles, up to 16,384, after each second in which the stream is paused and no task ends. At that maximum, if no
    /// task ends for the [flush timeout](Self::flush_timeout), the stream fails with
    /// [`Overflow`](crate::ErrorKind::Overflow). A UDP socket reports that to `on_error`, and stays paused.
    ///
    /// Many streams may wait for one slow resource, so:
    ///
    /// - Neither happens while paused streams' older tasks of the same type are ending.
    /// - If most of its tasks are jobs or [requests](crate::Scope::spawn_request), each doubling after the second waits
    ///   a second longer for each 4,096 of those that other paused streams have.
    /// - While the memory budget is full, a stream with this many tasks, and at least 64, is at the maximum.
    /// - After 10 s, doublings are undone if tasks end while the stream is paused.
    pub fn task_limit(mut self, tasks: usize) -> Self {
        self.task_limit = Some(tasks.max(1));
        self
    }

    /// Sets how long this stream's full write queue may keep other streams paused. Default: no limit.
    ///
    /// After this time, the stream pauses no others until its queue has drained, so the queue may reach its
    /// [limit](Self::queue_limit). Use this for broadcasts, so that one slow receiver cannot block the rest.
    ///
    /// Until the time is up, the write that caused each sender to be paused does not count against the queue limit. A
    /// receiver that takes them all in time is therefore not aborted, however many senders write at once.
    pub fn stall_time(mut self, time: Duration) -> Self {
        self.stall_time = time;
        self
    }

    /// Closes the stream with [`IdleTimeout`](crate::ErrorKind::IdleTimeout) when nothing has been sent or received for
    /// this long. Default: never.
    ///
    /// The timeout also runs while the handler has [paused](crate::Scope::pause) the stream. If the loop has paused it,
    /// waiting input counts as activity, unless the stream also has queued output. The close can come an eighth of
    /// this time late, since the OS must be asked whether output has moved.
    pub fn idle_timeout(mut self, time: Duration) -> Self {
        self.idle_timeout = time;
        self
    }

    /// Aborts the stream with [`ReadTimeout`](crate::ErrorKind::ReadTimeout) once it has had no input for this long,
    /// however much is written to it. A protocol's keep-alive needs this.
    ///
    /// The timeout runs from when the stream connects until `on_eof`. It excludes time during which
    /// [the loop has paused the stream](crate::Scope::has_backpressure). It includes time during which the handler has
    /// [paused](crate::Scope::pause) it. Default: never.
    pub fn read_timeout(mut self, time: Duration) -> Self {
        self.read_timeout = time;
        self
    }

    /// Limits reading from the socket to `per_second` bytes a second, after an initial `burst` of bytes.
    ///
    /// The burst allowance refills while there is no input. A faster peer is slowed down and loses no data, except that
    /// the OS drops excess datagrams, and that a peer's reset leaves its input only the [linger time](Self::linger).
    /// A new rate applies at once: earlier input uses up its burst at most.
    ///
    /// Zero is treated as one. Handshake bytes count against the rate, but are not delayed. Default: `u64::MAX` a
    /// second, which means no limit.
    pub fn read_rate(mut self, per_second: u64, burst: u64) -> Self {
        self.byte_rate = Rate::new(per_second, burst);
        self
    }

    /// Like [`read_rate`](Self::read_rate), for the calls to `on_read` or `on_datagram`: lines, frames or messages.
    pub fn frame_rate(mut self, per_second: u64, burst: u64) -> Self {
        self.frame_rate = Rate::new(per_second, burst);
        self
    }

    /// Closes the stream with [`HandshakeTimeout`](crate::ErrorKind::HandshakeTimeout) if its [layers](crate::Layer)
    /// have not all finished their handshakes this long after starting. Traffic does not extend the time.
    /// Default: 30 s.
    pub fn handshake_timeout(mut self, time: Duration) -> Self {
        self.handshake_timeout = time;
        self
    }

    /// Aborts a closing stream with [`FlushTimeout`](crate::ErrorKind::FlushTimeout) once its peer has taken nothing
    /// for this long. Default: 30 s. As with the idle timeout, that can come an eighth late. The OS shows a reader's
    /// progress in steps of up to its receive buffer, so one that takes only a few KB a second seems to take nothing.
    ///
    /// A stream that [waits for its tasks](crate::Scope::close_after_tasks) closes with the same error once they have
    /// sent nothing for this long. A pipe waits for its jobs and requests however long they take.
    pub fn flush_timeout(mut self, time: Duration) -> Self {
        self.flush_timeout = time;
        self
    }

    /// Sets how long a closed stream waits for its peer to close too. Default: 2 s.
    ///
    /// Without this wait, late input would turn the close into a reset, and the peer could lose the last reply.
    ///
    /// The same time applies when a paused stream with undelivered input is reset by its peer. The stream waits this
    /// long to be resumed. If its handler goes on writing to it, its remaining input is delivered for this long at most.
    pub fn linger(mut self, time: Duration) -> Self {
        self.linger = time;
        self
    }

    /// Makes every end of the output a reset, except that of [`close`](crate::Scope::close),
    /// [`shutdown_write`](crate::Scope::shutdown_write) or [`close_after_tasks`](crate::Scope::close_after_tasks).
    /// Default: off.
    ///
    /// Use it where only the EOF tells the peer that a reply is whole. Otherwise the owner's stop sends an EOF too,
    /// and so does an idle timeout or a shutdown unless a task's answer is still to come. Only TCP and QUIC have a
    /// reset, and a layer with a closing handshake sends that instead.
    pub fn reset_unless_closed(mut self, reset: bool) -> Self {
        self.reset_unless_closed = reset;
        self
    }

    pub(crate) fn socket_for(&self, transport: Transport) -> SocketOptions {
        match transport {
            Transport::Tcp => self.socket,
            Transport::Unix | Transport::Udp => {
                SocketOptions { nodelay: None, keepalive: None, delivery_timeout: None, ..self.socket }
            }
            Transport::Pipe | Transport::Carried(_) => SocketOptions::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Rate {
    pub per_second: u64,
    pub burst: u64,
}

impl Rate {
    /// `None` for no limit.
    fn new(per_second: u64, burst: u64) -> Option<Self> {
        (per_second != u64::MAX).then_some(Self { per_second: per_second.max(1), burst: burst.max(1) })
    }
}
