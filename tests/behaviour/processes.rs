//! Child processes.

use crate::prelude::*;
use std::collections::BTreeMap;
use std::process::{Command, ExitStatus, Stdio};

pub fn spawn(rig: &Rig, mut command: Command) -> Process {
    rig.order(move |cx| cx.spawn_process(&mut command)).unwrap()
}

/// What each stream brought before the next exit.
pub fn until_exit(rig: &Rig) -> (BTreeMap<StreamId, Vec<u8>>, ExitStatus) {
    let mut output = BTreeMap::<_, Vec<_>>::new();
    loop {
        match rig.next() {
            Event::Read(stream, data) => output.entry(stream).or_default().extend(data),
            Event::Exit(_, status) => return (output, status),
            _ => {}
        }
    }
}

#[test]
fn a_missing_program_is_an_error_at_once_with_no_on_exit() {
    let rig = Rig::new(ignore);
    let error = rig.order(|cx| cx.spawn_process(&mut Command::new("no-such-program"))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::NotFound));
    assert!(error.to_string().starts_with("cannot run \"no-such-program\": "), "{error}");
    rig.assert_quiet();
}

#[test]
fn all_output_arrives_before_the_exit() {
    let rig = Rig::new(ignore);
    let child = spawn(&rig, puppet(&["cat", "err=done", "exit=3"]));
    rig.order(move |cx| child.stdin.map(|stdin| (cx.write(stdin, pattern(2 * MIB)), cx.close(stdin))));
    let (output, status) = until_exit(&rig);
    assert!(output[&child.stdout.unwrap()] == pattern(2 * MIB));
    assert_eq!((&output[&child.stderr.unwrap()][..], status.code()), (&b"done\n"[..], Some(3)));
    assert_eq!(rig.order(move |cx| cx.kill_process(child.id)).unwrap_err().kind(), ErrorKind::Gone);
}

#[test]
fn answering_a_childs_output_on_its_full_input_is_no_deadlock() {
    let mut stdin = None;
    let mut received = 0;
    let rig = Rig::new(move |cx, event| {
        match event {
            Event::Start => {
                stdin = cx.spawn_process(&mut puppet(&["cat"]))?.stdin;
                cx.write(stdin.unwrap(), vec![b'.'; 2 * MIB]);
            }
            Event::Read(_, data) if received < 2 * MIB => {
                received += data.len();
                cx.write(stdin.unwrap(), "!");
            }

            _ => {}
        }
        if received >= 2 * MIB { Ok(cx.close(stdin.unwrap())) } else { Ok(()) }
    });
    let (output, status) = until_exit(&rig);
    assert!(status.success() && output.values().any(|output| output.len() > 2 * MIB && output.ends_with(b"!")));
}

#[test]
fn only_a_detached_childs_input_has_a_flush_timeout() {
    for is_detached in [false, true] {
        let rig = Rig::new(ignore);
        let timeout = rig.order(move |cx| {
            let child = cx.spawn_process_with(&mut puppet(&["cat"]), &ProcessOptions::new().detached(is_detached));
            let mut seen = None;
            cx.configure(child.unwrap().stdin.unwrap(), |options| seen.insert(options).clone()).unwrap();
            seen.unwrap()
        });
        let expected = if is_detached { Duration::from_secs(30) } else { Duration::MAX };
        assert_eq!(timeout, StreamOptions::new().flush_timeout(expected));
    }
}

#[test]
fn the_exit_waits_for_output_that_is_paused() {
    let rig = Rig::new(ignore);
    let child = rig.order(|cx| {
        cx.spawn_process(&mut puppet(&["say=last"])).inspect(|child| cx.pause(child.stdout.unwrap())).unwrap()
    });
    expect!(rig, Event::Eof(stream) if child.stderr == Some(stream));
    rig.closed(child.stderr.unwrap());
    // Longer than the silence that a grandchild's pipe is given.
    rig.assert_sleeps();
    rig.assert_quiet();
    rig.order(move |cx| cx.resume(child.stdout.unwrap()));
    assert_eq!(until_exit(&rig).0[&child.stdout.unwrap()], b"last\n");
}

#[test]
fn the_exit_waits_for_paused_output_that_a_thread_reads() {
    let (rig, (output, stdout)) = (Rig::new(ignore), io::pipe().unwrap());
    let output = rig.order(|cx| cx.open_pipe(Pipe::reader(output)).inspect(|output| cx.pause(*output))).unwrap();
    let mut command = puppet(&["say=last"]);
    command.stdin(Stdio::null()).stdout(stdout);
    let child = rig.order(move |cx| cx.spawn_process_with(&mut command, &ProcessOptions::new().output(output)));
    let stderr = child.unwrap().stderr.unwrap();
    expect!(rig, Event::Eof(stream) if stream == stderr);
    rig.closed(stderr);
    rig.assert_sleeps();
    rig.assert_quiet();
    rig.order(move |cx| cx.resume(output));
    assert_eq!(until_exit(&rig).0[&output], b"last\n");
}

#[test]
fn a_grandchild_that_keeps_the_pipes_does_not_keep_back_the_exit() {
    for grandchild in ["leave=wait", "leave=flood"] {
        let rig = Rig::new(ignore);
        let child = spawn(&rig, puppet(&["say=first", grandchild]));
        let (output, status) = until_exit(&rig);
        assert!(status.success() && output[&child.stdout.unwrap()].starts_with(b"first\n"));
    }
}

#[test]
fn a_killed_childs_exit_says_so() {
    let rig = Rig::new(ignore);
    let child = spawn(&rig, puppet(&["hang"]));
    rig.order(move |cx| cx.kill_process(child.id).and(cx.kill_process(child.id))).unwrap();
    let (_, status) = until_exit(&rig);
    assert!(!status.success() && (cfg!(windows) || status.to_string().contains("SIGKILL")), "{status}");
}

#[test]
fn a_child_ends_with_its_owner_unless_it_is_detached() {
    for (is_detached, last_words) in [(false, ""), (true, "alive\n")] {
        let (rig, (stdin, go_on), (output, stdout)) = (Rig::new(ignore), io::pipe().unwrap(), io::pipe().unwrap());
        let mut command = puppet(&[if is_detached { "wait" } else { "hang" }, "say=alive"]);
        command.stdin(stdin).stdout(stdout);
        rig.order(move |cx| cx.spawn_process_with(&mut command, &ProcessOptions::new().detached(is_detached))).unwrap();
        drop((rig, go_on));
        assert_eq!(read_all(output), last_words.as_bytes());
    }
}

#[test]
fn every_status_reaches_its_own_parent() {
    // Starting a process takes Wine a long time.
    let children = if cfg!(maypole_test_wine) { 10 } else { 100 };
    let mut neighbour = puppet(&["wait", "exit=7"]).spawn().unwrap();
    drop(neighbour.stdin.take());
    thread::scope(|scope| {
        for first in [10, 110] {
            scope.spawn(move || {
                let (rig, mut expected) = (Rig::new(ignore), BTreeMap::new());
                for code in first..first + children {
                    let mut command = puppet(&[&format!("exit={code}")]);
                    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
                    expected.insert(spawn(&rig, command).id, code);
                }
                let exits =
                    (0..children).map(|_| expect!(rig, Event::Exit(id, status) => (id, status.code().unwrap())));
                assert_eq!(BTreeMap::from_iter(exits), expected);
            });
        }
    });
    assert_eq!(neighbour.wait().unwrap().code(), Some(7));
}

#[cfg(windows)]
#[test]
fn sessions_and_signals_are_unsupported() {
    let (rig, unsupported) = (Rig::new(ignore), ErrorKind::Io(io::ErrorKind::Unsupported));
    let grouped = rig.order(|cx| cx.spawn_process_with(&mut puppet(&[]), &ProcessOptions::new().own_session(true)));
    let child = spawn(&rig, puppet(&["hang"]));
    let signalled = rig.order(move |cx| cx.signal_process(child.id, Signal::Terminate));
    assert_eq!([grouped.unwrap_err().kind(), signalled.unwrap_err().kind()], [unsupported; 2]);
}

#[test]
fn a_killed_childs_exit_does_not_wait_for_output_that_nobody_takes() {
    let rig = Rig::new(|cx, event| {
        if let Event::Read(stream, _) = event {
            cx.pause(*stream);
        }
        Ok(())
    });
    let child = spawn(&rig, puppet(&["flood"]));
    expect!(rig, Event::Read(..));
    rig.order(move |cx| cx.kill_process(child.id)).unwrap();
    assert!(!until_exit(&rig).1.success());
}

#[test]
fn a_childs_stdin_closes_at_its_exit() {
    let rig = Rig::new(ignore);
    let child = spawn(&rig, puppet(&["exit=0"]));
    until_exit(&rig);
    assert!(matches!(rig.closed(child.stdin.unwrap()).reason, CloseReason::Finished));
    assert_eq!(rig.order(|cx| cx.stats().streams), 0);
}

#[test]
fn a_kill_or_the_owners_end_reaches_what_is_left_of_a_group_after_its_leader() {
    for kills in [true, false] {
        let rig = Rig::new(ignore);
        let (output, stdout) = io::pipe().unwrap();
        // It waits first, so that on Windows it is in its job by then.
        let mut command = puppet(&["wait", "leave=hang"]);
        command.stdout(stdout).stderr(std::process::Stdio::null());
        let options = ProcessOptions::new().own_group(true);
        let child = rig.order(move |cx| cx.spawn_process_with(&mut command, &options)).unwrap();
        rig.order(move |cx| cx.close(child.stdin.unwrap()));
        assert!(until_exit(&rig).1.success());
        if kills {
            rig.order(move |cx| cx.kill_process(child.id)).unwrap();
        } else {
            rig.order(|cx| cx.stop());
        }
        let watcher = Rig::new(ignore);
        let stream = watcher.order(|cx| cx.open_pipe(output)).unwrap();
        expect!(watcher, Event::Eof(ended) if ended == stream);
    }
}
