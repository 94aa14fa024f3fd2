//! `--flight-recorder`, `maypole-recording`, and the example that uses the same.

use crate::chat::Member;
use crate::program::{Program, chat, echo, is_under_wine, new_path, reader};
use maypole_tests::*;
use serde_json::Value;
use std::collections::BTreeSet;
use std::io::Write;
use std::process::Command;

#[test]
fn the_chat_replays_its_last_part_on_two_threads() {
    let (parent, folder) = new_path("flight");
    let flags = ["--threads", "2", "--history", "5", "--record-limit", "128KiB"];
    let (server, address) = Program::serve(chat(&[&flags[..], &["--flight-recorder", &folder]].concat()));
    let mut ann = Member::join(address, "ann");
    let mut bob = Member::join(address, "bob");
    ann.hears("* bob joined");
    for number in 0..1000 {
        ann.send(format!("line {number} \"\x1b[31m\n"));
        bob.line();
    }
    bob.send("/history 1\n");
    bob.line();
    assert_eq!(server.stop(), "");

    let (timeline, log) = Program::start(chat(&[&flags[..], &["--replay", &folder]].concat())).finish(0);
    assert!(log.is_empty() && timeline.contains("<ann> line 999") && !timeline.contains("line 0 "), "{log}{timeline}");
    for handler in ["Hub::", "Shard::"] {
        assert!(
            timeline.contains(handler)
                && !timeline.lines().any(|line| line.contains(handler) && line.ends_with("not replayed"))
        );
    }
    let (printed, _) = Program::start(reader(&[&folder])).finish(0);
    assert_eq!(
        printed,
        timeline.replace(", not replayed", "") + "the recording is whole: it ends with its program's loops\n"
    );
    assert!(!printed.contains('\x1b'));

    let trace = parent.path().join("trace.json").display().to_string();
    Program::start(reader(&[&folder, "--trace", &trace])).finish(0);
    let trace: Value = serde_json::from_slice(&std::fs::read(trace).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let shards =
        events.iter().filter(|event| event["args"]["name"].as_str().is_some_and(|name| name.starts_with("Shard")));
    assert_eq!(shards.map(|event| event["pid"].as_u64().unwrap()).collect::<BTreeSet<_>>(), [1, 2].into());
    let callbacks = printed.lines().filter(|line| line.contains("::on_")).count();
    assert_eq!(events.iter().filter(|event| event["ph"] == "X").count(), callbacks);
}

#[test]
fn a_run_that_was_killed_replays_after_a_restart() {
    if is_under_wine() {
        return;
    }
    let (_parent, folder) = new_path("flight");
    let say = |word: &str| {
        let (server, address) = Program::serve(echo(&["--flight-recorder", &folder]));
        let mut client = connect(address);
        client.write_all(word.as_bytes()).unwrap();
        wait_until(|| String::from_utf8(reader(&[&folder]).output().unwrap().stdout).unwrap().contains(word));
        server
    };
    drop(say("first"));
    say("second").stop();
    let (timeline, log) = Program::start(echo(&["--replay", &folder, "--run", "1"])).finish(0);
    assert!(
        timeline.contains("first") && !timeline.contains("second") && log.contains("breaks off"),
        "{timeline}{log}"
    );
    assert!(Program::start(echo(&["--replay", &folder])).finish(0).0.contains("second"));
    assert!(Program::start(reader(&[&folder, "--run", "1"])).finish(0).0.contains("breaks off"));
    assert!(Program::start(reader(&[&folder, "--run", "2"])).finish(1).1.contains("it has no run 2"));
    Program::start(echo(&["--flight-recorder", &folder, "--run", "1"])).finish(2);
}

#[test]
fn a_start_that_fails_is_no_run() {
    let (_parent, folder) = new_path("flight");
    let (server, address) = Program::serve(chat(&["--threads", "2", "--flight-recorder", &folder]));
    Member::join(address, "ann").asks("/quit", "* goodbye");
    server.stop();
    let (_holder, taken) = listener();
    let again = chat(&["--threads", "2", "--flight-recorder", &folder, "--listen", &taken.to_string()]);
    Program::start(again).finish(1);
    let (printed, _) = Program::start(reader(&[&folder])).finish(0);
    assert!(printed.contains("goodbye"), "{printed}");
}

#[test]
fn a_full_disk_harms_no_client_and_is_no_pass() {
    if is_under_wine() {
        return;
    }
    for flag in ["--record", "--flight-recorder"] {
        let (_parent, path) = new_path("flight");
        let mut limited = Command::new("sh");
        limited.args(["-c", r#"ulimit -f 64 && exec "$@""#, "sh"]).arg(echo(&[]).get_program()).args([flag, &path]);
        let (server, address) = Program::serve(limited);
        let client = connect(address);
        assert_echoes(&client);
        wait_until(|| String::from_utf8(reader(&[&path]).output().unwrap().stdout).unwrap().contains("on_read"));
        assert_streams_back(client, MIB);
        wait_until(|| String::from_utf8(reader(&[&path]).output().unwrap().stdout).unwrap().contains("ended early"));
        drop(server);
        let (_, error) = Program::start(echo(&["--replay", &path])).finish(1);
        assert!(error.contains("ended early, while the run went on: cannot write it: File too large"), "{error}");
    }
}

#[test]
fn a_run_that_could_write_nothing_is_not_taken_for_the_run_before() {
    if is_under_wine() {
        return;
    }
    let (_parent, folder) = new_path("flight");
    for blocks in ["unlimited", "0"] {
        let mut limited = Command::new("sh");
        limited.args(["-c", &format!(r#"ulimit -f {blocks} && exec "$@""#), "sh"]).arg(echo(&[]).get_program());
        limited.args(["--flight-recorder", &folder]);
        let (server, address) = Program::serve(limited);
        assert_echoes(&connect(address));
        server.stop();
    }
    let (_, error) = Program::start(echo(&["--replay", &folder])).finish(1);
    assert!(error.contains("it could write nothing"), "{error}");
    Program::start(echo(&["--replay", &folder, "--run", "1"])).finish(0);
}

#[test]
fn format_1_is_printed_whole_and_other_files_are_refused() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/chat-format-1.rec");
    let (printed, _) = Program::start(reader(&[path])).finish(0);
    for text in ["is accepted from 127.0.0.1", "a read of", "<ann> hello", "  SIG", "the recording is whole"] {
        assert!(printed.contains(text), "{text}: {printed}");
    }
    assert!(Program::start(reader(&[file!()])).finish(1).1.contains("cannot read"));
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    assert!(Program::start(reader(&[manifest])).finish(1).1.contains("it is not a maypole recording"));
}

#[test]
fn the_example_replays_its_crash() {
    let (_parent, folder) = new_path("flight");
    let run = |mode: &str| {
        let mut example = Command::new(env!("CARGO_BIN_EXE_example-flight_recorder"));
        example.args([mode, &folder]);
        crate::program::ended_with(1, example.output().unwrap())
    };
    let (_, crash) = run("record");
    let (timeline, replayed) = run("replay");
    assert!(
        crash.contains("a seat was sold twice") && crash.lines().last() == replayed.lines().last(),
        "{crash}{replayed}"
    );
    assert!(timeline.contains("loop 1  Seller::on_read") && !timeline.contains("on_accept"), "{timeline}");
}
