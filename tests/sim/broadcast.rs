//! A broadcast's policies for a slow member.

use crate::prelude::*;
use crate::server::{Server, narrow_sim};
use maypole::framing::Lines;
use maypole_handlers::websocket::{Options, WebSocket};
use maypole_handlers::{Broadcast, SlowMember};

const LINES: usize = 3000;

fn line(number: usize) -> String {
    format!("{number:0999}\n")
}

/// A speaker sends 3 MB to one member that reads, and to one that does not. Returns those two, and how long it took.
fn flood(sim: &mut Sim, policy: SlowMember) -> (Server, [Peer; 2], Duration) {
    let mut group = Broadcast::new().policy(policy);
    let server = Server::new(sim, StreamOptions::new(), move |cx, event| {
        match *event {
            Event::Accept(stream, _) => {
                cx.set_framing(stream, Lines::new(1000));
                group.join(cx, stream);
            }
            Event::Read(stream, ref line) => group.send_except(cx, stream, [line, &b"\n"[..]].concat()),
            Event::Write(stream) => match Broadcast::take_skipped(cx, stream) {
                0 => {}
                count => cx.write(stream, format!("missed {count}\n")),
            },
            _ => {}
        }
        Ok(())
    });
    let [speaker, fast, slow] = [(); 3].map(|()| server.accept(sim).0);
    slow.pause();
    speaker.write((0..LINES).map(line).collect::<String>());
    let start = sim.elapsed();
    sim.run_until(9 * SECOND, |_| server.seen().reads.len() == LINES).unwrap();
    let time = sim.elapsed() - start;
    sim.run_until_quiet().unwrap();
    assert!(fast.take_text() == (0..LINES).map(line).collect::<String>());
    (server, [fast, slow], time)
}

#[test]
fn pacing_waits_for_the_stall_time_and_dropping_does_not() {
    let [paced, unpaced] = [SlowMember::Pace, SlowMember::Disconnect].map(|policy| {
        let (server, _members, time) = flood(&mut narrow_sim(), policy);
        assert_eq!(server.failures(), [ErrorKind::Overflow]);
        time
    });
    assert!(unpaced < SECOND / 2 && paced > SECOND, "{unpaced:?} and {paced:?}");
}

#[test]
fn skipping_keeps_the_member_and_counts_the_whole_messages_that_it_missed() {
    let mut sim = narrow_sim();
    let (server, [_fast, slow], time) = flood(&mut sim, SlowMember::Skip);
    assert!(time < SECOND / 2 && server.failures().is_empty());
    slow.resume();
    sim.run_until_quiet().unwrap();
    let text = slow.take_text();
    let received = text.lines().count() - 1;
    assert!((1048..1100).contains(&received), "{received}");
    assert!(text == (0..received).map(line).collect::<String>() + &format!("missed {}\n", LINES - received));
}

#[test]
fn members_join_and_leave_in_any_order() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new(), ignore);
    server.call(&mut sim, |cx| {
        let streams: Vec<_> = (0..50).map(|_| cx.connect("tester:9")).collect();
        let mut group = Broadcast::new();
        let mut model = BTreeSet::new();
        for step in 0..5000 {
            let stream = streams[cx.random(0..50) as usize];
            if cx.random(0..10) < step / 500 {
                assert_eq!(group.leave(stream), model.remove(&stream));
            } else {
                assert_eq!(group.join(cx, stream), model.insert(stream));
            }
            assert!(
                group.members().len() == model.len() && group.members().iter().all(|member| model.contains(member))
            );
        }
    });
}

#[test]
fn a_write_to_each_is_like_a_write_to_one_after_another() -> Result<(), Failure> {
    explore(0..30, |sim| {
        sim.set_faults(Faults::mild());
        let streams = Rc::new(RefCell::new(Vec::new()));
        let accepted = streams.clone();
        sim.host("server", |_| ());
        let probe = Probe::new(move |cx, event| match event {
            Event::Start => Ok(cx.listen("0.0.0.0:7").map(drop)?),
            Event::Accept(stream, _) => Ok(accepted.borrow_mut().push(*stream)),
            _ => Ok(()),
        });
        let probe = sim.with("server", |event_loop| event_loop.spawn(probe)).unwrap();
        let clients = [(); 4].map(|()| {
            sim.run_until_quiet().unwrap();
            sim.connect("server:7")
        });
        sim.run_until_quiet()?;
        let streams = streams.take();
        let mut expected = vec![Vec::<u8>::new(); clients.len()];
        let write = |_: &mut _, cx: &mut Cx| {
            for _ in 0..30 {
                let data = vec![cx.random(0..2) as u8; [0, 1, 1, 300, 20_000][cx.random(0..5) as usize]];
                let chosen = Vec::from_iter((0..cx.random(0..6)).map(|_| cx.random(0..4) as usize));
                cx.write_to_each(chosen.iter().map(|&place| streams[place]), &data);
                chosen.iter().for_each(|&place| expected[place].extend(&data));
            }
        };
        sim.with("server", |event_loop| event_loop.with(&probe, write)).unwrap()?;
        sim.run_until_quiet()?;
        Ok(assert!(clients.iter().map(|client| client.take()).eq(expected)))
    })
}

#[test]
fn a_newcomers_history_has_the_stall_time_to_drain() {
    for joins_first in [true, false] {
        let mut sim = Sim::new(1);
        let mut group = Broadcast::new();
        let server = Server::new(&mut sim, StreamOptions::new(), move |cx, event| {
            match *event {
                Event::Accept(stream, _) => {
                    let history = vec![b'h'; 3 * MIB * group.members().len()];
                    if joins_first {
                        group.join(cx, stream);
                    }
                    cx.write(stream, history);
                    group.join(cx, stream);
                }
                Event::Read(stream, ref line) => group.send_except(cx, stream, line),
                _ => {}
            }
            Ok(())
        });
        let speaker = server.accept(&mut sim).0;
        let newcomer = sim.connect("server:7");
        newcomer.pause();
        sim.run_for(100 * MS).unwrap();
        speaker.write("!");
        sim.run_for(100 * MS).unwrap();
        newcomer.resume();
        sim.run_until_quiet().unwrap();
        assert_eq!((newcomer.take().len(), server.failures()), (3 * MIB + 1, vec![]));
    }
}

#[test]
fn websockets_that_are_behind_share_one_copy_of_a_large_message() {
    let mut sim = Sim::new(1);
    let mut members = Vec::new();
    let mut probe = Some(Probe::new(move |cx, event| {
        match *event {
            Event::Start => _ = cx.listen("0.0.0.0:7")?,
            Event::Accept(stream, _) => cx.add_layer(stream, WebSocket::server(Options::new())),
            Event::Handshake(stream) => members.push(stream),
            Event::Close(_, ref closed) => panic!("{closed}"),
            _ => {}
        }
        if members.len() == 20 {
            cx.write_to_each(members.drain(..), vec![7; MIB]);
        }
        Ok(())
    }));
    let builder = EventLoop::builder().memory_budget(MemoryBudget::new(8 * MIB));
    sim.host_with("server", builder, move |event_loop| _ = event_loop.spawn(probe.take().unwrap()));
    let clients = [(); 20].map(|()| sim.connect("server:7"));
    for client in &clients {
        client.write("GET / HTTP/1.1\r\nHost: server\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n");
        client.write("Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n");
    }
    sim.run_until_quiet().unwrap();
    assert!(clients.iter().all(|client| client.take().ends_with(&[7; MIB])));
}
