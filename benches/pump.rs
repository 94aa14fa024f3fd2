//! How well a pump keeps to a 2 ms budget while connections flood it: `cargo bench -p maypole-benches --bench pump`.
//!
//! A second process keeps a window of bytes in flight on every connection, and checks each byte that comes back.

use cpu_time::ThreadTime;
use maypole::framing::Exactly;
use maypole::{
    Closed, Context, EventLoop, Handler, ListenOptions, ListenerId, Result, Status, StreamId, StreamOptions,
};
use std::collections::HashSet;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

const BUDGET: Duration = Duration::from_millis(2);
const ALLOWED: Duration = Duration::from_micros(2500);
/// The rest of the host's frame.
const REST: Duration = Duration::from_millis(3);
const FEWEST_PUMPS: usize = 1500;
const FRAME: usize = 64;

/// A name, the bytes in flight on each connection, and whether the server takes them a frame at a time.
const LOADS: [(&str, usize, bool); 3] =
    [("one message", FRAME, false), ("frames", 16 << 10, true), ("bulk", 64 << 10, false)];

#[derive(Default)]
struct Tally {
    served: HashSet<StreamId>,
    bytes: usize,
}

struct Server {
    is_framed: bool,
}

impl Handler for Server {
    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        if self.is_framed {
            cx.set_framing(stream, Exactly::new(FRAME, FRAME)?);
        }
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        cx.write(stream, data);
        Ok(cx.with_host(|tally: &mut Tally, _| {
            tally.served.insert(stream);
            tally.bytes += data.len();
        })?)
    }
}

#[derive(Default)]
struct Flow {
    sent: usize,
    received: usize,
}

/// Its message says to finish.
struct Flood {
    server: SocketAddr,
    connections: usize,
    window: usize,
    /// Every connection sends this sequence, over and over.
    pattern: Vec<u8>,
    streams: Vec<StreamId>,
    is_finishing: bool,
}

const PERIOD: usize = 251;

impl Flood {
    fn top_up(&self, cx: &mut Context, stream: StreamId) {
        cx.with_state(stream, |flow: &mut Flow, cx| {
            let room = flow.received + self.window - flow.sent;
            cx.write(stream, &self.pattern[flow.sent % PERIOD..][..room]);
            flow.sent += room;
        });
    }
}

impl Handler for Flood {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.connect(self.server);
        Ok(())
    }

    fn on_connect(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        cx.set_state(stream, Flow::default());
        self.streams.push(stream);
        if self.streams.len() < self.connections {
            return self.on_start(cx);
        }
        for &stream in &self.streams {
            self.top_up(cx, stream);
        }
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        let flow = cx.state_mut::<Flow>(stream).ok_or("a stream has no flow")?;
        assert!(*data == self.pattern[flow.received % PERIOD..][..data.len()], "the echo differs");
        flow.received += data.len();
        if !self.is_finishing {
            self.top_up(cx, stream);
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
        self.is_finishing = true;
        for &stream in &self.streams {
            cx.shutdown_write(stream);
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        let is_whole = cx.state::<Flow>(stream).is_some_and(|flow| flow.sent == flow.received);
        assert!(is_whole && closed.error().is_none(), "bytes were lost: {closed}");
        self.connections -= 1;
        if self.connections == 0 {
            cx.stop();
        }
        Ok(())
    }
}

fn flood(server: SocketAddr, connections: usize, window: usize) -> Result {
    let pattern = (0..window + PERIOD).map(|at| (at % PERIOD) as u8).collect();
    let mut event_loop = EventLoop::new()?;
    let flood =
        event_loop.spawn(Flood { server, connections, window, pattern, streams: Vec::new(), is_finishing: false });
    thread::spawn(move || (io::copy(&mut io::stdin(), &mut io::sink()), flood.address().send(())));
    Ok(event_loop.run()?)
}

/// Prints a row, and says whether the pumps kept to their budget.
fn measure(connections: usize, (load, window, is_framed): (&str, usize, bool)) -> Result<bool> {
    let mut event_loop = EventLoop::new()?;
    let mut tally = Tally::default();
    let server = event_loop.spawn(Server { is_framed });
    let options = ListenOptions::new().stream(StreamOptions::new().nodelay(true));
    let address = event_loop
        .with(&server, |_, cx| cx.listen_with("127.0.0.1:0", &options).and_then(|id| cx.listener_addr(id)))??;
    let arguments = ["flood".into(), address.to_string(), connections.to_string(), window.to_string()];
    let mut flood = Command::new(env::current_exe()?).args(arguments).stdin(Stdio::piped()).spawn()?;
    tally.served.reserve(connections);

    let mut times = Vec::new();
    let mut busy = 0;
    while times.len() < FEWEST_PUMPS || tally.served.len() < connections {
        let start = ThreadTime::now();
        let status = event_loop.pump_with(BUDGET, &mut tally)?;
        let time = start.elapsed();
        if tally.bytes > 0 {
            times.push(time);
            busy += usize::from(status == Status::Busy);
            thread::sleep(REST);
        }
        if let Some(status) = flood.try_wait()? {
            return Err(format!("the flood ended early: {status}").into());
        }
    }
    let bytes = tally.bytes;
    drop(flood.stdin.take());
    while flood.try_wait()?.is_none() {
        event_loop.pump_with(BUDGET, &mut tally)?;
    }
    if !flood.wait()?.success() {
        return Err("the flood did not get every byte back".into());
    }

    times.sort();
    let [median, p99, most] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    let pumps = times.len();
    let per_pump = bytes / times.len() / 1024;
    let row = format!("{median:.2?} | {p99:.2?} | {most:.2?}");
    println!("| {connections} | {load} | {pumps} | {}% | {per_pump} KiB | {row} |", 100 * busy / pumps);
    Ok(p99 < ALLOWED)
}

fn main() -> Result {
    rlimit::increase_nofile_limit(u64::MAX)?;
    if let [role, server, connections, window] = &env::args().skip(1).collect::<Vec<_>>()[..]
        && role == "flood"
    {
        return flood(server.parse()?, connections.parse()?, window.parse()?);
    }
    println!(
        "| Connections | Load | Pumps | Left work | Echoed per pump | CPU time: median | 99% | Most |\n{}|",
        "|---".repeat(8)
    );
    let mut has_held = true;
    for connections in [1000, 10_000] {
        for load in LOADS {
            has_held &= measure(connections, load)?;
        }
    }
    if has_held { Ok(()) } else { Err(format!("more than 1% of pumps took over {ALLOWED:?}").into()) }
}
