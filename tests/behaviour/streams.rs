//! Reading and writing, ids, state and ownership.

use crate::prelude::*;
use std::rc::Rc;
use std::sync::Arc;

#[test]
fn the_obvious_echo_returns_every_byte_with_any_shares() {
    let smallest = EventLoop::builder().event_batch(0).callback_share(0).read_share(999).write_share(777);
    for builder in [EventLoop::builder(), smallest] {
        let rig = Rig::with(builder, echo);
        let (address, sent) = (rig.listen(), pattern(2 * MIB));
        let clients = [connect(address), connect(address), connect(address)];
        thread::scope(|scope| {
            for mut client in &clients {
                let sent = &sent;
                scope.spawn(move || client.write_all(sent).and_then(|()| client.shutdown(Shutdown::Write)).unwrap());
                scope.spawn(move || assert!(read_all(client) == *sent));
            }
        });
    }
}

#[test]
fn data_and_fin_that_arrive_together_give_the_data_then_one_eof() {
    let rig = Rig::new(ignore);
    let (mut client, _) = rig.accept();
    rig.while_blocked(|| client.write_all(b"last words").and_then(|()| client.shutdown(Shutdown::Write)).unwrap());
    assert_eq!(rig.read(10), b"last words");
    expect!(rig, Event::Eof(_));
    rig.assert_quiet();
    rig.assert_sleeps();
}

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine 8 sends a FIN for an abortive close, so the test cannot make a reset")]
fn a_reset_is_an_error_not_eof_and_the_peer_is_still_known() {
    let (sender, peers) = mpsc::channel();
    let rig = Rig::new(move |cx, event| {
        if let Event::Close(stream, _) = event {
            sender.send(cx.peer_addr(*stream)?)?;
        }
        Ok(())
    });
    let (client, stream) = rig.accept();
    let address = client.local_addr().unwrap();
    reset(client);
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(io::ErrorKind::ConnectionReset)));
    assert_eq!(peers.recv().unwrap(), address);
}

#[test]
fn input_that_can_still_be_read_comes_before_a_write_error() {
    let rig = Rig::new(ignore);
    let (mut client, stream) = rig.accept();
    rig.order(move |cx| {
        cx.pause(stream);
        cx.write(stream, pattern(8 * MIB));
    });
    client.write_all(b"why I left").unwrap();
    reset(client);
    while rig.order(move |cx| cx.queued(stream)) > 0 {}
    rig.order(move |cx| cx.resume(stream));
    assert_eq!(rig.read(10), b"why I left");
    let closed = rig.closed(stream);
    assert!(closed.error().unwrap().to_string().starts_with("cannot write") && closed.discarded > 0, "{closed}");
}

#[test]
fn small_writes_behind_a_stalled_large_one_arrive_in_order() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let expected = rig.order(move |cx| {
        let mut pieces = vec![pattern(4 * MIB)];
        // Every other one is large enough to be kept whole, so that the queue has more chunks than IOV_MAX.
        pieces.extend((0..5000).map(|n| format!("{n},").repeat(if n % 2 == 0 { 1 } else { 3300 }).into_bytes()));
        pieces.iter().for_each(|piece| cx.write_owned(stream, piece.clone()));
        cx.close(stream);
        pieces.concat()
    });
    assert!(read_all(client) == expected);
}

#[test]
fn a_large_shared_buffer_is_kept_until_sent_and_then_let_go() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let shared: Arc<[u8]> = pattern(8 * MIB).into();
    let copy = shared.clone();
    rig.order(move |cx| cx.write_owned(stream, copy));
    assert_eq!(Arc::strong_count(&shared), 2);
    assert!(read_exactly(client, shared.len()) == *shared);
    rig.pending();
    assert_eq!(Arc::strong_count(&shared), 1);
}

#[test]
fn on_write_paces_a_producer_whatever_the_size_of_its_writes() {
    let mut sizes = [0, 1, 100 * KIB, 0, 3 * MIB, 7].into_iter();
    let rig = Rig::new(move |cx, event| {
        if let Event::Accept(stream, _) | Event::Write(stream) = *event {
            assert_eq!(cx.queued(stream), 0);
            match sizes.next() {
                Some(size) => cx.write(stream, vec![b'x'; size]),
                None => cx.close(stream),
            }
        }
        Ok(())
    });
    assert_eq!(read_all(rig.accept().0).len(), 8 + 100 * KIB + 3 * MIB);
}

#[test]
fn a_paused_stream_whose_peer_hangs_up_uses_no_cpu_and_loses_nothing() {
    let rig = Rig::new(ignore);
    let (mut client, stream) = rig.accept();
    // With both directions shut, the poller reports a hang-up whether or not it is asked to.
    rig.order(move |cx| (cx.pause(stream), cx.shutdown_write(stream)));
    assert_eq!(read_all(&client), b"");
    client.write_all(b"bye").unwrap();
    drop(client);
    rig.assert_quiet();
    rig.assert_sleeps();
    rig.order(move |cx| cx.resume(stream));
    assert_eq!(rig.read(3), b"bye");
    expect!(rig, Event::Eof(_));
    assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
}

#[test]
#[cfg(target_os = "linux")] // Only there can the peer be made to forget its connection soon.
fn a_paused_stream_loses_nothing_when_a_keepalive_probe_finds_its_finished_peer_gone() {
    use std::os::fd::AsRawFd;
    let rig = Rig::new(|cx, event| {
        if let Event::Eof(stream) = *event {
            cx.close_after_tasks(stream);
        }
        Ok(())
    });
    let (mut client, stream) = rig.accept_with(StreamOptions::new().keepalive(1000 * MS).flush_timeout(MS));
    rig.order(move |cx| cx.pause(stream));
    client.write_all(b"all of it").unwrap();
    let seconds: libc::c_int = 1;
    let value = (&raw const seconds).cast();
    // SAFETY: the value is an integer, as the option wants.
    #[allow(unsafe_code)]
    let status = unsafe { libc::setsockopt(client.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_LINGER2, value, 4) };
    assert_eq!(status, 0);
    let ports = [client.peer_addr(), client.local_addr()].map(|address| format!(":{:04X} ", address.unwrap().port()));
    drop(client);
    let is_ours = |line: &str| ports.iter().all(|port| line.contains(port));
    wait_until(|| !std::fs::read_to_string("/proc/self/net/tcp").unwrap().lines().any(is_ours));
    rig.assert_sleeps();
    rig.order(move |cx| cx.resume(stream));
    assert_eq!(rig.read(9), b"all of it");
    expect!(rig, Event::Eof(_));
    assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
}

#[test]
fn urgent_data_is_just_data() {
    let rig = Rig::new(ignore);
    let (mut client, _) = rig.accept();
    client.set_nodelay(true).unwrap();
    rig.while_blocked(|| {
        client.write_all(b"before").unwrap();
        socket2::SockRef::from(&client).send_out_of_band(b"!").unwrap();
        client.write_all(b"after").unwrap();
    });
    assert_eq!(rig.read(12), b"before!after");
    rig.assert_sleeps();
}

#[test]
fn a_new_stream_sees_nothing_of_one_that_ended_with_events_pending() {
    let (server, address) = listener();
    let mut streams = Vec::new();
    let rig = Rig::new(move |cx, event| {
        match *event {
            Event::Accept(stream, _) => streams.push(stream),
            Event::Read(stream, _) if streams.contains(&stream) => {
                streams.iter().for_each(|&old| cx.abort(old));
                cx.connect(address);
            }
            _ => {}
        }
        Ok(())
    });
    let mut old = [rig.accept(), rig.accept()];
    rig.while_blocked(|| old.iter_mut().for_each(|(client, _)| client.write_all(b"old").unwrap()));
    assert_eq!(rig.read(3), b"old");
    let mut names = [rig.next(), rig.next(), rig.next()].map(|event| event.name());
    names.sort();
    assert_eq!(names, ["close", "close", "connect"]);

    // This one takes a slot that an old stream had.
    let (mut client, new) = rig.accept();
    for (_, stale) in old {
        rig.order(move |cx| {
            cx.write(stale, "stale");
            cx.pause(stale);
            cx.abort(stale);
            assert_eq!(cx.peer_addr(stale).unwrap_err().kind(), ErrorKind::Gone);
        });
    }
    rig.assert_quiet();
    client.shutdown(Shutdown::Write).unwrap();
    expect!(rig, Event::Eof(stream) if stream == new);
    rig.order(move |cx| cx.close(new));
    assert_eq!(read_all(&mut client), b"");
    drop(server);
}

#[test]
fn an_id_from_another_loop_does_nothing() {
    let (one, other) = (Rig::new(echo), Rig::new(echo));
    let ((_client, foreign), (client, _)) = (one.accept(), other.accept());
    other.order(move |cx| (cx.write(foreign, "stray"), cx.abort(foreign)));
    assert_echoes(&client);
}

#[test]
fn state_is_typed_lasts_through_on_close_and_is_then_dropped() {
    let tracker = Arc::new(());
    let state = tracker.clone();
    let rig = Rig::new(|cx, event| {
        if let Event::Close(stream, _) = *event {
            assert!(cx.state::<Arc<()>>(stream).is_some());
        }
        Ok(())
    });
    let (client, stream) = rig.accept();
    rig.order(move |cx| {
        cx.set_state(stream, Rc::new("not Send"));
        cx.with_state(stream, |text: &mut Rc<&str>, cx| cx.write(stream, **text)).unwrap();
        assert!(cx.with_state(stream, |_: &mut u8, _| ()).is_none() && cx.state::<Rc<&str>>(stream).is_some());
        cx.set_state(stream, state);
        (1..=2u8).for_each(|number| cx.set_state(stream, number));
        cx.with_state(stream, |_: &mut Rc<&str>, cx| cx.set_state(stream, Rc::new("newer")));
        assert_eq!((cx.state(stream), cx.state(stream)), (Some(&2u8), Some(&Rc::new("newer"))));
        cx.close(stream);
    });
    assert_eq!(read_all(&client), b"not Send");
    rig.closed(stream);
    rig.pending();
    assert_eq!(Arc::strong_count(&tracker), 1);
}

#[test]
fn a_stream_from_std_is_adopted_and_released_with_its_unread_input() {
    let rig = Rig::new(|cx, event| {
        match *event {
            Event::Adopt(stream) => cx.set_framing(stream, framing::Lines::new(9)),
            Event::Read(stream, _) => {
                cx.write(stream, "flushed ");
                cx.configure(stream, |options| options.nodelay(true).keepalive(60_000 * MS).send_buffer(40_000))?;
                cx.release(stream)?;
            }
            _ => {}
        }
        Ok(())
    });
    let (server, address) = listener();
    let mut client = connect(address);
    client.write_all(b"line\nrest").unwrap();
    let stream = rig.order(move |cx| cx.adopt(server.accept().unwrap().0)).unwrap();
    expect!(rig, Event::Adopt(id) if id == stream);
    assert_eq!(rig.read(4), b"line");
    let CloseReason::Released { mut socket, unread, .. } = rig.closed(stream).reason else { panic!("not released") };
    assert_eq!(unread, b"rest");
    let options = socket2::SockRef::from(&socket);
    assert!(options.tcp_nodelay().unwrap() && options.keepalive().unwrap());
    // Linux doubles it.
    assert!([40_000, 80_000].contains(&options.send_buffer_size().unwrap()));

    socket.write_all(b"by std").unwrap();
    assert_eq!(read_exactly(&client, 14), b"flushed by std");
    client.write_all(b"more").unwrap();
    assert_eq!(read_exactly(&socket, 4), b"more");
    rig.assert_quiet();
}

#[test]
fn a_stream_is_handed_over_with_its_unread_frames() {
    let rig = Rig::new(|cx, event| {
        match *event {
            Event::Accept(stream, _) => cx.set_framing(stream, framing::Lines::new(9)),
            Event::Read(stream, _) => {
                let heir = cx.spawn(Probe::new(|cx, event| match *event {
                    Event::Adopt(stream) => Ok(cx.write(stream, "adopted ")),
                    _ => echo(cx, event),
                }));
                cx.hand_over(stream, heir.id())?;
            }
            _ => {}
        }
        Ok(())
    });
    let (mut client, _) = rig.accept();
    client.write_all(b"first\nsecond\nthird").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(read_all(client), b"adopted secondthird");
    assert_eq!(rig.read(5), b"first");
    rig.assert_quiet();
}

#[test]
fn a_flooding_stream_takes_only_its_share_of_a_turn() {
    let rig = Rig::with(EventLoop::builder().read_share(100), ignore);
    let ((mut flood, flooder), (mut quiet, _)) = (rig.accept(), rig.accept());
    rig.while_blocked(|| (flood.write_all(&[0; 20_000]).unwrap(), quiet.write_all(b"x").unwrap()));
    let mut ahead = 0;
    while let (true, len) = expect!(rig, Event::Read(stream, data) => (stream == flooder, data.len())) {
        ahead += len;
    }
    assert!(ahead <= 200, "{ahead} bytes came first");
}

#[cfg(unix)] // Windows has no SIGPIPE.
#[test]
fn with_sigpipe_at_its_default_writing_to_a_dead_peer_kills_nothing() {
    let status = in_own_process(|| {
        set_signal_action(libc::SIGPIPE, libc::SIG_DFL);
        // A small write, and then one of several slices.
        for owned in [0, 20 * KIB] {
            let rig = Rig::new(move |cx, event| {
                if let Event::Eof(stream) | Event::Write(stream) = *event {
                    cx.write(stream, "anyone there?");
                    cx.write_owned(stream, vec![0; owned]);
                }
                Ok(())
            });
            let (_, stream) = rig.accept();
            expect!(rig, Event::Eof(_));
            assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(io::ErrorKind::BrokenPipe)));
        }
    });
    assert!(status.success(), "{status}");
}

/// Once it is told to, it panics or gets shorter.
struct Fickle(Vec<u8>, std::sync::Arc<std::sync::OnceLock<bool>>);

impl AsRef<[u8]> for Fickle {
    fn as_ref(&self) -> &[u8] {
        match self.1.get() {
            None => &self.0,
            Some(true) => panic!("on purpose"),
            Some(false) => &[],
        }
    }
}

#[test]
fn an_owned_buffer_that_fails_in_a_flush_costs_its_stream_and_its_writer() {
    for panics in [true, false] {
        let rig = Rig::new(echo);
        let [(client, stream), (neighbour, _)] = [(); 2].map(|()| rig.accept());
        let change = std::sync::Arc::default();
        let mut buffer = Some(Fickle(pattern(8 * MIB), std::sync::Arc::clone(&change)));
        rig.order(move |cx| {
            cx.spawn(Probe::new(move |cx, _| {
                Ok(buffer.take().into_iter().for_each(|buffer| cx.write_owned(stream, buffer)))
            }));
        });
        rig.assert_quiet();
        change.set(panics).unwrap();
        assert_reset(&client);
        for _ in 0..2 {
            match rig.next() {
                Event::Close(id, closed) => assert_eq!((id, error_kind(&closed)), (stream, Some(ErrorKind::Panic))),
                Event::ChildStop(_, Err(error)) => assert!(error.to_string().contains("Probe::write_owned panicked")),
                other => panic!("{other:?}"),
            }
        }
        assert_echoes(&neighbour);
    }
}

#[test]
fn a_stream_s_state_can_be_taken_back_in_on_close_and_its_error_cloned() {
    let (report, taken) = mpsc::channel();
    let rig = Rig::new(move |cx, event| {
        if let Event::Close(stream, closed) = event {
            let states = [cx.take_state::<String>(*stream), cx.take_state(*stream)];
            report.send((states, closed.error().cloned()))?;
        }
        Ok(())
    });
    let (_client, stream) = rig.accept();
    rig.order(move |cx| {
        cx.set_state(stream, String::from("ann"));
        cx.close_with_error(stream, Error::new(ErrorKind::Custom, "no luck").caused_by(io::Error::other("a cause")));
    });
    let closed = rig.closed(stream);
    let (states, copy) = taken.recv().unwrap();
    assert_eq!(states, [Some("ann".into()), None]);
    let copy = copy.unwrap();
    assert_eq!(copy.to_string(), closed.to_string());
    assert!(copy.downcast_ref::<io::Error>().is_some());
}
