//! The work that a turn does for streams. Each step takes the steady way if it can, and makes a `Conn` otherwise.

use super::Streams;
use crate::base::deadline::Moment;
use crate::base::table::{Index, Key};
use crate::driver::Readable;
use crate::stream::codec::Reader;
use crate::stream::conn::{BULK_TURNS, Found, ReadEvent, Steady, Stream, StreamEvent, Visit};
use crate::stream::state::{Work, WorkQueues};
use std::mem;

/// For how many turns after serving a light client the loop expects another.
const LIGHT_TURNS: u8 = 4;

/// Like `Steady`, for any stream.
pub(crate) enum Input<'a> {
    /// Bytes, for the handler at that index.
    Frame(Index, &'a [u8]),
    Event(ReadEvent),
    /// That part is over, and `end_reading` has been done.
    End,
}

impl Streams {
    pub fn work(&self) -> &WorkQueues {
        &self.shared.work
    }

    #[inline(always)]
    pub fn on_ready(&mut self, index: Index, readable: Readable, writable: bool) {
        if let Some((key, stream)) = self.table.entry_at(index)
            && !stream.try_on_ready(key, readable, &mut self.shared)
        {
            self.note_event(key, readable, writable);
        }
    }

    #[inline(never)]
    fn note_event(&mut self, key: Key, readable: Readable, writable: bool) {
        self.with(key, |conn| conn.on_ready(readable, writable));
    }

    pub fn on_deadline(&mut self, index: Index, now: Moment) {
        if let Some(key) = self.table.key_at(index) {
            self.with(key, |conn| conn.on_deadline(now));
        }
    }

    /// Whether the stream has a limit on its input other than the turn's.
    #[inline(always)]
    pub fn limits_input(&self, key: Key) -> bool {
        self.shared.memory.is_tight() || self.shared.has_rates && self.table.get(key).is_some_and(Stream::has_rate)
    }

    /// Follows the steps of that kind in a turn.
    #[inline(always)]
    pub fn end_work(&mut self, work: Work) {
        self.shared.visiting = None;
        self.shared.work.forget_taken(work);
    }

    /// Begins a turn's reads. True if `take_bulk` is worth asking in it.
    #[inline(always)]
    pub fn expects_bulk(&mut self) -> bool {
        let expects_bulk = self.shared.bulk_turns > 0;
        if expects_bulk {
            self.shared.bulk_turns -= 1;
            self.shared.light_turns = self.shared.light_turns.saturating_sub(1);
        }
        expects_bulk
    }

    /// Whether the last reads have included a large one. It is true only once.
    pub fn take_large_read(&mut self) -> bool {
        self.shared.bulk_turns == BULK_TURNS && self.expects_bulk()
    }

    /// Whether the stream had a large read in its last part of a turn.
    pub fn take_bulk(&mut self, key: Key) -> bool {
        let is_bulk = self.table.get_mut(key).is_some_and(Stream::take_bulk);
        if !is_bulk {
            self.shared.light_turns = LIGHT_TURNS;
        }
        is_bulk
    }

    pub fn has_light_clients(&self) -> bool {
        self.shared.light_turns > 0
    }

    /// The next stream that may have input.
    #[inline(always)]
    pub fn next_readable(&mut self) -> Option<Key> {
        self.shared.visiting = self.shared.work.pop(Work::Read);
        self.shared.visiting
    }

    /// Follows the callback for a frame. True if the stream's part of the turn has ended with that.
    #[inline(always)]
    pub fn is_visit_over(&mut self) -> bool {
        mem::take(&mut self.shared.is_visit_over)
    }

    /// Follows `Reader::begin`. A part of a turn that is cut short before its end needs `end_reading`.
    #[inline(always)]
    pub fn next_frame<'a>(&mut self, key: Key, reader: &'a mut Reader) -> Steady<'a> {
        let Some((stream, Some(owner))) = self.table.get_mut_with_owner(key) else { return Steady::Unknown };
        stream.next_frame(key, owner, &mut self.shared, reader)
    }

    /// Call this after `Steady::Unknown`. The memory budget is checked only at the end of the stream's reads. Until
    /// then its input is in the reader, where closing a stream would not free it.
    pub fn next_input<'a>(&mut self, key: Key, reader: &'a mut Reader) -> Input<'a> {
        if !reader.datagrams().is_empty()
            && let Some(from) =
                self.table.get_mut(key).and_then(|stream| stream.take_datagram(&mut self.shared, reader))
        {
            return Input::Event(ReadEvent::Datagram(from));
        }
        let owner = self.owner(key);
        let found = self.operate(key, |conn| {
            let mut visit = Visit::new(conn, reader);
            let found = visit.next();
            if found.is_none() {
                visit.end();
            }
            found
        });
        match (found.flatten(), owner) {
            (Some(Found::Frame(level, frame)), Some(owner)) => Input::Frame(owner, reader.take_frame(level, frame)),
            (Some(Found::Event(event)), _) => Input::Event(event),
            _ => {
                reader.end();
                self.check_memory_if_grown();
                Input::End
            }
        }
    }

    pub fn end_reading(&mut self, key: Key, reader: &mut Reader) {
        self.with(key, |conn| Visit::new(conn, reader).end());
        reader.end();
    }

    /// Follow `Closed` with `disown`.
    pub fn next_event(&mut self) -> Option<(Key, StreamEvent)> {
        let key = self.shared.work.pop(Work::Event)?;
        Some((key, self.with(key, |conn| conn.take_event())??))
    }

    pub fn serve_backlog(&mut self) {
        if let Some(key) = self.shared.work.pop(Work::Backlog) {
            self.with(key, |conn| conn.serve_backlog());
        }
    }

    #[inline(never)]
    pub fn flush_all(&mut self) {
        for _ in 0..self.shared.work.len(Work::Flush) {
            if let Some(key) = self.shared.work.pop(Work::Flush)
                && let Some(stream) = self.table.get_mut(key)
                && let Err(first_send) = stream.try_flush(key, &mut self.shared)
            {
                self.with(key, |conn| conn.flush(first_send));
            }
        }
        self.shared.work.forget_taken(Work::Flush);
        self.shared.gather.clear();
        self.shared.scratch.end_turn();
    }

    /// Whether a socket has been closed since the last call.
    pub fn take_freed_descriptor(&mut self) -> bool {
        mem::take(&mut self.shared.freed_descriptor)
    }

    /// Call this if `take_freed_descriptor` was true.
    pub fn take_removed(&mut self) -> Vec<Key> {
        mem::take(&mut self.removed)
    }
}
