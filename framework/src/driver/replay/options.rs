//! The settings of a recording and of a replay.

use crate::base::error::Error;
use crate::base::lock::lock;
use crate::base::text::escape_controls;
use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub(crate) const LEAST_BUFFER: usize = 1024 * 1024;

/// The settings of [`Builder::record_with`](crate::Builder::record_with) and
/// [`Builder::flight_recorder_with`](crate::Builder::flight_recorder_with).
#[derive(Debug, Clone)]
#[must_use]
pub struct RecordOptions {
    pub(crate) size_limit: u64,
    pub(crate) buffer: usize,
}

impl Default for RecordOptions {
    fn default() -> Self {
        Self { size_limit: 1024 * 1024 * 1024, buffer: 64 * 1024 * 1024 }
    }
}

impl RecordOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most that the recording takes on the disk. A file ends there, and a flight recorder drops its oldest part.
    /// Default: 1 GiB. At least 4 KiB, and for a flight recorder 32 KiB for each loop.
    pub fn size_limit(mut self, bytes: u64) -> Self {
        self.size_limit = bytes.max(4096);
        self
    }

    /// The recording stops if more than this is waiting for the disk. Default: 64 MiB. At least 1 MiB for each loop.
    pub fn buffer_limit(mut self, bytes: usize) -> Self {
        self.buffer = bytes.max(LEAST_BUFFER);
        self
    }
}

/// The settings of [`Builder::replay_with`](crate::Builder::replay_with).
#[derive(Clone)]
#[must_use]
pub struct ReplayOptions {
    pub(crate) last_event: u64,
    pub(crate) checks_output: bool,
    pub(crate) run: usize,
    timeline: Option<Arc<Mutex<dyn Write + Send>>>,
    on_write: Option<Arc<Mutex<OnWrite>>>,
}

type OnWrite = dyn FnMut(u64, &[u8]) + Send;

impl Default for ReplayOptions {
    fn default() -> Self {
        Self { last_event: u64::MAX, checks_output: true, run: 0, timeline: None, on_write: None }
    }
}

impl ReplayOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the replay after this event. Each callback is one, and the first is 1.
    pub fn stop_at(mut self, event: u64) -> Self {
        self.last_event = event;
        self
    }

    /// Whether it is an error if the program does something else than it did. Default: yes.
    ///
    /// Without the check, changed handlers get the recorded input at its recorded times, as far as they take it.
    /// A panic then fails the run even if it is [isolated](crate::Handler::isolates_panics).
    pub fn check_output(mut self, checks: bool) -> Self {
        self.checks_output = checks;
        self
    }

    /// Writes a line to `writer` for each event, and for each thing that a handler writes or closes. The text is for
    /// people, and its form may change. A write that fails ends the replay with its error.
    pub fn timeline(mut self, writer: impl Write + Send + 'static) -> Self {
        self.timeline = Some(Arc::new(Mutex::new(writer)));
        self
    }

    /// Calls `on_write` with the stream's number and the data, for each write and datagram of the replayed handlers.
    pub fn on_write(mut self, on_write: impl FnMut(u64, &[u8]) + Send + 'static) -> Self {
        self.on_write = Some(Arc::new(Mutex::new(on_write)));
        self
    }

    /// Of the runs in a flight recorder's folder, replays the one that is this many before the newest. Default: 0.
    pub fn run(mut self, age: usize) -> Self {
        self.run = age;
        self
    }

    pub(crate) fn note_write(&self, stream: u64, data: &[u8]) {
        if let Some(on_write) = &self.on_write {
            lock(on_write)(stream, data);
        }
    }

    pub(crate) fn print(&self, line: impl fmt::Display) -> Result<(), Error> {
        let Some(timeline) = &self.timeline else { return Ok(()) };
        let line = escape_controls(line.to_string()) + "\n";
        lock(timeline).write_all(line.as_bytes()).map_err(cannot_write)
    }

    pub(crate) fn flush_timeline(&self) -> Result<(), Error> {
        self.timeline.as_ref().map_or(Ok(()), |timeline| lock(timeline).flush().map_err(cannot_write))
    }
}

fn cannot_write(error: io::Error) -> Error {
    Error::io("cannot write its timeline", error)
}

impl fmt::Debug for ReplayOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplayOptions")
            .field("last_event", &self.last_event)
            .field("checks_output", &self.checks_output)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Mode {
    Record(PathBuf, RecordOptions),
    Flight(PathBuf, RecordOptions),
    Replay(PathBuf, ReplayOptions),
}
