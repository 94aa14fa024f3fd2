//! Layers: protocols such as TLS that sit between a stream's socket and its handler.

use super::buffer::Buffer;
use crate::error::{Error, ErrorKind, Result, catch_as};
use std::any::Any;
use std::collections::VecDeque;

/// The most input that a layer may leave unconsumed while it asks for more.
const INPUT_LIMIT: usize = 1024 * 1024;

/// Transforms a stream's bytes in both directions, so that its handler need not know.
///
/// Add one with [`Scope::add_layer`](crate::Scope::add_layer). An error closes the stream, after what the layer sent
/// has been flushed. So does a panic.
///
/// ```
/// use maypole::{Layer, Link, Result};
///
/// struct Invert;
///
/// fn invert(data: &[u8]) -> Vec<u8> {
///     data.iter().map(|byte| !byte).collect()
/// }
///
/// impl Layer for Invert {
///     fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
///         link.deliver(&invert(input));
///         Ok(input.len())
///     }
///
///     fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
///         link.send(&invert(data));
///         Ok(())
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Layer: Any {
    /// Called once, when the layer is added: the time to send a greeting.
    fn start(&mut self, link: &mut Link) -> Result {
        Ok(())
    }

    /// Decodes some of `input`, and returns how many bytes it consumed. It may leave up to 1 MiB for later.
    ///
    /// After a call that consumed or delivered anything it is called again, even with no input, but only once the
    /// handler wants more. Without a framing, what one call delivers is one `on_read`.
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize>;

    /// Encodes one write, all of it.
    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result;

    /// False during a handshake. Until it is true the loop keeps the handler's writes, counts them as queued, and goes
    /// on reading even if the stream is paused or closing.
    fn is_ready(&self) -> bool {
        true
    }

    /// The input has ended, with `rest` unconsumed. By default anything left is a
    /// [`Truncated`](ErrorKind::Truncated) error.
    fn read_eof(&mut self, link: &mut Link, rest: &[u8]) -> Result {
        match rest.len() {
            0 => Ok(()),
            len => {
                Err(Error::new(ErrorKind::Truncated, format_args!("the input ended {len} bytes into a record")).into())
            }
        }
    }

    /// There will be no more writes: the time to send a goodbye.
    fn finish(&mut self, link: &mut Link) -> Result {
        Ok(())
    }
}

/// Where a [`Layer`] puts its results.
#[derive(Debug, Default)]
pub struct Link {
    up: Vec<u8>,
    down: Vec<u8>,
    input_ended: bool,
}

impl Link {
    /// Passes decoded input towards the handler.
    pub fn deliver(&mut self, data: &[u8]) {
        self.up.extend_from_slice(data);
    }

    /// Passes encoded output towards the peer.
    pub fn send(&mut self, data: &[u8]) {
        self.down.extend_from_slice(data);
    }

    /// The peer has said, in this layer's protocol, that it will send no more. The handler gets `on_eof`.
    pub fn end_input(&mut self) {
        self.input_ended = true;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// `read` has something to do.
    Fresh,
    Starved,
    Ended,
}

struct Slot {
    layer: Box<dyn Layer>,
    input: Buffer,
    state: Input,
    is_ready: bool,
    /// Writes that wait for `is_ready`.
    held: VecDeque<Vec<u8>>,
}

/// A stream's layers, from the socket up.
#[derive(Default)]
pub(super) struct Layers {
    slots: Vec<Slot>,
    /// How many of the top layers have been finished.
    finished: usize,
    /// The layer that is yet to be given the input that was undelivered when it was added.
    unfed: Option<usize>,
    held: usize,
    /// What the top layer has delivered.
    pub plain: Vec<u8>,
    /// What the bottom layer has sent.
    pub wire: Vec<u8>,
}

impl Layers {
    pub fn push(&mut self, layer: Box<dyn Layer>) -> Result<(), Error> {
        let level = self.slots.len();
        self.unfed.get_or_insert(level);
        self.slots.push(Slot {
            layer,
            input: Buffer::default(),
            state: Input::Starved,
            is_ready: false,
            held: [].into(),
        });
        self.call(level, |layer, link| layer.start(link)).map(drop)
    }

    pub fn find<L: Layer>(&self) -> Option<&L> {
        self.slots.iter().rev().find_map(|slot| (&*slot.layer as &dyn Any).downcast_ref())
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn has_new_layer(&self) -> bool {
        self.unfed.is_some()
    }

    /// Gives a new layer the input that was read before it came, ahead of any that came since.
    pub fn feed_new_layer(&mut self, undelivered: &[u8]) {
        if let Some(level) = self.unfed.take() {
            let later = std::mem::take(&mut self.slots[level].input);
            let plain = std::mem::take(&mut self.plain);
            [undelivered, &plain, later.as_slice()].into_iter().for_each(|data| self.pass_up(level, data));
        }
    }

    /// Takes what the socket gave.
    pub fn feed(&mut self, data: &[u8]) {
        self.pass_up(0, data);
    }

    pub fn input_ended(&self) -> bool {
        self.slots.last().is_some_and(|top| top.state == Input::Ended)
    }

    /// Makes one call to the highest layer that has something to do. False if they all need more from the socket.
    pub fn decode(&mut self, socket_ended: bool) -> Result<bool, Error> {
        for level in (0..self.slots.len()).rev() {
            let below_ended =
                level.checked_sub(1).map_or(socket_ended, |below| self.slots[below].state == Input::Ended);
            match self.slots[level].state {
                Input::Fresh => self.read(level)?,
                Input::Starved if below_ended => {
                    let rest = std::mem::take(&mut self.slots[level].input);
                    self.slots[level].state = Input::Ended;
                    self.call(level, |layer, link| layer.read_eof(link, rest.as_slice()))?;
                }
                Input::Starved => continue,
                Input::Ended => break,
            }
            self.release_held(level)?;
            return Ok(true);
        }
        Ok(false)
    }

    fn read(&mut self, level: usize) -> Result<(), Error> {
        let mut input = std::mem::take(&mut self.slots[level].input);
        let (consumed, delivered) = self.call(level, |layer, link| layer.read(link, input.as_slice()))?;
        input.consume(consumed.min(input.as_slice().len()));
        let slot = &mut self.slots[level];
        if slot.state == Input::Fresh && !delivered && (consumed == 0 || input.is_empty()) {
            slot.state = Input::Starved;
            input.shrink();
            if input.as_slice().len() > INPUT_LIMIT {
                let message = format_args!("record too long: the limit is {INPUT_LIMIT} bytes");
                return Err(Error::new(ErrorKind::FrameTooLong, message));
            }
        }
        slot.input = input;
        Ok(())
    }

    pub fn write(&mut self, data: &[u8]) -> Result<(), Error> {
        self.pass_down(self.slots.len(), data)
    }

    /// Finishes each layer, from the top, as far as no writes are waiting for a handshake.
    pub fn finish(&mut self) -> Result<(), Error> {
        while self.held == 0 && self.finished < self.slots.len() {
            self.finished += 1;
            self.call(self.slots.len() - self.finished, |layer, link| layer.finish(link))?;
        }
        Ok(())
    }

    /// Also returns whether the layer delivered anything.
    fn call<T>(
        &mut self,
        level: usize,
        code: impl FnOnce(&mut dyn Layer, &mut Link) -> Result<T>,
    ) -> Result<(T, bool), Error> {
        let (slot, mut link) = (&mut self.slots[level], Link::default());
        let result = catch_as("a layer", || {
            let value = code(&mut *slot.layer, &mut link)?;
            slot.is_ready = slot.layer.is_ready();
            Ok(value)
        });
        if link.input_ended {
            slot.state = Input::Ended;
        }
        self.pass_up(level + 1, &link.up);
        // Even after an error, since this may be the alert that explains it.
        let sent = if link.down.is_empty() { Ok(()) } else { self.pass_down(level, &link.down) };
        result.and_then(|value| sent.map(|()| (value, !link.up.is_empty())))
    }

    /// Gives `data` to the layer at `level`, or past the top to the handler.
    fn pass_up(&mut self, level: usize, data: &[u8]) {
        match self.slots.get_mut(level) {
            None => self.plain.extend_from_slice(data),
            Some(slot) if data.is_empty() || slot.state == Input::Ended => {}
            Some(slot) => {
                slot.input.append(data);
                slot.state = Input::Fresh;
            }
        }
    }

    /// Gives `data` to the layer under `level`, or past the bottom to the socket.
    fn pass_down(&mut self, level: usize, data: &[u8]) -> Result<(), Error> {
        match level.checked_sub(1) {
            None => self.wire.extend_from_slice(data),
            Some(below) if self.slots[below].is_ready => drop(self.call(below, |layer, link| layer.write(link, data))?),
            Some(_) if data.is_empty() => {}
            Some(below) => {
                self.held += data.len();
                self.slots[below].held.push_back(data.to_vec());
                self.release_held(below)?;
            }
        }
        Ok(())
    }

    fn release_held(&mut self, level: usize) -> Result<(), Error> {
        while self.slots[level].is_ready
            && let Some(data) = self.slots[level].held.pop_front()
        {
            self.held -= data.len();
            self.call(level, |layer, link| layer.write(link, &data))?;
        }
        let slot = &self.slots[level];
        if slot.state == Input::Ended && !slot.held.is_empty() {
            return Err(Error::new(ErrorKind::Truncated, "the input ended during a handshake"));
        }
        Ok(())
    }
}
