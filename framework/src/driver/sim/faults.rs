//! What a simulated network does wrong by itself.

use std::ops::RangeInclusive;
use std::time::Duration;

const KIB: usize = 1024;

/// A fault that comes about once in `every`, and lasts for up to `longest`.
#[derive(Debug, Clone, Copy)]
pub(super) struct FaultRate {
    pub every: Duration,
    pub longest: Duration,
    /// Each seed has it more or less often, or not at all.
    pub is_mixed: bool,
}

macro_rules! kinds {
    ($($kind:ident)*) => {
        /// The faults that strike at seeded times.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(super) enum Kind { $($kind,)* }

        pub(super) const KINDS: [Kind; [$(Kind::$kind),*].len()] = [$(Kind::$kind),*];
    };
}

kinds!(Reset Shortage Partition Isolation Split OneWay Crash PowerCut Kill Pause SlowDisk DiskErrors FullDisk Clock);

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
    /// By kind.
    pub(super) rates: [FaultRate; KINDS.len()],
    pub(super) has_mixed_job_time: bool,
    /// After a cut, TCP sends again only at its next try.
    pub(super) has_backoff: bool,
    pub(super) hosts: Option<Vec<String>>,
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
            rates: KINDS.map(|_| FaultRate { every: Duration::MAX, longest: Duration::ZERO, is_mixed: false }),
            has_mixed_job_time: false,
            has_backoff: false,
            hosts: None,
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

    /// Enables the faults of [`mild`](Self::mild), and all that break connections, hosts, disks and clocks.
    ///
    /// Each seed has its own mix. It leaves out some kinds, has the others up to four times more or less often, and may
    /// have jobs that take up to 160 ms. A rate that is set afterwards holds for every seed.
    ///
    /// | Faults | Each about every | For up to |
    /// |---|---|---|
    /// | resets, descriptor shortages, partitions | 5 s | 2 s |
    /// | isolations, splits, one-way cuts, pauses | 10 s | 4 s |
    /// | crashes, power cuts, kills, slow disks | 20 s | 2 s |
    /// | disk errors, full disks | 30 s | 1 s |
    /// | wall clocks | 3 s | 30 s wrong |
    ///
    /// One connection in twenty is refused. In some seeds, a few of the second row last up to eight times longer, unless
    /// the test turns its faults off first. In half of the seeds, TCP backs off during a cut, so a request that was given
    /// up on can arrive after its retry.
    pub fn harsh() -> Self {
        let seconds = Duration::from_secs;
        let rate = |kind| match kind {
            Kind::Reset | Kind::Shortage | Kind::Partition => (5, 2),
            Kind::Isolation | Kind::Split | Kind::OneWay | Kind::Pause => (10, 4),
            Kind::Crash | Kind::PowerCut | Kind::Kill | Kind::SlowDisk => (20, 2),
            Kind::DiskErrors | Kind::FullDisk => (30, 1),
            Kind::Clock => (3, 30),
        };
        let mixed = |(every, longest)| FaultRate { every: seconds(every), longest: seconds(longest), is_mixed: true };
        Self {
            rates: KINDS.map(rate).map(mixed),
            has_mixed_job_time: true,
            has_backoff: true,
            ..Self::mild().refusals(0.05)
        }
    }

    pub(super) fn has_timed(&self) -> bool {
        self.rates.iter().any(|rate| rate.every != Duration::MAX)
    }

    /// Lets the faults that strike at intervals strike only these hosts. Default: all but the tester.
    ///
    /// Several are cut off only from each other, and a single one from any host. [`explore`](crate::sim::explore) fails
    /// for a name that no host has by the end of the test.
    pub fn hosts(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.hosts = Some(names.into_iter().map(Into::into).collect());
        self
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

    /// How long a [job](crate::Scope::spawn_job) or a file operation takes, once a thread is free. Its code runs at the
    /// end of that time.
    pub fn job_time(mut self, range: RangeInclusive<Duration>) -> Self {
        self.job_time = range;
        self.has_mixed_job_time = false;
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

    fn rate(mut self, kind: Kind, every: Duration, longest: Duration) -> Self {
        self.rates[kind as usize] = FaultRate { every, longest, is_mixed: false };
        self
    }

    /// How often one connection is reset at both ends.
    pub fn resets(self, every: Duration) -> Self {
        self.rate(Kind::Reset, every, Duration::ZERO)
    }

    /// How often one host runs out of descriptors, and for how long at most.
    pub fn descriptor_shortages(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::Shortage, every, longest)
    }

    /// How often two hosts are [partitioned](crate::sim::Sim::partition), and for how long at most.
    pub fn partitions(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::Partition, every, longest)
    }

    /// How often one host is cut off from all others, and for how long at most.
    pub fn isolations(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::Isolation, every, longest)
    }

    /// How often the hosts are [split](super::Fault::Split) into groups, and for how long at most.
    pub fn splits(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::Split, every, longest)
    }

    /// How often some hosts [cannot reach](super::Fault::OneWay) some others, and for how long at most.
    pub fn one_way_cuts(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::OneWay, every, longest)
    }

    /// How often one host [crashes](crate::sim::Sim::crash), and how long it stays down at most. It then boots, even if
    /// its program had finished.
    ///
    /// This takes the place of all the ways in which [`harsh`](Self::harsh) stops hosts, so `Duration::MAX` keeps them up.
    pub fn crashes(mut self, every: Duration, longest: Duration) -> Self {
        for kind in [Kind::PowerCut, Kind::Kill] {
            if self.rates[kind as usize].is_mixed {
                self = self.rate(kind, Duration::MAX, Duration::ZERO);
            }
        }
        self.rate(Kind::Crash, every, longest)
    }

    /// How often all hosts [lose power](super::Fault::PowerCut) at once, and for how long at most.
    pub fn power_cuts(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::PowerCut, every, longest)
    }

    /// How often one host's program is [killed](super::Fault::Kill), and for how long at most.
    pub fn kills(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::Kill, every, longest)
    }

    /// How often one host is [paused](super::Fault::Pause), and for how long at most.
    pub fn pauses(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::Pause, every, longest)
    }

    /// How often one host's disk [stalls](super::Fault::SlowDisk), and for how long at most.
    pub fn slow_disks(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::SlowDisk, every, longest)
    }

    /// How often one host's disk has [errors](super::Fault::DiskErrors), and for how long at most.
    pub fn disk_errors(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::DiskErrors, every, longest)
    }

    /// How often one host's disk is [full](super::Fault::FullDisk), and for how long at most.
    pub fn full_disks(self, every: Duration, longest: Duration) -> Self {
        self.rate(Kind::FullDisk, every, longest)
    }

    /// How often one host's wall clock steps by up to `most`, or drifts by up to a tenth. Each clock also begins with an
    /// offset of up to `most`. [`now`](crate::Scope::now) and timers are never wrong.
    pub fn wrong_clocks(self, every: Duration, most: Duration) -> Self {
        self.rate(Kind::Clock, every, most)
    }
}
