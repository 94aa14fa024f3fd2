//! All of a loop but its handlers: what a `Context` borrows while a handler is borrowed beside it.

use super::actors::{Actor, Actors, OnWrite};
use super::diagnostics::Meter;
use super::dyn_handler::{DynHandler, Factory, HandlerCell};
use super::handle::Handle;
use super::handler::Handler;
use super::recorded::Tape;
use super::restart::{Restart, Supervision};
use super::shutdown::{Drain, Parting};
use super::trim::Trim;
use crate::base::deadline::Deadlines;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::HandlerId;
use crate::base::table::{Key, Owner, fit_queue};
use crate::driver::replay;
use crate::driver::{CloseMode, SharedDriver};
use crate::mailbox::queue::Mailbox;
use crate::mailbox::shared::MailboxShared;
use crate::mailbox::sizes::Sizes;
use crate::runtime::config::Config;
use crate::source::clock::Clock;
use crate::source::congested::Congested;
use crate::source::file::Files;
use crate::source::job::Jobs;
use crate::source::listener::Listeners;
use crate::source::outbound::Outbound;
use crate::source::process::Processes;
use crate::source::quic::QuicSource;
use crate::source::requests::Requests;
use crate::source::signal::Signals;
use crate::source::task::Tasks;
use crate::source::timer::Timers;
use crate::source::watch::Watches;
use crate::stream::Streams;
use crate::stream::{CloseReason, Extensions};
use crate::sync::pulse::Pulse;
use crate::sync::remote::Inbox;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shutdown {
    No,
    /// What is left at the deadline is aborted.
    Graceful {
        deadline: Option<Instant>,
    },
}

pub(crate) struct State {
    pub driver: SharedDriver,
    pub inbox: Inbox,
    pub deadlines: Deadlines,
    pub actors: Actors,
    pub streams: Streams,
    pub listeners: Listeners,
    /// After the streams, so that it is dropped later and can tell their peers.
    pub quic: QuicSource,
    pub timers: Timers,
    pub signals: Signals,
    pub processes: Processes,
    pub watches: Watches,
    /// Handlers that get `on_before_sleep`.
    pub sleep_watchers: BTreeSet<Key>,
    pub tasks: Tasks,
    pub requests: Requests,
    pub outbound: Outbound,
    pub congested: Congested,
    pub jobs: Jobs,
    pub files: Files,
    pub clock: Clock,
    pub random: fastrand::Rng,
    /// Loops of the same group that this one's background handlers are to outlast.
    pub peers_running: usize,
    /// Handlers that are yet to be started.
    pub pending_start: VecDeque<(Key, Box<dyn DynHandler>)>,
    pub shutdown: Shutdown,
    /// The handler that began it, if one did.
    pub shut_down_by: Option<HandlerId>,
    /// Those that a shutdown is yet to end.
    pub streams_to_end: VecDeque<(Key, Parting)>,
    pub meter: Meter,
    pub pulse: Arc<Pulse>,
    /// Its place in its group.
    pub index: usize,
    pub(super) trim: Trim,
    pub drain: Drain,
    pub tape: Tape,
    notes_writes: bool,
}

impl State {
    pub fn new(driver: SharedDriver, tape: Tape, config: &Config) -> Self {
        let pulse = Arc::new(Pulse::new(config.board.is_some()));
        let inbox = Inbox::new(driver.waker(), driver.is_simulated());
        if let Some(journal) = driver.journal() {
            inbox.remote.set_outside(journal.attach(inbox.remote.shutdown_waker()));
        }
        let random = fastrand::Rng::with_seed(driver.seed());
        let deadlines = Deadlines::new(driver.now());
        Self {
            actors: Actors::new(),
            streams: Streams::new(
                driver.clone(),
                inbox.remote.clone(),
                deadlines.clone(),
                config.limits.write,
                config.memory_budget(driver.is_simulated() || driver.is_recorded()),
                random.clone().fork(),
            ),
            listeners: Listeners::new(driver.clone(), inbox.remote.clone(), deadlines.clone()),
            quic: QuicSource::new(driver.clone(), deadlines.clone()),
            timers: Timers::new(deadlines.clone()),
            signals: Signals::new(driver.clone()),
            processes: Processes::new(driver.clone(), inbox.remote.clone(), deadlines.clone()),
            watches: Watches::new(driver.clone()),
            sleep_watchers: BTreeSet::new(),
            tasks: Tasks::new(),
            requests: Requests::new(driver.clone(), deadlines.clone()),
            outbound: Outbound::new(driver.clone(), deadlines.clone()),
            congested: Congested::new(driver.clone(), deadlines.clone()),
            files: Files::new(),
            jobs: Jobs::new(driver.clone(), inbox.remote.clone(), deadlines.clone(), config.jobs),
            clock: Clock::new(driver.time_source(), deadlines.clone()),
            random,
            peers_running: 0,
            pending_start: VecDeque::new(),
            shutdown: Shutdown::No,
            shut_down_by: None,
            streams_to_end: VecDeque::new(),
            meter: Meter::new(config.measures_time.then(|| driver.now())),
            trim: Trim::default(),
            pulse,
            index: config.index,
            drain: Drain::new(config.grace, config.board.clone().unwrap_or_default(), inbox.remote.clone()),
            notes_writes: tape.is_present() || driver.is_recorded(),
            deadlines,
            inbox,
            driver,
            tape,
        }
    }

    /// Whether it is recorded or replayed, by its handlers or as a whole. One branch tells, since every write asks.
    #[inline(always)]
    pub fn notes_writes(&self) -> bool {
        replay::IS_BUILT && self.notes_writes
    }

    pub fn spawn<H: Handler<M> + ?Sized, M: 'static>(&mut self, parent: Owner, handler: Box<H>) -> Handle<H, M> {
        self.add(parent, handler, None, None)
    }

    pub fn supervise<H: Handler<M>, M: 'static>(
        &mut self,
        parent: Owner,
        policy: &Restart,
        mut factory: impl FnMut() -> H + 'static,
    ) -> Handle<H, M> {
        let first = Box::new(factory());
        let supervision = Box::new(Supervision::new(policy, self.driver.now()));
        self.add(parent, first, Some(Box::new(move || Box::new(factory()))), Some(supervision))
    }

    fn add<H: Handler<M> + ?Sized, M: 'static>(
        &mut self,
        parent: Owner,
        handler: Box<H>,
        factory: Option<Factory<H>>,
        supervision: Option<Box<Supervision>>,
    ) -> Handle<H, M> {
        let shared = MailboxShared::new(HandlerId(self.actors.table().next_key()), self.inbox.remote.clone());
        let sizes = handler.message_size().map(|size_of| Sizes::new(size_of, self.streams.memory_budget().clone()));
        let mailbox = Mailbox::new(
            shared,
            handler.mailbox_limit(),
            sizes,
            self.inbox.local_wakeups.clone(),
            self.driver.journal(),
        );
        let key =
            self.actors.insert::<H>(parent, mailbox.sender().shared.clone(), supervision, handler.isolates_panics());
        self.pulse.name_handler(key.index(), self.actors.name_at(key.index()));
        let cell = HandlerCell::new(handler, factory, mailbox);
        let handle = Handle::new(cell.address.clone());
        self.pending_start.push_back((key, self.tape.wrap::<H>(key, Box::new(cell))));
        if self.drain.is_announced() {
            self.actors.queue_shutdown(key);
        }
        handle
    }

    /// If this comes before `on_close`, the jobs that such a handler starts there are finished, as are those of `on_stop`.
    pub fn stop_tied_handlers(&mut self, stream: Key) {
        for &handler in self.streams.extensions(stream).map_or(&[][..], Extensions::tied_handlers) {
            self.actors.stop(handler);
        }
    }

    /// The stream's owner has had its last callback for it.
    pub fn disown(&mut self, stream: Key) {
        if self.streams.get(stream).is_some_and(|stream| stream.kind().is_pipe()) {
            self.processes.recheck();
        }
        self.stop_tied_handlers(stream);
        let tied = self.streams.disown(stream);
        for timer in tied.timers {
            self.timers.cancel(timer);
        }
    }

    /// Follows the removal of a handler.
    pub fn fit_owners(&mut self) {
        let extent = self.actors.table().extent();
        self.streams.fit_owners(extent);
        self.listeners.fit_owners(extent);
        self.timers.fit_owners(extent);
        self.tasks.fit_owners(extent);
        self.files.fit_owners(extent);
        self.processes.fit_owners(extent);
        self.watches.fit_owners(extent);
        self.pulse.fit_names(extent);
        fit_queue(&mut self.pending_start);
        fit_queue(&mut self.inbox.local_wakeups.borrow_mut());
    }

    pub fn owner(&self, stream: Key) -> Option<&Actor> {
        self.actors.table().get(self.actors.key_at(self.streams.owner(stream)?))
    }

    pub fn owner_mut(&mut self, stream: Key) -> Option<&mut Actor> {
        let owner = self.actors.key_at(self.streams.owner(stream)?);
        self.actors.get_mut(owner)
    }

    pub fn has_sound_owner(&self, stream: Key) -> bool {
        self.owner(stream).is_some_and(|owner| owner.failure_kind().is_none())
    }

    /// Whether its owner may go on with a reply from `on_write`, going by what that has done for any stream.
    pub fn has_on_write(&self, stream: Key) -> bool {
        self.owner(stream).is_some_and(|owner| owner.on_write != OnWrite::Nothing)
    }

    pub fn abort_overdue_stream(&mut self, stream: Key) {
        let reason = || CloseReason::Failed(Error::new(ErrorKind::ShutdownTimeout, "the shutdown's grace time ended"));
        self.streams.with(stream, |conn| {
            if !self.drain.is_cut_short() {
                conn.note_late_finish();
            }
            conn.warn_if_undelivered();
            conn.end_for(reason, CloseMode::Reset);
        });
    }

    pub fn grace_deadline(&self) -> Option<Instant> {
        match self.shutdown {
            Shutdown::Graceful { deadline } if !self.is_finished() => deadline,
            _ => None,
        }
    }

    /// False only if there is no `next_deadline`.
    #[inline(always)]
    pub fn has_deadlines(&self) -> bool {
        !self.deadlines.is_empty() || self.shutdown != Shutdown::No
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match (self.deadlines.next(), self.grace_deadline()) {
            (Some(next), Some(grace)) => Some(next.min(grace)),
            (next, grace) => next.or(grace),
        }
    }

    /// No handler is waiting to be started, warned or stopped, and no stream to be aborted or freed.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        // One branch for all the queues, since this follows every callback.
        let queued = self.pending_start.len() | self.streams_to_end.len() | self.streams.waiting_to_be_freed();
        (queued | self.actors.unsettled()) == 0 && !self.actors.is_stopping_all() && !self.drain.has_just_begun()
    }

    /// Only background handlers are left, or none, and they have nothing to outlast.
    #[inline(always)]
    pub fn only_background_is_left(&self) -> bool {
        self.actors.foreground() == 0 && self.has_nothing_to_outlast()
    }

    #[cold]
    fn has_nothing_to_outlast(&self) -> bool {
        // A background handler may always have an operation on a file under way.
        let has_jobs = self.jobs.detached() > if self.actors.is_empty() { 0 } else { self.jobs.in_background() };
        self.streams.first_of(None).is_none() && self.peers_running == 0 && !has_jobs && !self.is_still_draining()
    }

    pub fn is_finished(&self) -> bool {
        self.actors.is_empty() && self.streams.is_empty() && self.jobs.detached() == 0
    }
}
