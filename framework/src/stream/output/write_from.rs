//! Sending what a `Read` gives, or a file. The job pool reads one chunk at a time, while the queue is short. Where the OS
//! can, the job sends a file to the socket itself.
//!
//! The reader keeps its place among the stream's writes: those that follow it wait until it has ended.

use super::{Output, Payload, Queue, Waiting};
use crate::base::error::{Error, drop_guarded};
use crate::base::lock::lock;
use crate::buffer::LARGE;
use crate::buffer::Owned;
use crate::driver::{Chunk, ChunkSource, CloseMode, FileSender, Progress, Wanted};
use crate::stream::conn::Conn;
use crate::sync::remote::Notice;
use std::mem;
use std::sync::{Arc, Mutex};

pub(super) const CHUNK: usize = 64 * 1024;

pub(in crate::stream) enum Source {
    Idle(ChunkSource),
    /// A job has the reader. Dropping this cancels the job.
    Busy {
        _token: Arc<Wanted>,
        /// If the job is to send: its way to the socket, until it starts. A job that waits keeps no socket open.
        sender: Option<Arc<Mutex<Option<FileSender>>>>,
    },
}

impl Source {
    fn is_sending(&self) -> bool {
        matches!(self, Self::Busy { sender: Some(_), .. })
    }
}

impl Output {
    /// Whether a job writes to the socket. It may then take the error of a reset, which leaves a read with a false EOF.
    pub fn is_job_sending(&self) -> bool {
        matches!(self.queue().and_then(Queue::first_waiting), Some(Waiting::Source(source)) if source.is_sending())
    }
}

impl Conn<'_> {
    pub fn write_from(&mut self, source: ChunkSource) {
        self.enforce_limit(0);
        if self.accepts("a reader") && self.stream.output.takes_writes() {
            self.defer(Waiting::Source(Source::Idle(source)));
        }
    }

    fn source(&mut self) -> Option<&mut Source> {
        match self.stream.output.queue_mut()?.first_waiting_mut()? {
            Waiting::Source(source) => Some(source),
            _ => None,
        }
    }

    /// Starts on the next chunk, if there is a source and room.
    #[inline(never)]
    pub(super) fn request_chunk(&mut self) {
        let Some(Source::Idle(source)) = self.source() else { return };
        let may_send_directly = matches!(source, ChunkSource::File(_)) && self.stream.pipeline.layers().is_none();
        let output = &self.stream.output;
        let ahead = output.queue().map_or(0, |queue| queue.ready() + queue.held());
        // A job that sends must have the socket to itself.
        let must_wait = if may_send_directly { ahead > 0 || !output.is_writable() } else { ahead > CHUNK };
        if must_wait {
            return;
        }
        let sender = may_send_directly.then(|| self.shared.driver.file_sender(self.token())).flatten();
        if sender.is_some() {
            // So that an event that comes before the job's result is not lost.
            self.stream.output.set_writable(false);
        }

        let token = Wanted::new();
        let wanted = Arc::downgrade(&token);
        let sender = sender.map(|sender| Arc::new(Mutex::new(Some(sender))));
        let jobs_sender = sender.as_ref().map(Arc::downgrade);
        let busy = Source::Busy { _token: token, sender };
        let Some(Source::Idle(source)) = self.source().map(|idle| mem::replace(idle, busy)) else { return };
        let remote = self.shared.remote.clone();
        let key = self.key;
        let still_wanted = wanted.clone();
        let work = move || {
            let sender = jobs_sender.and_then(|slot| lock(&*slot.upgrade()?).take());
            match (source, sender) {
                (ChunkSource::File(file), Some(sender)) => Chunk::send(file, sender, &still_wanted, CHUNK),
                (ChunkSource::File(file), None) => Chunk::read(ChunkSource::Reader(Box::new(file)), CHUNK),
                (reader, _) => Chunk::read(reader, CHUNK),
            }
        };
        let deliver = move |chunk| remote.post(Notice::Chunk(key, Box::new(chunk)));
        if let Err(error) = self.shared.driver.submit_chunk(wanted, work, deliver) {
            self.fail(Error::io("cannot start a job to read what is to be sent", error), CloseMode::Reset);
        }
    }

    /// Takes what a job has read, unless the stream no longer wants it.
    pub fn on_chunk(&mut self, chunk: &mut Option<Box<Chunk>>) {
        self.schedule_flush();
        let Some(place) = self.source() else { return };
        let Some(Chunk { source, sent, progress }) = chunk.take().map(|chunk| *chunk) else { return };
        if mem::replace(place, Source::Idle(source)).is_sending() {
            if !matches!(progress, Progress::SocketIsFull) {
                self.stream.output.set_writable(true);
            }
            // An EOF may have been held back.
            self.schedule_read();
        }
        if sent > 0 {
            self.note_sent(sent);
        }
        match progress {
            Progress::Read(bytes) if bytes.is_empty() => self.end_source(),
            Progress::Read(bytes) if bytes.len() < LARGE => self.emit(None, Payload::Borrowed(&bytes)),
            Progress::Read(mut bytes) => {
                bytes.shrink_to_fit();
                self.emit(None, Payload::Owned(Owned::new(bytes, drop)));
            }
            Progress::Failed(error) => self.fail(error, CloseMode::Reset),
            Progress::Paused | Progress::SocketIsFull => {}
        }
    }

    /// Lets the writes that waited for the source go, as far as the next one.
    fn end_source(&mut self) {
        drop_guarded(self.queue().pop_waiting());
        while self.source().is_none()
            && let Some(Waiting::Write(tag, bytes)) = self.stream.output.queue_mut().and_then(Queue::pop_waiting)
        {
            self.emit(tag.as_deref(), Payload::Borrowed(bytes.as_slice()));
        }
        self.apply_marks();
    }
}
