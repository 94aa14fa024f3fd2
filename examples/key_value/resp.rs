//! A custom framing, for the commands that Redis clients send.
//!
//! A command is `*COUNT`, followed by `$LENGTH` and the bytes of each word, with CRLF after every part. A plain line is
//! also accepted, so you can type commands in `nc`.

use maypole::framing::{Frame, Framing};
use maypole::{Error, ErrorKind, Result};
use smallvec::SmallVec;

const LARGEST_COMMAND: usize = 1024 * 1024;
const MOST_DIGITS: usize = 9;

#[derive(Default)]
pub struct Commands {
    /// Where the first word that has not all arrived starts, and how many are left. Going on from there keeps the time
    /// linear, however the input is split.
    resume: Option<(usize, usize)>,
}

fn malformed(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("Protocol error: {problem}"))
}

#[cold]
fn bad_number(mark: u8) -> Error {
    malformed(format_args!("expected '{}' and a number up to {LARGEST_COMMAND}", char::from(mark)))
}

/// The number in the first line of `input`, and what follows that line.
#[inline(always)]
fn number(input: &[u8], mark: u8) -> Result<Option<(usize, &[u8])>, Error> {
    let (first, mut rest) = match input {
        [] => return Ok(None),
        // Most counts and lengths have one digit.
        [first, digit @ b'0'..=b'9', b'\r', b'\n', after @ ..] if *first == mark => {
            return Ok(Some((usize::from(digit - b'0'), after)));
        }
        [first, rest @ ..] => (*first, rest),
    };
    let mut number = 0;
    let mut digits = 0;
    while let [digit @ b'0'..=b'9', after @ ..] = rest
        && digits < MOST_DIGITS
    {
        number = 10 * number + usize::from(digit - b'0');
        digits += 1;
        rest = after;
    }
    match rest {
        _ if first != mark || number > LARGEST_COMMAND => Err(bad_number(mark)),
        [b'\r', b'\n', after @ ..] if digits > 0 => Ok(Some((number, after))),
        [] | [b'\r'] => Ok(None),
        _ => Err(bad_number(mark)),
    }
}

/// A word, and what follows it.
type Split<'a> = (&'a [u8], &'a [u8]);

#[inline(always)]
fn first_word(input: &[u8]) -> Result<Option<Split<'_>>, Error> {
    let Some((len, rest)) = number(input, b'$')? else { return Ok(None) };
    match rest.split_at_checked(len) {
        Some((word, [b'\r', b'\n', after @ ..])) => Ok(Some((word, after))),
        None | Some((_, [] | [_])) => Ok(None),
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
        let Some((mut count, mut rest)) = number(input, b'*')? else { return Ok(None) };
        if seen > 0
            && let Some((at, left)) = self.resume.take()
        {
            rest = &input[at..];
            count = left;
        }
        for done in 0..count {
            let Some((_, after)) = first_word(rest)? else {
                self.resume = Some((input.len() - rest.len(), count - done));
                return Ok(None);
            };
            rest = after;
        }
        let len = input.len() - rest.len();
        Ok(Some(Frame::new(0..len, len)))
    }

    fn find_last(&mut self, rest: &[u8]) -> Result<Frame> {
        if rest[0] == b'*' {
            Err(malformed("the input ended in a command").into())
        } else {
            Ok(Frame::new(0..rest.len(), rest.len()))
        }
    }
}

/// The words of a frame that `Commands` found. Most commands have so few that they need no allocation.
pub fn words(frame: &[u8]) -> Result<SmallVec<[&[u8]; 4]>, Error> {
    if !frame.starts_with(b"*") {
        return typed_words(frame);
    }
    let (_, mut rest) = number(frame, b'*')?.unwrap_or_default();
    let mut words = SmallVec::new();
    while !rest.is_empty()
        && let Some((word, after)) = first_word(rest)?
    {
        words.push(word);
        rest = after;
    }
    Ok(words)
}

/// A word may be in quotes. Escapes are for `redis-cli` to read.
#[cold]
fn typed_words(mut line: &[u8]) -> Result<SmallVec<[&[u8]; 4]>, Error> {
    let mut words = SmallVec::new();
    loop {
        let (word, rest) = match line.trim_ascii_start() {
            [] => return Ok(words),
            [quote @ (b'"' | b'\''), rest @ ..] => match rest.iter().position(|byte| [*quote, b'\\'].contains(byte)) {
                Some(end) if rest[end] == *quote => (&rest[..end], &rest[end + 1..]),
                _ => return Err(Error::new(ErrorKind::BadMessage, "a quote is open, or has a backslash")),
            },
            rest => rest.split_at(rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len())),
        };
        words.push(word);
        line = rest;
    }
}
