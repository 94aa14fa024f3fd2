//! The chat, with crowds and slow members.

use crate::prelude::*;
use crate::server::narrow_sim;
use maypole_apps::chat::{Hub, Shard, stream_options};

fn with_chat() -> Sim {
    let mut sim = narrow_sim();
    sim.host("server", |event_loop| {
        let hub = event_loop.spawn(Hub::default()).address();
        let shard = event_loop.spawn(Shard::new(0, hub));
        let options = ListenOptions::new().stream(stream_options());
        event_loop.with(&shard, |_, cx| cx.listen_with("0.0.0.0:7001", &options)).unwrap().unwrap();
    });
    sim
}

fn member(sim: &mut Sim, name: &str, room: &str) -> Peer {
    let member = sim.connect("server:7001");
    member.write(format!("{name}\n/join {room}\n"));
    sim.run_until_quiet().unwrap();
    member.take();
    member
}

fn stats(sim: &mut Sim) -> Stats {
    sim.with("server", |event_loop| event_loop.stats()).unwrap()
}

#[test]
fn a_slow_member_holds_up_only_those_who_write_to_it() {
    let mut sim = with_chat();
    let [ann, bob] = ["ann", "bob"].map(|name| member(&mut sim, name, "quiet"));
    let slow = member(&mut sim, "slow", "den");
    slow.pause();
    let writers: Vec<_> = (0..12).map(|number| member(&mut sim, &format!("m{number}"), "loud")).collect();
    for writer in &writers {
        writer.write(format!("/msg slow {}\n", "x".repeat(1000)).repeat(500));
    }
    sim.run_for(100 * MS).unwrap();
    assert!(writers.iter().all(|writer| writer.in_transit() > 0));
    ann.write("line\n".repeat(1000));
    sim.run_for(10 * MS).unwrap();
    assert_eq!(bob.take_text().lines().count(), 1000);
}

#[test]
fn a_long_list_is_made_as_its_asker_reads_it_and_comes_whole() {
    let mut sim = with_chat();
    let room = |number: usize| format!("{number:04}{}", "\u{1f600}".repeat(28));
    let crowd: Vec<_> = (0..600).map(|number| member(&mut sim, &room(number), &room(number))).collect();
    for member in &crowd {
        member.pause();
        member.write("/rooms\n/who\n");
    }
    sim.run_for(5 * SECOND).unwrap();
    assert!(stats(&mut sim).bytes_queued < 600 * 20 * KIB);

    crowd[0].resume();
    sim.run_until_quiet().unwrap();
    let text = crowd[0].take_text();
    let (rooms, who) = text.trim_end().rsplit_once('\n').unwrap();
    let listed: Vec<_> = rooms.lines().flat_map(|line| line.strip_prefix("* rooms: ").unwrap().split(", ")).collect();
    assert!(listed.into_iter().eq((0..600).map(|number| format!("{} (1)", room(number))).chain(["lobby (0)".into()])));
    assert_eq!(who, format!("* members of {0}: {0}", room(0)));
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn a_bystander_is_answered_in_the_middle_of_a_flood_of_joins() {
    let mut sim = with_chat();
    let bystander = member(&mut sim, "bystander", "aside");
    let crowd: Vec<_> = (0..1800).map(|_| sim.connect("server:7001")).collect();
    sim.run_until_quiet().unwrap();
    for (number, member) in crowd.iter().enumerate() {
        member.write(format!("user{number:04}\n"));
    }
    bystander.write("/msg bystander ping\n");
    sim.run_until_quiet().unwrap();
    assert_eq!(crowd[0].take_text().matches(" joined\n").count(), 1799);
    let timeline = sim.timeline().to_string();
    let (_, after_answer) = timeline.split_once("[bystander] ping").unwrap();
    assert!(after_answer.contains("welcome, user1799"));
}

#[test]
fn a_member_that_has_reset_gets_no_more_lists_but_its_lines_are_said() {
    let mut sim = with_chat();
    let watcher = member(&mut sim, "watcher", "here");
    let ghost = member(&mut sim, "ghost", "here");
    let before = stats(&mut sim).turns;
    ghost.write("/rooms\n".repeat(300) + "last words\n");
    ghost.abort();
    sim.run_for(10 * SECOND).unwrap();
    assert!(watcher.take_text().ends_with("<ghost> last words\n* ghost left\n"));
    let turns = stats(&mut sim).turns - before;
    assert!(turns < 50, "{turns}");
}
