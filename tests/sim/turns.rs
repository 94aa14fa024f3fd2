//! What happens within one turn. Here two streams are sure to share one, so the order is exact.

use crate::prelude::*;
use maypole::framing::Lines;
use std::sync::mpsc::{self, Sender};

type Log = Sender<String>;

/// The log of a server that finds the inputs of two clients waiting in the same turn.
fn serve_together(builder: Builder, inputs: [&[u8]; 2], react: fn(&mut Cx, &Event, &Log)) -> Vec<String> {
    let (mut sim, (log, heard)) = (Sim::new(1), mpsc::channel());
    sim.host_with("server", builder, move |event_loop| {
        let (log, mut paused) = (log.clone(), Vec::new());
        event_loop.spawn(Probe::new(move |cx, event| {
            match *event {
                Event::Start => _ = (cx.listen("0.0.0.0:7")?, cx.set_timer(SECOND)),
                Event::Accept(stream, _) => _ = (cx.pause(stream), paused.push(stream)),
                Event::Timer(_) => paused.drain(..).for_each(|stream| cx.resume(stream)),
                _ => {}
            }
            Ok(react(cx, event, &log))
        }));
    });
    sim.run_for(MS).unwrap();
    let _clients = inputs.map(|input| {
        let client = sim.connect("server:7");
        client.write(input);
        client
    });
    sim.run_for(2 * SECOND).unwrap();
    heard.try_iter().collect()
}

fn log_reads(_: &mut Cx, event: &Event, log: &Log) {
    if let Event::Read(_, data) = event {
        log.send(String::from_utf8_lossy(data).into()).unwrap();
    }
}

#[test]
fn a_deferred_message_comes_after_all_of_the_turns_input() {
    let log = serve_together(EventLoop::builder(), [b"read", b"read"], |cx, event, log| {
        log_reads(cx, event, log);
        if let Event::Read(..) = event {
            let log = log.clone();
            cx.defer(order(move |_| log.send("deferred".into()).unwrap()));
        }
    });
    assert_eq!(log, ["read", "read", "deferred", "deferred"]);
}

#[test]
fn a_flooding_stream_takes_only_its_share_of_a_turn() {
    let log = serve_together(EventLoop::builder().read_share(100), [&[b'.'; 1000], b"x"], log_reads).concat();
    assert_eq!((log.len(), log.find('x')), (1001, Some(100)));
}

#[test]
fn a_stream_of_tiny_frames_takes_only_its_share_of_a_turn() {
    let log = serve_together(EventLoop::builder().callback_share(10), [&[b'\n'; 1000], b"x\n"], |cx, event, log| {
        log_reads(cx, event, log);
        if let Event::Accept(stream, _) = *event {
            cx.set_framing(stream, Lines::new(9));
        }
    });
    assert_eq!((log.len(), log.iter().position(|line| line == "x")), (1001, Some(10)));
}

#[test]
fn a_small_reply_is_sent_before_a_bulk_client_is_read() {
    let mut sim = Sim::new(1);
    let (log, heard) = mpsc::channel();
    sim.host("server", move |event_loop| {
        let log = log.clone();
        let mut streams = Vec::new();
        event_loop.spawn(Probe::new(move |cx, event| {
            match *event {
                Event::Start => _ = (cx.listen("0.0.0.0:7")?, cx.set_interval(SECOND)),
                Event::Accept(stream, _) => {
                    cx.pause(stream);
                    streams.push(stream);
                }
                Event::Timer(_) => streams.iter().for_each(|&stream| cx.resume(stream)),
                Event::Read(stream, _) if stream == streams[0] => cx.write(stream, "pong"),
                Event::Read(..) => log.send(cx.queued(streams[0])).unwrap(),
                _ => {}
            }
            if let Event::Read(stream, _) = *event {
                cx.pause(stream);
            }
            Ok(())
        }));
    });
    sim.run_for(MS).unwrap();
    let small = sim.connect("server:7");
    sim.run_for(100 * MS).unwrap();
    let other = sim.connect("server:7");
    for len in [1, 32 * 1024, 32 * 1024, 1, 1] {
        small.write(b"ping");
        other.write(vec![0; len]);
        sim.run_for(SECOND).unwrap();
    }
    // Only a client whose previous read was large counts as bulk.
    assert_eq!(heard.try_iter().collect::<Vec<_>>(), [4, 4, 0, 0, 4]);
}
