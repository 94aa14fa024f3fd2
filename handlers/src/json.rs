use maypole::framing::{Frame, Framing, Lines};
use maypole::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// How many characters of a complaint are kept, since it may quote the peer.
const LONGEST_COMPLAINT: usize = 200;

/// A framing and codec for serde messages as JSON, one message per line. It needs the feature `json`.
///
/// Blank lines, CRLF and a byte order mark are accepted. Values may be nested 127 levels deep.
///
/// ```
/// use maypole::{Context, Error, Handler, ListenerId, Result, StreamId};
/// use maypole_handlers::JsonLines;
///
/// struct Adder(JsonLines);
///
/// impl Handler for Adder {
///     fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
///         cx.set_framing(stream, self.0.clone());
///         Ok(())
///     }
///
///     fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
///         let (a, b): (f64, f64) = self.0.decode(line)?;
///         cx.write(stream, self.0.encode(&(a + b))?);
///         Ok(())
///     }
///
///     fn on_bad_frame(&mut self, cx: &mut Context, stream: StreamId, error: &Error) -> Result {
///         cx.write(stream, self.0.encode(&error.to_string())?);
///         Ok(())
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct JsonLines {
    lines: Lines,
    limit: usize,
}

impl JsonLines {
    /// Creates a codec for messages of at most `limit` bytes, incoming or outgoing.
    pub fn new(limit: usize) -> Self {
        Self { lines: Lines::new(limit), limit }
    }

    /// Deserializes the message in `frame`. The result may borrow from `frame`.
    ///
    /// Fails with [`BadMessage`](ErrorKind::BadMessage). If `on_read` returns that error, the loop calls
    /// [`on_bad_frame`](maypole::Handler::on_bad_frame).
    pub fn decode<'a, T: Deserialize<'a>>(&self, frame: &'a [u8]) -> Result<T, Error> {
        serde_json::from_slice(frame.strip_prefix(BYTE_ORDER_MARK).unwrap_or(frame)).map_err(|error| {
            Error::new(ErrorKind::BadMessage, format_args!("bad JSON message: {}", printable(&error.to_string())))
        })
    }

    /// Serializes `message` and returns the line to write, with its LF.
    ///
    /// Fails if `message` is over the limit or cannot be represented in JSON. NaN and infinity become `null`, as in
    /// JavaScript. All other numbers come back exactly.
    pub fn encode<T: Serialize + ?Sized>(&self, message: &T) -> Result<Vec<u8>, Error> {
        let mut line = serde_json::to_vec(message)
            .map_err(|error| Error::new(ErrorKind::Custom, "cannot encode a message as JSON").caused_by(error))?;
        if line.len() > self.limit {
            let problem = format_args!("message of {} bytes too long: the limit is {} bytes", line.len(), self.limit);
            return Err(Error::new(ErrorKind::FrameTooLong, problem));
        }
        // A `RawValue` keeps its own line breaks, which JSON allows only as white space.
        for byte in line.iter_mut().filter(|byte| **byte == b'\n') {
            *byte = b' ';
        }
        line.push(b'\n');
        Ok(line)
    }
}

/// Short, and on one line.
fn printable(complaint: &str) -> String {
    let mut text = String::new();
    let mut characters = complaint.chars();
    for character in characters.by_ref().take(LONGEST_COMPLAINT) {
        match character {
            '"' | '\'' | '\\' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
    }
    if characters.next().is_some() {
        text.push_str("...");
    }
    text
}

impl Framing for JsonLines {
    fn max_len(&self) -> usize {
        self.lines.max_len()
    }

    fn skip(&mut self, input: &[u8]) -> usize {
        // Byte by byte, since a read can end inside a mark. No value begins with any of those.
        input.iter().take_while(|byte| byte.is_ascii_whitespace() || BYTE_ORDER_MARK.contains(byte)).count()
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        self.lines.find(input, seen)
    }

    fn find_last(&mut self, rest: &[u8]) -> Result<Frame> {
        self.lines.find_last(rest)
    }
}
