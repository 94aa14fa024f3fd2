//! Which works to run. The peers and the loads are this same program, run again in another role.

use super::figures::Row;
use super::{
    chart, flatness, http, in_process, latency, load, nats, nats_chat, peers, protocol_load, protocols, quic, servers,
};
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
    WsSmall,
    WsBurst,
    WsLarge,
    WsIdle,
    WsChat,
    TlsSmall,
    TlsLarge,
    TlsIdle,
    TlsChat,
    UdpCrowd,
    UdpBurst,
    ProxySmall,
    File,
    FlightSmall,
    FlightChat,
    RecordSmall,
    RecordChat,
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

    pub fn unit(self) -> &'static str {
        if matches!(self, Self::Idle | Self::WsIdle | Self::TlsIdle) { "bytes" } else { "ns" }
    }

    pub fn name(self) -> String {
        self.to_possible_value().expect("no work is hidden").get_name().into()
    }
}

#[derive(Parser)]
pub struct Flags {
    /// All of them, if none is named
    works: Vec<Work>,
    /// Only the protocols and the cost of recording
    #[arg(long, conflicts_with = "works")]
    protocols: bool,
    /// Each figure is the median of this many [default: 9, and 5 for the protocols and recording]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// How long a server is under load in each round [default: 2000]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    millis: Option<u64>,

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
        Duration::from_millis(self.millis.unwrap_or(2000))
    }

    pub fn rounds(&self) -> u16 {
        self.rounds.unwrap_or(9)
    }

    pub fn protocol_rounds(&self) -> u16 {
        self.rounds.unwrap_or(5)
    }

    fn chosen_works(&self) -> Vec<Work> {
        if self.protocols {
            protocols::works().collect()
        } else if self.works.is_empty() {
            Work::value_variants().to_vec()
        } else {
            self.works.clone()
        }
    }

    /// Only a run with the documented method replaces a chart in the docs.
    fn write_chart(&self, name: &str, chart: &str) -> Result {
        let has_defaults = self.rounds.is_none() && self.millis.is_none();
        let folder = if has_defaults { concat!(env!("CARGO_MANIFEST_DIR"), "/../docs") } else { servers::SCRATCH };
        let path = std::fs::canonicalize(folder)?.join(name);
        std::fs::write(&path, chart)?;
        println!("a chart is in {}", path.display());
        Ok(())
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
        (_, &[port, pid], &[work]) if protocols::includes(work) => {
            return protocol_load::run(work, load::Server { port: port.try_into()?, pid }, flags.time());
        }
        (_, &[port, pid], &[work]) => {
            return load::run(work, load::Server { port: port.try_into()?, pid }, flags.time());
        }
        _ => {}
    }
    let works = flags.chosen_works();
    protocols::prepare(&works)?;
    let mut charted = Vec::new();
    let mut tables = protocols::Tables::default();
    for work in works {
        if protocols::includes(work) {
            let row = protocols::compare(work, &flags)?;
            print!("{row}");
            tables.add(work, row);
            continue;
        }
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
    print!("{tables}");
    if flags.works.is_empty() {
        flags.write_chart("protocols.svg", &chart::draw(tables.charted(), &chart::NARROW))?;
        if !flags.protocols {
            flags.write_chart("performance.svg", &chart::draw(&charted, &chart::WIDE))?;
        }
    }
    Ok(())
}
