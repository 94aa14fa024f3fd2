//! The memory budget.

use crate::answering::Served;
use crate::prelude::*;
use crate::server::{Server, narrow_sim};
use maypole::framing::LengthPrefix;
use maypole_handlers::websocket::{Options, WebSocket};

const LIMIT: usize = 4 * MIB;
/// With the reserve, and what one step can add before the loop looks.
const MOST: usize = LIMIT + 2 * MIB + 256 * KIB;

fn serve(sim: &mut Sim, options: ListenOptions, react: impl React + Clone) -> (Server, MemoryBudget) {
    let budget = MemoryBudget::new(LIMIT);
    (Server::with(sim, EventLoop::builder().memory_budget(budget.clone()), options, react), budget)
}

/// Returns the most that was in use.
fn run_watching(sim: &mut Sim, budget: &MemoryBudget, time: Duration) -> usize {
    let end = sim.elapsed() + time;
    let mut most = 0;
    let _ = sim.run_until(time, |sim| {
        most = most.max(budget.used());
        sim.elapsed() >= end
    });
    most
}

fn crowd(sim: &mut Sim, size: usize, prepare: impl Fn(&Peer)) -> Vec<Peer> {
    (0..size).map(|_| sim.connect("server:7")).inspect(prepare).collect()
}

fn answer_frames(cx: &mut Cx, event: &Event) -> Result {
    match *event {
        Event::Accept(stream, _) => cx.set_framing(stream, LengthPrefix::new(16 * MIB)),
        Event::Read(stream, _) => cx.write(stream, "ok"),
        _ => {}
    }
    Ok(())
}

/// Other bytes each time, since equal ones can be stored once.
fn noise(len: usize) -> Vec<u8> {
    thread_local!(static NEXT: Cell<u8> = const { Cell::new(0) });
    vec![NEXT.replace(NEXT.get().wrapping_add(1)); len]
}

fn frame(len: usize) -> Vec<u8> {
    LengthPrefix::new(16 * MIB).encode(vec![7; len]).unwrap()
}

#[test]
fn clients_that_never_read_are_paused_and_then_closed_while_good_ones_are_served() {
    let mut sim = narrow_sim();
    let (server, budget) = serve(&mut sim, ListenOptions::new(), echo);
    let (early, _) = server.accept(&mut sim);
    let deaf = crowd(&mut sim, 600, |client| {
        client.pause();
        client.write(noise(200 * KIB));
    });
    let most = run_watching(&mut sim, &budget, 5 * SECOND);
    assert!((LIMIT..MOST).contains(&most) && budget.used() < LIMIT, "{most}, and now {budget:?}");
    for good in [early, sim.connect("server:7")] {
        good.write(pattern(MIB));
        sim.run_for(5 * SECOND).unwrap();
        assert!(good.take() == pattern(MIB));
    }
    let failures = server.failures();
    assert!((1..deaf.len()).contains(&failures.len()) && failures.iter().all(|&kind| kind == ErrorKind::MemoryLimit));
    let reason = server.seen().closes[0].2.clone();
    assert!(reason.contains("memory limit of 4194304 bytes") && reason.contains("no progress"), "{reason}");

    drop(deaf);
    sim.run_for(5 * SECOND).unwrap();
    assert_eq!(budget.used(), 0);
}

#[test]
fn near_the_limit_nobody_is_closed() {
    let mut sim = narrow_sim();
    let (server, budget) = serve(&mut sim, ListenOptions::new(), echo);
    let slow = crowd(&mut sim, 60, |client| {
        client.pause();
        client.write(pattern(200 * KIB));
    });
    let most = run_watching(&mut sim, &budget, 60 * SECOND);
    assert!((LIMIT * 3 / 4..LIMIT).contains(&most), "{most}");
    slow.iter().for_each(Peer::resume);
    sim.run_until_quiet().unwrap();
    assert!(server.failures().is_empty() && slow.iter().all(|client| client.take() == pattern(200 * KIB)));
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn streams_that_each_hold_half_a_frame_finish_in_turn() -> Result<(), Failure> {
    explore(0..3, |sim| {
        sim.set_faults(Faults::mild().buffers(16 * KIB..=256 * KIB));
        let (server, budget) = serve(sim, ListenOptions::new(), answer_frames);
        let clients = crowd(sim, 60, |client| client.write(frame(500 * KIB)));
        assert!(run_watching(sim, &budget, 600 * SECOND) < MOST);
        assert_eq!(server.failures(), []);
        Ok(assert!(clients.iter().all(|client| client.take() == b"ok")))
    })
}

#[test]
fn frames_that_never_end_make_way_for_one_that_does() {
    for trickles in [false, true] {
        let mut sim = Sim::new(1);
        let (server, budget) = serve(&mut sim, ListenOptions::new(), answer_frames);
        let stuck = crowd(&mut sim, 40, |client| client.write(&frame(500 * KIB)[..400 * KIB]));
        sim.run_for(10 * MS).unwrap();
        let good = sim.connect("server:7");
        good.write(frame(500 * KIB));
        for _ in 0..300 {
            stuck.iter().filter(|_| trickles).for_each(|client| client.write("x"));
            assert!(run_watching(&mut sim, &budget, 100 * MS) < MOST);
        }
        assert_eq!((good.take_text(), good.error()), ("ok".into(), None));
        assert!(server.failures().len() >= 30);
    }
}

#[test]
fn a_frame_that_is_larger_than_the_budget_costs_its_stream() {
    let mut sim = Sim::new(1);
    let (server, budget) = serve(&mut sim, ListenOptions::new(), answer_frames);
    let (small, _) = server.accept(&mut sim);
    small.write(&frame(100)[..50]);
    let large = sim.connect("server:7");
    large.write(frame(10 * MIB));
    assert!(run_watching(&mut sim, &budget, 10 * SECOND) < MOST);
    assert_eq!((server.failures(), small.error()), (vec![ErrorKind::MemoryLimit], None));
}

#[test]
fn what_a_layer_holds_counts() {
    let mut sim = Sim::new(1);
    let (server, budget) = serve(&mut sim, ListenOptions::new().layer(|| WebSocket::server(Options::new())), echo);
    let key = "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    let begin_message = |client: &Peer, len| {
        client
            .write(format!("GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n{key}\r\n\r\n"));
        client.write([&[0x82, 0xff], &(MIB as u64).to_be_bytes()[..], &[0; 4], &vec![0; len]].concat());
    };
    let _announcers = crowd(&mut sim, 50, |client| begin_message(client, 1));
    sim.run_for(SECOND).unwrap();
    assert!((50..50 * 64).contains(&budget.used()), "{budget:?}");
    let _holders = crowd(&mut sim, 30, |client| begin_message(client, 300 * KIB));
    assert!((LIMIT..MOST).contains(&run_watching(&mut sim, &budget, 20 * SECOND)));
    assert!(server.seen().closes.iter().all(|(stream, ..)| !server.seen().accepted[..50].contains(stream)));
    assert_eq!(server.call(&mut sim, |cx| cx.stats().bytes_buffered), budget.used());
}

#[test]
fn a_writer_that_cannot_be_paused_costs_those_who_do_not_read() {
    let mut sim = Sim::new(1);
    let (server, budget) = serve(&mut sim, ListenOptions::new(), ignore);
    let clients: Vec<_> = (0..40).map(|_| server.accept(&mut sim)).collect();
    clients[1..].iter().for_each(|(client, _)| client.pause());
    for round in 0..30 {
        server.call(&mut sim, |cx| {
            for (number, (_, stream)) in clients.iter().enumerate() {
                cx.write(*stream, vec![round + number as u8; 100 * KIB]);
                assert!(budget.used() < MOST);
            }
        });
        sim.run_for(10 * MS).unwrap();
    }
    assert_eq!(clients[0].0.take().len(), 3000 * KIB);
    assert!(server.failures().len() > 30);
}

#[test]
fn loops_share_one_budget_and_the_one_that_holds_it_gives_it_up() {
    let mut sim = narrow_sim();
    let (server, budget) = serve(&mut sim, ListenOptions::new(), echo);
    let _deaf = crowd(&mut sim, 40, |client| {
        client.pause();
        client.write(noise(200 * KIB));
    });
    sim.run_for(10 * SECOND).unwrap();
    assert!(server.failures().is_empty() && budget.used() > LIMIT / 2);

    sim.host_with("other", EventLoop::builder().memory_budget(budget.clone()), boot_echo);
    let charge = sim.with("other", |event_loop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| cx.charge_memory(LIMIT - budget.used())).unwrap()
    });
    sim.run_for(5 * SECOND).unwrap();
    assert!(!server.failures().is_empty() && budget.used() < LIMIT);
    drop(charge);
    sim.crash("server");
    assert_eq!(budget.used(), 0);
}

/// It waits for a restart, and so takes no messages.
struct Busy;

impl Handler<Vec<u8>> for Busy {
    fn on_start(&mut self, _: &mut Context<Vec<u8>>) -> Result {
        Err("on purpose".into())
    }

    fn message_size(&self) -> Option<fn(&Vec<u8>) -> usize> {
        Some(Vec::len)
    }
}

#[test]
fn messages_with_a_size_pause_their_streams_and_are_refused_past_the_limit() {
    let mut sim = Sim::new(1);
    let (server, budget) = serve(&mut sim, ListenOptions::new(), |cx, event| match event {
        Event::Read(stream, data) => Ok(cx.state::<Address<Vec<u8>>>(*stream).unwrap().send(data.clone())?),
        _ => Ok(()),
    });
    let (client, stream) = server.accept(&mut sim);
    let busy = server.call(&mut sim, |cx| cx.supervise(&Restart::new().backoff(99 * SECOND, 99 * SECOND), || Busy));
    server.call(&mut sim, |cx| cx.set_state(stream, busy.address()));
    client.write(vec![0; 10 * MIB]);
    assert!((LIMIT * 3 / 4..LIMIT).contains(&run_watching(&mut sim, &budget, 10 * SECOND)));
    assert!(server.call(&mut sim, |cx| cx.has_backpressure(stream)));

    let taken = (0..100).take_while(|_| busy.address().send(vec![0; 100 * KIB]).is_ok()).count();
    assert!((1..100).contains(&taken) && budget.used() < MOST);
    server.call(&mut sim, |cx| {
        cx.abort(stream);
        cx.stop_handler(busy.id());
    });
    sim.run_until_quiet().unwrap();
    assert_eq!(budget.used(), 0);
}

#[test]
fn members_that_are_behind_share_one_copy_of_a_broadcast() {
    let mut sim = narrow_sim();
    let server = Server::new(&mut sim, StreamOptions::new(), ignore);
    let members: Vec<_> = (0..200).map(|_| server.accept(&mut sim)).collect();
    members.iter().for_each(|(member, _)| member.pause());
    let text = pattern(200 * KIB);
    for line in text.chunks(4 * KIB) {
        server.call(&mut sim, |cx| members.iter().for_each(|(_, stream)| cx.write(*stream, line)));
        sim.run_until_quiet().unwrap();
    }
    let stats = server.call(&mut sim, |cx| cx.stats());
    assert!(stats.bytes_queued > 30 * MIB && stats.bytes_buffered < 2 * MIB, "{stats:?}");
    members.iter().for_each(|(member, _)| member.resume());
    sim.run_until_quiet().unwrap();
    assert!(members.iter().all(|(member, _)| member.take() == text));
}

/// Takes the budget near its limit, with frames of which a third has come.
fn fill(sim: &mut Sim, budget: &MemoryBudget) -> Vec<Peer> {
    let holders = crowd(sim, 10, |client| client.write(&frame(900 * KIB)[..300 * KIB]));
    sim.run_until_quiet().unwrap();
    assert!(budget.used() > LIMIT * 3 / 4);
    holders
}

#[test]
fn a_small_stream_that_goes_quiet_does_not_keep_the_turn() {
    let mut sim = Sim::new(1);
    let (server, budget) = serve(&mut sim, ListenOptions::new(), answer_frames);
    let holders = fill(&mut sim, &budget);
    let _charge = server.call(&mut sim, |cx| cx.charge_memory(LIMIT - budget.used()));
    let (quiet, _) = server.accept(&mut sim);
    quiet.write(&frame(900 * KIB)[..5 * KIB]);
    sim.run_until_quiet().unwrap();
    holders.iter().for_each(|client| client.write(&frame(900 * KIB)[300 * KIB..]));
    sim.run_for(10 * SECOND).unwrap();
    assert!(server.failures().is_empty() && holders.iter().all(|client| client.take() == b"ok"));
}

#[test]
fn streams_that_are_paused_or_have_just_begun_or_wait_with_a_whole_frame_are_not_stuck() {
    let mut sim = Sim::new(1);
    let (server, budget) = serve(&mut sim, ListenOptions::new(), answer_frames);
    let [(paused, stream), (late, _), (waiting, _), (hog, _)] = [(); 4].map(|()| server.accept(&mut sim));
    paused.write(&frame(900 * KIB)[..600 * KIB]);
    late.write(frame(1));
    sim.run_until_quiet().unwrap();
    server.call(&mut sim, |cx| cx.pause(stream));
    let _near = server.call(&mut sim, |cx| cx.charge_memory(LIMIT * 7 / 8 - budget.used()));
    late.write(frame(1));
    sim.run_for(60 * SECOND).unwrap();

    hog.write(&frame(900 * KIB)[..600 * KIB]);
    sim.run_until_quiet().unwrap();
    assert!(budget.used() >= LIMIT);
    late.write(&frame(3 * KIB)[..KIB]);
    waiting.write(frame(6 * KIB));
    sim.run_for(600 * MS).unwrap();
    assert_eq!((waiting.take_text(), server.failures()), ("ok".into(), vec![]));
    sim.run_for(5 * SECOND).unwrap();
    assert_eq!([paused, late, hog].map(|client| client.error().is_some()), [false, false, true]);
}

#[test]
fn a_client_that_waits_for_a_slow_request_is_not_stuck() {
    let mut sim = Sim::new(1);
    let (server, budget) = serve(&mut sim, ListenOptions::new(), |cx: &mut Cx, event: &Event| {
        let &Event::Read(stream, _) = event else { return Ok(()) };
        cx.set_buffered(stream, LIMIT);
        let sleep = cx.clock().sleep(5 * SECOND);
        Ok(_ =
            cx.spawn_request(
                async move { (sleep.await, order(move |cx| (cx.write(stream, "ok"), cx.close(stream)).1)).1 },
            ))
    });
    let (client, _) = server.accept(&mut sim);
    client.write("?");
    assert!(run_watching(&mut sim, &budget, 10 * SECOND) >= LIMIT);
    assert_eq!((client.take_text(), server.failures()), ("ok".into(), vec![]));
}

#[test]
fn what_a_handler_holds_for_a_stream_counts_until_the_stream_ends() {
    let budget = MemoryBudget::new(64 * MIB);
    let mut sim = Sim::new(1);
    sim.host_with("server", EventLoop::builder().memory_budget(budget.clone()), |event_loop| {
        event_loop.spawn(Probe::new(|cx, event| match event {
            Event::Start => Ok(cx.listen("0.0.0.0:7").map(drop)?),
            Event::Accept(stream, _) => Ok(cx.set_buffered(*stream, MIB)),
            _ => echo(cx, event),
        }));
    });
    let client = sim.connect("server:7");
    sim.run_until_quiet().unwrap();
    assert!((MIB..2 * MIB).contains(&budget.used()));
    drop(client);
    sim.run_until_quiet().unwrap();
    assert!(budget.used() < MIB);
}

#[test]
fn absurd_claims_of_memory_cost_only_their_streams() {
    let budget = MemoryBudget::new(1 << 30);
    let builder = EventLoop::builder().memory_budget(budget.clone());
    let streams = Rc::new(RefCell::new(Vec::new()));
    let shared = streams.clone();
    let mut served =
        Served::with(builder, StreamOptions::new(), move |_, stream, _| Ok(shared.borrow_mut().push(stream)));
    let _clients = [(); 301].map(|()| served.client("?\n"));
    served.run_for(SECOND);
    served.order(|cx| {
        let _charges = [(); 300].map(|()| cx.charge_memory(usize::MAX));
        for &stream in &streams.borrow()[1..] {
            cx.set_buffered(stream, usize::MAX);
        }
        assert!(budget.used() > usize::MAX / 8);
    });
    served.run_for(5 * SECOND);
    assert!(served.order(|cx| cx.is_open(streams.borrow()[0])));
    assert!(budget.used() < budget.limit());
}

#[test]
fn there_is_a_budget_by_default() {
    let mut served = Served::new(|cx, stream, _| Ok(cx.set_buffered(stream, 600 * MIB)));
    let _clients = [(); 2].map(|()| served.client("?\n"));
    served.run_for(5 * SECOND);
    let closes = served.closes.take();
    assert!(closes.len() == 1 && closes[0].starts_with("the memory limit of 1073741824 bytes"), "{closes:?}");
}

#[test]
fn downloads_of_one_shared_buffer_do_not_shield_clients_that_are_stuck() {
    let mut sim = narrow_sim();
    let file = Rc::<[u8]>::from(pattern(2 * MIB));
    let (server, budget) = serve(&mut sim, ListenOptions::new(), move |cx: &mut Cx, event: &Event| match event {
        Event::Read(stream, request) if request == b"shared" => Ok(cx.write_owned(*stream, file.clone())),
        Event::Read(stream, _) => Ok(cx.write(*stream, noise(160 * KIB))),
        _ => Ok(()),
    });
    let ask = |request| move |client: &Peer| (client.pause(), client.write(request)).1;
    let downloads = crowd(&mut sim, 20, ask("shared"));
    let _stuck = crowd(&mut sim, 20, ask("own"));
    for _ in 0..8 {
        downloads.iter().for_each(Peer::resume);
        sim.run_for(2 * MS).unwrap();
        downloads.iter().for_each(Peer::pause);
        sim.run_for(400 * MS).unwrap();
    }
    assert!(downloads.iter().all(|client| client.error().is_none() && client.take().len() < MIB));
    assert!(!server.failures().is_empty() && budget.used() < LIMIT, "{budget:?}");
}
