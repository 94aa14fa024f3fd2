//! Several loops, and streams that go from one to another.

use crate::prelude::*;

/// Runs three loops, each of whose probes has `react` and greets its clients with its index.
fn run_group(
    react: fn(usize, &mut Cx, &Event) -> Result,
    test: impl FnOnce(SocketAddr, Vec<Address<Order>>) + Send,
) -> Result<(), Error> {
    let mut group = EventLoop::builder().grace(Duration::MAX).build_group(3).unwrap();
    let probes = group.each(move |index, event_loop| {
        let home = thread::current().id();
        event_loop.spawn(Probe::new(move |cx, event| {
            assert_eq!(thread::current().id(), home);
            if let Event::Accept(stream, _) = *event {
                cx.write(stream, [index as u8]);
            }
            react(index, cx, event)
        }))
    });
    let addresses: Vec<_> = probes.iter().map(Handle::address).collect();
    let listener = group.listen(any_port(), &probes).unwrap();
    let address = group.listener_addr(listener).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || test(address, addresses));
        group.run()
    })
}

fn just_echo(_: usize, cx: &mut Cx, event: &Event) -> Result {
    echo(cx, event)
}

fn loop_of_next_client(address: SocketAddr) -> u8 {
    let client = connect(address);
    let index = read_exactly(&client, 1)[0];
    assert_echoes(&client);
    index
}

#[test]
fn connections_are_dealt_evenly_to_the_handlers_that_are_left() {
    let outcome = run_group(just_echo, |address, probes| {
        assert_eq!([(); 30].map(|()| loop_of_next_client(address)).to_vec(), [0, 1, 2].repeat(10));
        let stopped = probes[1].ask(
            |reply: Reply<()>| order(|cx| _ = (cx.send_after(Duration::MAX, order(|_| drop(reply))), cx.stop())),
            PATIENCE,
        );
        while !matches!(probes[1].send(order(|_| ())), Err(SendError::Gone(_))) {}
        let dealt = [(); 4].map(|()| loop_of_next_client(address));
        probes[2].send(order(|cx| cx.shutdown())).unwrap();
        assert_eq!((stopped.is_err(), dealt), (true, [0, 2, 0, 2]));
    });
    outcome.unwrap();
}

#[test]
fn a_failure_on_any_loop_shuts_all_down_and_comes_back_from_run() {
    for failing in 0..3 {
        let outcome = run_group(just_echo, |_, probes| probes[failing].send(order(|_| panic!("on purpose"))).unwrap());
        assert!(outcome.unwrap_err().to_string().ends_with("on purpose"));
    }
}

#[test]
fn run_returns_the_cause_and_not_a_failure_that_follows_from_it() {
    let fail_at_stop = |_, cx: &mut Cx, event: &Event| match event {
        Event::Stop => Err("a consequence".into()),
        _ => echo(cx, event),
    };
    let outcome = run_group(fail_at_stop, |_, probes| probes[2].send(order(|_| panic!("the cause"))).unwrap());
    assert!(outcome.unwrap_err().to_string().ends_with("the cause"));
}

#[test]
fn shutdown_now_on_one_loop_ends_the_grace_time_of_all() {
    run_group(|_, _, _| Ok(()), |_, probes| probes[1].send(order(|cx| cx.shutdown_now())).unwrap()).unwrap();
}

#[test]
fn a_shutdown_reaches_the_others_when_the_first_loop_has_nothing_to_do_and_before_run() {
    let mut group = Group::new(2).unwrap();
    group.each(|index, event_loop| (index == 1).then(|| event_loop.spawn(Probe::new(echo))));
    group.shutdown_handle().shutdown();
    group.run().unwrap();
}

#[test]
fn a_group_that_is_dropped_unrun_ends_its_threads() {
    let (mut group, (alive, ended)) = (Group::new(3).unwrap(), mpsc::channel::<()>());
    group.each(move |_, event_loop| {
        let alive = alive.clone();
        event_loop.spawn(Probe::new(move |_, _| Ok(alive.send(())?)));
    });
    drop(group);
    assert_eq!(ended.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    assert_eq!(Group::new(0).unwrap_err().to_string(), "a group has 1 to 1024 loops, not 0");
}

#[test]
fn a_moved_stream_keeps_its_output_its_unread_input_and_its_place_under_the_limit() {
    let there = Rig::new(echo);
    let heir = there.address.clone();
    let here = Rig::new(move |cx, event| {
        match *event {
            Event::Accept(stream, _) => cx.set_framing(stream, framing::Lines::new(9)),
            Event::Read(stream, _) => (cx.write(stream, pattern(8 * MIB)), cx.move_to(stream, &heir)?).0,
            _ => {}
        }
        Ok(())
    });
    let address = here.listen_with(ListenOptions::new().limit(ConnectionLimit::new(1)));
    let (mut client, _waiting) = (connect(address), connect(address));
    client.write_all(b"move\nunread").unwrap();
    assert!(read_exactly(&client, 8 * MIB + 6) == [&pattern(8 * MIB)[..], b"unread"].concat());
    let stream = expect!(here, Event::Accept(stream, _) => stream);
    expect!(here, Event::Read(..));
    assert!(matches!(here.closed(stream).reason, CloseReason::Moved));
    let moved = expect!(there, Event::Adopt(stream) => stream);
    assert_eq!(there.order(move |cx| cx.peer_addr(moved)).unwrap(), client.local_addr().unwrap());
    here.assert_quiet();
    assert_streams_back(client, MIB);
    expect!(here, Event::Accept(..));
}

#[test]
fn a_move_outlives_the_mover_and_fails_clearly_without_an_heir() {
    let (here, there) = (Rig::new(ignore), Rig::new(echo));
    let ((client, stream), heir) = (here.accept(), there.address.clone());
    let mover = move |cx: &mut Cx, event: &Event| match *event {
        Event::Adopt(stream) => Ok((cx.move_to(stream, &heir)?, cx.stop()).0),
        _ => Ok(()),
    };
    let gone = here.order(move |cx| cx.spawn_for(stream, Probe::new(mover)).unwrap().address());
    expect!(here, Event::ChildStop(_, Ok(())));
    assert_echoes(&client);

    let (_client, stream) = here.accept();
    assert_eq!(here.order(move |cx| cx.move_to(stream, &gone)).unwrap_err().kind(), ErrorKind::Gone);
    here.order(move |cx| {
        let doomed = cx.spawn(Probe::new(|cx, _| Ok(cx.stop())));
        cx.move_to(stream, &doomed.address()).unwrap();
    });
    let is_lost = |event| matches!(event, Event::Close(_, closed) if error_kind(&closed) == Some(ErrorKind::Gone));
    assert!([here.next(), here.next()].into_iter().any(is_lost));
}

#[test]
fn a_group_that_never_ran_has_dropped_all_its_handlers_once_it_is_dropped() {
    struct Slow(#[expect(dead_code)] std::sync::Arc<()>);
    impl Handler for Slow {}
    impl Drop for Slow {
        fn drop(&mut self) {
            thread::sleep(if thread::current().name() == Some("maypole-2") { 100 * MS } else { Duration::ZERO });
        }
    }
    let handlers = std::sync::Arc::new(());
    let counted = std::sync::Arc::downgrade(&handlers);
    let mut group = Group::new(3).unwrap();
    group.each(move |_, event_loop| _ = event_loop.spawn(Slow(counted.upgrade().unwrap())));
    drop(group);
    assert_eq!(std::sync::Arc::strong_count(&handlers), 1);
}

#[test]
fn the_group_knows_the_address_of_a_listener_on_its_first_loop() {
    let mut group = Group::new(2).unwrap();
    let probe = group.first().spawn(Probe::new(ignore));
    let listener = group.first().with(&probe, |_, cx| cx.listen(any_port())).unwrap().unwrap();
    let address = group.first().with(&probe, |_, cx| cx.listener_addr(listener)).unwrap().unwrap();
    assert_eq!(group.listener_addr(listener).unwrap(), address);
}
