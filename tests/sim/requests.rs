//! A handler that starts a request for each message holds its sources back.

use crate::answering::*;
use crate::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;

const ROWS: usize = 12_000;
/// The limit, and the mail that may be waiting when it is reached.
const MOST_AT_ONCE: usize = 4096 + 2 * 1024;

/// A database that stores two rows in a millisecond.
#[derive(Default)]
struct Rows {
    taken: AtomicUsize,
    stored: AtomicUsize,
    peak: AtomicUsize,
}

impl Rows {
    fn store(self: &Arc<Self>) -> Order {
        self.store_at(MS / 2)
    }

    fn store_at(self: &Arc<Self>, time_for_one: Duration) -> Order {
        let rows = self.clone();
        order(move |cx| {
            let waiting = rows.taken.fetch_add(1, SeqCst) + 1 - rows.stored.load(SeqCst);
            rows.peak.fetch_max(waiting, SeqCst);
            let sleep = cx.clock().sleep(time_for_one * waiting as u32);
            cx.spawn_request(async {
                sleep.await;
                order(move |_| _ = rows.stored.fetch_add(1, SeqCst))
            });
        })
    }

    #[track_caller]
    fn assert_all_stored_in_turn(&self) {
        assert_eq!(self.stored.load(SeqCst), ROWS);
        assert!(self.peak.load(SeqCst) <= MOST_AT_ONCE, "{:?}", self.peak);
    }
}

/// Each line of a client becomes a message to its server.
fn forwarding(message: impl Fn(&[u8]) -> Order + 'static) -> Served {
    Served::new(move |cx, _, line| Ok(cx.address().send(message(line)).unwrap()))
}

#[test]
fn a_stream_that_sends_to_it_is_paused() {
    let rows = Arc::<Rows>::default();
    let shared = rows.clone();
    let mut served = forwarding(move |_| shared.store());
    let _client = served.client("row\n".repeat(ROWS));
    served.run_for(20 * SECOND);
    rows.assert_all_stored_in_turn();
}

#[test]
fn so_are_its_producers_and_a_sender_that_waits_for_room() {
    for is_producer in [true, false] {
        let rows = Arc::<Rows>::default();
        let mut served = forwarding(|_| order(|_| ()));
        let shared = rows.clone();
        let mut messages = (0..ROWS).map(move |_| shared.store());
        served.order(|cx| {
            let address = cx.address();
            if is_producer {
                return cx.spawn_producer(move |_| Poll::Ready(messages.next()));
            }
            cx.spawn_future(async move {
                for message in messages {
                    address.send_async(message).await.unwrap();
                }
                order(|_| ())
            })
        });
        served.run_for(20 * SECOND);
        rows.assert_all_stored_in_turn();
    }
}

#[test]
fn requests_that_wait_for_a_later_message_get_it() {
    let waiting = Arc::<std::sync::Mutex<Vec<Reply<()>>>>::default();
    let answered = Arc::<AtomicUsize>::default();
    let counter = answered.clone();
    let mut served = forwarding(move |line| {
        let (waiting, counter) = (waiting.clone(), counter.clone());
        if line == b"answer" {
            return order(move |_| waiting.lock().unwrap().drain(..).for_each(|reply| reply.send(())));
        }
        order(move |cx| {
            let keep = |reply| {
                waiting.lock().unwrap().push(reply);
                order(|_| ())
            };
            let count = move |answer: Result<(), Error>| {
                order(move |_| _ = counter.fetch_add(answer.map_or(0, |()| 1), SeqCst))
            };
            cx.ask(&cx.address(), keep, 60 * SECOND, count);
        })
    });
    // The limit stays as high as the first batch has needed.
    for time in [10 * SECOND, SECOND] {
        let _client = served.client("wait\n".repeat(ROWS) + "answer\n");
        served.run_for(time);
        assert_eq!(answered.swap(0, SeqCst), ROWS);
    }
}

/// Starts a request that ends after `time`.
fn sleeping(time: Duration) -> Order {
    order(move |cx| {
        let sleep = cx.clock().sleep(time);
        cx.spawn_request(async {
            sleep.await;
            order(|_| ())
        });
    })
}

/// Whether a sender that waits for room gets a message to the handler in `time`.
fn is_reached_within(served: &mut Served, time: Duration) -> bool {
    let count = Arc::<AtomicUsize>::default();
    let counter = count.clone();
    served.order(|cx| {
        let address = cx.address();
        cx.spawn_future(async move {
            address.send_async(order(move |_| _ = counter.fetch_add(1, SeqCst))).await.unwrap();
            order(|_| ())
        })
    });
    served.run_for(time);
    count.load(SeqCst) == 1
}

#[test]
fn an_outage_does_not_lift_the_limit_for_good() {
    let rows = Arc::<Rows>::default();
    let shared = rows.clone();
    let mut served = forwarding(move |line| if line == b"row" { shared.store() } else { sleeping(20 * SECOND) });
    let _early = served.client("stuck\n".repeat(ROWS));
    served.run_for(100 * SECOND);
    let _late = served.client("row\n".repeat(ROWS));
    served.run_for(20 * SECOND);
    rows.assert_all_stored_in_turn();
}

#[test]
fn the_requests_of_a_producer_hold_no_sender_back() {
    let mut served = forwarding(|_| order(|_| ()));
    served.order(|cx| cx.spawn_producer(|_| Poll::Ready(Some(sleeping(60 * SECOND)))));
    served.run_for(100 * MS);
    assert!(is_reached_within(&mut served, 100 * MS));
}

#[test]
fn requests_that_end_slowly_hold_a_sender_back_for_five_seconds_at_most() {
    let mut served = forwarding(|_| order(|_| ()));
    served.order(|cx| (0..10_000).for_each(|place| cx.address().send(sleeping(place * 500 * MS)).unwrap()));
    served.run_for(100 * MS);
    assert!(!is_reached_within(&mut served, 100 * MS));
    assert!(is_reached_within(&mut served, 5 * SECOND));
}

#[test]
fn those_turns_do_not_let_many_senders_start_more_than_end() {
    let rows = Arc::<Rows>::default();
    let shared = rows.clone();
    let mut served = forwarding(move |_| shared.store_at(50 * MS));
    let _clients = Vec::from_iter((0..500).map(|_| served.client("row\n".repeat(1000))));
    served.run_for(120 * SECOND);
    assert!(rows.stored.load(SeqCst) > 2000);
    assert!(rows.peak.load(SeqCst) <= 3 * 4096, "{:?}", rows.peak);
}
