//! What a named member's line asks for.

use super::text::{Name, is_unseen, printable};
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

pub const HELP: &str = "\
* /say TEXT       speak, even if the text starts with /
* /me TEXT        act
* /msg NAME TEXT  speak to one member, in any room
* /join ROOM      move to a room, making it if need be
* /nick NAME      change your name
* /history N      show the last N lines of your room; a plain client gets times in UTC
* /who            list the members of your room
* /rooms          list the rooms
* /quit           leave
";

/// For a `/history` with no number.
const USUAL_HISTORY: usize = 20;
/// What keyboards give in place of a slash.
const SLASHES: [char; 4] = ['/', '\\', '／', '＼'];
/// `nc` and `telnet` pass on Backspace and the arrow keys, so a member may think that what came before is gone.
const EDITS: [char; 3] = ['\x08', '\x1b', '\x7f'];

/// How kept lines are to tell when they were said.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Times {
    Utc,
    Unix,
}

/// Every text in one is printable.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Say(String),
    Me(String),
    Msg(Name, String),
    /// With the id up to which a session has the room's lines.
    Join(Name, Option<u64>),
    Nick(Name),
    History(usize, Times),
    /// Asks for the id of the latest line.
    Mark,
    Who,
    Rooms,
    Help,
    Quit,
}

impl Command {
    /// Whether it causes no more output for each member than its own length and a name.
    pub fn is_speech(&self) -> bool {
        matches!(self, Self::Say(_) | Self::Me(_) | Self::Msg(..))
    }

    /// `line` is not blank. The error is for the member to read.
    pub fn parse(line: &str) -> Result<Self, String> {
        // Most lines have nothing that could begin a command.
        if !SLASHES.iter().any(|&slash| line.contains(slash)) {
            return Ok(Self::Say(printable(line)));
        }
        if follows_edit(&plain(line), "msg") {
            return Err("not sent: it has a /msg after a Backspace or an arrow key; type it anew".into());
        }
        // A stray space before `/msg` must not tell the whole room.
        let Some(command) = line.trim().strip_prefix('/') else {
            if looks_private(line) {
                return Err("not sent: for one member, type /msg NAME TEXT; for the room, put /say before it".into());
            }
            if is_join(line) {
                return Err("not sent: to move, type /join ROOM; for the room, put /say before it".into());
            }
            return Ok(Self::Say(printable(line)));
        };
        let (word, rest) = first_word(command);
        let usage = |form: &str| Err(format!("usage: {form}"));
        match (word.to_lowercase().as_str(), rest) {
            ("say", "") => usage("/say TEXT"),
            // Only one space goes, so that indented text stays so.
            ("say", _) => {
                Ok(Self::Say(printable(line.trim_start().split_once(char::is_whitespace).unwrap_or_default().1)))
            }
            ("me", "") => usage("/me TEXT"),
            ("me", text) => Ok(Self::Me(printable(text))),
            ("msg", rest) => match first_word(rest) {
                (_, "") => usage("/msg NAME TEXT"),
                (name, text) => Ok(Self::Msg(Name::new(name)?, printable(text))),
            },
            ("join", "") => usage("/join ROOM"),
            ("join", room) => Ok(Self::Join(Name::new(room)?, None)),
            ("nick", "") => usage("/nick NAME"),
            ("nick", name) => Name::new(name).map(Self::Nick),
            ("history", count) => Self::history(count, Times::Utc),
            ("mark", "") => Ok(Self::Mark),
            ("who", "") => Ok(Self::Who),
            ("who", _) => usage("/who"),
            ("rooms", _) => Ok(Self::Rooms),
            ("help", _) => Ok(Self::Help),
            ("quit", _) => Ok(Self::Quit),
            _ => Err(format!("unknown command /{:.32}; try /help", printable(word))),
        }
    }

    /// As `parse`, with the commands that only `/send` can carry.
    pub fn parse_numbered(line: &str) -> Result<Self, String> {
        let (word, rest) = first_word(line.trim());
        match word.to_lowercase().as_str() {
            "/past" => Self::history(rest, Times::Unix),
            "/rejoin" => {
                let (room, after) = first_word(rest);
                let after = after.parse().map_err(|_| "usage: /rejoin ROOM ID")?;
                Ok(Self::Join(Name::new(room)?, Some(after)))
            }
            _ => Self::parse(line),
        }
    }

    fn history(count: &str, times: Times) -> Result<Self, String> {
        if count.is_empty() {
            Ok(Self::History(USUAL_HISTORY, times))
        } else if count.bytes().all(|byte| byte == b'0') {
            Err("ask for at least one line: /history N".into())
        } else if count.bytes().all(|byte| byte.is_ascii_digit()) {
            Ok(Self::History(count.parse().unwrap_or(usize::MAX), times))
        } else {
            Err("usage: /history N".into())
        }
    }
}

/// Whether `line` is a `/msg`, or was meant as one.
pub fn looks_private(line: &str) -> bool {
    looks_like(line, "msg")
}

fn looks_like(line: &str, command: &str) -> bool {
    let line = plain(line);
    let after_slash = line.trim_start_matches(is_unseen).strip_prefix(SLASHES);
    after_slash.is_some_and(|text| starts_with_word(text, command) || is_mistyped(text, command))
        || follows_edit(&line, command)
}

fn follows_edit(line: &str, command: &str) -> bool {
    let edited = line.split_once(EDITS).unwrap_or_default().1;
    edited.split(SLASHES).skip(1).any(|text| starts_with_word(text, command))
}

fn starts_with_word(text: &str, wanted: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_alphanumeric());
    words.find(|word| !word.is_empty()).is_some_and(|word| word.eq_ignore_ascii_case(wanted))
}

/// With narrow letters for the wide ones of an input method, and without colours, which no key sends.
fn plain(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.trim_start_matches(|c| matches!(c, '0'..='9' | ';' | ':')).strip_prefix(['m', 'K']) {
            Some(text) => plain += text,
            None => plain.extend(["\x1b[", part]),
        }
    }
    if plain.is_ascii() { plain } else { plain.nfkc().collect() }
}

/// Whether `line` is a `/join`, or was meant as one: even one that is disguised or mistyped.
pub fn is_join(line: &str) -> bool {
    looks_like(line, "join")
}

/// Whether it starts with `command`: scrambled, with one wrong letter, cut short, or run into what follows.
fn is_mistyped(text: &str, command: &str) -> bool {
    let word = first_word(text).0.to_lowercase();
    let is_scrambled = word.len() == command.len() && command.chars().all(|letter| word.contains(letter));
    let is_near = word.starts_with(command) || command.starts_with(&word) || strsim::levenshtein(&word, command) == 1;
    !word.is_empty() && !word.contains(SLASHES) && (is_scrambled || is_near)
}

pub fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_ignore_case_and_spacing_but_arguments_keep_theirs() {
        let bob = Name::new("Bob").unwrap();
        assert_eq!(Command::parse(" /MSG\tBob   Hi  there "), Ok(Command::Msg(bob.clone(), "Hi  there".into())));
        assert_eq!(Command::parse("/Nick Bob "), Ok(Command::Nick(bob)));
        assert_eq!(Command::parse(" /Say   /bin is here"), Ok(Command::Say("  /bin is here".into())));
        assert_eq!(Command::parse("/HISTORY 99999999999999999999999"), Ok(Command::History(usize::MAX, Times::Utc)));
        assert_eq!(Command::parse("/history 00"), Err("ask for at least one line: /history N".into()));
        assert_eq!(Command::parse("  indented"), Ok(Command::Say("  indented".into())));
    }

    #[test]
    fn a_mistyped_msg_is_never_speech() {
        let punctuated = ["/msg: bob", "/msg,bob", "/ msg bob", "//msg bob", "/mgs bob", "\\mgs bob"];
        let wide = ["／ｍｓｇ\u{3000}bob", "＼ＭＳＧ bob", "／mgs bob"];
        let disguised =
            ["\\msg bob", "／MSG bob", "\u{200b}/msg bob", "\u{feff}/msg bob", "x\x08/msg bob", "\x1b[A/msg bob"];
        for start in punctuated.into_iter().chain(wide).chain(disguised) {
            assert!(Command::parse(&format!("{start} secret")).is_err(), "{start:?}");
        }
        for text in ["try /msg bob hi", "src/msg.rs", "\\mesh", "\\o/"] {
            assert_eq!(Command::parse(text), Ok(Command::Say(text.into())));
        }
        assert_eq!(Command::parse("/say \\msg"), Ok(Command::Say("\\msg".into())));
    }

    #[test]
    fn a_msg_after_an_edit_is_never_speech_whatever_came_before() {
        for start in
            ["w/o\x08\x08\x08", "see http://x\x1b[H", "/me hi\x7f", "/say \x1b[1;5D", "/msg cat \x08", "\x1b[1m"]
        {
            assert!(Command::parse(&format!("{start}/msg bob secret")).is_err(), "{start:?}");
        }
    }

    #[test]
    fn colours_are_no_edits() {
        for text in ["\x1b[31merror\x1b[0m in src/join.rs", "\x1b[01;31m\x1b[Ka\x1b[m/msg.c b/join.c"] {
            assert!(matches!(Command::parse(text), Ok(Command::Say(_))) && !is_join(text), "{text:?}");
        }
    }

    #[test]
    fn a_bad_command_says_what_is_wrong() {
        assert_eq!(Command::parse("/msg bob").unwrap_err(), "usage: /msg NAME TEXT");
        assert_eq!(Command::parse("/join two words").unwrap_err(), "a name has no spaces");
        assert_eq!(Command::parse("/\x1b[2J x").unwrap_err(), "unknown command /�[2J; try /help");
    }
}
