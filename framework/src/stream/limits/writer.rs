//! Whoever is writing or starting a task now, and so is held back if that finds a queue full.

use super::pacing::Pacing;
use crate::base::table::Key;
use std::mem;

/// The stream on whose behalf work is done.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub stream: Key,
    /// The work goes back to the stream's input or to `on_write`, so its peer may be waiting for an answer.
    pub is_request: bool,
}

/// What the present callback is for.
#[derive(Clone, Copy, Default)]
pub(crate) enum Cause {
    /// A timer, a signal, the host, or a producer that no stream has started.
    #[default]
    Other,
    /// A message from the handler's mailbox.
    Mail,
    /// The result of a task that no stream has started.
    Task,
    /// A stream's input, of this length.
    Input(Key, usize),
    /// The result of a task that a stream has started.
    Result(Origin),
    /// Anything else about a stream. Pausing the stream would not slow it down.
    Event(Origin),
}

impl Cause {
    pub fn origin(self) -> Option<Origin> {
        match self {
            Self::Other | Self::Mail | Self::Task => None,
            Self::Input(stream, _) => Some(Origin { stream, is_request: true }),
            Self::Result(origin) | Self::Event(origin) => Some(origin),
        }
    }

    /// The stream to pause for a full queue.
    #[inline]
    pub fn source(self) -> Option<Key> {
        match self {
            Self::Input(stream, _) | Self::Result(Origin { stream, .. }) => Some(stream),
            Self::Other | Self::Mail | Self::Task | Self::Event(_) => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Writer {
    pub cause: Cause,
    /// It has written to the stream of its cause, which is gone.
    pub has_missed_origin: bool,
    /// The last upstream that it has left congested, without being held back.
    pub congested: Option<Key>,
    pub(super) pacing: Option<Pacing>,
}

impl Writer {
    #[cold]
    pub fn note_missed_write(&mut self, stream: Key) {
        self.has_missed_origin |= self.cause.origin().is_some_and(|origin| origin.stream == stream);
    }

    /// Returns what to give to `end_pacing`.
    pub fn begin_pacing(&mut self) -> Option<Pacing> {
        self.pacing.replace(Pacing::default())
    }

    /// Returns what has been met since `begin_pacing`.
    pub fn end_pacing(&mut self, outer: Option<Pacing>) -> Pacing {
        mem::replace(&mut self.pacing, outer).unwrap_or_default()
    }
}
