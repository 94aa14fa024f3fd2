//! maypole beside itself: whether a cost grows with how much a loop holds.

use super::cli::Flags;
use super::figures::Row;
use super::in_process::{Idle, MILLION, idle_loop, nanos_each, pumps, timers};
use maypole::{Context, EventLoop, Handler, Result, Status};
use std::cell::RefCell;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

const STREAMS: usize = 5000;

pub fn compare(flags: &Flags) -> Result<Vec<Row>> {
    let sizes = |work, cost: fn(usize) -> Result<f64>| {
        Row::in_turns(
            work,
            "ns",
            flags.rounds(),
            &[("1,000,000", &|| cost(MILLION)), ("100,000", &|| cost(MILLION / 10))],
        )
    };
    let mut rows = vec![sizes("each timer, of", timers)?, sizes("each handler, of", handlers)?];
    let (full, _peers) = crowded_loop()?;
    // It has a timer too, since with none a turn need not read the clock.
    let mut bare = idle_loop()?;
    let handler = bare.spawn(Idle);
    bare.with(&handler, |_, cx| cx.set_timer(Duration::from_secs(3600)))?;
    let [full, bare] = [full, bare].map(RefCell::new);
    let turns = |event_loop: &RefCell<EventLoop>| pumps(&mut event_loop.borrow_mut());
    rows.push(Row::in_turns(
        "a turn",
        "ns",
        flags.rounds(),
        &[("crowded", &|| turns(&full)), ("bare", &|| turns(&bare))],
    )?);
    Ok(rows)
}

/// All are spawned, get a message, and stop.
fn handlers(count: usize) -> Result<f64> {
    struct Mayfly;
    impl Handler for Mayfly {
        fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
            cx.stop();
            Ok(())
        }
    }
    nanos_each(count, || {
        let mut event_loop = EventLoop::new()?;
        (0..count).try_for_each(|_| event_loop.spawn(Mayfly).address().send(()))?;
        Ok(event_loop.run()?)
    })
}

/// A million idle handlers, a million timers and some idle streams, with their peers.
fn crowded_loop() -> Result<(EventLoop, Vec<TcpStream>)> {
    let mut event_loop = EventLoop::new()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut peers = Vec::new();
    for index in 0..MILLION {
        let handler = event_loop.spawn(Idle);
        event_loop.with(&handler, |_, cx| cx.set_timer(Duration::from_secs(3600)))?;
        if index < STREAMS {
            peers.push(TcpStream::connect(listener.local_addr()?)?);
            let (socket, _) = listener.accept()?;
            event_loop.with(&handler, |_, cx| cx.adopt(socket))??;
        }
    }
    while event_loop.pump(Duration::MAX)? == Status::Busy {}
    Ok((event_loop, peers))
}
