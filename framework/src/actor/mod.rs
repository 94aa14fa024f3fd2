//! Handlers' places in the family, and their way from start to stop. The handlers themselves are kept by `turn`.

pub(crate) mod address;
pub(crate) mod crowding;
pub(crate) mod handle;

use crate::error::Error;
use crate::table::{Index, Key, Owner, Table};
use std::collections::VecDeque;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Running,
    /// Its children are being stopped.
    Stopping,
    /// Its streams are being closed. Those from `newer` on were opened meanwhile, and get no `on_close`: a handler that
    /// reconnects from there would never be done.
    Closing {
        newer: Key,
    },
    /// It gets no more callbacks.
    Stopped,
    /// It gets no more callbacks, and its streams are aborted.
    Panicked,
}

pub(crate) struct Actor {
    pub stage: Stage,
    pub failure: Option<Error>,
    /// It is top-level, and the loop runs on for its sake.
    keeps_loop_alive: bool,
}

pub(crate) struct Actors {
    /// A handler's owner is its parent.
    table: Table<Actor>,
    /// Handlers to tear down, the front one first.
    stopping: VecDeque<Key>,
    /// Handlers that are yet to hear of the shutdown, the last one first.
    unwarned: Vec<Key>,
    foreground: usize,
}

impl Actors {
    pub fn new() -> Self {
        Self { table: Table::new(), stopping: VecDeque::new(), unwarned: Vec::new(), foreground: 0 }
    }

    pub fn insert(&mut self, parent: Owner) -> Key {
        self.foreground += usize::from(parent.is_none());
        self.table.insert(parent, Actor { stage: Stage::Running, failure: None, keeps_loop_alive: parent.is_none() })
    }

    /// Returns its parent, and its failure.
    pub fn remove(&mut self, key: Key) -> (Owner, Option<Error>) {
        self.run_in_background(key);
        (self.table.owner(key), self.table.remove(key).and_then(|actor| actor.failure))
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Actor> {
        self.table.get_mut(key)
    }

    pub fn key_at(&self, index: Index) -> Key {
        self.table.key_at(index).expect("whatever a handler owns ends before the handler does")
    }

    pub fn is_running(&self, key: Key) -> bool {
        self.table.get(key).is_some_and(|actor| actor.stage == Stage::Running)
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn has_foreground(&self) -> bool {
        self.foreground > 0
    }

    pub fn run_in_background(&mut self, key: Key) {
        if let Some(actor) = self.table.get_mut(key) {
            self.foreground -= usize::from(std::mem::take(&mut actor.keeps_loop_alive));
        }
    }

    pub fn stop(&mut self, key: Key) {
        if let Some(actor) = self.table.get_mut(key).filter(|actor| actor.stage == Stage::Running) {
            actor.stage = Stage::Stopping;
            self.stopping.push_back(key);
        }
    }

    pub fn stop_all(&mut self) {
        self.table.keys().into_iter().for_each(|key| self.stop(key));
    }

    /// The first failure is the one to report. Later ones are logged.
    pub fn fail(&mut self, key: Key, error: Error) {
        self.stop(key);
        match self.table.get_mut(key) {
            Some(Actor { failure: first @ None, .. }) => *first = Some(error),
            _ => log::error!("{error}"),
        }
    }

    /// The handler to take a step further in its teardown: one with no children left.
    pub fn next_to_tear_down(&mut self) -> Option<Key> {
        while let Some(&key) = self.stopping.front() {
            if self.table.get(key).is_none() {
                self.stopping.pop_front();
            } else if let Some(child) = self.table.first_of(Some(key.index())) {
                if let Some(actor) = self.table.get_mut(child).filter(|actor| actor.stage == Stage::Running) {
                    actor.stage = Stage::Stopping;
                }
                self.stopping.push_front(child);
            } else {
                return Some(key);
            }
        }
        None
    }

    /// A child is younger than its parent, so going from youngest to oldest puts children first.
    pub fn warn_all(&mut self) {
        self.unwarned = self.table.keys();
    }

    pub fn warn(&mut self, key: Key) {
        self.unwarned.push(key);
    }

    pub fn next_to_warn(&mut self) -> Option<Key> {
        self.unwarned.pop()
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.stopping.is_empty() && self.unwarned.is_empty()
    }
}
