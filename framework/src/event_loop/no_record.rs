//! `record.rs` without the feature `record`. It compiles to nothing.

use crate::base::error::{Error, Result};
use crate::driver::SharedDriver;
use crate::runtime::config::Config;
use crate::runtime::turn::observer::Observer;
use std::time::Instant;

type Observed = Option<Box<dyn Observer>>;

pub(super) struct JournalHandle;

impl JournalHandle {
    pub fn open(driver: SharedDriver, _: &Config, observer: Observed) -> Result<(Self, SharedDriver, Observed), Error> {
        Ok((Self, driver, observer))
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
