//! Options that change while a stream is at one of its limits.

use crate::prelude::*;
use crate::server::{Server, narrow_sim};
use maypole::framing::Lines;

type SetRate = fn(StreamOptions, u64, u64) -> StreamOptions;
const RATES: [SetRate; 2] = [StreamOptions::read_rate, StreamOptions::frame_rate];

fn in_lines(cx: &mut Cx, event: &Event) -> Result {
    if let Event::Accept(stream, _) | Event::Adopt(stream) = *event {
        cx.set_framing(stream, Lines::new(100));
    }
    Ok(())
}

#[test]
fn a_lowered_rate_does_not_charge_for_the_old_burst() {
    for (set_rate, quiet, burst) in RATES.into_iter().flat_map(|rate| [(rate, 10 * MS, 0), (rate, 6 * SECOND, 1000)]) {
        let mut sim = Sim::new(1);
        let server = Server::new(&mut sim, set_rate(StreamOptions::new(), 1000, 100_000), in_lines);
        let (client, stream) = server.accept(&mut sim);
        client.write("\n".repeat(5000));
        sim.run_for(quiet).unwrap();
        server.call(&mut sim, |cx| cx.configure(stream, |options| set_rate(options, 10, 1000))).unwrap();
        client.write("\n".repeat(2000));
        sim.run_for(2050 * MS).unwrap();
        assert_eq!(server.seen().reads.len(), 5000 + burst + 20);
    }
}

#[test]
fn nor_for_the_read_in_which_it_is_set() {
    for (set_rate, old_rate) in RATES.into_iter().flat_map(|rate| [(rate, 100_000), (rate, u64::MAX)]) {
        let mut sim = Sim::new(1);
        let server = Server::new(&mut sim, set_rate(StreamOptions::new(), old_rate, 100_000), move |cx, event| {
            if matches!(event, Event::Read(_, line) if line == b"slower")
                && let Event::Read(stream, _) = *event
            {
                cx.configure(stream, |options| set_rate(options, 10, 10))?;
            }
            in_lines(cx, event)
        });
        let (client, _) = server.accept(&mut sim);
        client.write("\n".repeat(900) + "slower\n");
        sim.run_for(10 * MS).unwrap();
        client.write("\n".repeat(100));
        sim.run_for(2050 * MS).unwrap();
        let later = server.seen().reads.len() - 901;
        assert!((20..=30).contains(&later), "{later}");
    }
}

#[test]
fn a_burst_that_falls_and_rises_does_not_beat_the_rate() {
    for set_rate in RATES {
        let mut sim = Sim::new(1);
        let mut bursts = [100, 100, 10, 95].into_iter().cycle();
        let server = Server::new(&mut sim, set_rate(StreamOptions::new(), 100, 100), move |cx, event| {
            if let Event::Read(stream, _) = *event {
                cx.configure(stream, |options| set_rate(options, 100, bursts.next().unwrap()))?;
            }
            in_lines(cx, event)
        });
        let (client, _) = server.accept(&mut sim);
        client.write("\n".repeat(50_000));
        sim.run_for(20 * SECOND).unwrap();
        let lines = server.seen().reads.len();
        assert!((1900..=2100).contains(&lines), "{lines}");
    }
}

#[test]
fn a_move_gives_no_fresh_burst() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new().frame_rate(10, 5), |cx, event| {
        if let Event::Read(stream, _) = *event {
            cx.move_to(stream, &cx.address())?;
        }
        in_lines(cx, event)
    });
    let (client, _) = server.accept(&mut sim);
    client.write("\n".repeat(100));
    sim.run_for(2050 * MS).unwrap();
    assert_eq!(server.seen().reads.len(), 25);
}

/// One client sends to another, which does not read. Returns the latter's stream.
fn blocked_relay(options: StreamOptions) -> (Sim, Server, StreamId, [Peer; 2]) {
    let mut sim = narrow_sim();
    let target = Rc::new(Cell::new(None));
    let shared = target.clone();
    let server = Server::new(&mut sim, options, move |cx, event| {
        if let Event::Read(_, data) = event {
            cx.write(shared.get().unwrap(), data);
        }
        Ok(())
    });
    let [(reader, stream), (sender, _)] = [(); 2].map(|()| server.accept(&mut sim));
    target.set(Some(stream));
    reader.pause();
    sender.write(pattern(MIB));
    sim.run_for(500 * MS).unwrap();
    assert!(server.bytes_read() < MIB);
    (sim, server, stream, [reader, sender])
}

#[test]
fn a_new_stall_time_holds_for_a_queue_that_is_full() {
    for (old, left) in [(SECOND, 2500 * MS), (60 * SECOND, 2500 * MS), (Duration::MAX, 3 * SECOND)] {
        let (mut sim, server, stream, _peers) = blocked_relay(StreamOptions::new().stall_time(old));
        server.call(&mut sim, |cx| cx.configure(stream, |options| options.stall_time(3 * SECOND))).unwrap();
        sim.run_for(left - 100 * MS).unwrap();
        assert!(server.bytes_read() < MIB, "from {old:?}");
        sim.run_for(400 * MS).unwrap();
        assert_eq!(server.bytes_read(), MIB, "from {old:?}");
    }
}

#[test]
fn a_raised_high_mark_lets_writers_go_on() {
    for high in [8 * MIB, usize::MAX] {
        let (mut sim, server, stream, _peers) = blocked_relay(StreamOptions::new());
        server.call(&mut sim, |cx| cx.configure(stream, |options| options.marks(KIB, high))).unwrap();
        sim.run_for(SECOND).unwrap();
        assert_eq!(server.bytes_read(), MIB);
    }
}

#[test]
fn a_new_idle_timeout_does_not_restart_the_flush_timeout() {
    let (mut sim, server, stream, _peers) = blocked_relay(StreamOptions::new().flush_timeout(3 * SECOND));
    server.call(&mut sim, |cx| cx.close(stream));
    for seconds in 60..64 {
        let _ = server.call(&mut sim, |cx| cx.configure(stream, |options| options.idle_timeout(seconds * SECOND)));
        sim.run_for(SECOND).unwrap();
    }
    assert_eq!(server.failures(), [ErrorKind::FlushTimeout]);
}
