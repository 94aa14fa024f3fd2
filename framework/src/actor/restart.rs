//! When a supervised handler that has failed is started again.

use std::time::{Duration, Instant};

/// The policy of [`Scope::supervise`](crate::Scope::supervise).
#[derive(Debug, Clone)]
#[must_use]
pub struct Restart {
    limit: u32,
    first_delay: Duration,
    longest_delay: Duration,
    recovery: Duration,
}

impl Default for Restart {
    fn default() -> Self {
        let (first_delay, longest_delay) = (Duration::from_millis(100), Duration::from_secs(10));
        Self { limit: 5, first_delay, longest_delay, recovery: Duration::from_secs(60) }
    }
}

impl Restart {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many restarts may come in a row. The failure after those is final, with the kind
    /// [`RestartLimit`](crate::ErrorKind::RestartLimit). `u32::MAX` means no limit. Default: 5.
    pub fn limit(mut self, restarts: u32) -> Self {
        self.limit = restarts;
        self
    }

    /// The delay before a restart, which doubles from `first` up to `longest`. Default: 100 ms and 10 s.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        (self.first_delay, self.longest_delay) = (first, longest);
        self
    }

    /// A handler that has run for this long has recovered: the count and the delay start afresh. Default: 60 s.
    pub fn recovery(mut self, time: Duration) -> Self {
        self.recovery = time;
        self
    }
}

pub(crate) struct Supervision {
    policy: Restart,
    /// In a row.
    pub restarts: u32,
    pub started: Instant,
}

impl Supervision {
    pub fn new(policy: &Restart, now: Instant) -> Self {
        Self { policy: policy.clone(), restarts: 0, started: now }
    }

    /// The delay before the restart, or `None` at the limit.
    pub fn on_failure(&mut self, now: Instant) -> Option<Duration> {
        let Restart { limit, first_delay, longest_delay, recovery } = self.policy;
        if now.saturating_duration_since(self.started) >= recovery {
            self.restarts = 0;
        }
        if self.restarts >= limit && limit != u32::MAX {
            return None;
        }
        let delay = first_delay.saturating_mul(2u32.saturating_pow(self.restarts)).min(longest_delay);
        self.restarts = self.restarts.saturating_add(1);
        Some(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_to_its_cap_and_a_healthy_run_starts_it_afresh() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut supervision = Supervision::new(&Restart::new().limit(4).backoff(second, 5 * second), start);
        let mut delay = |at| supervision.on_failure(start + at * second).map(|delay| delay.as_secs());
        assert_eq!([59; 5].map(&mut delay), [Some(1), Some(2), Some(4), Some(5), None]);
        assert_eq!(delay(60), Some(1));
    }
}
