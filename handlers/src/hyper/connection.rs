//! One client's connection. hyper is polled inside the stream's callbacks, so most requests are answered in `on_read`.

use super::activity::Activity;
use super::io::Io;
use super::protocol::Protocol;
use super::server::ServerMessage;
use super::service::{Dates, Guarded, Requests, Routes};
use super::shared_frames::SharedFrames;
use super::upgrade::Agreed;
use super::wake::Wakeup;
use crate::panic::panic_error;
use maypole::{Context, Drained, Error, ErrorKind, Scope, Sleep, StreamId};
use std::future::poll_fn;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::Duration;
use tokio::task::coop::unconstrained;

/// How much hyper may put in the stream's queue.
const MOST_QUEUED: usize = 64 * 1024;

const REQUEST_TIMED_OUT: &str = "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// Buffers that a server lends to the connection that it polls, so that an idle one has none.
#[derive(Default)]
pub(super) struct Spares {
    input: Vec<u8>,
    output: Vec<u8>,
}

/// How hyper's part in a connection has ended.
pub(super) enum End {
    Closed,
    Failed(Error),
    /// A response is cut short, and must not look whole.
    Broken(Error),
    /// With the input after the request.
    Upgraded(Agreed, Vec<u8>),
}

/// How far a client has come with making requests and taking responses. Pings do not count.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Progress {
    steps: u64,
    taken: u64,
}

impl Progress {
    /// False if `latest` is no further.
    pub fn advance_to(&mut self, latest: Self) -> bool {
        mem::replace(self, latest.max(*self)) < latest
    }
}

pub(super) fn client_has_left() -> Error {
    Error::new(ErrorKind::Truncated, "HTTP: the client left before its response")
}

pub(super) struct Connection<S: Routes> {
    stream: StreamId,
    protocol: Protocol<S>,
    io: Io,
    requests: Rc<Requests>,
    wakeup: Arc<Wakeup>,
    waker: Waker,
    /// Ends when a full queue has room again.
    flushed: Option<Drained>,
    is_paused: bool,
    is_shutting_down: bool,
    /// An EOF now would look like the end of a body.
    needs_reset: bool,
    /// What the close is to report, though hyper ends without an error.
    failure: Option<Error>,
    /// The end of the time for the rest of an upload that has been answered.
    discard_deadline: Option<Sleep>,
    /// How often input has counted as progress.
    input_steps: u64,
    /// Input that hyper has taken and may still hold.
    taken: usize,
    /// What the memory budget was last told.
    counted: usize,
    written: u64,
    /// How much of that lies up to the end of the latest part of a response.
    responses_end: u64,
}

impl<S: Routes> Connection<S> {
    pub fn new(
        cx: &Context<ServerMessage>,
        stream: StreamId,
        service: S,
        request_timeout: Duration,
        frames: SharedFrames,
    ) -> Self {
        let activity = Rc::new(Activity::new(cx.clock(), request_timeout, frames));
        let requests = Rc::new(Requests {
            activity,
            has_upload: false.into(),
            is_old: false.into(),
            upgrade: None.into(),
            is_abandoned: false.into(),
            dates: Dates::new(cx),
        });
        let io = Io::default();
        let wakeup = Wakeup::new(cx.address(), stream);
        Self {
            stream,
            protocol: Protocol::Unknown(Guarded { service, requests: requests.clone() }, io.clone()),
            io,
            requests,
            waker: wakeup.clone().into(),
            wakeup,
            flushed: None,
            is_paused: false,
            is_shutting_down: false,
            needs_reset: false,
            failure: None,
            discard_deadline: None,
            input_steps: 0,
            taken: 0,
            counted: 0,
            written: 0,
            responses_end: 0,
        }
    }

    pub fn add_input(&mut self, data: &[u8], spares: &mut Spares) {
        if self.is_discarding() {
            self.input_steps += 1;
            return;
        }
        // A head that begins just before the idle timeout must have time to end.
        if !self.protocol.is_http2() && !self.holds_input() {
            self.input_steps += 1;
        }
        let mut buffers = self.io.0.borrow_mut();
        if buffers.input.is_empty() {
            buffers.input = mem::take(&mut spares.input);
        }
        buffers.input.extend_from_slice(data);
    }

    pub fn end_input(&mut self) {
        self.io.0.borrow_mut().has_eof = true;
    }

    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down
    }

    fn holds_input(&self) -> bool {
        self.taken > 0 || !self.io.0.borrow().unread().is_empty()
    }

    fn is_discarding(&self) -> bool {
        self.discard_deadline.is_some()
    }

    /// Takes no more requests, and ends if none is under way. An HTTP/2 client may have sent a request before it saw
    /// our GOAWAY, so its connection ends only when it has acknowledged that, or at the next call.
    pub fn shut_down(&mut self, cx: &mut Scope, spares: &mut Spares) -> Poll<End> {
        let is_first_call = !mem::replace(&mut self.is_shutting_down, true);
        if is_first_call {
            self.protocol.shut_down();
        }
        let polled = self.poll(cx, spares);
        let is_crossing = is_first_call && self.protocol.is_http2();
        // h2 keeps the last small frames of a response in a buffer of its own.
        let has_unsent = cx.is_shutting_down() && self.io.0.borrow().is_blocked;
        if polled.is_ready() || is_crossing || has_unsent || self.is_busy() || self.has_unfinished_response() {
            return polled;
        }
        // hyper would wait on for the rest of a head, or for the answer to its ping.
        Poll::Ready(self.close())
    }

    /// Shuts down because the client has made no request.
    pub fn time_out(&mut self, cx: &mut Scope, spares: &mut Spares, error: Error) -> Poll<End> {
        self.failure.get_or_insert(error);
        if self.protocol.is_http2() {
            return self.shut_down(cx, spares);
        }
        if !self.take_unread().trim_ascii().is_empty() {
            cx.write(self.stream, REQUEST_TIMED_OUT);
        }
        Poll::Ready(self.close())
    }

    /// Ends hyper's part, and returns the input that it has not parsed.
    fn take_unread(&mut self) -> Vec<u8> {
        let mut unread = self.protocol.take_unread();
        unread.extend(self.io.0.borrow().unread());
        unread
    }

    /// Whether the client is waiting for a route or a body.
    pub fn is_busy(&self) -> bool {
        self.requests.activity.waited_for.get() > 0
    }

    /// Whether the loop keeps a head waiting, and not because the client does not read. In HTTP/2 it could be pings for
    /// ever.
    pub fn is_held_back(&self, cx: &Scope) -> bool {
        let is_reading = !self.has_unfinished_response() && cx.queued(self.stream) == 0;
        cx.has_backpressure(self.stream) && is_reading && !self.protocol.is_http2()
    }

    pub fn has_unfinished_response(&self) -> bool {
        let activity = &self.requests.activity;
        activity.open_bodies.get() + activity.unsent.get() > 0
    }

    pub fn progress(&self, cx: &Scope) -> Progress {
        let delivered = self.written.saturating_sub((cx.queued(self.stream) + cx.in_transit(self.stream)) as u64);
        Progress { steps: self.requests.activity.steps() + self.input_steps, taken: delivered.min(self.responses_end) }
    }

    /// Lets hyper do all that it can.
    pub fn poll(&mut self, cx: &mut Scope, spares: &mut Spares) -> Poll<End> {
        if self.is_discarding() {
            return self.poll_discard(cx);
        }
        // A paused stream stays open after its peer has gone, and a body would be made for nobody.
        if !cx.can_write(self.stream) {
            return Poll::Ready(End::Broken(client_has_left()));
        }
        let mut buffers = self.io.0.borrow_mut();
        buffers.output = mem::take(&mut spares.output);
        buffers.room = MOST_QUEUED.saturating_sub(cx.queued(self.stream));
        buffers.is_blocked = false;
        let consumed_before = buffers.consumed;
        drop(buffers);

        let steps_before = self.requests.activity.steps();
        let polled = catch_unwind(AssertUnwindSafe(|| self.poll_protocol(cx.is_shutting_down())));

        let mut buffers = self.io.0.borrow_mut();
        let has_written = !buffers.output.is_empty();
        if has_written {
            cx.write(self.stream, &buffers.output);
            self.written += buffers.output.len() as u64;
            if self.requests.activity.steps() != steps_before {
                self.responses_end = self.written;
            }

            buffers.output.clear();
        }
        spares.output = mem::take(&mut buffers.output);
        self.taken += buffers.consumed - consumed_before;
        let is_blocked = buffers.is_blocked;
        let has_eof = buffers.has_eof;
        drop(buffers);

        let needs_reset = self.requests.is_old.get() && self.has_unfinished_response();
        if mem::replace(&mut self.needs_reset, needs_reset) != needs_reset {
            let _ = cx.configure(self.stream, |options| options.reset_unless_closed(needs_reset));
        }
        match polled {
            Err(panic) => return Poll::Ready(End::Broken(panic_error("a connection", &*panic))),
            Ok(Poll::Ready(result)) => return self.finish(cx, result),
            Ok(Poll::Pending) => {}
        }
        // After the client's EOF, give up on a response body that is waiting. It may be an event stream, which never
        // ends by itself.
        if has_eof && self.is_busy() && self.has_unfinished_response() {
            return Poll::Ready(self.fail(client_has_left()));
        }
        if is_blocked {
            self.wait_for_room(cx);
        } else if let Some(upgrade) = self.requests.upgrade.take() {
            // The new owner would never learn of it.
            if has_eof && upgrade.awaits_eof() {
                return Poll::Ready(End::Failed(client_has_left()));
            }
            return Poll::Ready(End::Upgraded(upgrade, self.take_unread()));
        }
        self.keep_unread(cx, spares);
        self.count_memory(cx, has_written);
        Poll::Pending
    }

    fn poll_protocol(&mut self, is_loop_shutting_down: bool) -> Poll<hyper::Result<()>> {
        let cx = &mut task::Context::from_waker(&self.waker);
        let mut poll_once = |cx: &mut task::Context<'_>| {
            // So the GOAWAY goes ahead of the reset, and the client does not try here again.
            if self.requests.is_abandoned.get() {
                self.protocol.shut_down();
            }
            let polled = self.protocol.poll(cx);
            // A client that has only just connected still gets its first answer.
            if polled.is_pending()
                && is_loop_shutting_down
                && self.requests.activity.steps() > 0
                && !mem::replace(&mut self.is_shutting_down, true)
            {
                self.protocol.shut_down();
                return self.protocol.poll(cx);
            }
            polled
        };
        // A loop inside `block_on` never yields to tokio, so routes that use its channels would spend its budget for good.
        self.wakeup.poll_while_woken(|| Pin::new(&mut unconstrained(poll_fn(&mut poll_once))).poll(cx))
    }

    fn fail(&self, error: Error) -> End {
        if self.has_unfinished_response() { End::Broken(error) } else { End::Failed(error) }
    }

    fn close(&mut self) -> End {
        self.failure.take().map_or(End::Closed, End::Failed)
    }

    /// hyper has ended. A client that reads only after it has sent everything would lose its response if the socket
    /// closed now (RFC 9112, section 9.6), so the rest of its request is discarded first.
    fn finish(&mut self, cx: &mut Scope, result: hyper::Result<()>) -> Poll<End> {
        let is_refused = result.as_ref().is_err_and(hyper::Error::is_parse) && !self.protocol.is_http2();
        let may_be_sending = (is_refused || self.requests.has_upload.get()) && !self.io.0.borrow().has_eof;
        match self.end_with(result) {
            End::Closed if may_be_sending => {}
            End::Failed(error) if may_be_sending => self.failure = Some(error),
            end => return Poll::Ready(end),
        }
        self.protocol = Protocol::Ended;
        self.io.0.take();
        self.taken = 0;
        cx.set_buffered(self.stream, 0);
        cx.resume(self.stream);
        cx.shutdown_write(self.stream);
        self.poll_discard(cx)
    }

    fn poll_discard(&mut self, cx: &Scope) -> Poll<End> {
        if self.is_shutting_down || cx.is_shutting_down() || self.io.0.borrow().has_eof {
            return Poll::Ready(self.close());
        }
        let cx = &mut task::Context::from_waker(&self.waker);
        self.requests.activity.poll_timeout(&mut self.discard_deadline, cx).map(|()| self.close())
    }

    fn end_with(&mut self, result: hyper::Result<()>) -> End {
        let Err(error) = result else { return self.close() };
        let kind = if error.is_user() {
            ErrorKind::Custom
        } else if error.is_incomplete_message() || self.io.0.borrow().has_eof {
            ErrorKind::Truncated
        } else if error.is_parse_too_large() {
            ErrorKind::FrameTooLong
        } else {
            ErrorKind::Protocol
        };
        let error = Error::new(kind, "HTTP").caused_by(error);
        if kind == ErrorKind::Custom { End::Broken(error) } else { self.fail(error) }
    }

    fn wait_for_room(&mut self, cx: &mut Scope) {
        self.flushed = cx.flushed(self.stream);
        let mut cx = task::Context::from_waker(&self.waker);
        if self.flushed.as_mut().is_none_or(|flushed| Pin::new(flushed).poll(&mut cx).is_ready()) {
            self.waker.wake_by_ref();
        }
    }

    /// The stream is paused until hyper has taken all input.
    fn keep_unread(&mut self, cx: &mut Scope, spares: &mut Spares) {
        let mut buffers = self.io.0.borrow_mut();
        let has_unread = !buffers.unread().is_empty();
        if !has_unread && !buffers.input.is_empty() {
            buffers.consumed = 0;
            buffers.input.clear();
            spares.input = mem::take(&mut buffers.input);
        } else if buffers.input.capacity() > 2 * buffers.unread().len() {
            buffers.input = buffers.unread().to_vec();
            buffers.consumed = 0;
        }
        let needs_pause = has_unread && !matches!(self.protocol, Protocol::Unknown(..));
        match (mem::replace(&mut self.is_paused, needs_pause), needs_pause) {
            (false, true) => cx.pause(self.stream),
            (true, false) => cx.resume(self.stream),
            _ => {}
        }
    }

    /// hyper does not say how much input it holds. So all that it has taken counts, up to what it can hold, until it
    /// has answered every request.
    fn count_memory(&mut self, cx: &mut Scope, has_written: bool) {
        let activity = &self.requests.activity;
        let has_answered_all = has_written && !self.is_busy() && !self.has_unfinished_response();
        let limit = if has_answered_all { 0 } else { self.protocol.input_limit(activity.uploads.get()) };
        self.taken = self.taken.min(limit);
        let held = self.taken + self.io.0.borrow().input.len() + activity.unsent.get() + activity.request_memory.get();
        if mem::replace(&mut self.counted, held) != held {
            cx.set_buffered(self.stream, held);
        }
    }
}
