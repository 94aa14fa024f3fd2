//! The flags for recording a run and for replaying one.

use crate::values;
use clap::ArgGroup;
use maypole::recording::Recording;
use maypole::{Builder, RecordOptions, ReplayOptions};
use std::io;
use std::path::PathBuf;

const MIB: usize = 1024 * 1024;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(group(ArgGroup::new("recording").args(["record", "flight_recorder", "replay"])))]
pub struct Flags {
    /// Record the run to this new file, which then holds all that clients have sent
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Keep the newest part of the run in this folder, which then holds what clients have sent
    #[arg(long, value_name = "DIR")]
    flight_recorder: Option<PathBuf>,
    /// The most that the file or the folder may hold, such as 200MiB or none [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::memory_limit, allow_hyphen_values = true)]
    #[arg(requires = "recording")]
    record_limit: Option<values::MemoryLimit>,
    /// Run a recording or a folder's newest run again, offline, and print its timeline. Give the other flags as they were
    #[arg(long, value_name = "PATH")]
    replay: Option<PathBuf>,
    /// Replay the Nth run before the newest
    #[arg(long, value_name = "N", allow_negative_numbers = true, requires = "replay")]
    #[arg(conflicts_with_all = ["record", "flight_recorder"])]
    run: Option<usize>,
    /// End the replay after this event of its timeline
    #[arg(long, value_name = "N", allow_negative_numbers = true, requires = "replay")]
    #[arg(conflicts_with_all = ["record", "flight_recorder"])]
    stop_at: Option<u64>,
    /// Than it had when recordings had format 1.
    #[arg(skip)]
    pub has_other_output: bool,
}

impl Flags {
    pub fn is_replay(&self) -> bool {
        self.replay.is_some()
    }

    /// Whether the set-up is run again in a replay, perhaps on another machine. A flight recorder has checkpoints instead.
    pub fn must_repeat_anywhere(&self) -> bool {
        self.record.is_some() || self.is_replay()
    }

    /// For a server that could not start. Its file would be in the way of the next try.
    pub fn discard(&self) {
        if let Some(path) = &self.record {
            let _ = std::fs::remove_file(path);
        }
    }

    pub fn apply(&self, builder: Builder, memory_limit: Option<usize>) -> Builder {
        let buffer = (memory_limit.unwrap_or(usize::MAX) / 8).clamp(8 * MIB, 128 * MIB);
        let mut options = RecordOptions::new().buffer_limit(buffer);
        if let Some(limit) = &self.record_limit {
            options = options.size_limit(limit.0.map_or(u64::MAX, |bytes| bytes as u64));
        }
        if let Some(path) = &self.record {
            builder.record_with(path, &options)
        } else if let Some(folder) = &self.flight_recorder {
            builder.flight_recorder_with(folder, &options)
        } else if let Some(path) = &self.replay {
            // The replay itself reports a file that cannot be read.
            let has_format_1 =
                || path.is_file() && Recording::open(path).is_ok_and(|recording| recording.format() == 1);
            let is_comparable = !(self.has_other_output && has_format_1());
            if !is_comparable {
                log::warn!("output is not checked, since the release that made this recording had other texts");
            }
            let options = ReplayOptions::new().run(self.run.unwrap_or(0)).stop_at(self.stop_at.unwrap_or(u64::MAX));
            builder.replay_with(path, &options.check_output(is_comparable).timeline(io::BufWriter::new(io::stdout())))
        } else {
            builder
        }
    }
}
