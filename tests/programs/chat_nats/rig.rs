//! NATS, chat servers on it, and what their members hear.

use crate::chat::Member;
use crate::program::{Program, chat};
use maypole_tests::*;
use serde_json::Value;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub const TOKEN: &str = "0123456789abcdef";

pub struct JetStream {
    pub server: NatsServer,
    pub folder: TempDir,
}

impl JetStream {
    pub fn new() -> Self {
        Self::with("")
    }

    /// With these lines in its configuration.
    pub fn with(settings: &str) -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("settings"), settings).unwrap();
        Self { server: Self::start(-1, &folder), folder }
    }

    fn start(port: i32, folder: &TempDir) -> NatsServer {
        let settings = folder.path().join("settings");
        let mut flags = vec!["-js", "-sd", folder.path().to_str().unwrap()];
        if settings.exists() {
            flags.extend(["-c", settings.to_str().unwrap()]);
        }
        NatsServer::start(port, &flags)
    }

    pub fn start_again(&mut self) {
        self.server = Self::start(self.server.port.into(), &self.folder);
    }

    pub fn chat(&self, flags: &[&str]) -> Server {
        Server::start(&[&["--nats", &self.server.url()], flags].concat())
    }

    pub fn three_chats(&self) -> [Server; 3] {
        ["1", "2", "1"].map(|threads| self.chat(&["--threads", threads]))
    }
}

/// What a node has synced, and so has left after a power cut.
pub struct Snapshot {
    store: PathBuf,
    copy: PathBuf,
}

impl Snapshot {
    pub fn of(folder: &Path) -> Self {
        Self::of_part(folder, "jetstream")
    }

    pub fn of_part(folder: &Path, part: &str) -> Self {
        let [store, copy] = [part, "synced"].map(|name| folder.join(name));
        assert!(Command::new("cp").arg("-r").args([&store, &copy]).status().unwrap().success());
        Self { store, copy }
    }

    pub fn restore(self) {
        std::fs::remove_dir_all(&self.store).and_then(|()| std::fs::rename(&self.copy, &self.store)).unwrap();
    }
}

pub fn create_log_of_format_1(server: &NatsServer) {
    let config = serde_json::json!({
        "name": "MAYPOLE_CHAT",
        "description": r#"{"format":1,"first_id":1000}"#,
        "subjects": ["maypole-chat.stored.>"],
        "republish": { "src": "maypole-chat.stored.>", "dest": "maypole-chat.live.>" },
        "max_msgs_per_subject": 1000,
        "allow_rollup_hdrs": true,
    });
    assert!(api(server, "STREAM.CREATE.MAYPOLE_CHAT", config)["error"].is_null());
}

pub struct Server {
    pub program: Program,
    pub address: SocketAddr,
}

impl Server {
    pub fn start(flags: &[&str]) -> Self {
        let (program, address) = Program::serve(chat(flags));
        Self { program, address }
    }

    pub fn member(&self, name: &str) -> Member {
        Member::join(self.address, name)
    }

    /// With the lines before `= at`, and its id.
    pub fn session(&self, name: &str, after: &str) -> (Member, Vec<String>, String) {
        self.session_in("lobby", name, after)
    }

    pub fn session_in(&self, room: &str, name: &str, after: &str) -> (Member, Vec<String>, String) {
        let mut member = Member::connect(self.address);
        member.send(format!("/hello {TOKEN} {name} {room} {after}\n"));
        let mut lines = Vec::new();
        loop {
            let line = member.line();
            match line.strip_prefix("= at ") {
                Some(id) => return (member, lines, id.to_owned()),
                None => lines.push(line),
            }
        }
    }

    pub fn signal(&self, signal: i32) {
        send_signal(self.program.child.id(), signal);
    }

    /// Returns its log.
    pub fn stop(self) -> String {
        self.signal(libc::SIGTERM);
        self.program.finish(0).1
    }
}

/// One on each server, which all know of each other.
pub fn members_of(servers: &[Server; 3]) -> [Member; 3] {
    let mut ann = servers[0].member("ann");
    let mut bob = servers[1].member("bob");
    let cat = servers[2].member("cat");
    ann.hears("* bob joined\n* cat joined");
    bob.hears("* cat joined");
    [ann, bob, cat]
}

/// The lines before `last`.
pub fn until(member: &mut Member, last: &str) -> Vec<String> {
    std::iter::repeat_with(|| member.line()).take_while(|line| line != last).collect()
}

/// What has come so far.
pub fn news(member: &mut Member) -> Vec<String> {
    member.send("/msg nobody x\n");
    until(member, "! nobody is called nobody")
}

/// Without their times.
pub fn history(member: &mut Member, count: usize) -> Vec<String> {
    member.send(format!("/history {count}\n"));
    news(member).iter().map(|line| line["* 14:02 ".len()..].to_owned()).collect()
}

/// Those of a session, without their ids and times.
pub fn numbered(lines: &[String]) -> Vec<&str> {
    lines.iter().filter(|line| line.starts_with('#')).map(|line| line.splitn(3, ' ').last().unwrap()).collect()
}

pub fn refusal(url: &str, code: i32) -> String {
    let mut command = chat(&["--listen", "0", "--nats", url]);
    command.env("RUST_LOG", "trace");
    let (stdout, stderr) = Program::start(command).finish(code);
    assert!(stdout.is_empty() && !stderr.contains("sesame"), "{stdout}{stderr}");
    stderr
}

/// A request to JetStream.
pub fn api(server: &NatsServer, subject: &str, body: Value) -> Value {
    serde_json::from_str(&server.request(&format!("$JS.API.{subject}"), &body.to_string())).unwrap()
}

pub fn stream_info(server: &NatsServer, name: &str) -> Value {
    api(server, &format!("STREAM.INFO.{name}"), serde_json::json!({}))
}

/// As an operator would. Returns all of the stream's settings.
pub fn change_stream(server: &NatsServer, name: &str, key: &str, value: impl Into<Value>) -> Value {
    let mut config = stream_info(server, name)["config"].take();
    config[key] = value.into();
    api(server, &format!("STREAM.UPDATE.{name}"), config)["config"].take()
}
