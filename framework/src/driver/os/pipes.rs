//! The streams that are no sockets. Each is polled where that is possible and harmless, and otherwise has a thread.

use super::native::{self, Polled};
use super::poll::Poll;
use super::relay::{CHUNK, Notifier, PIECE, Relay};
use crate::base::table::Index;
use crate::driver::{Event, Interest, OpenedPipe, PipeEnd, Readable, TerminalSize, Token};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;

enum Pipe {
    /// With whatever must be dropped to end a read that is waiting.
    Relayed(Relay, #[expect(dead_code)] Option<io::PipeWriter>),
    /// It works in both directions, with a thread for each.
    Duplex {
        reader: Relay,
        writer: Relay,
    },
    Polled(Polled),
}

pub(super) type BlockingEnds = (Option<Box<dyn Read + Send>>, Option<Box<dyn Write + Send>>);

pub(super) struct Pipes {
    poll: Arc<Poll>,
    notifier: Arc<Notifier>,
    open: BTreeMap<Index, Pipe>,
}

impl Pipes {
    pub fn new(poll: Arc<Poll>) -> Self {
        Self { notifier: Arc::new(Notifier::new(poll.waker())), poll, open: BTreeMap::new() }
    }

    pub fn open(&mut self, stream: Index, end: PipeEnd) -> io::Result<OpenedPipe> {
        match end {
            PipeEnd::Reader(reader) => self.relay_reader(stream, reader, None),
            PipeEnd::Writer(writer) => self.relay_writer(stream, writer, PIECE),
            // Other processes share these, and would see them turn non-blocking. They may be regular files, too.
            PipeEnd::Stdin => {
                let (reader, cancel) = native::stdin()?;
                self.relay_reader(stream, reader, cancel)
            }
            // These have no flush timeout.
            PipeEnd::Stdout => self.relay_writer(stream, native::output(io::stdout())?, CHUNK),
            PipeEnd::Stderr => self.relay_writer(stream, native::output(io::stderr())?, CHUNK),
            PipeEnd::Native(handle) if native::needs_threads(&handle, &self.poll) => {
                self.relay_ends(stream, native::into_blocking(handle)?)
            }
            PipeEnd::Native(handle) => {
                let (pipe, directions) = Polled::new(handle, self.poll.clone())?;
                self.open.insert(stream, Pipe::Polled(pipe));
                // It must wait for an event, since a FIFO with no writer yet would read as ended.
                Ok(OpenedPipe { readable: directions.read.then_some(Readable::No), can_write: directions.write })
            }
        }
    }

    fn relay_ends(&mut self, stream: Index, ends: BlockingEnds) -> io::Result<OpenedPipe> {
        match ends {
            (Some(reader), Some(writer)) => {
                let reader = Relay::reading(reader, self.notifier.clone(), stream)?;
                let writer = Relay::writing(writer, PIECE, self.notifier.clone(), stream)?;
                self.open.insert(stream, Pipe::Duplex { reader, writer });
                Ok(OpenedPipe { readable: Some(Readable::UntilBlocked), can_write: true })
            }
            (Some(reader), None) => self.relay_reader(stream, reader, None),
            (None, writer) => self.relay_writer(stream, writer.ok_or(ErrorKind::InvalidInput)?, PIECE),
        }
    }

    fn relay_reader(
        &mut self,
        stream: Index,
        reader: Box<dyn Read + Send>,
        cancel: Option<io::PipeWriter>,
    ) -> io::Result<OpenedPipe> {
        let relay = Relay::reading(reader, self.notifier.clone(), stream)?;
        self.open.insert(stream, Pipe::Relayed(relay, cancel));
        // A thread raises no event before it has been asked to read.
        Ok(OpenedPipe { readable: Some(Readable::UntilBlocked), can_write: false })
    }

    fn relay_writer(&mut self, stream: Index, writer: Box<dyn Write + Send>, piece: usize) -> io::Result<OpenedPipe> {
        let relay = Relay::writing(writer, piece, self.notifier.clone(), stream)?;
        self.open.insert(stream, Pipe::Relayed(relay, None));
        Ok(OpenedPipe { readable: None, can_write: true })
    }

    pub fn close(&mut self, stream: Index) {
        self.open.remove(&stream);
    }

    fn get(&mut self, token: Token) -> io::Result<&mut Pipe> {
        let Token::Stream(stream) = token else { return Err(ErrorKind::NotConnected.into()) };
        Ok(self.open.get_mut(&stream).ok_or(ErrorKind::NotConnected)?)
    }

    pub fn watch(&mut self, token: Token, interest: Interest) -> io::Result<()> {
        match self.get(token)? {
            Pipe::Relayed(..) | Pipe::Duplex { .. } => Ok(()),
            Pipe::Polled(pipe) => pipe.watch(token, interest),
        }
    }

    #[inline(never)]
    pub fn read(&mut self, token: Token, buffer: &mut [u8]) -> io::Result<usize> {
        match self.get(token)? {
            Pipe::Relayed(relay, _) | Pipe::Duplex { reader: relay, .. } => relay.read(buffer),
            Pipe::Polled(pipe) => pipe.read(buffer),
        }
    }

    #[inline(never)]
    pub fn write(&mut self, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.get(token)? {
            Pipe::Relayed(relay, _) | Pipe::Duplex { writer: relay, .. } => relay.write(slices),
            Pipe::Polled(pipe) => pipe.write(slices),
        }
    }

    pub fn unsent(&mut self, token: Token) -> usize {
        match self.get(token) {
            Ok(Pipe::Relayed(relay, _) | Pipe::Duplex { writer: relay, .. }) => relay.unsent(),
            Ok(Pipe::Polled(_)) | Err(_) => 0,
        }
    }

    pub fn shutdown_write(&mut self, token: Token) -> io::Result<()> {
        match self.get(token)? {
            Pipe::Relayed(relay, _) | Pipe::Duplex { writer: relay, .. } => relay.finish(),
            Pipe::Polled(_) => Ok(()),
        }
    }

    pub fn resize(&self, stream: Index, size: TerminalSize) -> io::Result<()> {
        match self.open.get(&stream) {
            Some(Pipe::Polled(pipe)) => pipe.resize(size),
            _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is none")),
        }
    }

    pub fn has_input(&mut self, token: Token) -> bool {
        self.get(token).is_ok_and(|pipe| match pipe {
            Pipe::Relayed(relay, _) | Pipe::Duplex { reader: relay, .. } => relay.may_have_input(),
            Pipe::Polled(pipe) => pipe.has_input(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn collect(&self, events: &mut Vec<Event>) {
        if let Some(streams) = self.notifier.take() {
            let event = |stream| Event::Ready {
                token: Token::Stream(stream),
                readable: Readable::UntilBlocked,
                writable: true,
            };
            // The thread of a stream that has ended may have notified the loop, and the index may be another's by now.
            let is_relayed =
                |stream: &Index| matches!(self.open.get(stream), Some(Pipe::Relayed(..) | Pipe::Duplex { .. }));
            events.extend(streams.into_iter().filter(is_relayed).map(event));
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::driver::os::helper::Poller;
    use crate::driver::{Pipe, Wait};

    #[test]
    fn a_descriptor_that_cannot_be_polled_works_in_both_directions_through_threads() {
        let poll = Arc::new(Poll::new().unwrap());
        let mut pipes = Pipes::new(poll.clone());
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        pipes.relay_ends(0, native::into_blocking(ours.into()).unwrap()).unwrap();
        let mut until_done = |operation: &mut dyn FnMut(&mut Pipes) -> io::Result<usize>| loop {
            match operation(&mut pipes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    poll.wait(&mut poll.spare_batch(), Wait::Forever).unwrap()
                }
                result => return result.unwrap(),
            }
        };
        let mut buffer = [0; 4];
        assert_eq!(until_done(&mut |pipes| pipes.write(Token::Stream(0), &[IoSlice::new(b"ping")])), 4);
        theirs.read_exact(&mut buffer).and_then(|()| theirs.write_all(b"pong")).unwrap();
        drop(theirs);
        assert_eq!([(); 2].map(|()| until_done(&mut |pipes| pipes.read(Token::Stream(0), &mut buffer))), [4, 0]);
        assert_eq!(&buffer, b"pong");
    }

    #[test]
    fn the_late_answer_of_a_closed_pipes_thread_is_no_event_for_its_successor() {
        let poll = Arc::new(Poll::new().unwrap());
        let mut pipes = Pipes::new(poll.clone());
        pipes.open(0, Pipe::reader(&b"late"[..]).0).unwrap();
        assert_eq!(pipes.read(Token::Stream(0), &mut [0; 4]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        while !poll.was_woken() {
            poll.wait(&mut poll.spare_batch(), Wait::Forever).unwrap();
        }
        pipes.close(0);

        let (reader, _writer) = io::pipe().unwrap();
        pipes.open(0, Pipe::from(reader).0).unwrap();
        let mut events = Vec::new();
        pipes.collect(&mut events);
        assert!(events.is_empty(), "{events:?}");
    }
}
