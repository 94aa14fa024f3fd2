//! Deferred messages, and the callback before the loop sleeps.

use crate::prelude::*;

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
    rig.order(|cx| cx.unwatch_sleep());
    rig.pending();
    rig.assert_quiet();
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
