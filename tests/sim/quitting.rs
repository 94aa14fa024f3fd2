//! How a host that pumps once a frame ends, and what becomes of its files.

use crate::prelude::*;

const FRAME: Duration = Duration::from_millis(16);

fn game(react: fn(&mut Cx, &Event) -> Result) -> Sim {
    let mut sim = Sim::new(1);
    let drain = move |cx: &mut Cx, event: &Event| match event {
        Event::Shutdown => Ok(cx.stop_when_drained()),
        _ => react(cx, event),
    };
    sim.pumped_host("game", EventLoop::builder(), move |event_loop| _ = event_loop.spawn(Probe::new(drain)));
    for _ in 0..10 {
        frame(&mut sim).unwrap();
    }
    sim
}

fn frame(sim: &mut Sim) -> Result<Status, Error> {
    sim.run_for(FRAME).unwrap();
    sim.with("game", |network| network.pump(MS)).unwrap()
}

/// Returns how many frames that took.
fn quit(sim: &mut Sim) -> Result<usize, Error> {
    sim.with("game", |network| network.shutdown_handle().shutdown());
    for frames in 1..10_000 {
        if frame(sim)? == Status::Finished {
            return Ok(frames);
        }
    }
    panic!("it does not finish");
}

fn save_chunks(cx: &mut Cx, event: &Event) -> Result {
    for number in (0..300).filter(|_| matches!(event, Event::Stop)) {
        cx.create_folder("world", |_| order(|_| ()))?;
        cx.write_file(format!("world/{number}"), "chunk", |_| order(|_| ()))?;
    }
    Ok(())
}

#[test]
fn saves_that_each_take_a_frame_outlast_the_grace_period() {
    let mut sim = game(save_chunks);
    assert!(FRAME * quit(&mut sim).unwrap() as u32 > 5 * SECOND);
    assert!((0..300).all(|number| sim.read_file("game", format!("world/{number}")).is_some()));
}

#[test]
fn a_stuck_disk_gets_one_more_second() {
    let mut sim = game(save_chunks);
    sim.inject(Fault::SlowDisk("game"), 600 * SECOND);
    assert_eq!(quit(&mut sim).unwrap_err().kind(), ErrorKind::ShutdownTimeout);
    assert_eq!(sim.elapsed().as_secs(), 6);
}

#[test]
fn saves_that_a_newer_one_has_replaced_take_no_frame() {
    let mut sim = game(|cx, event| {
        for number in (0..500).filter(|_| matches!(event, Event::Stop)) {
            cx.write_file("save", number.to_string(), |_| order(|_| ()))?;
        }
        Ok(())
    });
    assert!(quit(&mut sim).unwrap() < 10);
    assert_eq!(sim.read_file("game", "save").unwrap(), b"499");
}

#[test]
fn a_timer_that_starts_a_job_in_each_frame_does_not_hold_up_the_end() {
    let mut sim = game(|cx, event| {
        match event {
            Event::Start => _ = cx.set_interval(FRAME / 2),
            Event::Timer(_) => _ = cx.spawn_job(|| (), |_| order(|_| ()))?,
            _ => {}
        }
        Ok(())
    });
    assert!(quit(&mut sim).unwrap() < 10);
}

#[test]
fn nor_does_a_feed_that_is_appended_to_a_file() {
    let mut sim = game(|cx, event| {
        match event {
            Event::Start => _ = cx.set_timer(SECOND),
            Event::Timer(_) => _ = cx.connect("tester:7"),
            Event::Connect(stream) => {
                let file = cx.open_file("feed", Access::Write)?;
                cx.set_state(*stream, file);
            }
            Event::Read(stream, data) => cx.append(*cx.state(*stream).unwrap(), &data[..])?,
            _ => {}
        }
        Ok(())
    });
    let listener = sim.listen(7);
    (0..70).for_each(|_| _ = frame(&mut sim).unwrap());
    let server = listener.accept().unwrap();
    for number in 0..10 {
        server.write("line");
        if number == 5 {
            sim.with("game", |network| network.shutdown_handle().shutdown());
        }
        frame(&mut sim).unwrap();
    }
    assert!(server.has_eof() && sim.read_file("game", "feed").unwrap().len() >= 5 * "line".len());
}

#[test]
fn a_producer_that_a_file_has_paused_is_waited_for() {
    let mut sim = game(|cx, event| {
        if let Event::Start = event {
            let file = cx.open_file("export", Access::Write)?;
            let mut rows = (0..200).map(move |_| order(move |cx| cx.append(file, [0; 64 * KIB]).unwrap()));
            cx.spawn_producer(move |_| std::task::Poll::Ready(rows.next()));
        }
        Ok(())
    });
    assert!(sim.read_file("game", "export").unwrap().len() < 200 * 64 * KIB);
    quit(&mut sim).unwrap();
    assert_eq!(sim.read_file("game", "export").unwrap().len(), 200 * 64 * KIB);
}

#[test]
fn what_a_last_result_leaves_for_on_before_sleep_is_saved() {
    struct Saver(bool);

    impl Handler for Saver {
        fn on_shutdown(&mut self, cx: &mut Context) -> Result {
            cx.watch_sleep();
            cx.set_interval(FRAME / 2);
            cx.spawn_job(|| (), drop)?;
            Ok(cx.stop_when_drained())
        }

        fn on_message(&mut self, _: &mut Context, (): ()) -> Result {
            Ok(self.0 = true)
        }

        fn on_before_sleep(&mut self, cx: &mut Context) -> Result {
            if std::mem::take(&mut self.0) {
                let file = cx.open_file("save", Access::Write)?;
                cx.append(file, "last")?;
            }
            Ok(())
        }
    }
    let mut sim = Sim::new(1);
    sim.pumped_host("game", EventLoop::builder(), |event_loop| _ = event_loop.spawn(Saver(false)));
    quit(&mut sim).unwrap();
    assert_eq!(sim.read_file("game", "save").unwrap(), b"last");
}

#[test]
fn a_failure_that_uses_up_the_budget_is_reported_before_the_next_frame() {
    let mut sim = Sim::new(1);
    sim.pumped_host("game", EventLoop::builder(), |_| ());
    sim.with("game", |network| {
        let fail = |_: &mut Cx, event: &Event| if let Event::Start = event { Err("corrupt".into()) } else { Ok(()) };
        let probe = network.spawn(Probe::new(fail));
        assert_eq!(network.pump(Duration::ZERO).unwrap(), Status::Busy);
        assert!(network.with(&probe, |_, _| ()).is_err());
        let cause = network.shutdown_cause();
        assert!(matches!(cause, Some(ShutdownCause::Failure(error)) if error.to_string().ends_with("corrupt")));
        network.pump(SECOND).unwrap_err();
    });
}
