//! What every program does around its work: the log, and the exit code.

use crate::stderr;
use std::process::ExitCode;

/// Runs `work` with a log on stderr. An error is printed, and gives the exit code 1.
pub fn run(work: impl FnOnce() -> maypole::Result) -> ExitCode {
    // Not as a default, which any `RUST_LOG` would replace, even one that is empty or meant for another program.
    let mut logger = env_logger::Builder::new();
    logger.filter_level(log::LevelFilter::Warn).parse_default_env();
    logger.format_target(false).target(env_logger::Target::Pipe(Box::new(stderr::Lossy))).init();

    let result = work();
    stderr::finish(result.as_ref().err().map(|error| format!("error: {error}\n")));
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
