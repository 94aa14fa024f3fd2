//! Deferred messages, and the callback before the loop sleeps.

use crate::prelude::*;

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine 8 may report two sockets that are ready in two waits")]
fn a_deferred_message_comes_after_all_of_the_turns_input() {
    let (log, heard) = mpsc::channel();
    let rig = Rig::new(move |cx, event| {
        if let Event::Read(..) = event {
            let (log, _) = (log.clone(), log.send("read"));
            cx.defer(order(move |_| _ = log.send("deferred")));
        }
        Ok(())
    });
    let clients = [rig.accept(), rig.accept()];
    // Paused until both inputs have arrived, so that they share a turn.
    let streams = clients.each_ref().map(|(_, stream)| *stream);
    rig.order(move |cx| streams.map(|stream| cx.pause(stream)));
    clients.iter().for_each(|(client, _)| { client }.write_all(b"x").unwrap());
    rig.assert_sleeps();
    rig.order(move |cx| streams.map(|stream| cx.resume(stream)));
    assert_eq!([(); 4].map(|()| heard.recv_timeout(PATIENCE).unwrap()), ["read", "read", "deferred", "deferred"]);
}

#[test]
fn work_that_keeps_deferring_itself_starves_no_socket_or_timer() {
    fn slice(cx: &mut Cx) {
        cx.defer(order(slice));
    }
    let rig = Rig::new(echo);
    rig.order(slice);
    let (client, _) = rig.accept();
    assert_echoes(&client);
    rig.read(4);
    rig.order(|cx| cx.set_timer(MS));
    expect!(rig, Event::Timer(_));
}

#[test]
fn what_is_written_before_sleep_is_flushed_and_the_loop_still_sleeps() {
    let mut unanswered = None;
    let rig = Rig::new(move |cx, event| {
        match event {
            Event::Read(stream, _) => unanswered = Some(*stream),
            Event::BeforeSleep => unanswered.take().into_iter().for_each(|stream| cx.write(stream, "ping")),
            _ => {}
        }
        Ok(())
    });
    let (client, _) = rig.accept();
    rig.order(|cx| cx.watch_sleep());
    assert_echoes(&client);
    rig.assert_sleeps();
}

#[test]
fn code_that_the_host_ran_is_followed_by_on_before_sleep() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe =
        event_loop.spawn(Probe::new(|cx, event| Ok(_ = matches!(event, Event::BeforeSleep).then(|| cx.stop()))));
    event_loop.pump(Duration::MAX).unwrap();
    event_loop.with(&probe, |_, cx| cx.watch_sleep()).unwrap();
    assert!(event_loop.next_deadline().is_some());
    assert_eq!(event_loop.pump(Duration::MAX).unwrap(), Status::Finished);
}
