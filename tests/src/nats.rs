//! A real nats-server, which ends with the test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;

pub struct NatsServer {
    process: Child,
    pub port: u16,
}

impl NatsServer {
    /// The port -1 is any.
    pub fn start(port: i32, flags: &[&str]) -> Self {
        let mut command = Command::new("nats-server");
        command.args(["--addr", "127.0.0.1", "--port", &port.to_string()]).args(flags).stderr(Stdio::piped());
        let mut process = command.spawn().expect("nats-server is installed");
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let port = log.find_map(|line| line.split_once("client connections on 127.0.0.1:")?.1.parse().ok());
        thread::spawn(move || log.count());
        Self { process, port: port.expect("nats-server has started") }
    }

    #[cfg(unix)]
    pub fn signal(&self, signal: i32) {
        crate::send_signal(self.process.id(), signal);
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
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
