//! The connections, QUIC streams and children's pipes that each stream or producer has opened. While they take half of
//! the process's descriptors, a source that opens one more is paused until some of its own have closed.
//!
//! They may be waiting for what the source has yet to deliver, as a tunnel's are, and the loop cannot tell. So a
//! source whose pause runs out may open as many again, unless the sources have all that the process may have.

use super::Source;
use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::table::Key;
use crate::driver::SharedDriver;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A source with fewer connections is never paused, and they do not count unless it has had more. A proxy's client has one.
const MANY: usize = 16;
/// However many descriptors there are, local ports and memory are limited too.
const MOST: usize = 8192;
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Load {
    count: usize,
    /// How many of those have a descriptor.
    descriptors: usize,
    has_had_many: bool,
    /// How many it has turned out to need.
    needs: usize,
    pause: Option<Pause>,
}

impl Load {
    fn weight(&self) -> usize {
        if self.has_had_many { self.descriptors } else { 0 }
    }
}

#[derive(Clone, Copy)]
struct Pause {
    resumes_at_count: usize,
    runs_out: Instant,
}

pub(crate) struct Outbound {
    driver: SharedDriver,
    deadlines: Deadlines,
    /// By stream, with whether that has a descriptor.
    sources: BTreeMap<Key, (Source, bool)>,
    loads: BTreeMap<Source, Load>,
    /// The sum of their weights.
    weight: usize,
}

impl Outbound {
    pub fn new(driver: SharedDriver, deadlines: Deadlines) -> Self {
        Self { driver, deadlines, sources: BTreeMap::new(), loads: BTreeMap::new(), weight: 0 }
    }

    /// Whether a new connection may wait for a descriptor. A proxy's clients, with few each, would wait for each other.
    pub fn may_wait(&self, source: Source) -> bool {
        let has_many = self.loads.get(&source).is_some_and(|load| load.weight() > 0);
        let is_short = || self.weight > 0 && self.weight >= self.driver.descriptor_limit() / 2;
        (has_many || is_short()) && !self.driver.has_old_turns()
    }

    /// True if `source` is to be paused, until `remove` or `on_deadline` returns it.
    pub fn add(&mut self, stream: Key, source: Source, has_descriptor: bool) -> bool {
        self.sources.insert(stream, (source, has_descriptor));
        let load = self.loads.entry(source).or_default();
        self.weight -= load.weight();
        load.count += 1;
        load.descriptors += usize::from(has_descriptor);
        load.has_had_many |= load.descriptors >= MANY;
        self.weight += load.weight();
        if load.count < MANY || load.pause.is_some() || self.driver.has_old_turns() {
            return false;
        }
        let limit = self.driver.descriptor_limit();
        let is_needed = load.count < load.needs && load.descriptors < limit;
        let is_short = load.weight() > 0 && self.weight >= limit / 2;
        if is_needed || load.count < MOST && !is_short {
            return false;
        }
        let runs_out = self.driver.now() + LONGEST_PAUSE;
        load.pause = Some(Pause { resumes_at_count: load.count - MANY / 2, runs_out });
        self.deadlines.set_no_later_than(DeadlineKind::Outbound, runs_out);
        true
    }

    pub fn remove(&mut self, stream: Key) -> Option<Source> {
        let (source, has_descriptor) = self.sources.remove(&stream)?;
        let load = self.loads.get_mut(&source)?;
        self.weight -= load.weight();
        load.count -= 1;
        load.descriptors -= usize::from(has_descriptor);
        self.weight += load.weight();
        let pause = load.pause.take_if(|pause| load.count <= pause.resumes_at_count);
        if load.count == 0 {
            self.loads.remove(&source);
        }
        pause.map(|_| source)
    }

    pub fn on_deadline(&mut self) -> Vec<Source> {
        self.deadlines.remove(DeadlineKind::Outbound, 0);
        let now = self.driver.now();
        let has_room = self.weight < self.driver.descriptor_limit();
        let mut resumed = Vec::new();
        for (&source, load) in &mut self.loads {
            if load.pause.take_if(|pause| pause.runs_out <= now).is_some() {
                load.needs = if has_room { 2 * load.count } else { 0 };
                resumed.push(source);
            } else if let Some(pause) = load.pause {
                self.deadlines.set_no_later_than(DeadlineKind::Outbound, pause.runs_out);
            }
        }
        resumed
    }
}
