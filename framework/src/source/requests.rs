//! The requests that a handler has under way for no stream. With many of them, it holds back what starts more: the
//! producer whose item did, or else whoever sends to it.
//!
//! It goes on taking its mail, since results keep their place among messages. A request may wait for a message that is
//! held back, and the loop cannot tell. So the limit doubles if their number does not fall for a second. An outage
//! looks the same, so that is undone once the handler has done without it for a minute.

use super::task::Tasks;
use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::table::Key;
use crate::driver::SharedDriver;
use crate::mailbox::shared::MailboxShared;
use crate::stream::STALL_TIME;
use std::collections::BTreeMap;
use std::sync::Arc;

/// However slowly the requests end, those who wait get a turn after this many checks.
const CHECKS_PER_TURN: u32 = 5;
/// Or after this many, while the last turn has started more than have ended since.
const MOST_CHECKS: u32 = 30;
/// A doubled limit is kept for this many checks after it was last needed, for the next burst.
const CHECKS_UNNEEDED: u32 = 60;

struct Load {
    mailbox: Arc<MailboxShared>,
    count: u64,
    limit: u64,
    /// Since the count was last at the mailbox's own limit.
    checks_unneeded: u32,
    /// Before the last such turn, if it has stayed near the limit since.
    count_at_turn: Option<u64>,
    pause: Option<Pause>,
}

#[derive(Default)]
struct Pause {
    /// Each has a hold.
    producers: Vec<Key>,
    checks: u32,
    /// The count at the last of those.
    checked: Option<u64>,
}

impl Load {
    fn new(mailbox: Arc<MailboxShared>) -> Self {
        Self { limit: mailbox.request_limit(), mailbox, count: 0, checks_unneeded: 0, count_at_turn: None, pause: None }
    }

    fn is_doubled(&self) -> bool {
        self.limit > self.mailbox.request_limit()
    }

    fn is_blank(&self) -> bool {
        self.count == 0 && !self.is_doubled()
    }

    fn undo_unneeded_doubling(&mut self) {
        self.checks_unneeded += u32::from(self.is_doubled() && self.count < self.mailbox.request_limit());
        if self.checks_unneeded >= CHECKS_UNNEEDED {
            self.limit = self.mailbox.request_limit();
        }
    }

    fn end_pause(&mut self, tasks: &mut Tasks) {
        let Some(pause) = self.pause.take() else { return };
        for producer in pause.producers {
            tasks.add_holds(producer, -1);
        }
        self.mailbox.set_busy(false);
    }

    /// Whether the pause is to end.
    fn check(&mut self) -> bool {
        let Some(pause) = &mut self.pause else { return false };
        pause.checks += 1;
        // The first check only counts, since the mail that was waiting has started more.
        let is_stalled = pause.checked.replace(self.count).is_some_and(|before| self.count >= before);
        if is_stalled && self.count >= self.limit {
            self.limit = 2 * self.count;
        }
        if self.count < self.limit {
            self.count_at_turn = None;
            return true;
        }
        let has_caught_up = self.count_at_turn.is_none_or(|before| self.count < before);
        let has_turn = pause.checks >= if has_caught_up { CHECKS_PER_TURN } else { MOST_CHECKS };
        if has_turn {
            self.count_at_turn = Some(self.count);
        }
        has_turn
    }
}

pub(crate) struct Requests {
    driver: SharedDriver,
    deadlines: Deadlines,
    /// By handler, for those that have any or a doubled limit.
    loads: BTreeMap<Key, Load>,
}

impl Requests {
    pub fn new(driver: SharedDriver, deadlines: Deadlines) -> Self {
        Self { driver, deadlines, loads: BTreeMap::new() }
    }

    pub fn add(&mut self, mailbox: &Arc<MailboxShared>, tasks: &mut Tasks) {
        let load = self.loads.entry(mailbox.id.0).or_insert_with(|| Load::new(mailbox.clone()));
        load.count += 1;
        if load.count >= mailbox.request_limit() {
            load.checks_unneeded = 0;
        }
        if load.count < load.limit || self.driver.has_old_turns() {
            return;
        }
        let pause = load.pause.get_or_insert_default();
        if let Some(producer) = tasks.producing {
            tasks.add_holds(producer, 1);
            pause.producers.push(producer);
        } else {
            mailbox.set_busy(true);
        }
        self.check_later();
    }

    pub fn remove(&mut self, handler: Key, tasks: &mut Tasks) {
        let Some(load) = self.loads.get_mut(&handler) else { return };
        load.count -= 1;
        if load.count < load.limit / 4 * 3 {
            load.count_at_turn = None;
            load.end_pause(tasks);
        }
        if load.is_blank() {
            self.loads.remove(&handler);
        }
    }

    pub fn on_deadline(&mut self, tasks: &mut Tasks) {
        self.deadlines.remove(DeadlineKind::Requests, 0);
        for load in self.loads.values_mut() {
            if load.check() {
                load.end_pause(tasks);
            }
            load.undo_unneeded_doubling();
        }
        self.loads.retain(|_, load| !load.is_blank());
        if self.loads.values().any(|load| load.pause.is_some() || load.is_doubled()) {
            self.check_later();
        }
    }

    fn check_later(&self) {
        self.deadlines.set_no_later_than(DeadlineKind::Requests, self.driver.now() + STALL_TIME);
    }
}
