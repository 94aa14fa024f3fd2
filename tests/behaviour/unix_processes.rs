//! What only Unix has of child processes.

use crate::prelude::*;
use crate::processes::{spawn, until_exit};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

#[test]
fn a_signal_to_a_group_reaches_the_grandchild() {
    let (rig, (mut output, stdout)) = (Rig::new(ignore), io::pipe().unwrap());
    let mut command = puppet(&["leave=hang", "say=", "hang"]);
    command.stdout(stdout);
    let child =
        rig.order(move |cx| cx.spawn_process_with(&mut command, &ProcessOptions::new().own_group(true))).unwrap();
    read_exactly(&mut output, 1);
    rig.order(move |cx| cx.signal_process(child.id, Signal::Terminate)).unwrap();
    assert_eq!(until_exit(&rig).1.signal(), Some(libc::SIGTERM));
    rig.closed(child.stdin.unwrap());
    let stream = rig.order(|cx| cx.open_pipe(output)).unwrap();
    expect!(rig, Event::Eof(ended) if ended == stream);
}

#[cfg(target_os = "linux")] // Only there can orphans be found without a group.
#[test]
fn after_the_exit_only_a_kill_reaches_the_grandchild() {
    let rig = Rig::new(ignore);
    let child = spawn(&rig, puppet(&["leave=hang"]));
    until_exit(&rig);
    let refusal = rig.order(move |cx| cx.signal_process(child.id, Signal::Hangup)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Gone);
    rig.order(move |cx| cx.kill_process(child.id)).unwrap();
}

#[test]
fn a_grandchild_that_keeps_logging_does_not_keep_back_the_exit() {
    let rig = Rig::new(ignore);
    let mut shell = Command::new("sh");
    shell.args(["-c", "(while echo tick; do sleep 0.05; done) & exit 3"]).stdout(Stdio::piped());
    rig.order(move |cx| cx.spawn_process(&mut shell)).unwrap();
    assert_eq!(until_exit(&rig).1.code(), Some(3));
}

#[test]
fn what_a_child_wrote_to_a_pty_arrives_before_its_exit() {
    let rig = Rig::new(ignore);
    for _ in 0..20 {
        let (master, slave) = open_pty();
        let terminal = rig.order(|cx| {
            let terminal = cx.open_pipe(Pipe::descriptor(master)).unwrap();
            let options = ProcessOptions::new().output(terminal);
            cx.spawn_process_with(puppet(&["say=last"]).stdout(slave), &options).map(|_| terminal).unwrap()
        });
        assert_eq!(until_exit(&rig).0[&terminal], b"last\r\n");
    }
}

#[test]
fn no_zombie_is_left_even_by_a_loop_that_is_dropped() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    let start = |step| event_loop.with(&probe, |_, cx| cx.spawn_process(&mut puppet(&[step]))).unwrap().unwrap();
    let children = ["hang", "exit=0"].map(start);
    drop(event_loop);
    let pids = children.map(|child| rustix::process::Pid::from_raw(child.pid as i32).unwrap());
    // A zombie can still be signalled, and nothing announces its end.
    wait_until(|| pids.iter().all(|&pid| rustix::process::test_kill_process(pid).is_err()));
}

#[test]
fn a_status_that_other_code_has_taken_is_an_error() {
    let status = in_own_process(|| {
        set_signal_action(libc::SIGCHLD, libc::SIG_IGN);
        let rig = Rig::new(ignore);
        spawn(&rig, std::process::Command::new("true"));
        expect!(rig, Event::LostExit(error) if error.to_string().starts_with("cannot learn how pid"));
        // A search path of its own makes `std` fork, and then wait for the child that failed.
        let missing = |cx: &mut Cx| cx.spawn_process(std::process::Command::new("missing").env("PATH", "/"));
        assert!(rig.order(missing).unwrap_err().to_string().starts_with("cannot run \"missing\": "));
    });
    assert!(status.success());
}

#[cfg(target_os = "linux")] // It looks in /proc.
#[test]
#[allow(unsafe_code)]
fn a_child_inherits_no_descriptor_and_no_blocked_signal() {
    let status = in_own_process(|| {
        let report = || {
            let mut command = std::process::Command::new("sh");
            command.args(["-c", "ls /proc/self/fd"]).stdout(std::process::Stdio::piped());
            command
        };
        let baseline = report().output().unwrap().stdout;
        let rig = Rig::new(ignore);
        let (_client, _) = rig.accept();
        rig.order(|cx| {
            cx.watch_signal(Signal::User1).and(cx.bind_udp(any_port())).and(cx.open_pipe(Pipe::stderr())).unwrap();
            cx.watch(&listener().0, Readiness::READ, Trigger::Level).unwrap();
            cx.spawn_process(&mut puppet(&["hang"])).unwrap();
            // SAFETY: all zeroes is a valid signal set, and the calls get pointers to a live one, or null.
            unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&raw mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
            }
        });
        let output_of = |command| {
            let child = spawn(&rig, command);
            until_exit(&rig).0.remove(&child.stdout.unwrap()).unwrap()
        };
        assert_eq!(output_of(report()), baseline);
        let mut mask = std::process::Command::new("grep");
        mask.args(["SigBlk", "/proc/self/status"]).stdout(std::process::Stdio::piped());
        assert_eq!(output_of(mask), b"SigBlk:\t0000000000000000\n");
    });
    assert!(status.success());
}

#[test]
fn a_group_or_a_session_is_the_childs_alone_and_does_not_stay_on_the_command() {
    let ids = |pid: u32| {
        // SAFETY: neither call touches memory.
        #[allow(unsafe_code)]
        unsafe {
            [libc::getpgid(pid as i32), libc::getsid(pid as i32)]
        }
    };
    let leads = move |pid: u32| ids(pid).map(|id| id == pid as i32);
    Rig::new(ignore).order(move |cx| {
        let mut command = puppet(&["hang"]);
        let plain = ProcessOptions::new;
        let cases = [
            (plain().own_group(true), [true, false]),
            (plain().own_session(true), [true; 2]),
            (plain().terminal(1, 1), [true; 2]),
        ];
        for (options, expected) in cases {
            assert_eq!(leads(cx.spawn_process_with(&mut command, &options).unwrap().pid), expected);
            for options in [plain().own_group(false), plain().detached(true)] {
                let child = cx.spawn_process_with(&mut command, &options).unwrap();
                assert_eq!(ids(child.pid), ids(0));
                cx.kill_process(child.id).unwrap();
            }
        }
    });
}

#[test]
fn a_child_on_a_terminal_is_typed_to_resized_and_hung_up() {
    let rig = Rig::new(ignore);
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "stty -echo; while stty size </dev/tty; read line; do :; done; exec sleep 99"]);
    command.stdin(std::process::Stdio::piped());
    let child =
        rig.order(move |cx| cx.spawn_process_with(&mut command, &ProcessOptions::new().terminal(24, 80))).unwrap();
    let terminal = child.terminal.unwrap();
    assert_eq!(child.stdin, None);
    assert_eq!(rig.read(7), b"24 80\r\n");
    rig.order(move |cx| {
        cx.resize_terminal(terminal, 50, 132).unwrap();
        cx.write(terminal, "\n");
    });
    assert_eq!(rig.read(8), b"50 132\r\n");
    rig.order(move |cx| cx.close(terminal));
    assert_eq!(until_exit(&rig).1.signal(), Some(libc::SIGHUP));
    let (_client, stream) = rig.accept();
    assert!(rig.order(move |cx| cx.resize_terminal(stream, 1, 1)).unwrap_err().to_string().contains("as a terminal"));
}

fn on_terminal(rig: &Rig, script: &str) -> StreamId {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", script]);
    let options = ProcessOptions::new().terminal(24, 80);
    rig.order(move |cx| cx.spawn_process_with(&mut command, &options)).unwrap().terminal.unwrap()
}

#[test]
fn backspace_on_a_terminal_erases_a_whole_character() {
    let rig = Rig::new(ignore);
    let terminal = on_terminal(&rig, r#"stty -echo; printf '>'; read -r word; printf '<%s>' "$word"; read line"#);
    assert_eq!(rig.read(1), b">");
    rig.order(move |cx| cx.write(terminal, "café\x7fe\r"));
    assert_eq!(rig.read(6), b"<cafe>");
}

#[test]
fn a_child_on_a_terminal_gets_the_signals_that_its_parent_ignores() {
    let status = in_own_process(|| {
        for (signal, key) in [(libc::SIGINT, Some("\x03")), (libc::SIGHUP, None)] {
            set_signal_action(signal, libc::SIG_IGN);
            let rig = Rig::new(ignore);
            let terminal = on_terminal(&rig, "printf '>'; while :; do sleep 0.01; done");
            assert_eq!(rig.read(1), b">");
            rig.order(move |cx| match key {
                Some(key) => cx.write(terminal, key),
                None => cx.close(terminal),
            });
            assert_eq!(until_exit(&rig).1.signal(), Some(signal));
        }
    });
    assert!(status.success());
}

#[test]
fn on_exit_waits_for_the_jobs_that_the_output_has_started() {
    let (release, released) = mpsc::channel::<()>();
    let mut released = Some(released);
    let rig = Rig::new(move |cx, event| {
        match *event {
            Event::Read(..) => {
                let released = released.take().ok_or("one write came in two reads")?;
                cx.spawn_job(move || released.recv(), |_| order(|_| ()))?;
            }
            Event::Eof(stream) => cx.close_after_tasks(stream),
            _ => {}
        }
        Ok(())
    });
    rig.order(|cx| cx.spawn_process(puppet(&["say=line"]).stdout(std::process::Stdio::piped())).map(drop)).unwrap();
    while !matches!(rig.next(), Event::Read(..)) {}
    // For longer than a silent pipe delays an exit.
    (0..2).for_each(|_| rig.assert_sleeps());
    drop(release);
    while !matches!(rig.next(), Event::Exit(..)) {}
}
