//! The buffers that the layers of all streams work in, so that a call to a layer allocates nothing.

use super::layer::Link;
use crate::buffer::{Pool, reset_scratch};
use std::any::TypeId;

pub(in crate::stream) struct LayerBuffers {
    /// One for each level. The bottom one collects what is for the socket, until that is queued.
    pub(super) links: Vec<Link>,
    /// Writes for a bottom layer that joins them, until they are added to the stream's batch.
    pub(super) to_join: Vec<u8>,
    pub(super) latest: LatestEncoding,
    pub(super) pool: Pool,
    random: fastrand::Rng,
}

impl LayerBuffers {
    pub fn new(pool: Pool, random: fastrand::Rng) -> Self {
        Self { links: Vec::new(), to_join: Vec::new(), latest: LatestEncoding::default(), pool, random }
    }

    pub(super) fn make_links(&mut self, levels: usize) {
        if self.links.len() < levels {
            self.links.resize_with(levels, || Link { random: self.random.fork(), ..Link::default() });
        }
    }

    /// How much the layers have sent that is not queued yet. There must be a layer that has been started.
    #[inline]
    pub(super) fn unqueued(&self) -> usize {
        self.links[0].down.len() + self.to_join.len()
    }

    #[inline]
    pub fn end_turn(&mut self) {
        if self.latest.key.take().is_some() {
            reset_scratch(&mut self.latest.data);
            reset_scratch(&mut self.latest.encoded);
        }
    }
}

/// A layer's type, and what its `encoding_key` returned.
pub(super) type EncodingKey = (TypeId, u64);

/// The latest write that had an encoding key, so that a broadcast is encoded once.
#[derive(Default)]
pub(super) struct LatestEncoding {
    key: Option<EncodingKey>,
    data: Vec<u8>,
    encoded: Vec<u8>,
}

impl LatestEncoding {
    #[inline]
    pub fn get(&self, key: EncodingKey, data: &[u8]) -> Option<&[u8]> {
        (self.key == Some(key) && self.data == data).then_some(&self.encoded)
    }

    pub fn set(&mut self, key: EncodingKey, data: &[u8], encoded: &[u8]) {
        self.key = Some(key);
        data.clone_into(&mut self.data);
        encoded.clone_into(&mut self.encoded);
    }
}
