//! Async code on a loop.

use crate::prelude::*;
use futures_util::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;

/// Spawns the future that `make` returns. Its output comes through `on_message`.
fn spawn<F: Future<Output: Send> + 'static>(
    rig: &Rig,
    make: impl FnOnce(&mut Cx) -> F + Send + 'static,
) -> mpsc::Receiver<F::Output> {
    let (report, output) = mpsc::channel();
    rig.order(|cx| {
        let future = make(cx);
        cx.spawn_future(async {
            let value = future.await;
            order(move |_| _ = report.send(value))
        })
    });
    output
}

/// A client, and the output of `serve` on its stream.
fn serve<F: Future<Output: Send> + 'static>(
    rig: &Rig,
    serve: impl FnOnce(AsyncStream) -> F + Send + 'static,
) -> (TcpStream, StreamId, mpsc::Receiver<F::Output>) {
    let (client, stream) = rig.accept();
    (client, stream, spawn(rig, move |cx| serve(cx.async_stream(stream).unwrap())))
}

#[track_caller]
fn output<T>(output: mpsc::Receiver<T>) -> T {
    output.recv_timeout(PATIENCE).unwrap()
}

#[test]
fn sleeps_are_never_early_and_end_in_order() {
    let (rig, (log, woke)) = (Rig::new(ignore), mpsc::channel());
    let sleepers = rig.order(move |cx| {
        let clock = cx.clock();
        let sleeps = [0, 10, 10, 30].map(|delay| (clock.now(), delay, clock.sleep(delay * MS)));
        sleeps.into_iter().enumerate().rev().for_each(|(number, (start, delay, sleep))| {
            let (clock, log) = (clock.clone(), log.clone());
            cx.spawn_future(async move {
                sleep.await;
                let is_early = clock.now() < start + delay * MS;
                order(move |_| log.send((number, is_early)).unwrap())
            });
        });
        4
    });
    assert_eq!(woke.iter().take(sleepers).collect::<Vec<_>>(), [0, 1, 2, 3].map(|number| (number, false)));
    let _never = spawn(&rig, |cx| cx.clock().sleep(Duration::MAX));
    rig.assert_sleeps();
}

#[test]
fn a_waker_works_from_another_thread_and_none_is_lost() {
    let (rig, (pass, wakers), mut left) = (Rig::new(ignore), mpsc::channel(), 20_000);
    let done = spawn(&rig, move |_| {
        poll_fn(move |cx| {
            left -= 1;
            pass.send(cx.waker().clone()).unwrap();
            if left == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
    });
    for _ in 0..20_000 {
        wakers.recv_timeout(PATIENCE).map(std::task::Waker::wake).unwrap();
    }
    output(done);
}

#[test]
fn a_future_that_keeps_waking_itself_starves_nothing() {
    let rig = Rig::new(echo);
    let _restless = spawn(&rig, |_| poll_fn(|cx| (cx.waker().wake_by_ref(), Poll::<()>::Pending).1));
    assert_echoes(&rig.accept().0);
    rig.pending();
}

#[test]
fn a_future_is_dropped_with_its_owner_and_its_panic_is_its_owners() {
    let (rig, (alive, dropped)) = (Rig::new(ignore), mpsc::channel::<()>());
    let start = order(|cx| {
        cx.spawn_future(async { (pending::<Order>().await, alive).0 });
        cx.spawn_future(async { panic!("on purpose") });
    });
    rig.order(|cx| cx.spawn(Probe::new(ignore)).address().send(start).unwrap());
    expect!(rig, Event::ChildStop(_, Err(failure)) if failure.to_string().ends_with("future panicked: on purpose"));
    assert_eq!(dropped.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn async_code_echoes_32_mib_and_the_owner_hears_only_the_close() {
    let rig = Rig::new(ignore);
    let (client, stream, copied) = serve(&rig, async |stream| {
        let (reader, mut writer) = stream.split();
        futures_util::io::copy(reader, &mut writer).await
    });
    assert_streams_back(client, 32 * MIB);
    assert_eq!(output(copied).unwrap(), 32 << 20);
    assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
}

#[test]
fn async_code_connects_writes_half_closes_and_reads_to_the_end() {
    let (rig, server) = (Rig::new(ignore), Rig::new(echo));
    let address = server.listen();
    let lines = spawn(&rig, move |cx| {
        let stream = cx.connect(address);
        let mut stream = cx.async_stream(stream).unwrap();
        async move {
            let (mut first, mut rest) = (String::new(), String::new());
            stream.write_all(b"one\ntwo").await?;
            stream.close().await?;
            stream.read_line(&mut first).await?;
            stream.read_to_string(&mut rest).await?;
            io::Result::Ok((first, rest, stream.write(b"late").await.unwrap_err().kind()))
        }
    });
    assert_eq!(output(lines).unwrap(), ("one\n".into(), "two".into(), io::ErrorKind::BrokenPipe));
}

#[test]
fn a_writer_waits_for_a_slow_peer() {
    let (rig, written) = (Rig::new(ignore), Arc::new(AtomicUsize::new(0)));
    let progress = written.clone();
    let (client, stream, done) = serve(&rig, async move |mut stream| {
        for block in pattern(16 * MIB).chunks(KIB) {
            stream.write_all(block).await?;
            progress.fetch_add(KIB, SeqCst);
        }
        stream.flush().await
    });
    rig.assert_sleeps();
    assert!(rig.order(move |cx| cx.queued(stream)) <= 64 * KIB && written.load(SeqCst) < 2 * MIB);
    assert!(read_all(client) == pattern(16 * MIB));
    output(done).unwrap();
}

#[test]
fn a_future_that_does_not_read_slows_the_peer_down() {
    let rig = Rig::new(ignore);
    let (mut client, _, _stuck) = serve(&rig, async |stream| (pending::<()>().await, drop(stream)).0);
    client.set_write_timeout(Some(300 * MS)).unwrap();
    let block = pattern(MIB);
    assert!((0..200).try_for_each(|_| client.write_all(&block)).is_err());
}

#[test]
fn whatever_ends_the_stream_is_an_error_for_a_waiting_reader_or_writer() {
    let rig = Rig::new(ignore);
    let (_client, stream, read) = serve(&rig, async |mut stream| stream.read(&mut [0]).await);
    rig.order(move |cx| cx.configure(stream, |options| options.idle_timeout(MS))).unwrap();
    let error = output(read).unwrap_err();
    assert_eq!((error.kind(), error.to_string()), (io::ErrorKind::TimedOut, "idle for 1ms".into()));
    rig.closed(stream);

    let (client, stream, written) = serve(&rig, async |mut stream| stream.write_all(&pattern(64 * MIB)).await);
    read_exactly(&client, 1);
    reset(client);
    assert!(output(written).is_err() && rig.closed(stream).error().is_some());

    let (_refusing, address) = refusing_port();
    let refused = spawn(&rig, move |cx| {
        let stream = cx.connect(address);
        let mut stream = cx.async_stream(stream).unwrap();
        async move { stream.write_all(b"hello").await.and(stream.flush().await) }
    });
    assert_eq!(output(refused).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
}

#[test]
fn what_a_future_wrote_last_is_delivered_if_its_handler_stops_but_not_if_it_panics() {
    let rig = Rig::new(ignore);
    for panics in [false, true] {
        let (client, stream) = rig.accept();
        let reply = move |cx: &mut Cx, event: &Event| {
            if let Event::Adopt(stream) = *event {
                let mut stream = cx.async_stream(stream)?;
                cx.spawn_future(async move {
                    stream.write_all(b"bye").await.unwrap();
                    assert!(!panics);
                    order(|cx| cx.stop())
                });
            }
            Ok(())
        };
        rig.order(move |cx| cx.spawn_for(stream, Probe::new(reply)).map(drop)).unwrap();
        expect!(rig, Event::ChildStop(_, result) if result.is_err() == panics);
        if panics { assert_reset(&client) } else { assert_eq!(read_all(client), b"bye") }
    }
}

#[test]
fn paced_writes_hold_their_producer_until_each_full_queue_has_drained_stalled_or_closed() {
    let rig = Rig::new(ignore);
    let stalling = StreamOptions::new().stall_time(50 * MS);
    let [(reader, read), (_closer, closed), (_staller, stalled)] =
        [rig.accept(), rig.accept(), rig.accept_with(stalling)];
    assert!(rig.order(move |cx| cx.pace(|cx| cx.write(read, "x")).is_none()));
    let drained = spawn(&rig, move |cx| {
        cx.pace(|cx| [read, closed, stalled].into_iter().for_each(|stream| cx.write(stream, pattern(8 * MIB)))).unwrap()
    });
    read_exactly(&reader, 1 + 8 * MIB);
    rig.assert_sleeps();
    assert!(drained.try_recv().is_err());
    rig.order(move |cx| cx.abort(closed));
    output(drained);
    assert!(rig.order(move |cx| cx.pace(|cx| cx.write(stalled, "x")).is_none()));
}
