//! The settings of a recording and of a replay.

use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

const LEAST_BUFFER: usize = 1024 * 1024;

/// The settings of [`Builder::record_with`](crate::Builder::record_with).
#[derive(Debug, Clone)]
#[must_use]
pub struct RecordOptions {
    pub(super) size_limit: u64,
    pub(super) buffer: usize,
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

    /// The recording ends before the file would be larger than this. Default: 1 GiB. At least 4 KiB.
    pub fn size_limit(mut self, bytes: u64) -> Self {
        self.size_limit = bytes.max(4096);
        self
    }

    /// The recording ends if more than this is waiting for the disk. Default: 64 MiB. At least 1 MiB.
    pub fn buffer_limit(mut self, bytes: usize) -> Self {
        self.buffer = bytes.max(LEAST_BUFFER);
        self
    }
}

/// The settings of [`Builder::replay_with`](crate::Builder::replay_with).
#[derive(Clone)]
#[must_use]
pub struct ReplayOptions {
    pub(super) last_event: u64,
    pub(super) checks_output: bool,
    pub(super) timeline: Option<Arc<Mutex<dyn Write + Send>>>,
}

impl Default for ReplayOptions {
    fn default() -> Self {
        Self { last_event: u64::MAX, checks_output: true, timeline: None }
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
    Replay(PathBuf, ReplayOptions),
}
