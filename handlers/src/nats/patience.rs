//! How long an asker waits. It travels at the end of the reply subject, so a server that ignores it still answers.

use std::fmt;
use std::time::{Duration, Instant};

const MARK: char = '~';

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

    pub fn is_spent(self, now: Instant) -> bool {
        now.saturating_duration_since(self.since) > self.timeout
    }

    pub fn is_half_spent(self, now: Instant) -> bool {
        now.saturating_duration_since(self.since) > self.timeout / 2
    }
}
