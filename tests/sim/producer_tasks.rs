//! Producers whose items reach their readers by way of tasks.

use crate::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;

const CHUNK: usize = 16 * KIB;

type Then = Box<dyn FnOnce(&mut Cx) + Send>;
type Way = fn(&mut Cx, Then);

const WAYS: [Way; 4] = [
    |cx, then| then(cx),
    |cx, then| _ = cx.spawn_job(|| (), |_| order(then)).unwrap(),
    |cx, then| _ = cx.spawn_request(async { order(then) }),
    |cx, then| {
        let second = |cx: &mut Cx| _ = cx.spawn_future(async { order(then) });
        cx.spawn_job(|| (), |_| order(second)).unwrap();
    },
];

/// Starts a producer of `count` items, and counts them in `items`.
fn produce(
    cx: &mut Cx,
    count: usize,
    items: Arc<AtomicUsize>,
    way: Way,
    then: impl Fn(&mut Cx) + Clone + Send + 'static,
) {
    cx.spawn_producer(move |_| {
        let then = then.clone();
        Poll::Ready((items.fetch_add(1, Relaxed) < count).then(|| order(move |cx| way(cx, Box::new(then)))))
    });
}

/// Returns the count of items, which the producer holds too.
fn feed(sim: &mut Sim, count: usize, way: Way) -> (Peer, Arc<AtomicUsize>) {
    let items = Arc::<AtomicUsize>::default();
    let mut for_client = Some(items.clone());
    sim.host("server", move |event_loop| {
        let mut items = for_client.take();
        event_loop.spawn(Probe::new(move |cx, event| match *event {
            Event::Start => Ok(cx.listen("0.0.0.0:7").map(drop)?),
            Event::Accept(stream, _) => {
                Ok(produce(cx, count, items.take().unwrap(), way, move |cx| cx.write(stream, [1; CHUNK])))
            }
            _ => Ok(()),
        }));
    });
    let client = sim.connect("server:7");
    client.pause();
    sim.run_for(10 * SECOND).unwrap();
    (client, items)
}

#[test]
fn a_client_that_does_not_read_pauses_its_producer_and_later_gets_all() {
    for way in WAYS {
        let mut sim = Sim::new(1);
        let (client, items) = feed(&mut sim, 1000, way);
        assert!(items.load(Relaxed) < 300, "{items:?}");
        client.resume();
        sim.run_until_quiet().unwrap();
        assert_eq!(client.take().len(), 1000 * CHUNK);
    }
}

#[test]
fn an_endless_producer_ends_with_the_client_that_it_feeds() {
    for way in WAYS {
        let mut sim = Sim::new(1);
        let (client, items) = feed(&mut sim, usize::MAX, way);
        client.abort();
        sim.run_until_quiet().unwrap();
        assert_eq!(Arc::strong_count(&items), 1);
    }
}

#[test]
fn a_slow_handler_pauses_a_producer_that_has_no_stream() {
    for way in WAYS {
        let mut sim = Sim::new(1);
        sim.host("server", |_| ());
        let items = Arc::<AtomicUsize>::default();
        sim.with("server", |event_loop| {
            // It takes no mail while it waits for its restart.
            let policy = Restart::new().backoff(60 * SECOND, 60 * SECOND);
            let slow = event_loop.supervise(&policy, || Probe::new(|_, _| Err("not yet".into()))).address();
            let producer = event_loop.spawn(Probe::new(ignore));
            let send = move |_: &mut Cx| slow.send(order(|_| ())).unwrap();
            event_loop.with(&producer, |_, cx| produce(cx, 5000, items.clone(), way, send)).unwrap();
        });
        sim.run_for(30 * SECOND).unwrap();
        assert!((1024..1300).contains(&items.load(Relaxed)), "{items:?}");
    }
}
