//! Replays of a program that has changed, or that did what cannot be recorded.

use crate::prelude::*;
use crate::replay_rig::*;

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
fn a_fixed_handler_may_go_on_to_files_and_jobs_that_the_crash_has_kept_out_of_the_recording() {
    let (folder, path) = new_path();
    let store = |builder, is_fixed: bool| {
        let log = folder.path().join("log");
        let react = move |cx: &mut Cx, event: &Event, _: &Log| {
            if let Event::Start = event {
                assert!(is_fixed, "a bug");
                cx.write_file(&log, "entry", |_| unreachable!())?;
                cx.spawn_job(|| (), |_| unreachable!())?;
            }
            Ok(())
        };
        run(builder, react).0
    };
    store(EventLoop::builder().record(&path), false).unwrap_err();
    store(EventLoop::builder().replay_with(&path, &ReplayOptions::new().check_output(false)), true).unwrap();
    assert!(!folder.path().join("log").exists());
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
fn what_cannot_be_recorded_is_named_at_once_and_the_loop_goes_on() {
    assert!(
        in_own_process(|| {
            let warnings = Warnings::record();
            type Act = fn(&mut Cx);
            let cases: [(&str, Act); 6] = [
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
                ("a queue outside the loop pauses its source", |cx| {
                    let mut item = Some(order(|_| drop(maypole::Pause::begin())));
                    cx.spawn_producer(move |_| std::task::Poll::Ready(item.take()));
                }),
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

#[test]
fn a_replay_notices_other_operations_on_files() {
    let (folder, path) = new_path();
    let keep_log = |builder, name: &str, entry: &'static str, is_removed: bool| {
        let log = folder.path().join(name);
        let react = move |cx: &mut Cx, event: &Event, _: &Log| {
            if let Event::Start = event {
                let file = cx.open_file(&log, Access::Write)?;
                cx.append(file, entry)?;
                let stop = |_| order(|cx| cx.stop());
                if is_removed { cx.remove(&log, stop) } else { cx.write_file(&log, "snapshot", stop) }?;
            }
            Ok(())
        };
        run(builder, react).0
    };
    keep_log(EventLoop::builder().record(&path), "log", "one", false).unwrap();
    keep_log(EventLoop::builder().replay(&path), "log", "one", false).unwrap();
    for (name, entry, is_removed) in [("other", "one", false), ("log", "two", false), ("log", "one", true)] {
        let error = keep_log(EventLoop::builder().replay(&path), name, entry, is_removed).unwrap_err();
        assert!(error.kind() == ErrorKind::ReplayDiffers && error.to_string().contains("on files"), "{error}");
    }
    let unchecked = ReplayOptions::new().check_output(false);
    keep_log(EventLoop::builder().replay_with(&path, &unchecked), "other", "two", false).unwrap();
}

#[test]
fn a_regression_test_fails_for_a_panic_that_a_parent_handles() {
    let (_folder, path) = new_path();
    let run_child = |builder, is_fixed: bool| {
        let react = move |cx: &mut Cx, event: &Event, _: &Log| match event {
            Event::Start => {
                let child = move |cx: &mut Cx, event: &Event| match event {
                    Event::Start if !is_fixed => panic!("on purpose"),
                    _ => Ok(cx.stop()),
                };
                Ok(drop(cx.spawn(Probe::new(child))))
            }
            _ => Ok(cx.stop()),
        };
        run(builder, react).0
    };
    run_child(EventLoop::builder().record(&path), false).unwrap();
    run_child(EventLoop::builder().replay(&path), false).unwrap();
    let test = || EventLoop::builder().replay_with(&path, &ReplayOptions::new().check_output(false));
    assert_eq!(run_child(test(), false).unwrap_err().kind(), ErrorKind::Panic);
    run_child(test(), true).unwrap();
}
