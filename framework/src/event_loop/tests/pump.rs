//! Budgets through a real loop, on a virtual clock that each callback moves on by a millisecond.

use crate::base::error::Result;
use crate::base::id::{StreamId, TimerId};
use crate::driver::TimeSource as Clock;
use crate::event_loop::EventLoop;
use crate::event_loop::embedding::Status;
use crate::runtime::context::Context;
use crate::runtime::handle::Handle;
use crate::runtime::handler::Handler;
use crate::stream::Closed;
use crate::stream::framing::Lines;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

const MS: Duration = Duration::from_millis(1);

struct Slow(Clock);

type Log = Vec<String>;

impl Slow {
    fn log(&self, cx: &mut Context<u32>, entry: impl ToString) -> Result {
        self.0.advance(MS);
        Ok(cx.with_host(|log: &mut Log, _| log.push(entry.to_string()))?)
    }
}

impl Handler<u32> for Slow {
    fn on_read(&mut self, cx: &mut Context<u32>, stream: StreamId, line: &[u8]) -> Result {
        cx.write(stream, line);
        self.log(cx, str::from_utf8(line)?)
    }

    fn on_message(&mut self, cx: &mut Context<u32>, message: u32) -> Result {
        self.log(cx, message)
    }

    fn on_timer(&mut self, cx: &mut Context<u32>, _: TimerId) -> Result {
        self.log(cx, "tick")
    }

    fn on_close(&mut self, cx: &mut Context<u32>, _: StreamId, _: Closed) -> Result {
        self.log(cx, "close")
    }
}

struct Host {
    event_loop: EventLoop,
    slow: Handle<Slow, u32>,
    clock: Clock,
}

impl Host {
    fn new() -> Self {
        let clock = Clock::new_virtual();
        let mut event_loop = EventLoop::builder().build_with(clock.clone()).unwrap();
        let slow = event_loop.spawn(Slow(clock.clone()));
        let mut host = Self { event_loop, slow, clock };
        assert_eq!(host.pump(MS), (Status::Idle, String::new()));
        host
    }

    fn order<T>(&mut self, code: impl FnOnce(&mut Context<u32>) -> T) -> T {
        self.event_loop.with(&self.slow, |_, cx| code(cx)).unwrap()
    }

    fn pump(&mut self, budget: Duration) -> (Status, String) {
        let mut log = Log::new();
        (self.event_loop.pump_with(budget, &mut log).unwrap(), log.join(" "))
    }

    /// A client whose `lines` have arrived, and wait in a paused stream.
    fn client(&mut self, lines: &str) -> (TcpStream, StreamId) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = listener.accept().unwrap().0;
        client.write_all(lines.as_bytes()).unwrap();
        while socket.peek(&mut vec![0; lines.len()]).unwrap() < lines.len() {}
        let stream = self.order(|cx| cx.adopt(socket)).unwrap();
        self.order(|cx| (cx.set_framing(stream, Lines::new(10)), cx.pause(stream)));
        self.pump(MS);
        (client, stream)
    }

    /// Pumps until the first callback.
    fn first_pump(&mut self, budget: Duration) -> String {
        std::iter::repeat_with(|| self.pump(budget).1).find(|log| !log.is_empty()).unwrap()
    }
}

#[test]
fn a_pump_stops_at_its_budget_and_the_next_resumes() {
    let mut host = Host::new();
    for message in 1..=7 {
        host.slow.address().send(message).unwrap();
    }
    assert_eq!(host.pump(3 * MS), (Status::Busy, "1 2 3".into()));
    assert_eq!(host.pump(Duration::ZERO), (Status::Busy, "4".into()));
    assert_eq!(host.pump(Duration::MAX), (Status::Idle, "5 6 7".into()));
}

#[test]
fn the_budget_is_checked_between_frames_and_their_replies_are_flushed() {
    let mut host = Host::new();
    let (mut client, stream) = host.client("a\nb\nc\nd\ne\n");
    host.order(|cx| cx.resume(stream));
    assert_eq!(host.first_pump(2 * MS), "a b");
    let mut reply = [0; 2];
    client.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"ab");
    assert_eq!(host.pump(10 * MS), (Status::Idle, "c d e".into()));
}

#[test]
fn under_the_smallest_budget_every_source_gets_its_turn() {
    let mut host = Host::new();
    let clients = [host.client(&"a\n".repeat(100)), host.client(&"b\n".repeat(100))];
    host.order(|cx| clients.iter().for_each(|(_, stream)| cx.resume(*stream)));
    host.first_pump(Duration::ZERO);
    host.order(|cx| cx.set_interval(Duration::ZERO));
    for _ in 0..100 {
        host.slow.address().send(7).unwrap();
    }
    let logs: Vec<_> = (0..40).map(|_| host.pump(Duration::ZERO).1).collect();
    assert!(logs.iter().all(|log| !log.contains(' ')), "{logs:?}");
    for source in ["a", "b", "7", "tick"] {
        assert!(logs.iter().filter(|log| *log == source).count() >= 3, "{source} starved: {logs:?}");
    }
}

#[test]
fn a_teardown_is_spread_over_pumps_and_meets_no_other_callback() {
    let mut host = Host::new();
    let clients: Vec<_> = (0..5).map(|_| host.client("a\n")).collect();
    host.slow.address().send(1).unwrap();
    host.order(|cx| (cx.resume(clients[4].1), cx.set_timer(Duration::ZERO), cx.stop()));
    assert_eq!(host.pump(2 * MS), (Status::Busy, "close close".into()));
    assert_eq!(host.pump(2 * MS), (Status::Busy, "close close".into()));
    assert_eq!(host.pump(2 * MS).1, "close");
    drop(clients);
    while host.pump(2 * MS) != (Status::Finished, String::new()) {}
}

#[test]
fn a_stall_of_five_seconds_gives_one_tick_and_times_out_only_the_silent() {
    let mut host = Host::new();
    let (mut talker, stream) = host.client("a\n");
    let (mut silent, other) = host.client("b\n");
    for stream in [stream, other] {
        host.order(|cx| (cx.resume(stream), cx.configure(stream, |options| options.idle_timeout(1000 * MS)).unwrap()));
        host.first_pump(10 * MS);
    }
    host.order(|cx| cx.set_interval(100 * MS));
    talker.write_all(b"late\n").unwrap();
    while !host.event_loop.has_input(stream) {}
    host.clock.advance(5000 * MS);
    assert_eq!(host.pump(10 * MS), (Status::Idle, "late tick close".into()));
    assert_eq!(std::io::copy(&mut silent, &mut std::io::sink()).unwrap(), 1);
    assert!(host.order(|cx| cx.peer_addr(stream)).is_ok());
}

#[test]
fn run_until_serves_what_is_due_and_returns_at_its_deadline() {
    let mut host = Host::new();
    let start = host.clock.now();
    let mut log = Log::new();
    host.order(|cx| [10, 20, 40].map(|delay| cx.send_after(delay * MS, delay)));
    assert_eq!(host.event_loop.next_deadline(), Some(start + 10 * MS));
    assert_eq!(host.event_loop.run_until_with(start + 30 * MS, &mut log).unwrap(), Status::Idle);
    assert_eq!((host.clock.now() - start, log.join(" ")), (30 * MS, "10 20".into()));
    assert_eq!(host.event_loop.next_deadline(), Some(start + 40 * MS));
}

#[test]
fn run_until_is_not_held_up_by_a_flood() {
    let mut host = Host::new();
    let start = host.clock.now();
    let mut log = Log::new();
    for message in 0..1000 {
        host.slow.address().send(message).unwrap();
    }
    assert_eq!(host.event_loop.run_until_with(start + 16 * MS, &mut log).unwrap(), Status::Busy);
    assert_eq!((log.len(), host.event_loop.next_deadline()), (16, Some(host.clock.now())));
}
