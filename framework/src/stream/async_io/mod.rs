//! Streams that a future reads and writes. A future has no context, so it works on buffers that it shares with the
//! loop, and a notice has the loop act on them.
//!
//! The rest of the stream code meets a future in four places: a call that ends the output, an event, input, and
//! the outcome.

mod shared;
mod stream;

pub use stream::AsyncStream;

use super::close::CloseReason;
use super::conn::Conn;
use super::input::{ReadEvent, Reader};
use super::output::Payload;
use crate::base::error::{Error, Result};
use crate::sync::remote::Notice;
use shared::{AsyncShared, CloseRequest, Status};
use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::task::Waker;

pub(super) type AsyncHandle = Rc<RefCell<AsyncShared>>;

/// Wakers run after the borrow has ended, since they are users' code.
fn change_and_wake<W: IntoIterator<Item = Waker>>(future: &AsyncHandle, change: impl FnOnce(&mut AsyncShared) -> W) {
    let wakers = change(&mut future.borrow_mut());
    for waker in wakers {
        waker.wake();
    }
}

impl Conn<'_> {
    pub fn add_future(&mut self) -> Result<AsyncStream, Error> {
        self.check_open()?;
        if !self.stream.kind.carries_bytes() {
            return Err(Error::invalid(format_args!("{} is {}", self.id(), self.stream.kind.noun())));
        }
        if self.stream.pipeline.future().is_some() {
            return Err(Error::invalid(format_args!("{} has an `AsyncStream` already", self.id())));
        }
        let shared = AsyncShared::new(self.notifier(), self.stream.input.is_finished(), self.shared.pool.clone());
        let future = Rc::new(RefCell::new(shared));
        self.stream.pipeline.set_future(Some(future.clone()));
        self.stream.output.stop_gathering();
        // The future is woken by the same event.
        self.set_wants_on_write(true);
        self.set_framing(None);
        self.update_future();
        Ok(AsyncStream::new(self.id(), future))
    }

    /// A waker that leads to `serve_future`.
    fn notifier(&self) -> Waker {
        self.shared.remote.waker(Notice::AsyncIo, self.key)
    }

    /// Carries out what the future has asked for.
    pub fn serve_future(&mut self) {
        let Some(future) = self.stream.pipeline.future().cloned() else { return };
        future.borrow_mut().set_notifier(self.notifier());
        let has_made_room = future.borrow_mut().take_hold_if_drained();
        if has_made_room {
            self.release_hold();
        }
        let request = future.borrow().close_request();
        self.with_future_in_step(|conn| match request {
            CloseRequest::None => {}
            CloseRequest::ShutdownWrite => conn.shutdown_write(),
            CloseRequest::Close => conn.close(),
        });
    }

    /// Runs `operation` after what the future has written, and then shows the future the result.
    pub(super) fn with_future_in_step<T>(&mut self, operation: impl FnOnce(&mut Self) -> T) -> T {
        if let Some(future) = self.stream.pipeline.future() {
            let output = future.borrow_mut().take_output();
            if !output.is_empty() {
                self.shared.driver.note_output(self.id(), crate::driver::Output::Write, output.as_slice());
                self.write_bytes(None, Payload::Borrowed(output.as_slice()));
            }
        }
        let result = operation(self);
        self.update_future();
        result
    }

    /// Shows the future what has become of the stream. False if there is none.
    #[inline]
    pub(super) fn update_future(&self) -> bool {
        let Some(future) = self.stream.pipeline.future() else { return false };
        let status = self.status();
        change_and_wake(future, |shared| shared.set_status(status));
        true
    }

    fn status(&self) -> Status {
        let output = &self.stream.output;
        let failure = match self.reason() {
            Some(CloseReason::Failed(error)) => Some((error.io_kind(), error.to_string())),
            Some(CloseReason::Aborted) => Some((io::ErrorKind::ConnectionAborted, "aborted".into())),
            _ => None,
        };
        Status {
            queued: output.queued(),
            high_mark: self.high_mark(),
            takes_writes: output.takes_writes(),
            is_closed: !self.stream.is_open(),
            is_finishing_late: self.stream.kind.may_finish_late() && output.can_send(),
            failure,
        }
    }

    /// Gives the future the input that the owner would have had. Returns the first event that is still for the owner.
    #[inline(never)]
    pub(super) fn feed_future(&mut self, mut event: ReadEvent, reader: &mut Reader) -> Option<ReadEvent> {
        let future = self.stream.pipeline.future()?.clone();
        loop {
            match event {
                ReadEvent::Data(payload) => {
                    change_and_wake(&future, |shared| shared.add_input(&reader.lent()[payload]));
                    let is_full = future.borrow_mut().take_hold_if_full();
                    if is_full {
                        self.hold();
                    }
                    reader.consume_lent();
                }
                ReadEvent::Eof => {
                    change_and_wake(&future, AsyncShared::end_input);
                    self.with_future_in_step(Self::after_eof);
                    return None;
                }
                other => return Some(other),
            }
            event = self.next_for_owner(reader)?;
        }
    }

    /// The loop will not act for the future again.
    pub(super) fn detach_future(&mut self) {
        let Some(future) = self.stream.pipeline.future().cloned() else { return };
        self.update_future();
        self.stream.pipeline.set_future(None);
        future.borrow_mut().detach(self.discarded() > 0);
    }
}
