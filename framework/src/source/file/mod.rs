//! Handlers' open files.

mod batch;
mod operation;

pub(crate) use batch::{Audience, Batch};
pub(crate) use operation::{Operation, PathOperation};

use crate::base::table::{Index, Key, Table};
use crate::driver::SharedDriver;
use crate::source::lane::{Lane, Lanes};
use operation::{Opened, SharedFile, moved};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub(crate) struct OpenFile {
    shared: SharedFile,
    /// For its batches.
    told: Rc<RefCell<String>>,
    /// Where its jobs wait their turn: that of its path, and those of the paths that renames under way may give it.
    pub lanes: Vec<Rc<Lane>>,
    /// Its latest, unless that is its open.
    pub job: Option<Key>,
}

impl OpenFile {
    pub fn new(driver: &SharedDriver, lanes: &Lanes, shown: &Path) -> Self {
        let disk = driver.disk();
        let path = disk.absolute(shown);
        let lanes = vec![lanes.of(&path)];
        Self { shared: Opened::new(disk, shown, path), told: Rc::default(), lanes, job: None }
    }

    pub fn new_batch(&self) -> Box<Batch> {
        Box::new(Batch::new(self.shared.clone(), self.told.clone()))
    }
}

/// What a rename does to an open file, if it succeeds.
pub(crate) struct Move {
    file: Key,
    from: Rc<Lane>,
    pub to: Rc<Lane>,
}

pub(crate) struct Files {
    table: Table<OpenFile>,
    /// By their jobs, until those end.
    moves: BTreeMap<Key, Vec<Move>>,
}

impl Files {
    pub fn new() -> Self {
        Self { table: Table::new(), moves: BTreeMap::new() }
    }

    pub fn insert(&mut self, owner: Index, file: OpenFile) -> Key {
        self.table.insert(Some(owner), file)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut OpenFile> {
        self.table.get_mut(key)
    }

    pub fn remove(&mut self, key: Key) -> Option<OpenFile> {
        self.table.remove(key)
    }

    pub fn first_of(&self, owner: Index) -> Option<Key> {
        self.table.first_of(Some(owner))
    }

    /// Returns the operation, and what it does to the open files at or below `from`.
    pub fn plan_rename(&self, from: &Path, to: PathBuf, lanes: &Lanes) -> (PathOperation, Vec<Move>) {
        let mut moves = Vec::new();
        let mut files = Vec::new();
        for key in self.table.keys_where(|file| file.lanes.iter().any(|lane| lane.path.starts_with(from))) {
            let Some(file) = self.table.get(key) else { continue };
            files.push(file.shared.clone());
            let distinct: BTreeMap<_, _> = file.lanes.iter().map(|lane| (&lane.path, lane)).collect();
            moves.extend(distinct.into_values().filter_map(|lane| {
                Some(Move { file: key, from: lane.clone(), to: lanes.of(&moved(&lane.path, from, &to)?) })
            }));
        }
        (PathOperation::Rename { to, files }, moves)
    }

    pub fn begin_moves(&mut self, job: Key, moves: Vec<Move>) {
        for Move { file, to, .. } in &moves {
            if let Some(file) = self.table.get_mut(*file) {
                file.lanes.push(to.clone());
            }
        }
        if !moves.is_empty() {
            // A rename that is cancelled never ends.
            self.moves.retain(|_, moves| moves.iter().any(|step| self.table.get(step.file).is_some()));
            self.moves.insert(job, moves);
        }
    }

    pub fn end_moves(&mut self, job: Key, has_succeeded: bool) {
        for Move { file, from, to } in self.moves.remove(&job).unwrap_or_default() {
            let Some(OpenFile { lanes, .. }) = self.table.get_mut(file) else { continue };
            if let Some(place) = lanes.iter().rposition(|lane| Rc::ptr_eq(lane, &to)) {
                lanes.remove(place);
            }
            if has_succeeded && Rc::ptr_eq(&lanes[0], &from) {
                lanes[0] = to;
            }
        }
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }
}
