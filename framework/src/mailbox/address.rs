//! The way to send to a handler.

use super::backpressure::{self, Obstacle};
use super::congestion::Sender;
use super::queue::MailboxSender;
use super::room::Room;
use super::shared::MailboxShared;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::HandlerId;
use crate::base::threading::{park_timeout, thread};
use crate::sync::park::{has_spare_send, is_in_loop, unparker, use_spare_send};
use crate::sync::reply::{Reply, Response, oneshot};
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// How often a thread that waits for its message's delivery checks whether that still matters.
const CONGESTION_CHECK: Duration = Duration::from_secs(1);

/// Sends messages to one handler, from any thread if `M` is `Send`.
///
/// Messages from one sender arrive in order. An address does not keep its handler alive.
pub struct Address<M>(pub(crate) Arc<MailboxSender<M>>);

impl<M> Address<M> {
    /// The handler behind this address.
    pub fn id(&self) -> HandlerId {
        self.shared().id
    }

    /// Whether the handler [drains](crate::Scope::stop_when_drained) for a shutdown, or is past that.
    ///
    /// It is meant for [producers](crate::Scope::spawn_producer) and threads. A flight recorder does not keep it, so in a
    /// callback use [`is_shutting_down`](crate::Scope::is_shutting_down).
    pub fn is_draining(&self) -> bool {
        self.shared().is_draining()
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<MailboxShared> {
        &self.0.shared
    }
}

impl<M: 'static> Address<M> {
    /// Queues `message` for [`Handler::on_message`](crate::Handler::on_message), and never blocks.
    ///
    /// If a send from a stream's `on_read` leaves the mailbox above its high-water mark, the loop pauses that stream
    /// until the mailbox drains. This also works when the mailbox is on another loop. A mailbox also counts as above
    /// its mark while messages have started thousands of [requests](crate::Scope::spawn_request) that have not ended.
    /// The stream is also paused if the message leads to a pipe, an outbound connection or a mailbox that is far behind.
    ///
    /// The error contains the message. To use `?` when the message is not `Send` and `Sync`, add
    /// `.map_err(maypole::Error::from)`.
    #[inline]
    pub fn send(&self, message: M) -> Result<(), SendError<M>> {
        if self.shared().is_congested() {
            backpressure::announce_sender(self.shared());
        }
        self.enqueue(message)
    }

    #[inline]
    fn enqueue(&self, message: M) -> Result<(), SendError<M>> {
        self.shared().remote.note_sender();
        let (result, is_over_high_mark) = self.0.send(message);
        if result.is_ok() {
            self.shared().remote.note_message(self.id());
        }
        if is_over_high_mark || self.shared().is_busy() {
            backpressure::report_mailbox(self.shared());
        }
        result
    }

    /// Like [`send`](Self::send), for threads that may wait: it blocks while the mailbox is above its high mark.
    /// If the message leads to a queue or mailbox that is far behind, it also waits afterwards.
    ///
    /// On the handler's own thread, or in a callback of any loop, it is refused with [`SendError::WouldDeadlock`].
    pub fn send_blocking(&self, message: M) -> Result<(), SendError<M>> {
        self.send_by(None, message)
    }

    /// Like [`send`](Self::send), for async code on any runtime: it waits while the mailbox is above its high mark.
    ///
    /// If the message leads to a queue or mailbox that is far behind, it also waits afterwards. So if this future is
    /// dropped, the message may have been sent.
    pub async fn send_async(&self, mut message: M) -> Result<(), SendError<M>> {
        let delivery = loop {
            match self.send_if_low(message) {
                Err(SendError::Full(refused)) => message = refused,
                result => break result?,
            }
            Room::in_mailbox(self.shared()).await;
        };
        let Some(delivery) = delivery else { return Ok(()) };
        poll_fn(|cx| delivery.poll_gone(cx)).await;
        Ok(())
    }

    /// Returns what to wait for afterwards, if the mailbox is congested.
    fn send_if_low(&self, message: M) -> Result<Option<Obstacle>, SendError<M>> {
        if self.shared().holds_senders_back() {
            return Err(SendError::Full(message));
        }
        let delivery = self.shared().is_congested().then(|| Sender::announce_new(self.shared()));
        self.enqueue(message).map(|()| delivery)
    }

    /// Sends a request built by `question`, and blocks until the reply arrives.
    ///
    /// Returns an error if the [`Reply`] is dropped or `timeout` passes. The timeout includes any wait for room in the
    /// mailbox.
    ///
    /// Call this only from a thread that runs no loop. Otherwise it fails with the kind `Io(Deadlock)`. In a handler,
    /// use [`Context::ask`](crate::Scope::ask). In async code, use [`request`](Self::request).
    pub fn ask<T>(&self, question: impl FnOnce(Reply<T>) -> M, timeout: Duration) -> Result<T, Error> {
        if self.shared().remote.is_simulated() && !is_in_loop() {
            return Err(Error::unsupported("a blocking `ask` cannot be simulated; use `request`"));
        }
        let (reply, mut response) = oneshot();
        let deadline = Instant::now().checked_add(timeout);
        let waker = unparker();
        match self.send_by(deadline, question(reply)) {
            Err(SendError::Full(_)) => return Err(reply_timeout(self.id(), timeout)),
            sent => sent?,
        }
        loop {
            if let Poll::Ready(result) = Pin::new(&mut response).poll(&mut Context::from_waker(&waker)) {
                return result;
            }
            if !park_until(deadline) {
                return Err(reply_timeout(self.id(), timeout));
            }
        }
    }

    /// Sends a request built by `question` immediately, and returns a future for the value sent through its [`Reply`].
    ///
    /// The future works on any runtime, and has no timeout of its own. If the message is rejected, the future returns
    /// that error.
    pub fn request<T>(&self, question: impl FnOnce(Reply<T>) -> M) -> Response<T> {
        let (reply, mut response) = oneshot();
        response.count_for_asker();
        self.send_request(reply, question);
        response
    }

    pub(crate) fn send_request<T>(&self, reply: Reply<T>, question: impl FnOnce(Reply<T>) -> M) {
        let fail = reply.fail_handle();
        if let Err(error) = self.send(question(reply)) {
            // Before the message is dropped, which would hide the cause.
            fail(error.to_error());
        }
    }

    /// `Full` if the deadline comes first.
    fn send_by(&self, deadline: Option<Instant>, mut message: M) -> Result<(), SendError<M>> {
        // A simulated job runs on the loop's thread, and cannot wait for room.
        if self.shared().remote.is_simulated() && !is_in_loop() {
            return self.send(message);
        }
        if is_in_loop() || self.shared().remote.is_on_this_thread() {
            return Err(SendError::WouldDeadlock(message));
        }
        loop {
            let may_pass_mark = || has_spare_send() && self.shared().is_paused();
            let has_passed_mark = may_pass_mark();
            let sent = if has_passed_mark {
                self.send(message).inspect(|()| use_spare_send())
            } else {
                let wait = |delivery| self.wait_for_delivery(delivery, deadline);
                self.send_if_low(message).map(|delivery| delivery.into_iter().for_each(wait))
            };
            match sent {
                Err(SendError::Full(refused)) => message = refused,
                result => return result,
            }
            let waker = unparker();
            self.shared().wait(waker.clone(), has_spare_send());
            // A pause that began before the wait wakes nobody.
            let has_time = !has_passed_mark && may_pass_mark() || park_until(deadline);
            self.shared().forget_waiter(&waker);
            if !has_time {
                return Err(SendError::Full(message));
            }
        }
    }

    fn wait_for_delivery(&self, delivery: Obstacle, deadline: Option<Instant>) {
        // The congestion may be waiting for this job.
        if has_spare_send() {
            return use_spare_send();
        }
        delivery.wake_when_gone(unparker());
        let has_time = || deadline.is_none_or(|deadline| Instant::now() < deadline);
        while delivery.is_in_the_way() && self.shared().is_congested() && has_time() {
            park_until(deadline.into_iter().chain([Instant::now() + CONGESTION_CHECK]).min());
        }
    }
}

/// False, at once, if the deadline has passed.
fn park_until(deadline: Option<Instant>) -> bool {
    match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
        Some(Duration::ZERO) => return false,
        Some(left) => park_timeout(left),
        None => thread::park(),
    }
    true
}

pub(crate) fn reply_timeout(responder: HandlerId, timeout: Duration) -> Error {
    Error::new(ErrorKind::ReplyTimeout, format_args!("{responder} did not reply within {timeout:?}"))
}

impl<M> Clone for Address<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> fmt::Debug for Address<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Address").field(&self.id()).finish()
    }
}

/// Why a message was not sent. It holds the message.
#[derive(PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError<M> {
    /// The mailbox is at its [limit](crate::Handler::mailbox_limit).
    Full(M),
    /// The handler has stopped, or a shutdown is about to stop it.
    Gone(M),
    /// [`Address::send_blocking`] was called on the handler's own thread, or in a callback.
    WouldDeadlock(M),
}

impl<M> SendError<M> {
    /// The message that was not sent.
    pub fn into_message(self) -> M {
        let (Self::Full(message) | Self::Gone(message) | Self::WouldDeadlock(message)) = self;
        message
    }

    fn to_error(&self) -> Error {
        let kind = match self {
            Self::Full(_) => ErrorKind::Overflow,
            Self::Gone(_) => ErrorKind::Gone,
            Self::WouldDeadlock(_) => ErrorKind::Io(std::io::ErrorKind::Deadlock),
        };
        Error::new(kind, self)
    }
}

impl<M> fmt::Display for SendError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full(_) => "cannot send: the mailbox is full",
            Self::Gone(_) => "cannot send: the handler has stopped",
            Self::WouldDeadlock(_) => "cannot block on a loop's own thread",
        })
    }
}

impl<M> fmt::Debug for SendError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<M> std::error::Error for SendError<M> {}

/// Drops the message, so that `?` can work even if the message is not `Send` or `Sync`: use `.map_err(Error::from)`.
impl<M> From<SendError<M>> for Error {
    fn from(error: SendError<M>) -> Self {
        error.to_error()
    }
}
