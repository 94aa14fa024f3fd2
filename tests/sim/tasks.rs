//! The tasks that a stream starts have its backpressure, and hold its end open.

use crate::answering::*;
use crate::prelude::*;
use std::future::pending;

fn counter() -> (Rc<Cell<usize>>, impl Fn() + 'static) {
    let count = Rc::new(Cell::new(0));
    (count.clone(), move || count.update(|count| count + 1))
}

#[test]
fn a_client_that_half_closes_gets_every_answer_and_then_a_clean_end() {
    for task in TASKS {
        let mut served = Served::new(move |cx, stream, _| task(cx, stream));
        let client = served.client("?\n".repeat(500));
        client.shutdown_write();
        served.run_for(5 * SECOND);
        assert_eq!((client.take_text(), client.has_eof()), ("x".repeat(500), true));
        assert_eq!(served.closes.take(), ["closed"]);
    }
}

#[test]
fn a_task_that_never_ends_holds_the_end_for_the_flush_timeout_and_one_that_is_cancelled_not_at_all() {
    let task = Rc::new(Cell::new(None));
    let shared = task.clone();
    let mut served = Served::new(move |cx, stream, _| Ok(shared.set(Some((stream, cx.spawn_future(pending()))))));
    let client = served.client("?\n");
    client.shutdown_write();
    served.run_for(29 * SECOND);
    assert!(!client.has_eof());
    served.run_for(2 * SECOND);
    assert!(client.has_eof());
    assert_eq!(served.closes.take(), ["the peer has finished, and its tasks sent nothing for 30s"]);

    let client = served.client("?\n");
    client.shutdown_write();
    served.run_for(SECOND);
    let (stream, task) = task.get().unwrap();
    served.order(|cx| {
        cx.cancel_task(task);
        cx.write(stream, "gave up");
    });
    served.run_for(10 * MS);
    assert_eq!((client.take_text(), client.has_eof()), ("gave up".into(), true));
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn a_client_that_reads_nothing_gets_few_jobs_and_later_all_its_answers() {
    let (started, count) = counter();
    let mut served = Served::new(move |cx, stream, _| {
        count();
        reply_from_job(cx, stream, 2 * MIB)
    });
    let client = served.client("?\n".repeat(100));
    client.pause();
    served.run_for(20 * SECOND);
    assert_eq!(started.get(), 64);
    client.resume();
    let mut received = 0;
    for _ in 0..100 {
        served.run_for(SECOND);
        received += client.take().len();
    }
    assert_eq!((received, client.error()), (200 * MIB, None));
}

#[test]
fn a_chain_of_tasks_waits_for_its_reader() {
    fn next(cx: &mut Cx, stream: StreamId, left: usize) {
        let write = move |cx: &mut Cx| {
            cx.write(stream, [0; 64 * KIB]);
            if left > 1 {
                next(cx, stream, left - 1);
            }
        };
        cx.spawn_job(|| (), move |_| order(write)).unwrap();
    }
    let mut served = Served::new(|cx, stream, _| Ok(next(cx, stream, 200)));
    let client = served.client("?\n");
    client.shutdown_write();
    client.pause();
    served.run_for(10 * SECOND);
    assert!((1..=128 * KIB).contains(&served.order(|cx| cx.stats().bytes_queued)));
    client.resume();
    served.run_for(10 * SECOND);
    assert_eq!((client.take().len(), client.has_eof()), (200 * 64 * KIB, true));
}

#[test]
fn busy_clients_make_no_job_fail_and_neither_does_a_busy_mailbox() {
    let direct = TASKS[0];
    let by_message: fn(&mut Cx, StreamId) -> Result = |cx, stream| {
        Ok(cx.address().send(order(move |cx| reply_from_job(cx, stream, 1).unwrap())).map_err(Error::from)?)
    };
    for task in [direct, by_message] {
        let builder = EventLoop::builder().job_limit(16);
        let mut served = Served::with(builder, StreamOptions::new(), move |cx, stream, _| task(cx, stream));
        let clients = [(); 40].map(|()| served.client("?\n".repeat(200)));
        served.run_for(SECOND);
        served.order(|cx| cx.spawn_job(|| (), |_| order(|_| ()))).unwrap();
        served.run_for(30 * SECOND);
        assert_eq!(clients.map(|client| client.take().len()), [200; 40]);
    }
}

#[test]
fn tasks_that_wait_for_later_input_get_it() {
    let waiting = RefCell::new(Vec::new());
    let mut served = Served::new(move |cx, stream, line| {
        if line == b"go" {
            return Ok(waiting.borrow_mut().clear());
        }
        let (go, wait) = cx.recorded_result::<()>();
        waiting.borrow_mut().push(go);
        cx.spawn_future(async move {
            _ = wait.await;
            reply(stream, "x")
        });
        Ok(())
    });
    let client = served.client("?\n".repeat(1000) + "go\n");
    served.run_for(5 * SECOND);
    assert_eq!(client.take().len(), 1000);
}

#[test]
fn a_flood_of_tasks_that_never_end_is_bounded_and_then_refused() {
    let (started, count) = counter();
    let mut served = Served::new(move |cx, _, _| {
        count();
        Ok(_ = cx.spawn_future(pending()))
    });
    let client = served.client("?\n".repeat(100_000));
    served.run_for(900 * MS);
    assert_eq!(started.get(), 64);
    served.run_for(60 * SECOND);
    assert_eq!((started.get(), client.error()), (16_384, Some(io::ErrorKind::ConnectionReset)));
    assert_eq!(served.closes.take(), ["it has started 16384 tasks, and none has ended for 30s"]);
}

#[test]
fn a_flood_of_tasks_closes_no_udp_socket() {
    let (started, count) = counter();
    let count = Rc::new(count);
    let mut sim = Sim::new(1);
    sim.host("server", move |event_loop| {
        let count = count.clone();
        event_loop.spawn(Probe::new(move |cx, event| {
            match event {
                Event::Start => _ = cx.bind_udp("0.0.0.0:7")?,
                Event::Datagram(..) => {
                    count();
                    after(cx, 60 * SECOND, order(|_| {}));
                }
                Event::Close(..) => panic!("its peers have lost it"),
                _ => {}
            }
            Ok(())
        }));
    });
    let peer = sim.bind_udp(7);
    for _ in 0..200 {
        (0..100).for_each(|_| peer.send_to("server:7", "?"));
        sim.run_for(50 * MS).unwrap();
    }
    sim.run_for(40 * SECOND).unwrap();
    assert_eq!(started.get(), 16_384);
    sim.run_for(20 * SECOND).unwrap();
    assert!(started.get() > 16_384);
}

#[test]
fn clients_that_leave_together_may_each_start_a_chain_of_jobs() {
    fn save(cx: &mut Cx, steps: usize, saved: Results) {
        let done = move |_| {
            order(move |cx| if steps > 1 { save(cx, steps - 1, saved) } else { saved.lock().unwrap().push("".into()) })
        };
        cx.spawn_job(|| (), done).unwrap();
    }
    let saved = Results::default();
    let shared = saved.clone();
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().job_time(10 * MS..=10 * MS));
    sim.host_with("server", EventLoop::builder().job_limit(8), move |event_loop| {
        let saved = shared.clone();
        event_loop.spawn(Probe::new(move |cx, event| {
            match event {
                Event::Start => _ = cx.listen("0.0.0.0:7")?,
                Event::Eof(stream) => cx.close(*stream),
                Event::Close(..) => save(cx, 3, saved.clone()),
                _ => {}
            }
            Ok(())
        }));
    });
    let clients: Vec<_> = (0..100).map(|_| sim.connect("server:7")).collect();
    sim.run_for(SECOND).unwrap();
    drop(clients);
    sim.run_for(5 * SECOND).unwrap();
    assert_eq!(saved.lock().unwrap().len(), 100);
}

#[test]
fn the_limit_can_be_set_and_large_input_counts_for_more_and_in_the_budget() {
    for (options, len, expected) in [(StreamOptions::new().task_limit(3), 1, 3), (StreamOptions::new(), 256 * KIB, 4)] {
        let (started, count) = counter();
        let budget = MemoryBudget::new(1 << 30);
        let mut served = Served::with(EventLoop::builder().memory_budget(budget.clone()), options, move |cx, _, _| {
            count();
            Ok(_ = cx.spawn_future(pending()))
        });
        let _client = served.client(("?".repeat(len) + "\n").repeat(10));
        served.run_for(900 * MS);
        assert_eq!(started.get(), expected);
        assert!(budget.used() > expected * len);
    }
}

#[test]
fn replies_by_plain_messages_pause_a_client_that_reads_nothing() {
    let (started, count) = counter();
    let mut served = Served::new(move |cx, stream, _| {
        count();
        Ok(cx.address().send(reply(stream, [0; 64 * KIB])).map_err(Error::from)?)
    });
    let client = served.client("");
    client.pause();
    for _ in 0..500 {
        client.write("?\n");
        served.run_for(10 * MS);
    }
    assert!(started.get() < 50, "{}", started.get());
    client.resume();
    served.run_for(10 * SECOND);
    assert_eq!(client.take().len(), 500 * 64 * KIB);
}

#[test]
fn a_client_that_has_reset_is_not_answered_for_long() {
    let pause_and_answer: fn(&mut Cx, StreamId) -> Result = |cx, stream| {
        cx.pause(stream);
        let answer = order(move |cx| {
            cx.write(stream, "x");
            cx.resume(stream);
        });
        Ok(_ = cx.send_after(10 * MS, answer))
    };
    for task in [TASKS[0], pause_and_answer] {
        let (started, count) = counter();
        let mut served = Served::new(move |cx, stream, _| {
            count();
            task(cx, stream)
        });
        let client = served.client("?\n".repeat(14_000));
        served.run_for(20 * MS);
        client.abort();
        served.run_for(200 * SECOND);
        assert!(started.get() < 250 && served.closes.take().len() == 1, "{}", started.get());
    }
}

#[test]
fn a_futures_unflushed_write_comes_before_that_of_its_result() {
    use futures_util::AsyncWriteExt;
    let mut served = Served::new(|cx, stream, _| {
        cx.write(stream, "1");
        let mut socket = cx.async_stream(stream)?;
        cx.spawn_future(async move {
            socket.write_all(b"2").await.unwrap();
            reply(stream, "3")
        });
        Ok(())
    });
    let client = served.client("?\n");
    served.run_for(SECOND);
    assert_eq!(client.take_text(), "123");
}

#[test]
fn a_websockets_close_waits_for_its_tasks_only_for_the_linger_time() {
    use maypole_handlers::websocket::{Options, WebSocket};
    let lost = "the peer has closed, and its tasks did not end within 2s";
    // A request would have answered in the end, which a future need not.
    for (is_request, code, reason) in [(false, 1000_u16, "closed"), (true, 1011, lost)] {
        let mut served = Served::new(move |cx, stream, _| {
            cx.add_layer(stream, WebSocket::server(Options::new()));
            let ticks = cx.send_every(100 * MS, move || reply(stream, "tick"));
            cx.tie_timer(ticks, stream);
            Ok(_ = if is_request { cx.spawn_request(pending()) } else { cx.spawn_future(pending()) })
        });
        let key = "Sec-WebSocket-Version: 13\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
        let client =
            served.client(format!("?\nGET / HTTP/1.1\nHost: a\nConnection: upgrade\nUpgrade: websocket\n{key}\n\n"));
        client.write(b"\x88\x82\0\0\0\0\x03\xe8");
        served.run_for(2500 * MS);
        assert!(client.take().ends_with(&[*b"\x88\x02", code.to_be_bytes()].concat()) && client.has_eof());
        assert_eq!(*served.closes.borrow(), [reason]);
    }
}

/// A chain of jobs that never ends.
fn work(cx: &mut Cx) {
    cx.spawn_job(|| (), |_| order(work)).unwrap();
}

#[test]
fn neither_a_heartbeat_nor_other_jobs_keep_a_waiting_stream_paused() {
    fn beat(cx: &mut Cx) {
        after(cx, 300 * MS, order(beat));
    }
    for chain in [beat, work] {
        let (started, count) = counter();
        let mut served = Served::new(move |cx, _, line| {
            count();
            Ok(if line == b"begin" { chain(cx) } else { _ = cx.spawn_future(pending()) })
        });
        let _client = served.client("begin\n".to_owned() + &"?\n".repeat(200));
        served.run_for(3 * SECOND);
        assert_eq!(started.get(), 201);
    }
}

#[test]
fn chains_that_keep_the_job_queue_full_stop_no_other_client() {
    let builder = EventLoop::builder().job_limit(16);
    let mut served = Served::with(builder, StreamOptions::new(), |cx, stream, line| match line {
        b"chains" => Ok((0..40).for_each(|_| work(cx))),
        _ => reply_from_job(cx, stream, 1),
    });
    let _busy = served.client("chains\n");
    served.run_for(SECOND);
    let client = served.client("?\n".repeat(10));
    served.run_for(SECOND);
    assert_eq!(client.take().len(), 10);
}

#[test]
fn once_a_stream_has_stalled_a_chain_of_tasks_meets_its_limit() {
    fn next(cx: &mut Cx, stream: StreamId) {
        cx.write(stream, [0; 64 * KIB]);
        if cx.is_open(stream) {
            after(cx, MS, order(move |cx| next(cx, stream)));
        }
    }
    let options = StreamOptions::new().stall_time(SECOND).queue_limit(MIB);
    let mut served = Served::with(EventLoop::builder(), options, |cx, stream, _| Ok(next(cx, stream)));
    let client = served.client("?\n");
    client.pause();
    served.run_for(2 * SECOND);
    assert!(served.closes.take()[0].starts_with("the peer fell too far behind"));
}

#[test]
fn a_budget_that_grows_tight_does_not_pause_a_stream_for_tasks_that_it_has_already() {
    let (reads, count) = counter();
    let builder = EventLoop::builder().memory_budget(MemoryBudget::new(4 * MIB));
    let seen = reads.clone();
    let mut served = Served::with(builder, StreamOptions::new(), move |cx, _, _| {
        if seen.get() < 10 {
            cx.spawn_future(pending());
        }
        Ok(count())
    });
    let client = served.client("?\n".repeat(10));
    served.run_for(100 * MS);
    let charge = Rc::new(Cell::new(None));
    let kept = charge.clone();
    served.order(move |cx| kept.set(Some(cx.charge_memory(4 * MIB - 32 * KIB))));
    served.run_for(100 * MS);
    client.write("?\n");
    served.run_for(100 * MS);
    assert_eq!(reads.get(), 11);
}

#[test]
fn only_the_idle_timeout_ends_a_client_whose_reader_waits_for_the_pool() {
    for idle_timeout in [Duration::MAX, 60 * SECOND] {
        let options = StreamOptions::new().idle_timeout(idle_timeout);
        let mut served = Served::with(EventLoop::builder(), options, |cx, stream, _| {
            cx.write_from(stream, io::Cursor::new(pattern(MIB)));
            Ok(cx.close(stream))
        });
        served.sim.inject(Fault::SlowDisk("server"), 100 * SECOND);
        let client = served.client("?\n");
        served.run_for(110 * SECOND);
        assert_eq!(client.take() == pattern(MIB) && client.has_eof(), idle_timeout == Duration::MAX);
    }
}

#[test]
fn work_that_is_started_from_defer_does_not_wait_for_another_clients_reader() {
    let next = Rc::new(Cell::new(None));
    let mut served = Served::new(move |cx, stream, line| {
        if line == b"next" {
            return Ok(next.set(Some(stream)));
        }
        let next = next.clone();
        let sleep = cx.clock().sleep(SECOND);
        cx.spawn_future(async move {
            sleep.await;
            let next = next.get().unwrap();
            order(move |cx| {
                cx.write(stream, pattern(8 * MIB));
                cx.defer(order(move |cx| reply_from_job(cx, next, 1).unwrap()));
            })
        });
        Ok(())
    });
    let [stuck, other] = ["first\n", "next\n"].map(|line| served.client(line));
    stuck.pause();
    served.run_for(2 * SECOND);
    assert_eq!(other.take_text(), "x");
}

#[test]
fn an_outbound_stream_waits_for_its_answers_after_its_eof_but_not_for_the_feed_that_came_with_it() {
    let mut sim = Sim::new(1);
    let listener = sim.listen(80);
    let log = add_probe(&mut sim, "client", |cx, event| {
        match *event {
            Event::Start => _ = cx.connect("tester:80"),
            Event::Connect(_) => _ = cx.spawn_producer(|_| std::task::Poll::Pending),
            Event::Read(stream, _) => _ = after(cx, 100 * MS, reply(stream, "answer")),
            Event::Eof(stream) => cx.close_after_tasks(stream),
            _ => {}
        }
        matches!(event, Event::Close(..)).then(|| event.name())
    });
    sim.run_for(SECOND).unwrap();
    let server = listener.accept().unwrap();
    server.write("question");
    server.shutdown_write();
    sim.run_for(SECOND).unwrap();
    assert!(*log.borrow() == ["close"] && server.take_text() == "answer" && server.has_eof());
}
