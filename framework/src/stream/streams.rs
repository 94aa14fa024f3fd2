//! The table of a loop's streams, and the way from a key to a `Conn`.

use super::close::{CloseCounts, CloseReason};
use super::conn::{Conn, Deferred, Phase, Shared, Stream};
use super::events::StreamEvent;
use super::extensions::{Extensions, Tied};
use super::flow::writer::Writer;
use super::input::{ReadEvent, Reader};
use super::memory::{Level, Memory};
use super::pipeline::LayerBuffers;
use super::schedule::{Pending, WorkQueues};
use super::timeout::Timeouts;
use crate::base::deadline::Deadlines;
use crate::base::error::{Error, Result, drop_guarded};
use crate::base::id::StreamId;
use crate::base::table::{Index, Key, Owner, Table};
use crate::buffer::{Account, Gather, MemoryBudget, Pool};
use crate::driver::{CloseMode, Readable, SharedDriver, Token};
use crate::sync::remote::{Notice, Remote};
use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

pub(crate) struct Streams {
    pub(super) table: Table<Stream>,
    pub(super) shared: Shared,
}

/// What `Stats` says about streams.
pub(crate) struct StreamTotals {
    pub streams: usize,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub closes: CloseCounts,
    pub pauses: u64,
    pub bytes_queued: usize,
    pub bytes_buffered: usize,
}

impl Streams {
    pub fn new(
        driver: SharedDriver,
        remote: Arc<Remote>,
        deadlines: Deadlines,
        write_limit: usize,
        budget: MemoryBudget,
        random: fastrand::Rng,
    ) -> Self {
        let pool = Pool::default();
        let account = Account::open(budget, remote.waker(|()| Notice::Memory, ()));
        let shared = Shared {
            driver,
            remote,
            work: WorkQueues::default(),
            deferred: Vec::new(),
            writer: Writer::default(),
            write_limit,
            gather: Gather::new(pool.clone()),
            spare_queues: Default::default(),
            layer_buffers: LayerBuffers::new(pool.clone(), random),
            pool,
            memory: Memory::new(account, deadlines.clone()),
            timeouts: Timeouts::new(deadlines),
            rates: Default::default(),
            loads: Default::default(),
            outcomes: Default::default(),
            errors: Default::default(),
            extensions: Default::default(),
            freed_descriptor: false,
            bytes_read: 0,
            bytes_written: 0,
            closes: CloseCounts::default(),
            pauses: 0,
        };
        Self { table: Table::new(), shared }
    }

    /// Runs one operation on a stream. `None` if the key is stale.
    #[inline(always)]
    pub fn with<T>(&mut self, key: Key, operation: impl FnOnce(&mut Conn<'_>) -> T) -> Option<T> {
        let (stream, owner) = self.table.get_mut_with_owner(key)?;
        let result = operation(&mut Conn { key, owner, stream, shared: &mut self.shared });
        self.finish_operation();
        Some(result)
    }

    /// The memory budget is left for `end_reading`, since input in the reader is no stream's that could be closed for it.
    #[inline(always)]
    pub fn next_input(&mut self, key: Key, reader: &mut Reader) -> Option<ReadEvent> {
        let (stream, owner) = self.table.get_mut_with_owner(key)?;
        let event = Conn { key, owner, stream, shared: &mut self.shared }.next_input(reader);
        if !self.shared.deferred.is_empty() {
            self.run_deferred();
        }
        event
    }

    /// Like `with`, for an operation that ends the output or changes what follows in it. What the stream's future has
    /// written goes first, and the future sees the result.
    pub fn command<T>(&mut self, key: Key, operation: impl FnOnce(&mut Conn<'_>) -> T) -> Option<T> {
        self.with(key, |conn| conn.with_future_in_step(operation))
    }

    /// Like `command`, with an error for a stale key.
    pub fn try_command<T>(
        &mut self,
        key: Key,
        operation: impl FnOnce(&mut Conn<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.command(key, operation).unwrap_or_else(|| Err(Error::gone(StreamId(key))))
    }

    /// A broadcast makes this call once for each member, so its common case is inlined and makes no `Conn`.
    #[inline(always)]
    pub fn write(&mut self, key: Key, data: &[u8]) {
        let Some((stream, owner)) = self.table.get_mut_with_owner(key) else { return };
        if stream.output.try_gather(data, &mut self.shared.gather) {
            self.check_memory_if_grown();
        } else {
            Conn { key, owner, stream, shared: &mut self.shared }.write(data);
            self.finish_operation();
        }
    }

    #[inline(always)]
    fn finish_operation(&mut self) {
        if !self.shared.deferred.is_empty() {
            self.run_deferred();
        }
        self.check_memory_if_grown();
    }

    #[inline(always)]
    fn check_memory_if_grown(&mut self) {
        if self.shared.memory.is_check_due(self.shared.pool.in_use()) {
            self.check_memory();
        }
    }

    #[inline(never)]
    fn run_deferred(&mut self) {
        for deferred in mem::take(&mut self.shared.deferred) {
            match deferred {
                Deferred::Hold(key) => _ = self.with(key, |conn| conn.hold()),
                Deferred::Release(key) => _ = self.with(key, |conn| conn.release_hold()),
                Deferred::Remove(key) => self.remove(key),
            }
        }
    }

    /// A stream as handlers know it: from its start until its `on_close` returns.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&Stream> {
        self.table.get_owned(key)
    }

    pub fn queued(&self, key: Key) -> usize {
        self.table.get(key).map_or(0, Stream::backlog)
    }

    pub fn in_transit(&self, key: Key) -> usize {
        let stream = self.get(key).filter(|stream| stream.phase < Phase::Ended);
        stream.map_or(0, |stream| stream.kind.in_transit(&*self.shared.driver, Token::Stream(key.index())))
    }

    pub fn peer_addr(&self, key: Key) -> Result<SocketAddr, Error> {
        let id = StreamId(key);
        self.get(key).ok_or_else(|| Error::gone(id))?.peer_addr(id)
    }

    pub fn peer(&self, key: Key) -> Option<SocketAddr> {
        self.get(key)?.kind.peer()
    }

    pub fn local_addr(&self, key: Key) -> Result<SocketAddr, Error> {
        let id = StreamId(key);
        self.get(key).ok_or_else(|| Error::gone(id))?.local_addr(id, &*self.shared.driver)
    }

    pub fn extensions(&self, key: Key) -> Option<&Extensions> {
        self.get(key)?;
        self.shared.extensions.get(key.index())
    }

    pub fn extensions_mut(&mut self, key: Key) -> Option<&mut Extensions> {
        self.get(key)?;
        Some(self.shared.extensions.get_or_default(key.index()))
    }

    /// Whoever is making the present writes.
    #[inline]
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.shared.writer
    }
}

/// Adding and removing streams, and their owners.
impl Streams {
    #[cfg(all(feature = "quic", feature = "record"))]
    pub fn key_at(&self, index: Index) -> Option<Key> {
        self.table.key_at(index)
    }

    pub fn driver(&self) -> &SharedDriver {
        &self.shared.driver
    }

    /// The token for the socket of the next stream to be inserted.
    pub(super) fn next_token(&self) -> Token {
        Token::Stream(self.next_key().index())
    }

    /// Its serial number is above that of every stream that exists, and not above any that comes later.
    pub fn next_key(&self) -> Key {
        self.table.next_key()
    }

    pub(super) fn insert(&mut self, owner: Index, stream: Stream, set_up: impl FnOnce(&mut Conn<'_>)) -> Key {
        let key = self.table.insert(Some(owner), stream);
        self.with(key, set_up);
        key
    }

    fn remove(&mut self, key: Key) {
        drop_guarded(self.table.remove(key));
        self.shared.memory.forget_layers(key.index(), &self.shared.pool);
        let extent = self.table.extent();
        self.shared.outcomes.remove(key.index(), extent);
        self.shared.extensions.fit(extent);
        self.shared.timeouts.fit(extent);
        self.shared.rates.fit(extent);
        self.shared.loads.fit(extent);
        self.shared.memory.fit(extent);
        self.shared.work.fit();
    }

    #[inline]
    pub fn owner(&self, key: Key) -> Owner {
        self.table.owner(key)
    }

    pub fn first_of(&self, owner: Owner) -> Option<Key> {
        self.table.first_of(owner)
    }

    pub fn keys_of(&self, owner: Index) -> Vec<Key> {
        self.table.keys_of(Some(owner)).collect()
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }

    pub fn hand_over(&mut self, key: Key, new_owner: Index) -> Result<(), Error> {
        let adopt = |conn: &mut Conn<'_>| {
            conn.check_open()?;
            conn.set_wants_on_write(true);
            conn.announce(Pending::ADOPTED);
            Ok(())
        };
        self.with(key, adopt).unwrap_or_else(|| Err(Error::gone(StreamId(key))))?;
        self.table.set_owner(key, Some(new_owner));
        Ok(())
    }

    /// The owner has had its last callback for the stream. Whatever is left to do, the loop does alone.
    /// Returns what ends with the stream.
    pub fn disown(&mut self, key: Key) -> Tied {
        let Some(has_ended) = self.with(key, |conn| conn.forget_owner()) else { return Tied::default() };
        let tied = self.shared.extensions.remove(key.index()).map(Extensions::into_tied).unwrap_or_default();
        self.shared.memory.forget_program(key.index(), &self.shared.pool);
        if has_ended {
            self.remove(key);
        } else {
            self.table.set_owner(key, None);
        }
        tied
    }

    /// Ends a stream that its owner has never been told of.
    pub fn abandon(&mut self, key: Key) {
        self.table.set_owner(key, None);
        self.with(key, |conn| conn.end(CloseMode::Reset));
    }

    /// Oldest first.
    pub fn keys(&self) -> VecDeque<Key> {
        self.table.keys().into()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }
}

/// The work that a turn does.
impl Streams {
    #[inline]
    pub fn work(&self) -> &WorkQueues {
        &self.shared.work
    }

    #[inline]
    pub fn on_ready(&mut self, index: Index, readable: Readable, writable: bool) {
        if let Some(key) = self.table.key_at(index) {
            self.with(key, |conn| conn.on_ready(readable, writable));
        }
    }

    pub fn on_deadline(&mut self, index: Index, now: Instant) {
        if let Some(key) = self.table.key_at(index) {
            self.with(key, |conn| conn.on_deadline(now));
        }
    }

    /// Whether any stream may have a limit on its input other than the turn's.
    #[inline]
    pub fn limits_input(&self) -> bool {
        self.shared.rates.are_in_use() || self.shared.memory.level() != Level::Low
    }

    /// The next stream that may have input.
    #[inline]
    pub fn next_readable(&mut self) -> Option<Key> {
        self.shared.work.reads.pop_front()
    }

    /// Follow `Closed` with `disown`.
    #[inline]
    pub fn next_event(&mut self) -> Option<(Key, StreamEvent)> {
        let key = self.shared.work.events.pop_front()?;
        Some((key, self.with(key, |conn| conn.take_event())??))
    }

    pub fn serve_backlog(&mut self) {
        if let Some(key) = self.shared.work.backlogs.pop_front() {
            self.with(key, |conn| conn.serve_backlog());
        }
    }

    #[inline]
    pub fn flush_all(&mut self) {
        for _ in 0..self.shared.work.flushes.len() {
            if let Some(key) = self.shared.work.flushes.pop_front() {
                self.with(key, |conn| conn.flush());
            }
        }
        self.shared.gather.clear();
        self.shared.layer_buffers.end_turn();
    }

    /// Whether a socket has been closed since the last call.
    #[inline]
    pub fn take_freed_descriptor(&mut self) -> bool {
        mem::take(&mut self.shared.freed_descriptor)
    }

    pub fn totals(&self) -> StreamTotals {
        StreamTotals {
            streams: self.table.len(),
            bytes_read: self.shared.bytes_read,
            bytes_written: self.shared.bytes_written,
            closes: self.shared.closes,
            pauses: self.shared.pauses,
            bytes_queued: self.table.values().map(Stream::backlog).sum(),
            bytes_buffered: self.shared.pool.in_use(),
        }
    }

    pub fn describe(&self, owner: Owner) -> impl Iterator<Item: Display> {
        let streams = self.table.entries_of(owner);
        streams.map(|(key, stream)| fmt::from_fn(move |f| write!(f, "{}, {stream}", StreamId(key))))
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        for key in self.keys() {
            self.with(key, |conn| conn.end_for(|| CloseReason::Aborted, CloseMode::Fin));
        }
    }
}
