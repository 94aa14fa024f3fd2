//! Every choice that a simulation makes. Draws are 64 bits wide, so that a seed means the same on every platform.

use std::ops::RangeInclusive;
use std::time::Duration;

pub(crate) struct SimRng(fastrand::Rng);

impl SimRng {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn fork(&mut self) -> Self {
        Self(self.0.fork())
    }

    /// Another stream for each `topic`, and the same one however often it is asked for.
    pub fn about(&self, topic: u64) -> Self {
        let mut copy = Self(self.0.clone());
        copy.vary(topic);
        copy.fork()
    }

    /// Makes it go on in another way. Zero changes nothing.
    pub fn vary(&mut self, variation: u64) {
        self.0.seed(self.0.get_seed() ^ variation.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }

    /// An empty range gives its start.
    pub fn number(&mut self, range: RangeInclusive<u64>) -> u64 {
        if range.start() < range.end() { self.0.u64(range) } else { *range.start() }
    }

    pub fn chance(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.0.f64() < chance
    }

    pub fn time(&mut self, range: RangeInclusive<Duration>) -> Duration {
        // About 146 years, which any `Instant` has room for.
        let nanos = |time: &Duration| time.as_nanos().min(1 << 62) as u64;
        Duration::from_nanos(self.number(nanos(range.start())..=nanos(range.end())))
    }

    /// At least one. Each order of magnitude is about as likely as any other, since bugs hide in the small ones.
    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        let least = (*range.start()).max(1) as u64;
        let most = (*range.end() as u64).max(least);
        let halvings = self.number(0..=(most / least).ilog2().into());
        self.number(least..=most >> halvings) as usize
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> Option<T> {
        items.get(self.number(0..=items.len().saturating_sub(1) as u64) as usize).copied()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in 1..items.len() {
            items.swap(last, self.number(0..=last as u64) as usize);
        }
    }
}
