//! Orders of events that real sockets cannot be made to repeat.

use crate::prelude::*;

#[test]
fn a_stream_that_is_ended_in_the_turn_in_which_it_connects_gets_no_on_connect() {
    let endings: [fn(&mut Cx, StreamId); 2] = [|cx, stream| cx.close(stream), |cx, stream| cx.abort(stream)];
    for (end, has_failed) in endings.into_iter().flat_map(|end| [(end, false), (end, true)]) {
        let (mut sim, heard) = (with_echo(Faults::none()), Rc::new(RefCell::new(Vec::new())));
        let log = heard.clone();
        sim.host("client", move |event_loop| {
            let (log, mut streams) = (log.clone(), Vec::new());
            let options = ConnectOptions::new().stream(StreamOptions::new().queue_limit(1));
            event_loop.spawn(Probe::new(move |cx, event| {
                match event {
                    Event::Start => streams.extend([(); 2].map(|()| cx.connect_with(("10.0.0.2", 7), &options))),
                    Event::Connect(_) => {
                        if has_failed {
                            (0..2).for_each(|_| cx.write(streams[1], vec![0; 8 * MIB]));
                        }
                        end(cx, streams[1]);
                    }
                    Event::Close(_, closed) => {
                        assert_eq!(error_kind(closed), has_failed.then_some(ErrorKind::Overflow))
                    }
                    _ => {}
                }
                Ok(log.borrow_mut().push(event.name()))
            }));
        });
        sim.run_until_quiet().unwrap();
        assert_eq!(*heard.borrow(), ["start", "connect", "close"]);
    }
}

#[test]
fn a_timer_that_sets_itself_again_at_zero_waits_a_turn_though_the_clock_stands_still() {
    let mut sim = Sim::new(1);
    let ticks = add_probe(&mut sim, "host", |cx, _| {
        cx.set_timer(Duration::ZERO);
        Some(format!("{:?}", cx.now()))
    });
    sim.run_until(SECOND, |_| ticks.borrow().len() > 10).unwrap();
    let ticks = &ticks.borrow()[2..];
    assert_eq!(BTreeSet::from_iter(ticks).len(), ticks.len());
}
