mod counted;

use counted::{Allowance, Counted};
use maypole::framing::{Frame, Framing, LengthPrefix};
use maypole::{Error, ErrorKind, Result};
use postcard::de_flavors::{Flavor, Slice};
use serde::{Deserialize, Serialize};

/// How much of the thread's stack decoding may take. Without a limit, a peer could overflow it with a recursive type.
const MOST_STACK: usize = 256 * 1024;
/// How many elements that take no bytes a message may always have.
const FREE_ELEMENTS: usize = 1024;

/// A framing and codec for serde messages in the compact [postcard](https://docs.rs/postcard) format. It needs the
/// feature `postcard`.
///
/// Each message has a four-byte, big-endian length prefix. Use this type in the same way as `JsonLines`.
///
/// The format has no field names, so both ends need the same types. A message is rejected if it nests so deeply that
/// decoding would take 256 KiB of stack. It is also rejected if its sequences and maps have 1,024 more elements than it
/// has bytes, which only elements such as `()` make possible.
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
        let mut decoder = postcard::Deserializer::from_flavor(Shallow::new(frame));
        let most_elements = frame.len() + FREE_ELEMENTS;
        let allowance = Allowance::new(most_elements);
        match (T::deserialize(Counted::new(&mut decoder, &allowance)), decoder.finalize()) {
            _ if allowance.is_exceeded() => Err(bad(&format_args!("it has over {most_elements} elements"))),
            (_, Err(_)) => Err(bad(&"it nests too deeply")),
            (Err(error), _) => Err(bad(&error)),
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

/// Input that ends where the stack has grown too far. Each level of a recursive type pops at least one byte.
struct Shallow<'a> {
    input: Slice<'a>,
    stack_at_start: usize,
    is_too_deep: bool,
}

fn stack_position() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

impl<'a> Shallow<'a> {
    fn new(frame: &'a [u8]) -> Self {
        Self { input: Slice::new(frame), stack_at_start: stack_position(), is_too_deep: false }
    }
}

impl<'a> Flavor<'a> for Shallow<'a> {
    type Remainder = &'a [u8];
    type Source = &'a [u8];

    fn pop(&mut self) -> postcard::Result<u8> {
        if self.stack_at_start.abs_diff(stack_position()) > MOST_STACK {
            self.is_too_deep = true;
            return Err(postcard::Error::DeserializeBadEncoding);
        }
        self.input.pop()
    }

    fn size_hint(&self) -> Option<usize> {
        self.input.size_hint()
    }

    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'a [u8]> {
        self.input.try_take_n(count)
    }

    fn finalize(self) -> postcard::Result<&'a [u8]> {
        if self.is_too_deep { Err(postcard::Error::DeserializeBadEncoding) } else { self.input.finalize() }
    }
}
