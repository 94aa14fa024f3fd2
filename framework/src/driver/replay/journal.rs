//! The driver of a loop that is recorded or replayed, and the few ways in which its calls use the file.

use super::blocking::Awaited;
use super::format::{Class, Entry, push_value};
use super::output::Broadcast;
use super::player::{LATEST, Player};
use super::reactor::date_of;
use super::reader::Reader;
use super::sink::BlockFile;
use super::sources::Sources;
use super::writer::Writer;
use super::{Encodings, Failure, Inlet, Op, Outside, RecordOptions, ReplayOptions, Source};
use crate::base::error::Error;

use crate::driver::{Driver, Event, SharedDriver, Token};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::fmt::Display;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::{self, Arc};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, mem};

pub(super) enum Side {
    Record(Arc<Writer>),
    Replay(Box<RefCell<Player>>),
}

pub(crate) trait Value: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Value for T {}

pub(crate) struct Journal {
    /// A replay uses it only to wake its host.
    pub inner: SharedDriver,
    pub outside: Arc<Outside>,
    pub encodings: Encodings,
    /// Asks the loop to shut down.
    pub(super) shutdown: RefCell<Option<Waker>>,
    /// QUIC's packets and timers are not recorded, so they go past the loop's own waiting.
    pub quic_events: RefCell<Vec<Event>>,
    pub quic_deadline: Cell<Option<Instant>>,

    pub(super) side: Side,
    pub(super) this: Weak<Self>,
    path: PathBuf,
    pub(super) start: Instant,
    /// The last reading of the clock that was recorded.
    pub(super) nanos: Cell<u64>,
    /// In a replay, the date at the start, in nanoseconds since 1970.
    pub(super) date: Cell<u64>,
    pub(super) seed: u64,
    pub(super) reports_resets: bool,
    pub(super) callbacks: Cell<u64>,
    pub(super) broadcast: RefCell<Broadcast>,
    pub(super) has_begun: Cell<bool>,
    has_warned_of_host: Cell<bool>,
    was_finished: Cell<bool>,
    /// How many turns an unchecked replay has added since its clock last moved.
    pub(super) extra_turns: Cell<usize>,

    pub(super) sources: RefCell<Sources>,
    last_source: Cell<Source>,
    pub(super) local_addresses: RefCell<BTreeMap<Source, SocketAddr>>,
    pub(super) awaited: RefCell<BTreeMap<Source, Awaited>>,
    /// By the numbers of their handlers.
    pub(super) inlets: RefCell<BTreeMap<u64, sync::Weak<dyn Inlet>>>,
    pub(super) next_inlet_sweep: Cell<usize>,
    pub(super) next_awaited_sweep: Cell<usize>,
    value: Cell<Vec<u8>>,
    pub(super) ready: Cell<Vec<(Source, u8)>>,
}

/// The seed, whether the OS reports resets, and the date.
type Facts = (u64, bool, u64);

impl Journal {
    pub fn record(
        inner: SharedDriver,
        path: &Path,
        options: &RecordOptions,
        encodings: &Encodings,
    ) -> Result<Rc<Self>, Error> {
        let start = |file| Writer::start(file, format!("{path:?}"), options.clone(), None, Arc::default());
        let writer = BlockFile::create(path).and_then(start);
        let writer = writer.map_err(|error| Error::io(format_args!("cannot record to {path:?}"), error))?;
        let facts = (inner.seed(), inner.reports_resets(), date_of(&inner));
        Ok(Self::new(inner, path, Side::Record(writer), facts, encodings))
    }

    pub fn replay_file(
        inner: SharedDriver,
        path: &Path,
        options: &ReplayOptions,
        encodings: &Encodings,
    ) -> Result<Rc<Self>, Error> {
        let mut player = Player::new(Reader::open(path)?, options.clone());
        let facts = player.take(Op::Start, 0).and_then(|start| player.decode(&start.value)).unwrap_or_default();
        player.outcome.take_if(|outcome| outcome.is_err()).transpose()?;
        Ok(Self::new(inner, path, Side::Replay(Box::new(RefCell::new(player))), facts, encodings))
    }

    /// A driver that does nothing, for a loop whose handlers are replayed one by one.
    pub fn inert(inner: SharedDriver, path: &Path, encodings: &Encodings) -> Rc<Self> {
        Self::new(inner, path, Side::Replay(Box::new(RefCell::new(Player::empty()))), Facts::default(), encodings)
    }

    fn new(inner: SharedDriver, path: &Path, side: Side, facts: Facts, encodings: &Encodings) -> Rc<Self> {
        let writer = if let Side::Record(writer) = &side { Some(writer.clone()) } else { None };
        let journal = Rc::new_cyclic(|this| Self {
            outside: Arc::new(Outside::new(writer, inner.waker())),
            encodings: encodings.with_built_in(),
            shutdown: RefCell::default(),
            quic_events: RefCell::default(),
            quic_deadline: Cell::new(None),
            side,
            this: this.clone(),
            path: path.into(),
            start: inner.now(),
            nanos: Cell::new(0),
            date: Cell::new(facts.2),
            seed: facts.0,
            reports_resets: facts.1,
            callbacks: Cell::new(0),
            broadcast: RefCell::default(),
            has_begun: Cell::new(false),
            has_warned_of_host: Cell::new(false),
            was_finished: Cell::new(false),
            extra_turns: Cell::new(0),
            sources: RefCell::default(),
            last_source: Cell::new(0),
            local_addresses: RefCell::default(),
            awaited: RefCell::default(),
            inlets: RefCell::default(),
            next_inlet_sweep: Cell::new(0),
            next_awaited_sweep: Cell::new(0),
            value: Cell::default(),
            ready: Cell::default(),
            inner,
        });
        journal.put(Op::Start, 0, &facts, &[]);
        journal
    }

    /// Moves the clock of an inert driver. Returns the time.
    pub fn set_clock(&self, since_start: Duration, start_date: Duration) -> Instant {
        let nanos = since_start.as_nanos().min(LATEST.into()) as u64;
        if let Some(mut player) = self.player() {
            player.nanos = nanos;
        }
        self.date.set(start_date.as_nanos().min(LATEST.into()) as u64);
        self.start + Duration::from_nanos(nanos)
    }

    pub fn has_stopped_recording(&self) -> bool {
        matches!(&self.side, Side::Record(writer) if writer.has_ended())
    }

    #[inline(always)]
    pub fn as_driver(&self) -> &(dyn Driver + 'static) {
        self
    }

    /// `shutdown` shuts its loop down. Returns the way into that for other threads.
    pub fn attach(&self, shutdown: Waker) -> Arc<Outside> {
        self.shutdown.replace(Some(shutdown));
        self.outside.clone()
    }

    pub fn shared(&self) -> Rc<Self> {
        self.this.upgrade().expect("a journal is not used while it is dropped")
    }

    #[inline]
    pub fn is_replay(&self) -> bool {
        matches!(self.side, Side::Replay(_))
    }

    #[inline]
    pub(super) fn player(&self) -> Option<RefMut<'_, Player>> {
        if let Side::Replay(player) = &self.side { Some(player.borrow_mut()) } else { None }
    }

    pub fn is_regression_test(&self) -> bool {
        self.player().is_some_and(|player| player.is_test)
    }

    pub fn has_replay_ended(&self) -> bool {
        self.player().is_some_and(|player| player.has_ended())
    }

    /// Something is about to happen that cannot be recorded. A replay of it ends at the same point.
    pub fn stop(&self, reason: impl Display) {
        self.put_broadcast();
        self.outside.stop(&reason);
        if let Some(mut player) = self.player().filter(|player| !player.has_ended()) {
            player.end_where_recording_does(&reason);
        }
    }

    /// The loop's own methods are running, until `leave`.
    pub fn enter(&self) {
        self.outside.set_host_in_control(false);
    }

    pub fn leave(&self) {
        self.put_broadcast();
        self.outside.set_host_in_control(self.has_begun.get());
    }

    /// The host reaches a handler directly.
    pub fn note_host_access(&self, what: &str) {
        if !self.is_replay() && !self.has_warned_of_host.replace(true) {
            log::warn!("{what} is not recorded, so a replay of {:?} needs the host to do the same", self.path);
        }
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.get()
    }

    /// For the end of a run, or of a pump. With `is_finished`, the loop has nothing left to do.
    /// `Some` if this is a replay that has ended.
    pub fn conclude(&self, is_finished: bool) -> Option<Result<(), Error>> {
        let mut player = match &self.side {
            Side::Record(writer) => {
                // A host may go on pumping a finished loop.
                if !self.was_finished.replace(is_finished) && is_finished {
                    writer.flush();
                }
                return None;
            }
            Side::Replay(player) => player.borrow_mut(),
        };
        if is_finished {
            player.end_turn();
        }
        if let Err(error) = player.options.flush_timeline()
            && !matches!(player.outcome, Some(Err(_)))
        {
            player.outcome = Some(Err(error));
        }
        let outcome = mem::replace(player.outcome.as_mut()?, Ok(()));
        Some(outcome.map_err(|error| Error::custom(format_args!("cannot replay {:?}", self.path), error.into())))
    }

    /// The loop is about to be dropped.
    pub fn finish(&self) {
        match &self.side {
            Side::Record(writer) => writer.finish(),
            Side::Replay(player) => player.borrow_mut().end(Ok(())),
        }
        self.outside.close();
        drop(self.awaited.take());
        drop(self.shutdown.take());
    }
}

/// Using the file. In a replay `real` is never called, and `None` means that the recording has no answer.
impl Journal {
    /// It does nothing in a replay.
    #[inline]
    pub fn put(&self, op: Op, source: Source, value: &impl Serialize, data: &[u8]) {
        self.put_broadcast();
        self.add_entry(op, source, value, data);
    }

    #[inline]
    pub(super) fn add_entry(&self, op: Op, source: Source, value: &impl Serialize, data: &[u8]) {
        let Side::Record(writer) = &self.side else { return };
        let mut bytes = self.value.take();
        bytes.clear();
        push_value(&mut bytes, value);
        writer.add(op, source, &bytes, data);
        self.value.set(bytes);
    }

    pub fn take<T: Value>(&self, op: Op, source: Source) -> Option<(T, Vec<u8>)> {
        let mut player = self.player()?;
        let Entry { value, data, .. } = player.take(op, source)?;
        Some((player.decode(&value)?, data))
    }

    #[cfg(feature = "quic")]
    pub fn has_kept(&self, op: Op) -> bool {
        self.player().is_some_and(|player| player.has_kept(op, 0))
    }

    /// `request` says what was asked for. A checked replay must ask for the same.
    #[inline]
    pub fn call<T: Value>(&self, op: Op, source: Source, request: &str, real: impl FnOnce() -> T) -> Option<T> {
        if self.is_replay() {
            return self.replay(op, source, request);
        }
        let value = real();
        self.put(op, source, &value, request.as_bytes());
        Some(value)
    }

    fn replay<T: Value>(&self, op: Op, source: Source, request: &str) -> Option<T> {
        let taken = self.take(op, source);
        let mut player = self.player()?;
        match &taken {
            // A signal that the recorded program did not watch has never come.
            None if op == Op::WatchSignal => {}
            None if op.class() == Class::Action && player.options.checks_output => {
                let got = player.describe_call(op, source, request.as_bytes());
                player.differ_from_next(got);
                if !player.options.checks_output {
                    drop(player);
                    return self.replay(op, source, request);
                }
            }
            Some((_, asked)) if asked != request.as_bytes() => {
                let [expected, got] =
                    [asked, request.as_bytes()].map(|request| player.describe_call(op, source, request));
                let event = player.callbacks.count;
                player.differ(event, format_args!("expected {expected}, got {got}"));
            }
            _ => {}
        }
        taken.map(|(value, _)| value)
    }

    #[inline]
    pub fn call_io<T: Value>(
        &self,
        op: Op,
        source: Source,
        request: &str,
        real: impl FnOnce() -> io::Result<T>,
    ) -> Option<io::Result<T>> {
        if self.is_replay() {
            return self.replay(op, source, request).map(|result: Result<T, Failure>| result.map_err(Failure::into_io));
        }
        let result = real();
        self.put(op, source, &result.as_ref().map_err(Failure::of_io), request.as_bytes());
        Some(result)
    }

    /// A host's deadline is by the real clock, which a replay does not follow.
    pub fn time_left(&self, real: Duration) -> Duration {
        if self.has_old_turns() { real } else { self.call(Op::Budget, 0, "", || real).unwrap_or(real) }
    }

    pub fn has_old_turns(&self) -> bool {
        self.player().is_some_and(|player| player.is_format_1())
    }

    pub fn note_ending(&self) {
        if let Some(mut player) = self.player() {
            player.allow_for_format_1();
        }
    }

    pub fn new_source(&self) -> Source {
        self.last_source.update(|last| last + 1);
        self.last_source.get()
    }

    /// For a call that makes a new source. After a replay's end it succeeds, so that a program's set-up gets as far as
    /// `run`, which has the outcome.
    pub fn open<T: Value + Default>(
        &self,
        op: Op,
        parent: Source,
        request: &str,
        real: impl FnOnce(Source) -> io::Result<T>,
    ) -> io::Result<(Source, T)> {
        let open = || {
            let source = self.new_source();
            Ok((source, real(source)?))
        };
        self.call_io(op, parent, request, open).unwrap_or_else(|| self.absent())
    }

    pub fn absent<T: Default>(&self) -> io::Result<T> {
        if self.has_replay_ended() {
            Ok(T::default())
        } else {
            Err(io::Error::new(io::ErrorKind::NotFound, "it is not in the recording"))
        }
    }

    pub fn close_source(&self, source: Source) {
        if source == 0 {
            return;
        }
        let is_recorded = self.call(Op::Close, source, "", || ()).is_some();
        self.local_addresses.borrow_mut().remove(&source);
        if let Some(mut player) = self.player() {
            player.forget(source, !is_recorded);
        }
    }

    #[cfg(feature = "quic")]
    pub fn token(&self, source: Source) -> Option<Token> {
        self.sources.borrow().token(source)
    }

    #[inline]
    pub fn source(&self, token: Token) -> Source {
        self.sources.borrow().of(token)
    }

    /// Returns the source that the token had.
    pub fn bind(&self, token: Token, source: Source) -> Source {
        self.sources.borrow_mut().bind(token, source)
    }
}
