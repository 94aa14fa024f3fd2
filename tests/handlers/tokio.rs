//! The bridge to tokio. `interop/` has Redis, and `sim/producers.rs` the simulator.

use crate::prelude::*;
use maypole_handlers::tokio::Bridge;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::Sender;

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).thread_name("mine").enable_all().build().unwrap()
}

async fn thread_name() -> String {
    tokio::time::sleep(MS).await;
    thread::current().name().unwrap().into()
}

#[test]
fn a_future_runs_on_the_shared_runtime_or_the_users() {
    let rig = Rig::new(ignore);
    assert_eq!(rig.task(|cx, done| Bridge::new().spawn(cx, thread_name(), done)).unwrap(), "maypole-tokio");
    let runtime = runtime();
    let bridge = Bridge::with_runtime(runtime.handle().clone());
    let same = bridge.clone();
    assert_eq!(rig.task(move |cx, done| bridge.spawn(cx, thread_name(), done)).unwrap(), "mine");
    drop(runtime);
    assert_eq!(rig.task(move |cx, done| same.spawn(cx, thread_name(), done)).unwrap_err().kind(), ErrorKind::Gone);
}

#[test]
fn a_panic_is_an_error_that_follows_the_items_before_it() {
    let rig = Rig::new(ignore);
    let error = rig.task(|cx, done| Bridge::new().spawn(cx, async { panic!("oh") }, done)).unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Panic, "a tokio task panicked: oh"));

    let (report, items) = mpsc::channel();
    let produce = async |items: Sender<usize>| {
        for item in 0..100 {
            items.send(item).await.unwrap();
        }
        // The stream ends with the future, whatever becomes of its sender.
        std::mem::forget(items);
        panic!("oh")
    };
    let note = move |item| {
        let report = report.clone();
        order(move |_| report.send(item).unwrap())
    };
    let outcome = rig.task(move |cx, done| Bridge::new().spawn_producer(cx, produce, note, done));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Panic);
    assert!(items.try_iter().eq(0..100));
}

#[test]
fn a_task_is_aborted_when_it_is_cancelled_and_when_its_owner_stops_or_panics() {
    let endings: [fn(&mut Cx, TaskId); 3] =
        [|cx, task| assert!(cx.cancel_task(task)), |cx, _| cx.stop(), |_, _| panic!("the owner")];
    for end in endings {
        let rig = Rig::new(ignore);
        let child = rig.order(|cx| cx.spawn(Probe::new(ignore)).address());
        let (alive, signs) = mpsc::channel();
        let wait = async move {
            alive.send(()).unwrap();
            std::future::pending::<()>().await;
            drop(alive);
        };
        let (report, task) = mpsc::channel();
        let start = move |cx: &mut Cx| report.send(Bridge::new().spawn(cx, wait, |_| unreachable!())).unwrap();
        child.send(order(start)).unwrap();
        signs.recv_timeout(PATIENCE).unwrap();
        let task = task.recv().unwrap();
        child.send(order(move |cx| end(cx, task))).unwrap();
        assert_eq!(signs.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    }
}

#[test]
fn a_client_that_does_not_read_stops_the_tokio_task_that_feeds_it() {
    const BLOCKS: usize = 2000;
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let sent = Arc::new(AtomicUsize::new(0));
    let count = sent.clone();
    let (report, is_full) = mpsc::channel();
    let produce = async move |blocks: Sender<Vec<u8>>| {
        for _ in 0..BLOCKS {
            let permit = loop {
                match tokio::time::timeout(100 * MS, blocks.reserve()).await {
                    Ok(permit) => break permit.unwrap(),
                    Err(_) => _ = report.send(()),
                }
            };
            permit.send(vec![7; 16 * KIB]);
            count.fetch_add(1, SeqCst);
        }
    };
    let write = move |block| order(move |cx| cx.write(stream, block));
    rig.order(move |cx| Bridge::new().spawn_producer(cx, produce, write, move |_| order(move |cx| cx.close(stream))));
    is_full.recv_timeout(PATIENCE).unwrap();
    assert!(sent.load(SeqCst) < BLOCKS / 4);
    assert!(rig.order(move |cx| cx.queued(stream)) <= 80 * KIB);
    assert_eq!(read_all(client).len(), BLOCKS * 16 * KIB);
}

#[test]
fn tokio_tasks_send_without_overflowing_a_mailbox_and_ask() {
    let rig = Rig::new(ignore);
    let small = rig.order(|cx| {
        let mut probe = Probe::new(ignore);
        probe.mailbox_limit = 4;
        cx.spawn(probe).address()
    });
    let count = Arc::new(AtomicUsize::new(0));
    let send = async || {
        for _ in 0..5000 {
            let count = count.clone();
            small.send_async(order(move |_| _ = count.fetch_add(1, SeqCst))).await.unwrap();
        }
    };
    let id = runtime().block_on(async {
        futures_util::future::join(send(), send()).await;
        small.request(|reply| order(|cx| reply.send(cx.id()))).await.unwrap()
    });
    assert_eq!((id, count.load(SeqCst)), (small.id(), 10_000));
    drop(rig);
    assert!(matches!(runtime().block_on(small.send_async(order(|_| ()))), Err(SendError::Gone(_))));
}

#[test]
fn the_bridge_works_in_a_pump_and_in_a_loop_that_runs_inside_block_on() {
    for is_pumped in [false, true] {
        let runtime = runtime();
        let (report, items) = mpsc::channel();
        runtime.block_on(async {
            let mut event_loop = EventLoop::new().unwrap();
            let probe = event_loop.spawn(Probe::new(ignore));
            let produce = async |items: Sender<usize>| {
                for item in 0..1000 {
                    items.send(item).await.unwrap();
                }
            };
            let note = move |item| report.send(item).map(|()| order(|_| ())).unwrap();
            let bridge = Bridge::with_runtime(runtime.handle().clone());
            event_loop
                .with(&probe, |_, cx| bridge.spawn_producer(cx, produce, note, |_| order(|cx| cx.stop())))
                .unwrap();
            if is_pumped {
                while event_loop.pump(MS).unwrap() != Status::Finished {}
            } else {
                event_loop.run().unwrap();
            }
        });
        assert!(items.try_iter().eq(0..1000));
    }
}

#[test]
fn a_replay_has_the_recorded_results_and_starts_no_task() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.rec");
    let run = |builder: maypole::Builder, answer: &'static str| {
        let (report, results) = mpsc::channel();
        let mut event_loop = builder.build().unwrap();
        event_loop.spawn(Probe::new(move |cx, event| {
            if let Event::Start = event {
                let report = report.clone();
                let query = async move { thread_name().await + answer };
                Bridge::new().spawn(cx, query, move |first| {
                    order(move |cx| {
                        Bridge::new().spawn(cx, async move { panic!("{answer}") }, move |second: Result<(), _>| {
                            report.send(format!("{first:?} {second:?}")).unwrap();
                            order(|cx| cx.stop())
                        });
                    })
                });
            }
            Ok(())
        }));
        event_loop.run().unwrap();
        results.try_recv().unwrap()
    };
    let recorded = run(EventLoop::builder().record(&path), " then");
    assert_eq!(recorded, r#"Ok("maypole-tokio then") Err(a tokio task panicked:  then)"#);
    assert_eq!(run(EventLoop::builder().replay(&path), " now"), recorded);
}

#[test]
fn a_shutdown_waits_for_a_result() {
    let (report, results) = mpsc::channel();
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(|cx, event| {
        Ok(if matches!(event, Event::Shutdown) {
            cx.stop_when_drained()
        })
    }));
    let query = async { tokio::time::sleep(50 * MS).await };
    let start = |_: &mut _, cx: &mut Cx| {
        Bridge::new().spawn(cx, query, |result| order(move |_| report.send(result.is_ok()).unwrap()));
        cx.shutdown();
    };
    event_loop.with(&probe, start).unwrap();
    event_loop.run().unwrap();
    assert_eq!(results.try_recv(), Ok(true));
}
