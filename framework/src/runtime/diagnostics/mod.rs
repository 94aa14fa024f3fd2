//! What a loop can say about itself: counters, and a list of what it holds.

mod dump;
mod tree;
mod worst;

pub use dump::Dump;
pub(crate) use dump::Part;

use super::state::State;
use crate::stream::CloseCounts;
use crate::sync::reply::Reply;
use std::any::Any;
use std::time::{Duration, Instant};

/// A loop's counters, from [`Scope::stats`](crate::Scope::stats) or [`EventLoop::stats`](crate::EventLoop::stats).
///
/// The totals count from the loop's start, so subtract an earlier reading for a rate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Stats {
    /// How often it has looked for events.
    pub turns: u64,
    /// The time spent on its own work and in callbacks. Zero without
    /// [`Builder::measure_time`](crate::Builder::measure_time).
    pub busy: Duration,
    /// The rest of the time: asleep, or with its host. Zero without that setting too.
    pub idle: Duration,
    /// Bytes taken from the OS, on streams of every kind.
    pub bytes_read: u64,
    /// Bytes given to the OS.
    pub bytes_written: u64,
    /// Connections that its listeners have accepted.
    pub accepts: u64,
    /// Streams whose owners have been told of their end, by the reason.
    pub closes: CloseCounts,
    /// How often the loop has begun to [hold a stream back](crate::Scope::has_backpressure).
    pub pauses: u64,
    /// How often a supervised handler has been restarted.
    pub restarts: u64,
    /// Bytes that are waiting in all [queues](crate::Scope::queued) now.
    pub bytes_queued: usize,
    /// The memory of the buffers that streams hold now, for queued output and undelivered input. A buffer that many
    /// streams share counts once.
    pub bytes_buffered: usize,
    /// Messages that are waiting in all mailboxes now.
    pub messages: usize,
    /// The most that are waiting in one.
    pub deepest_mailbox: usize,
    /// How many handlers it has now.
    pub handlers: usize,
    /// How many streams, closing ones included.
    pub streams: usize,
    /// How many timers.
    pub timers: usize,
    /// Whether the loop has a recording, and that has stopped.
    pub has_recording_stopped: bool,
}

/// Counts turns, and adds up the time between waits if that is wanted.
pub(crate) struct Meter {
    pub turns: u64,
    pub restarts: u64,
    times: Option<Box<Times>>,
}

struct Times {
    start: Instant,
    busy: Duration,
    busy_since: Option<Instant>,
}

impl Meter {
    /// It measures time only if it has a `start`.
    pub fn new(start: Option<Instant>) -> Self {
        Self {
            turns: 0,
            restarts: 0,
            times: start.map(|start| Box::new(Times { start, busy: Duration::ZERO, busy_since: None })),
        }
    }
}

impl State {
    #[inline]
    pub fn note_busy(&mut self, is_busy: bool) {
        if let Some(times) = &mut self.meter.times {
            let now = self.driver.now();
            times.busy +=
                std::mem::replace(&mut times.busy_since, is_busy.then_some(now)).map_or(Duration::ZERO, |at| now - at);
        }
    }

    pub fn stats(&self) -> Stats {
        let (busy, idle) = self.meter.times.as_ref().map_or_else(Default::default, |times| {
            let now = self.driver.now();
            let busy = times.busy + times.busy_since.map_or(Duration::ZERO, |since| now - since);
            (busy, (now - times.start).saturating_sub(busy))
        });
        let depths = self.actors.table().values().map(|actor| actor.mailbox.depth() as usize);
        let (messages, deepest_mailbox) = depths.fold((0, 0), |(sum, most), depth| (sum + depth, depth.max(most)));
        let counts = self.streams.counts();
        Stats {
            turns: self.meter.turns,
            busy,
            idle,
            bytes_read: counts.bytes_read,
            bytes_written: counts.bytes_written,
            accepts: self.listeners.accepts,
            closes: counts.closes,
            pauses: counts.pauses,
            restarts: self.meter.restarts,
            bytes_queued: self.streams.bytes_queued(),
            bytes_buffered: self.streams.bytes_buffered(),
            messages,
            deepest_mailbox,
            handlers: self.actors.table().len(),
            streams: self.streams.len(),
            timers: self.timers.len(),
            has_recording_stopped: self.driver.has_stopped_recording() || self.tape.has_stopped(),
        }
    }

    pub fn dump(&self) -> String {
        Part::of(self).to_string()
    }

    #[cold]
    pub fn send_dump(&self, reply: Reply<Box<dyn Any + Send>>) {
        if reply.is_wanted() {
            reply.send(Box::new(Part::of(self)));
        }
    }
}
