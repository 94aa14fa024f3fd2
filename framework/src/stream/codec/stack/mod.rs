//! A stream's layers, and calling one so that its error or panic costs only the stream.

mod input;
mod output;

pub(crate) use input::Step;

use super::scratch::{Level, Scratch};
use crate::base::error::{Error, Panic, Result, catch, drop_guarded};
use crate::stream::layer::{Ending, Layer, Link, Side};
use output::Held;
use smallvec::SmallVec;
use std::any::Any;
use std::mem;
use std::net::SocketAddr;

/// How a call to a layer has ended.
pub(crate) type Outcome<T> = Result<Result<T>, Panic>;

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
pub(crate) enum Handshake {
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
    /// Its latest call for input has delivered one.
    has_empty_message: bool,
}

impl Slot {
    #[cold]
    fn name(&self) -> &'static str {
        catch(|| self.layer.name()).unwrap_or("a layer")
    }
}

/// A stream's layers, from the socket up. The bottom layer sends straight into `batch`, which is the end of the loop's
/// gather buffer. If the bottom layer joins writes, `batch` collects its input instead, and its output is left in the
/// `Scratch`.
#[derive(Default)]
pub(crate) struct Stack {
    /// Most streams with a layer have just one.
    slots: SmallVec<[Slot; 1]>,
    handshake: Handshake,
    ending: Ending,
    is_cut_short: bool,
    joins_writes: bool,
    has_empty_message: bool,
    /// Since the last `take_changes`, more has happened than that a layer has consumed or sent bytes.
    has_changes: bool,
}

impl Stack {
    /// From the socket up.
    pub fn names(&self) -> Vec<&'static str> {
        self.slots.iter().map(Slot::name).collect()
    }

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
            has_empty_message: false,
        });
        self.has_empty_message = false;
    }

    #[inline]
    pub fn find<L: Layer>(&self) -> Option<&L> {
        let top: &dyn Any = &*self.slots.last()?.layer;
        top.downcast_ref().or_else(|| self.search())
    }

    #[inline(never)]
    fn search<L: Layer>(&self) -> Option<&L> {
        self.slots.iter().rev().find_map(|slot| super::recorded::downcast(&*slot.layer))
    }

    /// The memory that the layers say they hold. One that panics counts as holding none.
    pub fn buffered(&self) -> usize {
        let sizes = self.slots.iter().map(|slot| catch(|| slot.layer.buffered()).unwrap_or(0));
        sizes.fold(0, usize::saturating_add)
    }

    /// Like `buffered`, for a stack that `is_single_step`.
    #[inline(always)]
    pub fn only_layer_buffers(&self) -> bool {
        self.slots.first().is_some_and(|only| matches!(catch(|| only.layer.buffered()), Ok(1..)))
    }

    /// Starts the lowest layer that has not been started. `None` if there is none.
    pub fn start_next(
        &mut self,
        peer: Option<SocketAddr>,
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
    ) -> Option<Result<(), Error>> {
        let level = self.slots.iter().position(|slot| slot.life == Life::Unstarted)?;
        scratch.make_levels(self.len());
        let slot = &mut self.slots[level];
        slot.life = Life::Running;
        slot.joins_writes = match catch(|| slot.layer.joins_writes()) {
            Ok(joins_writes) => joins_writes,
            Err(panic) => return Some(Err(self.fail(level, |name| Error::panic(name, panic)))),
        };
        self.joins_writes = self.slots[0].joins_writes;
        scratch.levels[level].side.peer = peer;
        let started = self.call(level, scratch, batch, |layer, link| layer.start(link));
        scratch.levels[level].side.peer = None;
        Some(started.and_then(|()| self.release_held(level, scratch, batch)))
    }

    /// Finishes the highest layer that is running. `None` if there is none.
    pub fn finish_next(&mut self, scratch: &mut Scratch, batch: &mut Vec<u8>) -> Option<Result<(), Error>> {
        let level = self.slots.iter().rposition(|slot| slot.life == Life::Running)?;
        self.slots[level].life = Life::Finished;
        let ending = self.ending;
        scratch.levels[level].side.is_cut_short = self.is_cut_short;
        let finished = self.call(level, scratch, batch, |layer, link| layer.finish(link, ending));
        scratch.levels[level].side.is_cut_short = false;
        Some(finished)
    }

    /// The level of a layer that has asked to be removed, and has nothing left to do.
    pub fn removable(&self, is_input_over: bool) -> Option<usize> {
        let is_done = |slot: &Slot| {
            // A layer that has signalled EOF must stay. If it were removed, later input would reach the owner.
            let holds_eof = slot.input == InputState::Ended && !is_input_over;
            slot.is_ready && slot.held.is_none() && slot.life == Life::Running && !holds_eof
        };
        let level = self.slots.iter().position(|slot| slot.wants_removal && is_done(slot))?;
        // The last layer stays until the owner has been told of the handshake.
        (!self.has_empty_message && (self.len() > 1 || self.handshake == Handshake::None)).then_some(level)
    }

    /// What is left of its input is then the next one's.
    pub(super) fn remove(&mut self, level: usize) {
        drop_guarded(self.slots.remove(level));
        self.slots.shrink_to_fit();
        self.joins_writes = self.slots.first().is_some_and(|bottom| bottom.joins_writes);
        self.offer_input(level);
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

    pub fn handshake(&self) -> Handshake {
        self.handshake
    }

    fn first_unready(&self) -> Option<&Slot> {
        self.slots.iter().find(|slot| !slot.is_ready && slot.life != Life::Unstarted)
    }

    /// The name of the lowest layer that is in its handshake.
    pub fn name_of_unready(&self) -> Option<&'static str> {
        self.first_unready().map(Slot::name)
    }

    /// Follows calls to the layers. True if a handshake has begun or finished.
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
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
        code: impl FnOnce(&mut dyn Layer, &mut Link) -> Result<T>,
    ) -> Result<T, Error> {
        let result = self.run(level, &mut scratch.levels[level], batch, code);
        self.pass_down_after(result, level, scratch, batch)
    }

    /// Even after an error, since the layer may have sent the alert that explains it.
    #[inline(always)]
    fn pass_down_after<T>(
        &mut self,
        result: Result<T, Error>,
        level: usize,
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
    ) -> Result<T, Error> {
        if level == 0 || level == 1 && self.joins_writes {
            return result;
        }
        let sent = self.pass_down(level, scratch, batch);
        result.and_then(|value| sent.map(|()| value))
    }

    #[inline(always)]
    fn run<T>(
        &mut self,
        level: usize,
        Level { side, down }: &mut Level,
        batch: &mut Vec<u8>,
        code: impl FnOnce(&mut dyn Layer, &mut Link) -> Result<T>,
    ) -> Result<T, Error> {
        let down = if level == usize::from(self.joins_writes) { batch } else { down };
        let slot = &mut self.slots[level];
        let outcome = catch(|| {
            let value = code(&mut *slot.layer, &mut Link { down, side })?;
            if !slot.is_ready {
                self.has_changes = true;
                slot.is_ready = slot.layer.is_ready();
            }
            Ok(value)
        });
        self.take_outcome(level, outcome, side)
    }

    /// The only layer, its link, and whether it has input to decode. Unless a call to it succeeds and leaves the link
    /// `is_quiet`, follow that with `after_call`.
    #[inline(always)]
    pub fn only_layer<'a>(
        &'a mut self,
        scratch: &'a mut Scratch,
        batch: &'a mut Vec<u8>,
    ) -> (&'a mut dyn Layer, Link<'a>, bool) {
        let slot = &mut self.slots[0];
        (&mut *slot.layer, Link { down: batch, side: &mut scratch.levels[0].side }, slot.input == InputState::Fresh)
    }

    pub fn after_call<T>(&mut self, level: usize, outcome: Outcome<T>, scratch: &mut Scratch) -> Result<T, Error> {
        self.take_outcome(level, outcome, &mut scratch.levels[level].side)
    }

    #[inline(always)]
    fn take_outcome<T>(&mut self, level: usize, outcome: Outcome<T>, side: &mut Side) -> Result<T, Error> {
        if !side.is_quiet() {
            self.note_requests(level, side);
        }
        match outcome {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(error)) => Err(self.fail(level, |name| Error::returned_by(name, error))),
            Err(panic) => Err(self.fail(level, |name| Error::panic(name, panic))),
        }
    }

    /// Leaves only the peer's address, for `Scratch::take_peer`.
    #[inline(never)]
    fn note_requests(&mut self, level: usize, side: &mut Side) {
        self.has_changes = true;
        let Some(requests) = &mut side.requests else { return };
        let is_top = level + 1 == self.len();
        let slot = &mut self.slots[level];
        if mem::take(&mut requests.has_input_ended) {
            slot.input = InputState::Ended;
        }
        slot.wants_removal |= mem::take(&mut requests.wants_removal);
        slot.has_empty_message = mem::take(&mut requests.has_empty_message);
        self.has_empty_message |= slot.has_empty_message && is_top;
    }

    pub fn has_changes(&self) -> bool {
        self.has_changes
    }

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
