//! The hub's side of NATS. `propose.rs` turns its members' requests into records, and `apply.rs` turns records into
//! changes. A member has one thing under way at a time, which keeps its requests in order.

mod apply;
mod propose;
mod whispers;

use super::connection::{Connection, cannot_use};
use super::store;
use crate::chat::digest::SessionId;
use crate::chat::history::HistoryLimits;
use crate::chat::member::MemberId;
use crate::chat::message::{Form, HubMail, ToHub};
use crate::chat::records::event::{Event, News, Order};
use crate::chat::records::{Body, NameChange, Record};
use crate::chat::rules::{Change, Chat};
use crate::chat::text::printable;
use maypole::{Context, Error, MemoryCharge};
use maypole_handlers::nats::Servers;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use whispers::Whispers;

const TICK: Duration = Duration::from_secs(1);
/// Requests wait for NATS this many ticks. After that they are refused, until it is back.
const TICKS_TO_WAIT: u32 = 10;
/// What a name takes in the hub and the link together, at its peak while all claims are read. Measured with 19,000
/// sessions.
const NAME_MEMORY: usize = 1600;
const NATS_AWAY: &str = "* this server cannot reach NATS, so nothing is delivered until it is back\n";
const NATS_BACK: &str = "* this server has reached NATS again\n";

/// The record that holds a name.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Claim {
    revision: u64,
    member: MemberId,
    /// NATS has lost a later one, so it names a room that the member has left.
    is_stale: bool,
    is_being_freed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
enum Wait {
    /// For NATS to be back.
    Outage,
    /// For the hub to have more of the log, after which the request is decided anew.
    Sync,
    /// For a record, which carries out that many requests.
    Record { change: Change, count: usize },
    /// For a record that takes the member's name again. `has_requests` once one is held up by that.
    Reclaim {
        has_requests: bool,
        /// The first of those is speech, which fails with it.
        is_for_speech: bool,
    },
}

impl Wait {
    fn leaving(&self) -> Option<&Change> {
        if let Self::Record { change: change @ (Change::Leave | Change::Quit), .. } = self {
            Some(change)
        } else {
            None
        }
    }
}

/// A member that waits no longer.
#[derive(Debug)]
pub struct Finished {
    pub member: MemberId,
    /// How many of its requests are done with. The next one is served anew.
    pub count: usize,
    pub refusal: Option<String>,
}

impl Finished {
    fn retry(member: MemberId) -> Self {
        Self { member, count: 0, refusal: None }
    }

    fn refused(member: MemberId, count: usize, why: &str) -> Self {
        Self { member, count, refusal: Some(format!("not done, since NATS says: {}", printable(why))) }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Backbone {
    /// Drawn anew for each run.
    server: u64,
    #[serde(skip)]
    connection: Connection,
    /// For how many ticks NATS has been away.
    outage: Option<u32>,
    /// In bytes, by NATS's setting.
    largest_message: usize,
    /// Those that are yet to be applied.
    events: VecDeque<Event>,
    /// For the connection's backlog, the names, and the most that the link reads ahead.
    #[serde(skip)]
    memory: MemoryCharge,
    read_ahead: usize,
    /// By the keys of the names. One can outlast its member's use of the name.
    claims: BTreeMap<Arc<str>, Claim>,
    /// So many take half of the memory limit. Newcomers are then refused, so that the others can go on.
    most_names: usize,
    waits: BTreeMap<MemberId, Wait>,
    tickets: BTreeMap<u64, MemberId>,
    /// Members whose first request has waited for a `Sync`.
    synced: BTreeSet<MemberId>,
    /// By which other servers know this one's members.
    numbers: BTreeMap<MemberId, u64>,
    by_number: BTreeMap<u64, MemberId>,
    /// The number of each session's latest connection.
    latest_hellos: BTreeMap<SessionId, u64>,
    whispers: Whispers,
    /// The id of the latest record that has been applied.
    applied: u64,
    /// For tickets and numbers.
    count: u64,
    count_at_last_tick: u64,
}

impl Backbone {
    /// It blocks until `chat` has all that NATS has stored, so that no member has to wait for that.
    pub fn connect(
        servers: &Servers,
        limits: HistoryLimits,
        memory_limit: usize,
        chat: &mut Chat,
    ) -> Result<Self, Error> {
        // As many bits as any reader of JSON keeps.
        let server = rand::random::<u64>() >> 11;
        let connection = Connection::open(servers, server, limits)?;
        let most_names = memory_limit / 2 / NAME_MEMORY;
        let read_ahead = store::read_ahead(limits);
        let mut backbone = Self { server, connection, read_ahead, most_names, outage: Some(0), ..Self::default() };
        backbone.load(chat)?;
        Ok(backbone)
    }

    fn load(&mut self, chat: &mut Chat) -> Result<(), Error> {
        let mut failure = "its thread has ended".to_owned();
        while self.outage.is_some() {
            let events = self.connection.events.as_mut().and_then(UnboundedReceiver::blocking_recv);
            let events = events.ok_or_else(|| cannot_use(&failure))?;
            if let Some(Event { news: News::Down(why), .. }) = events.last() {
                failure = printable(why);
            }
            self.events.extend(events);
            while self.apply_next(chat).is_some() {}
        }
        Ok(())
    }

    pub fn start(&mut self, cx: &mut Context<ToHub>) {
        cx.send_every(TICK, || ToHub(HubMail::Tick));
        self.memory = cx.charge_memory(self.read_ahead);
        let mut events = self.connection.events.take();
        cx.spawn_producer(move |task| {
            let next = events.as_mut().map_or(Poll::Pending, |events| events.poll_recv(task));
            next.map(|events| Some(ToHub(HubMail::Nats(events))))
        });
    }

    pub fn stop(&self) {
        self.connection.send(Order::Stop(self.applied));
    }

    pub fn receive(&mut self, events: Vec<Event>) {
        self.events.extend(events);
    }

    pub fn count_memory(&mut self) {
        // A server with a higher limit may have let in more, which must not stop this one.
        let names = self.claims.len().min(self.most_names);
        let read = self.read_ahead + self.connection.backlog.bytes();
        self.memory.resize(read + names * NAME_MEMORY + self.whispers.memory());
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn tick(&mut self, chat: &mut Chat) -> Vec<Finished> {
        self.attend_to_long_waits(chat);
        let Some(ticks) = &mut self.outage else {
            self.repair_claims(chat);
            self.drop_unused_numbers(chat);
            self.whispers.tick(|writer| self.waits.contains_key(writer));
            return Vec::new();
        };
        *ticks = ticks.saturating_add(1);
        let is_long = *ticks >= TICKS_TO_WAIT;
        // A record that has gone to NATS cannot be refused. Sessions have had the notice already.
        if *ticks == TICKS_TO_WAIT {
            for (&id, _) in self.waits.iter().filter(|(_, wait)| matches!(wait, Wait::Record { .. })) {
                if chat.members.get(&id).is_some_and(|member| member.session.is_none()) {
                    chat.send(id, NATS_AWAY.into());
                }
            }
        }
        self.end_waits(|wait| is_long && matches!(wait, Wait::Outage))
    }

    /// A session's `/mark` waits behind its line, and without an answer its client would connect again. One
    /// who is leaving need not wait until NATS has room, or is back.
    fn attend_to_long_waits(&mut self, chat: &mut Chat) {
        let waiting: Vec<_> = match self.outage {
            Some(_) => self.waits.keys().collect(),
            None => self.tickets.range(..=self.count_at_last_tick).map(|(_, id)| id).collect(),
        };
        for &id in waiting {
            if let Some(change) = self.waits.get(&id).and_then(Wait::leaving) {
                chat.see_off(id, change);
            } else if chat.members.get(&id).is_some_and(|member| member.place.listens == Some(Form::Numbered)) {
                chat.send_mark(id);
            }
        }
        self.count_at_last_tick = self.count;
    }

    fn end_waits(&mut self, is_over: impl Fn(&Wait) -> bool) -> Vec<Finished> {
        self.waits.extract_if(.., |_, wait| is_over(wait)).map(|(member, _)| Finished::retry(member)).collect()
    }

    /// Frees the names that this server's members no longer use, and takes again those that others have freed because
    /// they took it for dead.
    fn repair_claims(&mut self, chat: &Chat) {
        for (key, claim) in &mut self.claims {
            let is_unused = match claim.member {
                MemberId::Local { .. } => chat.names.get(key) != Some(&claim.member),
                MemberId::Remote { server, .. } => server == self.server,
            };
            if is_unused && !std::mem::replace(&mut claim.is_being_freed, true) {
                self.count += 1;
                let record = Record::new(self.server, self.count, Body::Name(NameChange::release(key, claim.revision)));
                self.connection.send(Order::Store(record, vec![(key.clone(), Some(claim.revision))]));
            }
        }
        for (&id, member) in chat.local_members() {
            if self.claims.get(&member.name.key).is_none_or(|claim| claim.is_stale) && !self.waits.contains_key(&id) {
                self.claim(chat, id, &member.name, &member.place.room, member.session);
                self.waits.insert(id, Wait::Reclaim { has_requests: false, is_for_speech: false });
            }
        }
    }

    fn drop_unused_numbers(&mut self, chat: &Chat) {
        for (_, number) in
            self.numbers.extract_if(.., |id, _| !chat.members.contains_key(id) && !self.waits.contains_key(id))
        {
            self.by_number.remove(&number);
        }
        self.latest_hellos.retain(|_, number| self.by_number.contains_key(number));
    }
}
