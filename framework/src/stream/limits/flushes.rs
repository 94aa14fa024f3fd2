//! Futures that wait until what a stream had queued has been sent.

use super::pacing::{Drained, Pacing, Permit};
use crate::base::sweep::sweep_and_push;

#[derive(Default)]
pub(crate) struct Flushes {
    /// Each is dropped once `sent` has reached its mark, or else with all this, once the queue is empty.
    waiters: Vec<(u64, Permit)>,
    sent: u64,
}

impl Flushes {
    const UNMARKED: u64 = u64::MAX;

    pub fn add(&mut self) -> Option<Drained> {
        let mut pacing = Pacing::default();
        sweep_and_push(&mut self.waiters, (Self::UNMARKED, pacing.permit().clone()), |(_, permit)| permit.is_wanted());
        pacing.drained()
    }

    /// All that is queued has been encoded, to `len` bytes.
    pub fn mark(&mut self, len: usize) {
        for (mark, _) in self.waiters.iter_mut().rev().take_while(|(mark, _)| *mark == Self::UNMARKED) {
            *mark = self.sent + len as u64;
        }
    }

    pub fn note_sent(&mut self, count: usize) {
        self.sent += count as u64;
        self.waiters.drain(..self.waiters.partition_point(|(mark, _)| *mark <= self.sent));
    }
}
