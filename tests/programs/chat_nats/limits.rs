//! The chat on a NATS that limits it.

use super::rig::*;
use crate::chat::Member;
use maypole_tests::{KIB, MIB, connect, read_all};
use serde_json::json;
use std::io::Write;

/// Each is a configuration that allows about 2 MB.
const SMALL_STORES: [&str; 2] = [
    "jetstream { max_file_store: 2MB, limits { max_request_batch: 5 } }",
    "jetstream { limits { duplicate_window: 1s } }
     no_auth_user: ann
     accounts { chat { users: [{ user: ann, password: x }], limits: { max_subs: 3 }
                       jetstream { max_file: 2MB, max_bytes_required: true } } }",
];

#[test]
#[ignore = "needs nats-server"]
fn in_a_small_store_the_oldest_lines_go_and_no_name_does() {
    for settings in SMALL_STORES {
        let nats = JetStream::with(settings);
        let server = nats.chat(&[]);
        let mut ann = server.member("ann");
        ann.send(format!("{}\n", "x".repeat(4000)).repeat(700) + "last\n");
        assert_eq!(news(&mut ann), [""; 0]);
        let other = nats.chat(&[]);
        Member::connect(other.address).asks("ann", "! the name ann is taken; try another");
        let mut bob = other.member("bob");
        assert_eq!(history(&mut bob, 1), ["<ann> last"]);
        bob.send("/msg ann still here\n");
        ann.hears("* bob joined\n[bob] still here");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_paste_is_split_to_fit_a_small_payload_and_only_a_line_that_cannot_is_refused() {
    let nats = JetStream::with("max_payload: 6KB");
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let mut bob = server.member("bob");
    let [fitting, quotes] = [("x", 4000), ("\"", 4000)].map(|(text, count)| text.repeat(count));
    ann.send(format!("{fitting}\n{fitting}\n{quotes}\n{fitting}\nlast\n"));
    assert_eq!(until(&mut bob, "<ann> last"), vec![format!("<ann> {fitting}"); 3]);
    assert_eq!(news(&mut ann), ["* bob joined", "! not done, since NATS says: a message may have 6144 bytes at most"]);

    let cells = "x\t".repeat(100) + "x";
    ann.send(format!("{cells}\n").repeat(100) + "last\n");
    assert_eq!(until(&mut bob, "<ann> last"), vec![format!("<ann> {cells}"); 100]);
}

#[test]
#[ignore = "needs nats-server"]
fn with_no_room_for_names_a_newcomer_is_refused_and_an_operators_settings_stay() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let mut bob = server.member("bob");
    let names = change_stream(&nats.server, "MAYPOLE_CHAT_NAMES", "max_msgs", 2);
    let mut log = change_stream(&nats.server, "MAYPOLE_CHAT", "max_age", 86_400_000_000_000_u64);

    let other = nats.chat(&["--history", "2000"]);
    let mut cat = Member::connect(other.address);
    cat.asks("cat", "! not done, since NATS says: maximum messages exceeded (code 503, error code 10077)");
    ann.send("still here\n");
    bob.hears("<ann> still here");
    bob.asks("/quit", "* goodbye");
    ann.hears("* bob joined\n* bob left");
    cat.asks("cat", "* welcome, cat: you are in lobby, and /help lists the commands");

    log["max_msgs_per_subject"] = json!(2001);
    assert_eq!(stream_info(&nats.server, "MAYPOLE_CHAT")["config"], log);
    assert_eq!(stream_info(&nats.server, "MAYPOLE_CHAT_NAMES")["config"], names);
}

#[test]
#[ignore = "needs nats-server"]
fn a_member_can_quit_while_the_log_is_full_and_is_said_to_have_left_once_it_has_room() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let mut bob = server.member("bob");
    ann.hears("* bob joined");
    let stored = stream_info(&nats.server, "MAYPOLE_CHAT")["state"]["messages"].take();
    change_stream(&nats.server, "MAYPOLE_CHAT", "discard", "new");
    change_stream(&nats.server, "MAYPOLE_CHAT", "max_msgs", stored);
    bob.send("/quit\n");
    assert_eq!(bob.rest(), "* goodbye\n");
    change_stream(&nats.server, "MAYPOLE_CHAT", "max_msgs", -1);
    ann.hears("* bob left");
}

/// For a server with `--metrics`.
fn memory_used(server: &mut Server) -> usize {
    let mut scraper = connect(server.program.listening_on());
    scraper.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
    let metrics = String::from_utf8(read_all(scraper)).unwrap();
    metrics.lines().find_map(|line| line.strip_prefix("maypole_memory_used_bytes ")).unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs nats-server"]
fn what_a_server_may_read_ahead_counts_in_the_memory_limit() {
    let nats = JetStream::new();
    let mut server = nats.chat(&["--metrics", "0"]);
    let _ann = server.member("ann");
    assert!((6 * MIB..7 * MIB).contains(&memory_used(&mut server)));
}

#[test]
#[ignore = "needs nats-server"]
fn a_server_that_may_not_hear_the_others_does_not_start() {
    let nats = JetStream::with(
        "no_auth_user: ann
         accounts { chat { users: [{ user: ann, password: x }], limits: { max_subs: 2 }, jetstream: enabled } }",
    );
    assert!(refusal(&nats.server.url(), 1).contains("the chat needs three subscriptions"));
}

#[test]
#[ignore = "needs nats-server"]
fn more_speakers_at_once_than_the_log_keeps_for_their_reader_lose_nothing() {
    const SPEAKERS: usize = 2000;
    let nats = JetStream::new();
    let servers = [(); 8].map(|()| nats.chat(&[]));
    let mut ann = servers[0].member("ann");
    let mut speakers = Vec::from_iter((0..SPEAKERS).map(|number| Member::connect(servers[number % 8].address)));
    for (number, speaker) in speakers.iter_mut().enumerate() {
        speaker.send(format!("/hello {number:016} m{number} room{number}\n"));
    }
    speakers.iter_mut().for_each(|speaker| while !speaker.line().starts_with("= at ") {});
    nats.server.signal(libc::SIGSTOP);
    speakers.iter().for_each(|speaker| speaker.send("/msg ann hi\n"));
    nats.server.signal(libc::SIGCONT);
    for _ in 0..SPEAKERS {
        let line = ann.line();
        assert!(line.ends_with("] hi"), "{line}");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn the_names_of_all_servers_count_in_the_memory_limit_and_take_half_of_it_at_most() {
    let nats = JetStream::new();
    let large = nats.chat(&[]);
    let mut small = nats.chat(&["--memory-limit", "1MiB", "--metrics", "0"]);
    let mut ann = small.member("ann");
    ann.asks("/join den", "* you are now in den");
    let mut others = Vec::from_iter((1..327).map(|number| large.member(&format!("guest{number}"))));
    ann.asks("/rooms", "* rooms: den (1), lobby (326)");
    assert!(memory_used(&mut small) > 500 * KIB);

    let mut bob = Member::connect(small.address);
    bob.asks("bob", "! the chat is full: this server has memory for 327 names");
    others.pop().unwrap().asks("/quit", "* goodbye");
    ann.asks("/rooms", "* rooms: den (1), lobby (325)");
    bob.asks("bob", "* welcome, bob: you are in lobby, and /help lists the commands");
}

#[test]
#[ignore = "needs nats-server"]
fn a_server_that_has_missed_more_than_nats_keeps_says_so() {
    let nats = JetStream::new();
    let [stopped, running] = [(); 2].map(|()| nats.chat(&["--memory-limit", "16MiB"]));
    let mut ann = stopped.member("ann");
    let mut bob = running.member("bob");
    ann.hears("* bob joined");
    stopped.signal(libc::SIGSTOP);
    bob.send(format!("{}\n", "x".repeat(4000)).repeat(1500) + "last\n");
    news(&mut bob);
    stopped.signal(libc::SIGCONT);
    let heard = until(&mut ann, "<bob> last");
    assert_eq!(heard.iter().filter(|line| line.starts_with("* lines may be missing")).count(), 1);
    assert!(!news(&mut bob).iter().any(|line| line.contains("missing")));
}

#[test]
#[ignore = "needs nats-server"]
fn a_server_that_starts_keeps_no_member_who_leaves_meanwhile_and_whose_join_the_log_has_dropped() {
    let nats = JetStream::new();
    let old = nats.chat(&["--memory-limit", "16MiB"]);
    let leaving: Vec<_> = (0..200).map(|number| old.member(&format!("guest{number}"))).collect();
    let mut ann = old.member("ann");
    ann.send("/join den\n".to_owned() + &format!("{}\n", "x".repeat(4000)).repeat(1000));
    news(&mut ann);
    let leave = std::thread::spawn(move || leaving.into_iter().for_each(|_| std::thread::sleep(5 * maypole_tests::MS)));
    let new = nats.chat(&["--memory-limit", "16MiB"]);
    leave.join().unwrap();
    let mut bob = new.member("bob");
    maypole_tests::wait_until(|| {
        bob.send("/who\n");
        !news(&mut bob).concat().contains("guest")
    });
}

#[test]
#[ignore = "needs nats-server"]
fn delivered_private_texts_give_their_storage_back() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let ann = server.member("ann");
    let mut bob = server.member("bob");
    let text = "x".repeat(4000);
    ann.send(format!("/msg bob {text}\n").repeat(100));
    (0..100).for_each(|_| bob.hears(&format!("[ann] {text}")));
    maypole_tests::wait_until(|| api(&nats.server, "INFO", json!({}))["storage"].as_u64() < Some(100 * KIB as u64));
}

#[test]
#[ignore = "needs nats-server"]
fn a_server_has_one_consumer_however_often_it_reads_anew_and_leaves_none() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let consumers = || api(&nats.server, "CONSUMER.NAMES.MAYPOLE_CHAT", json!({}))["total"].take();
    // It reads anew once it has missed its own heartbeats.
    server.signal(libc::SIGSTOP);
    std::thread::sleep(4500 * maypole_tests::MS);
    server.signal(libc::SIGCONT);
    ann.asks("/nick amy", "* you are now known as amy");
    assert_eq!(consumers(), 1);
    server.stop();
    assert_eq!(consumers(), 0);
}
