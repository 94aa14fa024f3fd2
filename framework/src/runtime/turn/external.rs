//! The part of a turn that serves what the loop does no I/O for: foreign descriptors and child processes.

use super::Turn;
use crate::base::table::Key;
use crate::runtime::dyn_handler::Call;
use crate::source::process::Exit;
use std::ops::Bound::{Excluded, Unbounded};

impl Turn<'_> {
    #[inline(never)]
    pub(super) fn serve_watches(&mut self) {
        self.steps(self.state.watches.waiting().min(self.runner.limits.events), |turn| {
            if let Some((owner, watch, ready)) = turn.state.watches.next_ready() {
                turn.call(owner, Call::Ready(watch, ready));
            }
            true
        });
    }

    #[inline(never)]
    pub(super) fn serve_exits(&mut self) {
        self.steps(self.state.processes.waiting().min(self.runner.limits.events), |turn| {
            if let Some(Exit { owner, process, status, claim }) =
                turn.state.processes.next_exit(&mut turn.state.streams)
            {
                turn.call(owner, Call::Exit(process, status));
                if let Some(claim) = claim {
                    claim.release(&mut turn.state.streams);
                }
            }
            true
        });
    }

    /// Calls `on_before_sleep` even if the budget is spent. Handlers flush their own buffers there, and flushes always
    /// run.
    #[cold]
    pub(super) fn call_before_sleep(&mut self) {
        self.runner.is_turn_due = false;
        let mut last: Option<Key> = None;
        while let Some(&handler) = self.state.sleep_watchers.range((last.map_or(Unbounded, Excluded), Unbounded)).next()
        {
            last = Some(handler);
            if self.state.actors.is_running(handler) {
                self.call(handler.index(), Call::BeforeSleep);
                self.end_step();
            }
        }
    }
}
