//! The shipped programs and examples on each protocol, beside one peer each, and with and without a recording.
//! As in `servers.rs`, all share one core.

use super::cli::{Flags, Work};
use super::figures::{Row, median};
use super::servers::{
    EXAMPLES, Load, PROGRAMS, Running, SCRATCH, await_listening, cores, free_port, pinned, run_round, start_server,
};
use maypole::Result;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

pub const CERTIFICATE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/certificate.pem");
pub const KEY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/key.pem");
/// What the work `file` sends.
pub const FILE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/file");
pub const FILE_SIZE: usize = 16 << 20;
/// Its bytes repeat after this many. With a prime, a piece that is sent out of order shows.
pub const FILE_PERIOD: usize = 251;
const UWEBSOCKETS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/uwebsockets");
const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/compare/peers");

/// Each work with its operation and its peer, in the words of `docs/performance.md`.
const PROTOCOLS: [(Work, &str, &str); 13] = [
    (Work::WsSmall, "a 64-byte text there and back, 256 connections", "uWebSockets"),
    (Work::WsBurst, "the same, 64 connections that send 32 at once", "uWebSockets"),
    (Work::WsLarge, "16,000 bytes there and back, 32 connections", "uWebSockets"),
    (Work::WsIdle, "resident memory of one of 4,000 connections", "uWebSockets"),
    (Work::WsChat, "as `chat`", "maypole's plain chat"),
    (Work::TlsSmall, "as `ws-small`", "tokio-rustls"),
    (Work::TlsLarge, "as `ws-large`", "tokio-rustls"),
    (Work::TlsIdle, "as `ws-idle`", "tokio-rustls"),
    (Work::TlsChat, "as `chat`", "tokio-rustls"),
    (Work::UdpCrowd, "a 64-byte round trip, 64 clients", "recvmmsg and sendmmsg by hand"),
    (Work::UdpBurst, "a 1,200-byte round trip, 4 clients that send 16 at once", "the same with GSO"),
    (Work::ProxySmall, "as `small`, through a proxy", "HAProxy"),
    (Work::File, "1 MiB of a cached file", "sendfile by hand"),
];
const RECORDINGS: [Work; 4] = [Work::FlightSmall, Work::FlightChat, Work::RecordSmall, Work::RecordChat];

pub fn works() -> impl Iterator<Item = Work> {
    PROTOCOLS.iter().map(|(work, ..)| *work).chain(RECORDINGS)
}

pub fn includes(work: Work) -> bool {
    works().any(|other| other == work)
}

pub fn file_pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % FILE_PERIOD) as u8).collect()
}

fn haproxy() -> &'static str {
    // Debian keeps it where only root's path looks.
    if Path::new("/usr/sbin/haproxy").exists() { "/usr/sbin/haproxy" } else { "haproxy" }
}

fn succeeds(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).status().is_ok_and(|status| status.success())
}

/// Makes what these works need, so that a missing peer shows before the first measurement.
pub fn prepare(works: &[Work]) -> Result {
    let needs = |name| PROTOCOLS.iter().any(|(work, _, peer)| *peer == name && works.contains(work));
    if needs("uWebSockets") && !succeeds(Command::new(format!("{PEERS}/build-uwebsockets")).arg(UWEBSOCKETS)) {
        return Err("cannot build the uWebSockets peer: it needs a C++20 compiler, which is `g++` on Debian".into());
    }
    if needs("HAProxy") && !succeeds(Command::new(haproxy()).arg("-v")) {
        return Err("cannot run HAProxy, which is `haproxy` on Debian".into());
    }
    if needs("tokio-rustls") {
        let pair = rcgen::generate_simple_self_signed(["localhost".into()])?;
        fs::write(CERTIFICATE, pair.cert.pem())?;
        fs::write(KEY, pair.signing_key.serialize_pem())?;
    }
    if works.contains(&Work::File) {
        fs::write(FILE, file_pattern(FILE_SIZE))?;
    }
    Ok(())
}

/// Where a server listens, and where it forwards to if it is a proxy.
struct Place {
    address: String,
    port: u16,
    upstream: String,
}

fn add_ours(command: &mut Command, work: Work, place: &Place) {
    let address = place.address.as_str();
    let echo = PROGRAMS.join("maypole-echo");
    let chat = PROGRAMS.join("maypole-chat");
    let tls = ["--tls-cert", CERTIFICATE, "--tls-key", KEY];
    match work {
        Work::WsSmall | Work::WsBurst | Work::WsLarge | Work::WsIdle => {
            command.arg(EXAMPLES.join("websocket")).arg(address)
        }
        Work::WsChat => command.arg(chat).args(["serve", "--listen", "0", "--web", address]),
        Work::TlsSmall | Work::TlsLarge | Work::TlsIdle => command.arg(echo).args(["--listen", address]).args(tls),
        Work::TlsChat => command.arg(chat).args(["serve", "--listen", address]).args(tls),
        Work::UdpCrowd | Work::UdpBurst => command.arg(echo).args(["--listen", address, "--udp", address]),
        Work::ProxySmall => command.arg(EXAMPLES.join("proxy")).args([address, &place.upstream]),
        Work::File => command.arg(EXAMPLES.join("send_file")).args([FILE, address]),
        Work::FlightSmall | Work::RecordSmall => command.arg(echo).args(["--listen", address]),
        Work::FlightChat | Work::RecordChat => command.arg(chat).args(["serve", "--listen", address]),
        _ => unreachable!("{} is no protocol", work.name()),
    };
}

fn add_peer(command: &mut Command, work: Work, place: &Place) -> Result {
    let port = place.port.to_string();
    let this = env::current_exe()?;
    match work {
        Work::WsSmall | Work::WsBurst | Work::WsLarge | Work::WsIdle => command.args([UWEBSOCKETS, &port]),
        Work::WsChat => command.arg(PROGRAMS.join("maypole-chat")).args(["serve", "--listen", &port]),
        Work::TlsSmall | Work::TlsLarge | Work::TlsIdle => command.arg(this).args(["--peer", "tokio-tls-echo", &port]),
        Work::TlsChat => command.arg(this).args(["--peer", "tokio-tls-chat", &port]),
        Work::UdpCrowd => command.arg(this).args(["--peer", "mmsg-udp", &port]),
        Work::UdpBurst => command.arg(this).args(["--peer", "gso-udp", &port]),
        Work::ProxySmall => command
            .args([haproxy(), "-db", "-f", &format!("{PEERS}/haproxy.cfg")])
            .envs([("ADDRESS", &place.address), ("UPSTREAM", &place.upstream)]),
        Work::File => command.arg(this).args(["--peer", "sendfile", &port]),
        _ => unreachable!("{} has no peer", work.name()),
    };
    Ok(())
}

/// The work whose load a server gets.
fn load_of(work: Work, is_first: bool) -> Work {
    match work {
        Work::ProxySmall | Work::FlightSmall | Work::RecordSmall => Work::Small,
        Work::FlightChat | Work::RecordChat => Work::Chat,
        Work::WsChat if !is_first => Work::Chat,
        _ => work,
    }
}

/// A server goes on when its recording ends, and would then seem to record for nothing.
fn check_recording(log: &Path) -> Result {
    match fs::read_to_string(log)?.lines().find(|line| line.contains("the recording")) {
        Some(warning) => Err(format!("the round was not recorded to its end: {warning}").into()),
        None => Ok(()),
    }
}

pub fn compare(work: Work, flags: &Flags) -> Result<Row> {
    let [_, core] = cores()?;
    let is_recording = RECORDINGS.contains(&work);
    let names = match PROTOCOLS.iter().find(|(other, ..)| *other == work) {
        Some((_, _, peer)) => ["maypole", peer],
        None => ["recording", "without"],
    };
    let mut row = Row::new(work.name(), work.unit(), names);
    for _ in 0..flags.protocol_rounds() {
        let folder = tempfile::tempdir_in(SCRATCH)?;
        let log = folder.path().join("log");
        run_round(&mut row, |index| {
            let is_first = index == 0;
            let echo = if work == Work::ProxySmall { Some(start_server("mio", Work::Small, &core)?) } else { None };
            let upstream = echo.as_ref().map_or_else(String::new, |(_, port)| format!("127.0.0.1:{port}"));
            let port = free_port()?;
            let place = Place { address: format!("127.0.0.1:{port}"), port, upstream };

            let mut command = pinned(&core);
            if is_first || is_recording {
                add_ours(&mut command, work, &place);
            } else {
                add_peer(&mut command, work, &place)?;
            }
            if is_first && is_recording {
                let is_flight = matches!(work, Work::FlightSmall | Work::FlightChat);
                command.arg(if is_flight { "--flight-recorder" } else { "--record" }).arg(folder.path().join("run"));
                command.env_remove("RUST_LOG").stderr(fs::File::create(&log)?);
            }
            let server = (Running(command.stdout(Stdio::null()).spawn()?), port);
            await_listening(names[index], port)?;
            Ok((Load::start(names[index], load_of(work, is_first), &server, &core, flags)?, (server, echo)))
        })?;
        if is_recording {
            check_recording(&log)?;
        }
    }
    Ok(row)
}

/// The results, which display as the tables under Protocols and Recording in `docs/performance.md`.
#[derive(Default)]
pub struct Tables {
    /// Each with its operation.
    protocols: Vec<(String, Row)>,
    recordings: Vec<Row>,
}

impl Tables {
    pub fn add(&mut self, work: Work, row: Row) {
        match PROTOCOLS.iter().find(|(other, ..)| *other == work) {
            Some((_, operation, _)) if work.unit() == "bytes" => {
                self.protocols.push((format!("{operation}: {} bytes", with_comma(row.cost(0) as u64)), row));
            }
            Some((_, operation, _)) => self.protocols.push((operation.to_string(), row)),
            None => self.recordings.push(row),
        }
    }

    pub fn charted(&self) -> impl Iterator<Item = &Row> {
        self.protocols.iter().map(|(_, row)| row)
    }
}

fn with_comma(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_comma(number / 1000), number % 1000) }
}

impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.protocols.is_empty() {
            writeln!(f, "\n| Workload | One operation | Peer | Ratio |\n|---|---|---|---|")?;
        }
        for (operation, row) in &self.protocols {
            for (peer, ratios) in row.ratios() {
                writeln!(f, "| `{}` | {operation} | {peer} | {:.2} |", row.work, median(&ratios))?;
            }
        }
        if !self.recordings.is_empty() {
            writeln!(f, "\n| Workload | Ratio |\n|---|---|")?;
        }
        for row in &self.recordings {
            for (_, ratios) in row.ratios() {
                writeln!(f, "| `{}` | {:.2} |", row.work, median(&ratios))?;
            }
        }
        Ok(())
    }
}
