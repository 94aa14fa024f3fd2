//! Frames, as RFC 6455 section 5 has them.

use super::Kind;
use maypole::Link;

/// The most payload that a control frame may have.
pub(super) const LONGEST_CONTROL: usize = 125;

const FINAL: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const RESERVED: u8 = 0x30;
const MASKED: u8 = 0x80;
const TEXT: u8 = 1;
const BINARY: u8 = 2;

pub(super) type Mask = [u8; 4];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Client,
    Server,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Opcode {
    Continuation,
    Data(Kind),
    Close,
    Ping,
    Pong,
}

impl Opcode {
    #[inline]
    fn parse(bits: u8) -> Option<Self> {
        Some(match bits {
            0 => Self::Continuation,
            TEXT => Self::Data(Kind::Text),
            BINARY => Self::Data(Kind::Binary),
            8 => Self::Close,
            9 => Self::Ping,
            10 => Self::Pong,
            _ => return None,
        })
    }

    #[inline]
    fn bits(self) -> u8 {
        match self {
            Self::Continuation => 0,
            Self::Data(Kind::Text) => TEXT,
            Self::Data(Kind::Binary) => BINARY,
            Self::Close => 8,
            Self::Ping => 9,
            Self::Pong => 10,
        }
    }

    pub fn is_control(self) -> bool {
        matches!(self, Self::Close | Self::Ping | Self::Pong)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    pub opcode: Opcode,
    pub is_final: bool,
    pub is_compressed: bool,
    pub mask: Option<Mask>,
    /// Its own length.
    pub len: usize,
    pub payload_len: u64,
}

impl Header {
    /// The header at the start of `input`, once it is whole. An error says which rule it breaks.
    #[inline]
    pub fn parse(input: &[u8], receiver: Role) -> Result<Option<Self>, &'static str> {
        let &[first, second, ref rest @ ..] = input else { return Ok(None) };
        let opcode = Opcode::parse(first & 0x0f).ok_or("a frame has an unknown opcode")?;
        let is_final = first & FINAL != 0;
        let is_compressed = first & COMPRESSED != 0;
        if first & RESERVED != 0 || is_compressed && !matches!(opcode, Opcode::Data(_)) {
            return Err("a frame has a reserved bit set");
        }
        match (receiver, second & MASKED != 0) {
            (Role::Server, false) => return Err("a frame from a client is not masked"),
            (Role::Client, true) => return Err("a frame from a server is masked"),
            _ => {}
        }
        let short_len = second & !MASKED;
        if opcode.is_control() && (!is_final || usize::from(short_len) > LONGEST_CONTROL) {
            return Err("a control frame is in fragments, or is longer than 125 bytes");
        }
        let Some((payload_len, mask, rest)) = length_and_mask(second, rest) else { return Ok(None) };
        Ok(Some(Self { opcode, is_final, is_compressed, mask, len: input.len() - rest.len(), payload_len }))
    }
}

/// A message that is one uncompressed frame, and has all arrived.
pub(super) struct WholeMessage<'a> {
    pub kind: Kind,
    pub mask: Option<Mask>,
    pub header_len: usize,
    pub payload: &'a mut [u8],
}

impl<'a> WholeMessage<'a> {
    /// Finds one at the start of `input`. All else, and every fault, is left to [`Header::parse`].
    #[inline(always)]
    pub fn find(input: &'a mut [u8], receiver: Role) -> Option<Self> {
        let (&[first, second], rest) = input.split_first_chunk()?;
        // Any other flag leaves no valid opcode.
        let kind = match first ^ FINAL {
            TEXT => Kind::Text,
            BINARY => Kind::Binary,
            _ => return None,
        };
        let (payload_len, mask, rest) = match (receiver, second & MASKED != 0) {
            (Role::Server, true) | (Role::Client, false) => length_and_mask(second, rest)?,
            _ => return None,
        };
        let header_len = input.len() - rest.len();
        let payload = input.get_mut(header_len..)?.get_mut(..usize::try_from(payload_len).ok()?)?;
        Some(Self { kind, mask, header_len, payload })
    }
}

/// Reads the rest of a header whose second byte is `second`, and also returns what follows it.
#[inline]
fn length_and_mask(second: u8, input: &[u8]) -> Option<(u64, Option<Mask>, &[u8])> {
    let (payload_len, rest) = match second & !MASKED {
        len @ ..126 => (len.into(), input),
        126 => input.split_first_chunk().map(|(len, rest)| (u16::from_be_bytes(*len).into(), rest))?,
        _ => input.split_first_chunk().map(|(len, rest)| (u64::from_be_bytes(*len), rest))?,
    };
    if second & MASKED == 0 {
        return Some((payload_len, None, rest));
    }
    let (mask, rest) = rest.split_first_chunk()?;
    Some((payload_len, Some(*mask), rest))
}

/// Masks or unmasks `bytes`, and returns the mask for those that follow them.
pub(super) fn apply_mask(bytes: &mut [u8], mask: Mask) -> Mask {
    mask_and_check(bytes, mask);
    u32::from_le_bytes(mask).rotate_right(8 * (bytes.len() % 4) as u32).to_le_bytes()
}

/// Masks or unmasks `bytes`, and returns whether they are then ASCII. That saves most texts a second pass.
#[inline(always)]
pub(super) fn mask_and_check(bytes: &mut [u8], mask: Mask) -> bool {
    let word = u32::from_ne_bytes(mask);
    // The compiler turns each block into vector instructions.
    let (blocks, rest) = bytes.as_chunks_mut::<32>();
    let mut lanes = [0; 4];
    for block in blocks {
        for (at, bytes) in block.as_chunks_mut().0.iter_mut().enumerate() {
            let masked = u32::from_ne_bytes(*bytes) ^ word;
            *bytes = masked.to_ne_bytes();
            lanes[at % 4] |= masked;
        }
    }
    let mut seen = lanes[0] | lanes[1] | lanes[2] | lanes[3];
    if !rest.is_empty() {
        let (words, rest) = rest.as_chunks_mut();
        for bytes in words {
            let masked = u32::from_ne_bytes(*bytes) ^ word;
            *bytes = masked.to_ne_bytes();
            seen |= masked;
        }
        for (byte, mask) in rest.iter_mut().zip(mask) {
            *byte ^= mask;
            seen |= u32::from(*byte);
        }
    }
    seen & 0x8080_8080 == 0
}

/// Sends one frame, which is the last of its message.
#[inline(always)]
pub(super) fn send(link: &mut Link, sender: Role, opcode: Opcode, is_compressed: bool, payload: &[u8]) {
    let first = FINAL | opcode.bits() | if is_compressed { COMPRESSED } else { 0 };
    match sender {
        Role::Server => {
            send_start(link, first, 0, payload.len());
            link.send(payload);
        }
        Role::Client => send_masked(link, first, payload),
    }
}

/// Sends a header as far as its mask.
#[inline(always)]
fn send_start(link: &mut Link, first: u8, masked: u8, payload_len: usize) {
    match payload_len {
        ..126 => link.send(&[first, masked | payload_len as u8]),
        _ => send_long_start(link, first, masked, payload_len),
    }
}

#[inline(never)]
fn send_long_start(link: &mut Link, first: u8, masked: u8, payload_len: usize) {
    if let Ok(len) = u16::try_from(payload_len) {
        link.send(&[first, masked | 126, (len >> 8) as u8, len as u8]);
    } else {
        link.send(&[first, masked | 127]);
        link.send(&(payload_len as u64).to_be_bytes());
    }
}

#[inline(never)]
fn send_masked(link: &mut Link, first: u8, payload: &[u8]) {
    send_start(link, first, MASKED, payload.len());
    // The RFC wants a mask that whoever supplies the payload cannot predict.
    let mut mask: Mask = rand::random();
    link.send(&mask);
    let mut buffer = [0; 1024];
    for piece in payload.chunks(buffer.len()) {
        let masked = &mut buffer[..piece.len()];
        masked.copy_from_slice(piece);
        mask = apply_mask(masked, mask);
        link.send(masked);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masking_finds_a_byte_that_is_not_ascii_at_any_place() {
        let mask = [0x81, 0x02, 0xf3, 0x44];
        for len in 0..100 {
            for place in 0..=len {
                let text: Vec<u8> = (0..len).map(|at| if at == place { 0x80 } else { at }).collect();
                let mut bytes: Vec<u8> = text.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect();
                assert_eq!(mask_and_check(&mut bytes, mask), place == len);
                assert_eq!(bytes, text);
            }
        }
    }
}
