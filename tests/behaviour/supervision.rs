//! Restarts, escalation, and a handler per connection.

use crate::prelude::*;

type Log = mpsc::Sender<(u32, String)>;

/// Each probe that this makes logs its events with its number, and stops on shutdown.
fn numbered(log: &Log) -> impl FnMut() -> Probe + Send + use<> {
    let (log, mut made) = (log.clone(), 0);
    move || {
        made += 1;
        let (log, number) = (log.clone(), made);
        Probe::new(move |cx, event| {
            log.send((number, event.name()))?;
            echo(cx, event)
        })
    }
}

fn crash() -> Order {
    order(|_| panic!("on purpose"))
}

fn quickly(limit: u32) -> Restart {
    Restart::new().limit(limit).backoff(MS, MS)
}

#[track_caller]
fn hears(log: &mpsc::Receiver<(u32, String)>, expected: &[(u32, &str)]) {
    for &(number, event) in expected {
        assert_eq!(log.recv_timeout(PATIENCE).unwrap(), (number, event.to_owned()));
    }
}

#[test]
fn a_restart_keeps_the_address_and_the_waiting_messages_and_nothing_else() {
    let (rig, (log, heard)) = (Rig::new(ignore), mpsc::channel());
    let ((client, stream), factory) = (rig.accept(), numbered(&log));
    let worker = rig.order(move |cx| {
        let worker = cx.supervise(&Restart::new().backoff(30 * MS, PATIENCE), factory);
        cx.hand_over(stream, worker.id()).map(|()| worker.address()).unwrap()
    });
    hears(&heard, &[(1, "start"), (1, "adopt")]);
    let start = Instant::now();
    let own_things = |cx: &mut Cx| {
        cx.set_timer(10 * MS);
        cx.spawn(Probe::new(|cx, _| Ok(cx.stop())));
        cx.spawn(Probe::new(ignore));
        cx.spawn_future(async { crash() });
    };
    let messages = [order(own_things), crash(), order(move |cx| log.send((0, cx.id().to_string())).unwrap())];
    rig.while_blocked(|| messages.into_iter().for_each(|message| worker.send(message).unwrap()));
    hears(&heard, &[(2, "start"), (0, &worker.id().to_string())]);
    assert!(start.elapsed() >= 30 * MS);
    assert_reset(&client);
    rig.assert_quiet();
    assert_eq!(heard.try_iter().collect::<Vec<_>>(), []);
}

#[test]
fn past_the_limit_the_parent_hears_the_last_failure_and_the_address_is_gone() {
    let (rig, (log, heard)) = (Rig::new(ignore), mpsc::channel());
    let factory = numbered(&log);
    let worker = rig.order(|cx| cx.supervise(&quickly(2), factory).address());
    (0..3).for_each(|_| worker.send(crash()).unwrap());
    let failure = expect!(rig, Event::ChildStop(id, Err(failure)) if id == worker.id() => failure);
    assert_eq!(failure.kind(), ErrorKind::RestartLimit);
    assert!(
        failure.to_string().starts_with("gave up after 2 restarts: ") && failure.to_string().ends_with("on purpose")
    );
    assert_eq!(heard.try_iter().map(|(number, _)| number).collect::<Vec<_>>(), [1, 2, 3]);
    assert!(matches!(worker.send(crash()), Err(SendError::Gone(_))));
}

#[test]
fn by_default_giving_up_goes_to_the_next_supervisor_and_at_the_top_ends_the_loop() {
    struct Parent(mpsc::Sender<&'static str>);
    impl Handler for Parent {
        fn on_start(&mut self, cx: &mut Context) -> Result {
            let log = self.0.clone();
            cx.supervise(&quickly(1), move || (log.send("child"), Probe::new(|_, _| Err("no luck".into()))).1);
            Ok(self.0.send("parent")?)
        }
    }
    let (mut event_loop, (log, heard)) = (EventLoop::new().unwrap(), mpsc::channel());
    event_loop.supervise(&quickly(1), move || Parent(log.clone()));
    event_loop.spawn(Probe::new(echo));
    let failure = event_loop.run().unwrap_err();
    assert!(failure.kind() == ErrorKind::RestartLimit && failure.to_string().ends_with("no luck"), "{failure}");
    assert_eq!(heard.try_iter().collect::<Vec<_>>(), ["child", "parent", "child"].repeat(2));
}

#[test]
fn a_factory_that_panics_counts_as_a_failure() {
    let (mut event_loop, mut first) = (EventLoop::new().unwrap(), Some(Probe::new(ignore)));
    event_loop.supervise(&quickly(3), move || first.take().expect("no spare")).address().send(crash()).unwrap();
    let failure = event_loop.run().unwrap_err().to_string();
    assert!(failure.starts_with("gave up after 3 restarts") && failure.ends_with("no spare"), "{failure}");
}

#[test]
fn a_handler_that_stops_is_not_restarted_even_if_it_then_fails() {
    let rig = Rig::new(ignore);
    let quitter = || Probe::new(|cx, event| if let Event::Stop = event { Err("untidy".into()) } else { Ok(cx.stop()) });
    rig.order(move |cx| cx.supervise(&quickly(5), quitter));
    expect!(rig, Event::ChildStop(_, Err(failure)) if failure.kind() == ErrorKind::Custom);
}

#[test]
fn a_handler_that_waits_for_its_restart_can_be_stopped_and_holds_up_no_shutdown() {
    let stops: [fn(&mut Cx, HandlerId); 3] =
        [|cx, child| cx.stop_handler(child), |cx, _| cx.stop(), |cx, _| cx.shutdown()];
    for stop in stops {
        let (mut event_loop, (log, heard)) =
            (EventLoop::builder().grace(Duration::MAX).build().unwrap(), mpsc::channel());
        let parent = event_loop.spawn(Probe::new(|cx, event| {
            Ok(if let Event::ChildStop(_, Ok(())) = event {
                cx.stop()
            })
        }));
        let never = Restart::new().backoff(Duration::MAX, Duration::MAX);
        let child = event_loop.with(&parent, |_, cx| cx.supervise(&never, numbered(&log))).unwrap();
        child.address().send(crash()).unwrap();
        assert_eq!(event_loop.pump(PATIENCE).unwrap(), Status::Idle);
        assert_eq!(event_loop.with(&child, |_, _| ()).unwrap_err().kind(), ErrorKind::Restarting);
        child.address().send(crash()).unwrap();
        event_loop.with(&parent, |_, cx| stop(cx, child.id())).unwrap();
        event_loop.run().unwrap();
        assert_eq!(heard.try_iter().collect::<Vec<_>>(), [(1, "start".into())]);
    }
}

#[test]
fn a_handler_per_connection_gets_the_unread_bytes_and_ends_with_its_stream() {
    let rig = Rig::new(|cx, event| {
        match *event {
            Event::Accept(stream, _) => cx.set_framing(stream, framing::Lines::new(9)),
            Event::Read(stream, _) => _ = cx.spawn_for(stream, Probe::new(echo))?,
            _ => {}
        }
        Ok(())
    });
    let (mut client, stream) = rig.accept();
    client.write_all(b"hello\none\ntwo").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(read_all(client), b"onetwo");
    expect!(rig, Event::Read(_, line) if line == b"hello");
    expect!(rig, Event::ChildStop(_, Ok(())));
    let late = rig.order(move |cx| cx.spawn_for(stream, Probe::new(|_, _| unreachable!())).map(drop));
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Gone);
    rig.assert_quiet();
}

#[test]
fn handlers_that_pass_one_stream_along_all_end_with_it() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let greeter = |cx: &mut Cx, event: &Event| match *event {
        Event::Adopt(stream) => Ok(cx.spawn_for(stream, Probe::new(echo)).map(drop)?),
        _ => Ok(()),
    };
    rig.order(move |cx| cx.spawn_for(stream, Probe::new(greeter)).map(drop)).unwrap();
    assert_streams_back(client, KIB);
    expect!(rig, Event::ChildStop(_, Ok(())));
}

#[test]
fn a_handler_that_waits_for_its_restart_is_told_from_one_that_has_ended() {
    let mut event_loop = EventLoop::new().unwrap();
    let keeper = event_loop.spawn(Probe::new(ignore));
    let worker = event_loop.supervise(&Restart::new().backoff(PATIENCE, PATIENCE), || Probe::new(ignore));
    let refusals = |event_loop: &mut EventLoop| {
        let hand_over =
            |_: &mut Probe, cx: &mut Cx| cx.bind_udp(any_port()).and_then(|id| cx.hand_over(id, worker.id()));
        [event_loop.with(&keeper, hand_over).unwrap(), event_loop.with(&worker, |_, _| ())]
            .map(|r| r.unwrap_err().kind())
    };
    event_loop.with(&worker, |_, _| panic!("on purpose")).unwrap_err();
    assert_eq!(refusals(&mut event_loop), [ErrorKind::Restarting; 2]);
    event_loop.with(&keeper, |_, cx| cx.stop_handler(worker.id())).unwrap();
    assert_eq!(refusals(&mut event_loop), [ErrorKind::Gone; 2]);
}
