//! Files, and sending what a reader gives.

use crate::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[test]
fn a_file_is_written_and_read_within_its_limit() {
    let (rig, folder) = (Rig::new(ignore), tempfile::tempdir().unwrap());
    let write = |path| rig.task(|cx, done| cx.write_file(path, "hello", done).unwrap());
    let read = |path, limit| rig.task(move |cx, done| cx.read_file(path, limit, done).unwrap());
    let (path, astray) = (folder.path().join("file"), folder.path().join("no").join("file"));
    write(path.clone()).unwrap();
    assert_eq!([5, usize::MAX].map(|limit| read(path.clone(), limit).unwrap()), [b"hello"; 2]);
    assert_eq!(read(path.clone(), 4).unwrap_err().to_string(), format!("{path:?} is too large: the limit is 4 bytes"));
    assert!(write(astray.clone()).unwrap_err().to_string().starts_with(&format!("cannot write {astray:?}: ")));
    assert_eq!(read(astray, 5).unwrap_err().kind(), ErrorKind::Io(io::ErrorKind::NotFound));
}

#[test]
fn a_path_keeps_its_order_if_it_is_spelled_with_a_parent_step() {
    let (rig, folder) = (Rig::new(ignore), tempfile::tempdir().unwrap());
    std::fs::create_dir(folder.path().join("d")).unwrap();
    for round in 0..20 {
        let [plain, roundabout] = ["state", "d/../state"].map(|name| folder.path().join(name));
        let read = rig.task(move |cx, done| {
            cx.write_file(plain, [round], |written| order(|_| written.unwrap())).unwrap();
            cx.read_file(roundabout, 1, done).unwrap()
        });
        assert_eq!(read.unwrap(), [round]);
    }
}

#[test]
fn readers_keep_their_places_among_the_writes_even_when_the_handler_stops() {
    let rig = Rig::with(EventLoop::builder().job_limit(0).job_threads(1), ignore);
    let clients = [rig.accept(), rig.accept()].map(|(client, stream)| {
        rig.order(move |cx| {
            cx.write(stream, "head");
            cx.write_from(stream, io::Cursor::new(pattern(MIB)));
            cx.write(stream, "middle");
            cx.write_from(stream, io::empty());
            cx.write_from(stream, &b"short"[..]);
            cx.write_owned(stream, pattern(100 * KIB));
        });
        client
    });
    rig.order(|cx| cx.stop());
    let expected = [b"head", &pattern(MIB)[..], b"middle", b"short", &pattern(100 * KIB)].concat();
    clients.into_iter().for_each(|client| assert!(read_all(client) == expected));
}

/// Has no end, and counts what it gives.
struct Meter(Arc<AtomicUsize>, #[expect(dead_code)] mpsc::Sender<()>);

impl Read for Meter {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.fetch_add(buffer.len(), SeqCst);
        Ok(buffer.len())
    }
}

#[test]
fn a_reader_is_read_only_as_the_peer_takes_it_and_is_dropped_with_the_stream() {
    let (rig, given, (alive, dropped)) = (Rig::new(ignore), Arc::new(AtomicUsize::new(0)), mpsc::channel());
    let ((client, stream), meter) = (rig.accept(), Meter(given.clone(), alive));
    rig.order(move |cx| cx.write_from(stream, meter));
    read_exactly(&client, 8 * MIB);
    rig.assert_sleeps();
    assert!(given.load(SeqCst) < 9 * MIB, "{given:?}");
    rig.order(move |cx| cx.abort(stream));
    assert_eq!(dropped.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
}

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("no disk"))
    }
}

#[test]
fn a_reader_that_fails_resets_the_stream_so_that_half_a_file_never_looks_whole() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    rig.order(move |cx| (cx.write_from(stream, b"half".chain(Broken)), cx.write(stream, "end"), cx.close(stream)));
    assert!(rig.closed(stream).to_string().starts_with("cannot read what is to be sent: no disk"));
    assert_reset(&client);
}

/// Shouts, and fails at a question.
struct Shout;

impl Layer for Shout {
    fn read(&mut self, _: &mut Link, input: &[u8]) -> Result<usize> {
        Ok(input.len())
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        if data.contains(&b'?') { Err("no questions".into()) } else { Ok(link.send(&data.to_ascii_uppercase())) }
    }

    fn finish(&mut self, link: &mut Link, _: Ending) -> Result {
        Ok(link.send(b"!"))
    }
}

#[test]
fn a_reader_goes_through_the_layers_and_nothing_goes_round_one_that_failed() {
    let rig = Rig::new(ignore);
    let send = |write: fn(&mut Cx, StreamId, &'static str), text| {
        let (client, stream) = rig.accept();
        rig.order(move |cx| {
            cx.add_layer(stream, Shout);
            write(cx, stream, "a");
            write(cx, stream, text);
            cx.write(stream, "c");
            cx.close(stream);
        });
        (client, stream)
    };
    for write in [
        |cx: &mut Cx, stream, text: &'static str| cx.write_from(stream, text.as_bytes()),
        |cx: &mut Cx, stream, text| cx.write(stream, text),
    ] {
        let (client, stream) = send(write, "b");
        assert_eq!(read_all(client), b"ABC!");
        rig.closed(stream);
        let (client, stream) = send(write, "?");
        assert!(rig.closed(stream).discarded > 0);
        assert_reset(&client);
    }
}

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine 8 sends a FIN for an abortive close, so the test cannot make a reset")]
fn a_reset_ends_a_paused_stream_whose_reader_is_stuck() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let (stuck, _writer) = io::pipe().unwrap();
    rig.order(move |cx| (cx.write(stream, "head"), cx.write_from(stream, stuck), cx.pause(stream)));
    assert_eq!(read_exactly(&client, 4), b"head");
    reset(client);
    assert!(rig.closed(stream).error().is_some());
}

/// Positioned at `start`.
fn file_of(bytes: &[u8], start: u64) -> std::fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    io::Seek::seek(&mut file, io::SeekFrom::Start(start)).unwrap();
    file
}

#[test]
fn a_file_is_sent_from_its_position_and_in_its_place_among_the_writes() {
    let bytes = pattern(20 * MIB);
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let files = [file_of(&bytes, 5), file_of(b"", 0), file_of(b"short", 0)];
    rig.order(move |cx| {
        cx.write(stream, pattern(MIB));
        for file in files {
            cx.send_file(stream, file);
            cx.write(stream, ",");
        }
        cx.close(stream);
    });
    rig.assert_sleeps();
    let expected = [&bytes[..MIB], &bytes[5..], b",,short,"].concat();
    assert!(read_all(client) == expected);
    assert!(rig.closed(stream).error().is_none());
    assert_eq!(rig.order(|cx| cx.stats().bytes_written), expected.len() as u64);
}

#[test]
fn a_client_that_takes_nothing_of_a_file_meets_the_flush_timeout() {
    let rig = Rig::new(ignore);
    let (_client, stream) = rig.accept();
    let file = file_of(&pattern(20 * MIB), 0);
    rig.order(move |cx| {
        cx.configure(stream, |options| options.flush_timeout(100 * MS)).unwrap();
        cx.send_file(stream, file);
        cx.close(stream);
    });
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::FlushTimeout));
}

#[test]
fn a_file_passes_a_streams_layers_and_waits_for_its_connect() {
    let rig = Rig::new(ignore);
    let (server, address) = listener();
    for (has_layer, expected) in [(false, b"text"), (true, b"TEXT")] {
        rig.order(move |cx| {
            let stream = cx.connect(address);
            if has_layer {
                cx.add_layer(stream, Shout);
            }
            cx.send_file(stream, file_of(b"text", 0));
        });
        assert_eq!(read_exactly(&patient(server.accept().unwrap().0), 4), expected);
    }
}

#[test]
fn a_file_ends_with_its_stream_whichever_side_ends_that() {
    let rig = Rig::new(ignore);
    for is_aborted in [false, true] {
        let (client, stream) = rig.accept();
        let file = file_of(&vec![0; 32 * MIB], 0);
        rig.order(move |cx| cx.send_file(stream, file));
        read_exactly(&client, MIB);
        if is_aborted {
            rig.order(move |cx| cx.abort(stream));
            assert!(matches!(rig.closed(stream).reason, CloseReason::Aborted));
            assert_reset(&client);
        } else {
            rig.order(move |cx| cx.close(stream));
            reset(client);
            assert!(matches!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(_))));
        }
    }
    rig.assert_sleeps();
}

#[test]
fn a_file_that_is_truncated_while_it_is_sent_does_not_look_whole() {
    let rig = Rig::new(ignore);
    for (has_layer, new_len) in [(false, 0), (true, 0), (false, 48 * MIB), (true, 48 * MIB)] {
        let (client, stream) = rig.accept();
        let file = tempfile::tempfile().unwrap();
        file.set_len(64 * MIB as u64).unwrap();
        let sent = file.try_clone().unwrap();
        rig.order(move |cx| {
            if has_layer {
                cx.add_layer(stream, Shout);
            }
            cx.send_file(stream, sent);
            cx.close(stream);
        });
        read_exactly(&client, 1);
        file.set_len(new_len as u64).unwrap();
        assert_reset(&client);
        let closed = rig.closed(stream).to_string();
        assert!(closed.contains(&format!("the file was truncated from {} to {new_len} bytes", 64 * MIB)), "{closed}");
    }
}

#[cfg(target_os = "linux")] // Only it has them.
#[test]
fn a_file_of_the_kernel_is_sent_whole_whatever_size_it_claims() {
    let rig = Rig::new(ignore);
    for path in ["/proc/version", "/sys/devices/system/cpu/possible"] {
        let (client, stream) = rig.accept();
        let file = std::fs::File::open(path).unwrap();
        rig.order(move |cx| (cx.send_file(stream, file), cx.close(stream)));
        assert_eq!(read_all(client), std::fs::read(path).unwrap());
        assert!(rig.closed(stream).error().is_none());
    }
}

#[cfg(target_os = "linux")] // Other systems may give the signal to any thread.
#[test]
fn a_write_past_the_limit_on_file_sizes_fails_and_does_not_end_the_process() {
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", r#"ulimit -f 64 && exec "$0" "$@""#]).arg(std::env::current_exe().unwrap());
    let status = in_process_of(limited, || {
        let too_large = ErrorKind::Io(io::ErrorKind::FileTooLarge);
        let (rig, folder) = (Rig::new(ignore), tempfile::tempdir().unwrap());
        let [whole, appended, piped] = ["whole", "appended", "piped"].map(|name| folder.path().join(name));
        let written = rig.task(|cx, done| cx.write_file(whole, pattern(MIB), done).unwrap());
        assert_eq!(written.unwrap_err().kind(), too_large);
        let synced = rig.task(|cx, done| {
            let file = cx.open_file(appended, Access::Write).unwrap();
            cx.append(file, pattern(MIB)).unwrap();
            cx.sync_file(file, done).unwrap()
        });
        assert_eq!(synced.unwrap_err().kind(), too_large);
        let pipe = Pipe::writer(std::fs::File::create(piped).unwrap());
        let stream = rig.order(|cx| cx.open_pipe(pipe).inspect(|&stream| cx.write(stream, pattern(MIB)))).unwrap();
        assert_eq!(error_kind(&rig.closed(stream)), Some(too_large));
    });
    assert!(status.success(), "{status}");
}

#[test]
fn a_file_that_cannot_be_read_aborts_the_stream_and_says_so() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let folder = tempfile::tempdir().unwrap();
    let write_only = std::fs::File::create(folder.path().join("file")).unwrap();
    rig.order(move |cx| cx.send_file(stream, write_only));
    assert!(rig.closed(stream).to_string().starts_with("cannot read what is to be sent"));
    assert_reset(&client);
}

#[cfg(unix)] // Only there is a pipe a file.
#[test]
fn a_file_that_blocks_holds_up_neither_the_loop_nor_an_abort() {
    let rig = Rig::new(echo);
    let (client, stream) = rig.accept();
    let (reader, mut writer) = io::pipe().unwrap();
    rig.order(move |cx| cx.send_file(stream, std::os::fd::OwnedFd::from(reader).into()));
    writer.write_all(b"first").unwrap();
    assert_eq!(read_exactly(&client, 5), b"first");
    rig.assert_sleeps();
    rig.order(move |cx| cx.abort(stream));
    assert_reset(&client);
}

#[test]
fn a_file_that_waits_for_a_thread_does_not_delay_an_abort() {
    let rig = Rig::with(EventLoop::builder().job_threads(1), ignore);
    let (client, stream) = rig.accept();
    let (_keeps_the_thread, wait) = mpsc::channel::<()>();
    rig.order(move |cx| {
        cx.spawn_job(move || wait.recv(), |_| order(|_| ())).unwrap();
        cx.send_file(stream, file_of(b"text", 0));
    });
    rig.assert_quiet();
    rig.order(move |cx| cx.abort(stream));
    assert_reset(&client);
}

#[cfg(target_os = "linux")] // The test tells by `in_transit` that the socket has filled.
#[test]
fn a_stall_of_the_loop_is_no_timeout_for_a_client_that_has_taken_all_it_could_of_a_file() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    let (server, address) = listener();
    let mut client = connect_narrow(address);
    let send = |cx: &mut Cx| {
        let stream = cx.adopt(server.accept().unwrap().0).unwrap();
        cx.configure(stream, |options| options.send_buffer(64 * KIB).flush_timeout(TIMEOUT)).unwrap();
        cx.send_file(stream, file_of(&[1; MIB], 0));
        cx.close(stream);
        stream
    };
    let stream = event_loop.with(&probe, |_, cx| send(cx)).unwrap();
    wait_until(|| event_loop.pump(MS).is_ok() && event_loop.with(&probe, |_, cx| cx.in_transit(stream)).unwrap() > 0);
    event_loop.run_until(Instant::now() + TIMEOUT / 20).unwrap();

    let reader = thread::spawn(move || io::copy(&mut client, &mut io::sink()));
    thread::sleep(TIMEOUT);
    wait_until(|| event_loop.pump(MS).is_ok() && reader.is_finished());
    assert_eq!(reader.join().unwrap().unwrap(), MIB as u64);
}
