//! What a host can ask, lend and await.

use crate::prelude::*;

#[test]
fn a_failure_shows_at_once_while_the_loop_still_lingers_and_stays_after_the_end() {
    let mut event_loop = EventLoop::new().unwrap();
    let (listener, address) = listener();
    let stays = event_loop.spawn(Probe::new(ignore));
    event_loop.with(&stays, |_, cx| cx.connect(address)).unwrap();
    assert!(event_loop.shutdown_cause().is_none());
    event_loop.spawn(Probe::new(|_, _| panic!("on purpose")));
    let is_panic = |event_loop: &EventLoop| matches!(event_loop.shutdown_cause(), Some(ShutdownCause::Failure(error)) if error.kind() == ErrorKind::Panic);
    assert_ne!(event_loop.pump(PATIENCE).unwrap(), Status::Finished);
    assert!(is_panic(&event_loop));
    event_loop.with(&stays, |_, cx| cx.shutdown_now()).unwrap();
    drop(listener);
    assert_eq!(event_loop.run().unwrap_err().kind(), ErrorKind::Panic);
    assert_eq!(event_loop.pump(MS).unwrap(), Status::Finished);
    assert!(is_panic(&event_loop));
}

#[test]
fn the_cause_of_a_shutdown_is_whoever_asked_first() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    event_loop.with(&probe, |_, cx| cx.shutdown()).unwrap();
    event_loop.shutdown_handle().shutdown();
    assert!(matches!(event_loop.shutdown_cause(), Some(ShutdownCause::Handler(id)) if id == probe.id()));

    let event_loop = EventLoop::new().unwrap();
    event_loop.shutdown_handle().shutdown();
    assert!(matches!(event_loop.shutdown_cause(), Some(ShutdownCause::Request)));
}

#[test]
fn with_and_run_lend_the_hosts_state() {
    let note = |cx: &mut Cx, name: String| cx.with_host(|names: &mut Vec<String>, _| names.push(name));
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(move |cx, event| Ok(note(cx, event.name())?)));
    let mut names = Vec::<String>::new();
    event_loop.with_host(&probe, &mut names, |_, cx| note(cx, "with".into())).unwrap().unwrap();
    probe.address().send(order(|cx| cx.stop())).unwrap();
    event_loop.run_with(&mut names).unwrap();
    assert_eq!(names, ["start", "with", "stop"]);
}

#[test]
fn an_async_host_is_woken_for_input_and_timers_and_not_while_the_loop_is_idle() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(echo));
    let listen = |_: &mut _, cx: &mut Cx| cx.listen(any_port()).and_then(|id| cx.listener_addr(id));
    let address = event_loop.with(&probe, listen).unwrap().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        // A wake-up from before the first wait may still come.
        let mut wake_ups = 0;
        while tokio::time::timeout(50 * MS, event_loop.due()).await.is_ok() {
            event_loop.pump(MS).unwrap();
            wake_ups += 1;
            assert!(wake_ups < 5);
        }
        assert!(event_loop.wake_with(|| ()).is_err());
        let client = thread::spawn(move || {
            assert_streams_back(connect(address), MIB);
            probe.address().send(order(|cx| _ = cx.send_after(MS, order(|cx| cx.shutdown())))).unwrap();
        });
        while event_loop.pump(MS).unwrap() != Status::Finished {
            tokio::time::timeout(PATIENCE, event_loop.due()).await.unwrap().unwrap();
        }
        event_loop.due().await.unwrap();
        client.join().unwrap();
    });
}
