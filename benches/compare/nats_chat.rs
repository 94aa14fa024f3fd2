//! The chat on 1, 2 and 4 servers with NATS, beside one server without it.

use super::cli::Flags;
use super::figures::Row;
use super::load::{Server, chat_rounds};
use super::nats::start_nats;
use super::peers::nats::url;
use super::servers::{PROGRAMS, Running, SCRATCH, await_listening, free_port};
use maypole::Result;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// With how many servers use NATS.
const CONTESTANTS: [(&str, usize); 4] = [("no NATS", 0), ("1 server", 1), ("2 servers", 2), ("4 servers", 4)];

#[derive(Clone, Copy)]
struct Room {
    members: usize,
    speakers: usize,
    burst: usize,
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

/// The CPU of the chat servers, and that of NATS, for each delivered line.
fn measure(room: Room, count: usize, time: Duration) -> Result<[f64; 2]> {
    let storage = tempfile::tempdir_in(SCRATCH)?;
    let (nats, port) = start_nats(&["-js", "-sd", &storage.path().to_string_lossy()])?;
    let flags = if count == 0 { &[][..] } else { &["--nats", &url(port)] };
    let started: Result<(Vec<_>, Vec<_>)> = (0..count.max(1)).map(|_| start_chat(flags)).collect();
    let (_processes, servers) = started?;
    let mut round = chat_rounds(&servers, room.members, room.speakers, room.burst);
    round();

    let cpu = || [servers.iter().map(Server::cpu_ns).sum(), Server { port, pid: nats.0.id() }.cpu_ns()];
    let before = cpu();
    let start = Instant::now();
    let mut delivered = 0;
    while start.elapsed() < time {
        delivered += round();
    }
    let after = cpu();
    Ok([0, 1].map(|index| (after[index] - before[index]) as f64 / delivered as f64))
}

pub fn compare(flags: &Flags) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for room in [Room { members: 500, speakers: 20, burst: 4 }, Room { members: 20, speakers: 1, burst: 1 }] {
        let name = |cost| format!("room of {}, {cost}", room.members);
        let mut chat = Row::new(name("chat"), "ns", CONTESTANTS.map(|(name, _)| name));
        let mut nats = Row::new(name("NATS"), "ns", CONTESTANTS[1..].iter().map(|(name, _)| *name));
        for _ in 0..flags.rounds() {
            for index in chat.new_order() {
                let [chat_cost, nats_cost] = measure(room, CONTESTANTS[index].1, flags.time())?;
                chat.add(index, chat_cost);
                if index > 0 {
                    nats.add(index - 1, nats_cost);
                }
            }
        }
        rows.extend([chat, nats]);
    }
    Ok(rows)
}
