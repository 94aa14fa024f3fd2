//! What is entered at once on a terminal. A paste has several lines, and each must reach only those it is meant for.

use crate::chat::command::{Command, first_word, is_join, looks_private};
use crate::chat::telnet::LONGEST_LINE;

/// A terminal that does not mark a paste enters it line by line, so the lines that wait behind a `/msg` follow that.
#[derive(Default)]
pub(super) struct Paste {
    /// The latest `/msg`, or what was meant as one, for as long as more input waits.
    private: Option<String>,
}

impl Paste {
    /// The lines for the server, or why none is to be sent. `has_more` if input was waiting behind `text`.
    pub fn enter(&mut self, text: &str, has_more: bool) -> Result<Vec<String>, String> {
        // A command may have been typed ahead.
        let is_command = Command::parse(text).is_ok_and(|command| !matches!(command, Command::Say(_) | Command::Me(_)));
        let sent = match &self.private {
            Some(private) if !is_command => lines(&format!("{private}\n{text}")).map(|mut lines| lines.split_off(1)),
            _ => lines(text),
        };
        let latest = text.lines().rfind(|line| looks_private(line)).map(str::to_owned);
        self.private = latest.or(self.private.take()).filter(|_| has_more);
        sent
    }
}

/// After the first line, only a `/msg` is a command, and after a `/say` nothing is.
fn lines(text: &str) -> Result<Vec<String>, String> {
    let is_paste = text.trim().contains('\n');
    let is_all_speech = first_word(text.trim_start()).0.eq_ignore_ascii_case("/say");
    let mut lines = Vec::new();
    let mut recipient = None;
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let line = match &recipient {
            _ if lines.is_empty() => line.to_owned(),
            _ if is_all_speech => format!("/say {line}"),
            _ if looks_private(line) => line.to_owned(),
            Some(name) => format!("/msg {name} {line}"),
            // As speech, it would leave the lines after it in the wrong room.
            None if is_join(line) => {
                return Err(
                    "no line was sent: only the first can be a /join; to say all, put /say before the first".into()
                );
            }
            None if line.trim_start().starts_with('/') => format!("/say {line}"),
            None => line.to_owned(),
        };
        // The server would hang up on it.
        if line.len() > LONGEST_LINE {
            return Err(format!("not sent: the limit of a line is {LONGEST_LINE} bytes"));
        }
        match Command::parse(&line) {
            Ok(Command::Msg(name, _)) => recipient = Some(name),
            // The lines after a `/join` or `/msg` that is refused would go to the room.
            Err(reason) if is_paste => return Err(format!("no line was sent: {reason}")),
            // A line on its own is for the server to judge, which may know more commands.
            _ => {}
        }
        lines.push(line);
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_after_a_msg_go_to_that_member() {
        let sent = lines("hi\n/msg bob one\n\ntwo\n/msg cat three\n/four").unwrap();
        assert_eq!(sent, ["hi", "/msg bob one", "/msg bob two", "/msg cat three", "/msg cat /four"]);
    }

    #[test]
    fn lines_that_wait_behind_a_msg_follow_it_until_the_input_pauses() {
        let mut paste = Paste::default();
        let typed =
            [("/msg bob one", true), ("", true), ("/who", true), ("/me two", true), ("/3", false), ("hi", false)];
        let sent = typed.map(|(line, has_more)| paste.enter(line, has_more).unwrap()).concat();
        assert_eq!(sent, ["/msg bob one", "/who", "/msg bob /me two", "/msg bob /3", "hi"]);

        assert_eq!(paste.enter("/mgs bob one", true).unwrap(), ["/mgs bob one"]);
        assert!(paste.enter("two", true).is_err() && paste.enter("three", false).is_err());
    }

    #[test]
    fn no_later_line_runs_as_a_command() {
        let sent = lines("/join den\n/nick zed\n  // a comment\n/quit\nlast").unwrap();
        assert_eq!(sent, ["/join den", "/say /nick zed", "/say   // a comment", "/say /quit", "last"]);
        assert!(lines("bye\n/join den\nsecret").is_err());
        assert_eq!(lines("/say a\n// join them\n// msg").unwrap(), ["/say a", "/say // join them", "/say // msg"]);
    }

    #[test]
    fn one_bad_command_holds_back_all_lines() {
        for first in ["/join two words", "/msg: bob one", "/msg bob", "/mgs bob one", "/mag bob one", "/m bob one"] {
            assert!(lines(&format!("{first}\nsecret")).is_err(), "{first}");
            assert!(lines(&format!("hi\n{first}\nsecret")).is_err(), "{first}");
        }
    }
}
