//! Gives each loop of a replay its recorded callbacks, one loop at a time and in the order of their times.

use crate::base::error::{Error, ErrorKind};
use crate::base::lock::lock;
use crate::base::text::escape_controls;
use crate::driver::replay::ReplayOptions;
use crate::recording::calls;
use crate::recording::handler_events::{end_of, event_of, output_of};
use crate::recording::loop_reader::{Happening, Step, Visit};
use crate::recording::steps::Steps;
use crate::recording::values::{Callback, Outcome};
use crate::recording::{Ending, Event};
use std::collections::BTreeMap;
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

const NOT_SPAWNED: &str = "nothing has spawned it; `Builder::replay_handler` can make one";

/// A loop's handlers.
pub(crate) trait Stage {
    /// Whether there is a handler for it, in the state that the callback found.
    fn prepare(&mut self, visit: &Visit, event: &Event) -> Result<bool, Error>;

    /// Makes the callback. Returns the handler's failure, if it has failed as it did in the recording.
    fn play(&mut self, visit: &mut Visit, event: &Event) -> Result<Option<Error>, Error>;

    /// Follows both, or the first alone.
    fn finish(&mut self, visit: &Visit);
}

struct Progress {
    steps: Steps,
    callbacks: u64,
    has_played: bool,
    has_left_out: bool,
    /// By loop and handler, for those that are replayed and failed in the recording: whether that was a panic, and
    /// their failure in the replay.
    failures: BTreeMap<(usize, u64), (bool, Option<Error>)>,
    /// The first failure that ended the recorded run.
    failure: Option<Error>,
    /// The first handler that was to be replayed, and could not save or was never spawned.
    skipped: Option<String>,
    /// By loop: a panic outside any callback, after which nothing has come.
    last_panics: BTreeMap<usize, String>,
    /// Once it has ended. The first loop takes the error.
    outcome: Option<Result<(), Error>>,
}

pub(crate) struct Conductor {
    path: PathBuf,
    pub options: ReplayOptions,
    pub start_date: Duration,
    progress: Mutex<Progress>,
    /// One for each loop.
    turns: Vec<Condvar>,
}

impl Conductor {
    pub fn new(path: &Path, steps: Steps, options: &ReplayOptions, loops: usize) -> Self {
        let start_date = steps.start_date();
        let progress = Progress {
            steps,
            callbacks: 0,
            has_played: false,
            has_left_out: false,
            failures: BTreeMap::new(),
            failure: None,
            skipped: None,
            last_panics: BTreeMap::new(),
            outcome: None,
        };
        let turns = (0..loops).map(|_| Condvar::new()).collect();
        Self { path: path.into(), options: options.clone(), start_date, progress: Mutex::new(progress), turns }
    }

    /// Returns at the end of the replay. Only the first loop gets its error.
    pub fn run(&self, loop_index: usize, stage: &mut dyn Stage) -> Result<(), Error> {
        let mut progress = lock(&self.progress);
        while progress.outcome.is_none() {
            let is_stopped = progress.callbacks >= self.options.last_event;
            let is_before_gap = progress.has_left_out && !progress.has_played;
            let outcome = match progress.steps.peek() {
                _ if is_stopped && is_before_gap => {
                    Some(Err(self.explain(Error::new(ErrorKind::Truncated, "that event comes before a gap"))))
                }
                _ if is_stopped => Some(self.verdict(&mut progress)),
                Err(error) => Some(Err(self.explain(error))),
                Ok(None) => Some(self.conclude(&mut progress)),
                Ok(Some(step)) if step.loop_index >= self.turns.len() => {
                    Some(Err(self.explain(Error::new(ErrorKind::Protocol, "it has a loop too many"))))
                }
                Ok(Some(step)) if step.loop_index == loop_index => {
                    self.take_step(&mut progress, stage).err().map(|error| Err(self.explain(error)))
                }
                Ok(Some(step)) => {
                    self.turns[step.loop_index].notify_one();
                    progress = self.turns[loop_index].wait(progress).unwrap_or_else(PoisonError::into_inner);
                    continue;
                }
            };
            progress.outcome = outcome;
        }
        self.wake_all();
        if loop_index > 0 {
            return Ok(());
        }
        let flushed = self.options.flush_timeline().map_err(|error| self.explain(error));
        progress.outcome.replace(Ok(())).unwrap_or(Ok(())).and(flushed)
    }

    /// A loop is gone, so the others must not wait for it.
    pub fn abandon(&self) {
        let error = || Err(self.explain(Error::new(ErrorKind::Gone, "one of its loops has ended")));
        lock(&self.progress).outcome.get_or_insert_with(error);
        self.wake_all();
    }

    fn wake_all(&self) {
        for turn in &self.turns {
            turn.notify_one();
        }
    }

    fn explain(&self, error: Error) -> Error {
        Error::custom(format_args!("cannot replay {:?}", self.path), error.into())
    }

    fn verdict(&self, progress: &mut Progress) -> Result<(), Error> {
        let skipped = || Some(self.explain(Error::new(ErrorKind::Truncated, progress.skipped.as_ref()?)));
        progress.failure.take().or_else(skipped).map_or(Ok(()), Err)
    }

    fn conclude(&self, progress: &mut Progress) -> Result<(), Error> {
        if progress.steps.ending() == Ending::Cut {
            log::warn!("{}", Ending::Cut);
            self.options.print(format_args!("{:24}THE RECORDING BREAKS OFF HERE", ""))?;
            if let Some((_, text)) = progress.last_panics.pop_first() {
                self.note_not_replayed(progress, &Error::new(ErrorKind::Panic, text));
            }
        }
        self.verdict(progress)?;
        if let stopped @ Ending::Stopped(_) = progress.steps.ending() {
            return Err(self.explain(Error::new(ErrorKind::Truncated, stopped)));
        }
        if !progress.has_played {
            let problem = "it has no callback of a handler that saves checkpoints, so nothing was replayed";
            return Err(self.explain(Error::unsupported(problem)));
        }
        Ok(())
    }

    fn take_step(&self, progress: &mut Progress, stage: &mut dyn Stage) -> Result<(), Error> {
        let Some(step) = progress.steps.next()? else { return Ok(()) };
        let event = event_of(&step, &mut progress.callbacks, self.turns.len());
        let Step { loop_index, happening, is_before_gap, .. } = step;
        if is_before_gap {
            if !mem::replace(&mut progress.has_left_out, true) {
                log::warn!("the recording has a gap, and the replay leaves out what comes before it");
            }
            return Ok(());
        }
        progress.last_panics.remove(&loop_index);
        match happening {
            Happening::Visit(mut visit) => return self.take_visit(progress, stage, &mut visit, &event),
            Happening::Begins(_) => {}
            Happening::Panic(text) => _ = progress.last_panics.insert(loop_index, text),
            Happening::Stopped(reason) => {
                self.options.print(&event)?;
                return Err(Error::new(ErrorKind::Truncated, Ending::Stopped(reason)));
            }
            Happening::Failure(handler, recorded) => match progress.failures.remove(&(loop_index, handler)) {
                Some((_, Some(failure))) => _ = progress.failure.get_or_insert(failure),
                // The handler has been fixed.
                Some((_, None)) => return Ok(()),
                None => self.note_not_replayed(progress, &recorded),
            },
        }
        self.options.print(&event)
    }

    fn note_not_replayed(&self, progress: &mut Progress, failure: &Error) {
        let mut problem = escape_controls(format!("its run failed in code that is not replayed: {failure}"));
        if let Some(skipped) = &progress.skipped {
            problem += &format!("; {skipped}");
        }
        progress.failure.get_or_insert(self.explain(Error::new(failure.kind(), problem)));
    }

    fn take_visit(
        &self,
        progress: &mut Progress,
        stage: &mut dyn Stage,
        visit: &mut Visit,
        event: &Event,
    ) -> Result<(), Error> {
        let has_aborted = visit.end.is_none() && visit.panic.is_some();
        let is_played = stage.prepare(visit, event)?;
        let is_missing = visit.description.has_saved && !is_played;
        if let Some(reason) = visit.save_failure.as_deref().or(is_missing.then_some(NOT_SPAWNED)) {
            progress.skipped.get_or_insert_with(|| {
                let Event { handler, number, .. } = event;
                let problem = escape_controls(format!("{handler} was not replayed from event {number}: {reason}"));
                // A failure of the run's may be the result instead.
                log::warn!("{problem}");
                problem
            });
        }
        if is_played {
            progress.has_played = true;
            self.options.print(event)?;
            let failure = stage.play(visit, event)?;
            // A callback that a kill has cut off lacks its answers, and may fail on those that are made up.
            let ends_run = has_aborted || visit.end.is_some() && !self.options.checks_output;
            if let Some(failure) = failure.clone().filter(|_| ends_run) {
                progress.failure.get_or_insert(failure);
            }
            // A callback after a panic shows that the panic was isolated, or that the handler was restarted.
            let handler = (event.loop_index, visit.handler);
            let is_restart = matches!(visit.callback, Callback::Restart);
            if progress.failures.get(&handler).is_some_and(|&(was_panic, _)| was_panic || is_restart) {
                progress.failures.remove(&handler);
            }
            // Only a top-level handler's failure is asked for.
            if visit.description.ordinal.is_some() && visit.has_failed_handler() {
                let was_panic = matches!(visit.end, Some((_, Outcome::Panicked(_))));
                progress.failures.insert(handler, (was_panic, failure));
            }
        } else {
            self.options.print(format_args!("{event}, not replayed"))?;
            for call in calls::all(&visit.calls).filter(|call| call.method.is_output()) {
                self.options.print(output_of(event, call))?;
            }
            if let Some(end) = end_of(event, visit) {
                self.options.print(&end)?;
                if has_aborted {
                    self.note_not_replayed(progress, &Error::new(ErrorKind::Panic, end.text));
                }
            }
        }
        stage.finish(visit);
        Ok(())
    }
}
