//! The messages that a recorded handler sends. An `Address` has no context, so these go by the thread.
//!
//! A replay delivers none of them, since their receivers have recorded them. It only refuses those that were refused.

use super::calls::{Call, Method};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sends {
    Unwatched,
    Recorded,
    Replayed,
}

/// By the number of the send in its callback. True if the mailbox was full, and false if its handler was gone.
pub(crate) type Refusals = BTreeMap<u64, bool>;

thread_local! {
    static SENDS: Cell<Sends> = const { Cell::new(Sends::Unwatched) };
    static COUNT: Cell<u64> = const { Cell::new(0) };
    static REFUSALS: RefCell<Refusals> = const { RefCell::new(BTreeMap::new()) };
}

#[inline]
pub(crate) fn current() -> Sends {
    SENDS.get()
}

#[inline]
pub(crate) fn begin_recording() {
    SENDS.set(Sends::Recorded);
}

pub(crate) fn begin_replay(refusals: Refusals) {
    SENDS.set(Sends::Replayed);
    REFUSALS.set(refusals);
}

/// Ends a callback.
#[inline]
pub(crate) fn end() -> Option<Refusals> {
    let was_replayed = SENDS.replace(Sends::Unwatched) == Sends::Replayed;
    (COUNT.take() > 0 || was_replayed).then(|| REFUSALS.take())
}

/// Those of the present callback so far.
pub(super) fn take_refusals() -> Refusals {
    REFUSALS.take()
}

pub(crate) fn note_of((number, was_full): (u64, bool)) -> Call<'static> {
    Call { method: Method::refused, arguments: [number, was_full.into()], bytes: &[] }
}

pub(crate) fn record(refusal: Option<bool>) {
    let number = COUNT.replace(COUNT.get() + 1);
    if let Some(was_full) = refusal {
        REFUSALS.with_borrow_mut(|refusals| refusals.insert(number, was_full));
    }
}

pub(crate) fn replay() -> Option<bool> {
    let number = COUNT.replace(COUNT.get() + 1);
    REFUSALS.with_borrow(|refusals| refusals.get(&number).copied())
}
