//! What `explore` says of a seed that fails.

use super::Timeline;
use super::explore::{SEED_VARIABLE, TIMELINE_VARIABLE};
use super::search::Failed;
use super::shrink::Shrunk;
use std::fmt;

/// These and a few lines more are under 100.
const LAST_LINES: usize = 30;
const TIMELINE_LINES: usize = 60;
const SCRIPT_LINES: usize = 16;
const PROBLEM_LINES: usize = 10;

/// A seed with which a test failed.
///
/// It prints in under 100 lines: the events around the faults that the failure needs and before its end, the problem,
/// and those faults as a [script](super::Sim::script). For a seed that is explored alone, it prints all of the
/// [`Timeline`].
pub struct Failure(pub(super) Box<Details>);

pub(super) struct Details {
    pub seed: u64,
    pub failed: Failed,
    pub shrunk: Option<Shrunk>,
    pub repeats: bool,
    /// The test harness names each thread after its test.
    pub test_name: Option<String>,
    /// What became of the file for the timeline.
    pub file: Option<String>,
    pub is_alone: bool,
}

impl Failure {
    /// The seed, for [`Sim::new`](super::Sim::new).
    pub fn seed(&self) -> u64 {
        self.0.seed
    }

    /// What happened with all of the seed's faults, up to the failure.
    pub fn timeline(&self) -> &Timeline {
        &self.0.failed.timeline
    }
}

fn write_script(f: &mut fmt::Formatter<'_>, seed: u64, shrunk: &Shrunk, all: usize) -> fmt::Result {
    let Shrunk { variation, script, .. } = shrunk;
    writeln!(f, "It needs {} of its {all} faults. Begin the test with this to repeat it:", script.len())?;
    writeln!(f, "    let mut sim = Sim::new({seed});\n    sim.script({variation}, &[")?;
    for strikes in script.chunks(script.len().div_ceil(SCRIPT_LINES).max(1)) {
        writeln!(f, "       {}", strikes.iter().map(|strike| format!(" {strike},")).collect::<String>())?;
    }
    writeln!(f, "    ]);")
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { seed, failed, shrunk, repeats, test_name, file, is_alone } = &*self.0;
        let Failed { problem, timeline, .. } = shrunk.as_ref().map_or(failed, |shrunk| &shrunk.failed);
        if *is_alone {
            writeln!(f, "a simulation failed\n{timeline}seed {seed} failed: {problem}")?;
        } else {
            let problem = problem.lines().take(PROBLEM_LINES).collect::<Vec<_>>().join("\n");
            writeln!(
                f,
                "a simulation failed\n{}seed {seed} failed: {problem}",
                timeline.summary(LAST_LINES, TIMELINE_LINES)
            )?;
        }
        if let Some(shrunk) = shrunk {
            write_script(f, *seed, shrunk, failed.struck.len())?;
        }
        if !repeats {
            writeln!(
                f,
                "It went differently the second time: look for a real clock, hash order, or state kept between runs."
            )?;
        }
        match file {
            Some(file) => writeln!(f, "{file}")?,
            None => writeln!(f, "For its whole timeline, set {TIMELINE_VARIABLE} to a file.")?,
        }
        match test_name {
            Some(name) => write!(f, "To run it again: {SEED_VARIABLE}={seed} cargo test {name}"),
            None => write!(f, "To run it again, set {SEED_VARIABLE}={seed}"),
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
