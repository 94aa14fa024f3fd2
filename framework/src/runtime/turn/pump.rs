//! Turns for a host that keeps its own loop: within a budget, and with the host woken when more are due.

use super::{Phase, Turn};
use crate::base::error::{Error, Result};
use crate::driver::Wait;
use crate::stream::Reader;
use std::time::{Duration, Instant};

/// A host that is away for longer than this has stalled.
const LONG_FRAME: Duration = Duration::from_millis(100);
const CATCH_UP_TIME: Duration = Duration::from_millis(250);

/// After a stall, input that has come meanwhile goes before mail and deadlines, as it would in a turn without a budget.
/// Otherwise a request would time out with its answer waiting behind another stream's backlog.
#[derive(Default)]
pub(super) struct CatchUp {
    /// The end of the last pump's budget.
    away_since: Option<Instant>,
    /// It stays until the turn ends, so that a host that always stalls starves nothing.
    until: Option<Instant>,
}

impl CatchUp {
    #[inline]
    pub fn end(&mut self) {
        self.until = None;
    }
}

/// What to do when there is no work, but there is time left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WhenIdle {
    Return,
    Sleep,
}

impl Turn<'_> {
    /// Comes before a host's pump.
    #[inline]
    pub fn catch_up(&mut self, now: Instant) {
        let CatchUp { away_since, until } = &mut self.runner.catch_up;
        let has_stalled = away_since
            .replace(self.budget.deadline.unwrap_or(now))
            .is_some_and(|since| now > since && now - since > LONG_FRAME);
        if has_stalled {
            until.get_or_insert(now + CATCH_UP_TIME);
        }
        if until.is_some_and(|until| now < until) {
            self.runner.phase = Phase::Waiting;
        }
    }

    /// Takes turns until the budget ends. Makes at least one step if there is one to make. Returns `is_due`.
    #[inline]
    pub fn pump(&mut self, reader: &mut Reader, when_idle: WhenIdle) -> Result<bool, Error> {
        if self.state.is_finished() {
            // Whatever woke the host would otherwise wake it again at once.
            self.wait(Wait::No)?;
        }
        let mut must_wait = true;
        while !self.state.is_finished() {
            match when_idle {
                WhenIdle::Return if must_wait => self.wait(Wait::No)?,
                WhenIdle::Sleep if must_wait => {
                    let wait = self.prepare_to_sleep().until(self.budget.deadline);
                    self.wait(wait)?;
                }
                _ => {}
            }
            if when_idle == WhenIdle::Return && self.has_nothing_to_serve() {
                self.runner.catch_up.end();
                return Ok(false);
            }
            let is_resumed = self.runner.phase != Phase::Waiting;
            self.budget.renew();
            self.serve(reader);
            must_wait = !is_resumed && !self.budget.is_spent;
            // The rest of a turn that was cut short may have had nothing in it.
            let has_tried_all = !is_resumed || self.budget.is_spent;
            let is_done = match when_idle {
                WhenIdle::Return => {
                    let is_idle = !self.is_due() && !self.expects_refill();
                    is_idle || has_tried_all && self.budget.is_too_short(self.state.driver.now())
                }
                WhenIdle::Sleep => has_tried_all && self.budget.has_ended(self.state.driver.now()),
            };
            if is_done {
                break;
            }
        }
        Ok(self.is_due())
    }

    /// A pump on a clock that stands still, so that no budget would end it. Returns `is_due`.
    #[cold]
    pub fn pump_without_time(&mut self, reader: &mut Reader) -> Result<bool, Error> {
        const MOST_TURNS: usize = 100;
        if self.budget.has_ended(self.state.driver.now()) {
            return self.pump(reader, WhenIdle::Return);
        }
        for _ in 0..MOST_TURNS {
            self.once(reader)?;
            if !self.is_due() {
                break;
            }
        }
        Ok(self.is_due())
    }

    /// A large read may have opened a full window. Without another look, a download would get one window a frame.
    /// A pump with no limit takes none, since it would then keep its host for the whole download.
    fn expects_refill(&mut self) -> bool {
        self.state.streams.take_large_read() && self.budget.deadline.is_some() && !self.state.driver.has_old_turns()
    }

    /// Most pumps of most hosts end here.
    #[inline]
    fn has_nothing_to_serve(&self) -> bool {
        self.runner.phase == Phase::Waiting && self.state.sleep_watchers.is_empty() && !self.is_due()
    }

    /// One whole turn, or the rest of one that was cut short.
    pub fn once(&mut self, reader: &mut Reader) -> Result<(), Error> {
        self.wait(Wait::No)?;
        self.serve(reader);
        Ok(())
    }

    /// Whether a turn now would find something to do, as far as is known without asking the OS.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.runner.is_due(self.state)
    }

    /// Lets the driver wait on the host's behalf, until `take_back`.
    pub fn hand_off(&mut self) {
        let wait = if self.state.is_finished() {
            // Only a new handler can give it something to do, and spawning one wakes it.
            self.state.inbox.may_sleep();
            Wait::Forever
        } else {
            self.prepare_to_sleep()
        };
        self.state.driver.hand_off(wait);
    }

    pub fn take_back(&mut self) {
        self.state.driver.take_back(&mut self.runner.events);
        self.note_events();
    }
}
