//! How full one stream's queue is, and whom that holds back.

use super::flushes::Flushes;
use super::pacing::{Pacing, Permit};
use super::writer::{Cause, Writer};
use crate::base::deadline::Moment;
use crate::base::table::Key;
use crate::buffer::{Counted, Pool};
use std::mem;
use std::rc::Rc;
use std::time::Duration;

/// How long it may take until all sources of a full upstream have written, and so are paused.
const FILLING_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
enum Level {
    #[default]
    Low,
    /// It has passed the high mark, and has not drained since.
    High { stalls_at: Moment },
    /// It has been high for the stall time, and pauses only itself.
    Stalled,
}

/// What a full queue does to the input of its own stream.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
enum OwnInput {
    #[default]
    Flows,
    /// The stream will be paused as soon as it has input. Until then, the read timeout keeps running.
    ToHold,
    Held,
}

/// The stream whose queue is full.
pub(crate) struct Target<'a> {
    pub key: Key,
    pub peers_outputs: &'a [Key],
    pub is_outbound: bool,
    pub is_accepted: bool,
    /// The program has opened it, and has left its hard limit alone. Many sources may share it.
    pub is_upstream: bool,
    pub stall_time: Duration,
}

#[derive(Default)]
pub(crate) struct Pressure {
    level: Level,
    high_since: Moment,
    own_input: OwnInput,
    /// Streams other than its own.
    paused_streams: Vec<Key>,
    paced_writers: Vec<Permit>,
    /// Counts the two lists above against the memory budget. In a broadcast they grow as senders times members.
    memory: Option<Counted>,
    flushes: Flushes,
    /// Bytes that do not count against the hard limit, since their writers have been held back: the results of the
    /// stream's own tasks, writes to an upstream, and what `StreamOptions::stall_time` exempts.
    allowance: usize,
    /// More such bytes, for the messages that were under way when it became congested.
    pub headroom: usize,
}

impl Pressure {
    pub fn is_low(&self) -> bool {
        self.level == Level::Low
    }

    pub fn allowance(&self) -> usize {
        self.allowance.saturating_add(self.headroom)
    }

    pub fn stalls_at(&self) -> Moment {
        if let Level::High { stalls_at } = self.level { stalls_at } else { Moment::NEVER }
    }

    /// For a queue that is full. If it had no stall time, the new one counts from `now`.
    pub fn change_stall_time(&mut self, stall_time: Duration, queued: usize, now: impl FnOnce() -> Moment) {
        let Level::High { stalls_at } = self.level else { return };
        if !stalls_at.is_set() && stall_time != Duration::MAX {
            self.high_since = now();
            self.allowance = queued;
        }
        self.level = Level::High { stalls_at: self.high_since.after(stall_time) };
    }

    pub fn holds_own_input(&mut self, has_input: bool) -> bool {
        if has_input && self.own_input == OwnInput::ToHold {
            self.own_input = OwnInput::Held;
        }
        self.own_input == OwnInput::Held
    }

    pub fn has_paced_writer(&self) -> bool {
        self.paced_writers.iter().any(|permit| permit.is_wanted())
    }

    pub fn flushes(&mut self) -> &mut Flushes {
        &mut self.flushes
    }

    /// A write of `len` bytes has left the queue above its high mark. Returns another stream to hold for it.
    pub fn hold_writer(
        &mut self,
        target: &Target<'_>,
        len: usize,
        writer: &mut Writer,
        pool: &Pool,
        now: impl Fn() -> Moment,
    ) -> Option<Key> {
        let was_high = !self.is_low();
        if !was_high {
            self.high_since = now();
            self.level = Level::High { stalls_at: self.high_since.after(target.stall_time) };
        }
        let cause = writer.cause;
        let is_own =
            cause.source().is_some_and(|source| source == target.key || target.peers_outputs.contains(&source));
        // If both ends of a connection stopped reading until the other did, they would deadlock.
        let holds_own = is_own && !target.is_outbound;
        let is_stalled = self.level == Level::Stalled;
        let other = cause.source().filter(|_| !is_own && !is_stalled);
        let pacing = writer.pacing.as_mut().filter(|_| !is_stalled);
        let is_held_back = holds_own || other.is_some() || pacing.is_some();
        let is_own_result = holds_own && !is_stalled && matches!(cause, Cause::Result(_));
        // Such as the history that a newcomer to a broadcast gets.
        let is_own_event = matches!(cause, Cause::Event(origin) if origin.stream == target.key);
        // Later input is that of new sources, of which there may be no end.
        let is_under_way = other.is_some()
            && target.is_upstream
            && (matches!(cause, Cause::Result(_)) || now().since(self.high_since) < FILLING_TIME);
        if is_own_result || is_under_way || (is_held_back || is_own_event) && self.stalls_at().is_set() {
            self.allowance += len;
        }
        if let Some(permit) = pacing.map(Pacing::permit)
            && !self.paced_writers.last().is_some_and(|last| Rc::ptr_eq(last, permit))
        {
            self.paced_writers.push(permit.clone());
            self.count(size_of::<Permit>(), pool);
        }
        // A write whose source cannot be paused may be a reply that came as a plain message. In that case, the only way
        // to slow it down is to stop reading requests from this stream.
        let may_be_reply = !is_held_back && cause.origin().is_none_or(|origin| origin.stream != target.key);
        if holds_own {
            self.own_input = OwnInput::Held;
        } else if was_high && may_be_reply && target.is_accepted {
            self.own_input = self.own_input.max(OwnInput::ToHold);
        }
        let other = other.filter(|other| self.paused_streams.last() != Some(other))?;
        self.paused_streams.push(other);
        self.count(size_of::<Key>(), pool);
        Some(other)
    }

    fn count(&mut self, bytes: usize, pool: &Pool) {
        // The lists grow by doubling.
        self.memory.get_or_insert_with(|| Counted::new(0, pool)).add(2 * bytes);
    }

    /// The queue has drained, or will take no more writes. Returns the streams that it held.
    pub fn relieve(&mut self) -> Vec<Key> {
        let old = mem::take(self);
        self.flushes = old.flushes;
        old.paused_streams
    }

    /// Like `relieve`, but its own input stays as it is.
    pub fn stall(&mut self) -> Vec<Key> {
        let own_input = self.own_input;
        let released = self.relieve();
        self.level = Level::Stalled;
        self.own_input = own_input;
        released
    }
}
