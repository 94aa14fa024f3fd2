//! QUIC's connections, streams and datagrams. `quic_limits.rs` has its limits and its memory, and `quic_ends.rs`
//! the ways in which a transfer is cut short.

use crate::prelude::*;
use crate::quic_rig::*;
use maypole_handlers::Echo;
use maypole_handlers::tls::{ServerKey, client_config_pinned};
use std::sync::Arc;

fn add_echo(sim: &mut Sim) {
    sim.host("server", |event_loop| {
        let echo = event_loop.spawn(Echo);
        event_loop
            .with(&echo, |_, cx| cx.listen_quic("0.0.0.0:443", server_tls(), &QuicOptions::new()))
            .unwrap()
            .unwrap();
    });
}

fn echo_under_faults(sim: &mut Sim) -> Result {
    sim.set_strict(true);
    sim.set_faults(Faults::mild());
    add_echo(sim);
    let client = Host::client(sim);
    let connection = client.connect(sim, "server:443");
    let mut streams = Vec::new();
    for _ in 0..4 {
        let data = pattern(sim.random(0..40_000) as usize);
        let stream = client.send(sim, connection, &data);
        client.run(sim, |cx| cx.shutdown_write(stream));
        streams.push((stream, data));
    }
    sim.run_until(600 * SECOND, |_| streams.iter().all(|(stream, _)| client.has_closed(*stream)))?;
    for (stream, data) in streams {
        assert_eq!(client.error(stream), None);
        assert!(client.input(stream) == data);
    }
    client.run(sim, |cx| (0..50).for_each(|number| cx.write(connection, [number; 700])));
    sim.run_for(5 * SECOND)?;
    let datagrams = client.seen.borrow().datagrams.clone();
    assert!(datagrams.len() > 25 && BTreeSet::from_iter(&datagrams).len() == datagrams.len());

    client.run(sim, |cx| cx.stop());
    sim.run_until(60 * SECOND, |sim| !sim.is_running("client"))?;
    sim.run_for(60 * SECOND)?;
    let stats = sim.with("server", |event_loop| event_loop.stats()).unwrap();
    assert_eq!((stats.streams, stats.bytes_buffered, sim.descriptors("server")), (0, 0, 1));
    Ok(())
}

#[test]
fn an_unchanged_echo_loses_nothing_of_its_streams_under_loss_and_reordering() -> Result<(), Failure> {
    explore(0..25, echo_under_faults)
}

#[test]
fn a_handshake_whose_last_packet_is_lost_behind_a_full_window_still_ends() -> Result {
    // This seed loses the client's Finished, and delivers a later acknowledgement of the handshake.
    echo_under_faults(&mut Sim::new(9703))
}

#[test]
fn one_seed_gives_the_same_callbacks_at_the_same_times() {
    let callbacks = || {
        let mut sim = Sim::new(7);
        echo_under_faults(&mut sim).unwrap();
        sim.timeline().to_string().lines().filter(|line| line.contains("::on_")).collect::<Vec<_>>().join("\n")
    };
    let first = callbacks();
    assert!(first.contains("on_datagram") && first == callbacks());
}

#[test]
fn either_end_opens_streams_of_either_kind_and_a_framing_works_on_them() {
    let (mut sim, server, client, connection) = connected();
    let accepted = server.all("connect")[0];
    let one_way = server.run(&mut sim, |cx| cx.open_one_way_quic_stream(accepted)).unwrap();
    server.run(&mut sim, |cx| (cx.write(one_way, "news"), cx.close(one_way)));
    let lines = client.run(&mut sim, |cx| cx.open_quic_stream(connection)).unwrap();
    client.run(&mut sim, |cx| (cx.set_framing(lines, framing::Lines::new(9)), cx.write(lines, "hi")));
    sim.run_for(SECOND).unwrap();
    let adopted = client.all("adopt")[0];
    assert_eq!((client.input(adopted), client.error(adopted), server.error(one_way)), (b"news".into(), None, None));

    let stream = server.all("accept")[0];
    server.run(&mut sim, |cx| {
        assert_eq!(cx.quic_connection(stream), Some(accepted));
        assert_eq!(cx.peer_addr(stream).unwrap().ip().to_string(), "10.0.0.3");
        assert_eq!(cx.local_addr(stream).unwrap().to_string(), "10.0.0.2:443");
        assert!(
            cx.open_quic_stream(stream).is_err()
                && cx.move_to(stream, &cx.address()).is_err()
                && cx.release(stream).is_err()
        );
        cx.write(stream, "a\nb\r\nc");
    });
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.input(lines), b"ab");
}

#[test]
fn a_close_delivers_what_was_written_and_then_its_code_and_ends_the_connection_last() -> Result<(), Failure> {
    explore(0..10, |sim| {
        sim.set_faults(Faults::none().latency(MS..=9 * MS).reordered_datagrams(0.2));
        let server = Host::server(sim, QuicOptions::new());
        let client = Host::client(sim);
        // All of it before the handshake.
        let connection = client.connect(sim, "server:443");
        let stream = client.send(sim, connection, pattern(100_000));
        client.run(sim, |cx| (cx.set_quic_close_code(connection, 7, "bye\n"), cx.close(connection)));
        sim.run_for(20 * SECOND)?;
        assert_eq!(client.all("close"), [stream, connection]);
        assert_eq!((client.error(stream), client.error(connection), client.all("connect")), (None, None, vec![]));
        let [accepted, stream] = ["connect", "accept"].map(|name| server.all(name)[0]);
        assert!(server.input(stream) == pattern(100_000));
        assert_eq!((server.all("close"), server.error(stream)), (vec![stream, accepted], None));
        assert_eq!(server.code(accepted), Some((7, "bye\n".into())));
        assert!(server.seen.borrow().ends[&accepted].to_string().ends_with(r#"the code 7 and the reason "bye\n""#));
        assert_eq!(sim.descriptors("client"), 0);
        Ok(())
    })
}

#[test]
fn an_abort_resets_one_stream_with_its_code_or_a_whole_connection() {
    let (mut sim, server, client, connection) = connected();
    let [first, second] = ["1", "2"].map(|text| client.send(&mut sim, connection, text));
    sim.run_for(SECOND).unwrap();
    client.run(&mut sim, |cx| (cx.set_quic_close_code(first, 42, ""), cx.abort(first)));
    sim.run_for(SECOND).unwrap();
    let accepted = server.all("accept");
    assert_eq!((server.all("close"), server.code(accepted[0])), (vec![accepted[0]], Some((42, String::new()))));

    client.run(&mut sim, |cx| cx.abort(connection));
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.error(second), Some(ErrorKind::Io(io::ErrorKind::ConnectionAborted)));
    assert_eq!(server.error(accepted[1]), Some(ErrorKind::Io(io::ErrorKind::ConnectionReset)));
    assert_eq!(server.code(server.all("connect")[0]), Some((1, String::new())));
    assert!(server.all("eof").is_empty());
}

#[test]
fn a_paused_stream_keeps_its_input_through_a_clean_close_and_does_not_hold_the_connection_for_ever() {
    for resumes in [true, false] {
        let (mut sim, server, client, connection) = connected();
        server.seen.borrow_mut().pauses = true;
        client.send(&mut sim, connection, "last words");
        client.run(&mut sim, |cx| cx.close(connection));
        sim.run_for(10 * SECOND).unwrap();
        assert!(client.has_closed(connection) && server.all("close").is_empty());
        let stream = server.all("accept")[0];
        if resumes {
            server.run(&mut sim, |cx| cx.resume(stream));
        }
        sim.run_for(60 * SECOND).unwrap();
        assert_eq!(server.input(stream), if resumes { &b"last words"[..] } else { b"" });
        assert_eq!((server.all("eof").len() == 1, server.error(stream).is_none()), (resumes, resumes));
        assert_eq!(server.error(server.all("connect")[0]), None);
    }
}

#[test]
fn a_paused_stream_gets_its_input_and_its_eof_long_after_its_peer_has_closed_it() {
    let (mut sim, server, client, connection) = connected();
    server.seen.borrow_mut().pauses = true;
    let sent = client.send(&mut sim, connection, "last words");
    client.run(&mut sim, |cx| cx.close(sent));
    sim.run_for(100 * SECOND).unwrap();
    let stream = server.all("accept")[0];
    server.run(&mut sim, |cx| cx.resume(stream));
    sim.run_for(SECOND).unwrap();
    assert_eq!(
        (server.input(stream), server.all("eof"), server.error(stream)),
        (b"last words".into(), vec![stream], None)
    );
}

#[test]
fn paused_streams_hold_up_no_other() {
    const STREAM_WINDOW: usize = 16 * KIB;
    let small = QuicOptions::new().window(4 * STREAM_WINDOW);
    let (mut sim, server, client, connection) = connected_with(small, QuicOptions::new(), MS);
    server.seen.borrow_mut().pauses = true;
    for _ in 0..8 {
        client.send(&mut sim, connection, pattern(STREAM_WINDOW + 1));
    }
    sim.run_for(10 * SECOND).unwrap();
    server.seen.borrow_mut().pauses = false;
    client.send(&mut sim, connection, pattern(6 * MIB));
    sim.run_for(10 * SECOND).unwrap();
    let streams = server.all("accept");
    assert_eq!(
        Vec::from_iter(streams.iter().map(|&stream| server.input(stream).len() / MIB)),
        [0, 0, 0, 0, 0, 0, 0, 0, 6]
    );
    server.run(&mut sim, |cx| streams.iter().for_each(|&stream| cx.resume(stream)));
    sim.run_for(10 * SECOND).unwrap();
    assert!(streams[..8].iter().all(|&stream| server.input(stream) == pattern(STREAM_WINDOW + 1)));
}

#[test]
fn keep_alive_holds_a_quiet_connection_and_a_dead_peer_times_out() {
    let (mut sim, server, client, connection) = connected();
    let stream = client.send(&mut sim, connection, "hello");
    sim.run_for(600 * SECOND).unwrap();
    assert!(client.all("close").is_empty() && server.all("close").is_empty());
    sim.crash("server");
    sim.run_for(41 * SECOND).unwrap();
    assert_eq!(
        (client.all("close"), client.error(connection)),
        (vec![stream, connection], Some(ErrorKind::IdleTimeout))
    );

    let mut sim = Sim::new(1);
    let quiet = QuicOptions::new().keepalive(Duration::MAX);
    let server = Host::server(&mut sim, quiet.clone().idle_timeout(5 * SECOND));
    server.run(&mut sim, |cx| cx.connect_quic("server:443", client_tls(), &quiet));
    sim.run_for(4 * SECOND).unwrap();
    assert!(server.all("close").is_empty());
    sim.run_for(2 * SECOND).unwrap();
    assert_eq!(
        server.all("close").into_iter().map(|end| server.error(end)).collect::<Vec<_>>(),
        [Some(ErrorKind::IdleTimeout); 2]
    );
}

#[test]
fn a_client_whose_address_changes_keeps_its_session() {
    let mut sim = Sim::new(1);
    let server = Host::server(&mut sim, QuicOptions::new());
    server.seen.borrow_mut().echoes = true;
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "tester:1");
    let stream = client.run(&mut sim, |cx| cx.open_quic_stream(connection)).unwrap();
    let inside = sim.bind_udp(1);
    let mut client_address = None;
    // The tester is a router that forgets its mapping.
    for port in [5001, 5002] {
        let outside = sim.bind_udp(port);
        client.run(&mut sim, |cx| cx.write(stream, pattern(20_000)));
        for _ in 0..1000 {
            for (from, packet) in inside.take() {
                client_address = Some(from);
                outside.send_to("server:443", packet);
            }
            for (_, packet) in outside.take() {
                inside.send_to(client_address.unwrap(), packet);
            }
            sim.run_for(MS).unwrap();
        }
        let accepted = server.all("connect")[0];
        assert_eq!(server.run(&mut sim, |cx| cx.peer_addr(accepted)).unwrap().port(), port);
    }
    assert!(client.input(stream) == pattern(20_000).repeat(2));
    assert_eq!((server.all("connect").len(), server.all("close")), (1, vec![]));
}

#[test]
fn the_round_trip_time_and_the_loss_are_those_of_the_link() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().latency(20 * MS..=20 * MS));
    let server = Host::server(&mut sim, QuicOptions::new());
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    assert!(client.run(&mut sim, |cx| cx.quic_info(connection)).is_none());
    sim.run_for(SECOND).unwrap();
    sim.set_link_faults("client", "server", Some(Faults::none().latency(30 * MS..=30 * MS).lost_datagrams(0.2)));
    for _ in 0..1000 {
        client.run(&mut sim, |cx| cx.write(connection, "here"));
        sim.run_for(16 * MS).unwrap();
    }
    let info = client.run(&mut sim, |cx| cx.quic_info(connection)).unwrap();
    assert!((49 * MS..60 * MS).contains(&info.rtt), "{info:?}");
    assert!((0.15..0.25).contains(&(info.lost_packets as f64 / info.sent_packets as f64)), "{info:?}");
    assert_eq!((info.protocol.unwrap(), info.peer_certificates.len()), (b"test".into(), 1));
    let accepted = server.all("connect")[0];
    assert_eq!(server.run(&mut sim, |cx| cx.quic_info(accepted)).unwrap().lost_packets, 0);
}

#[test]
fn a_datagram_that_cannot_be_sent_is_an_error_that_ends_nothing() {
    let (mut sim, server, client, connection) = connected();
    let early = client.connect(&mut sim, "server:443");
    let longest = client.run(&mut sim, |cx| {
        let longest = cx.quic_info(connection).unwrap().max_datagram.unwrap();
        cx.write(early, "early");
        cx.write(connection, vec![0; longest + 1]);
        (0..230).for_each(|_| cx.write(connection, vec![0; longest]));
        longest
    });
    sim.run_for(5 * SECOND).unwrap();
    let mut kinds: Vec<_> = client.seen.borrow().errors.iter().map(Error::kind).collect();
    assert_eq!(server.seen.borrow().datagrams.len() + kinds.len() - 2, 230);
    kinds.dedup();
    assert_eq!(kinds, [ErrorKind::Io(io::ErrorKind::NotConnected), ErrorKind::FrameTooLong, ErrorKind::Overflow]);
    assert!(longest > 1100 && client.all("close").is_empty());
}

#[test]
fn a_connect_tries_each_address_and_says_why_it_fails() {
    let (mut sim, server, client, _) = connected();
    // Its first address is ::1, where nothing listens.
    let local = server.connect(&mut sim, "localhost:443");
    sim.run_for(SECOND).unwrap();
    assert!(server.all("connect").contains(&local));

    let mut stranger = client_config_pinned(ServerKey::from_secret([2; 32]).unwrap().fingerprint()).unwrap();
    let mut other_protocol = Arc::unwrap_or_clone(client_tls());
    other_protocol.alpn_protocols = vec![b"other".into()];

    stranger.alpn_protocols = vec![b"test".into()];
    let cases = [
        ("server:444", client_tls(), "the handshake did not finish within 10s"),
        ("nowhere:443", client_tls(), "no host of that name"),
        ("unix:/socket", client_tls(), "a Unix socket has no IP address"),
        ("server:443", stranger.into(), "and not the trusted"),
        ("server:443", other_protocol.into(), "any known protocol"),
    ];
    for (to, tls, reason) in cases {
        let (connection, stream) = client.run(&mut sim, |cx| {
            let connection = cx.connect_quic(to, tls, &QuicOptions::new());
            (connection, cx.open_quic_stream(connection).unwrap())
        });
        sim.run_for(11 * SECOND).unwrap();
        let text = client.seen.borrow().ends[&connection].to_string();
        assert!(text.starts_with(&format!("cannot connect to {to} over QUIC: ")) && text.contains(reason), "{text}");
        assert!(client.error(stream).is_some());
    }
    assert_eq!((client.all("connect").len(), sim.descriptors("client")), (1, 1));
}

#[test]
fn a_shutdown_delivers_what_was_written_and_tells_the_peer() {
    let (mut sim, server, client, connection) = connected();
    let stream = client.send(&mut sim, connection, "hello");
    sim.run_for(SECOND).unwrap();
    let accepted = server.all("accept")[0];
    server.run(&mut sim, |cx| (cx.write(accepted, pattern(500_000)), cx.shutdown()));
    let late = client.connect(&mut sim, "server:443");
    sim.run_for(SECOND).unwrap();
    assert!(client.input(stream) == pattern(500_000));
    assert_eq!((client.error(stream), client.error(connection)), (None, None));
    assert_eq!(client.error(late), Some(ErrorKind::Io(io::ErrorKind::ConnectionRefused)));
    assert_eq!((sim.is_running("server"), sim.descriptors("server")), (false, 0));
}
