//! What a child process starts ends with its owner too.

use crate::prelude::*;
use std::process::{Command, Stdio};

/// Every descendant holds the pipe, so it ends once they all have.
fn assert_all_end(mut command: Command, waits_for_exit: bool) {
    let rig = Rig::new(ignore);
    let (mut output, stdout) = io::pipe().unwrap();
    command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::null());
    rig.order(move |cx| cx.spawn_process(&mut command)).unwrap();
    read_exactly(&mut output, 1);
    if waits_for_exit {
        while !matches!(rig.next(), Event::Exit(..)) {}
    }
    rig.order(|cx| cx.stop());
    let (report, has_ended) = mpsc::channel();
    thread::spawn(move || report.send(read_all(output)));
    has_ended.recv_timeout(PATIENCE).unwrap();
}

fn assert_descendants_end() {
    assert_all_end(puppet(&["leave=hang", "say=", "hang"]), false);
    assert_all_end(puppet(&["leave=hang", "say="]), true);
    if cfg!(target_os = "linux") {
        for script in [
            "setsid sh -c 'echo; sleep 120'; true",
            "(sleep 120 &); echo; sleep 120",
            "env -i sh -c 'echo; sleep 120'; true",
        ] {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]);
            assert_all_end(shell, false);
        }
        let mut leader = Command::new("sh");
        leader.args(["-c", "sleep 120 & echo"]);
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut leader, 0);
        assert_all_end(leader, true);
        // These are nearly always in an `exec` or a `fork` when they are killed.
        let restarts = r#"again='[ $1 -gt 0 ] && exec sh -c "$0" "$0" $(($1 - 1)); exec sleep 120'
            (sh -c "echo; $again" "$again" 300 &); sleep 120"#;
        let forks = "setsid env -i bash -c 'for i in {1..200}; do sleep 120 & [ $i = 5 ] && echo; done; wait'; true";
        for script in [restarts, forks].repeat(10) {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]);
            assert_all_end(shell, false);
        }
    }
}

#[cfg(windows)]
#[test]
fn grandchildren_end_too() {
    assert_descendants_end();
}

#[cfg(unix)] // There it depends on the terminal.
#[test]
fn grandchildren_end_too() {
    let status = in_own_process(|| {
        rustix::process::setsid().unwrap();
        assert_descendants_end();
    });
    assert!(status.success());
}

#[cfg(target_os = "linux")]
fn assert_statuses_are_left_to_owners() {
    use std::os::unix::process::CommandExt;
    let rig = Rig::new(ignore);
    let sleeper = || {
        let mut command = Command::new("sh");
        command.args(["-c", "sleep 120; true"]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    };
    for _ in 0..10 {
        rig.order(move |cx| {
            let alone = cx.spawn_process(&mut sleeper()).unwrap();
            let leader = cx.spawn_process(sleeper().process_group(0)).unwrap();
            cx.spawn_process(sleeper().process_group(leader.pid as i32)).unwrap();
            [alone, leader].iter().for_each(|process| cx.kill_process(process.id).unwrap());
        });
        for _ in 0..3 {
            assert!(!expect!(rig, Event::Exit(_, status) => status).success());
        }
    }
}

/// As the first process of a container does, it inherits the orphans.
#[cfg(target_os = "linux")]
fn assert_no_zombies_are_left(test: impl FnOnce()) {
    use rustix::process::{WaitId, WaitIdOptions, getpid, set_child_subreaper, waitid};
    set_child_subreaper(Some(getpid())).unwrap();
    test();
    assert_statuses_are_left_to_owners();
    wait_until(|| waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_err());
}

#[cfg(target_os = "linux")]
#[test]
fn a_program_that_inherits_orphans_reaps_them() {
    let status = in_own_process(|| {
        rustix::process::setsid().unwrap();
        assert_no_zombies_are_left(assert_descendants_end);
    });
    assert!(status.success());
}

#[cfg(target_os = "linux")] // Only there can orphans be found without a group.
#[test]
fn on_a_terminal_they_do_as_well_and_a_child_can_prompt() {
    let status = in_own_process(|| {
        let (mut master, slave) = open_pty();
        rustix::process::setsid().unwrap();
        rustix::process::ioctl_tiocsctty(&slave).unwrap();
        set_signal_action(libc::SIGHUP, libc::SIG_IGN);
        assert_no_zombies_are_left(assert_descendants_end);

        let rig = Rig::new(ignore);
        let mut prompt = Command::new("sh");
        prompt.args(["-c", "stty -echo </dev/tty; read word </dev/tty; echo $word"]);
        prompt.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        rig.order(move |cx| cx.spawn_process(&mut prompt)).unwrap();
        master.write_all(b"secret\n").unwrap();
        assert_eq!(rig.read(7), b"secret\n");
    });
    assert!(status.success());
}

#[cfg(unix)] // It needs a shell.
#[test]
fn a_caller_can_opt_out() {
    let rig = Rig::new(ignore);
    let (input, mut to_grandchild) = io::pipe().unwrap();
    let (mut output, stdout) = io::pipe().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", "sh -c 'echo; exec cat'; true"]).stdin(input).stdout(stdout);
    rig.order(move |cx| cx.spawn_process_with(&mut shell, &ProcessOptions::new().own_group(false))).unwrap();
    read_exactly(&mut output, 1);
    rig.order(|cx| cx.stop());
    rig.join().0.unwrap();
    to_grandchild.write_all(b"alive").unwrap();
    assert_eq!(read_exactly(output, 5), b"alive");
}
