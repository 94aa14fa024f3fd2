//! A reply that has failed never looks whole, and a child's failure never goes unnoticed.

use crate::answering::*;
use crate::prelude::*;

const RESET: Option<io::ErrorKind> = Some(io::ErrorKind::ConnectionReset);

#[test]
fn what_was_written_before_an_error_arrives_and_then_a_reset_even_after_a_half_close() {
    for has_finished in [false, true] {
        let mut served = Served::new(|cx, stream, _| {
            cx.write(stream, pattern(MIB));
            Err("the rest cannot be made".into())
        });
        let client = served.client("?\n");
        client.pause();
        if has_finished {
            client.shutdown_write();
        }
        served.run_for(5 * SECOND);
        client.resume();
        served.run_for(SECOND);
        assert!(client.take() == pattern(MIB));
        assert_eq!((client.has_eof(), client.error()), (false, RESET));
    }
}

#[test]
fn a_last_word_has_a_clean_end() {
    let endings: [fn(&mut Cx, StreamId) -> Result; 4] = [
        |cx, stream| Ok(cx.close(stream)).and(Err("failed".into())),
        |cx, stream| Ok(cx.shutdown_write(stream)).and(Err("failed".into())),
        |cx, stream| Ok(cx.close_with_error(stream, Error::new(ErrorKind::Custom, "failed"))),
        |_, _| Err(Error::new(ErrorKind::BadMessage, "failed").into()),
    ];
    for ending in endings {
        let mut served = Served::new(move |cx, stream, _| {
            cx.write(stream, "no");
            ending(cx, stream)
        });
        let client = served.client("?\n");
        served.run_for(SECOND);
        assert_eq!((client.take_text(), client.has_eof(), client.error()), ("no".into(), true, None));
        assert!(served.closes.take()[0].ends_with("failed"));
    }
}

#[test]
fn a_bad_frame_that_cuts_off_the_answers_to_good_ones_ends_in_a_reset() {
    for task in TASKS {
        let mut served = Served::new(move |cx, stream, line| match line {
            b"good" => task(cx, stream),
            _ => Err(Error::new(ErrorKind::BadMessage, "bad").into()),
        });
        let client = served.client("good\nbad\n");
        served.run_for(SECOND);
        assert_eq!((client.has_eof(), client.error()), (false, RESET));
    }
}

#[test]
fn a_handlers_failure_resets_its_open_streams_and_by_default_fails_the_run() {
    for is_lenient in [false, true] {
        let mut served = Served::new(|cx, stream, _| {
            let child = Probe::new(move |cx, event| match event {
                Event::Adopt(_) => {
                    cx.write(stream, "half");
                    Ok(_ = cx.set_timer(MS))
                }
                Event::Timer(_) => Err("the rest cannot be made".into()),
                _ => Ok(()),
            });
            Ok(cx.spawn_for(stream, child).map(drop)?)
        });
        if is_lenient {
            served.sim.set_strict(false);
        }
        let client = served.client("?\n");
        assert_eq!(served.sim.run_for(SECOND).is_ok(), is_lenient);
        served.run_for(SECOND);
        assert_eq!((client.take_text(), client.has_eof(), client.error()), ("half".into(), false, RESET));
    }
}

#[test]
fn a_parents_failure_resets_the_streams_of_its_children() {
    let mut served = Served::new(|cx, stream, _| {
        let child = Probe::new(move |cx, event| {
            Ok(if matches!(event, Event::Adopt(_)) {
                cx.write(stream, "half")
            })
        });
        cx.spawn_for(stream, child)?;
        Ok(_ = cx.send_after(10 * MS, order(|_| panic!("on purpose"))))
    });
    let client = served.client("?\n");
    served.sim.run_for(SECOND).unwrap_err();
    served.run_for(SECOND);
    assert_eq!((client.take_text(), client.has_eof(), client.error()), ("half".into(), false, RESET));
}

#[test]
fn a_request_that_outlasts_the_flush_timeout_ends_its_reply_in_a_reset() {
    let mut served = Served::new(|cx, stream, _| {
        cx.write(stream, "half");
        let question = |answer: Reply<()>| order(|cx| _ = cx.send_after(40 * SECOND, order(|_| answer.send(()))));
        Ok(_ = cx.ask(&cx.address(), question, 60 * SECOND, move |_| reply(stream, "rest")))
    });
    let client = served.client("?\n");
    client.shutdown_write();
    served.run_for(35 * SECOND);
    assert_eq!((client.take_text(), client.has_eof(), client.error()), ("half".into(), false, RESET));
}

#[test]
fn with_reset_unless_closed_only_a_close_or_a_half_close_ends_cleanly() {
    type Ending = fn(&mut Cx, StreamId);
    let endings: [(Ending, bool); 6] = [
        (|cx, stream| cx.close(stream), true),
        (|cx, stream| cx.shutdown_write(stream), true),
        (|_, _| {}, false),
        (|cx, _| cx.stop(), false),
        (|cx, _| cx.shutdown(), false),
        (|cx, stream| cx.close_with_error(stream, Error::new(ErrorKind::Custom, "failed")), false),
    ];
    for (number, (ending, is_clean)) in endings.into_iter().enumerate() {
        let options = StreamOptions::new().idle_timeout(SECOND).reset_unless_closed(true);
        let mut served = Served::with(EventLoop::builder(), options, move |cx, stream, _| {
            cx.write(stream, "half");
            Ok(ending(cx, stream))
        });
        let client = served.client("?\n");
        served.run_for(5 * SECOND);
        let expected = ("half".into(), is_clean, RESET.filter(|_| !is_clean));
        assert_eq!((client.take_text(), client.has_eof(), client.error()), expected, "{number}");
    }
}

#[test]
fn a_proxys_idle_timeout_on_either_side_resets_both() {
    let idle = StreamOptions::new().idle_timeout(SECOND);
    for (for_client, for_upstream) in [(idle.clone(), StreamOptions::new()), (StreamOptions::new(), idle)] {
        let mut sim = Sim::new(1);
        let listener = sim.listen(80);
        sim.host("proxy", move |event_loop| {
            let proxy =
                maypole_handlers::Proxy::new("tester:80").options(ConnectOptions::new().stream(for_upstream.clone()));
            let proxy = event_loop.spawn(proxy);
            let options = ListenOptions::new().stream(for_client.clone());
            event_loop.with(&proxy, |_, cx| cx.listen_with("0.0.0.0:80", &options)).unwrap().unwrap();
        });
        let client = sim.connect("proxy:80");
        client.write("half a request");
        sim.run_for(100 * MS).unwrap();
        let upstream = listener.accept().unwrap();
        upstream.write("half a reply");
        sim.run_for(5 * SECOND).unwrap();
        assert_eq!((client.take_text(), client.has_eof(), client.error()), ("half a reply".into(), false, RESET));
        assert_eq!(
            (upstream.take_text(), upstream.has_eof(), upstream.error()),
            ("half a request".into(), false, RESET)
        );
    }
}

#[test]
fn jobs_that_answer_a_client_who_has_asked_nothing_end_in_a_reset_at_a_shutdowns_cutoff() {
    fn next_row(cx: &mut Cx, stream: StreamId) {
        cx.write(stream, "row");
        cx.spawn_job(|| (), move |_| order(move |cx| next_row(cx, stream))).unwrap();
    }
    struct Greeter;
    impl Handler<Order> for Greeter {
        fn on_accept(&mut self, cx: &mut Cx, stream: StreamId, _: ListenerId) -> Result {
            cx.shutdown();
            Ok(next_row(cx, stream))
        }

        fn on_message(&mut self, cx: &mut Cx, Order(code): Order) -> Result {
            Ok(code(cx))
        }
    }
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().job_time(33 * MS..=33 * MS));
    sim.host("server", |event_loop| {
        let greeter = event_loop.spawn(Greeter);
        event_loop.with(&greeter, |_, cx| cx.listen("0.0.0.0:7")).unwrap().unwrap();
    });
    let client = sim.connect("server:7");
    sim.run_for(6 * SECOND).unwrap();
    assert_eq!((client.take().len() > 300, client.has_eof(), client.error()), (true, false, RESET));
}
