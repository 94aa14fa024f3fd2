//! The flags for recording a run and for replaying one.

use crate::values;
use maypole::{Builder, RecordOptions, ReplayOptions};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const MIB: usize = 1024 * 1024;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Flags {
    /// Record the run to this new file, which then holds all that clients have sent
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,

    /// End the recording at this size, such as 200MiB or none [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::memory_limit, allow_hyphen_values = true, requires = "record")]
    record_limit: Option<values::MemoryLimit>,

    /// Run a recording again, offline, and print its timeline. Give the other flags as they were
    #[arg(long, value_name = "FILE", conflicts_with = "record")]
    replay: Option<PathBuf>,

    /// End the replay after this event of its timeline
    #[arg(long, value_name = "N", allow_negative_numbers = true, requires = "replay")]
    stop_at: Option<u64>,

    /// Than it had when recordings had format 1.
    #[arg(skip)]
    pub has_other_output: bool,
}

/// The replay itself reports a file that cannot be read.
fn has_format_1(path: &Path) -> bool {
    let mut start = [0; 22];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start.ends_with(&1_u32.to_le_bytes())
}

impl Flags {
    pub fn is_replay(&self) -> bool {
        self.replay.is_some()
    }

    pub fn apply(&self, builder: Builder, memory_limit: Option<usize>) -> Builder {
        if let Some(path) = &self.record {
            let buffer = (memory_limit.unwrap_or(usize::MAX) / 8).clamp(8 * MIB, 128 * MIB);
            let mut options = RecordOptions::new().buffer_limit(buffer);
            if let Some(limit) = &self.record_limit {
                options = options.size_limit(limit.0.map_or(u64::MAX, |bytes| bytes as u64));
            }
            builder.record_with(path, &options)
        } else if let Some(path) = &self.replay {
            let is_comparable = !(self.has_other_output && has_format_1(path));
            if !is_comparable {
                log::warn!("output is not checked, since the release that made this recording had another page");
            }
            let options = ReplayOptions::new().stop_at(self.stop_at.unwrap_or(u64::MAX)).check_output(is_comparable);
            builder.replay_with(path, &options.timeline(io::BufWriter::new(io::stdout())))
        } else {
            builder
        }
    }
}
