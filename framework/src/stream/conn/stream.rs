//! One stream, what few streams need besides, and what all the streams of a loop share.

use super::steady::Detour;
use super::timeouts::Timeout;
use crate::base::deadline::{Deadlines, Moment};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::StreamId;
use crate::base::table::Key;
use crate::buffer::{Counted, Gather, Pool};
use crate::driver::{SharedDriver, Token};
use crate::stream::codec::{Codec, Handshake, Scratch, Stack};
use crate::stream::layer::Layer;
use crate::stream::limits::{
    Cause, Crowd, Eviction, Load, Memory, Pressure, Progress, ResetWatch, Silence, Turns, Usage, Writer,
};
use crate::stream::options::{Settings, StreamOptions, Transport};
use crate::stream::outcome::{CloseCounts, Closed, Outcome};
use crate::stream::output::{Queue, Source, SpareQueues};
use crate::stream::state::{Flags, Phase, State, Work, WorkQueues};
use crate::stream::transport::Kind;
use crate::sync::asker::Asker;
use crate::sync::remote::Remote;
use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

/// An idle stream is this struct and nothing else. Each part allocates what it needs, for as long as it needs it.
pub(crate) struct Stream {
    pub(super) state: State,
    pub(super) settings: Arc<Settings>,
    pub(super) kind: Kind,
    pub(super) codec: Codec,
    /// There is one only while output is queued, and then a flush is scheduled or awaits an event.
    pub(super) queue: Option<Box<Queue>>,
    pub(super) rare: Option<Box<Rare>>,
}

/// State that most streams seldom need. It is allocated on demand, so a stream without it skips it all with one branch.
#[derive(Default)]
pub(super) struct Rare {
    /// How many queues, mailboxes and other things outside the stream keep it paused.
    pub holds: u32,
    /// How many of the next three did so when the stream last settled.
    pub own_holds: u8,
    pub pressure: Option<Box<Pressure>>,
    pub usage: Option<Box<Usage>>,
    pub load: Option<Box<Load>>,
    /// What its layers, or its transport, last said that they hold.
    pub layer_memory: Option<Counted>,
    pub program_memory: Option<Counted>,

    /// Its entry in the loop's deadline queue.
    pub armed: Option<(Moment, Timeout)>,
    pub progress: Progress,
    pub silence: Option<Silence>,
    /// No timeout that input would put off comes before this.
    pub postponed_to: Moment,
    pub reset: ResetWatch,
    pub handshake_start: Moment,
    /// When to send again, after the OS had no memory for it.
    pub retry_at: Moment,

    /// They are called no more, but the owner can look into them until its `on_close` returns.
    pub failed_layers: Option<Box<Stack>>,
    pub outcome: Outcome,
    /// They wait for `on_error`, the oldest first.
    pub errors: VecDeque<Error>,
}

impl Rare {
    /// Has `settle` move the stream's entry in the deadline queue, even if only to a later time.
    pub fn rearm(&mut self) {
        if let Some((armed_at, _)) = &mut self.armed {
            *armed_at = Moment::NEVER;
        }
    }

    pub fn is_blank(&self) -> bool {
        let has_timers = self.armed.is_some() || self.progress.latest().is_set() || self.silence.is_some();
        let has_watches = self.handshake_start.is_set() || self.reset != ResetWatch::Off;
        let has_limits = self.holds > 0 || self.pressure.is_some() || self.usage.is_some() || self.load.is_some();
        let has_memory = self.layer_memory.is_some() || self.program_memory.is_some() || self.failed_layers.is_some();
        !(has_timers || has_watches || has_limits || has_memory) && self.outcome.is_blank() && self.errors.is_empty()
    }
}

impl Stream {
    pub fn new(settings: Arc<Settings>, kind: Kind, mut state: State) -> Self {
        state.assign(Flags::FULL, kind.is_connecting());
        state.assign(Flags::DELIVERED, state.delivers());
        Self { state, settings, kind, codec: Codec::default(), queue: None, rare: None }
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    pub fn is_open(&self) -> bool {
        self.state.is_open()
    }

    pub fn has_ended(&self) -> bool {
        self.state.phase() == Phase::Ended
    }

    /// It is a connection that its peer has made.
    pub fn is_accepted(&self) -> bool {
        self.kind.is_connection() && !self.settings.is_outbound
    }

    pub fn is_dialled(&self) -> bool {
        self.kind.is_connection() && self.settings.is_outbound
    }

    /// Whether it takes writes, and its owner is yet to learn that the earlier ones have been sent.
    pub(super) fn is_sending(&self) -> bool {
        (self.queue.is_some() || self.state.has(Flags::WRITTEN)) && self.takes_writes()
    }

    /// Whether a task is under way that its peer may be waiting for. A future that came with the connection is none.
    pub fn awaits_answer(&self) -> bool {
        self.load().is_some_and(|load| load.has_requests() || load.has_ending_tasks())
    }

    /// Whether more of a reply may be on its way: from a task, from the stream's future, or from `on_write`.
    pub fn is_answering(&self, has_on_write: bool) -> bool {
        if self.is_dialled() {
            return self.load().is_some_and(Load::has_requests);
        }
        let has_more = match self.codec.future() {
            Some(future) => self.is_sending() || self.takes_writes() && future.borrow().is_answering(),
            None => self.is_sending() && (has_on_write || self.load().is_some_and(Load::has_tasks)),
        };
        has_more || self.awaits_answer()
    }

    /// Whether it is an outbound connection whose writer waits for its queue, in order to go on.
    pub fn is_uploading(&self) -> bool {
        let pressure = self.rare.as_ref().and_then(|rare| rare.pressure.as_ref());
        let has_writer = self.state.has(Flags::CONTINUES)
            || pressure.is_some_and(|pressure| pressure.has_paced_writer())
            || self.codec.future().is_some_and(|future| future.borrow().has_waiting_writer());
        self.is_dialled() && self.is_sending() && has_writer
    }

    /// Follows its `on_write`. Returns whether that has gone on with the output.
    pub fn note_continuation(&mut self, has_started_task: bool) -> bool {
        let continues = has_started_task || self.state.has(Flags::OWES_ON_WRITE);
        self.state.assign(Flags::CONTINUES, continues);
        continues
    }

    /// Only a stream that a future reads has one.
    pub fn asker(&self) -> Option<Asker> {
        Some(self.codec.future()?.borrow().asker())
    }

    /// Whether it waits for the processes that its input starts. A child's output does not, since a supervisor may start
    /// its next service on a line of it.
    pub fn awaits_processes(&self) -> bool {
        self.kind.is_connection() || self.kind.is_pipe() && !self.settings.is_of_child
    }

    /// Whether the program has chosen the peer, whose failure to take output is then worth a warning.
    pub(super) fn has_chosen_peer(&self) -> bool {
        self.is_dialled() && self.kind.channel().is_none()
    }

    /// For an end that no handler deals with. If it has lost the program's results, `run` must fail.
    pub fn log_close(&self, id: StreamId, closed: &Closed, remote: &Remote) {
        let is_unfinished = self.outcome().is_some_and(Outcome::is_unfinished);
        let has_lost_output = closed.discarded > 0 || is_unfinished;
        let has_lost_upload = has_lost_output && closed.error().is_some() && self.has_chosen_peer();
        let level = if has_lost_upload { log::Level::Warn } else { closed.level(has_lost_output) };
        let rest = if is_unfinished { ", and its output is unfinished" } else { "" };
        match self.kind.peer() {
            Some(peer) => log::log!(level, "{id} with {peer}: {closed}{rest}"),
            None => log::log!(level, "{id}: {closed}{rest}"),
        }
        let Some((place, error)) = self.settings.results.zip(closed.error()) else { return };
        let is_lost = match error.kind() {
            // Its reader has had enough.
            ErrorKind::Io(io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => false,
            ErrorKind::Io(_) | ErrorKind::Panic => true,
            _ => has_lost_output,
        };
        if is_lost {
            let loss = Error::new(error.kind(), format_args!("output to {place} was lost"));
            remote.report_loss(loss.caused_by(error.clone()));
        }
    }

    pub fn has_backpressure(&self) -> bool {
        self.is_open() && self.state.has(Flags::HELD)
    }

    pub fn has_rate(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.usage.is_some())
    }

    pub fn takes_writes(&self) -> bool {
        self.state.takes_writes()
    }

    pub fn is_handshaking(&self) -> bool {
        self.is_open() && self.codec.handshake() != Handshake::None
    }

    #[cfg(feature = "quic")]
    pub fn is_being_adopted(&self) -> bool {
        self.state.has(Flags::ADOPTED)
    }

    pub fn is_about_to_read(&self) -> bool {
        self.state.has(Work::Read.flag()) && self.state.delivers()
    }

    #[inline]
    pub fn layer<L: Layer>(&self) -> Option<&L> {
        self.codec.layers().or_else(|| self.rare.as_ref()?.failed_layers.as_deref())?.find()
    }

    pub fn queued(&self) -> usize {
        self.queue.as_deref().map_or(0, Queue::total)
    }

    /// What handlers are told is queued. Datagrams that wait only to share a system call count as sent.
    pub fn backlog(&self) -> usize {
        if self.kind.carries_bytes() || self.state.has(Flags::FULL) { self.queued() } else { 0 }
    }

    pub fn layer_names(&self) -> Vec<&'static str> {
        self.codec.layers().map(|layers| layers.names()).unwrap_or_default()
    }

    /// What it holds besides its queue.
    pub fn input_held(&self) -> usize {
        let claims = self.rare.iter().flat_map(|rare| rare.layer_memory.iter().chain(&rare.program_memory));
        self.codec.saved_len() + claims.map(Counted::bytes).sum::<usize>()
    }

    pub fn peer_addr(&self, id: StreamId) -> Result<SocketAddr, Error> {
        if let Some(peer) = self.kind.peer() {
            return Ok(peer);
        }
        self.check_has_ip_address(id)?;
        Err(Error::io(format_args!("{id} has no peer"), io::ErrorKind::NotConnected.into()))
    }

    pub fn local_addr(&self, id: StreamId, driver: &SharedDriver) -> Result<SocketAddr, Error> {
        self.check_has_ip_address(id)?;
        let address = self.kind.local_addr(driver, Token::Stream(id.0.index()));
        address.map_err(|error| Error::io(format_args!("{id} has no local address"), error))
    }

    fn check_has_ip_address(&self, id: StreamId) -> Result<(), Error> {
        match self.settings.transport {
            Transport::Unix | Transport::Pipe => {
                Err(Error::unsupported(format_args!("{id} is a pipe or a Unix socket")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn options(&self) -> &StreamOptions {
        &self.settings.options
    }

    pub(super) fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    /// A byte has moved.
    pub(super) fn note_progress(&mut self, clock: &Clock) {
        if let Some(rare) = self.rare.as_mut().filter(|rare| rare.progress.latest().is_set()) {
            rare.progress.restart(clock.now());
        }
    }

    pub(super) fn load(&self) -> Option<&Load> {
        self.rare.as_ref()?.load.as_deref()
    }

    pub(super) fn outcome(&self) -> Option<&Outcome> {
        self.rare.as_ref().map(|rare| &rare.outcome)
    }

    /// It has output, and the socket has no room.
    pub(super) fn is_blocked(&self) -> bool {
        self.state.has(Flags::FULL) && self.queue.is_some()
    }

    /// Its output is not whole until a handler says so.
    pub(super) fn awaits_close(&self) -> bool {
        self.options().reset_unless_closed && self.takes_writes()
    }

    /// Writes have to wait for a reader or a file.
    pub(super) fn has_waiting(&self) -> bool {
        self.queue.as_deref().is_some_and(Queue::has_waiting)
    }

    /// It has sent all that it has, and a job is to get more from a reader or a file.
    pub(super) fn waits_for_source(&self) -> bool {
        let queue = self.queue.as_deref().filter(|queue| queue.ready() == 0);
        match queue.and_then(Queue::source) {
            Some(Source::Busy { .. }) => true,
            // After a stall of the loop's, a deadline can come between the socket's event and the job's start.
            Some(Source::Idle(_)) => !self.state.has(Flags::FULL),
            None => false,
        }
    }

    pub(super) fn is_job_sending(&self) -> bool {
        self.queue.as_deref().and_then(Queue::source).is_some_and(Source::is_sending)
    }

    /// Whether its socket should be read, for whatever purpose.
    pub(super) fn reads(&self) -> bool {
        let discards = matches!(self.state.phase(), Phase::Closing | Phase::Lingering);
        !self.kind.is_connecting() && (self.state.delivers() || discards || self.awaits_handshake())
    }

    /// A layer is waiting for the peer. A stream that is closing waits too only if output depends on it.
    pub(super) fn awaits_handshake(&self) -> bool {
        let Some(layers) = self.codec.layers() else { return false };
        layers.handshake() == Handshake::InProgress && (self.is_open() || self.has_waiting())
            || self.queue.as_ref().is_some_and(|queue| queue.held() > 0)
    }

    /// Its owner is to get `on_handshake` now, paused or not.
    pub(super) fn has_handshake_to_announce(&self) -> bool {
        self.codec.handshake() == Handshake::Finished && self.is_open() && !self.state.has(Flags::ARRIVAL)
    }

    pub(super) fn has_closing_handshake(&self) -> bool {
        self.codec.layers().is_some_and(Stack::has_closing_handshake)
    }
}

/// For the diagnostics.
impl Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.settings.transport.name())?;
        if let Some(peer) = self.kind.peer() {
            write!(f, " with {peer}")?;
        }
        for layer in self.layer_names() {
            write!(f, ", {layer}")?;
        }
        let states = [
            (self.kind.is_connecting(), "connecting"),
            (self.awaits_handshake(), "in a handshake"),
            (self.state.has(Flags::PAUSED), "paused"),
            (self.state.has(Flags::HELD), "held back by a full queue or mailbox, a rate or the memory budget"),
            (self.is_open() && self.state.has(Flags::INPUT_FINISHED), "its input has ended"),
            (self.is_open() && !self.takes_writes(), "its output has ended"),
            (matches!(self.state.phase(), Phase::Releasing | Phase::Closing), "flushing before it closes"),
            (self.state.phase() == Phase::Lingering, "waiting for its peer to close"),
        ];
        for (applies, state) in states {
            if applies {
                write!(f, ", {state}")?;
            }
        }
        if self.queued() > 0 {
            write!(f, ", bytes queued: {}", self.queued())?;
        }
        if self.input_held() > 0 {
            write!(f, ", bytes held: {}", self.input_held())?;
        }
        Ok(())
    }
}

/// What an operation on one stream does to the table or to another stream, once its `Conn` is gone.
pub(crate) enum Deferred {
    Hold(Key),
    Release(Key),
    Remove(Key),
}

pub(crate) struct Clock {
    pub driver: SharedDriver,
    pub deadlines: Deadlines,
}

impl Clock {
    pub fn now(&self) -> Moment {
        Moment(self.deadlines.nanos_at(self.driver.now()))
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub closes: CloseCounts,
    pub pauses: u64,
}

/// What all the streams of a loop share.
pub(crate) struct Shared {
    pub driver: SharedDriver,
    pub clock: Clock,
    pub remote: Arc<Remote>,
    pub work: WorkQueues,
    pub deferred: Vec<Deferred>,
    /// The stream that is having its part of the turn. It needs no place in the queue of those to read.
    pub visiting: Option<Key>,
    /// Its latest frame was its last, and no `Conn` has been made since.
    pub is_visit_over: bool,
    pub detour: Option<Detour>,
    pub writer: Writer,
    /// The most bytes that one stream sends in a turn.
    pub write_limit: usize,

    pub pool: Pool,
    pub gather: Gather,
    pub spare_queues: SpareQueues,
    pub scratch: Scratch,
    pub memory: Memory,
    pub turns: Turns,
    pub eviction: Eviction,

    /// Above zero if some stream has had a large read lately.
    pub bulk_turns: u8,
    /// Above zero if some other stream has been read meanwhile.
    pub light_turns: u8,
    /// Whether any stream has ever had a rate.
    pub has_rates: bool,
    pub crowd: Crowd,
    /// Whether a socket has been closed since the listeners last looked.
    pub freed_descriptor: bool,
    pub counts: Counts,
}

impl Shared {
    /// The stream's high-water mark. It is lowered near the memory budget's limit, unless it is `usize::MAX` (never
    /// pause).
    #[inline(always)]
    pub(super) fn high_mark(&self, options: &StreamOptions) -> usize {
        #[cold]
        #[inline(never)]
        fn lowered(mark: usize, share: usize) -> usize {
            if mark == usize::MAX { mark } else { mark.min(share / 2) }
        }
        if self.memory.is_tight() { lowered(options.high_mark, self.memory.share()) } else { options.high_mark }
    }

    /// Whether this write to `stream` may be part of a broadcast. A reply to the stream that is being read seldom is.
    #[inline(always)]
    pub(super) fn may_repeat(&self, stream: Key) -> bool {
        self.scratch.has_encoding() || !matches!(self.writer.cause, Cause::Input(source, _) if source == stream)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_idle_stream_stays_small() {
        assert!(size_of::<super::Stream>() <= 56);
    }
}
