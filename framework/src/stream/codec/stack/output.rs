//! Giving writes to a layer, and holding them during its handshake.

use super::{InputState, Life, Stack};
use crate::base::error::{Error, ErrorKind, Result, catch};
use crate::buffer::Buffer;
use crate::stream::codec::Scratch;
use crate::stream::layer::Tag;
use std::collections::VecDeque;
use std::mem;

/// Writes that wait for a layer's `is_ready`.
#[derive(Default)]
pub(super) struct Held {
    writes: VecDeque<(Option<Box<dyn Tag>>, Buffer)>,
    weight: usize,
}

/// An empty write counts too, so that it is waited for and a flood of them is bounded.
fn weight(write: &[u8]) -> usize {
    write.len().max(1)
}

impl Stack {
    pub fn joins_writes(&self) -> bool {
        self.joins_writes
    }

    /// The weight of the writes that wait for a handshake.
    pub fn held(&self) -> usize {
        self.slots.iter().filter_map(|slot| slot.held.as_ref()).map(|held| held.weight).sum()
    }

    /// With `may_repeat`, other streams may be about to get the same.
    #[inline(never)]
    pub fn write_to_top(
        &mut self,
        tag: Option<&dyn Tag>,
        data: &[u8],
        may_repeat: bool,
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let top = self.len() - 1;
        if !may_repeat || !self.slots[top].is_ready {
            return self.write(top, tag, data, scratch, batch);
        }
        // It reuses the latest encoding if the layer says that this would come out the same.
        let latest = &mut scratch.latest;
        let result =
            self.run(top, &mut scratch.levels[top], batch, |layer, link| latest.encode(layer, link, tag, data));
        self.pass_down_after(result, top, scratch, batch)
    }

    fn write(
        &mut self,
        level: usize,
        tag: Option<&dyn Tag>,
        data: &[u8],
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
    ) -> Result<(), Error> {
        if self.slots[level].is_ready {
            return self.call(level, scratch, batch, |layer, link| layer.encode(link, tag, data));
        }
        self.hold(level, tag, data, scratch);
        Ok(())
    }

    /// For a stack that `is_single_step`. A layer that panics here does so again when it is given the write.
    pub fn repeats_latest(&self, tag: Option<&dyn Tag>, data: &[u8], scratch: &Scratch) -> Option<usize> {
        catch(|| scratch.latest.repeats(&*self.slots[0].layer, tag, data)).ok()?
    }

    /// Gives joined writes to the bottom layer. False if that has failed, and so they are lost.
    pub fn write_joined(&mut self, data: &[u8], scratch: &mut Scratch) -> Result<bool, Error> {
        if self.slots[0].life == Life::Failed {
            return Ok(false);
        }
        self.write(0, None, data, scratch, &mut Vec::new()).map(|()| true)
    }

    #[cold]
    fn hold(&mut self, level: usize, tag: Option<&dyn Tag>, data: &[u8], scratch: &Scratch) {
        self.has_changes = true;
        let held = self.slots[level].held.get_or_insert_default();
        held.weight += weight(data);
        held.writes.push_back((tag.map(Tag::boxed), Buffer::copy_of(data, &scratch.pool)));
    }

    /// Gives what the layer at `level` has sent to the one under it.
    #[inline(never)]
    pub(super) fn pass_down(&mut self, level: usize, scratch: &mut Scratch, batch: &mut Vec<u8>) -> Result<(), Error> {
        let mut sent = mem::take(&mut scratch.levels[level].down);
        let result = if sent.is_empty() { Ok(()) } else { self.write(level - 1, None, &sent, scratch, batch) };
        crate::buffer::reset_scratch(&mut sent);
        scratch.levels[level].down = sent;
        result
    }

    /// Follows a call that may have ended the handshake of the layer at `level`.
    pub(super) fn release_held(
        &mut self,
        level: usize,
        scratch: &mut Scratch,
        batch: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let slot = &mut self.slots[level];
        if !slot.is_ready && slot.input == InputState::Ended {
            let message = |name: &str| format!("{name}: the input ended during the handshake");
            return Err(self.fail(level, |name| Error::new(ErrorKind::Truncated, message(name))));
        }
        while self.slots[level].is_ready
            && let Some(held) = &mut self.slots[level].held
        {
            self.has_changes = true;
            let Some((tag, data)) = held.writes.pop_front() else {
                self.slots[level].held = None;
                break;
            };
            held.weight -= weight(data.as_slice());
            self.write(level, tag.as_deref(), data.as_slice(), scratch, batch)?;
        }
        Ok(())
    }
}
