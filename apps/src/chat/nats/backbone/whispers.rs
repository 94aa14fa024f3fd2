//! Who has lately written to whom in private, so that a writer learns if the other has left before its line came.

use crate::chat::member::MemberId;
use crate::chat::records::Readers;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A server that has died is known to be dead within this many ticks.
const TICKS_TO_BURY: u32 = 30;
/// About what a node of a map takes, and an entry in a half-full one.
const READER_MEMORY: usize = 704;
const WRITER_MEMORY: usize = 112;

#[derive(Debug, Serialize, Deserialize)]
struct Whisper {
    /// That of the writer's latest line, unless that is still on its way into the log.
    id: Option<u64>,
    ticks_left: u32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Whispers {
    /// For each reader, by the writer.
    readers: BTreeMap<Readers, BTreeMap<MemberId, Whisper>>,
    count: usize,
}

impl Whispers {
    pub fn note(&mut self, reader: Readers, writer: MemberId, id: Option<u64>) {
        let former = self.readers.entry(reader).or_default().insert(writer, Whisper { id, ticks_left: TICKS_TO_BURY });
        self.count += usize::from(former.is_none());
    }

    /// `reader` has left, and had the lines up to `read_until`. Returns those who have written a later one.
    pub fn take_unread(&mut self, reader: &Readers, read_until: u64) -> impl Iterator<Item = MemberId> + use<> {
        let writers = self.readers.remove(reader).unwrap_or_default();
        self.count -= writers.len();
        let is_unread = move |whisper: &Whisper| whisper.id.is_none_or(|id| id > read_until);
        writers.into_iter().filter_map(move |(writer, whisper)| is_unread(&whisper).then_some(writer))
    }

    pub fn tick(&mut self, is_waiting: impl Fn(&MemberId) -> bool) {
        self.readers.retain(|_, writers| {
            writers.retain(|writer, whisper| {
                whisper.ticks_left = whisper.ticks_left.saturating_sub(1);
                whisper.ticks_left > 0 || whisper.id.is_none() && is_waiting(writer)
            });
            !writers.is_empty()
        });
        self.count = self.readers.values().map(BTreeMap::len).sum();
    }

    pub fn memory(&self) -> usize {
        self.readers.len() * READER_MEMORY + self.count * WRITER_MEMORY
    }
}
