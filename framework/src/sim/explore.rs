//! Trying a test with many seeds.

use super::Sim;
use super::failure::{Details, Failure};
use super::search::{self, Test};
use super::shrink::Shrunk;
use crate::base::error::Result;
use crate::base::lock::lock;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

pub(super) const SEED_VARIABLE: &str = "MAYPOLE_SEED";
pub(super) const TIMELINE_VARIABLE: &str = "MAYPOLE_TIMELINE";
/// A quick test shows none.
const FIRST_PROGRESS: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Runs `test` on a new [`Sim`] for each seed, until it returns an error, panics, or leaves a host's failure unreported.
///
/// It uses all cores, and finds the lowest seed that fails. A terminal shows its progress. That seed is then run many
/// times more, for up to 30 s, to find the few faults that the failure needs. Panics on those threads are not printed.
///
/// The environment variable `MAYPOLE_SEED` replaces `seeds` with one seed, such as `17`, or a range, such as `0..100000`.
/// `MAYPOLE_TIMELINE` names a file for the whole timeline of a failure: as a [trace](Sim::write_trace) if it ends in
/// `.json`, and otherwise as text.
///
/// ```
/// use maypole::sim::{self, Failure, Faults};
/// # use std::time::Duration;
///
/// # fn main() -> Result<(), Failure> {
/// sim::explore(0..100, |sim| {
///     sim.set_faults(Faults::harsh());
///     // Add hosts, run, and assert.
///     Ok(sim.run_for(Duration::from_secs(60))?)
/// })
/// # }
/// ```
///
/// # Panics
/// If there is no seed to try, or `MAYPOLE_SEED` has neither form.
#[track_caller]
pub fn explore(seeds: Range<u64>, test: impl Fn(&mut Sim) -> Result + Sync) -> Result<(), Failure> {
    let chosen = env::var_os(SEED_VARIABLE).map(|text| text.to_string_lossy().trim().to_owned());
    let seeds = match chosen.filter(|text| !text.is_empty()) {
        None => inclusive(seeds).expect("the range of seeds is empty"),
        Some(text) => parse_seeds(&text).unwrap_or_else(|| {
            panic!("{SEED_VARIABLE} must be a seed such as 17 or a range such as 0..1000, not {text:?}")
        }),
    };
    explore_seeds(seeds, &test)
}

fn explore_seeds(seeds: RangeInclusive<u64>, test: Test<'_>) -> Result<(), Failure> {
    let progress = Progress::new();
    let last = seeds.end() - seeds.start();
    let found = search::first(last, |number| {
        progress.show(format_args!("seed {} of {seeds:?}", seeds.start() + number));
        search::run(seeds.start() + number, |_| {}, test)
    });
    let Some((number, failed)) = found else { return Ok(()) };
    let seed = seeds.start() + number;
    let again = search::first(0, |_| search::run(seed, |_| {}, test));
    let repeats = again.is_some_and(|(_, again)| again.timeline.fingerprint() == failed.timeline.fingerprint());
    let show = |faults| progress.show(format_args!("seed {seed} fails; shrinking its {faults} faults"));
    let shrunk = (repeats && !failed.struck.is_empty()).then(|| Shrunk::find(seed, &failed, test, &show)).flatten();
    let path = env::var_os(TIMELINE_VARIABLE).filter(|path| !path.is_empty());
    let file = path.map(|path| write_timeline(path.as_ref(), seed, shrunk.as_ref(), test));
    let test_name = thread::current().name().filter(|&name| name != "main").map(str::to_owned);
    Err(Failure(Box::new(Details { seed, failed, shrunk, repeats, test_name, file, is_alone: last == 0 })))
}

/// Returns what to say about it.
fn write_timeline(path: &Path, seed: u64, shrunk: Option<&Shrunk>, test: Test<'_>) -> String {
    let write = |_| {
        let file = match File::create(path) {
            Ok(file) => file,
            Err(error) => return Some(error),
        };
        let prepare = |sim: &mut Sim| {
            if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
                sim.write_trace(file);
            } else {
                sim.write_timeline(file);
            }
            if let Some(Shrunk { variation, script, .. }) = shrunk {
                sim.world.borrow_mut().set_script(*variation, script.clone());
            }
        };
        search::run(seed, prepare, test);
        None
    };
    match search::first(0, write) {
        None => format!("Its whole timeline is in {path:?}."),
        Some((_, error)) => format!("Its timeline cannot be written to {path:?}: {error}"),
    }
}

/// One line of a terminal, which is wiped at the end.
struct Progress {
    /// When the line is next written, and whether it has been.
    state: Option<Mutex<(Instant, bool)>>,
}

impl Progress {
    fn new() -> Self {
        Self { state: io::stderr().is_terminal().then(|| Mutex::new((Instant::now() + FIRST_PROGRESS, false))) }
    }

    fn show(&self, text: fmt::Arguments<'_>) {
        if let Some(mut state) = self.state.as_ref().map(lock).filter(|state| state.0 <= Instant::now()) {
            *state = (Instant::now() + PROGRESS_INTERVAL, true);
            // Past the test harness, which would keep it until the test has ended.
            let _ = write!(io::stderr(), "\r\x1b[K{text}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.state.as_ref().is_some_and(|state| lock(state).1) {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

fn inclusive(seeds: Range<u64>) -> Option<RangeInclusive<u64>> {
    (!seeds.is_empty()).then(|| seeds.start..=seeds.end - 1)
}

fn parse_seeds(text: &str) -> Option<RangeInclusive<u64>> {
    let number = |text: &str| text.trim().replace('_', "").parse::<u64>().ok();
    match text.split_once("..") {
        None => number(text).map(|seed| seed..=seed),
        Some((start, end)) => inclusive(number(start)?..number(end)?),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_seeds;

    #[test]
    fn a_seed_or_a_range_is_read_as_people_type_it() {
        assert_eq!(parse_seeds("17"), Some(17..=17));
        assert_eq!(parse_seeds("5 .. 100_000"), Some(5..=99_999));
        assert_eq!(["x", "-1", "5..5", "..9", "1..2..3"].map(parse_seeds), [const { None }; 5]);
    }
}
