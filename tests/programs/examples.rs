//! The examples do what they say.

use crate::program::Program;
use std::io::{BufRead, BufReader, Write};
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

#[test]
fn async_echo_returns_every_byte() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_example-async_echo"));
    command.arg("127.0.0.1:0");
    let mut server = Program::start(command);
    maypole_tests::assert_streams_back(maypole_tests::connect(server.listening_on()), 4 << 20);
}

#[test]
fn supervised_restarts_its_worker_and_then_gives_up() {
    let expected = "worker started\n100 / 5 = 20\n100 / 0: the request was dropped without a reply\nworker started\n100 / 4 = 25\n\
        100 / 0: the request was dropped without a reply\ngave up after 1 restart: supervised::Divider::on_message panicked: attempt to divide by zero\n";
    assert_eq!(output_of(env!("CARGO_BIN_EXE_example-supervised")).replace("example_", ""), expected);
}

#[test]
fn game_moves_a_player_among_its_bots_and_prints_frame_times() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_example-game"));
    command.args(["serve", "127.0.0.1:0", "--bots", "3"]);
    let mut server = Program::start(command);
    let mut player = maypole_tests::connect(server.listening_on());
    player.write_all(b"1 0\r\n").unwrap();
    let mut lines = BufReader::new(&player).lines().map(Result::unwrap);
    let me = lines.next().unwrap().strip_prefix("you ").unwrap().to_owned();
    let at_the_right_edge = format!(",{me} 624 ");
    assert!(lines.take(3600).any(|world| world.contains(&at_the_right_edge) && world.matches(',').count() == 4));
    assert!(std::iter::repeat_with(|| server.line()).take(100).any(|line| line.starts_with("4 players: frames took")));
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
