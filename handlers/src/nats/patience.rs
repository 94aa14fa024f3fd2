//! How long an asker waits, and which asks are too late for that.

use std::fmt;
use std::time::{Duration, Instant};

const MARK: char = '~';

/// It travels at the end of the reply subject, so a server that ignores it still answers.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    /// By the clock of the machine that holds this, so that no two clocks have to agree.
    pub since: Instant,
    pub timeout: Duration,
}

impl Patience {
    /// That of a message which has just arrived.
    pub fn from_reply_subject(subject: &str) -> Option<Self> {
        let (_, timeout) = subject.rsplit_once(MARK)?;
        let millis = timeout.strip_suffix("ms")?.parse().ok()?;
        Some(Self { since: Instant::now(), timeout: Duration::from_millis(millis) })
    }

    pub fn strip_from(subject: &str) -> &str {
        subject.rsplit_once(MARK).map_or(subject, |(rest, _)| rest)
    }

    pub fn suffix(self) -> impl fmt::Display {
        fmt::from_fn(move |f| write!(f, "{MARK}{}ms", self.timeout.as_nanos().div_ceil(1_000_000)))
    }

    pub fn time_left(self, now: Instant) -> Duration {
        self.timeout.saturating_sub(now.saturating_duration_since(self.since))
    }

    fn is_spent(self, now: Instant) -> bool {
        now.saturating_duration_since(self.since) > self.timeout
    }

    fn is_half_spent(self, now: Instant) -> bool {
        now.saturating_duration_since(self.since) > self.timeout / 2
    }
}

/// What has happened in a queue of asks since it was last empty.
#[derive(Default)]
pub(super) struct Backlog {
    newest: Option<Patience>,
    /// The longest timeout that has passed in it.
    expired: Duration,
    /// The same, when the handler last took a message.
    expired_earlier: Duration,
    /// It stays this long though the handler works. After a mere stall, it would catch up.
    length: Duration,
}

impl Backlog {
    pub fn on_arrival(&mut self, patience: Option<Patience>) {
        self.newest = patience.or(self.newest);
    }

    pub fn on_delivery(&mut self) {
        self.expired_earlier = self.expired;
    }

    /// Whether to skip the ask at the front.
    pub fn skips(&mut self, oldest: Patience, now: Instant) -> bool {
        if oldest.is_spent(now) {
            self.expired = self.expired.max(oldest.timeout);
            self.length = self.length.max(oldest.timeout.min(self.expired_earlier));
            return true;
        }
        // In a queue that takes a whole timeout, each ask would come up with too little time left for its answer.
        let has_fresher = self.newest.is_some_and(|newest| !newest.is_half_spent(now));
        oldest.timeout <= self.length && oldest.is_half_spent(now) && has_fresher
    }
}
