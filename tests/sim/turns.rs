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
    let log = serve_together(EventLoop::builder().frame_share(10), [&[b'\n'; 1000], b"x\n"], |cx, event, log| {
        log_reads(cx, event, log);
        if let Event::Accept(stream, _) = *event {
            cx.set_framing(stream, Lines::new(9));
        }
    });
    assert_eq!((log.len(), log.iter().position(|line| line == "x")), (1001, Some(10)));
}
