//! The buffers between a stream and its future.

use crate::buffer::{Buffer, Pool};
use crate::sync::asker::Asker;
use std::task::{Context, Poll, Waker, ready};
use std::{io, mem};

/// The stream is paused while this much input waits for the future.
const INPUT_MARK: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CloseRequest {
    None,
    ShutdownWrite,
    Close,
}

/// What the stream was like when the loop last looked.
#[derive(Default)]
pub(crate) struct Status {
    pub queued: usize,
    pub high_mark: usize,
    pub takes_writes: bool,
    pub is_closed: bool,
    /// A close is not done yet, even with nothing queued.
    pub is_finishing_late: bool,
    pub failure: Option<(io::ErrorKind, String)>,
}

pub(crate) struct AsyncShared {
    input: Buffer,
    /// What the `AsyncStream` has taken of that, and the future has not read.
    pub(super) taken: usize,
    has_eof: bool,
    has_had_input: bool,
    holds_stream: bool,
    reader: Option<Waker>,
    asker: Asker,

    output: Buffer,
    close_request: CloseRequest,
    writer: Option<Waker>,

    /// Has the loop look at this. It is taken until the loop has done so.
    notifier: Option<Waker>,
    status: Status,
    pool: Pool,
}

/// The future's side.
impl AsyncShared {
    /// All the input there is, which is none at EOF.
    pub(super) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Buffer>> {
        if self.holds_stream {
            self.notify_loop();
        }
        if !self.input.is_empty() || self.has_eof {
            self.taken = self.input.len();
            return Poll::Ready(Ok(mem::take(&mut self.input)));
        }
        if self.status.is_closed {
            return Poll::Ready(Err(self.error(io::ErrorKind::ConnectionAborted)));
        }
        self.reader = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn poll_write(&mut self, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if !self.status.takes_writes || self.close_request != CloseRequest::None {
            return Poll::Ready(Err(self.error(io::ErrorKind::BrokenPipe)));
        }
        let room = self.status.high_mark.max(1).saturating_sub(self.unsent());
        if room == 0 {
            self.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let taken = &data[..data.len().min(room)];
        self.output.append(taken, &self.pool);
        self.notify_loop();
        Poll::Ready(Ok(taken.len()))
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.status.failure.is_some() {
            return Poll::Ready(Err(self.error(io::ErrorKind::BrokenPipe)));
        }
        if self.unsent() == 0 {
            return Poll::Ready(Ok(()));
        }
        self.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.request(CloseRequest::ShutdownWrite);
        ready!(self.poll_flush(cx))?;
        if !self.status.is_finishing_late {
            return Poll::Ready(Ok(()));
        }
        self.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn request(&mut self, request: CloseRequest) {
        if request > self.close_request {
            self.close_request = request;
            self.notify_loop();
        }
    }

    fn unsent(&self) -> usize {
        self.status.queued + self.output.len()
    }

    fn notify_loop(&mut self) {
        if let Some(notifier) = self.notifier.take() {
            notifier.wake();
        }
    }

    fn error(&self, otherwise: io::ErrorKind) -> io::Error {
        match &self.status.failure {
            Some((kind, message)) => io::Error::new(*kind, message.clone()),
            None => io::Error::new(otherwise, "the stream was closed"),
        }
    }
}

/// The loop's side. A waker that is returned must be woken.
impl AsyncShared {
    pub fn new(notifier: Waker, has_eof: bool, pool: Pool) -> Self {
        Self {
            input: Buffer::default(),
            taken: 0,
            has_eof,
            has_had_input: false,
            holds_stream: false,
            reader: None,
            asker: Asker::default(),
            output: Buffer::default(),
            close_request: CloseRequest::None,
            writer: None,
            notifier: Some(notifier),
            status: Status::default(),
            pool,
        }
    }

    pub fn set_notifier(&mut self, notifier: Waker) {
        self.notifier = Some(notifier);
    }

    pub fn unread(&self) -> usize {
        self.input.len() + self.taken
    }

    /// The future has been given input, and either is not yet waiting for more or has a request under way.
    pub fn is_answering(&self) -> bool {
        self.has_had_input && (self.reader.is_none() || self.asker.has_requests())
    }

    pub fn has_waiting_writer(&self) -> bool {
        self.writer.is_some()
    }

    pub fn asker(&self) -> Asker {
        self.asker.clone()
    }

    pub fn close_request(&self) -> CloseRequest {
        self.close_request
    }

    pub fn take_output(&mut self) -> Buffer {
        mem::take(&mut self.output)
    }

    pub fn set_status(&mut self, mut status: Status) -> impl Iterator<Item = Waker> + use<> {
        status.failure = status.failure.or(self.status.failure.take());
        self.status = status;
        let reader = self.reader.take_if(|_| self.status.is_closed);
        reader.into_iter().chain(self.writer.take())
    }

    pub fn add_input(&mut self, data: &[u8]) -> Option<Waker> {
        self.input.append(data, &self.pool);
        self.has_had_input = true;
        self.reader.take()
    }

    pub fn end_input(&mut self) -> Option<Waker> {
        self.has_eof = true;
        self.reader.take()
    }

    /// True if the stream is to be paused now.
    pub fn take_hold_if_full(&mut self) -> bool {
        self.input.len() >= INPUT_MARK && !mem::replace(&mut self.holds_stream, true)
    }

    /// True if that pause is to end now.
    pub fn take_hold_if_drained(&mut self) -> bool {
        self.input.len() < INPUT_MARK && mem::take(&mut self.holds_stream)
    }

    /// Follows the last `set_status`.
    pub fn detach(&mut self, has_lost_output: bool) {
        self.notifier = None;
        self.status.queued = 0;
        self.status.is_finishing_late = false;
        if has_lost_output || !self.output.is_empty() {
            let failure = (io::ErrorKind::BrokenPipe, "the stream ended with output unsent".into());
            self.status.failure.get_or_insert(failure);
        }
    }
}
