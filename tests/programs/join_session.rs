//! `maypole-chat join --reconnect`, which does with pipes what it always does on a terminal.

use crate::chat::Member;
use crate::program::{Program, chat, join};
use maypole_tests::*;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;

/// Passes one connection on, and returns its two sockets.
fn relay(listener: &std::net::TcpListener, server: SocketAddr) -> [TcpStream; 2] {
    let ends = [listener.accept().unwrap().0, connect(server)];
    for (from, to) in [(0, 1), (1, 0)] {
        let [mut from, mut to] = [from, to].map(|end| ends[end].try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
    }
    ends
}

#[test]
fn it_shows_recent_lines_and_after_an_outage_what_it_missed_and_says_what_waited() {
    let (_server, address) = Program::serve(chat(&["--history", "3"]));
    let mut bob = Member::join(address, "bob");
    bob.asks("earlier\n/who", "* members of lobby: bob");
    let (listener, near) = listener();
    let mut command = join(near, "ann");
    let mut ann = command.arg("--reconnect").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = ann.stdin.take().unwrap();
    let lines = BufReader::new(ann.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut lines = lines.filter(|line| !line.starts_with("* the connection is lost"));
    let mut shows = |end: &str| {
        let line = lines.next().unwrap();
        assert!(line.starts_with("* ") && line.ends_with(end), "{line}");
    };
    let first = relay(&listener, address);
    shows("lists the commands");
    shows(" <bob> earlier");

    first.iter().for_each(|end| end.shutdown(std::net::Shutdown::Both).unwrap());
    bob.hears("* ann joined\n* ann left");
    bob.asks("1\n2\n3\n4\n/who", "* members of lobby: bob");
    let typed: String = (0..1000).map(|number| format!("line {number}\r\n\n")).collect();
    input.write_all(typed.as_bytes()).unwrap();
    drop(input);
    let _second = relay(&listener, address);
    for end in ["you are back after a lost connection", "no longer kept", " <bob> 2", " <bob> 3", " <bob> 4"] {
        shows(end);
    }
    bob.hears("* ann joined");
    (0..1000).for_each(|number| bob.hears(&format!("<ann> line {number}")));
    bob.hears("* ann left");
    assert!(ann.wait().unwrap().success());
}

#[test]
fn a_server_without_sessions_gets_plain_lines() {
    let (server, address) = listener();
    let mut ann = join(address, "ann").arg("--reconnect").stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
    let mut client = patient(server.accept().unwrap().0);
    while read_exactly(&client, 1) != b"\n" {}
    client.write_all(b"! a name has 1 to 32 characters; try another\n").unwrap();
    assert_eq!(read_exactly(&client, 4), b"ann\n");
    client.write_all(b"* welcome\n").unwrap();
    assert_eq!(read_exactly(&client, 6), b"/quit\n");
    client.write_all(b"* goodbye\n").unwrap();
    drop(client);
    assert!(ann.wait().unwrap().success());
}

/// Plays the server for one connection. Returns the client's hello.
fn serve(server: &std::net::TcpListener, text: &str) -> (BufReader<TcpStream>, String) {
    let mut client = BufReader::new(patient(server.accept().unwrap().0));
    let hello = next_line(&mut client);
    client.get_mut().write_all(text.as_bytes()).unwrap();
    (client, hello)
}

fn next_line(client: &mut BufReader<TcpStream>) -> String {
    client.lines().next().unwrap().unwrap()
}

#[test]
fn half_a_line_and_a_taken_name_are_survived_and_lines_in_doubt_are_a_failure() {
    let (server, address) = listener();
    let mut command = join(address, "ann");
    command.arg("--reconnect").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut ann = command.spawn().unwrap();
    ann.stdin.take().unwrap().write_all(b"hi\n").unwrap();
    let (mut client, _) = serve(&server, "= session 1 0\n* welcome\n= at 170\n");
    assert_eq!(next_line(&mut client), "/send 1 hi");
    client.get_mut().write_all(b"= at 17").unwrap();
    drop(client);

    let (_refused, hello) = serve(&server, "! the name ann is taken; try another\n");
    assert!(hello.ends_with(" ann lobby 170"), "{hello}");
    let (mut client, _) = serve(&server, "= session 2 0\n* welcome\n= at 900\n");
    assert_eq!(next_line(&mut client), "/send 2 /quit");
    client.get_mut().write_all(b"* goodbye\n").unwrap();
    drop(client);
    let output = ann.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("! this may not have been delivered: hi\n"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn lines_behind_a_join_wait_for_its_answer_and_fail_with_it() {
    let (server, address) = listener();
    let mut command = join(address, "ann");
    command.arg("--reconnect").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut ann = command.spawn().unwrap();
    ann.stdin.take().unwrap().write_all(b"/join club\nfor the club\n").unwrap();
    let (mut client, _) = serve(&server, "= session 1 0\n* welcome\n= at 170\n");
    assert_eq!(next_line(&mut client), "/send 1 /join club");
    client.get_mut().write_all(b"= refused 1 not now\n").unwrap();
    assert_eq!(next_line(&mut client), "/send 3 /quit");
    client.get_mut().write_all(b"* goodbye\n").unwrap();
    drop(client);
    let output = ann.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("the /join before it failed: for the club\n"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn an_old_line_shows_its_day_and_the_next_hello_says_that_the_shutdown_was_seen() {
    let (server, address) = listener();
    let mut command = join(address, "ann");
    let mut ann = command.arg("--reconnect").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    drop(serve(
        &server,
        "= session 1 0\n* welcome\n#7 1000000000 0 <bob> old\n= at 7\n* the server is shutting down\n",
    ));
    let (mut client, hello) = serve(&server, "= session 2 0\n* welcome\n= at 900\n");
    assert!(hello.ends_with(" ann lobby +7"), "{hello}");
    client.get_mut().write_all(b"* goodbye\n").unwrap();
    drop(client);
    let _still_open = ann.stdin.take();
    let output = String::from_utf8(ann.wait_with_output().unwrap().stdout).unwrap();
    assert!(output.lines().any(|line| line.starts_with("* 2001-09-0") && line.ends_with(" <bob> old")), "{output}");
}

#[test]
fn once_its_lines_are_accepted_it_leaves_without_waiting_for_a_server() {
    let (server, address) = listener();
    let mut ann = join(address, "ann").arg("--reconnect").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut input = ann.stdin.take().unwrap();
    input.write_all(b"hi\n").unwrap();
    let (mut client, _) = serve(&server, "= session 1 0\n* welcome\n= at 1\n");
    assert_eq!(next_line(&mut client), "/send 1 hi");
    client.get_mut().write_all(b"#2 0 1 <ann> hi\n* the server is shutting down\n").unwrap();
    drop((client, server, input));
    wait_until(|| ann.try_wait().unwrap().is_some());
    assert!(ann.wait().unwrap().success());
}
