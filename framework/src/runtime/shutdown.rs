//! A graceful shutdown, up to the end of its grace time:
//!
//! 1. The listeners close, and the messages that are waiting are delivered.
//! 2. Each handler gets `on_shutdown`. By default it then *drains*: its clients are read no more, but it runs on.
//! 3. Whenever no loop of the group has mail or work, the clients that have been answered are closed.
//! 4. Once nobody is being answered either, the draining handlers stop, the youngest first.
//!
//! At the *cutoff* it goes to the last step in any case, so that `on_stop` has time to save its state.

use super::actors::Stage;
use super::state::{Shutdown, State};
use crate::base::deadline::DeadlineKind;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::HandlerId;
use crate::base::table::Key;
use crate::mailbox::shared::Senders;
use crate::sync::lull::{Activity, Board, Lull, Membership};
use crate::sync::remote::{Notice, Remote};
use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The cutoff leaves this part of the grace time.
const LAST_PART: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Unbegun,
    /// The present turn has yet to be told of the time that is left.
    Begun,
    Backlogs,
    Draining,
    /// Threads that run no loop are refused, or one of them could keep a mailbox from ever draining.
    Sealed,
    PastCutoff,
    PastGrace,
}

pub(crate) struct Drain {
    grace: Duration,
    pub membership: Membership,
    step: Step,
    cutoff: Option<Instant>,
    /// The program has given up the grace time, so messages that this drops are no failure.
    is_cut_short: bool,
    /// Handlers that had messages at the start, and how many they will have taken after the last of those.
    backlogs: Vec<(Key, u64)>,
    /// By their serial numbers.
    handlers: BTreeMap<u64, Key>,
    /// Their clients.
    clients: Vec<Key>,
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
            backlogs: Vec::new(),
            handlers: BTreeMap::new(),
            clients: Vec::new(),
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
        self.drain.step = Step::Begun;
        self.driver.note_ending();
        self.listeners.close_for_shutdown();
    }

    /// Follows `shut_down`, once the callback that asked for it has returned.
    pub fn note_backlogs(&mut self) {
        self.drain.step = Step::Backlogs;
        let actors = self.actors.table();
        let with_mail = actors.keys_where(|_, actor| actor.mailbox.depth() > 0 && actor.will_run()).into_iter();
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
        self.announce_shutdown();
    }

    fn announce_shutdown(&mut self) {
        if self.drain.is_announced() {
            return;
        }
        self.drain.step = Step::Draining;
        for (handler, _) in mem::take(&mut self.drain.backlogs) {
            if self.actors.table().get(handler).is_some_and(|actor| actor.stage == Stage::AwaitingRestart) {
                self.report_lost_mail(handler, "the shutdown could not wait for a restart");
            }
        }
        self.actors.queue_shutdown_for_all();
    }

    /// Follows the handler's `on_shutdown`.
    pub fn note_warned(&mut self, handler: Key) {
        if self.actors.is_running(handler) && !self.drain.has(handler) {
            self.drain.continuing.push(handler);
        }
    }

    pub fn begin_draining(&mut self, handler: Key) {
        if self.shutdown == Shutdown::No {
            return self.actors.stop(handler);
        }
        if self.drain.handlers.insert(handler.serial(), handler).is_none() {
            for client in self.streams.clients_of(handler.index()).collect::<Vec<_>>() {
                self.drain_client(client);
            }
        }
        if self.drain.step >= Step::PastCutoff {
            self.stop_draining();
        }
    }

    /// A handler has got a stream during the shutdown.
    #[cold]
    pub fn note_new_stream(&mut self, stream: Key) {
        if self.streams.owner(stream).is_some_and(|owner| self.drain.has(self.actors.key_at(owner))) {
            self.drain_client(stream);
        }
    }

    fn drain_client(&mut self, stream: Key) {
        if self.streams.with(stream, |conn| conn.begin_draining()) == Some(true) {
            self.drain.clients.push(stream);
        }
    }

    /// Ends each turn. Returns whether to call it again, once the handlers have had `on_shutdown`.
    #[cold]
    pub fn advance_shutdown(&mut self) -> bool {
        if self.drain.step == Step::Backlogs {
            let actors = self.actors.table();
            let is_behind = |&(key, end): &(Key, u64)| actors.get(key).is_some_and(|a| a.mailbox.taken_in_all() < end);
            if !self.drain.backlogs.iter().any(is_behind) {
                self.announce_shutdown();
                return true;
            }
        }
        let activity = self.activity();
        if let Some(lull) = self.drain.membership.report(activity) {
            self.on_lull(lull);
        }
        let is_waiting = !self.drain.is_announced() || !self.drain.handlers.is_empty();
        if let Some(cutoff) = self.drain.cutoff.filter(|_| is_waiting) {
            self.deadlines.set_no_later_than(DeadlineKind::Cutoff, cutoff);
        }
        false
    }

    fn activity(&mut self) -> Activity {
        self.drain.clients.retain(|&client| self.streams.get(client).is_some_and(|stream| stream.is_open()));
        let is_answering = |&&client: &&Key| self.streams.with(client, |conn| conn.is_answering()) == Some(true);
        let answering = self.drain.clients.iter().filter(is_answering).count();
        Activity {
            has_mail: self.actors.mail_waiting() > 0 || !self.inbox.is_empty(),
            has_work: !self.drain.is_announced()
                || !self.is_settled()
                || !self.jobs.is_empty()
                || self.tasks.has_awaited(),
            is_serving: answering > 0 || self.has_continuing_server(),
            has_answered: answering < self.drain.clients.len(),
            has_draining: !self.drain.handlers.is_empty(),
        }
    }

    /// Such as an HTTP server, whose routes may yet ask a draining handler.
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
            Lull::OnlyMail if self.drain.step < Step::Sealed => {
                self.drain.step = Step::Sealed;
                for actor in self.drain.handlers.values().filter_map(|&handler| self.actors.table().get(handler)) {
                    actor.mailbox.admit_only(Senders::Loops);
                }
            }
            Lull::OnlyMail => {}
            Lull::OnlyClients => self.close_clients(false),
            Lull::Nothing => self.stop_draining(),
        }
    }

    fn close_clients(&mut self, is_answering: bool) {
        for &client in &self.drain.clients {
            if self.streams.with(client, |conn| conn.is_answering()) == Some(is_answering) {
                self.streams.command(client, |conn| conn.close_for_shutdown());
            }
        }
    }

    fn stop_draining(&mut self) {
        self.deadlines.remove(DeadlineKind::Cutoff, 0);
        self.close_clients(true);
        self.drain.clients = Vec::new();
        for handler in mem::take(&mut self.drain.handlers).into_values().rev() {
            self.actors.stop(handler);
        }
    }

    pub fn on_cutoff(&mut self) {
        self.announce_shutdown();
        self.drain.step = self.drain.step.max(Step::PastCutoff);
        self.stop_draining();
    }

    /// Whether a handler that is stopping still gets the messages that it has accepted.
    pub fn has_time_for_mail(&mut self) -> bool {
        if self.grace_deadline().is_some_and(|deadline| deadline <= self.driver.now()) {
            self.on_grace_end();
        }
        self.drain.step < Step::PastGrace
    }

    /// No more messages are delivered.
    pub fn on_grace_end(&mut self) {
        if self.drain.step == Step::PastGrace {
            return;
        }
        self.on_cutoff();
        self.drain.step = Step::PastGrace;
        let actors = self.actors.table();
        let is_receiving = |stage| matches!(stage, Stage::Running | Stage::Stopping);
        for key in actors.keys_where(|_, actor| is_receiving(actor.stage) && actor.mailbox.depth() > 0) {
            self.report_lost_mail(key, "the shutdown's grace time ended");
        }
    }

    fn report_lost_mail(&self, handler: Key, cause: &str) {
        let Some(actor) = self.actors.table().get(handler).filter(|actor| actor.mailbox.depth() > 0) else { return };
        let count = actor.mailbox.depth();
        let problem =
            format_args!("{cause}, with {count} of the messages for {} {} left", HandlerId(handler), actor.name);
        if self.drain.is_cut_short {
            log::warn!("{problem}");
        } else {
            self.inbox.remote.report_loss(Error::new(ErrorKind::ShutdownTimeout, problem));
        }
    }
}
