//! A flight recording replays the run's errors, panics and aborts.

use crate::flight_calls::{assert_differs, player, recorder, run, sink};
use crate::prelude::*;
use std::rc::Rc;
use tempfile::TempDir;

#[test]
fn a_side_effect_fails_in_the_replay_as_it_did_and_so_does_the_start_after_a_restart() {
    let start = |builder, is_replay: bool| {
        let starts = Rc::new(std::cell::Cell::new(0));
        let count = starts.clone();
        let failure = run(builder, move |_| {
            count.set(count.get() + 1);
            maypole::side_effect(|| Ok(assert!(!is_replay)))?;
            Ok(maypole::side_effect(|| Err(Error::new(ErrorKind::Overflow, format!("try {}", count.get()))))?)
        });
        (failure.unwrap_err().to_string(), starts.get())
    };
    let folder = TempDir::new().unwrap();
    for (failure, starts) in [start(recorder(&folder), false), start(player(&folder), true)] {
        assert!(failure.ends_with("on_start: try 2") && starts == 2, "{failure}, {starts}");
    }
}

/// The run and its replay both fail with this panic.
#[track_caller]
fn assert_replays_panic(text: &str, script: fn(&mut Context) -> Result) {
    let folder = TempDir::new().unwrap();
    for builder in [recorder(&folder), player(&folder)] {
        let error = run(builder, script).unwrap_err();
        assert!(error.kind() != ErrorKind::ReplayDiffers && error.to_string().ends_with(text), "{error}");
    }
}

#[test]
fn a_panic_in_a_side_effect_is_replayed() {
    assert_replays_panic("no printer", |cx| {
        maypole::side_effect(|| Ok(assert!(std::panic::catch_unwind(|| panic!("recovered")).is_err())))?;
        cx.set_timer(MS);
        let caught = std::panic::catch_unwind(|| maypole::side_effect(|| panic!("caught")));
        assert_eq!(caught.unwrap_err().downcast_ref::<String>().map_or("caught", String::as_str), "caught");
        cx.set_timer(MS);
        maypole::side_effect(|| panic!("no printer"))?;
        Ok(_ = cx.set_timer(MS))
    });
}

#[test]
fn the_closure_of_configure_runs_in_the_replay_where_it_did() {
    assert_replays_panic("call 2", |cx| {
        let mut calls = 0;
        let stream = sink(cx)?;
        cx.configure(stream, |options| {
            calls += 1;
            options
        })?;
        let unknown: StreamId = postcard::from_bytes(&postcard::to_stdvec(&cx.id())?)?;
        assert_eq!(cx.configure(unknown, |_| panic!("it is gone")).unwrap_err().kind(), ErrorKind::Gone);
        Ok(cx.configure(stream, |_| panic!("call {}", calls + 1))?)
    });
}

#[test]
fn a_run_that_has_failed_for_a_loss_is_no_pass() {
    let folder = TempDir::new().unwrap();
    let script = |cx: &mut Context| {
        cx.write_file("no/such/folder", "lost", drop)?;
        Ok(cx.stop())
    };
    let loss = run(recorder(&folder), script).unwrap_err();
    let error = run(player(&folder), script).unwrap_err();
    assert!(error.to_string().ends_with(&format!("not replayed: {loss}")), "{error}");
}

/// Its `on_write` panics, which costs only the stream. Then one of its futures does.
struct Isolating;

impl Handler for Isolating {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let stream = sink(cx)?;
        Ok(cx.write(stream, "x"))
    }

    fn on_write(&mut self, _: &mut Context, _: StreamId) -> Result {
        panic!("in a callback")
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, _: Closed) -> Result {
        Ok(_ = cx.spawn_future(async { panic!("in a future") }))
    }

    fn isolates_panics(&self) -> bool {
        true
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}

#[test]
fn an_isolated_panic_does_not_hide_a_later_failure() {
    let folder = TempDir::new().unwrap();
    for builder in [recorder(&folder), player(&folder)] {
        let mut event_loop = builder.build().unwrap();
        event_loop.spawn(Isolating);
        assert!(event_loop.run().unwrap_err().to_string().contains("in a future"));
    }
}

/// Its `on_write` panics if it has a text for that, and its stream's end is the run's.
struct Fragile(Option<&'static str>);

impl Handler for Fragile {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let stream = sink(cx)?;
        Ok(cx.write(stream, "x"))
    }

    fn on_write(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        self.0.inspect(|text| panic!("{text}"));
        Ok(cx.close(stream))
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, _: Closed) -> Result {
        Ok(cx.shutdown_now())
    }

    fn isolates_panics(&self) -> bool {
        true
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}

fn run_fragile(builder: Builder, panic: Option<&'static str>) -> Result<(), Error> {
    let mut event_loop = builder.build()?;
    event_loop.spawn(Fragile(panic));
    event_loop.run()
}

#[test]
fn an_isolated_panic_fails_a_regression_test_until_it_is_fixed() {
    let folder = TempDir::new().unwrap();
    let (file, flight) = (folder.path().join("run.rec"), folder.path().join("flight"));
    for (path, builder) in
        [(&file, EventLoop::builder().record(&file)), (&flight, EventLoop::builder().flight_recorder(&flight))]
    {
        run_fragile(builder, Some("the bug")).unwrap();
        let replay = |checks| EventLoop::builder().replay_with(path, &ReplayOptions::new().check_output(checks));
        run_fragile(replay(true), Some("the bug")).unwrap();
        assert!(run_fragile(replay(false), Some("the bug")).unwrap_err().to_string().ends_with("the bug"));
        run_fragile(replay(false), None).unwrap();
    }
}

#[test]
fn a_replay_notices_another_panic() {
    let folder = TempDir::new().unwrap();
    run_fragile(recorder(&folder), Some("at 6")).unwrap();
    assert_differs(run_fragile(player(&folder), Some("at 12")), r#"expected the panic "at 6""#);
}

#[test]
fn a_failure_that_prints_an_instant_is_the_same_in_a_replay() {
    let fail = |builder, word| run(builder, move |cx| Err(format!("{:?} is {word}", cx.now()).into()));
    let folder = TempDir::new().unwrap();
    fail(recorder(&folder), "late").unwrap_err();
    assert_eq!(fail(player(&folder), "late").unwrap_err().kind(), ErrorKind::Custom);
    assert_differs(fail(player(&folder), "early"), "is early");
}

#[cfg(unix)] // The tests tell an abort by its signal.
mod aborts {
    use super::*;
    use std::os::unix::process::ExitStatusExt;

    /// Records in a child process, whose working folder is the recording's.
    fn record_abort(record: impl FnOnce()) -> TempDir {
        let folder = TempDir::new().unwrap();
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command.env("RUST_BACKTRACE", "0").current_dir(&folder);
        assert_eq!(in_process_of(command, record).signal(), Some(libc::SIGABRT));
        folder
    }

    fn recorder() -> Builder {
        EventLoop::builder().flight_recorder(".")
    }

    extern "C" fn cannot_unwind() {
        panic!("no way back");
    }

    #[test]
    fn a_panic_that_the_run_has_survived_is_not_taken_for_the_cause_of_its_end() {
        let start = |builder, at_restart: fn()| {
            let starts = std::cell::Cell::new(0);
            run(builder, move |_| Ok(if starts.replace(1) == 0 { panic!("survived") } else { at_restart() }))
        };
        let folder = record_abort(|| drop(start(recorder(), || std::process::abort())));
        start(player(&folder), || {}).unwrap();
    }

    #[test]
    fn one_in_a_side_effect_is_replayed() {
        let script = |_: &mut Context| Ok(maypole::side_effect(|| Ok(cannot_unwind()))?);
        let folder = record_abort(|| drop(run(recorder(), script)));
        assert_eq!(run(player(&folder), script).unwrap_err().kind(), ErrorKind::Panic);
    }

    #[test]
    fn one_outside_any_callback_is_no_pass() {
        let script = |cx: &mut Context| Ok(_ = cx.spawn_future(async { cannot_unwind() }));
        let folder = record_abort(|| drop(run(recorder(), script)));
        assert_eq!(run(player(&folder), script).unwrap_err().kind(), ErrorKind::Panic);
    }
}
