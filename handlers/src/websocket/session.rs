//! Messages in both directions, once the handshake has finished.

use super::Kind;
use super::close::{self, CloseFrame, Violation};
use super::deflate::{Deflater, Inflater};
use super::frame::{self, Header, LONGEST_CONTROL, Opcode, Role, WholeMessage, apply_mask, mask_and_check};
use super::message::Message;
use super::terms::{Key, Terms};
use maypole::framing::Frame;
use maypole::{BoxError, Link, Result};
use std::mem;
use std::sync::Arc;

/// A message that is shorter would hardly shrink by itself.
const SHORTEST_COMPRESSED: usize = 64;
/// zlib has no smaller window, so for a peer that wants one nothing is compressed.
const FEWEST_WINDOW_BITS: u8 = 9;

/// About what zlib allocates for each, and for the inflater its history too.
const DEFLATER_SIZE: usize = 384 * 1024;
const INFLATER_SIZE: usize = 128 * 1024;
/// A browser's handshake is shorter than this, and counting it would cost an idle connection more than it shows.
const UNCOUNTED_HEAD: usize = 4096;

#[inline(always)]
fn is_utf_8(bytes: &[u8]) -> bool {
    // For a short text, setting the vector code up costs more than it saves.
    bytes.len() < 256 && is_ascii(bytes) || simdutf8::basic::from_utf8(bytes).is_ok()
}

/// Unlike the method of slices, this takes the last bytes as one block too.
#[inline(always)]
fn is_ascii(bytes: &[u8]) -> bool {
    let Some(&last) = bytes.last_chunk::<16>() else { return bytes.is_ascii() };
    let mut seen = last;
    let mut rest = bytes;
    while let Some((block, after @ [_, ..])) = rest.split_first_chunk::<16>() {
        for (seen, byte) in seen.iter_mut().zip(block) {
            *seen |= byte;
        }
        rest = after;
    }
    seen.iter().fold(true, |is_ascii, byte| is_ascii & byte.is_ascii())
}

/// What an idle connection does not have.
#[derive(Debug, Default)]
struct Unfinished {
    message: Option<Message>,
    /// Written, and still without its end.
    line: Vec<u8>,
    peers_close: Option<CloseFrame>,
    /// These two are kept between messages only with `Compression::WithContext`.
    deflater: Option<Deflater>,
    inflater: Option<Inflater>,
}

impl Unfinished {
    fn is_empty(&self) -> bool {
        let has_context = self.deflater.is_some() || self.inflater.is_some();
        self.message.is_none() && self.line.is_empty() && self.peers_close.is_none() && !has_context
    }
}

#[derive(Debug)]
pub(super) struct Session {
    pub terms: Arc<Terms>,
    /// At a server.
    pub key: Key,
    unfinished: Option<Box<Unfinished>>,
    pings_sent: u32,
    pub awaits_pong: bool,
    /// Of the latest message that was delivered.
    pub kind: Kind,
    has_sent_close: bool,
}

impl Session {
    pub fn new(terms: Terms, key: Key) -> Self {
        Self {
            terms: terms.share(),
            key,
            unfinished: None,
            pings_sent: 0,
            awaits_pong: false,
            kind: Kind::Binary,
            has_sent_close: false,
        }
    }

    pub fn peers_close(&self) -> Option<&CloseFrame> {
        self.unfinished.as_ref()?.peers_close.as_ref()
    }

    pub fn set_peers_close(&mut self, frame: CloseFrame) {
        self.unfinished().peers_close = Some(frame);
    }

    pub fn buffered(&self) -> usize {
        let in_head = (self.terms.path.len() + self.terms.headers.len()).saturating_sub(UNCOUNTED_HEAD);
        let Some(Unfinished { message, line, deflater, inflater, .. }) = self.unfinished.as_deref() else {
            return in_head;
        };
        let inflater = inflater.as_ref().or(message.as_ref().and_then(|message| message.inflater.as_ref()));
        let in_message = message.as_ref().map_or(0, |message| message.bytes.capacity());
        let in_contexts = deflater.as_ref().map_or(0, |_| DEFLATER_SIZE) + inflater.map_or(0, |_| INFLATER_SIZE);
        in_head + in_message + line.capacity() + in_contexts
    }

    fn unfinished(&mut self) -> &mut Unfinished {
        self.unfinished.get_or_insert_default()
    }

    fn free_if_idle(&mut self) {
        self.unfinished.take_if(|unfinished| unfinished.is_empty());
    }

    /// Tells the peer, and returns `error`.
    #[cold]
    pub fn fail(&mut self, link: &mut Link, code: u16, error: BoxError) -> BoxError {
        self.send_close(link, &CloseFrame::new(code));
        error
    }

    #[cold]
    fn refuse(&mut self, link: &mut Link, violation: Violation) -> BoxError {
        self.fail(link, violation.code(), violation.into_error())
    }
}

/// Input.
impl Session {
    #[inline]
    fn message(&mut self) -> Option<&mut Message> {
        self.unfinished.as_mut()?.message.as_mut()
    }

    /// Takes a message that is one whole, uncompressed frame.
    #[inline]
    pub fn decode_whole(&mut self, link: &mut Link, input: &mut [u8]) -> Result<Option<Frame>> {
        let Some(WholeMessage { kind, mask, header_len: start, payload }) = WholeMessage::find(input, self.terms.role)
        else {
            return Ok(None);
        };
        let end = start + payload.len();
        if payload.len() > self.terms.message_limit || self.message().is_some() {
            return Ok(None);
        }
        let is_ascii = mask.is_some_and(|mask| mask_and_check(payload, mask));
        if !is_ascii && kind == Kind::Text && !is_utf_8(payload) {
            return Err(self.refuse(link, Violation::NOT_UTF_8));
        }
        self.kind = kind;
        if self.terms.is_lines && !payload.ends_with(b"\n") {
            // The header makes room for the line's end.
            input.copy_within(start..end, start - 1);
            input[end - 1] = b'\n';
            return Ok(Some(Frame::new(start - 1..end, end)));
        }
        Ok(Some(Frame::new(start..end, end)))
    }

    /// Takes at most one frame, or as much of one as there is.
    pub fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        self.read_frame(link, input).map_err(|violation| self.refuse(link, violation))
    }

    fn read_frame(&mut self, link: &mut Link, input: &[u8]) -> Result<usize, Violation> {
        if self.message().is_some_and(|message| message.is_amid_frame()) {
            return self.read_payload(link, input);
        }
        let Some(header) = Header::parse(input, self.terms.role).map_err(Violation::Protocol)? else { return Ok(0) };
        let payload = &input[header.len..];
        let message = match (header.opcode, self.message().is_some()) {
            (Opcode::Close | Opcode::Ping | Opcode::Pong, _) => return self.read_control(link, &header, payload),
            (Opcode::Data(_), true) => return Err(Violation::Protocol("a message begins inside another")),
            (Opcode::Data(kind), false) => self.begin_message(kind, header.is_compressed)?,
            (Opcode::Continuation, _) => self.message().ok_or(Violation::Protocol("a frame continues no message"))?,
        };
        message.begin_frame(&header)?;
        Ok(header.len + self.read_payload(link, payload)?)
    }

    fn begin_message(&mut self, kind: Kind, is_compressed: bool) -> Result<&mut Message, Violation> {
        if is_compressed && self.terms.deflate.is_none() {
            return Err(Violation::Protocol("a message is compressed, which was not agreed"));
        }
        let limit = self.terms.message_limit;
        let unfinished = self.unfinished();
        let inflater = is_compressed.then(|| unfinished.inflater.take().unwrap_or_else(Inflater::take));
        Ok(unfinished.message.insert(Message::new(kind, inflater, limit)))
    }

    fn read_payload(&mut self, link: &mut Link, input: &[u8]) -> Result<usize, Violation> {
        let consumed = self.message().map_or(Ok(0), |message| message.take_payload(input))?;
        let Some(message) = self.unfinished().message.take_if(|message| message.is_whole()) else {
            return Ok(consumed);
        };
        self.kind = message.kind;
        link.deliver_message(&message.bytes);
        if self.terms.is_lines && !message.bytes.ends_with(b"\n") {
            link.deliver_message(b"\n");
        }
        match (message.inflater, self.terms.deflate) {
            (Some(inflater), Some(agreed)) if agreed.receives_with_context => {
                self.unfinished().inflater = Some(inflater)
            }
            (Some(inflater), _) => inflater.recycle(),
            (None, _) => {}
        }
        self.free_if_idle();
        Ok(consumed)
    }

    fn read_control(&mut self, link: &mut Link, header: &Header, input: &[u8]) -> Result<usize, Violation> {
        let Some(masked) = input.get(..header.payload_len as usize) else { return Ok(0) };
        let payload = &mut [0; LONGEST_CONTROL][..masked.len()];
        payload.copy_from_slice(masked);
        if let Some(mask) = header.mask {
            apply_mask(payload, mask);
        }
        match header.opcode {
            Opcode::Ping => self.send_frame(link, Opcode::Pong, false, payload),
            Opcode::Close => {
                self.unfinished().peers_close = Some(CloseFrame::parse(payload)?);
                link.end_input();
            }
            // A peer may also send pongs that nobody asked for.
            _ => self.awaits_pong &= *payload != self.ping_payload(),
        }
        Ok(header.len + payload.len())
    }
}

/// Output.
impl Session {
    #[inline(always)]
    fn send_frame(&self, link: &mut Link, opcode: Opcode, is_compressed: bool, payload: &[u8]) {
        if !self.has_sent_close {
            frame::send(link, self.terms.role, opcode, is_compressed, payload);
        }
    }

    #[inline(always)]
    pub fn send_message(&mut self, link: &mut Link, kind: Kind, message: &[u8]) -> Result {
        if kind == Kind::Text && !is_utf_8(message) {
            return Err(self.refuse_text(link, message));
        }
        if self.terms.deflate.is_some() {
            return self.send_compressed(link, kind, message);
        }
        self.send_frame(link, Opcode::Data(kind), false, message);
        Ok(())
    }

    #[inline(never)]
    fn send_compressed(&mut self, link: &mut Link, kind: Kind, message: &[u8]) -> Result {
        match self.terms.deflate.filter(|agreed| agreed.window_bits >= FEWEST_WINDOW_BITS) {
            Some(agreed) if agreed.sends_with_context && !message.is_empty() => {
                let deflater = self.unfinished().deflater.get_or_insert_with(|| Deflater::take(agreed.window_bits));
                let compressed = deflater.deflate(message)?;
                self.send_frame(link, Opcode::Data(kind), true, &compressed);
            }
            Some(agreed) if message.len() >= SHORTEST_COMPRESSED => {
                let mut deflater = Deflater::take(agreed.window_bits);
                let compressed = deflater.deflate(message)?;
                deflater.recycle();
                let has_shrunk = compressed.len() < message.len();
                self.send_frame(link, Opcode::Data(kind), has_shrunk, if has_shrunk { &compressed } else { message });
            }
            _ => self.send_frame(link, Opcode::Data(kind), false, message),
        }
        Ok(())
    }

    #[cold]
    fn refuse_text(&mut self, link: &mut Link, message: &[u8]) -> BoxError {
        let valid = message.utf8_chunks().next().map_or(0, |chunk| chunk.valid().len());
        let problem = format!("cannot send bytes as text: they are not UTF-8 from index {valid} on");
        self.fail(link, close::INTERNAL_ERROR, problem.into())
    }

    /// A plain write.
    #[inline]
    pub fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        if !self.terms.is_lines {
            return self.send_message(link, self.terms.kind, data);
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', data) {
            if self.has_unfinished_line() {
                self.unfinished().line.extend_from_slice(&data[start..end]);
                self.end_line(link)?;
            } else {
                self.send_message(link, self.terms.kind, &data[start..end])?;
            }
            start = end + 1;
        }
        if start < data.len() {
            let limit = self.terms.message_limit;
            if self.unfinished().line.len() + data.len() - start > limit {
                return Err(self.fail(link, close::INTERNAL_ERROR, close::too_long("outgoing line", limit)));
            }
            self.unfinished().line.extend_from_slice(&data[start..]);
        }
        Ok(())
    }

    #[inline]
    fn has_unfinished_line(&self) -> bool {
        self.unfinished.as_ref().is_some_and(|unfinished| !unfinished.line.is_empty())
    }

    /// Sends a line that has been begun, if there is one.
    pub fn end_line(&mut self, link: &mut Link) -> Result {
        if !self.has_unfinished_line() {
            return Ok(());
        }
        let line = mem::take(&mut self.unfinished().line);
        self.free_if_idle();
        self.send_message(link, self.terms.kind, &line)
    }

    /// All that the encoding of a message of this kind, or with `None` of a plain write, depends on.
    #[inline]
    pub fn encoding_key(&self, kind: Option<Kind>, data: &[u8]) -> Option<u64> {
        let terms = &*self.terms;
        let is_lines = terms.is_lines && kind.is_none();
        let depends_on_connection = terms.role == Role::Client
            || self.has_sent_close
            || terms.deflate.is_some_and(|agreed| agreed.sends_with_context)
            || is_lines && (self.has_unfinished_line() || !data.ends_with(b"\n"));
        let window_bits = terms.deflate.map_or(0, |agreed| agreed.window_bits);
        let parts = [kind.unwrap_or(terms.kind) as u8, is_lines.into(), window_bits, 0];
        (!depends_on_connection).then(|| u32::from_le_bytes(parts).into())
    }

    fn ping_payload(&self) -> [u8; 8] {
        u64::from(self.pings_sent).to_be_bytes()
    }

    pub fn send_ping(&mut self, link: &mut Link) {
        self.pings_sent = self.pings_sent.wrapping_add(1);
        self.awaits_pong = true;
        self.send_frame(link, Opcode::Ping, false, &self.ping_payload());
    }

    pub fn send_close(&mut self, link: &mut Link, frame: &CloseFrame) {
        self.send_frame(link, Opcode::Close, false, &frame.payload());
        self.has_sent_close = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_that_is_not_utf_8_is_found_at_any_place() {
        for len in 0..100 {
            for place in 0..=len {
                let text: Vec<u8> = (0..len).map(|at| if at == place { 0x80 } else { at }).collect();
                assert_eq!(is_utf_8(&text), place == len);
            }
        }
    }
}
