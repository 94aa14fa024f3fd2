//! Producers' backpressure, and the tokio bridge without a runtime.

use crate::prelude::*;
use maypole_handlers::tokio::Bridge;
use std::task::Poll;

fn with_probe() -> (Sim, Address<Order>) {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none());
    sim.host("server", |event_loop| _ = event_loop.spawn(Probe::new(echo)));
    let probe = sim.with("server", |event_loop| event_loop.spawn(Probe::new(echo)).address()).unwrap();
    (sim, probe)
}

#[test]
fn a_producer_waits_for_a_queue_that_its_messages_fill_and_ends_when_cancelled() {
    let (mut sim, probe) = with_probe();
    let listener = sim.listen(9);
    let (report, task) = std::sync::mpsc::channel();
    let (count, made) = std::sync::mpsc::channel();
    let start = move |cx: &mut Cx| {
        let stream = cx.connect("tester:9");
        let next = move |_: &mut std::task::Context<'_>| {
            count.send(()).unwrap();
            Poll::Ready(Some(order(move |cx| cx.write(stream, [0; KIB]))))
        };
        report.send(cx.spawn_producer(next)).unwrap();
    };
    probe.send(order(start)).unwrap();
    let mut peer = None;
    let is_connected = |_: &Sim| {
        peer = listener.accept();
        peer.is_some()
    };
    sim.run_until(SECOND, is_connected).unwrap();
    let peer = peer.unwrap();
    peer.pause();
    sim.run_for(SECOND).unwrap();
    let before = made.try_iter().count();
    assert!((65..2000).contains(&before), "{before}");

    let task = task.recv().unwrap();
    probe.send(order(move |cx| assert!(cx.cancel_task(task)))).unwrap();
    sim.run_for(SECOND).unwrap();
    peer.resume();
    sim.run_until_quiet().unwrap();
    assert_eq!((peer.take().len(), made.try_iter().count()), (before * KIB, 0));
}

#[test]
fn a_producer_waits_for_a_mailbox_that_its_messages_fill() {
    let (mut sim, probe) = with_probe();
    let (report, received) = std::sync::mpsc::channel();
    let start = move |cx: &mut Cx| {
        let mut small = Probe::new(ignore);
        small.mailbox_limit = 4;
        let small = cx.spawn(small).address();
        let mut numbers = 0..1000;
        cx.spawn_producer(move |_| {
            Poll::Ready(numbers.next().map(|number| {
                let small = small.clone();
                let report = report.clone();
                order(move |_| small.send(order(move |_| report.send(number).unwrap())).unwrap())
            }))
        });
    };
    probe.send(order(start)).unwrap();
    sim.run_until_quiet().unwrap();
    assert!(received.try_iter().eq(0..1000));
}

#[test]
fn the_bridge_polls_a_future_on_the_simulated_loop_and_names_what_cannot_be_simulated() {
    let (mut sim, probe) = with_probe();
    let (report, results) = std::sync::mpsc::channel();
    let start = move |cx: &mut Cx| {
        let note = move |text: String| {
            report.send(text).unwrap();
            order(|_| ())
        };
        let [item, done, failed] = [note.clone(), note.clone(), note];
        let me = cx.address();
        let produce = async move |items: tokio::sync::mpsc::Sender<String>| {
            for _ in 0..100 {
                items.send(me.request(|reply| order(|_| reply.send("asked".into()))).await.unwrap()).await.unwrap();
            }
        };
        Bridge::new().spawn_producer(cx, produce, item, move |outcome| done(format!("{outcome:?}")));
        let sleep = async { tokio::time::sleep(SECOND).await };
        Bridge::new().spawn(cx, sleep, move |outcome| failed(outcome.unwrap_err().to_string()));
    };
    probe.send(order(start)).unwrap();
    sim.run_until_quiet().unwrap();
    let results: Vec<_> = results.try_iter().collect();
    assert!(results[0].starts_with("a future, in a simulation with no tokio runtime, panicked"), "{}", results[0]);
    assert_eq!(results[1..], [&["asked"; 100][..], &["Ok(())"]].concat());
}

#[test]
fn a_flush_does_not_wait_for_later_writes() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().latency(10 * MS..=10 * MS));
    let server = crate::server::Server::new(&mut sim, StreamOptions::new(), ignore);
    let (_client, stream) = server.accept(&mut sim);
    let (sender, queued) = std::sync::mpsc::channel();
    server.call(&mut sim, |cx| {
        cx.write(stream, pattern(8 * MIB));
        let flushed = cx.flushed(stream).unwrap();
        cx.spawn_future(async move { (flushed.await, order(move |cx| sender.send(cx.queued(stream)).unwrap())).1 })
    });
    sim.run_for(MS).unwrap();
    server.call(&mut sim, |cx| cx.write(stream, pattern(8 * MIB)));
    sim.run_until_quiet().unwrap();
    let queued = queued.try_recv().unwrap();
    assert!((4 * MIB..=8 * MIB).contains(&queued), "{queued}");
}

#[test]
fn a_shutdown_waits_for_a_producer_that_a_full_queue_holds_back() {
    let mut served = crate::answering::Served::new(|_, _, _| Ok(()));
    let listener = served.sim.listen(1);
    let sink = served.order(|cx| cx.connect("tester:1"));
    served.run_for(SECOND);
    let reader = listener.accept().unwrap();
    reader.pause();
    let mut items = (0..100).map(move |_| crate::answering::reply(sink, vec![0; 100 * KIB]));
    served.order(|cx| cx.spawn_producer(move |_| Poll::Ready(items.next())));
    served.run_for(SECOND);
    served.order(|cx| cx.shutdown());
    served.run_for(SECOND);
    reader.resume();
    served.run_for(SECOND);
    assert!(reader.has_eof());
    assert_eq!(reader.take().len(), 100 * 100 * KIB);
}
