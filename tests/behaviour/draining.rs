//! A graceful shutdown with other threads: every message that was accepted is delivered.

use crate::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

struct Worker;

impl Handler<Order> for Worker {
    fn on_message(&mut self, cx: &mut Cx, Order(code): Order) -> Result {
        Ok(code(cx))
    }
}

#[test]
fn messages_go_on_from_loop_to_loop_until_none_is_left() {
    fn hop(workers: Arc<[Address<Order>]>, left: usize, count: Arc<AtomicUsize>) -> Order {
        order(move |_| match left {
            0 => _ = count.fetch_add(1, SeqCst),
            _ => workers[left % workers.len()].send(hop(workers.clone(), left - 1, count)).unwrap(),
        })
    }
    for round in 0..50 {
        let mut group = EventLoop::builder().grace(Duration::MAX).build_group(4).unwrap();
        // A loop that has nothing to do, even the first, is not waited for.
        let idle = round % 4;
        let workers = group.each(move |index, event_loop| (index != idle).then(|| event_loop.spawn(Worker).address()));
        let workers: Arc<[_]> = workers.into_iter().flatten().collect();
        let count = Arc::<AtomicUsize>::default();
        for _ in 0..=round {
            workers[0].send(hop(workers.clone(), 20, count.clone())).unwrap();
        }
        group.shutdown_handle().shutdown();
        group.run().unwrap();
        assert_eq!(count.load(SeqCst), round + 1);
    }
}

#[test]
fn a_thread_that_never_stops_sending_is_refused_and_loses_nothing_that_was_accepted() {
    for stops_at_once in [false, true] {
        let mut event_loop = EventLoop::builder().grace(Duration::MAX).build().unwrap();
        let address = if stops_at_once {
            event_loop.spawn(Probe::new(echo)).address()
        } else {
            event_loop.spawn(Worker).address()
        };
        let count = Arc::<AtomicUsize>::default();
        let shared = count.clone();
        let message = move || {
            let count = shared.clone();
            order(move |cx| {
                thread::yield_now();
                if count.fetch_add(1, SeqCst) == 3000 {
                    cx.shutdown();
                }
            })
        };
        let sender = thread::spawn(move || (0..).take_while(|_| address.send_blocking(message()).is_ok()).count());
        event_loop.run().unwrap();
        assert_eq!(sender.join().unwrap(), count.load(SeqCst));
    }
}

#[test]
fn a_conversation_that_never_ends_is_ended_at_the_cutoff() {
    fn bounce(other: Address<Order>) -> Order {
        order(move |cx| _ = other.send(bounce(cx.address())))
    }
    let mut sim = sim::Sim::new(1);
    sim.pumped_host("host", EventLoop::builder(), |event_loop| {
        let [one, other] = [(); 2].map(|()| event_loop.spawn(Worker).address());
        one.send(bounce(other)).unwrap();
        event_loop.shutdown_handle().shutdown();
    });
    let mut frames = 0;
    while sim.with("host", |event_loop| event_loop.pump(Duration::ZERO)).unwrap().unwrap() != Status::Finished {
        sim.run_for(10 * MS).unwrap();
        frames += 1;
    }
    assert!((400..450).contains(&frames), "{frames}");
}

#[test]
fn a_background_handler_gets_the_last_messages_of_the_others() {
    let mut event_loop = EventLoop::new().unwrap();
    let journal = event_loop.spawn(Worker);
    event_loop.with(&journal, |_, cx| cx.run_in_background()).unwrap();
    let (log, logged) = mpsc::channel();
    event_loop.spawn(Probe::new(move |cx, event| {
        if let Event::Stop = event {
            for log in std::iter::repeat_n(log.clone(), 5000) {
                journal.address().send(order(move |_| log.send(()).unwrap())).unwrap();
            }
        }
        Ok(cx.stop())
    }));
    event_loop.run().unwrap();
    assert_eq!(logged.try_iter().count(), 5000);
}

#[test]
fn a_pipe_that_can_only_be_read_closes_after_the_results_of_its_input() {
    struct Tool(mpsc::Sender<usize>);
    impl Handler<usize> for Tool {
        fn on_start(&mut self, cx: &mut Context<usize>) -> Result {
            let input = cx.open_pipe(Pipe::reader(io::Cursor::new("line\n".repeat(1000))))?;
            Ok(cx.set_framing(input, framing::Lines::new(9)))
        }

        fn on_read(&mut self, cx: &mut Context<usize>, _: StreamId, line: &[u8]) -> Result {
            let line = line.to_vec();
            Ok(cx.spawn_job(move || line.len(), Result::unwrap).map(drop)?)
        }

        fn on_message(&mut self, _: &mut Context<usize>, len: usize) -> Result {
            Ok(self.0.send(len)?)
        }

        fn on_close(&mut self, cx: &mut Context<usize>, _: StreamId, _: Closed) -> Result {
            Ok(cx.stop())
        }
    }
    let (report, lengths) = mpsc::channel();
    let mut event_loop = EventLoop::new().unwrap();
    event_loop.spawn(Tool(report));
    event_loop.run().unwrap();
    assert_eq!(lengths.try_iter().sum::<usize>(), 4000);
}

#[test]
fn a_job_that_a_late_message_starts_on_another_loop_can_report_back() {
    for _ in 0..20 {
        let mut group = Group::new(2).unwrap();
        let [first, second] = group.each(|_, event_loop| event_loop.spawn(Worker).address()).try_into().unwrap();
        let (log, logged) = mpsc::channel();
        let home = first.clone();
        let report = move || home.send(order(move |_| log.send(()).unwrap())).unwrap();
        let pass_on = order(move |_| second.send(order(|cx| _ = cx.spawn_job(report, |_| order(|_| ())))).unwrap());
        first.send(order(|cx| _ = cx.spawn_job(thread::yield_now, |_| pass_on))).unwrap();
        group.shutdown_handle().shutdown();
        group.run().unwrap();
        logged.try_recv().unwrap();
    }
}

#[test]
fn a_recorded_loop_delivers_what_another_thread_sent_just_before_the_shutdown() {
    struct Counter(mpsc::Sender<u8>);
    impl Handler<u8> for Counter {
        fn on_start(&mut self, cx: &mut Context<u8>) -> Result {
            let address = cx.address();
            thread::spawn(move || (0..100).for_each(|number| address.send(number).unwrap())).join().unwrap();
            Ok(cx.shutdown())
        }

        fn on_message(&mut self, _: &mut Context<u8>, number: u8) -> Result {
            Ok(self.0.send(number)?)
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.rec");
    for builder in [EventLoop::builder().record(&path), EventLoop::builder().replay(&path)] {
        let builder = builder.record_encoding(|number: &u8| Ok(vec![*number]), |bytes| Ok(bytes[0]));
        let (log, logged) = mpsc::channel();
        let mut event_loop = builder.build().unwrap();
        event_loop.spawn(Counter(log));
        event_loop.run().unwrap();
        assert_eq!(logged.try_iter().count(), 100);
    }
}

#[test]
fn a_host_can_let_a_handler_drain_between_two_pumps() {
    let mut event_loop = EventLoop::builder().grace(Duration::MAX).build().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    event_loop.shutdown_handle().shutdown();
    assert_eq!(event_loop.pump(PATIENCE).unwrap(), Status::Idle);
    event_loop.with(&probe, |_, cx| cx.stop_when_drained()).unwrap();
    assert_eq!(event_loop.pump(PATIENCE).unwrap(), Status::Finished);
}
