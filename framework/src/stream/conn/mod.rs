//! Operations on one stream. Each changes the stream's parts and nothing else. `settle` then brings all that follows
//! from them up to date: whether the stream is paused, its deadline, its interest and its places in the queues.
//!
//! Pausing another stream, or removing this one, waits until the operation has ended.
//!
//! `steady.rs` has the few operations that change none of that, and so need no `Conn`.

mod close;
mod codec;
pub(crate) mod datagrams;
mod limits;
mod read;
pub(crate) mod sources;
mod steady;
mod stream;
mod timeouts;
mod write;

pub(crate) use close::OwnerEnd;
pub(crate) use read::{Allowance, Found, ReadEvent, Visit};
pub(crate) use steady::{BULK_TURNS, Steady, Unwritten};
pub(crate) use stream::{Clock, Counts, Deferred, Shared, Stream};

use super::layer::LayerFactory;
use super::limits::Silence;
use super::options::StreamOptions;
use super::outcome::Closed;
use super::state::{Flags, Phase, Work};
use super::transport::{Attempt, Connecting, Dialler, Kind};
use crate::base::deadline::Moment;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::StreamId;
use crate::base::table::{Key, Owner};
use crate::driver::{CloseMode, Interest, Readable, Token};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

/// How many errors of one stream may wait for `on_error`.
const MOST_ERRORS: usize = 16;

/// What a stream's owner is told besides input, in this order.
pub(crate) enum StreamEvent {
    Adopted,
    Connected,
    /// One that does not end the stream.
    Error(Error),
    Written,
    Closed(Closed),
}

/// A stream that has been looked up, for one operation.
pub(crate) struct Conn<'a> {
    key: Key,
    owner: Owner,
    stream: &'a mut Stream,
    shared: &'a mut Shared,
}

impl<'a> Conn<'a> {
    /// Follow the operation with `settle`.
    pub fn new(key: Key, owner: Owner, stream: &'a mut Stream, shared: &'a mut Shared) -> Self {
        shared.is_visit_over = false;
        Self { key, owner, stream, shared }
    }

    fn id(&self) -> StreamId {
        StreamId(self.key)
    }

    fn token(&self) -> Token {
        Token::Stream(self.key.index())
    }

    fn check_open(&self) -> Result<(), Error> {
        if self.stream.is_open() { Ok(()) } else { Err(Error::gone(self.id())) }
    }

    /// For what the stream's state does not show: an event of the OS, new output, or new rules for its input.
    fn schedule(&mut self, work: Work) {
        let is_under_way = matches!(work, Work::Read) && self.shared.visiting == Some(self.key);
        if !self.stream.has_ended() && !is_under_way {
            self.shared.work.add(work, self.key, &mut self.stream.state);
        }
    }

    pub fn settle(&mut self) {
        if self.stream.rare.is_some() {
            self.settle_holds();
            timeouts::arm(self);
            self.stream.rare.take_if(|rare| rare.is_blank());
        }
        let stream = &mut *self.stream;
        stream.note_if_steady();
        if stream.state.assign(Flags::DELIVERED, stream.state.delivers()) && stream.state.delivers() {
            self.schedule(Work::Read);
        }
        if self.stream.state.has(Flags::EVENTS) && self.owner.is_some() {
            self.shared.work.add(Work::Event, self.key, &mut self.stream.state);
        }
        if self.has_backlog_to_send() {
            self.schedule(Work::Backlog);
        }

        let stream = &mut *self.stream;
        // A socket that is paused on arrival must have been in the poller, or no reset would be reported.
        let is_arriving = stream.state.has(Flags::ARRIVAL) && !stream.kind.is_connecting();
        let read = (stream.reads() || is_arriving) && !stream.state.has_socket_eof();
        let write = stream.is_blocked() || stream.kind.is_connecting();
        let is_new = stream.state.assign(Flags::WATCHES_READ, read) | stream.state.assign(Flags::WATCHES_WRITE, write);
        if is_new
            && !stream.has_ended()
            && stream.kind.has_descriptor()
            && let Err(error) = self.shared.driver.watch(self.token(), Interest { read, write })
        {
            self.fail(Error::io("cannot watch the socket", error), CloseMode::Reset);
            self.settle();
        }
    }

    /// Notes readiness in the stream itself, before any callback runs, so that no event can outlive its stream.
    pub fn on_ready(&mut self, readable: Readable, writable: bool) {
        if self.stream.kind.is_connecting() || self.stream.has_ended() {
            return self.dial(|connecting, dialler| connecting.check(readable, dialler));
        }
        self.stream.state.note_readable(readable);
        if readable != Readable::No && self.stream.reads() {
            self.schedule(Work::Read);
        } else if readable == Readable::UntilBlocked || readable != Readable::No && writable {
            timeouts::check_for_reset(self);
        }
        if writable && self.stream.state.take(Flags::FULL) {
            self.schedule(Work::Backlog);
        }
    }

    pub fn on_deadline(&mut self, now: Moment) {
        timeouts::expire(self, now);
    }

    /// How many bytes the OS has taken but the peer has not.
    fn in_transit(&self) -> usize {
        self.stream.kind.in_transit(&self.shared.driver, self.token())
    }
}

/// Its start, and its options.
impl Conn<'_> {
    /// The stream has a socket that is ready for use, and `unread` input from another loop.
    pub fn begin(&mut self, unread: &[u8], layers: &[LayerFactory]) {
        self.stream.codec.save(0, unread, &self.shared.pool);
        self.apply_options(None);
        self.add_layers(layers);
    }

    /// A pipe may have had input before it was watched.
    pub fn begin_pipe(&mut self) {
        self.apply_options(None);
        self.schedule(Work::Read);
    }

    /// It is the input of a child process. With `waits`, its close waits for that child however slow it is, since a
    /// pipe has no reset to show that the input was cut short.
    pub fn lead_to_child(&mut self, outputs: Vec<Key>, waits: bool) {
        let settings = Arc::make_mut(&mut self.stream.settings);
        settings.is_outbound = true;
        settings.peers_outputs = outputs;
        if waits {
            settings.options.flush_timeout = Duration::MAX;
        }
    }

    /// What has inherited the child's input may never read it.
    pub fn outlive_child(&mut self) {
        if self.stream.options().flush_timeout == Duration::MAX {
            Arc::make_mut(&mut self.stream.settings).options.flush_timeout = StreamOptions::new().flush_timeout;
            self.stream.note_progress(&self.shared.clock);
            self.stream.rare().rearm();
        }
    }

    pub fn begin_connecting(&mut self, layers: &[LayerFactory]) {
        self.add_layers(layers);
        if self.stream.is_open() {
            self.dial(Connecting::start);
        }
    }

    pub fn on_resolved(&mut self, addresses: io::Result<Vec<SocketAddr>>) {
        self.dial(|connecting, dialler| connecting.on_resolved(addresses, dialler));
    }

    /// Takes a step of connecting, if that is under way.
    fn dial(&mut self, step: impl FnOnce(&mut Connecting, &Dialler<'_>) -> Attempt) {
        let Shared { driver, remote, clock, .. } = &*self.shared;
        let options = self.stream.settings.socket();
        let has_ended = self.stream.has_ended();
        let (Kind::Connecting(connecting), false) = (&mut self.stream.kind, has_ended) else { return };
        match step(connecting, &Dialler { driver, remote, stream: self.key, options, now: &|| clock.now() }) {
            // Allocate the `Rare` part, which keeps the stream's deadline.
            Attempt::Waiting => _ = self.stream.rare(),
            Attempt::NewSocket => {
                self.stream.rare();
                self.stream.state.take(Flags::WATCHES_WRITE);
            }
            Attempt::Connected(peer, readable) => self.on_connected(peer, readable),
            Attempt::Failed(error) => self.fail(error, CloseMode::Fin),
        }
    }

    fn on_connected(&mut self, peer: Option<SocketAddr>, readable: Readable) {
        self.stream.kind = Kind::connected(self.stream.settings.transport, peer);
        self.stream.state.take(Flags::FULL);
        self.stream.state.note_readable(readable);
        self.stream.note_progress(&self.shared.clock);
        self.apply_options(None);
        if self.stream.is_open() {
            self.stream.state.set(Flags::CONNECTED);
        }
        self.start_layers();
        self.schedule(Work::Flush);
        self.schedule(Work::Read);
    }

    /// A layer has learnt whom a proxy in front speaks for.
    #[cold]
    fn set_proxied_peer(&mut self, address: SocketAddr) {
        if self.stream.has_ended() || !self.stream.kind.is_socket() {
            return;
        }
        let Stream { settings, kind, .. } = &mut *self.stream;
        settings.leave_address_limit(mem::replace(kind, Kind::connected(settings.transport, Some(address))).peer());
        if settings.proxied_limit.is_some() {
            let settings = Arc::make_mut(settings);
            settings.address_limit = settings.proxied_limit.take();
        }
        if !settings.admits(Some(address)) {
            Arc::make_mut(settings).address_limit = None;
            let refusal = Error::new(ErrorKind::Protocol, format_args!("{} has too many connections", address.ip()));
            self.discard_output();
            self.fail(refusal, CloseMode::Fin);
        }
    }

    pub fn configure(&mut self, change: impl FnOnce(StreamOptions) -> StreamOptions) -> Result<(), Error> {
        if self.owner.is_none() {
            return Err(Error::gone(self.id()));
        }
        let options = change(self.stream.options().clone());
        if options == *self.stream.options() {
            return Ok(());
        }
        let old_socket = self.stream.settings.socket();
        let mut socket = options.socket_for(self.stream.settings.transport);
        if !self.stream.has_ended() && self.stream.kind.has_descriptor() && socket != old_socket {
            // `None` would leave the old one in force.
            socket.delivery_timeout = socket.delivery_timeout.or(old_socket.delivery_timeout.map(|_| Duration::MAX));
            let configured = self.shared.driver.configure(self.token(), &socket);
            configured.map_err(|error| Error::io(format_args!("cannot configure {}", self.id()), error))?;
        }
        let old = mem::replace(&mut Arc::make_mut(&mut self.stream.settings).options, options);
        self.apply_options(Some(&old));
        self.leave_old_limits(&old);
        self.apply_task_limit();
        Ok(())
    }

    /// Starts the timeouts that differ from those in `old`, and the rates.
    fn apply_options(&mut self, old: Option<&StreamOptions>) {
        let options = self.stream.options();
        let StreamOptions { idle_timeout, read_timeout, flush_timeout, handshake_timeout, stall_time, .. } = *options;
        let has_rate = options.byte_rate.is_some() || options.frame_rate.is_some();
        if self.stream.rare.is_none() && idle_timeout.min(read_timeout) == Duration::MAX && !has_rate {
            return;
        }
        let is_ending = !self.stream.is_open() || self.stream.load().is_some_and(|load| load.awaits_answers());
        let queued = self.stream.queued();
        let clock = &self.shared.clock;
        let rare = self.stream.rare();
        rare.rearm();
        if old.is_none_or(|old| old.idle_timeout != idle_timeout) {
            // The flush timeout counts from the same moment.
            if idle_timeout != Duration::MAX && !(is_ending && flush_timeout < idle_timeout) {
                rare.progress.restart(clock.now());
            } else if !is_ending {
                rare.progress = Default::default();
            }
        }
        if is_ending && old.is_some_and(|old| old.flush_timeout != flush_timeout) {
            rare.progress.restart(clock.now());
        }
        if rare.handshake_start.is_set() && old.is_some_and(|old| old.handshake_timeout != handshake_timeout) {
            rare.handshake_start = clock.now();
        }
        if old.is_none_or(|old| old.read_timeout != read_timeout) {
            rare.silence = (read_timeout != Duration::MAX).then(Silence::default);
        }
        if let Some(pressure) = &mut rare.pressure {
            pressure.change_stall_time(stall_time, queued, || clock.now());
        }
        rare.usage = has_rate.then(|| rare.usage.take().unwrap_or_default());
        if let Some(usage) = &mut rare.usage {
            usage.resume();
            self.shared.has_rates = true;
        }
    }
}

/// Its owner, and what that is told.
impl Conn<'_> {
    pub fn note_adopted(&mut self) -> Result<(), Error> {
        self.check_open()?;
        self.stream.state.take(Flags::NO_ON_WRITE | Flags::PAUSED);
        self.stream.state.set(Flags::ADOPTED);
        // The former owner's answer to the EOF must not close the stream before the new one has answered.
        let has_eof = self.stream.state.has(Flags::INPUT_FINISHED);
        if let Some(load) = self.stream.rare.as_mut().and_then(|rare| rare.load.as_mut())
            && has_eof
            && load.awaits_answers()
        {
            load.await_answers(Moment::NEVER);
            self.stream.state.take(Flags::INPUT_FINISHED);
        }
        Ok(())
    }

    pub fn note_no_on_write(&mut self) {
        // A future is woken by the same event.
        if self.stream.codec.future().is_none() {
            self.stream.state.set(Flags::NO_ON_WRITE);
        }
    }

    /// Tells the owner of an error that ends nothing.
    fn report_error(&mut self, error: Error) {
        if self.owner.is_none() || self.stream.rare().errors.len() == MOST_ERRORS {
            return log::info!("{}: {error}", self.id());
        }
        self.stream.rare().errors.push_back(error);
        self.stream.state.set(Flags::ERROR);
    }

    fn take_error(&mut self) -> Option<Error> {
        let errors = &mut self.stream.rare.as_mut()?.errors;
        self.stream.state.assign(Flags::ERROR, errors.len() > 1);
        errors.pop_front()
    }

    pub fn take_event(&mut self) -> Option<StreamEvent> {
        self.stream.state.take(Work::Event.flag() | Flags::CHANGED);
        let has_future = self.update_future();
        let event = if self.stream.state.take(Flags::ADOPTED) {
            StreamEvent::Adopted
        } else if self.stream.state.take(Flags::CONNECTED) {
            StreamEvent::Connected
        } else if let Some(error) = self.take_error() {
            StreamEvent::Error(error)
        } else {
            let is_written = self.stream.state.take(Flags::WRITTEN) && self.stream.queue.is_none();
            if self.stream.state.phase() >= Phase::Lingering {
                return self.owner.map(|_| StreamEvent::Closed(self.take_outcome()));
            }
            let is_due =
                is_written && (self.stream.state.take(Flags::OWES_ON_WRITE) || self.shared.driver.has_old_turns());
            return (is_due && self.stream.takes_writes() && !has_future).then_some(StreamEvent::Written);
        };
        // Other events, and input, may have been waiting behind this one.
        self.stream.state.set(Flags::CHANGED);
        self.schedule(Work::Read);
        Some(event)
    }

    /// Drops what only an owner has use for. Returns whether the stream has ended.
    pub fn forget_owner(&mut self) -> bool {
        while let Some(error) = self.take_error() {
            log::warn!("{}: {error}", self.id());
        }
        self.owner = None;
        self.set_program_memory(0);
        if self.stream.rare.as_mut().and_then(|rare| rare.failed_layers.take()).is_some() {
            self.set_layer_memory(0);
        }
        self.stream.state.take(Flags::ARRIVAL);
        self.stream.codec.set_framer(None);
        self.stream.has_ended()
    }
}
