//! The servers as a service: passed sockets, restarts and SIGHUP.

use crate::program::{Program, chat, echo, is_under_wine};
use maypole_tests::*;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};

/// A program that was given a socket as systemd gives it, and the line that it printed.
struct Activated(Child, String);

fn activate(program: Command, socket: impl Into<OwnedFd>, name: &str) -> Activated {
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"LISTEN_PID=$$ exec "$@" 3<&0 </dev/null"#, "sh"])
        .arg(program.get_program())
        .args(program.get_args());
    command
        .env("LISTEN_FDS", "1")
        .env("LISTEN_FDNAMES", name)
        .stdin(socket.into())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().transpose().unwrap();
    Activated(child, line.unwrap_or_default())
}

impl Drop for Activated {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_passed_socket_takes_the_defaults_place_and_keeps_its_clients_through_a_restart() {
    if is_under_wine() {
        return;
    }
    let (socket, address) = listener();
    let mut waiting = vec![connect(address)];
    for _ in 0..3 {
        let mut server = activate(echo(&["--threads", "2"]), socket.try_clone().unwrap(), "echo.socket");
        assert_eq!(server.1, format!("listening on {address}"));
        waiting.drain(..).for_each(|client| assert_echoes(&client));
        send_signal(server.0.id(), libc::SIGTERM);
        assert!(server.0.wait().unwrap().success());
        waiting.extend([(); 20].map(|()| connect(address)));
    }
}

#[test]
fn a_passed_socket_may_be_a_unix_one_or_named_for_the_page_but_must_be_a_listener() {
    if is_under_wine() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chat");
    let mut server = activate(chat(&[]), UnixListener::bind(&path).unwrap(), "");
    assert_eq!(read_exactly(UnixStream::connect(&path).unwrap(), 6), b"* what");
    send_signal(server.0.id(), libc::SIGTERM);
    assert!(server.0.wait().unwrap().success() && path.exists());

    let (socket, address) = listener();
    let _server = activate(chat(&["--listen", "0"]), socket, "web");
    let mut browser = connect(address);
    browser.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert!(read_all(browser).starts_with(b"HTTP/1.1 200 "));

    let (_listener, address) = listener();
    for no_listener in [OwnedFd::from(udp_socket().0), connect(address).into()] {
        let mut server = activate(echo(&[]), no_listener, "");
        assert_eq!(server.1, "");
        let stderr = std::io::read_to_string(server.0.stderr.take().unwrap()).unwrap();
        assert!(
            stderr.contains("descriptor 3 of LISTEN_FDS") && server.0.wait().unwrap().code() == Some(1),
            "{stderr}"
        );
    }

    let mut server = activate(chat(&["--web-host", "chat.test"]), listener().0, "chat.socket");
    assert_eq!(server.1, "");
    assert!(std::io::read_to_string(server.0.stderr.take().unwrap()).unwrap().contains("--web-host needs --web"));
}

#[test]
#[allow(unsafe_code)]
fn sighup_is_survived_unless_the_terminal_has_gone_and_then_the_end_is_graceful() {
    use std::os::unix::process::CommandExt;
    if is_under_wine() {
        return;
    }
    let (server, address) = Program::serve(echo(&[]));
    send_signal(server.child.id(), libc::SIGHUP);
    assert_echoes(&connect(address));
    send_signal(server.child.id(), libc::SIGTERM);
    server.finish(0);

    let (master, slave) = open_pty();
    let mut command = echo(&[]);
    let take_terminal =
        || Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(std::io::stdin()))?);
    // SAFETY: both calls may be made between `fork` and `exec`.
    unsafe { command.pre_exec(take_terminal) };
    let mut server = command.stdin(slave).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(server.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let client = connect(line.trim().strip_prefix("listening on ").unwrap().parse().unwrap());
    assert_echoes(&client);
    drop(master);
    assert_eq!(read_all(client), b"");
    assert_eq!(server.wait().unwrap().code(), Some(0));
}

#[test]
fn sighup_reads_the_certificate_again_and_keeps_connections_and_a_good_pair() {
    if is_under_wine() {
        return;
    }
    let (old, new) = (Certificates::default(), Certificates::default());
    let mut command = crate::tls::with_tls(echo(&[]), &old);
    command.env("RUST_LOG", "info");
    let (mut server, address) = Program::serve(command);
    let mut log = BufReader::new(server.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let echoes = |client: &mut TlsClient| client.write_all(b"x").is_ok() && read_exactly(client, 1) == b"x";
    let mut early = old.secure(connect(address));
    assert!(echoes(&mut early));

    // Halfway through a renewal, the two do not match.
    for (file, said, trusted) in
        [("cert", "the old certificate stays: the key in", &old), ("key", "has been read again", &new)]
    {
        std::fs::copy(new.path(file), old.path(file)).unwrap();
        send_signal(server.child.id(), libc::SIGHUP);
        assert!(log.any(|line| line.contains(said)));
        assert!(echoes(&mut trusted.secure(connect(address))) && echoes(&mut early));
    }
}
