//! A loop on a thread of its own, under remote control, so that a test can read from top to bottom.

use crate::{Cx, Event, KIB, MS, Order, PATIENCE, Probe, any_port, connect_narrow, order};
use cpu_time::ThreadTime;
use maypole::{Address, Builder, Closed, Error, ErrorKind, EventLoop, ListenOptions, Result, StreamId, StreamOptions};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Takes the next event, which must match the pattern.
#[macro_export]
macro_rules! expect {
    ($rig:expr, $pattern:pat $(if $guard:expr)? $(=> $value:expr)?) => {
        match $rig.next() {
            $pattern $(if $guard)? => { $($value)? }
            other => panic!("expected {}, but heard {:.300}", stringify!($pattern), format!("{other:?}")),
        }
    };
}

pub struct Rig {
    pub address: Address<Order>,
    events: Receiver<Event>,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Rig {
    pub fn new(react: impl FnMut(&mut Cx, &Event) -> Result + Send + 'static) -> Self {
        Self::with(EventLoop::builder(), react)
    }

    pub fn with(builder: Builder, react: impl FnMut(&mut Cx, &Event) -> Result + Send + 'static) -> Self {
        let ((report, events), (send_address, address)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::spawn(move || {
            let (mut event_loop, mut probe) = (builder.build()?, Probe::new(react));
            probe.report = Some(report);
            send_address.send(event_loop.spawn(probe).address()).unwrap();
            event_loop.run()
        });
        let rig = Self { address: address.recv().unwrap(), events, thread: Some(thread) };
        expect!(rig, Event::Start);
        rig
    }

    /// Runs `code` as a callback, and waits for its result.
    #[track_caller]
    pub fn order<T: Send + 'static>(&self, code: impl FnOnce(&mut Cx) -> T + Send + 'static) -> T {
        self.order_after(None, code)
    }

    #[track_caller]
    pub fn order_after<T: Send + 'static>(
        &self,
        delay: Option<Duration>,
        code: impl FnOnce(&mut Cx) -> T + Send + 'static,
    ) -> T {
        let (sender, result) = mpsc::channel();
        let run = order(move |cx| _ = sender.send(code(cx)));
        let message = if let Some(delay) = delay { order(move |cx| _ = cx.send_after(delay, run)) } else { run };
        self.address.send(message).unwrap();
        result.recv_timeout(PATIENCE).unwrap()
    }

    /// Starts a task, and waits for the value that it gives to the closure that makes its message.
    #[track_caller]
    pub fn task<T: Send + 'static, R>(
        &self,
        start: impl FnOnce(&mut Cx, Box<dyn FnOnce(T) -> Order>) -> R + Send + 'static,
    ) -> T {
        let (sender, result) = mpsc::channel();
        self.order(|cx| _ = start(cx, Box::new(|value| order(move |_| _ = sender.send(value)))));
        result.recv_timeout(PATIENCE).unwrap()
    }

    /// Keeps the loop inside a callback while `code` runs, so that all it does reaches the loop at once.
    pub fn while_blocked<T>(&self, code: impl FnOnce() -> T) -> T {
        let ((entered, has_entered), (_release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        self.address.send(order(move |_| _ = (entered.send(()), released.recv()))).unwrap();
        has_entered.recv_timeout(PATIENCE).unwrap();
        code()
    }

    /// The next event, other than `Write`.
    #[track_caller]
    pub fn next(&self) -> Event {
        loop {
            match self.events.recv_timeout(PATIENCE).expect("an event") {
                Event::Write(_) => {}
                event => return event,
            }
        }
    }

    /// The events, other than `Write`, that have come after a few more turns of the loop.
    pub fn pending(&self) -> Vec<Event> {
        (0..4).for_each(|_| self.order_after(Some(Duration::ZERO), |_| ()));
        self.events.try_iter().filter(|event| !matches!(event, Event::Write(_))).collect()
    }

    #[track_caller]
    pub fn assert_quiet(&self) {
        let pending = self.pending();
        assert!(pending.is_empty(), "{:.300}", format!("{pending:?}"));
    }

    /// A loop that spins uses a core, or its part of one. One that sleeps uses next to nothing.
    #[track_caller]
    pub fn assert_sleeps(&self) {
        self.pending();
        let cpu_time = |_: &mut Cx| ThreadTime::now().as_duration();
        let before = self.order(cpu_time);
        let used = self.order_after(Some(400 * MS), cpu_time) - before;
        assert!(used < 40 * MS, "the loop used {used:?} of CPU time while it had nothing to do");
    }

    pub fn listen(&self) -> SocketAddr {
        self.listen_with(ListenOptions::new())
    }

    pub fn listen_with(&self, options: ListenOptions) -> SocketAddr {
        self.order(move |cx| cx.listen_with(any_port(), &options).and_then(|id| cx.listener_addr(id))).unwrap()
    }

    /// A connection with small system buffers in the direction of the client.
    pub fn accept(&self) -> (TcpStream, StreamId) {
        self.accept_with(StreamOptions::new())
    }

    pub fn accept_with(&self, options: StreamOptions) -> (TcpStream, StreamId) {
        let client = connect_narrow(self.listen_with(ListenOptions::new().stream(options.send_buffer(64 * KIB))));
        (client, expect!(self, Event::Accept(stream, _) => stream))
    }

    /// The next events, which must be reads that add up to `len` bytes.
    #[track_caller]
    pub fn read(&self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            bytes.extend(expect!(self, Event::Read(_, data) => data));
        }
        bytes
    }

    /// The next event, which must be the end of `stream`.
    #[track_caller]
    pub fn closed(&self, stream: StreamId) -> Closed {
        expect!(self, Event::Close(id, closed) if id == stream => closed)
    }

    /// Waits for the loop to finish, and returns the names of the remaining events too.
    pub fn join(mut self) -> (Result<(), Error>, Vec<String>) {
        let result = self.thread.take().unwrap().join().unwrap();
        (result, self.events.try_iter().map(|event| event.name()).filter(|name| name != "write").collect())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = self.address.send(order(|cx| cx.shutdown_now()));
        if let Some(thread) = self.thread.take().filter(|_| !thread::panicking()) {
            thread.join().unwrap().unwrap();
        }
    }
}

pub fn error_kind(closed: &Closed) -> Option<ErrorKind> {
    closed.error().map(Error::kind)
}
