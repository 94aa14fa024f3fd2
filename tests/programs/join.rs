//! `maypole-chat join`, with piped input.

use crate::chat::Member;
use crate::program::{Program, chat, ended_with, join};
use maypole_tests::*;
use std::io::{Seek, Write};
use std::process::{Command, Stdio};

fn file_with(text: impl AsRef<[u8]>) -> std::fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_ref()).and_then(|()| file.rewind()).unwrap();
    file
}

/// Checks the exit code, and returns stdout and stderr.
#[track_caller]
fn run(code: i32, mut command: Command, stdin: impl Into<Stdio>) -> (String, String) {
    ended_with(code, command.stdin(stdin).output().unwrap())
}

const WELCOME: &str = "* welcome, ann: you are in lobby, and /help lists the commands\n";

#[test]
fn every_line_is_sent_and_the_answers_are_plain_text() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    let lines: String = (0..2000).map(|number| format!("line {number}\r\n")).collect();
    let outcome = run(0, join(address, "ann"), file_with(format!("\u{feff}{lines}\n/WHO\nunended")));
    assert_eq!(outcome, (format!("{WELCOME}* members of lobby: bob, ann\n"), String::new()));
    bob.hears("* ann joined");
    (0..2000).for_each(|number| bob.hears(&format!("<ann> line {number}")));
    bob.hears("<ann> unended\n* ann left");
}

#[test]
fn no_input_or_a_quit_among_it_is_a_clean_end() {
    let (_server, address) = Program::serve(chat(&[]));
    assert_eq!(run(0, join(address, "ann"), Stdio::null()), (WELCOME.into(), String::new()));
    let (stdin, mut still_open) = std::io::pipe().unwrap();
    still_open.write_all(b"/quit\n").unwrap();
    assert_eq!(run(0, join(address, "ann"), stdin), (format!("{WELCOME}* goodbye\n"), String::new()));
}

#[test]
fn output_that_nobody_reads_keeps_no_line_from_being_sent() {
    let (_server, address) = Program::serve(chat(&[]));
    let (mut bob, closed) = (Member::join(address, "bob"), || std::io::pipe().unwrap().1);
    let output = join(address, "ann").stdin(file_with("/who\nhello\n")).stdout(closed()).stderr(closed()).output();
    ended_with(0, output.unwrap());
    bob.hears("* ann joined\n<ann> hello\n* ann left");
}

#[test]
fn a_refusal_is_one_message_and_exit_1() {
    let ((_server, address), (_socket, closed)) = (Program::serve(chat(&[])), refusing_port());
    let mut ann = Member::join(address, "ann");
    let cases = [
        (closed, "bob", format!("error: cannot connect to {closed}: ")),
        (address, "ANN", "error: cannot join as \"ANN\": ".into()),
        (address, "b ob", "error: cannot join as \"b ob\": a name has no spaces\n".into()),
    ];
    for (address, name, start) in cases {
        let (stdout, stderr) = run(1, join(address, name), file_with("eve\n"));
        assert!(stdout.is_empty() && stderr.starts_with(&start), "{stdout} {stderr}");
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
    }
    ann.asks("/who", "* members of lobby: ann");
}

#[test]
fn a_line_that_is_too_long_is_an_error_after_the_lines_before_it() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    let (_, stderr) = run(1, join(address, "ann"), file_with(format!("short\n{}\n", "x".repeat(4097))));
    assert_eq!(stderr, "error: stdin: line too long: the limit is 4096 bytes\n");
    bob.hears("* ann joined\n<ann> short\n* ann left");
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn text_that_windows_saved_is_read() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    for ending in ["", "\r\n", "\x1a", "\r\n\x1a"] {
        let text = format!("\u{feff}café\r\n/me 🙂{ending}");
        for bytes in [utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes), text.into_bytes()] {
            run(0, join(address, "ann"), file_with(bytes));
            bob.hears("* ann joined\n<ann> café\n~ ann 🙂\n* ann left");
        }
    }
}

#[test]
fn input_that_is_no_text_is_refused_and_not_posted() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    let without_mark = ["hi\r\n", "你好\r\n", "привет"].map(|text| utf16(text, u16::to_le_bytes));
    let big_endian = utf16("hi\r\n", u16::to_be_bytes);
    let windows_1252 = [&b"caf\xe9\r\n"[..], b"caf\xe9"];
    let others = [&big_endian[..], b"\xff\xfeh\0i", b"\xff\xfe\0\0h\0\0\0", b"one\x1atwo\r\n"];
    for bytes in without_mark.iter().map(Vec::as_slice).chain(windows_1252).chain(others) {
        let (_, stderr) = run(1, join(address, "ann"), file_with(bytes));
        assert!(stderr.starts_with("error: stdin: ") && stderr.ends_with("save it as UTF-8\n"), "{stderr}");
        bob.hears("* ann joined\n* ann left");
    }
}

#[test]
fn input_that_turns_out_to_be_no_text_says_how_far_it_is_sent() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    for ending in ["\n", "\r\n", "\r"] {
        let good = ("x".repeat(999) + ending).repeat(100);
        let (_, stderr) = run(1, join(address, "ann"), file_with([good.as_bytes(), b"caf\xe9\n"].concat()));
        let lines = std::iter::repeat_with(|| bob.line()).take_while(|line| line != "* ann left").count() - 1;
        assert!(stderr.contains(&format!("sent only up to line {lines}, since")), "{lines}: {stderr}");
    }
}

#[test]
fn input_ends_at_a_join_that_is_refused() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    let (_, stderr) = run(1, join(address, "ann"), file_with("before\n/join book club\nfor the club\n"));
    assert_eq!(stderr, "error: stopped at a /join that was refused: a name has no spaces\n");
    bob.hears("* ann joined\n<ann> before\n* ann left");
}

#[test]
fn input_ends_at_a_join_that_is_mistyped_or_disguised() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    for slip in
        ["/jion ops", "/joim ops", "/jon ops", "/joinops", "/j ops", "\u{200b}/join ops", "\\join ops", "／JOIN ops"]
    {
        let (_, stderr) = run(1, join(address, "ann"), file_with(format!("{slip}\nsecret\n")));
        assert!(stderr.starts_with("error: stopped at a /join that was refused"), "{stderr}");
        bob.hears("* ann joined\n* ann left");
    }
}

#[test]
fn a_line_that_is_refused_fails_the_run_and_the_others_are_sent() {
    let (_server, address) = Program::serve(chat(&[]));
    let mut bob = Member::join(address, "bob");
    for flags in [&[][..], &["--reconnect"]] {
        for line in ["/msg carol the disk is full", "/var/log is full"] {
            let mut command = join(address, "ann");
            command.args(flags);
            let (_, stderr) = run(1, command, file_with(format!("{line}\nlater\n")));
            assert!(stderr.starts_with("error: a line was refused: "), "{stderr}");
            bob.hears("* ann joined\n<ann> later\n* ann left");
        }
    }
}

#[test]
fn a_server_that_goes_away_is_one_message_and_its_words_stay_text() {
    let ((server, address), (stdin, _still_open)) = (listener(), std::io::pipe().unwrap());
    let serve = std::thread::spawn(move || {
        let mut client = patient(server.accept().unwrap().0);
        assert_eq!(read_exactly(&client, 4), b"ann\n");
        client.write_all(b"* welcome\n<eve> \x1b[2J\n").unwrap();
    });
    let gone = format!("error: the server at {address} has gone: it closed the connection\n");
    assert_eq!(run(1, join(address, "ann"), stdin), ("* welcome\n<eve> \u{fffd}[2J\n".into(), gone));
    serve.join().unwrap();
}
