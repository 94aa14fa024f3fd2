//! Pipes, and other things that are read or written as streams.

use crate::prelude::*;

#[test]
fn a_pipe_is_read_to_its_eof_and_then_closes_itself() {
    let (rig, (reader, mut writer)) = (Rig::new(ignore), io::pipe().unwrap());
    let stream = rig.order(|cx| cx.open_pipe(reader)).unwrap();
    rig.assert_sleeps();
    thread::spawn(move || writer.write_all(&pattern(MIB)).unwrap());
    assert!(rig.read(MIB) == pattern(MIB));
    expect!(rig, Event::Eof(_));
    assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
}

#[test]
fn a_slow_pipe_pauses_what_feeds_it_and_gets_every_byte_before_its_eof() {
    for is_threaded in [false, true] {
        let (reader, writer) = io::pipe().unwrap();
        let (mut writer, mut sink) = (Some(writer), None);
        let rig = Rig::new(move |cx, event| {
            let open = |pipe: io::PipeWriter| {
                cx.open_pipe(if is_threaded { Pipe::writer(pipe) } else { pipe.into() }).unwrap()
            };
            let sink = *sink.get_or_insert_with(|| writer.take().map(open).unwrap());
            match event {
                Event::Read(_, data) => cx.write(sink, data),
                Event::Eof(_) => cx.shutdown_write(sink),
                _ => {}
            }
            Ok(assert!(cx.queued(sink) <= 128 * KIB))
        });
        rig.order(|cx| cx.open_pipe(Pipe::reader(io::Cursor::new(pattern(8 * MIB))))).unwrap();
        rig.assert_sleeps();
        assert!(read_all(reader) == pattern(8 * MIB));
    }
}

#[test]
fn writing_to_a_pipe_that_nobody_reads_ends_the_stream_and_nothing_else() {
    let status = in_own_process(|| {
        #[cfg(unix)]
        set_signal_action(libc::SIGPIPE, libc::SIG_DFL);
        let (rig, (_, writer)) = (Rig::new(ignore), io::pipe().unwrap());
        let stream = rig.order(|cx| cx.open_pipe(writer).inspect(|&stream| cx.write(stream, "hello"))).unwrap();
        let closed = rig.closed(stream);
        assert_eq!((error_kind(&closed), closed.discarded), (Some(ErrorKind::Io(io::ErrorKind::BrokenPipe)), 5));
    });
    assert!(status.success(), "{status}");
}

#[cfg(target_os = "linux")] // Windows has no SIGPIPE, and on macOS the way around it would change a shared flag.
#[test]
fn a_closed_stderr_kills_no_host_that_keeps_sigpipe() {
    let status = in_own_process(|| {
        set_signal_action(libc::SIGPIPE, libc::SIG_DFL);
        rustix::stdio::dup2_stderr(io::pipe().unwrap().1).unwrap();
        let rig = Rig::new(ignore);
        let stream = rig.order(|cx| cx.open_pipe(Pipe::stderr()).inspect(|&stream| cx.write(stream, "hello"))).unwrap();
        assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(io::ErrorKind::BrokenPipe)));
    });
    assert!(status.success(), "{status}");
}

struct Faulty(fn() -> io::Result<usize>);

impl Read for Faulty {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0()
    }
}

#[test]
fn a_readers_error_or_panic_is_the_streams() {
    let rig = Rig::new(ignore);
    let failure = |read| rig.closed(rig.order(move |cx| cx.open_pipe(Pipe::reader(Faulty(read)))).unwrap()).to_string();
    assert_eq!(failure(|| Err(io::Error::other("no disk"))), "cannot read: no disk");
    assert!(failure(|| panic!("no disk")).ends_with("panicked: no disk"));
    assert!(failure(|| Err(io::ErrorKind::WouldBlock.into())).contains("would block"));
}

#[test]
fn a_reader_that_is_stuck_delays_no_end() {
    let (rig, (reader, _writer)) = (Rig::new(echo), io::pipe().unwrap());
    rig.order(|cx| cx.open_pipe(Pipe::reader(reader))).unwrap();
    rig.assert_quiet();
    rig.order(|cx| cx.shutdown());
    assert_eq!(rig.join().1, ["shutdown", "close", "stop"]);
}

#[test]
fn a_pipe_waits_for_its_jobs_past_the_flush_timeout() {
    let (release, held) = mpsc::channel::<()>();
    let (mut held, mut release) = (Some(held), Some(release));
    let rig = Rig::new(move |cx, event| {
        match *event {
            Event::Start => _ = cx.open_pipe(Pipe::reader(&b"!"[..]))?,
            Event::Read(..) => {
                let held = held.take().unwrap();
                cx.spawn_job(move || _ = held.recv(), |_| order(|_| ()))?;
            }
            Event::Eof(stream) => {
                cx.configure(stream, |options| options.flush_timeout(10 * MS))?;
                cx.close_after_tasks(stream);
                cx.set_timer(300 * MS);
            }
            Event::Timer(_) => drop(release.take()),
            Event::Close(_, ref closed) => {
                assert!(release.is_none() && closed.error().is_none(), "{closed}");
                cx.stop();
            }
            _ => {}
        }
        Ok(())
    });
    rig.join().0.unwrap();
}

#[test]
fn a_thread_wakes_an_embedded_loops_host() {
    let (mut event_loop, (wake, woken)) = (EventLoop::new().unwrap(), mpsc::channel());
    event_loop.wake_with(move || _ = wake.send(())).unwrap();
    event_loop.spawn(Probe::new(|cx, event| match event {
        Event::Start => Ok(_ = cx.open_pipe(Pipe::reader(io::repeat(0).take(MIB as u64)))?),
        Event::Eof(_) => Ok(cx.stop()),
        _ => Ok(()),
    }));
    while event_loop.pump(MS).unwrap() != Status::Finished {
        woken.recv_timeout(PATIENCE).unwrap();
    }
}

#[cfg(unix)] // Windows has no descriptors.
#[test]
fn a_descriptor_works_both_ways_and_gets_its_flags_back() {
    let (rig, (ours, mut theirs)) = (Rig::new(echo), std::os::unix::net::UnixStream::pair().unwrap());
    let (twin, file) = (ours.try_clone().unwrap(), tempfile::tempfile().unwrap());
    let stream = rig.order(|cx| cx.open_pipe(Pipe::descriptor(ours))).unwrap();
    theirs.write_all(b"ping").unwrap();
    assert_eq!((rig.read(4), read_exactly(&theirs, 4)), (b"ping".into(), b"ping".into()));
    rig.order(move |cx| cx.close(stream));
    rig.closed(stream);
    assert!(!rustix::fs::fcntl_getfl(twin).unwrap().contains(rustix::fs::OFlags::NONBLOCK));
    assert!(rig.order(|cx| cx.open_pipe(Pipe::descriptor(file))).unwrap_err().to_string().contains("Pipe::reader"));
}

#[cfg(unix)] // Windows has no descriptors.
#[test]
fn clones_of_a_descriptor_stay_non_blocking_until_the_last_of_their_streams_ends() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let (rig, (ours, _theirs)) = (Rig::new(ignore), std::os::unix::net::UnixStream::pair().unwrap());
        let clones = [(); 3].map(|()| ours.try_clone().unwrap());
        let (stranger, _its_peer) = std::os::unix::net::UnixStream::pair().unwrap();
        stranger.set_nonblocking(true).unwrap();
        rig.order(|cx| cx.open_pipe(Pipe::descriptor(stranger))).unwrap();
        let streams = rig.order(|cx| clones.map(|clone| cx.open_pipe(Pipe::descriptor(clone)).unwrap()));
        let is_non_blocking = order.map(|index| {
            rig.order(move |cx| cx.close(streams[index]));
            rig.closed(streams[index]);
            rustix::fs::fcntl_getfl(&ours).unwrap().contains(rustix::fs::OFlags::NONBLOCK)
        });
        assert_eq!(is_non_blocking, [true, true, false]);
    }
}

#[cfg(unix)] // Windows has no ptys.
#[test]
fn a_serial_port_whose_reads_never_wait_ends_only_when_it_hangs_up() {
    use rustix::termios::{OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};
    let rig = Rig::new(ignore);
    let (mut device, port) = open_pty();
    let mut settings = tcgetattr(&port).unwrap();
    settings.make_raw();
    settings.special_codes[SpecialCodeIndex::VMIN] = 0;
    tcsetattr(&port, OptionalActions::Now, &settings).unwrap();
    rig.order(|cx| cx.open_pipe(Pipe::descriptor(port))).unwrap();
    for word in [b"one", b"two"] {
        device.write_all(word).unwrap();
        assert_eq!(rig.read(3), word);
        rig.assert_quiet();
    }
    drop(device);
    expect!(rig, Event::Eof(_));
}

#[cfg(unix)] // Windows has no ptys.
#[test]
fn a_pty_whose_other_side_has_closed_with_output_queued_is_a_broken_pipe() {
    let (rig, (master, slave)) = (Rig::new(ignore), open_pty());
    let write =
        |cx: &mut Cx| cx.open_pipe(Pipe::descriptor(master)).inspect(|&id| cx.write(id, "line\n".repeat(40_000)));
    let terminal = rig.order(write).unwrap();
    read_exactly(slave, 5);
    let closed = std::iter::repeat_with(|| rig.next()).find_map(|event| match event {
        Event::Close(stream, closed) if stream == terminal => Some(closed),
        _ => None,
    });
    assert!(closed.is_some_and(|closed| closed.discarded > 0 && matches!(error_kind(&closed), Some(ErrorKind::Io(_)))));
}

#[cfg(unix)] // Windows has no descriptors.
#[test]
#[cfg_attr(target_vendor = "apple", ignore = "on macOS a FIFO with no writer reads as ended")]
fn a_fifo_waits_for_its_first_writer() {
    use std::os::unix::fs::OpenOptionsExt;
    let (rig, folder) = (Rig::new(ignore), tempfile::tempdir().unwrap());
    let path = folder.path().join("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    let fifo = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path).unwrap();
    // It takes the place of a stream whose thread has answered too late.
    let (source, mut input) = io::pipe().unwrap();
    let earlier = rig.order(|cx| cx.open_pipe(Pipe::reader(source))).unwrap();
    rig.assert_quiet();
    rig.order(move |cx| {
        input.write_all(b"late").unwrap();
        // Nothing shows the answer. If it is later still, the test is only weaker.
        thread::sleep(20 * MS);
        cx.abort(earlier);
    });
    rig.closed(earlier);
    rig.order(|cx| cx.open_pipe(Pipe::descriptor(fifo))).unwrap();
    rig.assert_quiet();
    std::fs::write(path, "late").unwrap();
    assert_eq!(rig.read(4), b"late");
    expect!(rig, Event::Eof(_));
}

/// Says when its destructor has begun, and then waits to be let go.
struct Encoder(mpsc::Sender<()>, mpsc::Receiver<()>);

impl Write for Encoder {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        let _ = (self.0.send(()), self.1.recv());
    }
}

#[test]
fn a_close_waits_for_the_writers_destructor_until_the_flush_timeout() {
    for (data, timeout) in [("data", PATIENCE), ("", PATIENCE), ("", 50 * MS)] {
        let (rig, (begun, has_begun), (let_go, held)) = (Rig::new(ignore), mpsc::channel(), mpsc::channel());
        let stream = rig.order(move |cx| {
            let stream = cx.open_pipe(Pipe::writer(Encoder(begun, held))).unwrap();
            cx.configure(stream, |options| options.flush_timeout(timeout)).unwrap();
            (!data.is_empty()).then(|| cx.write(stream, data));
            cx.close(stream);
            stream
        });
        has_begun.recv_timeout(PATIENCE).unwrap();
        if timeout == PATIENCE {
            rig.assert_quiet();
            drop(let_go);
        }
        assert_eq!(error_kind(&rig.closed(stream)), (timeout < PATIENCE).then_some(ErrorKind::FlushTimeout));
    }
}

#[test]
fn an_async_close_waits_for_the_writers_destructor_too() {
    let (rig, (begun, has_begun), (let_go, held)) = (Rig::new(ignore), mpsc::channel(), mpsc::channel());
    let (report, closed) = mpsc::channel();
    rig.order(move |cx| {
        let mut stream = cx.open_pipe(Pipe::writer(Encoder(begun, held))).and_then(|id| cx.async_stream(id)).unwrap();
        cx.spawn_future(async move {
            report.send(futures_util::AsyncWriteExt::close(&mut stream).await).unwrap();
            order(|_| {})
        });
    });
    has_begun.recv_timeout(PATIENCE).unwrap();
    rig.assert_quiet();
    assert!(closed.try_recv().is_err());
    drop(let_go);
    closed.recv_timeout(PATIENCE).unwrap().unwrap();
}

#[test]
fn a_flush_that_is_interrupted_repeats_no_bytes() {
    struct Restless(io::PipeWriter, bool);
    impl Write for Restless {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            self.0.write(data)
        }
        fn flush(&mut self) -> io::Result<()> {
            if std::mem::take(&mut self.1) { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
        }
    }
    let (rig, (reader, writer)) = (Rig::new(ignore), io::pipe().unwrap());
    let stream = rig.order(|cx| cx.open_pipe(Pipe::writer(Restless(writer, true)))).unwrap();
    rig.order(move |cx| (cx.write(stream, "hello"), cx.close(stream)));
    assert_eq!(read_all(reader), b"hello");
}

#[test]
fn a_slow_writer_is_not_taken_for_a_stuck_one() {
    /// It takes a turn for each 4 KiB.
    struct Slow(mpsc::Receiver<()>);
    impl Write for Slow {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            self.0.recv().map_err(io::Error::other).map(|()| data.len().min(4 * KIB))
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let (rig, (give_turn, turns)) = (Rig::new(ignore), mpsc::sync_channel(0));
    let stream = rig.order(|cx| cx.open_pipe(Pipe::writer(Slow(turns)))).unwrap();
    rig.order(move |cx| cx.write(stream, pattern(64 * KIB)));
    // Timeouts take a change of this for progress.
    for left in (0..16).rev() {
        give_turn.send(()).unwrap();
        wait_until(|| rig.order(move |cx| cx.in_transit(stream)) == left * 4 * KIB);
    }
    rig.order(move |cx| cx.close(stream));
    assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
}

#[test]
fn run_fails_if_the_grace_time_cuts_off_a_writers_last_bytes() {
    let rig = Rig::with(EventLoop::builder().grace(50 * MS), ignore);
    let ((begun, _has_begun), (_let_go, held)) = (mpsc::channel(), mpsc::channel());
    rig.order(move |cx| (cx.open_pipe(Pipe::writer(Encoder(begun, held))).unwrap(), cx.shutdown(), cx.stop()));
    assert!(rig.join().0.unwrap_err().to_string().starts_with("output to a `Pipe::writer` was lost"));
}
