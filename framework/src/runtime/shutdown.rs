//! A graceful shutdown, up to the end of its grace time:
//!
//! 1. The listeners close, and the messages that are waiting are delivered.
//! 2. Each handler gets `on_shutdown`. By default it then *drains*: its clients are read no more, but it runs on.
//! 3. Whenever no loop of the group has mail or work, the clients that have been answered are closed.
//! 4. Once nobody is being answered either, the draining handlers stop, the youngest first. Those in the background
//!    outlast all others.
//!
//! At the *cutoff* it goes to the last step in any case, so that `on_stop` has time to save its state.

use super::actors::Stage;
use super::state::{Shutdown, State};
use crate::base::deadline::DeadlineKind;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::HandlerId;
use crate::base::table::Key;
use crate::mailbox::shared::Senders;
use crate::stream::{Origin, STALL_TIME};
use crate::sync::lull::{Activity, Board, Lull, Membership};
use crate::sync::remote::{Notice, Remote};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem};

/// The cutoff comes when `1 / LAST_PART` of the grace time is left.
const LAST_PART: u32 = 5;
/// The total time allowed for delivering messages after the grace time has ended. It is meant for messages sent from
/// `on_close` and `on_stop`, and the few that a busy handler always has queued. It does not cover a backlog.
const OVERTIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Unbegun,
    /// A recorded loop gets messages from outside only when it waits, so it takes one more turn first.
    Admitting,
    /// The present turn has yet to be told of the time that is left.
    Begun,
    Backlogs,
    Draining,
    PastCutoff,
}

/// What a shutdown needs at the end of a turn.
#[derive(PartialEq, Eq)]
pub(crate) enum Next {
    /// Another look, once the handlers have had `on_shutdown`.
    Again,
    Turn,
    Sleep,
}

/// Why a shutdown ends a stream.
pub(crate) enum Parting {
    /// It is closing. Its owner is told before any handler stops, and the loop flushes it alone.
    Client,
    Overdue,
}

pub(crate) struct Drain {
    grace: Duration,
    pub membership: Membership,
    step: Step,
    cutoff: Option<Instant>,
    /// The program has given up the grace time, so messages that this drops are no failure.
    is_cut_short: bool,
    overtime: Duration,
    /// A recorded loop has found nothing left, and has since waited once more.
    has_admitted_all: bool,
    /// At the end of the last turn.
    had_work: bool,
    /// The serial number of the first task that was started during the shutdown.
    first_task: u64,
    /// Handlers that had messages at the start, and how many they will have taken after the last of those.
    backlogs: Vec<(Key, u64)>,
    /// By their serial numbers.
    handlers: BTreeMap<u64, Key>,
    /// Their connections, and their other streams whose input has started tasks.
    clients: BTreeSet<Key>,
    /// Handlers that neither stopped nor began to drain in `on_shutdown`.
    continuing: Vec<Key>,
}

impl Drain {
    pub fn new(grace: Duration, board: Board, remote: Arc<Remote>) -> Self {
        Self {
            grace,
            membership: board.join(remote),
            step: Step::Unbegun,
            cutoff: None,
            is_cut_short: false,
            overtime: OVERTIME,
            has_admitted_all: false,
            had_work: false,
            first_task: 0,
            backlogs: Vec::new(),
            handlers: BTreeMap::new(),
            clients: BTreeSet::new(),
            continuing: Vec::new(),
        }
    }

    /// Whether a new handler gets `on_shutdown` straight after its start.
    pub fn is_announced(&self) -> bool {
        self.step > Step::Backlogs
    }

    #[inline]
    pub fn has_just_begun(&self) -> bool {
        self.step == Step::Begun
    }

    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// The loop has looked for events.
    #[inline]
    pub fn note_wait(&mut self) {
        if self.step == Step::Admitting {
            self.step = Step::Begun;
        }
    }

    /// The cutoff, until it has been acted on.
    pub fn cutoff(&self) -> Option<Instant> {
        self.cutoff.filter(|_| self.step < Step::PastCutoff)
    }

    fn has(&self, handler: Key) -> bool {
        self.handlers.contains_key(&handler.serial())
    }
}

impl State {
    pub fn shut_down(&mut self) {
        if self.shutdown != Shutdown::No {
            return;
        }
        self.inbox.remote.shut_down_all(Notice::Shutdown);
        let deadline = self.driver.now().checked_add(self.drain.grace);
        self.shutdown = Shutdown::Graceful { deadline };
        self.drain.cutoff = deadline.map(|deadline| deadline - self.drain.grace / LAST_PART);
        self.drain.step = if self.driver.is_recorded() { Step::Admitting } else { Step::Begun };
        self.drain.first_task = self.tasks.next_key().serial();
        self.driver.note_ending();
        self.listeners.close_for_shutdown();
    }

    /// Follows `shut_down`, once the callback that asked for it has returned.
    pub fn note_backlogs(&mut self) {
        self.drain.step = Step::Backlogs;
        let actors = self.actors.table();
        let with_mail = actors.keys_where(|actor| actor.mailbox.depth() > 0).into_iter();
        let place = |key| actors.get(key).map(|actor| (key, actor.mailbox.taken_in_all() + actor.mailbox.depth()));
        self.drain.backlogs = with_mail.filter_map(place).collect();
        if self.drain.backlogs.is_empty() {
            self.announce_shutdown();
        }
    }

    pub fn shut_down_now(&mut self) {
        self.shut_down();
        self.inbox.remote.shut_down_all(Notice::ShutdownNow);
        self.shutdown = Shutdown::Graceful { deadline: Some(self.driver.now()) };
        self.drain.is_cut_short = true;
        self.drain.overtime = Duration::ZERO;
        self.announce_shutdown();
    }

    fn announce_shutdown(&mut self) {
        if self.drain.is_announced() {
            return;
        }
        self.drain.step = Step::Draining;
        self.give_up_restarts();
        for (handler, end) in mem::take(&mut self.drain.backlogs) {
            let actor = self.actors.table().get(handler);
            if actor.is_some_and(|actor| actor.stage == Stage::Running && actor.mailbox.taken_in_all() < end) {
                self.drain.overtime = Duration::ZERO;
            }
        }
        self.actors.queue_shutdown_for_all();
    }

    fn give_up_restarts(&self) {
        for handler in self.actors.table().keys_where(|actor| actor.restart_time().is_some()) {
            self.report_lost_mail(handler, "the shutdown could not wait for a restart");
        }
    }

    /// Ends a loop that has only background handlers left, with or without a shutdown. The youngest goes first, since
    /// it may have been given an older one's address.
    #[cold]
    pub fn stop_background(&mut self) {
        self.give_up_restarts();
        self.actors.stop_all();
        let mut roots = Vec::from_iter(self.actors.table().keys_of(None));
        roots.sort_unstable();
        for root in roots.into_iter().rev() {
            self.actors.stop(root);
        }
    }

    /// Whether handlers are yet to get `on_shutdown`, or drain while there is mail or work that they may wait for.
    pub fn is_still_draining(&self) -> bool {
        let is_unannounced = self.shutdown != Shutdown::No && !self.drain.is_announced();
        is_unannounced || !self.drain.handlers.is_empty() && (self.has_mail() || self.has_work())
    }

    /// Whether the last of the work that a shutdown waits for has ended in this turn.
    pub fn has_just_drained(&self) -> bool {
        self.drain.had_work && !self.has_work()
    }

    fn has_mail(&self) -> bool {
        self.actors.mail_waiting() > 0 || !self.inbox.is_empty() || self.timers.has_deferred()
    }

    fn has_work(&self) -> bool {
        self.jobs.may_lead_to_callbacks() || self.tasks.awaited() > 0 || self.tasks.held_producers() > 0
    }

    /// Follows the handler's `on_shutdown`.
    pub fn note_warned(&mut self, handler: Key) {
        if self.actors.is_running(handler) && !self.drain.has(handler) {
            self.drain.continuing.push(handler);
        }
    }

    pub fn begin_draining(&mut self, handler: Key) {
        if self.shutdown == Shutdown::No || self.driver.has_old_turns() {
            return self.actors.stop(handler);
        }
        if self.drain.handlers.insert(handler.serial(), handler).is_none() {
            if let Some(actor) = self.actors.table().get(handler).filter(|actor| actor.stage == Stage::Running) {
                actor.mailbox.admit_only(Senders::Loops);
            }
            for stream in self.streams.keys_of(handler.index()) {
                self.drain_client(stream);
            }
            self.tasks.wake_producers(handler.index());
        }
        if self.drain.step >= Step::PastCutoff {
            self.stop_draining();
        }
    }

    #[cold]
    pub fn note_new_task(&mut self, origin: Option<Origin>) {
        self.drain.membership.note_work();
        if let Some(origin) = origin {
            self.note_new_stream(origin.stream);
        }
    }

    /// A handler has got a stream during the shutdown, or a stream has got a task.
    #[cold]
    pub fn note_new_stream(&mut self, stream: Key) {
        if self.streams.owner(stream).is_some_and(|owner| self.drain.has(self.actors.key_at(owner))) {
            self.drain_client(stream);
        }
    }

    fn drain_client(&mut self, stream: Key) {
        if self.streams.with(stream, |conn| conn.begin_draining()) == Some(true) {
            self.drain.clients.insert(stream);
        }
    }

    /// Ends each turn.
    #[cold]
    pub fn advance_shutdown(&mut self) -> Next {
        self.drain.had_work = self.has_work();
        if self.drain.step == Step::Admitting {
            return Next::Turn;
        }
        if self.drain.step == Step::Backlogs && !self.drain.backlogs.iter().any(|&backlog| self.is_behind(backlog)) {
            self.announce_shutdown();
            return Next::Again;
        }
        let activity = self.activity();
        let lull = self.drain.membership.report(activity);
        let has_admitted_all = mem::replace(&mut self.drain.has_admitted_all, lull == Some(Lull::Nothing));
        match lull {
            Some(Lull::Nothing) if self.driver.is_recorded() && !has_admitted_all => return Next::Turn,
            Some(lull) => self.on_lull(lull),
            None => {}
        }
        let is_waiting = !self.drain.is_announced() || !self.drain.handlers.is_empty();
        if let Some(cutoff) = self.drain.cutoff.filter(|_| is_waiting) {
            self.deadlines.set_no_later_than(DeadlineKind::Cutoff, cutoff);
        }
        // The clients that it has closed may cause no event.
        if lull.is_some() && activity.has_answered { Next::Turn } else { Next::Sleep }
    }

    /// Whether the handler has yet to take that many messages, and can before the cutoff.
    fn is_behind(&self, (handler, end): (Key, u64)) -> bool {
        let Some(actor) = self.actors.table().get(handler) else { return false };
        let is_in_time = |restart: Instant| self.drain.cutoff.is_none_or(|cutoff| restart < cutoff);
        let will_run = actor.stage != Stage::AwaitingRestart || actor.restart_time().is_some_and(is_in_time);
        will_run && actor.mailbox.taken_in_all() < end
    }

    fn activity(&mut self) -> Activity {
        self.drain
            .clients
            .retain(|&client| self.streams.with(client, |conn| conn.is_followed_by_shutdown()) == Some(true));
        let mut has_answered = false;
        let mut is_serving = self.has_continuing_server();
        for &client in &self.drain.clients {
            let Some(stream) = self.streams.get(client) else { continue };
            let is_answering = self.is_answering(client);
            has_answered |= stream.is_accepted() && !is_answering;
            is_serving |= is_answering || stream.is_uploading();
        }
        Activity {
            has_mail: self.has_mail(),
            has_work: !self.drain.is_announced() || !self.is_settled() || self.has_work(),
            is_serving,
            has_answered,
            has_draining: self.drain.handlers.values().any(|&handler| self.actors.is_in_foreground(handler)),
        }
    }

    fn is_answering(&self, client: Key) -> bool {
        self.streams.get(client).is_some_and(|stream| stream.is_answering(self.has_on_write(client)))
    }

    /// An outbound connection stays until its handler stops, since others may yet need it.
    fn is_answered(&self, client: Key) -> bool {
        self.streams.get(client).is_some_and(|stream| stream.is_accepted()) && !self.is_answering(client)
    }

    /// Whether a handler that kept running after `on_shutdown` still has clients. An example is an HTTP server, whose
    /// routes may yet send requests to a draining handler.
    fn has_continuing_server(&mut self) -> bool {
        while let Some(&handler) = self.drain.continuing.last() {
            if self.actors.is_in_foreground(handler)
                && !self.drain.has(handler)
                && self.streams.clients_of(handler.index()).next().is_some()
            {
                return true;
            }
            self.drain.continuing.pop();
        }
        false
    }

    pub fn on_lull(&mut self, lull: Lull) {
        match lull {
            Lull::OnlyClients => self.close_clients(false, Self::is_answered),
            Lull::Nothing => self.stop_draining(),
        }
    }

    fn close_clients(&mut self, are_unfinished: bool, is_chosen: impl Fn(&Self, Key) -> bool) {
        let chosen = Vec::from_iter(self.drain.clients.iter().copied().filter(|&client| is_chosen(self, client)));
        // All close before any owner is told, since what an `on_close` writes must not make another look unanswered.
        for client in chosen {
            self.drain.clients.remove(&client);
            self.streams.command(client, |conn| conn.close_for_shutdown(are_unfinished));
            self.streams_to_end.push_back((client, Parting::Client));
        }
    }

    fn stop_draining(&mut self) {
        self.deadlines.remove(DeadlineKind::Cutoff, 0);
        self.close_clients(true, Self::is_answering);
        self.drain.clients.clear();
        let is_early =
            |_: &u64, handler: &mut Key| !self.actors.is_running(*handler) || self.actors.is_in_foreground(*handler);
        let mut handlers = Vec::from_iter(self.drain.handlers.extract_if(.., is_early));
        if self.drain.step >= Step::PastCutoff {
            handlers.splice(..0, mem::take(&mut self.drain.handlers));
        }
        for (_, handler) in handlers.into_iter().rev() {
            self.actors.stop(handler);
        }
    }

    pub fn on_cutoff(&mut self) {
        self.announce_shutdown();
        self.drain.step = Step::PastCutoff;
        if let count @ 1.. = self.tasks.awaited() {
            log::warn!("the shutdown can wait no longer, with {count} of the handlers' requests unfinished");
        }
        if let count @ 1.. = self.tasks.held_producers() {
            log::warn!("the shutdown can wait no longer, with {count} of the producers held back by a full queue");
        }
        self.cut_uploads_short();
        self.stop_draining();
    }

    /// The loop cannot tell which connection a task will write to, so a busy handler may be uploading on any.
    fn cut_uploads_short(&mut self) {
        let handlers = self.drain.handlers.values().map(|handler| handler.index());
        let busy = BTreeSet::from_iter(handlers.filter(|&handler| self.tasks.is_busy(handler, self.drain.first_task)));
        self.close_clients(true, |state, client| {
            let is_busy = state.streams.owner(client).is_some_and(|owner| busy.contains(&owner));
            let Some(stream) = state.streams.get(client) else { return false };
            let is_writable = stream.is_dialled() && stream.takes_writes();
            is_busy && is_writable || stream.is_uploading()
        });
    }

    /// Call this before delivering one of a stopping handler's last messages. Returns the current time, for
    /// `charge_overtime`. If no time is left, reports the remaining messages as lost and returns `None`.
    pub fn begin_last_message(&mut self, handler: Key) -> Option<Instant> {
        let now = self.driver.now();
        if self.grace_deadline().is_some_and(|deadline| deadline <= now) && self.drain.overtime.is_zero() {
            self.report_lost_mail(handler, "the shutdown's grace time ended");
            return None;
        }
        Some(now)
    }

    pub fn charge_overtime(&mut self, start: Instant) {
        if let Some(deadline) = self.grace_deadline() {
            let late = self.driver.now().saturating_duration_since(start.max(deadline));
            self.drain.overtime = self.drain.overtime.saturating_sub(late);
        }
    }

    fn report_lost_mail(&self, handler: Key, cause: &str) {
        let Some(actor) = self.actors.table().get(handler).filter(|actor| actor.mailbox.depth() > 0) else { return };
        let count = actor.mailbox.depth();
        let id = HandlerId(handler);
        self.report_lost_work(format_args!("{cause}, with {count} of the messages for {id} {} left", actor.name));
    }

    /// For a pump, in place of `abandon_jobs`. Each file job that waits for another takes a frame of the host's, however
    /// quick the disk is, so they get one second more, and another for as long as they advance.
    pub fn extend_grace_for_files(&mut self) -> bool {
        let extends = self.jobs.take_file_progress() && !self.drain.is_cut_short;
        if extends {
            self.shutdown = Shutdown::Graceful { deadline: Some(self.driver.now() + STALL_TIME) };
        }
        extends
    }

    /// The grace time has ended, and so have the handlers.
    pub fn abandon_jobs(&mut self) {
        let waiting = self.jobs.waiting();
        self.jobs.abandon_detached();
        if waiting > 0 {
            self.report_lost_work(format_args!(
                "the shutdown's grace time ended, with {waiting} of the jobs unstarted"
            ));
        }
    }

    fn report_lost_work(&self, problem: fmt::Arguments<'_>) {
        if self.drain.is_cut_short {
            log::warn!("{problem}");
        } else {
            self.inbox.remote.report_loss(Error::new(ErrorKind::ShutdownTimeout, problem));
        }
    }
}
