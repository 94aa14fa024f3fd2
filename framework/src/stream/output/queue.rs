//! A stream's queue of output. In the order of sending, it holds:
//!
//! 1. segments that the OS has not taken yet;
//! 2. the batch: this turn's small writes, which are in the loop's gather buffer;
//! 3. what is waiting: a reader, and the writes that follow it.

use super::{Payload, Source};
use crate::base::error::drop_guarded;
use crate::buffer::{Batch, Buffer, Gather, LARGE, Pool, Segments};
use crate::stream::layer::Tag;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem;
use std::ops::RangeInclusive;
use std::rc::Rc;

/// The most queues that a loop keeps for reuse. Each is 64 bytes.
const MOST_SPARES: usize = 16 * 1024;

/// A batch of this size is stored once for all the streams that have it. A shorter one is not worth its own segment.
const SHARED_SIZES: RangeInclusive<usize> = 512..=256 * 1024;

/// Output that cannot join the bytes that are ready for the socket.
pub(crate) enum Waiting {
    Source(Source),
    /// A write that came after a source.
    Write(Option<Box<dyn Tag>>, Buffer),
}

impl Waiting {
    /// What it counts as in the queue, so that a flood of empty ones is bounded too.
    pub fn weight(&self) -> usize {
        match self {
            Self::Source(_) => Source::CHUNK,
            Self::Write(_, bytes) => bytes.len() + 64,
        }
    }
}

/// What a queue has only if its output does not all leave in the turn in which it was written.
#[derive(Default)]
struct Backlog {
    segments: Segments,
    waiting: VecDeque<Waiting>,
    waiting_weight: usize,
    /// Output that is kept elsewhere: by layers that cannot encode it yet, or as datagrams.
    held: usize,
}

/// It fills one cache line, which is all that a small write touches.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Queue {
    /// Fewer bytes than this can join the batch unchecked: they reach no mark and no limit, and a flush is coming.
    room: usize,
    batch: Batch,
    backlog: Option<Box<Backlog>>,
}

/// The batch.
impl Queue {
    pub fn set_room(&mut self, room: usize) {
        self.room = room;
    }

    pub fn has_room(&self, len: usize) -> bool {
        len < self.room && len < LARGE
    }

    #[inline(always)]
    pub fn push_to_batch(&mut self, data: &[u8], gather: &mut Gather) {
        self.room = self.room.saturating_sub(data.len());
        self.batch.append(data, gather);
    }

    /// Like `push_to_batch`. `place` is for `Batch::append_again`.
    #[inline(always)]
    pub fn push_again(&mut self, data: &[u8], place: &mut Option<usize>, gather: &mut Gather) {
        self.room = self.room.saturating_sub(data.len());
        self.batch.append_again(data, place, gather);
    }

    /// Adds what layers have put at the end of `gather`, from `start` on.
    #[inline(always)]
    pub fn claim(&mut self, start: usize, may_repeat: bool, gather: &mut Gather) {
        self.room = self.room.saturating_sub(gather.len() - start);
        self.batch.claim(start, may_repeat, gather);
    }

    pub fn has_batch(&self) -> bool {
        !self.batch.is_empty()
    }

    pub fn take_batch(&mut self) -> Batch {
        mem::take(&mut self.batch)
    }

    /// All that it holds, if that is one range of `gather`.
    #[inline(always)]
    pub fn only_batch<'a>(&self, gather: &'a Gather) -> Option<&'a [u8]> {
        if self.backlog.is_none() { self.batch.only_range(gather) } else { None }
    }

    /// The first bytes of `only_batch` have gone out.
    pub fn consume_batch(&mut self, count: usize) {
        self.batch.consume(count);
    }

    /// Makes segments of the batch, which then refers to `gather` no longer.
    pub fn store_batch(&mut self, gather: &mut Gather, pool: &Pool) {
        let mut batch = self.take_batch();
        let len = batch.len();
        if SHARED_SIZES.contains(&len) {
            let shared = gather.share(&mut batch);
            return self.push_shared(shared, len, pool);
        }
        for part in batch.parts(gather) {
            self.push_segment(Payload::Borrowed(part), 0, pool);
        }
    }

    /// Gives back the memory of a batch that has been sent before the end of its turn.
    pub fn free_sent_batch(&mut self) {
        if self.batch.is_empty() {
            self.batch.clear();
        }
    }
}

/// The whole of it.
impl Queue {
    fn backlog(&mut self) -> &mut Backlog {
        self.backlog.get_or_insert_default()
    }

    /// All that counts against the stream's marks and limit.
    pub fn total(&self) -> usize {
        let backlog = |backlog: &Backlog| backlog.segments.len() + backlog.waiting_weight + backlog.held;
        self.batch.len() + self.backlog.as_deref().map_or(0, backlog)
    }

    /// The memory that is its own: `total` without its sources, and with only its part of what it shares.
    pub fn own_part(&self) -> usize {
        let Some(Backlog { segments, waiting, .. }) = self.backlog.as_deref() else { return self.total() };
        let sources = waiting.iter().filter(|waiting| matches!(waiting, Waiting::Source(_)));
        self.total() - segments.others_part() - sources.map(Waiting::weight).sum::<usize>()
    }

    /// The bytes of the segments and the batch.
    pub fn ready(&self) -> usize {
        self.batch.len() + self.backlog.as_ref().map_or(0, |backlog| backlog.segments.len())
    }

    pub fn held(&self) -> usize {
        self.backlog.as_ref().map_or(0, |backlog| backlog.held)
    }

    pub fn set_held(&mut self, held: usize) {
        self.backlog().held = held;
    }

    /// Adds a segment, which is sent before the batch. Its first `sent` bytes have gone out already.
    pub fn push_segment(&mut self, payload: Payload<'_>, sent: usize, pool: &Pool) {
        match payload {
            Payload::Borrowed([]) => {}
            Payload::Borrowed(bytes) => self.backlog().segments.push_copy(&bytes[sent..], pool),
            Payload::Owned(bytes) => self.backlog().segments.push_owned(bytes, sent, pool),
        }
    }

    /// Like `push_segment`, for the last `len` of `bytes`.
    pub fn push_shared(&mut self, bytes: Rc<Buffer>, len: usize, pool: &Pool) {
        self.backlog().segments.push_shared(bytes, len, pool);
    }

    /// Offers `write` up to `most` of the bytes that are ready, and removes as many as it took.
    pub fn send(
        &mut self,
        most: usize,
        gather: &Gather,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if let Some(backlog) = &mut self.backlog {
            return backlog.segments.send(&mut self.batch, gather, most, write);
        }
        let bytes = self.batch.contiguous(gather);
        write(&[IoSlice::new(&bytes[..bytes.len().min(most)])]).inspect(|&count| self.batch.consume(count))
    }

    /// The reader or file that all later writes wait for.
    pub fn source(&self) -> Option<&Source> {
        if let Waiting::Source(source) = self.backlog.as_ref()?.waiting.front()? { Some(source) } else { None }
    }

    pub fn source_mut(&mut self) -> Option<&mut Source> {
        if let Waiting::Source(source) = self.backlog.as_mut()?.waiting.front_mut()? { Some(source) } else { None }
    }

    pub fn has_waiting(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| !backlog.waiting.is_empty())
    }

    pub fn push_waiting(&mut self, waiting: Waiting) {
        let backlog = self.backlog();
        backlog.waiting_weight += waiting.weight();
        backlog.waiting.push_back(waiting);
    }

    pub fn pop_waiting(&mut self) -> Option<Waiting> {
        let backlog = self.backlog.as_mut()?;
        let waiting = backlog.waiting.pop_front()?;
        backlog.waiting_weight -= waiting.weight();
        Some(waiting)
    }

    /// Returns how many written bytes that lost.
    pub fn discard_waiting(&mut self) -> usize {
        let mut lost = 0;
        while let Some(waiting) = self.pop_waiting() {
            match waiting {
                Waiting::Write(_, bytes) => lost += bytes.len(),
                Waiting::Source(source) => drop_guarded(source),
            }
        }
        lost
    }
}

/// Empty queues, so that steady traffic allocates nothing.
#[derive(Default)]
#[allow(clippy::vec_box)] // Streams hold them boxed.
pub(crate) struct SpareQueues(Vec<Box<Queue>>);

impl SpareQueues {
    #[inline(always)]
    pub fn take(&mut self) -> Box<Queue> {
        self.0.pop().unwrap_or_default()
    }

    pub fn give(&mut self, mut queue: Box<Queue>) {
        queue.batch.clear();
        queue.backlog = None;
        self.give_sent(queue);
    }

    /// For one whose `only_batch` has been sent.
    #[inline(always)]
    pub fn give_sent(&mut self, mut queue: Box<Queue>) {
        if self.0.len() < MOST_SPARES {
            queue.room = 0;
            queue.batch.clear_range();
            self.0.push(queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 64 * 1024;

    #[test]
    fn a_small_write_touches_one_cache_line() {
        assert!(size_of::<Queue>() <= 64);
    }

    #[test]
    fn bytes_leave_in_order_however_they_are_pushed_shared_and_sent() {
        let mut random = fastrand::Rng::with_seed(3);
        let pattern: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(4 * PIECE).collect();
        let pool = Pool::default();
        let mut gather = Gather::new(pool.clone());
        let mut streams = [(); 3].map(|()| (Queue::default(), Vec::new()));
        for _ in 0..5000 {
            let size = if random.u8(0..20) == 0 { random.usize(1..3 * PIECE) } else { random.usize(1..4) };
            let data = &pattern[random.usize(..3)..][..size];
            let action = random.u8(0..10);
            for (queue, unsent) in &mut streams {
                match action {
                    0 => queue.store_batch(&mut gather, &pool),
                    _ if random.u8(0..4) == 0 => {}
                    1..=3 if queue.ready() > 0 => {
                        let write = |slices: &[IoSlice<'_>]| {
                            let offered = slices.iter().map(|slice| &**slice).collect::<Vec<_>>().concat();
                            assert!(offered.len() <= 9 * size && unsent.starts_with(&offered));
                            Ok(unsent.drain(..random.usize(1..=offered.len())).len())
                        };
                        queue.send(9 * size, &gather, write).unwrap();
                    }
                    5.. => {
                        queue.push_to_batch(data, &mut gather);
                        unsent.extend_from_slice(data);
                    }
                    _ => {
                        queue.store_batch(&mut gather, &pool);
                        if random.bool() {
                            queue.push_segment(Payload::Borrowed(data), 0, &pool);
                        } else {
                            let owned = crate::buffer::Owned::new(Box::<[u8]>::from(data), drop);
                            queue.push_segment(Payload::Owned(owned), 0, &pool);
                        }
                        unsent.extend_from_slice(data);
                    }
                }
                assert_eq!(queue.ready(), unsent.len());
            }
            if action == 0 {
                gather.clear();
            }
        }
        assert!(pool.in_use() > 0);
        drop(streams);
        gather.clear();
        assert_eq!(pool.in_use(), 0);
    }
}
