//! A loop of a group that is stuck in a callback. Each test has a process of its own, for its log and its signals.

use crate::prelude::*;
use futures_util::FutureExt;
use maypole_handlers::metrics::{Metrics, Server};
use maypole_handlers::{Broadcast, Channels, ShutdownOnCtrlC};
use std::sync::{Arc, Barrier};
use std::time::Duration;

/// Answers with its loop's index. `!` makes it wait at the barrier twice, and that client gets a `z` a while into
/// a shutdown.
struct Sticky(Arc<Barrier>, Channels, Option<StreamId>);

impl Handler for Sticky {
    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        Ok(assert!(self.1.join(cx, "all", stream)))
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        if data == b"!" {
            self.2 = Some(stream);
            self.0.wait();
            self.0.wait();
        }
        Ok(cx.write(stream, [cx.loop_index() as u8]))
    }

    fn on_shutdown(&mut self, cx: &mut Context) -> Result {
        Ok(_ = cx.set_timer(50 * MS))
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        if let Some(stream) = self.2 {
            cx.write(stream, "z");
        }
        Ok(cx.stop())
    }
}

struct Setting {
    address: SocketAddr,
    metrics: SocketAddr,
    barrier: Arc<Barrier>,
    warnings: &'static Warnings,
    channels: Channels,
    /// By loop.
    clients: [TcpStream; 2],
}

impl Setting {
    /// Runs two loops, with `test` on another thread. The metrics server is on loop `1 - stuck`.
    fn run(stuck: usize, grace: Duration, test: fn(&Self)) -> Result<(), Error> {
        let warnings = Warnings::record();
        let barrier = Arc::new(Barrier::new(2));
        let mut group = EventLoop::builder().grace(grace).build_group(2)?;
        let channels = Channels::new(&mut group, Broadcast::new());
        let shared = (barrier.clone(), channels.clone());
        let handlers =
            group.each(move |_, event_loop| event_loop.spawn(Sticky(shared.0.clone(), shared.1.clone(), None)));
        let listen = |cx: &mut Scope, options| cx.listen_with(any_port(), &options).and_then(|id| cx.listener_addr(id));
        let listener = group.listen(any_port(), &handlers)?;
        let address = group.listener_addr(listener)?;
        group.first().spawn(ShutdownOnCtrlC);
        let metrics = Metrics::new();
        let addresses = group.each(move |_, event_loop| {
            event_loop.spawn(metrics.collector());
            let server = event_loop.spawn(metrics.server().inspect(true));
            event_loop.with(&server, |_, cx| listen(cx, Server::listen_options())).unwrap().unwrap()
        });
        let clients = [(); 2].map(|()| connect(address));
        let setting = Self { address, metrics: addresses[1 - stuck], barrier, warnings, channels, clients };
        thread::spawn(move || {
            (&setting.clients[stuck]).write_all(b"!").unwrap();
            setting.barrier.wait();
            setting.await_health("503");
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(&setting))).is_err() {
                std::process::abort();
            }
        });
        group.run()
    }

    fn get(&self, path: &str) -> String {
        let mut client = connect(self.metrics);
        write!(client, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        String::from_utf8(read_all(client)).unwrap()
    }

    fn await_health(&self, status: &str) {
        while !self.get("/health").starts_with(&format!("HTTP/1.1 {status}")) {
            thread::sleep(50 * MS);
        }
    }

    /// Which loops serve four new clients.
    fn servers(&self) -> Vec<u8> {
        let ask = |mut client: TcpStream| client.write_all(b"?").map(|()| read_exactly(client, 1)[0]).unwrap();
        let mut loops: Vec<_> = (0..4).map(|_| ask(connect(self.address))).collect();
        loops.sort_unstable();
        loops
    }
}

#[test]
fn it_shows_gets_no_clients_and_is_taken_back_when_it_goes_on() {
    let status = in_own_process(|| {
        let test = |setting: &Setting| {
            assert_eq!(setting.servers(), [0; 4]);
            assert!(setting.get("/metrics").contains("maypole_loop_stuck{loop=\"1\"} 1\n"));
            assert!(setting.get("/dump").contains("loop 1: the loop is stuck in handlers::stuck::Sticky::on_read"));
            for text in [b"a", b"b"] {
                let mut published = Box::pin(setting.channels.publish("all", text));
                while published.as_mut().now_or_never().transpose().unwrap().is_none() {
                    thread::sleep(10 * MS);
                }
            }
            assert_eq!(read_exactly(&setting.clients[0], 2), b"ab");
            setting.barrier.wait();
            // It has missed a message, so it is closed.
            assert_eq!(read_all(&setting.clients[1]), b"\x01a");
            setting.await_health("200");
            assert_eq!(setting.servers(), [0, 0, 1, 1]);
            assert!(
                setting.warnings.text().contains("loop 1 has been stuck for 5s, in handlers::stuck::Sticky::on_read")
            );
            press_ctrl_c();
        };
        Setting::run(1, 100 * MS, test).unwrap();
    });
    assert!(status.success());
}

#[test]
fn the_grace_period_ends_a_run_without_it() {
    let status = in_own_process(|| {
        let failure = Setting::run(1, 100 * MS, |_| press_ctrl_c()).unwrap_err();
        assert!(failure.kind() == ErrorKind::ShutdownTimeout && failure.to_string().contains("Sticky::on_read"));
    });
    assert!(status.success());
}

#[cfg(unix)] // Windows has no stand-in for a listener.
#[test]
fn the_first_loop_has_its_listener_and_its_signals_served_for_it() {
    let status = in_own_process(|| {
        let test = |setting: &Setting| {
            assert_eq!(setting.servers(), [1; 4]);
            raise(libc::SIGTERM);
        };
        Setting::run(0, 100 * MS, test).unwrap();
    });
    assert_eq!(status.code(), Some(1));
}

#[test]
fn a_signal_that_was_served_for_it_does_not_count_again() {
    let status = in_own_process(|| {
        let test = |setting: &Setting| {
            press_ctrl_c();
            assert_eq!(read_all(&setting.clients[1]), b"");
            setting.barrier.wait();
            // A second signal would leave no time for the `z`.
            assert_eq!(read_all(&setting.clients[0]), b"\0z");
            std::process::exit(7);
        };
        Setting::run(0, PATIENCE, test).unwrap();
        loop {
            thread::park();
        }
    });
    assert_eq!(status.code(), Some(7));
}
