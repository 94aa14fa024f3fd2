//! An upload is finished, or ends in a reset, or its loss is logged.

use crate::prelude::*;
use futures_util::AsyncWriteExt;
use maypole_handlers::websocket::{Options, WebSocket};
use std::ops::Range;
use std::task::Poll;

const ROWS: usize = 100;
const ROW: [u8; 8 * KIB] = [b'x'; 8 * KIB];
const SIZE: usize = ROWS * ROW.len();

/// Begins an upload in `on_connect`.
type Source = fn(&mut Cx, StreamId);

fn from_on_write(cx: &mut Cx, stream: StreamId) {
    cx.set_state(stream, 1..ROWS);
    cx.write(stream, ROW);
}

fn from_producer(cx: &mut Cx, stream: StreamId) {
    let mut rows = 0..ROWS;
    cx.spawn_producer(move |_| Poll::Ready(rows.next().map(|_| order(move |cx| cx.write(stream, ROW)))));
}

fn from_future(cx: &mut Cx, stream: StreamId) {
    let mut stream = cx.async_stream(stream).unwrap();
    cx.spawn_future(async move {
        for _ in 0..ROWS {
            _ = stream.write_all(&ROW).await;
        }
        order(|_| {})
    });
}

/// They belong to no stream.
fn from_jobs(cx: &mut Cx, stream: StreamId) {
    fn fetch(cx: &mut Cx, stream: StreamId, left: usize) {
        let write = move |cx: &mut Cx| {
            cx.write(stream, ROW);
            if left > 1 {
                fetch(cx, stream, left - 1);
            }
        };
        _ = cx.spawn_job(|| (), move |_| order(write));
    }
    cx.defer(order(move |cx| fetch(cx, stream, ROWS)));
}

struct Uploader(Source);

impl Handler<Order> for Uploader {
    fn on_connect(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        Ok(self.0(cx, stream))
    }

    fn on_write(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        if cx.state_mut::<Range<usize>>(stream).and_then(Iterator::next).is_some() {
            cx.write(stream, ROW);
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Cx, Order(code): Order) -> Result {
        Ok(code(cx))
    }
}

/// With the server, which has just accepted.
fn begin_with(source: Source, faults: Faults, options: ConnectOptions) -> (Sim, Peer) {
    let mut sim = Sim::new(1);
    sim.set_faults(faults.latency(MS..=MS));
    let listener = sim.listen(7);
    sim.host("client", move |event_loop| {
        let uploader = event_loop.spawn(Uploader(source));
        event_loop.with(&uploader, |_, cx| cx.connect_with("tester:7", &options)).unwrap();
    });
    sim.run_for(5 * MS).unwrap();
    (sim, listener.accept().unwrap())
}

fn narrow(job_time: Duration) -> Faults {
    Faults::none().buffers(16 * KIB..=16 * KIB).job_time(job_time..=job_time)
}

fn begin(source: Source) -> (Sim, Peer) {
    begin_with(source, narrow(10 * MS), ConnectOptions::new())
}

fn shut_down(sim: &mut Sim) {
    sim.with("client", |event_loop| event_loop.shutdown_handle().shutdown()).unwrap();
}

/// The server reads again between the cutoff and the end of the grace time.
fn shut_down_while_stalled(sim: &mut Sim, server: &Peer) {
    server.pause();
    shut_down(sim);
    sim.run_for(4500 * MS).unwrap();
    server.resume();
    sim.run_for(SECOND).unwrap();
}

#[track_caller]
fn assert_cut_short(server: &Peer) {
    assert!(server.take().len() < SIZE);
    assert_eq!((server.has_eof(), server.error()), (false, Some(io::ErrorKind::ConnectionReset)));
}

#[test]
fn a_shutdown_waits_for_it() {
    for source in [from_on_write, from_producer, from_future, from_jobs] {
        let (mut sim, server) = begin(source);
        shut_down(&mut sim);
        sim.run_for(3 * SECOND).unwrap();
        assert_eq!((server.take().len(), server.has_eof()), (SIZE, true));
    }
}

#[test]
fn a_shutdown_that_cannot_wait_for_its_server_resets_it() {
    for source in [from_on_write, from_producer, from_future] {
        let (mut sim, server) = begin(source);
        shut_down_while_stalled(&mut sim, &server);
        assert_cut_short(&server);
    }
}

#[test]
fn a_shutdown_that_cannot_wait_for_its_jobs_resets_it() {
    let (mut sim, server) = begin_with(from_jobs, narrow(70 * MS), ConnectOptions::new());
    shut_down(&mut sim);
    sim.run_for(6 * SECOND).unwrap();
    assert_cut_short(&server);
}

#[test]
fn a_shutdown_waits_for_no_connection_with_a_quiet_task() {
    let quiet_producer: Source = |cx, _| _ = cx.spawn_producer(|_| Poll::Pending);
    let quiet_future: Source = |cx, stream| {
        let mut stream = cx.async_stream(stream).unwrap();
        cx.spawn_future(async move {
            _ = futures_util::AsyncReadExt::read(&mut stream, &mut [0]).await;
            std::future::pending().await
        });
    };
    for source in [quiet_producer, quiet_future] {
        let (mut sim, server) = begin(source);
        server.write("!");
        sim.run_for(SECOND).unwrap();
        shut_down(&mut sim);
        sim.run_for(10 * MS).unwrap();
        assert!(server.has_eof());
    }
}

#[test]
fn one_whole_write_has_all_of_the_grace_time() {
    fn write(cx: &mut Cx, stream: StreamId) {
        cx.write(stream, ROW.repeat(6));
    }
    let sources: [Source; 4] = [
        write,
        |cx, stream| (write(cx, stream), cx.spawn_producer(|_| Poll::Pending)).0,
        |cx, stream| (write(cx, stream), cx.defer(order(|cx| _ = cx.spawn_request(std::future::pending())))).0,
        |cx, stream| {
            let mut stream = cx.async_stream(stream).unwrap();
            cx.spawn_future(async move {
                _ = stream.write_all(&ROW.repeat(6)).await;
                std::future::pending().await
            });
        },
    ];
    for source in sources {
        let (mut sim, server) = begin(source);
        shut_down_while_stalled(&mut sim, &server);
        assert_eq!((server.take().len(), server.has_eof()), (6 * ROW.len(), true));
    }
}

#[test]
fn a_shutdown_waits_for_one_over_a_websocket() {
    let options = ConnectOptions::new().layer(|| WebSocket::client("tester", "/", Options::new()));
    let (mut sim, server) = begin_with(from_on_write, narrow(MS), options);
    let server = maypole_handlers::sim::WebSocketPeer::server(server);
    let mut rows = server.take().len();
    sim.run_for(10 * MS).unwrap();
    shut_down(&mut sim);
    sim.run_for(3 * SECOND).unwrap();
    rows += server.take().len();
    assert_eq!((rows, server.close_code()), (ROWS, Some(1001)));
}

#[test]
fn a_server_that_half_closes_gets_all_of_it() {
    for source in [from_on_write, from_producer, from_future] {
        let (mut sim, server) = begin(source);
        server.shutdown_write();
        sim.run_for(3 * SECOND).unwrap();
        assert_eq!((server.take().len(), server.has_eof()), (SIZE, true));
    }
}

#[test]
fn a_loss_that_no_handler_is_told_of_is_warned_of() {
    let status = in_own_process(|| {
        let warnings = Warnings::record();
        let close_early: Source = |cx, stream| {
            cx.write_from(stream, io::Read::take(io::repeat(0), SIZE as u64));
            cx.close(stream);
        };
        let (mut sim, server) =
            begin_with(close_early, Faults::none().buffers(MIB / 2..=MIB / 2), ConnectOptions::new());
        server.pause();
        sim.run_for(40 * SECOND).unwrap();
        assert!(warnings.text().ends_with("bytes may not arrive\n"), "{}", warnings.text());

        let (mut sim, _server) = begin_with(close_early, narrow(SECOND), ConnectOptions::new());
        shut_down(&mut sim);
        sim.run_for(6 * SECOND).unwrap();
        assert!(warnings.text().contains("its output is unfinished"), "{}", warnings.text());

        let (mut sim, server) = begin(from_producer);
        server.abort();
        sim.run_for(SECOND).unwrap();
        assert!(warnings.text().ends_with("unsent bytes discarded)\n"), "{}", warnings.text());
    });
    assert!(status.success());
}

#[test]
fn a_server_that_shuts_down_resets_a_client_whose_input_it_has_neither_read_nor_answered() {
    use crate::answering::Served;
    for (first, rest, is_reset) in [("quiet\n", "unread\n", true), ("quiet\n", "", false), ("ask\n", "unread\n", false)]
    {
        let mut served = Served::new(|cx, stream, line| {
            if line == b"ask" {
                cx.write(stream, "answer");
            }
            Ok(cx.pause(stream))
        });
        let client = served.client(first);
        served.run_for(SECOND);
        client.write(rest);
        served.run_for(SECOND);
        served.sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown());
        served.run_for(SECOND);
        client.take();
        assert_eq!((client.has_eof(), client.error().is_some()), (!is_reset, is_reset), "{first}{rest}");
        assert_eq!(served.closes.borrow()[0].ends_with("the end of its input"), is_reset);
    }
}
