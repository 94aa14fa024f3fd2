//! One stream, what all streams share, and the `Conn` that borrows both for one operation.

use super::close::{CloseCounts, Outcomes};
use super::events::Errors;
use super::extensions::Extensions;
use super::flow::Flow;
use super::flow::rate::Rates;
use super::flow::tasks::Loads;
use super::flow::writer::Writer;
use super::input::Input;
use super::kind::Kind;
use super::memory::Memory;
use super::options::{Settings, StreamOptions};
use super::output::{Output, SpareQueues};
use super::pipeline::{LayerBuffers, Pipeline};
use super::schedule::{Pending, WorkQueues};
use super::timeout::Timeouts;
use crate::base::error::{Error, Result};
use crate::base::id::StreamId;
use crate::base::table::{Key, Owner, Sparse};
use crate::buffer::{Gather, Pool};
use crate::driver::{CloseMode, Interest, Readable, SharedDriver, Token};
use crate::sync::remote::Remote;
use std::mem;
use std::sync::Arc;

/// Every stream moves down this list, skipping what does not apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    /// Flushing, in order to give the socket away. Input is kept.
    Releasing,
    /// Flushing, in order to close. Input is discarded.
    Closing,
    /// Everything is written, and `on_close` is due. The socket stays until the peer closes, discarding input.
    Lingering,
    /// The socket is gone, and `on_close` is due.
    Ended,
}

/// An idle stream is this struct and nothing else. Each part allocates what it needs, for as long as it needs it.
pub(crate) struct Stream {
    pub(super) settings: Arc<Settings>,
    pub(super) kind: Kind,
    pub(super) phase: Phase,
    pub(super) input: Input,
    pub(super) pipeline: Pipeline,
    pub(super) output: Output,
    pub(super) flow: Flow,
    pub(super) pending: Pending,
}

impl Stream {
    pub(super) fn new(settings: Arc<Settings>, kind: Kind) -> Self {
        Self {
            settings,
            output: Output::new(!kind.is_connecting()),
            kind,
            phase: Phase::Open,
            input: Input::default(),
            pipeline: Pipeline::default(),
            flow: Flow::default(),
            pending: Pending::default(),
        }
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// It is a connection that its peer has made.
    pub(super) fn is_accepted(&self) -> bool {
        self.kind.is_connection() && !self.settings.is_outbound
    }

    pub fn has_backpressure(&self) -> bool {
        self.is_open() && self.flow.is_held()
    }

    pub fn takes_writes(&self) -> bool {
        self.output.takes_writes()
    }

    pub fn queued(&self) -> usize {
        self.output.queued()
    }

    /// Whether its owner may get input now.
    #[inline]
    pub(super) fn delivers(&self) -> bool {
        self.is_open() && !self.flow.is_paused() && !self.input.is_finished() && !self.pending.has(Pending::ARRIVAL)
    }

    /// Whether it is in the queue of streams to read.
    pub(super) fn will_read(&self) -> bool {
        self.pending.has(Pending::READ)
    }

    /// Whether its socket should be read, for whatever purpose.
    #[inline]
    pub(super) fn reads(&self) -> bool {
        let discards = matches!(self.phase, Phase::Closing | Phase::Lingering);
        !self.kind.is_connecting() && (self.delivers() || discards || self.awaits_handshake())
    }
}

/// What an operation on one stream does to the table or to another stream, once its `Conn` is gone.
pub(super) enum Deferred {
    Hold(Key),
    Release(Key),
    Remove(Key),
}

/// What all the streams of a loop share.
pub(super) struct Shared {
    pub driver: SharedDriver,
    pub remote: Arc<Remote>,
    pub work: WorkQueues,
    pub deferred: Vec<Deferred>,
    pub writer: Writer,
    /// The most bytes that one stream sends in a turn.
    pub write_limit: usize,

    pub pool: Pool,
    pub gather: Gather,
    pub spare_queues: SpareQueues,
    pub layer_buffers: LayerBuffers,
    pub memory: Memory,

    // State that few streams have at any time, by their indices.
    pub timeouts: Timeouts,
    pub rates: Rates,
    pub loads: Loads,
    pub outcomes: Outcomes,
    pub errors: Errors,
    pub extensions: Sparse<Extensions>,

    /// Whether a socket has been closed since the listeners last looked.
    pub freed_descriptor: bool,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub closes: CloseCounts,
    pub pauses: u64,
}

/// A stream that has been looked up. Its methods are beside the part of the state that they are about.
pub(crate) struct Conn<'a> {
    pub(super) key: Key,
    pub(super) owner: Owner,
    pub(super) stream: &'a mut Stream,
    pub(super) shared: &'a mut Shared,
}

impl Conn<'_> {
    pub(super) fn id(&self) -> StreamId {
        StreamId(self.key)
    }

    #[inline]
    pub(super) fn token(&self) -> Token {
        Token::Stream(self.key.index())
    }

    #[inline]
    pub(super) fn options(&self) -> &StreamOptions {
        &self.stream.settings.options
    }

    pub(super) fn check_open(&self) -> Result<(), Error> {
        if self.stream.is_open() { Ok(()) } else { Err(Error::gone(self.id())) }
    }

    #[inline]
    fn has_socket(&self) -> bool {
        self.stream.phase < Phase::Ended && self.stream.kind.has_socket()
    }

    /// The stream is new, and has a socket that is ready for use.
    pub(super) fn begin(&mut self) {
        self.restart_idle_timeout();
        self.restart_read_timeout();
        self.apply_rates();
        self.update_interest();
    }

    /// Notes readiness in the stream itself, before any callback runs, so that no event can outlive its stream.
    #[inline]
    pub(super) fn on_ready(&mut self, readable: Readable, writable: bool) {
        if self.stream.phase == Phase::Ended {
            return;
        }
        if self.stream.kind.is_connecting() {
            return self.check_connect(readable);
        }
        self.stream.input.note_readable(readable);
        if readable != Readable::No && self.stream.reads() {
            self.hold_if_due();
            self.schedule_read();
        } else if readable == Readable::UntilBlocked || readable != Readable::No && writable {
            self.check_for_reset();
        }
        if writable && !self.stream.output.is_writable() {
            self.stream.output.set_writable(true);
            self.schedule_backlog();
        }
    }

    /// Tells the driver which events the stream now waits for.
    #[inline(always)]
    pub(super) fn update_interest(&mut self) {
        let stream = &*self.stream;
        let read = stream.reads() && !stream.input.has_socket_eof();
        let write = stream.output.is_blocked() || stream.kind.is_connecting();
        let wanted = Interest { read, write };
        if wanted != stream.output.watched && self.has_socket() {
            self.watch(wanted);
        }
    }

    #[inline(never)]
    fn watch(&mut self, interest: Interest) {
        self.stream.output.watched = interest;
        if let Err(error) = self.shared.driver.watch(self.token(), interest) {
            self.fail(Error::io("cannot watch the socket", error), CloseMode::Reset);
        }
    }

    pub fn configure(&mut self, change: impl FnOnce(StreamOptions) -> StreamOptions) -> Result<(), Error> {
        if self.owner.is_none() {
            return Err(Error::gone(self.id()));
        }
        let options = change(self.options().clone());
        if options == *self.options() {
            return Ok(());
        }
        let socket = options.socket_for(self.stream.settings.transport);
        if self.has_socket() && socket != self.stream.settings.socket() {
            let configured = self.shared.driver.configure(self.token(), &socket);
            configured.map_err(|error| Error::io(format_args!("cannot configure {}", self.id()), error))?;
        }
        let old = mem::replace(&mut Arc::make_mut(&mut self.stream.settings).options, options);
        if old.idle_timeout != self.options().idle_timeout {
            self.restart_idle_timeout();
        }
        if old.read_timeout != self.options().read_timeout {
            self.restart_read_timeout();
        }
        self.apply_rates();
        self.apply_task_limit();
        self.apply_marks();
        Ok(())
    }

    /// How many bytes the OS has taken but the peer has not.
    pub(super) fn in_transit(&self) -> usize {
        self.stream.kind.in_transit(&*self.shared.driver, self.token())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_idle_stream_stays_small() {
        assert!(size_of::<super::Stream>() <= 56);
    }
}
