//! The buffers that the layers of all streams work in, so that a call to a layer allocates nothing.

use crate::base::error::Result;
use crate::buffer::{Pool, reset_scratch};
use crate::driver::SharedDriver;
use crate::stream::layer::{Layer, Link, Side, Tag};
use std::any::{Any, TypeId};
use std::mem;
use std::net::SocketAddr;

#[derive(Default)]
pub(super) struct Level {
    pub side: Side,
    /// What the layer sends, unless that goes straight into the stream's batch.
    pub down: Vec<u8>,
}

pub(crate) struct Scratch {
    pub(super) levels: Vec<Level>,
    pub(super) latest: LatestEncoding,
    pub(super) pool: Pool,
    random: fastrand::Rng,
    recorded: Option<SharedDriver>,
}

impl Scratch {
    pub fn new(pool: Pool, random: fastrand::Rng, driver: &SharedDriver) -> Self {
        let recorded = driver.is_recorded().then(|| driver.clone());
        Self { levels: Vec::new(), latest: LatestEncoding::default(), pool, random, recorded }
    }

    pub(super) fn make_levels(&mut self, levels: usize) {
        while self.levels.len() < levels {
            let side = Side { random: self.random.fork(), recorded: self.recorded.clone(), ..Side::default() };
            self.levels.push(Level { side, down: Vec::new() });
        }
    }

    /// How much a bottom layer that joins writes has sent to the socket.
    pub fn wire_len(&self) -> usize {
        self.levels.first().map_or(0, |bottom| bottom.down.len())
    }

    /// Follow it with `give_wire`.
    pub fn take_wire(&mut self) -> Vec<u8> {
        mem::take(&mut self.levels[0].down)
    }

    pub fn give_wire(&mut self, mut wire: Vec<u8>) {
        reset_scratch(&mut wire);
        self.levels[0].down = wire;
    }

    /// The address that a layer has given for the peer, since the last call.
    pub fn take_peer(&mut self) -> Option<SocketAddr> {
        self.levels.iter_mut().filter_map(|level| level.side.requests.take()?.peer).last()
    }

    /// Whether a write of this turn has looked like part of a broadcast.
    pub fn has_encoding(&self) -> bool {
        self.latest.key.is_some()
    }

    /// Its bytes, and their place for `Batch::append_again`.
    pub fn latest_encoding(&mut self) -> (&[u8], &mut Option<usize>) {
        (&self.latest.encoded, &mut self.latest.place)
    }

    /// Follows the clearing of the gather buffer.
    pub fn end_turn(&mut self) {
        if self.latest.key.take().is_some() {
            reset_scratch(&mut self.latest.data);
            reset_scratch(&mut self.latest.encoded);
        }
    }
}

/// A layer's type, and what its `encoding_key` returned.
type EncodingKey = (TypeId, u64);

/// The latest write that had an encoding key, so that a broadcast is encoded once.
#[derive(Default)]
pub(super) struct LatestEncoding {
    key: Option<EncodingKey>,
    data: Vec<u8>,
    encoded: Vec<u8>,
    place: Option<usize>,
}

impl LatestEncoding {
    /// The length of the encoding, if `layer` says that this write would come out the same.
    pub fn repeats(&self, layer: &dyn Layer, tag: Option<&dyn Tag>, data: &[u8]) -> Option<usize> {
        self.is_of(key_of(layer, tag, data), data).then_some(self.encoded.len())
    }

    fn is_of(&self, key: Option<EncodingKey>, data: &[u8]) -> bool {
        key.is_some() && self.key == key && self.data == data
    }

    /// Has `layer` encode a write, unless it says that it would come out as the latest did.
    pub fn encode(&mut self, layer: &mut dyn Layer, link: &mut Link, tag: Option<&dyn Tag>, data: &[u8]) -> Result {
        let key = key_of(layer, tag, data);
        if self.is_of(key, data) {
            link.send(&self.encoded);
            return Ok(());
        }
        let start = link.down.len();
        layer.encode(link, tag, data)?;
        if key.is_some() {
            self.key = key;
            self.place = None;
            data.clone_into(&mut self.data);
            link.down[start..].clone_into(&mut self.encoded);
        }
        Ok(())
    }
}

fn key_of(layer: &dyn Layer, tag: Option<&dyn Tag>, data: &[u8]) -> Option<EncodingKey> {
    layer.encoding_key(tag.map(|tag| tag as &dyn Any), data).map(|key| (<dyn Any>::type_id(layer), key))
}
