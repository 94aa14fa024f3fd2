//! One QUIC stream, as the loop's streams use it.

use super::connection::Connection;
use super::info::Loss;
use super::memory::Unacknowledged;
use crate::base::quic_close::QuicClose;
use crate::base::table::Key;
use crate::driver::CloseMode;
use crate::stream::Channel;
use crate::stream::Session;
use quinn_proto::{Dir, FinishError, ReadError, StreamId, VarInt, WriteError};
use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

/// The code of an abort or a failure, unless the handler gives one.
pub(super) const FAILURE: VarInt = VarInt::from_u32(1);
pub(super) const SUCCESS: VarInt = VarInt::from_u32(0);
const SHORTEST_PIECE: usize = 256;
const LONGEST_PIECE: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    MayHaveMore,
    Drained,
    /// quinn tells of the end only once.
    Finished,
    Reset(VarInt),
}

pub(super) struct Stream {
    pub connection: Rc<Connection>,
    pub key: Key,
    /// `None` until the handshake is over, and the peer's limit has room.
    pub id: Cell<Option<StreamId>>,
    dir: Dir,
    input: Cell<Input>,
    is_finished: Cell<bool>,
    output: Unacknowledged,
    pub abort_code: Cell<VarInt>,
    /// How much to offer quinn at once. It keeps the whole of a piece of which it takes only part.
    piece: Cell<usize>,
    /// The connection's `opened` and `freed_output` at the last `is_nearer_its_turn`.
    marks: Cell<(u64, u64)>,
    /// Since then the peer has given credit that it could use, even if another stream took it.
    pub had_credit: Cell<bool>,
}

impl Stream {
    pub fn new(connection: Rc<Connection>, key: Key, dir: Dir, id: Option<StreamId>) -> Rc<Self> {
        Rc::new(Self {
            marks: Cell::new(marks(&connection, dir)),
            had_credit: Cell::new(false),
            dir,
            connection,
            key,
            id: Cell::new(id),
            input: Cell::new(if id.is_some() { Input::MayHaveMore } else { Input::Drained }),
            is_finished: Cell::new(false),
            output: Unacknowledged::default(),
            abort_code: Cell::new(FAILURE),
            piece: Cell::new(LONGEST_PIECE / 4),
        })
    }

    pub fn note_readable(&self) {
        if self.input.get() == Input::Drained {
            self.input.set(Input::MayHaveMore);
        }
    }

    pub fn is_all_read(&self) -> bool {
        self.input.get() != Input::MayHaveMore
    }

    /// One that still writes finds out by itself.
    pub fn on_stopped(&self, code: VarInt) {
        if self.is_finished.get() {
            self.give_up_output(code);
        }
    }

    fn give_up_output(&self, code: VarInt) {
        if let Some(id) = self.id.get() {
            self.connection.give_up_output(id, code);
        }
    }

    /// For a stream that can be written.
    fn stop_code(&self) -> Option<VarInt> {
        self.with(|protocol, id| protocol.send_stream(id).stopped().ok()?).flatten()
    }

    /// Why an operation cannot go on now.
    fn blocked(&self) -> io::Error {
        self.connection.error_for_streams().unwrap_or(ErrorKind::WouldBlock.into())
    }

    /// `None` if the stream is not open yet.
    fn with<T>(&self, operation: impl FnOnce(&mut quinn_proto::Connection, StreamId) -> T) -> Option<T> {
        let id = self.id.get()?;
        self.connection.with_protocol(|protocol| operation(protocol, id))
    }

    /// Returns how many bytes it has copied, what is to come, and whether the peer is to be given more credit.
    fn copy_input(protocol: &mut quinn_proto::Connection, id: StreamId, buffer: &mut [u8]) -> (usize, Input, bool) {
        let mut stream = protocol.recv_stream(id);
        let Ok(mut chunks) = stream.read(true) else { return (0, Input::Finished, false) };
        let mut count = 0;
        let rest = loop {
            if count == buffer.len() {
                break Input::MayHaveMore;
            }
            match chunks.next(buffer.len() - count) {
                Ok(Some(chunk)) => {
                    buffer[count..][..chunk.bytes.len()].copy_from_slice(&chunk.bytes);
                    count += chunk.bytes.len();
                }
                Ok(None) => break Input::Finished,
                Err(ReadError::Blocked) => break Input::Drained,
                Err(ReadError::Reset(code)) => break Input::Reset(code),
            }
        };
        (count, rest, chunks.finalize().should_transmit())
    }

    /// Returns how much there was, which `stop` would not tell.
    fn discard_input(protocol: &mut quinn_proto::Connection, id: StreamId) -> usize {
        let mut stream = protocol.recv_stream(id);
        let Ok(mut chunks) = stream.read(true) else { return 0 };
        let count = std::iter::from_fn(|| chunks.next(usize::MAX).ok()?).map(|chunk| chunk.bytes.len()).sum();
        let _ = chunks.finalize();
        count
    }

    fn write_piece(&self, slices: &[IoSlice<'_>]) -> Result<usize, WriteError> {
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        let len = total.min(self.piece.get());
        let mut piece = Vec::with_capacity(len);
        for slice in slices {
            piece.extend_from_slice(&slice[..slice.len().min(len - piece.len())]);
        }
        let piece = self.connection.memory.count_output(piece, Some(self.output.clone()));
        let written = self.with(|protocol, id| protocol.send_stream(id).write_chunks(&mut [piece]));
        let count = written.unwrap_or(Err(WriteError::Blocked))?.bytes;
        if count < len {
            self.piece.set(count.max(SHORTEST_PIECE));
        } else if len < total {
            self.piece.set((2 * len).min(LONGEST_PIECE));
        }
        Ok(count)
    }
}

fn marks(connection: &Connection, dir: Dir) -> (u64, u64) {
    (connection.streams.borrow().opened[dir as usize], connection.memory.freed_output())
}

pub(super) fn stopped(code: VarInt) -> io::Error {
    QuicClose::for_stream(ErrorKind::BrokenPipe, code)
}

fn reset(code: VarInt) -> io::Error {
    QuicClose::for_stream(ErrorKind::ConnectionReset, code)
}

impl Channel for Stream {
    fn session(&self) -> &dyn Session {
        &*self.connection
    }

    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.input.get() == Input::MayHaveMore {
            let copied = self.with(|protocol, id| Self::copy_input(protocol, id, buffer));
            let (count, rest, has_new_credit) = copied.unwrap_or((0, Input::Drained, false));
            self.input.set(rest);
            self.connection.memory.note_read(count);
            if count > 0 || has_new_credit {
                self.connection.schedule();
            }
            if count > 0 {
                return Ok(count);
            }
        }
        match self.input.get() {
            Input::Finished => Ok(0),
            Input::Reset(code) => Err(reset(code)),
            Input::MayHaveMore | Input::Drained => Err(self.blocked()),
        }
    }

    fn may_have_input(&self) -> bool {
        self.input.get() != Input::Drained || self.connection.is_lost()
    }

    fn is_closed_by_peer(&self) -> bool {
        matches!(*self.connection.loss.borrow(), Some(Loss::ClosedByPeer(_)))
    }

    fn is_nearer_its_turn(&self) -> bool {
        let (opened, freed) = marks(&self.connection, self.dir);
        let (opened_before, freed_before) = self.marks.replace((opened, freed));
        let is_window_full = self.connection.memory.output() >= self.connection.send_window.get();
        let is_moving = self.had_credit.take() || is_window_full && freed > freed_before;
        if self.id.get().is_none() { opened > opened_before } else { is_moving }
    }

    fn take_error(&self) -> Option<io::Error> {
        let can_read = matches!(self.input.get(), Input::MayHaveMore | Input::Drained);
        let from_peer = self.with(|protocol, id| {
            let is_ours = id.initiator() == protocol.side();
            let is_two_way = id.dir() == Dir::Bi;
            if can_read
                && (is_two_way || !is_ours)
                && let Ok(Some(code)) = protocol.recv_stream(id).received_reset()
            {
                self.input.set(Input::Reset(code));
            }
            let can_write = !self.is_finished.get() && (is_two_way || is_ours);
            can_write.then(|| protocol.send_stream(id).stopped().ok()?).flatten()
        });
        if let Input::Reset(code) = self.input.get() {
            self.connection.schedule();
            return Some(reset(code));
        }
        // A stop leaves the input whole, and must not hide a failure that does not.
        let has_failed = self.connection.is_lost() && !self.is_closed_by_peer();
        from_peer.flatten().filter(|_| !has_failed).map(stopped).or_else(|| self.connection.error_for_streams())
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.connection.schedule();
        self.write_piece(slices).map_err(|error| match error {
            // quinn looks at the connection's window first, and may never report a stopped stream as writable.
            WriteError::Blocked => self.stop_code().map_or_else(|| self.blocked(), stopped),
            WriteError::Stopped(code) => stopped(code),
            WriteError::ClosedStream => ErrorKind::BrokenPipe.into(),
        })
    }

    fn unsent(&self) -> usize {
        let unsent = self.output.load(Relaxed);
        if unsent == 0 || self.connection.is_lost() || self.stop_code().is_some() { 0 } else { unsent }
    }

    fn shutdown_write(&self) -> io::Result<()> {
        self.connection.schedule();
        match self.with(|protocol, id| protocol.send_stream(id).finish()).ok_or_else(|| self.blocked())? {
            Err(FinishError::Stopped(code)) => self.give_up_output(code),
            Ok(()) | Err(FinishError::ClosedStream) => {}
        }
        self.is_finished.set(true);
        Ok(())
    }

    fn close(&self, mode: CloseMode) {
        self.with(|protocol, id| {
            let is_ours = id.initiator() == protocol.side();
            let is_two_way = id.dir() == Dir::Bi;
            // Only a proper close finishes the output, so that half a reply never looks whole.
            let is_clean = mode == CloseMode::Fin && (self.is_finished.get() || !is_two_way && !is_ours);
            if !is_clean && (is_two_way || is_ours) {
                let _ = protocol.send_stream(id).reset(self.abort_code.get());
            }
            if is_two_way || !is_ours {
                if self.input.get() != Input::Finished {
                    self.connection.memory.note_read(Self::discard_input(protocol, id));
                    self.connection.memory.note_dropped_input();
                }
                let _ = protocol.recv_stream(id).stop(if is_clean { SUCCESS } else { self.abort_code.get() });
            }
        });
        self.connection.remove_stream(self);
    }
}
