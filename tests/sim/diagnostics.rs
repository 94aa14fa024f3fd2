//! The dump, on virtual time so that all of its text is known.

use crate::prelude::*;
use maypole_handlers::Echo;

#[test]
fn the_dump_says_what_keeps_the_loop_running_and_what_each_handler_owns() {
    let mut sim = with_echo(Faults::none());
    sim.host("host", |event_loop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        let set_up = |_: &mut Probe, cx: &mut Cx| {
            cx.listen("0.0.0.0:80").unwrap();
            let stream = cx.connect("server:7");
            cx.pause(stream);
            cx.set_interval(60 * SECOND);
            cx.spawn_future(std::future::pending());
            cx.watch_signal(Signal::Hangup).unwrap();
            (0..22).for_each(|_| _ = cx.spawn(Echo));
        };
        event_loop.with(&probe, set_up).unwrap();
        let background = event_loop.spawn(Echo);
        let set_endless_timers = |_: &mut Echo, cx: &mut maypole::Context| {
            cx.run_in_background();
            (0..10).for_each(|_| _ = cx.set_timer(Duration::MAX));
            (0..15).for_each(|_| _ = cx.set_interval(Duration::MAX));
        };
        event_loop.with(&background, set_endless_timers).unwrap();
    });
    sim.run_for(10 * SECOND).unwrap();
    let dump = sim.with("host", |event_loop| event_loop.dump()).unwrap();
    let children: String = (2..22).map(|id| format!("  handler {id} maypole_handlers::echo::Echo\n")).collect();
    let timers: String = (2..22).map(|id| format!("  timer {id}, never due\n")).collect();
    let expected = format!(
        "the loop is running and waits for top-level handlers that have not stopped (1)
handler 1 maypole_tests::probe::Probe, keeps the loop running
  listener 1, on 0.0.0.0:80
  stream 1, TCP with 10.0.0.2:7, paused
  timer 1, due in 50.0s, every 60s
  task 1, a future of core::future::pending::Pending<maypole_tests::probe::Order>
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

/// Echoes, but panics at `!`, and again in that stream's `on_close`.
struct Brittle(Rc<RefCell<Vec<Option<ErrorKind>>>>);

impl Handler for Brittle {
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        cx.set_state(stream, 7_u8);
        cx.with_state(stream, |_: &mut u8, _| assert_ne!(data, b"!"));
        Ok(cx.write(stream, data))
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        assert_eq!(cx.take_state(stream), Some(7_u8));
        self.0.borrow_mut().push(closed.error().map(Error::kind));
        panic!("on purpose")
    }

    fn on_timer(&mut self, _: &mut Context, _: TimerId) -> Result {
        panic!("about no stream")
    }

    fn isolates_panics(&self) -> bool {
        true
    }
}

#[test]
fn an_isolated_panic_costs_only_its_stream() {
    let mut sim = Sim::new(1);
    let closes = Rc::new(RefCell::new(Vec::new()));
    let shared = closes.clone();
    sim.host("server", move |event_loop| {
        let brittle = event_loop.spawn(Brittle(shared.clone()));
        event_loop.with(&brittle, |_, cx| (cx.listen("0.0.0.0:7").unwrap(), cx.set_timer(9 * SECOND))).unwrap();
    });
    let [bad, good] = [(); 2].map(|()| sim.connect("server:7"));
    for (peer, text) in [(&bad, "!"), (&good, "ok")] {
        peer.write(text);
        sim.run_for(SECOND).unwrap();
    }
    assert_eq!((bad.error(), good.take_text()), (Some(io::ErrorKind::ConnectionReset), "ok".into()));
    assert_eq!(*closes.borrow(), [Some(ErrorKind::Panic)]);
    assert!(sim.run_for(9 * SECOND).unwrap_err().to_string().contains("about no stream"));
}

#[test]
fn the_dump_of_a_group_begins_with_the_stream_that_holds_the_most() {
    use maypole_handlers::metrics::{Metrics, Server};
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().buffers(KIB..=KIB));
    sim.group_host("server", EventLoop::builder(), 2, |group| {
        let echoes = group.each(|_, event_loop| event_loop.spawn(Echo));
        let options = ListenOptions::new().deal_to(echoes.iter().map(Handle::address));
        group.first().with(&echoes[0], |_, cx| cx.listen_with("0.0.0.0:7", &options)).unwrap().unwrap();
        let metrics = Metrics::new();
        for (port, shows_dump) in [(9100, true), (9101, false)] {
            let server = group.first().spawn(metrics.server().inspect(shows_dump));
            let address = format!("0.0.0.0:{port}");
            group.first().with(&server, |_, cx| cx.listen_with(address, &Server::listen_options())).unwrap().unwrap();
        }
        group.each(move |_, event_loop| event_loop.spawn(metrics.collector()));
    });
    let _idle: Vec<_> = (0..61).map(|_| sim.connect("server:7")).collect();
    sim.run_for(SECOND).unwrap();
    let stalled = sim.connect_from("10.9.9.9:99".parse().unwrap(), "server:7");
    stalled.pause();
    stalled.write(pattern(30 * KIB));
    sim.run_for(SECOND).unwrap();
    let mut get = |port: u16, path| {
        let client = maypole_handlers::sim::HttpPeer::new(sim.connect(format!("server:{port}")));
        client.request("GET", path, &[], "");
        sim.run_for(SECOND).unwrap();
        client.take().unwrap()
    };
    let text = get(9100, "/dump").text();
    let worst = text.lines().nth(1).unwrap();
    assert!(
        worst.contains("loop 1, handler 1 maypole_handlers::echo::Echo") && worst.contains("10.9.9.9:99"),
        "{text}"
    );
    assert_eq!(text.matches("10.9.9.9:99").count(), 2, "{text}");
    let json: serde_json::Value = serde_json::from_slice(&get(9100, "/dump.json").body).unwrap();
    assert!(json["streams"][0]["bytes"].as_u64() > Some(20_000) && json["handlers"][0]["loop"] == 1, "{json}");
    assert_eq!(json["loops"][1]["streams"], 31);
    assert!(get(9101, "/metrics").text().contains("maypole_loop_streams{loop=\"1\"} 31\n"));
    assert_eq!(["/", "/dump", "/dump.json"].map(|path| get(9101, path).status), [404; 3]);
}
