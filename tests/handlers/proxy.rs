//! The proxy, between two blocking sockets.

use crate::prelude::*;
use maypole_handlers::Proxy;

fn proxy_to(upstream: SocketAddr) -> (SocketAddr, ShutdownHandle, thread::JoinHandle<Result<(), Error>>) {
    let (report, started) = mpsc::channel();
    let thread = thread::spawn(move || {
        let mut event_loop = EventLoop::builder().grace(PATIENCE).build()?;
        let proxy = event_loop.spawn(Proxy::new(upstream));
        let address = event_loop.with(&proxy, |_, cx| cx.listen(any_port()).and_then(|id| cx.listener_addr(id)))??;
        report.send((address, event_loop.shutdown_handle())).unwrap();
        event_loop.run()
    });
    let (address, shutdown) = started.recv().unwrap();
    (address, shutdown, thread)
}

/// Gives `test` a client and the server's end of its connection. The proxy must then be able to finish.
fn through_proxy(test: impl FnOnce(TcpStream, TcpStream, &ShutdownHandle)) {
    let (server, upstream) = listener();
    let (address, shutdown, thread) = proxy_to(upstream);
    let client = connect_narrow(address);
    test(client, patient(server.accept().unwrap().0), &shutdown);
    shutdown.shutdown();
    thread.join().unwrap().unwrap();
}

#[test]
fn a_half_close_is_passed_on_from_either_side() {
    for server_is_first in [false, true] {
        through_proxy(|client, server, _| {
            let (mut first, mut second) = if server_is_first { (server, client) } else { (client, server) };
            first.write_all(b"question").and_then(|()| first.shutdown(Shutdown::Write)).unwrap();
            assert_eq!(read_all(&second), b"question");
            thread::spawn(move || second.write_all(&pattern(8 * MIB)).unwrap());
            assert!(read_all(first) == pattern(8 * MIB));
        });
    }
}

#[test]
fn a_side_that_does_not_read_holds_back_the_other_but_is_still_heard() {
    through_proxy(|mut client, server, _| {
        let sent = fill(&server, &server, 60 * MIB);
        assert!(sent < 60 * MIB);
        client.write_all(b"hi").unwrap();
        assert_eq!(read_exactly(&server, 2), b"hi");
        drop(server);
        assert!(read_all(client).len() >= sent);
    });
}

#[test]
fn a_reset_is_passed_on_as_a_reset() {
    through_proxy(|client, mut server, _| {
        server.write_all(b"half").unwrap();
        assert_eq!(read_exactly(&client, 4), b"half");
        reset(server);
        assert_reset(&client);
    });
}

#[test]
fn a_client_is_reset_if_the_upstream_refuses() {
    let (_socket, upstream) = refusing_port();
    let (address, shutdown, _) = proxy_to(upstream);
    TcpStream::connect(address).into_iter().for_each(|client| assert_reset(&patient(client)));
    shutdown.shutdown();
}

#[test]
fn connections_go_on_through_a_shutdown() {
    through_proxy(|mut client, mut server, shutdown| {
        shutdown.shutdown();
        for _ in 0..3 {
            client.write_all(b"a").unwrap();
            server.write_all(&read_exactly(&server, 1)).unwrap();
            assert_eq!(read_exactly(&client, 1), b"a");
        }
    });
}
