//! The settings of a loop.

use crate::driver::SharedDriver;
use crate::driver::os::{Clock, OsDriver};
use crate::{Error, EventLoop, Result};
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::time::Duration;

/// What each source may take of one turn.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shares {
    pub events: usize,
    pub read: usize,
    pub frames: usize,
    pub write: usize,
    pub accepts: usize,
    pub messages: usize,
    pub timers: usize,
}

/// Makes an [`EventLoop`] with other than the default settings.
///
/// The shares bound what one source may take of a turn before the others get theirs. Larger ones give more
/// throughput, and smaller ones less latency beside a busy neighbour. Zero counts as one.
#[derive(Debug, Clone)]
#[must_use]
pub struct Builder {
    shares: Shares,
    grace: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        let (read, write) = (256 * 1024, 1024 * 1024);
        let shares = Shares { events: 1024, read, frames: 1024, write, accepts: 128, messages: 1024, timers: 1024 };
        Self { shares, grace: Duration::from_secs(5) }
    }
}

impl Builder {
    /// How many events to take from the system, and how many streams and mailboxes to serve, in a turn.
    /// Default: 1,024. At most 65,536.
    pub fn event_batch(mut self, events: usize) -> Self {
        self.shares.events = events.clamp(1, 65_536);
        self
    }

    /// How many bytes to read from one stream. Default: 256 KiB.
    pub fn read_share(mut self, bytes: usize) -> Self {
        self.shares.read = bytes.max(1);
        self
    }

    /// How many frames to deliver from one stream. Default: 1,024.
    pub fn frame_share(mut self, frames: usize) -> Self {
        self.shares.frames = frames.max(1);
        self
    }

    /// How many bytes to send to one stream at a time. Default: 1 MiB.
    pub fn write_share(mut self, bytes: usize) -> Self {
        self.shares.write = bytes.max(1);
        self
    }

    /// How many connections to accept from one listener. Default: 128.
    pub fn accept_share(mut self, connections: usize) -> Self {
        self.shares.accepts = connections.max(1);
        self
    }

    /// How many messages to deliver from one mailbox. Default: 1,024.
    pub fn message_share(mut self, messages: usize) -> Self {
        self.shares.messages = messages.max(1);
        self
    }

    /// How many timers to fire. Default: 1,024.
    pub fn timer_share(mut self, timers: usize) -> Self {
        self.shares.timers = timers.max(1);
        self
    }

    /// How long a shutdown waits for handlers to stop and streams to flush, before it aborts what is left.
    /// [`Duration::MAX`] waits for ever. Default: 5 s.
    pub fn grace(mut self, time: Duration) -> Self {
        self.grace = time;
        self
    }

    /// Makes the loop. This fails only if the system will not give it a poller.
    pub fn build(self) -> Result<EventLoop, Error> {
        self.build_with(Clock::default())
    }

    pub(crate) fn build_with(self, clock: Clock) -> Result<EventLoop, Error> {
        let batch = NonZeroUsize::new(self.shares.events).unwrap_or(NonZeroUsize::MIN);
        let driver = OsDriver::new(batch, clock).map_err(|error| Error::io("cannot make an event loop", error))?;
        Ok(EventLoop::on(SharedDriver::Os(Rc::new(driver)), self.shares, self.grace))
    }
}
