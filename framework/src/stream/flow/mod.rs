//! Keeping queues bounded: pausing the streams that feed a full one, and the hard limit for what cannot be paused.

pub(crate) mod pacing;
pub(super) mod rate;
pub(crate) mod tasks;
pub(crate) mod writer;

use super::conn::{Conn, Deferred};
use super::output::Queue;
use crate::base::error::{Error, ErrorKind};
use crate::base::sweep::sweep_and_push;
use crate::base::table::Key;
use crate::buffer::{Counted, Pool};
use crate::driver::CloseMode;
use pacing::{Drained, Pacing, Permit};
use std::mem;
use std::rc::Rc;
use std::time::Instant;
use writer::Cause;

/// Why a stream is paused: the lowest bit for its handler's `pause`, and the rest count the loop's own holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Flow(u32);

impl Flow {
    const BY_HANDLER: u32 = 1;
    const ONE_HOLD: u32 = 2;

    #[inline]
    pub fn is_paused(self) -> bool {
        self.0 != 0
    }

    pub fn is_paused_by_handler(self) -> bool {
        self.0 & Self::BY_HANDLER != 0
    }

    pub fn is_held(self) -> bool {
        self.0 >= Self::ONE_HOLD
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
enum Level {
    #[default]
    Low,
    /// It has passed the high mark, and has not drained since.
    High { stalls_at: Option<Instant> },
    /// It has been high for the stall time.
    Stalled,
}

/// What a full queue does to the input of its own stream.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
enum OwnInput {
    #[default]
    Flows,
    /// It is held once there is some. Until then the peer's silence still counts for the read timeout.
    ToHold,
    Held,
}

/// How full one stream's queue is, and whom that holds back.
#[derive(Default)]
pub(super) struct Pressure {
    level: Level,
    own_input: OwnInput,
    /// Streams other than its own.
    paused_streams: Vec<Key>,
    paced_writers: Vec<Permit>,
    /// For those two, which in a broadcast grow with the speakers times the members.
    memory: Option<Counted>,
    /// They are dropped with the queue, once that is empty.
    flush_waiters: Vec<Permit>,
    /// Bytes that do not count against the hard limit, since their writers have been held back: the results of the
    /// stream's own tasks, and what `StreamOptions::stall_time` exempts.
    allowance: usize,
}

impl Pressure {
    fn count(&mut self, bytes: usize, pool: &Pool) {
        // The lists grow by doubling.
        self.memory.get_or_insert_with(|| Counted::new(0, pool)).add(2 * bytes);
    }
}

impl Conn<'_> {
    pub fn set_paused(&mut self, is_paused: bool) {
        let holds = self.stream.flow.0 & !Flow::BY_HANDLER;
        self.stream.flow = Flow(holds | u32::from(is_paused));
        self.note_resumed();
        self.schedule_read();
    }

    /// Pauses the stream until a matching `release_hold`.
    pub fn hold(&mut self) {
        if !self.stream.flow.is_held() {
            self.shared.pauses += 1;
            self.suspend_read_timeout();
        }
        self.stream.flow.0 += Flow::ONE_HOLD;
    }

    pub fn release_hold(&mut self) {
        self.stream.flow.0 -= Flow::ONE_HOLD;
        if !self.stream.flow.is_held() {
            self.continue_read_timeout();
        }
        self.note_resumed();
        self.schedule_read();
    }

    /// Near the memory budget's limit it is lower than the option, unless that is never to pause anyone.
    #[inline]
    pub(super) fn high_mark(&self) -> usize {
        let mark = self.options().high_mark;
        if mark == usize::MAX { mark } else { mark.min(self.shared.memory.share() / 2) }
    }

    fn low_mark(&self) -> usize {
        self.options().low_mark.min(self.shared.memory.share() / 4)
    }

    /// A future that ends once the queue is empty or the stream has ended. `None` if nothing is queued.
    pub fn flushed(&mut self) -> Option<Drained> {
        let pressure = self.stream.output.queue_mut()?.pressure_mut();
        let mut pacing = Pacing::default();
        sweep_and_push(&mut pressure.flush_waiters, pacing.permit().clone(), |permit| permit.is_wanted());
        pacing.drained()
    }

    #[inline]
    fn level(&self) -> Level {
        self.stream.output.queue().and_then(Queue::pressure).map_or(Level::Low, |pressure| pressure.level)
    }

    #[inline]
    fn is_past_limit(&self) -> bool {
        let Some(queue) = self.stream.output.queue() else { return false };
        let allowance = queue.pressure().map_or(0, |pressure| pressure.allowance);
        queue.total() > self.options().queue_limit.saturating_add(allowance) && self.stream.output.takes_writes()
    }

    /// Aborts the stream if a write of `len` bytes finds its queue past the hard limit.
    #[inline]
    pub(super) fn enforce_limit(&mut self, len: usize) {
        if self.is_past_limit() {
            self.send_or_overflow(len);
        }
    }

    #[cold]
    fn send_or_overflow(&mut self, len: usize) {
        // What was gathered in this turn has not been offered to the peer yet.
        self.send_queued();
        if self.is_past_limit() {
            self.count_discarded(len);
            let limit = self.options().queue_limit;
            let error = format!("the peer fell too far behind: the queue's limit is {limit} bytes");
            self.fail(Error::new(ErrorKind::Overflow, error), CloseMode::Reset);
        }
    }

    /// Follows a write of `len` bytes: if it left the queue above its high mark, holds the writer back.
    #[inline]
    pub(super) fn apply_backpressure(&mut self, len: usize) {
        if self.stream.queued() > self.high_mark() {
            self.hold_writer(len);
        }
    }

    #[inline(never)]
    fn hold_writer(&mut self, len: usize) {
        let was_high = self.level() != Level::Low;
        if !was_high {
            self.start_stall_time();
            self.update_deadline();
        }
        // If both ends of a connection stopped reading until the other did, they would deadlock.
        let may_hold_own = !self.stream.settings.is_outbound;
        let cause = self.shared.writer.cause;
        let is_own = cause.source() == Some(self.key);
        let Some(pressure) = self.stream.output.queue_mut().map(Queue::pressure_mut) else { return };
        let is_stalled = pressure.level == Level::Stalled;
        let other = cause.source().filter(|_| !is_own && !is_stalled);
        let pacing = self.shared.writer.pacing.as_mut().filter(|_| !is_stalled);
        let is_held_back = is_own && may_hold_own || other.is_some() || pacing.is_some();
        let is_own_result = is_own && may_hold_own && !is_stalled && matches!(cause, Cause::Result(_));
        if is_own_result || is_held_back && matches!(pressure.level, Level::High { stalls_at: Some(_) }) {
            pressure.allowance += len;
        }
        if let Some(permit) = pacing.map(Pacing::permit)
            && !pressure.paced_writers.last().is_some_and(|last| Rc::ptr_eq(last, permit))
        {
            pressure.paced_writers.push(permit.clone());
            pressure.count(size_of::<Permit>(), &self.shared.pool);
        }
        if let Some(other) = other
            && pressure.paused_streams.last() != Some(&other)
        {
            pressure.paused_streams.push(other);
            pressure.count(size_of::<Key>(), &self.shared.pool);
            self.shared.deferred.push(Deferred::Hold(other));
        }
        if is_own && may_hold_own {
            self.hold_own_input();
        } else if was_high && !is_held_back && cause.origin().is_none_or(|origin| origin.stream != self.key) {
            self.hold_requests();
        }
    }

    /// A full queue grows by writes that nothing holds back. They may be replies that come by plain messages, so no
    /// more requests are read.
    fn hold_requests(&mut self) {
        if !self.stream.is_accepted() {
            return;
        }
        let pressure = self.queue().pressure_mut();
        if pressure.own_input == OwnInput::Flows {
            pressure.own_input = OwnInput::ToHold;
        }
        if self.stream.will_read() {
            self.hold_own_input();
        }
    }

    /// There is input to read.
    #[inline]
    pub(super) fn hold_if_due(&mut self) {
        let pressure = self.stream.output.queue().and_then(Queue::pressure);
        if pressure.is_some_and(|pressure| pressure.own_input == OwnInput::ToHold) {
            self.hold_own_input();
        }
    }

    #[inline(never)]
    fn hold_own_input(&mut self) {
        if mem::replace(&mut self.queue().pressure_mut().own_input, OwnInput::Held) != OwnInput::Held {
            self.hold();
        }
    }

    fn start_stall_time(&mut self) {
        let stalls_at = self.shared.driver.now().checked_add(self.options().stall_time);
        self.queue().pressure_mut().level = Level::High { stalls_at };
    }

    pub(super) fn stalls_at(&self) -> Option<Instant> {
        match self.level() {
            Level::High { stalls_at } => stalls_at,
            Level::Low | Level::Stalled => None,
        }
    }

    /// The stream's options have changed, or its queue has other than by a write or a send.
    pub(super) fn apply_marks(&mut self) {
        self.stream.output.stop_gathering();
        if self.level() == (Level::High { stalls_at: None }) {
            self.start_stall_time();
        }
        self.relieve_if_drained();
        self.update_deadline();
    }

    #[inline]
    pub(super) fn relieve_if_drained(&mut self) {
        if self.level() != Level::Low && self.stream.queued() <= self.low_mark() {
            self.relieve();
        }
    }

    /// The stream has drained, or will take no more writes: it holds nobody back any longer.
    #[inline]
    pub(super) fn relieve(&mut self) {
        if self.level() != Level::Low {
            self.release_writers(Level::Low);
        }
    }

    /// From now until it drains, the stream pauses only itself.
    pub(super) fn stall(&mut self) {
        self.release_writers(Level::Stalled);
    }

    #[inline(never)]
    fn release_writers(&mut self, level: Level) {
        let Some(pressure) = self.stream.output.queue_mut().map(Queue::pressure_mut) else { return };
        let released = mem::replace(pressure, Pressure { level, ..Pressure::default() });
        pressure.flush_waiters = released.flush_waiters;
        if level == Level::Stalled {
            pressure.own_input = released.own_input;
        } else if released.own_input == OwnInput::Held {
            self.shared.deferred.push(Deferred::Release(self.key));
        }
        self.shared.deferred.extend(released.paused_streams.into_iter().map(Deferred::Release));
        self.update_deadline();
    }
}
