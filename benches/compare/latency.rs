//! Round trips beside a flooding neighbour. One server at a time has a core to itself, and its load has another.

use super::cli::{Flags, Work};
use super::figures::{Row, sorted};
use super::load::{Server, await_go, read_some, register, wait};
use super::servers::{Load, contestants, cores, start_server};
use maypole::Result;
use mio::{Events, Poll};
use std::io::Write;
use std::time::{Duration, Instant};

const PERCENTILES: [(&str, f64); 3] = [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999)];
const PING: [u8; 64] = [7; 64];
/// How much the neighbour keeps in flight, and how much it moves between two looks for the answer.
const WINDOW: usize = 4 << 20;
const STEP: usize = 64 << 10;

pub fn compare(flags: &Flags) -> Result<Vec<Row>> {
    let names = contestants(Work::Latency);
    let [load_core, core] = cores()?;
    let mut rows = Vec::from(PERCENTILES.map(|(name, _)| Row::new(format!("latency, {name}"), "µs", names.clone())));
    rows.push(Row::new("the neighbour's MiB", "µs", names.clone()));
    for _ in 0..flags.rounds() {
        for index in rows[0].new_order() {
            let server = start_server(names[index], Work::Latency, &core)?;
            let mut load = Load::start(names[index], Work::Latency, &server, &load_core, flags)?;
            load.go()?;
            for (row, figure) in rows.iter_mut().zip(load.figures()?) {
                row.add(index, figure);
            }
        }
    }
    Ok(rows)
}

pub fn load(server: &Server, time: Duration) -> Result {
    let mut poll = Poll::new()?;
    let mut events = Events::with_capacity(8);
    let mut streams = register(&poll, vec![server.connect(), server.connect()]);
    let [pinger, flooder] = &mut streams[..] else { unreachable!("two were registered") };
    let block = vec![9; STEP];
    let mut buffer = vec![0; STEP];
    let mut samples = Vec::new();
    let mut flooded = 0;
    let mut returned = 0;
    let mut answered = 0;
    await_go();
    let start = Instant::now();
    let mut asked_at = Instant::now();
    pinger.write_all(&PING)?;
    while start.elapsed() < time {
        let heard = read_some(pinger, &mut buffer);
        answered += heard;
        if answered == PING.len() {
            samples.push(asked_at.elapsed().as_secs_f64() * 1e6);
            answered = 0;
            asked_at = Instant::now();
            pinger.write_all(&PING)?;
        }
        let sent = if flooded - returned < WINDOW { flooder.write(&block).unwrap_or(0) } else { 0 };
        let back = read_some(flooder, &mut buffer);
        assert!(buffer[..back] == block[..back], "the echo differs from what was sent");
        flooded += sent;
        returned += back;
        if heard + sent + back == 0 {
            wait(&mut poll, &mut events);
        }
    }
    // A ping that is starved to the end counts too.
    samples.push(asked_at.elapsed().as_secs_f64() * 1e6);
    let samples = sorted(samples);
    for (_, share) in PERCENTILES.iter() {
        print!("{} ", samples[(samples.len() as f64 * share) as usize]);
    }
    println!("{}", time.as_secs_f64() * 1e6 / (returned as f64 / f64::from(1 << 20)));
    Ok(())
}
