//! Writes a recording on a thread of its own. The loop only ever appends to a buffer.

use super::format::{self, BLOCK_HEADER, EntryHeader, LONGEST_DATA, MAGIC, VERSION};
use super::{Op, RecordOptions, Source};
use crate::base::lock::lock;
use crate::driver::os::recording;
use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{mem, thread};

const BLOCK: usize = 256 * 1024;
/// The longest that an entry waits for its block to fill.
const DELAY: Duration = Duration::from_millis(100);
/// How long the end of a loop waits for the disk.
const LAST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_ENTRY_HEADER: usize = 48;
const LONGEST_REASON: usize = 400;
/// What a size limit keeps free for the last entry and the headers of blocks.
const RESERVE: u64 = 1024;
const RECENT: usize = 64;

struct Buffer {
    block: Vec<u8>,
    full: VecDeque<Vec<u8>>,
    spares: Vec<Vec<u8>>,
    /// Where some recent data is in `block`, by a hash. An echo or a broadcast refers to that.
    recent: [usize; RECENT],
    /// How many bytes have left `block`, and are not written yet.
    queued: usize,
    /// The file's size, without `block`.
    size: u64,
    is_thread_idle: bool,
    /// A flush has waited in vain, so no later one waits.
    is_disk_stuck: bool,
    has_ended: bool,
}

impl Buffer {
    fn end_block(&mut self) {
        if !self.block.is_empty() {
            let block = mem::replace(&mut self.block, self.spares.pop().unwrap_or_default());
            self.queued += block.len();
            self.size += (BLOCK_HEADER + block.len()) as u64;
            self.full.push_back(block);
        }
    }

    #[inline]
    fn append(&mut self, op: Op, source: Source, value: &[u8], data: &[u8]) {
        let slot = slot_of(data);
        let earlier =
            slot.map(|slot| self.recent[slot]).filter(|&at| self.block.get(at..at + data.len()) == Some(data));
        let distance = earlier.map_or(0, |at| self.block.len() - at);
        let header: EntryHeader = (op as u8, source, value.len(), data.len(), distance);
        let mut room = [0; LONGEST_ENTRY_HEADER];
        self.block.extend_from_slice(postcard::to_slice(&header, &mut room).expect("five numbers fit"));
        self.block.extend_from_slice(value);
        if earlier.is_none() {
            if let Some(slot) = slot {
                self.recent[slot] = self.block.len();
            }
            self.block.extend_from_slice(data);
        }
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

pub struct Writer {
    buffer: Mutex<Buffer>,
    changed: Condvar,
    options: RecordOptions,
    /// The file's, for warnings.
    name: String,
}

impl Writer {
    pub fn start(file: impl Write + Send + 'static, name: String, options: RecordOptions) -> io::Result<Arc<Self>> {
        let buffer = Buffer {
            block: Vec::new(),
            full: VecDeque::new(),
            spares: Vec::new(),
            recent: [0; RECENT],
            queued: 0,
            size: 0,
            is_thread_idle: false,
            is_disk_stuck: false,
            has_ended: false,
        };
        let writer = Arc::new(Self { buffer: Mutex::new(buffer), changed: Condvar::new(), options, name });
        let shared = writer.clone();
        thread::Builder::new().name("maypole-record".into()).spawn(move || shared.run(file))?;
        Ok(writer)
    }

    #[inline]
    pub fn add(&self, op: Op, source: Source, value: &[u8], data: &[u8]) {
        let mut buffer = lock(&self.buffer);
        if buffer.has_ended {
            return;
        }
        // Output is likely to repeat what is in this block.
        if buffer.block.len() >= if matches!(op, Op::Output | Op::Broadcast) { 2 * BLOCK } else { BLOCK } {
            buffer.end_block();
            self.changed.notify_all();
        }
        let most = buffer.block.len() + LONGEST_ENTRY_HEADER + value.len() + data.len();
        if value.len() + data.len() > LONGEST_DATA
            || buffer.queued + most > self.options.buffer
            || buffer.size + most as u64 + RESERVE > self.options.size_limit
        {
            let is_backed_up = buffer.queued + most > self.options.buffer;
            drop(buffer);
            return self.refuse(op, value.len() + data.len(), is_backed_up);
        }
        buffer.append(op, source, value, data);
        if mem::take(&mut buffer.is_thread_idle) {
            self.changed.notify_all();
        }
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
        if self.end_with(Op::Stopped, &reason[..reason.floor_char_boundary(LONGEST_REASON)]) {
            log::warn!("the recording {} ends here: {reason}", self.name);
        }
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.buffer).has_ended
    }

    /// False if it had ended.
    fn end_with(&self, op: Op, text: &str) -> bool {
        let mut buffer = lock(&self.buffer);
        let is_first = !mem::replace(&mut buffer.has_ended, true);
        if is_first {
            buffer.append(op, 0, &[], text.as_bytes());
            buffer.end_block();
            self.changed.notify_all();
        }
        is_first
    }

    pub fn finish(&self) {
        self.end_with(Op::Finished, "");
        self.flush();
    }

    /// Waits until the OS has every entry, but not for long.
    pub fn flush(&self) {
        let mut buffer = lock(&self.buffer);
        buffer.end_block();
        self.changed.notify_all();
        let waited =
            self.changed.wait_timeout_while(buffer, LAST_WAIT, |buffer| buffer.queued > 0 && !buffer.is_disk_stuck);
        let (mut buffer, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            buffer.is_disk_stuck = true;
            drop(buffer);
            log::warn!("the recording {} may lack its end: the disk is too slow", self.name);
        }
    }

    fn run(&self, mut file: impl Write) {
        recording::block_file_size_signal();
        let Err(error) = self.write_blocks(&mut file) else { return };
        // Before `flush` can return, after which the program may end.
        log::warn!("the recording {} ends here: cannot write it: {error}", self.name);
        let mut buffer = lock(&self.buffer);
        buffer.has_ended = true;
        buffer.block = Vec::new();
        buffer.full.clear();
        buffer.queued = 0;
        self.changed.notify_all();
    }

    fn write_blocks(&self, file: &mut impl Write) -> io::Result<()> {
        file.write_all(&[MAGIC, &VERSION.to_le_bytes()].concat())?;
        while let Some(mut block) = self.next_block() {
            file.write_all(&format::block_header(&block))?;
            file.write_all(&block)?;
            let mut buffer = lock(&self.buffer);
            buffer.queued -= block.len();
            if buffer.spares.len() < 2 && block.capacity() <= 4 * BLOCK {
                block.clear();
                buffer.spares.push(block);
            }
            self.changed.notify_all();
        }
        Ok(())
    }

    /// `None` after the last.
    fn next_block(&self) -> Option<Vec<u8>> {
        let has_none = |buffer: &mut Buffer| buffer.full.is_empty() && !buffer.has_ended;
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
    use std::io::Read;

    #[test]
    fn a_disk_that_takes_nothing_ends_the_recording_within_its_buffer() {
        let (mut disk, pipe) = io::pipe().unwrap();
        let writer = Writer::start(pipe, "test".into(), RecordOptions::new().buffer_limit(1 << 20)).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut data = [0; 1000];
        for _ in 0..10_000 {
            random.fill(&mut data);
            writer.add(Op::Read, 1, &[0], &data);
        }
        assert!(writer.has_ended());

        let mut file = Vec::new();
        disk.read_to_end(&mut file).unwrap();
        assert!(file.len() < 2 << 20);
        let mut reader = Reader::new(Box::new(io::Cursor::new(file))).unwrap();
        let last = std::iter::from_fn(|| reader.next().unwrap()).last().unwrap();
        assert_eq!(last.data, b"the disk is too slow, and the buffer of 1048576 bytes is full");
    }

    #[test]
    fn the_end_of_a_recording_gives_up_on_a_disk_that_takes_nothing() {
        let (_disk, pipe) = io::pipe().unwrap();
        let writer = Writer::start(pipe, "test".into(), RecordOptions::new()).unwrap();
        // More than a pipe holds.
        writer.add(Op::Read, 1, &[0], &vec![0; 2 << 20]);
        writer.finish();
        let buffer = lock(&writer.buffer);
        assert!(buffer.is_disk_stuck && buffer.queued > 0);
    }
}
