//! The flags and exit codes that both servers share.

use crate::program::{Program, chat, echo, ended_with};
use maypole_tests::*;
use std::io::{Read, Write};
use std::net::Shutdown;

#[test]
fn each_listener_is_announced_with_its_real_port_and_served() {
    let mut server = Program::start(echo(&["--listen", "0", "--listen", "[::1]:0", "--listen", "localhost:0"]));
    let addresses = [(); 3].map(|()| server.listening_on());
    assert!(addresses[0].is_ipv4() && addresses[1].is_ipv6());
    for address in addresses {
        assert!(address.ip().is_loopback());
        let mut client = connect(address);
        client.write_all(b"all of it").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(read_all(client), b"all of it");
    }
}

#[test]
fn the_ipv6_wildcard_serves_ipv4_unless_its_port_is_given_for_that() {
    for flags in [&["--listen", "[::]:0"][..], &["--listen", "[::]:0", "--listen", "0"]] {
        let mut server = Program::start(echo(flags));
        assert_echoes(&connect(([127, 0, 0, 1], server.listening_on().port()).into()));
    }
    for (flag, ipv4) in [("--listen", "0.0.0.0"), ("--listen", "127.0.0.1"), ("--metrics", "0.0.0.0")] {
        // Another process can take the port before the server does.
        let mut attempts = (0..10).filter_map(|_| {
            let port = std::net::TcpListener::bind("[::]:0").unwrap().local_addr().unwrap().port();
            let mut server =
                Program::start(echo(&["--listen", &format!("[::]:{port}"), flag, &format!("{ipv4}:{port}")]));
            server.line().starts_with("listening on").then_some((server, port))
        });
        let (_server, port) = attempts.next().expect("the two can share a port");
        assert_echoes(&connect((std::net::Ipv6Addr::LOCALHOST, port).into()));
    }
}

#[test]
fn a_bad_flag_exits_2_naming_the_value_and_the_cause() {
    let cases = [
        ("--grace", "5", "such as 5s"),
        ("--idle-timeout", "-1s", "looks like 500ms"),
        ("--idle-timeout", "18446744073709551615s 1000ms", "10 digits"),
        ("--stats", "0s", "above zero"),
        ("--listen", "99999", "0 to 65535"),
        ("--max-connections", "0", "zero"),
        ("--threads", "0", "1..=1024"),
        ("--max-per-address", "-1", "invalid digit"),
        ("--memory-limit", "lots", "32MiB"),
        ("--memory-limit", "32", "at least 64"),
    ];
    for program in [echo, chat] {
        for (flag, value, cause) in cases {
            let (stdout, stderr) = Program::start(program(&[flag, value])).finish(2);
            assert_eq!(stdout, "", "{stderr}");
            assert!([flag, value, cause].iter().all(|part| stderr.contains(part)), "{stderr}");
        }
    }
}

#[test]
fn a_port_in_use_exits_1_with_one_message() {
    let (_taken, address) = listener();
    for program in [echo, chat] {
        let (stdout, stderr) = Program::start(program(&["--listen", "0", "--listen", &address.to_string()])).finish(1);
        assert_eq!((stdout.as_str(), stderr.lines().count()), ("", 1), "{stderr}");
        assert!(stderr.starts_with(&format!("error: cannot listen on {address}: ")), "{stderr}");
    }
}

#[test]
fn closed_pipes_for_output_cause_no_panic() {
    let (_taken, address) = listener();
    for (args, code) in [(["--listen", &address.to_string()], 1), (["--grace", "5"], 2), (["--help", "--help"], 0)] {
        let (_, closed) = std::io::pipe().unwrap();
        ended_with(code, echo(&args).stdout(closed.try_clone().unwrap()).stderr(closed).output().unwrap());
    }
}

#[test]
fn past_max_connections_a_client_waits_until_another_leaves() {
    let (_server, address) = Program::serve(echo(&["--max-connections", "1", "--threads", "2"]));
    let first = connect(address);
    assert_echoes(&first);
    let mut second = connect(address);
    second.write_all(b"x").unwrap();
    (0..5).for_each(|_| assert_echoes(&first));
    second.set_nonblocking(true).unwrap();
    assert_eq!(second.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    second.set_nonblocking(false).unwrap();
    drop(first);
    assert_eq!(read_exactly(second, 1), b"x");
}

#[test]
fn stats_count_each_byte_once_on_each_thread() {
    use std::io::{BufRead, BufReader};
    let (mut server, address) = Program::serve(echo(&["--stats", "10ms", "--threads", "2"]));
    let clients = [(); 3].map(|()| connect(address));
    clients.iter().for_each(assert_echoes);
    let lines = BufReader::new(server.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let (mut lines, mut written, mut streams) = (lines.filter(|line| line.starts_with("loop ")), [0; 2], [0; 2]);
    while written[0] < 8 || written[1] < 4 {
        let line = lines.next().unwrap();
        let field =
            |name| line.split(' ').find_map(|field| field.strip_prefix(name)?.parse::<usize>().ok()).expect(&line);
        let index = usize::from(line.starts_with("loop 1: "));
        (written[index], streams[index]) = (written[index] + field("written="), field("streams="));
        assert!(line.contains("% read="), "{line}");
    }
    assert_eq!((written, streams), ([8, 4], [2, 1]));
    #[cfg(unix)]
    if !crate::program::is_under_wine() {
        send_signal(server.child.id(), libc::SIGUSR1);
        assert!(lines.take(10_000).any(|line| line.starts_with("loop 0: the loop is running and waits for ")));
    }
}

#[test]
fn an_idle_client_is_dropped() {
    let (_server, address) = Program::serve(chat(&["--idle-timeout", "50MS"]));
    assert_eq!(read_all(connect(address)), b"* what is your name?\n");
}

#[cfg(unix)] // Windows has no such limit.
#[test]
fn the_soft_limit_on_descriptors_is_raised() {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"ulimit -S -n 32 && exec "$0" "$@""#]).arg(env!("CARGO_BIN_EXE_program-echo"));
    let (_server, address) = Program::serve(command);
    let clients: Vec<_> = (0..64).map(|_| connect(address)).collect();
    clients.iter().for_each(assert_echoes);
}

#[cfg(target_os = "linux")] // Other systems are not asked.
#[test]
fn the_default_memory_limit_is_half_of_what_the_process_may_use() {
    let (_folder, recording) = crate::program::new_path("run.rec");
    let cases: [(&[&str], usize); 3] =
        [(&[], 200), (&["--memory-limit", "300MiB"], 300), (&["--record", &recording], 1024)];
    for (flags, mebibytes) in cases {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", r#"ulimit -d 409600 && exec "$0" "$@""#]).arg(env!("CARGO_BIN_EXE_program-echo"));
        command.args(["--metrics", "0"]).args(flags);
        let (mut server, _) = Program::serve(command);
        let mut scraper = connect(server.listening_on());
        scraper.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let text = String::from_utf8(read_all(scraper)).unwrap();
        assert!(text.contains(&format!("memory_limit_bytes {}\n", mebibytes * MIB)), "{text}");
    }
}

#[test]
fn connections_over_the_limit_per_address_are_closed_on_any_thread() {
    let (_server, address) = Program::serve(echo(&["--max-per-address", "2", "--threads", "2"]));
    let [first, second] = [(); 2].map(|()| connect(address));
    assert_echoes(&first);
    assert_echoes(&second);
    assert_eq!(read_all(connect(address)), b"");
    first.shutdown(Shutdown::Write).unwrap();
    read_all(first);
    // Its place is given back just after the close that it has seen.
    let is_served =
        |mut client: std::net::TcpStream| client.write_all(b"x").and_then(|()| client.read_exact(&mut [0])).is_ok();
    assert!((0..1000).any(|_| is_served(connect(address))));
}

#[test]
fn at_the_memory_limit_a_client_that_never_reads_is_closed_and_a_good_one_is_served() {
    // Each client is paused with up to 4 KiB queued, so together they must be far over the limit. Each sends other bytes,
    // since equal ones may share one buffer.
    let (_server, address) = Program::serve(echo(&["--memory-limit", "64KiB", "--threads", "2"]));
    let (closed, closes) = std::sync::mpsc::channel();
    for byte in 0..100 {
        let mut client = connect_narrow(address);
        let closed = closed.clone();
        std::thread::spawn(move || {
            closed.send(std::io::copy(&mut std::io::repeat(byte), &mut client).unwrap_err().kind())
        });
    }
    let kind = closes.recv_timeout(PATIENCE).unwrap();
    assert!(![std::io::ErrorKind::WouldBlock, std::io::ErrorKind::TimedOut].contains(&kind));
    assert_echoes(&connect(address));
}
