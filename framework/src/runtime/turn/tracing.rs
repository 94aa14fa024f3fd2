//! Spans and events for the `tracing` crate. Without that feature, `no_tracing.rs` takes this file's place.

use crate::base::error::Error;
use crate::base::id::{HandlerId, StreamId};
use crate::base::table::{Index, Key};
use crate::runtime::state::State;
use crate::stream::Closed;
use tracing::span::EnteredSpan;

const TARGET: &str = "maypole";

fn id_at(state: &State, handler: Index) -> HandlerId {
    HandlerId(state.actors.key_at(handler))
}

#[inline]
pub(super) fn enter_callback(state: &State, handler: Index, callback: &str, stream: Option<StreamId>) -> EnteredSpan {
    let span = tracing::info_span!(
        target: TARGET,
        "callback",
        callback,
        handler = state.actors.name_at(handler),
        id = %id_at(state, handler),
        stream = stream.map(display),
    );
    span.entered()
}

pub(super) fn closed(state: &State, stream: Key, closed: &Closed) {
    tracing::debug!(
        target: TARGET,
        handler = state.streams.owner(stream).map(|owner| state.actors.name_at(owner)),
        stream = %StreamId(stream),
        peer = state.streams.peer(stream).map(display),
        reason = closed.to_string(),
        "stream closed",
    );
}

pub(super) fn failed(state: &State, handler: Index, error: &Error) {
    tracing::error!(
        target: TARGET,
        handler = state.actors.name_at(handler),
        id = %id_at(state, handler),
        error = error.to_string(),
        "handler failed",
    );
}

pub(super) fn restarted(state: &State, handler: Index) {
    tracing::warn!(
        target: TARGET,
        handler = state.actors.name_at(handler),
        id = %id_at(state, handler),
        "handler restarted",
    );
}
