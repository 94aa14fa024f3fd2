//! Timers, messages and an empty turn: the works where the kernel is not in the way.

use super::cli::{Flags, Work};
use super::figures::{Row, median, sorted};
use maypole::{Address, Context, EventLoop, Handler, Result, TimerId};
use std::task::{self, Waker};
use std::thread;
use std::time::{Duration, Instant};
use tokio::sync::mpsc;

pub const MILLION: usize = 1_000_000;
const DELAY: Duration = Duration::from_micros(2500);
const SAMPLES: usize = 100;
const TURNS: usize = 200_000;
/// maypole's high mark, at which `send_blocking` waits.
const BOUND: usize = 1024;

pub fn compare(work: Work, flags: &Flags) -> Result<Vec<Row>> {
    let row = |name: &str, unit, ours: &dyn Fn() -> _, peer, theirs: &dyn Fn() -> _| {
        Row::in_turns(name, unit, flags.rounds(), &[("maypole", ours), (peer, theirs)])
    };
    let name = &work.name();
    Ok(match work {
        Work::Timers => vec![row(name, "ns", &|| timers(MILLION), "tokio", &tokio_timers)?],
        Work::Lateness => vec![row(name, "µs", &lateness, "tokio", &tokio_lateness)?],
        Work::CrossThread => vec![
            row(name, "ns", &|| cross_thread(usize::MAX), "tokio", &tokio_cross_thread)?,
            row("cross-thread, bounded", "ns", &|| cross_thread(2 * BOUND), "tokio", &tokio_bounded)?,
        ],
        Work::SameThread => vec![
            row(name, "ns", &|| ring(2), "tokio", &|| tokio_ring(2))?,
            row("same-thread, 100 actors", "ns", &|| ring(100), "tokio", &|| tokio_ring(100))?,
        ],
        _ => vec![row(name, "ns", &|| pumps(&mut idle_loop()?), "mio", &mio_polls)?],
    })
}

pub fn nanos_each(operations: usize, work: impl FnOnce() -> Result) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_nanos() as f64 / operations as f64)
}

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

pub struct Idle;

impl Handler for Idle {}

/// Spread over 10 to 70 seconds.
fn timeout(index: usize) -> Duration {
    Duration::from_millis(10_000 + (index as u64 * 7919) % 60_000)
}

/// Sets them all, and then cancels them all.
pub fn timers(count: usize) -> Result<f64> {
    nanos_each(count, || {
        let mut event_loop = EventLoop::new()?;
        let handler = event_loop.spawn(Idle);
        Ok(event_loop.with(&handler, |_, cx| {
            let timers: Vec<_> = (0..count).map(|index| cx.set_timer(timeout(index))).collect();
            assert!(timers.into_iter().all(|timer| cx.cancel_timer(timer)));
        })?)
    })
}

fn tokio_timers() -> Result<f64> {
    nanos_each(MILLION, || {
        runtime()?.block_on(tokio::task::unconstrained(async {
            let mut sleeps: Vec<_> = (0..MILLION).map(|index| Box::pin(tokio::time::sleep(timeout(index)))).collect();
            for sleep in &mut sleeps {
                assert!(sleep.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending());
            }
            Ok(())
        }))
    })
}

/// The median, in microseconds.
fn late_by(mut sleep: impl FnMut() -> Result) -> Result<f64> {
    let sample = |_| Ok((nanos_each(1, &mut sleep)? - DELAY.as_nanos() as f64) / 1000.0);
    Ok(median(&sorted((0..SAMPLES).map(sample).collect::<Result<Vec<_>>>()?)))
}

fn lateness() -> Result<f64> {
    struct Sleeper;
    impl Handler for Sleeper {
        fn on_start(&mut self, cx: &mut Context) -> Result {
            cx.set_timer(DELAY);
            Ok(())
        }
        fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
            cx.stop();
            Ok(())
        }
    }
    let mut event_loop = EventLoop::new()?;
    late_by(|| {
        event_loop.spawn(Sleeper);
        Ok(event_loop.run()?)
    })
}

fn tokio_lateness() -> Result<f64> {
    let runtime = runtime()?;
    late_by(|| {
        runtime.block_on(async { tokio::time::sleep(DELAY).await });
        Ok(())
    })
}

fn cross_thread(limit: usize) -> Result<f64> {
    struct Counter {
        next: usize,
        limit: usize,
    }
    impl Handler<usize> for Counter {
        fn on_message(&mut self, cx: &mut Context<usize>, number: usize) -> Result {
            assert_eq!(number, self.next);
            self.next += 1;
            if self.next == MILLION {
                cx.stop();
            }
            Ok(())
        }
        fn mailbox_limit(&self) -> usize {
            self.limit
        }
    }
    nanos_each(MILLION, || {
        let mut event_loop = EventLoop::new()?;
        let address = event_loop.spawn(Counter { next: 0, limit }).address();
        let send = move |number| if limit == usize::MAX { address.send(number) } else { address.send_blocking(number) };
        thread::spawn(move || (0..MILLION).try_for_each(send));
        Ok(event_loop.run()?)
    })
}

fn tokio_cross_thread() -> Result<f64> {
    nanos_each(MILLION, || {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        thread::spawn(move || (0..MILLION).try_for_each(|number| sender.send(number)));
        runtime()?.block_on(async {
            for number in 0..MILLION {
                assert_eq!(receiver.recv().await, Some(number));
            }
            Ok(())
        })
    })
}

fn tokio_bounded() -> Result<f64> {
    nanos_each(MILLION, || {
        let (sender, mut receiver) = mpsc::channel(BOUND);
        thread::spawn(move || (0..MILLION).try_for_each(|number| sender.blocking_send(number)));
        runtime()?.block_on(async {
            for number in 0..MILLION {
                assert_eq!(receiver.recv().await, Some(number));
            }
            Ok(())
        })
    })
}

/// Actors pass a number round. In a large ring each finds the next at rest.
fn ring(size: usize) -> Result<f64> {
    struct Player(Option<Address<usize>>);
    impl Handler<usize> for Player {
        fn on_message(&mut self, cx: &mut Context<usize>, number: usize) -> Result {
            match &self.0 {
                Some(next) if number < MILLION => next.send(number + 1)?,
                _ => cx.shutdown(),
            }
            Ok(())
        }
    }
    nanos_each(MILLION, || {
        let mut event_loop = EventLoop::new()?;
        let first = event_loop.spawn(Player(None));
        let last = (1..size).fold(first.address(), |next, _| event_loop.spawn(Player(Some(next))).address());
        last.send(0)?;
        event_loop.with(&first, |player, _| player.0 = Some(last))?;
        Ok(event_loop.run()?)
    })
}

fn tokio_ring(size: usize) -> Result<f64> {
    async fn pass(mut inbox: mpsc::UnboundedReceiver<usize>, next: mpsc::UnboundedSender<usize>) {
        while inbox.recv().await.is_some_and(|number| number < MILLION && next.send(number + 1).is_ok()) {}
    }
    nanos_each(MILLION, || {
        runtime()?.block_on(async {
            let (first, inbox) = mpsc::unbounded_channel();
            let last = (1..size).fold(first, |next, _| {
                let (address, inbox) = mpsc::unbounded_channel();
                tokio::spawn(pass(inbox, next));
                address
            });
            last.send(0)?;
            Ok(tokio::spawn(pass(inbox, last)).await?)
        })
    })
}

pub fn idle_loop() -> Result<EventLoop> {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Idle);
    Ok(event_loop)
}

pub fn pumps(event_loop: &mut EventLoop) -> Result<f64> {
    nanos_each(TURNS, || Ok((0..TURNS).try_for_each(|_| event_loop.pump(Duration::from_millis(2)).map(drop))?))
}

fn mio_polls() -> Result<f64> {
    let mut poll = mio::Poll::new()?;
    let mut events = mio::Events::with_capacity(8);
    nanos_each(TURNS, || Ok((0..TURNS).try_for_each(|_| poll.poll(&mut events, Some(Duration::ZERO)))?))
}
