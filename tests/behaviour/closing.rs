//! The ways a stream ends.

use crate::prelude::*;

#[test]
fn a_slow_reader_gets_all_of_32_mib_written_just_before_a_close() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    rig.order(move |cx| (cx.write(stream, pattern(32 * MIB)), cx.close(stream), cx.write(stream, "too late")));
    rig.assert_quiet();
    assert!(read_all(client) == pattern(32 * MIB));
    assert!(matches!(rig.closed(stream), Closed { reason: CloseReason::Finished, discarded: 0, .. }));
}

#[test]
fn closing_with_input_unread_still_delivers_the_last_reply() {
    let rig = Rig::new(|cx, event| {
        if let Event::Read(stream, _) = *event {
            cx.write(stream, "no, thank you");
            cx.close(stream);
        }
        Ok(())
    });
    let (mut client, stream) = rig.accept_with(StreamOptions::new().linger(PATIENCE));
    client.write_all(&pattern(16 * MIB)).unwrap();
    assert_eq!(read_all(client), b"no, thank you");
    expect!(rig, Event::Read(..));
    assert!(rig.closed(stream).error().is_none());
}

#[test]
fn lingering_ends_at_its_deadline_if_the_peer_never_closes() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept_with(StreamOptions::new().linger(20 * MS));
    rig.order(move |cx| (cx.write(stream, "bye"), cx.stop()));
    assert_eq!(rig.join().1, ["close", "stop"]);
    assert_eq!(read_all(client), b"bye");
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))] // Other systems do not say what they still hold.
#[test]
fn lingering_outlasts_its_deadline_while_the_system_holds_output() {
    let rig = Rig::new(ignore);
    let options = StreamOptions::new().linger(Duration::ZERO).send_buffer(MIB);
    let mut client = connect_narrow(rig.listen_with(ListenOptions::new().stream(options)));
    let stream = expect!(rig, Event::Accept(stream, _) => stream);
    rig.order(move |cx| (cx.write(stream, pattern(200 * KIB)), cx.close(stream)));
    rig.closed(stream);
    rig.assert_sleeps();
    client.write_all(b"this would draw a reset from a closed socket").unwrap();
    assert!(read_all(client) == pattern(200 * KIB));
}

#[test]
fn a_flush_that_makes_no_progress_ends_with_a_reset_and_says_what_was_lost() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept_with(StreamOptions::new().flush_timeout(50 * MS));
    rig.order(move |cx| (cx.write(stream, pattern(8 * MIB)), cx.close(stream)));
    let closed = rig.closed(stream);
    assert_eq!(error_kind(&closed), Some(ErrorKind::FlushTimeout));
    assert!((4 * MIB..8 * MIB).contains(&closed.discarded), "{closed}");
    assert_reset(&client);
}

#[test]
fn abort_discards_the_queue_and_resets() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    rig.order(move |cx| (cx.write(stream, "never"), cx.abort(stream), cx.abort(stream), cx.close(stream)));
    assert!(matches!(rig.closed(stream), Closed { reason: CloseReason::Aborted, discarded: 5, .. }));
    assert_reset(&client);
    rig.assert_quiet();
}

#[test]
fn a_half_closed_stream_still_reads_and_closes_itself_at_eof() {
    let rig = Rig::new(ignore);
    let (mut client, stream) = rig.accept();
    rig.order(move |cx| (cx.write(stream, "request"), cx.shutdown_write(stream)));
    assert_eq!(read_all(&client), b"request");
    client.write_all(b"reply").unwrap();
    drop(client);
    assert_eq!(rig.read(5), b"reply");
    expect!(rig, Event::Eof(_));
    assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
}

#[test]
fn a_stream_can_answer_after_eof_and_closes_itself_when_it_half_closes_too() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    client.shutdown(Shutdown::Write).unwrap();
    expect!(rig, Event::Eof(_));
    rig.order(move |cx| (cx.write(stream, "late"), cx.shutdown_write(stream)));
    assert_eq!(read_all(client), b"late");
    assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
}

#[test]
fn an_error_from_a_streams_callback_flushes_and_resets_only_that_stream() {
    let rig = Rig::new(|cx, event| {
        if let Event::Read(stream, data) = event {
            cx.write(*stream, "thinking");
            str::from_utf8(data)?.parse::<u8>()?;
        }
        Ok(())
    });
    let ((mut bad, stream), (mut good, _)) = (rig.accept(), rig.accept());
    bad.write_all(b"x").unwrap();
    // Windows cannot tell when output has arrived, so the reset may overtake it there.
    if cfg!(unix) {
        assert_eq!(read_exactly(&mut bad, 8), b"thinking");
    }
    assert_reset(&bad);
    rig.read(1);
    let closed = rig.closed(stream);
    assert_eq!(closed.to_string(), "maypole_tests::probe::Probe::on_read: invalid digit found in string");
    assert!(closed.error().unwrap().downcast_ref::<std::num::ParseIntError>().is_some());
    good.write_all(b"1").unwrap();
    assert_eq!(read_exactly(good, 8), b"thinking");
}

#[cfg(target_os = "linux")] // Its buffers over loopback take that much.
#[test]
#[ignore = "it waits for the OS's timers; CI runs it"]
fn a_live_peer_that_reads_late_gets_what_a_close_has_left_to_the_os() {
    let rig = Rig::new(ignore);
    let mut client = connect_narrow(rig.listen());
    let stream = expect!(rig, Event::Accept(stream, _) => stream);
    client.shutdown(std::net::Shutdown::Write).unwrap();
    expect!(rig, Event::Eof(_));
    // More than the peer's window, and less than the OS takes.
    rig.order(move |cx| (cx.write(stream, vec![1; 300 * KIB]), cx.close(stream)));
    assert!(rig.closed(stream).error().is_none());
    // With a lower limit on its delays, Linux would give the socket up after 25 s.
    thread::sleep(35_000 * MS);
    assert_eq!(io::copy(&mut client, &mut io::sink()).unwrap(), 300 * KIB as u64);
}
