//! The shipped programs and the peers' servers under one load, all on one core at the same time.

use super::cli::{Flags, Work};
use super::figures::Row;
use maypole::Result;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, thread};

pub const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

/// Ends with the round.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Builds one package alone, so that it has none of the features that the others turn on. Returns the release folder.
fn build(package: &str, targets: &[&str]) -> PathBuf {
    let mut build = Command::new(env!("CARGO"));
    let status = build.args(["build", "--release", "--quiet", "--package", package]).args(targets).status();
    assert!(status.is_ok_and(|status| status.success()), "cannot build {package}");
    PathBuf::from(SCRATCH).with_file_name("release")
}

/// The programs as users get them.
pub static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| build("maypole-apps", &[]));

pub static EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    build("maypole-examples", &["--example=websocket", "--example=proxy", "--example=send_file"]).join("examples")
});

static HAS_LIBUV: LazyLock<bool> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/compare/peers/libuv.c");
    let status = Command::new("cc").args(["-O2", source, "-luv", "-o", &format!("{SCRATCH}/libuv")]).status();
    let is_built = status.is_ok_and(|status| status.success());
    if !is_built {
        eprintln!("libuv is left out: it needs a C compiler and its headers, which are `libuv1-dev` on Debian");
    }
    is_built
});

pub fn contestants(work: Work) -> Vec<&'static str> {
    let has_floor = matches!(work, Work::Pingpong | Work::Small | Work::Idle);
    let names = [("maypole", true), ("libuv", *HAS_LIBUV), ("tokio", true), ("mio", true), ("epoll", has_floor)];
    names.into_iter().filter(|(_, takes_part)| *takes_part).map(|(name, _)| name).collect()
}

/// The first and the last that this process may use.
pub fn cores() -> Result<[String; 2]> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).ok_or("no list of cores")?;
    let cores: Vec<_> = list.trim().split([',', '-']).collect();
    Ok([cores[0].into(), cores[cores.len() - 1].into()])
}

/// Without wake-up preemption each side works through full batches, as a saturated server does.
pub fn pinned(core: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", core, "chrt", "--batch", "0"]);
    command
}

/// For TCP and for UDP.
pub fn free_port() -> Result<u16> {
    loop {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        if UdpSocket::bind(address).is_ok() {
            return Ok(address.port());
        }
    }
}

/// Returns once it listens, on the port returned.
pub fn start_server(name: &str, work: Work, core: &str) -> Result<(Running, u16)> {
    let port = free_port()?;
    let mut command = pinned(core);
    let protocol = match work {
        Work::Chat => "chat",
        Work::Http | Work::Http2 => "http",
        Work::QuicSmall | Work::QuicBulk => "quic",
        _ => "echo",
    };
    match name {
        "maypole" if work == Work::Chat => command.arg(PROGRAMS.join("maypole-chat")).args(["serve", "--listen"]),
        "maypole" if protocol == "echo" => command.arg(PROGRAMS.join("maypole-echo")).arg("--listen"),
        "libuv" => command.arg(format!("{SCRATCH}/libuv")).arg(protocol),
        _ => command.arg(env::current_exe()?).args(["--peer", &format!("{name}-{protocol}")]),
    };
    let server = Running(command.arg(port.to_string()).stdout(Stdio::null()).spawn()?);
    await_listening(name, port)?;
    Ok((server, port))
}

pub fn await_listening(name: &str, port: u16) -> Result {
    for _ in 0..500 {
        if TcpStream::connect(("127.0.0.1", port)).is_ok() {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    Err(format!("{name} does not listen on port {port} after 5 s").into())
}

pub struct Load(Running, &'static str);

impl Load {
    /// Returns once it has warmed up.
    pub fn start(name: &'static str, work: Work, server: &(Running, u16), core: &str, flags: &Flags) -> Result<Self> {
        let mut command = pinned(core);
        command.arg(env::current_exe()?).arg(work.name()).arg(format!("--millis={}", flags.time().as_millis()));
        command.args(["--load", &server.1.to_string(), &server.0.0.id().to_string()]);
        let mut load = Self(Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?), name);
        load.figures().map(|_| load)
    }

    pub fn go(&mut self) -> Result {
        Ok(self.0.0.stdin.as_mut().ok_or("no pipe")?.write_all(b"\n")?)
    }

    pub fn figures(&mut self) -> Result<Vec<f64>> {
        let mut line = String::new();
        if BufReader::new(self.0.0.stdout.as_mut().ok_or("no pipe")?).read_line(&mut line)? == 0 {
            return Err(format!("{} failed under the load", self.1).into());
        }
        Ok(line.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
    }
}

pub fn compare(work: Work, flags: &Flags) -> Result<Row> {
    compare_servers(contestants(work), work, flags)
}

pub fn compare_servers(names: Vec<&'static str>, work: Work, flags: &Flags) -> Result<Row> {
    let [_, core] = cores()?;
    let mut row = Row::new(work.name(), work.unit(), names.clone());
    for _ in 0..flags.rounds() {
        run_round(&mut row, |index| {
            let server = start_server(names[index], work, &core)?;
            Ok((Load::start(names[index], work, &server, &core, flags)?, server))
        })?;
    }
    Ok(row)
}

/// Runs all loads at the same time. `start` returns a contestant's load, and its servers, which end with the round.
pub fn run_round<Servers>(row: &mut Row, start: impl Fn(usize) -> Result<(Load, Servers)>) -> Result {
    let mut round = Vec::new();
    for index in row.new_order() {
        let (load, servers) = start(index)?;
        round.push((index, load, servers));
    }
    round.iter_mut().try_for_each(|(_, load, _)| load.go())?;
    for (index, load, _) in &mut round {
        row.add(*index, load.figures()?[0]);
    }
    Ok(())
}
