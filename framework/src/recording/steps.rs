//! Finds the files of a recording of handlers, and merges its loops by time.

use super::Ending;
use super::folder::{self, Segment};
use super::loop_reader::{LoopReader, Step, too_large};
use super::values::Checkpoint;
use crate::base::error::{Error, ErrorKind};
use crate::driver::replay::{MOST_KEPT, Op, Reader};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::mem;
use std::path::Path;
use std::time::Duration;

const MOST_LOOPS: usize = 1024;

pub(crate) struct Steps {
    readers: Vec<LoopReader>,
    /// The next step of each loop.
    heads: BTreeMap<(Duration, usize), Step>,
    head_bytes: usize,
    /// The loop whose next step is yet to be read. Damage there must not cost the step before it.
    behind: Option<usize>,
    checkpoint: Checkpoint,
    /// It is a flight recorder's, so each loop has files of its own.
    has_files_by_loop: bool,
}

/// The file's first checkpoint, or `None` if it is a recording of a whole loop.
fn first_checkpoint(path: &Path) -> Result<Option<Checkpoint>, Error> {
    let mut file = Reader::open(path)?;
    let Some(first) = file.next()?.filter(|first| first.op == Op::Loop) else { return Ok(None) };
    let second = file.next()?.filter(|second| second.op == Op::Checkpoint);
    let checkpoint = second.and_then(|second| postcard::from_bytes(&second.value).ok());
    // The recorder may have stopped before it wrote one.
    let loops = first.source.min(MOST_LOOPS as u64) as usize + 1;
    Ok(Some(checkpoint.unwrap_or(Checkpoint { loops, ..Checkpoint::default() })))
}

fn not_found(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::NotFound), problem)
}

fn open_folder(folder: &Path, age: usize) -> Result<Vec<LoopReader>, Error> {
    let (segments, _) = folder::list(folder).map_err(|error| Error::io("cannot list it", error))?;
    let runs: BTreeSet<_> = segments.iter().map(|segment| segment.run).collect();
    let Some(&run) = runs.iter().nth_back(age) else {
        return Err(match runs.len() {
            0 => not_found("the folder holds no recording"),
            count => not_found(format_args!("it has no run {age}, only runs 0 to {}", count - 1)),
        });
    };
    // For each loop: its files, the number of the last, and how many follow the last gap.
    let mut loops = BTreeMap::<usize, (VecDeque<Reader>, u64, usize)>::new();
    // All are opened now, since a recorder may be removing them.
    for segment @ Segment { loop_index, number, .. } in segments.into_iter().filter(|segment| segment.run == run) {
        if number == 0 {
            loops.entry(loop_index).or_default();
            continue;
        }
        let path = segment.path(folder);
        let mut file = match Reader::open(&path) {
            Ok(file) => file,
            Err(_) if !path.metadata().is_ok_and(|metadata| metadata.len() > 0) => continue,
            Err(error) => return Err(Error::custom(format_args!("{path:?}"), error.into())),
        };
        file.name = Some(segment.name());
        let (files, last, after_gap) = loops.entry(loop_index).or_default();
        let is_next = mem::replace(last, number).checked_add(1) == Some(number);
        *after_gap = if is_next { *after_gap + 1 } else { 1 };
        files.push_back(file);
    }
    Ok(loops.into_iter().map(|(index, (files, _, after_gap))| LoopReader::new(index, files, after_gap)).collect())
}

impl Steps {
    /// `None` if it is a recording of a whole loop.
    pub fn open(path: &Path, age: usize) -> Result<Option<Self>, Error> {
        let kind = path.metadata().map_err(|error| Error::io("cannot open it", error))?;
        let readers = if kind.is_dir() {
            open_folder(path, age)?
        } else if age > 0 {
            return Err(not_found(format_args!("it has no run {age}, since only a folder holds several")));
        } else if !kind.is_file() {
            // A pipe can be read only once.
            return Ok(None);
        } else if let Some(Checkpoint { loops, .. }) = first_checkpoint(path)? {
            let open = |index| Ok(LoopReader::new(index, [Reader::open(path)?].into(), 1));
            (0..loops.min(MOST_LOOPS)).map(open).collect::<Result<_, Error>>()?
        } else {
            return Ok(None);
        };
        let is_segment = path.file_name().and_then(|name| Segment::parse(name.to_str()?)).is_some();
        let mut steps = Self {
            readers,
            heads: BTreeMap::new(),
            head_bytes: 0,
            behind: None,
            checkpoint: Checkpoint::default(),
            has_files_by_loop: kind.is_dir() || is_segment,
        };
        for place in 0..steps.readers.len() {
            steps.read_head(place)?;
        }
        let first = steps.readers.iter().find_map(|reader| reader.checkpoint);
        steps.readers.iter().try_for_each(|reader| reader.check_run(first))?;
        steps.checkpoint = first.unwrap_or_default();
        Ok(Some(steps))
    }

    fn read_head(&mut self, place: usize) -> Result<(), Error> {
        if let Some(step) = self.readers[place].next_step()? {
            self.head_bytes += step.size();
            self.heads.insert((step.time, place), step);
        }
        if self.head_bytes > 2 * MOST_KEPT { Err(too_large()) } else { Ok(()) }
    }

    /// How many loops the run had. Zero if the recording is too short to say.
    pub fn loops(&self) -> usize {
        self.checkpoint.loops
    }

    pub fn start_date(&self) -> Duration {
        Duration::from_nanos(self.checkpoint.start_date)
    }

    pub fn peek(&mut self) -> Result<Option<&Step>, Error> {
        if let Some(place) = self.behind.take() {
            self.read_head(place)?;
        }
        Ok(self.heads.values().next())
    }

    pub fn next(&mut self) -> Result<Option<Step>, Error> {
        self.peek()?;
        let Some(((_, place), step)) = self.heads.pop_first() else { return Ok(None) };
        self.head_bytes -= step.size();
        self.behind = Some(place);
        Ok(Some(step))
    }

    /// The worst of its loops'.
    pub fn ending(&self) -> Ending {
        let worst = self.readers.iter().filter_map(|reader| reader.ending.clone()).max().unwrap_or(Ending::Cut);
        let has_entries = |index| self.readers.iter().any(|reader| reader.index == index && reader.ending.is_some());
        match (worst, (0..self.loops()).find(|&index| !has_entries(index))) {
            (Ending::Finished | Ending::Cut, Some(index)) if self.has_files_by_loop => {
                Ending::Stopped(format!("the files of loop {index} are missing"))
            }
            // A file of all loops has been cut before the first block of one.
            (Ending::Finished, Some(_)) => Ending::Cut,
            (Ending::Finished, None) if self.readers.iter().any(|reader| reader.has_gap) => Ending::Resumed,
            (worst, _) => worst,
        }
    }
}
