//! A graceful shutdown finishes what is under way.

use crate::answering::*;
use crate::prelude::*;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;

fn spawn<H: Handler<Order>>(served: &mut Served, handler: H) -> Address<Order> {
    served.sim.with("server", |event_loop| event_loop.spawn(handler).address()).unwrap()
}

fn add_one(count: &Arc<AtomicUsize>) -> Order {
    let count = count.clone();
    order(move |_| _ = count.fetch_add(1, SeqCst))
}

#[test]
fn requests_under_way_are_answered_and_no_new_ones_are_read() {
    for task in TASKS {
        let started = Rc::new(Cell::new(0));
        let shared = started.clone();
        let mut served = Served::new(move |cx, stream, _| {
            shared.update(|count| count + 1);
            if shared.get() == 10 {
                cx.shutdown();
            }
            task(cx, stream)
        });
        let client = served.client("?\n".repeat(1000));
        served.run_for(SECOND);
        assert!((10..=64).contains(&started.get()));
        assert_eq!((client.take_text(), client.has_eof()), ("x".repeat(started.get()), true));
    }
}

#[test]
fn a_reply_that_comes_by_way_of_other_handlers_and_their_jobs_is_sent() {
    let worker = Rc::new(RefCell::new(None::<Address<Order>>));
    let shared = worker.clone();
    let mut served = Served::new(move |cx, stream, _| {
        let server = cx.address();
        let done = move |_| order(move |_| server.send(reply(stream, "x")).unwrap());
        shared.borrow().as_ref().unwrap().send(order(|cx| _ = cx.spawn_job(|| (), done))).unwrap();
        Ok(cx.shutdown())
    });
    worker.replace(Some(spawn(&mut served, Answering::worker())));
    let client = served.client("?\n");
    served.run_for(SECOND);
    assert_eq!((client.take_text(), client.has_eof()), ("x".into(), true));
}

#[test]
fn a_download_that_on_write_continues_is_finished() {
    struct Download(usize);
    impl Handler<Order> for Download {
        fn on_start(&mut self, cx: &mut Cx) -> Result {
            Ok(cx.listen("0.0.0.0:8").map(drop)?)
        }

        fn on_accept(&mut self, cx: &mut Cx, stream: StreamId, _: ListenerId) -> Result {
            cx.shutdown();
            self.on_write(cx, stream)
        }

        fn on_write(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
            if self.0 > 0 {
                self.0 -= 1;
                cx.write(stream, [0; 64 * KIB]);
            }
            Ok(())
        }
    }
    let mut served = Served::new(|_, _, _| Ok(()));
    spawn(&mut served, Download(100));
    served.run_for(MS);
    let client = served.sim.connect("server:8");
    served.run_for(3 * SECOND);
    assert_eq!((client.take().len(), client.has_eof()), (100 * 64 * KIB, true));
}

#[test]
fn a_request_that_never_ends_holds_up_no_other_client_and_is_reset_at_the_cutoff() {
    let mut served = Served::new(|cx, stream, _| {
        cx.write(stream, "half");
        Ok(_ = cx.spawn_future(pending()))
    });
    let idle = served.client("");
    let waiting = served.client("?\n");
    served.run_for(SECOND);
    served.order(|cx| {
        cx.spawn_future(pending());
        cx.shutdown();
    });
    served.run_for(100 * MS);
    assert!(idle.has_eof());
    served.run_for(3800 * MS);
    assert_eq!((waiting.take_text(), waiting.has_eof(), waiting.error()), ("half".into(), false, None));
    served.run_for(400 * MS);
    assert_eq!(waiting.error(), Some(io::ErrorKind::ConnectionReset));
}

#[test]
fn a_connections_first_reply_is_whole_although_it_is_read_after_the_cutoff() {
    let mut served = Served::new(|cx, stream, line| Ok(cx.write(stream, vec![1; line.len() * MIB])));
    let _earlier = served.client("?\n");
    let client = served.client("??????????\n");
    client.pause();
    served.run_for(SECOND);
    served.order(|cx| cx.shutdown());
    served.run_for(4100 * MS);
    client.resume();
    served.run_for(SECOND);
    assert_eq!((client.take().len(), client.has_eof(), client.error()), (10 * MIB, true, None));
}

#[test]
fn a_reply_that_the_grace_time_leaves_to_the_os_is_warned_of() {
    let status = in_own_process(|| {
        let warnings = Warnings::record();
        let options = StreamOptions::new().send_buffer(8 * MIB);
        let mut served = Served::with(EventLoop::builder(), options, |cx, stream, _| Ok(cx.write(stream, [1; MIB])));
        let [slow, _quick] = ["?\n"; 2].map(|line| served.client(line));
        slow.pause();
        served.run_for(SECOND);
        served.order(|cx| cx.shutdown());
        served.run_for(6 * SECOND);
        let text = warnings.text();
        assert!(text.ends_with("bytes may not arrive\n") && text.lines().count() == 1, "{text}");
    });
    assert!(status.success());
}

#[test]
fn a_request_that_needs_more_input_gets_it() {
    let waiting = RefCell::new(None);
    let mut served = Served::new(move |cx, stream, line| {
        if line == b"end" {
            return Ok(_ = waiting.take());
        }
        let (end, wait) = cx.recorded_result::<()>();
        waiting.replace(Some(end));
        cx.spawn_future(async move {
            _ = wait.await;
            reply(stream, "x")
        });
        Ok(cx.shutdown())
    });
    let client = served.client("begin\nend\n");
    served.run_for(2 * SECOND);
    assert_eq!((client.take_text(), client.has_eof()), ("x".into(), true));
}

#[test]
fn messages_are_delivered_along_a_chain_in_either_direction() {
    fn pass_on(mut rest: Vec<Address<Order>>, last: Order) -> Order {
        match rest.pop() {
            None => last,
            Some(next) => order(move |_| next.send(pass_on(rest, last)).unwrap()),
        }
    }
    let mut served = Served::new(|_, _, _| Ok(()));
    let [a, b, c] = [(); 3].map(|()| spawn(&mut served, Answering::worker()));
    let count = Arc::default();
    for _ in 0..5000 {
        a.send(pass_on(vec![a.clone(), b.clone(), c.clone(), b.clone()], add_one(&count))).unwrap();
    }
    served.order(|cx| cx.shutdown());
    served.run_for(SECOND);
    assert_eq!(count.load(SeqCst), 5000);
    assert!(matches!(a.send(order(|_| ())), Err(SendError::Gone(_))));
}

#[test]
fn a_handler_that_stops_in_on_shutdown_has_its_backlog_before_that_and_its_childs_last_word_after() {
    let mut served = Served::new(|_, _, _| Ok(()));
    let count = Arc::<AtomicUsize>::default();
    let seen = Rc::new(RefCell::new(Vec::new()));
    let (shared_count, shared_seen) = (count.clone(), seen.clone());
    let parent = Probe::new(move |cx, event| {
        match event {
            Event::Start => {
                let (parent, count) = (cx.address(), shared_count.clone());
                cx.spawn(Probe::new(move |_, event| {
                    Ok(if let Event::Stop = event {
                        parent.send(add_one(&count)).unwrap()
                    })
                }));
            }
            Event::Shutdown => cx.stop(),
            _ => {}
        }
        Ok(shared_seen.borrow_mut().push((event.name(), shared_count.load(SeqCst))))
    });
    let parent = spawn(&mut served, parent);
    for _ in 0..5000 {
        parent.send(add_one(&count)).unwrap();
    }
    served.order(|cx| cx.shutdown());
    served.run_for(SECOND);
    assert_eq!(seen.take(), [("start".into(), 0), ("shutdown".into(), 5000), ("stop".into(), 5001)]);
}

#[test]
fn a_handler_that_waits_for_its_restart_gets_its_messages_or_the_run_fails() {
    for (delay, expected) in [(SECOND, Some(1)), (60 * SECOND, None)] {
        let mut served = Served::new(|_, _, _| Ok(()));
        let child = served.order(|cx| cx.supervise(&Restart::new().backoff(delay, delay), Answering::worker).address());
        let count = Arc::default();
        child.send(order(|_| panic!("on purpose"))).unwrap();
        child.send(add_one(&count)).unwrap();
        served.run_for(MS);
        served.order(|cx| cx.shutdown());
        let run = served.sim.run_for(10 * SECOND);
        assert_eq!(run.is_ok().then(|| count.load(SeqCst)), expected, "{run:?}");
    }
}

#[test]
fn what_a_backlog_passes_on_to_a_handler_that_waits_for_its_restart_is_not_lost_in_silence() {
    let mut served = Served::new(|_, _, _| Ok(()));
    let restart = Restart::new().backoff(60 * SECOND, 60 * SECOND);
    let child = served.order(|cx| cx.supervise(&restart, Answering::worker).address());
    child.send(order(|_| panic!("on purpose"))).unwrap();
    served.run_for(MS);
    served.order(|cx| {
        cx.address().send(order(move |_| child.send(order(|_| {})).unwrap())).unwrap();
        cx.shutdown();
    });
    let error = served.sim.run_for(10 * SECOND).unwrap_err().to_string();
    assert!(error.contains("with 1 of the messages"), "{error}");
}

#[test]
fn jobs_are_finished_even_if_their_handler_stops_at_once_or_starts_them_in_on_stop() {
    let mut served = Served::new(|_, _, _| Ok(()));
    let count = Arc::<AtomicUsize>::default();
    let shared = count.clone();
    let probe = Probe::new(move |cx, event| {
        if let Event::Shutdown | Event::Stop = event {
            let count = shared.clone();
            cx.spawn_job(move || count.fetch_add(1, SeqCst), |_| unreachable!())?;
            cx.stop();
        }
        Ok(())
    });
    spawn(&mut served, probe);
    served.order(|cx| cx.shutdown());
    served.run_for(SECOND);
    assert_eq!(count.load(SeqCst), 2);
}

#[test]
fn a_route_can_still_ask_a_handler() {
    let mut served = Served::new(|_, _, _| Ok(()));
    let backend = spawn(&mut served, Answering::worker());
    let server = maypole_handlers::hyper::Server::per_connection(move |cx, _| {
        let (clock, backend) = (cx.clock(), backend.clone());
        ::hyper::service::service_fn(move |_| {
            let (sleep, backend) = (clock.sleep(2 * SECOND), backend.clone());
            async move {
                sleep.await;
                let answer = backend.request(|reply| order(|_| reply.send("from the backend".to_owned())));
                answer.await.map(::hyper::Response::new)
            }
        })
    });
    served.sim.with("server", |event_loop| {
        let server = event_loop.spawn(server);
        event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
    });
    let client = served.sim.connect("server:80");
    client.write("GET / HTTP/1.1\r\nHost: server\r\n\r\n");
    served.run_for(100 * MS);
    served.order(|cx| cx.shutdown());
    served.run_for(2500 * MS);
    assert!(client.take_text().ends_with("from the backend") && client.has_eof());
}

#[test]
fn a_reply_in_deferred_steps_is_finished() {
    fn step(cx: &mut Cx, stream: StreamId, left: usize) {
        cx.write(stream, "x");
        if left > 1 {
            cx.defer(order(move |cx| step(cx, stream, left - 1)));
        }
    }
    let mut served = Served::new(|cx, stream, _| {
        step(cx, stream, 10);
        Ok(cx.shutdown())
    });
    let client = served.client("?\n");
    served.run_for(SECOND);
    assert_eq!((client.take().len(), client.has_eof()), (10, true));
}

#[test]
fn a_message_that_was_due_at_once_and_has_been_put_off_delays_no_shutdown() {
    let mut served = Served::new(|cx, _, _| {
        let timer = cx.send_after(Duration::ZERO, order(|_| {}));
        cx.reset_timer(timer, 3600 * SECOND);
        Ok(cx.shutdown())
    });
    let client = served.client("?\n");
    served.run_for(SECOND);
    assert!(client.has_eof());
}

#[test]
fn a_datagrams_task_is_answered_and_no_more_datagrams_are_read() {
    let mut sim = Sim::new(1);
    add_probe(&mut sim, "server", |cx, event| {
        match *event {
            Event::Start => _ = cx.bind_udp("0.0.0.0:7"),
            Event::Datagram(socket, from, _) => {
                after(cx, 100 * MS, order(move |cx| cx.send_to(socket, from, "x")));
                cx.shutdown();
            }
            Event::Shutdown => cx.stop_when_drained(),
            _ => {}
        }
        None
    });
    let client = sim.bind_udp(9);
    for _ in 0..20 {
        sim.run_for(20 * MS).unwrap();
        client.send_to("server:7", "?");
    }
    assert_eq!((client.take().len(), sim.descriptors("server")), (1, 0));
}

#[test]
fn a_supervised_handler_that_fails_on_its_backlog_gets_the_rest() {
    let mut served = Served::new(|_, _, _| Ok(()));
    let count = Arc::default();
    served.order(|cx| {
        let child = cx.supervise(&Restart::new(), Answering::worker).address();
        child.send(order(|_| panic!("on purpose"))).unwrap();
        child.send(add_one(&count)).unwrap();
        cx.shutdown();
    });
    served.run_for(SECOND);
    assert_eq!(count.load(SeqCst), 1);
}

#[test]
fn a_handler_that_the_grace_time_stops_can_still_send_its_state() {
    let mut served = Served::new(|_, _, _| Ok(()));
    let count = Arc::<AtomicUsize>::default();
    let shared = count.clone();
    let saver = Rc::new(RefCell::new(None::<Address<Order>>));
    let address = saver.clone();
    let sender = Probe::new(move |_, event| match event {
        Event::Stop => Ok(address.take().unwrap().send(add_one(&shared)).unwrap()),
        _ => Ok(()),
    });
    spawn(&mut served, sender);
    saver.replace(Some(spawn(&mut served, Probe::new(ignore))));
    served.order(|cx| cx.shutdown());
    served.run_for(6 * SECOND);
    assert_eq!(count.load(SeqCst), 1);
}

/// Keeps what it is sent.
struct Store {
    kept: Results,
    is_in_background: bool,
}

impl Handler<&'static str> for Store {
    fn on_start(&mut self, cx: &mut Context<&'static str>) -> Result {
        if self.is_in_background {
            cx.run_in_background();
        }
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<&'static str>, text: &'static str) -> Result {
        Ok(self.kept.lock().unwrap().push(text.into()))
    }
}

/// Tells a child of each close, and a journal of its own end.
struct Frontend {
    port: u16,
    kept: Results,
    child: Option<Address<&'static str>>,
    journal: Arc<std::sync::OnceLock<Address<&'static str>>>,
}

impl Handler for Frontend {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        self.child = Some(cx.spawn(Store { kept: self.kept.clone(), is_in_background: false }).address());
        Ok(cx.listen(format!("0.0.0.0:{}", self.port)).map(drop)?)
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, _: &[u8]) -> Result {
        Ok(cx.write(stream, vec![0; MIB]))
    }

    fn on_close(&mut self, _: &mut Context, _: StreamId, _: Closed) -> Result {
        Ok(self.child.as_ref().unwrap().send("session")?)
    }

    fn on_stop(&mut self, _: &mut Context) -> Result {
        Ok(self.journal.get().unwrap().send("total")?)
    }
}

#[test]
fn idle_clients_close_before_any_handler_stops_and_background_handlers_stop_last() -> Result<(), Failure> {
    explore(0..20, |sim| {
        sim.set_faults(Faults::mild());
        let kept = Results::default();
        let shared = kept.clone();
        // At the cutoff, no loop waits for another.
        let has_unfinished_reply = sim.seed() % 2 == 0;
        let loops = if has_unfinished_reply { 1 } else { 2 };
        sim.group_host("server", EventLoop::builder(), loops, move |group| {
            let journal = Arc::<std::sync::OnceLock<_>>::default();
            let (kept, its_journal) = (shared.clone(), journal.clone());
            group.each(move |index, event_loop| {
                let (kept, journal) = (kept.clone(), its_journal.clone());
                event_loop.spawn(Frontend { port: 7 + index as u16, kept, child: None, journal });
            });
            journal
                .get_or_init(|| group.first().spawn(Store { kept: shared.clone(), is_in_background: true }).address());
        });
        sim.run_until_quiet()?;
        let [slow, _idle] = [7, 6 + loops].map(|port| sim.connect(format!("server:{port}")));
        slow.pause();
        if has_unfinished_reply {
            slow.write("?");
        }
        sim.run_until_quiet()?;
        sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown());
        sim.run_until(if has_unfinished_reply { 6 } else { 3 } * SECOND, |sim| !sim.is_running("server"))?;
        Ok(assert_eq!(*kept.lock().unwrap(), ["session", "session", "total", "total"][..2 + loops]))
    })
}

#[test]
fn what_an_on_close_writes_to_the_other_idle_clients_does_not_cut_them_short() {
    let mut sim = Sim::new(1);
    let reasons = Results::default();
    let shared = reasons.clone();
    let mut members = Vec::new();
    let server = crate::server::Server::new(&mut sim, StreamOptions::new(), move |cx, event| {
        match event {
            Event::Accept(stream, _) => members.push(*stream),
            Event::Close(_, closed) => {
                shared.lock().unwrap().push(closed.to_string());
                cx.write_to_each(members.clone(), "one has left");
            }
            Event::Shutdown => cx.stop_when_drained(),
            _ => {}
        }
        Ok(())
    });
    let clients = [(); 2].map(|()| server.accept(&mut sim).0);
    server.call(&mut sim, |cx| cx.shutdown());
    sim.run_for(SECOND).unwrap();
    assert_eq!(*reasons.lock().unwrap(), ["closed with its handler"; 2]);
    assert!(clients.iter().all(|client| client.has_eof() && client.error().is_none()));
}

#[test]
fn only_a_second_signal_ends_the_grace_time_of_a_shutdown_that_the_program_has_begun() {
    let mut served = Served::new(|cx, stream, _| Ok(_ = after(cx, 3 * SECOND, reply(stream, "x"))));
    served.sim.with("server", |event_loop| event_loop.spawn(maypole_handlers::ShutdownOnCtrlC));
    let _client = served.client("?\n");
    served.run_for(100 * MS);
    served.order(|cx| cx.shutdown());
    for is_running in [true, false] {
        served.sim.signal("server", Signal::Interrupt);
        served.run_for(SECOND);
        assert_eq!(served.sim.is_running("server"), is_running);
    }
}

#[test]
fn an_endless_producer_can_end_when_its_handler_drains_and_then_holds_up_no_client() {
    let mut served = Served::new(|cx, _, _| {
        let address = cx.address();
        cx.spawn_producer(move |_| if address.is_draining() { Poll::Ready(None) } else { Poll::Pending });
        Ok(())
    });
    let client = served.client("subscribe\n");
    served.run_for(SECOND);
    served.order(|cx| cx.shutdown());
    served.run_for(100 * MS);
    assert_eq!((client.has_eof(), client.error()), (true, None));
}
