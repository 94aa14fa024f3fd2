//! `maypole-chat join` on a real pty, as a terminal emulator shows it.

use crate::chat::Member;
use crate::emulator::Emulator;
use crate::program::{Program, chat, is_under_wine};
use maypole_tests::*;
use rustix::termios::{LocalModes, tcgetattr};
use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

struct Terminal {
    child: Child,
    slave: File,
    emulator: Emulator,
}

#[allow(unsafe_code)]
fn start_client(slave: &File, address: SocketAddr, kind: &str, no_color: &str, flags: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_program-chat"));
    command
        .args(["join", &address.to_string(), "--name", "ann"])
        .args(flags)
        .env("TERM", kind)
        .env("NO_COLOR", no_color);
    command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave.try_clone().unwrap());
    let take_terminal =
        || Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(std::io::stdin()))?);
    // So that the closure finds it made, and need not allocate.
    let _ = std::io::stdin();
    // SAFETY: the closure makes two system calls, and nothing else.
    unsafe { command.pre_exec(take_terminal) }.spawn().unwrap()
}

impl Terminal {
    fn join(address: SocketAddr, kind: &str, no_color: &str) -> Self {
        Self::join_with(address, kind, no_color, &[])
    }

    fn join_with(address: SocketAddr, kind: &str, no_color: &str, flags: &[&str]) -> Self {
        let (master, slave) = open_pty();
        let child = start_client(&slave, address, kind, no_color, flags);
        Self { child, slave, emulator: Emulator::new(master) }
    }

    fn types(&self, keys: &str) {
        self.emulator.types(keys);
    }

    #[track_caller]
    fn shows(&self, end: &str) -> String {
        self.emulator.shows(end)
    }

    /// Waits for the end, after which the terminal must be as it was.
    #[track_caller]
    fn exit_code(&mut self) -> Option<i32> {
        let code = self.child.wait().unwrap().code();
        assert!(tcgetattr(&self.slave).unwrap().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO));
        code
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn lobby(no_color: &str) -> (Program, Member, Terminal) {
    let (server, address) = Program::serve(chat(&[]));
    let (mut bob, ann) = (Member::join(address, "bob"), Terminal::join(address, "xterm", no_color));
    ann.shows("lists the commands\n>");
    bob.hears("* ann joined");
    (server, bob, ann)
}

#[test]
fn incoming_lines_go_above_what_is_being_typed() {
    let (_server, mut bob, ann) = lobby("");
    for typed in ["half a thought".to_owned(), "é".repeat(78), "long ".repeat(40) + "end"] {
        ann.types(&typed);
        ann.shows(&format!("\n> {typed}"));
        bob.send("one\ntwo\n");
        ann.shows(&format!("\n<bob> one\n<bob> two\n> {typed}"));
        ann.types("!\r");
        bob.hears(&format!("<ann> {typed}!"));
        ann.shows(&format!("<bob> two\n> {typed}!\n>"));
    }
}

#[test]
fn a_flood_is_shown_to_its_end() {
    let (_server, bob, ann) = lobby("");
    ann.types("typing");
    let padding = "x".repeat(60);
    bob.send((0..9000).map(|number| format!("{padding}{number}\n")).collect::<String>());
    ann.shows(&format!("8998\n<bob> {padding}8999\n> typing"));
}

#[test]
fn lines_can_be_edited_and_recalled_and_ctrl_d_leaves() {
    let (_server, mut bob, mut ann) = lobby("");
    let (left, up, backspace, ctrl_a, ctrl_c) = ("\x1b[D", "\x1b[A", '\x7f', '\x01', '\x03');
    ann.types(&format!("helxo{left}{backspace}l{ctrl_a}oh \r{up} again\rnever sent{ctrl_c}"));
    ann.shows("* Ctrl-D leaves\n>");
    ann.types("last\r\x04");
    bob.hears("<ann> oh hello\n<ann> oh hello again\n<ann> last\n* ann left");
    assert_eq!(ann.exit_code(), Some(0));
}

#[test]
fn names_have_colours_unless_no_color_is_set() {
    for (no_color, has_colour) in [("", true), ("1", false)] {
        let (_server, bob, ann) = lobby(no_color);
        bob.send("hello\n");
        ann.shows("<bob> hello\n>");
        let is_coloured = |column| ann.emulator.is_coloured(1, column);
        assert_eq!((is_coloured(1), is_coloured(6)), (has_colour, false));
    }
}

#[test]
fn a_server_that_goes_away_leaves_one_message_and_a_working_terminal() {
    // There the server is not killed, and so says goodbye.
    if is_under_wine() {
        return;
    }
    let (server, bob, mut ann) = lobby("");
    ann.types("typing");
    ann.shows("> typing");
    drop(bob);
    ann.shows("* bob left\n> typing");
    drop(server);
    let text = ann.shows("has gone: it closed the connection");
    assert!(text.contains("* bob left\nerror: the server at "), "{text}");
    assert_eq!(ann.exit_code(), Some(1));
}

#[test]
fn quit_leaves_while_the_server_is_away() {
    let (server, address) = Program::serve(chat(&[]));
    let mut ann = Terminal::join_with(address, "xterm", "", &["--reconnect"]);
    ann.shows("lists the commands\n>");
    drop(server);
    ann.shows("your lines wait for the next one\n>");
    ann.types("/quit\r");
    wait_until(|| ann.child.try_wait().unwrap().is_some());
    assert_eq!(ann.exit_code(), Some(0));
}

#[test]
fn a_signal_restores_the_terminal() {
    let (_server, _bob, mut ann) = lobby("");
    send_signal(ann.child.id(), libc::SIGTERM);
    assert_eq!(ann.exit_code(), Some(0));
}

#[test]
fn a_paste_waits_for_enter_and_goes_line_by_line() {
    let (_server, mut bob, ann) = lobby("");
    ann.types("\x1b[200~one\r\ntwo\rthree\x1b[201~");
    ann.shows("> one\n> two\n> three");
    ann.types("!\r");
    bob.hears("<ann> one\n<ann> two\n<ann> three!");
}

#[test]
fn a_private_paste_stays_private_even_if_it_is_mistyped() {
    let (_server, mut bob, ann) = lobby("");
    ann.types("\x1b[200~/msg: bob one\ntwo\x1b[201~\r");
    ann.shows("! no line was sent: unknown command /msg:; try /help\n>");
    ann.types("\x1b[200~/msg bob three\nfour\x1b[201~\r");
    bob.hears("[ann] three\n[ann] four");
}

#[test]
fn a_private_paste_stays_private_if_the_terminal_does_not_mark_it() {
    let (_server, mut bob, ann) = lobby("");
    // It takes the editor several reads, some of which end with a line.
    let lines = Vec::from_iter((0..100).map(|number| format!("{number:031}")));
    ann.types(&format!("/msg bob {:022}\r{}\rlast", 0, lines.join("\r")));
    ann.shows("99\n> last");
    ann.types("\r");
    bob.hears(&format!("[ann] {:022}\n[ann] {}\n[ann] last", 0, lines.join("\n[ann] ")));
    ann.shows("* that went only to bob, as the end of a paste\n>");
    ann.types("for all\r");
    bob.hears("<ann> for all");
}

#[test]
fn a_dumb_terminal_gets_plain_lines() {
    let (_server, address) = Program::serve(chat(&[]));
    let (mut bob, mut ann) = (Member::join(address, "bob"), Terminal::join(address, "dumb", ""));
    ann.shows("lists the commands");
    ann.types("hello\r\x04");
    bob.hears("* ann joined\n<ann> hello\n* ann left");
    assert_eq!(ann.exit_code(), Some(0));
    ann.shows("lists the commands\nhello");
}

#[test]
fn a_stray_control_key_on_a_dumb_terminal_ends_nothing() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    let ann = Terminal::join(address, "dumb", "");
    ann.shows("lists the commands");
    ann.types("one\x01two\rthree\r");
    bob.hears("* ann joined\n<ann> one\u{fffd}two\n<ann> three");
}

#[test]
fn a_line_that_outgrows_the_limit_as_it_is_decoded_is_refused_once() {
    let (_server, address) = Program::serve(chat(&[]));
    let (mut bob, mut ann) = (Member::join(address, "bob"), Terminal::join(address, "dumb", ""));
    ann.shows("lists the commands");
    ann.emulator.types([0xe0; 1750]);
    ann.types("\rafter\r\x04");
    bob.hears("* ann joined\n<ann> after\n* ann left");
    assert_eq!(ann.exit_code(), Some(0));
}

#[test]
fn a_rooms_recent_lines_are_shown_on_entering_it() {
    let (_server, mut bob, ann) = lobby("");
    bob.asks("/join garden\nearlier\n/who", "* you are now in garden\n* members of garden: bob");
    ann.types("/join garden\r");
    assert!(ann.shows(" <bob> earlier\n>").contains("* you are now in garden\n* "));
}

#[test]
fn a_client_whose_terminal_closes_leaves_and_ends() {
    if is_under_wine() {
        return;
    }
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    let (mut master, slave) = open_pty();
    let mut client = start_client(&slave, address, "xterm", "1", &[]);
    bob.hears("* ann joined");
    bob.send("drawn\n");
    let mut screen = String::new();
    while !screen.split_once("drawn").is_some_and(|(_, rest)| rest.contains("> ")) {
        let mut bytes = [0; 4096];
        let len = master.read(&mut bytes).unwrap();
        let text = String::from_utf8_lossy(&bytes[..len]);
        master.write_all("\x1b[1;1R".repeat(text.matches("\x1b[6n").count()).as_bytes()).unwrap();
        screen += &text;
    }
    drop(master);
    bob.hears("* ann left");
    client.wait().unwrap();
}
