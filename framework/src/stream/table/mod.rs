//! The table of a loop's streams, and the way from a key to a `Conn`.

mod budget;
mod extensions;
mod open;
mod turn;

pub(crate) use turn::Input;

use super::codec::Scratch;
use super::conn::{Clock, Conn, Counts, Deferred, Shared, Stream, Unwritten, datagrams};
use super::layer::Tag;
use super::limits::{Memory, Writer};
use super::outcome::{CloseReason, Closed};
use super::output::Queue;
use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::error::{Error, Result, drop_guarded};
use crate::base::id::StreamId;
use crate::base::table::{Index, Key, Owner, Sparse, Table};
use crate::buffer::{Account, Gather, MemoryBudget, Pool};
use crate::driver::{CloseMode, Route, SharedDriver, Token};
use crate::sync::remote::{Notice, Remote};
pub(crate) use extensions::Extensions;
use extensions::Tied;
use std::collections::VecDeque;

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

pub(crate) struct Streams {
    table: Table<Stream>,
    extensions: Sparse<Extensions>,
    /// Those that the program has opened, until `take_removed`.
    removed: Vec<Key>,
    shared: Shared,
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
        let shared = Shared {
            memory: Memory::new(Account::open(budget, remote.waker(|()| Notice::Memory, ()))),
            clock: Clock { driver: driver.clone(), deadlines },
            scratch: Scratch::new(pool.clone(), random, &driver),
            driver,
            remote,
            work: Default::default(),
            deferred: Vec::new(),
            visiting: None,
            is_visit_over: false,
            detour: None,
            writer: Writer::default(),
            write_limit,
            gather: Gather::new(pool.clone()),
            spare_queues: Default::default(),

            pool,
            turns: Default::default(),
            eviction: Default::default(),
            bulk_turns: 0,
            light_turns: 0,
            has_rates: false,
            crowd: Default::default(),
            freed_descriptor: false,
            counts: Counts::default(),
        };
        Self { table: Table::new(), extensions: Sparse::default(), removed: Vec::new(), shared }
    }

    /// Runs one operation on a stream. `None` if the key is stale.
    #[inline(never)]
    pub fn with<T>(&mut self, key: Key, operation: impl FnOnce(&mut Conn<'_>) -> T) -> Option<T> {
        let result = self.operate(key, operation);
        self.check_memory_if_grown();
        result
    }

    /// Like `with`, but the memory budget is left for later.
    #[inline(always)]
    fn operate<T>(&mut self, key: Key, operation: impl FnOnce(&mut Conn<'_>) -> T) -> Option<T> {
        let (stream, owner) = self.table.get_mut_with_owner(key)?;
        let mut conn = Conn::new(key, owner, stream, &mut self.shared);
        let result = operation(&mut conn);
        conn.settle();
        if !self.shared.deferred.is_empty() {
            self.run_deferred();
        }
        Some(result)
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

    #[inline(never)]
    pub fn write(&mut self, key: Key, data: &[u8]) {
        self.write_with(key, data, |queue, gather| queue.push_to_batch(data, gather));
    }

    /// Like `write`, for bytes that many streams get. `place` is for `Batch::append_again`.
    #[inline]
    pub fn write_again(&mut self, key: Key, data: &[u8], place: &mut Option<usize>) {
        self.write_with(key, data, |queue, gather| queue.push_again(data, place, gather));
    }

    #[inline(always)]
    fn write_with(&mut self, key: Key, data: &[u8], push: impl FnOnce(&mut Queue, &mut Gather)) {
        let Some(stream) = self.table.get_mut(key) else { return self.shared.writer.note_missed_write(key) };
        if let Some(queue) = stream.plain_batch(key, data.len(), &mut self.shared) {
            push(queue, &mut self.shared.gather);
            self.check_memory_if_grown();
        } else {
            self.encode(key, None, data);
        }
    }

    /// Like `write`, for bytes that are for the stream's layers.
    #[inline(never)]
    pub fn encode(&mut self, key: Key, tag: Option<&dyn Tag>, data: &[u8]) {
        let Some(stream) = self.table.get_mut(key) else { return self.shared.writer.note_missed_write(key) };
        match stream.try_encode(key, tag, data, &mut self.shared) {
            None => self.check_memory_if_grown(),
            Some(rest) => self.finish_write(key, tag, data, rest),
        }
    }

    #[cold]
    #[inline(never)]
    fn finish_write(&mut self, key: Key, tag: Option<&dyn Tag>, data: &[u8], rest: Unwritten) {
        self.with(key, |conn| conn.finish_write(tag, data, rest));
    }

    pub fn send_datagram(&mut self, key: Key, route: Route, data: &[u8]) {
        if self.table.get_mut(key).is_some_and(|stream| stream.try_send_datagram(route, data, &self.shared)) {
            self.check_memory_if_grown();
        } else {
            self.with(key, |conn| datagrams::send(conn, route, data));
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
        let stream = self.get(key).filter(|stream| !stream.has_ended());
        stream.map_or(0, |stream| stream.kind().in_transit(&self.shared.driver, Token::Stream(key.index())))
    }

    pub fn peer_addr(&self, key: Key) -> Result<SocketAddr, Error> {
        let id = StreamId(key);
        self.get(key).ok_or_else(|| Error::gone(id))?.peer_addr(id)
    }

    pub fn peer(&self, key: Key) -> Option<SocketAddr> {
        self.get(key)?.kind().peer()
    }

    pub fn note_continuation(&mut self, key: Key, has_started_task: bool) -> bool {
        self.table.get_mut(key).map_or(has_started_task, |stream| stream.note_continuation(has_started_task))
    }

    pub fn log_close(&self, id: StreamId, closed: &Closed) {
        match self.get(id.0) {
            Some(stream) => stream.log_close(id, closed, &self.shared.remote),
            None => log::log!(closed.level(closed.discarded > 0), "{id}: {closed}"),
        }
    }

    pub fn local_addr(&self, key: Key) -> Result<SocketAddr, Error> {
        let id = StreamId(key);
        self.get(key).ok_or_else(|| Error::gone(id))?.local_addr(id, &self.shared.driver)
    }

    pub fn extensions(&self, key: Key) -> Option<&Extensions> {
        self.get(key)?;
        self.extensions.get(key.index())
    }

    pub fn extensions_mut(&mut self, key: Key) -> Option<&mut Extensions> {
        self.get(key)?;
        Some(self.extensions.get_or_default(key.index()))
    }

    /// Whoever is making the present writes.
    pub fn writer(&mut self) -> &mut Writer {
        &mut self.shared.writer
    }

    /// Notes the job pool's progress. While the pool advances, a stream whose jobs are queued there is not stalled.
    pub fn note_pool(&mut self, jobs_running_below: u64) {
        self.shared.crowd.jobs_running_below = jobs_running_below;
    }

    pub fn counts(&self) -> Counts {
        self.shared.counts
    }

    pub fn bytes_queued(&self) -> usize {
        self.table.values().map(Stream::backlog).sum()
    }

    pub fn entries_of(&self, owner: Owner) -> impl Iterator<Item = (Key, &Stream)> {
        self.table.entries_of(owner)
    }
}

/// Keys and owners.
impl Streams {
    #[cfg(feature = "quic")]
    pub fn key_at(&self, index: Index) -> Option<Key> {
        self.table.key_at(index)
    }

    #[cfg(feature = "quic")]
    pub fn driver(&self) -> &SharedDriver {
        &self.shared.driver
    }

    /// Its serial number is above that of every stream that exists, and not above any that comes later.
    pub fn next_key(&self) -> Key {
        self.table.next_key()
    }

    fn remove(&mut self, key: Key) {
        let stream = self.table.remove(key);
        if stream.as_ref().is_some_and(|stream| !stream.is_accepted()) {
            self.removed.push(key);
            self.shared.freed_descriptor = true;
        }
        drop_guarded(stream);
        self.extensions.fit(self.table.extent());
        self.shared.clock.deadlines.fit(DeadlineKind::Stream, self.table.extent());
        self.shared.work.fit();
    }

    pub fn owner(&self, key: Key) -> Owner {
        self.table.owner(key)
    }

    pub fn first_of(&self, owner: Owner) -> Option<Key> {
        self.table.first_of(owner)
    }

    pub fn keys_of(&self, owner: Index) -> Vec<Key> {
        self.table.keys_of(Some(owner)).collect()
    }

    /// The open connections of `owner` that their peers have made.
    pub fn clients_of(&self, owner: Index) -> impl Iterator<Item = Key> {
        let streams = self.table.entries_of(Some(owner));
        streams.filter(|(_, stream)| stream.is_open() && stream.is_accepted()).map(|(key, _)| key)
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }

    pub fn hand_over(&mut self, key: Key, new_owner: Index) -> Result<(), Error> {
        self.with(key, |conn| conn.note_adopted()).unwrap_or_else(|| Err(Error::gone(StreamId(key))))?;
        self.table.set_owner(key, Some(new_owner));
        Ok(())
    }

    /// The owner has had its last callback for the stream. Whatever is left to do, the loop does alone.
    /// Returns what ends with the stream.
    pub fn disown(&mut self, key: Key) -> Tied {
        let Some(has_ended) = self.operate(key, |conn| conn.forget_owner()) else { return Tied::default() };
        let tied = self.extensions.remove(key.index()).map(Extensions::into_tied).unwrap_or_default();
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

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        for key in self.keys() {
            self.with(key, |conn| conn.end_for(|| CloseReason::Aborted, CloseMode::Fin));
        }
    }
}
