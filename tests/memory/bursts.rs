//! Messages, and a million timers or handlers.

use crate::USAGE;
use maypole::{Address, Context, EventLoop, Handle, Handler, Result, Status};
use maypole_handlers::Echo;
use maypole_tests::{KIB, MIB, PATIENCE};
use std::time::Duration;

fn settle(event_loop: &mut EventLoop) {
    while event_loop.pump(Duration::MAX).unwrap() == Status::Busy {}
}

/// Passes a number on, less one.
struct Runner(Option<Address<usize>>);

impl Handler<usize> for Runner {
    fn on_message(&mut self, _: &mut Context<usize>, left: usize) -> Result {
        Ok(self.0.as_ref().filter(|_| left > 0).map_or(Ok(()), |next| next.send(left - 1))?)
    }
}

#[test]
fn messages_on_one_thread_allocate_nothing() {
    for runners in [1, 2, 100] {
        let mut event_loop = EventLoop::new().unwrap();
        let ring: Vec<_> = (0..runners).map(|_| event_loop.spawn(Runner(None))).collect();
        // Against the order in which they were made.
        for (runner, next) in ring.iter().cycle().skip(1).zip(&ring) {
            event_loop.with(runner, |runner, _| runner.0 = Some(next.address())).unwrap();
        }
        let mut race = || {
            event_loop.with(&ring[0], |_, cx| cx.address().send(20_000)).unwrap().unwrap();
            settle(&mut event_loop);
            USAGE.get().allocations
        };
        assert_eq!((race(), race()).1, race(), "with {runners} handlers");
    }
}

#[test]
fn messages_from_another_thread_allocate_at_most_once_in_30() {
    const MESSAGES: usize = 30_000;
    struct Counter;
    impl Handler<usize> for Counter {
        fn on_message(&mut self, cx: &mut Context<usize>, number: usize) -> Result {
            if number == MESSAGES {
                cx.stop();
            }
            Ok(())
        }
    }
    // At its worst, each message finds the mailbox at rest.
    for is_one_by_one in [false, true] {
        let mut event_loop = EventLoop::new().unwrap();
        let (address, (go, told)) = (event_loop.spawn(Counter).address(), std::sync::mpsc::sync_channel(1));
        let (report, sent) = std::sync::mpsc::sync_channel(1);
        let sender = std::thread::spawn(move || {
            for number in 1..=MESSAGES {
                address.send(number).unwrap();
                is_one_by_one.then(|| report.send(()).map(|()| told.recv()));
            }
            USAGE.get().allocations
        });
        let before = USAGE.get().allocations;
        while is_one_by_one && sent.recv().is_ok() {
            settle(&mut event_loop);
            go.send(()).unwrap();
        }
        event_loop.run().unwrap();
        let allocations = USAGE.get().allocations - before + sender.join().unwrap();
        assert!(allocations <= MESSAGES / 30, "{allocations}");
    }
}

/// Returns the peak for each of `count` items, once it has checked that the memory came back.
fn bytes_each(count: usize, burst: fn(&mut EventLoop, &Handle<Echo>, usize)) -> f64 {
    let mut event_loop = EventLoop::new().unwrap();
    let (owner, mut before) = (event_loop.spawn(Echo), USAGE.get());
    before.peak = before.bytes;
    USAGE.set(before);
    burst(&mut event_loop, &owner, count);
    settle(&mut event_loop);
    let (left, peak) = (USAGE.get().bytes - before.bytes, USAGE.get().peak - before.bytes);
    assert!(left < 512 * KIB as isize && peak > MIB as isize, "{left} bytes are left of {peak}");
    peak as f64 / count as f64
}

fn assert_flat(burst: fn(&mut EventLoop, &Handle<Echo>, usize), most: f64) {
    let [fewer, more] = [100_000, 1_000_000].map(|count| bytes_each(count, burst));
    println!("{fewer:.0} bytes each of 100,000, and {more:.0} of a million");
    assert!(more <= fewer * 1.05 && more < most);
}

#[test]
fn timers_cost_the_same_each_up_to_a_million_and_their_memory_returns() {
    let burst = |event_loop: &mut EventLoop, owner: &Handle<Echo>, count| {
        let set = |_: &mut Echo, cx: &mut Context| {
            (0..count / 2).for_each(|_| _ = cx.set_timer(Duration::ZERO));
            let timers: Vec<_> = (0..count / 2).map(|_| cx.set_timer(PATIENCE)).collect();
            assert!(timers.into_iter().all(|timer| cx.cancel_timer(timer)));
        };
        event_loop.with(owner, set).unwrap();
    };
    assert_flat(burst, 100.0);
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn handlers_cost_the_same_each_up_to_a_million_and_their_memory_returns() {
    struct Mayfly;
    impl Handler for Mayfly {
        fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
            cx.set_timer(PATIENCE);
            cx.stop();
            Ok(())
        }
    }
    let burst = |event_loop: &mut EventLoop, owner: &Handle<Echo>, count| {
        event_loop.with(owner, |_, cx| (0..count).for_each(|_| cx.spawn(Mayfly).address().send(()).unwrap())).unwrap();
    };
    assert_flat(burst, 1000.0);
}
