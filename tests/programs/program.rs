//! A running program, which ends with the test.

use maypole_tests::PATIENCE;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, ExitStatus, Output, Stdio};
use std::sync::mpsc;
use std::{env, thread};

/// With these two variables set, the programs are Windows builds under Wine, and their peers stay native.
const WINE: &str = "MAYPOLE_TEST_WINE";
const WINDOWS_BUILDS: &str = "MAYPOLE_TEST_WINDOWS_BUILDS";

pub fn is_under_wine() -> bool {
    env::var_os(WINE).is_some()
}

fn program(name: &str, native: &str, args: &[&str]) -> Command {
    let mut command = Command::new(env::var_os(WINE).unwrap_or(native.into()));
    if is_under_wine() {
        command.arg(format!("{}/{name}.exe", env::var(WINDOWS_BUILDS).unwrap()));
    }
    command.args(args).env_remove("RUST_LOG");
    command
}

pub fn echo(args: &[&str]) -> Command {
    program("program-echo", env!("CARGO_BIN_EXE_program-echo"), args)
}

pub fn chat(args: &[&str]) -> Command {
    program("program-chat", env!("CARGO_BIN_EXE_program-chat"), &[&["serve"], args].concat())
}

#[cfg(unix)]
pub fn reader(args: &[&str]) -> Command {
    program("program-recording", env!("CARGO_BIN_EXE_program-recording"), args)
}

/// A path in a new folder, which lasts as long as the first value.
#[cfg(unix)]
pub fn new_path(name: &str) -> (tempfile::TempDir, String) {
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join(name).display().to_string();
    (folder, path)
}

pub fn join(address: impl ToString, name: &str) -> Command {
    program("program-chat", env!("CARGO_BIN_EXE_program-chat"), &["join", &address.to_string(), "--name", name])
}

/// Wine 8 can trip over a thread that starts or ends as its program exits. Then it adds a line to stderr, or hangs
/// until its server kills the program, and the code is lost.
#[track_caller]
pub fn assert_exit_code(code: i32, status: ExitStatus, stderr: &str) {
    let is_code_lost = is_under_wine() && status.to_string().contains("SIGKILL");
    assert!(status.code() == Some(code) || is_code_lost, "{status}: {stderr}");
}

/// Checks the exit code, and returns stdout and stderr.
#[track_caller]
pub fn ended_with(code: i32, output: Output) -> (String, String) {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_exit_code(code, output.status, &stderr);
    (stdout, stderr.split_inclusive('\n').filter(|line| !line.starts_with("wine client error:")).collect())
}

pub struct Program {
    pub child: Child,
    stdout: BufReader<ChildStdout>,
    is_under_wine: bool,
}

impl Program {
    /// Ends it with Ctrl-C, and returns its stderr.
    #[cfg(unix)]
    pub fn stop(self) -> String {
        maypole_tests::send_signal(self.child.id(), libc::SIGINT);
        self.finish(0).1
    }

    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let is_under_wine = env::var_os(WINE).is_some_and(|wine| wine == command.get_program());
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child, is_under_wine }
    }

    /// Starts a server on a free port.
    pub fn serve(mut command: Command) -> (Self, SocketAddr) {
        command.args(["--listen", "0"]);
        let mut program = Self::start(command);
        let address = program.listening_on();
        (program, address)
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line
    }

    pub fn listening_on(&mut self) -> SocketAddr {
        let line = self.line();
        assert!(!line.is_empty(), "{:?}", std::io::read_to_string(self.child.stderr.take().unwrap()));
        line.strip_prefix("listening on ").and_then(|rest| rest.strip_suffix('\n')?.parse().ok()).expect(&line)
    }

    /// Waits for it to exit with `code`, and returns the rest of its stdout and its stderr.
    #[track_caller]
    pub fn finish(mut self, code: i32) -> (String, String) {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        self.stdout.read_to_end(&mut stdout).unwrap();
        self.child.stderr.take().unwrap().read_to_end(&mut stderr).unwrap();
        ended_with(code, Output { status: self.child.wait().unwrap(), stdout, stderr })
    }

    /// Presses Ctrl-C until it ends.
    #[cfg(unix)]
    fn interrupt(&mut self) {
        let start = std::time::Instant::now();
        while self.child.try_wait().is_ok_and(|end| end.is_none()) && start.elapsed() < PATIENCE {
            maypole_tests::send_signal(self.child.id(), libc::SIGINT);
            thread::sleep(20 * maypole_tests::MS);
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let early_end = self.child.try_wait();
        // Killing a program that waits on sockets can crash Wine 8's server, and so every other test's program.
        if self.is_under_wine {
            #[cfg(unix)]
            self.interrupt();
        }
        let _ = (self.child.kill(), self.child.wait());
        if let Some(stderr) = self.child.stderr.take().filter(|_| thread::panicking()) {
            // On a thread, since a child of the program may hold the pipe open.
            let (sender, text) = mpsc::channel();
            thread::spawn(move || sender.send(std::io::read_to_string(stderr)));
            eprintln!("the program's end: {early_end:?}, and its stderr: {:?}", text.recv_timeout(PATIENCE));
        }
    }
}
