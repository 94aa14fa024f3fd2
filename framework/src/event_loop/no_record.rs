//! `record.rs` without the feature `record`. It compiles to nothing.

use super::EventLoop;
use crate::base::error::{Error, Result};
use crate::driver::SharedDriver;
use crate::runtime::config::Config;
use crate::runtime::recorded::Tape;
use crate::runtime::turn::observer::Observer;
use std::any::Any;
use std::time::Instant;

type Observed = Option<Box<dyn Observer>>;

type Opened = (JournalHandle, SharedDriver, Tape, Observed);

/// Runs `effect`, unless this thread is in a loop that replays a recording. That needs the feature `record`.
pub fn side_effect(effect: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    effect()
}

impl EventLoop {
    pub(super) fn replay_handlers(&mut self, _: Option<&mut dyn Any>) -> Result<(), Error> {
        Ok(())
    }
}

pub(super) struct JournalHandle;

pub(super) struct ReplayEnd;

impl JournalHandle {
    pub fn open(driver: SharedDriver, _: &Config, observer: Observed) -> Result<Opened, Error> {
        Ok((Self, driver, Tape::default(), observer))
    }

    pub fn replay_end(&self) -> ReplayEnd {
        ReplayEnd
    }

    pub fn replays_handlers(&self) -> bool {
        false
    }

    #[cfg(feature = "sim")]
    pub fn is_on(&self) -> bool {
        false
    }

    pub fn enter(&self) {}

    pub fn leave(&self) {}

    pub fn note_host_access(&self, _: &str) {}

    pub fn next_deadline(&self) -> Option<Instant> {
        None
    }

    pub fn conclude(&self, _: bool) -> Option<Result<(), Error>> {
        None
    }
}
