//! Ctrl-C and SIGTERM.

use crate::program::{Program, chat, echo, is_under_wine};
use maypole_tests::*;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};

/// A client for which the server has output queued.
fn clogged(address: SocketAddr) -> TcpStream {
    let mut client = connect_narrow(address);
    assert_echoes(&client);
    client.set_write_timeout(Some(300 * MS)).unwrap();
    let block = pattern(MIB);
    while client.write_all(&block).is_ok() {}
    client
}

#[test]
fn either_signal_says_goodbye_and_exits_0() {
    // Windows has no SIGTERM.
    for signal in [libc::SIGINT, libc::SIGTERM].into_iter().take(if is_under_wine() { 1 } else { 2 }) {
        let (server, address) = Program::serve(chat(&[]));
        let mut ann = crate::chat::Member::join(address, "ann");
        send_signal(server.child.id(), signal);
        assert_eq!(ann.rest(), "* the server is shutting down\n");
        drop(ann);
        assert_eq!(server.finish(0), (String::new(), String::new()));
    }
}

#[test]
fn what_is_unsent_when_the_grace_time_ends_is_logged() {
    for filter in [None, Some(""), Some("another_program=debug")] {
        let mut command = echo(&["--grace", "50ms"]);
        command.envs(filter.map(|filter| ("RUST_LOG", filter)));
        let (server, address) = Program::serve(command);
        let _client = clogged(address);
        send_signal(server.child.id(), libc::SIGINT);
        let (_, stderr) = server.finish(0);
        assert!(stderr.contains("unsent bytes discarded"), "with {filter:?}: {stderr}");
    }
}

#[test]
fn a_second_ctrl_c_does_not_wait_for_the_grace_time() {
    let (mut server, address) = Program::serve(echo(&["--grace", "1 day", "--threads", "2"]));
    // The first loop, which hears the signals, is done long before the second.
    let (witness, _stuck) = (connect(address), clogged(address));
    assert_echoes(&witness);
    send_signal(server.child.id(), libc::SIGINT);
    assert_eq!(read_all(witness), b"");
    assert!(server.child.try_wait().unwrap().is_none());
    send_signal(server.child.id(), libc::SIGINT);
    server.finish(0);
}
