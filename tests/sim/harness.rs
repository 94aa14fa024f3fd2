//! Time, names, jobs and seeds, and what the simulator says when a test goes wrong.

use crate::prelude::*;
use std::process::Command;

#[test]
fn a_day_of_timers_passes_in_virtual_time() {
    let mut sim = Sim::new(1);
    let log = add_probe(&mut sim, "clock", |cx, event| match event {
        Event::Start => (cx.set_interval(60 * SECOND), None).1,
        _ => Some(event.name()),
    });
    sim.run_for(86_400 * SECOND).unwrap();
    assert_eq!((log.borrow().len(), sim.elapsed()), (1440, 86_400 * SECOND));
}

#[test]
fn names_resolve_and_loopback_is_each_hosts_own() {
    let mut sim = Sim::new(1);
    add_probe(&mut sim, "Server", |cx, event| {
        matches!(event, Event::Start).then(|| ["0.0.0.0:1", "127.0.0.1:2"].map(|at| cx.listen(at).unwrap()));
        None
    });
    let log = add_probe(&mut sim, "client", |cx, event| match event {
        Event::Start => {
            (["server:1", "server:2", "localhost:1", "nowhere:1", "10.9.9.9:1"].map(|to| cx.connect(to)), None).1
        }
        Event::Connect(stream) => Some(format!("{stream}: reached {}", cx.peer_addr(*stream).unwrap())),
        Event::Close(stream, closed) => Some(format!("{stream}: {closed}")),
        _ => None,
    });
    sim.run_until_quiet().unwrap();
    log.borrow_mut().sort();
    let expected = [
        &format!("stream 1: reached {}:1", sim.ip("server")),
        "stream 2: cannot connect to server:2: connection refused",
        "stream 3: cannot connect to localhost:1: connection refused",
        "stream 4: cannot connect to nowhere:1: the simulation has no host of that name",
        "stream 5: cannot connect to 10.9.9.9:1: host unreachable",
    ];
    assert_eq!(*log.borrow(), expected);
}

#[test]
fn a_scripted_server_tests_a_client() {
    let mut sim = Sim::new(1);
    let listener = sim.listen(80);
    let log = add_probe(&mut sim, "client", |cx, event| match event {
        Event::Start => Some(cx.connect("tester:80")).map(|stream| cx.write(stream, "ping")).and(None),
        Event::Read(_, data) => Some(String::from_utf8_lossy(data).into()),
        _ => None,
    });
    sim.run_until_quiet().unwrap();
    let server = listener.accept().unwrap();
    assert_eq!((server.take_text(), listener.accept().is_none()), ("ping".into(), true));
    server.write("pong");
    sim.run_until_quiet().unwrap();
    assert_eq!(*log.borrow(), ["pong"]);
}

#[test]
fn jobs_and_random_numbers_follow_the_seed() {
    let run = |seed| {
        let (mut sim, results) = (Sim::new(seed), Rc::new(RefCell::new(Vec::<u64>::new())));
        add_probe(&mut sim, "worker", |cx, event| {
            for job in (0..8).filter(|_| matches!(event, Event::Start)) {
                let note = |job: Result<u64, Error>| {
                    order(|cx| {
                        cx.with_host(|all: &mut Vec<u64>, cx| all.extend([job.unwrap(), cx.random(8..1 << 40)]))
                            .unwrap()
                    })
                };
                cx.spawn_job(move || job, note).unwrap();
            }
            None
        });
        sim.lend("worker", results.clone());
        sim.run_until_quiet().unwrap();
        results.take().into_iter().partition::<Vec<_>, _>(|&number| number < 8)
    };
    let (one, other) = (run(1), run(2));
    assert_eq!((one.0.len(), &one), (8, &run(1)));
    assert!(one.0 != other.0 && one.1 != other.1);
}

#[test]
fn one_seed_gives_one_trace_in_every_process() {
    const INSIDE: &str = "MAYPOLE_TEST_PRINT_TRACES";
    let trace = |seed, test: fn(&mut Sim) -> Result| {
        let mut sim = Sim::new(seed);
        test(&mut sim).unwrap();
        sim.timeline().fingerprint()
    };
    let tests = [crate::echo::serve_rough_clients, crate::chat::serve_rough_members, crate::orders::let_monkeys_loose];
    let traces: BTreeSet<_> = (0..5).flat_map(|seed| tests.map(|test| trace(seed, test))).collect();
    if std::env::var_os(INSIDE).is_some() {
        return println!("{traces:?}");
    }
    let mut other = Command::new(std::env::current_exe().unwrap());
    let output = other.args(["one_seed_gives_one_trace", "--nocapture"]).env(INSIDE, "1").output().unwrap();
    assert!(traces.len() == 15 && String::from_utf8_lossy(&output.stdout).contains(&format!("{traces:?}")));
}

/// `explore`, whatever `MAYPOLE_SEED` says.
fn failure_of(test: impl Fn(&mut Sim) -> Result + Sync) -> Option<String> {
    std::env::var_os("MAYPOLE_SEED").is_none().then(|| explore(0..50, test).unwrap_err().to_string())
}

#[test]
fn exploring_names_the_seed_the_problem_and_the_way_to_rerun_it() {
    let Some(report) = failure_of(|sim| {
        sim.host("server", boot_echo);
        let client = sim.connect("server:7");
        client.write("hi\x1b\n");
        sim.run_until_quiet()?;
        sim.note("two\nlines");
        Ok(assert!(sim.seed() != 13, "unlucky"))
    }) else {
        return;
    };
    let expected = r#"a simulation failed
   0.000000s  server     boots
   0.000000s  server     Echo::on_start()
   0.000000s  server     listens on 0.0.0.0:7
   0.000000s  tester     10.0.0.1:49152 connects to 10.0.0.2:7
   0.001000s  server     Echo::on_accept(stream 1)
   0.003000s  server     10.0.0.2:7 <- 10.0.0.1:49152 4 B "hi\x1b\n"
   0.003000s  server     Echo::on_read(stream 1, 4 B "hi\x1b\n")
   0.003000s  server     Echo::on_write(stream 1)
   0.004000s  tester     10.0.0.1:49152 <- 10.0.0.2:7 4 B "hi\x1b\n"
   0.005000s  tester     two\nlines
seed 13 failed: the test panicked: unlucky (at tests/sim/harness.rs)
For its whole timeline, set MAYPOLE_TIMELINE to a file.
To run it again: MAYPOLE_SEED=13 cargo test harness::exploring_names_the_seed_the_problem_and_the_way_to_rerun_it"#;
    let (before, place) = report.split_once("harness.rs:").unwrap();
    let after = place.trim_start_matches(|c: char| c.is_numeric() || c == ':');
    assert_eq!(
        format!("{before}harness.rs{after}").replace(r"tests\sim\", "tests/sim/").replace(r"tests\sim/", "tests/sim/"),
        expected
    );
}

#[test]
fn a_failure_that_does_not_repeat_is_called_out() {
    let runs = std::sync::atomic::AtomicU32::new(0);
    let report = failure_of(|sim| {
        sim.note(runs.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        Err("always".into())
    });
    assert!(report.is_none_or(|report| report.contains("It went differently the second time")));
}

#[test]
fn a_handlers_failure_comes_back_with_its_host() {
    let mut sim = Sim::new(1);
    sim.host("sick", |event_loop| _ = event_loop.spawn(Probe::new(|_, _| Err("no disk".into()))));
    assert_eq!(
        sim.run_until_quiet().unwrap_err().to_string(),
        "host sick: maypole_tests::probe::Probe::on_start: no disk"
    );
}

#[test]
fn a_failure_is_reported_before_the_shutdown_ends_and_outlives_a_crash() {
    for crashes in [false, true] {
        let mut sim = with_echo(Faults::none());
        let _lingerer = sim.connect("server:7");
        sim.run_until_quiet().unwrap();
        sim.with("server", |event_loop| {
            let probe = event_loop.spawn(Probe::new(ignore));
            event_loop.with(&probe, |_, _| panic!("no disk")).unwrap_err()
        });
        if crashes {
            sim.crash("server");
        }
        assert!(sim.run_until_quiet().unwrap_err().to_string().ends_with("panicked: no disk"));
    }
}

#[test]
fn exploring_finds_a_failure_that_no_run_reported() {
    let boot = |event_loop: &mut EventLoop| _ = event_loop.spawn(Probe::new(|_, _| Err("no disk".into())));
    assert!(failure_of(|sim| Ok(sim.host("sick", boot))).is_none_or(|report| report.contains("failed: host sick")));
}

#[test]
fn an_error_from_a_hosts_main_ends_its_program_and_the_next_run() {
    let mut sim = Sim::new(1);
    sim.host("sick", |event_loop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| cx.listen("0.0.0.0:7").and(cx.listen("0.0.0.0:7")))??;
        Ok(())
    });
    let error = sim.run_until_quiet().unwrap_err().to_string();
    assert!(error.starts_with("host sick: cannot boot: cannot listen on 0.0.0.0:7"), "{error}");
    sim.run_until(SECOND, |sim| !sim.is_running("sick") && sim.descriptors("sick") == 0).unwrap();
}

#[test]
fn a_childs_failure_shows_in_the_timeline() {
    let mut sim = Sim::new(1);
    add_probe(&mut sim, "host", |cx, event| {
        matches!(event, Event::Start).then(|| cx.spawn(Probe::new(|_, _| panic!("no disk")))).and(None)
    });
    sim.run_until_quiet().unwrap();
    assert!(sim.timeline().to_string().contains("FAILED: maypole_tests::probe::Probe::on_start panicked: no disk"));
}

#[test]
fn state_that_is_lent_before_its_host_is_added_reaches_on_start() {
    let (mut sim, starts) = (Sim::new(1), Rc::new(RefCell::new(0)));
    sim.lend("Game", starts.clone());
    add_probe(&mut sim, "game", |cx, _| (cx.with_host(|starts: &mut i32, _| *starts += 1).unwrap(), None).1);
    assert_eq!(starts.take(), 1);
}

#[test]
fn jobs_wait_for_a_thread_in_order_and_can_send() {
    let (mut sim, (done, order_done)) = (Sim::new(1), std::sync::mpsc::channel());
    sim.host_with("worker", EventLoop::builder().job_threads(1), move |event_loop| {
        let (probe, done) = (event_loop.spawn(Probe::new(ignore)), done.clone());
        for job in 0..8 {
            let (address, done) = (probe.address(), done.clone());
            let report = move || address.send_blocking(order(move |_| done.send(job).unwrap())).unwrap();
            event_loop.with(&probe, |_, cx| cx.spawn_job(report, |_| order(|_| {}))).unwrap().unwrap();
        }
    });
    sim.run_until_quiet().unwrap();
    assert!(order_done.try_iter().eq(0..8));
}

#[test]
fn a_client_that_is_dropped_at_once_still_delivers() {
    let mut sim = Sim::new(1);
    let log = add_probe(&mut sim, "server", |cx, event| match event {
        Event::Start => cx.listen("0.0.0.0:1").ok().and(None),
        _ => Some(event.name()),
    });
    sim.connect("server:1").write("hello");
    sim.run_until_quiet().unwrap();
    assert_eq!(*log.borrow(), ["accept", "read", "eof"]);
}

#[test]
#[should_panic = "that is the tester itself; name the host, as in \"server:7\""]
fn connecting_to_loopback_says_what_to_do_instead() {
    let _ = with_echo(Faults::none()).connect("localhost:7");
}

#[test]
#[should_panic = "the simulation has no host called \"db\""]
fn a_script_for_a_host_that_is_not_there_does_not_pass() {
    let mut sim = with_echo(Faults::none());
    sim.script(0, &[(10, 10, Fault::PowerCut(&["db"]))]);
    sim.run_for(SECOND).unwrap();
}

#[test]
fn a_fault_for_a_host_that_is_not_there_names_the_line_of_the_test() {
    let report = failure_of(|sim| Ok(sim.inject(Fault::Kill("db"), SECOND)));
    assert!(report.is_none_or(|report| report.contains("harness.rs:")));
}

#[test]
fn a_condition_that_only_the_passing_of_time_fulfils_is_no_timeout() {
    Sim::new(1).run_until(10 * SECOND, |sim| sim.elapsed() >= 5 * SECOND).unwrap();
}

#[test]
fn what_cannot_be_simulated_is_a_clear_error() {
    let mut sim = Sim::new(1);
    sim.host("host", |_| {});
    let unsupported = |error: Error, text: &str| {
        assert!(
            error.kind() == ErrorKind::Io(io::ErrorKind::Unsupported) && error.to_string().contains(text),
            "{error}"
        );
    };
    let probe = sim.with("host", |event_loop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        let adopted = event_loop.with(&probe, |_, cx| cx.adopt_listener(listener().0, &ListenOptions::new()));
        unsupported(adopted.unwrap().unwrap_err(), "a real socket cannot be simulated");
        let outside = event_loop.with(&probe, |_, cx| {
            [
                cx.spawn_process(&mut Command::new("true")).err(),
                cx.open_pipe(Pipe::stdin()).err(),
                cx.listen("unix:a").err(),
            ]
        });
        outside.unwrap().into_iter().for_each(|error| unsupported(error.unwrap(), "cannot be simulated"));
        unsupported(event_loop.wake_with(|| {}).unwrap_err(), "a helper thread cannot be simulated");
        unsupported(event_loop.run().unwrap_err(), "a simulated loop is run by its `Sim`");
        unsupported(event_loop.pump(MS).unwrap_err(), "a simulated loop is run by its `Sim`");
        unsupported(probe.address().ask(|_: Reply<()>| order(|_| {}), SECOND).unwrap_err(), "a blocking `ask`");
        probe.address()
    });
    sim.run_until_quiet().unwrap();
    std::thread::spawn(move || probe.unwrap().send(order(|_| {})).unwrap()).join().unwrap();
    unsupported(sim.run_until_quiet().unwrap_err(), "host host: another thread sent to it");
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn a_run_that_would_never_end_is_an_error() {
    let mut sim = with_echo(Faults::none());
    assert_eq!(sim.run_until(SECOND, |_| false).unwrap_err().to_string(), "the condition did not hold within 1s");
    add_probe(&mut sim, "ticker", |cx, _| (cx.set_timer(SECOND), None).1);
    let error = sim.run_for(Duration::MAX).unwrap_err();
    assert_eq!(error.to_string(), "a run with no time limit has not ended after 1000000 steps");
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn a_loop_that_never_sleeps_is_an_error() {
    fn spin(cx: &mut Cx) {
        cx.address().send(order(spin)).unwrap();
    }
    let mut sim = Sim::new(1);
    add_probe(&mut sim, "spinner", |cx, _| (spin(cx), None).1);
    let error = sim.run_until_quiet().unwrap_err();
    assert_eq!(error.to_string(), "host spinner: it made 3000000 turns and callbacks without sleeping");
}

#[test]
fn the_fingerprint_leaves_out_the_bytes_of_packets_since_keys_and_masks_are_random() {
    let fingerprint = |bytes: &'static str| {
        let mut served = crate::answering::Served::new(move |cx, stream, _| Ok(cx.write(stream, bytes)));
        let _client = served.client("?\n");
        served.run_for(SECOND);
        assert!(served.sim.timeline().to_string().contains(bytes));
        served.sim.timeline().fingerprint()
    };
    assert_eq!(fingerprint("one"), fingerprint("two"));
    assert_ne!(fingerprint("one"), fingerprint("three"));
}
