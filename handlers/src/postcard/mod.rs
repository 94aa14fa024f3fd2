mod counted;
mod depth;

use counted::{Allowance, Counted};
use maypole::framing::{Frame, Framing, LengthPrefix};
use maypole::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// How many elements that take no bytes a message may always have.
const FREE_ELEMENTS: usize = 1024;

/// A framing and codec for serde messages in the compact [postcard](https://docs.rs/postcard) format. It needs the
/// feature `postcard`.
///
/// Each message has a four-byte, big-endian length prefix. Use this type in the same way as `JsonLines`.
///
/// The format has no field names, so both ends need the same types. A message is rejected if a recursive type nests
/// on after decoding has taken 256 KiB of stack. It is also rejected if its sequences and maps have 1,024 more elements
/// than it has bytes, which only elements such as `()` make possible.
///
/// ```
/// # fn main() -> maypole::Result {
/// let postcard = maypole_handlers::Postcard::new(1024);
/// assert_eq!(postcard.encode(&(7, "hi"))?, b"\0\0\0\x04\x0e\x02hi");
/// assert_eq!(postcard.decode::<(i32, &str)>(b"\x0e\x02hi")?, (7, "hi"));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Postcard(LengthPrefix);

impl Postcard {
    /// Creates a codec for messages of at most `limit` bytes, incoming or outgoing.
    pub fn new(limit: usize) -> Self {
        Self(LengthPrefix::new(limit))
    }

    /// Deserializes the message in `frame`. The result may borrow from `frame`.
    ///
    /// Fails with [`BadMessage`](ErrorKind::BadMessage). If `on_read` returns that error, the loop calls
    /// [`on_bad_frame`](maypole::Handler::on_bad_frame).
    pub fn decode<'a, T: Deserialize<'a>>(&self, frame: &'a [u8]) -> Result<T, Error> {
        let bad = |problem: &dyn std::fmt::Display| {
            Error::new(ErrorKind::BadMessage, format_args!("bad postcard message: {problem}"))
        };
        let mut decoder = postcard::Deserializer::from_bytes(frame);
        let most_elements = frame.len() + FREE_ELEMENTS;
        let allowance = Allowance::new(most_elements);
        match (T::deserialize(Counted::new(&mut decoder, &allowance)), decoder.finalize()) {
            _ if allowance.is_exceeded() => Err(bad(&format_args!("it has over {most_elements} elements"))),
            _ if allowance.depth.is_exceeded() => Err(bad(&"it nests too deeply")),
            (Err(error), _) | (_, Err(error)) => Err(bad(&error)),
            (Ok(message), Ok([])) => Ok(message),
            (Ok(_), Ok(rest)) => Err(bad(&format_args!("{} of its {} bytes are left over", rest.len(), frame.len()))),
        }
    }

    /// Serializes `message` and returns the frame to write, with its length prefix.
    ///
    /// Fails if `message` is over the limit or cannot be represented in postcard.
    pub fn encode<T: Serialize + ?Sized>(&self, message: &T) -> Result<Vec<u8>, Error> {
        let payload = postcard::to_stdvec(message)
            .map_err(|error| Error::new(ErrorKind::Custom, "cannot encode a message as postcard").caused_by(error))?;
        self.0.encode(payload)
    }
}

impl Framing for Postcard {
    fn max_len(&self) -> usize {
        self.0.max_len()
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        self.0.find(input, seen)
    }
}
