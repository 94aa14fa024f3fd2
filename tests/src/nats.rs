//! A real nats-server, which ends with the test.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

pub struct NatsServer {
    process: Child,
    pub port: u16,
    /// For the other nodes of a cluster.
    pub route_port: Option<u16>,
}

impl NatsServer {
    /// The port -1 is any.
    pub fn start(port: i32, flags: &[&str]) -> Self {
        let mut command = Command::new("nats-server");
        command.args(["--addr", "127.0.0.1", "--port", &port.to_string()]).args(flags).stderr(Stdio::piped());
        let mut process = command.spawn().expect("nats-server is installed");
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut port_for = |kind: &str| {
            log.find_map(|line| line.split_once(&format!("{kind} connections on 127.0.0.1:"))?.1.parse().ok())
        };
        let port = port_for("client");
        let route_port = if flags.contains(&"--cluster") { port_for("route") } else { None };
        thread::spawn(move || log.count());
        Self { process, port: port.expect("nats-server has started"), route_port }
    }

    /// After `SIGSTOP` it waits until all threads have stopped, since those could still serve a request.
    #[cfg(unix)]
    pub fn signal(&self, signal: i32) {
        use rustix::process::{Pid, WaitOptions, waitpid};
        crate::send_signal(self.process.id(), signal);
        if signal == libc::SIGSTOP {
            waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED).unwrap();
        }
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// Asks on a connection of its own, and returns the answer.
    pub fn request(&self, subject: &str, payload: &str) -> String {
        self.request_within(crate::PATIENCE, subject, payload).expect("NATS answers")
    }

    pub fn request_within(&self, time: Duration, subject: &str, payload: &str) -> Option<String> {
        let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        socket.set_read_timeout(Some(time)).unwrap();
        let size = payload.len();
        write!(socket, "CONNECT {{}}\r\nSUB answer 1\r\nPUB {subject} answer {size}\r\n{payload}\r\n").unwrap();
        let lines = BufReader::new(socket).lines().map_while(Result::ok);
        lines.skip_while(|line| !line.starts_with("MSG ")).nth(1)
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        self.wait();
    }

    pub fn wait(&mut self) {
        self.process.wait().unwrap();
    }
}

impl Drop for NatsServer {
    fn drop(&mut self) {
        self.kill();
    }
}
