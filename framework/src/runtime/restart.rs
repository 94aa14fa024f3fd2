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
        let first_delay = Duration::from_millis(100);
        let longest_delay = Duration::from_secs(10);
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
        self.first_delay = first;
        self.longest_delay = longest;
        self
    }

    /// A handler that has run for this long has recovered: the count and the delay start afresh. Default: 60 s.
    pub fn recovery(mut self, time: Duration) -> Self {
        self.recovery = time;
        self
    }

    /// Applies the policy to something that is restarted by hand, such as a process, which has failed after `uptime`.
    ///
    /// `restarts` starts at zero, and counts those in a row. The result is the delay, or `None` at the limit.
    pub fn next_delay(&self, restarts: &mut u32, uptime: Duration) -> Option<Duration> {
        if uptime >= self.recovery {
            *restarts = 0;
        }
        if *restarts >= self.limit && self.limit != u32::MAX {
            return None;
        }
        let delay = self.first_delay.saturating_mul(2u32.saturating_pow(*restarts)).min(self.longest_delay);
        *restarts = restarts.saturating_add(1);
        Some(delay)
    }
}

pub(crate) struct Supervision {
    policy: Restart,
    /// In a row.
    pub restarts: u32,
    pub started: Instant,
    /// The end of the latest delay, unless that is for ever.
    pub restart_time: Option<Instant>,
}

impl Supervision {
    pub fn new(policy: &Restart, now: Instant) -> Self {
        Self { policy: policy.clone(), restarts: 0, started: now, restart_time: None }
    }

    pub fn next_delay(&mut self, now: Instant) -> Option<Duration> {
        let delay = self.policy.next_delay(&mut self.restarts, now - self.started)?;
        self.restart_time = now.checked_add(delay);
        Some(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_to_its_cap_and_a_healthy_run_starts_it_afresh() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut supervision = Supervision::new(&Restart::new().limit(4).backoff(second, 5 * second), start);
        let mut delay = |at| supervision.next_delay(start + at * second).map(|delay| delay.as_secs());
        assert_eq!([59; 5].map(&mut delay), [Some(1), Some(2), Some(4), Some(5), None]);
        assert_eq!(delay(60), Some(1));
    }

    #[test]
    fn the_time_to_recover_can_be_chosen() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut supervision = Supervision::new(&Restart::new().limit(1).recovery(5 * second), start);
        let is_restarted = [4, 4, 5].map(|at| supervision.next_delay(start + at * second).is_some());
        assert_eq!(is_restarted, [true, false, true]);
    }
}
