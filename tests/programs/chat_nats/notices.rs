//! What members are told when an operator removes data, or something stands still.

use super::rig::*;
use crate::chat::Member;
use maypole_tests::*;
use serde_json::json;

const IN_DOUBT: &str = "! your latest private messages to ann may not have arrived";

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
fn after_a_purge_the_members_take_their_names_again() {
    for streams in [&["MAYPOLE_CHAT_NAMES"][..], &["MAYPOLE_CHAT", "MAYPOLE_CHAT_NAMES"]] {
        let nats = JetStream::new();
        let first = nats.chat(&[]);
        let mut ann = first.member("ann");
        for stream in streams {
            api(&nats.server, &format!("STREAM.PURGE.{stream}"), json!({}));
        }
        ann.send("after the purge\n");
        news(&mut ann);
        let second = nats.chat(&[]);
        wait_until(|| stream_info(&nats.server, "MAYPOLE_CHAT_NAMES")["state"]["messages"] == 1);
        news(&mut ann);
        Member::connect(second.address).asks("ann", "! the name ann is taken; try another");
    }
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
    assert_eq!(until(&mut bob, "* ann left"), ["[cat] psst", IN_DOUBT]);
    assert_eq!(until(&mut cat, "* ann left"), [""; 0]);
}

#[test]
#[ignore = "needs nats-server"]
fn whoever_writes_to_a_member_who_has_been_seen_off_is_told() {
    for first_line in ["ann".into(), format!("/hello {TOKEN} ann lobby")] {
        let nats = JetStream::new();
        let servers = nats.three_chats();
        let mut ann = Member::connect(servers[0].address);
        ann.send(first_line + "\n");
        while !ann.line().starts_with("* welcome") {}
        let [mut near, mut far, mut early] =
            [(0, "near"), (1, "far"), (2, "early")].map(|(index, name)| servers[index].member(name));
        early.send("/msg ann in time\n");
        while !ann.line().ends_with("[early] in time") {}

        // Her name cannot be freed now, so the others go on seeing her.
        let set_subjects =
            |last| change_stream(&nats.server, "MAYPOLE_CHAT", "subjects", [format!("maypole-chat.stored.{last}")]);
        set_subjects("lines.>");
        ann.send("/quit\n");
        assert!(ann.rest().contains("* goodbye"));
        for writer in [&mut near, &mut far] {
            writer.send("/msg ann too late\n");
        }
        set_subjects(">");
        for writer in [&mut near, &mut far] {
            let mut heard = until(writer, "* ann left");
            heard.extend(news(writer));
            assert!(heard.iter().any(|line| line == IN_DOUBT || line == "! nobody is called ann"), "{heard:?}");
        }
        assert!(!until(&mut early, "* ann left").contains(&IN_DOUBT.into()));
    }
}

#[test]
#[ignore = "needs nats-server"]
fn no_private_message_is_lost_in_silence_while_its_readers_server_shuts_down() {
    let nats = JetStream::new();
    let [first, second] = [(); 2].map(|()| nats.chat(&[]));
    let mut ann = first.member("ann");
    let mut bob = second.member("bob");
    ann.hears("* bob joined");
    bob.send("/msg ann psst\n".repeat(300));
    ann.hears("[bob] psst");
    first.signal(libc::SIGTERM);
    let delivered = 1 + ann.rest().matches("psst").count();
    let mut heard = until(&mut bob, "* ann left");
    heard.extend(news(&mut bob));
    let refused = heard.iter().filter(|line| *line == "! nobody is called ann").count();
    assert!(delivered + refused == 300 || heard.contains(&IN_DOUBT.into()), "{delivered}, {refused}");
    wait_until(|| super::stored::count(&nats, "MAYPOLE_CHAT_PRIVATE") == 0);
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

#[test]
#[ignore = "needs nats-server"]
fn a_shutdown_raises_no_doubt_about_a_private_message_that_was_delivered() {
    let nats = JetStream::new();
    let [first, second] = [(); 2].map(|()| nats.chat(&[]));
    let mut ann = first.member("ann");
    let mut bob = second.member("bob");
    bob.send("/msg ann psst\n");
    ann.hears("* bob joined\n[bob] psst");
    first.signal(libc::SIGTERM);
    bob.hears("* ann left");
}
