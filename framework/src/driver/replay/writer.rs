//! Writes a recording on a thread of its own. The loop only ever appends to a buffer.

use super::format::{self, BLOCK_HEADER, LONGEST_DATA};
use super::sink::{Opening, Sink};
use super::{Op, RecordOptions, Source};
use crate::base::lock::lock;
use crate::driver::os::block_file_size_signal;
use std::collections::VecDeque;
use std::fmt::Display;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{io, mem};

const BLOCK: usize = 256 * 1024;
/// The longest that an entry waits for its block to fill.
const DELAY: Duration = Duration::from_millis(100);
/// How long the end of a loop waits for the disk.
const LAST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_ENTRY_HEADER: usize = 48;
const LONGEST_REASON: usize = 400;
/// What a size limit keeps free for the last entry and the headers of blocks.
pub const RESERVE: u64 = 1024;
const RECENT: usize = 64;

/// A recording that keeps stopping and going on warns this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// It drops entries, until a checkpoint.
    Stopped,
    Finished,
}

struct Buffer {
    block: Vec<u8>,
    opening: Opening,
    /// The loop that each block names, in a recording of handlers.
    loop_index: Option<u64>,
    full: VecDeque<(Vec<u8>, Opening)>,
    spares: Vec<Vec<u8>>,
    /// Where some recent data is in `block`, by a hash. An echo or a broadcast refers to that.
    recent: [usize; RECENT],
    /// How many bytes have left `block`, and are not written yet.
    queued: usize,
    /// The same for all loops of the recording, which share one limit.
    all_queued: Arc<AtomicUsize>,
    /// The file's size, without `block`.
    size: u64,
    is_thread_idle: bool,
    /// A flush has waited in vain, so none waits until the disk has caught up.
    is_disk_stuck: bool,
    stage: Stage,
    warned: Option<Instant>,
}

impl Buffer {
    fn end_block(&mut self) {
        if !self.block.is_empty() {
            let block = mem::replace(&mut self.block, self.spares.pop().unwrap_or_default());
            self.queued += block.len();
            self.all_queued.fetch_add(block.len(), Relaxed);
            self.size += (BLOCK_HEADER + block.len()) as u64;
            self.full.push_back((block, mem::take(&mut self.opening)));
        }
    }

    fn note_dequeued(&mut self, len: usize) {
        self.queued -= len;
        self.all_queued.fetch_sub(len, Relaxed);
    }

    #[inline]
    fn append(&mut self, op: Op, source: Source, value: &[u8], data: &[u8]) {
        if let Some(index) = self.loop_index.filter(|_| self.block.is_empty()) {
            format::push_entry_header(&mut self.block, (Op::Loop as u8, index, 0, 0, 0));
        }
        let slot = slot_of(data);
        let earlier =
            slot.map(|slot| self.recent[slot]).filter(|&at| self.block.get(at..at + data.len()) == Some(data));
        let distance = earlier.map_or(0, |at| self.block.len() - at);
        format::push_entry_header(&mut self.block, (op as u8, source, value.len(), data.len(), distance));
        self.block.extend_from_slice(value);
        if earlier.is_none() {
            if let Some(slot) = slot {
                self.recent[slot] = self.block.len();
            }
            self.block.extend_from_slice(data);
        }
    }

    /// Appends the entry that says why it stops. Returns whether it is time for a warning.
    fn stop(&mut self, reason: &str) -> bool {
        self.append(Op::Stopped, 0, &[], &reason.as_bytes()[..reason.floor_char_boundary(LONGEST_REASON)]);
        if self.stage == Stage::Running {
            self.stage = Stage::Stopped;
        }
        self.warned.take_if(|warned| warned.elapsed() >= WARNING_INTERVAL);
        let is_due = self.warned.is_none();
        self.warned.get_or_insert_with(Instant::now);
        is_due
    }
}

/// `None` for data that is too short to be worth a reference.
#[inline]
fn slot_of(data: &[u8]) -> Option<usize> {
    let first = u64::from_le_bytes(*data.first_chunk()?);
    let last = u64::from_le_bytes(*data.last_chunk()?);
    let mixed = (first ^ last.rotate_left(29) ^ data.len() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Some((mixed >> (u64::BITS - RECENT.ilog2())) as usize)
}

pub(crate) struct Writer {
    buffer: Mutex<Buffer>,
    changed: Condvar,
    options: RecordOptions,
    /// The file's, for warnings.
    name: String,
    pub(super) loop_thread: ThreadId,
}

impl Writer {
    pub fn start(
        sink: impl Sink,
        name: String,
        options: RecordOptions,
        loop_index: Option<u64>,
        all_queued: Arc<AtomicUsize>,
    ) -> io::Result<Arc<Self>> {
        let buffer = Buffer {
            block: Vec::new(),
            opening: Opening::Nothing,
            loop_index,
            full: VecDeque::new(),
            spares: Vec::new(),
            recent: [0; RECENT],
            queued: 0,
            all_queued,
            size: 0,
            is_thread_idle: false,
            is_disk_stuck: false,
            stage: Stage::Running,
            warned: None,
        };
        let loop_thread = thread::current().id();
        let writer = Arc::new(Self { buffer: Mutex::new(buffer), changed: Condvar::new(), options, name, loop_thread });
        let shared = writer.clone();
        thread::Builder::new().name("maypole-record".into()).spawn(move || shared.run(sink))?;
        super::panics::flush_on_panic(&writer);
        Ok(writer)
    }

    /// Returns how many bytes it takes, or `None` if the recording has stopped.
    #[inline]
    pub fn add(&self, op: Op, source: Source, value: &[u8], data: &[u8]) -> Option<usize> {
        let mut buffer = lock(&self.buffer);
        if buffer.stage != Stage::Running {
            return None;
        }
        // Output is likely to repeat what is in this block.
        if buffer.block.len() >= if matches!(op, Op::Output | Op::Broadcast) { 2 * BLOCK } else { BLOCK } {
            buffer.end_block();
            self.changed.notify_all();
        }
        let most = buffer.block.len() + LONGEST_ENTRY_HEADER + value.len() + data.len();
        let is_backed_up = buffer.all_queued.load(Relaxed) + most > self.options.buffer;
        if value.len() + data.len() > LONGEST_DATA
            || is_backed_up
            || buffer.size + most as u64 + RESERVE > self.options.size_limit
        {
            drop(buffer);
            self.refuse(op, value.len() + data.len(), is_backed_up);
            return None;
        }
        let before = buffer.block.len();
        buffer.append(op, source, value, data);
        if mem::take(&mut buffer.is_thread_idle) {
            self.changed.notify_all();
        }
        Some(buffer.block.len() - before)
    }

    /// How much of the write buffer is taken.
    pub fn waiting(&self) -> usize {
        let buffer = lock(&self.buffer);
        buffer.all_queued.load(Relaxed) + buffer.block.len()
    }

    #[cold]
    fn refuse(&self, op: Op, len: usize, is_backed_up: bool) {
        let RecordOptions { buffer, size_limit } = self.options;
        let longest = LONGEST_DATA.min(buffer);
        if len > longest {
            self.stop(&format_args!("{} of {len} bytes is over the limit of {longest}", op.noun()));
        } else if is_backed_up {
            self.stop(&format_args!("the disk is too slow, and the buffer of {buffer} bytes is full"));
        } else {
            self.stop(&format_args!("it has reached its limit of {size_limit} bytes"));
        }
    }

    /// Ends the recording early, from any thread.
    #[cold]
    pub fn stop(&self, reason: &dyn Display) {
        if self.has_ended() {
            return;
        }
        let reason = reason.to_string();
        let mut buffer = lock(&self.buffer);
        let must_warn = buffer.stage == Stage::Running && buffer.stop(&reason);
        buffer.end_block();
        self.changed.notify_all();
        drop(buffer);
        if must_warn {
            self.warn(&reason);
        }
    }

    fn warn(&self, reason: &str) {
        log::warn!("the recording {} ends here: {reason}", self.name);
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.buffer).stage != Stage::Running
    }

    /// The next entry is a checkpoint, from which a recording that has stopped goes on. False if it cannot yet.
    pub fn begin_checkpoint(&self) -> bool {
        let mut buffer = lock(&self.buffer);
        let opening = match buffer.stage {
            Stage::Running => Opening::Checkpoint,
            Stage::Stopped if buffer.queued == 0 => Opening::CheckpointAfterGap,
            Stage::Stopped | Stage::Finished => return false,
        };
        buffer.end_block();
        buffer.opening = opening;
        buffer.stage = Stage::Running;
        self.changed.notify_all();
        true
    }

    pub fn finish(&self) {
        let mut buffer = lock(&self.buffer);
        if mem::replace(&mut buffer.stage, Stage::Finished) == Stage::Running {
            buffer.append(Op::Finished, 0, &[], &[]);
        }
        drop(buffer);
        self.flush();
    }

    /// Has the thread write every entry without its usual delay.
    #[cold]
    pub fn begin_flush(&self) {
        lock(&self.buffer).end_block();
        self.changed.notify_all();
    }

    pub fn flush(&self) {
        Self::flush_all([self].into_iter());
    }

    /// Waits until the OS has every entry, but not for long, however many writers there are.
    pub fn flush_all<'a>(writers: impl Iterator<Item = &'a Self> + Clone) {
        let deadline = Instant::now() + LAST_WAIT;
        writers.clone().for_each(Self::begin_flush);
        writers.for_each(|writer| writer.wait_for_disk(deadline.saturating_duration_since(Instant::now())));
    }

    fn wait_for_disk(&self, most: Duration) {
        let is_writing = |buffer: &mut Buffer| buffer.queued > 0 && !buffer.is_disk_stuck;
        let waited = self.changed.wait_timeout_while(lock(&self.buffer), most, is_writing);
        let (mut buffer, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            buffer.is_disk_stuck = true;
            drop(buffer);
            log::warn!("the recording {} may lack its end: the disk is too slow", self.name);
        }
    }

    fn run(&self, mut sink: impl Sink) {
        block_file_size_signal();
        while let Some((mut block, opening)) = self.next_block() {
            if let Err(error) = sink.append(&block, opening) {
                self.give_up(&mut sink, &format!("cannot write it: {error}"));
            }
            let mut buffer = lock(&self.buffer);
            buffer.note_dequeued(block.len());
            buffer.is_disk_stuck &= buffer.queued > 0;
            if buffer.spares.len() < 2 && block.capacity() <= 4 * BLOCK {
                block.clear();
                buffer.spares.push(block);
            }
            self.changed.notify_all();
        }
    }

    /// Drops what waits. It comes before `flush` can return, after which the program may end.
    fn give_up(&self, sink: &mut impl Sink, reason: &str) {
        let mut buffer = lock(&self.buffer);
        let dropped = buffer.full.drain(..).map(|(block, _)| block.len()).sum();
        buffer.note_dequeued(dropped);
        buffer.block.clear();
        let must_warn = buffer.stop(reason);
        let last = mem::take(&mut buffer.block);
        drop(buffer);
        sink.end_with(&last);
        if must_warn {
            self.warn(reason);
        }
    }

    /// `None` after the last.
    fn next_block(&self) -> Option<(Vec<u8>, Opening)> {
        let has_none = |buffer: &mut Buffer| buffer.full.is_empty() && buffer.stage != Stage::Finished;
        let is_idle = |buffer: &mut Buffer| {
            buffer.is_thread_idle = has_none(buffer) && buffer.block.is_empty();
            buffer.is_thread_idle
        };
        let buffer = self.changed.wait_while(lock(&self.buffer), is_idle).unwrap_or_else(PoisonError::into_inner);
        let waited = self.changed.wait_timeout_while(buffer, DELAY, has_none);
        let (mut buffer, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if buffer.full.is_empty() {
            buffer.end_block();
        }
        buffer.full.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::super::reader::Reader;
    use super::*;
    use std::io::{PipeWriter, Read, Write};

    fn start(mut pipe: PipeWriter, options: RecordOptions) -> Arc<Writer> {
        pipe.write_all(&format::file_header()).unwrap();
        Writer::start(pipe, "test".into(), options, None, Arc::default()).unwrap()
    }

    impl Sink for PipeWriter {
        fn append(&mut self, block: &[u8], _: Opening) -> io::Result<()> {
            self.write_all(&[&format::block_header(block), block].concat())
        }

        fn end_with(&mut self, _: &[u8]) {}
    }

    #[test]
    fn a_disk_that_takes_nothing_ends_the_recording_within_its_buffer() {
        let (mut disk, pipe) = io::pipe().unwrap();
        let writer = start(pipe, RecordOptions::new().buffer_limit(1 << 20));
        let mut random = fastrand::Rng::with_seed(1);
        let mut data = [0; 1000];
        for _ in 0..10_000 {
            random.fill(&mut data);
            writer.add(Op::Read, 1, &[0], &data);
        }
        assert!(writer.has_ended());

        assert!(!writer.begin_checkpoint());
        let reading = thread::spawn(move || {
            let mut file = Vec::new();
            disk.read_to_end(&mut file).map(|_| file)
        });
        writer.finish();
        let file = reading.join().unwrap().unwrap();
        assert!(file.len() < 2 << 20);
        let mut reader = Reader::new(Box::new(io::Cursor::new(file))).unwrap();
        let last = std::iter::from_fn(|| reader.next().unwrap()).last().unwrap();
        assert_eq!(last.data, b"the disk is too slow, and the buffer of 1048576 bytes is full");
    }

    #[test]
    fn a_flush_gives_up_on_a_disk_that_takes_nothing_until_that_has_caught_up() {
        let (mut disk, pipe) = io::pipe().unwrap();
        let writer = start(pipe, RecordOptions::new());
        // More than a pipe holds.
        writer.add(Op::Read, 1, &[0], &vec![0; 2 << 20]);
        writer.flush();
        let buffer = lock(&writer.buffer);
        assert!(buffer.is_disk_stuck && buffer.queued > 0);
        let reading = thread::spawn(move || io::copy(&mut disk, &mut io::sink()));
        let buffer = writer.changed.wait_while(buffer, |buffer| buffer.queued > 0).unwrap();
        assert!(!buffer.is_disk_stuck);
        drop(buffer);
        writer.finish();
        reading.join().unwrap().unwrap();
    }
}
