//! An ask across processes, beside a bare request of async-nats on a one-thread tokio runtime. This process asks.

use super::cli::Flags;
use super::figures::Row;
use super::load::Server;
use super::peers::nats::{SUBJECT, url};
use super::servers::{Running, await_listening, free_port};
use maypole::{Context, Error, EventLoop, Handler, Result};
use maypole_handlers::nats::{Nats, Options, Remote};
use std::cell::Cell;
use std::io::Read;

use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

const QUESTION: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps that many asks under way until the time given, and returns how many it made.
type Ask = fn(u16, usize, Instant) -> Result<u64>;

struct Asker {
    remote: Remote<String, String>,
    end: Instant,
    under_way: usize,
    count: Rc<Cell<u64>>,
}

type Answer = Result<String, Error>;

impl Asker {
    fn ask(&self, cx: &mut Context<Answer>) {
        self.remote.ask(cx, &QUESTION.into(), TIMEOUT, |answer| answer);
    }
}

impl Handler<Answer> for Asker {
    fn on_start(&mut self, cx: &mut Context<Answer>) -> Result {
        (0..self.under_way).for_each(|_| self.ask(cx));
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Answer>, answer: Answer) -> Result {
        assert_eq!(answer?, QUESTION);
        self.count.update(|count| count + 1);
        if Instant::now() < self.end {
            self.ask(cx)
        } else {
            cx.stop()
        }
        Ok(())
    }
}

fn ask_with_maypole(port: u16, under_way: usize, end: Instant) -> Result<u64> {
    let remote = Nats::connect(&url(port), &Options::new())?.remote(SUBJECT)?;
    let count = Rc::default();
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Asker { remote, end, under_way, count: Rc::clone(&count) });
    event_loop.run()?;
    Ok(count.get())
}

fn ask_bare(port: u16, under_way: usize, end: Instant) -> Result<u64> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let client = async_nats::connect(url(port)).await?;
        let mut askers = tokio::task::JoinSet::new();
        for client in std::iter::repeat_n(client, under_way) {
            askers.spawn(async move {
                let mut count = 0;
                while Instant::now() < end {
                    assert_eq!(client.request(SUBJECT, QUESTION.into()).await.unwrap().payload, QUESTION);
                    count += 1;
                }
                count
            });
        }
        Ok(askers.join_all().await.into_iter().sum())
    })
}

/// The time that an ask adds, and the CPU that it takes at its two ends, in nanoseconds.
fn measure(peer: &str, ask: Ask, port: u16, under_way: usize, time: Duration) -> Result<[f64; 2]> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut responder = Running(command.args(["--peer", peer, &port.to_string()]).stdout(Stdio::piped()).spawn()?);
    responder.0.stdout.as_mut().ok_or("no stdout")?.read_exact(&mut [0])?;
    let cpu = || [std::process::id(), responder.0.id()].map(|pid| Server { port, pid }.cpu_ns()).iter().sum::<u64>();
    let cpu_before = cpu();
    let start = Instant::now();
    let count = ask(port, under_way, start + time)? as f64;
    Ok([start.elapsed().as_nanos() as f64 / count, (cpu() - cpu_before) as f64 / count])
}

pub fn start_nats(flags: &[&str]) -> Result<(Running, u16)> {
    let port = free_port()?;
    let mut command = Command::new("nats-server");
    command.args(["--addr", "127.0.0.1", "--port", &port.to_string()]).args(flags).stderr(Stdio::null());
    let server = Running(command.spawn().map_err(|error| format!("cannot run nats-server: {error}"))?);
    await_listening("nats-server", port)?;
    Ok((server, port))
}

pub fn compare(flags: &Flags) -> Result<Vec<Row>> {
    let (_server, port) = start_nats(&[])?;

    let contestants: [(&str, Ask); 2] = [("maypole-nats", ask_with_maypole), ("bare-nats", ask_bare)];
    let mut rows = Vec::new();
    for under_way in [1, 256] {
        let mut pair = ["time", "CPU"]
            .map(|cost| Row::new(format!("nats {cost}, {under_way} at once"), "ns", ["maypole", "bare"]));
        for _ in 0..flags.rounds() {
            for index in pair[0].new_order() {
                let (peer, ask) = contestants[index];
                let costs = measure(peer, ask, port, under_way, flags.time())?;
                pair.iter_mut().zip(costs).for_each(|(row, cost)| row.add(index, cost));
            }
        }
        rows.extend(pair);
    }
    Ok(rows)
}
