//! Timers through a real loop, on a virtual clock.

use crate::base::error::Result;
use crate::base::id::TimerId;
use crate::driver::TimeSource as Clock;
use crate::event_loop::EventLoop;
use crate::runtime::context::Context;
use crate::runtime::handler::Handler;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

const MS: Duration = Duration::from_millis(1);

type Start = Box<dyn FnOnce(&mut Context<u32>, &Clock)>;
/// Also gets how many ticks there have been, this one included.
type OnTick = Box<dyn FnMut(&mut Context<u32>, &Clock, Tick, usize)>;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Tick {
    Timer(TimerId),
    Message(u32),
}

struct Script {
    clock: Clock,
    epoch: Instant,
    start: Option<Start>,
    on_tick: OnTick,
    ticks: Rc<RefCell<Vec<(u128, Tick)>>>,
}

impl Script {
    fn tick(&mut self, cx: &mut Context<u32>, tick: Tick) -> Result {
        self.ticks.borrow_mut().push(((cx.now() - self.epoch).as_millis(), tick));
        (self.on_tick)(cx, &self.clock, tick, self.ticks.borrow().len());
        Ok(())
    }
}

impl Handler<u32> for Script {
    fn on_start(&mut self, cx: &mut Context<u32>) -> Result {
        self.start.take().unwrap()(cx, &self.clock);
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context<u32>, timer: TimerId) -> Result {
        self.tick(cx, Tick::Timer(timer))
    }

    fn on_message(&mut self, cx: &mut Context<u32>, message: u32) -> Result {
        self.tick(cx, Tick::Message(message))
    }
}

/// Runs until `count` ticks have come, and returns the millisecond and the kind of each.
fn ticks(
    count: usize,
    start: impl FnOnce(&mut Context<u32>, &Clock) + 'static,
    mut on_tick: impl FnMut(&mut Context<u32>, &Clock, Tick, usize) + 'static,
) -> (Vec<u128>, Vec<Tick>) {
    let clock = Clock::new_virtual();
    let ticks = Rc::default();
    let mut event_loop = EventLoop::builder().build_with(clock.clone()).unwrap();
    let on_tick: OnTick = Box::new(
        move |cx, clock, tick, so_far| {
            if so_far == count { cx.stop() } else { on_tick(cx, clock, tick, so_far) }
        },
    );
    event_loop.spawn(Script {
        epoch: clock.now(),
        clock,
        start: Some(Box::new(start)),
        on_tick,
        ticks: Rc::clone(&ticks),
    });
    event_loop.run().unwrap();
    ticks.take().into_iter().unzip()
}

fn just_record(_: &mut Context<u32>, _: &Clock, _: Tick, _: usize) {}

fn every_10_ms(cx: &mut Context<u32>, _: &Clock) {
    cx.set_interval(10 * MS);
}

#[test]
fn a_timer_set_after_a_long_callback_is_not_early() {
    let start = |cx: &mut Context<u32>, clock: &Clock| {
        clock.advance(500 * MS);
        cx.set_timer(200 * MS);
    };
    assert_eq!(ticks(1, start, just_record).0, [700]);
}

#[test]
fn a_period_does_not_drift_with_the_work_done() {
    let (times, _) = ticks(100, every_10_ms, |_, clock, _, _| clock.advance(3 * MS));
    assert_eq!(times, (1..=100).map(|tick| tick * 10).collect::<Vec<_>>());
}

#[test]
fn an_overdue_repeating_timer_fires_once_and_keeps_its_phase() {
    let stall =
        |_: &mut Context<u32>, clock: &Clock, _, tick| clock.advance(if tick == 1 { 95 * MS } else { Duration::ZERO });
    assert_eq!(ticks(4, every_10_ms, stall).0, [10, 105, 110, 120]);
}

#[test]
fn timers_with_one_deadline_fire_in_creation_order() {
    let start = |cx: &mut Context<u32>, _: &Clock| {
        // Freed slots are reused last first, so slot order is not creation order.
        let spent: Vec<_> = (0..500).map(|_| cx.set_timer(MS)).collect();
        for timer in spent {
            assert!(cx.cancel_timer(timer));
        }
        for number in 0..1000 {
            cx.send_after(5 * MS, number);
        }
    };
    assert_eq!(ticks(1000, start, just_record).1, (0..1000).map(Tick::Message).collect::<Vec<_>>());
}

#[test]
fn a_timer_cancelled_earlier_in_the_same_turn_does_not_fire() {
    let victim = Rc::new(RefCell::new(None));
    let slot = victim.clone();
    let start = move |cx: &mut Context<u32>, _: &Clock| {
        cx.send_after(MS, 1);
        slot.replace(Some(cx.send_after(MS, 2)));
        cx.send_after(MS, 3);
    };
    let (_, received) = ticks(2, start, move |cx, _, _, _| assert!(cx.cancel_timer(victim.take().unwrap())));
    assert_eq!(received, [Tick::Message(1), Tick::Message(3)]);
}

#[test]
fn a_timer_can_be_reset_from_its_own_callback_but_not_after_it() {
    let mut first = None;
    let on_tick = move |cx: &mut Context<u32>, _: &Clock, tick, so_far| match (tick, so_far) {
        (Tick::Timer(timer), 1) => assert!(cx.reset_timer(*first.insert(timer), 7 * MS)),
        (_, 2) => _ = cx.send_after(MS, 0),
        _ => {
            assert!(!cx.reset_timer(first.unwrap(), MS) && !cx.cancel_timer(first.unwrap()));
            cx.send_after(100 * MS, 0);
        }
    };
    assert_eq!(ticks(4, |cx, _| _ = cx.set_timer(MS), on_tick).0, [1, 8, 9, 109]);
}

#[test]
fn a_reset_moves_a_repeating_timer_with_its_message() {
    let start = |cx: &mut Context<u32>, _: &Clock| {
        let timer = cx.send_every(10 * MS, || 7);
        cx.reset_timer(timer, 25 * MS);
    };
    assert_eq!(ticks(3, start, just_record), (vec![25, 35, 45], vec![Tick::Message(7); 3]));
}

#[test]
fn the_longest_duration_never_fires() {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
    let start = |cx: &mut Context<u32>, _: &Clock| {
        cx.set_timer(Duration::MAX);
        cx.set_interval(Duration::MAX);
        cx.send_every(Duration::from_secs(u64::MAX / 4), || 0);
        let put_off = cx.set_timer(MS);
        assert!(cx.reset_timer(put_off, Duration::MAX));
        let once = cx.send_every(Duration::MAX, || 1);
        cx.reset_timer(once, MS);
        cx.send_after(CENTURY, 2);
    };
    assert_eq!(ticks(2, start, just_record).1, [Tick::Message(1), Tick::Message(2)]);
}

#[test]
fn a_timer_that_is_set_again_and_again_for_now_starves_no_other() {
    let start = |cx: &mut Context<u32>, _: &Clock| _ = (cx.set_timer(MS), cx.send_after(5 * MS, 7));

    let (_, kinds) = ticks(10, start, move |cx, clock, tick, _| {
        clock.advance(MS);
        if matches!(tick, Tick::Timer(_)) {
            cx.set_timer(Duration::ZERO);
        }
    });
    assert!(kinds.contains(&Tick::Message(7)), "{kinds:?}");
}

#[test]
fn a_repeating_message_can_count_its_ticks() {
    let start = |cx: &mut Context<u32>, _: &Clock| {
        let mut numbers = 1..;
        cx.send_every(MS, move || numbers.next().unwrap());
    };
    assert_eq!(ticks(3, start, just_record).1, [1, 2, 3].map(Tick::Message));
}
