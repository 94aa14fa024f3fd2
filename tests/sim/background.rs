//! How background handlers end with their loop.

use crate::prelude::*;

type Written = Rc<RefCell<Vec<u32>>>;

/// Writes its entries in order, with one job at a time. It fails on 0.
#[derive(Default)]
struct Journal {
    waiting: Vec<u32>,
    written: Written,
}

enum Mail {
    Entry(u32),
    Written,
}

impl Handler<Mail> for Journal {
    fn on_start(&mut self, cx: &mut Context<Mail>) -> Result {
        Ok(cx.run_in_background())
    }

    fn on_message(&mut self, cx: &mut Context<Mail>, mail: Mail) -> Result {
        let has_next = match mail {
            Mail::Entry(0) => return Err("on purpose".into()),
            Mail::Entry(entry) => {
                self.waiting.push(entry);
                self.waiting.len() == 1
            }
            Mail::Written => {
                self.written.borrow_mut().push(self.waiting.remove(0));
                !self.waiting.is_empty()
            }
        };
        if has_next {
            cx.spawn_job(|| (), |_| Mail::Written)?;
        }
        Ok(())
    }
}

/// Sends these entries from its `on_stop`.
fn last_words(journal: Address<Mail>, entries: &'static [u32]) -> Probe {
    Probe::new(move |cx, event| match event {
        Event::Shutdown => Ok(cx.stop_when_drained()),
        Event::Stop => Ok(entries.iter().try_for_each(|&entry| journal.send(Mail::Entry(entry)))?),
        _ => Ok(()),
    })
}

#[test]
fn in_a_shutdown_it_finishes_what_the_last_messages_have_started() {
    let (mut sim, written) = (Sim::new(1), Written::default());
    let shared = written.clone();
    sim.host("server", move |event_loop| {
        let journal = event_loop.spawn(Journal { written: shared.clone(), ..Journal::default() });
        event_loop.spawn(last_words(journal.address(), &[1, 2, 3]));
        event_loop.shutdown_handle().shutdown();
    });
    sim.run_for(SECOND).unwrap();
    assert_eq!((written.take(), sim.is_running("server")), (vec![1, 2, 3], false));
}

#[test]
fn so_it_does_if_the_last_foreground_handler_stops_before_any_on_shutdown() {
    let (mut sim, written) = (Sim::new(1), Written::default());
    let shared = written.clone();
    sim.host("server", move |event_loop| {
        let journal = event_loop.spawn(Journal { written: shared.clone(), ..Journal::default() }).address();
        event_loop.spawn(Probe::new(move |cx, event| {
            if let Event::Timer(_) = event {
                (1..=3).try_for_each(|entry| journal.send(Mail::Entry(entry)))?;
                cx.shutdown();
                cx.stop();
            }
            cx.set_timer(MS);
            Ok(())
        }));
    });
    sim.run_for(SECOND).unwrap();
    assert_eq!((written.take(), sim.is_running("server")), (vec![1, 2, 3], false));
}

#[test]
fn the_youngest_stops_first_so_that_it_can_send_to_an_older_one() {
    let (mut sim, has_arrived) = (Sim::new(1), std::sync::Arc::new(std::sync::OnceLock::new()));
    let shared = has_arrived.clone();
    sim.host("server", move |event_loop| {
        let sink = event_loop.spawn(Probe::new(|cx, _| Ok(cx.run_in_background()))).address();
        let shared = shared.clone();
        event_loop.spawn(Probe::new(move |cx, event| {
            let shared = shared.clone();
            match event {
                Event::Stop => Ok(sink.send(order(move |_| _ = shared.set(()))).map_err(Error::from)?),
                _ => Ok(cx.run_in_background()),
            }
        }));
    });
    sim.run_for(SECOND).unwrap();
    assert!(has_arrived.get().is_some());
}

#[test]
fn messages_that_wait_for_its_restart_are_a_loss() {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| {
        let journal = event_loop.supervise(&Restart::new(), Journal::default).address();
        event_loop.spawn(Probe::new(move |cx, event| match event {
            Event::Start => {
                cx.set_timer(MS);
                Ok([0, 1, 2].into_iter().try_for_each(|entry| journal.send(Mail::Entry(entry)))?)
            }
            _ => Ok(cx.stop()),
        }));
    });
    let error = sim.run_for(SECOND).unwrap_err().to_string();
    assert!(error.contains("could not wait for a restart, with 2 of the messages"), "{error}");
}

#[test]
fn one_that_always_has_a_file_operation_under_way_does_not_keep_the_loop_running() {
    fn log(cx: &mut Cx, file: FileId) {
        let _ = cx.append(file, "line").and_then(|()| cx.sync_file(file, move |_| order(move |cx| log(cx, file))));
    }
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().job_time(10 * MS..=10 * MS));
    let has_stopped = Rc::new(Cell::new(false));
    let shared = has_stopped.clone();
    sim.host("server", move |event_loop| {
        let has_stopped = shared.clone();
        event_loop.spawn(Probe::new(move |cx, event| match event {
            Event::Start => {
                Ok(cx.open_file("log", Access::Write).map(|file| (cx.run_in_background(), log(cx, file)).1)?)
            }
            Event::Stop => Ok(has_stopped.set(true)),
            _ => Ok(()),
        }));
        event_loop.spawn(Probe::new(|cx, event| match event {
            Event::Start => Ok(_ = cx.set_timer(SECOND)),
            Event::Timer(_) => Ok(cx.stop()),
            _ => Ok(()),
        }));
    });
    sim.run_for(2 * SECOND).unwrap();
    assert!(has_stopped.get());
}

#[test]
fn it_outlasts_the_file_writes_of_a_handler_that_has_stopped() {
    for appends in [false, true] {
        let mut sim = Sim::new(1);
        sim.set_faults(Faults::none().job_time(SECOND..=SECOND));
        let has_stopped = Rc::new(Cell::new(false));
        let shared = has_stopped.clone();
        sim.host("server", move |event_loop| {
            let has_stopped = shared.clone();
            event_loop.spawn(Probe::new(move |cx, event| match event {
                Event::Start => Ok(cx.run_in_background()),
                Event::Stop => Ok(has_stopped.set(true)),
                _ => Ok(()),
            }));
            event_loop.spawn(Probe::new(move |cx, event| {
                match event {
                    Event::Start if appends => {
                        cx.open_file("log", Access::Write).and_then(|file| cx.append(file, "x"))?
                    }
                    Event::Start => _ = cx.write_file("state", "x", |_| order(|_| {}))?,
                    _ => {}
                }
                Ok(cx.stop())
            }));
        });
        sim.run_for(SECOND / 2).unwrap();
        assert!(!has_stopped.get());
        sim.run_until_quiet().unwrap();
        assert!(has_stopped.get());
    }
}
