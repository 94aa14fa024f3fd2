//! `--record` and `--replay`, and the example that uses the same.

use crate::chat::Member;
use crate::program::{Program, chat, echo, is_under_wine, new_path};
use maypole_tests::*;
use std::io::Write;
use std::process::Command;

#[test]
fn the_chat_replays_with_the_same_timeline_while_its_port_is_taken() {
    let (_folder, path) = new_path("run.rec");
    let (server, address) = Program::serve(chat(&["--record", &path]));
    let (mut ann, mut bob) = (Member::join(address, "ann"), Member::join(address, "bob"));
    ann.hears("* bob joined");
    ann.send("hello \x1b[31m\n");
    bob.line();
    bob.send("/history 1\n");
    bob.line();
    drop((ann, bob));
    assert_eq!(server.stop(), "");

    let (_listener, taken) = listener();
    let replay =
        |flags: &[&str]| Program::start(chat(&[&["--replay", &path, "--listen", &taken.to_string()], flags].concat()));
    let (timeline, log) = replay(&[]).finish(0);
    assert!(
        log.is_empty() && timeline.contains(r"<ann> hello") && timeline.contains("on_signal(SIGINT)"),
        "{timeline}"
    );
    assert!(!timeline.contains('\x1b') && !timeline.contains("listening on"));
    assert_eq!(replay(&[]).finish(0).0, timeline);
    assert_eq!(
        replay(&["--stop-at", "2"]).finish(0).0.lines().collect::<Vec<_>>(),
        timeline.lines().take(2).collect::<Vec<_>>()
    );
    let (_, difference) = replay(&["--history", "0"]).finish(1);
    assert!(
        difference.contains("in Shard::on_message: expected a write of") && difference.contains("no earlier lines"),
        "{difference}"
    );
}

#[test]
fn tls_replays_without_the_key_and_the_file_has_none() {
    let (_folder, path) = new_path("run.rec");
    let with_key = |files: &Certificates, mode| {
        let mut command = echo(&[mode, &path]);
        command.arg("--tls-cert").arg(files.path("cert")).arg("--tls-key").arg(files.path("key"));
        command
    };
    let files = Certificates::default();
    let (server, address) = Program::serve(with_key(&files, "--record"));
    let mut client = files.secure(connect(address));
    client.write_all(b"a secret").unwrap();
    assert_eq!(read_exactly(&mut client, 8), b"a secret");
    drop(client);
    server.stop();
    let key = maypole_handlers::tls::read_key(files.path("key")).unwrap();
    std::fs::remove_file(files.path("key")).unwrap();
    let (timeline, _) = Program::start(with_key(&files, "--replay")).finish(0);
    assert!(timeline.contains(r#"Echo::on_read(stream 1, 8 B "a secret")"#), "{timeline}");
    let recording = std::fs::read(&path).unwrap();
    assert!(!key.secret_der()[16..48].chunks(16).any(|part| recording.windows(16).any(|window| window == part)));
}

#[test]
fn what_a_killed_server_has_served_is_in_its_recording() {
    if is_under_wine() {
        return;
    }
    let (_folder, path) = new_path("run.rec");
    let (mut server, address) = Program::serve(echo(&["--record", &path]));
    let mut client = connect(address);
    client.write_all(b"last words").unwrap();
    read_exactly(&mut client, 10);
    wait_until(|| std::fs::read(&path).unwrap().windows(10).any(|window| window == b"last words"));
    server.child.kill().unwrap();
    let (timeline, log) = Program::start(echo(&["--replay", &path])).finish(0);
    assert!(timeline.contains("last words") && log.contains("the recording breaks off here"), "{log}");
}

#[test]
fn what_cannot_be_recorded_or_read_is_refused_at_the_start() {
    let (_folder, path) = new_path("run.rec");
    let refusal = |command, code| Program::start(command).finish(code).1;

    assert!(refusal(chat(&["--record", &path, "--nats", "nats://127.0.0.1"]), 2).contains("--nats"));
    assert!(refusal(echo(&["--replay", &path]), 1).contains("cannot replay"));
    std::fs::write(&path, "precious").unwrap();
    assert!(refusal(echo(&["--record", &path]), 1).contains("cannot record to"));
    assert!(refusal(echo(&["--replay", &path]), 1).contains("it is not a maypole recording"));
}

#[test]
fn the_example_crashes_the_same_way_again_and_not_once_it_is_fixed() {
    let (_folder, path) = new_path("run.rec");
    let example = |mode: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_example-replay"));
        command.args([mode, &path]).env("RUST_BACKTRACE", "0");
        Program::start(command)
    };
    let crash = example("record").finish(1).1;
    assert!(crash.contains("Shop::on_message panicked"), "{crash}");
    let (timeline, again) = example("replay").finish(1);
    assert!(timeline.contains("FAILED") && again.lines().last() == crash.lines().last());
    assert!(!example("fixed").finish(0).0.contains("FAILED"));
}

#[test]
fn counters_and_metrics_come_out_the_same() {
    let (_folder, path) = new_path("run.rec");
    let flags = ["--stats", "10ms", "--metrics", "0", "--idle-timeout", "50ms"];
    let (mut server, address) = Program::serve(echo(&[&["--record", &path], &flags[..]].concat()));
    let mut scraper = connect(server.listening_on());
    read_all(connect(address));
    scraper.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
    assert!(String::from_utf8(read_all(scraper)).unwrap().contains("maypole_handlers"));
    server.stop();
    let (timeline, _) = Program::start(echo(&[&["--replay", &path], &flags[..]].concat())).finish(0);
    assert!(timeline.contains("turns=") && timeline.contains("200 OK"), "{timeline}");
}

#[test]
fn a_recording_keeps_to_the_limit_that_it_is_given() {
    let (_folder, path) = new_path("run.rec");
    let (server, address) = Program::serve(echo(&["--record", &path, "--record-limit", "1MiB"]));
    assert_streams_back(connect(address), 4 * MIB);
    assert!(server.stop().contains("it has reached its limit of 1048576 bytes"));
    assert!(std::fs::metadata(&path).unwrap().len() <= MIB as u64);
}

#[cfg(unix)] // The recorded server watched Unix's signals.
#[test]
fn a_recording_of_format_1_replays_through_a_shutdown_under_traffic() {
    if crate::program::is_under_wine() {
        return;
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/chat-format-1.rec");
    let (timeline, _) = Program::start(chat(&["--replay", path])).finish(0);
    assert!(timeline.contains("<ann> hello") && timeline.contains("Hub::on_stop"), "{timeline}");
}

#[test]
fn a_chat_with_a_page_replays_format_1_whole_though_it_now_writes_otherwise() {
    let (_folder, path) = new_path("run.rec");
    let (server, address) = Program::serve(chat(&["--record", &path, "--web", "0"]));
    let mut ann = Member::join(address, "ann");
    ann.send("hello\n/history 1\n");
    ann.line();
    drop(ann);
    server.stop();
    let replay = || Program::start(chat(&["--replay", &path, "--web", "0", "--history", "0"]));
    replay().finish(1);
    // The formats have the same entries.
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[18] = 1;
    std::fs::write(&path, bytes).unwrap();
    let (timeline, log) = replay().finish(0);
    assert!(timeline.contains("Hub::on_stop") && log.contains("output is not checked"), "{log}");
}

#[test]
fn a_start_that_fails_leaves_no_recording_in_the_way() {
    let (_folder, path) = new_path("run.rec");
    let (_listener, taken) = listener();
    Program::start(echo(&["--record", &path, "--listen", &taken.to_string()])).finish(1);
    Program::serve(echo(&["--record", &path])).0.stop();
}

#[cfg(target_os = "linux")] // It needs `/dev/full` and `/dev/stdin`.
#[test]
fn a_lost_timeline_is_an_error_a_closed_pipe_is_none_and_handlers_are_not_read_from_a_pipe() {
    for threads in ["1", "2"] {
        let (_folder, path) = new_path("run.rec");
        Program::serve(echo(&["--record", &path, "--threads", threads])).0.stop();
        let replay = |path: &str| echo(&["--replay", path, "--threads", threads]);
        let full = replay(&path).stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
        assert!(!full.status.success() && String::from_utf8_lossy(&full.stderr).contains("cannot write its timeline"));
        let closed = replay(&path).stdout(std::io::pipe().unwrap().1).output().unwrap();
        assert!(closed.status.success() && closed.stderr.is_empty(), "{closed:?}");
        let missing = replay("none.rec").output().unwrap();
        assert!(String::from_utf8_lossy(&missing.stderr).contains("cannot open it"), "{missing:?}");

        // Windows has no `/dev/stdin`.
        if crate::program::is_under_wine() {
            continue;
        }
        for mut command in [replay("/dev/stdin"), crate::program::reader(&["/dev/stdin"])] {
            let (input, mut pipe) = std::io::pipe().unwrap();
            pipe.write_all(&std::fs::read(&path).unwrap()).unwrap();
            drop(pipe);
            let piped = command.stdin(input).output().unwrap();
            let is_refused = String::from_utf8_lossy(&piped.stderr).contains("save it to a file");
            assert_eq!((piped.status.success(), is_refused), (threads == "1", threads == "2"), "{piped:?}");
        }
    }
}
