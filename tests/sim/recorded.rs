//! Simulated hosts are recorded under faults, and replayed outside the simulator.

use crate::prelude::*;
use maypole_handlers::tls::Tls;
use maypole_handlers::websocket::{Options, WebSocket};
use std::sync::Arc;

const HOSTS: [&str; 2] = ["a", "b"];
type Log = Rc<RefCell<Vec<String>>>;

fn summary(event: &Event) -> String {
    match event {
        Event::Read(stream, data) | Event::Datagram(stream, _, data) => {
            format!("{stream} {} {}", data.len(), data.iter().map(|&byte| u64::from(byte)).sum::<u64>())
        }
        Event::Close(stream, closed) => {
            format!(
                "{stream} {closed} {:?}",
                closed.error().map(|error| (error.kind(), error.downcast_ref::<QuicClose>()))
            )
        }
        other => format!("{other:?}"),
    }
}

/// Both hosts serve and call every protocol, and do random things with their streams.
fn boot(event_loop: &mut EventLoop, peer: &'static str, files: &Certificates, log: Log) {
    let (server, client) = (files.server(), files.client());
    let mut streams = Vec::new();
    let bytes = pattern(200 * KIB);
    event_loop.spawn(Probe::new(move |cx, event| {
        log.borrow_mut().push(summary(event));
        let secure = |config: &Arc<maypole_handlers::tls::rustls::ServerConfig>| {
            let config = Arc::clone(config);
            move || Tls::server(config.clone())
        };
        match event {
            Event::Start => {
                cx.listen("0.0.0.0:1")?;
                cx.listen_with("0.0.0.0:2", &ListenOptions::new().layer(secure(&server)))?;
                let websockets =
                    ListenOptions::new().layer(secure(&server)).layer(|| WebSocket::server(Options::new()));
                cx.listen_with("0.0.0.0:3", &websockets)?;
                cx.listen_quic("0.0.0.0:4", server.clone(), &QuicOptions::new())?;
                cx.set_interval(10 * MS);
            }
            Event::Accept(stream, _) | Event::Adopt(stream) | Event::Connect(stream) => streams.push(*stream),
            Event::Read(stream, data) if cx.random(0..3) == 0 => cx.write(*stream, data),
            Event::Eof(stream) => cx.close(*stream),
            Event::Close(stream, _) => streams.retain(|other| other != stream),
            Event::Shutdown => cx.stop(),
            Event::Timer(_) if streams.len() < 2 || cx.random(0..8) == 0 => {
                let port = cx.random(1..5);
                let place = format!("{peer}:{port}");
                let stream = match port {
                    4 => cx.connect_quic(place, client.clone(), &QuicOptions::new().server_name("localhost")),
                    _ => cx.connect(place),
                };
                if matches!(port, 2 | 3) {
                    cx.add_layer(stream, Tls::client(client.clone(), "localhost"));
                }
                if port == 3 {
                    cx.add_layer(stream, WebSocket::client("localhost", "/", Options::new()));
                }
            }
            Event::Timer(_) => {
                let stream = streams[cx.random(0..streams.len() as u64) as usize];
                let len = cx.random(0..bytes.len() as u64) as usize;
                match cx.random(0..16) {
                    0 => cx.close(stream),
                    1 => {
                        cx.set_quic_close_code(stream, 7, "enough");
                        cx.abort(stream);
                    }
                    2 => cx.shutdown_write(stream),
                    3 => cx.pause(stream),
                    4 => cx.resume(stream),
                    5 => cx.write(stream, &bytes[..len]),
                    6 => cx.write_from(stream, io::Cursor::new(bytes[..len].to_vec())),
                    7..=9 => streams.extend(cx.open_quic_stream(stream)),
                    10 => {
                        let rtt = cx.quic_info(stream).map(|info| info.rtt);
                        let facts = (cx.peer_addr(stream), cx.local_addr(stream), cx.quic_connection(stream), rtt);
                        log.borrow_mut().push(format!("{facts:?} {} {:?}", cx.in_transit(stream), cx.system_time()));
                    }
                    _ => cx.write(stream, &bytes[..len / 200]),
                }
            }
            _ => {}
        }
        Ok(())
    }));
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn a_replay_makes_the_same_callbacks_for_every_protocol_and_fault() -> Result<(), Failure> {
    let files = Arc::new(Certificates::default());
    explore(0..6, |sim| {
        let folder = tempfile::tempdir()?;
        let is_tight = sim.random(0..2) == 0;
        let builder =
            || EventLoop::builder().memory_budget(MemoryBudget::new(if is_tight { 256 * KIB } else { 64 * MIB }));
        sim.set_faults(Faults::harsh().resets(500 * MS).crashes(Duration::MAX, SECOND));
        let logs = [0, 1].map(|index| {
            let (log, files) = (Log::default(), files.clone());
            let shared = log.clone();
            sim.host_with(HOSTS[index], builder().record(folder.path().join(HOSTS[index])), move |event_loop| {
                boot(event_loop, HOSTS[1 - index], &files, shared.clone());
            });
            log
        });
        sim.run_for(3 * SECOND)?;
        for (index, host) in HOSTS.into_iter().enumerate() {
            sim.crash(host);
            for checks in [true, false] {
                let options = ReplayOptions::new().check_output(checks);
                let mut event_loop = builder().replay_with(folder.path().join(host), &options).build()?;
                let log = Log::default();
                boot(&mut event_loop, HOSTS[1 - index], &files, log.clone());
                event_loop.run()?;
                assert!(log.borrow().len() > 300);
                let difference = log.borrow().iter().zip(&*logs[index].borrow()).position(|(now, then)| now != then);
                assert_eq!(difference.map(|at| (log.borrow()[at].clone(), logs[index].borrow()[at].clone())), None);
                // An unchecked replay also does the work that was left at the crash.
                let (now, then) = (log.borrow().len(), logs[index].borrow().len());
                assert!(now == then || now > then && !checks, "{now} events, and {then} in the recording");
            }
        }
        Ok(())
    })
}

#[test]
fn a_hosts_flight_recording_outlasts_its_crash() {
    let folder = tempfile::tempdir().unwrap();
    let mut sim = Sim::new(1);
    sim.host_with("server", EventLoop::builder().flight_recorder(folder.path()), boot_echo);
    let client = sim.connect("server:7");
    client.write("hello");
    sim.run_until_quiet().unwrap();
    sim.crash("server");
    let mut events = recording::Recording::open(folder.path()).unwrap();
    assert!(events.any(|event| event.unwrap().name == "on_read"));
}
