//! What a stream has used of its rates. Each is a token bucket, whose debt is counted in billionths of a token, so that
//! no rounding adds up.

use crate::base::deadline::Moment;
use crate::stream::options::{Rate, StreamOptions};
use std::time::Duration;

const NANOS_PER_SECOND: u128 = 1_000_000_000;
/// A stream that has used up its burst waits for this part of a second's worth, so that it is not woken for each byte.
const STEPS_PER_SECOND: u64 = 50;

#[derive(Default)]
struct Debt {
    total: u128,
    /// The part that a larger burst has allowed. It counts again if that burst comes back.
    excused: u128,
    largest_burst: u64,
}

fn billionths(tokens: u64) -> u128 {
    u128::from(tokens) * NANOS_PER_SECOND
}

impl Debt {
    fn owed(&self) -> u128 {
        self.total - self.excused
    }

    /// Pays off what `time` allows. Returns how many tokens there are then.
    fn refill(&mut self, rate: Option<Rate>, time: Duration) -> usize {
        let Some(rate) = rate else {
            *self = Self::default();
            return usize::MAX;
        };
        self.total = self.total.saturating_sub(time.as_nanos().saturating_mul(rate.per_second.into()));
        self.excused = self.excused.min(self.total);
        self.largest_burst = self.largest_burst.max(rate.burst);
        u128::from(rate.burst).saturating_sub(self.owed().div_ceil(NANOS_PER_SECOND)).try_into().unwrap_or(usize::MAX)
    }

    /// Follows a change of the rate.
    fn fit_to(&mut self, rate: Option<Rate>) {
        let Some(Rate { burst, .. }) = rate else { return };
        let excess = self.total.saturating_sub(billionths(burst));
        self.excused = self.excused.max(excess).min(billionths(self.largest_burst.saturating_sub(burst)));
    }

    /// A read that began without a rate costs nothing.
    fn add(&mut self, tokens: usize) {
        if self.largest_burst > 0 {
            self.total += billionths(tokens as u64);
        }
    }

    /// How long it is until reading again is worth it.
    fn delay(&self, rate: Option<Rate>) -> Duration {
        let Some(rate) = rate else { return Duration::ZERO };
        let step = (rate.per_second / STEPS_PER_SECOND).clamp(1, rate.burst);
        let excess = self.owed().saturating_sub(billionths(rate.burst - step));
        Duration::from_nanos(excess.div_ceil(rate.per_second.into()).try_into().unwrap_or(u64::MAX))
    }
}

#[derive(Default)]
pub(crate) struct Usage {
    bytes: Debt,
    frames: Debt,
    updated: Moment,
    /// The stream is held until then.
    resumes_at: Moment,
    lacks_frames: bool,
    /// They have changed since the last `allowance`.
    has_new_rates: bool,
}

impl Usage {
    /// The bytes and the frames that the stream may take now.
    pub fn allowance(&mut self, options: &StreamOptions, now: Moment) -> (usize, usize) {
        let time = now.since(self.updated);
        self.updated = now;
        self.has_new_rates = false;
        (self.bytes.refill(options.byte_rate, time), self.frames.refill(options.frame_rate, time))
    }

    /// Follows `allowance`. A stream that `wants_more` than it may have is paused.
    pub fn spend(&mut self, options: &StreamOptions, bytes: usize, frames: usize, wants_more: bool) {
        if !self.updated.is_set() {
            return;
        }
        self.bytes.add(bytes);
        self.frames.add(frames);
        if self.has_new_rates {
            self.fit_to(options);
        }
        let for_frames = self.frames.delay(options.frame_rate);
        self.lacks_frames = !for_frames.is_zero();
        let delay = self.bytes.delay(options.byte_rate).max(for_frames);
        if wants_more && !delay.is_zero() {
            self.resumes_at = self.updated.after(delay);
        }
    }

    /// What the old rates have allowed is not to be paid back at lower ones. That includes a read that is under way.
    pub fn change_rates(&mut self, old: &StreamOptions, new: &StreamOptions, now: Moment) {
        if self.updated.is_set() && (old.byte_rate, old.frame_rate) != (new.byte_rate, new.frame_rate) {
            self.allowance(old, now);
            self.fit_to(new);
            self.has_new_rates = true;
        }
    }

    fn fit_to(&mut self, options: &StreamOptions) {
        self.bytes.fit_to(options.byte_rate);
        self.frames.fit_to(options.frame_rate);
    }

    /// For a stream that moves to another loop, which has another clock.
    pub fn leave(mut self: Box<Self>, options: &StreamOptions, now: Moment) -> Box<Self> {
        self.allowance(options, now);
        self
    }

    pub fn arrive(&mut self, now: Moment) {
        self.updated = now;
    }

    pub fn resumes_at(&self) -> Moment {
        self.resumes_at
    }

    /// Whether it is held, and may take whatever whole frames it has.
    pub fn lacks_only_bytes(&self) -> bool {
        self.resumes_at.is_set() && !self.lacks_frames
    }

    pub fn resume(&mut self) {
        self.resumes_at = Moment::NEVER;
    }
}
