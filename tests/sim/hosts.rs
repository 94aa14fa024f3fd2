//! Hosts that the test pumps, faults of one link, and strict runs.

use crate::prelude::*;

fn count_bytes(cx: &mut Cx, event: &Event) -> Result {
    match event {
        Event::Start => cx.with_host(|_: &mut usize, cx| cx.listen("0.0.0.0:7"))?.map(drop)?,
        Event::Read(_, data) if data == b"!" => panic!("on purpose"),
        Event::Read(_, data) => cx.with_host(|count: &mut usize, _| *count += data.len())?,
        _ => {}
    }
    Ok(())
}

#[test]
fn a_pumped_host_does_nothing_between_its_frames_and_its_pump_returns_its_failure() {
    let mut sim = Sim::new(1);
    sim.pumped_host("game", EventLoop::builder(), |event_loop| _ = event_loop.spawn(Probe::new(count_bytes)));
    let mut count = 0_usize;
    let frame = |sim: &mut Sim, count: &mut usize| sim.with("game", |network| network.pump_with(MS, count)).unwrap();
    assert_eq!(frame(&mut sim, &mut count).unwrap(), Status::Idle);
    let client = sim.connect("game:7");
    client.write("abc");
    sim.run_for(SECOND).unwrap();
    assert!(!sim.timeline().to_string().contains("on_accept"));
    frame(&mut sim, &mut count).unwrap();
    sim.run_for(16 * MS).unwrap();
    frame(&mut sim, &mut count).unwrap();
    assert_eq!(count, 3);
    client.write("!");
    sim.run_for(SECOND).unwrap();
    assert_eq!(frame(&mut sim, &mut count).unwrap_err().kind(), ErrorKind::Panic);
    assert!(sim.with("game", |network| network.run().is_err()).unwrap());
}

#[test]
fn a_pump_of_a_host_that_is_always_busy_ends() {
    fn again(cx: &mut Cx) {
        cx.defer(order(again));
    }
    let mut sim = Sim::new(1);
    sim.pumped_host("game", EventLoop::builder(), |event_loop| {
        event_loop.spawn(Probe::new(ignore)).address().send(order(again)).unwrap();
    });
    for budget in [MS, Duration::ZERO] {
        assert_eq!(sim.with("game", |network| network.pump(budget)).unwrap().unwrap(), Status::Busy);
    }
}

/// The frames of a game whose pumps take one step each. Returns what its handler has had, without repeats.
fn after_a_stall(backlog: usize, frame: Duration, frames: usize) -> Vec<String> {
    let mut sim = Sim::new(1);
    sim.pumped_host("game", EventLoop::builder(), |_| ());
    let heard = std::rc::Rc::new(std::cell::RefCell::new(Vec::new()));
    let log = heard.clone();
    let react = move |cx: &mut Cx, event: &Event| {
        match event {
            Event::Start => _ = (cx.listen("0.0.0.0:7")?, cx.set_timer(5 * SECOND)),
            Event::Accept(stream, ..) => cx.set_framing(*stream, framing::Lines::new(KIB)),
            Event::Read(_, line) => log.borrow_mut().push(line.escape_ascii().to_string()),
            Event::Timer(_) => log.borrow_mut().push("timeout".into()),
            _ => {}
        }
        Ok(())
    };
    let pump = |sim: &mut Sim, budget| sim.with("game", |network| network.pump(budget)).unwrap().unwrap();
    sim.with("game", |network| network.spawn(Probe::new(react)));
    pump(&mut sim, MS);
    let [busy, answering] = [(); 2].map(|()| sim.connect("game:7"));
    sim.run_for(10 * MS).unwrap();
    pump(&mut sim, MS);
    busy.write("backlog\n".repeat(backlog));
    sim.run_for(SECOND).unwrap();
    answering.write("answer\n");
    sim.run_for(10 * SECOND).unwrap();
    for _ in 0..frames {
        pump(&mut sim, Duration::ZERO);
        sim.run_for(frame).unwrap();
    }
    heard.borrow_mut().dedup();
    heard.take()
}

#[test]
fn after_a_stall_an_answer_goes_before_its_timeout_and_a_backlog_starves_no_timer() {
    assert_eq!(after_a_stall(5, 16 * MS, 20), ["backlog", "answer", "backlog", "timeout"]);
    assert_eq!(after_a_stall(1000, 16 * MS, 20), ["backlog", "answer", "backlog", "timeout", "backlog"]);
    assert!(after_a_stall(1000, SECOND, 4).contains(&"timeout".into()));
}

fn round_trip(sim: &mut Sim, client: &Peer) -> Duration {
    let start = sim.elapsed();
    client.write("x");
    sim.run_until(600 * SECOND, |_| !client.take().is_empty()).unwrap();
    let total = sim.elapsed() - start;
    sim.run_until_quiet().unwrap();
    total
}

#[test]
fn faults_of_a_link_hold_for_its_direction_and_its_hosts_alone() {
    let mut sim = with_echo(Faults::none());
    sim.host("other", boot_echo);
    let [client, unaffected] = ["server:7", "other:7"].map(|to| sim.connect(to));
    sim.run_until_quiet().unwrap();
    sim.set_link_faults("tester", "server", Some(Faults::none().latency(100 * MS..=100 * MS)));
    assert_eq!(round_trip(&mut sim, &client).as_millis(), 101);
    assert_eq!(round_trip(&mut sim, &unaffected).as_millis(), 2);
    sim.set_link_faults("tester", "server", None);
    assert_eq!(round_trip(&mut sim, &client).as_millis(), 2);
}

#[test]
fn a_one_way_partition_lets_the_other_way_through() {
    let mut sim = with_echo(Faults::none());
    let client = sim.connect("server:7");
    sim.run_until_quiet().unwrap();
    sim.partition_one_way("server", "tester");
    client.write("hello");
    sim.run_for(SECOND).unwrap();
    assert!(sim.timeline().to_string().contains("on_read") && client.take().is_empty());
    sim.heal("tester", "server");
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.take_text(), "hello");
}

#[test]
fn a_lost_segment_delays_tcp_and_loses_nothing() {
    let mut sim = with_echo(Faults::none());
    let client = sim.connect("server:7");
    sim.run_until_quiet().unwrap();
    sim.set_link_faults("tester", "server", Some(Faults::none().lost_segments(0.3)));
    let times: BTreeSet<_> = (0..100).map(|_| round_trip(&mut sim, &client).as_millis()).collect();
    assert!([2, 202, 602].iter().all(|time| times.contains(time)), "{times:?}");
    sim.set_faults(Faults::mild().lost_segments(0.1));
    client.write(pattern(100_000));
    sim.run_until_quiet().unwrap();
    assert!(client.take() == pattern(100_000));
}

#[test]
fn clients_connect_from_chosen_addresses() {
    let mut sim = Sim::new(1);
    let peers = add_probe(&mut sim, "server", |cx, event| match *event {
        Event::Start => {
            cx.listen_with("[::]:7", &ListenOptions::new().limit_per_address(AddressLimit::new(1))).unwrap();
            None
        }
        Event::Accept(stream, _) => Some(cx.peer_addr(stream).unwrap().to_string()),
        _ => None,
    });
    let clients = ["192.0.2.1:1000", "192.0.2.1:1001", "192.0.2.2:1000", "[2001:db8::1]:9"].map(|from| {
        let client = sim.connect_from(from.parse().unwrap(), "server:7");
        sim.run_until_quiet().unwrap();
        client
    });
    assert_eq!(clients.each_ref().map(Peer::has_eof), [false, true, false, false]);
    let peers = peers.borrow();
    assert!(
        peers[0].contains("192.0.2.1") && peers[1].contains("192.0.2.2") && peers[2] == "[2001:db8::1]:9",
        "{peers:?}"
    );
}

#[test]
fn a_strict_run_fails_for_a_childs_failure_unless_something_deals_with_it() {
    struct Parent(fn(&mut Context));
    impl Handler for Parent {
        fn on_start(&mut self, cx: &mut Context) -> Result {
            Ok(self.0(cx))
        }
    }
    fn failing() -> Parent {
        Parent(|_| panic!("on purpose"))
    }
    let run = |is_strict, start: fn(&mut Context)| {
        let mut sim = Sim::new(1);
        sim.set_strict(is_strict);
        sim.host("server", move |event_loop| _ = event_loop.spawn(Parent(start)));
        sim.run_for(150 * MS).err().map(|error| error.to_string())
    };
    assert_eq!(run(false, |cx| _ = cx.spawn(failing())), None);
    assert!(run(true, |cx| _ = cx.spawn(failing())).unwrap().ends_with("on_start panicked: on purpose"));
    assert!(run(true, |cx| _ = cx.spawn(Parent(|cx| _ = (cx.spawn(failing()), cx.stop())))).is_some());
    assert_eq!(run(true, |cx| _ = cx.supervise(&Restart::new(), failing)), None);
    let with_own_callback = |cx: &mut Context| {
        cx.spawn(Probe::new(|cx, event| Ok(_ = matches!(event, Event::Start).then(|| cx.spawn(failing())))));
    };
    assert_eq!(run(true, with_own_callback), None);
}

#[test]
fn a_failure_that_no_pump_has_returned_fails_the_run() {
    let endings: [fn(&mut Sim); 3] = [|_| (), |sim| sim.restart("game"), |sim| sim.crash("game")];
    for ending in endings {
        let found = explore(0..1, |sim| {
            sim.pumped_host("game", EventLoop::builder(), |event_loop| {
                let busy = Probe::new(|cx: &mut Cx, event: &Event| match event {
                    Event::Start => Ok(_ = cx.spawn_job(|| (), |_| order(|_| ()))?),
                    _ => Ok(()),
                });
                event_loop.spawn(busy);
                event_loop.spawn(Probe::new(ignore)).address().send(order(|_| panic!("on purpose"))).unwrap();
            });
            sim.with("game", |network| network.pump(MS)).unwrap().map_err(|_| "returned too early")?;
            Ok(ending(sim))
        });
        assert!(found.unwrap_err().to_string().contains("host game"));
    }
}
