//! The real chat handlers, under all faults.

use crate::prelude::*;
use crate::watched::*;
use maypole_apps::chat::{Hub, Shard, stream_options};

struct Member {
    name: String,
    peer: Peer,
    lines_sent: usize,
    is_leaving: bool,
    has_paused: bool,
}

impl Member {
    fn say(&mut self, lines: usize, padding: usize) {
        for number in self.lines_sent..self.lines_sent + lines {
            self.peer.write(format!("{number} {}\r\n", "x".repeat(padding)));
        }
        self.lines_sent += lines;
    }
}

fn boot_chat(event_loop: &mut EventLoop, violations: &Violations) {
    // The hard limit, and what the credit of two shards lets speakers add while they are being paused.
    let (hub, most_queued) = (event_loop.spawn(Hub::default()).address(), MIB + 600 * KIB);
    let shards =
        [0, 1].map(|index| event_loop.spawn(Watched::new(Shard::new(index, hub.clone()), most_queued, violations)));
    let options = ListenOptions::new().stream(stream_options()).deal_to(shards.iter().map(Handle::address));
    event_loop.with(&shards[0], |_, cx| cx.listen_with("0.0.0.0:7001", &options)).unwrap().unwrap();
}

/// What one member has seen of another.
#[derive(Default)]
struct Seen {
    next_line: Option<usize>,
    has_left: bool,
}

/// Checks that each speaker's lines come with no gap, between one join and one leave.
fn follow(transcript: &str) -> BTreeMap<&str, Seen> {
    let mut others = BTreeMap::<_, Seen>::new();
    for line in transcript.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["*", name, "joined"] => {
                assert!(others.insert(name, Seen { next_line: Some(0), has_left: false }).is_none(), "{line}")
            }
            ["*", name, "left"] => {
                assert!(!std::mem::replace(&mut others.entry(name).or_default().has_left, true), "twice: {line}")
            }
            [speaker, number, _] if speaker.starts_with('<') => {
                let (seen, number) =
                    (others.entry(speaker.trim_matches(['<', '>'])).or_default(), number.parse::<usize>().unwrap());
                assert!(!seen.has_left && seen.next_line.is_none_or(|next| next == number), "out of turn: {line:.20}");
                seen.next_line = Some(number + 1);
            }
            _ => assert!(line.starts_with("* ") || line.starts_with("! line too long"), "{line}"),
        }
    }
    others
}

pub fn serve_rough_members(sim: &mut Sim) -> Result {
    let (violations, builder) = (Violations::default(), choose_builder(sim));
    let shared = violations.clone();
    sim.host_with("server", builder, move |event_loop| boot_chat(event_loop, &shared));
    let (is_mild, mut may_flood, mut members) = (choose_faults(sim), sim.random(0..12) == 0, Vec::<Member>::new());
    for step in 0..40 {
        if members.len() < 2 || sim.random(0..6) == 0 {
            let (name, peer) = (format!("m{step}"), sim.connect("server:7001"));
            peer.write(format!("{name}\n"));
            members.push(Member { name, peer, lines_sent: 0, is_leaving: false, has_paused: false });
        }
        let index = sim.random(0..members.len() as u64) as usize;
        let member = &mut members[index];
        match sim.random(0..32) {
            0 => members.swap_remove(index).peer.abort(),
            1 => drop(members.swap_remove(index)),
            _ if member.is_leaving => {}
            2 => (member.is_leaving, _) = (true, member.peer.shutdown_write()),
            3 => (member.is_leaving, _) = (true, member.peer.write("/QUIT\n")),
            4 => (member.is_leaving, _) = (true, member.peer.write("y".repeat(5000))),
            5 | 6 => (member.has_paused, _) = (true, member.peer.pause()),
            7 => member.peer.write("\n/rooms\n"),
            8..12 if step > 20 && std::mem::take(&mut may_flood) => member.say(350, 4000),
            _ => member.say(sim.random(1..12) as usize, sim.random(1..200) as usize),
        }
        let pause = sim.random(0..40) as u32;
        sim.run_for(pause * MS)?;
    }
    calm_down(sim)?;
    members.iter().for_each(|member| member.peer.resume());
    // Any word finds out a connection that the other end has forgotten.
    members.iter().for_each(|member| member.peer.write("\n"));
    sim.run_for(5 * SECOND)?;
    members.iter().for_each(|member| member.peer.write("/who\n"));
    sim.run_until_quiet()?;
    check_members(&members, is_mild);
    drop(members);
    sim.run_for(5 * SECOND)?;
    assert!(sim.descriptors("server") <= 1, "the server has {} sockets", sim.descriptors("server"));
    shut_down(sim, "server")?;
    violations.first()
}

fn check_members(members: &[Member], is_mild: bool) {
    let is_present = |member: &&Member| member.peer.error().is_none() && !member.peer.has_eof() && !member.is_leaving;
    let present: BTreeMap<_, _> = members.iter().filter(is_present).map(|m| (m.name.as_str(), m.lines_sent)).collect();
    for Member { name, peer, is_leaving, has_paused, .. } in members {
        let transcript = peer.take_text();
        let others = follow(&transcript);
        if !present.contains_key(name.as_str()) {
            assert!(!is_mild || *is_leaving || *has_paused, "{name} was healthy, and was dropped");
            continue;
        }
        for (other, seen) in others {
            assert_eq!(seen.has_left, !present.contains_key(other), "whether {name} saw {other} leave");
            assert!(seen.has_left || seen.next_line == Some(present[other]), "{name} missed the last lines of {other}");
        }
        let lists = transcript.lines().filter_map(|line| line.strip_prefix("* members of lobby: "));
        let listed: BTreeSet<_> = lists.flat_map(|list| list.split(", ")).collect();
        assert!(listed.iter().eq(present.keys()), "{name} was told of {listed:?}, not {present:?}");
    }
}

#[test]
fn chat_keeps_order_and_tells_of_each_leave_once() -> Result<(), Failure> {
    explore(0..40, serve_rough_members)
}
