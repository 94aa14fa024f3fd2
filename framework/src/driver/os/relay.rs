//! A thread that makes the blocking reads or writes of one stream, so that they look like those of a socket.
//!
//! Nobody joins it, so one that is stuck delays no exit.

use crate::base::error::{Error, catch};
use crate::base::lock::lock;
use crate::base::table::Index;
use crate::driver::retry::until_uninterrupted;
use crossbeam_channel::{Receiver, Sender};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{mem, thread};

/// The most that one read or write of the thread's moves.
pub(super) const CHUNK: usize = 64 * 1024;
/// A blocking write shows no progress until it returns. In pieces of this size, timeouts see a slow writer move.
pub(super) const PIECE: usize = 4 * 1024;
/// How long the thread may need to wake and to read bytes that are already there.
const READ_TIME: Duration = Duration::from_millis(200);
/// One of the ways in which Windows says that a pipe's reader has gone, and the one that `std` has no kind for.
const ERROR_PIPE_NOT_CONNECTED: i32 = 233;

/// How relays tell their loop that they are done.
pub(super) struct Notifier {
    streams: Mutex<Vec<Index>>,
    is_notified: AtomicBool,
    waker: Waker,
}

impl Notifier {
    pub fn new(waker: Waker) -> Self {
        Self { streams: Mutex::default(), is_notified: AtomicBool::new(false), waker }
    }

    fn notify(&self, stream: Index) {
        lock(&self.streams).push(stream);
        self.is_notified.store(true, SeqCst);
        self.waker.wake_by_ref();
    }

    #[inline]
    pub fn take(&self) -> Option<Vec<Index>> {
        (self.is_notified.load(SeqCst) && self.is_notified.swap(false, SeqCst))
            .then(|| mem::take(&mut *lock(&self.streams)))
    }
}

#[derive(PartialEq, Eq)]
enum Stage {
    Idle,
    /// With the time of the request.
    Busy(Instant),
    /// A read has returned zero.
    Ended,
}

pub(super) struct Relay {
    requests: Sender<Vec<u8>>,
    results: Receiver<io::Result<Vec<u8>>>,
    is_reader: bool,
    stage: Stage,
    /// What the thread last read or wrote, and how much of that the loop has been told of.
    done: Vec<u8>,
    reported: usize,
    /// What is left of the write under way.
    unsent: Arc<AtomicUsize>,
}

impl Relay {
    /// It reads only when the loop asks, so a paused stream takes no more from its source than one read.
    pub fn reading(mut reader: Box<dyn Read + Send>, notifier: Arc<Notifier>, stream: Index) -> io::Result<Self> {
        let relay = Self::start(notifier, stream, move |buffer| {
            buffer.resize(CHUNK, 0);
            reader.read(buffer).map(|count| buffer.truncate(count))
        });
        Ok(Self { is_reader: true, ..relay? })
    }

    /// It gives `writer` up to `piece` bytes at a time.
    pub fn writing(
        writer: Box<dyn Write + Send>,
        piece: usize,
        notifier: Arc<Notifier>,
        stream: Index,
    ) -> io::Result<Self> {
        let mut writer = Some(writer);
        let unsent = Arc::<AtomicUsize>::default();
        let left = unsent.clone();
        let relay = Self::start(notifier, stream, move |buffer| {
            // An empty buffer comes from `finish`.
            drop(writer.take_if(|_| buffer.is_empty()));
            let Some(writer) = &mut writer else { return Ok(()) };
            left.store(buffer.len(), SeqCst);
            let write = |piece: &[u8]| writer.write_all(piece).map(|()| _ = left.fetch_sub(piece.len(), SeqCst));
            let written = buffer.chunks(piece).try_for_each(write);
            left.store(0, SeqCst);
            // The loop would take `Interrupted` to mean that nothing was written.
            let written = written.and_then(|()| until_uninterrupted(|| writer.flush()));
            written.map_err(|error| match error.raw_os_error() {
                Some(ERROR_PIPE_NOT_CONNECTED) if cfg!(windows) => io::Error::new(ErrorKind::BrokenPipe, error),
                _ => error,
            })
        });
        Ok(Self { unsent, ..relay? })
    }

    fn start(
        notifier: Arc<Notifier>,
        stream: Index,
        mut operation: impl FnMut(&mut Vec<u8>) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (requests, received_requests) = crossbeam_channel::bounded(1);
        let (answers, results) = crossbeam_channel::bounded(1);
        thread::Builder::new().name("maypole-pipe".into()).spawn(move || {
            super::block_file_size_signal();
            for mut buffer in received_requests {
                let result = match catch(|| operation(&mut buffer)) {
                    // The loop would wait for an event that nothing can raise.
                    Ok(Err(error)) if error.kind() == ErrorKind::WouldBlock => Err(io::Error::other(error)),
                    Ok(result) => result.map(|()| buffer),
                    Err(panic) => Err(io::Error::other(Error::panic("a pipe's reader or writer", panic))),
                };
                if answers.send(result).is_ok() {
                    notifier.notify(stream);
                }
            }
        })?;
        let unsent = Arc::default();
        Ok(Self { requests, results, is_reader: false, stage: Stage::Idle, done: Vec::new(), reported: 0, unsent })
    }

    pub fn unsent(&self) -> usize {
        self.unsent.load(SeqCst)
    }

    /// What is done and has not been reported.
    fn unreported(&mut self) -> io::Result<&[u8]> {
        if let Ok(result) = self.results.try_recv() {
            self.stage = Stage::Idle;
            self.done = result?;
            self.stage = if self.done.is_empty() { Stage::Ended } else { Stage::Idle };
        }
        Ok(&self.done[self.reported..])
    }

    fn request(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<usize> {
        if self.stage == Stage::Idle {
            let mut buffer = mem::take(&mut self.done);
            fill(&mut buffer);
            self.stage = Stage::Busy(Instant::now());
            self.reported = 0;
            self.requests.send(buffer).map_err(|_| ErrorKind::BrokenPipe)?;
        }
        if self.stage == Stage::Ended { Ok(0) } else { Err(ErrorKind::WouldBlock.into()) }
    }

    /// Only a read that has been waiting for a while shows that the source has nothing.
    pub fn may_have_input(&self) -> bool {
        let is_blocked = matches!(self.stage, Stage::Busy(since) if since.elapsed() >= READ_TIME);
        self.is_reader && (!is_blocked || !self.results.is_empty())
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.unreported()?.read(buffer)?;
        self.reported += count;
        if count > 0 { Ok(count) } else { self.request(|_| {}) }
    }

    /// Drops the writer, and would block until that is done, since an encoder writes its last bytes then.
    pub fn finish(&mut self) -> io::Result<()> {
        self.unreported()?;
        self.request(Vec::clear).map(drop)
    }

    /// Takes no bytes until the thread has written them, so that a flush means what it says. The loop offers the same
    /// ones again until then.
    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let count = self.unreported()?.len().min(slices.iter().map(|slice| slice.len()).sum());
        self.reported += count;
        if count > 0 {
            return Ok(count);
        }
        self.request(|buffer| {
            buffer.clear();
            for slice in slices {
                buffer.extend_from_slice(&slice[..slice.len().min(CHUNK - buffer.len())]);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_has_only_just_begun_does_not_show_that_the_source_is_empty() {
        let (source, _writer) = io::pipe().unwrap();
        let notifier = Arc::new(Notifier::new(Waker::noop().clone()));
        let mut relay = Relay::reading(Box::new(source), notifier, 0).unwrap();
        let start = Instant::now();
        assert_eq!(relay.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        while relay.may_have_input() {
            thread::sleep(READ_TIME / 10);
        }
        assert!(start.elapsed() >= READ_TIME);
    }
}
