//! Reads one loop's files of a recording of handlers, a callback at a time.

use super::Ending;
use super::calls;
use super::values::{Callback, Checkpoint, Description, Outcome};
use crate::base::error::{Error, ErrorKind};
use crate::driver::replay::format::Entry;
use crate::driver::replay::panics::LONGEST_TEXT;
use crate::driver::replay::{LATEST, MOST_KEPT, Op, Reader};
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// For the names of the handlers that one loop has at once.
const MOST_NAME_BYTES: usize = 256 * 1024 * 1024;
const NAME_OVERHEAD: usize = 128;

/// One callback, with all that it did.
pub(crate) struct Visit {
    pub handler: u64,
    pub description: Arc<Description>,
    /// What the handler saved just before.
    pub saved: Option<Vec<u8>>,
    /// Why it could not, if it tried.
    pub save_failure: Option<String>,
    pub callback: Callback,
    pub data: Vec<u8>,
    pub calls: Vec<u8>,
    pub panic: Option<String>,
    /// `None` if the recording ends first.
    pub end: Option<(Duration, Outcome)>,
}

impl Visit {
    pub fn has_failed_handler(&self) -> bool {
        match &self.end {
            Some((_, Outcome::Panicked(_))) => true,
            Some((_, Outcome::Failed(_))) => self.callback.can_fail_handler(),
            Some((_, Outcome::Succeeded)) | None => false,
        }
    }
}

pub(crate) enum Happening {
    Visit(Box<Visit>),
    /// Outside a callback.
    Panic(String),
    /// Of this top-level handler, or with 0 a loss.
    Failure(u64, Error),
    Stopped(String),
    /// The loop's oldest file begins after this many callbacks.
    Begins(u64),
}

pub(crate) struct Step {
    pub loop_index: usize,
    pub time: Duration,
    pub happening: Happening,
    /// Its loop has a gap further on, so a replay leaves it out.
    pub is_before_gap: bool,
}

impl Step {
    pub(super) fn size(&self) -> usize {
        let Happening::Visit(visit) = &self.happening else { return 0 };
        visit.data.len() + visit.calls.len() + visit.saved.as_ref().map_or(0, Vec::len)
    }
}

pub(super) struct LoopReader {
    pub index: usize,
    /// The first is being read.
    files: VecDeque<Reader>,
    /// How many of those follow the last gap in their numbers.
    files_after_gap: usize,
    is_before_gap: bool,
    pub has_gap: bool,
    next: Option<Entry>,
    /// How many callbacks the next checkpoint must say have ended. `None` at the start and after a stop.
    callbacks: Option<u64>,
    pub checkpoint: Option<Checkpoint>,
    nanos: u64,
    handlers: BTreeMap<u64, Arc<Description>>,
    name_bytes: usize,
    /// `None` until it has had an entry.
    pub ending: Option<Ending>,
}

fn text(data: &[u8]) -> String {
    String::from_utf8_lossy(&data[..data.len().min(LONGEST_TEXT)]).into_owned()
}

pub(super) fn too_large() -> Error {
    Error::new(ErrorKind::Overflow, format_args!("one of its callbacks has over {MOST_KEPT} bytes"))
}

impl LoopReader {
    pub fn new(index: usize, files: VecDeque<Reader>, files_after_gap: usize) -> Self {
        let stopped =
            || Entry { op: Op::Stopped, source: 0, value: Vec::new(), data: b"it could write nothing".into() };
        let next = files.is_empty().then(stopped);
        let has_gap = files.len() > files_after_gap;
        Self {
            index,
            files,
            files_after_gap,
            is_before_gap: has_gap,
            has_gap,
            next,
            callbacks: None,
            checkpoint: None,
            nanos: 0,
            handlers: BTreeMap::new(),
            name_bytes: 0,
            ending: None,
        }
    }

    fn damage(&self, problem: &str) -> Error {
        self.files.front().map_or_else(|| Error::new(ErrorKind::Protocol, problem), |file| file.damage(problem))
    }

    fn decode<T: DeserializeOwned>(&self, value: &[u8]) -> Result<T, Error> {
        postcard::from_bytes(value).map_err(|_| self.damage("an entry has a value of the wrong type"))
    }

    /// With its parts joined.
    fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        let mut parts = Vec::new();
        while self.next.is_none()
            && let Some(file) = self.files.front_mut()
        {
            match file.next()? {
                None => {
                    self.files.pop_front();
                    parts.clear();
                }
                Some(Entry { op: Op::Loop, source, .. }) if source != self.index as u64 => file.skip_block(),
                Some(Entry { op: Op::Loop, .. }) => {}
                Some(Entry { op: Op::Part, .. }) if parts.len() > MOST_KEPT => return Err(too_large()),
                Some(Entry { op: Op::Part, data, .. }) => parts.extend(data),
                Some(entry) if parts.is_empty() || entry.op == Op::Stopped => self.next = Some(entry),
                Some(entry) => {
                    parts.extend(&entry.data);
                    return Ok(Some(Entry { data: parts, ..entry }));
                }
            }
        }
        Ok(self.next.take())
    }

    pub fn next_step(&mut self) -> Result<Option<Step>, Error> {
        let mut saved = None;
        let mut save_failure = None;
        while let Some(Entry { op, source, value, data }) = self.next_entry()? {
            self.ending = Some(if op == Op::Finished { Ending::Finished } else { Ending::Cut });
            let happening = match op {
                Op::Finished => continue,
                Op::Checkpoint => {
                    let checkpoint: Checkpoint = self.decode(&value)?;
                    let former = self.checkpoint.replace(checkpoint);
                    self.check_run(former)?;
                    if self.callbacks.take().is_some_and(|count| count != checkpoint.callbacks) {
                        self.next = Some(Entry { op, source, value, data });
                        return Ok(Some(self.missing_part()));
                    }
                    self.callbacks = Some(checkpoint.callbacks);
                    self.is_before_gap = self.files.len() > self.files_after_gap;
                    self.nanos = checkpoint.nanos.min(LATEST);
                    self.handlers.clear();
                    self.name_bytes = 0;
                    if former.is_some() || checkpoint.callbacks == 0 {
                        continue;
                    }
                    Happening::Begins(checkpoint.callbacks)
                }
                Op::Handler => {
                    let description: Description = self.decode(&value)?;
                    save_failure = (!description.has_saved && !data.is_empty()).then(|| text(&data));
                    saved = description.has_saved.then_some(data);
                    self.set_description(source, Some(description))?;
                    continue;
                }
                Op::Callback => {
                    Happening::Visit(Box::new(Visit { saved, save_failure, ..self.read_visit(source, &value, data)? }))
                }
                Op::Panic => Happening::Panic(text(&data)),
                Op::Failure => Happening::Failure(source, self.decode(&value)?),
                Op::Stopped => {
                    self.callbacks = None;
                    self.ending = Some(Ending::Stopped(text(&data)));
                    Happening::Stopped(text(&data))
                }
                _ => return Err(self.damage("an entry is out of place")),
            };
            return Ok(Some(self.step(happening)));
        }
        Ok(None)
    }

    /// Every folder counts its runs from 1, so the files of two runs can have the same names.
    pub fn check_run(&self, other: Option<Checkpoint>) -> Result<(), Error> {
        if self.checkpoint.zip(other).is_none_or(|(own, other)| own.start_date == other.start_date) {
            return Ok(());
        }
        let problem = format_args!("{} and the file before it are of different runs", self.file_name());
        Err(Error::new(ErrorKind::Protocol, problem))
    }

    fn file_name(&self) -> String {
        let name = self.files.front().and_then(|file| file.name.clone());
        name.unwrap_or_else(|| format!("a checkpoint of loop {}", self.index))
    }

    fn step(&self, happening: Happening) -> Step {
        let time = Duration::from_nanos(self.nanos);
        Step { loop_index: self.index, time, happening, is_before_gap: self.is_before_gap }
    }

    fn missing_part(&mut self) -> Step {
        self.has_gap = true;
        let name = self.file_name();
        self.step(Happening::Stopped(format!("events before {name} are missing, since a file is cut or gone")))
    }

    fn set_description(&mut self, handler: u64, description: Option<Description>) -> Result<(), Error> {
        if let Some(old) = self.handlers.remove(&handler) {
            self.name_bytes -= NAME_OVERHEAD + old.name.len();
        }
        if let Some(description) = description {
            self.name_bytes += NAME_OVERHEAD + description.name.len();
            self.handlers.insert(handler, Arc::new(description));
        }
        if self.name_bytes > MOST_NAME_BYTES { Err(self.damage("it has too many handlers")) } else { Ok(()) }
    }

    fn read_visit(&mut self, handler: u64, value: &[u8], data: Vec<u8>) -> Result<Visit, Error> {
        let (nanos, callback) = self.decode(value)?;
        self.nanos = self.nanos.saturating_add(nanos).min(LATEST);
        let description = self.handlers.get(&handler).ok_or_else(|| self.damage("a callback has no handler"))?.clone();
        if matches!(callback, Callback::Stop) {
            self.set_description(handler, None)?;
        }
        let mut visit = Visit {
            handler,
            description,
            saved: None,
            save_failure: None,
            callback,
            data,
            calls: Vec::new(),
            panic: None,
            end: None,
        };
        while visit.end.is_none()
            && let Some(entry) = self.next_entry()?
        {
            match entry.op {
                Op::Panic => visit.panic = Some(text(&entry.data)),
                Op::Calls | Op::Return if visit.calls.len() > MOST_KEPT => return Err(too_large()),
                Op::Calls => visit.calls.extend(entry.data),
                Op::Return => {
                    let (nanos, outcome) = self.decode(&entry.value)?;
                    self.callbacks = self.callbacks.map(|count| count.wrapping_add(1));
                    visit.end = Some((Duration::from_nanos(nanos), outcome));
                    visit.calls.extend(entry.data);
                }
                _ => {
                    self.next = Some(entry);
                    break;
                }
            }
        }
        visit.calls = calls::fill_in_input(visit.calls, &visit.data);
        Ok(visit)
    }
}
