//! A flight recorder's folder. Each loop of each run has a series of files, which begin with checkpoints.

use crate::base::lock::lock;
use crate::driver::os::recording::{create_private, create_private_folder};
use crate::driver::replay::sink::{BlockFile, Opening, Sink};
use crate::driver::replay::writer::RESERVE;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

const LOCK: &str = "lock";
/// Files take whole pages of a disk.
const PAGE: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Segment {
    pub run: u64,
    pub loop_index: usize,
    /// One is left out where the recording has a gap. The empty file with 0 tells of a loop that could write nothing.
    pub number: u64,
}

impl Segment {
    pub fn parse(name: &str) -> Option<Self> {
        let (run, rest) = name.strip_prefix("run-")?.strip_suffix(".rec")?.split_once(".loop-")?;
        let (loop_index, number) = rest.split_once('.')?;
        let segment =
            Self { run: run.parse().ok()?, loop_index: loop_index.parse().ok()?, number: number.parse().ok()? };
        (segment.name() == name).then_some(segment)
    }

    pub fn name(self) -> String {
        format!("run-{:06}.loop-{}.{:06}.rec", self.run, self.loop_index, self.number)
    }

    pub fn path(self, folder: &Path) -> PathBuf {
        folder.join(self.name())
    }
}

/// Its segments, and whether it has other files.
pub(super) fn list(folder: &Path) -> io::Result<(BTreeSet<Segment>, bool)> {
    let mut segments = BTreeSet::new();
    let mut has_others = false;
    for entry in folder.read_dir()? {
        let name = entry?.file_name();
        match name.to_str().and_then(Segment::parse) {
            Some(segment) => _ = segments.insert(segment),
            None => has_others |= name != LOCK,
        }
    }
    Ok((segments, has_others))
}

/// With room to say why it has stopped.
fn size_on_disk(len: u64) -> u64 {
    (len + RESERVE).next_multiple_of(PAGE)
}

/// Files that may be removed, in that order.
#[derive(Default)]
struct Closed {
    files: VecDeque<(Segment, u64)>,
    size: u64,
}

impl Closed {
    fn push(&mut self, segment: Segment, size: u64) {
        self.files.push_back((segment, size));
        self.size += size;
    }

    fn remove_oldest(&mut self, folder: &Path) -> io::Result<()> {
        let Some(&(segment, size)) = self.files.front() else { return Ok(()) };
        match fs::remove_file(segment.path(folder)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => self.size -= size,
        }
        self.files.pop_front();
        Ok(())
    }
}

#[derive(Default)]
struct Space {
    earlier_runs: Closed,
    this_run: Closed,
    /// The size of the files that are being written.
    open: u64,
}

pub(super) struct Folder {
    path: PathBuf,
    run: u64,
    limit: u64,
    space: Mutex<Space>,
}

impl Folder {
    /// Begins a run. No other can begin while the returned file is open.
    pub fn open(path: &Path, limit: u64) -> io::Result<(Arc<Self>, File)> {
        // A folder that serves other ends too keeps its permissions.
        if !list(path).is_ok_and(|(_, has_others)| has_others) {
            create_private_folder(path)?;
        }
        let lock = create_private(&path.join(LOCK)).or_else(|error| File::open(path.join(LOCK)).map_err(|_| error))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::new(ErrorKind::ResourceBusy, "another flight recorder is using it"));
        }
        let (segments, _) = list(path)?;
        let run = segments.last().map_or(1, |last| last.run.saturating_add(1));
        let space = Space { earlier_runs: oldest_first(path, &segments)?, ..Space::default() };
        let folder = Self { path: path.into(), run, limit, space: Mutex::new(space) };
        folder.reserve(0)?;
        Ok((Arc::new(folder), lock))
    }

    pub fn sink(self: &Arc<Self>, loop_index: usize) -> impl Sink + use<> {
        LoopFiles { folder: self.clone(), segment: Segment { run: self.run, loop_index, number: 0 }, file: None }
    }

    pub fn remove_this_run(&self) {
        let (segments, _) = list(&self.path).unwrap_or_default();
        for segment in segments.iter().filter(|segment| segment.run == self.run) {
            let _ = fs::remove_file(segment.path(&self.path));
        }
    }

    /// Removes files until the open ones can grow by `more`.
    fn reserve(&self, more: u64) -> io::Result<()> {
        let space = &mut *lock(&self.space);
        let open = space.open + more;
        if open > self.limit {
            return Err(io::Error::other(format!("one event is too large for its limit of {} bytes", self.limit)));
        }
        while open + space.this_run.size + space.earlier_runs.size > self.limit {
            let has_too_much = self.exceeds_share(&space.earlier_runs);
            let from =
                if has_too_much || space.this_run.size == 0 { &mut space.earlier_runs } else { &mut space.this_run };
            from.remove_oldest(&self.path)?;
        }
        space.open = open;
        Ok(())
    }

    /// On a full disk the oldest file makes room for the next try. Earlier runs keep their share.
    fn note_failure(&self, error: &io::Error) {
        if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            let space = &mut *lock(&self.space);
            let from =
                if self.exceeds_share(&space.earlier_runs) { &mut space.earlier_runs } else { &mut space.this_run };
            let _ = from.remove_oldest(&self.path);
        }
    }

    /// Their share holds a file with the largest state, which takes three eighths of the limit.
    fn exceeds_share(&self, earlier_runs: &Closed) -> bool {
        earlier_runs.size > self.limit / 5 * 2
    }
}

/// The last file of each loop outlasts the others of its run, even if the loop has long been idle.
fn oldest_first(folder: &Path, segments: &BTreeSet<Segment>) -> io::Result<Closed> {
    let lasts: BTreeMap<_, _> = segments.iter().map(|segment| ((segment.run, segment.loop_index), *segment)).collect();
    let mut files = Vec::new();
    for &segment in segments {
        let metadata = segment.path(folder).metadata()?;
        let is_last = lasts[&(segment.run, segment.loop_index)] == segment;
        files.push(((segment.run, is_last, metadata.modified()?), segment, size_on_disk(metadata.len())));
    }
    files.sort();
    let mut closed = Closed::default();
    for (_, segment, size) in files {
        closed.push(segment, size);
    }
    Ok(closed)
}

struct LoopFiles {
    folder: Arc<Folder>,
    segment: Segment,
    /// With the space that it has reserved.
    file: Option<(BlockFile, u64)>,
}

impl LoopFiles {
    /// The former file stays open until this has succeeded, to say why it has not.
    fn begin_segment(&mut self, block: &[u8], opening: Opening) -> io::Result<()> {
        let step = if opening == Opening::CheckpointAfterGap { 2 } else { 1 };
        let segment = Segment { number: self.segment.number + step, ..self.segment };
        let path = segment.path(&self.folder.path);
        let mut file = (BlockFile::create(&path)?, 0);
        // The former file may have stopped at the limit, and has said so.
        let size = size_on_disk(file.0.len_with(block));
        if opening == Opening::CheckpointAfterGap && lock(&self.folder.space).open + size > self.folder.limit {
            self.close_file();
        }
        if let Err(error) = append(&self.folder, &mut file, block) {
            lock(&self.folder.space).open -= file.1;
            drop(file);
            // An empty or cut file that stays is read as the recording's end.
            let _ = fs::remove_file(path);
            if self.file.is_none() {
                let _ = create_private(&Segment { number: 0, ..segment }.path(&self.folder.path));
            }
            return Err(error);
        }
        self.close_file();
        self.file = Some(file);
        self.segment = segment;
        Ok(())
    }

    fn close_file(&mut self) {
        if let Some((_, size)) = self.file.take() {
            let mut space = lock(&self.folder.space);
            space.open -= size;
            space.this_run.push(self.segment, size);
        }
    }
}

fn append(folder: &Folder, (file, reserved): &mut (BlockFile, u64), block: &[u8]) -> io::Result<()> {
    let size = size_on_disk(file.len_with(block)).max(*reserved);
    folder.reserve(size - *reserved)?;
    *reserved = size;
    file.append(block, Opening::Nothing)
}

impl Sink for LoopFiles {
    fn append(&mut self, block: &[u8], opening: Opening) -> io::Result<()> {
        let appended = match &mut self.file {
            Some(file) if opening == Opening::Nothing => append(&self.folder, file, block),
            _ => self.begin_segment(block, opening),
        };
        appended.inspect_err(|error| self.folder.note_failure(error))
    }

    fn end_with(&mut self, block: &[u8]) {
        if let Some((file, _)) = &mut self.file {
            file.end_with(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_costs_the_oldest_files_of_this_run_but_not_the_end_of_the_run_before() {
        let place = tempfile::tempdir().unwrap();
        let files = || Vec::from_iter(list(place.path()).unwrap().0.iter().map(|file| (file.run, file.number)));
        let run_with = |segments| {
            let (folder, _lock) = Folder::open(place.path(), 1 << 20).unwrap();
            let mut sink = folder.sink(0);
            (0..segments).for_each(|_| sink.append(b"events", Opening::Checkpoint).unwrap());
            folder
        };
        run_with(1);
        let folder = run_with(3);
        folder.note_failure(&ErrorKind::PermissionDenied.into());
        folder.note_failure(&ErrorKind::StorageFull.into());
        assert_eq!(files(), [(1, 1), (2, 2), (2, 3)]);
        (0..3).for_each(|_| folder.note_failure(&ErrorKind::StorageFull.into()));
        assert_eq!(files(), [(1, 1), (2, 3)]);
    }
}
