//! A loop as its `Sim` sees it. The `Sim` is a host like any other: it sleeps until the loop says that a turn is due.

use super::EventLoop;
use super::builder::Builder;
use super::embedding::HostWake;
use crate::base::error::{Error, Result};
use crate::driver::SharedDriver;
use crate::runtime::turn::Turn;
use crate::runtime::turn::budget::Budget;
use crate::runtime::turn::observer::Observer;
use crate::runtime::turn::pump::WhenIdle;
use crate::sync::remote::Remote;
use std::any::Any;
use std::time::Duration;

impl EventLoop {
    pub(crate) fn simulated(
        driver: SharedDriver,
        builder: &Builder,
        observer: Box<dyn Observer>,
        is_pumped: bool,
    ) -> Result<Self, Error> {
        let mut event_loop = Self::on(driver, &builder.config, Some(observer))?;
        event_loop.host_wake = (!is_pumped).then_some(HostWake::Simulation);
        Ok(event_loop)
    }

    /// Returns whether another is due.
    pub(crate) fn take_simulated_turn(
        &mut self,
        is_cut_short: bool,
        host: Option<&mut dyn Any>,
    ) -> Result<bool, Error> {
        // A recorded turn is never cut short, because a replay could not tell where it was cut.
        let is_cut_short = is_cut_short && !self.journal.is_on();
        let is_due = self.in_control(|Self { runner, state, reader, .. }| {
            let budget = if is_cut_short { Budget::new(state.driver.now(), Duration::ZERO) } else { Budget::default() };
            let mut turn = Turn { budget, host, ..Turn::new(runner, state) };
            if is_cut_short { turn.pump(reader, WhenIdle::Return) } else { turn.once(reader).map(|()| turn.is_due()) }
        });
        // Only a replay has an outcome, and none is simulated.
        self.journal.conclude(self.state.is_finished());
        is_due
    }

    /// What `run` would return once the shutdown that it caused is over.
    pub(crate) fn take_failure(&mut self) -> Option<Error> {
        self.runner.take_failure(&self.state)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.state.is_finished()
    }

    pub(crate) fn remote_ref(&self) -> &Remote {
        &self.state.inbox.remote
    }
}
