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
