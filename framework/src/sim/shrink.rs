//! Finding the few faults that a failure needs.

use super::search::{self, Failed, Test};
use crate::driver::sim::Strike;
use std::time::{Duration, Instant};

/// Without a fault, all that follows it goes differently. So each script gets several tries, with other latencies.
const VARIATIONS: u64 = 12;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Later words often show values, which differ.
const SIGNATURE_LETTERS: usize = 24;

pub(super) struct Shrunk {
    pub variation: u64,
    pub script: Vec<Strike>,
    pub failed: Failed,
}

/// What two runs with the same bug have in common: the place of a panic, and the first words of the problem and of its
/// cause, less numbers and hosts.
fn signature(Failed { problem, place, .. }: &Failed) -> (String, Vec<String>) {
    let problem = problem.lines().next().unwrap_or_default();
    let parts = problem.split(": ").skip(usize::from(problem.starts_with("host ")));
    let first_words = |part: &str| part.chars().filter(|c| c.is_alphabetic()).take(SIGNATURE_LETTERS).collect();
    (place.clone(), parts.take(2).map(first_words).collect())
}

impl Shrunk {
    pub fn run(seed: u64, variation: u64, script: &[Strike], test: Test<'_>) -> Option<Failed> {
        search::run(seed, |sim| sim.world.borrow_mut().set_script(variation, script.to_vec()), test)
    }

    /// `None` if the failure does not repeat as a script.
    pub fn find(seed: u64, original: &Failed, test: Test<'_>, progress: &dyn Fn(usize)) -> Option<Self> {
        let start = Instant::now();
        let wanted = signature(original);
        let attempt = |variation, mut script: Vec<Strike>| {
            let failed = Self::run(seed, variation, &script, test).filter(|failed| signature(failed) == wanted)?;
            script.retain(|strike| strike.at <= failed.elapsed);
            Some(Self { variation, script, failed })
        };
        let (_, mut best) = search::first(0, |_| attempt(0, original.struck.clone()))?;
        // First with the latencies as they are, which is quick.
        for variations in [1, VARIATIONS] {
            let mut size = best.script.len();
            // The parts before the one that went last have just been tried.
            let mut first_part = 0;
            while size > 0 {
                progress(best.script.len());
                let parts = best.script.len().div_ceil(size) as u64;
                let part_of = |number| (first_part + number) % parts;
                let shorter = search::first(parts * variations - 1, |number| {
                    let mut script = best.script.clone();
                    let from = part_of(number) as usize * size;
                    script.drain(from..script.len().min(from + size));
                    let variation = if number < parts { best.variation } else { number / parts };
                    (start.elapsed() < TIME_LIMIT).then(|| attempt(variation, script))?
                });
                first_part = shorter.as_ref().map_or(0, |(number, _)| part_of(*number));
                match shorter {
                    Some((_, shorter)) => best = shorter,
                    None => size /= 2,
                }
                size = size.min(best.script.len());
            }
        }
        Some(best)
    }
}
