//! Sending what a `Read` gives, or a file. The job pool reads one chunk at a time, while the queue is short. Where the OS
//! can, the job sends a file to the socket itself.

use crate::base::lock::lock;
use crate::base::table::Key;
use crate::driver::{Chunk, ChunkSource, FileSender, SharedDriver, Wanted};
use crate::sync::remote::{Notice, Remote};
use std::sync::{Arc, Mutex};
use std::{io, mem};

pub(crate) enum Source {
    Idle(ChunkSource),
    /// A job has the reader. Dropping this cancels the job.
    Busy {
        _token: Arc<Wanted>,
        /// If the job is to send: its way to the socket, until it starts. A job that waits keeps no socket open.
        sender: Option<Arc<Mutex<Option<FileSender>>>>,
    },
}

impl Source {
    pub const CHUNK: usize = 64 * 1024;
    /// The two chunks that it can have queued, with room for what layers add to them.
    pub const MOST_READY: usize = 3 * Self::CHUNK;

    /// Whether a job writes to the socket. It may then take the error of a reset, which leaves a read with a false EOF.
    pub fn is_sending(&self) -> bool {
        matches!(self, Self::Busy { sender: Some(_), .. })
    }

    /// Has a job get the next chunk, which comes back in a notice for `stream`.
    pub fn start_job(
        &mut self,
        sender: Option<FileSender>,
        stream: Key,
        driver: &SharedDriver,
        remote: Arc<Remote>,
    ) -> io::Result<()> {
        let token = Wanted::new();
        let wanted = Arc::downgrade(&token);
        let sender = sender.map(|sender| Arc::new(Mutex::new(Some(sender))));
        let jobs_sender = sender.as_ref().map(Arc::downgrade);
        let Self::Idle(source) = mem::replace(self, Self::Busy { _token: token, sender }) else { return Ok(()) };
        let still_wanted = wanted.clone();
        let read = move |source| {
            let sender = jobs_sender.and_then(|slot| lock(&*slot.upgrade()?).take());
            match (source, sender) {
                (ChunkSource::File(file), Some(sender)) => Chunk::send(file, sender, &still_wanted, Self::CHUNK),
                (source, _) => Chunk::read(source.into_reader(), Self::CHUNK),
            }
        };
        driver.submit_chunk(wanted, source, read, move |chunk| remote.post(Notice::Chunk(stream, Box::new(chunk))))
    }
}
