//! Bounded queues.

use crate::prelude::*;
use maypole::framing::Lines;

/// Each line that any stream sends becomes `size` bytes for every stream that has a state.
fn broadcaster(size: usize) -> Rig {
    let mut streams = Vec::new();
    Rig::new(move |cx, event| {
        match *event {
            Event::Accept(stream, _) => {
                cx.set_framing(stream, Lines::new(9));
                streams.push(stream);
            }
            Event::Read(..) => {
                for &stream in &streams {
                    if cx.state::<()>(stream).is_some() {
                        cx.write(stream, vec![0; size]);
                    }
                }
            }
            _ => {}
        }
        Ok(())
    })
}

fn member(rig: &Rig, options: StreamOptions) -> (TcpStream, StreamId) {
    let (client, stream) = rig.accept_with(options);
    rig.order(move |cx| cx.set_state(stream, ()));
    (client, stream)
}

#[test]
fn a_source_is_paused_with_its_buffered_frames_until_every_target_drains_or_ends() {
    let rig = broadcaster(8 * MIB);
    let [(drains, _), (_fails, failing), (_closes, closing)] = [(); 3].map(|()| member(&rig, StreamOptions::new()));
    let (mut speaker, _) = rig.accept();
    speaker.write_all(b"1\n2\n").unwrap();
    assert_eq!(rig.read(1), b"1");
    read_exactly(&drains, 8 * MIB);
    rig.assert_quiet();
    rig.order(move |cx| cx.abort(failing));
    rig.closed(failing);
    rig.assert_quiet();
    rig.order(move |cx| cx.close(closing));
    assert_eq!(rig.read(1), b"2");
}

#[test]
fn a_write_error_lifts_the_pauses_that_the_queue_caused() {
    let rig = broadcaster(8 * MIB);
    let ((target, _), (mut speaker, _)) = (member(&rig, StreamOptions::new()), rig.accept());
    speaker.write_all(b"1\n2\n").unwrap();
    assert_eq!(rig.read(1), b"1");
    reset(target);
    while !matches!(rig.next(), Event::Read(_, line) if line == b"2") {}
}

#[test]
fn a_client_that_does_not_read_pauses_itself_and_resume_does_not_undo_that() {
    let rig = broadcaster(8 * MIB);
    let (mut client, stream) = member(&rig, StreamOptions::new());
    client.write_all(b"1\n2\n").unwrap();
    assert_eq!(rig.read(1), b"1");
    rig.order(move |cx| cx.resume(stream));
    rig.assert_quiet();
    rig.assert_sleeps();
    read_exactly(&client, 8 * MIB);
    assert_eq!(rig.read(1), b"2");
}

#[test]
fn a_stalled_target_stops_pausing_others_and_runs_into_its_limit() {
    let rig = broadcaster(4 * MIB);
    let (sleeper, stream) = member(&rig, StreamOptions::new().stall_time(50 * MS).queue_limit(9 * MIB));
    let (mut speaker, _) = rig.accept();
    speaker.write_all(b"1\n2\n3\n4\n").unwrap();
    assert_eq!(rig.read(4), b"1234");
    let closed = rig.closed(stream);
    assert_eq!(error_kind(&closed), Some(ErrorKind::Overflow));
    assert!(closed.to_string().contains("9437184 bytes"), "{closed}");
    assert_reset(&sleeper);
}

#[test]
fn a_stalled_target_that_drains_pauses_others_again() {
    let rig = broadcaster(8 * MIB);
    let (laggard, stream) = member(&rig, StreamOptions::new().stall_time(20 * MS));
    let (mut speaker, _) = rig.accept();
    speaker.write_all(b"1\n2\n").unwrap();
    assert_eq!(rig.read(2), b"12");
    rig.order(move |cx| cx.configure(stream, |options| options.stall_time(Duration::MAX))).unwrap();
    read_exactly(&laggard, 16 * MIB);
    speaker.write_all(b"3\n4\n").unwrap();
    assert_eq!(rig.read(1), b"3");
    rig.assert_quiet();
}

#[test]
fn many_sources_at_once_do_not_overflow_a_target_within_its_stall_time() {
    let rig = broadcaster(MIB);
    let (reader, _) = member(&rig, StreamOptions::new().stall_time(PATIENCE).queue_limit(MIB));
    let mut speakers: Vec<_> = (0..10).map(|_| rig.accept().0).collect();
    speakers.iter_mut().for_each(|speaker| speaker.write_all(b"x\n").unwrap());
    rig.read(10);
    read_exactly(&reader, 10 * MIB);
    rig.assert_quiet();
}

#[test]
fn a_producer_that_cannot_be_paused_overflows_but_one_write_may_be_any_size() {
    let rig = Rig::new(ignore);
    let (_client, stream) = rig.accept_with(StreamOptions::new().queue_limit(KIB));
    rig.order(move |cx| cx.write(stream, pattern(8 * MIB)));
    rig.assert_quiet();
    rig.order(move |cx| cx.write(stream, "one more"));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Overflow));
}

#[test]
fn two_peers_that_answer_every_read_with_a_lot_in_flight_do_not_deadlock() {
    let (server, client) = (Rig::new(echo), Rig::new(echo));
    let options = StreamOptions::new().send_buffer(64 * KIB).receive_buffer(64 * KIB);
    let address = server.listen_with(ListenOptions::new().stream(options.clone()));
    client.order(move |cx| {
        let stream = cx.connect_with(address, &ConnectOptions::new().stream(options));
        cx.write(stream, pattern(8 * MIB));
    });
    expect!(client, Event::Connect(_));
    assert!(client.read(16 * MIB)[..16 * MIB] == pattern(8 * MIB).repeat(2));
}

#[test]
fn a_stream_that_feeds_a_crowded_mailbox_on_another_loop_is_paused_and_loses_nothing() {
    let consumer = Rig::new(ignore);
    let mailbox = consumer.order(|cx| {
        let mut probe = Probe::new(ignore);
        probe.mailbox_limit = 10;
        cx.spawn(probe).address()
    });
    let (sender, consumed) = mpsc::channel();
    let producer = Rig::new(move |cx, event| {
        match event {
            Event::Accept(stream, _) => cx.set_framing(*stream, Lines::new(9)),
            Event::Read(_, line) => {
                let (sender, byte) = (sender.clone(), line[0]);
                mailbox.send(order(move |_| sender.send(byte).unwrap())).map_err(Error::from)?;
            }
            _ => {}
        }
        Ok(())
    });
    let (mut client, _) = producer.accept();
    consumer.while_blocked(|| {
        client.write_all(&(b'a'..=b'z').flat_map(|letter| [letter, b'\n']).collect::<Vec<_>>()).unwrap();
        assert_eq!(producer.read(6), b"abcdef", "one past the high mark, which is half the limit");
        producer.assert_quiet();
    });
    assert!((b'a'..=b'z').all(|letter| consumed.recv_timeout(PATIENCE) == Ok(letter)));
}
