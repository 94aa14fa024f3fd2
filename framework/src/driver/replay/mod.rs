//! Recording what enters a loop, and giving it to the loop again. `docs/recording-format.md` has the file's format.
//!
//! A [`Journal`] is a driver around another. While it records, it passes each call on and writes the answer down. In a
//! replay it answers from the file. What other threads do reaches such a loop only at a wait, through [`Outside`].
//! `no_record.rs` replaces this module without the feature `record`.

mod blocking;
mod encoding;
mod failure;
pub(crate) mod format;
mod journal;
mod net;
mod options;
mod output;
mod outside;
pub(crate) mod panics;
mod player;
mod reactor;
mod reader;
pub(crate) mod sink;
mod sources;
mod system;
pub(crate) mod writer;

pub(crate) use encoding::{AnyEncoding, Encoding, Encodings};
pub(crate) use failure::Failure;
pub(crate) use format::Op;
pub(crate) use journal::Journal;
pub(crate) use options::{LEAST_BUFFER, Mode};
pub use options::{RecordOptions, ReplayOptions};
pub(crate) use output::action;
pub(crate) use outside::{Inlet, Outside};
pub(crate) use player::{LATEST, MOST_KEPT};
pub(crate) use reader::Reader;
pub(crate) use sources::Source;

pub(crate) const IS_BUILT: bool = true;

pub(crate) type SharedJournal = std::rc::Rc<Journal>;
