//! Readers and files in a stream's output. Each keeps its place: the writes that follow it wait until it has ended.

use super::Conn;
use crate::base::error::{Error, drop_guarded};
use crate::buffer::{LARGE, Owned};
use crate::driver::{Chunk, ChunkSource, CloseMode, Progress};
use crate::stream::output::{Payload, Source, Waiting};
use crate::stream::state::{Flags, Work};
use std::mem;

pub fn add(conn: &mut Conn<'_>, source: ChunkSource) {
    conn.enforce_limit(0);
    if conn.accepts("a reader") && conn.stream.takes_writes() {
        conn.stream.state.set(Flags::WROTE);
        conn.defer(Waiting::Source(Source::Idle(source)));
    }
}

/// Starts on the next chunk, if there is a source and room.
pub(super) fn request_chunk(conn: &mut Conn<'_>) {
    let token = conn.token();
    let Conn { key, stream, shared, .. } = conn;
    let Some(queue) = stream.queue.as_deref_mut() else { return };
    let ahead = queue.ready() + queue.held();
    let Some(source @ Source::Idle(_)) = queue.source_mut() else { return };
    let may_send_directly = matches!(source, Source::Idle(ChunkSource::File(_))) && stream.codec.layers().is_none();
    // A job that sends must have the socket to itself.
    let must_wait = if may_send_directly { ahead > 0 || stream.state.has(Flags::FULL) } else { ahead > Source::CHUNK };
    if must_wait {
        return;
    }
    let sender = may_send_directly.then(|| shared.driver.file_sender(token)).flatten();
    if sender.is_some() {
        // Mark the socket as full now, so that a writable event that arrives before the job's result is not lost.
        stream.state.set(Flags::FULL);
    }
    if let Err(error) = source.start_job(sender, *key, &shared.driver, shared.remote.clone()) {
        conn.fail(Error::io("cannot start a job to read what is to be sent", error), CloseMode::Reset);
    }
}

/// Takes what a job has read, unless the stream no longer wants it.
pub fn on_chunk(conn: &mut Conn<'_>, chunk: &mut Option<Box<Chunk>>) {
    conn.schedule(Work::Flush);
    let Some(place) = conn.stream.queue.as_mut().and_then(|queue| queue.source_mut()) else { return };
    let Some(Chunk { source, sent, progress }) = chunk.take().map(|chunk| *chunk) else { return };
    if mem::replace(place, Source::Idle(source)).is_sending() {
        if !matches!(progress, Progress::SocketIsFull) {
            conn.stream.state.take(Flags::FULL);
        }
        // An EOF may have been held back.
        conn.schedule(Work::Read);
    }
    if sent > 0 {
        conn.note_sent(sent);
    }
    match progress {
        Progress::Read(bytes) if bytes.is_empty() => end(conn),
        Progress::Read(bytes) if bytes.len() < LARGE => conn.emit(None, Payload::Borrowed(&bytes)),
        Progress::Read(mut bytes) => {
            bytes.shrink_to_fit();
            conn.emit(None, Payload::Owned(Owned::new(bytes, drop)));
        }
        Progress::Failed(error) => conn.fail(error, CloseMode::Reset),
        Progress::Paused | Progress::SocketIsFull => {}
    }
}

/// Lets the writes that waited for the source go, as far as the next one.
fn end(conn: &mut Conn<'_>) {
    // The wait for its end was not the peer's doing.
    if !conn.shared.driver.has_old_turns() {
        conn.stream.note_progress(&conn.shared.clock);
    }
    drop_guarded(conn.queue().pop_waiting());
    while let Some(queue) = conn.stream.queue.as_mut().filter(|queue| queue.source().is_none())
        && let Some(Waiting::Write(tag, bytes)) = queue.pop_waiting()
    {
        conn.emit(tag.as_deref(), Payload::Borrowed(bytes.as_slice()));
    }
}
