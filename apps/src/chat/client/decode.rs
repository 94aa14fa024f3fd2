//! Piped bytes as text: UTF-8, or UTF-16 with a byte order mark.

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use maypole::{Layer, Link, Result};

const NOT_TEXT: &str = "it is not text in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8";
/// Some programs of Windows end a file with it.
const CTRL_Z: char = '\x1a';

/// Delivers UTF-8, and fails at input that is no text.
pub(super) struct Decode {
    decoder: Decoder,
    has_ended: bool,
    /// How many it has delivered.
    lines: usize,
    ends_in_cr: bool,
}

/// No text has the control characters beyond those for layout, the bell and colours.
fn is_binary(c: char) -> bool {
    c < ' ' && !matches!(c, '\x07'..='\r' | '\x1b')
}

impl Decode {
    pub fn new() -> Self {
        Self { decoder: UTF_8.new_decoder(), has_ended: false, lines: 0, ends_in_cr: false }
    }

    fn text_of(&mut self, input: &[u8], is_last: bool) -> Result<String, &'static str> {
        let longest = self.decoder.max_utf8_buffer_length_without_replacement(input.len()).ok_or(NOT_TEXT)?;
        let mut text = String::with_capacity(longest);
        let (result, _) = self.decoder.decode_to_string_without_replacement(input, &mut text, is_last);
        let end = if self.has_ended { 0 } else { text.find(CTRL_Z).unwrap_or(text.len()) };
        let tail = text.split_off(end);
        self.has_ended |= !tail.is_empty();
        let is_tail_blank = tail.chars().all(|c| matches!(c, CTRL_Z | '\r' | '\n'));
        if result != DecoderResult::InputEmpty || text.contains(is_binary) || !is_tail_blank {
            return Err(NOT_TEXT);
        }
        Ok(text)
    }

    fn deliver(&mut self, link: &mut Link, input: &[u8], is_last: bool) -> Result {
        let text = self.text_of(input, is_last).map_err(|problem| match self.lines {
            0 => problem.to_owned(),
            lines => format!("it is sent only up to line {lines}, since {problem}"),
        })?;
        for byte in text.bytes() {
            self.lines += usize::from(byte == b'\r' || byte == b'\n' && !self.ends_in_cr);
            self.ends_in_cr = byte == b'\r';
        }
        link.deliver(text.as_bytes());
        Ok(())
    }
}

impl Layer for Decode {
    fn name(&self) -> &'static str {
        "cannot read the input"
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        self.deliver(link, input, false)?;
        Ok(input.len())
    }

    fn read_eof(&mut self, link: &mut Link, rest: &[u8]) -> Result {
        self.deliver(link, rest, true)
    }

    fn write(&mut self, _: &mut Link, _: &[u8]) -> Result {
        Err("stdin cannot be written to".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytewise(input: &[u8]) -> Result<String, &'static str> {
        let mut decode = Decode::new();
        let text: String = input.chunks(1).map(|byte| decode.text_of(byte, false)).collect::<Result<_, _>>()?;
        Ok(text + &decode.text_of(b"", true)?)
    }

    #[test]
    fn input_may_be_split_anywhere() {
        let utf16: Vec<_> = "\u{feff}é🙂\r\n\x1a\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(bytewise(&utf16).unwrap(), "é🙂\r\n");
        assert_eq!(bytewise("\u{feff}é🙂".as_bytes()).unwrap(), "é🙂");
        assert_eq!(bytewise(b"one\x1atwo"), Err(NOT_TEXT));
    }
}
