//! Which works to run. The peers and the loads are this same program, run again in another role.

use super::figures::Row;
use super::{chart, flatness, http, in_process, latency, load, nats, nats_chat, peers, quic, servers};
use clap::{Parser, ValueEnum};
use maypole::Result;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Work {
    Pingpong,
    Small,
    Crowd,
    Bulk,
    Churn,
    Chat,
    Idle,
    Http,
    Http2,
    QuicSmall,
    QuicBulk,
    Nats,
    NatsChat,
    Timers,
    Lateness,
    CrossThread,
    SameThread,
    EmptyPump,
    Latency,
    Flatness,
}

impl Work {
    fn is_charted(self) -> bool {
        !matches!(
            self,
            Self::Latency
                | Self::Flatness
                | Self::Http
                | Self::Http2
                | Self::QuicSmall
                | Self::QuicBulk
                | Self::Nats
                | Self::NatsChat
        )
    }

    pub fn name(self) -> String {
        self.to_possible_value().expect("no work is hidden").get_name().into()
    }
}

#[derive(Parser)]
pub struct Flags {
    /// All of them, if none is named
    works: Vec<Work>,
    /// Each figure is the median of this many
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// How long a server is under load in each round
    #[arg(long, default_value_t = 2000)]
    millis: u64,

    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
    #[arg(long, hide = true, num_args = 2)]
    peer: Vec<String>,
    #[arg(long, hide = true, num_args = 2)]
    load: Vec<u32>,
}

impl Flags {
    pub fn time(&self) -> Duration {
        Duration::from_millis(self.millis)
    }
}

pub fn main() -> Result {
    let flags = Flags::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    match (&flags.peer[..], &flags.load[..], &flags.works[..]) {
        ([name, port], ..) => return peers::serve(name, port.parse()?),
        (_, &[port, pid], &[work @ (Work::QuicSmall | Work::QuicBulk)]) => {
            return quic::run_load(work, load::Server { port: port.try_into()?, pid }, flags.time());
        }
        (_, &[port, pid], &[work]) => {
            return load::run(work, load::Server { port: port.try_into()?, pid }, flags.time());
        }
        _ => {}
    }
    let mut charted = Vec::new();
    for &work in if flags.works.is_empty() { Work::value_variants() } else { &flags.works } {
        let rows: Vec<Row> = match work {
            Work::Timers | Work::Lateness | Work::CrossThread | Work::SameThread | Work::EmptyPump => {
                in_process::compare(work, &flags)?
            }
            Work::Http | Work::Http2 => vec![http::compare(work, &flags)?],
            Work::QuicSmall | Work::QuicBulk => vec![quic::compare(work, &flags)?],
            Work::Nats => nats::compare(&flags)?,
            Work::NatsChat => nats_chat::compare(&flags)?,
            Work::Latency => latency::compare(&flags)?,
            Work::Flatness => flatness::compare(&flags)?,
            _ => vec![servers::compare(work, &flags)?],
        };
        for row in rows.iter() {
            print!("{row}");
        }
        charted.extend(rows.into_iter().take(1).filter(|_| work.is_charted()));
    }
    if flags.works.is_empty() {
        let path = format!("{}/performance.svg", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(&path, chart::draw(&charted))?;
        println!("the chart is in {path}");
    }
    Ok(())
}
