//! A stream's layers, and calling one so that its error or panic costs only the stream.

mod input;
mod output;

pub(super) use input::{Read, Step};

use super::buffers::LayerBuffers;
use super::layer::{Ending, Layer, Link};
use crate::base::error::{Error, Result, catch, drop_guarded};
use output::Held;
use smallvec::SmallVec;
use std::any::Any;
use std::mem;
use std::net::SocketAddr;

#[derive(Clone, Copy, PartialEq, Eq)]
enum InputState {
    /// `read` has something to do.
    Fresh,
    Starved,
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Unstarted,
    Running,
    Finished,
    /// It or one under it has failed, and it is called no more.
    Failed,
}

#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(in crate::stream) enum Handshake {
    #[default]
    None,
    InProgress,
    /// The stream's owner is yet to be told.
    Finished,
}

struct Slot {
    layer: Box<dyn Layer>,
    held: Option<Box<Held>>,
    input: InputState,
    life: Life,
    is_ready: bool,
    /// It has not been offered the input that was undelivered when it was added.
    is_new: bool,
    joins_writes: bool,
    wants_removal: bool,
}

impl Slot {
    #[cold]
    fn name(&self) -> &'static str {
        catch(|| self.layer.name()).unwrap_or("a layer")
    }
}

/// From the socket up. What a layer delivers is left in its `Link`, and so is what the bottom one sends.
#[derive(Default)]
pub(in crate::stream) struct Stack {
    /// Most streams with a layer have just one.
    slots: SmallVec<[Slot; 1]>,
    handshake: Handshake,
    ending: Ending,
    is_cut_short: bool,
    joins_writes: bool,
    has_empty_message: bool,
    /// Since the last `take_changes`, more has happened than that a layer has consumed or sent bytes.
    has_changes: bool,
    has_layer_to_remove: bool,
}

impl Stack {
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// It does nothing until `start_next`.
    pub fn push(&mut self, layer: Box<dyn Layer>) {
        let input = InputState::Starved;
        self.slots.reserve_exact(1);
        self.slots.push(Slot {
            layer,
            held: None,
            input,
            life: Life::Unstarted,
            is_ready: false,
            is_new: true,
            joins_writes: false,
            wants_removal: false,
        });
        self.has_empty_message = false;
    }

    pub fn find<L: Layer>(&self) -> Option<&L> {
        self.slots.iter().rev().find_map(|slot| {
            let layer: &dyn Any = &*slot.layer;
            #[cfg(feature = "record")]
            if let Some(recorded) = layer.downcast_ref::<super::recorded::RecordedLayer>() {
                return recorded.expose();
            }
            layer.downcast_ref()
        })
    }

    /// The memory that the layers say they hold. One that panics counts as holding none.
    pub fn buffered(&self) -> usize {
        let sizes = self.slots.iter().map(|slot| catch(|| slot.layer.buffered()).unwrap_or(0));
        sizes.fold(0, usize::saturating_add)
    }

    /// Starts the lowest layer that has not been started. `None` if there is none.
    pub fn start_next(&mut self, peer: Option<SocketAddr>, buffers: &mut LayerBuffers) -> Option<Result<(), Error>> {
        let level = self.slots.iter().position(|slot| slot.life == Life::Unstarted)?;
        buffers.make_links(self.len());
        buffers.links[level].peer = peer;
        self.slots[level].life = Life::Running;
        self.has_changes = true;
        let started = self.call(level, buffers, |layer, link| layer.start(link).map(|()| layer.joins_writes()));
        self.slots[level].joins_writes = matches!(started, Ok(true));
        self.joins_writes = self.slots[0].joins_writes;
        Some(started.and_then(|_| self.release_held(level, buffers)))
    }

    /// Finishes the highest layer that is running. `None` if there is none.
    pub fn finish_next(&mut self, buffers: &mut LayerBuffers) -> Option<Result<(), Error>> {
        let level = self.slots.iter().rposition(|slot| slot.life == Life::Running)?;
        self.slots[level].life = Life::Finished;
        let ending = self.ending;
        buffers.links[level].is_cut_short = self.is_cut_short;
        Some(self.call(level, buffers, |layer, link| layer.finish(link, ending)))
    }

    /// The level of a layer that has asked to be removed, and has nothing left to do.
    #[inline]
    pub fn removable(&self) -> Option<usize> {
        // The last layer stays until the owner has been told of the handshake.
        if !self.has_layer_to_remove || self.len() == 1 && self.handshake != Handshake::None || self.has_empty_message {
            return None;
        }
        let is_done = |slot: &Slot| {
            slot.is_ready && slot.held.is_none() && slot.life == Life::Running && slot.input != InputState::Ended
        };
        self.slots.iter().position(|slot| slot.wants_removal && is_done(slot))
    }

    /// What is left of its input is then the next one's.
    pub fn remove(&mut self, level: usize) {
        drop_guarded(self.slots.remove(level));
        self.slots.shrink_to_fit();
        self.has_layer_to_remove = self.slots.iter().any(|slot| slot.wants_removal);
        self.joins_writes = self.slots.first().is_some_and(|bottom| bottom.joins_writes);
        self.note_input(level);
    }

    /// The first failure stands.
    pub fn set_ending(&mut self, ending: Ending, is_cut_short: bool) {
        if !matches!(self.ending, Ending::Failed(_)) {
            self.ending = ending;
        }
        self.is_cut_short |= is_cut_short;
    }

    pub fn has_closing_handshake(&self) -> bool {
        self.slots.iter().any(|slot| catch(|| slot.layer.has_closing_handshake()).unwrap_or(false))
    }

    #[inline]
    pub fn handshake(&self) -> Handshake {
        self.handshake
    }

    #[inline]
    fn first_unready(&self) -> Option<&Slot> {
        self.slots.iter().find(|slot| !slot.is_ready && slot.life != Life::Unstarted)
    }

    /// The name of the lowest layer that is in its handshake.
    pub fn name_of_unready(&self) -> Option<&'static str> {
        self.first_unready().map(Slot::name)
    }

    /// Follows calls to the layers. True if a handshake has begun or finished.
    #[inline]
    pub fn update_handshake(&mut self) -> bool {
        let is_in_progress = self.first_unready().is_some();
        let has_changed = is_in_progress != (self.handshake == Handshake::InProgress);
        if has_changed {
            self.handshake = if is_in_progress { Handshake::InProgress } else { Handshake::Finished };
        }
        has_changed
    }

    pub fn note_handshake_announced(&mut self) {
        self.handshake = Handshake::None;
    }

    /// Runs a layer, and passes on what it sends.
    #[inline(always)]
    fn call<T>(
        &mut self,
        level: usize,
        buffers: &mut LayerBuffers,
        code: impl FnOnce(&mut dyn Layer, &mut Link) -> Result<T>,
    ) -> Result<T, Error> {
        let result = self.run(level, &mut buffers.links[level], code);
        // Even after an error, since this may be the alert that explains it.
        let sent = self.pass_down_from(level, buffers);
        result.and_then(|value| sent.map(|()| value))
    }

    #[inline(always)]
    fn run<T>(
        &mut self,
        level: usize,
        link: &mut Link,
        code: impl FnOnce(&mut dyn Layer, &mut Link) -> Result<T>,
    ) -> Result<T, Error> {
        let slot = &mut self.slots[level];
        let outcome = catch(|| code(&mut *slot.layer, link).map(|value| (value, slot.layer.is_ready())));
        let is_ready = matches!(outcome, Ok(Ok((_, true))));
        if !(is_ready && slot.is_ready) || link.has_more_than_output() {
            self.note_changes(level, link, is_ready);
        }
        match outcome {
            Ok(Ok((value, _))) => Ok(value),
            Ok(Err(error)) => Err(self.fail(level, |name| Error::returned_by(name, error))),
            Err(panic) => Err(self.fail(level, |name| Error::panic(name, panic))),
        }
    }

    #[inline(never)]
    fn note_changes(&mut self, level: usize, link: &mut Link, is_ready: bool) {
        self.has_changes = true;
        self.slots[level].is_ready = is_ready;
        if mem::take(&mut link.input_ended) {
            self.slots[level].input = InputState::Ended;
        }
        if link.requests.as_ref().is_some_and(|requests| requests.wants_removal) {
            self.slots[level].wants_removal = true;
            self.has_layer_to_remove = true;
        }
        if mem::take(&mut link.has_empty_message) {
            self.note_empty_message(level);
        }
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        self.has_changes
    }

    #[inline]
    pub fn take_changes(&mut self) -> bool {
        mem::take(&mut self.has_changes)
    }

    /// Neither the layer at `level` nor those over it will be called again.
    #[cold]
    fn fail(&mut self, level: usize, error: impl FnOnce(&str) -> Error) -> Error {
        for slot in &mut self.slots[level..] {
            slot.life = Life::Failed;
        }
        error(self.slots[level].name())
    }
}

impl Drop for Stack {
    // One by one, since a second destructor that panicked while the first unwinds would abort the process.
    fn drop(&mut self) {
        for slot in self.slots.drain(..) {
            drop_guarded(slot);
        }
    }
}
