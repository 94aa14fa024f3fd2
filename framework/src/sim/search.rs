//! Running many simulations at once, to find the first that fails.

use super::node::Node;
use super::{Sim, Timeline};
use crate::base::error::{Error, Result, catch};
use crate::base::lock::lock;
use crate::driver::sim::Strike;
use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Once};
use std::{panic, thread};

/// That of a main thread.
const STACK: usize = 8 * 1024 * 1024;

pub(super) type Test<'a> = &'a (dyn Fn(&mut Sim) -> Result + Sync);

/// How a run has failed.
pub(super) struct Failed {
    pub problem: String,
    /// Of its panic, or empty.
    pub place: String,
    pub timeline: Timeline,
    /// Its seeded faults.
    pub struck: Vec<Strike>,
    pub elapsed: std::time::Duration,
}

thread_local! {
    /// On a thread whose panics are not printed: where the latest was.
    static QUIET: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// A search meets the same panic hundreds of times, and its result has the text.
fn keep_panics_quiet() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let place = info.location().map(|place| format!(" (at {place})")).unwrap_or_default();
            let is_quiet = QUIET.try_with(|quiet| quiet.borrow_mut().as_mut().map(|latest| *latest = place).is_some());
            if is_quiet != Ok(true) {
                earlier(info);
            }
        }));
    });
    QUIET.set(Some(String::new()));
}

fn check_at_end(sim: &mut Sim) -> Result {
    sim.nodes.iter_mut().for_each(Node::note_last_failure);
    sim.check()?;
    match sim.world.borrow().unknown_target() {
        Some(name) => Err(format!("the faults are to strike {name:?}, and no host has that name").into()),
        None => Ok(()),
    }
}

pub(super) fn run(seed: u64, prepare: impl FnOnce(&mut Sim), test: Test<'_>) -> Option<Failed> {
    let mut sim = Sim::new(seed);
    prepare(&mut sim);
    let mut problem = match catch(|| test(&mut sim).and_then(|()| check_at_end(&mut sim))) {
        Ok(result) => result.err()?.to_string(),
        Err(panic) => Error::panic("the test", panic).to_string(),
    };
    let place = QUIET.with_borrow(Clone::clone).filter(|_| problem.contains(" panicked")).unwrap_or_default();
    problem += &place;
    let struck = sim.world.borrow().struck().into();
    Some(Failed { problem, place, timeline: sim.timeline(), struck, elapsed: sim.elapsed() })
}

/// Tries the numbers from 0 to `last` on all cores. Returns the lowest that gives something, as one core would.
pub(super) fn first<T: Send>(last: u64, attempt: impl Fn(u64) -> Option<T> + Sync) -> Option<(u64, T)> {
    let next = AtomicU64::new(0);
    let found = Mutex::new(None::<(u64, T)>);
    let is_needed = |number| number <= last && lock(&found).as_ref().is_none_or(|(lowest, _)| number < *lowest);
    let work = || {
        keep_panics_quiet();
        while let Some(number) = Some(next.fetch_add(1, Relaxed)).filter(|&number| is_needed(number)) {
            if let Some(result) = attempt(number) {
                let mut found = lock(&found);
                found.take_if(|(lowest, _)| *lowest > number);
                found.get_or_insert((number, result));
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from) as u64;
    thread::scope(|scope| {
        for _ in 0..cores.min(last.saturating_add(1)) {
            thread::Builder::new()
                .stack_size(STACK)
                .spawn_scoped(scope, work)
                .expect("cannot start a thread to explore on");
        }
    });
    lock(&found).take()
}
