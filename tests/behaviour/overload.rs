//! Large and long things, on real sockets and in a pump. `sim/` has the rules of the budget, rates and timeouts.

use crate::prelude::*;
use std::sync::Arc;

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine 8 sends a FIN for an abortive close, so the test cannot make a reset")]
fn a_paused_stream_notices_a_reset() {
    for last_words in ["", "lost"] {
        let rig = Rig::new(ignore);
        let (mut client, stream) = rig.accept_with(StreamOptions::new().linger(10 * MS));
        rig.order(move |cx| cx.pause(stream));
        client.write_all(last_words.as_bytes()).unwrap();
        rig.assert_quiet();
        reset(client);
        assert!(matches!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(_))));
    }
}

#[test]
fn flushed_ends_when_the_queue_is_empty_or_the_stream_has_gone() {
    let rig = Rig::new(ignore);
    for is_read in [true, false] {
        let (client, stream) = rig.accept();
        let (done, is_done) = mpsc::channel();
        rig.order(move |cx| {
            assert!(cx.flushed(stream).is_none());
            cx.write(stream, pattern(8 * MIB));
            let flushed = cx.flushed(stream).unwrap();
            cx.spawn_future(async move {
                flushed.await;
                order(move |cx| done.send(cx.queued(stream)).unwrap())
            });
        });
        rig.assert_quiet();
        assert!(is_done.try_recv().is_err());
        if is_read {
            read_exactly(&client, 8 * MIB);
        } else {
            rig.order(move |cx| cx.abort(stream));
        }
        assert_eq!(is_done.recv_timeout(PATIENCE), Ok(0));
        rig.order(move |cx| cx.abort(stream));
        rig.closed(stream);
    }
}

#[test]
fn a_pump_keeps_to_the_memory_budget() {
    let budget = MemoryBudget::new(MIB);
    let mut event_loop = EventLoop::builder().memory_budget(budget.clone()).build().unwrap();
    let (closed, closes) = mpsc::channel();
    let probe = event_loop.spawn(Probe::new(move |cx, event| match event {
        Event::Accept(stream, _) => Ok(cx.set_framing(*stream, framing::Lines::new(64 * MIB))),
        Event::Close(_, reason) => Ok(closed.send(error_kind(reason))?),
        _ => Ok(()),
    }));
    let address = event_loop.with(&probe, |_, cx| cx.listen(any_port()).and_then(|id| cx.listener_addr(id))).unwrap();
    let client = thread::spawn(move || connect(address.unwrap()).write_all(&vec![b'x'; 32 * MIB]));
    while !client.is_finished() {
        event_loop.pump(MS).unwrap();
        assert!(budget.used() < 4 * MIB);
    }
    event_loop.pump(PATIENCE).unwrap();
    assert_eq!(closes.try_recv(), Ok(Some(ErrorKind::MemoryLimit)));
}

#[test]
fn a_large_handler_is_torn_down_a_little_in_each_pump() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    let owned = Arc::new(());
    event_loop
        .with(&probe, |_, cx| {
            for _ in 0..2000 {
                let [for_timer, for_task, for_message, for_child] = [(); 4].map(|()| owned.clone());
                cx.send_after(PATIENCE, order(|_| drop(for_timer)));
                cx.spawn_future(async { order(|_| drop(for_task)) });
                cx.address().send(order(|_| drop(for_message))).unwrap();
                cx.spawn(Probe::new(move |_, _| Ok(_ = &for_child)));
            }
            cx.stop();
        })
        .unwrap();
    let mut left = Arc::strong_count(&owned);
    while event_loop.pump(Duration::ZERO).unwrap() != Status::Finished {
        let before = std::mem::replace(&mut left, Arc::strong_count(&owned));
        assert!(before - left <= 128, "one pump dropped {}", before - left);
    }
    assert_eq!(left, 1);
}

#[test]
fn the_end_of_the_grace_time_aborts_a_few_streams_in_each_pump() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    let sockets = event_loop
        .with(&probe, |_, cx| {
            let sockets: Vec<_> = (0..50).map(|_| cx.bind_udp(any_port()).unwrap()).collect();
            cx.shutdown_now();
            sockets
        })
        .unwrap();
    let mut pumps_before_stop = 0;
    while let Ok(open) = event_loop.with(&probe, |_, cx| sockets.iter().filter(|&&socket| cx.is_open(socket)).count()) {
        pumps_before_stop += usize::from((1..50).contains(&open));
        event_loop.pump(Duration::ZERO).unwrap();
    }
    assert_eq!(pumps_before_stop, 49);
}

#[test]
fn the_grace_time_cuts_short_a_turn_that_has_much_more_to_do() {
    let rig = Rig::with(EventLoop::builder().grace(20 * MS), ignore);
    let (served, count) = mpsc::channel();
    rig.order(move |cx| {
        for _ in 0..1000 {
            let served = served.clone();
            let slow = order(move |_| {
                thread::sleep(20 * MS);
                served.send(()).unwrap();
            });
            cx.address().send(slow).unwrap();
        }
        cx.shutdown();
    });
    let loss = rig.join().0.unwrap_err();
    let delivered = count.try_iter().count();
    assert!(delivered <= 1);
    assert_eq!(loss.kind(), ErrorKind::ShutdownTimeout);
    assert!(loss.to_string().contains(&format!("with {} of the messages for", 1000 - delivered)), "{loss}");
}

#[test]
fn a_cancelled_job_frees_its_place_at_once() {
    let rig = Rig::with(EventLoop::builder().job_threads(1).job_limit(2), ignore);
    let (started, has_started) = mpsc::channel();
    let (_release, stuck) = mpsc::channel::<()>();
    rig.order(|cx| cx.spawn_job(move || started.send(()).map(|()| stuck.recv()), |_| order(|_| ()))).unwrap();
    has_started.recv_timeout(PATIENCE).unwrap();
    rig.order(|cx| {
        let held = Arc::new(());
        let spawn = |cx: &mut Cx| {
            let held = held.clone();
            cx.spawn_job(|| drop(held), |_| order(|_| ()))
        };
        let [first, _] = [(); 2].map(|()| spawn(cx).unwrap());
        assert_eq!(spawn(cx).unwrap_err().kind(), ErrorKind::Overflow);
        cx.cancel_task(first);
        assert_eq!(Arc::strong_count(&held), 2);
        spawn(cx).unwrap();
    });
}

#[derive(Debug)]
struct Foreign(Error);

impl std::fmt::Display for Foreign {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "foreign: {}", self.0)
    }
}

impl std::error::Error for Foreign {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}

#[test]
fn a_long_chain_of_errors_keeps_its_ends() {
    let root = || Error::new(ErrorKind::Custom, "root").caused_by(io::Error::other("cause"));
    let chain = (0..100_000).fold(root(), |cause, level| Error::new(ErrorKind::Custom, level).caused_by(cause));
    let text = format!("{chain:?}");
    assert!(text.starts_with("99999: 30: 29: ") && text.ends_with(": 0: root: cause"), "{text}");
    assert!(chain.downcast_ref::<io::Error>().is_some());

    let mixed =
        (0..100_000).fold(root(), |cause, level| Error::new(ErrorKind::Custom, level).caused_by(Foreign(cause)));
    assert!(mixed.to_string().starts_with("99999: foreign: 99998: ") && mixed.to_string().len() < 8 * KIB);
}

/// Has a child like itself, and passes its failure on.
struct Nested(usize);

impl Handler for Nested {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let depth = self.0.checked_sub(1).ok_or("the innermost")?;
        cx.spawn(Self(depth));
        Ok(())
    }

    fn on_child_stop(&mut self, _: &mut Context, _: HandlerId, result: Result<(), Error>) -> Result {
        Ok(result?)
    }
}

#[test]
fn a_failure_climbs_a_long_chain_of_handlers() {
    let mut event_loop = EventLoop::new().unwrap();
    event_loop.spawn(Nested(30_000));
    assert!(event_loop.run().unwrap_err().to_string().ends_with("the innermost"));
}

struct Plain;

impl Layer for Plain {
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        link.deliver(input);
        Ok(input.len())
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        Ok(link.send(data))
    }
}

#[test]
fn a_stream_takes_128_layers_and_no_more() {
    let rig = Rig::new(echo);
    let (client, stream) = rig.accept();
    rig.order(move |cx| (0..128).for_each(|_| cx.add_layer(stream, Plain)));
    assert_echoes(&client);
    rig.pending();
    rig.order(move |cx| (0..100_000).for_each(|_| cx.add_layer(stream, Plain)));
    assert_eq!(rig.closed(stream).to_string(), "cannot add a layer: the limit is 128");
}

#[test]
fn a_handler_that_is_spawned_while_the_last_are_torn_down_lives_on() {
    let mut event_loop = EventLoop::new().unwrap();
    for _ in 0..10 {
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| cx.run_in_background()).unwrap();
    }
    while event_loop.stats().handlers == 10 {
        event_loop.pump(Duration::ZERO).unwrap();
    }
    event_loop.spawn(Probe::new(ignore));
    assert_eq!((event_loop.pump(PATIENCE).unwrap(), event_loop.stats().handlers), (Status::Idle, 1));
}
