//! The order in which the hub serves requests when there are more than the shards can write at once.
//!
//! A line for a room of thousands is as much work as thousands of other lines. So requests wait in one queue for each
//! kind of work, and the queues take turns. One member's requests always keep their order.

use super::command::Command;
use super::member::MemberId;
use super::message::{Permit, Request};
use super::text::RoomKey;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// What a request makes the hub write.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Work {
    /// A line for one member.
    Direct,
    Listing,
    Speech(RoomKey),
    /// A join, a leave or a new name.
    Change(RoomKey),
}

/// One member's requests in a row, which share a permit.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Pending {
    pub requests: VecDeque<Request>,
    pub permit: Arc<Permit>,
}

/// A member with requests is in one queue, that of its first request, unless it waits for NATS.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Schedule {
    requests: BTreeMap<MemberId, VecDeque<Pending>>,
    queues: BTreeMap<Work, VecDeque<MemberId>>,
    turns: VecDeque<Work>,
}

impl Schedule {
    /// Returns whether the member had no requests. Then follow it with `enqueue`.
    pub fn add(&mut self, member: MemberId, pending: Pending) -> bool {
        let requests = self.requests.entry(member).or_default();
        requests.push_back(pending);
        requests.len() == 1
    }

    pub fn first_request(&self, member: MemberId) -> Option<&Request> {
        self.requests.get(&member)?.front()?.requests.front()
    }

    /// Removes the first `count` requests of a member that is in no queue.
    pub fn take(&mut self, member: MemberId, count: usize) -> Option<Pending> {
        let mut rest = self.requests.get_mut(&member)?.pop_front()?;
        let taken = Pending { requests: rest.requests.drain(..count).collect(), permit: rest.permit.clone() };
        self.put_back(member, rest);
        Some(taken)
    }

    pub fn enqueue(&mut self, member: MemberId, work: Work) {
        let queue = self.queues.entry(work.clone()).or_default();
        if queue.is_empty() {
            self.turns.push_back(work);
        }
        queue.push_back(member);
    }

    /// Gives the next turn to a queue that has just got its only member. False if it has others.
    pub fn prefer(&mut self, work: &Work) -> bool {
        let is_new = self.queues.get(work).is_some_and(|queue| queue.len() == 1);
        if is_new {
            self.turns.rotate_right(1);
        }
        is_new
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// How many messages and actions are waiting.
    pub fn lines(&self) -> usize {
        let requests = self.requests.values().flatten().flat_map(|pending| &pending.requests);
        requests.filter(|request| request.command().is_some_and(Command::is_speech)).count()
    }

    /// How many queues have members.
    pub fn queues(&self) -> usize {
        self.turns.len()
    }

    /// The member whose turn it is, and its first requests. Follow it with `put_back`.
    pub fn next(&mut self) -> Option<(MemberId, Work, Pending)> {
        let work = self.turns.pop_front()?;
        let queue = self.queues.get_mut(&work)?;
        let member = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(&work);
        } else {
            self.turns.push_back(work.clone());
        }
        Some((member, work, self.requests.get_mut(&member)?.pop_front()?))
    }

    /// Keeps what has not been served. If the member has requests left, follow it with `enqueue`.
    pub fn put_back(&mut self, member: MemberId, pending: Pending) {
        let requests = self.requests.entry(member).or_default();
        if !pending.requests.is_empty() {
            requests.push_front(pending);
        } else if requests.is_empty() {
            self.requests.remove(&member);
        }
    }
}
