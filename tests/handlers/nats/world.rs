//! A loop, a NATS server, and handlers that note what they get.

use crate::prelude::*;
use maypole::sim::Sim;
use maypole_handlers::nats::{MemoryServer, Nats, Options, Remote};
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub enum Message {
    Request(String, Reply<String>),
    Text(Result<String, Error>),
}

impl Message {
    pub fn text(text: String) -> Self {
        Self::Text(Ok(text))
    }

    pub fn failure(error: Error) -> Self {
        Self::Text(Err(error))
    }

    pub fn done(outcome: Result<(), Error>) -> Self {
        Self::Text(outcome.map(|()| "done".into()))
    }
}

pub type Seen = Result<String, ErrorKind>;

/// It answers a request in capitals, unless the request says otherwise.
pub struct Recorder {
    seen: Rc<RefCell<Vec<Seen>>>,
    kept: Vec<Reply<String>>,
}

impl Recorder {
    pub fn new(seen: Rc<RefCell<Vec<Seen>>>) -> Self {
        Self { seen, kept: Vec::new() }
    }
}

impl Handler<Message> for Recorder {
    fn on_message(&mut self, _: &mut Context<Message>, message: Message) -> Result {
        let seen = match message {
            Message::Text(text) => text.map_err(|error| error.kind()),
            Message::Request(question, reply) => {
                match &*question {
                    "drop" => {}
                    "keep" => self.kept.push(reply),
                    "large" => reply.send("x".repeat(2 * MIB)),
                    "long" => reply.send("x".repeat(100 * KIB)),
                    _ => reply.send(question.to_uppercase()),
                }
                Ok(question)
            }
        };
        Ok(self.seen.borrow_mut().push(seen))
    }
}

/// A handler with a connection of its own, as in another process.
pub struct Node {
    pub nats: Nats,
    handle: Handle<Recorder, Message>,
    seen: Rc<RefCell<Vec<Seen>>>,
}

impl Node {
    pub fn remote(&self, name: &str) -> Remote<String, String> {
        self.nats.remote(name).unwrap()
    }

    pub fn count(&self) -> usize {
        self.seen.borrow().len()
    }
}

pub fn pump_until(event_loop: &mut EventLoop, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_done() {
        assert!(Instant::now() < deadline);
        let _ = event_loop.pump(10 * MS).unwrap();
        thread::yield_now();
    }
}

pub enum World {
    Simulated(Box<Sim>, MemoryServer),
    Real(Box<EventLoop>, NatsServer),
}

impl World {
    pub fn simulated(builder: Builder) -> Self {
        let mut sim = Sim::new(1);
        sim.set_strict(true);
        sim.host_with("host", builder, |_| ());
        Self::Simulated(sim.into(), MemoryServer::new())
    }

    pub fn real(builder: Builder) -> Self {
        Self::Real(builder.build().unwrap().into(), NatsServer::start(-1, &[]))
    }

    pub fn server(&self) -> &NatsServer {
        let Self::Real(_, server) = self else { panic!("the simulator has no real server") };
        server
    }

    fn with_loop<T>(&mut self, code: impl FnOnce(&mut EventLoop) -> T) -> T {
        match self {
            Self::Simulated(sim, _) => sim.with("host", code).unwrap(),
            Self::Real(event_loop, _) => code(event_loop),
        }
    }

    pub fn node(&mut self) -> Node {
        self.node_with(&Options::new())
    }

    pub fn node_with(&mut self, options: &Options) -> Node {
        let nats = match self {
            Self::Simulated(_, memory_server) => memory_server.connect(options),
            Self::Real(_, server) => Nats::connect(&server.url(), options).unwrap(),
        };
        self.node_on(nats)
    }

    pub fn node_on(&mut self, nats: Nats) -> Node {
        let recorder = Recorder::new(Rc::default());
        let seen = recorder.seen.clone();
        Node { nats, handle: self.with_loop(|event_loop| event_loop.spawn(recorder)), seen }
    }

    pub fn run<T>(&mut self, node: &Node, code: impl FnOnce(&mut Context<Message>) -> T) -> T {
        self.with_loop(|event_loop| event_loop.with(&node.handle, |_, cx| code(cx))).unwrap()
    }

    pub fn until(&mut self, is_done: impl Fn() -> bool) {
        match self {
            Self::Simulated(sim, _) => sim.run_until(PATIENCE, |_| is_done()).unwrap(),
            Self::Real(event_loop, _) => pump_until(event_loop, is_done),
        }
    }

    pub fn pass(&mut self, time: Duration) {
        match self {
            Self::Simulated(sim, _) => sim.run_for(time).unwrap(),
            Self::Real(event_loop, _) => {
                let end = Instant::now() + time;
                pump_until(event_loop, || Instant::now() >= end);
            }
        }
    }

    /// Waits for the next `count` things that `node` gets.
    pub fn take(&mut self, node: &Node, count: usize) -> Vec<Seen> {
        self.until(|| node.count() >= count);
        node.seen.borrow_mut().drain(..count).collect()
    }

    pub fn next(&mut self, node: &Node) -> Seen {
        self.take(node, 1).remove(0)
    }

    pub fn start_asking(&mut self, node: &Node, name: &str, question: &str, timeout: Duration) {
        self.run(node, |cx| node.remote(name).ask(cx, &question.into(), timeout, Message::Text));
    }

    pub fn ask(&mut self, node: &Node, name: &str, question: &str) -> Seen {
        self.start_asking(node, name, question, PATIENCE);
        self.next(node)
    }

    /// Returns once the server has all that this connection has sent.
    pub fn sync(&mut self, node: &Node) {
        let asker = self.node_on(node.nats.clone());
        assert_eq!(self.ask(&asker, "nobody", ""), Err(ErrorKind::Gone));
    }

    pub fn serve(&mut self, node: &Node, name: &str) -> TaskId {
        let task = self.run(node, |cx| node.remote(name).serve(cx, Message::Request, Message::failure));
        self.sync(node);
        task
    }

    /// A message that crosses the end of a subscription gets no answer.
    pub fn until_nobody_serves(&mut self, node: &Node, name: &str) {
        let asker = self.node_on(node.nats.clone());
        let is_gone = |_: &_| {
            self.start_asking(&asker, name, "drop", 100 * MS);
            self.next(&asker) == Err(ErrorKind::Gone)
        };
        assert!((0..100).find(is_gone).is_some());
    }

    pub fn subscribe(&mut self, node: &Node, name: &str) {
        self.run(node, |cx| node.nats.topic(name).unwrap().subscribe(cx, Message::text, Message::failure));
        self.sync(node);
    }

    pub fn stop_nats(&mut self) {
        match self {
            Self::Simulated(_, memory_server) => memory_server.stop(),
            Self::Real(_, server) => server.kill(),
        }
    }

    pub fn start_nats(&mut self) {
        match self {
            Self::Simulated(_, memory_server) => memory_server.start(),
            Self::Real(_, server) => *server = NatsServer::start(server.port.into(), &[]),
        }
    }
}
