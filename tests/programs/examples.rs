//! The examples do what they say.

use crate::program::Program;
use std::process::Command;

fn output_of(path: &str) -> String {
    let (status, stdout, stderr) = Program::start(Command::new(path)).finish();
    assert!(status.success(), "{status}: {stderr}");
    stdout
}

#[test]
fn the_readme_shows_the_echo_example() {
    let (_, code) = include_str!("../../examples/echo.rs").split_once("use maypole").unwrap();
    assert!(include_str!("../../README.md").contains(code));
}

#[test]
fn timers_counts_down_and_stops() {
    assert_eq!(output_of(env!("CARGO_BIN_EXE_example-timers")), "5\n4\n3\n2\n1\nno tick for 250ms: done\n");
}

#[test]
fn many_requests_gets_every_answer() {
    let output = output_of(env!("CARGO_BIN_EXE_example-many_requests"));
    assert!((1..=50).all(|request| output.lines().any(|line| line == format!("{request}0 ms: done"))), "{output}");
}

#[cfg(unix)] // Windows cannot send Ctrl-C to one other process.
#[test]
fn threads_reports_until_ctrl_c() {
    let mut program = Program::start(Command::new(env!("CARGO_BIN_EXE_example-threads")));
    assert_eq!(program.line(), "press Ctrl-C to stop\n");
    assert!(program.line().ends_with("finished round 1\n"));
    maypole_tests::send_signal(program.child.id(), libc::SIGINT);
    let (status, stdout, _) = program.finish();
    assert!(status.success() && stdout.ends_with(&format!("{} reports in all\n", stdout.lines().count())), "{stdout}");
}
