//! Prints a recording without the program that made it.

#![forbid(unsafe_code)]

use clap::Parser;
use maypole::recording::Recording;
use maypole::{Error, ErrorKind, Result};
use maypole_apps::program;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Print a maypole recording: a line for each event, and how it ended
#[derive(Parser)]
#[command(name = "maypole-recording", version)]
struct Command {
    /// A recording, or a flight recorder's folder
    path: PathBuf,
    /// Of a folder's runs, take the Nth before the newest
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    run: usize,
    /// Write Trace Event JSON to this file instead, for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn cannot(what: impl std::fmt::Display, error: io::Error) -> Error {
    Error::new(ErrorKind::Io(error.kind()), format_args!("cannot {what}")).caused_by(error)
}

/// It holds users' data, as the recording does.
fn create_trace(path: &Path) -> io::Result<File> {
    if path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) && Recording::open(path).is_ok() {
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, "it is a recording"));
    }
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.write(true).create(true).truncate(true).open(path)?;
    // The mode above holds only for a new file.
    #[cfg(unix)]
    if file.metadata()?.is_file() {
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    }
    Ok(file)
}

fn print(recording: &mut Recording) -> Result<(), Error> {
    let failure = |error| cannot("write to stdout", error);
    let mut stdout = BufWriter::new(io::stdout().lock());
    for event in &mut *recording {
        writeln!(stdout, "{}", event?).map_err(failure)?;
    }
    writeln!(stdout, "{}", recording.ending()).and_then(|()| stdout.flush()).map_err(failure)
}

fn main() -> ExitCode {
    let Command { path, run, trace } = Command::parse();
    program::run(|| {
        // All files of a run are open at once, about eight for each loop.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let mut recording = Recording::open_run(&path, run)?;
        let Some(trace) = trace else {
            return match print(&mut recording) {
                // Its reader, such as `head`, has seen enough.
                Err(error) if error.kind() == ErrorKind::Io(io::ErrorKind::BrokenPipe) => Ok(()),
                printed => Ok(printed?),
            };
        };
        let file = create_trace(&trace).map_err(|error| cannot(format_args!("write {trace:?}"), error))?;
        recording.write_trace(file)?;
        // `eprintln!` would panic on a closed pipe.
        let _ = writeln!(io::stderr(), "{}", recording.ending());
        Ok(())
    })
}
