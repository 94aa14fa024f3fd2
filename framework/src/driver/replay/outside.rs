//! The way into a recorded loop for other threads, and for its host. What they bring waits for the loop's next wait, so
//! that a replay can bring it at the same point.

use super::Journal;
use super::writer::Writer;
use crate::base::error::Error;
use crate::base::lock::lock;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

/// It runs on the loop's thread, where it writes its entry and then takes effect.
pub type Arrival = Box<dyn FnOnce(&Journal) + Send>;

/// A mailbox whose messages have an encoding.
pub(crate) trait Inlet {
    /// Records the messages that have come from outside, and queues them.
    fn admit(&self, journal: &Journal);
    /// Queues a recorded one.
    fn replay(&self, encoded: &[u8]) -> Result<(), Error>;
}

pub(crate) struct Outside {
    /// A replay has none, and ignores all that comes from outside.
    writer: Option<Arc<Writer>>,
    /// `None` once the loop is gone.
    arrivals: Mutex<Option<Vec<Arrival>>>,
    waker: Waker,
    /// From the loop's first turn on, while none of its methods is running.
    is_host_in_control: AtomicBool,
}

impl Outside {
    pub(super) fn new(writer: Option<Arc<Writer>>, waker: Waker) -> Self {
        Self { writer, arrivals: Mutex::new(Some(Vec::new())), waker, is_host_in_control: AtomicBool::new(false) }
    }

    pub fn is_replay(&self) -> bool {
        self.writer.is_none()
    }

    pub fn is_host_in_control(&self) -> bool {
        self.is_host_in_control.load(Relaxed)
    }

    pub(super) fn set_host_in_control(&self, is_in_control: bool) {
        self.is_host_in_control.store(is_in_control, Relaxed);
    }

    pub fn post(&self, arrival: impl FnOnce(&Journal) + Send + 'static) {
        let mut arrivals = lock(&self.arrivals);
        let Some(waiting) = arrivals.as_mut().filter(|_| !self.is_replay()) else { return };
        waiting.push(Box::new(arrival));
        let is_first = waiting.len() == 1;
        drop(arrivals);
        if is_first {
            self.waker.wake_by_ref();
        }
    }

    pub fn request_shutdown(&self) {
        self.post(Journal::request_shutdown);
    }

    /// Comes before something that cannot be recorded takes effect.
    pub fn stop(&self, reason: &dyn Display) {
        if let Some(writer) = &self.writer {
            writer.stop(reason);
        }
    }

    #[inline]
    pub(super) fn take(&self) -> Vec<Arrival> {
        lock(&self.arrivals).as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn has_arrivals(&self) -> bool {
        lock(&self.arrivals).as_ref().is_some_and(|arrivals| !arrivals.is_empty())
    }

    pub(super) fn close(&self) {
        let _unwanted = lock(&self.arrivals).take();
    }
}
