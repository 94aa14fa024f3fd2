//! What every program does around its work: the log, and the exit code.

use std::io::{self, Write};
use std::process::ExitCode;

pub fn run(work: impl FnOnce() -> maypole::Result) -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn")).format_target(false).init();
    match work() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // `eprintln!` would panic on a closed pipe.
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
