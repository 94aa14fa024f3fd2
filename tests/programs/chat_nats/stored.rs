//! What NATS keeps: private messages, the data of format 1, and what is left after a power cut.

use super::rig::*;
use maypole_tests::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

/// That of `TOKEN`.
const SESSION: &str = "9f9f5111f7b27a781f1f1ddde5ebc2dd";
const LOBBY: &str = "4b5dc076e7b9c122b3c89121a9710fc7";
/// The mark of a shutdown, in Base64.
const SHUT_DOWN: &str = "eyJmb3JtYXQiOjIsInNlcnZlciI6MCwidGlja2V0IjowLCJib2R5IjoibWFyayJ9";

pub fn count(nats: &JetStream, stream: &str) -> u64 {
    stream_info(&nats.server, stream)["state"]["messages"].as_u64().unwrap()
}

fn append(nats: &JetStream, subject: &str, record: Value) {
    let answer = nats.server.request(&format!("maypole-chat.stored.{subject}"), &record.to_string());
    assert!(!answer.contains("error"), "{answer}");
}

fn store_only(nats: &JetStream, subjects: &str) {
    change_stream(&nats.server, "MAYPOLE_CHAT", "subjects", [format!("maypole-chat.stored.{subjects}")]);
}

/// A client that gets the next record of lines, with what NATS says to it.
fn listen_for_a_line(nats: &JetStream) -> (TcpStream, impl Iterator<Item = String> + use<>) {
    let mut client = connect(([127, 0, 0, 1], nats.server.port).into());
    write!(client, "CONNECT {{}}\r\nSUB maypole-chat.stored.lines.> 1\r\nUNSUB 1 1\r\nPING\r\n").unwrap();
    let mut heard = BufReader::new(client.try_clone().unwrap()).lines().map(Result::unwrap);
    heard.find(|line| line == "PONG");
    (client, heard)
}

fn lines(format: u32, ticket: u64, log: Value, author: Value, texts: &[&str]) -> Value {
    let lines = json!({ "log": log, "speaker": 1, "author": author, "to": null, "seconds": 5, "texts": texts });
    json!({ "format": format, "server": 7, "ticket": ticket, "body": { "lines": lines } })
}

#[test]
#[ignore = "needs nats-server"]
fn a_private_text_is_kept_only_for_a_session_until_that_ends_and_for_an_hour_at_most() {
    let nats = JetStream::new();
    let [one, other] = [(); 2].map(|()| nats.chat(&[]));
    let mut ann = one.member("ann");
    let mut bob = other.member("bob");
    ann.send("/msg bob psst\n");
    bob.hears("[ann] psst");
    wait_until(|| count(&nats, "MAYPOLE_CHAT_PRIVATE") == 0);

    let (cat, _, at) = other.session("cat", "");
    ann.hears("* bob joined\n* cat joined");
    ann.send("/msg cat psst\n");
    news(&mut ann);
    drop(cat);
    let later = nats.chat(&[]);
    let (cat, missed, _) = later.session("cat", &at);
    assert_eq!(numbered(&missed), ["0 [ann] psst"]);
    assert_eq!(stream_info(&nats.server, "MAYPOLE_CHAT_PRIVATE")["config"]["max_age"], 3_600_000_000_000_u64);
    let log = nats.folder.path().join("jetstream/$G/streams/MAYPOLE_CHAT/msgs/1.blk");
    let log = String::from_utf8_lossy(&std::fs::read(log).unwrap()).into_owned();
    assert!(log.contains(SESSION) && !log.contains("psst"));

    assert_eq!(count(&nats, "MAYPOLE_CHAT_PRIVATE"), 1);
    cat.send("/send 1 /quit\n");
    wait_until(|| count(&nats, "MAYPOLE_CHAT_PRIVATE") == 0);
}

#[test]
#[ignore = "needs nats-server"]
fn a_record_that_nats_has_stored_twice_or_a_session_has_sent_twice_comes_once() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let author = json!([{ "id": SESSION, "start": 3 }, 1]);
    let records = [(1, json!(null), "one"), (1, json!(null), "one"), (2, author.clone(), "two"), (3, author, "two")];
    for (ticket, author, text) in records {
        append(&nats, &format!("lines.room.{LOBBY}"), lines(2, ticket, json!({ "room": "lobby" }), author, &[text]));
    }
    assert_eq!(news(&mut ann), ["one", "two"]);
}

#[test]
#[ignore = "needs nats-server"]
fn format_1_opens_whole_with_its_ids_and_its_private_texts_go_an_hour_later() {
    let nats = JetStream::new();
    create_log_of_format_1(&nats.server);
    let holder = json!({ "member": 1, "name": "bob", "room": "lobby", "session": null });
    let claim =
        json!({ "format": 1, "server": 7, "ticket": 1, "body": { "name": { "key": "bob", "holder": holder } } });
    append(&nats, "state.name.81b637d8fcd2c6da6359e6963113a117", claim);
    let room = lines(1, 2, json!({ "room": "lobby" }), json!(null), &["<bob> one", "<bob> two"]);
    append(&nats, &format!("lines.room.{LOBBY}"), room);
    append(
        &nats,
        &format!("lines.session.{SESSION}"),
        lines(1, 3, json!({ "session": SESSION }), json!(null), &["[bob] psst"]),
    );

    for _ in 0..2 {
        let server = nats.chat(&[]);
        let (_ann, missed, _) = server.session("ann", "1128");
        assert_eq!(missed[2..], ["#1129 5 0 <bob> two", "#1192 5 0 [bob] psst"]);
        assert_eq!(history(&mut server.member("bob"), 9)[1..], ["<bob> one", "<bob> two"]);
        assert_eq!(server.stop(), "");
    }

    let mut config = stream_info(&nats.server, "MAYPOLE_CHAT")["config"].take();
    assert_eq!(config["max_bytes"], 64 * MIB);
    config["description"] = r#"{"format":2,"first_id":1000,"since":5}"#.into();
    api(&nats.server, "STREAM.UPDATE.MAYPOLE_CHAT", config);
    let _server = nats.chat(&[]);
    let is_stored =
        |sequence: u64| api(&nats.server, "STREAM.MSG.GET.MAYPOLE_CHAT", json!({ "seq": sequence }))["error"].is_null();
    wait_until(|| !is_stored(3));
    assert!(is_stored(2));
}

#[test]
#[ignore = "needs nats-server"]
fn after_a_power_cut_the_loss_is_shown_and_names_and_ids_hold() {
    let mut nats = JetStream::new();
    let [one, other] = [(); 2].map(|()| nats.chat(&[]));
    let mut ann = one.member("ann");
    let synced = Snapshot::of(nats.folder.path());
    ann.asks("/join den", "* you are now in den");
    let mut bob = other.member("bob");
    bob.asks("/join den", "* you are now in den");
    ann.hears("* bob joined");
    for number in 0..30 {
        ann.send(format!("unsynced {number}\n"));
        bob.hears(&format!("<ann> unsynced {number}"));
    }
    let (cat, _, at) = other.session("cat", "");
    drop(cat);

    nats.server.kill();
    synced.restore();
    nats.start_again();
    for member in [&mut ann, &mut bob] {
        member.hears("* lines may be missing here, since NATS no longer had them for this server");
    }
    let later = nats.chat(&[]);
    let mut dan = later.member("dan");
    wait_until(|| {
        dan.send("/rooms\n");
        news(&mut dan).contains(&"* rooms: den (2), lobby (1)".into())
    });
    dan.send("missed\n");
    news(&mut dan);
    for server in [&other, &later] {
        let (_cat, missed, _) = server.session("cat", &at);
        assert!(numbered(&missed).contains(&"0 <dan> missed"), "{missed:?}");
    }
    ann.send("after\n");
    until(&mut bob, "<ann> after");
}

/// Whether a session that resumes on a new server is told of a gap.
fn shows_gap(nats: &JetStream, at: &str) -> bool {
    nats.chat(&[]).session("cat", at).1.contains(&"= gap".into())
}

#[test]
#[ignore = "needs nats-server"]
fn a_power_cut_that_takes_nats_and_every_server_is_shown() {
    let mut nats = JetStream::new();
    let [one, other] = [(); 2].map(|()| nats.chat(&[]));
    let (_, _, at) = other.session("cat", "");
    // The one that is left must undo the mark of the shutdown, although it has no members.
    other.stop();
    let is_running = |mark: &Value| mark["message"]["hdrs"].is_string() && mark["message"]["data"] != SHUT_DOWN;
    let last_mark = json!({ "last_by_subj": "maypole-chat.stored.state.mark" });
    wait_until(|| is_running(&api(&nats.server, "STREAM.MSG.GET.MAYPOLE_CHAT", last_mark.clone())));
    let synced = Snapshot::of(nats.folder.path());
    let mut ann = one.member("ann");
    ann.send("unsynced\n");
    news(&mut ann);

    drop(one);
    nats.server.kill();
    synced.restore();
    nats.start_again();
    assert!(shows_gap(&nats, &at));
}

#[test]
#[ignore = "needs nats-server"]
fn no_gap_is_shown_if_nats_has_outlived_the_servers_or_they_had_shut_down() {
    let mut nats = JetStream::new();
    let (_, _, at) = nats.chat(&[]).session("cat", "");
    assert!(!shows_gap(&nats, &at));

    nats.chat(&[]).stop();
    nats.server.kill();
    nats.start_again();
    assert!(!shows_gap(&nats, &at));
}

#[test]
#[ignore = "needs nats-server"]
fn no_gap_is_shown_if_a_server_has_outlived_nats_and_found_nothing_lost() {
    let mut nats = JetStream::new();
    let survivor = nats.chat(&[]);
    let (_cat, _, at) = survivor.session("cat", "");
    nats.server.kill();
    nats.start_again();
    assert!(!shows_gap(&nats, &at));
}

#[test]
#[ignore = "needs nats-server"]
fn a_session_that_resumes_across_a_loss_gets_one_gap_and_each_kept_line_once() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    ann.send("seen\n");
    news(&mut ann);
    let (cat, _, at) = server.session("cat", "");
    drop(cat);
    // More than a page.
    let mut texts = Vec::from_iter((0..60).map(|number| format!("{number} {}", "x".repeat(500))));
    ann.send(texts.join("\n") + "\n");
    news(&mut ann);
    append(&nats, "state.lost", json!({ "format": 2, "server": 7, "ticket": 0, "body": { "lost": 0 } }));
    ann.send("after\n");
    news(&mut ann);
    texts.push("after".into());
    let expected = Vec::from_iter(texts.iter().map(|text| format!("0 <ann> {text}")));

    for server in [&server, &nats.chat(&[])] {
        let (_cat, missed, _) = server.session("cat", &at);
        assert_eq!(missed.iter().filter(|line| *line == "= gap").count(), 1);
        assert_eq!(numbered(&missed), expected);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_change_of_a_name_whose_last_claim_nats_has_lost_is_made_all_the_same() {
    let mut nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let synced = Snapshot::of_part(nats.folder.path(), "jetstream/$G/streams/MAYPOLE_CHAT_NAMES");
    ann.asks("/join den", "* you are now in den");

    // The request is on its way when the power goes.
    nats.server.signal(libc::SIGSTOP);
    ann.send("/join attic\n");
    std::thread::sleep(200 * MS);
    nats.server.kill();
    synced.restore();
    nats.start_again();
    ann.hears("* you are now in attic");
    nats.chat(&[]).member("bob").asks("/rooms", "* rooms: attic (1), lobby (1)");
}

#[test]
#[ignore = "needs nats-server"]
fn a_leave_that_another_server_announces_first_has_that_place() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let bob = server.member("bob");
    // His own server cannot free his name now.
    change_stream(&nats.server, "MAYPOLE_CHAT_NAMES", "deny_delete", true);
    bob.send("/msg ann bye\n/quit\n");
    ann.hears("* bob joined\n[bob] bye");
    news(&mut ann);

    let release = json!({ "key": "bob", "holder": null, "revision": 2 });
    server.signal(libc::SIGSTOP);
    append(&nats, "state.names.3", json!({ "format": 2, "server": 7, "ticket": 0, "body": { "name": release } }));
    append(&nats, &format!("lines.room.{LOBBY}"), lines(2, 1, json!({ "room": "lobby" }), json!(null), &["later"]));
    server.signal(libc::SIGCONT);
    ann.hears("* bob left\nlater");
}

#[test]
#[ignore = "needs nats-server"]
fn a_member_who_has_left_does_not_come_back_with_a_claim_that_nats_still_has() {
    let mut nats = JetStream::new();
    let [one, other] = [(); 2].map(|()| nats.chat(&[]));
    let mut ann = one.member("ann");
    let mut bob = other.member("bob");
    let synced = Snapshot::of_part(nats.folder.path(), "jetstream/$G/streams/MAYPOLE_CHAT_NAMES");
    bob.asks("/quit", "* goodbye");
    ann.hears("* bob joined\n* bob left");

    nats.server.kill();
    synced.restore();
    nats.start_again();
    ann.asks("/join lobby\n/nick amy", "* you are already in lobby\n* you are now known as amy");
    let _bob = other.member("bob");
    assert_eq!(news(&mut ann), ["* bob joined"]);
}

#[test]
#[ignore = "needs nats-server"]
fn the_release_of_a_former_name_is_not_taken_for_the_members_leave() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let mut bob = server.member("bob");
    // His own server cannot free either name now.
    change_stream(&nats.server, "MAYPOLE_CHAT_NAMES", "deny_delete", true);
    bob.asks("/nick eve", "* you are now known as eve");
    bob.send("/msg ann bye\n/quit\n");
    ann.hears("* bob joined\n* bob is now known as eve\n[eve] bye");
    news(&mut ann);

    let release = |key: &str, revision: u64| {
        let change = json!({ "key": key, "holder": null, "revision": revision });
        append(&nats, "state.names.3", json!({ "format": 2, "server": 7, "ticket": 0, "body": { "name": change } }));
    };
    release("bob", 2);
    append(&nats, &format!("lines.room.{LOBBY}"), lines(2, 1, json!({ "room": "lobby" }), json!(null), &["between"]));
    release("eve", 3);
    ann.hears("between\n* eve left");
}

#[test]
#[ignore = "needs nats-server"]
fn a_server_that_lacks_records_which_a_session_has_not_seen_confirms_none_of_its_lines() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let (mut cat, first, before) = server.session("cat", "");
    cat.send("/send 1 /msg cat pay\n");
    until(&mut cat, "= ok 1");
    let last = stream_info(&nats.server, "MAYPOLE_CHAT")["state"]["last_seq"].take();
    let (_, _, after) = server.session("cat", &before);
    // So the log's limits do.
    api(&nats.server, "STREAM.MSG.DELETE.MAYPOLE_CHAT", json!({ "seq": last }));
    let start = |lines: &[String]| lines[0].split(' ').nth(2).unwrap().to_owned();

    let later = nats.chat(&[]);
    assert_eq!(start(&server.session("cat", &before).1), start(&first));
    let (mut cat, resumed, _) = later.session("cat", &after);
    assert_eq!(start(&resumed), start(&first));
    // The other server's hello has told this one of the line.
    cat.send("/send 1 /msg cat pay\n");
    assert_eq!(cat.line(), "= ok 1");
    assert_ne!(start(&later.session("cat", &before).1), start(&first));
}

#[test]
#[ignore = "needs nats-server"]
fn a_line_that_nats_calls_a_duplicate_without_a_place_is_not_taken_for_stored() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let bob = server.member("bob");
    store_only(&nats, "state.>");
    // So a cluster of NATS 2.10 answers while the first try has no majority yet.
    let (mut stand_in, mut heard) = listen_for_a_line(&nats);
    bob.send("hello\n");
    let message = heard.find(|line| line.starts_with("MSG ")).unwrap();
    store_only(&nats, ">");
    let answer = r#"{"stream":"MAYPOLE_CHAT","seq":0,"duplicate":true}"#;
    write!(stand_in, "PUB {} {}\r\n{answer}\r\n", message.split(' ').nth(3).unwrap(), answer.len()).unwrap();
    bob.send("next\n");
    ann.hears("* bob joined\n<bob> hello\n<bob> next");
}

#[test]
#[ignore = "needs nats-server"]
fn the_texts_of_a_session_go_though_its_server_shuts_down_just_after_its_quit() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let (mut cat, ..) = server.session("cat", "");
    let lines = String::from_iter((1..=500).map(|number| format!("/send {number} /msg cat psst\n")));
    cat.send(lines + "/send 501 /quit\n");
    while !cat.line().contains("goodbye") {}
    server.stop();
    assert_eq!(count(&nats, "MAYPOLE_CHAT_PRIVATE"), 0);
}

#[test]
#[ignore = "needs nats-server"]
fn a_line_that_was_stored_and_removed_while_its_server_was_stopped_is_not_sent_again() {
    let nats = JetStream::new();
    let [stopped, other] = [(); 2].map(|()| nats.chat(&[]));
    let mut ann = other.member("ann");
    let mut bob = stopped.member("bob");
    ann.hears("* bob joined");
    store_only(&nats, "state.>");
    let (_stand_in, mut heard) = listen_for_a_line(&nats);
    bob.send("pay\n");
    let record = heard.find(|line| line.starts_with('{')).unwrap();
    stopped.signal(libc::SIGSTOP);
    store_only(&nats, ">");
    append(&nats, &format!("lines.room.{LOBBY}"), record.parse().unwrap());
    let last = stream_info(&nats.server, "MAYPOLE_CHAT")["state"]["last_seq"].take();
    ann.hears("<bob> pay\n* bob left");
    // So the log's limits do.
    api(&nats.server, "STREAM.MSG.DELETE.MAYPOLE_CHAT", json!({ "seq": last }));
    stopped.signal(libc::SIGCONT);
    until(&mut bob, "! this server has lost track of your line, which may or may not have been delivered");
    bob.send("next\n");
    ann.hears("* bob joined\n<bob> next");
}
