//! A handler's mailbox, and the addresses that send to it.

use super::crowding;
use crate::error::{Error, ErrorKind};
use crate::gauge::Gauge;
use crate::id::HandlerId;
use crate::remote::{Notice, Remote};
use crossbeam_channel::{Receiver, Sender};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

/// The high mark of a mailbox is this, or half its limit if that is less. It drains to half the high mark.
const HIGH_MARK: usize = 1024;

/// The end of a child, on its way to the parent. A failure that the parent never hears is logged.
pub(crate) struct Obituary {
    pub child: HandlerId,
    pub failure: Option<Error>,
}

impl Drop for Obituary {
    fn drop(&mut self) {
        self.failure.iter().for_each(|failure| log::error!("{failure}"));
    }
}

/// A child's end travels with the messages, so that it follows what the child sent. Only messages count towards the limit.
pub(crate) enum Envelope<M> {
    Message(M),
    ChildStopped(Obituary),
}

struct Shared<M> {
    // Unbounded, because a bounded channel allocates every slot up front. The gauge bounds it.
    sender: Sender<Envelope<M>>,
    gauge: Arc<Gauge>,
    high_mark: usize,
    /// The loop knows that there is mail, or a notice is on its way.
    is_announced: AtomicBool,
    remote: Arc<Remote>,
    id: HandlerId,
}

/// Sends messages to one handler, from any thread if `M` is `Send`.
///
/// Messages from one sender arrive in order. An address does not keep its handler alive.
pub struct Address<M>(Arc<Shared<M>>);

impl<M> Address<M> {
    /// The handler behind this address.
    pub fn id(&self) -> HandlerId {
        self.0.id
    }

    /// Queues `message` for [`Handler::on_message`](crate::Handler::on_message), and never blocks.
    ///
    /// If this is called from a stream's `on_read` and leaves the mailbox above its high mark, that stream is paused
    /// until the mailbox drains, even if the mailbox is on another loop.
    pub fn send(&self, message: M) -> Result<(), SendError<M>> {
        let Shared { gauge, high_mark, .. } = &*self.0;
        if gauge.is_closed() {
            return Err(SendError::Gone(message));
        }
        let level = gauge.raise();
        if level.is_none_or(|level| level > *high_mark) {
            crowding::report(gauge);
        }
        match level {
            None => Err(SendError::Full(message)),
            Some(_) => match self.post(Envelope::Message(message)) {
                Some(Envelope::Message(message)) => Err(SendError::Gone(message)),
                _ => Ok(()),
            },
        }
    }

    /// Like [`send`](Self::send), for threads that may wait: it blocks while the mailbox is above its high mark.
    ///
    /// On the handler's own thread, waiting could never end, so it is refused with [`SendError::WouldDeadlock`].
    pub fn send_blocking(&self, mut message: M) -> Result<(), SendError<M>> {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let Shared { gauge, high_mark, remote, .. } = &*self.0;
        if remote.is_on_this_thread() {
            return Err(SendError::WouldDeadlock(message));
        }
        loop {
            if gauge.level() <= *high_mark || gauge.is_closed() {
                match self.send(message) {
                    Err(SendError::Full(refused)) => message = refused,
                    result => return result,
                }
            }
            gauge.wake_when_low(Waker::from(Arc::new(Unpark(thread::current()))));
            thread::park();
        }
    }

    /// Hands the envelope back if the handler has gone.
    pub(crate) fn post(&self, envelope: Envelope<M>) -> Option<Envelope<M>> {
        let Shared { sender, is_announced, remote, id, .. } = &*self.0;
        if let Err(refused) = sender.send(envelope) {
            return Some(refused.0);
        }
        if !is_announced.load(SeqCst) && !is_announced.swap(true, SeqCst) {
            remote.post(Notice::Mail(id.0));
        }
        None
    }
}

impl<M> Clone for Address<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> fmt::Debug for Address<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Address").field(&self.0.id).finish()
    }
}

/// The receiving end.
pub(crate) struct Mailbox<M> {
    pub address: Address<M>,
    receiver: Receiver<Envelope<M>>,
}

impl<M> Mailbox<M> {
    pub fn new(id: HandlerId, limit: usize, remote: Arc<Remote>) -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let high_mark = HIGH_MARK.min(limit / 2);
        let gauge = Arc::new(Gauge::new(limit.max(1), high_mark / 2));
        let shared = Shared { sender, gauge, high_mark, is_announced: AtomicBool::new(false), remote, id };
        Self { address: Address(Arc::new(shared)), receiver }
    }

    /// After `None`, the next envelope comes with a notice.
    pub fn next(&self) -> Option<Envelope<M>> {
        let Shared { gauge, is_announced, .. } = &*self.address.0;
        if self.receiver.is_empty() {
            is_announced.store(false, SeqCst);
            // A sender who came just before that store has left the announcing to us.
            if self.receiver.is_empty() || is_announced.swap(true, SeqCst) {
                return None;
            }
        }
        let envelope = self.receiver.try_recv().ok()?;
        if let Envelope::Message(_) = envelope {
            gauge.lower();
        }
        Some(envelope)
    }
}

impl<M> Drop for Mailbox<M> {
    fn drop(&mut self) {
        self.address.0.gauge.close();
    }
}

/// Why a message was not sent. It holds the message.
#[derive(PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError<M> {
    /// The mailbox is at its [limit](crate::Handler::mailbox_limit).
    Full(M),
    /// The handler has stopped.
    Gone(M),
    /// [`Address::send_blocking`] was called on the thread that would have to make the room.
    WouldDeadlock(M),
}

impl<M> SendError<M> {
    /// The message that was not sent.
    pub fn into_message(self) -> M {
        let (Self::Full(message) | Self::Gone(message) | Self::WouldDeadlock(message)) = self;
        message
    }
}

impl<M> fmt::Display for SendError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full(_) => "cannot send: the mailbox is full",
            Self::Gone(_) => "cannot send: the handler has stopped",
            Self::WouldDeadlock(_) => "cannot wait to send on the handler's own thread",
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
        let kind = match error {
            SendError::Full(_) => ErrorKind::Overflow,
            SendError::Gone(_) => ErrorKind::Gone,
            SendError::WouldDeadlock(_) => ErrorKind::Io(std::io::ErrorKind::Deadlock),
        };
        Error::new(kind, error)
    }
}
