//! Limits on what one client may do: its rates, and its connections.

use crate::prelude::*;
use crate::server::Server;
use maypole::framing::Lines;

fn in_lines(cx: &mut Cx, event: &Event) -> Result {
    if let Event::Accept(stream, _) = *event {
        cx.set_framing(stream, Lines::new(100));
    }
    Ok(())
}

#[test]
fn bytes_come_at_their_rate_after_the_burst_and_none_is_lost() -> Result<(), Failure> {
    explore(0..5, |sim| {
        let server = Server::new(sim, StreamOptions::new().read_rate(10_000, 5000), echo);
        let (client, _) = server.accept(sim);
        // Silence earns no more than the burst.
        sim.run_for(60 * SECOND)?;
        client.write(pattern(100_000));
        client.shutdown_write();
        for second in 1..9 {
            sim.run_for(SECOND)?;
            let most = 5000 + second * 10_000;
            assert!((most - 300..=most).contains(&server.bytes_read()), "{} after {second} s", server.bytes_read());
        }
        sim.run_for(2 * SECOND)?;
        assert!(client.has_eof() && client.take() == pattern(100_000));
        Ok(assert!(server.seen().reads.len() < 600))
    })
}

#[test]
fn frames_come_at_their_rate_until_it_is_lifted_and_slow_no_other_stream() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new().frame_rate(10, 3), in_lines);
    let [(flooder, stream), (other, _)] = [(); 2].map(|()| server.accept(&mut sim));
    flooder.write("line\n".repeat(1000));
    sim.run_for(2050 * MS).unwrap();
    assert_eq!(server.seen().reads.len(), 23);
    other.write("a\nb\nc\n");
    sim.run_until_quiet().unwrap();
    assert_eq!(server.seen().reads.len(), 26);
    server.call(&mut sim, |cx| cx.configure(stream, |options| options.frame_rate(u64::MAX, 0))).unwrap();
    sim.run_until_quiet().unwrap();
    assert_eq!(server.seen().reads.len(), 1003);
}

#[test]
fn a_flood_that_ends_in_a_reset_is_not_read_to_its_end() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new().frame_rate(10, 1), in_lines);
    let (flooder, _) = server.accept(&mut sim);
    flooder.write("line\n".repeat(1000));
    sim.run_for(SECOND).unwrap();
    flooder.abort();
    sim.run_for(3 * SECOND).unwrap();
    assert_eq!(server.failures(), [ErrorKind::Io(io::ErrorKind::ConnectionReset)]);
}

#[test]
fn extreme_rates_neither_overflow_nor_spin() {
    for (per_second, burst, expected) in
        [(0, 0, 3), (u64::MAX - 1, u64::MAX, 1000), (1, u64::MAX, 1000), (u64::MAX - 1, 1, 1000)]
    {
        let mut sim = Sim::new(1);
        let server = Server::new(
            &mut sim,
            StreamOptions::new().read_rate(per_second, burst).frame_rate(per_second, burst),
            ignore,
        );
        let (client, _) = server.accept(&mut sim);
        client.write([0; 1000]);
        sim.run_for(2500 * MS).unwrap();
        assert_eq!(server.bytes_read(), expected);
    }
}

#[test]
fn an_address_at_its_limit_is_turned_away_and_others_are_not() {
    let mut sim = Sim::new(1);
    let options = ListenOptions::new().limit_per_address(AddressLimit::new(2)).limit(ConnectionLimit::new(3));
    let server = Server::with(&mut sim, EventLoop::builder(), options, echo);
    let [(first, _), _second] = [(); 2].map(|()| server.accept(&mut sim));
    let refused = [(); 5].map(|()| sim.connect("server:7"));
    sim.run_until_quiet().unwrap();
    assert!(refused.iter().all(Peer::has_eof) && server.seen().accepted.len() == 2);
    add_probe(&mut sim, "stranger", |cx, event| {
        matches!(event, Event::Start).then(|| cx.connect("server:7").to_string())
    });
    sim.run_until_quiet().unwrap();
    assert_eq!(server.seen().accepted.len(), 3);
    drop(first);
    sim.run_until_quiet().unwrap();
    let _next = server.accept(&mut sim);
}

#[test]
fn a_frame_that_its_rate_has_held_back_counts_as_activity() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new().frame_rate(1, 1).idle_timeout(60 * SECOND), in_lines);
    let (client, _) = server.accept(&mut sim);
    client.write("line\n".repeat(60));
    sim.run_for(110 * SECOND).unwrap();
    assert_eq!((server.seen().reads.len(), server.failures()), (60, vec![]));
    sim.run_for(20 * SECOND).unwrap();
    assert_eq!(server.failures(), [ErrorKind::IdleTimeout]);
}

#[test]
fn input_that_comes_with_a_handshake_does_not_escape_the_rate() {
    let mut sim = Sim::new(1);
    let options = ListenOptions::new().stream(StreamOptions::new().read_rate(1000, 1000));
    let server =
        Server::with(&mut sim, EventLoop::builder(), options.layer(maypole_handlers::ProxyProtocol::new), ignore);
    let client = sim.connect("server:7");
    client.write([&b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n"[..], &pattern(60_000)].concat());
    sim.run_for(SECOND).unwrap();
    assert!((1..=4 * KIB).contains(&server.bytes_read()), "{}", server.bytes_read());
}

#[test]
fn large_frames_finish_in_turn_though_their_rate_pauses_them() {
    let mut sim = Sim::new(1);
    let framing = || maypole::framing::LengthPrefix::new(MIB);
    let builder = EventLoop::builder().memory_budget(MemoryBudget::new(4 * MIB));
    let options = ListenOptions::new().stream(StreamOptions::new().read_rate(1_000_000, 16_384));
    let server = Server::with(&mut sim, builder, options, move |cx: &mut Cx, event: &Event| match *event {
        Event::Accept(stream, _) => Ok(cx.set_framing(stream, framing())),
        _ => Ok(()),
    });
    let clients = [(); 30].map(|()| sim.connect("server:7"));
    clients.iter().for_each(|client| client.write(framing().encode(vec![7; 500 * KIB]).unwrap()));
    sim.run_for(60 * SECOND).unwrap();
    assert_eq!((server.failures(), server.seen().reads.len()), (vec![], 30));
}

#[test]
fn uploads_for_which_the_program_holds_much_do_not_take_every_turn_to_read() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().buffers(MIB..=MIB));
    let reads = Rc::new(RefCell::new(Vec::new()));
    let log = reads.clone();
    let builder = EventLoop::builder().memory_budget(MemoryBudget::new(4 * MIB));
    let server =
        Server::with(&mut sim, builder, ListenOptions::new(), move |cx: &mut Cx, event: &Event| match *event {
            Event::Accept(stream, _) => Ok(cx.pause(stream)),
            Event::Read(stream, _) => Ok(log.borrow_mut().push(stream)),
            _ => Ok(()),
        });
    let clients = [(200, MIB), (200, MIB), (100, KIB)].map(|(held, sent)| {
        let (client, stream) = server.accept(&mut sim);
        server.call(&mut sim, |cx| cx.set_buffered(stream, held * KIB));
        client.write(pattern(sent));
        (client, stream)
    });
    let _charge = server.call(&mut sim, |cx| cx.charge_memory(3400 * KIB));
    sim.run_for(SECOND).unwrap();
    server.call(&mut sim, |cx| clients.iter().for_each(|(_, stream)| cx.resume(*stream)));
    sim.run_for(SECOND).unwrap();
    let place = reads.borrow().iter().position(|&stream| stream == clients[2].1);
    assert!(place.is_some_and(|place| place < 20), "{place:?}");
}
