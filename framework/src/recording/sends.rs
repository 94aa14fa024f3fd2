//! The messages that a recorded handler sends, and its side effects. Neither has a context, so these go by the thread.
//!
//! A replay delivers no message, since the receivers have recorded them, and runs no side effect. It only fails those
//! that failed.

use super::calls::{Call, Method};
use crate::base::error::{Error, Panic};
use crate::driver::replay::format::push_value;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// How a side effect has ended, with its encoded error.
const FAILED: u64 = 0;
/// With the panic's text.
const PANICKED: u64 = 1;
/// It has caught a panic, which was already noted.
const RECOVERED: u64 = 2;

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
    effects: BTreeMap<u64, (u64, Vec<u8>)>,
}

impl Failures {
    pub fn notes(&self) -> impl Iterator<Item = Call<'_>> {
        let send = |(&number, &was_full): (_, &bool)| (Method::refused, [number, was_full.into()], &[][..]);
        let effects =
            self.effects.iter().map(|(&number, (end, bytes))| (Method::failed_effect, [number, *end], &bytes[..]));
        self.sends.iter().map(send).chain(effects).map(|(method, arguments, bytes)| Call { method, arguments, bytes })
    }

    /// Ignores a call that is none of the `notes`.
    pub fn add(&mut self, Call { method, arguments: [number, how], bytes }: Call<'_>) {
        match method {
            Method::refused => _ = self.sends.insert(number, how > 0),
            Method::failed_effect => _ = self.effects.insert(number, (how, bytes.into())),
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
    // For the panic hook, since an abort does not come back here.
    note_effect(number, PANICKED, Vec::new());
    // A replay does not come to what it sends.
    SENDS.set(Sends::Unwatched);
    let outcome = catch_unwind(AssertUnwindSafe(effect));
    SENDS.set(Sends::Recorded);
    let was_noted = FAILURES.with_borrow_mut(|failures| failures.effects.remove(&number)).is_none();
    match &outcome {
        Ok(Ok(())) if was_noted => note_effect(number, RECOVERED, Vec::new()),
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            let mut encoded = Vec::new();
            push_value(&mut encoded, error);
            note_effect(number, FAILED, encoded);
        }
        Err(payload) => note_effect(number, PANICKED, Panic::of(&**payload).0.into()),
    }
    outcome.unwrap_or_else(|payload| resume_unwind(payload))
}

fn note_effect(number: u64, end: u64, bytes: Vec<u8>) {
    FAILURES.with_borrow_mut(|failures| failures.effects.insert(number, (end, bytes)));
}

/// For one in a callback that is `Replayed`.
pub(crate) fn replay_effect() -> Result<(), Error> {
    let number = EFFECT_COUNT.replace(EFFECT_COUNT.get() + 1);
    match FAILURES.with_borrow_mut(|failures| failures.effects.remove(&number)) {
        Some((FAILED, error)) => postcard::from_bytes(&error).map_or(Ok(()), Err),
        Some((PANICKED, text)) if text.is_empty() => panic!("a side effect has panicked"),
        Some((PANICKED, text)) => panic!("{}", String::from_utf8_lossy(&text)),
        _ => Ok(()),
    }
}
