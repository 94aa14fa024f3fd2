//! Handlers that panic leave nothing behind.

use crate::USAGE;
use maypole::framing::Lines;
use maypole::{EventLoop, Result, Signal, Status};
use maypole_handlers::Echo;
use maypole_tests::*;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{panic, thread};

/// As `Event::name` has them. `on_shutdown` comes apart, since it can come only once.
const KINDS: [&str; 16] = [
    "start",
    "accept",
    "connect",
    "adopt",
    "read",
    "badframe",
    "write",
    "eof",
    "close",
    "timer",
    "signal",
    "message",
    "future",
    "childstop",
    "error",
    "stop",
];
const WAVE: usize = 5 * KINDS.len();

/// Takes things to own, brings about a callback of this kind, and panics in it.
fn victim(kind: &'static str) -> Probe {
    Probe::new(move |cx, event| {
        if let Event::Start = event {
            cx.set_interval(PATIENCE * 60);
            let (ballast, sleep) = (vec![1u8; KIB], cx.clock().sleep(PATIENCE * 60));
            cx.spawn_future(async { (sleep.await, order(move |_| drop(ballast))).1 });
            provoke(cx, kind)?;
        }
        assert!(event.name() != kind);
        match *event {
            Event::Accept(stream, _) if kind == "adopt" => cx.hand_over(stream, cx.id())?,
            Event::Accept(stream, _) if kind == "badframe" => cx.set_framing(stream, Lines::new(1)),
            Event::Connect(stream) if kind == "close" => cx.abort(stream),
            Event::Write(stream) => cx.shutdown_write(stream),
            _ => {}
        }
        Ok(())
    })
}

fn provoke(cx: &mut Cx, kind: &str) -> Result {
    match kind {
        "start" | "shutdown" => {}
        "timer" => _ = cx.set_timer(Duration::ZERO),
        "signal" => cx.watch_signal(Signal::Interrupt)?,
        "message" => cx.address().send(order(|_| panic!())).unwrap(),
        "future" => _ = cx.spawn_future(async { panic!() }),
        "childstop" => _ = cx.spawn(Probe::new(|_, _| Err("so that it stops".into()))),
        "stop" => cx.stop(),
        "error" => {
            // No datagram is that long.
            let socket = cx.bind_udp(any_port())?;
            cx.send_to(socket, cx.local_addr(socket)?, vec![0; 64 * KIB]);
        }
        _ => {
            let address = cx.listen(any_port()).and_then(|listener| cx.listener_addr(listener))?;
            let stream = cx.connect(address);
            cx.write(stream, "a line\n");
        }
    }
    Ok(())
}

fn descriptors() -> Option<usize> {
    cfg!(unix).then(|| std::fs::read_dir("/dev/fd").unwrap().count())
}

#[test]
fn ten_thousand_panics_in_every_kind_of_callback_cost_a_neighbour_nothing_and_leak_nothing() {
    let status = in_own_process(|| {
        let usual_hook = panic::take_hook();
        panic::set_hook(Box::new(|_| {}));
        let (mut event_loop, panics) = (EventLoop::new().unwrap(), Rc::new(RefCell::new(BTreeMap::new())));
        let tally = panics.clone();
        let parent = event_loop.spawn(Probe::new(move |cx, event| {
            match event {
                Event::Start => cx.watch_signal(Signal::Interrupt)?,
                Event::ChildStop(_, Err(failure)) => {
                    let place = failure.to_string().split_once(" panicked").ok_or("no panic")?.0.to_owned();
                    *tally.borrow_mut().entry(place).or_insert(0) += 1;
                }
                _ => {}
            }
            Ok(())
        }));
        let echo = event_loop.spawn(Echo);
        let address =
            event_loop.with(&echo, |_, cx| cx.listen(any_port()).and_then(|id| cx.listener_addr(id))).unwrap().unwrap();
        let is_over = Arc::new(AtomicBool::new(false));
        let (mut client, stop) = (connect(address), is_over.clone());
        let neighbour = thread::spawn(move || {
            let bytes = pattern(100 * KIB);
            for block in bytes.chunks(KIB).cycle().take_while(|_| !stop.load(SeqCst)) {
                client.write_all(block).unwrap();
                assert!(read_exactly(&client, KIB) == block);
            }
            client
        });

        let count = || panics.borrow().values().sum::<usize>();
        let run_while = |event_loop: &mut EventLoop, condition: &dyn Fn() -> bool| {
            let deadline = Instant::now() + PATIENCE;
            while condition() && Instant::now() < deadline {
                event_loop.run_until(Instant::now() + MS).unwrap();
            }
            !condition()
        };
        let wave = |event_loop: &mut EventLoop, kinds: &[&'static str]| {
            let goal = count() + WAVE;
            event_loop
                .with(&parent, |_, cx| kinds.iter().cycle().take(WAVE).for_each(|kind| _ = cx.spawn(victim(kind))))
                .unwrap();
            if kinds == ["shutdown"] {
                event_loop.shutdown_handle().shutdown();
            } else {
                while event_loop.pump(PATIENCE).unwrap() == Status::Busy && count() + WAVE == goal {}
                press_ctrl_c();
            }
            run_while(event_loop, &|| count() < goal)
        };
        let mut has_held = (0..5).all(|_| wave(&mut event_loop, &KINDS));
        let baseline = (descriptors(), USAGE.get().bytes);
        has_held &= (5..10_000 / WAVE).all(|_| wave(&mut event_loop, &KINDS));
        is_over.store(true, SeqCst);
        has_held &= run_while(&mut event_loop, &|| !neighbour.is_finished());
        while event_loop.pump(PATIENCE).unwrap() == Status::Busy {}
        let (after, deadline) = ((descriptors(), USAGE.get().bytes), event_loop.next_deadline());
        has_held &= wave(&mut event_loop, &["shutdown"]);

        panic::set_hook(usual_hook);
        neighbour.join().unwrap();
        assert!(has_held && panics.borrow().len() == KINDS.len() + 1, "{panics:?}");
        assert_eq!((count(), after.0, deadline), (10_000 + WAVE, baseline.0, None));
        assert!(after.1 - baseline.1 < 32 * KIB as isize, "{baseline:?} {after:?}");
    });
    assert!(status.success());
}
