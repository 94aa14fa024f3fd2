//! Input near the budget's limit.
//!
//! Pausing a stream that holds half a frame frees nothing, and if all were paused none could finish. So those that hold
//! their share take turns to read on, the fullest first.

use super::{LEAST_SHARE, Level};
use crate::base::table::Key;
use crate::driver::PEEK_SIZE;
use crate::stream::Streams;
use crate::stream::conn::Conn;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Instant;

#[derive(Default)]
pub(super) struct Turns {
    /// The stream that may read past its share.
    current: Option<Key>,
    /// Paused streams, by the input that they hold.
    waiting: BTreeSet<(usize, Key)>,
    /// What each holds, and since when it waits.
    places: BTreeMap<Key, (usize, Instant)>,
    /// Streams that may read once without a turn, since their peers have sent only a little more.
    with_extra_read: BTreeSet<Key>,
}

impl Turns {
    pub fn is_waiting(&self, stream: Key) -> bool {
        self.places.contains_key(&stream)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The stream leaves the queue for one short read.
    pub fn allow_extra_read(&mut self, stream: Key) {
        self.forget(stream);
        self.with_extra_read.insert(stream);
    }

    pub fn forget(&mut self, stream: Key) {
        self.with_extra_read.remove(&stream);
        self.current.take_if(|current| *current == stream);
        if let Some((held, _)) = self.places.remove(&stream) {
            self.waiting.remove(&(held, stream));
        }
    }
}

impl Streams {
    pub(super) fn give_turn_to_read(&mut self) {
        let current = self.shared.memory.turns.current;
        if current.and_then(|key| self.with(key, |conn| conn.keeps_turn())) == Some(true) {
            return;
        }
        let memory = &mut self.shared.memory;
        memory.turns.current = memory.turns.waiting.pop_last().map(|(_, key)| key);
        if let Some(key) = memory.turns.current
            && let Some((_, since)) = memory.turns.places.remove(&key)
        {
            self.with(key, |conn| {
                conn.excuse_wait(since);
                conn.release_hold();
            });
        }
    }

    pub(super) fn end_turns_to_read(&mut self) {
        for key in mem::take(&mut self.shared.memory.turns).places.into_keys() {
            self.with(key, |conn| conn.release_hold());
        }
    }
}

impl Conn<'_> {
    fn keeps_turn(&self) -> bool {
        let memory = &self.shared.memory;
        let needs_turn = self.stream.delivers() && memory.input_held(self.key.index(), self.stream) >= LEAST_SHARE;
        // At the limit it keeps its turn while it waits for its peer, or each in turn would take more.
        needs_turn && (self.stream.will_read() || memory.level == Level::Full && !self.is_stuck())
    }

    /// How many bytes the budget lets the stream read now.
    pub(in crate::stream) fn memory_allowance(&self) -> usize {
        let memory = &self.shared.memory;
        // What a session holds is its channels', and reading its datagrams adds nothing to that.
        let is_session = self.stream.kind.has_one_peer() && !self.stream.kind.carries_bytes();
        if memory.level == Level::Low || memory.turns.current == Some(self.key) || is_session {
            usize::MAX
        } else if memory.turns.with_extra_read.contains(&self.key) {
            PEEK_SIZE
        } else if self.stream.awaits_handshake() {
            // It reads even while it is paused.
            memory.share
        } else {
            memory.share.saturating_sub(memory.input_held(self.key.index(), self.stream))
        }
    }

    /// Follows a stream's part of a turn.
    pub(in crate::stream) fn pause_if_over_share(&mut self, has_delivered: bool) {
        let memory = &mut self.shared.memory;
        if memory.level == Level::Low {
            return;
        }
        memory.turns.with_extra_read.remove(&self.key);
        if has_delivered {
            memory.turns.current.take_if(|current| *current == self.key);
            if !self.stream.output.is_blocked() {
                self.note_memory_progress();
            }
        } else if self.stream.delivers() && self.stream.will_read() && self.memory_allowance() == 0 {
            let memory = &mut self.shared.memory;
            let held = memory.input_held(self.key.index(), self.stream);
            memory.turns.waiting.insert((held, self.key));
            memory.turns.places.insert(self.key, (held, self.shared.driver.now()));
            self.hold();
        }
    }
}
