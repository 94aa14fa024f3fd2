//! The eight bytes of a stream that every operation looks at, and the queues of streams that a turn has work for.

use crate::base::table::{Key, fit};
use crate::driver::Readable;
use std::mem;
use std::ops::BitOr;

/// Every stream moves down this list, skipping what does not apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// Flushing, in order to give the socket away. Input is kept.
    Releasing,
    /// Flushing, in order to close. Input is discarded.
    Closing,
    /// Everything is written, and `on_close` is due. The socket stays until the peer closes, discarding input.
    Lingering,
    /// The socket is gone, and `on_close` is due.
    Ended,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteState {
    /// The stream takes writes. This is possible only while its phase is open too.
    Open,
    /// To be shut down once the queue is empty.
    Finishing,
    Shut,
    /// A write failed. The stream ends once the input that can still be read has been delivered.
    Broken,
}

/// They share a word, so that one test covers many.
#[derive(Clone, Copy)]
pub(crate) struct Flags(u32);

impl Flags {
    // The lowest four bits are for `Work`.
    /// By its handler.
    pub const PAUSED: Self = Self(1 << 4);
    /// Paused by the loop.
    pub const HELD: Self = Self(1 << 5);
    /// The owner has had its EOF, or the stream can only be written.
    pub const INPUT_FINISHED: Self = Self(1 << 6);
    /// The socket has no room.
    pub const FULL: Self = Self(1 << 7);
    // The owner is yet to get the event of that name.
    pub const ADOPTED: Self = Self(1 << 8);
    pub const CONNECTED: Self = Self(1 << 9);
    pub const WRITTEN: Self = Self(1 << 10);
    pub const ERROR: Self = Self(1 << 11);
    /// Something else has happened that the owner or the stream's future may have to know.
    pub const CHANGED: Self = Self(1 << 12);
    /// The owner has turned out to have no `on_write`.
    pub const NO_ON_WRITE: Self = Self(1 << 13);
    // As they were when the stream last settled.
    pub const DELIVERED: Self = Self(1 << 14);
    pub const WATCHES_READ: Self = Self(1 << 15);
    pub const WATCHES_WRITE: Self = Self(1 << 16);
    /// Its input needs nothing but reading from TCP, and one framing or layer at most.
    pub const STEADY: Self = Self(1 << 17);
    /// It has neither of those.
    pub const RAW: Self = Self(1 << 18);
    /// It delivers, its socket has room, and its queue holds nobody back.
    pub const CALM: Self = Self(1 << 19);
    /// It is steady and calm, and has no read timeout to restart after its part of a turn.
    pub const ENDS_PLAINLY: Self = Self(1 << 20);
    /// Its batch needs nothing but sending over TCP.
    pub const FLUSHES_PLAINLY: Self = Self(1 << 21);
    /// It has one layer, which is ready, and sends straight into the batch.
    pub const ONE_LAYER: Self = Self(1 << 22);
    /// Small writes go into its batch as they are, or straight through its layers.
    pub const BATCHES: Self = Self(1 << 23);
    pub const ENCODES: Self = Self(1 << 24);

    /// It has had a large read since it last let others go first.
    pub const BULK: Self = Self(1 << 25);

    /// The program has written since its last `on_write`. What a layer sends by itself does not count.
    pub const OWES_ON_WRITE: Self = Self(1 << 26);
    /// Its last `on_write` wrote, or started a task.
    pub const CONTINUES: Self = Self(1 << 27);
    /// The program has written to it, or may have before it was adopted.
    pub const HAS_WRITTEN: Self = Self(1 << 28);
    /// What each of the program's writes sets.
    pub const WROTE: Self = Self(Self::OWES_ON_WRITE.0 | Self::HAS_WRITTEN.0);

    /// No input is delivered while either is pending.
    pub const ARRIVAL: Self = Self(Self::ADOPTED.0 | Self::CONNECTED.0);
    pub const EVENTS: Self = Self(Self::ARRIVAL.0 | Self::WRITTEN.0 | Self::ERROR.0 | Self::CHANGED.0);
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

pub(crate) struct State {
    phase: Phase,
    output: WriteState,
    readable: Readable,
    flags: u32,
}

impl State {
    pub fn new() -> Self {
        Self { phase: Phase::Open, output: WriteState::Open, readable: Readable::No, flags: 0 }
    }

    /// For a stream that works in one direction, or in both.
    pub fn with_directions(can_read: bool, can_write: bool) -> Self {
        let mut state = Self::new();
        if !can_read {
            state.readable = Readable::Eof;
            state.set(Flags::INPUT_FINISHED);
        }
        if !can_write {
            state.output = WriteState::Shut;
        }
        state
    }

    pub fn has(&self, any_of: Flags) -> bool {
        self.flags & any_of.0 != 0
    }

    pub fn set(&mut self, flags: Flags) {
        self.flags |= flags.0;
    }

    /// True if it was set.
    pub fn take(&mut self, flags: Flags) -> bool {
        let was_set = self.has(flags);
        self.flags &= !flags.0;
        was_set
    }

    /// True if that has changed it.
    pub fn assign(&mut self, flag: Flags, is_set: bool) -> bool {
        let has_changed = self.has(flag) != is_set;
        if has_changed {
            self.flags ^= flag.0;
        }
        has_changed
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
        if phase >= Phase::Lingering {
            self.set(Flags::CHANGED);
        }
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn is_paused(&self) -> bool {
        self.has(Flags::PAUSED | Flags::HELD)
    }

    /// Whether its owner may get input now.
    pub fn delivers(&self) -> bool {
        self.is_open() && !self.has(Flags::PAUSED | Flags::HELD | Flags::INPUT_FINISHED | Flags::ARRIVAL)
    }

    pub fn output(&self) -> WriteState {
        self.output
    }

    pub fn set_output(&mut self, output: WriteState) {
        self.output = output;
        if !self.can_send() {
            self.set(Flags::CHANGED);
        }
    }

    pub fn takes_writes(&self) -> bool {
        self.output == WriteState::Open
    }

    /// It has not been shut down, and has not failed.
    pub fn can_send(&self) -> bool {
        matches!(self.output, WriteState::Open | WriteState::Finishing)
    }

    /// A write has been dealt with, and nothing is queued.
    pub fn note_written(&mut self) {
        if !self.has(Flags::NO_ON_WRITE) {
            self.set(Flags::WRITTEN);
        }
    }

    pub fn is_readable(&self) -> bool {
        matches!(self.readable, Readable::UntilShort | Readable::UntilBlocked)
    }

    /// A read has returned zero. There may still be input that has not been delivered.
    pub fn has_socket_eof(&self) -> bool {
        self.readable == Readable::Eof
    }

    /// An event has said more than that there are bytes.
    pub fn may_have_hung_up(&self) -> bool {
        self.readable >= Readable::UntilBlocked
    }

    pub fn note_readable(&mut self, readable: Readable) {
        self.readable = self.readable.max(readable);
    }

    pub fn note_short_read(&mut self) {
        if self.readable == Readable::UntilShort {
            self.readable = Readable::No;
        }
    }

    pub fn note_would_block(&mut self) {
        self.readable = Readable::No;
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// It may have input.
    Read,
    /// It was written to, and must be flushed before the turn ends.
    Flush,
    /// Its older output can move again, which can wait if time is short.
    Backlog,
    /// It may have an event for its owner.
    Event,
}

impl Work {
    /// Set while the stream is in that queue, and during its flush.
    pub const fn flag(self) -> Flags {
        Flags(1 << self as u32)
    }
}

/// A queue that is cheaper than a ring, since a turn nearly always empties it.
#[derive(Default)]
struct Fifo {
    keys: Vec<Key>,
    taken: usize,
}

/// A stream is in each at most once.
#[derive(Default)]
pub(crate) struct WorkQueues([Fifo; 4]);

impl WorkQueues {
    #[inline(always)]
    pub fn add(&mut self, work: Work, stream: Key, state: &mut State) {
        if !state.has(work.flag()) {
            state.set(work.flag());
            self.0[work as usize].keys.push(stream);
        }
    }

    #[inline(always)]
    pub fn pop(&mut self, work: Work) -> Option<Key> {
        let Fifo { keys, taken } = &mut self.0[work as usize];
        let key = *keys.get(*taken)?;
        *taken += 1;
        Some(key)
    }

    /// Follows a run of calls to `pop`.
    #[inline(always)]
    pub fn forget_taken(&mut self, work: Work) {
        let Fifo { keys, taken } = &mut self.0[work as usize];
        if *taken == keys.len() {
            keys.clear();
            *taken = 0;
        } else if *taken > keys.len() / 2 {
            keys.drain(..mem::take(taken));
        }
    }

    pub fn len(&self, work: Work) -> usize {
        self.0[work as usize].keys.len() - self.0[work as usize].taken
    }

    /// Follows `forget_taken`.
    pub fn has(&self, work: Work) -> bool {
        !self.0[work as usize].keys.is_empty()
    }

    /// Follows `forget_taken`.
    pub fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |any, queue| any | queue.keys.len()) == 0
    }

    /// Follows the removal of a stream.
    pub fn fit(&mut self) {
        for Fifo { keys, .. } in &mut self.0 {
            fit(keys, keys.len());
        }
    }
}
