//! The one place on a server that knows every name and room. It decides when each request is served, and `rules` how.

use super::command::Command;
use super::history::HistoryLimits;
use super::member::MemberId;
use super::message::{Bundle, Credit, HubMail, Load, Request, Run, ShardMail, ToHub, ToShard, no_credit};
use super::nats::{Backbone, Finished};
use super::rooms::Place;
use super::rules::{Chat, Member};
use super::schedule::{Pending, Schedule, Work};
use maypole::{Address, Context, Error, Handler, Result};
use maypole_handlers::nats::Servers;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

/// How much work each shard is given before it has written that: some tens of milliseconds.
const MOST_WORK: usize = 16 * 1024 * 1024;

/// Decides who gets what.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Hub {
    shards: BTreeMap<usize, Address<ToShard>>,
    chat: Chat,
    /// Without it, this server alone gives the lines their order.
    nats: Option<Backbone>,
    schedule: Schedule,
    /// What the shards have been given, and have not written yet.
    work_under_way: usize,
    will_resume: bool,
    closing_shards: usize,
    /// For each shard, with the work that they are.
    batches: BTreeMap<usize, (Vec<Bundle>, usize)>,
}

impl Handler<ToHub> for Hub {
    fn on_start(&mut self, cx: &mut Context<ToHub>) -> Result {
        match &mut self.nats {
            Some(nats) => nats.start(cx),
            None => self.chat.history.start(cx.system_time()),
        }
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
            HubMail::Closing => self.closing_shards += 1,
            HubMail::Done(work) => self.work_under_way -= work,
            HubMail::Resume => {
                self.will_resume = false;
                self.serve(cx.system_time());
            }
            HubMail::Nats(Some(events)) => {
                if let Some(nats) = &mut self.nats {
                    nats.receive(events);
                }
                self.apply_events();
            }
            HubMail::Nats(None) => {
                cx.shutdown();
                return Err("the thread for NATS has ended".into());
            }
            HubMail::Tick => self.tick(),
        }
        // Only after this turn, so that whoever has just asked for little is not flushed behind a crowd.
        let has_work = self.schedule.queues() > 0 || self.nats.as_ref().is_some_and(Backbone::has_events);
        if has_work && self.work_under_way < self.most_work() && !self.will_resume {
            self.will_resume = true;
            cx.defer(ToHub(HubMail::Resume));
        }
        for (shard, (bundles, work)) in std::mem::take(&mut self.batches) {
            // A shard is gone only during a shutdown.
            let _ = self.shards[&shard].send(ToShard(ShardMail::Deliveries(bundles, Load { hub: cx.address(), work })));
        }
        if let Some(nats) = &mut self.nats {
            nats.count_memory();
        }
        if self.closing_shards >= self.shards.len().max(1) && self.schedule.is_empty() {
            cx.stop();
        }
        Ok(())
    }

    fn on_stop(&mut self, _: &mut Context<ToHub>) -> Result {
        for shard in self.shards.values() {
            let _ = shard.send(ToShard(ShardMail::HubStopped));
        }
        let Some(nats) = &self.nats else { return Ok(()) };
        nats.stop();
        if let lines @ 1.. = self.schedule.lines() {
            return Err(format!("the shutdown has ended with {lines} of the members' lines waiting for NATS").into());
        }
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context<ToHub>) -> Result<Option<Vec<u8>>> {
        Ok(Some(postcard::to_stdvec(self)?))
    }

    fn restore_checkpoint(&mut self, _: &mut Context<ToHub>, saved: &[u8]) -> Result {
        *self = postcard::from_bytes(saved)?;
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
        Self { chat: Chat::new(limits), ..Self::default() }
    }

    pub(super) fn with_nats(servers: &Servers, limits: HistoryLimits, memory_limit: usize) -> Result<Self, Error> {
        let mut hub = Self::new(limits);
        hub.nats = Some(Backbone::connect(servers, limits, memory_limit, &mut hub.chat)?);
        Ok(hub)
    }

    fn take(&mut self, shard: usize, Run { member, requests, permit }: Run, now: SystemTime) {
        let id = MemberId::Local { shard, stream: member };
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
        let Some(Member { place: Place { room, .. }, .. }) = self.chat.members.get(&id) else {
            return match request {
                Request::Register(_) => Work::Change(self.chat.rooms.lobby.key.clone()),
                Request::Hello(hello) => Work::Change(hello.room.key.clone()),
                _ => Work::Direct,
            };
        };
        match (request.command(), request) {
            (Some(Command::Say(_) | Command::Me(_)), _) => Work::Speech(room.key.clone()),
            (Some(Command::Join(new, _)), _) if self.chat.rooms.size(new) > self.chat.rooms.size(room) => {
                Work::Change(new.key.clone())
            }
            (Some(Command::Join(..) | Command::Nick(_) | Command::Quit), _) | (_, Request::Disconnect) => {
                Work::Change(room.key.clone())
            }
            (Some(Command::Who | Command::Rooms | Command::History(..)), _) | (_, Request::NextPage(_)) => {
                Work::Listing
            }
            _ => Work::Direct,
        }
    }

    /// Answers requests until the shards have enough to do.
    fn serve(&mut self, now: SystemTime) {
        self.apply_events();
        while self.work_under_way < self.most_work() && self.schedule.queues() > 0 {
            self.serve_next(now);
        }
    }

    fn serve_next(&mut self, now: SystemTime) {
        let Some((id, work, mut pending)) = self.schedule.next() else { return };
        let most_work = self.most_work();
        let most_for_member = (most_work - self.work_under_way).min(most_work / (self.schedule.queues() + 1));
        let is_waiting = loop {
            if !self.answer_first(id, &mut pending.requests, now) {
                break true;
            }
            let is_same_work = pending.requests.front().is_some_and(|next| self.work_of(id, next) == work);
            if !is_same_work || self.chat.rooms.outgoing.work() >= most_for_member {
                break false;
            }
        };
        self.bundle(pending.permit.clone());
        self.schedule.put_back(id, pending);
        if !is_waiting {
            self.enqueue(id);
        }
    }

    /// False if the request waits for NATS. It then stays first.
    fn answer_first(&mut self, id: MemberId, requests: &mut VecDeque<Request>, now: SystemTime) -> bool {
        if let Some(nats) = &mut self.nats {
            return nats.answer_first(&mut self.chat, id, requests, now);
        }
        if let Some(request) = requests.pop_front()
            && let Some(change) = self.chat.decide(id, &request, now)
        {
            self.chat.apply(id, change);
            self.chat.acknowledge(id, &request);
        }
        true
    }

    /// Applies what NATS has sent, until the shards have enough to do.
    fn apply_events(&mut self) {
        while self.work_under_way < self.most_work()
            && let Some((backlog, finished)) = self.nats.as_mut().and_then(|nats| nats.apply_next(&mut self.chat))
        {
            self.finish(Arc::new(backlog), finished);
        }
    }

    fn tick(&mut self) {
        let finished = self.nats.as_mut().map(|nats| nats.tick(&mut self.chat)).unwrap_or_default();
        self.finish(no_credit(), finished);
    }

    /// Lets the members that have waited for NATS go on.
    fn finish(&mut self, mut credit: Credit, finished: Vec<Finished>) {
        for Finished { member, count, refusal } in finished {
            let Some(Pending { requests, permit }) = self.schedule.take(member, count) else { continue };
            for request in &requests {
                match &refusal {
                    Some(refusal) => self.chat.refuse(member, request, refusal),
                    None => self.chat.acknowledge(member, request),
                }
            }
            self.bundle(Arc::new((credit, permit)));
            credit = no_credit();
            self.enqueue(member);
        }
        self.bundle(credit);
    }

    /// Adds what the chat has to send to this turn's batches.
    fn bundle(&mut self, permit: Credit) {
        for (shard, (deliveries, work)) in self.chat.rooms.outgoing.collect() {
            let (bundles, total) = self.batches.entry(shard).or_default();
            bundles.push(Bundle { deliveries, permit: permit.clone() });
            *total += work;
            self.work_under_way += work;
        }
    }
}
