//! A stream's queue of output, and the pool that lends one out for as long as it is needed.

use super::options::StreamOptions;
use crate::error::discard;
use crate::table::Key;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::Instant;

/// Small writes are gathered into chunks of at most this size.
const CHUNK: usize = 64 * 1024;
/// The most memory that a loop keeps in outboxes that no stream is using.
const POOL_LIMIT: usize = 8 * 1024 * 1024;

pub(crate) type Owned = Box<dyn AsRef<[u8]>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(super) enum Pressure {
    #[default]
    Low,
    /// It has passed the high mark, and has not drained since.
    High { stalls_at: Option<Instant> },
    /// It has been high for the stall time.
    Stalled,
}

#[derive(Default)]
pub(super) struct Outbox {
    chunks: VecDeque<Owned>,
    /// The newest chunk, which is still growing.
    tail: Vec<u8>,
    /// How much of the oldest chunk has been sent.
    sent: usize,
    len: usize,
    /// A copy of the stream's high mark or hard limit, whichever is lower: below it a write needs no other check.
    headroom: usize,
    /// Output that the stream's layers cannot encode yet.
    pub held: usize,
    pub pressure: Pressure,
    /// The streams that this one keeps paused.
    pub waiters: Vec<Key>,
    /// Bytes that do not count against the hard limit: see `StreamOptions::stall_time`.
    pub allowance: usize,
}

impl Outbox {
    pub fn follow(&mut self, options: &StreamOptions) {
        self.headroom = options.high_mark.min(options.queue_limit);
    }

    /// Bytes that are ready for the socket.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn backlog(&self) -> usize {
        self.len + self.held
    }

    /// Appends `data` if that takes no allocation and passes no mark.
    #[inline]
    pub fn try_gather(&mut self, data: &[u8]) -> bool {
        let fits = data.len() <= self.tail.capacity() - self.tail.len() && self.len + data.len() <= self.headroom;
        if fits {
            self.tail.extend_from_slice(data);
            self.len += data.len();
        }
        fits
    }

    /// Copies in pieces, so that memory is freed as they are sent.
    pub fn push_copy(&mut self, mut data: &[u8]) {
        self.len += data.len();
        while !data.is_empty() {
            if self.tail.len() >= CHUNK {
                self.seal();
            }
            let (piece, rest) = data.split_at(data.len().min(CHUNK - self.tail.len()));
            let capacity = (self.tail.len() + piece.len()).next_power_of_two();
            self.tail.reserve_exact(capacity - self.tail.len());
            self.tail.extend_from_slice(piece);
            data = rest;
        }
    }

    /// `sent` bytes of it have gone out already, which can only be so if the queue was empty.
    pub fn push_owned(&mut self, data: Owned, sent: usize) {
        self.seal();
        self.len += (*data).as_ref().len() - sent;
        self.sent += sent;
        self.chunks.push_back(data);
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            // A few bytes between two owned buffers must not pin a whole pooled chunk.
            self.tail.shrink_to_fit();
            self.chunks.push_back(Box::new(std::mem::take(&mut self.tail)));
        }
    }

    /// Lends the front of the queue, up to `most` bytes, to `write`.
    #[inline]
    pub fn front<T>(&self, most: usize, write: impl FnOnce(&[IoSlice<'_>]) -> T) -> T {
        if self.chunks.is_empty() {
            let unsent = &self.tail[self.sent..];
            return write(&[IoSlice::new(&unsent[..unsent.len().min(most)])]);
        }
        // Far below any system's IOV_MAX.
        let mut slices = [IoSlice::new(&[]); 32];
        let (mut count, mut skip, mut room) = (0, self.sent, most);
        for chunk in self.chunks.iter().map(|chunk| (**chunk).as_ref()).chain([self.tail.as_slice()]) {
            let unsent = &chunk[std::mem::take(&mut skip)..];
            slices[count] = IoSlice::new(&unsent[..unsent.len().min(room)]);
            room -= slices[count].len();
            count += 1;
            if room == 0 || count == slices.len() {
                break;
            }
        }
        write(&slices[..count])
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.len -= count;
        self.sent += count;
        while let Some(rest) = self.chunks.front().and_then(|chunk| self.sent.checked_sub((**chunk).as_ref().len())) {
            self.sent = rest;
            discard(self.chunks.pop_front());
        }
        if self.len == 0 {
            self.tail.clear();
            self.sent = 0;
        }
    }

    fn footprint(&self) -> usize {
        size_of::<Self>() + self.tail.capacity()
    }
}

/// Spare outboxes, so that steady traffic allocates nothing.
#[derive(Default)]
pub(super) struct Pool {
    #[allow(clippy::vec_box)] // Streams hold them boxed.
    spare: Vec<Box<Outbox>>,
    bytes: usize,
}

impl Pool {
    #[inline]
    pub fn take(&mut self, options: &StreamOptions) -> Box<Outbox> {
        let mut outbox = self.spare.pop().inspect(|outbox| self.bytes -= outbox.footprint()).unwrap_or_default();
        outbox.follow(options);
        outbox
    }

    /// `outbox` must be empty, and at low pressure.
    #[inline]
    pub fn give(&mut self, mut outbox: Box<Outbox>) {
        if self.bytes + outbox.footprint() <= POOL_LIMIT {
            if outbox.chunks.capacity() > 0 {
                outbox.chunks = VecDeque::new();
            }
            self.bytes += outbox.footprint();
            self.spare.push(outbox);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_leave_in_order_however_they_are_pushed_and_sent() {
        let mut random = fastrand::Rng::with_seed(3);
        let pattern: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(4 * CHUNK).collect();
        let (mut outbox, mut pushed, mut sent) = (Outbox { headroom: usize::MAX, ..Outbox::default() }, vec![], vec![]);
        for round in 0.. {
            let size = if random.u8(0..10) == 0 { random.usize(1..3 * CHUNK) } else { random.usize(1..100) };
            let data = &pattern[random.usize(..CHUNK)..][..size];
            if round < 1000 && random.bool() {
                pushed.extend_from_slice(data);
                match random.u8(0..3) {
                    0 => outbox.push_owned(Box::new(data.to_vec()), 0),
                    1 if outbox.try_gather(data) => {}
                    _ => outbox.push_copy(data),
                }
            } else if outbox.len() > 0 {
                let offered: Vec<u8> = outbox.front(size, |slices| slices.iter().flat_map(|s| s.to_vec()).collect());
                let taken = random.usize(1..=offered.len());
                assert!(offered.len() <= size);
                sent.extend_from_slice(&offered[..taken]);
                outbox.consume(taken);
            } else if round >= 1000 {
                break;
            }
            assert_eq!(outbox.len(), pushed.len() - sent.len());
        }
        assert!(sent == pushed);
    }
}
