//! Output that waits for the OS to take it: copies, and buffers that users have given or share between streams.

use super::pool::Charge;
use super::{Batch, Buffer, Counted, Gather, Owned, Pool, Unreadable};
use crate::base::error::drop_guarded;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::rc::Rc;

/// Copies are made in pieces of at most this size, so that memory is freed as they are sent.
const PIECE: usize = 64 * 1024;
/// How many segments one system call is offered. Far below any OS's `IOV_MAX`.
const MOST_SLICES: usize = 32;

enum Segment {
    Copied(Buffer),
    /// Its place in the list is counted too, since that is all that a member of a broadcast adds to the total.
    Shared {
        bytes: Rc<Buffer>,
        sent: usize,
        _place: Counted,
    },
    Owned {
        bytes: Owned,
        sent: usize,
        charge: Charge,
    },
}

impl Segment {
    fn unsent(&self) -> Result<&[u8], Unreadable> {
        match self {
            Self::Copied(buffer) => Ok(buffer.as_slice()),
            Self::Shared { bytes, sent, .. } => Ok(&bytes.as_slice()[*sent..]),
            Self::Owned { bytes, sent, .. } => Ok(&bytes.try_bytes()?[*sent..]),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Copied(buffer) => buffer.len(),
            Self::Shared { bytes, sent, .. } => bytes.len() - sent,
            Self::Owned { bytes, sent, .. } => bytes.len() - sent,
        }
    }

    /// How many queues have its bytes.
    fn holders(&self) -> usize {
        match self {
            Self::Copied(_) => 1,
            Self::Shared { bytes, .. } => Rc::strong_count(bytes),
            Self::Owned { charge, .. } => charge.holders(),
        }
    }

    fn consume(&mut self, count: usize) {
        match self {
            Self::Copied(buffer) => buffer.consume(count),
            Self::Shared { sent, .. } | Self::Owned { sent, .. } => *sent += count,
        }
    }
}

#[derive(Default)]
pub(crate) struct Segments {
    list: VecDeque<Segment>,
    len: usize,
}

impl Segments {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The part of `len` that falls to other queues, if each of those that share a buffer has an equal part of it.
    pub fn others_part(&self) -> usize {
        self.list.iter().map(|segment| segment.len() - segment.len().div_ceil(segment.holders())).sum()
    }

    pub fn push_copy(&mut self, mut data: &[u8], pool: &Pool) {
        self.len += data.len();
        while !data.is_empty() {
            match self.list.back_mut() {
                Some(Segment::Copied(last)) if last.filled() < PIECE => {
                    let (piece, rest) = data.split_at(data.len().min(PIECE - last.filled()));
                    last.append(piece, pool);
                    data = rest;
                }
                _ => self.list.push_back(Segment::Copied(Buffer::default())),
            }
        }
    }

    /// Adds the last `len` of `bytes`.
    pub fn push_shared(&mut self, bytes: Rc<Buffer>, len: usize, pool: &Pool) {
        self.len += len;
        // The list grows by doubling.
        let place = Counted::new(2 * size_of::<Segment>(), pool);
        self.list.push_back(Segment::Shared { sent: bytes.len() - len, bytes, _place: place });
    }

    /// The first `sent` bytes have gone out already.
    pub fn push_owned(&mut self, bytes: Owned, sent: usize, pool: &Pool) {
        self.len += bytes.len() - sent;
        let charge = pool.charge(bytes.span());
        self.list.push_back(Segment::Owned { bytes, sent, charge });
    }

    /// Offers `write` up to `most` bytes, of these segments and then of `batch`, and removes as many as it took.
    pub fn send(
        &mut self,
        batch: &mut Batch,
        gather: &Gather,
        most: usize,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let parts = self.list.iter().map(Segment::unsent).chain(batch.parts(gather).map(Ok));
        let mut slices = [IoSlice::new(&[]); MOST_SLICES];
        let mut used = 0;
        let mut room = most;
        for part in parts {
            let part = part.map_err(io::Error::other)?;
            if part.is_empty() {
                continue;
            }
            slices[used] = IoSlice::new(&part[..part.len().min(room)]);
            room -= slices[used].len();
            used += 1;
            if room == 0 || used == MOST_SLICES {
                break;
            }
        }
        let count = write(&slices[..used])?;
        let from_segments = count.min(self.len);
        self.consume(from_segments);
        batch.consume(count - from_segments);
        Ok(count)
    }

    fn consume(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(first) = self.list.front_mut() {
            let len = first.len();
            if count < len {
                return first.consume(count);
            }
            count -= len;
            drop_guarded(self.list.pop_front());
        }
    }
}

impl Drop for Segments {
    // One by one, since a second destructor that panicked while the first unwinds would abort the process.
    fn drop(&mut self) {
        for segment in self.list.drain(..) {
            drop_guarded(segment);
        }
    }
}
