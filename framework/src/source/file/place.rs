//! Where an open file is, and so in which lanes its jobs wait, while the loop renames it or its folders.

use crate::base::table::Key;
use crate::source::lane::{Lane, Lanes};
use std::cell::Cell;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Pending,
    Moved,
    Failed,
    /// Its task was dropped.
    Unknown,
}

pub(super) struct Rename {
    from: PathBuf,
    to: PathBuf,
    outcome: Cell<Outcome>,
}

/// Through this a rename's task tells the open files of its outcome.
pub(crate) struct RenameReport(pub(super) Rc<Rename>);

impl RenameReport {
    pub(super) fn new(from: PathBuf, to: PathBuf) -> Self {
        Self(Rc::new(Rename { from, to, outcome: Cell::new(Outcome::Pending) }))
    }

    pub fn finish(self, has_moved: bool) {
        self.0.outcome.set(if has_moved { Outcome::Moved } else { Outcome::Failed });
    }
}

impl Drop for RenameReport {
    fn drop(&mut self) {
        self.0.outcome.update(|outcome| if outcome == Outcome::Pending { Outcome::Unknown } else { outcome });
    }
}

/// Where `path` is once `from` has been renamed, if that moves it.
pub(super) fn moved(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.components().chain(path.strip_prefix(from).ok()?.components()).collect())
}

impl Rename {
    /// Turns the places where a file may be before it into those where it may be afterwards.
    fn apply(&self, places: &mut Vec<Rc<Lane>>, all: &Lanes) {
        let after = |place: &Rc<Lane>| moved(&place.path, &self.from, &self.to).map(|path| all.of(&path));
        let candidates: Vec<_> = match self.outcome.get() {
            Outcome::Failed => return,
            Outcome::Moved => places.drain(..).map(|place| after(&place).unwrap_or(place)).collect(),
            Outcome::Pending | Outcome::Unknown => places.iter().filter_map(after).collect(),
        };
        for candidate in candidates {
            if !places.iter().any(|place| Rc::ptr_eq(place, &candidate)) {
                places.push(candidate);
            }
        }
    }
}

pub(crate) struct Place {
    file: Key,
    /// Where it may be before `renames`. That is one place, unless an outcome is unknown.
    before: Vec<Rc<Lane>>,
    renames: VecDeque<Rc<Rename>>,
    /// Where it may be after them. Each of these lists it.
    after: Vec<Rc<Lane>>,
}

impl Place {
    pub(super) fn new(file: Key, lane: Rc<Lane>) -> Self {
        let mut place = Self { file, before: vec![lane.clone()], renames: VecDeque::new(), after: Vec::new() };
        place.set_after(vec![lane]);
        place
    }

    fn set_after(&mut self, after: Vec<Rc<Lane>>) {
        for lane in &self.after {
            lane.files.borrow_mut().remove(&self.file);
        }
        for lane in &after {
            lane.files.borrow_mut().insert(self.file);
        }
        self.after = after;
    }

    pub(super) fn follow(&mut self, rename: &Rc<Rename>, all: &Lanes) {
        let mut after = self.lanes(all).to_vec();
        rename.apply(&mut after, all);
        self.set_after(after);
        self.renames.push_back(rename.clone());
    }

    #[inline]
    pub fn lanes(&mut self, all: &Lanes) -> &[Rc<Lane>] {
        while let Some(rename) = self.renames.pop_front_if(|rename| rename.outcome.get() != Outcome::Pending) {
            rename.apply(&mut self.before, all);
            if self.renames.is_empty() {
                self.set_after(self.before.clone());
            }
        }
        &self.after
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.set_after(Vec::new());
    }
}
