//! Passing input up through a stream's layers, one call at a time.

use super::stack::{Read, Step};
use crate::base::error::Error;
use crate::buffer::reset_scratch;
use crate::stream::conn::Conn;
use crate::stream::flow::writer::Cause;
use crate::stream::input::{ReadEvent, Reader};
use std::ops::Range;

/// The result of one step of decoding.
pub(in crate::stream) enum Decoded {
    /// A message for the owner. It is lent from the reader, as in `ReadEvent::Data`.
    Message(Range<usize>),
    Progress,
    NeedsInput,
}

impl Conn<'_> {
    /// What the layers have for the owner besides bytes.
    #[inline]
    pub(in crate::stream) fn take_layer_event(&mut self) -> Option<ReadEvent> {
        self.stream.pipeline.layers()?;
        if self.stream.has_handshake_to_announce() {
            self.stream.pipeline.layers_mut()?.note_handshake_announced();
            return Some(ReadEvent::Handshake);
        }
        let is_empty_message = self.stream.delivers() && self.stream.pipeline.layers_mut()?.take_empty_message();
        (is_empty_message && self.stream.pipeline.framer().is_none()).then_some(ReadEvent::Data(0..0))
    }

    /// The short way to a message that the top layer can decode in place. With `None`, `decode` may still find one.
    #[inline(always)]
    pub(in crate::stream) fn next_in_place(&mut self, reader: &mut Reader) -> Option<Range<usize>> {
        let delivers = self.stream.delivers();
        let layers = self.stream.pipeline.bare_layers()?;
        let level = layers.level_with_next_message().filter(|_| delivers)?;
        if !reader.stage(level + 1).is_empty() {
            return None;
        }
        let input = Some(reader.stage(level).bytes_mut()).filter(|input| !input.is_empty())?;
        let buffers = &mut self.shared.layer_buffers;
        match layers.read_in_place(level, input, buffers) {
            Ok(frame) if !layers.has_changes() && buffers.unqueued() == 0 => {
                let (payload, len) = frame?.into_parts();
                reader.count_frame();
                reader.lend(level, len);
                Some(payload)
            }
            result => {
                reader.count_frame();
                match self.finish_step(
                    level,
                    result.map(|frame| frame.map_or(Read::Consumed(0), Read::InPlace)),
                    reader,
                ) {
                    Decoded::Message(payload) => Some(payload),
                    Decoded::Progress | Decoded::NeedsInput => None,
                }
            }
        }
    }

    /// Makes one call to the highest layer that has something to do.
    #[inline]
    pub(in crate::stream) fn decode(&mut self, reader: &mut Reader) -> Decoded {
        if self.stream.pipeline.layers().is_some() { self.decode_step(reader) } else { Decoded::NeedsInput }
    }

    #[inline(never)]
    fn decode_step(&mut self, reader: &mut Reader) -> Decoded {
        let Some(layers) = self.stream.pipeline.layers() else { return Decoded::NeedsInput };
        if let Some(level) = layers.removable()
            && (level + 1..=layers.len()).all(|above| reader.stage(above).is_empty())
        {
            self.remove_layer(level);
            return Decoded::Progress;
        }
        let is_wanted = self.stream.delivers() || self.stream.awaits_handshake();
        let Some(step) = layers.next_step(self.stream.input.has_socket_eof()).filter(|_| is_wanted) else {
            // A layer that has ended its input gets no more, and nothing may pile up for it.
            for level in (0..layers.len()).filter(|&level| !layers.wants_input(level)) {
                reader.stage(level).clear();
            }
            return Decoded::NeedsInput;
        };

        let (Step::Read(level) | Step::Eof(level)) = step;
        // What was written goes first, since the bottom layer may fail on its input.
        if level == 0 && self.has_batch_to_encode() && (matches!(step, Step::Eof(_)) || !reader.stage(0).is_empty()) {
            self.encode_batch();
            return Decoded::Progress;
        }
        reader.count_frame();
        if self.stream.awaits_handshake() {
            self.shared.layer_buffers.links[level].peer = self.stream.kind.peer();
        }

        let Some(layers) = self.stream.pipeline.layers_mut() else { return Decoded::Progress };
        let buffers = &mut self.shared.layer_buffers;
        let input = reader.stage(level).bytes_mut();
        let result = match step {
            Step::Read(_) => layers.read(level, input, buffers),
            Step::Eof(_) => layers.read_eof(level, input, buffers).map(|()| Read::Consumed(input.len())),
        };
        self.finish_step(level, result, reader)
    }

    /// Acts on what the layer at `level` has done with its input.
    #[inline(never)]
    fn finish_step(&mut self, level: usize, result: Result<Read, Error>, reader: &mut Reader) -> Decoded {
        let delivered = self.shared.layer_buffers.links[level].up.len();
        self.pass_up(level, reader);
        let answer = self.shared.layer_buffers.unqueued();
        let read = match result {
            Ok(read) => read,
            Err(error) => {
                self.after_layers(Err(error));
                return Decoded::Progress;
            }
        };
        self.after_layers(Ok(()));
        if answer > 0 {
            self.limit_answers(answer);
        }
        match read {
            Read::Consumed(count) => {
                reader.stage(level).consume(count);
                reader.count_growth(delivered.saturating_sub(count));
                Decoded::Progress
            }
            Read::InPlace(frame) => {
                let (payload, len) = frame.into_parts();
                self.take_in_place(level, payload, len, reader)
            }
        }
    }

    /// Lends a message from where it was decoded if the owner can have it at once, and else copies it to the next level.
    #[inline]
    fn take_in_place(&mut self, level: usize, payload: Range<usize>, len: usize, reader: &mut Reader) -> Decoded {
        let is_next_for_owner = level + 1 == self.stream.pipeline.depth()
            && self.stream.pipeline.framer().is_none()
            && self.stream.delivers()
            && !self.stream.has_handshake_to_announce()
            && reader.stage(level + 1).is_empty();
        if is_next_for_owner {
            reader.lend(level, len);
            return Decoded::Message(payload);
        }
        let message = &reader.stage(level).bytes()[payload];
        self.shared.layer_buffers.links[level].deliver(message);
        if let Some(layers) = self.stream.pipeline.layers_mut().filter(|_| message.is_empty()) {
            layers.note_empty_message(level);
        }
        reader.stage(level).consume(len);
        self.pass_up(level, reader);
        Decoded::Progress
    }

    /// Moves what the layer at `level` has delivered to the next stage.
    #[inline]
    fn pass_up(&mut self, level: usize, reader: &mut Reader) {
        let delivered = &mut self.shared.layer_buffers.links[level].up;
        if delivered.is_empty() {
            return;
        }
        match self.stream.pipeline.layers_mut() {
            Some(layers) if layers.wants_input(level + 1) => {
                reader.stage(level + 1).append_output(delivered, &self.shared.pool);
                layers.note_input(level + 1);
            }
            _ => reset_scratch(delivered),
        }
    }

    /// Keeps what layers have delivered in calls other than `read`, and the peer's address if they have set it.
    #[inline(never)]
    pub(super) fn save_delivered(&mut self) {
        let links = self.shared.layer_buffers.links.iter_mut();
        if let Some(peer) = links.filter_map(|link| link.requests.take()?.peer).last() {
            self.set_proxied_peer(peer);
        }
        for (level, link) in self.shared.layer_buffers.links.iter_mut().enumerate() {
            if link.up.is_empty() {
                continue;
            }
            if let Some(layers) = self.stream.pipeline.layers_mut().filter(|layers| layers.wants_input(level + 1)) {
                layers.note_input(level + 1);
                self.stream.pipeline.save(level + 1, &link.up, &self.shared.pool);
            }
            reset_scratch(&mut link.up);
        }
    }

    /// A layer answers on its own stream, so a peer that never reads those answers has to be paused too.
    fn limit_answers(&mut self, len: usize) {
        self.shared.writer.cause = Cause::Input(self.key, 0);
        self.apply_backpressure(len);
        self.shared.writer.cause = Cause::Other;
        // An outbound stream is never paused by that.
        self.enforce_limit(0);
    }
}
