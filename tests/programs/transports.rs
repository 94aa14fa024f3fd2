//! The servers on UDP and Unix sockets.

use crate::program::{Program, echo};
use maypole_tests::*;

#[test]
fn echo_returns_datagrams_beside_its_streams() {
    let (mut server, tcp) = Program::serve(echo(&["--udp", "0", "--threads", "2", "--idle-timeout", "1 min"]));
    let (udp, (client, _)) = (server.listening_on(), udp_socket());
    assert_echoes(&connect(tcp));
    for len in [0, 1, 65_507] {
        udp_socket().0.send_to(b"gone", udp).and_then(|_| client.send_to(&pattern(len), udp)).unwrap();
        assert!(receive(&client) == pattern(len));
    }
}

#[cfg(unix)]
#[test]
fn both_servers_use_a_unix_socket_replace_a_dead_ones_and_remove_their_own() {
    use crate::program::{chat, is_under_wine, join};
    use std::io::Write;
    // The Windows builds have no Unix sockets.
    if is_under_wine() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (path, address) = (folder.path().join("socket"), format!("unix:{}/socket", folder.path().display()));
    let flags = ["--listen", &address, "--threads", "2"];
    let mut killed = Program::start(echo(&flags));
    assert_eq!(killed.line(), format!("listening on {address}\n"));
    for mut client in [(); 2].map(|()| std::os::unix::net::UnixStream::connect(&path).unwrap()) {
        client.write_all(b"ping").unwrap();
        assert_eq!(read_exactly(client, 4), b"ping");
    }
    let (_, stderr) = Program::start(chat(&flags)).finish(1);
    assert_eq!(stderr, format!("error: cannot listen on {address}: another server is listening there\n"));
    drop(killed);

    let mut server = Program::start(chat(&flags));
    assert_eq!(server.line(), format!("listening on {address}\n"));
    let (stdout, _) = Program::start(join(&address, "ann")).finish(0);
    assert!(stdout.starts_with("* welcome, ann"));
    send_signal(server.child.id(), libc::SIGTERM);
    server.finish(0);
    assert!(!path.exists());
}
