//! The times from which a stream's timeouts count.

use crate::base::deadline::Moment;
use std::time::Duration;

/// For the idle timeout, the flush timeout and the linger time.
#[derive(Default)]
pub(crate) struct Progress {
    /// When a byte last moved. It is not set unless some timeout depends on it.
    latest: Moment,
    /// What the OS held for the peer when last asked. A slow reader moves this long before it causes an event.
    in_transit: usize,
    /// When that was, unless a byte has moved since.
    sampled: Moment,
}

impl Progress {
    /// However short the timeout, a stream whose output the OS still holds is checked no more often than this.
    pub const SHORTEST_RECHECK: Duration = Duration::from_millis(100);
    /// How often in a timeout the OS is asked. The timeout can be late by one such part.
    const SAMPLES: u32 = 8;

    pub fn latest(&self) -> Moment {
        self.latest
    }

    pub fn restart(&mut self, now: Moment) {
        self.latest = now;
        self.sampled = Moment::NEVER;
    }

    /// Counts a change in what the OS holds for the peer as progress.
    pub fn sample(&mut self, in_transit: usize, now: Moment) {
        self.sampled = now;
        if std::mem::replace(&mut self.in_transit, in_transit) != in_transit {
            self.latest = now;
        }
    }

    /// A `period` after the last sample or byte.
    pub fn next_sample(&self, period: Duration) -> Moment {
        if self.sampled.is_set() {
            self.sampled.after(period.max(Self::SHORTEST_RECHECK))
        } else {
            self.latest.after(period)
        }
    }

    /// The end of `timeout`, or the next sample if the OS may still hold output.
    pub fn next_check(&self, timeout: Duration) -> Moment {
        let end = self.latest.after(timeout);
        let is_delivered = self.sampled.is_set() && self.in_transit == 0;
        if is_delivered || !end.is_set() { end } else { end.min(self.next_sample(timeout / Self::SAMPLES)) }
    }
}

/// For the read timeout, which stands still while the loop itself holds the stream back.
#[derive(Default)]
pub(crate) struct Silence {
    /// What has been counted before `counts_from`.
    counted: Duration,
    counts_from: Moment,
}

impl Silence {
    pub fn set_counting(&mut self, is_counting: bool, now: impl FnOnce() -> Moment) {
        if is_counting && !self.counts_from.is_set() {
            self.counts_from = now();
        } else if !is_counting && self.counts_from.is_set() {
            self.counted += now().since(self.counts_from);
            self.counts_from = Moment::NEVER;
        }
    }

    /// If it is not counting, that begins with `set_counting`.
    pub fn restart(&mut self, now: impl FnOnce() -> Moment) {
        self.counted = Duration::ZERO;
        if self.counts_from.is_set() {
            self.counts_from = now();
        }
    }

    pub fn deadline(&self, timeout: Duration) -> Moment {
        self.counts_from.after(timeout.saturating_sub(self.counted))
    }
}

/// For a stream that is not being read, whose peer may go unnoticed.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(crate) enum ResetWatch {
    #[default]
    Off,
    /// Check the socket for an error at this time. The poller reports no reset for a socket with no interest.
    CheckAt(Moment),
    /// The connection is broken, but what came before can still be delivered if the stream is resumed in time.
    Broken {
        ends_at: Moment,
        /// The handler has written to the stream since the reset. Delivering more input would only produce replies that
        /// nobody can receive.
        is_answered: bool,
    },
}

impl ResetWatch {
    const INTERVAL: Duration = Duration::from_secs(1);

    pub fn check_from(now: Moment) -> Self {
        Self::CheckAt(now.after(Self::INTERVAL))
    }

    pub fn is_broken(self) -> bool {
        matches!(self, Self::Broken { .. })
    }

    pub fn deadline(self) -> Moment {
        match self {
            Self::Off => Moment::NEVER,
            Self::CheckAt(at) | Self::Broken { ends_at: at, .. } => at,
        }
    }
}
