//! QUIC on real sockets, against quinn. `sim/` has its rules and limits, and `interop/` aioquic.

use crate::prelude::*;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use std::sync::Arc;

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

async fn use_echo(files: &Certificates, address: SocketAddr) {
    let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(files.client()).unwrap()));
    let endpoint = quinn::Endpoint::client(any_port()).unwrap();
    let connection = endpoint.connect_with(config, address, "localhost").unwrap().await.unwrap();
    let echo = async |len: usize| {
        let (mut sender, mut receiver) = connection.open_bi().await.unwrap();
        let send = async { (sender.write_all(&pattern(len)).await.unwrap(), sender.finish().unwrap()) };
        let (_, received) = futures_util::future::join(send, receiver.read_to_end(len)).await;
        assert!(received.unwrap() == pattern(len));
    };
    futures_util::future::join_all((0..150).map(|number| echo(number * 100))).await;
    endpoint.rebind(udp_socket().0).unwrap();
    echo(3 * MIB).await;
    let datagram = loop {
        connection.send_datagram("ping".into()).unwrap();
        if let Ok(datagram) = tokio::time::timeout(200 * MS, connection.read_datagram()).await {
            break datagram.unwrap();
        }
    };
    assert_eq!(datagram, "ping");
}

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine lacks a socket option that quinn needs")]
fn a_pumped_echo_serves_quinn_through_a_change_of_its_address() {
    let files = Certificates::default();
    let mut event_loop = EventLoop::new().unwrap();
    let echo = event_loop.spawn(maypole_handlers::Echo);
    let listen = |_: &mut _, cx: &mut Context| {
        cx.listen_quic(any_port(), files.server(), &QuicOptions::new()).and_then(|id| cx.listener_addr(id))
    };
    let address = event_loop.with(&echo, listen).unwrap().unwrap();
    thread::scope(|scope| {
        let client = scope.spawn(|| runtime().block_on(use_echo(&files, address)));
        while !client.is_finished() {
            if event_loop.pump(MS).unwrap() == Status::Idle {
                thread::sleep(MS);
            }
        }
    });
}

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine lacks a socket option that quinn needs")]
fn a_client_checks_quinns_certificate_and_a_dropped_loop_tells_its_peer() {
    let files = Certificates::default();
    let runtime = runtime();
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(files.server()).unwrap()));
    let endpoint = runtime.block_on(async { quinn::Endpoint::server(config, any_port()).unwrap() });
    let address = endpoint.local_addr().unwrap();
    let server = thread::spawn(move || {
        runtime.block_on(async {
            let connection = loop {
                if let Ok(connection) = endpoint.accept().await.unwrap().await {
                    break connection;
                }
            };
            let mut stream = connection.open_uni().await.unwrap();
            stream.write_all(b"hello").await.unwrap();
            connection.closed().await
        })
    });
    let rig = Rig::new(ignore);
    let [tls, same] = [files.client(), files.client()];
    let wrong = rig.order(move |cx| cx.connect_quic(address, tls, &QuicOptions::new().server_name("example.com")));
    assert!(rig.closed(wrong).to_string().contains("not valid for name"));
    let connection = rig.order(move |cx| cx.connect_quic(("localhost", address.port()), same, &QuicOptions::new()));
    expect!(rig, Event::Connect(id) if id == connection);
    expect!(rig, Event::Adopt(_));
    assert_eq!(rig.read(5), b"hello");
    drop(rig);
    assert!(matches!(server.join().unwrap(), quinn::ConnectionError::ApplicationClosed(_)));
}

/// A server, a client, and a stream of the client's.
fn connected_loops() -> (Rig, Rig, StreamId) {
    let files = Certificates::default();
    let (server_tls, client_tls) = (files.server(), files.client());
    let server = Rig::new(ignore);
    let address = server
        .order(|cx| cx.listen_quic(any_port(), server_tls, &QuicOptions::new()).and_then(|id| cx.listener_addr(id)))
        .unwrap();
    let client = Rig::new(ignore);
    let stream = client.order(move |cx| {
        let connection = cx.connect_quic(address, client_tls, &QuicOptions::new());
        cx.open_quic_stream(connection).unwrap()
    });
    expect!(server, Event::Connect(_));
    (server, client, stream)
}

#[test]
fn two_loops_exchange_a_stream() {
    let (server, client, stream) = connected_loops();
    client.order(move |cx| cx.write(stream, pattern(MIB)));
    expect!(server, Event::Accept(..));
    assert!(server.read(MIB) == pattern(MIB));
}

#[test]
fn a_configuration_without_tls_1_3_is_an_error() {
    use maypole_handlers::tls::rustls::{ServerConfig, version::TLS12};
    let usual = Certificates::default().server();
    let builder =
        ServerConfig::builder_with_provider(usual.crypto_provider().clone()).with_protocol_versions(&[&TLS12]);
    let old = builder.unwrap().with_no_client_auth().with_cert_resolver(usual.cert_resolver.clone());
    let error = Rig::new(ignore).order(|cx| cx.listen_quic(any_port(), old.into(), &QuicOptions::new())).unwrap_err();
    assert!(error.to_string().contains("TLS 1.3"), "{error}");
}

#[test]
fn a_slow_callback_times_out_no_peer_that_spoke_meanwhile() {
    const TIMEOUT: Duration = Duration::from_millis(300);
    for with_timeout in [StreamOptions::read_timeout, StreamOptions::idle_timeout] {
        let (server, client, sending) = connected_loops();
        let speak = move |cx: &mut Scope| cx.write(sending, "!");
        client.order(move |cx| speak(cx));
        let receiving = expect!(server, Event::Accept(stream, ..) => stream);
        assert_eq!(server.read(1), b"!");
        let _client = server.order(move |cx| {
            cx.configure(receiving, |options| with_timeout(options, TIMEOUT)).unwrap();
            client.order(move |cx| speak(cx));
            client.pending();
            thread::sleep(2 * TIMEOUT);
            client
        });
        assert_eq!(server.read(1), b"!");
    }
}
