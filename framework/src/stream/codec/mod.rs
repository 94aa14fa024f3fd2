//! What stands between a stream's socket and its owner: layers, and then a framing or a future.
//!
//! A new protocol is a `Layer` or a `Framing`, and needs no change here. Those that ship are in `maypole-handlers`.

mod reader;
#[cfg_attr(not(feature = "record"), path = "no_record.rs")]
mod recorded;
mod scratch;
mod stack;

pub(crate) use reader::Reader;
pub(crate) use scratch::Scratch;
pub(crate) use stack::{Handshake, Outcome, Stack, Step};

use super::async_io::AsyncHandle;
use super::framing::Framer;
use super::layer::Layer;
use crate::base::error::drop_guarded;
use crate::buffer::{Buffer, Pool, reset_scratch};
use crate::driver::{SharedDriver, Token};
use smallvec::SmallVec;
use std::mem;

/// It is empty, and allocates nothing, for a stream whose bytes go to its owner as they come.
#[derive(Default)]
pub(crate) struct Codec(Option<Box<Parts>>);

#[derive(Default)]
struct Parts {
    layers: Stack,
    framer: Option<Framer>,
    held: Option<Box<HeldInput>>,
}

/// Input that the stream holds between turns.
#[derive(Default)]
struct HeldInput {
    /// It has the buffers of an `AsyncStream`.
    future: Option<AsyncHandle>,
    /// Undelivered input by level, as in the `Reader`. While the stream is being read, it follows what that holds.
    saved: SmallVec<[Buffer; 1]>,
}

/// What cuts the socket's bytes into frames, in a codec that `is_single_step`.
pub(crate) enum Cutter<'a> {
    Framer(&'a mut Framer),
    Layer(&'a mut Stack),
}

impl Codec {
    fn parts(&mut self) -> &mut Parts {
        self.0.get_or_insert_default()
    }

    fn held(&self) -> Option<&HeldInput> {
        self.0.as_ref()?.held.as_deref()
    }

    fn held_mut(&mut self) -> &mut HeldInput {
        self.parts().held.get_or_insert_default()
    }

    /// Whether the socket's bytes reach the owner through one framing or one layer at most, with nothing to come first.
    pub fn is_single_step(&self) -> bool {
        let Some(parts) = &self.0 else { return true };
        parts.held.is_none() && (parts.layers.len() == 0 || parts.framer.is_none() && parts.layers.is_single_step())
    }

    pub fn has_framer(&self) -> bool {
        self.0.as_ref().is_some_and(|parts| parts.framer.is_some())
    }

    #[inline(always)]
    pub fn cutter(&mut self) -> Option<Cutter<'_>> {
        let Parts { framer, layers, .. } = self.0.as_deref_mut()?;
        Some(framer.as_mut().map_or(Cutter::Layer(layers), Cutter::Framer))
    }

    /// How many layers there are, and so the level of the input that has passed them.
    pub fn depth(&self) -> usize {
        self.0.as_ref().map_or(0, |parts| parts.layers.len())
    }

    pub fn layers(&self) -> Option<&Stack> {
        self.0.as_ref().map(|parts| &parts.layers).filter(|layers| layers.len() > 0)
    }

    pub fn layers_mut(&mut self) -> Option<&mut Stack> {
        self.0.as_mut().map(|parts| &mut parts.layers).filter(|layers| layers.len() > 0)
    }

    /// Whether the queue's batch is for the bottom layer to encode, and not for the socket.
    pub fn joins_writes(&self) -> bool {
        self.0.as_ref().is_some_and(|parts| parts.layers.joins_writes())
    }

    pub fn handshake(&self) -> Handshake {
        self.0.as_ref().map_or(Handshake::None, |parts| parts.layers.handshake())
    }

    pub fn add_layer(&mut self, layer: Box<dyn Layer>, driver: &SharedDriver, stream: Token) {
        let layer = recorded::wrap(layer, driver, stream);
        self.parts().layers.push(layer);
        if let Some(framer) = self.framer() {
            framer.restart();
        }
    }

    pub fn remove_layer(&mut self, level: usize) {
        self.parts().layers.remove(level);
        self.0.take_if(|parts| parts.layers.len() == 0 && parts.framer.is_none() && parts.held.is_none());
    }

    pub fn take_layers(&mut self) -> Stack {
        mem::take(&mut self.parts().layers)
    }

    pub fn framer(&mut self) -> Option<&mut Framer> {
        self.0.as_mut()?.framer.as_mut()
    }

    pub fn set_framer(&mut self, framer: Option<Framer>) {
        if framer.is_some() || self.framer().is_some() {
            drop_guarded(mem::replace(&mut self.parts().framer, framer));
        }
    }

    pub fn future(&self) -> Option<&AsyncHandle> {
        self.held()?.future.as_ref()
    }

    pub fn set_future(&mut self, future: Option<AsyncHandle>) {
        self.held_mut().future = future;
    }
}

/// Undelivered input.
impl Codec {
    /// Saved input that has passed the layers.
    pub fn undelivered(&self) -> &[u8] {
        self.held().and_then(|held| held.saved.get(self.depth())).map_or(&[], Buffer::as_slice)
    }

    /// How much input it holds, at all levels and for a future.
    pub fn saved_len(&self) -> usize {
        let Some(held) = self.held() else { return 0 };
        let for_future = held.future.as_ref().map_or(0, |future| future.borrow().unread());
        held.saved.iter().map(Buffer::len).sum::<usize>() + for_future
    }

    /// Whether some of that is its future's, and so cannot go to anyone else.
    pub fn is_held_by_future(&self) -> bool {
        self.future().is_some_and(|future| future.borrow().unread() > 0)
    }

    pub fn discard_saved(&mut self) {
        if self.held().is_some() {
            self.held_mut().saved.clear();
        }
    }

    /// Whether it holds input that may be enough for a callback.
    pub fn has_input(&self) -> bool {
        !self.undelivered().is_empty() || self.layers().is_some_and(Stack::has_input)
    }

    pub fn save(&mut self, level: usize, data: &[u8], pool: &Pool) {
        if !data.is_empty() {
            self.saved_at(level).append(data, pool);
        }
    }

    fn saved_at(&mut self, level: usize) -> &mut Buffer {
        let saved = &mut self.held_mut().saved;
        if saved.len() <= level {
            saved.reserve_exact(level + 1 - saved.len());
            saved.resize_with(level + 1, Buffer::default);
        }
        &mut saved[level]
    }

    /// Keeps what layers have delivered in calls other than those for input.
    pub fn save_delivered(&mut self, scratch: &mut Scratch) {
        for (level, delivered) in scratch.levels.iter_mut().map(|level| &mut level.side.up).enumerate() {
            if !delivered.is_empty() && self.layers_mut().is_some_and(|layers| layers.offer_input(level + 1)) {
                self.save(level + 1, delivered, &scratch.pool);
            }
            reset_scratch(delivered);
        }
    }

    /// Moves saved input to the reader.
    pub fn restore_input(&mut self, reader: &mut Reader, pool: &Pool) {
        let Some(parts) = &mut self.0 else { return };
        if let Some(held) = &mut parts.held {
            for (level, saved) in mem::take(&mut held.saved).into_iter().enumerate() {
                if !saved.is_empty() {
                    reader.stage_to_fill(level).own(pool).append_buffer(saved, pool);
                }
            }
            parts.held.take_if(|held| held.future.is_none());
        }
        parts.layers.offer_to_new_layers(reader);
    }

    /// Takes what is left in the reader.
    pub fn save_input(&mut self, reader: &mut Reader, pool: &Pool) {
        for level in 0..=self.depth() {
            if !reader.stage(level).is_empty() {
                let mut earlier = mem::take(reader.stage(level).own(pool));
                earlier.shrink();
                let saved = self.saved_at(level);
                let later = mem::replace(saved, earlier);
                saved.append(later.as_slice(), pool);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_codec_with_one_layer_stays_small() {
        assert!(size_of::<super::Parts>() <= 72);
    }
}
