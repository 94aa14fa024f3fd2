//! Peers that have gone, or gone quiet.

use crate::answering::{Served, after, reply};
use crate::prelude::*;
use crate::server::{Server, narrow_sim};
use maypole_handlers::Proxy;
use maypole_handlers::websocket::{Options, WebSocket};

const RESET: ErrorKind = ErrorKind::Io(io::ErrorKind::ConnectionReset);

fn pause_all(cx: &mut Cx, event: &Event) -> Result {
    if let Event::Accept(stream, _) = *event {
        cx.pause(stream);
    }
    Ok(())
}

#[test]
fn a_paused_stream_ends_at_a_reset_or_soon_after_if_it_has_input() -> Result<(), Failure> {
    explore(0..10, |sim| {
        let server = Server::new(sim, StreamOptions::new(), pause_all);
        let [(silent, _), (resumed, stream), (forgotten, _)] = [(); 3].map(|()| server.accept(sim));
        resumed.write("last words");
        forgotten.write("lost");
        sim.run_until_quiet()?;
        [silent, resumed, forgotten].into_iter().for_each(Peer::abort);
        sim.run_for(SECOND)?;
        assert_eq!(server.failures(), [RESET]);
        server.call(sim, |cx| cx.resume(stream));
        sim.run_until_quiet()?;
        assert_eq!((server.failures(), server.bytes_read()), (vec![RESET; 2], 10));
        sim.run_for(2 * SECOND)?;
        Ok(assert_eq!((server.failures(), sim.descriptors("server")), (vec![RESET; 3], 1)))
    })
}

#[test]
fn a_stream_whose_input_has_ended_notices_a_reset() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new(), ignore);
    let (client, _) = server.accept(&mut sim);
    client.shutdown_write();
    sim.run_for(99 * SECOND).unwrap();
    assert_eq!(server.failures(), []);
    client.abort();
    sim.run_until_quiet().unwrap();
    assert_eq!(server.failures().len(), 1);
}

#[test]
fn a_proxy_lets_go_of_a_client_that_resets_behind_a_stalled_upstream() {
    let mut sim = Sim::new(1);
    let listener = sim.listen(9);
    sim.host("proxy", |event_loop| {
        let proxy = event_loop.spawn(Proxy::new("tester:9"));
        event_loop.with(&proxy, |_, cx| cx.listen("0.0.0.0:7")).unwrap().unwrap();
    });
    let client = sim.connect("proxy:7");
    sim.run_until_quiet().unwrap();
    let upstream = listener.accept().unwrap();
    upstream.pause();
    client.write(vec![0; 2 * MIB]);
    sim.run_for(SECOND).unwrap();
    client.abort();
    sim.run_for(3 * SECOND).unwrap();
    assert_eq!(sim.descriptors("proxy"), 2);
    sim.run_for(30 * SECOND).unwrap();
    assert_eq!(sim.descriptors("proxy"), 1);
}

#[test]
fn the_read_timeout_counts_from_the_last_input_whatever_is_written() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new().read_timeout(10 * SECOND), ignore);
    let (client, stream) = server.accept(&mut sim);
    for second in 0..30 {
        if second == 8 {
            client.write("x");
        }
        assert_eq!(server.failures().is_empty(), second <= 18, "{second}");
        server.call(&mut sim, |cx| cx.write(stream, "ping"));
        sim.run_for(SECOND).unwrap();
    }
    assert_eq!(server.seen().closes[0].2, "no input for 10s");
    assert_eq!(server.failures(), [ErrorKind::ReadTimeout]);
}

#[test]
fn the_read_timeout_stands_still_while_the_loop_holds_the_stream_back_but_not_for_a_pause() {
    let mut sim = narrow_sim();
    let server = Server::new(&mut sim, StreamOptions::new().read_timeout(10 * SECOND), |cx, event| match *event {
        Event::Read(stream, _) => Ok(cx.write(stream, vec![0; MIB])),
        _ => Ok(()),
    });
    let [(held, stream), (_paused, other), (finished, _)] = [(); 3].map(|()| server.accept(&mut sim));
    held.pause();
    held.write("x");
    finished.shutdown_write();
    server.call(&mut sim, |cx| cx.pause(other));
    sim.run_for(SECOND).unwrap();
    assert_eq!(server.call(&mut sim, |cx| [stream, other].map(|stream| cx.has_backpressure(stream))), [true, false]);
    sim.run_for(99 * SECOND).unwrap();
    assert_eq!(server.seen().closes.iter().map(|(stream, ..)| *stream).collect::<Vec<_>>(), [other]);
    held.resume();
    sim.run_for(9 * SECOND).unwrap();
    assert_eq!(server.failures().len(), 1);
    sim.run_for(2 * SECOND).unwrap();
    assert_eq!(server.failures(), [ErrorKind::ReadTimeout; 2]);
}

#[test]
fn a_tied_timer_ends_with_its_stream() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new(), echo);
    let (client, stream) = server.accept(&mut sim);
    let tie = |cx: &mut Cx| {
        let ticks = cx.send_every(SECOND, move || order(move |cx| cx.write(stream, ".")));
        cx.tie_timer(ticks, stream);
        for _ in 0..100 {
            let once = cx.set_timer(MS);
            cx.tie_timer(once, stream);
        }
    };
    server.call(&mut sim, tie);
    sim.run_for(3500 * MS).unwrap();
    assert_eq!((client.take_text(), server.call(&mut sim, |cx| cx.stats().timers)), ("...".into(), 1));
    drop(client);
    sim.run_until_quiet().unwrap();
    server.call(&mut sim, tie);
    assert_eq!(server.call(&mut sim, |cx| cx.stats().timers), 0);
}

#[test]
fn an_outbound_stream_has_its_read_timeout_and_its_rate() {
    let mut sim = Sim::new(1);
    let listener = sim.listen(9);
    let server = Server::new(&mut sim, StreamOptions::new(), ignore);
    let options = ConnectOptions::new().stream(StreamOptions::new().read_timeout(SECOND).read_rate(100, 100));
    server.call(&mut sim, |cx| cx.connect_with("tester:9", &options));
    sim.run_until_quiet().unwrap();
    let peer = listener.accept().unwrap();
    peer.write([0; 500]);
    sim.run_for(2 * SECOND).unwrap();
    assert!((290..=300).contains(&server.bytes_read()));
    sim.run_for(4 * SECOND).unwrap();
    assert_eq!((server.bytes_read(), server.failures()), (500, vec![ErrorKind::ReadTimeout]));
}

#[test]
fn a_paused_stream_meets_its_idle_timeout_whatever_waits_in_it() {
    for (input, has_finished) in [("?\n", false), ("?\n", true), ("?\nmore\n", false)] {
        let options = StreamOptions::new().idle_timeout(SECOND);
        let mut served = Served::with(EventLoop::builder(), options, |cx, stream, _| Ok(cx.pause(stream)));
        let client = served.client(input);
        if has_finished {
            client.shutdown_write();
        }
        served.run_for(1500 * MS);
        assert_eq!(served.closes.take(), ["idle for 1s"]);
    }
}

#[test]
fn by_default_a_vanished_peer_lasts_two_minutes_and_one_that_does_not_read_for_ever() {
    for len in [0, 10, 10 * MIB] {
        let mut served = Served::new(move |cx, stream, _| Ok(cx.write(stream, vec![0; len])));
        let client = served.client("?\n");
        client.pause();
        served.run_for(365 * 86_400 * SECOND);
        served.sim.partition("server", "tester");
        served.run_for(115 * SECOND);
        assert!(served.closes.borrow().is_empty());
        served.run_for(10 * SECOND);
        assert!(served.closes.take()[0].contains("timed out"));
    }
}

#[test]
fn a_stream_that_has_long_been_quiet_gets_the_whole_flush_timeout() {
    type Ending = fn(&mut Cx, StreamId);
    let endings: [Ending; 3] = [
        |cx, stream| cx.close(stream),
        |cx, stream| cx.close_after_tasks(stream),
        |cx, stream| cx.move_to(stream, &cx.address()).unwrap(),
    ];
    for ending in endings.map(Some).into_iter().chain([None]) {
        let mut sim = Sim::new(1);
        let options = StreamOptions::new().idle_timeout(60 * SECOND);
        let server = Server::new(&mut sim, options, |cx: &mut Cx, event: &Event| match *event {
            Event::Eof(stream) => Ok(cx.close(stream)),
            _ => Ok(()),
        });
        let (client, stream) = server.accept(&mut sim);
        sim.run_for(40 * SECOND).unwrap();
        match ending {
            Some(ending) => server.call(&mut sim, |cx| ending(cx, stream)),
            None => client.shutdown_write(),
        }
        sim.run_for(5 * SECOND).unwrap();
        assert_eq!((server.seen().closes.len(), server.failures(), client.error()), (1, vec![], None));
    }
}

#[test]
fn the_wait_for_a_readers_end_is_not_held_against_the_peer() {
    let mut served = Served::new(|cx, stream, _| Ok((cx.write_from(stream, io::empty()), cx.close(stream)).1));
    served.sim.inject(Fault::SlowDisk("server"), 100 * SECOND);
    let client = served.client("?\n");
    served.run_for(110 * SECOND);
    assert!(client.has_eof() && !served.closes.take()[0].contains("took nothing"));
}

#[test]
fn an_idle_timeout_that_cuts_a_reply_short_is_a_reset() {
    let options = StreamOptions::new().idle_timeout(SECOND);
    let mut served = Served::with(EventLoop::builder(), options, |cx, stream, _| {
        cx.write(stream, "head");
        crate::answering::reply_from_job(cx, stream, 1)
    });
    served.sim.inject(Fault::SlowDisk("server"), 100 * SECOND);
    let client = served.client("?\n");
    served.run_for(5 * SECOND);
    assert_eq!((client.take_text(), client.error()), ("head".into(), Some(io::ErrorKind::ConnectionReset)));
}

#[test]
fn an_unusable_last_address_neither_cuts_a_connect_short_nor_hides_its_error() {
    // No route leads to the second address, so it fails at once.
    let connect = |port: u16, outage: Duration| {
        let mut sim = with_echo(Faults::none());
        let addresses = vec![(sim.ip("server"), port).into(), "[fd00::1]:7".parse::<std::net::SocketAddr>().unwrap()];
        let outcome = Rc::new(RefCell::new(String::new()));
        let shared = outcome.clone();
        sim.host("client", move |event_loop| {
            let (outcome, addresses) = (shared.clone(), addresses.clone());
            event_loop.spawn(Probe::new(move |cx, event| match event {
                Event::Start => Ok(_ = cx.connect(addresses.clone())),
                Event::Connect(_) => Ok(_ = outcome.replace("connected".into())),
                Event::Close(_, closed) => Ok(_ = outcome.replace(closed.to_string())),
                _ => Ok(()),
            }));
        });
        sim.inject(Fault::Split(&["client"], &["server"]), outage);
        sim.run_for(40 * SECOND).unwrap();
        outcome.take()
    };
    assert_eq!(connect(7, 7 * SECOND), "connected");
    assert!(connect(7, 99 * SECOND).ends_with("no answer within 30s"));
    assert!(connect(8, Duration::ZERO).ends_with("connection refused"));
}

#[test]
fn keepalive_counts_from_the_last_input_and_not_from_an_earlier_outage() {
    let mut served = Served::new(|_, _, _| Ok(()));
    let client = served.client("?\n");
    served.run_for(SECOND);
    served.sim.partition("server", "tester");
    served.run_for(SECOND);
    served.sim.heal("server", "tester");
    served.run_for(48 * SECOND);
    client.write("?\n");
    served.run_for(SECOND);
    served.sim.partition("server", "tester");
    served.run_for(115 * SECOND);
    assert!(served.closes.borrow().is_empty());
    served.run_for(10 * SECOND);
    assert!(served.closes.take()[0].contains("timed out"));
}

#[test]
fn output_that_is_not_acknowledged_puts_the_send_timeout_in_place_of_keepalive() {
    let mut served = Served::new(|cx, stream, _| Ok(_ = cx.send_after(5 * SECOND, reply(stream, "x"))));
    let _client = served.client("?\n");
    served.run_for(SECOND);
    served.sim.partition("server", "tester");
    served.run_for(14 * 60 * SECOND);
    assert!(served.closes.borrow().is_empty());
    served.run_for(2 * 60 * SECOND);
    assert!(served.closes.take()[0].contains("timed out"));
}

#[test]
fn a_changed_flush_timeout_starts_again() {
    for is_closing in [false, true] {
        let mut served = Served::new(move |cx, stream, _| {
            let shorten = move |cx: &mut Cx| cx.configure(stream, |old| old.flush_timeout(10 * SECOND)).unwrap();
            cx.send_after(20 * SECOND, order(shorten));
            if is_closing {
                cx.write(stream, pattern(8 * MIB));
                cx.close(stream);
            } else {
                after(cx, 99 * SECOND, order(|_| ()));
            }
            Ok(())
        });
        let client = served.client("?\n");
        client.pause();
        client.shutdown_write();
        served.run_for(29 * SECOND);
        assert!(served.closes.borrow().is_empty());
        served.run_for(3 * SECOND);
        assert_eq!(served.closes.take().len(), 1);
    }
}

#[test]
fn a_changed_handshake_timeout_starts_again() {
    let mut sim = Sim::new(1);
    let options = ListenOptions::new().layer(|| WebSocket::server(Options::new()));
    let server = Server::with(&mut sim, EventLoop::builder(), options, |_: &mut Cx, _: &Event| Ok(()));
    let (_client, stream) = server.accept(&mut sim);
    sim.run_for(20 * SECOND).unwrap();
    server.call(&mut sim, |cx| cx.configure(stream, |old| old.handshake_timeout(15 * SECOND))).unwrap();
    sim.run_for(14 * SECOND).unwrap();
    assert_eq!(server.failures(), []);
    sim.run_for(2 * SECOND).unwrap();
    assert_eq!(server.failures(), [ErrorKind::HandshakeTimeout]);
}

#[test]
fn a_timeout_counts_from_the_last_output_that_the_peer_took_though_no_event_tells_of_that() {
    let idle = StreamOptions::new().idle_timeout(30 * SECOND);
    // The OS takes all of the shorter reply, and the peer's buffer does not.
    let cases =
        [(ErrorKind::FlushTimeout, 8 * MIB), (ErrorKind::IdleTimeout, 8 * MIB), (ErrorKind::IdleTimeout, 24 * KIB)];
    for (kind, len) in cases {
        for last_read in [0, 1, 10, 25] {
            let mut sim = narrow_sim();
            let options = if kind == ErrorKind::IdleTimeout { idle.clone() } else { StreamOptions::new() };
            let server = Server::new(&mut sim, options, |_: &mut Cx, _: &Event| Ok(()));
            let (client, stream) = server.accept(&mut sim);
            client.pause();
            server.call(&mut sim, |cx| {
                cx.write(stream, pattern(len));
                if kind == ErrorKind::FlushTimeout {
                    cx.close(stream);
                }
            });
            sim.run_for(last_read * SECOND).unwrap();
            client.resume();
            client.pause();
            sim.run_for(29 * SECOND).unwrap();
            assert_eq!(server.failures(), [], "{len} bytes, read after {last_read} s");
            sim.run_for(6 * SECOND).unwrap();
            assert_eq!(server.failures(), [kind], "{len} bytes, read after {last_read} s");
        }
    }
}
