//! The TLS layer, against plain rustls and against itself.

use crate::prelude::*;
use maypole::framing::Lines;
use maypole_handlers::tls::{Fingerprint, ServerKey, Tls, client_config_pinned, rustls};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

fn listen(rig: &Rig, config: Arc<rustls::ServerConfig>) -> SocketAddr {
    let options = ListenOptions::new().stream(StreamOptions::new().send_buffer(64 * KIB));
    rig.listen_with(options.layer(move || Tls::server(config.clone())))
}

fn secured(react: impl React + Send) -> (Rig, TlsClient, StreamId) {
    let (rig, certificates) = (Rig::new(react), Certificates::default());
    let mut client = certificates.secure(connect_narrow(listen(&rig, certificates.server())));
    client.flush().unwrap();
    let stream = expect!(rig, Event::Accept(stream, _) => stream);
    expect!(rig, Event::Handshake(_));
    (rig, client, stream)
}

#[test]
fn an_unchanged_handler_echoes_and_close_notify_is_answered() {
    let (rig, mut client, stream) = secured(echo);
    client.write_all(b"hello").unwrap();
    say_goodbye(&mut client);
    // Without the server's own, this would be an error.
    assert_eq!(read_all(client), b"hello");
    assert_eq!(rig.read(5), b"hello");
    expect!(rig, Event::Eof(_));
    assert!(rig.closed(stream).error().is_none());
}

#[test]
fn a_bare_fin_is_truncation_and_a_partial_line_is_no_last_line() {
    let (rig, mut client, stream) = secured(ignore);
    rig.order(move |cx| cx.set_framing(stream, Lines::new(99)));
    client.write_all(b"whole\npay 10").and_then(|()| client.sock.shutdown(Shutdown::Write)).unwrap();
    expect!(rig, Event::Read(_, line) if line == b"whole");
    let closed = rig.closed(stream);
    assert_eq!(error_kind(&closed), Some(ErrorKind::Truncated));
    assert!(closed.to_string().contains("without close_notify"), "{closed}");
}

#[test]
fn just_over_one_reads_worth_is_all_delivered_also_across_a_pause() {
    for len in [4 * KIB + 1, 16 * KIB + 1, 64 * KIB + 1, 300 * KIB] {
        let (rig, mut client, stream) = secured(|cx, event| {
            if let Event::Read(stream, _) = event {
                cx.pause(*stream);
            }
            Ok(())
        });
        let writer =
            thread::spawn(move || client.write_all(&pattern(len)).and_then(|()| client.flush()).map(|()| client));
        let mut heard = Vec::new();
        while heard.len() < len {
            heard.extend(expect!(rig, Event::Read(_, data) => data));
            rig.assert_quiet();
            rig.order(move |cx| cx.resume(stream));
        }
        assert!(heard == pattern(len) && writer.join().unwrap().is_ok());
    }
}

#[test]
fn write_32_mib_and_close_leaves_nothing_behind() {
    let (rig, client, stream) = secured(ignore);
    let queued = rig.order(move |cx| (cx.write(stream, pattern(32 * MIB)), cx.close(stream), cx.queued(stream)).2);
    assert!(queued > 31 * MIB, "{queued}");
    assert!(read_all(client) == pattern(32 * MIB));
    assert_eq!(rig.closed(stream).to_string(), "closed");
}

#[test]
fn a_client_that_does_not_read_is_paused_through_the_layer() {
    static PEAK: AtomicUsize = AtomicUsize::new(0);
    let (rig, mut client, stream) = secured(|cx, event| {
        echo(cx, event)?;
        if let Event::Read(stream, _) = *event {
            PEAK.fetch_max(cx.queued(stream), SeqCst);
        }
        Ok(())
    });
    let socket = client.sock.try_clone().unwrap();
    assert!(fill(&mut client, &socket, 60 * MIB) < 60 * MIB);
    // It passed the high mark by at most one step, and has not drained to the low mark since.
    let queued = rig.order(move |cx| cx.queued(stream));
    assert!((64 * KIB..160 * KIB).contains(&PEAK.load(SeqCst)), "{PEAK:?}");
    assert!((32 * KIB..160 * KIB).contains(&queued), "{queued}");
}

#[test]
fn what_came_before_a_damaged_record_is_delivered_and_the_peer_gets_an_alert() {
    let (rig, mut client, stream) = secured(ignore);
    let mut wire = Vec::new();
    for text in ["good", "evil"] {
        client.conn.writer().write_all(text.as_bytes()).and_then(|()| client.conn.write_tls(&mut wire)).unwrap();
    }
    *wire.last_mut().unwrap() ^= 1;
    client.sock.write_all(&wire).unwrap();
    assert_eq!(rig.read(4), b"good");
    let closed = rig.closed(stream);
    assert_eq!(closed.error().unwrap().downcast_ref(), Some(&rustls::Error::DecryptError));
    assert!(client.read(&mut [0]).unwrap_err().to_string().contains("BadRecordMac"));
}

#[test]
fn both_ends_agree_on_alpn_in_either_version_and_half_close() {
    for version in rustls::ALL_VERSIONS {
        let certificates = Certificates::default();
        let (mut server_config, mut roots) = ((*certificates.server()).clone(), rustls::RootCertStore::empty());
        roots.add_parsable_certificates(maypole_handlers::tls::read_certificates(certificates.path("ca")).unwrap());
        let builder = rustls::ClientConfig::builder_with_provider(server_config.crypto_provider().clone());
        let builder = builder.with_protocol_versions(&[version]).unwrap();
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        (server_config.alpn_protocols, config.alpn_protocols) = (vec!["b".into()], vec!["a".into(), "b".into()]);
        let (server, client) = (Rig::new(echo), Rig::new(ignore));
        let address = listen(&server, server_config.into());
        let stream = client.order(move |cx| {
            let stream = cx.connect(address);
            cx.add_layer(stream, Tls::client(config.into(), "127.0.0.1"));
            cx.write(stream, pattern(MIB));
            cx.shutdown_write(stream);
            cx.pause(stream);
            stream
        });
        expect!(client, Event::Connect(_));
        expect!(client, Event::Handshake(_));
        let agreed = client.order(move |cx| {
            cx.resume(stream);
            let connection = cx.layer::<Tls>(stream)?.connection()?;
            Some((connection.alpn_protocol()?.to_vec(), connection.protocol_version()?))
        });
        assert_eq!(agreed, Some((b"b".into(), version.version)));
        assert!(client.read(MIB) == pattern(MIB));
        expect!(client, Event::Eof(_));
        assert!(client.closed(stream).error().is_none());
    }
}

#[test]
fn a_bad_certificate_is_named_and_the_server_gets_no_byte() {
    let expired = Certificates::with(|params| params.not_after = rcgen::date_time_ymd(2001, 1, 1));
    let authority = Certificates::with(|params| params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained));
    let only_its_own = Certificates::default();
    std::fs::copy(only_its_own.path("cert"), only_its_own.path("ca")).unwrap();
    let (good, stranger) = (Certificates::default(), Certificates::default());
    let cases = [
        (&good, &stranger, "localhost", "invalid peer certificate"),
        (&only_its_own, &only_its_own, "localhost", "leads to no trusted authority"),
        (&good, &good, "example.com", "not valid for name \"example.com\""),
        (&expired, &expired, "localhost", "expired"),
        (&authority, &authority, "localhost", "CA:FALSE"),
    ];
    for (shown, trusted, host, problem) in cases {
        let (server, client, config) = (Rig::new(ignore), Rig::new(ignore), trusted.client());
        let (address, options) =
            (listen(&server, shown.server()), ConnectOptions::new().layer(move || Tls::client(config.clone(), host)));
        let stream = client.order(move |cx| {
            let stream = cx.connect_with(address, &options);
            cx.write(stream, "secret");
            stream
        });
        expect!(client, Event::Connect(_));
        let closed = client.closed(stream);
        assert_eq!((error_kind(&closed), closed.discarded), (Some(ErrorKind::Protocol), 6));
        assert!(closed.to_string().starts_with("TLS: ") && closed.to_string().contains(problem), "{closed}");
        let closed = server.closed(expect!(server, Event::Accept(stream, _) => stream));
        assert!(closed.to_string().contains("received fatal alert"), "{closed}");
    }
}

#[test]
fn a_bad_host_name_sends_nothing_in_the_clear() {
    let (rig, (server, address), config) = (Rig::new(ignore), listener(), Certificates::default().client());
    let stream = rig.order(move |cx| {
        let stream = cx.connect(address);
        cx.add_layer(stream, Tls::client(config, "localhost:443"));
        cx.write(stream, "secret");
        stream
    });
    assert_eq!(read_all(patient(server.accept().unwrap().0)), b"");
    assert!(rig.closed(stream).to_string().starts_with("TLS: \"localhost:443\" is neither"));
}

#[test]
fn starttls_works_and_what_was_sent_behind_it_in_the_clear_is_not_obeyed() {
    let certificates = Certificates::default();
    let config = certificates.server();
    let rig = Rig::new(move |cx, event| match event {
        Event::Accept(stream, _) => Ok(cx.set_framing(*stream, Lines::new(99))),
        Event::Read(stream, line) if line == b"STARTTLS" => {
            cx.write(*stream, "go\n");
            Ok(cx.add_layer(*stream, Tls::server(config.clone())))
        }
        _ => echo(cx, event),
    });
    let (mut socket, stream) = rig.accept();
    socket.write_all(b"STARTTLS\ninjected\n").unwrap();
    expect!(rig, Event::Read(_, line) if line == b"STARTTLS");
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Protocol));

    let (mut socket, _) = rig.accept();
    socket.write_all(b"STARTTLS\n").unwrap();
    assert_eq!(read_exactly(&socket, 3), b"go\n");
    let mut client = certificates.secure(socket);
    client.write_all(b"one\r\ntwo").unwrap();
    say_goodbye(&mut client);
    assert_eq!(read_all(client), b"onetwo");
}

#[test]
fn a_silent_client_meets_the_handshake_timeout() {
    let (rig, config) = (Rig::new(ignore), Certificates::default().server());
    let options = ListenOptions::new().stream(StreamOptions::new().handshake_timeout(20 * MS));
    let _client = connect(rig.listen_with(options.layer(move || Tls::server(config.clone()))));
    let closed = rig.closed(expect!(rig, Event::Accept(stream, _) => stream));
    assert_eq!(closed.to_string(), "TLS: the handshake did not finish within 20ms");
}

fn client_of(config: &Arc<rustls::ClientConfig>) -> rustls::ClientConnection {
    rustls::ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap()
}

/// All that `connection` has to send.
fn wire_of<Side>(connection: &mut rustls::ConnectionCommon<Side>) -> Vec<u8> {
    let mut wire = Vec::new();
    while connection.wants_write() {
        connection.write_tls(&mut wire).unwrap();
    }
    wire
}

fn feed<Side>(connection: &mut rustls::ConnectionCommon<Side>, mut wire: &[u8]) {
    while !wire.is_empty() {
        connection.read_tls(&mut wire).unwrap();
        connection.process_new_packets().unwrap();
    }
}

/// Returns once the loop has read all of `wire`, so that the next bytes come in another read.
fn send_alone(rig: &Rig, mut socket: &TcpStream, wire: &[u8]) {
    let read = || rig.order(|cx| cx.stats().bytes_read);
    let before = read();
    socket.write_all(wire).unwrap();
    wait_until(|| read() == before + wire.len() as u64);
}

#[test]
fn early_data_is_declined_so_that_none_is_lost() {
    let (rig, certificates) = (Rig::new(echo), Certificates::default());
    let (mut server_config, mut config) = ((*certificates.server()).clone(), (*certificates.client()).clone());
    (server_config.max_early_data_size, config.enable_early_data) = (1024, true);
    let (server_config, config) = (Arc::new(server_config), Arc::new(config));

    // The layer's own tickets offer no early data, so this one is from plain rustls with the same sessions.
    let mut issuer = rustls::ServerConnection::new(server_config.clone()).unwrap();
    let mut first = client_of(&config);
    while first.wants_write() {
        feed(&mut issuer, &wire_of(&mut first));
        feed(&mut first, &wire_of(&mut issuer));
    }

    let mut connection = client_of(&config);
    connection.early_data().unwrap().write_all(b"early").unwrap();
    let mut client = TlsClient::new(connection, connect(listen(&rig, server_config)));
    client.write_all(b"late").unwrap();
    assert_eq!(read_exactly(&mut client, 4), b"late");
    assert_eq!(client.conn.handshake_kind(), Some(rustls::HandshakeKind::Resumed));
    assert!(!client.conn.is_early_data_accepted());
}

#[test]
fn a_server_knows_the_name_that_was_asked_for_also_in_a_resumed_session() {
    let certificates = Certificates::default();
    let server_config = certificates.server();
    let config = certificates.client();
    for kind in [rustls::HandshakeKind::Full, rustls::HandshakeKind::Resumed] {
        let rig = Rig::new(echo);
        let mut client = TlsClient::new(client_of(&config), connect(listen(&rig, server_config.clone())));
        client.write_all(b"?").unwrap();
        assert_eq!(read_exactly(&mut client, 1), b"?");
        let stream = expect!(rig, Event::Accept(stream, _) => stream);
        let known = rig.order(move |cx| {
            let tls = cx.layer::<Tls>(stream)?;
            Some((tls.server_name()?.to_owned(), tls.connection()?.handshake_kind()?))
        });
        assert_eq!(known, Some(("localhost".into(), kind)));
    }
}

#[test]
fn a_hello_may_span_records_and_reads() {
    let rig = Rig::new(echo);
    let certificates = Certificates::default();
    let mut config = (*certificates.client()).clone();
    config.max_fragment_size = Some(32);
    let mut connection = client_of(&config.into());
    let socket = connect(listen(&rig, certificates.server()));
    let hello = wire_of(&mut connection);
    for piece in [&hello[..3], &hello[3..32], &hello[32..100], &hello[100..]] {
        send_alone(&rig, &socket, piece);
    }
    let mut client = TlsClient::new(connection, socket);
    client.write_all(&pattern(KIB)).unwrap();
    assert_eq!(read_exactly(&mut client, KIB), pattern(KIB));
}

#[test]
fn a_client_can_write_while_it_has_half_a_ticket() {
    let certificates = Certificates::default();
    let mut server_config = (*certificates.server()).clone();
    server_config.max_fragment_size = Some(32);
    let mut server = rustls::ServerConnection::new(server_config.into()).unwrap();
    let (listener, address) = listener();
    let config = certificates.client();
    let options = ConnectOptions::new().layer(move || Tls::client(config.clone(), "localhost"));
    let rig = Rig::new(ignore);
    let stream = rig.order(move |cx| cx.connect_with(address, &options));
    let mut socket = patient(listener.accept().unwrap().0);
    while server.is_handshaking() {
        socket.write_all(&wire_of(&mut server)).unwrap();
        assert!(server.read_tls(&mut socket).unwrap() > 0);
        server.process_new_packets().unwrap();
    }
    expect!(rig, Event::Connect(_));
    expect!(rig, Event::Handshake(_));

    let tickets = wire_of(&mut server);
    let (first_record, rest) = tickets.split_at(5 + usize::from(tickets[4]));
    send_alone(&rig, &socket, first_record);
    rig.order(move |cx| cx.write(stream, "ping"));
    let mut server = rustls::StreamOwned::new(server, socket);
    assert_eq!(read_exactly(&mut server, 4), b"ping");
    server.sock.write_all(rest).unwrap();
    server.write_all(b"pong").unwrap();
    assert_eq!(rig.read(4), b"pong");
}

#[test]
fn a_hello_in_endless_fragments_is_counted_and_then_refused() {
    let rig = Rig::new(ignore);
    let mut socket = connect(listen(&rig, Certificates::default().server()));
    let stream = expect!(rig, Event::Accept(stream, _) => stream);
    send_alone(&rig, &socket, b"\x16\x03\x01\0\x04\x01\0\xff\0");
    let fragments = b"\x16\x03\x01\0\x01x".repeat(6000);
    send_alone(&rig, &socket, &fragments);
    assert!(rig.order(|cx| cx.stats().bytes_buffered) >= fragments.len() as _);
    socket.write_all(&fragments).unwrap();
    let too_long = rustls::Error::from(rustls::InvalidMessage::HandshakePayloadTooLarge);
    assert_eq!(rig.closed(stream).error().unwrap().downcast_ref(), Some(&too_long));
}

#[test]
fn data_flows_across_key_updates() {
    let (_rig, mut client, _) = secured(echo);
    for text in [b"one", b"two", b"six"] {
        client.conn.refresh_traffic_keys().unwrap();
        client.write_all(text).unwrap();
        assert_eq!(read_exactly(&mut client, 3), text);
    }
}

#[test]
fn a_server_with_small_records_writes_after_the_peers_close_notify() {
    let rig = Rig::new(|cx, event| {
        if let Event::Eof(stream) = *event {
            cx.write(stream, pattern(100 * KIB));
            cx.close(stream);
        }
        Ok(())
    });
    let certificates = Certificates::default();
    let mut config = (*certificates.server()).clone();
    config.max_fragment_size = Some(500);
    let mut client = certificates.secure(connect(listen(&rig, config.into())));
    client.flush().unwrap();
    say_goodbye(&mut client);
    assert!(read_all(client) == pattern(100 * KIB));
}

#[test]
fn a_layer_that_wraps_it_can_call_read() {
    struct Wrapper(Tls);

    impl Layer for Wrapper {
        fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
            self.0.read(link, input)
        }

        fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
            self.0.write(link, data)
        }

        fn is_ready(&self) -> bool {
            self.0.is_ready()
        }
    }

    let rig = Rig::new(echo);
    let certificates = Certificates::default();
    let config = certificates.server();
    let address = rig.listen_with(ListenOptions::new().layer(move || Wrapper(Tls::server(config.clone()))));
    let mut client = certificates.secure(connect(address));
    client.write_all(&pattern(40 * KIB)).unwrap();
    assert!(read_exactly(&mut client, 40 * KIB) == pattern(40 * KIB));
}

#[test]
fn a_turns_small_writes_are_one_record() {
    let (rig, client, stream) = secured(ignore);
    let written = || rig.order(|cx| cx.stats().bytes_written);
    rig.pending();
    let before = written();
    rig.order(move |cx| (0..100).for_each(|_| cx.write(stream, "0123456789")));
    let mut client = client;
    let mut text = [0; 1000];
    client.read_exact(&mut text).unwrap();
    // A record of TLS 1.3 adds 22 bytes.
    assert_eq!((written() - before, &text[..]), (1022, "0123456789".repeat(100).as_bytes()));
}

fn connect_pinned(address: SocketAddr, pin: Fingerprint) -> Rig {
    let config = Arc::new(client_config_pinned(pin).unwrap());
    let options = ConnectOptions::new().layer(move || Tls::client(config.clone(), "any.example"));
    let client = Rig::new(ignore);
    client.order(move |cx| cx.connect_with(address, &options));
    expect!(client, Event::Connect(_));
    client
}

#[test]
fn a_pinned_client_trusts_one_key_however_its_fingerprint_is_typed() {
    let key = ServerKey::from_secret(ServerKey::generate().unwrap().secret()).unwrap();
    let text = key.fingerprint().to_string();
    let typed = format!(" {}:{}\r\n", text[..2].to_uppercase(), &text[2..]);
    assert!(text[1..].parse::<Fingerprint>().is_err());
    let config = std::sync::Arc::new(key.server_config().unwrap());
    let server = Rig::new(echo);
    let address = server.listen_with(ListenOptions::new().layer(move || Tls::server(config.clone())));
    for (pin, is_trusted) in [(typed.parse().unwrap(), true), (ServerKey::generate().unwrap().fingerprint(), false)] {
        let client = connect_pinned(address, pin);
        assert_eq!(matches!(client.next(), Event::Handshake(_)), is_trusted);
    }
}

#[test]
fn the_fingerprint_of_a_certificate_file_pins_its_server() {
    use rustls::pki_types::{CertificateDer, pem::PemObject};
    let certificates = Certificates::default();
    let server = Rig::new(echo);
    let address = listen(&server, certificates.server());
    for (file, is_trusted) in [("cert", true), ("ca", false)] {
        let pin = Fingerprint::of(&CertificateDer::from_pem_file(certificates.path(file)).unwrap()).unwrap();
        let client = connect_pinned(address, pin);
        if is_trusted {
            expect!(client, Event::Handshake(_));
        } else {
            let error = expect!(client, Event::Close(_, closed) => closed.error().unwrap().to_string());
            assert!(error.contains(": the server's key is ") && error.ends_with(&format!("trusted {pin}")), "{error}");
        }
    }
    let error = Fingerprint::of(&b"junk"[..].into()).unwrap_err();
    assert!(error.to_string().starts_with("cannot read a certificate"), "{error}");
}

#[test]
fn a_stream_with_a_layer_says_why_it_cannot_move() {
    let config = Certificates::default().server();
    let rig = Rig::new(ignore);
    let (_client, stream) = rig.accept();
    let refusal = rig.order(move |cx| {
        cx.add_layer(stream, Tls::server(config));
        cx.move_to(stream, &cx.address()).unwrap_err().to_string()
    });
    assert!(refusal.starts_with("cannot move stream 1: it has a layer") && refusal.contains("deal_to"), "{refusal}");
}

#[test]
fn a_reply_that_fails_gets_no_close_notify() {
    let (_rig, mut client, _) = secured(|cx, event| match event {
        Event::Read(stream, _) => Ok(cx.write(*stream, "half")).and(Err("the rest cannot be made".into())),
        _ => Ok(()),
    });
    client.write_all(b"?").unwrap();
    assert!(client.read_to_end(&mut Vec::new()).is_err());
}
