//! The faults that break clusters, simulated groups, and what a failing seed prints.

use crate::prelude::*;
use serde_json::Value;
use std::time::SystemTime;

const NODES: [&str; 3] = ["a", "b", "c"];

/// Each node writes a file, and pings the others this often.
fn add_nodes(sim: &mut Sim, interval: Duration) {
    for name in NODES {
        sim.host(name, move |event_loop| {
            let mut socket = None;
            event_loop.spawn(Probe::new(move |cx, event| {
                match event {
                    Event::Start => {
                        cx.read_file("state", 0, keep(&Results::default()))?;
                        socket = cx.bind_udp("0.0.0.0:7").ok();
                        cx.set_interval(interval);
                    }
                    Event::Timer(_) => {
                        let last = 2 + cx.random(0..3) as u8;
                        socket.inspect(|&socket| cx.send_to(socket, ([10, 0, 0, last], 7).into(), "ping"));
                    }
                    _ => {}
                }
                Ok(())
            }));
        });
    }
}

fn timed_faults(seed: u64, faults: Faults, interval: Duration) -> Vec<String> {
    let mut sim = Sim::new(seed);
    sim.set_faults(faults);
    add_nodes(&mut sim, interval);
    sim.host("idle", |_| ());
    sim.run_for(30 * SECOND).unwrap();
    let timeline = sim.timeline().to_string();
    timeline.lines().filter(|line| line.contains("FAULT") && !line.contains("datagram")).map(Into::into).collect()
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn harsh_has_every_fault_each_seed_its_own_mix_and_no_handler_moves_one() {
    let kinds = [
        "crashes",
        "cut off from",
        "cannot reach",
        "descriptors",
        "SIGKILL",
        "paused",
        "stalls",
        "errors",
        "full",
        "steps",
        "drifts",
    ];
    let mut mixes = BTreeSet::new();
    for seed in 0..20 {
        let faults = timed_faults(seed, Faults::harsh(), SECOND);
        assert_eq!(faults, timed_faults(seed, Faults::harsh(), 300 * MS));
        let is_of_network =
            |line: &&String| line.contains("cut off") || line.contains("reach") || line.contains("descriptors");
        assert!(faults.iter().filter(is_of_network).all(|line| !line.contains("idle") && !line.contains("tester")));
        mixes.insert(kinds.map(|kind| faults.iter().any(|line| line.contains(kind))));
        let only_a = timed_faults(seed, Faults::harsh().hosts(["a", "B"]), SECOND);
        assert!(
            only_a.iter().all(|line| !line.contains("s  c ") && !line.contains("idle") && !line.ends_with(" c")),
            "{only_a:?}"
        );
    }
    for (place, kind) in kinds.iter().enumerate() {
        assert!(mixes.iter().any(|mix| mix[place]), "{kind}");
    }
    assert!(mixes.len() > 10);
}

#[test]
fn no_reset_is_wasted_on_a_host_without_connections() {
    let mut sim = with_echo(Faults::none().resets(10 * SECOND));
    for name in NODES {
        sim.host(name, boot_echo);
    }
    let clients: Vec<_> = (0..5).map(|_| sim.connect("server:7")).collect();
    sim.run_for(101 * SECOND).unwrap();
    assert!(clients.iter().all(|client| client.error().is_some()));
}

#[test]
fn each_host_has_its_own_wall_clock_and_a_paused_one_catches_up() {
    let mut sim = with_echo(Faults::none());
    sim.host("other", |_| ());
    let clocks = |sim: &mut Sim, host| {
        let read = |event_loop: &mut EventLoop| {
            let probe = event_loop.spawn(Probe::new(ignore));
            event_loop
                .with(&probe, |_, cx| (cx.now(), cx.system_time().duration_since(SystemTime::UNIX_EPOCH).unwrap()))
        };
        sim.with(host, read).unwrap().unwrap()
    };
    let lead = |sim: &mut Sim| {
        let [(now, date), (other_now, other_date)] = ["server", "other"].map(|host| clocks(sim, host));
        assert_eq!(now, other_now);
        date.as_millis() as i128 - other_date.as_millis() as i128
    };
    sim.inject(Fault::ClockStep("server", -5000), 2 * SECOND);
    sim.inject(Fault::ClockDrift("server", 100_000), SECOND);
    assert_eq!(lead(&mut sim), -5000);
    sim.run_for(SECOND / 2).unwrap();
    assert_eq!(lead(&mut sim), -4950);
    sim.run_for(2 * SECOND).unwrap();
    assert_eq!(lead(&mut sim), 100);

    sim.inject(Fault::Pause("server"), SECOND);
    let client = sim.connect("server:7");
    client.write("hello");
    sim.run_for(SECOND - MS).unwrap();
    assert!(client.in_transit() == 0 && client.take().is_empty());
    sim.run_for(10 * MS).unwrap();
    assert_eq!(client.take_text(), "hello");

    sim.inject(Fault::Pause("server"), 60 * SECOND);
    sim.crash("server");
    sim.restart("server");
    let client = sim.connect("server:7");
    client.write("a new program");
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.take_text(), "a new program");
}

#[test]
fn a_signal_waits_for_the_restart_of_the_handler_that_watches_it() {
    let (mut sim, heard) = (Sim::new(1), Rc::new(RefCell::new(Vec::new())));
    let log = heard.clone();
    let reloader = move || {
        let log = log.clone();
        Probe::new(move |cx, event| match *event {
            Event::Start => Ok(cx.watch_signal(Signal::Hangup)?),
            Event::Signal(signal) => {
                log.borrow_mut().push(signal);
                Err("a bad file".into())
            }
            _ => Ok(()),
        })
    };
    sim.host("server", move |event_loop| _ = event_loop.supervise(&Restart::new(), reloader.clone()));
    for _ in 0..3 {
        sim.signal("server", Signal::Hangup);
        sim.run_for(10 * MS).unwrap();
    }
    assert_eq!(heard.borrow().len(), 1);
    sim.run_for(SECOND).unwrap();
    assert!(sim.is_running("server") && *heard.borrow() == [Signal::Hangup; 2]);
}

struct Relay(Option<Address<String>>);

impl Handler<String> for Relay {
    fn on_read(&mut self, cx: &mut Context<String>, stream: StreamId, data: &[u8]) -> Result {
        cx.write(stream, data);
        Ok(self.0.as_ref().map_or(Ok(()), |first| first.send(String::from_utf8_lossy(data).into()))?)
    }

    fn on_message(&mut self, cx: &mut Context<String>, message: String) -> Result {
        cx.note(format_args!("{} bytes", message.len()));
        if message == "fail" { Err("on purpose".into()) } else { Ok(()) }
    }

    fn message_text(&self) -> Option<fn(&String) -> String> {
        Some(String::clone)
    }
}

fn boot_group(group: &mut Group) -> Result {
    let first = group.first().spawn(Relay(None));
    group.first().spawn(maypole_handlers::ShutdownOnCtrlC);
    let address = first.address();
    let relays = group.each(move |_, event_loop| event_loop.spawn(Relay(Some(address.clone()))));
    let options = ListenOptions::new().deal_to(relays.iter().map(Handle::address));
    Ok(group.first().with(&first, |_, cx| cx.listen_with("0.0.0.0:7", &options))?.map(drop)?)
}

/// Fails on `!`, stops on `.`, and otherwise echoes, in a shutdown too.
struct Fragile;

impl Handler for Fragile {
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        match data {
            b"!" => panic!("as planned"),
            b"." => cx.stop(),
            _ => cx.write(stream, data),
        }
        Ok(())
    }

    fn on_shutdown(&mut self, _: &mut Context) -> Result {
        Ok(())
    }
}

#[test]
fn a_groups_listeners_outlive_restarts_and_do_not_keep_it_running() -> Result {
    let mut sim = Sim::new(1);
    sim.group_host("server", EventLoop::builder(), 2, |group| -> Result {
        let handlers = group.each(|_, event_loop| event_loop.supervise(&Restart::new(), || Fragile));
        let refusal = group.listen("0.0.0.0:7", &handlers[..0]).unwrap_err().to_string();
        assert_eq!(refusal, "cannot listen on 0.0.0.0:7: no handler would get its connections");
        let listener = group.listen("0.0.0.0:7", &handlers)?;
        assert_eq!(group.listener_addr(listener)?.port(), 7);
        group.listen_with("0.0.0.0:8", &handlers, &ListenOptions::new().open_during_shutdown(true))?;
        Ok(())
    });
    let ask_both = |sim: &mut Sim, address: &str, text: &str| {
        let clients = [(); 2].map(|()| sim.connect(address));
        for client in &clients {
            client.write(text);
        }
        sim.run_for(SECOND).unwrap();
        clients.map(|client| client.take_text()).concat()
    };
    assert_eq!(ask_both(&mut sim, "server:7", "!"), "");
    assert_eq!(ask_both(&mut sim, "server:7", "a"), "aa");
    sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown());
    sim.run_for(SECOND)?;
    assert_eq!(ask_both(&mut sim, "server:7", "b"), "");
    assert_eq!(ask_both(&mut sim, "server:8", "c"), "cc");

    sim.run_for(10 * SECOND)?;
    sim.restart("server");
    ask_both(&mut sim, "server:7", ".");
    sim.run_for(5 * SECOND)?;
    assert!(!sim.is_running("server"));
    Ok(())
}

#[test]
fn a_group_is_simulated_from_its_set_up_to_its_shutdown() -> Result<(), Failure> {
    explore(0..30, |sim| {
        sim.set_faults(Faults::mild());
        sim.group_host("server", EventLoop::builder(), 3, boot_group);
        let clients: Vec<_> = (0..6).map(|_| sim.connect("server:7")).collect();
        clients.iter().for_each(|client| client.write("!"));
        sim.run_until_quiet()?;
        assert!(clients.iter().all(|client| client.take() == b"!"));
        assert_eq!(sim.timeline().to_string().matches("loop 2: Relay::on_read").count(), 2);
        sim.signal("server", Signal::Interrupt);
        sim.run_until(SECOND, |_| clients.iter().all(Peer::has_eof))?;
        drop(clients);
        Ok(sim.run_until(SECOND, |sim| !sim.is_running("server"))?)
    })
}

#[test]
fn the_whole_timeline_goes_to_a_file_with_notes_messages_and_arrows() {
    let folder = tempfile::tempdir().unwrap();
    let [text, trace] = ["timeline", "trace"].map(|name| folder.path().join(name));
    let mut sim = Sim::new(1);
    sim.write_timeline(std::fs::File::create(&text).unwrap());
    sim.write_trace(std::fs::File::create(&trace).unwrap());
    sim.group_host("server", EventLoop::builder(), 2, boot_group);
    let clients = [(); 2].map(|()| sim.connect("server:7"));
    clients[1].write("say \"hi\"\x1b");
    sim.run_until_quiet().unwrap();
    (0..20_000).for_each(|number| sim.note(number));
    drop(sim);

    let text = std::fs::read_to_string(text).unwrap();
    assert!(text.starts_with("   0.000000s  server     boots\n") && text.lines().count() > 20_000);
    assert!(text.contains(r#"the message is say "hi"\u{1b}"#) && text.contains("note: 9 bytes"));
    let trace: Value = serde_json::from_slice(&std::fs::read(trace).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let is_at = |end: &Value, name: &str| {
        let is_there = |bar: &Value| bar["ph"] == "X" && ["pid", "tid", "ts"].iter().all(|&key| bar[key] == end[key]);
        events.iter().any(|bar| bar["name"] == name && is_there(bar))
    };
    let ends = events.iter().filter(|event| event["ph"] == "s" || event["ph"] == "f");
    let names = ["send", "arrive", "on_read", "on_message"];
    assert_eq!(ends.zip(names).filter(|(end, name)| is_at(end, name)).count(), names.len());
}

/// It fails if `b` boots while `a` is paused, which it sees by the lack of its heartbeat.
fn two_faults(sim: &mut Sim) -> Result {
    sim.set_faults(Faults::harsh());
    let heartbeat = Rc::new(Cell::new(None));
    let shared = heartbeat.clone();
    sim.host("a", move |event_loop| {
        let heartbeat = shared.clone();
        heartbeat.set(None);
        event_loop.spawn(Probe::new(move |cx, event| {
            heartbeat.set(Some(cx.now()));
            if matches!(event, Event::Start) {
                cx.set_interval(200 * MS);
            }
            Ok(())
        }));
    });
    sim.host("b", move |event_loop| {
        let heartbeat = heartbeat.clone();
        event_loop.spawn(Probe::new(move |cx, _| {
            Ok(assert!(heartbeat.get().is_none_or(|last| cx.now() - last < 2500 * MS), "a is silent"))
        }));
    });
    Ok(sim.run_for(60 * SECOND)?)
}

#[test]
fn a_failure_is_shrunk_to_a_script_that_repeats_it() {
    if std::env::var_os("MAYPOLE_SEED").is_some() {
        return;
    }
    let failure = explore(0..200, two_faults).unwrap_err();
    let report = failure.to_string();
    assert!(
        report.lines().count() < 100 && report.contains("It needs 2 of its") && report.contains("FAULT: is paused"),
        "{report}"
    );
    let script: Vec<_> =
        report.lines().filter_map(|line| line.trim().strip_prefix('(')?.split_once(", Fault::")).collect();
    let faults = script.iter().map(|(times, fault)| {
        let (at, length) = times.split_once(", ").unwrap();
        let fault = match *fault {
            r#"Pause("a")),"# => Fault::Pause("a"),
            r#"Kill("b")),"# => Fault::Kill("b"),
            r#"PowerCut(&["b"])),"# => Fault::PowerCut(&["b"]),
            other => panic!("{other} is not needed"),
        };
        (at.parse().unwrap(), length.parse().unwrap(), fault)
    });
    let variation = report.split_once("sim.script(").unwrap().1.split_once(',').unwrap().0.parse().unwrap();
    let mut sim = Sim::new(failure.seed());
    sim.script(variation, &faults.collect::<Vec<_>>());
    assert!(two_faults(&mut sim).unwrap_err().to_string().contains("a is silent"));
}

#[test]
fn what_has_left_a_host_arrives_after_its_crash_and_never_with_a_gap() {
    let slow = || Faults::none().latency(10 * MS..=10 * MS).bandwidth(1_000_000);
    let data = pattern(60 * KIB);
    let mut lengths = BTreeSet::new();
    for (seed, millis) in (0..).zip(1..130) {
        let mut sim = Sim::new(seed);
        sim.set_faults(if seed % 2 == 0 { slow() } else { slow().lost_segments(0.2) });
        sim.host("server", boot_echo);
        let client = sim.connect("server:7");
        sim.run_for(20 * SECOND).unwrap();
        client.write(&data);
        sim.run_for(millis * MS).unwrap();
        let before = client.take();
        sim.crash("server");
        sim.run_for(SECOND).unwrap();
        let after = client.take();
        lengths.insert(after.len());
        assert!(data.starts_with(&[before, after].concat()));
    }
    assert!(lengths.len() > 1 && lengths.last() < Some(&data.len()), "{lengths:?}");
}

#[test]
fn no_seeded_fault_boots_a_host_that_the_test_has_killed() {
    for seed in 0..10 {
        let mut sim = Sim::new(seed);
        sim.host("server", boot_echo);
        sim.inject(Fault::Kill("server"), Duration::MAX);
        sim.set_faults(Faults::harsh());
        sim.run_for(100 * SECOND).unwrap();
        assert_eq!(sim.timeline().to_string().matches("boots").count(), 1);
    }
}

#[test]
fn a_request_that_was_given_up_on_can_arrive_after_its_retry() {
    let orders = (0..20).map(|seed| {
        let mut sim = Sim::new(seed);
        sim.set_faults(
            Faults::harsh()
                .hosts(["idle"])
                .refusals(0.0)
                .split_reads(0.0)
                .short_writes(0.0)
                .partitions(Duration::MAX, SECOND)
                .isolations(Duration::MAX, SECOND)
                .splits(Duration::MAX, SECOND)
                .one_way_cuts(Duration::MAX, SECOND),
        );
        let order = Rc::new(RefCell::new(Vec::new()));
        let shared = order.clone();
        sim.host("server", move |event_loop| {
            let order = shared.clone();
            event_loop.spawn(Probe::new(move |cx, event| match event {
                Event::Start => Ok(cx.listen("0.0.0.0:7").map(drop)?),
                Event::Read(_, data) => Ok(order.borrow_mut().extend(data)),
                _ => Ok(()),
            }));
        });
        let first = sim.connect("server:7");
        sim.run_for(SECOND).unwrap();
        sim.partition("tester", "server");
        first.write("1");
        sim.run_for(2 * SECOND).unwrap();
        sim.heal("tester", "server");
        let retry = sim.connect("server:7");
        retry.write("2");
        sim.run_for(5 * SECOND).unwrap();
        String::from_utf8(order.take()).unwrap()
    });
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(orders)), ["12", "21"]);
}

#[test]
fn some_pauses_outlast_a_lease_but_none_of_those_the_faults() {
    let mut longest = Duration::ZERO;
    for seed in 0..100 {
        let mut sim = Sim::new(seed);
        sim.set_faults(Faults::harsh().crashes(Duration::MAX, SECOND));
        let ticks = Rc::new(RefCell::new(Vec::new()));
        let shared = ticks.clone();
        sim.host("a", move |event_loop| {
            let ticks = shared.clone();
            event_loop.spawn(Probe::new(move |cx, _| {
                cx.set_timer(SECOND);
                Ok(ticks.borrow_mut().push(cx.now()))
            }));
        });
        sim.run_for(60 * SECOND).unwrap();
        sim.set_faults(Faults::none());
        let count = ticks.borrow().len();
        sim.run_until(5 * SECOND, |_| ticks.borrow().len() > count).unwrap();
        longest = ticks.borrow().windows(2).map(|pair| pair[1] - pair[0]).fold(longest, Duration::max);
    }
    assert!(longest > 20 * SECOND, "{longest:?}");
}

#[test]
fn no_handler_changes_the_tests_own_choices() {
    let choices = |interval| {
        let mut sim = Sim::new(1);
        sim.set_faults(Faults::mild());
        add_nodes(&mut sim, interval);
        sim.run_for(2 * SECOND).unwrap();
        sim.random(0..u64::MAX)
    };
    assert_eq!(choices(SECOND), choices(300 * MS));
}

#[test]
fn a_script_goes_on_in_a_second_storm() {
    let mut sim = Sim::new(1);
    sim.script(0, &[(1500, 10, Fault::Pause("a")), (2500, 10, Fault::Kill("a"))]);
    sim.host("a", |_| ());
    for faults in [Faults::harsh(), Faults::none(), Faults::harsh()] {
        sim.set_faults(faults);
        sim.run_for(SECOND).unwrap();
    }
    let timeline = sim.timeline().to_string();
    assert!(timeline.contains("SIGKILL") && !timeline.contains("paused"), "{timeline}");
}

#[test]
fn faults_for_a_host_that_never_comes_fail_the_search() {
    let failure = explore(0..1, |sim| {
        sim.set_faults(Faults::harsh().hosts(["node1"]));
        sim.host("n1", |_| ());
        Ok(sim.run_for(SECOND)?)
    });
    assert!(failure.unwrap_err().to_string().contains(r#"to strike "node1", and no host"#));
}
