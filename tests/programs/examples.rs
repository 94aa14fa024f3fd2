//! The examples do what they say.

use crate::program::Program;
use crate::{client, world};
use std::io::Write;
use std::process::Command;
use std::time::Instant;

fn output_of(path: &str) -> String {
    Program::start(Command::new(path)).finish(0).0
}

#[test]
fn the_readme_shows_the_echo_example() {
    let (_, code) = include_str!("../../examples/echo.rs").split_once("use maypole").unwrap();
    assert!(include_str!("../../README.md").contains(code));
}

#[test]
fn chat_has_names_rooms_and_private_messages() {
    use std::io::{BufRead, BufReader};
    let mut command = Command::new(env!("CARGO_BIN_EXE_example-chat"));
    command.arg("127.0.0.1:0");
    let mut server = Program::start(command);
    let address = server.listening_on();
    let mut clients = [(); 2].map(|()| BufReader::new(maypole_tests::connect(address)));
    let steps: [(usize, &[u8], &str); 11] = [
        (0, b"\xef\xbb\xbf ann \r\n", "* your name?\n* ann joined lobby\n"),
        (1, b"Ann\n\na b\n", "* your name?\n* Ann is taken\n* a name has 1 to 20 ASCII letters or digits\n"),
        (1, b"bob\nhi\t\xff\n", "* bob joined lobby\n"),
        (1, b"\x1b[A/msg ann secret\nx\xe2\x80\xaeabc\n", &"* not sent: it has control characters\n".repeat(2)),
        (0, b"", "* bob joined lobby\n<bob> hi \u{fffd}\n"),
        (1, b"/join  Den\nunheard\n\xe2\x80\x8b/msg ANN psst\n", "* bob joined den\n"),
        (0, b"", "* bob left\n[bob] psst\n"),
        (0, b"/mgs bob secret\n/msg bob\n", &"* commands: /join ROOM, /msg NAME TEXT, /quit\n".repeat(2)),
        (0, b"/join den\n", "* ann joined den\n"),
        (1, b"", "* ann joined den\n"),
        (1, b"/quit\n", ""),
    ];
    for (client, said, expected) in steps.into_iter().chain([(0, &b""[..], "* bob left\n")]) {
        clients[client].get_mut().write_all(said).unwrap();
        let mut heard = String::new();
        for _ in expected.lines() {
            clients[client].read_line(&mut heard).unwrap();
        }
        assert_eq!(heard, expected);
    }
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
    let mut event_loop = maypole::EventLoop::new().unwrap();
    let player = event_loop.spawn(client::Client::new(&server.listening_on().to_string(), None).unwrap());
    event_loop.with(&player, |player, cx| player.steer(cx, [1, 0])).unwrap();
    let mut world = world::World::default();
    maypole_tests::wait_until(|| {
        event_loop.run_until_with(Instant::now() + world::STEP, &mut world).unwrap();
        let me = event_loop.with(&player, |player, _| player.me).unwrap();
        world.players.len() == 4 && me.and_then(|me| world.players.get(&me)).is_some_and(|me| me.at[0] == 624)
    });
    assert!(std::iter::repeat_with(|| server.line()).take(100).any(|line| line.starts_with("4 players: frames took")));
}

#[cfg(unix)] // Windows cannot send Ctrl-C to one other process.
#[test]
fn threads_reports_until_ctrl_c() {
    let mut program = Program::start(Command::new(env!("CARGO_BIN_EXE_example-threads")));
    assert_eq!(program.line(), "press Ctrl-C to stop\n");
    assert!(program.line().ends_with("finished round 1\n"));
    maypole_tests::send_signal(program.child.id(), libc::SIGINT);
    let (stdout, _) = program.finish(0);
    assert!(stdout.ends_with(&format!("{} reports in all\n", stdout.lines().count())), "{stdout}");
}

#[test]
fn udp_gets_its_three_answers() {
    assert_eq!(output_of(env!("CARGO_BIN_EXE_example-udp")).matches("came back from 127.0.0.1:").count(), 3);
}

fn download(file: &std::path::Path) -> (Program, std::net::TcpStream) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_example-send_file"));
    command.arg(file).arg("127.0.0.1:0");
    let mut server = Program::start(command);
    let client = maypole_tests::connect(server.listening_on());
    client.shutdown(std::net::Shutdown::Write).unwrap();
    (server, client)
}

#[test]
fn send_file_sends_every_byte() {
    let (mut file, bytes) = (tempfile::NamedTempFile::new().unwrap(), maypole_tests::pattern(3 << 20));
    file.write_all(&bytes).unwrap();
    assert!(maypole_tests::read_all(download(file.path()).1) == bytes);
}

#[cfg(target_os = "linux")] // It looks in /proc.
#[test]
#[ignore = "it takes a while; scripts/test-platforms runs it"]
fn send_file_sends_10_gb_in_under_16_mib() {
    let (file, len) = (tempfile::NamedTempFile::new().unwrap(), 10_000_000_000);
    file.as_file().set_len(len).unwrap();
    let (server, client) = download(file.path());
    let mut client = std::io::BufReader::with_capacity(1 << 20, client);
    assert_eq!(std::io::copy(&mut client, &mut std::io::sink()).unwrap(), len);
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let peak_kib: u32 = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    println!("the peak was {peak_kib} KiB");
    assert!(peak_kib < 16 * 1024);
}

#[test]
fn run_and_watch_prefixes_output_and_restarts_on_a_change() {
    let (folder, mut command) =
        (tempfile::tempdir().unwrap(), Command::new(env!("CARGO_BIN_EXE_example-run_and_watch")));
    command.arg("--watch").arg(folder.path()).args([env!("CARGO_BIN_EXE_puppet"), "say=hello", "err=oops", "exit=3"]);
    let mut runner = Program::start(command);
    for round in 0..2 {
        let mut lines = [(); 3].map(|()| runner.line());
        lines[..2].sort();
        assert!(lines[..2] == ["err | oops\n", "out | hello\n"] && lines[2].ends_with(": 3\n"), "{lines:?}");
        std::fs::File::create(folder.path().join(format!("file{round}"))).unwrap();
        assert!(runner.line().ends_with(&format!("file{round}\"\n")));
    }
}

#[test]
fn run_and_watch_takes_its_own_output_for_no_change() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log.txt");
    let mut command = Command::new(env!("CARGO_BIN_EXE_example-run_and_watch"));
    command.arg("--watch").arg(folder.path()).args([env!("CARGO_BIN_EXE_puppet"), "say=hello"]);
    let mut runner = command.stdout(std::fs::File::create(&log).unwrap()).spawn().unwrap();
    let read = || std::fs::read_to_string(&log).unwrap();
    maypole_tests::wait_until(|| read().contains("--- exit"));
    std::fs::File::create(folder.path().join("source")).unwrap();
    maypole_tests::wait_until(|| read().contains("--- changed"));
    runner.kill().and_then(|()| runner.wait()).unwrap();
    assert!(!read().contains("log.txt"), "{}", read());
}

#[cfg(unix)] // Windows cannot send Ctrl-C to one other process.
#[test]
fn run_and_watch_kills_a_command_that_is_still_running() {
    let (folder, mut command) =
        (tempfile::tempdir().unwrap(), Command::new(env!("CARGO_BIN_EXE_example-run_and_watch")));
    command.arg("--watch").arg(folder.path()).args([env!("CARGO_BIN_EXE_puppet"), "leave=hang", "say=up", "hang"]);
    let mut runner = Program::start(command);
    assert_eq!(runner.line(), "out | up\n");
    std::fs::File::create(folder.path().join("file")).unwrap();
    assert!(runner.line().starts_with("--- changed: ") && runner.line().contains("SIGKILL"));
    assert_eq!(runner.line(), "out | up\n");
    maypole_tests::send_signal(runner.child.id(), libc::SIGINT);
    runner.finish(0);
}

#[cfg(unix)] // Windows has no such signal.
#[test]
fn run_and_watch_leaves_no_child_behind_on_a_hangup() {
    let folder = tempfile::tempdir().unwrap();
    let (output, stdout) = std::io::pipe().unwrap();
    // The children inherit this end as descriptor 3, so it closes when the last of them has gone.
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$@" 3>&1"#, "sh", env!("CARGO_BIN_EXE_example-run_and_watch"), "--watch"]);
    command.arg(folder.path()).args([env!("CARGO_BIN_EXE_puppet"), "leave=hang", "say=up", "hang"]).stdout(stdout);
    let mut runner = command.spawn().unwrap();
    drop(command);
    assert_eq!(maypole_tests::read_exactly(&output, 9), b"out | up\n");
    maypole_tests::send_signal(runner.id(), libc::SIGHUP);
    assert!(runner.wait().unwrap().success());
    let rig = maypole_tests::Rig::new(maypole_tests::ignore);
    rig.order(|cx| cx.open_pipe(output)).unwrap();
    maypole_tests::expect!(rig, maypole_tests::Event::Eof(_));
}
