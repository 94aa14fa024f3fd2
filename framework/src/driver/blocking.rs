//! Work that blocks, and so runs on other threads.

use super::disk::Disk;
use super::{Chunk, ChunkSource, SharedDriver};
use crate::base::error::{Error, run_guarded};
use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};

pub(crate) trait Blocking {
    fn submit(&self, job: Job) -> io::Result<()>;

    fn disk(&self) -> Arc<dyn Disk>;
    fn resolve(&self, lookup: Lookup) -> io::Result<()>;
    /// Unlike the others here, this blocks the loop's own thread.
    fn resolve_now(&self, name: &str) -> io::Result<Vec<SocketAddr>>;
}

/// Whoever waits for a job keeps this. Dropping it cancels the job, unless that has started.
pub(crate) struct Wanted {
    /// Dropping it takes the job out of its queue.
    pub(super) place: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Wanted {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { place: OnceLock::new() })
    }
}

/// Something to do off the loop.
pub(crate) struct Job {
    /// Dangles once nobody waits for the result.
    pub wanted: Weak<Wanted>,
    pub run: Box<dyn FnOnce() + Send>,
}

impl Job {
    pub(super) fn is_wanted(&self) -> bool {
        self.wanted.strong_count() > 0
    }

    pub fn run_if_wanted(self) {
        // What can still panic is the destructor of a job or a result that nobody wants.
        run_guarded(|| _ = self.is_wanted().then(self.run));
    }
}

/// A name to look up off the loop.
pub(crate) struct Lookup {
    pub name: String,
    /// Dangles once nobody waits for the answer.
    pub wanted: Weak<Wanted>,
    pub answer: Box<dyn FnOnce(io::Result<Vec<SocketAddr>>) + Send>,
}

/// Jobs whose results a recording can keep. `deliver` gets what `work` returns.
impl SharedDriver {
    pub fn submit_job<T: Send + 'static>(
        &self,
        wanted: Weak<Wanted>,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
        deliver: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) -> io::Result<()> {
        if let Some(journal) = self.journal() {
            return journal.submit_job(wanted, work, deliver);
        }
        self.submit(Job { wanted, run: Box::new(|| deliver(work())) })
    }

    pub fn submit_chunk(
        &self,
        wanted: Weak<Wanted>,
        source: ChunkSource,
        read: impl FnOnce(ChunkSource) -> Chunk + Send + 'static,
        deliver: impl FnOnce(Chunk) + Send + 'static,
    ) -> io::Result<()> {
        if let Some(journal) = self.journal() {
            return journal.submit_chunk(wanted, source, read, deliver);
        }
        self.submit(Job { wanted, run: Box::new(|| deliver(read(source))) })
    }
}
