//! Idle timeouts.

use crate::prelude::*;

fn idle_after(timeout: Duration) -> StreamOptions {
    StreamOptions::new().idle_timeout(timeout)
}

#[test]
fn a_silent_stream_is_closed_but_not_early() {
    let (rig, start) = (Rig::new(ignore), Instant::now());
    let (client, stream) = rig.accept_with(idle_after(100 * MS));
    assert_eq!(rig.closed(stream).to_string(), "idle for 100ms");
    assert!(start.elapsed() >= 100 * MS);
    assert_eq!(read_all(client), b"");
}

#[test]
fn a_timeout_can_be_set_and_lifted_later() {
    let rig = Rig::new(ignore);
    let (_client, stream) = rig.accept();
    let set = move |cx: &mut Cx, timeout| cx.configure(stream, |options| options.idle_timeout(timeout)).unwrap();
    rig.order(move |cx| (set(cx, MS), set(cx, Duration::MAX)));
    rig.assert_sleeps();
    rig.order(move |cx| set(cx, MS));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::IdleTimeout));
}

#[test]
fn a_reader_that_takes_5_s_over_a_steady_download_is_not_idle_under_a_1_s_timeout() {
    let rig = Rig::new(ignore);
    // The system's send buffer holds megabytes, and so hides the progress. Windows cannot be asked what is in it.
    let options = if cfg!(windows) { idle_after(1000 * MS).send_buffer(64 * KIB) } else { idle_after(1000 * MS) };
    let client = connect_narrow(rig.listen_with(ListenOptions::new().stream(options)));
    let stream = expect!(rig, Event::Accept(stream, _) => stream);
    rig.order(move |cx| cx.write(stream, pattern(5 * MIB)));
    for _ in 0..160 {
        read_exactly(&client, 32 * KIB);
        thread::sleep(32 * MS);
    }
    rig.assert_quiet();
}

#[test]
fn input_that_is_waiting_wins_over_the_timeout() {
    // With a batch of one, most of the input has not even been noticed when the timeouts come due.
    let rig = Rig::with(EventLoop::builder().event_batch(1), ignore);
    let (mut clients, streams): (Vec<_>, Vec<_>) = (0..10).map(|_| rig.accept()).unzip();
    rig.order(move |cx| {
        streams.iter().for_each(|&stream| cx.configure(stream, |options| options.idle_timeout(20 * MS)).unwrap());
        clients.iter_mut().for_each(|client| client.write_all(b"x").unwrap());
        thread::sleep(50 * MS);
        cx.set_state(streams[0], clients);
    });
    let mut heard = Vec::new();
    while heard.len() < 10 {
        match rig.next() {
            Event::Read(stream, _) => heard.push(stream),
            Event::Close(stream, _) | Event::Eof(stream) => assert!(heard.contains(&stream), "{stream} timed out"),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_stream_whose_output_is_stuck_is_idle_though_input_waits() {
    let rig = Rig::new(ignore);
    let (mut client, stream) = rig.accept();
    rig.order(move |cx| cx.pause(stream));
    client.write_all(b"waiting").unwrap();
    rig.order(move |cx| cx.configure(stream, |options| options.idle_timeout(50 * MS))).unwrap();
    rig.assert_sleeps();
    rig.order(move |cx| cx.write(stream, pattern(8 * MIB)));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::IdleTimeout));
}

#[test]
fn a_pipe_that_the_loop_has_paused_is_not_idle_while_its_input_waits() {
    let (pipe, mut writer) = io::pipe().unwrap();
    let rig = Rig::new(|cx, event| match event {
        Event::Read(pipe, data) => Ok(cx.write(*cx.state(*pipe).unwrap(), data)),
        _ => Ok(()),
    });
    let (client, stream) = rig.accept();
    let pipe = rig.order(move |cx| cx.open_pipe(pipe).inspect(|&pipe| cx.set_state(pipe, stream))).unwrap();
    thread::spawn(move || writer.write_all(&pattern(32 * MIB)));
    wait_until(|| rig.order(move |cx| cx.has_backpressure(pipe)));
    let set_timeout = |time| rig.order(move |cx| cx.configure(pipe, |options| options.idle_timeout(time))).unwrap();
    set_timeout(300 * MS);
    rig.task(|cx, done| cx.send_after(700 * MS, done(())));
    set_timeout(Duration::MAX);
    assert!(read_exactly(client, 32 * MIB) == pattern(32 * MIB));
}

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine cannot make a reset")]
fn a_socket_that_is_paused_as_it_is_adopted_still_notices_a_reset() {
    let (rig, (server, address)) = (Rig::new(ignore), listener());
    let client = connect(address);
    let socket = server.accept().unwrap().0;
    let stream = rig.order(|cx| cx.adopt(socket).inspect(|&stream| cx.pause(stream))).unwrap();
    expect!(rig, Event::Adopt(_));
    reset(client);
    assert!(rig.closed(stream).error().is_some());
}

#[test]
fn the_longest_duration_is_fine_in_every_setting() {
    let forever = Duration::MAX;
    let options = idle_after(forever).stall_time(forever).flush_timeout(forever).linger(forever).keepalive(forever);
    let rig = Rig::with(EventLoop::builder().grace(forever), ignore);
    let (_server, address) = listener();
    let (client, stream) = rig.accept_with(options.clone());
    rig.order(move |cx| {
        cx.connect_with(vec![address; 2], &ConnectOptions::new().timeout(forever).stream(options));
        cx.set_timer(forever);
        cx.set_timer(Duration::from_secs(u64::from(u32::MAX)));
        cx.write(stream, pattern(8 * MIB));
        cx.close(stream);
        cx.shutdown();
    });
    rig.assert_sleeps();
    assert_eq!(read_all(&client).len(), 8 * MIB);
    rig.assert_sleeps();
}

#[cfg(target_os = "linux")] // Others ignore the option.
#[test]
fn output_that_is_never_taken_meets_the_delivery_timeout() {
    let rig = Rig::new(ignore);
    let (_client, stream) = rig.accept_with(StreamOptions::new().delivery_timeout(100 * MS));
    rig.order(move |cx| cx.write(stream, pattern(4 * MIB)));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(io::ErrorKind::TimedOut)));
}

#[cfg(target_os = "linux")] // Others ignore the option.
#[test]
fn options_without_a_delivery_timeout_lift_it() {
    let rig = Rig::new(ignore);
    let (client, lifted) = rig.accept_with(StreamOptions::new().delivery_timeout(50 * MS));
    let (_other, kept) = rig.accept_with(StreamOptions::new().delivery_timeout(1000 * MS));
    rig.order(move |cx| {
        cx.configure(lifted, |_| StreamOptions::new()).unwrap();
        cx.write_to_each([lifted, kept], pattern(8 * MIB));
    });
    assert!(rig.closed(kept).error().is_some());
    assert_eq!(read_exactly(&client, 8 * MIB).len(), 8 * MIB);
}
