//! The chat on 1, 2 and 4 servers with NATS, beside one server without it.

use super::cli::Flags;
use super::figures::Row;
use super::load::{Server, chat_rounds, read_some, register, wait};
use super::nats::start_nats;
use super::peers::nats::url;
use super::servers::{PROGRAMS, Running, SCRATCH, await_listening, free_port};
use maypole::Result;
use mio::{Events, Poll};
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// With how many servers use NATS.
const CONTESTANTS: [(&str, usize); 4] = [("no NATS", 0), ("1 server", 1), ("2 servers", 2), ("4 servers", 4)];

const CROWD: usize = 10_000;
const CROWD_ROOM: usize = 20;

#[derive(Clone, Copy)]
enum Load {
    Room {
        members: usize,
        speakers: usize,
        burst: usize,
    },
    /// Sessions in many rooms. In each round, one member of each room says a line.
    Crowd,
}

/// Returns when all have joined, with a function for one round.
fn crowd_rounds(servers: &[Server]) -> impl FnMut() -> usize + use<> {
    let join = |key: usize| {
        let mut stream = servers[key % servers.len()].connect();
        stream.write_all(format!("/hello {key:016} m{key} room{}\n", key / CROWD_ROOM).as_bytes()).unwrap();
        stream
    };
    let mut poll = Poll::new().unwrap();
    let mut streams = register(&poll, (0..CROWD).map(join).collect());
    let mut events = Events::with_capacity(1024);
    let mut buffer = vec![0; 256 * 1024];
    let mut read_until = move |streams: &mut [mio::net::TcpStream], mark: u8, expected: usize| {
        let mut seen = 0;
        while seen < expected {
            wait(&mut poll, &mut events);
            for event in &events {
                let len = read_some(&mut streams[event.token().0], &mut buffer);
                seen += buffer[..len].iter().filter(|&&byte| byte == mark).count();
            }
        }
        assert_eq!(seen, expected, "more lines arrived than were due");
    };
    // Each gets `= session` and `= at`.
    read_until(&mut streams, b'=', 2 * CROWD);
    let line = format!("{}\n", "x".repeat(48));
    move || {
        for room in 0..CROWD / CROWD_ROOM {
            streams[room * CROWD_ROOM + room % CROWD_ROOM].write_all(line.as_bytes()).unwrap();
        }
        read_until(&mut streams, b'#', CROWD);
        CROWD
    }
}

fn start_chat(flags: &[&str]) -> Result<(Running, Server)> {
    let port = free_port()?;
    let mut command = Command::new(PROGRAMS.join("maypole-chat"));
    command.args(["serve", "--listen", &port.to_string()]).args(flags);
    let process = Running(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
    await_listening("maypole-chat", port)?;
    let pid = process.0.id();
    Ok((process, Server { port, pid }))
}

/// The nanoseconds of CPU for each delivered line, of the chat servers and of NATS. Then those that joining has taken.
fn measure(load: Load, count: usize, time: Duration) -> Result<[f64; 3]> {
    let storage = tempfile::tempdir_in(SCRATCH)?;
    let (nats, port) = start_nats(&["-js", "-sd", &storage.path().to_string_lossy()])?;
    let flags = if count == 0 { &[][..] } else { &["--nats", &url(port)] };
    let started: Result<(Vec<_>, Vec<_>)> = (0..count.max(1)).map(|_| start_chat(flags)).collect();
    let (_processes, servers) = started?;
    let start = Instant::now();
    let mut round: Box<dyn FnMut() -> usize> = match load {
        Load::Room { members, speakers, burst } => Box::new(chat_rounds(&servers, members, speakers, burst)),
        Load::Crowd => Box::new(crowd_rounds(&servers)),
    };
    let joining = start.elapsed().as_nanos() as f64;
    round();

    let cpu = || [servers.iter().map(Server::cpu_ns).sum(), Server { port, pid: nats.0.id() }.cpu_ns()];
    let before = cpu();
    let start = Instant::now();
    let mut delivered = 0;
    while start.elapsed() < time {
        delivered += round();
    }
    let after = cpu();
    let [chat, nats] = [0, 1].map(|index| (after[index] - before[index]) as f64 / delivered as f64);
    Ok([chat, nats, joining])
}

pub fn compare(flags: &Flags) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    let loads = [
        ("room of 500", Load::Room { members: 500, speakers: 20, burst: 4 }),
        ("room of 20", Load::Room { members: 20, speakers: 1, burst: 1 }),
        ("500 rooms", Load::Crowd),
    ];
    for (name, load) in loads {
        let name = |cost| format!("{name}, {cost}");
        let mut joining = Row::new(name("joining"), "ms", CONTESTANTS.map(|(name, _)| name));
        let mut chat = Row::new(name("chat"), "ns", CONTESTANTS.map(|(name, _)| name));
        let mut nats = Row::new(name("NATS"), "ns", CONTESTANTS[1..].iter().map(|(name, _)| *name));
        for _ in 0..flags.rounds() {
            for index in chat.new_order() {
                let [chat_cost, nats_cost, joining_time] = measure(load, CONTESTANTS[index].1, flags.time())?;
                chat.add(index, chat_cost);
                joining.add(index, joining_time / 1e6);
                if index > 0 {
                    nats.add(index - 1, nats_cost);
                }
            }
        }
        rows.extend([chat, nats]);
        rows.extend(matches!(load, Load::Crowd).then_some(joining));
    }
    Ok(rows)
}
