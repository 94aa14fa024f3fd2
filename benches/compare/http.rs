//! One axum router on maypole and on tokio, under wrk and h2load. As in `servers.rs`, all share one core.

use super::cli::{Flags, Work};
use super::figures::Row;
use super::load::Server;
use super::servers::{cores, pinned, start_server};
use maypole::Result;
use std::process::{Child, Stdio};

const NAMES: [&str; 2] = ["maypole", "tokio"];

fn start_load(work: Work, port: u16, core: &str, flags: &Flags) -> Result<Child> {
    let seconds = flags.time().as_secs().max(1).to_string();
    let mut command = pinned(core);
    if work == Work::Http {
        command.args(["wrk", "-t1", "-c256", "-d", &seconds]);
    } else {
        command.args(["h2load", "-c32", "-m8", "-D", &seconds]);
    }
    Ok(command.arg(format!("http://127.0.0.1:{port}/")).stdout(Stdio::piped()).spawn()?)
}

/// How many requests were answered with 200. Any other outcome is an error.
fn count_requests(work: Work, load: Child) -> Result<f64> {
    let report = String::from_utf8(load.wait_with_output()?.stdout)?;
    let (after_count, is_clean) = if work == Work::Http {
        (" requests in ", !report.contains("errors") && !report.contains("Non-2xx"))
    } else {
        (" succeeded, ", report.contains(" 0 failed, 0 errored"))
    };
    let count = report.split_once(after_count).and_then(|(before, _)| before.split_whitespace().last());
    let count = count.filter(|_| is_clean).ok_or(format!("the load failed; it needs wrk and h2load:\n{report}"))?;
    Ok(count.parse()?)
}

pub fn compare(work: Work, flags: &Flags) -> Result<Row> {
    let [_, core] = cores()?;
    let mut row = Row::new(work.name(), "ns", NAMES);
    for _ in 0..flags.rounds() {
        let order = row.new_order();
        let servers = order.iter().map(|&index| start_server(NAMES[index], work, &core)).collect::<Result<Vec<_>>>()?;
        let mut loads = Vec::new();
        for (process, port) in &servers {
            let server = Server { port: *port, pid: process.0.id() };
            loads.push((server.cpu_ns(), server, start_load(work, *port, &core, flags)?));
        }
        for (index, (before, server, load)) in order.into_iter().zip(loads) {
            let requests = count_requests(work, load)?;
            row.add(index, (server.cpu_ns() - before) as f64 / requests);
        }
    }
    Ok(row)
}
