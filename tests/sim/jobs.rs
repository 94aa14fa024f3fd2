//! Jobs under load: who is paused for them, and when their results come.

use crate::answering::*;
use crate::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::Poll;

fn worker(builder: Builder) -> Served {
    Served::with(builder, StreamOptions::new(), |_, _, _| Ok(()))
}

/// A message that starts a job, whose result is counted.
fn start_job(done: &Arc<AtomicUsize>) -> Order {
    let done = done.clone();
    order(|cx| _ = cx.spawn_job(|| (), |_| order(move |_| _ = done.fetch_add(1, SeqCst))).unwrap())
}

#[test]
fn results_do_not_pile_up_behind_a_backlog_of_messages() {
    let mut served = worker(EventLoop::builder());
    let waiting = Arc::<AtomicUsize>::default();
    let (report, peaks) = mpsc::channel();
    for _ in 0..10_000 {
        let (made, taken, report) = (waiting.clone(), waiting.clone(), report.clone());
        let job = move || made.fetch_add(1, SeqCst);
        let take = order(move |_| report.send(taken.fetch_sub(1, SeqCst)).unwrap());
        served.handle.address().send(order(|cx| _ = cx.spawn_job(job, |_| take).unwrap())).unwrap();
    }
    served.run_for(20 * SECOND);
    let peaks = Vec::from_iter(peaks.try_iter());
    assert_eq!(peaks.len(), 10_000);
    assert!(peaks.iter().all(|&peak| peak <= 8), "{:?}", peaks.iter().max());
}

#[test]
fn the_results_of_files_overtake_a_backlog_in_their_order() {
    let mut served = worker(EventLoop::builder().job_limit(16));
    let (report, results) = mpsc::channel();
    let last_message = report.clone();
    for number in 0..200 {
        let report = report.clone();
        let done = move |_| order(move |_| report.send(Some(number)).unwrap());
        served.handle.address().send(order(move |cx| _ = cx.write_file("state", [number], done).unwrap())).unwrap();
    }
    served.handle.address().send(order(move |_| last_message.send(None).unwrap())).unwrap();
    served.run_for(20 * SECOND);
    let results = Vec::from_iter(results.try_iter());
    assert!(results.iter().flatten().copied().eq(0..200));
    assert!(results.iter().position(Option::is_none) > Some(100), "{results:?}");
}

#[test]
fn a_result_never_overtakes_what_its_job_has_sent() {
    let mut served = worker(EventLoop::builder().job_limit(16));
    let (report, results) = mpsc::channel();
    for _ in 0..200 {
        let (address, report, sent) = (served.handle.address(), report.clone(), Arc::<AtomicUsize>::default());
        let heard = sent.clone();
        let job = move || address.send(order(move |_| sent.store(1, SeqCst))).unwrap();
        let done = move |_| order(move |_| report.send(heard.load(SeqCst)).unwrap());
        served.handle.address().send(order(|cx| _ = cx.spawn_job(job, done).unwrap())).unwrap();
    }
    served.run_for(20 * SECOND);
    assert_eq!(Vec::from_iter(results.try_iter()), [1; 200]);
}

#[test]
fn a_producer_waits_for_the_jobs_that_its_messages_start() {
    fn produce(cx: &mut Cx, done: &Arc<AtomicUsize>) {
        let done = done.clone();
        let mut items = (0..20_000).map(move |_| start_job(&done));
        cx.spawn_producer(move |_| Poll::Ready(items.next()));
    }
    for is_for_client in [false, true] {
        let done = Arc::default();
        let shared = Arc::clone(&done);
        let mut served = Served::new(move |cx, _, _| Ok(produce(cx, &shared)));
        let _client = is_for_client.then(|| served.client("go\n"));
        if !is_for_client {
            served.order(|cx| produce(cx, &done));
        }
        served.run_for(30 * SECOND);
        assert_eq!(done.load(SeqCst), 20_000);
    }
}

#[test]
fn a_mailbox_waits_for_the_files_that_its_messages_read() {
    let mut served = worker(EventLoop::builder());
    let under_way = Arc::<AtomicUsize>::default();
    let (report, peaks) = mpsc::channel();
    for number in 0..3000 {
        let (under_way, report) = (under_way.clone(), report.clone());
        let read = order(move |cx| {
            under_way.fetch_add(1, SeqCst);
            let take = order(move |_| report.send(under_way.fetch_sub(1, SeqCst)).unwrap());
            cx.read_file(number.to_string(), 1 << 20, |_| take).unwrap();
        });
        served.handle.address().send(read).unwrap();
    }
    served.run_for(20 * SECOND);
    let peaks = Vec::from_iter(peaks.try_iter());
    assert_eq!(peaks.len(), 3000);
    assert!(peaks.iter().all(|&peak| peak <= 2 * (8 + 64)), "{:?}", peaks.iter().max());
}

#[test]
fn a_quick_job_does_not_resume_a_source_whose_slow_one_still_waits() {
    for is_producer in [false, true] {
        let mut served = worker(EventLoop::builder().job_limit(16));
        let done = Arc::default();
        let shared = Arc::clone(&done);
        let mut items = (0..200).map(move |_| {
            let Order(quick) = start_job(&shared);
            order(|cx| {
                cx.write_file("state", "slow", |_| order(|_| ())).unwrap();
                quick(cx);
            })
        });
        if is_producer {
            served.order(|cx| cx.spawn_producer(move |_| Poll::Ready(items.next())));
        } else {
            items.for_each(|item| served.handle.address().send(item).unwrap());
        }
        served.run_for(10 * SECOND);
        assert_eq!(done.load(SeqCst), 200);
    }
}

#[test]
fn chains_that_keep_the_job_queue_full_stop_no_mailbox() {
    fn work(cx: &mut Cx) {
        cx.spawn_job(|| (), |_| order(work)).unwrap();
    }
    let mut served = worker(EventLoop::builder().job_limit(16));
    served.order(|cx| (0..20).for_each(|_| work(cx)));
    let other = served.order(|cx| cx.spawn(Answering::worker()).address());
    let done = Arc::default();
    (0..10).for_each(|_| other.send(start_job(&done)).unwrap());
    served.run_for(SECOND);
    assert_eq!(done.load(SeqCst), 10);
}

#[test]
fn a_run_fails_if_its_shutdown_has_no_time_for_accepted_jobs() {
    for (count, is_in_time) in [(3000, true), (5000, false)] {
        let mut served = worker(EventLoop::builder());
        let done = Arc::default();
        (0..count).for_each(|_| served.handle.address().send(start_job(&done)).unwrap());
        served.order(|cx| cx.shutdown());
        match served.sim.run_for(10 * SECOND) {
            Ok(()) => assert!(is_in_time && done.load(SeqCst) == count),
            Err(error) => assert!(!is_in_time && error.to_string().contains("of the jobs unstarted"), "{error}"),
        }
    }
}

#[test]
fn large_answers_to_many_pipelining_clients_keep_to_the_budget_and_all_arrive() {
    const ANSWER: usize = 32 * KIB;
    let budget = MemoryBudget::new(16 * MIB);
    let builder = EventLoop::builder().memory_budget(budget.clone());
    let mut served = Served::with(builder, StreamOptions::new(), |cx, stream, _| reply_from_job(cx, stream, ANSWER));
    let slow = Faults::none().buffers(16 * KIB..=16 * KIB).latency(50 * MS..=50 * MS).job_time(MS..=MS);
    served.sim.set_faults(slow);
    let clients = [(); 20].map(|()| served.client("?\n".repeat(64)));
    for _ in 0..300 {
        served.run_for(100 * MS);
        assert!(budget.used() < 18 * MIB, "{}", budget.used());
    }
    assert!(clients.iter().all(|client| client.take().len() == 64 * ANSWER));
}
