//! How the loops of a group find out, during a shutdown, that none has work under way.
//!
//! A message between two loops is never missed: its sender posts a notice before it reports, and its receiver counts
//! as busy from before it takes that notice.

use super::remote::{Notice, Remote};
use crate::base::lock::lock;
use std::fmt;
use std::sync::{Arc, Mutex};

/// What a loop has at the end of a turn.
#[derive(Clone, Copy)]
pub(crate) struct Activity {
    pub has_mail: bool,
    /// Jobs, requests, or handlers that are yet to get `on_shutdown`.
    pub has_work: bool,
    /// Clients that are still being answered.
    pub is_serving: bool,
    /// Clients that have been, and can be closed.
    pub has_answered: bool,
    /// Handlers that wait to be stopped.
    pub has_draining: bool,
}

impl Activity {
    const UNKNOWN: Self =
        Self { has_mail: true, has_work: true, is_serving: true, has_answered: false, has_draining: false };
}

/// What is left in the whole group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lull {
    OnlyClients,
    Nothing,
}

struct Member {
    remote: Arc<Remote>,
    activity: Activity,
}

/// The loops that have not finished.
#[derive(Clone, Default)]
pub(crate) struct Board(Arc<Mutex<Vec<Member>>>);

impl fmt::Debug for Board {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Board").finish_non_exhaustive()
    }
}

/// One loop's place on a board.
pub(crate) struct Membership {
    board: Board,
    remote: Arc<Remote>,
}

impl Board {
    pub fn join(self, remote: Arc<Remote>) -> Membership {
        lock(&self.0).push(Member { remote: remote.clone(), activity: Activity::UNKNOWN });
        Membership { board: self, remote }
    }
}

impl Membership {
    fn is_me(&self, member: &Member) -> bool {
        Arc::ptr_eq(&member.remote, &self.remote)
    }

    pub fn begin_turn(&self) {
        if let Some(me) = lock(&self.board.0).iter_mut().find(|member| self.is_me(member)) {
            me.activity.has_mail = true;
        }
    }

    /// Comes before a task starts, whose thread may have to send.
    pub fn note_work(&self) {
        for member in lock(&self.board.0).iter_mut() {
            member.activity.has_work |= self.is_me(member);
            member.remote.set_sealed(false);
        }
    }

    /// `None` while there is mail or work. The other loops are told of a lull that they can act on.
    pub fn report(&self, activity: Activity) -> Option<Lull> {
        let mut members = lock(&self.board.0);
        if let Some(me) = members.iter_mut().find(|member| self.is_me(member)) {
            me.activity = activity;
        }
        self.look_for_lull(&members)
    }

    pub fn leave(&self) {
        let mut members = lock(&self.board.0);
        members.retain(|member| !self.is_me(member));
        self.look_for_lull(&members);
    }

    fn look_for_lull(&self, members: &[Member]) -> Option<Lull> {
        let has_mail = members.iter().any(|member| member.activity.has_mail || member.remote.has_posts());
        let is_serving = members.iter().any(|member| member.activity.is_serving);
        let has_work = members.iter().any(|member| member.activity.has_work);
        for member in members {
            member.remote.set_sealed(!has_work && !is_serving);
        }
        if has_work || has_mail {
            return None;
        }
        // Handlers stop only after their clients' `on_close`, which may send to any of them.
        let has_clients = is_serving || members.iter().any(|member| member.activity.has_answered);
        let lull = if has_clients { Lull::OnlyClients } else { Lull::Nothing };
        for member in members.iter().filter(|member| !self.is_me(member)) {
            if member.activity.has_answered || member.activity.has_draining && !has_clients {
                member.remote.post(Notice::Lull(lull));
            }
        }
        Some(lull)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}
