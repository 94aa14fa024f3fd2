//! In place of turns: makes the recorded callbacks of handlers that are restored from their checkpoints.

use super::Turn;
use crate::base::error::{Error, ErrorKind, Panic, Result, catch, drop_guarded};
use crate::base::table::Key;
use crate::base::text::escape_controls;
use crate::recording::Event;
use crate::recording::loop_reader::Visit;
use crate::recording::values::{Callback, Description, Outcome};
use crate::runtime::context::Scope;
use crate::runtime::dyn_handler::DynHandler;
use crate::runtime::recorded::conductor::{Conductor, Stage};
use crate::runtime::recorded::{Claim, Replayed, Settings, call_of};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem;

struct Instance {
    key: Key,
    /// It is in the state that the recorded handler was in.
    is_in_step: bool,
}

struct Handlers<'a, 'b> {
    turn: &'a mut Turn<'b>,
    conductor: &'a Conductor,
    settings: &'a Settings,
    unclaimed: BTreeMap<Claim, Key>,
    /// By the recorded handlers' numbers.
    instances: BTreeMap<u64, Instance>,
}

impl Turn<'_> {
    pub fn replay(&mut self, conductor: &Conductor, settings: &Settings) -> Result<(), Error> {
        let mut handlers =
            Handlers { turn: self, conductor, settings, unclaimed: BTreeMap::new(), instances: BTreeMap::new() };
        handlers.take_new();
        conductor.run(handlers.turn.state.index, &mut handlers)
    }
}

fn failure_at(kind: ErrorKind, verb: &str, event: &Event, problem: impl Display) -> Error {
    let Event { number, handler, name, .. } = event;
    Error::new(kind, escape_controls(format!("it {verb} at event {number}, in {handler}::{name}: {problem}")))
}

impl Handlers<'_, '_> {
    fn take_new(&mut self) {
        while let Some((key, handler)) = self.turn.state.pending_start.pop_front() {
            self.turn.runner.insert(key.index(), handler);
        }
        self.unclaimed.extend(self.turn.state.tape.take_claims());
    }

    fn remove(&mut self, key: Key) {
        drop_guarded(self.turn.runner.handlers[key.index() as usize].take());
        self.turn.state.actors.remove(key);
    }

    fn claim(&mut self, handler: u64, description: &Description) -> Option<Key> {
        let from_set_up = description.ordinal.map(|ordinal| Claim::SetUp(description.name.clone(), ordinal));
        let spawned = self.unclaimed.remove(&from_set_up.unwrap_or(Claim::Child(handler)));
        if spawned.is_some() || !description.has_saved {
            return spawned;
        }
        let made = self.settings.factories.get(&*description.name).map(|make| make(self.turn.state));
        self.take_new();
        self.unclaimed.retain(|_, key| Some(*key) != made);
        made
    }

    /// The outer error is the replay's own.
    fn call(
        &mut self,
        key: Key,
        code: impl FnOnce(&mut dyn DynHandler, Scope<'_, ()>) -> Result,
    ) -> Result<(Result<Result, Panic>, Option<String>), Error> {
        let Turn { runner, state, host, .. } = &mut *self.turn;
        let handler = runner.handlers[key.index() as usize].as_deref_mut().expect("an instance has its handler");
        let result = catch(|| code(handler, Scope::new(state, host.as_deref_mut(), key.index())));
        let difference = self.turn.state.tape.end_replay()?;
        self.take_new();
        Ok((result, difference))
    }

    /// Whether a panic in this callback costs only its stream.
    fn is_isolated(&self, visit: &Visit, key: Key) -> bool {
        visit.callback.stream().is_some() && self.turn.state.actors.isolates_panics(key.index())
    }

    fn restore(&mut self, key: Key, saved: &[u8], event: &Event) -> Result<(), Error> {
        self.turn.state.tape.begin_replay(Vec::new(), false, false)?;
        let place = format!("{}::restore_checkpoint", event.handler);
        match self.call(key, |handler, scope| handler.saving().restore(scope, saved))?.0 {
            Ok(result) => result.map_err(|error| Error::custom(place, error)),
            Err(panic) => Err(Error::panic(place, panic)),
        }
    }
}

impl Stage for Handlers<'_, '_> {
    fn prepare(&mut self, visit: &Visit, event: &Event) -> Result<bool, Error> {
        self.turn.state.tape.before_visit(visit, event);
        if let Some(difference) = self.turn.state.tape.check_readers(&visit.calls) {
            return Err(failure_at(ErrorKind::ReplayDiffers, "differs", event, difference));
        }
        if let Some(journal) = self.turn.state.driver.journal() {
            journal.set_clock(event.time, self.conductor.start_date);
        }
        let is_new = visit.saved.is_some() || matches!(visit.callback, Callback::Start);
        if is_new
            && !self.instances.contains_key(&visit.handler)
            && let Some(key) = self.claim(visit.handler, &visit.description)
        {
            self.instances.insert(visit.handler, Instance { key, is_in_step: false });
        }
        let Some(instance) = self.instances.get_mut(&visit.handler) else { return Ok(false) };
        let was_in_step = mem::replace(&mut instance.is_in_step, visit.description.has_saved);
        let key = instance.key;
        if let Some(saved) = visit.saved.as_ref().filter(|_| !was_in_step || visit.description.was_changed) {
            self.restore(key, saved, event)?;
        }
        Ok(visit.description.has_saved)
    }

    fn play(&mut self, visit: &mut Visit, event: &Event) -> Result<Option<Error>, Error> {
        let key = self.instances[&visit.handler].key;
        let calls = mem::take(&mut visit.calls);
        let Turn { runner, state, .. } = &mut *self.turn;
        let handler = runner.handlers[key.index() as usize].as_deref_mut().expect("an instance has its handler");
        let call =
            call_of(visit, handler.saving(), state).map_err(|error| failure_at(error.kind(), "ends", event, error))?;
        let is_checked = self.conductor.options.checks_output;
        state.tape.begin_replay(calls, is_checked, visit.end.is_none())?;
        let (result, difference) = self.call(key, |handler, scope| match call {
            Replayed::Read(stream, data) => handler.read(scope, stream, data),
            Replayed::Write(stream) => handler.write(scope, stream),
            Replayed::Call(call) => handler.call(scope, call),
        })?;

        let place = format!("{}::{}", visit.description.name, event.name);
        let (outcome, failure) = match result {
            Ok(Ok(())) => (Outcome::Succeeded, None),
            Ok(Err(error)) => (Outcome::Failed(error.to_string()), Some(Error::custom(place, error))),
            Err(panic) => (Outcome::Panicked(panic.0.clone()), Some(Error::panic(place, panic))),
        };
        if let Some(failure) = &failure {
            self.conductor.options.print(event.detail("failure", format_args!("FAILED: {failure}")))?;
        }
        let has_panicked = matches!(outcome, Outcome::Panicked(_));
        let expected = match (&visit.end, &visit.panic) {
            (Some((_, recorded)), _) => (!recorded.is_like(&outcome)).then(|| recorded.to_string()),
            (None, Some(_)) => (!has_panicked).then(|| "a panic".into()),
            (None, None) => None,
        };
        let other_end = || {
            let got = failure.as_ref().map_or("success".into(), Error::to_string);
            expected.filter(|_| is_checked).map(|expected| format!("expected {expected}, got {got}"))
        };
        if let Some(difference) = difference.or_else(other_end) {
            return Err(failure_at(ErrorKind::ReplayDiffers, "differs", event, difference));
        }
        // An unchecked replay is a test, which must not pass with a panic.
        let counts =
            if has_panicked { !is_checked || !self.is_isolated(visit, key) } else { visit.callback.can_fail_handler() };
        Ok(failure.filter(|_| counts))
    }

    fn finish(&mut self, visit: &Visit) {
        self.turn.state.tape.after_visit(visit);
        let Some(&Instance { key, .. }) = self.instances.get(&visit.handler) else { return };
        let has_panicked = matches!(visit.end, Some((_, Outcome::Panicked(_))));
        let has_ended = matches!(visit.callback, Callback::Stop) || has_panicked && !self.is_isolated(visit, key);
        // After its restart, the same instance is restored.
        let is_supervised = self.turn.state.actors.table().get(key).is_some_and(|actor| actor.supervision.is_some());
        if has_ended && !is_supervised {
            self.instances.remove(&visit.handler);
            self.remove(key);
        }
    }
}
