//! Writes the callbacks of one loop's handlers, with a checkpoint now and then.

use super::calls::{self, Call, Method};
use super::folder::Folder;
use super::sends;
use super::state_limits::StateLimits;
use super::values::{Callback, Checkpoint, Description, Outcome};
use crate::base::error::Error;
use crate::base::lock::lock;
use crate::driver::TimeSource;
use crate::driver::replay::format::push_value;
use crate::driver::replay::panics::{self, Unwritten};
use crate::driver::replay::sink::{BlockFile, Opening, Sink};
use crate::driver::replay::writer::{RESERVE, Writer};
use crate::driver::replay::{LEAST_BUFFER, Op, RecordOptions};
use serde::Serialize;
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem, ptr, thread};

/// The limit is for about this many files of each loop.
pub(super) const SEGMENTS: u64 = 8;
const LEAST_FOR_A_LOOP: u64 = 32 * 1024;
/// How long a flight recorder that has stopped waits before it tries to go on.
const RETRY: Duration = Duration::from_secs(1);
/// The most data in one entry.
const PART: usize = 256 * 1024;
/// A write up to this size is kept, in case other streams get the same.
const LONGEST_BROADCAST: usize = 64 * 1024;

/// One file for all loops.
#[derive(Clone)]
struct SharedFile(Arc<Mutex<BlockFile>>, u64);

impl Sink for SharedFile {
    fn append(&mut self, block: &[u8], opening: Opening) -> io::Result<()> {
        let mut file = lock(&self.0);
        if file.len_with(block) + RESERVE > self.1 {
            return Err(io::Error::other(format!("it has reached its limit of {} bytes", self.1)));
        }
        file.append(block, opening)
    }

    fn end_with(&mut self, block: &[u8]) {
        lock(&self.0).end_with(block);
    }
}

enum Place {
    File(SharedFile),
    Folder { folder: Arc<Folder>, _lock: File },
}

/// What the loops of one recording share.
pub(crate) struct Run {
    place: Place,
    path: PathBuf,
    options: RecordOptions,
    loops: usize,
    start: Instant,
    start_date: u64,
    /// The bytes that wait for the disk.
    queued: Arc<AtomicUsize>,
    /// A loop has run, or a handler has failed.
    is_worth_keeping: AtomicBool,
}

impl Run {
    pub fn in_file(path: &Path, options: &RecordOptions, loops: usize, clock: &TimeSource) -> io::Result<Self> {
        let file = SharedFile(Arc::new(Mutex::new(BlockFile::create(path)?)), options.size_limit);
        Ok(Self::new(Place::File(file), path, options, loops, clock))
    }

    pub fn in_folder(path: &Path, options: &RecordOptions, loops: usize, clock: &TimeSource) -> io::Result<Self> {
        let limit = options.size_limit;
        if limit / (loops as u64) < LEAST_FOR_A_LOOP {
            let problem = format!("its limit is {limit} bytes, and each loop needs {LEAST_FOR_A_LOOP}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let (folder, _lock) = Folder::open(path, limit)?;
        Ok(Self::new(Place::Folder { folder, _lock }, path, options, loops, clock))
    }

    fn new(place: Place, path: &Path, options: &RecordOptions, loops: usize, clock: &TimeSource) -> Self {
        let date = clock.system_time().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let start_date = date.as_nanos() as u64;
        let options = RecordOptions { buffer: options.buffer.max(LEAST_BUFFER * loops), ..options.clone() };
        let (queued, is_worth_keeping) = Default::default();
        Self { place, path: path.into(), options, loops, start: clock.now(), start_date, queued, is_worth_keeping }
    }
}

impl Drop for Run {
    // A supervisor may try a start that fails many times, which must not push out the crash before them.
    fn drop(&mut self) {
        if let Place::Folder { folder, .. } = &self.place
            && !self.is_worth_keeping.load(Relaxed)
            && !thread::panicking()
        {
            folder.remove_this_run();
        }
    }
}

#[derive(Default)]
struct Buffers {
    calls: Vec<u8>,
    room: Vec<u8>,
    /// The data of this callback's latest write, unless that was empty or long.
    last_write: Vec<u8>,
    /// The stream of this callback's latest write.
    last_stream: u64,
}

pub(crate) struct Recorder {
    run: Arc<Run>,
    writer: Arc<Writer>,
    clock: TimeSource,
    pub state_limits: StateLimits,
    buffers: RefCell<Buffers>,
    value: RefCell<Vec<u8>>,
    /// Counts the checkpoints.
    segment: Cell<u64>,
    /// Those that have ended. A reader finds by this that a file is cut or missing.
    callbacks: Cell<u64>,
    /// How much more may be written before the next checkpoint.
    room: Cell<u64>,
    /// The time in the latest entry that has one.
    nanos: Cell<u64>,
    /// If the recording has stopped.
    retry_at: Cell<Option<Duration>>,
    is_in_callback: Cell<bool>,
    /// Where the present callback's input is, until that has been written as it is.
    input: Cell<Option<*const [u8]>>,
}

impl Recorder {
    pub fn start(run: Arc<Run>, loop_index: usize, clock: TimeSource) -> io::Result<Rc<Self>> {
        let options = RecordOptions { size_limit: u64::MAX, buffer: run.options.buffer };
        let queued = run.queued.clone();
        let index = Some(loop_index as u64);
        let writer = match &run.place {
            Place::File(file) => Writer::start(file.clone(), format!("{:?}", run.path), options, index, queued),
            Place::Folder { folder, .. } => {
                let name = format!("of loop {loop_index} in {:?}, which will try to go on,", run.path);
                Writer::start(folder.sink(loop_index), name, options, index, queued)
            }
        }?;
        let recorder = Rc::new(Self {
            state_limits: StateLimits::new(&run.options, run.loops, writer.clone()),
            run,
            writer,
            clock,
            buffers: RefCell::default(),
            value: RefCell::default(),
            segment: Cell::new(0),
            callbacks: Cell::new(0),
            room: Cell::new(0),
            nanos: Cell::new(0),
            retry_at: Cell::new(None),
            is_in_callback: Cell::new(false),
            input: Cell::new(None),
        });
        panics::write_on_panic(&(recorder.clone() as _));
        Ok(recorder)
    }

    pub fn start_time(&self) -> Instant {
        self.run.start
    }

    pub fn start_date(&self) -> Duration {
        Duration::from_nanos(self.run.start_date)
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.now().saturating_duration_since(self.run.start)
    }

    pub fn has_stopped(&self) -> bool {
        self.writer.has_ended()
    }

    /// Comes before a run or a pump, so that a reader can tell an idle loop from one whose files are gone.
    pub fn begin(&self) {
        if self.segment.get() == 0 && matches!(self.run.place, Place::Folder { .. }) {
            self.add_checkpoint(self.elapsed());
        }
    }

    /// Follows a run or a pump.
    pub fn conclude(&self, is_finished: bool) {
        self.run.is_worth_keeping.store(true, Relaxed);
        if is_finished {
            self.writer.flush();
        }
    }

    pub fn finish(&self) {
        self.writer.finish();
    }

    /// Comes before a callback. Returns the number of the latest checkpoint, or `None` if the recording has stopped.
    #[inline]
    pub fn prepare(&self, time: Duration) -> Option<u64> {
        if self.room.get() == 0 {
            self.add_checkpoint(time);
        }
        self.retry_at.get().is_none().then(|| self.segment.get())
    }

    #[cold]
    fn add_checkpoint(&self, time: Duration) {
        if self.retry_at.get().is_some_and(|retry| time < retry) {
            return;
        }
        if !self.writer.begin_checkpoint() {
            return self.note_stop();
        }
        self.retry_at.set(None);
        self.segment.update(|segment| segment + 1);
        self.state_limits.begin_checkpoint();
        self.room.set(match self.run.place {
            Place::File(_) => u64::MAX,
            Place::Folder { .. } => self.run.options.size_limit / SEGMENTS / self.run.loops as u64,
        });
        self.nanos.set(time.as_nanos() as u64);
        let checkpoint = Checkpoint {
            loops: self.run.loops,
            nanos: self.nanos.get(),
            start_date: self.run.start_date,
            callbacks: self.callbacks.get(),
        };
        self.add(Op::Checkpoint, 0, &checkpoint, &[]);
    }

    #[cold]
    fn note_stop(&self) {
        self.room.set(0);
        self.retry_at.set(Some(match self.run.place {
            Place::File(_) => Duration::MAX,
            Place::Folder { .. } => self.elapsed() + RETRY,
        }));
    }

    #[inline]
    fn add(&self, op: Op, handler: u64, value: &impl Serialize, data: &[u8]) {
        let mut bytes = self.value.borrow_mut();
        bytes.clear();
        push_value(&mut bytes, value);
        self.add_bytes(op, handler, &bytes, data);
    }

    fn add_bytes(&self, op: Op, handler: u64, value: &[u8], mut data: &[u8]) {
        while let Some((part, rest)) = data.split_at_checked(PART) {
            self.add_entry(Op::Part, 0, &[], part);
            data = rest;
        }
        self.add_entry(op, handler, value, data);
    }

    #[inline]
    fn add_entry(&self, op: Op, handler: u64, value: &[u8], data: &[u8]) {
        match self.writer.add(op, handler, value, data) {
            Some(len) => self.room.update(|room| room.saturating_sub(len as u64)),
            None => self.note_stop(),
        }
    }

    /// `is_repeat` if it was described before the latest checkpoint too.
    pub fn describe(&self, handler: u64, description: &Description, saved: &[u8], is_repeat: bool) {
        if is_repeat {
            let room = self.state_limits.count_repeat(saved.len());
            self.room.update(|left| left.saturating_add(room));
        }
        self.add(Op::Handler, handler, description, saved);
    }

    #[inline]
    pub fn begin_callback(&self, handler: u64, time: Duration, callback: &Callback, data: &[u8]) {
        self.is_in_callback.set(true);
        self.input.set(Some(data));
        let nanos = (time.as_nanos() as u64).max(self.nanos.get());
        self.add(Op::Callback, handler, &(nanos - self.nanos.replace(nanos), callback), data);
    }

    #[inline]
    pub fn end_callback(&self, outcome: &Outcome) {
        self.is_in_callback.set(false);
        self.callbacks.update(|count| count + 1);
        let duration = (self.elapsed().as_nanos() as u64).saturating_sub(self.nanos.get());
        let mut buffers = self.buffers.borrow_mut();
        self.add(Op::Return, 0, &(duration, outcome), &buffers.calls);
        buffers.calls.clear();
        buffers.last_write.clear();
        // The panic is on the disk already. Without this entry, a kill would make it look like an abort.
        if matches!(outcome, Outcome::Panicked(_)) {
            self.writer.flush();
        }
    }

    /// The run fails, for a top-level handler or else with 0 for a loss.
    pub fn note_failure(&self, handler: u64, failure: &Error) {
        self.run.is_worth_keeping.store(true, Relaxed);
        self.add(Op::Failure, handler, failure, &[]);
        self.writer.begin_flush();
    }

    #[inline]
    fn push(&self, calls: &mut Vec<u8>, call: Call<'_>) {
        call.push_to(calls);
        if calls.len() >= PART {
            self.add_bytes(Op::Calls, 0, &[], calls);
            *calls = Vec::new();
        }
    }

    pub fn add_call(&self, call: Call<'_>) {
        self.push(&mut self.buffers.borrow_mut().calls, call);
    }

    /// `answer` appends to what it is given.
    pub fn add_answer(&self, method: Method, arguments: [u64; 2], answer: impl FnOnce(&mut Vec<u8>)) {
        let Buffers { calls, room, .. } = &mut *self.buffers.borrow_mut();
        room.clear();
        answer(room);
        self.push(calls, Call { method, arguments, bytes: room });
    }

    #[inline(always)]
    pub fn add_write_again(&self, stream: u64) {
        let Buffers { calls, last_stream, .. } = &mut *self.buffers.borrow_mut();
        match calls::near(stream, mem::replace(last_stream, stream)) {
            Some(byte) if calls.len() < PART => calls.push(byte),
            _ => self.push(calls, Call { method: Method::write_again, arguments: [stream, 0], bytes: &[] }),
        }
    }

    #[inline]
    pub fn add_write(&self, stream: u64, data: &[u8]) {
        if !data.is_empty() && data == self.buffers.borrow().last_write {
            return self.add_write_again(stream);
        }
        let Buffers { calls, room, last_write, last_stream } = &mut *self.buffers.borrow_mut();
        *last_stream = stream;
        last_write.clear();
        // A proxy or an echo passes on what has been recorded already.
        if self.input.get().is_some_and(|input| ptr::eq(input, data)) {
            self.input.set(None);
            return self.push(calls, Call { method: Method::write_input, arguments: [stream, 0], bytes: &[] });
        }
        if data.len() <= LONGEST_BROADCAST {
            last_write.extend_from_slice(data);
        }
        let arguments = [stream, data.len() as u64];
        self.push(calls, Call { method: Method::write, arguments, bytes: calls::digest(None, data, room) });
    }

    pub fn add_output(&self, method: Method, stream: u64, to: Option<SocketAddr>, data: &[u8]) {
        let Buffers { calls, room, .. } = &mut *self.buffers.borrow_mut();
        self.push(calls, Call { method, arguments: [stream, data.len() as u64], bytes: calls::digest(to, data, room) });
    }
}

impl Unwritten for Recorder {
    fn write_now(&self) {
        let Some(mut buffers) = self.buffers.try_borrow_mut().ok().filter(|_| self.is_in_callback.get()) else {
            return;
        };
        for note in sends::take_failures().notes() {
            note.push_to(&mut buffers.calls);
        }
        if !buffers.calls.is_empty() {
            self.add_bytes(Op::Calls, 0, &[], &mem::take(&mut buffers.calls));
        }
    }
}
