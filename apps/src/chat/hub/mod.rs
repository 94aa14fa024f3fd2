//! The one place that knows every name and room, and so gives all lines one order.
//!
//! This file decides when each request is served. `answers.rs` carries them out, and `pages.rs` makes long answers.

mod answers;
mod pages;

use super::command::Command;
use super::credit::Load;
use super::history::{History, HistoryLimits};
use super::message::{Bundle, HubMail, Request, Run, ShardMail, ToHub, ToShard};
use super::rooms::{MemberId, Place, Rooms};
use super::schedule::{Pending, Schedule, Work};
use super::sessions::{SessionId, Sessions};
use super::text::Name;
use maypole::{Address, Context, Handler, Result};
use std::collections::BTreeMap;

use std::sync::Arc;
use std::time::SystemTime;

/// How much work each shard is given before it has written that: some tens of milliseconds.
const MOST_WORK: usize = 16 * 1024 * 1024;

#[derive(Debug, Clone)]
struct Member {
    name: Name,
    place: Place,
    session: Option<SessionId>,
}

/// Decides who gets what.
#[derive(Debug, Default)]
pub struct Hub {
    shards: BTreeMap<usize, Address<ToShard>>,
    members: BTreeMap<MemberId, Member>,
    /// Members by the keys of their names.
    names: BTreeMap<Arc<str>, MemberId>,
    rooms: Rooms,
    history: History,
    sessions: Sessions,
    schedule: Schedule,
    /// What the shards have been given, and have not written yet.
    work_under_way: usize,
    will_resume: bool,
    /// For each shard, with the work that they are.
    batches: BTreeMap<usize, (Vec<Bundle>, usize)>,
}

impl Handler<ToHub> for Hub {
    fn on_start(&mut self, cx: &mut Context<ToHub>) -> Result {
        self.history.start(cx.system_time());
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<ToHub>, ToHub(mail): ToHub) -> Result {
        match mail {
            HubMail::Hello(index, shard) => _ = self.shards.insert(index, shard),
            HubMail::Requests(shard, runs) => {
                let now = cx.system_time();
                for run in runs {
                    self.take(shard, run, now);
                }
            }
            HubMail::Done(work) => self.work_under_way -= work,
            HubMail::Resume => {
                self.will_resume = false;
                self.serve(cx.system_time());
            }
        }
        // Only after this turn, so that whoever has just asked for little is not flushed behind a crowd.
        if self.schedule.queues() > 0 && self.work_under_way < self.most_work() && !self.will_resume {
            self.will_resume = true;
            cx.defer(ToHub(HubMail::Resume));
        }
        for (shard, (bundles, work)) in std::mem::take(&mut self.batches) {
            // A shard is gone only during a shutdown.
            let _ = self.shards[&shard].send(ToShard(ShardMail::Deliveries(bundles, Load { hub: cx.address(), work })));
        }
        Ok(())
    }

    // The shards' credit bounds it, and a refused request would be lost.
    fn mailbox_limit(&self) -> usize {
        usize::MAX
    }
}

impl Hub {
    /// With other limits than the default ones.
    pub fn new(limits: HistoryLimits) -> Self {
        Self { history: History::new(limits), ..Self::default() }
    }

    fn take(&mut self, shard: usize, Run { member, requests, permit }: Run, now: SystemTime) {
        let id = MemberId { shard, stream: member };
        if !self.schedule.add(id, Pending { requests: requests.into(), permit: Arc::new(permit) }) {
            return;
        }
        let Some(work) = self.enqueue(id) else { return };
        // A request with none of its kind before it goes at once, but leaves half of the work to those that wait.
        let room = if self.schedule.queues() == 1 { self.most_work() } else { self.most_work() / 2 };
        if self.work_under_way < room && self.schedule.prefer(&work) {
            self.serve_next(now);
        }
    }

    fn enqueue(&mut self, id: MemberId) -> Option<Work> {
        let work = self.work_of(id, self.schedule.first_request(id)?);
        self.schedule.enqueue(id, work.clone());
        Some(work)
    }

    fn most_work(&self) -> usize {
        MOST_WORK.saturating_mul(self.shards.len())
    }

    fn work_of(&self, id: MemberId, request: &Request) -> Work {
        let Some(Member { place: Place { room, .. }, .. }) = self.members.get(&id) else {
            return match request {
                Request::Register(_) => Work::Change(self.rooms.lobby.key.clone()),
                Request::Hello(hello) => Work::Change(hello.room.key.clone()),
                _ => Work::Direct,
            };
        };
        match (request.command(), request) {
            (Some(Command::Say(_) | Command::Me(_)), _) => Work::Speech(room.key.clone()),
            (Some(Command::Join(new)), _) if self.rooms.size(new) > self.rooms.size(room) => {
                Work::Change(new.key.clone())
            }
            (Some(Command::Join(_) | Command::Nick(_) | Command::Quit), _) | (_, Request::Disconnect) => {
                Work::Change(room.key.clone())
            }
            (Some(Command::Who | Command::Rooms | Command::History(_)), _) | (_, Request::NextPage(_)) => Work::Listing,
            _ => Work::Direct,
        }
    }

    /// Answers requests until the shards have enough to do.
    fn serve(&mut self, now: SystemTime) {
        while self.work_under_way < self.most_work() && self.schedule.queues() > 0 {
            self.serve_next(now);
        }
    }

    fn serve_next(&mut self, now: SystemTime) {
        let Some((id, work, mut pending)) = self.schedule.next() else { return };
        let most_work = self.most_work();
        let most_for_member = (most_work - self.work_under_way).min(most_work / (self.schedule.queues() + 1));
        while let Some(request) = pending.requests.pop_front() {
            self.answer(id, request, now);
            let is_same_work = pending.requests.front().is_some_and(|next| self.work_of(id, next) == work);
            if !is_same_work || self.rooms.outgoing.work() >= most_for_member {
                break;
            }
        }
        for (shard, (deliveries, work)) in self.rooms.outgoing.collect() {
            let (bundles, total) = self.batches.entry(shard).or_default();
            bundles.push(Bundle { deliveries, permit: pending.permit.clone() });
            *total += work;
            self.work_under_way += work;
        }
        self.schedule.put_back(id, pending);
        self.enqueue(id);
    }
}
