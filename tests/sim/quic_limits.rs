//! What QUIC's peers can make a loop hold.

use crate::prelude::*;
use crate::quic_rig::*;

const REFUSED: Option<ErrorKind> = Some(ErrorKind::Io(io::ErrorKind::ConnectionRefused));

#[test]
fn connections_over_a_limit_are_refused_until_one_has_closed() {
    for options in
        [QuicOptions::new().limit(ConnectionLimit::new(2)), QuicOptions::new().limit_per_address(AddressLimit::new(2))]
    {
        let mut sim = Sim::new(1);
        let server = Host::server(&mut sim, options);
        let client = Host::client(&mut sim);
        let connect = |sim: &mut Sim| (client.connect(sim, "server:443"), sim.run_for(SECOND).unwrap()).0;
        let [first, second, third] = [(); 3].map(|()| connect(&mut sim));
        assert_eq!(client.error(third), REFUSED);
        client.run(&mut sim, |cx| cx.close(first));
        sim.run_for(SECOND).unwrap();
        let fourth = connect(&mut sim);
        assert_eq!((client.all("connect"), server.all("connect").len()), (vec![first, second, fourth], 3));
    }
}

#[test]
fn streams_over_the_peers_limit_wait_in_order() {
    let mut sim = Sim::new(1);
    let server = Host::server(&mut sim, QuicOptions::new().stream_limit(2));
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    let streams: Vec<_> = (0..20).map(|number| client.send(&mut sim, connection, [number])).collect();
    sim.run_for(SECOND).unwrap();
    assert_eq!(server.all("accept").len(), 2);
    client.run(&mut sim, |cx| (cx.abort(streams[5]), streams.iter().for_each(|&stream| cx.close(stream))));
    sim.run_for(5 * SECOND).unwrap();
    let received: Vec<_> = server.all("accept").into_iter().flat_map(|stream| server.input(stream)).collect();
    assert_eq!(received, Vec::from_iter((0..20).filter(|&number| number != 5)));
    assert_eq!(client.all("close").len(), 20);
}

#[test]
fn only_so_many_streams_wait_for_the_peers_limit() {
    let mut sim = Sim::new(1);
    let _server = Host::server(&mut sim, QuicOptions::new().stream_limit(2));
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    sim.run_for(SECOND).unwrap();
    let refusal =
        client.run(&mut sim, |cx| (0..).find_map(|count| Some((count, cx.open_quic_stream(connection).err()?.kind()))));
    assert_eq!(refusal, Some((2 + 65_536, ErrorKind::Overflow)));
}

#[test]
fn junk_costs_nothing_and_forged_handshakes_cannot_keep_a_client_out() {
    let mut sim = Sim::new(1);
    let budget = MemoryBudget::new(100 * MIB);
    let server = Host::new(&mut sim, "server", EventLoop::builder().memory_budget(budget.clone()));
    server.listen(&mut sim, QuicOptions::new().handshake_limit(8));
    let client = Host::client(&mut sim);
    let forger = sim.bind_udp(1);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut junk = vec![0; random.usize(..1400)];
        random.fill(&mut junk);
        // Half of it has the header of a first packet.
        let header = b"\xc3\0\0\0\x01\x08";
        if junk.len() > 1200 || random.bool() && junk.len() > header.len() {
            junk[..header.len()].copy_from_slice(header);
        }
        forger.send_to("server:443", junk);
        sim.run_for(MS).unwrap();
    }
    assert_eq!(budget.used(), 0);
    let answered: usize = forger.take().iter().map(|(_, packet)| packet.len()).sum();
    assert!(answered < 20_000, "{answered}");

    // Real first packets, from an address that never answers.
    for _ in 0..30 {
        client.run(&mut sim, |cx| {
            cx.connect_quic("tester:1", client_tls(), &QuicOptions::new().handshake_timeout(SECOND / 2))
        });
    }
    sim.run_for(100 * MS).unwrap();
    for (_, packet) in forger.take() {
        forger.send_to("server:443", packet);
    }
    sim.run_for(SECOND).unwrap();
    assert_eq!(budget.used(), 2 * 48 * KIB, "a quarter of the limit");
    let real = client.connect(&mut sim, "server:443");
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.all("connect"), [real]);
    sim.run_for(10 * SECOND).unwrap();
    assert_eq!((budget.used(), server.all("connect").len()), (0, 1));
}

#[test]
fn a_crowd_beyond_the_limit_on_handshakes_gets_in_by_trying_again() {
    let mut sim = Sim::new(1);
    let server = Host::server(&mut sim, QuicOptions::new().handshake_limit(4));
    let client = Host::client(&mut sim);
    (0..10).for_each(|_| _ = client.connect(&mut sim, "server:443"));
    sim.run_for(15 * MS).unwrap();
    assert!((1..10).contains(&server.all("connect").len()));
    sim.run_for(9 * SECOND).unwrap();
    assert_eq!(client.all("connect").len(), 10);
}

#[test]
fn a_closed_listeners_port_can_be_listened_on_again_and_is_freed_once_its_connections_have_ended() {
    let mut sim = Sim::new(1);
    let server = Host::new(&mut sim, "server", EventLoop::builder());
    let listener = server.listen(&mut sim, QuicOptions::new());
    server.run(&mut sim, |cx| cx.close_listener(listener));
    let listener = server.listen(&mut sim, QuicOptions::new());

    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");

    sim.run_for(5 * SECOND).unwrap();
    server.run(&mut sim, |cx| cx.close_listener(listener));
    let again = server.listen(&mut sim, QuicOptions::new());
    let newcomer = client.connect(&mut sim, "server:443");
    sim.run_for(SECOND).unwrap();
    assert_eq!(server.all("connect").len(), 2);
    server.run(&mut sim, |cx| cx.close_listener(again));
    client.run(&mut sim, |cx| cx.close(newcomer));
    client.send(&mut sim, connection, "still here");
    client.run(&mut sim, |cx| cx.close(connection));
    sim.run_for(SECOND).unwrap();
    assert_eq!((server.input(server.all("accept")[0]), sim.descriptors("server")), (b"still here".into(), 0));
}

#[test]
fn a_client_that_does_not_read_slows_its_own_stream_and_no_other() {
    let mut sim = Sim::new(1);
    let small = QuicOptions::new().window(256 * KIB);
    let server = Host::server(&mut sim, small.clone());
    server.seen.borrow_mut().echoes = true;
    let client = Host::client(&mut sim);
    let connection = client.run(&mut sim, |cx| cx.connect_quic("server:443", client_tls(), &small));
    let stuck = client.send(&mut sim, connection, pattern(2 * MIB));
    client.run(&mut sim, |cx| cx.pause(stuck));
    sim.run_for(5 * SECOND).unwrap();
    assert!(server.input(server.all("accept")[0]).len() < 256 * KIB);
    let buffered = sim.with("server", |event_loop| event_loop.stats().bytes_buffered).unwrap();
    assert!((100 * KIB..400 * KIB).contains(&buffered), "{buffered}");

    let other = client.send(&mut sim, connection, "hello");
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.input(other), b"hello");
    client.run(&mut sim, |cx| cx.resume(stuck));
    sim.run_for(5 * SECOND).unwrap();
    assert!(client.input(stuck) == pattern(2 * MIB));
}

#[test]
fn unread_input_counts_in_the_budget_and_its_connection_is_closed_for_it() {
    let mut sim = Sim::new(1);
    let budget = MemoryBudget::new(2 * MIB);
    let server = Host::new(&mut sim, "server", EventLoop::builder().memory_budget(budget.clone()));
    server.listen(&mut sim, QuicOptions::new());
    server.seen.borrow_mut().pauses = true;
    let client = Host::client(&mut sim);
    let polite = client.connect(&mut sim, "server:443");
    let mut peak = 0;
    for _ in 0..6 {
        let connection = client.connect(&mut sim, "server:443");
        client.send(&mut sim, connection, pattern(MIB));
        for _ in 0..100 {
            sim.run_for(20 * MS).unwrap();
            peak = peak.max(budget.used());
        }
    }
    assert!((3 * MIB / 2..3 * MIB).contains(&peak), "{peak}");
    let evicted = server.all("close").into_iter().filter(|&end| server.error(end) == Some(ErrorKind::MemoryLimit));
    assert!(evicted.count() >= 4);
    assert!(!client.has_closed(polite) && budget.used() < 2 * MIB);
}

#[test]
fn streams_beyond_the_limit_do_not_use_up_the_window() {
    let mut sim = Sim::new(1);
    let server = Host::server(&mut sim, QuicOptions::new().window(64 * KIB));
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    let lasting: Vec<_> = (0..100).map(|_| client.send(&mut sim, connection, "a")).collect();
    for _ in 0..5 {
        client.send(&mut sim, connection, pattern(32 * KIB));
    }
    sim.run_for(SECOND).unwrap();
    client.run(&mut sim, |cx| cx.write(lasting[0], "b"));
    sim.run_for(SECOND).unwrap();
    assert_eq!(server.input(server.all("accept")[0]), b"ab");
}

#[test]
fn a_connection_whose_input_is_all_read_holds_none() {
    let mut sim = Sim::new(1);
    let budget = MemoryBudget::new(100 * MIB);
    let server = Host::new(&mut sim, "server", EventLoop::builder().memory_budget(budget.clone()));
    server.listen(&mut sim, QuicOptions::new());
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    client.send(&mut sim, connection, "it stays open");
    sim.run_for(SECOND).unwrap();
    let before = budget.used();
    for _ in 0..100 {
        client.run(&mut sim, |cx| (0..50).for_each(|_| cx.write(connection, [0; 20])));
        sim.run_for(16 * MS).unwrap();
    }
    assert!(server.seen.borrow().datagrams.len() > 4000);
    assert_eq!(budget.used(), before);

    // Nor do the datagrams count that were dropped while it was paused.
    let accepted = server.all("connect")[0];
    server.run(&mut sim, |cx| cx.pause(accepted));
    for _ in 0..100 {
        client.run(&mut sim, |cx| (0..10).for_each(|_| cx.write(connection, [0; 1000])));
        sim.run_for(16 * MS).unwrap();
    }
    assert!(budget.used() > before + 200 * KIB);
    server.run(&mut sim, |cx| cx.resume(accepted));
    sim.run_for(SECOND).unwrap();
    assert_eq!(budget.used(), before);
}

#[test]
fn input_that_waits_for_a_lost_packet_counts_in_the_budget() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none());
    let budget = MemoryBudget::new(100 * MIB);
    let server = Host::new(&mut sim, "server", EventLoop::builder().memory_budget(budget.clone()));
    server.listen(&mut sim, QuicOptions::new());
    let client = Host::client(&mut sim);
    let relay = sim.bind_udp(1);
    let mut clients_address = None;
    let mut relay_for_a_while = |sim: &mut Sim| {
        for _ in 0..1000 {
            sim.run_for(MS).unwrap();
            for (from, packet) in relay.take() {
                match *clients_address.get_or_insert(from) {
                    client if client == from => relay.send_to("server:443", packet),
                    client => relay.send_to(client, packet),
                }
            }
        }
    };
    let connection = client.connect(&mut sim, "tester:1");
    let stream = client.send(&mut sim, connection, "a");
    relay_for_a_while(&mut sim);
    let before = budget.used();

    client.run(&mut sim, |cx| cx.write(stream, pattern(8 * KIB)));
    sim.run_for(10 * MS).unwrap();
    let mut packets = relay.take();
    packets.remove(1);
    for (_, packet) in packets {
        relay.send_to("server:443", packet);
    }
    sim.run_for(10 * MS).unwrap();
    assert!(server.input(server.all("accept")[0]).len() < 2 * KIB);
    assert!(budget.used() > before + 4 * KIB, "{}", budget.used());

    relay_for_a_while(&mut sim);
    assert_eq!((server.input(server.all("accept")[0]).len(), budget.used()), (1 + 8 * KIB, before));
}

#[test]
fn a_download_with_a_backlog_goes_on_when_the_budget_fills() {
    let mut sim = Sim::new(1);
    let server = Host::new(&mut sim, "server", EventLoop::builder().memory_budget(MemoryBudget::new(8 * MIB)));
    server.listen(&mut sim, QuicOptions::new());
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    client.send(&mut sim, connection, "?");
    sim.run_for(SECOND).unwrap();
    sim.set_faults(Faults::none().bandwidth(200_000));
    let stream = server.all("accept")[0];
    server.run(&mut sim, |cx| cx.write(stream, pattern(7 * MIB)));
    sim.run_for(100 * MS).unwrap();
    let _charge = server.run(&mut sim, |cx| cx.charge_memory(2 * MIB - 300 * KIB));
    sim.run_for(4 * SECOND).unwrap();
    assert!(!server.has_closed(stream), "{}", server.seen.borrow().ends[&stream]);
}

#[test]
fn downloads_are_slowed_near_the_budgets_limit_and_not_closed() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().bandwidth(2_000_000));
    let budget = MemoryBudget::new(MIB);
    let options = QuicOptions::new().window(2 * MIB);
    sim.host_with("server", EventLoop::builder().memory_budget(budget), move |event_loop| {
        let options = options.clone();
        event_loop.spawn(Probe::new(move |cx, event| match event {
            Event::Start => Ok(_ = cx.listen_quic("0.0.0.0:443", server_tls(), &options)?),
            &Event::Read(stream, _) | &Event::Write(stream) => Ok(cx.write(stream, pattern(8 * KIB))),
            _ => Ok(()),
        }));
    });
    let client = Host::client(&mut sim);
    let connections = [(); 12].map(|()| client.connect(&mut sim, "server:443"));
    sim.run_for(SECOND).unwrap();
    let streams = connections.map(|connection| client.send(&mut sim, connection, "?"));
    sim.run_for(3 * SECOND).unwrap();
    assert!(streams.iter().all(|&stream| !client.has_closed(stream) && !client.input(stream).is_empty()));
}
