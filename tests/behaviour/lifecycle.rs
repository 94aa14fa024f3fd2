//! Starting, stopping, failing and shutting down.

use crate::prelude::*;

type Log = mpsc::Sender<String>;

/// Logs its events as `name event`, and stops on shutdown.
fn logger(name: &'static str, log: &Log, mut react: impl React) -> Probe {
    let log = log.clone();
    Probe::new(move |cx, event| {
        log.send(format!("{name} {}", event.name()))?;
        if let Event::Shutdown = event {
            cx.stop();
        }
        react(cx, event)
    })
}

fn spawning(child: Probe) -> impl React {
    let mut child = Some(child);
    move |cx: &mut Cx, _: &Event| Ok(_ = child.take().map(|child| cx.spawn(child)))
}

fn run(handlers: impl IntoIterator<Item = Probe>) -> Result<(), Error> {
    let mut event_loop = EventLoop::new().unwrap();
    handlers.into_iter().for_each(|handler| _ = event_loop.spawn(handler));
    event_loop.run()
}

fn lines(heard: &mpsc::Receiver<String>) -> String {
    heard.try_iter().collect::<Vec<_>>().join(", ")
}

#[test]
fn teardown_goes_children_then_streams_then_on_stop_and_then_flushes() {
    let (rig, (log, heard)) = (Rig::new(ignore), mpsc::channel());
    let (client, stream) = rig.accept();
    let parent = rig.order(move |cx| {
        let child = logger("child", &log, spawning(logger("grandchild", &log, ignore)));
        let parent = cx.spawn(logger("parent", &log, spawning(child))).id();
        cx.hand_over(stream, parent).unwrap();
        parent
    });
    rig.pending();
    assert_eq!(lines(&heard), "parent start, child start, grandchild start, parent adopt");
    rig.order(move |cx| (cx.write(stream, pattern(8 * MIB)), cx.stop_handler(parent)));
    expect!(rig, Event::ChildStop(id, Ok(())) if id == parent);
    assert_eq!(lines(&heard), "grandchild stop, child stop, parent close, parent stop");
    assert!(read_all(client) == pattern(8 * MIB));
}

#[test]
fn a_panic_costs_one_handler_and_aborts_its_streams() {
    let (rig, (log, heard)) = (Rig::new(echo), mpsc::channel());
    let ((neighbour, _), (mut client, stream)) = (rig.accept(), rig.accept());
    rig.order(move |cx| {
        let fragile = cx.spawn(logger("fragile", &log, |cx: &mut Cx, event: &Event| {
            if let Event::Read(stream, _) = *event {
                cx.write(stream, "half a rep");
                panic!("out of cheese");
            }
            Ok(())
        }));
        cx.hand_over(stream, fragile.id()).unwrap();
    });
    client.write_all(b"x").unwrap();
    let failure = expect!(rig, Event::ChildStop(_, Err(failure)) => failure);
    assert_eq!(failure.to_string(), "maypole_tests::probe::Probe::on_read panicked: out of cheese");
    assert_reset(&client);
    assert_echoes(&neighbour);
    assert_eq!(lines(&heard), "fragile start, fragile adopt, fragile read");
}

#[test]
fn a_top_level_failure_shuts_the_loop_down_and_comes_back_from_run() {
    let (log, heard) = mpsc::channel();
    let failing = logger("failing", &log, |_: &mut Cx, event: &Event| Err(event.name().into()));
    let error = run([logger("other", &log, ignore), failing]).unwrap_err();
    assert_eq!(
        (error.kind(), format!("{error:?}")),
        (ErrorKind::Custom, "maypole_tests::probe::Probe::on_start: start".into())
    );
    assert_eq!(lines(&heard), "other start, failing start, failing stop, other shutdown, other stop");
}

#[test]
fn a_failure_during_teardown_does_not_interrupt_it() {
    let rig = Rig::new(|_, event| if let Event::Close(..) = event { Err("no".into()) } else { Ok(()) });
    let clients = [rig.accept(), rig.accept()];
    rig.order(|cx| cx.stop());
    drop(clients);
    let (result, events) = rig.join();
    assert_eq!(events, ["close", "close", "stop"]);
    assert!(result.unwrap_err().to_string().ends_with("on_close: no"));
}

#[test]
fn a_handler_that_reconnects_from_on_close_can_still_stop() {
    let (_server, address) = listener();
    let rig = Rig::new(move |cx, event| {
        if let Event::Start | Event::Close(..) = event {
            cx.connect_with(address, &ConnectOptions::new().stream(StreamOptions::new().linger(MS)));
        }
        Ok(())
    });
    expect!(rig, Event::Connect(_));
    rig.order(|cx| cx.stop());
    assert_eq!(rig.join().1, ["close", "stop"]);
}

#[test]
fn a_childs_last_message_comes_before_its_end_which_ignores_the_mailbox_limit() {
    let (log, heard) = mpsc::channel();
    let sender = log.clone();
    let mut parent = logger("parent", &log, move |cx: &mut Cx, event: &Event| {
        let (parent, sender) = (cx.address(), sender.clone());
        match event {
            Event::Start => drop(cx.spawn(Probe::new(move |cx, event| {
                if let (Event::Stop, sender) = (event, sender.clone()) {
                    parent.send(order(move |_| sender.send("message".into()).unwrap())).unwrap();
                }
                Ok(cx.stop())
            }))),
            _ => cx.stop(),
        }
        Ok(())
    });
    parent.mailbox_limit = 1;
    run([parent]).unwrap();
    assert_eq!(lines(&heard), "parent start, message, parent childstop, parent stop");
}

#[test]
fn a_very_deep_family_is_torn_down_without_recursion() {
    struct Generation(u32, Log);
    impl Handler for Generation {
        fn on_start(&mut self, cx: &mut Context) -> Result {
            match self.0 {
                0 => cx.shutdown_now(),
                left => drop(cx.spawn_boxed(Box::new(Generation(left - 1, self.1.clone())))),
            }
            Ok(())
        }
        fn on_shutdown(&mut self, _: &mut Context) -> Result {
            Ok(())
        }
        fn on_stop(&mut self, _: &mut Context) -> Result {
            Ok(self.1.send(self.0.to_string())?)
        }
    }
    let (mut event_loop, (log, heard)) = (EventLoop::new().unwrap(), mpsc::channel());
    event_loop.spawn(Generation(50_000, log));
    event_loop.run().unwrap();
    assert!(heard.try_iter().eq((0..=50_000).map(|generation| generation.to_string())));
}

#[test]
fn destructors_that_panic_cost_nothing_more() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in drop");
        }
    }
    let rig = Rig::new(echo);
    let ((neighbour, _), (_client, stream)) = (rig.accept(), rig.accept());
    rig.order(move |cx| {
        let (in_handler, mut in_timer) = (Bomb, Some(Bomb));
        let child = cx.spawn(Probe::new(move |cx, _| {
            let (_keep, bomb) = (&in_handler, in_timer.take());
            cx.send_after(PATIENCE, order(move |_| drop(bomb)));
            Ok(cx.stop())
        }));
        cx.set_state(stream, Bomb);
        cx.hand_over(stream, child.id()).unwrap();
    });
    expect!(rig, Event::ChildStop(_, Ok(())));
    assert_echoes(&neighbour);
}

#[test]
fn shutdown_reaches_children_first_and_handlers_spawned_after_it() {
    let (mut event_loop, (log, heard)) = (EventLoop::new().unwrap(), mpsc::channel());
    event_loop.spawn(logger("parent", &log, spawning(logger("child", &log, ignore))));
    event_loop.shutdown_handle().shutdown();
    event_loop.run().unwrap();
    assert_eq!(lines(&heard), "parent start, child start, child shutdown, child stop, parent shutdown, parent stop");
    event_loop.spawn(logger("late", &log, ignore));
    event_loop.run().unwrap();
    assert_eq!(lines(&heard), "late start, late shutdown, late stop");
}

#[test]
fn shutdown_closes_listeners_at_once_and_aborts_what_is_left_at_the_deadline() {
    let rig = Rig::with(EventLoop::builder().grace(100 * MS), ignore);
    let (client, stream) = rig.accept();
    let start = Instant::now();
    rig.order(move |cx| {
        let listener = cx.listen(any_port()).unwrap();
        cx.write(stream, pattern(8 * MIB));
        cx.shutdown();
        assert_eq!(cx.listener_addr(listener).unwrap_err().kind(), ErrorKind::Gone);
    });
    expect!(rig, Event::Shutdown);
    let closed = rig.closed(stream);
    assert!(error_kind(&closed) == Some(ErrorKind::ShutdownTimeout) && closed.discarded > 0, "{closed}");
    assert!(start.elapsed() >= 100 * MS);
    assert_eq!(rig.join().1, ["stop"]);
    assert_reset(&client);
}

#[test]
fn a_background_handler_does_not_keep_the_loop_alive() {
    let (log, heard) = mpsc::channel();
    let background = logger("background", &log, |cx: &mut Cx, _: &Event| Ok(cx.run_in_background()));
    let brief = logger("brief", &log, |cx: &mut Cx, event: &Event| match event {
        Event::Start => Ok(_ = cx.set_timer(MS)),
        _ => Ok(cx.stop()),
    });
    run([background, brief]).unwrap();
    assert_eq!(lines(&heard), "background start, brief start, brief timer, brief stop, background stop");
}

#[test]
fn failures_that_nobody_hears_are_logged() {
    let status = in_own_process(|| {
        let warnings = Warnings::record();
        let failing = |text: &'static str| {
            Probe::new(move |_, event| if let Event::Stop = event { Err(text.into()) } else { Ok(()) })
        };
        let mut spawn_child = spawning(failing("with its parent"));
        let parent = Probe::new(move |cx, event| spawn_child(cx, event).map(|()| cx.shutdown_now()));
        let error = run([parent, failing("first"), failing("second")]).unwrap_err();
        assert!(error.to_string().ends_with("first"));
        let logged = warnings.text();
        assert!(logged.contains("on_stop: with its parent") && logged.contains("on_stop: second"), "{logged}");
    });
    assert!(status.success(), "{status}");
}
