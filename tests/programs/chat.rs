//! The chat protocol, line by line.

use crate::program::{Program, chat};
use maypole_tests::*;
use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread;

pub struct Member(BufReader<TcpStream>);

impl Member {
    pub fn connect(address: SocketAddr) -> Self {
        let mut member = Self(BufReader::new(connect_narrow(address)));
        member.hears("* what is your name?");
        member
    }

    pub fn join(address: SocketAddr, name: &str) -> Self {
        let mut member = Self::connect(address);
        member.asks(name, &format!("* welcome, {name}: you are in lobby, and /help lists the commands"));
        member
    }

    pub fn send(&self, bytes: impl AsRef<[u8]>) {
        self.0.get_ref().write_all(bytes.as_ref()).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        line.strip_suffix('\n').expect("a whole line").to_owned()
    }

    #[track_caller]
    pub fn hears(&mut self, lines: &str) {
        lines.split('\n').for_each(|line| assert_eq!(self.line(), line));
    }

    #[track_caller]
    pub fn asks(&mut self, line: &str, answer: &str) {
        self.send(format!("{line}\n"));
        self.hears(answer);
    }

    pub fn rest(&mut self) -> String {
        String::from_utf8(read_all(&mut self.0)).unwrap()
    }
}

/// A server with `ann` and `bob` in its lobby.
fn lobby(threads: &str) -> (Program, SocketAddr, Member, Member) {
    let (server, address) = Program::serve(chat(&["--threads", threads]));
    let (mut ann, bob) = (Member::join(address, "ann"), Member::join(address, "bob"));
    ann.hears("* bob joined");
    (server, address, ann, bob)
}

/// With three, the first three members are each on a loop of their own.
const THREADS: [&str; 2] = ["1", "3"];

#[test]
fn speech_and_actions_stay_in_their_room_and_private_messages_do_not() {
    for threads in THREADS {
        let (_server, address, mut ann, mut bob) = lobby(threads);
        ann.send("hello\n/ME waves\n");
        bob.hears("<ann> hello\n~ ann waves");
        ann.asks("/join Attic", "* you are now in Attic");
        ann.send("unheard\n/msg BOB psst\n");
        bob.hears("* ann left\n[ann] psst");
        let mut cat = Member::join(address, "cat");
        cat.asks("/rooms", "* rooms: Attic (1), lobby (2)");
        cat.asks("/join attic", "* you are now in Attic");
        cat.asks("/join ATTIC", "* you are already in Attic");
        ann.hears("* cat joined");
        ann.asks("/who", "* members of Attic: ann, cat");
        bob.asks("/msg nobody hi", "* cat joined\n* cat left\n! nobody is called nobody");
        bob.asks("/dance", "! unknown command /dance; try /help");
    }
}

#[test]
fn a_name_is_unique_until_its_holder_changes_it_or_leaves() {
    for threads in THREADS {
        let (_server, address, mut ann, mut bob) = lobby(threads);
        let mut newcomer = Member::connect(address);
        newcomer.asks("ANN", "! the name ANN is taken; try another");
        newcomer.asks("/who", "! a name cannot start with /; try another");
        bob.asks("/nick Ann", "! the name Ann is taken");
        ann.asks("/nick Ann", "* you are now known as Ann");
        bob.asks("/nick aNN", "* ann is now known as Ann\n! the name aNN is taken");
        ann.asks("/nick eve", "* you are now known as eve");
        bob.asks("/quit", "* Ann is now known as eve\n* goodbye");
        ann.asks("/nick bob", "* bob left\n* you are now known as bob");
        newcomer.send("ann\n");
        ann.hears("* ann joined");
    }
}

#[test]
fn untidy_input_reads_like_clean_input() {
    for threads in THREADS {
        let (_server, address, mut ann, _bob) = lobby(threads);
        let cat = Member::connect(address);
        cat.send("\u{feff}\r\n  \n cat \r\none\r\n\t\r\n /Me  two \r\nthree");
        cat.0.get_ref().shutdown(Shutdown::Write).unwrap();
        ann.hears("* cat joined\n<cat> one\n~ cat two\n<cat> three\n* cat left");
    }
}

#[test]
fn a_members_text_stays_text() {
    for threads in THREADS {
        let (_server, _, ann, mut bob) = lobby(threads);
        ann.send(b"a\r* bob left\x1b[A\xff\n/me \x07\n/msg bob \xc2\x9b2J\n");
        bob.hears("<ann> a\n<ann> * bob left�[A�\n~ ann �\n[ann] �2J");
    }
}

#[test]
fn every_kind_of_ending_gives_one_leave_notice() {
    for threads in THREADS {
        let (_server, address, mut ann, bob) = lobby(threads);
        let endings: [fn(Member); 4] = [
            |mut member| (member.send("/quit\nunheard\n"), assert_eq!(member.rest(), "* goodbye\n")).0,
            |member| reset(member.0.into_inner()),
            |mut member| (member.0.get_ref().shutdown(Shutdown::Write).unwrap(), assert_eq!(member.rest(), "")).0,
            |mut member| {
                (member.send([b'x'; 4097]), assert_eq!(member.rest(), "! line too long: the limit is 4096 bytes\n")).0
            },
        ];
        for end in endings {
            end(Member::join(address, "cat"));
            ann.hears("* cat joined\n* cat left");
        }
        bob.send(format!("{}\r\n", "y".repeat(4096)));
        ann.hears(&format!("<bob> {}", "y".repeat(4096)));
    }
}

#[test]
fn a_member_who_never_reads_is_dropped_and_the_others_miss_nothing() {
    for threads in THREADS {
        let (_server, address, mut ann, bob) = lobby(threads);
        let _sleeper = Member::join(address, "sleeper");
        ann.hears("* sleeper joined");
        let text = |number| format!("{number:04000}");
        let mut notices = Vec::new();
        // In step, so that ann is never behind, however slowly this test runs.
        for batch in (0..4000).collect::<Vec<_>>().chunks(50) {
            thread::scope(|scope| {
                scope.spawn(|| bob.send(batch.iter().map(|&number| text(number) + "\n").collect::<String>()));
                for &number in batch {
                    let line = std::iter::repeat_with(|| ann.line()).find(|line| {
                        notices.extend(line.starts_with("* ").then(|| line.clone()));
                        line.starts_with('<')
                    });
                    assert!(line == Some(format!("<bob> {}", text(number))));
                }
            });
        }
        assert_eq!(notices, ["* sleeper left"]);
    }
}

#[test]
fn members_on_different_threads_hear_one_order() {
    let (_server, address) = Program::serve(chat(&["--threads", "3"]));
    let mut members: Vec<_> = (0..6).map(|number| Member::join(address, &format!("m{number}"))).collect();
    let (listeners, speakers) = members.split_at_mut(3);
    let heard = thread::scope(|scope| {
        for speaker in speakers {
            scope.spawn(|| (0..2000).for_each(|number| speaker.send(format!("{number}\n"))));
        }
        let listen = |listener: &mut Member| {
            std::iter::repeat_with(|| listener.line())
                .filter(|line| line.starts_with('<'))
                .take(6000)
                .collect::<Vec<_>>()
        };
        let listening: Vec<_> = listeners.iter_mut().map(|listener| scope.spawn(move || listen(listener))).collect();
        listening.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    assert!(heard[0] == heard[1] && heard[1] == heard[2]);
    let from_m4 = heard[0].iter().filter_map(|line| line.strip_prefix("<m4> ")?.parse::<u32>().ok());
    assert!(from_m4.eq(0..2000));
}

#[test]
fn of_clients_who_ask_for_one_name_at_once_exactly_one_gets_it() {
    let (_server, address) = Program::serve(chat(&["--threads", "3"]));
    let mut rivals: Vec<_> = (0..12).map(|_| Member::connect(address)).collect();
    rivals.iter().for_each(|rival| rival.send("ann\n"));
    assert_eq!(rivals.iter_mut().map(Member::line).filter(|line| line.starts_with("* welcome")).count(), 1);
}

#[test]
fn a_line_rate_slows_a_flood_and_loses_none_of_it() {
    let (_server, address) = Program::serve(chat(&["--line-rate", "50"]));
    let (mut ann, bob) = (Member::join(address, "ann"), Member::join(address, "bob"));
    ann.hears("* bob joined");
    let start = std::time::Instant::now();
    bob.send((0..75).map(|number| format!("{number}\n")).collect::<String>());
    for number in 0..75 {
        ann.hears(&format!("<bob> {number}"));
    }
    assert!(start.elapsed() >= 500 * MS);
}

#[test]
fn telnets_commands_are_answered_and_end_up_in_no_name_or_line() {
    let (_server, address, mut ann, _bob) = lobby("1");
    let mut cat = Member::connect(address);
    cat.send(b"\xff\xfb\x1f\xff\xfd\x01");
    assert_eq!(read_exactly(&mut cat.0, 6), b"\xff\xfe\x1f\xff\xfc\x01");
    cat.send(b"\xff\xfa\x1f\0\n\0\r\xff\xf0cat\r\0one\rt\xff\xf1wo\r");
    ann.hears("* cat joined\n<cat> one\n<cat> two");
}

#[cfg(unix)] // Windows cannot send Ctrl-C to one other process.
#[test]
fn at_a_shutdown_every_member_has_the_same_lines_and_then_the_goodbye() {
    if crate::program::is_under_wine() {
        return;
    }
    for _ in 0..5 {
        let (server, address, mut ann, mut bob) = lobby("4");
        let speaker = Member::join(address, "cy");
        ann.hears("* cy joined");
        bob.hears("* cy joined");
        thread::spawn(move || while speaker.0.get_ref().write_all(&b"hello\n".repeat(100)).is_ok() {});
        ann.hears("<cy> hello");
        bob.hears("<cy> hello");
        send_signal(server.child.id(), libc::SIGTERM);
        let [ann, bob] =
            [ann, bob].map(|mut member| thread::spawn(move || member.rest())).map(|rest| rest.join().unwrap());
        assert!(ann == bob, "{} and {} bytes", ann.len(), bob.len());
        assert!(ann.ends_with("* the server is shutting down\n"));
        server.finish(0);
    }
}
