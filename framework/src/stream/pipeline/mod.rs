//! What stands between a stream's socket and its owner: layers, and then a framing or a future.
//!
//! A new protocol is a `Layer` or a `Framing`, and needs no change here. Those that ship are in `maypole-handlers`.
//! `stack/` calls a stream's layers. `decode.rs`, `encode.rs` and `lifecycle.rs` act on what they do.

mod buffers;
mod decode;
mod encode;
pub mod framing;
pub(crate) mod layer;
mod lifecycle;
#[cfg(feature = "record")]
mod recorded;
mod stack;

pub(super) use buffers::LayerBuffers;
pub(super) use decode::Decoded;

use super::async_io::AsyncHandle;
use super::conn::{Conn, Stream};
use super::input::Reader;
use crate::base::error::drop_guarded;
use crate::buffer::{Buffer, Pool};
use framing::Framer;
use layer::Layer;
use smallvec::SmallVec;
use stack::Stack;
use std::any::Any;
use std::mem;

/// The tag of a write. Its type is `Copy`, so dropping it runs none of users' code.
pub(crate) trait Tag: Any {
    /// For a write that has to wait.
    fn boxed(&self) -> Box<dyn Tag>;
}

impl<T: Any + Copy> Tag for T {
    fn boxed(&self) -> Box<dyn Tag> {
        Box::new(*self)
    }
}

/// It is empty, and allocates nothing, for a stream whose bytes go to its owner as they come.
#[derive(Default)]
pub(super) struct Pipeline(Option<Box<Parts>>);

#[derive(Default)]
struct Parts {
    layers: Stack,
    framer: Option<Box<Framer>>,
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

impl Pipeline {
    fn parts(&mut self) -> &mut Parts {
        self.0.get_or_insert_default()
    }

    #[inline]
    fn held(&self) -> Option<&HeldInput> {
        self.0.as_ref()?.held.as_deref()
    }

    fn held_mut(&mut self) -> &mut HeldInput {
        self.parts().held.get_or_insert_default()
    }

    /// How many layers there are, and so the level of the input that has passed them.
    #[inline]
    pub fn depth(&self) -> usize {
        self.0.as_ref().map_or(0, |parts| parts.layers.len())
    }

    #[inline]
    pub fn layers(&self) -> Option<&Stack> {
        self.0.as_ref().map(|parts| &parts.layers).filter(|layers| layers.len() > 0)
    }

    #[inline]
    pub fn layers_mut(&mut self) -> Option<&mut Stack> {
        self.0.as_mut().map(|parts| &mut parts.layers).filter(|layers| layers.len() > 0)
    }

    /// Whether the queue's batch is for the bottom layer to encode, and not for the socket.
    #[inline]
    pub fn joins_writes(&self) -> bool {
        self.0.as_ref().is_some_and(|parts| parts.layers.joins_writes())
    }

    /// Whether a plain write can go into the queue's batch as it is.
    #[inline]
    pub fn takes_batches(&self) -> bool {
        self.future().is_none() && self.layers().is_none_or(|layers| layers.len() == 1 && layers.joins_writes())
    }

    /// The layers, if what the top one delivers goes straight to the owner.
    #[inline]
    fn bare_layers(&mut self) -> Option<&mut Stack> {
        self.0.as_mut().filter(|parts| parts.framer.is_none() && parts.held.is_none()).map(|parts| &mut parts.layers)
    }

    #[inline]
    pub fn framer(&mut self) -> Option<&mut Framer> {
        self.0.as_mut()?.framer.as_deref_mut()
    }

    pub fn set_framer(&mut self, framer: Option<Box<Framer>>) {
        if framer.is_some() || self.framer().is_some() {
            drop_guarded(mem::replace(&mut self.parts().framer, framer));
        }
    }

    #[inline]
    pub fn future(&self) -> Option<&AsyncHandle> {
        self.held()?.future.as_ref()
    }

    pub fn set_future(&mut self, future: Option<AsyncHandle>) {
        self.held_mut().future = future;
    }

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

    /// Moves saved input to the reader.
    #[inline]
    pub fn restore_input(&mut self, reader: &mut Reader, pool: &Pool) {
        if let Some(parts) = &mut self.0
            && (parts.held.is_some() || parts.layers.has_new_layer())
        {
            parts.restore_input(reader, pool);
        }
    }

    /// Takes what is left in the reader.
    #[inline]
    pub fn save_input(&mut self, reader: &mut Reader, pool: &Pool) {
        for level in 0..=self.depth() {
            if !reader.stage(level).is_empty() {
                self.save_stage(level, reader, pool);
            }
        }
    }

    #[inline(never)]
    fn save_stage(&mut self, level: usize, reader: &mut Reader, pool: &Pool) {
        let saved = self.saved_at(level);
        let later = mem::replace(saved, reader.stage(level).take(pool));
        saved.append(later.as_slice(), pool);
    }
}

impl Parts {
    #[inline(never)]
    fn restore_input(&mut self, reader: &mut Reader, pool: &Pool) {
        let saved = self.held.as_mut().map(|held| mem::take(&mut held.saved)).unwrap_or_default();
        self.held.take_if(|held| held.future.is_none());
        for (level, saved) in saved.into_iter().enumerate() {
            if !saved.is_empty() {
                reader.stage(level).append_saved(saved, pool);
            }
        }
        // A new layer takes over the input that was undelivered when it was added.
        if let Some(first_new) = self.layers.take_first_new() {
            for level in first_new..self.layers.len() {
                if !reader.stage(level).is_empty() {
                    self.layers.note_input(level);
                }
            }
        }
    }
}

impl Stream {
    pub fn layer<L: Layer>(&self) -> Option<&L> {
        self.pipeline.layers()?.find()
    }
}

impl Conn<'_> {
    pub fn set_framing(&mut self, framer: Option<Box<Framer>>) {
        let may_change = if framer.is_some() { self.accepts("a framing") } else { self.stream.is_open() };
        if may_change {
            self.stream.pipeline.set_framer(framer);
            self.schedule_read();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pipeline_with_one_layer_stays_small() {
        assert!(size_of::<super::Parts>() <= 72);
    }
}
