//! Each fault does what it says.

use crate::prelude::*;

fn time_to_echo(faults: Faults, len: usize) -> Duration {
    let mut sim = with_echo(faults);
    let (client, mut heard) = (sim.connect("server:7"), Vec::new());
    client.write(pattern(len));
    sim.run_until(100 * SECOND, |_| (heard.extend(client.take()), heard.len() == len).1).unwrap();
    assert!(heard == pattern(len));
    sim.elapsed()
}

#[test]
fn latency_and_bandwidth_set_the_pace() {
    // A handshake and an echo are four trips.
    assert_eq!(time_to_echo(Faults::none().latency(50 * MS..=50 * MS), 1), 200 * MS);
    assert_eq!(time_to_echo(Faults::none().bandwidth(100_000), 1_000_000).as_secs(), 10);
}

#[test]
fn finite_buffers_hold_back_a_client_that_does_not_read() {
    let mut sim = with_echo(Faults::none().buffers(KIB..=KIB));
    let client = sim.connect("server:7");
    client.pause();
    client.write(pattern(MIB));
    sim.run_until_quiet().unwrap();
    // Three buffers, and the server's queue up to its high mark and one more read.
    assert!((64 * KIB..=68 * KIB).contains(&(MIB - client.in_transit())), "{}", MIB - client.in_transit());
    client.resume();
    sim.run_until_quiet().unwrap();
    assert!(client.take() == pattern(MIB));
}

#[test]
fn reads_are_split_and_writes_cut_short() {
    let count = |faults: Faults, what: &str| {
        let mut sim = with_echo(faults);
        let client = sim.connect("server:7");
        client.write(pattern(1000));
        sim.run_until_quiet().unwrap();
        assert!(client.take() == pattern(1000));
        sim.timeline().to_string().matches(what).count()
    };
    let (read, reply) = ("Echo::on_read", "<- 10.0.0.2:7 ");
    assert_eq!((count(Faults::none(), read), count(Faults::none(), reply)), (1, 1));
    assert!(count(Faults::none().split_reads(1.0), read) > 3 && count(Faults::none().short_writes(1.0), reply) > 3);
}

#[test]
fn connections_are_refused_and_reset_on_command() {
    let mut sim = with_echo(Faults::none());
    let (first, astray) = (sim.connect("server:7"), sim.connect("server:8"));
    sim.run_until_quiet().unwrap();
    sim.refuse_connections("server", true);
    let second = sim.connect("server:7");
    sim.reset_connections("server");
    sim.run_until_quiet().unwrap();
    use io::ErrorKind::{ConnectionRefused, ConnectionReset};
    assert_eq!(
        [first.error(), astray.error(), second.error()],
        [ConnectionReset, ConnectionRefused, ConnectionRefused].map(Some)
    );
    assert_eq!(sim.descriptors("server"), 1);
}

#[test]
fn out_of_descriptors_a_server_keeps_its_clients_and_accepts_later() {
    let mut sim = with_echo(Faults::none());
    sim.limit_descriptors("server", 2);
    let [first, second] = ["one", "two"].map(|text| Some(sim.connect("server:7")).inspect(|c| c.write(text)).unwrap());
    sim.run_for(SECOND).unwrap();
    assert_eq!([first.take_text(), second.take_text()], ["one", ""]);
    assert!(sim.timeline().to_string().contains("Echo::on_error(cannot accept on 0.0.0.0:7"));
    drop(first);
    sim.run_until_quiet().unwrap();
    assert_eq!(second.take_text(), "two");
}

#[test]
fn a_partition_delays_bytes_and_a_long_one_ends_the_connection() {
    let mut sim = with_echo(Faults::none());
    let client = sim.connect("server:7");
    sim.run_until_quiet().unwrap();
    sim.partition("tester", "server");
    client.write("late");
    sim.run_for(60 * SECOND).unwrap();
    assert_eq!(client.take_text(), "");
    sim.heal("server", "tester");
    sim.run_until_quiet().unwrap();
    assert_eq!(client.take_text(), "late");

    sim.partition("tester", "server");
    client.write("lost");
    sim.run_for(14 * 60 * SECOND).unwrap();
    assert_eq!(client.error(), None);
    sim.run_for(2 * 60 * SECOND).unwrap();
    assert_eq!(client.error(), Some(io::ErrorKind::TimedOut));
}

#[test]
fn a_crash_is_silent_until_the_restarted_host_resets_what_it_is_sent() {
    let mut sim = with_echo(Faults::none());
    let old = sim.connect("server:7");
    sim.run_until_quiet().unwrap();
    sim.crash("server");
    old.write("anyone?");
    let new = sim.connect("server:7");
    new.write("hello");
    sim.run_for(10 * SECOND).unwrap();
    assert_eq!((old.error(), old.has_eof(), sim.is_running("server")), (None, false, false));
    sim.restart("server");
    sim.run_until_quiet().unwrap();
    assert_eq!((old.error(), new.take_text()), (Some(io::ErrorKind::ConnectionReset), "hello".into()));
}

#[test]
fn only_keepalive_finds_a_peer_that_crashed_while_idle() {
    let mut sim = with_echo(Faults::none());
    let log = add_probe(&mut sim, "client", |cx, event| match event {
        Event::Start => {
            cx.connect_with("server:7", &ConnectOptions::new().stream(StreamOptions::new().keepalive(Duration::MAX)));
            cx.connect("server:7");
            None
        }
        Event::Close(stream, closed) => Some(format!("{stream}: {closed}")),
        _ => None,
    });
    sim.run_until_quiet().unwrap();
    sim.crash("server");
    sim.restart("server");
    sim.run_for(3600 * SECOND).unwrap();
    assert_eq!(*log.borrow(), ["stream 2: cannot read: connection reset"]);
}

#[test]
fn a_signal_is_heard_if_it_is_watched_and_kills_if_not() {
    let mut sim = with_echo(Faults::none());
    sim.with("server", |event_loop| event_loop.spawn(maypole_handlers::ShutdownOnCtrlC));
    sim.host("careless", boot_echo);
    let clients = [sim.connect("server:7"), sim.connect("careless:7")];
    sim.run_until_quiet().unwrap();
    ["server", "careless"].into_iter().for_each(|host| sim.signal(host, Signal::Interrupt));
    sim.run_for(3 * SECOND).unwrap();
    assert!(clients.iter().all(Peer::has_eof) && !sim.is_running("server") && !sim.is_running("careless"));
    let timeline = sim.timeline().to_string();
    assert!(timeline.contains("server     finishes") && timeline.contains("careless   is killed"), "{timeline}");
    assert_eq!(timeline.matches("Echo::on_stop").count(), 1);
}

#[test]
fn a_client_whose_handshake_a_crash_cut_short_tries_again() {
    let mut sim = with_echo(Faults::none());
    let client = sim.connect("server:7");
    client.write("hello");
    // The server has answered, and that answer is lost with it.
    sim.run_for(MS * 3 / 2).unwrap();
    sim.crash("server");
    sim.restart("server");
    sim.run_until_quiet().unwrap();
    assert_eq!(client.take_text(), "hello");
}

#[test]
fn no_seeded_fault_ends_one_that_a_command_began() -> Result<(), Failure> {
    explore(0..20, |sim| {
        sim.set_faults(Faults::none().partitions(100 * MS, SECOND).crashes(100 * MS, SECOND));
        ["cut", "down"].into_iter().for_each(|host| sim.host(host, boot_echo));
        sim.run_for(SECOND)?;
        sim.partition("tester", "cut");
        sim.crash("down");
        let client = sim.connect("cut:7");
        client.write("hello");
        sim.set_faults(Faults::none());
        sim.run_for(10 * SECOND)?;
        Ok(assert_eq!((client.take_text(), sim.is_running("down")), (String::new(), false)))
    })
}

#[test]
fn trouble_that_never_ends_keeps_no_run_waiting() {
    let mut sim = with_echo(Faults::none().partitions(SECOND, Duration::MAX));
    let _peer = sim.bind_udp(0);
    sim.run_for(5 * SECOND).unwrap();
    sim.run_until_quiet().unwrap();
    assert!(sim.elapsed() == 5 * SECOND && sim.timeline().to_string().contains("cut off"));
}
