//! The messages that a recorded handler sends, and its side effects. Neither has a context, so these go by the thread.
//!
//! A replay delivers no message, since the receivers have recorded them, and runs no side effect. It only fails those
//! that failed.

use super::calls::{Call, Method};
use crate::base::error::Error;
use crate::driver::replay::format::push_value;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sends {
    Unwatched,
    Recorded,
    Replayed,
}

/// Each kind is numbered within its callback.
#[derive(Default)]
pub(crate) struct Failures {
    /// True if the mailbox was full, and false if its handler was gone.
    sends: BTreeMap<u64, bool>,
    /// The encoded errors.
    effects: BTreeMap<u64, Vec<u8>>,
}

impl Failures {
    pub fn notes(&self) -> impl Iterator<Item = Call<'_>> {
        let send = |(&number, &was_full): (_, &bool)| (Method::refused, [number, was_full.into()], &[][..]);
        let effects = self.effects.iter().map(|(&number, error)| (Method::failed_effect, [number, 0], &error[..]));
        self.sends.iter().map(send).chain(effects).map(|(method, arguments, bytes)| Call { method, arguments, bytes })
    }

    /// Ignores a call that is none of the `notes`.
    pub fn add(&mut self, Call { method, arguments: [number, was_full], bytes }: Call<'_>) {
        match method {
            Method::refused => _ = self.sends.insert(number, was_full > 0),
            Method::failed_effect => _ = self.effects.insert(number, bytes.into()),
            _ => {}
        }
    }
}

thread_local! {
    static SENDS: Cell<Sends> = const { Cell::new(Sends::Unwatched) };
    static SEND_COUNT: Cell<u64> = const { Cell::new(0) };
    static EFFECT_COUNT: Cell<u64> = const { Cell::new(0) };
    static FAILURES: RefCell<Failures> =
        const { RefCell::new(Failures { sends: BTreeMap::new(), effects: BTreeMap::new() }) };
}

#[inline]
pub(crate) fn current() -> Sends {
    SENDS.get()
}

#[inline]
pub(crate) fn begin_recording() {
    SENDS.set(Sends::Recorded);
}

pub(crate) fn begin_replay(failures: Failures) {
    SENDS.set(Sends::Replayed);
    FAILURES.set(failures);
}

/// Ends a callback.
#[inline]
pub(crate) fn end() -> Option<Failures> {
    let was_replayed = SENDS.replace(Sends::Unwatched) == Sends::Replayed;
    (SEND_COUNT.take() + EFFECT_COUNT.take() > 0 || was_replayed).then(take_failures)
}

/// Those of the present callback so far.
pub(super) fn take_failures() -> Failures {
    FAILURES.take()
}

pub(crate) fn record(refusal: Option<bool>) {
    let number = SEND_COUNT.replace(SEND_COUNT.get() + 1);
    if let Some(was_full) = refusal {
        FAILURES.with_borrow_mut(|failures| failures.sends.insert(number, was_full));
    }
}

pub(crate) fn replay() -> Option<bool> {
    let number = SEND_COUNT.replace(SEND_COUNT.get() + 1);
    FAILURES.with_borrow(|failures| failures.sends.get(&number).copied())
}

/// For a side effect in a callback that is `Recorded`.
pub(crate) fn record_effect(effect: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    let number = EFFECT_COUNT.replace(EFFECT_COUNT.get() + 1);
    // A replay does not come to what it sends.
    SENDS.set(Sends::Unwatched);
    let result = effect();
    SENDS.set(Sends::Recorded);
    if let Err(error) = &result {
        FAILURES.with_borrow_mut(|failures| push_value(failures.effects.entry(number).or_default(), error));
    }
    result
}

/// For one in a callback that is `Replayed`.
pub(crate) fn replay_effect() -> Result<(), Error> {
    let number = EFFECT_COUNT.replace(EFFECT_COUNT.get() + 1);
    FAILURES.with_borrow(|failures| postcard::from_bytes(failures.effects.get(&number)?).ok()).map_or(Ok(()), Err)
}
