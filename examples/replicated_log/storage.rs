//! A node's write-ahead log: records with checksums, so that a torn end is found.

use crate::protocol::Entry;
use maypole::Result;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Record {
    /// With the node that has our vote in it.
    Term(u64, Option<usize>),
    /// It replaces the entry at this index, and all after that.
    Entry(usize, Entry),
}

/// What a node must not forget.
#[derive(Default)]
pub struct Durable {
    pub term: u64,
    pub vote: Option<usize>,
    pub log: Vec<Entry>,
}

impl Durable {
    /// Returns the bytes to append to the file.
    pub fn change(&mut self, record: Record) -> Result<Vec<u8>> {
        let bytes = postcard::to_stdvec(&record)?;
        self.apply(record);
        Ok([&[bytes.len() as u8][..], &crc32fast::hash(&bytes).to_le_bytes(), &bytes].concat())
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Term(term, vote) => {
                self.term = term;
                self.vote = vote;
            }
            Record::Entry(index, entry) => {
                self.log.truncate(index);
                self.log.push(entry);
            }
        }
    }

    /// Also returns how much of the file is whole.
    pub fn load(file: &[u8]) -> (Self, usize) {
        let mut durable = Self::default();
        let mut rest = file;
        while let Some((&[len, a, b, c, d], after)) = rest.split_first_chunk()
            && let Some((bytes, after)) = after.split_at_checked(len.into())
            && crc32fast::hash(bytes).to_le_bytes() == [a, b, c, d]
            && let Ok(record) = postcard::from_bytes(bytes)
        {
            durable.apply(record);
            rest = after;
        }
        (durable, file.len() - rest.len())
    }

    /// The term of the last of the first `len` entries.
    pub fn term_before(&self, len: usize) -> Option<u64> {
        len.checked_sub(1).map_or(Some(0), |index| Some(self.log.get(index)?.term))
    }
}
