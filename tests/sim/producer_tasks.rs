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

/// Has `start` make a producer for a client that does not read. Returns the count of items, which that holds too.
fn serve(
    sim: &mut Sim,
    start: impl Fn(&mut Cx, StreamId, Arc<AtomicUsize>) + Copy + 'static,
) -> (Peer, Arc<AtomicUsize>) {
    let items = Arc::<AtomicUsize>::default();
    let mut for_client = Some(items.clone());
    sim.host("server", move |event_loop| {
        let mut items = for_client.take();
        event_loop.spawn(Probe::new(move |cx, event| match *event {
            Event::Start => Ok(cx.listen("0.0.0.0:7").map(drop)?),
            Event::Accept(stream, _) => Ok(start(cx, stream, items.take().unwrap())),
            _ => Ok(()),
        }));
    });
    let client = sim.connect("server:7");
    client.pause();
    sim.run_for(10 * SECOND).unwrap();
    (client, items)
}

fn feed(sim: &mut Sim, count: usize, way: Way) -> (Peer, Arc<AtomicUsize>) {
    serve(sim, move |cx, stream, items| produce(cx, count, items, way, move |cx| cx.write(stream, [1; CHUNK])))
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

/// Two clients, the first of which does not read.
fn two_clients(sim: &mut Sim) -> ([Peer; 2], Handle<Probe, Order>, Vec<StreamId>) {
    let streams = std::rc::Rc::new(std::cell::RefCell::new(Vec::new()));
    let accepted = streams.clone();
    sim.host("server", |_| ());
    let probe = Probe::new(move |cx, event| match *event {
        Event::Start => Ok(cx.listen("0.0.0.0:7").map(drop)?),
        Event::Accept(stream, _) => Ok(accepted.borrow_mut().push(stream)),
        _ => Ok(()),
    });
    let probe = sim.with("server", |event_loop| event_loop.spawn(probe)).unwrap();
    let clients = [(); 2].map(|()| {
        sim.run_for(SECOND).unwrap();
        sim.connect("server:7")
    });
    clients[0].pause();
    sim.run_for(SECOND).unwrap();
    (clients, probe, streams.take())
}

#[test]
fn a_client_that_does_not_read_its_results_does_not_stop_a_shared_producer() {
    let mut sim = Sim::new(1);
    let (clients, probe, streams) = two_clients(&mut sim);
    let to_all = move |cx: &mut Cx| streams.iter().for_each(|&stream| cx.write(stream, [1; CHUNK]));
    let start = |_: &mut _, cx: &mut Cx| produce(cx, 1000, Arc::default(), WAYS[1], to_all);
    sim.with("server", |event_loop| event_loop.with(&probe, start).unwrap());
    sim.run_for(20 * SECOND).unwrap();
    assert_eq!(clients[1].take().len(), 1000 * CHUNK);
}

#[test]
fn a_late_result_for_a_client_that_has_left_does_not_end_the_producer_that_it_started() {
    let mut sim = Sim::new(1);
    let (client, items) = serve(&mut sim, |cx, stream, items| {
        let mut first = Some(order(move |cx| {
            let sleep = cx.clock().sleep(20 * SECOND);
            cx.spawn_future(async move {
                sleep.await;
                order(move |cx| cx.write(stream, "late"))
            });
        }));
        cx.spawn_producer(move |_| {
            items.fetch_add(1, Relaxed);
            first.take().map_or(Poll::Pending, |item| Poll::Ready(Some(item)))
        });
    });
    client.abort();
    sim.run_for(20 * SECOND).unwrap();
    assert_eq!(Arc::strong_count(&items), 2);
}
