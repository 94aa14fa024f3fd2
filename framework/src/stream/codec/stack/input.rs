//! Which layer to call next for input, and making that call.

use super::{Handshake, InputState, Stack};
use crate::base::error::{Error, ErrorKind, Result};
use crate::buffer::reset_scratch;
use crate::driver::SharedDriver;
use crate::stream::codec::{Reader, Scratch};
use crate::stream::framing::Frame;
use crate::stream::layer::Decoded;
use std::mem;
use std::net::SocketAddr;

/// The most input that a layer may leave unconsumed while it asks for more.
const INPUT_LIMIT: usize = 1024 * 1024;

/// The next call to make for input.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Decode(usize),
    Eof(usize),
}

impl Stack {
    /// It has one layer, which is ready, and needs nothing but input.
    pub fn is_single_step(&self) -> bool {
        let [only] = &*self.slots else { return false };
        // A layer that joins writes gets those before its input.
        let has_duties = only.is_new || only.wants_removal || self.joins_writes || self.has_empty_message;
        only.is_ready && only.input != InputState::Ended && self.handshake == Handshake::None && !has_duties
    }

    /// A new layer takes over the input that was undelivered when it was added.
    pub fn offer_to_new_layers(&mut self, reader: &mut Reader) {
        for level in 0..self.len() {
            if mem::take(&mut self.slots[level].is_new) && !reader.stage(level).is_empty() {
                self.offer_input(level);
            }
        }
    }

    /// There is more input at `level`. False if it is for a layer that has ended its own.
    pub fn offer_input(&mut self, level: usize) -> bool {
        let Some(slot) = self.slots.get_mut(level) else { return true };
        if slot.input == InputState::Starved {
            slot.input = InputState::Fresh;
        }
        slot.input != InputState::Ended
    }

    pub fn has_ended(&self, level: usize) -> bool {
        self.slots[level].input == InputState::Ended
    }

    pub fn has_work(&self, level: usize) -> bool {
        self.slots[level].input == InputState::Fresh
    }

    pub fn has_input(&self) -> bool {
        self.has_ended(self.len() - 1) || (0..self.len()).any(|level| self.has_work(level))
    }

    pub fn take_empty_message(&mut self) -> bool {
        mem::take(&mut self.has_empty_message)
    }

    /// For the highest layer that has something to do. `None` if they all need more from the socket.
    pub fn next_step(&self, has_socket_eof: bool) -> Option<Step> {
        for (level, slot) in self.slots.iter().enumerate().rev() {
            let has_below_ended = level.checked_sub(1).map_or(has_socket_eof, |below| self.has_ended(below));
            match slot.input {
                InputState::Fresh => return Some(Step::Decode(level)),
                InputState::Starved if has_below_ended => return Some(Step::Eof(level)),
                InputState::Starved => {}
                InputState::Ended => break,
            }
        }
        None
    }

    /// Follow it with `finish_decode`. The layer can ask for `peer` during the call.
    pub fn take_step(
        &mut self,
        step: Step,
        input: &mut [u8],
        peer: Option<SocketAddr>,
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
    ) -> Result<Decoded, Error> {
        let (Step::Decode(level) | Step::Eof(level)) = step;
        if matches!(step, Step::Eof(_)) {
            self.slots[level].input = InputState::Ended;
        }
        scratch.levels[level].side.peer = peer;
        let result = self.call(level, scratch, batch, |layer, link| match step {
            Step::Decode(_) => layer.decode(link, input),
            Step::Eof(_) => layer.read_eof(link, input).map(|()| Decoded::Consumed(input.len())),
        });
        // All streams share the scratch.
        scratch.levels[level].side.peer = None;
        result
    }

    /// Call this when a message for the owner has used up the top layer's input. Skips the layer's next call, which
    /// would have empty input. Returns whether such a call was due.
    pub fn spare_next_call(&mut self) -> bool {
        let Some(top) = self.slots.last_mut().filter(|top| top.input == InputState::Fresh) else { return false };
        top.input = InputState::Starved;
        true
    }

    /// Moves what the layer at `level` has delivered to the next stage, and what it has consumed out of its own.
    pub fn finish_decode(
        &mut self,
        level: usize,
        result: Result<Decoded, Error>,
        reader: &mut Reader,
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
    ) -> Result<Decoded, Error> {
        let delivered = self.pass_up(level, reader, scratch);
        let available = reader.stage(level).bytes().len();
        let decoded = match result? {
            Decoded::Consumed(count) => Decoded::Consumed(count.min(available)),
            Decoded::Message(frame) => {
                Decoded::Message(frame.checked(available).map_err(|error| self.fail(level, |_| error))?)
            }
        };
        if let Decoded::Consumed(consumed) = decoded {
            let left = available - consumed;
            reader.stage(level).consume(consumed);
            reader.count_growth(delivered.saturating_sub(consumed));
            let has_delivered = delivered > 0 || mem::take(&mut self.slots[level].has_empty_message);
            let was_last_call =
                || left == 0 && scratch.levels[level].side.recorded.as_ref().is_some_and(SharedDriver::has_old_turns);
            if self.has_work(level) && !has_delivered && (consumed == 0 || was_last_call()) {
                self.slots[level].input = InputState::Starved;
                if left > INPUT_LIMIT {
                    let message = |name: &str| format!("{name}: record too long: the limit is {INPUT_LIMIT} bytes");
                    return Err(self.fail(level, |name| Error::new(ErrorKind::FrameTooLong, message(name))));
                }
            }
        }
        self.release_held(level, scratch, batch).map(|()| decoded)
    }

    /// Copies a message that was decoded in place to the next stage, since the owner cannot have it from where it is.
    pub fn pass_message_up(&mut self, level: usize, frame: Frame, reader: &mut Reader, scratch: &mut Scratch) {
        let message = reader.take_frame(level, frame);
        self.has_empty_message |= message.is_empty() && level + 1 == self.len();
        scratch.levels[level].side.up.extend_from_slice(message);
        self.pass_up(level, reader, scratch);
    }

    /// Returns how much there was.
    fn pass_up(&mut self, level: usize, reader: &mut Reader, scratch: &mut Scratch) -> usize {
        let delivered = &mut scratch.levels[level].side.up;
        let len = delivered.len();
        if len > 0 && self.offer_input(level + 1) {
            reader.stage_to_fill(level + 1).append_output(delivered, &scratch.pool);
        }
        reset_scratch(delivered);
        len
    }
}
