//! The dump, on virtual time so that all of its text is known.

use crate::prelude::*;
use maypole_handlers::Echo;

#[test]
fn the_dump_says_what_keeps_the_loop_running_and_what_each_handler_owns() {
    let mut sim = with_echo(Faults::none());
    sim.host("host", |event_loop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        let set_up = |_: &mut Probe, cx: &mut Cx| {
            let (listener, stream) = (cx.listen("0.0.0.0:80").unwrap(), cx.connect("server:7"));
            cx.pause_listener(listener);
            cx.pause(stream);
            cx.set_interval(60 * SECOND);
            cx.spawn_future(std::future::pending());
            cx.watch_signal(Signal::Hangup).unwrap();
            (0..22).for_each(|_| _ = cx.spawn(Echo));
        };
        event_loop.with(&probe, set_up).unwrap();
        let background = event_loop.spawn(Echo);
        event_loop
            .with(&background, |_, cx| (cx.run_in_background(), (0..25).for_each(|_| _ = cx.set_timer(Duration::MAX))))
            .unwrap();
    });
    sim.run_for(10 * SECOND).unwrap();
    let dump = sim.with("host", |event_loop| event_loop.dump()).unwrap();
    let children: String = (2..22).map(|id| format!("  handler {id} maypole_handlers::echo::Echo\n")).collect();
    let timers: String = (2..22).map(|id| format!("  timer {id}, never due\n")).collect();
    let expected = format!(
        "the loop is running and waits for top-level handlers that have not stopped (1)
handler 1 maypole_tests::probe::Probe, keeps the loop running
  listener 1, on 0.0.0.0:80, paused
  stream 1, TCP with 10.0.0.2:7, paused
  timer 1, due in 50.0s, every 60s
  task 1
  SIGHUP
{children}  and 2 more handlers
handler 24 maypole_handlers::echo::Echo, in the background
{timers}  and 5 more timers
"
    );
    assert_eq!(dump, expected);
}

#[test]
fn the_dump_names_the_stream_that_holds_up_an_exit() {
    let mut sim = with_echo(Faults::none().buffers(KIB..=KIB));
    let client = sim.connect("server:7");
    client.pause();
    client.write(pattern(10 * KIB));
    sim.run_until_quiet().unwrap();
    sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown());
    sim.run_for(SECOND).unwrap();
    let dump = sim.with("server", |event_loop| event_loop.dump()).unwrap();
    let start =
        "the loop is shutting down, with 4.0s of grace left, and waits for streams that are still closing (1)\n";
    assert!(dump.starts_with(start) && dump.contains(", flushing before it closes, bytes queued: "), "{dump}");
}
