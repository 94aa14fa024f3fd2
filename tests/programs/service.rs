//! The servers as a service: passed sockets, restarts and SIGHUP.

use crate::program::{Program, chat, echo, is_under_wine};
use maypole_tests::*;
use rustix::time::{ClockId, clock_gettime};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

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
    let cases: [(_, OwnedFd); 3] = [
        (chat(&[]), udp_socket().0.into()),
        (chat(&[]), connect(address).into()),
        (echo(&[]), UnixDatagram::unbound().unwrap().into()),
    ];
    for (program, no_listener) in cases {
        let mut server = activate(program, no_listener, "");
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

#[test]
fn the_echo_serves_a_passed_udp_socket_and_what_was_sent_before_it_started() {
    if is_under_wine() {
        return;
    }
    let (socket, address) = udp_socket();
    let (client, _) = udp_socket();
    client.send_to(b"early", address).unwrap();
    let server = activate(echo(&[]), socket, "echo.socket");
    assert_eq!(server.1, format!("listening on {address}"));
    assert_eq!(receive(&client), b"early");
}

#[test]
fn the_echo_serves_a_passed_socket_with_quic_and_after_a_crash_resets_its_client() {
    if is_under_wine() || !cfg!(target_os = "linux") {
        return;
    }
    let files = Certificates::default();
    let (socket, address) = udp_socket();
    let start = || activate(crate::tls::with_tls(echo(&[]), &files), socket.try_clone().unwrap(), "quic");
    let server = start();
    let mut tls = std::sync::Arc::unwrap_or_clone(files.client());
    tls.alpn_protocols = vec![b"echo".into()];
    let options = maypole::QuicOptions::new().server_name("localhost");
    let rig = Rig::new(ignore);
    let connection = rig.order(move |cx| cx.connect_quic(address, tls.into(), &options));
    expect!(rig, Event::Connect(_));
    let stream = rig.order(move |cx| cx.open_quic_stream(connection).inspect(|&stream| cx.write(stream, "one")));
    assert_eq!(rig.read(3), b"one");

    drop(server);
    let _server = start();
    let stream = stream.unwrap();
    rig.order(move |cx| cx.write(stream, "two"));
    let closed = rig.closed(stream).to_string();
    assert!(closed.contains("the peer no longer knows the connection"), "{closed}");
}

#[test]
fn the_echo_serves_one_passed_client_and_ends_with_it() {
    if is_under_wine() {
        return;
    }
    let (listener, address) = listener();
    let mut client = connect(address);
    client.write_all(b"PROXY UNKNOWN\r\nhello").unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    let mut server = activate(echo(&["--proxy-protocol"]), listener.accept().unwrap().0, "connection");
    assert_eq!(read_all(client), b"hello");
    assert_eq!((server.1.as_str(), server.0.wait().unwrap().code()), ("", Some(0)));
}

#[test]
#[cfg(target_os = "linux")]
fn the_echo_ends_if_its_one_passed_client_has_reset_already() {
    if is_under_wine() {
        return;
    }
    let (listener, address) = listener();
    let client = connect(address);
    let passed = listener.accept().unwrap().0;
    socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    wait_until(|| passed.peer_addr().is_err());
    let mut server = activate(echo(&[]), passed, "connection");
    assert_eq!(server.1, "");
    assert_eq!(server.0.wait().unwrap().code(), Some(0));
}

#[test]
fn each_sighup_is_a_reload_to_systemd_whether_it_succeeds_fails_or_has_nothing_to_do() {
    if is_under_wine() {
        return;
    }
    let files = Certificates::default();
    for (index, mut command) in [echo(&[]), crate::tls::with_tls(echo(&[]), &files)].into_iter().enumerate() {
        let path = files.path(&format!("notify-{index}"));
        let manager = UnixDatagram::bind(&path).unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        let next = || {
            let mut message = [0; 64];
            let len = manager.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..len]).into_owned()
        };
        command.env("NOTIFY_SOCKET", &path);
        let (server, _) = Program::serve(command);
        assert_eq!(next(), "READY=1");
        for _ in 0..2 {
            let before = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
            send_signal(server.child.id(), libc::SIGHUP);
            let time: u128 = next().strip_prefix("RELOADING=1\nMONOTONIC_USEC=").unwrap().parse().unwrap();
            let after = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
            assert!((before.as_micros()..=after.as_micros()).contains(&time));
            assert_eq!(next(), "READY=1");
            if index == 1 {
                std::fs::write(files.path("key"), "no key").unwrap();
            }
        }
    }
}
