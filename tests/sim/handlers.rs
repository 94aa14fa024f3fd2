//! What the ready-made handlers do over time.

use crate::prelude::*;
use maypole_apps::chat::Web;
use maypole_handlers::websocket::{Options, WebSocket};
use maypole_handlers::{Broadcast, Proxy, Reconnect};

/// A client of `server:7`, and what it hears.
fn reconnecting(sim: &mut Sim, change: fn(Reconnect) -> Reconnect) -> Rc<RefCell<Vec<(Instant, String)>>> {
    let log = Rc::new(RefCell::new(Vec::new()));
    let shared = log.clone();
    sim.host("client", move |event_loop| {
        let log = shared.clone();
        event_loop.spawn(Probe::new(move |cx, event| {
            match event {
                Event::Start => _ = cx.spawn(change(Reconnect::new("server:7", cx.id()))),
                Event::ChildStop(_, Err(error)) => log.borrow_mut().push((cx.now(), error.to_string())),
                Event::Adopt(_) | Event::Close(..) => log.borrow_mut().push((cx.now(), event.name())),
                _ => echo(cx, event)?,
            }
            Ok(())
        }));
    });
    log
}

/// A server that hangs up on each client after the time that `stay` gives for its number.
fn add_rude_server(sim: &mut Sim, stay: fn(usize) -> Duration) {
    sim.host("server", move |event_loop| {
        let mut clients = 0;
        event_loop.spawn(Probe::new(move |cx, event| {
            match *event {
                Event::Start => _ = cx.listen("0.0.0.0:7")?,
                Event::Accept(stream, _) => {
                    cx.send_after(stay(clients), order(move |cx| cx.close(stream)));
                    clients += 1;
                }
                _ => {}
            }
            Ok(())
        }));
    });
}

#[test]
fn reconnecting_backs_off_with_jitter_and_starts_afresh_after_a_lasting_connection() -> Result<(), Failure> {
    let first_delays = std::sync::Mutex::new(BTreeSet::new());
    explore(0..20, |sim| {
        add_rude_server(sim, |client| if client == 5 { 11 * SECOND } else { MS });
        let log = reconnecting(sim, |reconnect| reconnect.backoff(SECOND, 8 * SECOND));
        sim.run_until(99 * SECOND, |_| log.borrow().len() >= 15)?;
        for (pair, longest) in log.borrow()[1..].chunks(2).zip([1, 2, 4, 8, 8, 1, 2]) {
            let delay = pair[1].0 - pair[0].0;
            assert_eq!([&*pair[0].1, &*pair[1].1], ["close", "adopt"]);
            assert!((longest * SECOND / 2..longest * SECOND + 20 * MS).contains(&delay), "{delay:?} of {longest} s");
        }
        first_delays.lock().unwrap().insert(log.borrow()[2].0 - log.borrow()[1].0);
        Ok(())
    })?;
    Ok(assert!(first_delays.lock().unwrap().len() > 10, "{first_delays:?}"))
}

#[test]
fn reconnecting_waits_for_a_late_server_and_ends_with_the_loop() {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| {
        let listen = |cx: &mut Cx| _ = cx.listen("0.0.0.0:7").unwrap();
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| cx.send_after(600 * SECOND, order(listen))).unwrap();
    });
    let log = reconnecting(&mut sim, |reconnect| reconnect);
    sim.run_until(631 * SECOND, |_| !log.borrow().is_empty()).unwrap();
    assert!(sim.elapsed() >= 600 * SECOND && log.borrow()[0].1 == "adopt");
    crate::watched::shut_down(&mut sim, "client").unwrap();
    assert_eq!(log.borrow().len(), 2);
}

#[test]
fn reconnecting_gives_up_at_its_limit_with_the_last_failure() {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| _ = event_loop.spawn(Probe::new(ignore)));
    let log = reconnecting(&mut sim, |reconnect| reconnect.limit(2));
    sim.run_for(60 * SECOND).unwrap();
    let [(_, failure)] = &log.borrow()[..] else { panic!("{log:?}") };
    assert!(failure.contains("gave up at attempt 3: cannot connect to server:7: "), "{failure}");
}

#[test]
fn reconnecting_outlasts_the_restarts_of_an_owner_that_is_not_its_parent() {
    let (mut sim, (adopted, adoptions)) = (with_echo(Faults::none()), std::sync::mpsc::channel());
    sim.host("client", move |event_loop| {
        let (adopted, slowly) = (adopted.clone(), Restart::new().backoff(SECOND, SECOND).limit(u32::MAX));
        let owner = event_loop.supervise(&slowly, move || {
            let adopted = adopted.clone();
            Probe::new(move |_, event| match event {
                Event::Adopt(_) => Ok(adopted.send(())?),
                Event::Close(..) => Err("on purpose".into()),
                _ => Ok(()),
            })
        });
        event_loop.spawn(Reconnect::new("server:7", owner.id()));
    });
    for _ in 0..3 {
        sim.run_until(40 * SECOND, |_| adoptions.try_recv().is_ok()).unwrap();
        sim.reset_connections("client");
    }
}

#[test]
fn the_delivery_timeout_ends_a_peer_that_makes_no_room_but_not_one_that_does() {
    let mut sim = Sim::new(1);
    let log = add_probe(&mut sim, "server", |cx, event| match event {
        Event::Start => cx.listen("0.0.0.0:7").err().map(|error| error.to_string()),
        &Event::Accept(stream, _) => {
            cx.configure(stream, |options| options.delivery_timeout(2 * SECOND)).unwrap();
            cx.write(stream, vec![0; 20 * MIB]);
            None
        }
        Event::Close(_, closed) => Some(closed.to_string()),
        _ => None,
    });
    let client = sim.connect("server:7");
    for _ in 0..3 {
        client.pause();
        sim.run_for(1500 * MS).unwrap();
        client.resume();
    }
    client.pause();
    assert!(log.borrow().is_empty(), "{log:?}");
    sim.run_for(2100 * MS).unwrap();
    assert!(log.borrow()[0].contains("timed out"), "{log:?}");
}

#[test]
fn a_client_that_keeps_writing_finds_a_vanished_server_by_its_delivery_timeout() {
    let mut sim = with_echo(Faults::none());
    let log = add_probe(&mut sim, "client", |cx, event| match event {
        Event::Start => {
            let options = ConnectOptions::new().stream(StreamOptions::new().delivery_timeout(3 * SECOND));
            let stream = cx.connect_with("server:7", &options);
            cx.send_every(SECOND, move || order(move |cx| cx.write(stream, "tick")));
            None
        }
        Event::Close(_, closed) => Some(closed.to_string()),
        _ => None,
    });
    sim.run_for(10 * SECOND + 500 * MS).unwrap();
    sim.crash("server");
    sim.run_until(4 * SECOND, |_| !log.borrow().is_empty()).unwrap();
    assert!(sim.elapsed() >= 14 * SECOND && log.borrow()[0].contains("timed out"), "{log:?}");
}

#[test]
fn a_handshake_that_never_ends_is_a_failed_attempt_and_opens_nothing_upstream() {
    let mut sim = Sim::new(1);
    let upstream = sim.listen(9);
    sim.host("server", |event_loop| {
        // Each side waits for the other to ask.
        let options = ListenOptions::new().stream(StreamOptions::new().handshake_timeout(Duration::MAX));
        let options = options.layer(|| WebSocket::server(Options::new()));
        let proxy = event_loop.spawn(Proxy::new("tester:9"));
        event_loop.with(&proxy, |_, cx| cx.listen_with("0.0.0.0:7", &options)).unwrap().unwrap();
    });
    let log = reconnecting(&mut sim, |reconnect| {
        reconnect.limit(2).options(ConnectOptions::new().layer(|| WebSocket::server(Options::new())))
    });
    sim.run_for(600 * SECOND).unwrap();
    let [(_, failure)] = &log.borrow()[..] else { panic!("{log:?}") };
    assert!(failure.contains("attempt 3: WebSocket: the handshake did not finish") && upstream.accept().is_none());
}

#[test]
fn a_broadcast_waits_a_second_for_a_stuck_member_and_then_drops_it_alone() {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| {
        let mut group = Broadcast::new();
        event_loop.spawn(Probe::new(move |cx, event| {
            match event {
                Event::Start => _ = cx.listen("0.0.0.0:7")?,
                Event::Accept(stream, _) => _ = group.join(cx, *stream),
                Event::Read(stream, data) => group.send_except(cx, *stream, data),
                _ => {}
            }
            Ok(())
        }));
    });
    let [speaker, healthy, stuck] = [(); 3].map(|()| sim.connect("server:7"));
    stuck.pause();
    sim.run_until_quiet().unwrap();
    speaker.write(pattern(8 * MIB));
    sim.run_for(900 * MS).unwrap();
    let early = healthy.take();
    assert!((256 * KIB..MIB).contains(&early.len()) && stuck.error().is_none(), "{}", early.len());
    sim.run_for(SECOND).unwrap();
    assert!([early, healthy.take()].concat() == pattern(8 * MIB));
    stuck.resume();
    sim.run_until_quiet().unwrap();
    assert_eq!((stuck.error(), speaker.take().len()), (Some(io::ErrorKind::ConnectionReset), 0));
}

#[test]
fn a_proxy_passes_on_the_last_words_of_a_failed_upstream_but_not_for_ever() {
    for reads_again in [true, false] {
        let mut sim = Sim::new(1);
        sim.set_faults(Faults::none().buffers(8 * KIB..=8 * KIB));
        let upstream = sim.listen(7);
        sim.host("proxy", |event_loop| {
            let proxy = event_loop.spawn(Proxy::new("tester:7"));
            event_loop.with(&proxy, |_, cx| cx.listen("0.0.0.0:8")).unwrap().unwrap();
        });
        let client = sim.connect("proxy:8");
        client.pause();
        sim.run_until_quiet().unwrap();
        let server = upstream.accept().unwrap();
        server.write(pattern(32 * KIB));
        sim.run_until_quiet().unwrap();
        server.abort();
        sim.run_for(if reads_again { 20 * SECOND } else { 30 * SECOND + 100 * MS }).unwrap();
        assert_eq!(sim.descriptors("proxy"), 1 + usize::from(reads_again));
        client.resume();
        sim.run_for(SECOND).unwrap();
        assert_eq!(
            (client.take().len() == 32 * KIB, client.error()),
            (reads_again, Some(io::ErrorKind::ConnectionReset))
        );
    }
}

fn with_web() -> Sim {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| {
        let nobody = event_loop.spawn(Probe::new(ignore)).id();
        let web = event_loop.spawn(Web::new(nobody));
        event_loop.with(&web, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
    });
    sim
}

#[test]
fn a_web_member_that_answers_no_ping_is_dropped_within_40_s() {
    let mut sim = with_web();
    let silent = sim.connect("server:80");
    let key = "Sec-WebSocket-Version: 13\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    silent.write(format!("GET /chat HTTP/1.1\nHost: server\nConnection: upgrade\nUpgrade: websocket\n{key}\n\n"));
    sim.host("client", |event_loop| {
        let options = ConnectOptions::new().layer(|| WebSocket::client("server", "/chat", Options::new()));
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| cx.connect_with("server:80", &options)).unwrap();
    });
    sim.run_until(41 * SECOND, |_| silent.error().is_some()).unwrap();
    assert!(sim.elapsed() >= 40 * SECOND);
    sim.run_for(600 * SECOND).unwrap();
    assert_eq!(sim.descriptors("client"), 1);
}

#[test]
fn a_web_request_that_trickles_in_is_cut_off() {
    let mut sim = with_web();
    let client = sim.connect("server:80");
    while !client.has_eof() && sim.elapsed() < 99 * SECOND {
        client.write("G");
        sim.run_for(SECOND).unwrap();
    }
    assert!(client.take_text().starts_with("HTTP/1.1 408 ") && sim.elapsed() == 31 * SECOND);
}
