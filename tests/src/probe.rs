//! A handler made of one closure.

use maypole::{Closed, Context, Error, Handler, HandlerId, ListenerId, Result, Signal, StreamId, TimerId};
use maypole::{ErrorOrigin, ProcessId, Readiness, WatchId};
use std::net::SocketAddr;
use std::process::ExitStatus;
use std::sync::mpsc::Sender;

/// A probe's message is code to run as one of its callbacks.
pub struct Order(pub Box<dyn FnOnce(&mut Cx) + Send>);

pub type Cx<'a> = Context<'a, Order>;

pub fn order(code: impl FnOnce(&mut Cx) + Send + 'static) -> Order {
    Order(Box::new(code))
}

#[derive(Debug)]
pub enum Event {
    Start,
    Accept(StreamId, ListenerId),
    Connect(StreamId),
    Adopt(StreamId),
    Handshake(StreamId),
    Read(StreamId, Vec<u8>),
    BadFrame(StreamId, String),
    Write(StreamId),
    Eof(StreamId),
    Close(StreamId, Closed),
    Datagram(StreamId, SocketAddr, Vec<u8>),
    Exit(ProcessId, ExitStatus),
    LostExit(Error),
    Ready(WatchId, Readiness),
    BeforeSleep,
    Timer(TimerId),
    Signal(Signal),
    ChildStop(HandlerId, Result<(), Error>),
    Error(ErrorOrigin, Error),
    Shutdown,
    Stop,
}

impl Event {
    pub fn name(&self) -> String {
        format!("{self:?}").split('(').next().unwrap().to_lowercase()
    }
}

pub trait React: FnMut(&mut Cx, &Event) -> Result + 'static {}
impl<F: FnMut(&mut Cx, &Event) -> Result + 'static> React for F {}

/// Shows each event to `react`, then reports it. It does nothing by default, not even at EOF or shutdown.
pub struct Probe {
    react: Box<dyn React>,
    pub(crate) report: Option<Sender<Event>>,
    pub mailbox_limit: usize,
}

impl Probe {
    pub fn new(react: impl FnMut(&mut Cx, &Event) -> Result + 'static) -> Self {
        Self { react: Box::new(react), report: None, mailbox_limit: 65_536 }
    }

    fn hear(&mut self, cx: &mut Cx, event: Event) -> Result {
        let result = (self.react)(cx, &event);
        self.report.as_ref().map(|report| report.send(event));
        result
    }
}

pub fn ignore(_: &mut Cx, _: &Event) -> Result {
    Ok(())
}

pub fn echo(cx: &mut Cx, event: &Event) -> Result {
    match event {
        Event::Read(stream, data) => cx.write(*stream, data),
        Event::Datagram(socket, from, data) => cx.send_to(*socket, *from, data),
        Event::Eof(stream) => cx.close(*stream),
        Event::Shutdown => cx.stop(),
        _ => {}
    }
    Ok(())
}

impl Handler<Order> for Probe {
    fn on_start(&mut self, cx: &mut Cx) -> Result {
        self.hear(cx, Event::Start)
    }
    fn on_accept(&mut self, cx: &mut Cx, stream: StreamId, listener: ListenerId) -> Result {
        self.hear(cx, Event::Accept(stream, listener))
    }
    fn on_connect(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.hear(cx, Event::Connect(stream))
    }
    fn on_adopt(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.hear(cx, Event::Adopt(stream))
    }
    fn on_handshake(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.hear(cx, Event::Handshake(stream))
    }
    fn on_read(&mut self, cx: &mut Cx, stream: StreamId, data: &[u8]) -> Result {
        self.hear(cx, Event::Read(stream, data.to_vec()))
    }
    fn on_bad_frame(&mut self, cx: &mut Cx, stream: StreamId, error: &Error) -> Result {
        self.hear(cx, Event::BadFrame(stream, error.to_string()))
    }
    fn on_write(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.hear(cx, Event::Write(stream))
    }
    fn on_eof(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.hear(cx, Event::Eof(stream))
    }
    fn on_close(&mut self, cx: &mut Cx, stream: StreamId, closed: Closed) -> Result {
        self.hear(cx, Event::Close(stream, closed))
    }
    fn on_datagram(&mut self, cx: &mut Cx, socket: StreamId, from: SocketAddr, data: &[u8]) -> Result {
        self.hear(cx, Event::Datagram(socket, from, data.to_vec()))
    }
    fn on_exit(&mut self, cx: &mut Cx, process: ProcessId, status: Result<ExitStatus, Error>) -> Result {
        self.hear(cx, status.map_or_else(Event::LostExit, |status| Event::Exit(process, status)))
    }
    fn on_ready(&mut self, cx: &mut Cx, watch: WatchId, ready: Readiness) -> Result {
        self.hear(cx, Event::Ready(watch, ready))
    }
    fn on_before_sleep(&mut self, cx: &mut Cx) -> Result {
        self.hear(cx, Event::BeforeSleep)
    }
    fn on_timer(&mut self, cx: &mut Cx, timer: TimerId) -> Result {
        self.hear(cx, Event::Timer(timer))
    }
    fn on_signal(&mut self, cx: &mut Cx, signal: Signal) -> Result {
        self.hear(cx, Event::Signal(signal))
    }
    fn on_message(&mut self, cx: &mut Cx, Order(code): Order) -> Result {
        code(cx);
        Ok(())
    }
    fn on_child_stop(&mut self, cx: &mut Cx, child: HandlerId, result: Result<(), Error>) -> Result {
        self.hear(cx, Event::ChildStop(child, result))
    }
    fn on_error(&mut self, cx: &mut Cx, origin: ErrorOrigin, error: Error) -> Result {
        self.hear(cx, Event::Error(origin, error))
    }
    fn on_shutdown(&mut self, cx: &mut Cx) -> Result {
        self.hear(cx, Event::Shutdown)
    }
    fn on_stop(&mut self, cx: &mut Cx) -> Result {
        self.hear(cx, Event::Stop)
    }
    fn mailbox_limit(&self) -> usize {
        self.mailbox_limit
    }
}
