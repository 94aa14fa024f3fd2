//! `Metrics` and its server. `interop/` has Prometheus's own parser.

use crate::prelude::*;
use maypole_handlers::metrics::{Metrics, Server};

fn get(address: SocketAddr, path: &str) -> String {
    let mut client = connect(address);
    write!(client, "GET {path} HTTP/1.1\r\nHost: here\r\n\r\n").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    String::from_utf8(read_all(client)).unwrap()
}

#[track_caller]
fn value(text: &str, name: &str) -> f64 {
    text.lines()
        .find_map(|line| line.strip_prefix("maypole_")?.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        .expect(name)
}

/// Has a child that serves `metrics`. The probe is its listener's owner, and deals to it.
fn serve(metrics: &Metrics) -> (Rig, SocketAddr) {
    let rig = Rig::with(EventLoop::builder().grace(PATIENCE), ignore);
    let server = metrics.server();
    let server = rig.order(|cx| cx.spawn(server).address());
    let address = rig.listen_with(Server::listen_options().deal_to([server]));
    (rig, address)
}

fn collected(metrics: &Metrics) -> Rig {
    let rig = Rig::new(echo);
    let collector = metrics.collector();
    rig.order(|cx| _ = cx.spawn(collector));
    rig.pending();
    rig
}

#[test]
fn a_scrape_has_the_fresh_sums_of_all_loops() {
    let metrics = Metrics::new().budget(MemoryBudget::new(9 * MIB));
    let (_server, address) = serve(&metrics);
    let rigs = [(); 2].map(|()| collected(&metrics));
    let [(mut first, _), (mut second, flooded)] = rigs.each_ref().map(Rig::accept);
    first.write_all(b"12345").and_then(|()| first.shutdown(Shutdown::Write)).unwrap();
    read_all(first);
    while !matches!(rigs[0].next(), Event::Close(..)) {}
    rigs[1].order(move |cx| {
        cx.write(flooded, pattern(8 * MIB));
        cx.supervise(&Restart::new().limit(1).backoff(MS, MS), || Probe::new(|_, _| Err("on purpose".into())));
    });
    expect!(rigs[1], Event::ChildStop(..));
    second.write_all(b"67").unwrap();
    rigs[1].read(2);

    let text = get(address, "/metrics");
    let names = [
        "read_bytes_total",
        "accepts_total",
        "closes_total{reason=\"finished\"}",
        "pauses_total",
        "restarts_total",
        "streams",
    ];
    assert_eq!(names.map(|name| value(&text, name)), [7.0, 2.0, 1.0, 1.0, 1.0, 1.0], "{text}");
    assert!(value(&text, "buffered_bytes") > MIB as f64 && value(&text, "memory_limit_bytes") == (9 * MIB) as f64);
    drop(rigs);
    assert_eq!(["read_bytes_total", "streams"].map(|name| value(&metrics.text(), name)), [7.0, 0.0]);
}

#[test]
fn a_stuck_loop_holds_up_no_scrape_and_shows_as_lag() {
    let metrics = Metrics::new();
    let (_server, address) = serve(&metrics);
    let rig = collected(&metrics);
    assert!(rig.while_blocked(|| get(address, "/metrics")).starts_with("HTTP/1.1 200 "));
    rig.pending();
    assert!(value(&metrics.text(), "turn_lag_seconds_sum") > 0.8);
}

#[test]
fn the_health_check_is_answered_during_a_shutdown_and_says_so() {
    let (rig, address) = serve(&Metrics::new());
    let ordinary = rig.order(|cx| cx.listen(any_port())).unwrap();
    assert!(get(address, "/health").starts_with("HTTP/1.1 200 ") && get(address, "/").starts_with("HTTP/1.1 404 "));
    rig.order(|cx| cx.shutdown());
    assert!(get(address, "/health").starts_with("HTTP/1.1 503 "));
    assert!(rig.order(move |cx| cx.listener_addr(ordinary)).is_err());
}

#[test]
fn a_scrape_ends_with_the_programs_own_series() {
    let metrics = Metrics::new().extra(|| "logins_total 3".into()).extra(|| "orders_total 4\n".into());
    let (_server, address) = serve(&metrics);
    assert!(get(address, "/metrics").ends_with("\nlogins_total 3\norders_total 4\n"));
}
