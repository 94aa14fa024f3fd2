//! Messages to bytes and back.
//!
//! A `tungstenite` context keeps the largest buffers that it has ever needed, and refuses to write once it has read a
//! close. So each lives for one message, in one direction.

use maypole::Link;
use std::io::{self, Cursor, Read, Write};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::{Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Error, Message};

/// What a context takes for its socket.
#[derive(Debug)]
pub(super) struct Wire<R, W> {
    pub input: R,
    pub output: W,
}

impl<R: Read, W> Read for Wire<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Some(self.input.read(buffer)?).filter(|&count| count > 0).ok_or(io::ErrorKind::WouldBlock.into())
    }
}

impl<R, W: Write> Write for Wire<R, W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.output.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn encode(role: Role, link: &mut Link, message: Message) -> Result<(), Error> {
    let config = WebSocketConfig::default().read_buffer_size(0).write_buffer_size(0);
    WebSocketContext::new(role, Some(config)).write(&mut Wire { input: io::empty(), output: link }, message)
}

#[derive(Debug, Default)]
pub(super) struct Decoder {
    /// Present from the first byte after one message to the end of the next.
    context: Option<Box<WebSocketContext>>,
    /// A context is given one frame at a time, so that it holds nothing at the end of a message.
    left_of_frame: usize,
    is_amid_message: bool,
}

impl Decoder {
    /// Takes at most one frame. Returns how many bytes that consumed, and the message if it is whole.
    pub fn decode(&mut self, role: Role, limit: usize, input: &[u8]) -> Result<(usize, Option<Message>), Error> {
        if self.left_of_frame == 0 {
            let mut cursor = Cursor::new(input);
            let Some((header, len)) = FrameHeader::parse(&mut cursor)? else { return Ok((0, None)) };
            self.left_of_frame = usize::try_from(len.saturating_add(cursor.position())).unwrap_or(usize::MAX);
            self.is_amid_message |= !header.is_final;
        }
        let part = &input[..input.len().min(self.left_of_frame)];
        self.left_of_frame -= part.len();
        let context = self.context.get_or_insert_with(|| {
            // A control frame has up to 125 bytes, whatever the limit.
            let config = WebSocketConfig::default().max_message_size(Some(limit)).max_frame_size(Some(limit.max(125)));
            Box::new(WebSocketContext::new(role, Some(config.read_buffer_size(part.len().clamp(512, 16 * 1024)))))
        });
        // Its own answers go nowhere: the layer knows better when one is due.
        let message = match context.read(&mut Wire { input: part, output: io::sink() }) {
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => return Ok((part.len(), None)),
            other => other?,
        };
        self.is_amid_message &= !(message.is_text() || message.is_binary());
        if !self.is_amid_message {
            self.context = None;
        }
        Ok((part.len(), Some(message)))
    }
}
