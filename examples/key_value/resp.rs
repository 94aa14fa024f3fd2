//! A custom framing, for the commands that Redis clients send.
//!
//! A command is `*COUNT`, followed by `$LENGTH` and the bytes of each word, with CRLF after every part. A plain line is
//! also accepted, so you can type commands in `nc`.

use maypole::framing::{Frame, Framing};
use maypole::{Error, ErrorKind, Result};

const LARGEST_COMMAND: usize = 1024 * 1024;
const LONGEST_NUMBER_LINE: usize = 16;

#[derive(Default)]
pub struct Commands {
    /// Where the first word that has not all arrived starts, and how many are left. Going on from there keeps the time
    /// linear, however the input is split.
    resume: Option<(usize, usize)>,
}

fn malformed(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("Protocol error: {problem}"))
}

/// The number in the line at `start`, and where the next line starts.
fn number(input: &[u8], start: usize, mark: char) -> Result<Option<(usize, usize)>, Error> {
    let rest = &input[start..input.len().min(start + LONGEST_NUMBER_LINE)];
    let line = match rest.iter().position(|&byte| byte == b'\n') {
        None if rest.len() < LONGEST_NUMBER_LINE => return Ok(None),
        end => &rest[..end.unwrap_or(0)],
    };
    match str::from_utf8(line).ok().and_then(|line| line.strip_prefix(mark)?.strip_suffix('\r')?.parse().ok()) {
        Some(number) if number <= LARGEST_COMMAND => Ok(Some((number, start + line.len() + 1))),
        _ => Err(malformed(format_args!("expected '{mark}' and a number up to {LARGEST_COMMAND}"))),
    }
}

/// The word at `start`, and where the next starts.
fn word(input: &[u8], start: usize) -> Result<Option<(&[u8], usize)>, Error> {
    let Some((len, start)) = number(input, start, '$')? else { return Ok(None) };
    match input.get(start + len..start + len + 2) {
        None => Ok(None),
        Some(b"\r\n") => Ok(Some((&input[start..start + len], start + len + 2))),
        Some(_) => Err(malformed("a word is longer than its length says")),
    }
}

impl Framing for Commands {
    fn max_len(&self) -> usize {
        LARGEST_COMMAND
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        if input[0] != b'*' {
            let end = input[seen..].iter().position(|&byte| byte == b'\n').map(|offset| seen + offset);
            return Ok(end.map(|end| Frame::new(0..end, end + 1)));
        }
        let Some((count, first)) = number(input, 0, '*')? else { return Ok(None) };
        let (mut at, left) = self.resume.take().filter(|_| seen > 0).unwrap_or((first, count));
        for left in (1..=left).rev() {
            let Some((_, next)) = word(input, at)? else {
                self.resume = Some((at, left));
                return Ok(None);
            };
            at = next;
        }
        Ok(Some(Frame::new(0..at, at)))
    }

    fn find_last(&mut self, rest: &[u8]) -> Result<Frame> {
        if rest[0] == b'*' {
            Err(malformed("the input ended in a command").into())
        } else {
            Ok(Frame::new(0..rest.len(), rest.len()))
        }
    }
}

/// The words of a frame that `Commands` found.
pub fn words(frame: &[u8]) -> Result<Vec<&[u8]>, Error> {
    if !frame.starts_with(b"*") {
        return Ok(frame.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect());
    }
    let mut words = Vec::new();
    let mut at = number(frame, 0, '*')?.map_or(frame.len(), |(_, first)| first);
    while let Some((word, next)) = word(frame, at)? {
        words.push(word);
        at = next;
    }
    Ok(words)
}
