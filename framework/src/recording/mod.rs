//! Reading a recording without the program that made it. It needs the feature `record`.
//!
//! ```no_run
//! # fn main() -> maypole::Result {
//! let mut recording = maypole::recording::Recording::open("flight")?;
//! for event in &mut recording {
//!     println!("{}", event?);
//! }
//! println!("{}", recording.ending());
//! # Ok(()) }
//! ```

// This folder also has the files of a recording of handlers, which `runtime/recorded/` fills and replays.
pub(crate) mod calls;
mod event;
mod folder;
pub(crate) mod handler_events;
mod loop_events;
pub(crate) mod loop_reader;
pub(crate) mod playback;
pub(crate) mod recorder;
pub(crate) mod sends;
mod state_limits;
pub(crate) mod steps;
pub(crate) mod values;

pub use event::{Ending, Event};

use crate::base::error::Error;
use crate::base::trace::{Shape, Trace, Track};
use crate::driver::replay::format::VERSION;
use handler_events::HandlerEvents;
use loop_events::LoopEvents;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use steps::Steps;

/// A trace has a row for each handler, up to this many. The others share one.
const MOST_ROWS: usize = 10_000;

enum Events {
    OfLoop(Box<LoopEvents>),
    OfHandlers(Box<HandlerEvents>),
}

/// The events of a recording, of any format, in the order of their times.
///
/// It reads a block at a time. Damage is an error of kind [`Protocol`](crate::ErrorKind::Protocol), which ends it.
pub struct Recording {
    path: PathBuf,
    events: Events,
    has_failed: bool,
}

impl Recording {
    /// Opens a file, or the newest run in a flight recorder's folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_run(path, 0)
    }

    /// Opens the run that is `age` before the newest.
    pub fn open_run(path: impl AsRef<Path>, age: usize) -> Result<Self, Error> {
        let path = path.as_ref();
        let open = || match Steps::open(path, age)? {
            Some(steps) => Ok(Events::OfHandlers(Box::new(HandlerEvents::new(steps)))),
            None => Ok(Events::OfLoop(Box::new(LoopEvents::open(path)?))),
        };
        let events = open().map_err(|error| cannot_read(path, error))?;
        Ok(Self { path: path.into(), events, has_failed: false })
    }

    /// The version of its format, from 1.
    pub fn format(&self) -> u32 {
        match &self.events {
            Events::OfLoop(events) => events.reader.version,
            Events::OfHandlers(_) => VERSION,
        }
    }

    /// How it ended. That is known once all of its events have been read.
    pub fn ending(&self) -> Ending {
        match &self.events {
            Events::OfLoop(events) => events.ending.clone(),
            Events::OfHandlers(events) => events.steps.ending(),
        }
    }

    /// Writes the remaining events as Trace Event JSON, with a track for each loop and handler.
    pub fn write_trace(&mut self, output: impl Write) -> Result<(), Error> {
        let cannot_write = |error| Error::io("cannot write the trace", error);
        let mut trace = Trace::new(output);
        let mut rows = BTreeMap::new();
        let mut outcome = Ok(());
        for event in self.map_while(|event| event.map_err(|error| outcome = Err(error)).ok()) {
            let handler = (event.loop_index, event.handler_number, event.handler.clone());
            let next_row = rows.len() as u64 + 1;
            let row = if rows.len() < MOST_ROWS {
                Some(*rows.entry(handler).or_insert(next_row))
            } else {
                rows.get(&handler).copied()
            };
            let name = match event.handler_number {
                _ if row.is_none() => "other handlers".into(),
                Some(number) => format!("{} (handler {number})", event.handler),
                None if event.handler.is_empty() => "the loop".into(),
                None => event.handler.clone(),
            };
            let group = format!("loop {}", event.loop_index);
            let track = Track { group: (event.loop_index as u64, &group), row: (row.unwrap_or(0), &name) };
            let shape = event.duration.map_or(Shape::Mark, Shape::Bar);
            let text = format!("event {}: {}", event.number, event.text);
            trace.add(track, event.time, shape, &event.name, &text).map_err(cannot_write)?;
        }
        // What comes before damage can still be viewed.
        trace.finish().map_err(cannot_write)?;
        outcome
    }
}

fn cannot_read(path: &Path, error: Error) -> Error {
    Error::custom(format_args!("cannot read {path:?}"), error.into())
}

impl Iterator for Recording {
    type Item = Result<Event, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = match &mut self.events {
            _ if self.has_failed => return None,
            Events::OfLoop(events) => events.next(),
            Events::OfHandlers(events) => events.next(),
        };
        self.has_failed = next.is_err();
        next.map_err(|error| cannot_read(&self.path, error)).transpose()
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recording").field(&self.path).finish()
    }
}
