//! What a simulated network does wrong by itself.

use std::ops::RangeInclusive;
use std::time::Duration;

const KIB: usize = 1024;

/// A fault that comes about once in `every`, and lasts for up to `longest`.
#[derive(Debug, Clone, Copy)]
pub(super) struct FaultRate {
    pub every: Duration,
    pub longest: Duration,
}

impl FaultRate {
    const NEVER: Self = Self { every: Duration::MAX, longest: Duration::ZERO };
}

/// The faults that a [`Sim`](crate::sim::Sim) draws from its seed.
///
/// A chance is a probability from 0 to 1. An interval is the mean time between faults, and is at least 1 ms. An
/// interval of [`Duration::MAX`] means never. A fault whose longest duration is `Duration::MAX` never ends. A random
/// fault never ends a fault that the test started explicitly.
#[derive(Debug, Clone)]
#[must_use]
pub struct Faults {
    pub(super) latency: RangeInclusive<Duration>,
    pub(super) bandwidth: u64,
    pub(super) buffers: RangeInclusive<usize>,
    pub(super) split_reads: f64,
    pub(super) short_writes: f64,
    pub(super) lag: Duration,
    pub(super) job_time: RangeInclusive<Duration>,
    pub(super) refusals: f64,
    pub(super) segment_losses: f64,
    pub(super) losses: f64,
    pub(super) duplicates: f64,
    pub(super) reorderings: f64,
    pub(super) resets: FaultRate,
    pub(super) shortages: FaultRate,
    pub(super) partitions: FaultRate,
    pub(super) crashes: FaultRate,
}

impl Default for Faults {
    fn default() -> Self {
        Self::none()
    }
}

impl Faults {
    /// A perfect network with 1 ms of latency and 256 KiB buffers, where jobs take up to 10 ms. This is the default.
    pub fn none() -> Self {
        let millis = Duration::from_millis;
        Self {
            latency: millis(1)..=millis(1),
            bandwidth: u64::MAX,
            buffers: 256 * KIB..=256 * KIB,
            split_reads: 0.0,
            short_writes: 0.0,
            lag: Duration::ZERO,
            job_time: Duration::ZERO..=millis(10),
            refusals: 0.0,
            segment_losses: 0.0,
            losses: 0.0,
            duplicates: 0.0,
            reorderings: 0.0,
            resets: FaultRate::NEVER,
            shortages: FaultRate::NEVER,
            partitions: FaultRate::NEVER,
            crashes: FaultRate::NEVER,
        }
    }

    /// Enables the faults that do not break connections.
    ///
    /// These are up to 20 ms of latency, 10 MB/s of bandwidth, buffers of 1 to 64 KiB and 2 ms of lag. A quarter of
    /// reads and writes are partial. Datagrams are lost, duplicated and reordered, each with a chance of one in twenty.
    pub fn mild() -> Self {
        Self::none()
            .latency(Duration::from_micros(100)..=Duration::from_millis(20))
            .bandwidth(10_000_000)
            .buffers(KIB..=64 * KIB)
            .split_reads(0.25)
            .short_writes(0.25)
            .lag(Duration::from_millis(2))
            .lost_datagrams(0.05)
            .repeated_datagrams(0.05)
            .reordered_datagrams(0.05)
    }

    /// Enables the faults of [`mild`](Self::mild), plus faults that break connections.
    ///
    /// One connection in twenty is refused. A reset, a file descriptor shortage and a partition each occur about every
    /// 5 s, and a crash about every 20 s. They last for up to 2 s.
    pub fn harsh() -> Self {
        let every = Duration::from_secs(5);
        let longest = Duration::from_secs(2);
        Self::mild()
            .refusals(0.05)
            .resets(every)
            .descriptor_shortages(every, longest)
            .partitions(every, longest)
            .crashes(4 * every, longest)
    }

    /// How long each packet takes between two hosts. A stream's bytes still arrive in order.
    pub fn latency(mut self, range: RangeInclusive<Duration>) -> Self {
        self.latency = range;
        self
    }

    /// How many bytes each host can send in a second.
    pub fn bandwidth(mut self, bytes: u64) -> Self {
        self.bandwidth = bytes.max(1);
        self
    }

    /// The size of each new TCP socket's send and receive buffer, unless its options give one.
    pub fn buffers(mut self, bytes: RangeInclusive<usize>) -> Self {
        self.buffers = bytes;
        self
    }

    /// The chance that a read gets only part of what has arrived.
    pub fn split_reads(mut self, chance: f64) -> Self {
        self.split_reads = chance;
        self
    }

    /// The chance that a socket takes only part of what it has room for.
    pub fn short_writes(mut self, chance: f64) -> Self {
        self.short_writes = chance;
        self
    }

    /// Sets the maximum delay before a host wakes up.
    ///
    /// Events accumulate during the delay, and are delivered in any order. Some turns also end early, as when the
    /// budget of a [pump](crate::EventLoop::pump) runs out.
    pub fn lag(mut self, most: Duration) -> Self {
        self.lag = most;
        self
    }

    /// How long a [job](crate::Scope::spawn_job) takes, once a thread is free. Its code runs at the end of that time.
    pub fn job_time(mut self, range: RangeInclusive<Duration>) -> Self {
        self.job_time = range;
        self
    }

    /// The chance that a connection is refused although something listens.
    pub fn refusals(mut self, chance: f64) -> Self {
        self.refusals = chance;
        self
    }

    /// The chance that a TCP segment between two hosts is lost.
    ///
    /// The segment is retransmitted after 200 ms, or after 1 s when connecting, and later data waits for it. The delay
    /// doubles with each further loss, at most six times.
    pub fn lost_segments(mut self, chance: f64) -> Self {
        self.segment_losses = chance;
        self
    }

    /// The chance that a datagram between two hosts never arrives.
    pub fn lost_datagrams(mut self, chance: f64) -> Self {
        self.losses = chance;
        self
    }

    /// The chance that a datagram between two hosts arrives twice.
    pub fn repeated_datagrams(mut self, chance: f64) -> Self {
        self.duplicates = chance;
        self
    }

    /// The chance that a datagram between two hosts is held back, for up to ten times the longest latency.
    pub fn reordered_datagrams(mut self, chance: f64) -> Self {
        self.reorderings = chance;
        self
    }

    /// How often one connection is reset at both ends.
    pub fn resets(mut self, every: Duration) -> Self {
        self.resets.every = every;
        self
    }

    /// How often one host runs out of descriptors, and for how long at most.
    pub fn descriptor_shortages(mut self, every: Duration, longest: Duration) -> Self {
        self.shortages = FaultRate { every, longest };
        self
    }

    /// How often two hosts are [partitioned](crate::sim::Sim::partition), and for how long at most.
    pub fn partitions(mut self, every: Duration, longest: Duration) -> Self {
        self.partitions = FaultRate { every, longest };
        self
    }

    /// How often one host [crashes](crate::sim::Sim::crash), and how long it stays down at most. It then boots, even if
    /// its program had finished.
    pub fn crashes(mut self, every: Duration, longest: Duration) -> Self {
        self.crashes = FaultRate { every, longest };
        self
    }
}
