//! Streams and timers.

use crate::{USAGE, Usage};
use maypole::framing::Lines;
use maypole::{Closed, Context, ErrorKind, EventLoop, Handle, Handler, ListenOptions, ListenerId, Result, StreamId};
use maypole_handlers::tls::Tls;
use maypole_tests::{Certificates, KIB, MIB, PATIENCE, any_port, assert_echoes, connect, pattern, read_exactly};
use std::io::Write;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;

/// Echoes, by lines if it has a limit for them. A message asks for the loop thread's usage.
struct Server {
    line_limit: Option<usize>,
    failure: Option<ErrorKind>,
}

type Question = mpsc::SyncSender<(Usage, Option<ErrorKind>)>;

impl Handler<Question> for Server {
    fn on_accept(&mut self, cx: &mut Context<Question>, stream: StreamId, _: ListenerId) -> Result {
        self.line_limit.iter().for_each(|&limit| cx.set_framing(stream, Lines::new(limit)));
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<Question>, stream: StreamId, data: &[u8]) -> Result {
        cx.write(stream, data);
        Ok(())
    }

    fn on_close(&mut self, _: &mut Context<Question>, _: StreamId, closed: Closed) -> Result {
        self.failure = closed.error().map(|error| error.kind());
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<Question>, answer: Question) -> Result {
        Ok(answer.send((USAGE.get(), self.failure))?)
    }
}

fn serve(line_limit: Option<usize>, client: impl FnOnce(SocketAddr, &dyn Fn() -> (Usage, Option<ErrorKind>)) + Send) {
    serve_with(&ListenOptions::new(), line_limit, client);
}

fn serve_with(
    options: &ListenOptions,
    line_limit: Option<usize>,
    client: impl FnOnce(SocketAddr, &dyn Fn() -> (Usage, Option<ErrorKind>)) + Send,
) {
    struct ShutdownOnDrop(maypole::ShutdownHandle);
    impl Drop for ShutdownOnDrop {
        fn drop(&mut self) {
            self.0.shutdown();
        }
    }
    let mut event_loop = EventLoop::new().unwrap();
    let server: Handle<_, _> = event_loop.spawn(Server { line_limit, failure: None });
    let listen =
        |_: &mut _, cx: &mut Context<_>| cx.listen_with(any_port(), options).and_then(|id| cx.listener_addr(id));
    let address = event_loop.with(&server, listen).unwrap().unwrap();
    let guard = ShutdownOnDrop(event_loop.shutdown_handle());
    thread::scope(|scope| {
        scope.spawn(move || {
            let (_guard, (sender, answers)) = (guard, mpsc::sync_channel(1));
            client(address, &|| {
                server.address().send(sender.clone()).unwrap();
                answers.recv_timeout(PATIENCE).unwrap()
            });
        });
        event_loop.run().unwrap();
    });
}

#[test]
fn setting_and_cancelling_a_million_timers_behind_a_live_one_leaves_memory_flat() {
    let mut event_loop = EventLoop::new().unwrap();
    let handler = event_loop.spawn(maypole_handlers::Echo);
    let churn = |_: &mut _, cx: &mut Context| {
        cx.set_timer(PATIENCE);
        let before = USAGE.get().bytes;
        for _ in 0..1_000_000 {
            let timer = cx.set_timer(2 * PATIENCE);
            assert!(cx.cancel_timer(timer));
        }
        USAGE.get().bytes - before
    };
    let growth = event_loop.with(&handler, churn).unwrap();
    assert!(growth < KIB as isize, "{growth} bytes");
}

#[test]
fn a_line_of_100_mib_is_refused_early_in_bounded_memory() {
    serve(Some(4096), |address, ask| {
        let (mut client, (before, _)) = (connect(address), ask());
        let block = vec![b'x'; MIB];
        // The server may stop lingering, and reset, before all of it is out.
        let _ = (0..100).try_for_each(|_| client.write_all(&block));
        let (after, failure) = ask();
        assert_eq!(failure, Some(ErrorKind::FrameTooLong));
        assert!(after.peak - before.peak < 256 * KIB as isize, "{before:?} {after:?}");
    });
}

#[test]
fn a_stream_holds_no_buffer_once_a_long_frame_is_through() {
    serve(Some(32 * MIB), |address, ask| {
        let (mut client, (before, _)) = (connect(address), ask());
        client.write_all(&[&vec![b'x'; 16 * MIB][..], b"\nrest"].concat()).unwrap();
        read_exactly(&client, 16 * MIB);
        let growth = ask().0.bytes - before.bytes;
        assert!(growth < 100 * KIB as isize, "{growth} bytes: more than one pooled chunk");
    });
}

#[test]
fn a_client_that_never_reads_costs_a_bounded_queue() {
    serve(None, |address, ask| {
        let (mut client, (before, _)) = (connect(address), ask());
        client.set_write_timeout(Some(std::time::Duration::from_millis(300))).unwrap();
        let block = pattern(MIB);
        assert!((0..200).try_for_each(|_| client.write_all(&block)).is_err(), "it was never slowed down");
        let growth = ask().0.peak - before.peak;
        assert!(growth < 512 * KIB as isize, "{growth} bytes");
    });
}

#[test]
fn an_idle_stream_is_small() {
    serve(None, |address, ask| {
        let (before, _) = ask();
        let clients: Vec<_> = (0..256).map(|_| connect(address)).inspect(|client| assert_echoes(client)).collect();
        let each = (ask().0.bytes - before.bytes) / clients.len() as isize;
        // All but epoll have `polling` keep a record of each socket too.
        let is_epoll = cfg!(all(target_os = "linux", not(polling_test_poll_backend)));
        assert!(each <= if is_epoll { 96 } else { 600 }, "{each} bytes");
    });
}

#[test]
fn an_idle_tls_stream_gives_its_buffers_back() {
    let certificates = Certificates::default();
    let config = certificates.server();
    serve_with(&ListenOptions::new().layer(move || Tls::server(config.clone())), None, |address, ask| {
        let carry_full_records = || {
            let mut client = certificates.secure(connect(address));
            client.write_all(&pattern(32 * KIB)).unwrap();
            read_exactly(&mut client, 32 * KIB);
            client
        };
        // The first makes the buffers that the loop's streams share.
        let _first = carry_full_records();
        let (before, _) = ask();
        let clients: Vec<_> = (0..128).map(|_| carry_full_records()).collect();
        let each = (ask().0.bytes - before.bytes) / clients.len() as isize;
        // That is rustls's state and two tickets. Its smallest buffer would add 4 KiB.
        assert!(each < 5 * KIB as isize, "{each} bytes");
    });
}

#[test]
fn steady_echo_allocates_nothing() {
    serve(None, |address, ask| {
        let client = connect(address);
        let rounds = || (0..1000).for_each(|_| assert_echoes(&client));
        let (_, _, (before, _)) = (rounds(), ask(), ask());
        rounds();
        assert_eq!(ask().0.allocations, before.allocations);
    });
}

#[test]
fn dropping_a_loop_with_open_streams_frees_them_all() {
    let (_listener, address) = maypole_tests::listener();
    let use_a_loop = || {
        let mut event_loop = EventLoop::builder().event_batch(8).build().unwrap();
        let server = event_loop.spawn(Server { line_limit: None, failure: None });
        for _ in 0..30 {
            event_loop.with(&server, |_, cx| cx.adopt(connect(address))).unwrap().unwrap();
        }
        event_loop.pump(PATIENCE).unwrap();
        drop((event_loop, server));
        USAGE.get().bytes
    };
    assert_eq!(use_a_loop(), use_a_loop());
}
