//! One blocking step of sending a reader or a file, for a job to take.

use super::retry::until_uninterrupted;
use super::{FileSender, SentFile};
use crate::base::error::{Error, catch};
use std::io::{self, ErrorKind, Read};
use std::sync::Weak;

/// The most that one job sends of a file, so that other jobs get the thread.
const MOST_SENT: usize = 8 * 1024 * 1024;

pub(crate) enum ChunkSource {
    Reader(Box<dyn Read + Send>),
    /// The OS may be able to send it with no copy.
    File(SentFile),
}

impl ChunkSource {
    pub fn reader(&mut self) -> &mut dyn Read {
        match self {
            Self::Reader(reader) => reader,
            Self::File(file) => file,
        }
    }

    /// A file that has been read once is read from then on.
    pub fn into_reader(self) -> Self {
        match self {
            Self::File(file) => Self::Reader(Box::new(file)),
            reader => reader,
        }
    }
}

pub(crate) enum Progress {
    /// These bytes are to be sent next. None at all means the end.
    Read(Vec<u8>),
    Failed(Error),
    /// More of the file can be sent at once.
    Paused,
    SocketIsFull,
}

/// What a job brings back.
pub(crate) struct Chunk {
    pub source: ChunkSource,
    /// What the job has sent itself.
    pub sent: usize,
    pub progress: Progress,
}

impl Chunk {
    pub fn read(mut source: ChunkSource, most: usize) -> Self {
        let reader = source.reader();
        let mut bytes = vec![0; most];
        let progress = match catch(|| until_uninterrupted(|| reader.read(&mut bytes))) {
            Ok(Ok(count)) => {
                bytes.truncate(count);
                Progress::Read(bytes)
            }
            Ok(Err(error)) => Progress::Failed(Error::io("cannot read what is to be sent", error)),
            Err(panic) => Progress::Failed(Error::panic("the reader given to `write_from`", panic)),
        };
        Self { source, sent: 0, progress }
    }

    /// Sends until the socket is full, or nobody wants more. Where that cannot go on, it reads up to `most_read` bytes.
    pub fn send(mut file: SentFile, sender: FileSender, wanted: &Weak<super::Wanted>, most_read: usize) -> Self {
        let mut sent = 0;
        let progress = loop {
            if sent == MOST_SENT || wanted.strong_count() == 0 {
                break Progress::Paused;
            }
            match until_uninterrupted(|| sender.send(file.begin(), MOST_SENT - sent)) {
                Ok(count) if count > 0 => sent += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break Progress::SocketIsFull,
                Err(error) if is_about_a_connection(&error) => {
                    break Progress::Failed(Error::io("cannot send the file", error));
                }
                // A read tells whether this is the end, a fault of the file's, or a file that can only be read.
                _ => {
                    // The read may block for ever, and must not keep the socket open.
                    drop(sender);
                    return Self { sent, ..Self::read(ChunkSource::File(file).into_reader(), most_read) };
                }
            }
        };
        Self { source: ChunkSource::File(file), sent, progress }
    }
}

/// That of the socket, or that of a file on the network. Either may be reported only once.
fn is_about_a_connection(error: &io::Error) -> bool {
    use ErrorKind::*;
    let kind = error.kind();
    matches!(
        kind,
        BrokenPipe
            | ConnectionReset
            | ConnectionAborted
            | NotConnected
            | TimedOut
            | HostUnreachable
            | NetworkUnreachable
    )
}
