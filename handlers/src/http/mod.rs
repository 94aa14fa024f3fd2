//! A framing for HTTP/1 requests, and helpers that interpret request heads according to RFC 9110 and 9112. It needs the
//! feature `http`.

pub(crate) mod authority;
mod target;

pub use httparse;
pub use target::Target;

use maypole::framing::{Frame, Framing};
use maypole::{Error, ErrorKind, Result};

/// The maximum number of headers in a request. Use it as the length of the array for [`httparse::Request::new`].
pub const MOST_HEADERS: usize = 100;

/// Returns the items of a comma-separated header, such as `Connection`.
///
/// Repeated headers with this name are treated as one list. Empty items are skipped.
pub fn items<'a>(headers: &[httparse::Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    let lines = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    let items = lines.flat_map(|header| {
        let mut is_separator = unquoted(',');
        header.value.split(move |&byte| is_separator(byte.into()))
    });
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Given a text's characters in order, it finds each `separator` that is not in a quoted string.
pub(crate) fn unquoted(separator: char) -> impl FnMut(char) -> bool {
    let mut is_quoted = false;
    let mut is_escaped = false;
    move |letter| {
        is_quoted ^= letter == '"' && !is_escaped;
        is_escaped = is_quoted && letter == '\\' && !is_escaped;
        letter == separator && !is_quoted
    }
}

/// Returns whether `token` is one of the [`items`] of the header `name`, ignoring case.
pub fn has_token(headers: &[httparse::Header<'_>], name: &str, token: &str) -> bool {
    items(headers, name).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
}

/// A framing that delivers each request head as one frame: the request line, the headers and the blank line.
///
/// [`httparse`] parses every frame as complete. A head with more than 16 KiB or more than [`MOST_HEADERS`] headers is
/// rejected with [`FrameTooLong`](ErrorKind::FrameTooLong). A malformed head is rejected with
/// [`Protocol`](ErrorKind::Protocol).
///
/// Blank lines between requests are skipped. If a body follows the head, change the framing to read it.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct RequestHead;

impl RequestHead {
    /// Creates the framing, with limits of 16 KiB and 100 headers.
    pub fn new() -> Self {
        Self
    }
}

/// Whether to parse `input` again. The parser restarts from the beginning each time, so it runs only when a new line
/// has arrived, and not for blank lines before a head.
pub(crate) fn is_worth_parsing(input: &[u8], seen: usize) -> bool {
    // Four CR or LF bytes in a row would have ended a head, so the head has not begun yet.
    let is_before_head = seen >= 4 && input[seen - 4..].iter().all(|byte| b"\r\n".contains(byte));
    seen == 0 || input[seen..].contains(&b'\n') && !is_before_head
}

impl Framing for RequestHead {
    fn max_len(&self) -> usize {
        16 * 1024
    }

    // RFC 9112, section 2.2.
    fn skip(&mut self, input: &[u8]) -> usize {
        input.iter().take_while(|byte| b"\r\n".contains(byte)).count()
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        if !is_worth_parsing(input, seen) {
            return Ok(None);
        }
        let mut headers = [const { std::mem::MaybeUninit::uninit() }; MOST_HEADERS];
        match httparse::Request::new(&mut []).parse_with_uninit_headers(input, &mut headers) {
            Ok(httparse::Status::Complete(len)) => Ok(Some(Frame::new(0..len, len))),
            Ok(httparse::Status::Partial) => Ok(None),
            Err(httparse::Error::TooManyHeaders) => {
                let message = format_args!("too many headers: the limit is {MOST_HEADERS}");
                Err(Error::new(ErrorKind::FrameTooLong, message).into())
            }
            Err(error) => Err(Error::new(ErrorKind::Protocol, "not an HTTP/1 request").caused_by(error).into()),
        }
    }
}
