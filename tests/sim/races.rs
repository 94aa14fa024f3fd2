//! Orders of events that real sockets cannot be made to repeat.

use crate::prelude::*;

#[test]
fn a_stream_that_is_aborted_in_the_turn_in_which_it_connects_gets_no_on_connect() {
    let (mut sim, heard) = (with_echo(Faults::none()), Rc::new(RefCell::new(Vec::new())));
    let log = heard.clone();
    sim.host("client", move |event_loop| {
        let (log, mut streams) = (log.clone(), Vec::new());
        event_loop.spawn(Probe::new(move |cx, event| {
            match event {
                Event::Start => streams.extend([(); 2].map(|()| cx.connect(("10.0.0.2", 7)))),
                Event::Connect(_) => cx.abort(streams[1]),
                _ => {}
            }
            Ok(log.borrow_mut().push(event.name()))
        }));
    });
    sim.run_until_quiet().unwrap();
    assert_eq!(*heard.borrow(), ["start", "connect", "close"]);
}

#[test]
fn a_timer_that_sets_itself_again_at_zero_waits_a_turn_though_the_clock_stands_still() {
    let mut sim = Sim::new(1);
    let ticks = add_probe(&mut sim, "host", |cx, _| {
        cx.set_timer(Duration::ZERO);
        Some(format!("{:?}", cx.now()))
    });
    sim.run_until(SECOND, || ticks.borrow().len() > 10).unwrap();
    let ticks = &ticks.borrow()[2..];
    assert_eq!(BTreeSet::from_iter(ticks).len(), ticks.len());
}
