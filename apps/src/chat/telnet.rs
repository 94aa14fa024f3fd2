//! Lines as `telnet` sends them (RFC 854): with commands among the text, and with any of its line ends.

use maypole::framing::{Frame, Framing};
use maypole::{Error, ErrorKind, Result};
use std::borrow::Cow;

pub(super) const LONGEST_LINE: usize = 4096;

/// "Interpret as command". It is in no UTF-8 text.
const IAC: u8 = 255;
const DONT: u8 = 254;
const DO: u8 = 253;
const WONT: u8 = 252;
const WILL: u8 = 251;
const SUBNEGOTIATION: u8 = 250;
const ERASE_LINE: u8 = 248;
const ERASE_CHARACTER: u8 = 247;
const SUBNEGOTIATION_END: u8 = 240;
/// With the three that line mode adds (RFC 1184), and "end of record".
const FIRST_COMMAND: u8 = 236;

/// Room in a line for commands, beyond a text of nothing but doubled `IAC`.
const LONGEST_COMMANDS: usize = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Decoder {
    #[default]
    Text,
    Command,
    /// After this verb.
    Option(u8),
    Subnegotiation,
    SubnegotiationCommand,
}

/// What a byte comes to.
enum Item {
    Nothing,
    Text(u8),
    /// It is no command, so it is text, and so was the `IAC` before it.
    TextAfterIac(u8),
    Command(u8),
    Negotiation(u8, u8),
}

fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

impl Decoder {
    fn next(&mut self, byte: u8) -> Item {
        let (state, item) = match (*self, byte) {
            (Self::Text, IAC) => (Self::Command, Item::Nothing),
            (Self::Text, _) | (Self::Command, IAC) => (Self::Text, Item::Text(byte)),
            (Self::Command, WILL..=DONT) => (Self::Option(byte), Item::Nothing),
            (Self::Command, SUBNEGOTIATION) => (Self::Subnegotiation, Item::Nothing),
            (Self::Command, FIRST_COMMAND..) => (Self::Text, Item::Command(byte)),
            (Self::Command, _) => (Self::Text, Item::TextAfterIac(byte)),

            (Self::Option(verb), _) => (Self::Text, Item::Negotiation(verb, byte)),
            (Self::Subnegotiation, IAC) => (Self::SubnegotiationCommand, Item::Nothing),
            (Self::SubnegotiationCommand, SUBNEGOTIATION_END) => (Self::Text, Item::Command(byte)),
            (Self::Subnegotiation | Self::SubnegotiationCommand, _) => (Self::Subnegotiation, Item::Nothing),
        };
        *self = state;
        item
    }
}

/// Lines that end in LF, CR LF, CR NUL or a lone CR, without the ending. Pass each to `decode`.
///
/// A command at the start of a line is a frame of its own, since its sender may wait for the answer.
#[derive(Debug)]
pub struct TelnetLines {
    limit: usize,
    has_commands: bool,
    needs_ending: bool,
    decoder: Decoder,
    /// How much of the line so far is text.
    text_len: usize,
    /// The last line ended in a CR, and what follows that had not arrived.
    is_after_cr: bool,
}

impl TelnetLines {
    /// A line may have `limit` bytes of text.
    pub fn new(limit: usize) -> Self {
        Self { limit, has_commands: true, needs_ending: false, decoder: Decoder::Text, text_len: 0, is_after_cr: false }
    }

    /// The same line ends, for input that is all text.
    pub fn without_commands(limit: usize) -> Self {
        Self { has_commands: false, ..Self::new(limit) }
    }

    /// A last line without an ending is then an empty frame. It may be the start of a line that will be sent again.
    pub fn whole_only(self) -> Self {
        Self { needs_ending: true, ..self }
    }

    /// For a stream that has had lines, the last of whose ending may be yet to come.
    pub fn continued(self) -> Self {
        Self { is_after_cr: true, ..self }
    }

    /// Where the line starts, after what is left of the last one's ending.
    fn start(&self, input: &[u8]) -> usize {
        usize::from(self.is_after_cr && matches!(input[0], b'\n' | 0))
    }

    fn add_text(&mut self, len: usize) -> Result {
        self.text_len += len;
        if self.text_len > self.limit {
            let message = format_args!("line too long: the limit is {} bytes", self.limit);
            return Err(Error::new(ErrorKind::FrameTooLong, message).into());
        }
        Ok(())
    }

    fn frame(&mut self, input: &[u8], end: usize, len: usize) -> Frame {
        let frame = Frame::new(self.start(input)..end, len);
        self.is_after_cr = end + 1 == len && input[end] == b'\r';
        self.text_len = 0;
        frame
    }
}

impl Framing for TelnetLines {
    fn max_len(&self) -> usize {
        2 * self.limit + LONGEST_COMMANDS
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        let mut place = seen.max(self.start(input));
        while place < input.len() {
            if self.decoder == Decoder::Text {
                let rest = &input[place..];
                let special = if self.has_commands { IAC } else { b'\n' };
                let len = memchr::memchr3(b'\r', b'\n', special, rest).unwrap_or(rest.len());
                self.add_text(len)?;
                place += len;
            }
            let Some(&byte) = input.get(place) else { break };
            place += 1;
            match self.decoder.next(byte) {
                Item::Text(_) | Item::TextAfterIac(_) if is_line_end(byte) => {
                    let has_second_byte = byte == b'\r' && matches!(input.get(place), Some(b'\n' | 0));
                    return Ok(Some(self.frame(input, place - 1, place + usize::from(has_second_byte))));
                }
                Item::Text(_) => self.add_text(1)?,
                Item::TextAfterIac(_) => self.add_text(2)?,
                Item::Command(_) | Item::Negotiation(..) if self.text_len == 0 => {
                    return Ok(Some(self.frame(input, place, place)));
                }
                Item::Command(_) | Item::Negotiation(..) | Item::Nothing => {}
            }
        }
        Ok(None)
    }

    fn find_last(&mut self, rest: &[u8]) -> Result<Frame> {
        if self.needs_ending {
            return Ok(Frame::new(0..0, rest.len()));
        }
        Ok(self.frame(rest, rest.len(), rest.len()))
    }
}

/// The text of a frame, and the answer to its commands: every option is refused.
pub fn decode(frame: &[u8]) -> (Cow<'_, [u8]>, Vec<u8>) {
    let mut answer = Vec::new();
    if !frame.contains(&IAC) {
        return (frame.into(), answer);
    }
    let mut text = Vec::new();
    let mut decoder = Decoder::Text;
    for &byte in frame {
        match decoder.next(byte) {
            Item::Text(byte) => text.push(byte),
            Item::TextAfterIac(byte) => text.extend([IAC, byte]),
            Item::Command(ERASE_LINE) => text.clear(),
            // All the bytes of one UTF-8 character.
            Item::Command(ERASE_CHARACTER) => while text.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {},
            // After Ctrl-C, `telnet` shows nothing until it has this answer.
            Item::Negotiation(DO, option) => answer.extend([IAC, WONT, option]),
            Item::Negotiation(WILL, option) => answer.extend([IAC, DONT, option]),
            Item::Nothing | Item::Command(_) | Item::Negotiation(..) => {}
        }
    }
    if decoder == Decoder::Command {
        text.push(IAC);
    }
    (text.into(), answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines that are not empty and the answer, when `input` comes in pieces of this size.
    fn read(input: &[u8], piece: usize) -> Result<(Vec<String>, Vec<u8>)> {
        let mut framing = TelnetLines::new(8);
        let mut frames = Vec::new();
        let mut unread = Vec::new();
        for piece in input.chunks(piece) {
            let mut seen = unread.len();
            unread.extend(piece);
            while !unread.is_empty()
                && let Some(frame) = framing.find(&unread, std::mem::take(&mut seen))?
            {
                let (payload, len) = frame.into_parts();
                frames.push(unread[payload].to_vec());
                unread.drain(..len);
            }
        }
        if !unread.is_empty() {
            frames.push(unread[framing.find_last(&unread)?.into_parts().0].to_vec());
        }
        let (texts, answers): (Vec<_>, Vec<_>) = frames.iter().map(|frame| decode(frame)).unzip();
        let lines = texts.iter().filter(|text| !text.is_empty()).map(|text| String::from_utf8_lossy(text).into());
        Ok((lines.collect(), answers.concat()))
    }

    #[test]
    fn commands_and_line_ends_are_no_text_however_the_input_is_split() {
        let cases: [(&[u8], &[&str], &[u8]); 8] = [
            (b"a\nb\r\nc\r\0d\re\r\r\nf", &["a", "b", "c", "d", "e", "f"], b""),
            (b"\xff\xfb\x1f\xff\xfd\x01\xff\xfc\x03bob\r\n", &["bob"], b"\xff\xfe\x1f\xff\xfc\x01"),
            (b"b\xff\xfa\x1f\0\n\xff\xff\r\xff\xf0ob\xff\xfb\n\xff\xfd\r\r\0", &["bob"], b"\xff\xfe\n\xff\xfc\r"),
            (b"\xff\xf4\xff\xfd\x06", &[], b"\xff\xfc\x06"),
            (b"1234\xff\xf1\xff\xf1\xff\xf15678\r", &["12345678"], b""),
            (b"no\xff\xf8a\xc3\xa9\xff\xf7b\n", &["ab"], b""),
            (b"a\xff\xffb\xffc\xff\nd\n", &["a\u{fffd}b\u{fffd}c\u{fffd}", "d"], b""),
            (b"a\xff\xfe\nb\xff\xfc\rc\r\n", &["abc"], b""),
        ];
        for (input, lines, answer) in cases {
            for piece in 1..=input.len() {
                let (found, found_answer) = read(input, piece).unwrap();
                assert!(found == lines && found_answer == answer, "{input:?} by {piece}: {found:?}, {found_answer:?}");
            }
        }
    }

    #[test]
    fn only_text_counts_against_the_limit() {
        for piece in [1, 20] {
            assert_eq!(
                read(b"1234\xff\xf156789", piece).unwrap_err().to_string(),
                "line too long: the limit is 8 bytes"
            );
        }
    }
}
