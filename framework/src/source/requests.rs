//! The requests that a handler has under way for no stream. With many of them, it holds back whoever sends to it.
//!
//! It goes on taking its mail, since results keep their place among messages. A request may wait for a message that is
//! held back, and the loop cannot tell. So the limit doubles if their number does not fall for a second.

use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::table::Key;
use crate::driver::SharedDriver;
use crate::mailbox::shared::MailboxShared;
use crate::stream::STALL_TIME;
use std::collections::BTreeMap;
use std::sync::Arc;

struct Load {
    mailbox: Arc<MailboxShared>,
    count: u64,
    limit: u64,
    /// What the count was at the last check, if the handler has been busy since.
    checked: Option<u64>,
}

impl Load {
    fn end_pause(&mut self) {
        self.checked = None;
        self.mailbox.set_busy(false);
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

    pub fn add(&mut self, mailbox: &Arc<MailboxShared>) {
        let new = || Load { mailbox: mailbox.clone(), count: 0, limit: mailbox.request_limit(), checked: None };
        let load = self.loads.entry(mailbox.id.0).or_insert_with(new);
        load.count += 1;
        if load.count >= load.limit && !mailbox.is_busy() && !self.driver.has_old_turns() {
            mailbox.set_busy(true);
            self.deadlines.set_no_later_than(DeadlineKind::Requests, self.driver.now() + STALL_TIME);
        }
    }

    pub fn remove(&mut self, handler: Key) {
        let Some(load) = self.loads.get_mut(&handler) else { return };
        load.count -= 1;
        if load.mailbox.is_busy() && load.count < load.limit - load.limit / 4 {
            load.end_pause();
        }
        if load.count == 0 {
            self.loads.remove(&handler);
        } else if load.count <= load.limit / 4 {
            load.limit = load.mailbox.request_limit().max(load.limit / 2);
        }
    }

    pub fn on_deadline(&mut self) {
        self.deadlines.remove(DeadlineKind::Requests, 0);
        for load in self.loads.values_mut().filter(|load| load.mailbox.is_busy()) {
            // The first check only counts, since the mail that was waiting has started more.
            if load.checked.replace(load.count).is_some_and(|before| load.count >= before) {
                load.limit = 2 * load.count;
                load.end_pause();
            } else {
                self.deadlines.set_no_later_than(DeadlineKind::Requests, self.driver.now() + STALL_TIME);
            }
        }
    }
}
