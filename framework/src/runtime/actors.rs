//! Handlers' places in the family, and their way from start to stop. The handlers themselves are kept by `turn`.

use super::restart::Supervision;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::HandlerId;
use crate::base::table::{Index, Key, Owner, Table, fit_queue};
use crate::mailbox::shared::MailboxShared;
use std::any::{TypeId, type_name};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// From this many waiting messages on, the results of jobs overtake them.
const LONG_BACKLOG: u64 = 64;

/// What a handler takes next.
pub(crate) enum Intake {
    Mail,
    /// That of this task, out of its turn.
    Result(Key),
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Running,
    /// Its children are being stopped.
    Stopping,
    /// Its streams are being closed. Those from `newer` on were opened meanwhile, and get no `on_close`: a handler that
    /// reconnects from there would never be done.
    Closing {
        newer: Key,
    },
    /// It gets no more callbacks.
    Stopped,
    /// It gets no more callbacks, and its streams are aborted.
    Panicked,
    /// It has failed and owns nothing but its mailbox, and the timer that will restart it.
    AwaitingRestart,
}

pub(crate) struct Actor {
    pub name: &'static str,
    pub kind: TypeId,
    pub mailbox: Arc<MailboxShared>,
    pub stage: Stage,
    pub failure: Option<Error>,
    /// That of an ancestor, which it is stopped for.
    inherited_failure: Option<ErrorKind>,
    /// Present for as long as a failure may lead to a restart.
    pub supervision: Option<Box<Supervision>>,
    /// It is in `Actors::mail`.
    has_mail: bool,
    /// Tasks whose results may overtake its messages, in order. Some may have been delivered in their turn.
    results: VecDeque<Key>,
    /// How many more messages it gets, once it is stopping with its loop.
    pub last_messages: Option<u64>,
    /// It is top-level, and the loop runs on for its sake.
    pub keeps_loop_alive: bool,
    pub isolates_panics: bool,
    pub on_write: OnWrite,
}

/// What a handler's `on_write` has turned out to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnWrite {
    Unknown,
    /// It is the default one.
    Nothing,
    /// It has written to its stream, or started a task.
    Continues,
}

impl Actor {
    /// `None` unless it waits for a restart that will come.
    pub fn restart_time(&self) -> Option<Instant> {
        self.supervision.as_ref().filter(|_| self.stage == Stage::AwaitingRestart)?.restart_time
    }

    /// What keeps it from finishing its replies.
    pub fn failure_kind(&self) -> Option<ErrorKind> {
        self.failure.as_ref().map(Error::kind).or(self.inherited_failure)
    }

    /// False if it was on its way already.
    fn begin_teardown(&mut self) -> bool {
        self.stage = match self.stage {
            Stage::Running => Stage::Stopping,
            Stage::AwaitingRestart => Stage::Stopped,
            _ => return false,
        };
        true
    }
}

pub(crate) struct Actors {
    /// A handler's owner is its parent.
    table: Table<Actor>,
    /// Handlers to tear down, the front one first.
    stopping: VecDeque<Key>,
    /// Handlers that are yet to get `on_shutdown`, the last one first.
    pending_shutdown: Vec<Key>,
    /// Every top-level handler that has a lower serial number is to be stopped, one after another.
    stops_before: Option<u64>,
    mail: VecDeque<Key>,
    foreground: usize,
}

impl Actors {
    pub fn new() -> Self {
        Self {
            table: Table::new(),
            stopping: VecDeque::new(),
            pending_shutdown: Vec::new(),
            stops_before: None,
            mail: VecDeque::new(),
            foreground: 0,
        }
    }

    /// `mailbox` must be for the table's next key.
    pub fn insert<H: ?Sized + 'static>(
        &mut self,
        parent: Owner,
        mailbox: Arc<MailboxShared>,
        supervision: Option<Box<Supervision>>,
        isolates_panics: bool,
    ) -> Key {
        let name = type_name::<H>();
        let kind = TypeId::of::<H>();
        let stage = Stage::Running;
        let keeps_loop_alive = parent.is_none();
        self.foreground += usize::from(keeps_loop_alive);
        let actor = Actor {
            name,
            kind,
            on_write: OnWrite::Unknown,
            mailbox,
            stage,
            failure: None,
            inherited_failure: None,
            supervision,
            has_mail: false,
            results: VecDeque::new(),
            last_messages: None,
            keeps_loop_alive,
            isolates_panics,
        };
        self.table.insert(parent, actor)
    }

    /// Returns its parent, and its failure.
    pub fn remove(&mut self, key: Key) -> (Owner, Option<Error>) {
        self.run_in_background(key);
        self.table.fit_owners(self.table.extent());
        for queue in [&mut self.stopping, &mut self.mail] {
            fit_queue(queue);
        }
        (self.table.owner(key), self.table.remove(key).and_then(|actor| actor.failure))
    }

    pub fn table(&self) -> &Table<Actor> {
        &self.table
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Actor> {
        self.table.get_mut(key)
    }

    pub fn key_at(&self, index: Index) -> Key {
        self.table.key_at(index).expect("whatever a handler owns ends before the handler does")
    }

    pub fn isolates_panics(&self, index: Index) -> bool {
        self.table.get(self.key_at(index)).is_some_and(|actor| actor.isolates_panics)
    }

    /// The handler's type.
    pub fn name_at(&self, index: Index) -> &'static str {
        self.table.get(self.key_at(index)).map_or("", |actor| actor.name)
    }

    #[inline]
    pub fn is_running(&self, key: Key) -> bool {
        self.table.get(key).is_some_and(|actor| actor.stage == Stage::Running)
    }

    #[inline]
    pub fn next_intake(&mut self, key: Key) -> Intake {
        let Some(actor) = self.table.get_mut(key).filter(|actor| actor.stage == Stage::Running) else {
            return Intake::Nothing;
        };
        let is_paused = actor.mailbox.is_paused();
        match actor.results.pop_front_if(|_| is_paused || actor.mailbox.depth() >= LONG_BACKLOG) {
            Some(task) => Intake::Result(task),
            None if is_paused => Intake::Nothing,
            None => Intake::Mail,
        }
    }

    pub fn list_result(&mut self, key: Key, task: Key, is_waiting: impl Fn(Key) -> bool) {
        let Some(actor) = self.table.get_mut(key) else { return };
        while actor.results.pop_front_if(|first| !is_waiting(*first)).is_some() {}
        // The first may wait for ever, for a client that does not read.
        if actor.results.len() == actor.results.capacity() {
            actor.results.retain(|&task| is_waiting(task));
            actor.results.reserve(actor.results.len());
        }
        fit_queue(&mut actor.results);
        actor.results.push_back(task);
        self.on_mail(key);
    }

    pub fn add_holds(&mut self, key: Key, change: i64) {
        if let Some(actor) = self.table.get_mut(key) {
            actor.mailbox.add_holds(change);
            self.on_mail(key);
        }
    }

    /// Whether it is running, and its top-level ancestor keeps the loop alive.
    pub fn is_in_foreground(&self, key: Key) -> bool {
        let line = std::iter::successors(Some(key), |&child| self.table.key_at(self.table.owner(child)?));
        self.is_running(key) && line.last().and_then(|top| self.table.get(top)).is_some_and(|top| top.keeps_loop_alive)
    }

    pub fn check_running(&self, handler: HandlerId) -> Result<(), Error> {
        match self.table.get(handler.0) {
            Some(Actor { stage: Stage::Running, .. }) => Ok(()),
            Some(Actor { supervision: Some(_), .. }) => {
                Err(Error::new(ErrorKind::Restarting, format_args!("{handler} has failed, and waits for its restart")))
            }
            _ => Err(Error::gone(handler)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn foreground(&self) -> usize {
        self.foreground
    }

    pub fn run_in_background(&mut self, key: Key) {
        if let Some(actor) = self.table.get_mut(key) {
            self.foreground -= usize::from(std::mem::take(&mut actor.keeps_loop_alive));
        }
    }

    /// For good: it is not restarted, even if it is failing or goes on to fail.
    pub fn stop(&mut self, key: Key) {
        if let Some(actor) = self.table.get_mut(key) {
            actor.supervision = None;
        }
        self.begin_teardown(key);
    }

    fn begin_teardown(&mut self, key: Key) {
        if self.table.get_mut(key).is_some_and(Actor::begin_teardown) {
            self.stopping.push_back(key);
        }
    }

    pub fn stop_all(&mut self) {
        self.stops_before = Some(self.table.next_key().serial());
    }

    pub fn is_stopping_all(&self) -> bool {
        self.stops_before.is_some()
    }

    /// The first failure is the one to report. Later ones are logged.
    pub fn fail(&mut self, key: Key, error: Error) {
        if Some(key.serial()) < self.stops_before {
            self.stop(key);
        }
        self.begin_teardown(key);
        match self.table.get_mut(key) {
            Some(Actor { failure: first @ None, .. }) => *first = Some(error),
            _ => log::error!("{error}"),
        }
    }

    /// That of a top-level handler which is being torn down for good.
    pub fn pending_failure(&self) -> Option<&Error> {
        let roots = self.stopping.iter().filter(|&&key| self.table.owner(key).is_none());
        let mut ending = roots.filter_map(|&key| self.table.get(key)).filter(|actor| actor.supervision.is_none());
        ending.find_map(|actor| actor.failure.as_ref())
    }

    /// Returns the next handler to tear down, which has no children left. Each call takes one step of the search, so
    /// after `None`, call again while `is_tearing_down` is true.
    pub fn next_to_tear_down(&mut self) -> Option<Key> {
        let Some(&key) = self.stopping.front() else {
            match self.table.first_of(None).filter(|&root| Some(root.serial()) < self.stops_before) {
                Some(root) => self.stop(root),
                None => self.stops_before = None,
            }
            return None;
        };
        if self.table.get(key).is_none_or(|actor| actor.stage == Stage::AwaitingRestart) {
            self.stopping.pop_front();
        } else if let Some(child) = self.table.first_of(Some(key.index())) {
            let failure = self.table.get(key).and_then(Actor::failure_kind);
            if let Some(actor) = self.table.get_mut(child) {
                actor.inherited_failure = failure.filter(|_| actor.stage == Stage::Running);
                actor.supervision = None;
                actor.begin_teardown();
            }
            self.stopping.push_front(child);
        } else {
            return Some(key);
        }
        None
    }

    #[inline]
    pub fn is_tearing_down(&self) -> bool {
        !self.stopping.is_empty() || self.stops_before.is_some()
    }

    /// A child is younger than its parent, so going from youngest to oldest puts children first.
    pub fn queue_shutdown_for_all(&mut self) {
        self.pending_shutdown = self.table.keys();
    }

    pub fn queue_shutdown(&mut self, key: Key) {
        self.pending_shutdown.push(key);
    }

    /// The next handler to get `on_shutdown`, unless it turns out not to be running.
    pub fn next_to_shut_down(&mut self) -> Option<Key> {
        let key = self.pending_shutdown.pop()?;
        let actor = self.table.get_mut(key)?;
        actor.supervision = None;
        if actor.stage == Stage::AwaitingRestart {
            self.stop(key);
        }
        self.is_running(key).then_some(key)
    }

    #[inline]
    pub fn on_mail(&mut self, key: Key) {
        if self.table.get_mut(key).is_some_and(|actor| !std::mem::replace(&mut actor.has_mail, true)) {
            self.mail.push_back(key);
        }
    }

    #[inline]
    pub fn mail_waiting(&self) -> usize {
        self.mail.len()
    }

    /// Unless its mailbox turns out empty, follow it with `on_mail`.
    #[inline]
    pub fn next_with_mail(&mut self) -> Option<Key> {
        let key = self.mail.pop_front()?;
        self.table.get_mut(key)?.has_mail = false;
        Some(key)
    }

    /// Zero unless handlers wait to be warned or torn down.
    #[inline]
    pub fn unsettled(&self) -> usize {
        self.stopping.len() | self.pending_shutdown.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::remote::Inbox;

    #[test]
    fn a_result_that_waits_for_ever_keeps_no_later_ones_listed() {
        let mut actors = Actors::new();
        let inbox = Inbox::new(std::task::Waker::noop().clone(), false);
        let mailbox = MailboxShared::new(HandlerId(actors.table().next_key()), inbox.remote.clone());
        let handler = actors.insert::<()>(None, mailbox.into(), None, false);
        for serial in 1..=10_000 {
            actors.list_result(handler, Key::unlisted(serial.try_into().unwrap()), |task| task.serial() == 1);
        }
        assert!(actors.table().get(handler).unwrap().results.len() < 10);
    }
}
