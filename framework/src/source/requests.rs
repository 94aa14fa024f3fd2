//! The requests that a handler has under way for no stream. With many of them, it holds back what starts more: the
//! producer whose item did, or else whoever sends to it.
//!
//! It goes on taking its mail, since results keep their place among messages. A request may wait for a message that is
//! held back, and the loop cannot tell. So the limit doubles for good if their number does not fall for a second.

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

struct Load {
    mailbox: Arc<MailboxShared>,
    count: u64,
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
        if is_stalled && self.count >= self.mailbox.request_limit() {
            self.mailbox.set_request_limit(2 * self.count);
        }
        if self.count < self.mailbox.request_limit() {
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
    /// By handler, for those that have any.
    loads: BTreeMap<Key, Load>,
}

impl Requests {
    pub fn new(driver: SharedDriver, deadlines: Deadlines) -> Self {
        Self { driver, deadlines, loads: BTreeMap::new() }
    }

    pub fn add(&mut self, mailbox: &Arc<MailboxShared>, tasks: &mut Tasks) {
        let new = || Load { mailbox: mailbox.clone(), count: 0, count_at_turn: None, pause: None };
        let load = self.loads.entry(mailbox.id.0).or_insert_with(new);
        load.count += 1;
        if load.count < mailbox.request_limit() || self.driver.has_old_turns() {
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
        if load.count < load.mailbox.request_limit() / 4 * 3 {
            load.count_at_turn = None;
            load.end_pause(tasks);
        }
        if load.count == 0 {
            self.loads.remove(&handler);
        }
    }

    pub fn on_deadline(&mut self, tasks: &mut Tasks) {
        self.deadlines.remove(DeadlineKind::Requests, 0);
        for load in self.loads.values_mut() {
            if load.check() {
                load.end_pause(tasks);
            }
        }
        if self.loads.values().any(|load| load.pause.is_some()) {
            self.check_later();
        }
    }

    fn check_later(&self) {
        self.deadlines.set_no_later_than(DeadlineKind::Requests, self.driver.now() + STALL_TIME);
    }
}
