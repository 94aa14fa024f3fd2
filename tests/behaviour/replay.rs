//! Recording real runs, and replaying them. `sim/recorded.rs` has TLS, QUIC and faults.

use crate::prelude::*;
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use tempfile::TempDir;

pub type Log = Rc<RefCell<Vec<String>>>;

pub fn new_path() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("run.rec");
    (folder, path)
}

/// Returns every event of the probe, and whatever `react` adds.
pub fn run(
    builder: Builder,
    mut react: impl FnMut(&mut Cx, &Event, &Log) -> Result + 'static,
) -> (Result<(), Error>, Vec<String>) {
    let log = Log::default();
    let shared = log.clone();
    let result = builder.build().and_then(|mut event_loop| {
        event_loop.spawn(Probe::new(move |cx, event| {
            shared.borrow_mut().push(format!("{event:?}"));
            react(cx, event, &shared)
        }));
        event_loop.run()
    });
    (result, log.take())
}

/// Returns the events.
#[track_caller]
fn assert_replays(react: impl FnMut(&mut Cx, &Event, &Log) -> Result + Clone + 'static) -> Vec<String> {
    let (_folder, path) = new_path();
    let (result, recorded) = run(EventLoop::builder().record(&path), react.clone());
    for checks in [true, false] {
        let builder = EventLoop::builder().replay_with(&path, &ReplayOptions::new().check_output(checks));
        let (replayed, events) = run(builder, react.clone());
        assert_eq!(format!("{replayed:?}"), format!("{result:?}"));
        assert!(events == recorded, "{:.2000}", format!("{events:?}"));
    }
    recorded
}

pub fn with_client(cx: &mut Cx, client: impl FnOnce(TcpStream) + Send + 'static) -> Result {
    let listener =
        cx.listen_with(any_port(), &ListenOptions::new().stream(StreamOptions::new().send_buffer(64 * KIB)))?;
    let address = cx.listener_addr(listener)?;
    if !cx.is_replay() {
        thread::spawn(move || client(connect_narrow(address)));
    }
    Ok(())
}

/// A client says three lines, each after the last one's answer.
pub fn answering(answer: fn(&mut Cx, StreamId, &[u8])) -> impl FnMut(&mut Cx, &Event, &Log) -> Result + Clone {
    move |cx, event, _| match event {
        Event::Start => with_client(cx, |mut client| {
            for word in ["one", "two", "six"] {
                let _ = client.write_all(word.as_bytes()).and_then(|()| client.read_exact(&mut [0; 3]));
            }
        }),
        Event::Read(stream, data) => Ok(answer(cx, *stream, data)),
        Event::Eof(_) => Ok(cx.stop()),
        _ => Ok(()),
    }
}

pub fn return_it(cx: &mut Cx, stream: StreamId, data: &[u8]) {
    cx.write(stream, data);
}

pub fn record_echo(path: &Path) -> Vec<String> {
    let (result, events) = run(EventLoop::builder().record(path), answering(return_it));
    result.unwrap();
    events
}

#[test]
fn short_writes_time_and_random_numbers_come_again() {
    let events = assert_replays(|cx, event, log| {
        let facts = (cx.system_time(), cx.random(0..u64::MAX), cx.stats().bytes_queued);
        log.borrow_mut().push(format!("{facts:?}"));
        match event {
            Event::Start => with_client(cx, |client| assert_streams_back(client, MIB))?,
            Event::Close(..) => _ = cx.set_timer(5 * MS),
            Event::Timer(_) => cx.stop(),
            _ => echo(cx, event)?,
        }
        Ok(())
    });
    assert!(events.iter().any(|event| event.starts_with("Timer")));
}

#[test]
fn datagrams_look_ups_and_failed_connects_come_again() {
    let (_socket, refusing) = refusing_port();
    let events = assert_replays(move |cx, event, log| {
        match event {
            Event::Start => {
                let socket = cx.bind_udp(any_port())?;
                cx.send_to(socket, cx.local_addr(socket)?, "to itself");
            }
            Event::Datagram(..) => {
                let log = log.clone();
                cx.resolve("localhost:1", move |found| {
                    log.borrow_mut().push(format!("{found:?}"));
                    order(move |cx| _ = cx.connect(refusing))
                });
            }
            Event::Close(_, closed) => {
                let cause = closed.error().and_then(Error::downcast_ref::<io::Error>);
                log.borrow_mut().push(format!("{:?} {:?}", error_kind(closed), cause.map(io::Error::raw_os_error)));
                cx.stop();
            }
            _ => {}
        }
        Ok(())
    });
    assert!(events.iter().any(|event| event.starts_with("Some(Io(ConnectionRefused)) Some(Some(")), "{events:?}");
}

#[test]
fn a_replay_starts_no_process_and_no_job_and_does_not_wait() {
    let (_folder, file) = new_path();
    let events = assert_replays(move |cx, event, log| {
        match event {
            Event::Start => {
                let step = if cx.is_replay() { "hang" } else { "say=hello" };
                let process = cx.spawn_process(&mut puppet(&[step, "exit=3"]))?;
                log.borrow_mut().push(format!("{process:?}"));
                cx.set_timer(Duration::MAX);
            }
            Event::Exit(..) => {
                let (file, log) = (file.clone(), log.clone());
                let job = move || std::fs::File::create_new(&file).map(|_| "made".to_owned()).unwrap();
                cx.spawn_job(job, move |result| {
                    log.borrow_mut().push(format!("{result:?}"));
                    order(|cx| cx.stop())
                })?;
            }
            _ => {}
        }
        Ok(())
    });
    assert!(events.contains(&r#"Ok("made")"#.into()) && events.iter().any(|event| event.starts_with("Read")));
}

#[test]
fn a_panic_comes_again_and_a_fixed_handler_gets_the_same_input() {
    let (_folder, path) = new_path();
    let broken = answering(|cx, stream, data| {
        assert_ne!(data, b"two", "a bug");
        cx.write(stream, data);
    });
    let (crash, recorded) = run(EventLoop::builder().record(&path), broken.clone());
    let (again, events) = run(EventLoop::builder().replay(&path), broken);
    assert_eq!((again.unwrap_err().to_string(), events), (crash.unwrap_err().to_string(), recorded));

    let fixed = answering(|cx, stream, data| {
        cx.write(stream, data.to_ascii_uppercase());
        cx.set_timer(Duration::ZERO);
    });
    let (result, events) =
        run(EventLoop::builder().replay_with(&path, &ReplayOptions::new().check_output(false)), fixed);
    result.unwrap();
    let count = |name| events.iter().filter(|event| event.starts_with(name)).count();
    assert_eq!((count("Read"), count("Timer")), (2, 2));
}

#[test]
fn changed_handlers_get_input_that_they_took_late_and_timers_at_their_times() {
    let (_folder, path) = new_path();
    record_echo(&path);
    let builder = EventLoop::builder().replay_with(&path, &ReplayOptions::new().check_output(false));
    let mut input = Vec::new();
    let (result, events) = run(builder, move |cx, event, log| {
        match event {
            Event::Start => with_client(cx, drop)?,
            Event::Read(stream, data) => {
                input.extend_from_slice(data);
                let stream = *stream;
                cx.pause(stream);
                cx.send_after(Duration::from_nanos(1), order(move |cx| cx.resume(stream)));
            }
            Event::Eof(_) => log.borrow_mut().push(String::from_utf8(input.clone())?),
            _ => {}
        }
        Ok(())
    });
    result.unwrap();
    assert!(events.contains(&"onetwosix".into()), "{events:?}");
}

#[test]
fn the_first_difference_is_named() {
    let (_folder, path) = new_path();
    let event = record_echo(&path).iter().position(|event| event.contains("[116, 119, 111]")).unwrap() + 1;
    let difference = |answer| {
        let error = run(EventLoop::builder().replay(&path), answering(answer)).0.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ReplayDiffers);
        let start = format!("cannot replay {path:?}: it differs at event {event}, in Probe::on_read: ");
        error.to_string().strip_prefix(&start).unwrap_or_else(|| panic!("{error}")).to_owned()
    };
    let two = r#"a write of 3 B "two" to stream 1"#;
    assert_eq!(
        difference(|cx, stream, data| cx.write(stream, if data == b"two" { b"2" } else { data })),
        format!(r#"expected {two}, got a write of 1 B "2" to stream 1"#)
    );
    assert_eq!(
        difference(|cx, stream, data| if data != b"two" {
            cx.write(stream, data)
        }),
        format!("expected {two}, got nothing")
    );
    assert_eq!(
        difference(|cx, stream, data| {
            cx.write(stream, data);
            if data == b"two" {
                cx.abort(stream);
            }
        }),
        "expected nothing, got an abort of stream 1"
    );
    let (result, _) = run(EventLoop::builder().replay(&path), |cx, event, _| {
        if let Event::Start = event {
            let listener = cx.listen(any_port())?;
            cx.close_listener(listener);
        }
        Ok(())
    });
    let error = result.unwrap_err().to_string();
    assert!(error.contains("got a close for the socket on 127.0.0.1:"), "{error}");
}

#[test]
fn a_replay_stops_at_an_event_with_a_line_for_each() {
    let (folder, path) = new_path();
    let recorded = record_echo(&path);
    let timeline = folder.path().join("timeline");
    let options = ReplayOptions::new().stop_at(3).timeline(std::fs::File::create(&timeline).unwrap());
    let (result, events) = run(EventLoop::builder().replay_with(&path, &options), answering(return_it));
    result.unwrap();
    assert_eq!(events, recorded[..3]);
    let timeline = std::fs::read_to_string(timeline).unwrap();
    let lines: Vec<_> = timeline.lines().map(|line| (line[..7].trim(), line[22..].trim())).collect();
    let read = r#"Probe::on_read(stream 1, 3 B "one")"#;
    let write = r#"a write of 3 B "one" to stream 1"#;
    assert_eq!(lines, [("1", "Probe::on_start()"), ("2", "Probe::on_accept(stream 1)"), ("3", read), ("", write)]);
}

struct Sum(Log);

impl Handler<u32> for Sum {
    fn on_message(&mut self, cx: &mut Context<u32>, number: u32) -> Result {
        Ok(self.0.borrow_mut().push(format!("{number} {}", cx.stats().turns)))
    }

    fn mailbox_limit(&self) -> usize {
        16
    }
}

fn with_numbers(builder: Builder) -> Builder {
    builder.record_encoding(
        |number: &u32| Ok(number.to_le_bytes().into()),
        |bytes| Ok(u32::from_le_bytes(bytes.try_into()?)),
    )
}

#[test]
fn messages_and_a_shutdown_from_other_threads_come_again_and_live_ones_are_dropped() {
    let (_folder, path) = new_path();
    let run = |builder: Builder| {
        let mut event_loop = with_numbers(builder).build().unwrap();
        let log = Log::default();
        let address = event_loop.spawn(Sum(log.clone())).address();
        let shutdown = event_loop.shutdown_handle();
        let sender = thread::spawn(move || {
            thread::scope(|scope| {
                for first in [0, 1000] {
                    let address = &address;
                    scope.spawn(move || (first..first + 1000).try_for_each(|number| address.send_blocking(number)));
                }
            });
            shutdown.shutdown();
        });
        event_loop.run().unwrap();
        drop(event_loop);
        sender.join().unwrap();
        log.take()
    };
    let recorded = run(EventLoop::builder().record(&path));
    assert!(recorded.len() > 1900);
    assert!(run(EventLoop::builder().replay(&path)) == recorded);
}

#[test]
fn a_pumped_loop_is_recorded_with_what_its_host_sends() {
    let (_folder, path) = new_path();
    let pump = |builder: Builder, mut numbers: std::ops::Range<u32>| {
        let mut event_loop = with_numbers(builder).build().unwrap();
        let (wake, woken) = mpsc::channel();
        event_loop.wake_with(move || _ = wake.send(())).unwrap();
        let log = Log::default();
        let address = event_loop.spawn(Sum(log.clone())).address();
        while event_loop.pump(Duration::ZERO).unwrap() != Status::Finished {
            if log.borrow().len() == 10 {
                event_loop.shutdown_handle().shutdown();
            }
            numbers.next().map(|number| address.send(number));
            woken.recv_timeout(PATIENCE).unwrap();
        }
        log.take()
    };
    let recorded = pump(EventLoop::builder().record(&path), 0..10);
    assert_eq!(recorded.len(), 10);
    assert_eq!(pump(EventLoop::builder().replay(&path), 50..52), recorded);
}

#[test]
fn what_cannot_be_recorded_is_named_at_once_and_the_loop_goes_on() {
    assert!(
        in_own_process(|| {
            let warnings = Warnings::record();
            type Act = fn(&mut Cx);
            let cases: [(&str, Act); 5] = [
                ("the result of a job, a char, has no encoding", |cx| _ = cx.spawn_job(|| 'x', |_| order(|_| ()))),
                ("a message from outside the loop, a maypole_tests::probe::Order, has no encoding", |cx| {
                    let address = cx.address();
                    thread::spawn(move || _ = address.send(order(|_| ()))).join().unwrap();
                }),
                ("a future was woken from outside the loop", |cx| {
                    cx.spawn_future(std::future::poll_fn(|cx| {
                        let waker = cx.waker().clone();
                        thread::spawn(|| waker.wake()).join().unwrap();
                        std::task::Poll::Ready(order(|_| ()))
                    }));
                }),
                ("a handler watches a descriptor", |cx| _ = cx.watch(&udp_socket().0, Readiness::READ, Trigger::Level)),
                ("my own reason", |cx| cx.end_recording("my own reason")),
            ];
            for (reason, act) in cases {
                let (_folder, path) = new_path();
                let react = move |cx: &mut Cx, event: &Event, _: &Log| {
                    match event {
                        Event::Start => {
                            cx.send_after(MS, order(move |cx| (act(cx), _ = cx.set_timer(20 * MS)).0));
                        }
                        Event::Timer(_) => cx.stop(),
                        _ => {}
                    }
                    Ok(())
                };
                let (result, recorded) = run(EventLoop::builder().record(&path), react);
                result.unwrap();
                assert_eq!(recorded.last().unwrap(), "Stop");
                assert!(
                    warnings.text().contains(&format!("the recording {path:?} ends here: {reason}")),
                    "{}",
                    warnings.text()
                );
                let (result, events) = run(EventLoop::builder().replay(&path), react);
                let error = result.unwrap_err();
                assert!(error.kind() == ErrorKind::Truncated && error.to_string().contains(reason), "{error}");
                assert_eq!(events, ["Start"]);
            }
        })
        .success()
    );
}

#[test]
fn plain_results_of_jobs_need_no_encoding() {
    fn show<T: std::fmt::Debug + Send + 'static>(cx: &mut Cx, log: &Log, job: fn() -> T) {
        let log = log.clone();
        let note = move |result| (log.borrow_mut().push(format!("job: {result:?}")), order(|_| ())).1;
        cx.spawn_job(job, note).unwrap();
    }
    let events = assert_replays(|cx, event, log| {
        if let Event::Start = event {
            show(cx, log, || std::fs::read_to_string("no such file"));
            show(cx, log, || io::Result::Ok(7_u64));
            show(cx, log, || Some(1.5_f64));
            show(cx, log, || Result::<bool>::Err("on purpose".into()));
        }
        let is_done = log.borrow().iter().filter(|line| line.starts_with("job: ")).count() == 4;
        match event {
            Event::Start | Event::Timer(_) if !is_done => _ = cx.set_timer(MS),
            Event::Timer(_) => cx.stop(),
            _ => {}
        }
        Ok(())
    });
    assert!(events.contains(&"job: Ok(Ok(7))".into()) && events.iter().any(|line| line.contains("NotFound")));
}

#[cfg(unix)] // The test tells an abort by its signal.
#[test]
fn a_panic_that_aborts_leaves_its_events_in_the_file() {
    use std::os::unix::process::ExitStatusExt;
    const PATH: &str = "MAYPOLE_TEST_RECORDING";
    extern "C" fn cannot_unwind() {
        panic!("on purpose");
    }
    let (_folder, path) = new_path();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.env(PATH, &path).env("RUST_BACKTRACE", "0").current_dir(path.parent().unwrap());
    let status = in_process_of(command, || {
        drop(run(EventLoop::builder().record(std::env::var(PATH).unwrap()), answering(|_, _, _| cannot_unwind())));
    });
    assert_eq!(status.signal(), Some(libc::SIGABRT));
    let (result, events) = run(EventLoop::builder().replay(&path), answering(|_, _, _| ()));
    result.unwrap();
    assert!(events.contains(&format!("Read(stream 1, {:?})", b"one")), "{events:?}");
}

/// It changes each byte by a key that is new in each run.
struct Scrambler(u8);

impl Layer for Scrambler {
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        link.deliver(&input.iter().map(|byte| byte ^ self.0).collect::<Vec<_>>());
        Ok(input.len())
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        Ok(link.send(data))
    }

    fn is_deterministic(&self) -> bool {
        false
    }
}

#[test]
fn a_layer_with_a_key_of_its_own_delivers_what_it_did() {
    let mut answer = answering(return_it);
    let events = assert_replays(move |cx, event, log| {
        if let Event::Accept(stream, _) = event {
            cx.add_layer(*stream, Scrambler(if cx.is_replay() { 1 } else { b' ' }));
        }
        answer(cx, event, log)
    });
    assert!(events.contains(&format!("Read(stream 1, {:?})", b"ONE")));
}

#[test]
fn each_stream_of_a_broadcast_is_checked() {
    let (_folder, path) = new_path();
    let broadcast = |receivers: [usize; 3]| {
        move |cx: &mut Cx, event: &Event, _: &Log| {
            if let Event::Start = event {
                let pipes = [(); 3].map(|()| cx.open_pipe(Pipe::writer(io::sink())).unwrap());
                receivers.iter().for_each(|&index| cx.write(pipes[index], "news"));
                cx.stop();
            }
            Ok(())
        }
    };
    run(EventLoop::builder().record(&path), broadcast([0, 1, 2])).0.unwrap();
    run(EventLoop::builder().replay(&path), broadcast([0, 1, 2])).0.unwrap();
    let error = run(EventLoop::builder().replay(&path), broadcast([0, 1, 1])).0.unwrap_err().to_string();
    assert!(error.ends_with(r#""news" to stream 3, got a write of 4 B "news" to stream 2"#), "{error}");
}

#[test]
fn a_changed_program_that_cannot_be_replayed_to_the_end_is_an_error() {
    let (_folder, path) = new_path();
    record_echo(&path);
    for checks in [true, false] {
        let builder = EventLoop::builder().replay_with(&path, &ReplayOptions::new().check_output(checks));
        let error = run(builder, answering(|cx, _, _| cx.end_recording("it asks a database"))).0.unwrap_err();
        assert!(error.to_string().ends_with("at event 3, in Probe::on_read: it asks a database"), "{error}");
    }
}

#[test]
fn a_file_that_fills_the_socket_comes_again() {
    let (_folder, path) = new_path();
    std::fs::write(&path, pattern(4 * MIB)).unwrap();
    let events = assert_replays(move |cx, event, _| match event {
        Event::Start => with_client(cx, |client| assert_eq!(read_all(client).len(), 4 * MIB)),
        Event::Accept(stream, _) => {
            cx.send_file(*stream, std::fs::File::open(&path)?);
            Ok(cx.close(*stream))
        }
        Event::Close(..) => Ok(cx.stop()),
        _ => Ok(()),
    });
    assert_eq!(events.last().unwrap(), "Stop");
}

#[test]
fn a_replay_notices_a_reader_that_gives_other_bytes() {
    let (_folder, path) = new_path();
    let same = answering(|cx, stream, data| cx.write_from(stream, io::Cursor::new(data.to_vec())));
    run(EventLoop::builder().record(&path), same.clone()).0.unwrap();
    run(EventLoop::builder().replay(&path), same).0.unwrap();
    for other in [
        answering(|cx, stream, _| cx.write_from(stream, &b"one"[..])),
        answering(|cx, stream, _| cx.write_from(stream, &b"one more"[..])),
    ] {
        let error = run(EventLoop::builder().replay(&path), other).0.unwrap_err();
        assert!(error.kind() == ErrorKind::ReplayDiffers && error.to_string().contains("a file or reader"), "{error}");
    }
}
