//! QUIC streams and connections that end, time out or wait while data is on its way.

use crate::prelude::*;
use crate::quic_rig::*;

const MIB: usize = 1024 * 1024;

fn on_a_slow_link() -> (Sim, Host, Host, StreamId) {
    connected_with(QuicOptions::new(), QuicOptions::new(), 100 * MS)
}

#[test]
fn a_request_that_gets_no_answer_times_out() {
    let options = QuicOptions::new().stream(StreamOptions::new().idle_timeout(3 * SECOND));
    let (mut sim, _server, client, connection) = connected_with(QuicOptions::new(), options, MS);
    let stream = client.send(&mut sim, connection, "anybody?");
    sim.run_for(4 * SECOND).unwrap();
    assert_eq!(client.error(stream), Some(ErrorKind::IdleTimeout));
}

#[test]
fn the_peer_is_told_at_once_of_an_abort_in_mid_transfer() {
    let (mut sim, server, client, connection) = on_a_slow_link();
    client.send(&mut sim, connection, pattern(MIB));
    sim.run_for(590 * MS).unwrap();
    client.run(&mut sim, |cx| (cx.set_quic_close_code(connection, 9, ""), cx.abort(connection)));
    sim.run_for(200 * MS).unwrap();
    assert_eq!(server.code(server.all("connect")[0]), Some((9, String::new())));
}

#[test]
fn a_close_after_shutdown_write_still_delivers_the_streams() {
    let (mut sim, server, client, connection) = on_a_slow_link();
    client.send(&mut sim, connection, pattern(100_000));
    client.run(&mut sim, |cx| cx.shutdown_write(connection));
    sim.run_for(MS).unwrap();
    client.run(&mut sim, |cx| cx.close(connection));
    sim.run_for(20 * SECOND).unwrap();
    assert!(server.input(server.all("accept")[0]) == pattern(100_000));
    assert_eq!(client.error(connection), None);
}

#[test]
fn a_reply_arrives_whole_though_the_peer_has_stopped_the_request() {
    let options = QuicOptions::new().stream(StreamOptions::new().linger(MS));
    let (mut sim, server, client, connection) = connected_with(options, QuicOptions::new(), 100 * MS);
    let stream = client.send(&mut sim, connection, pattern(3 * MIB));
    sim.run_for(200 * MS).unwrap();
    let accepted = server.all("accept")[0];
    server.run(&mut sim, |cx| (cx.write(accepted, pattern(500_000)), cx.close(accepted)));
    sim.run_for(20 * SECOND).unwrap();
    assert!(client.input(stream) == pattern(500_000));
    assert_eq!(client.error(stream), Some(ErrorKind::Io(io::ErrorKind::BrokenPipe)));
}

#[test]
fn a_paused_one_way_stream_ends_cleanly_after_its_connection_unless_it_stays_paused() {
    for resumes in [true, false] {
        let (mut sim, server, client, connection) = connected();
        server.seen.borrow_mut().pauses = true;
        client.run(&mut sim, |cx| {
            let stream = cx.open_one_way_quic_stream(connection).unwrap();
            cx.write(stream, "last words");
            cx.set_quic_close_code(connection, 3, "done");
            cx.close(connection);
        });
        sim.run_for(10 * SECOND).unwrap();
        let stream = server.all("accept")[0];
        if resumes {
            server.run(&mut sim, |cx| cx.resume(stream));
        }
        sim.run_for(60 * SECOND).unwrap();
        assert_eq!((server.error(stream).is_none(), server.input(stream).is_empty()), (resumes, !resumes));
        assert_eq!(server.code(server.all("connect")[0]), Some((3, "done".into())));
    }
}

#[test]
fn closed_streams_wait_for_their_turn_for_as_long_as_others_get_theirs() {
    let limited = QuicOptions::new().stream_limit(1);
    let (mut sim, server, client, connection) = connected_with(limited, QuicOptions::new(), 300 * MS);
    let streams: Vec<_> = (0..100).map(|_| client.send(&mut sim, connection, "x")).collect();
    client.run(&mut sim, |cx| streams.iter().for_each(|&stream| cx.close(stream)));
    sim.run_for(300 * SECOND).unwrap();
    assert!(streams.iter().all(|&stream| client.error(stream).is_none()));
    assert_eq!(server.all("eof").len(), 100);
}

#[test]
fn the_limit_holds_for_finished_streams_that_are_paused() {
    // With its seventh, that is 8.
    let limited = QuicOptions::new().stream_limit(7);
    let (mut sim, server, client, connection) = connected_with(limited, QuicOptions::new(), MS);
    let mut paused = 0;
    for _ in 0..30 {
        let stream = client.run(&mut sim, |cx| cx.open_one_way_quic_stream(connection)).unwrap();
        client.run(&mut sim, |cx| (cx.write(stream, "x"), cx.close(stream)));
    }
    server.seen.borrow_mut().pauses_after_input = true;
    while paused < 30 {
        sim.run_for(SECOND).unwrap();
        let accepted = server.all("accept").split_off(paused);
        assert_eq!(accepted.len(), 8.min(30 - paused));
        paused += accepted.len();
        server.run(&mut sim, |cx| accepted.iter().for_each(|&stream| cx.resume(stream)));
    }
}

#[test]
fn the_last_places_under_the_limit_can_be_used_again_and_again() {
    let (mut sim, server, client, connection) = connected();
    for _ in 0..99 {
        client.send(&mut sim, connection, "lasting");
    }
    for round in 1..=40 {
        let stream = client.send(&mut sim, connection, "short");
        client.run(&mut sim, |cx| cx.shutdown_write(stream));
        sim.run_for(SECOND).unwrap();
        assert_eq!(server.all("eof").len(), round);
    }
}

#[test]
fn small_requests_behind_the_limit_wait_for_no_delayed_acknowledgement() {
    let (mut sim, server, client, connection) = connected_with(QuicOptions::new(), QuicOptions::new(), MS / 10);
    server.seen.borrow_mut().echoes = true;
    client.run(&mut sim, |cx| {
        for _ in 0..2000 {
            let stream = cx.open_quic_stream(connection).unwrap();
            cx.write(stream, "?");
            cx.shutdown_write(stream);
        }
    });
    sim.run_for(100 * MS).unwrap();
    assert_eq!(client.all("eof").len(), 2000);
}

#[test]
fn a_stream_that_is_aborted_while_it_waits_to_be_accepted_costs_only_itself() {
    let limited = QuicOptions::new().stream_limit(7);
    let (mut sim, server, client, connection) = connected_with(limited, QuicOptions::new(), MS);
    let streams: Vec<_> = (0..8).map(|_| client.send(&mut sim, connection, "x")).collect();
    for &stream in streams.iter().rev() {
        sim.run_for(SECOND).unwrap();
        client.run(&mut sim, |cx| cx.abort(stream));
    }
    sim.run_for(SECOND).unwrap();
    client.run(&mut sim, |cx| cx.close(connection));
    sim.run_for(SECOND).unwrap();
    assert_eq!((server.all("close").len(), server.error(server.all("connect")[0])), (9, None));
}

#[test]
fn output_that_the_peer_never_had_is_no_clean_close() {
    let (mut sim, server, client, connection) = on_a_slow_link();
    let accepted = server.all("connect")[0];
    client.send(&mut sim, connection, pattern(500_000));
    client.run(&mut sim, |cx| cx.close(connection));
    server.run(&mut sim, |cx| cx.close(accepted));
    sim.run_for(5 * SECOND).unwrap();
    assert_eq!(client.error(connection), Some(ErrorKind::Io(io::ErrorKind::ConnectionAborted)));
}

#[test]
fn a_connection_that_fails_counts_what_its_closed_streams_had_yet_to_deliver() {
    let (mut sim, _server, client, connection) = on_a_slow_link();
    sim.partition("client", "server");
    let stream = client.run(&mut sim, |cx| cx.open_one_way_quic_stream(connection)).unwrap();
    client.run(&mut sim, |cx| (cx.write(stream, pattern(100_000)), cx.close(stream)));
    sim.run_for(100 * SECOND).unwrap();
    assert_eq!((client.error(stream), client.error(connection)), (None, Some(ErrorKind::IdleTimeout)));
    assert_eq!(client.seen.borrow().ends[&connection].discarded, 100_000);
}

#[test]
fn cancelled_uploads_are_not_charged_to_a_connection_that_goes_on() {
    let (mut sim, server, client, connection) = connected();
    client.send(&mut sim, connection, "lasting");
    sim.run_for(SECOND).unwrap();
    server.seen.borrow_mut().pauses = true;
    client.send(&mut sim, connection, pattern(500_000));
    sim.run_for(SECOND).unwrap();
    let buffered = |sim: &mut Sim| sim.with("server", |event_loop| event_loop.stats().bytes_buffered).unwrap();
    assert!(buffered(&mut sim) > 400_000);
    let upload = server.all("accept")[1];
    server.run(&mut sim, |cx| cx.abort(upload));
    sim.run_for(SECOND).unwrap();
    assert_eq!(buffered(&mut sim), 0);
}

#[test]
fn a_new_owner_gets_the_connection_before_its_first_stream() {
    struct Door(Handle<Owner>);
    struct Owner(Rc<RefCell<Vec<&'static str>>>);

    impl Handler for Door {
        fn on_connect(&mut self, cx: &mut Context, connection: StreamId) -> Result {
            Ok(cx.hand_over(connection, self.0.id())?)
        }
    }

    impl Handler for Owner {
        fn on_adopt(&mut self, _: &mut Context, _: StreamId) -> Result {
            Ok(self.0.borrow_mut().push("connection"))
        }

        fn on_accept(&mut self, _: &mut Context, _: StreamId, _: ListenerId) -> Result {
            Ok(self.0.borrow_mut().push("stream"))
        }
    }

    let mut sim = Sim::new(1);
    let calls = Rc::new(RefCell::new(Vec::new()));
    sim.host("server", |_| ());
    sim.with("server", |event_loop| {
        let owner = event_loop.spawn(Owner(calls.clone()));
        let door = event_loop.spawn(Door(owner));
        let tls = server_tls();
        event_loop.with(&door, |_, cx| cx.listen_quic("0.0.0.0:443", tls, &QuicOptions::new())).unwrap().unwrap();
    });
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    client.send(&mut sim, connection, "early");
    sim.run_for(SECOND).unwrap();
    assert_eq!(*calls.borrow(), ["connection", "stream"]);
}

#[test]
fn pings_keep_within_the_peers_idle_timeout() {
    let impatient = QuicOptions::new().idle_timeout(2 * SECOND).keepalive(Duration::MAX);
    for (server, client) in [(impatient.clone(), QuicOptions::new()), (QuicOptions::new(), impatient)] {
        let (mut sim, server, client, _) = connected_with(server, client, 10 * MS);
        sim.run_for(60 * SECOND).unwrap();
        assert_eq!(server.all("connect").len(), 1);
        assert!(server.all("close").is_empty() && client.all("close").is_empty());
    }
}

#[test]
fn a_restarted_server_resets_all_its_former_clients_unless_its_secret_is_another() {
    let with_secret = |secret: u8| QuicOptions::new().reset_secret([secret; 32]);
    let cases = [
        (QuicOptions::new(), QuicOptions::new(), true),
        (with_secret(1), with_secret(1), true),
        (with_secret(1), with_secret(2), false),
    ];
    for (before, after, is_reset) in cases {
        let mut sim = Sim::new(1);
        sim.set_faults(Faults::none());
        Host::server(&mut sim, before);
        let client = Host::client(&mut sim);
        let connections = [(); 20].map(|()| client.connect(&mut sim, "server:443"));
        sim.run_for(SECOND).unwrap();
        sim.crash("server");
        sim.restart("server");
        let listen = |event_loop: &mut EventLoop| {
            let echo = event_loop.spawn(maypole_handlers::Echo);
            event_loop.with(&echo, |_, cx| cx.listen_quic("0.0.0.0:443", server_tls(), &after))
        };
        sim.with("server", listen).unwrap().unwrap().unwrap();
        for connection in connections {
            client.send(&mut sim, connection, "still there?");
        }
        sim.run_for(50 * MS).unwrap();
        for connection in connections {
            assert_eq!(client.has_closed(connection), is_reset);
            assert!(!is_reset || client.error(connection) == Some(ErrorKind::Io(io::ErrorKind::ConnectionReset)));
        }
    }
}

#[test]
fn a_stream_is_not_idle_while_its_output_is_being_acknowledged() {
    let options = QuicOptions::new().stream(StreamOptions::new().idle_timeout(SECOND));
    let (mut sim, server, client, connection) = connected_with(QuicOptions::new(), options, 200 * MS);
    let stream = client.send(&mut sim, connection, pattern(1_000_000));
    sim.run_until(30 * SECOND, |_| client.has_closed(stream)).unwrap();
    assert!(server.input(server.all("accept")[0]) == pattern(1_000_000));
}

#[test]
fn what_was_written_before_an_error_arrives_and_then_a_reset() {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| {
        event_loop.spawn(Probe::new(|cx, event| match *event {
            Event::Start => Ok(_ = cx.listen_quic("0.0.0.0:443", server_tls(), &QuicOptions::new())?),
            Event::Read(stream, _) => Err((cx.write(stream, pattern(100_000)), "failed").1.into()),
            _ => Ok(()),
        }));
    });
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    let stream = client.send(&mut sim, connection, "?");
    sim.run_for(5 * SECOND).unwrap();
    assert!(client.input(stream) == pattern(100_000));
    assert_eq!(client.error(stream), Some(ErrorKind::Io(io::ErrorKind::ConnectionReset)));
}

#[test]
fn a_paused_stream_that_its_peer_has_stopped_ends_with_a_dead_connection() {
    let (mut sim, server, client, connection) = connected_with(QuicOptions::new(), QuicOptions::new(), MS);
    server.seen.borrow_mut().pauses = true;
    let stream = client.send(&mut sim, connection, "unread");
    client.run(&mut sim, |cx| cx.close(stream));
    sim.run_for(5 * SECOND).unwrap();
    sim.crash("client");
    sim.run_for(120 * SECOND).unwrap();
    assert!(server.has_closed(server.all("connect")[0]));
}

#[test]
fn a_failed_connection_cuts_short_the_streams_of_other_owners() {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| {
        let writer = event_loop.spawn(Probe::new(|cx, event| match *event {
            Event::Read(stream, _) => Ok(cx.write(stream, "half")),
            _ => Ok(()),
        }));
        let writer = writer.id();
        event_loop.spawn(Probe::new(move |cx, event| match *event {
            Event::Start => Ok(_ = cx.listen_quic("0.0.0.0:443", server_tls(), &QuicOptions::new())?),
            Event::Accept(stream, _) => Ok(cx.hand_over(stream, writer).map(|()| _ = cx.set_timer(SECOND))?),
            Event::Timer(_) => Err("failed".into()),
            _ => Ok(()),
        }));
    });
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    let stream = client.send(&mut sim, connection, "?");
    sim.run_for(5 * SECOND).unwrap_err();
    sim.run_for(5 * SECOND).unwrap();
    assert_eq!(client.input(stream), b"half");
    assert_eq!(client.error(stream), Some(ErrorKind::Io(io::ErrorKind::ConnectionReset)));
    assert_eq!(client.code(connection), Some((1, String::new())));
}

#[test]
fn a_connection_is_not_idle_while_its_streams_get_a_little_input() {
    let (mut sim, server, client, connection) = connected_with(QuicOptions::new(), QuicOptions::new(), MS);
    let accepted = server.all("connect")[0];
    server.run(&mut sim, |cx| cx.configure(accepted, |options| options.idle_timeout(2 * SECOND))).unwrap();
    let stream = client.send(&mut sim, connection, "");
    for _ in 0..10 {
        client.run(&mut sim, |cx| cx.write(stream, "."));
        sim.run_for(SECOND).unwrap();
    }
    assert!(!server.has_closed(accepted));
    sim.run_for(5 * SECOND).unwrap();
    assert_eq!(server.error(accepted), Some(ErrorKind::IdleTimeout));
}

#[test]
fn a_connections_close_reports_an_upload_that_the_peer_has_refused() {
    type End = fn(&mut Context, StreamId);
    let ends: [End; 2] = [|cx, stream| cx.abort(stream), |cx, stream| cx.close(stream)];
    for end in ends {
        for closes_connection in [false, true] {
            let (mut sim, server, client, connection) = on_a_slow_link();
            let stream = client.run(&mut sim, |cx| cx.open_one_way_quic_stream(connection)).unwrap();
            client.run(&mut sim, |cx| (cx.write(stream, pattern(200_000)), cx.close(stream)));
            sim.run_for(150 * MS).unwrap();
            assert_eq!(client.error(stream), None);
            client.run(&mut sim, |cx| cx.close(connection));
            let accepted = server.all("connect")[0];
            server.run(&mut sim, |cx| end(cx, server.all("accept")[0]));
            if closes_connection {
                server.run(&mut sim, |cx| cx.close(accepted));
            }
            sim.run_for(5 * SECOND).unwrap();
            assert!(client.error(connection).is_some());
            assert!(closes_connection || client.code(connection) == Some((1, String::new())));
            assert_eq!(server.error(accepted), None);
        }
    }
}

#[test]
fn a_close_by_a_peer_that_has_all_of_an_upload_is_no_loss() {
    for delay in [Duration::ZERO, SECOND] {
        let (mut sim, server, client, connection) = on_a_slow_link();
        let stream = client.run(&mut sim, |cx| cx.open_one_way_quic_stream(connection)).unwrap();
        client.run(&mut sim, |cx| cx.write(stream, "all of it"));
        sim.run_for(150 * MS).unwrap();
        server.run(&mut sim, |cx| cx.close(server.all("accept")[0]));
        sim.run_for(delay).unwrap();
        client.run(&mut sim, |cx| (cx.close(stream), cx.close(connection)));
        sim.run_for(5 * SECOND).unwrap();
        assert_eq!((client.error(stream), client.error(connection)), (None, None));
    }
}
