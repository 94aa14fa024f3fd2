//! A handler and its mailbox, with the message type erased.

use crate::actor::address::{Envelope, Mailbox, Obituary};
use crate::timer::Cargo;
use crate::{Closed, Context, Error, Handler, ListenerId, Result, Scope, Signal, StreamId, TimerId};
use std::any::{Any, type_name};

/// One callback, with its arguments. `on_read` and `on_write` have methods of their own in `Body`.
pub(crate) enum Call<'a> {
    Start,
    Accept(StreamId, ListenerId),
    Connect(StreamId),
    Adopt(StreamId),
    BadFrame(StreamId, &'a Error),
    Eof(StreamId),
    Close(StreamId, Closed),
    Timer(TimerId),
    Signal(Signal),
    /// The message that `Body::next_mail` has just set aside.
    Message,
    TimedMessage(Cargo),
    ChildStop(Obituary),
    Error(Error),
    Shutdown,
    Stop,
}

impl Call<'_> {
    #[inline]
    pub fn name(&self) -> &'static str {
        match self {
            Self::Start => "on_start",
            Self::Accept(..) => "on_accept",
            Self::Connect(_) => "on_connect",
            Self::Adopt(_) => "on_adopt",
            Self::BadFrame(..) => "on_bad_frame",
            Self::Eof(_) => "on_eof",
            Self::Close(..) => "on_close",
            Self::Timer(_) => "on_timer",
            Self::Signal(_) => "on_signal",
            Self::Message | Self::TimedMessage(_) => "on_message",
            Self::ChildStop(_) => "on_child_stop",
            Self::Error(_) => "on_error",
            Self::Shutdown => "on_shutdown",
            Self::Stop => "on_stop",
        }
    }
}

pub(crate) trait Body: Any {
    /// The handler's type.
    fn name(&self) -> &'static str;
    fn call(&mut self, scope: Scope<'_, ()>, call: Call<'_>) -> Result;
    // Every echo makes these two, and going through `call` would cost each a second indirect jump.
    fn read(&mut self, scope: Scope<'_, ()>, stream: StreamId, data: &[u8]) -> Result;
    fn write(&mut self, scope: Scope<'_, ()>, stream: StreamId) -> Result;
    /// The call for whatever is next in the mailbox.
    fn next_mail(&mut self) -> Option<Call<'static>>;
    fn post(&self, obituary: Obituary);
}

/// `H` may itself be a trait object.
pub(crate) struct Hosted<H: ?Sized, M> {
    // Dropped before the handler, so that its destructor finds its own address gone.
    mailbox: Mailbox<M>,
    message: Option<M>,
    handler: Box<H>,
}

impl<H: ?Sized, M> Hosted<H, M> {
    pub fn new(handler: Box<H>, mailbox: Mailbox<M>) -> Self {
        Self { mailbox, message: None, handler }
    }

    #[inline]
    pub fn lend<T>(&mut self, scope: Scope<'_, ()>, code: impl FnOnce(&mut H, &mut Context<M>) -> T) -> T {
        code(&mut self.handler, &mut scope.at(&self.mailbox.address))
    }
}

impl<H: Handler<M> + ?Sized, M: 'static> Body for Hosted<H, M> {
    fn name(&self) -> &'static str {
        type_name::<H>()
    }

    fn read(&mut self, scope: Scope<'_, ()>, stream: StreamId, data: &[u8]) -> Result {
        self.lend(scope, |handler, cx| handler.on_read(cx, stream, data))
    }

    fn write(&mut self, scope: Scope<'_, ()>, stream: StreamId) -> Result {
        self.lend(scope, |handler, cx| handler.on_write(cx, stream))
    }

    fn call(&mut self, scope: Scope<'_, ()>, call: Call<'_>) -> Result {
        let (handler, cx) = (&mut *self.handler, &mut scope.at(&self.mailbox.address));
        match call {
            Call::Start => handler.on_start(cx),
            Call::Accept(stream, listener) => handler.on_accept(cx, stream, listener),
            Call::Connect(stream) => handler.on_connect(cx, stream),
            Call::Adopt(stream) => handler.on_adopt(cx, stream),
            Call::BadFrame(stream, error) => handler.on_bad_frame(cx, stream, error),
            Call::Eof(stream) => handler.on_eof(cx, stream),
            Call::Close(stream, closed) => handler.on_close(cx, stream, closed),
            Call::Timer(timer) => handler.on_timer(cx, timer),
            Call::Signal(signal) => handler.on_signal(cx, signal),
            Call::Message => self.message.take().map_or(Ok(()), |message| handler.on_message(cx, message)),
            Call::TimedMessage(cargo) => {
                let message = cargo.into_message().downcast().expect("a timer carries its owner's type of message");
                handler.on_message(cx, *message)
            }
            Call::ChildStop(mut news) => handler.on_child_stop(cx, news.child, news.failure.take().map_or(Ok(()), Err)),
            Call::Error(error) => handler.on_error(cx, error),
            Call::Shutdown => handler.on_shutdown(cx),
            Call::Stop => handler.on_stop(cx),
        }
    }

    fn next_mail(&mut self) -> Option<Call<'static>> {
        Some(match self.mailbox.next()? {
            Envelope::ChildStopped(obituary) => Call::ChildStop(obituary),
            Envelope::Message(message) => {
                self.message = Some(message);
                Call::Message
            }
        })
    }

    fn post(&self, obituary: Obituary) {
        self.mailbox.address.post(Envelope::ChildStopped(obituary));
    }
}
