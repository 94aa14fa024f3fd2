//! What members are told when an operator removes data, or something stands still.

use super::rig::*;
use crate::chat::Member;
use maypole_tests::*;
use serde_json::json;

#[test]
#[ignore = "needs nats-server"]
fn a_server_that_starts_shows_a_gap_only_in_a_room_whose_oldest_lines_nats_has_dropped() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    ann.asks("first\n/join den", "* you are now in den");
    let (session, _, at) = server.session("cat", "");
    drop(session);
    change_stream(&nats.server, "MAYPOLE_CHAT", "max_msgs_per_subject", 10);
    for number in 0..15 {
        ann.send(format!("{number}\n"));
        news(&mut ann);
    }
    server.stop();

    let server = nats.chat(&[]);
    for (room, has_gap) in [("lobby", false), ("den", true)] {
        let (_cat, lines, _) = server.session_in(room, "cat", &at);
        assert_eq!(lines.contains(&"= gap".into()), has_gap, "{lines:?}");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn after_a_purge_of_the_names_a_server_that_starts_has_the_members_take_theirs_again() {
    let nats = JetStream::new();
    let first = nats.chat(&[]);
    let mut ann = first.member("ann");
    api(&nats.server, "STREAM.PURGE.MAYPOLE_CHAT_NAMES", json!({}));
    let second = nats.chat(&[]);
    wait_until(|| stream_info(&nats.server, "MAYPOLE_CHAT_NAMES")["state"]["messages"] == 1);
    news(&mut ann);
    Member::connect(second.address).asks("ann", "! the name ann is taken; try another");
}

#[test]
#[ignore = "needs nats-server"]
fn whoever_has_written_to_a_member_of_a_dead_server_is_told() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let [_ann, mut bob, mut cat] = members_of(&servers);
    servers[0].signal(libc::SIGKILL);
    bob.send("/msg ann psst\n");
    cat.send("/msg bob psst\n");
    let warning = "! another server may have stopped, so your latest private messages may not have arrived";
    assert_eq!(until(&mut bob, "* ann left"), ["[cat] psst", warning]);
    assert_eq!(until(&mut cat, "* ann left"), [""; 0]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_member_whose_line_has_gone_to_a_hung_nats_is_told_that_it_waits() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let mut bob = server.member("bob");
    ann.hears("* bob joined");
    nats.server.signal(libc::SIGSTOP);
    ann.asks("late", "* this server cannot reach NATS, so nothing is delivered until it is back");
    nats.server.signal(libc::SIGCONT);
    bob.hears("<ann> late");
}
