//! Answers the calls of one replayed callback, and compares them with the recorded ones.

use super::calls::{Call, Cursor, Method};
use std::cell::{Cell, OnceCell};
use std::fmt::Display;

/// How many recorded calls a changed handler may leave out in a row.
const LOOK_AHEAD: usize = 256;

/// After so many answers in a row that the recording lacks, the handler is taken to wait for this one to change.
fn patience(method: Method) -> u64 {
    match method {
        Method::now | Method::system_time | Method::random => 16 * 1024,
        Method::is_open | Method::can_write | Method::queued | Method::has_backpressure => 256 * 1024,
        _ => u64::MAX,
    }
}

#[derive(Default)]
pub(crate) struct Playback {
    calls: Vec<u8>,
    cursor: Cell<Cursor>,
    /// Only queries lie between this and `cursor`.
    after_action: Cell<Cursor>,
    /// The answers that were asked for since `cursor` last moved.
    misses: Cell<u64>,
    is_checked: bool,
    /// The recording lacks the callback's end, and so maybe its last calls.
    is_unfinished: bool,
    difference: OnceCell<String>,
}

impl Playback {
    pub fn new(calls: Vec<u8>, is_checked: bool, is_unfinished: bool) -> Self {
        Self { calls, is_checked, is_unfinished, ..Self::default() }
    }

    /// Up to the first difference.
    pub fn is_checked(&self) -> bool {
        self.is_checked && self.difference.get().is_none()
    }

    pub fn differ(&self, difference: impl Display) {
        if self.is_checked() {
            self.difference.get_or_init(|| difference.to_string());
        }
    }

    /// Above zero if the handler would never return on the same answers.
    pub fn excess_misses(&self, method: Method) -> u64 {
        self.misses.get().saturating_sub(patience(method))
    }

    fn next(&self, cursor: &mut Cursor) -> Option<Call<'_>> {
        std::iter::from_fn(|| cursor.next(&self.calls)).find(|call| !call.method.is_note())
    }

    /// The next recorded call that has to be made again.
    pub fn next_action(&self) -> Option<Call<'_>> {
        let mut cursor = self.cursor.get();
        std::iter::from_fn(|| self.next(&mut cursor)).find(|call| !call.method.is_query())
    }

    fn find(&self, got: Call<'_>, matches: impl Fn(&Call<'_>) -> bool) -> Option<Call<'_>> {
        let mut cursor = self.cursor.get();
        let mut may_skip = if self.is_checked() { 0 } else { LOOK_AHEAD };
        while let Some(call) = self.next(&mut cursor) {
            if matches(&call) {
                self.cursor.set(cursor);
                self.misses.set(0);
                if !call.method.is_query() {
                    self.after_action.set(cursor);
                }
                return Some(call);
            }
            let Some(left) = may_skip.checked_sub(usize::from(!call.method.is_query())) else { break };
            may_skip = left;
        }
        if got.method.is_query() {
            if self.excess_misses(got.method) > 0 {
                return None;
            }
            // An extra query may have taken its answer, or one that came after it.
            let mut cursor = self.after_action.get();
            let passed = std::iter::from_fn(|| self.next(&mut cursor)).take_while(|call| call.method.is_query());
            return passed.take(LOOK_AHEAD).filter(matches).last();
        }
        match self.next_action() {
            Some(expected) if expected.to_string() == got.to_string() => {
                self.differ(format_args!("expected {expected}, got one that goes on differently"));
            }
            Some(expected) => self.differ(format_args!("expected {expected}, got {got}")),
            None if self.is_unfinished => {}
            None => self.differ(format_args!("expected nothing, got {got}")),
        }
        None
    }

    pub fn answer(&self, method: Method, arguments: [u64; 2]) -> Option<&[u8]> {
        self.misses.update(|count| count + 1);
        let got = Call { method, arguments, bytes: &[] };
        self.find(got, |call| call.method == method && call.arguments == arguments).map(|call| call.bytes)
    }

    pub fn check(&self, got: Call<'_>) {
        self.find(got, |call| *call == got);
    }

    /// Returns the first difference.
    pub fn finish(self) -> Option<String> {
        if let Some(expected) = self.next_action() {
            self.differ(format_args!("expected {expected}, got nothing"));
        }
        self.difference.into_inner()
    }
}
