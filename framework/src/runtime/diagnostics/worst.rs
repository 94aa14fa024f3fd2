//! The streams, mailboxes and handlers of a loop that hold the most.

use crate::base::id::{HandlerId, StreamId};
use crate::base::table::Key;
use crate::runtime::state::State;
use std::cmp::Reverse;

/// Of each kind.
pub(super) const MOST_LISTED: usize = 10;
/// Each with what it is measured in.
pub(super) const KINDS: [(&str, &str); 3] = [("streams", "bytes"), ("mailboxes", "messages"), ("handlers", "bytes")];

#[derive(Debug, Clone)]
pub(super) struct Offender {
    pub amount: usize,
    pub handler: String,
    /// What more there is to say.
    pub details: String,
}

fn largest<T>(entries: impl Iterator<Item = (usize, T)>) -> impl Iterator<Item = (usize, T)> {
    let mut entries: Vec<_> = entries.filter(|(amount, _)| *amount > 0).collect();
    entries.sort_by_key(|(amount, _)| Reverse(*amount));
    entries.into_iter().take(MOST_LISTED)
}

/// By [`KINDS`].
pub(super) fn find(state: &State) -> [Vec<Offender>; 3] {
    let actors = state.actors.table();
    let handlers = actors.keys_where(|_| true);
    let offender = |amount, handler: Option<Key>, details| {
        let name = |key: Key| format!("{} {}", HandlerId(key), state.actors.name_at(key.index()));
        Offender { amount, handler: handler.map_or("no handler".into(), name), details }
    };
    let streams_of = |handler: Option<Key>| {
        let streams = state.streams.entries_of(handler.map(Key::index));
        streams.map(move |(key, stream)| (stream.queued() + stream.input_held(), (handler, key, stream)))
    };
    let streams = largest(handlers.iter().copied().map(Some).chain([None]).flat_map(streams_of));
    let depth = |key| actors.get(key).map_or(0, |actor| actor.mailbox.depth() as usize);
    let mailboxes = largest(handlers.iter().map(|&key| (depth(key), key)));
    let holders = largest(handlers.iter().map(|&key| (streams_of(Some(key)).map(|(bytes, _)| bytes).sum(), key)));
    let counts = |key: Key| {
        format!("streams: {}, tasks: {}", streams_of(Some(key)).count(), state.tasks.keys_of(key.index()).count())
    };
    [
        streams
            .map(|(bytes, (handler, key, stream))| offender(bytes, handler, format!("{}, {stream}", StreamId(key))))
            .collect(),
        mailboxes.map(|(messages, key)| offender(messages, Some(key), counts(key))).collect(),
        holders.map(|(bytes, key)| offender(bytes, Some(key), counts(key))).collect(),
    ]
}
