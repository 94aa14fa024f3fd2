//! What comes again in the replay of a real run. `sim/recorded.rs` has TLS, QUIC and faults.

use crate::prelude::*;
use crate::replay_rig::*;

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
fn the_steps_of_a_fixed_step_server_end_where_they_did() {
    let (_folder, path) = new_path();
    let ticks_by_step = |builder: Builder| {
        let mut event_loop = builder.build().unwrap();
        event_loop.spawn(Probe::new(|cx, event| match event {
            Event::Start => Ok(_ = cx.set_interval(MS)),
            Event::Timer(_) => Ok(cx.with_host(|ticks: &mut usize, _| *ticks += 1)?),
            _ => Ok(()),
        }));
        let step = |_| {
            let mut ticks = 0_usize;
            event_loop.run_until_with(Instant::now() + 5 * MS, &mut ticks).unwrap();
            ticks
        };
        Vec::from_iter((0..20).map(step))
    };
    assert_eq!(ticks_by_step(EventLoop::builder().record(&path)), ticks_by_step(EventLoop::builder().replay(&path)));
}
