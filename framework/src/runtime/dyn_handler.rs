//! A handler and its mailbox, with the message type erased.

use super::context::{Context, Scope};
use super::handler::{ErrorOrigin, Handler};
use crate::base::error::{Error, Result};
use crate::base::id::{ListenerId, ProcessId, StreamId, TimerId, WatchId};
use crate::driver::Signal;
use crate::mailbox::address::Address;
use crate::mailbox::queue::{Mail, Mailbox};
use crate::mailbox::shared::{ChildExit, MailboxShared, SystemMessage};
use crate::source::timer::TimerPayload;
use crate::source::watch::Readiness;
use crate::stream::Closed;
use crate::sync::pulse::Site;
use std::any::{Any, TypeId, type_name};
use std::fmt;
use std::net::SocketAddr;
use std::process::ExitStatus;

/// One callback, with its arguments. `on_read`, `on_write` and a mailbox's `on_message` have methods of their own in
/// `DynHandler`.
pub(crate) enum Call<'a> {
    Start,
    /// Makes the handler anew, and starts it.
    Restart,
    Accept(StreamId, ListenerId),
    Connect(StreamId),
    Adopt(StreamId),
    Handshake(StreamId),
    BadFrame(StreamId, &'a Error),
    Eof(StreamId),
    Close(StreamId, Closed),
    Datagram(StreamId, SocketAddr, &'a [u8]),
    Exit(ProcessId, Result<ExitStatus, Error>),
    Ready(WatchId, Readiness),
    BeforeSleep,
    Timer(TimerId),
    Signal(Signal),
    TimedMessage(TimerPayload),
    BoxedMessage(Box<dyn Any>),
    ChildStop(ChildExit),
    Error(ErrorOrigin, Error),
    Shutdown,
    Stop,
}

impl Call<'_> {
    #[inline]
    pub fn site(&self) -> Site {
        match self {
            Self::Start | Self::Restart => Site::Start,
            Self::Accept(..) => Site::Accept,
            Self::Connect(_) => Site::Connect,
            Self::Adopt(_) => Site::Adopt,
            Self::Handshake(_) => Site::Handshake,
            Self::BadFrame(..) => Site::BadFrame,
            Self::Eof(_) => Site::Eof,
            Self::Close(..) => Site::Close,
            Self::Datagram(..) => Site::Datagram,
            Self::Exit(..) => Site::Exit,
            Self::Ready(..) => Site::Ready,
            Self::BeforeSleep => Site::BeforeSleep,
            Self::Timer(_) => Site::Timer,
            Self::Signal(_) => Site::Signal,
            Self::TimedMessage(_) | Self::BoxedMessage(_) => Site::Message,
            Self::ChildStop(_) => Site::ChildStop,
            Self::Error(..) => Site::Error,
            Self::Shutdown => Site::Shutdown,
            Self::Stop => Site::Stop,
        }
    }

    /// The stream that it is about, if its error is the handler's.
    #[inline]
    pub fn stream(&self) -> Option<StreamId> {
        match self {
            Self::Close(stream, _) | Self::Error(ErrorOrigin::Stream(stream), _) => Some(*stream),
            _ => None,
        }
    }
}

/// Its arguments.
impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accept(stream, _) | Self::Connect(stream) | Self::Adopt(stream) => stream.fmt(f),
            Self::Handshake(stream) | Self::Eof(stream) => stream.fmt(f),
            Self::BadFrame(stream, error) => write!(f, "{stream}, {error}"),
            Self::Close(stream, closed) => write!(f, "{stream}, {closed}"),
            Self::Datagram(socket, from, data) => write!(f, "{socket}, {from}, {} B", data.len()),
            Self::Timer(timer) => timer.fmt(f),
            Self::Signal(signal) => signal.fmt(f),
            Self::ChildStop(ChildExit { child, failure: None, .. }) => child.fmt(f),
            Self::ChildStop(ChildExit { child, failure: Some(failure), .. }) => write!(f, "{child}, {failure}"),
            Self::Error(_, error) => error.fmt(f),
            _ => Ok(()),
        }
    }
}

/// What a recording asks of a handler.
pub(crate) trait Saving {
    /// Makes the new instance for a restart, unless that is done.
    fn renew(&mut self);
    fn save(&self, scope: Scope<'_, ()>) -> Result<Option<Vec<u8>>>;
    fn restore(&mut self, scope: Scope<'_, ()>, saved: &[u8]) -> Result;
    fn message_type(&self) -> (TypeId, &'static str);
    /// The one that `next_mail` has set aside.
    fn peek_message(&self) -> Option<&dyn Any>;
}

pub(crate) trait DynHandler {
    /// Its `HandlerCell`, for the host.
    fn cell(&mut self) -> &mut dyn Any;
    fn saving(&mut self) -> &mut dyn Saving;

    fn call(&mut self, scope: Scope<'_, ()>, call: Call<'_>) -> Result;
    // Every echo makes these two, and going through `call` would cost each a second indirect jump.
    fn read(&mut self, scope: Scope<'_, ()>, stream: StreamId, data: &[u8]) -> Result;
    fn write(&mut self, scope: Scope<'_, ()>, stream: StreamId) -> Result;
    /// Sets a message aside for `message`, or a system message for `system_message`.
    fn next_mail(&mut self) -> Mail;
    fn message(&mut self, scope: Scope<'_, ()>) -> Result;
    fn system_message(&mut self) -> Option<SystemMessage>;
    fn shared(&self) -> &MailboxShared;
    /// Drops the handler, and keeps its mailbox for a restart.
    fn drop_handler(&mut self);
    /// Refuses further messages of others, and returns how many are waiting.
    fn seal_mailbox(&self) -> u64;
    /// Closes the mailbox, and drops up to `most` messages. Returns whether any may be left.
    fn discard_mail(&mut self, most: usize) -> bool;
}

pub(crate) type Factory<H> = Box<dyn FnMut() -> Box<H>>;

const NO_HANDLER: &str = "a handler gets no callbacks while it waits for its restart";

/// `H` may itself be a trait object.
pub(crate) struct HandlerCell<H: ?Sized, M> {
    // Dropped before the handler, so that its destructor finds its own address gone.
    mailbox: Mailbox<M>,
    pub address: Address<M>,
    handler: Option<Box<H>>,
    factory: Option<Factory<H>>,
}

impl<H: ?Sized, M: 'static> HandlerCell<H, M> {
    pub fn new(handler: Box<H>, factory: Option<Factory<H>>, mailbox: Mailbox<M>) -> Self {
        Self { address: Address(mailbox.sender().clone()), mailbox, handler: Some(handler), factory }
    }

    #[inline]
    pub fn lend<T>(&mut self, scope: Scope<'_, ()>, code: impl FnOnce(&mut H, &mut Context<M>) -> T) -> T {
        code(self.handler.as_mut().expect(NO_HANDLER), &mut scope.at(&self.address))
    }
}

#[inline(always)]
fn deliver<H: Handler<M> + ?Sized, M>(handler: &mut H, cx: &mut Context<M>, message: M) -> Result {
    if let Some(text_of) = handler.message_text().filter(|_| cx.state.inbox.remote.is_simulated()) {
        cx.state.driver.note_message(&text_of(&message));
    }
    handler.on_message(cx, message)
}

fn unbox<M: 'static>(message: Box<dyn Any>) -> M {
    *message.downcast().expect("timers and tasks carry their owner's type of message")
}

impl<H: Handler<M> + ?Sized, M: 'static> Saving for HandlerCell<H, M> {
    fn renew(&mut self) {
        if let (None, Some(factory)) = (&self.handler, &mut self.factory) {
            self.handler = Some(factory());
        }
    }

    fn save(&self, scope: Scope<'_, ()>) -> Result<Option<Vec<u8>>> {
        self.handler.as_ref().expect(NO_HANDLER).save_checkpoint(&scope.at(&self.address))
    }

    fn restore(&mut self, scope: Scope<'_, ()>, saved: &[u8]) -> Result {
        if let Some(address) = scope.state.tape.replayed_address() {
            self.address = address;
        }
        self.lend(scope, |handler, cx| handler.restore_checkpoint(cx, saved))
    }

    fn message_type(&self) -> (TypeId, &'static str) {
        (TypeId::of::<M>(), type_name::<M>())
    }

    fn peek_message(&self) -> Option<&dyn Any> {
        self.mailbox.message.as_ref().map(|message| message as _)
    }
}

impl<H: Handler<M> + ?Sized, M: 'static> DynHandler for HandlerCell<H, M> {
    fn cell(&mut self) -> &mut dyn Any {
        self
    }

    fn saving(&mut self) -> &mut dyn Saving {
        self
    }

    fn read(&mut self, scope: Scope<'_, ()>, stream: StreamId, data: &[u8]) -> Result {
        self.lend(scope, |handler, cx| handler.on_read(cx, stream, data))
    }

    fn write(&mut self, scope: Scope<'_, ()>, stream: StreamId) -> Result {
        self.lend(scope, |handler, cx| handler.on_write(cx, stream))
    }

    fn call(&mut self, scope: Scope<'_, ()>, call: Call<'_>) -> Result {
        if matches!(call, Call::Restart) {
            self.renew();
        }
        let handler = self.handler.as_mut().expect(NO_HANDLER);
        let cx = &mut scope.at(&self.address);
        match call {
            Call::Start | Call::Restart => handler.on_start(cx),
            Call::Accept(stream, listener) => handler.on_accept(cx, stream, listener),
            Call::Connect(stream) => handler.on_connect(cx, stream),
            Call::Adopt(stream) => handler.on_adopt(cx, stream),
            Call::Handshake(stream) => handler.on_handshake(cx, stream),
            Call::BadFrame(stream, error) => handler.on_bad_frame(cx, stream, error),
            Call::Eof(stream) => handler.on_eof(cx, stream),
            Call::Close(stream, closed) => handler.on_close(cx, stream, closed),
            Call::Datagram(socket, from, data) => handler.on_datagram(cx, socket, from, data),
            Call::Exit(process, status) => handler.on_exit(cx, process, status),
            Call::Ready(watch, ready) => handler.on_ready(cx, watch, ready),
            Call::BeforeSleep => handler.on_before_sleep(cx),
            Call::Timer(timer) => handler.on_timer(cx, timer),
            Call::Signal(signal) => handler.on_signal(cx, signal),
            Call::TimedMessage(payload) => {
                payload.into_message().map_or(Ok(()), |message| deliver(&mut **handler, cx, unbox(message)))
            }
            Call::BoxedMessage(message) => deliver(&mut **handler, cx, unbox(message)),
            Call::ChildStop(mut exit) => handler.on_child_stop(cx, exit.child, exit.failure.take().map_or(Ok(()), Err)),
            Call::Error(origin, error) => handler.on_error(cx, origin, error),
            Call::Shutdown => handler.on_shutdown(cx),
            Call::Stop => handler.on_stop(cx),
        }
    }

    fn next_mail(&mut self) -> Mail {
        self.mailbox.next()
    }

    fn message(&mut self, scope: Scope<'_, ()>) -> Result {
        let message = self.mailbox.message.take();
        message.map_or(Ok(()), |message| self.lend(scope, |handler, cx| deliver(handler, cx, message)))
    }

    fn system_message(&mut self) -> Option<SystemMessage> {
        self.mailbox.system_message.take()
    }

    fn shared(&self) -> &MailboxShared {
        &self.mailbox.sender().shared
    }

    fn seal_mailbox(&self) -> u64 {
        self.mailbox.seal()
    }

    fn discard_mail(&mut self, most: usize) -> bool {
        self.mailbox.discard(most)
    }

    fn drop_handler(&mut self) {
        crate::base::error::drop_guarded(self.handler.take());
        self.shared().clear_for_restart();
    }
}
