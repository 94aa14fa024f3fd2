//! The chat's history, and sessions that lose and double nothing.

use crate::prelude::*;
use maypole_apps::chat::{HistoryLimits, Hub, Shard, stream_options};

const TOKEN: &str = "0123456789abcdef";

fn add_chat(sim: &mut Sim, lines: usize) {
    sim.set_strict(true);
    sim.host("server", move |event_loop| {
        let hub = event_loop.spawn(Hub::new(HistoryLimits { lines, ..HistoryLimits::default() })).address();
        let shards = [0, 1].map(|index| event_loop.spawn(Shard::new(index, hub.clone())));
        let options = ListenOptions::new().stream(stream_options()).deal_to(shards.iter().map(Handle::address));
        event_loop.with(&shards[0], |_, cx| cx.listen_with("0.0.0.0:7001", &options)).unwrap().unwrap();
    });
}

fn with_chat(lines: usize) -> Sim {
    let mut sim = Sim::new(1);
    add_chat(&mut sim, lines);
    sim
}

/// What has come by the time that all is quiet.
fn ask(sim: &mut Sim, member: &Peer, lines: &str) -> String {
    member.write(format!("{lines}\r\n"));
    sim.run_until_quiet().unwrap();
    member.take_text()
}

fn enter(sim: &mut Sim, first_line: &str) -> (Peer, String) {
    let member = sim.connect("server:7001");
    let answer = ask(sim, &member, first_line);
    (member, answer.strip_prefix("* what is your name?\n").unwrap().into())
}

fn start_of(text: &str) -> &str {
    text.strip_prefix("= session ").unwrap().split(' ').next().unwrap()
}

fn last_id(text: &str) -> u64 {
    text.rsplit_once("= at ").unwrap().1.lines().next().unwrap().parse().unwrap()
}

#[test]
fn history_has_the_rooms_last_speech_and_actions_and_comes_only_when_asked() {
    let mut sim = with_chat(3);
    let (ann, _) = enter(&mut sim, "ann");
    assert_eq!(ask(&mut sim, &ann, "/history 5"), "* there are no earlier lines of lobby\n");
    ask(&mut sim, &ann, "gone\n/say /bin is here\n/msg ann secret");
    sim.run_for(SECOND * (14 * 3600 + 120)).unwrap();
    ask(&mut sim, &ann, "/me waves\nlast\n/join garden\nelsewhere\n/quit");
    let (bob, welcome) = enter(&mut sim, "bob");
    assert_eq!(welcome.lines().count(), 1);
    assert_eq!(ask(&mut sim, &bob, " /HISTORY  2 "), "* 14:02 ~ ann waves\n* 14:02 <ann> last\n");
    assert!(ask(&mut sim, &bob, "/history 999").starts_with("* 00:00 <ann> /bin is here\n* 14:02 ~"));
    assert_eq!(ask(&mut sim, &bob, "/join GARDEN\n/history"), "* you are now in GARDEN\n* 14:02 <ann> elsewhere\n");
    assert_eq!(ask(&mut sim, &bob, "/history -1\n/say"), "! usage: /history N\n! usage: /say TEXT\n");
}

#[test]
fn history_names_each_day_once_if_it_reaches_back_a_whole_one() {
    let mut sim = with_chat(200);
    let (bob, _) = enter(&mut sim, "bob");
    ask(&mut sim, &bob, &format!("{}\n", "x".repeat(4000)).repeat(10));
    sim.run_for(SECOND * (50 * 3600)).unwrap();
    ask(&mut sim, &bob, "new");
    assert_eq!(ask(&mut sim, &bob, "/history 1"), "* 02:00 <bob> new\n");
    let old = "* 00:00 <bob> \n".repeat(10);
    assert_eq!(
        ask(&mut sim, &bob, "/history").replace('x', ""),
        format!("* on 2030-01-01, in UTC:\n{old}* on 2030-01-03, in UTC:\n* 02:00 <bob> new\n")
    );
    let (ann, _) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby"));
    assert_eq!(ask(&mut sim, &ann, "/send 1 /past 1"), "= past 1893636000 <bob> new\n= ok 1\n");
}

#[test]
fn a_session_that_rejoins_a_room_gets_what_it_missed_there_or_a_gap() {
    for (missed, has_gap) in [(0, false), (60, false), (61, true)] {
        let mut sim = with_chat(60);
        let (bob, _) = enter(&mut sim, "bob");
        ask(&mut sim, &bob, "seen");
        let (ann, first) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby"));
        ask(&mut sim, &ann, "/send 1 /join garden");
        ask(&mut sim, &bob, &format!("{}/msg ann seen", "missed\n".repeat(missed)));
        ann.take_text();
        let back = ask(&mut sim, &ann, &format!("/send 2 /rejoin LOBBY {}", last_id(&first)));
        assert_eq!(back.matches("missed").count(), missed.min(60));
        assert_eq!(back.contains("= gap"), has_gap);
        assert!(!back.contains("seen"), "{back}");
    }
}

#[test]
fn a_session_that_saw_the_shutdown_is_told_of_a_gap_only_in_the_new_servers_lines() {
    for (missed, has_gap) in [(0, false), (3, false), (4, true)] {
        let mut sim = with_chat(3);
        let (_, first) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby"));
        sim.run_for(SECOND).unwrap();
        sim.restart("server");
        let (bob, _) = enter(&mut sim, "bob");
        ask(&mut sim, &bob, &"missed\n".repeat(missed));
        let (_, back) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby +{}", last_id(&first)));
        assert_eq!(back.matches("missed").count(), missed.min(3));
        assert_eq!(back.contains("= gap"), has_gap);
    }
}

#[test]
fn a_long_history_is_sent_as_it_is_read() {
    let mut sim = with_chat(2000);
    let (ann, _) = enter(&mut sim, "ann");
    let text = "x".repeat(4000);
    ask(&mut sim, &ann, &(0..1000).map(|number| format!("{text}{number}\n")).collect::<String>());
    ann.pause();
    ask(&mut sim, &ann, "/history 1000\n/who");
    assert!(sim.with("server", |event_loop| event_loop.stats().bytes_queued).unwrap() < 32 * KIB);
    ann.resume();
    let expected: String = (0..1000).map(|number| format!("* 00:00 <ann> {text}{number}\n")).collect();
    assert!(ask(&mut sim, &ann, "") == expected + "* members of lobby: ann\n");
}

#[test]
fn a_session_takes_over_its_own_connection_unseen_and_nobody_elses() {
    let mut sim = with_chat(200);
    let (bob, _) = enter(&mut sim, "bob");
    let (old, first) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby"));
    let id = last_id(&first);
    let answers = ask(&mut sim, &old, "/send 1 hi\n/send 2 /msg nobody hi\n/send 3 /msg bob hi\n/send 4 /dance");
    let refusals = "= refused 2 nobody is called nobody\n= ok 3\n= refused 4 unknown command /dance; try /help\n";
    assert_eq!(answers, format!("#{} 1893456000 1 <ann> hi\n{refusals}", id + 1));
    assert_eq!(enter(&mut sim, "/hello anotheranothertoken ann lobby").1, "! the name ann is taken; try another\n");
    assert!(enter(&mut sim, "/hello short ann lobby").1.starts_with("! usage: /hello"));

    let (new, resumed) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby {id}"));
    assert!(
        resumed.starts_with(&format!("= session {} 3\n* welcome, ann", start_of(&first)))
            && resumed.contains(" 1 <ann> hi\n= at "),
        "{resumed}"
    );
    assert_eq!((old.take_text(), old.has_eof()), ("= replaced\n".into(), true));
    assert_eq!(ask(&mut sim, &new, "/send 1 hi\n/send 3 /msg bob hi"), "= ok 1\n= ok 3\n");
    assert_eq!(bob.take_text(), "* ann joined\n<ann> hi\n[ann] hi\n");

    let longest = "é".repeat(2048);
    let answers = ask(&mut sim, &new, &format!("/send 5 /say {longest}\n/send 6 x{longest}"));
    assert!(answers.ends_with(&format!("<ann> {longest}\n= refused 6 line too long: the limit is 4096 bytes\n")));
    ask(&mut sim, &bob, "/msg ann secret");
    assert!(ask(&mut sim, &new, "/send 7 /quit").ends_with("[bob] secret\n* goodbye\n"));
    sim.run_for(MS).unwrap();
    let (_, afresh) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby {id}"));
    assert!(start_of(&afresh) != start_of(&first) && !afresh.contains("secret"));
}

#[test]
fn a_gap_is_marked_only_where_lines_are_gone() {
    for (kept, said, has_gap) in [(3, 3, false), (3, 4, true), (0, 0, false), (0, 1, true)] {
        let mut sim = with_chat(kept);
        let (bob, _) = enter(&mut sim, "bob");
        ask(&mut sim, &bob, &"earlier\n".repeat(5));
        let (ann, first) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby"));
        assert_eq!((first.matches("earlier").count(), first.contains("= gap")), (kept, false));
        ann.abort();
        ask(&mut sim, &bob, &"missed\n".repeat(said));
        let (_, second) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby {}", last_id(&first)));
        assert_eq!((second.contains("= gap"), second.matches("missed").count()), (has_gap, said.min(kept)));
        sim.run_for(SECOND).unwrap();
        sim.restart("server");
        assert!(enter(&mut sim, &format!("/hello {TOKEN} ann lobby {}", last_id(&second))).1.contains("= gap"));
    }
}

#[test]
fn half_a_numbered_line_is_not_said_and_a_plain_member_gets_no_mark() {
    let mut sim = with_chat(200);
    let (bob, _) = enter(&mut sim, "bob");
    let (ann, _) = enter(&mut sim, &format!("/hello {TOKEN} ann lobby"));
    ann.write("/send 1 do not");
    ann.shutdown_write();
    sim.run_until_quiet().unwrap();
    assert_eq!(ask(&mut sim, &bob, "/mark"), "* ann joined\n* ann left\n! unknown command /mark; try /help\n");
}

#[test]
fn a_session_is_understood_though_the_ending_of_its_hello_is_split_and_is_told_how_to_number() {
    let mut sim = with_chat(200);
    let (bob, _) = enter(&mut sim, "bob");
    let ann = sim.connect("server:7001");
    ann.write(format!("/hello {TOKEN} ann lobby\r"));
    sim.run_until_quiet().unwrap();
    ann.take();
    let answers = ask(&mut sim, &ann, "\0/send 1\t/msg bob secret\n/send 0 hi\n/send 2");
    assert_eq!(answers, "= ok 1\n! usage: /send N LINE, with N from 1\n= refused 2 the line is blank\n");
    assert_eq!(bob.take_text(), "* ann joined\n[ann] secret\n");
}

#[test]
fn quit_works_in_place_of_a_name() {
    let mut sim = with_chat(200);
    assert!(enter(&mut sim, "/quit").0.has_eof());
}

#[test]
fn a_session_catches_up_with_a_room_that_is_faster_than_its_pages() {
    let mut sim = with_chat(200);
    let (bob, _) = enter(&mut sim, "bob");
    let flood = format!("{}\n", "x".repeat(4000)).repeat(210);
    ask(&mut sim, &bob, &flood);
    let ann = sim.connect("server:7001");
    ann.pause();
    ask(&mut sim, &ann, &format!("/hello {TOKEN} ann lobby 0"));
    ask(&mut sim, &bob, &flood);
    ann.resume();
    let text = ask(&mut sim, &ann, "");
    assert_eq!((text.matches("= gap").count(), text.rsplit_once("= gap").unwrap().1.matches("<bob>").count()), (2, 2));
}

/// A client that does as the page does.
#[derive(Default)]
struct Client {
    peer: Option<Peer>,
    partial: String,
    latest: Option<u64>,
    /// The numbers that the server has not taken.
    outbox: BTreeSet<u64>,
    sent: Option<u64>,
    shown: Vec<String>,
}

impl Client {
    fn reconnect(&mut self, sim: &mut Sim) -> Option<Peer> {
        let peer = sim.connect("server:7001");
        peer.write(format!("/hello {TOKEN} ann lobby {}\n", self.latest.map_or(String::new(), |id| id.to_string())));
        self.partial.clear();
        self.sent = None;
        self.peer.replace(peer)
    }

    fn exchange(&mut self) {
        let Some(peer) = &self.peer else { return };
        self.partial += &peer.take_text();
        let whole: String = self.partial.drain(..self.partial.rfind('\n').map_or(0, |end| end + 1)).collect();
        for line in whole.lines() {
            match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
                ["=", "at", id] => (self.latest, self.sent) = (id.parse().ok(), self.sent.or(Some(0))),
                ["=", "ok", number] => _ = self.outbox.remove(&number.parse().unwrap()),
                ["=", "gap"] | ["=", "refused", ..] => panic!("{line}"),
                [id, _, number, text] if id.starts_with('#') => {
                    self.latest = id[1..].parse().ok();
                    self.outbox.remove(&number.parse().unwrap());
                    self.shown.push(text.trim_end().into());
                }
                _ => {}
            }
        }
        let Some(sent) = &mut self.sent else { return };
        for &number in self.outbox.iter().take(32) {
            if number > *sent {
                peer.write(format!("/send {number} mine {number}\n"));
                *sent = number;
            }
        }
    }
}

#[test]
fn a_session_gets_and_says_every_line_once_and_in_order_however_its_connections_end() -> Result<(), Failure> {
    explore(0..20, |sim| {
        add_chat(sim, 10_000);
        let (bob, _) = enter(sim, "bob");
        let mut ann = Client::default();
        ann.reconnect(sim);
        sim.run_until_quiet()?;
        ann.exchange();
        sim.set_faults(Faults::mild());
        let mut half_open = Vec::new();
        let mut typed = 0;
        let mut whispers = 0;
        for step in 0..150 {
            match sim.random(0..12) {
                0 => half_open.extend(ann.reconnect(sim)),
                1 => ann.reconnect(sim).into_iter().for_each(Peer::abort),
                2..5 => {
                    typed += 1;
                    ann.outbox.insert(typed);
                }
                5 => {
                    whispers += 1;
                    bob.write(format!("/msg ann {step}\n"));
                }
                // Long, so that catching up takes several pages.
                _ => bob.write(format!("{step}{}\n", " ".repeat(3000))),
            }
            let time = MS * sim.random(0..15) as u32;
            sim.run_for(time)?;
            ann.exchange();
        }
        // An earlier connection's hello can overtake a later one's.
        sim.run_until_quiet()?;
        half_open.extend(ann.reconnect(sim));
        for _ in 0..10 {
            sim.run_until_quiet()?;
            ann.exchange();
        }
        let heard = bob.take_text();
        let anns: Vec<_> = heard.lines().filter(|line| line.starts_with('<')).collect();
        assert_eq!(anns, (1..=typed).map(|number| format!("<ann> mine {number}")).collect::<Vec<_>>());
        let history = ask(sim, &bob, "/history 9999");
        let (private, public): (Vec<_>, Vec<_>) = ann.shown.iter().partition(|line| line.starts_with('['));
        assert_eq!(public, history.lines().map(|line| line[8..].trim_end()).collect::<Vec<_>>());
        let steps = ann.shown.iter().filter_map(|line| line.split(' ').nth(1)?.parse::<u32>().ok());
        assert!(steps.is_sorted_by(|one, next| one < next));
        assert_eq!(private.len() + heard.matches("nobody is called").count(), whispers);
        assert!(ann.outbox.is_empty());
        Ok(())
    })
}

#[test]
fn a_refused_message_that_is_resent_does_not_come_after_a_later_one() {
    let mut sim = with_chat(200);
    let (ann, _) = enter(&mut sim, "/hello 0123456789abcdef ann lobby");
    assert!(ask(&mut sim, &ann, "/send 1 /msg cat one").starts_with("= refused 1 "));
    let (cat, _) = enter(&mut sim, "cat");
    assert!(ask(&mut sim, &ann, "/send 2 /msg cat two").ends_with("= ok 2\n"));
    let answers = ask(&mut sim, &ann, "/send 1 /msg cat one\n/send 2 /msg cat two");
    assert_eq!(answers, "= refused 1 later lines have been said since, so send it anew\n= ok 2\n");
    assert_eq!(cat.take_text(), "[ann] two\n");
}
