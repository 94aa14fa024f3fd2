//! `tracing.rs` without the feature `tracing`. It compiles to nothing.

use crate::base::error::Error;
use crate::base::id::StreamId;
use crate::base::table::{Index, Key};
use crate::runtime::state::State;
use crate::stream::Closed;

pub(super) struct NoSpan;

#[inline(always)]
pub(super) fn enter_callback(_: &State, _: Index, _: &str, _: Option<StreamId>) -> NoSpan {
    NoSpan
}

#[inline(always)]
pub(super) fn closed(_: &State, _: Key, _: &Closed) {}

#[inline(always)]
pub(super) fn failed(_: &State, _: Index, _: &Error) {}

#[inline(always)]
pub(super) fn restarted(_: &State, _: Index) {}
