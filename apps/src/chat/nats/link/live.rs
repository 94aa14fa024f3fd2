//! Follows the records as they are stored, and stores the hub's. Any fault ends it.

use super::reorder::{Reorder, Waiting};
use super::signals::{EVERYONE, Signal};
use super::{Claim, Followed, Link, MOST_BACKLOG, OVERHEAD, Proposal};
use crate::chat::KIB;
use crate::chat::nats::peers::{HEARTBEAT, Peers};
use crate::chat::nats::record::{Body, Log, Readers};
use crate::chat::nats::store::{self, Fault, LIVE, Put, Read, Stored};
use crate::chat::nats::{Expected, News, Order, Outcome};
use async_nats::connection::State;
use async_nats::header::{NATS_LAST_SEQUENCE, NATS_SEQUENCE};
use async_nats::{Message, Subscriber};
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, AbortHandle, Abortable, FuturesUnordered, SelectAll};
use futures_util::{FutureExt, StreamExt};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::coop::unconstrained;
use tokio::time::{sleep_until, timeout};

/// For a heartbeat or a stored record to come back.
const PATIENCE: Duration = Duration::from_secs(5);
/// After this long without its own heartbeat, a server may have been stopped, and stores nothing until it knows more.
const DOUBT: Duration = Duration::from_secs(3);
/// How often the link looks at its clocks, and at the logs in which members are behind.
const CHECK: Duration = Duration::from_millis(200);
const CHECK_WHILE_BEHIND: Duration = Duration::from_millis(5);
/// From this much that its members have not taken, a server asks a log's speakers to wait.
const BEHIND: usize = 128 * KIB;
/// For this long, unless it asks again.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// For the records in a gap, with a NATS that does not keep their order.
const REORDER_WAIT: Duration = Duration::from_millis(20);
const MOST_REORDERED: usize = 16 * 1024;
const MOST_PUTS: usize = 256;
const MOST_READS: usize = 16;

enum Done {
    Put(u64, Put),
    Read(Log, Read),
    Chores,
}

/// A ticket that JetStream has answered.
struct Due {
    since: Instant,
    /// Where a line is stored.
    sequence: Option<u64>,
}

pub struct Live {
    losses: u64,
    /// Records up to this sequence number were read from the stream.
    caught_up: u64,
    reorder: Reorder,
    messages: SelectAll<Abortable<Subscriber>>,
    subscriptions: BTreeMap<Log, AbortHandle>,
    tasks: FuturesUnordered<LocalBoxFuture<'static, Result<Done, Fault>>>,
    peers: Peers,
    has_chores_under_way: bool,
    next_check: Instant,
    /// Logs that wait to be read.
    unread: VecDeque<Log>,
    /// Those that are being read, with what has come meanwhile.
    reading: BTreeMap<Log, Vec<Stored>>,
    /// Tickets that wait to be sent.
    unsent: VecDeque<u64>,
    puts: usize,

    due: BTreeMap<u64, Due>,
    /// This server's members that are behind, and when it last said so.
    behind: BTreeMap<Readers, Instant>,
    /// Those of any server, and since when.
    holds: BTreeMap<Readers, BTreeMap<u64, Instant>>,
    /// Tickets that wait for a hold to end, or for another try.
    held: Vec<u64>,
}

impl Live {
    /// Subscribes, and then catches up, so that no record is missed between the two.
    pub async fn start(link: &mut Link) -> Result<Self, Fault> {
        if link.client.core.connection_state() != State::Connected {
            return Err("there is no connection".into());
        }
        link.check_backlog()?;
        let now = Instant::now();
        let mut live = Self {
            losses: link.client.losses(),
            caught_up: 0,
            reorder: Reorder::new(Duration::ZERO, 0),
            messages: SelectAll::new(),
            subscriptions: BTreeMap::new(),
            tasks: FuturesUnordered::new(),
            peers: Peers::new(link.server, now),
            has_chores_under_way: false,
            next_check: now,
            unread: link.logs.iter().filter(|(_, log)| log.last.is_none()).map(|(key, _)| key.clone()).collect(),
            reading: BTreeMap::new(),
            unsent: link.proposals.keys().copied().collect(),
            puts: 0,
            due: BTreeMap::new(),
            behind: BTreeMap::new(),
            holds: BTreeMap::new(),
            held: Vec::new(),
        };
        link.reopen_store().await?;
        live.subscribe(link, "state.>").await?;
        live.subscribe(link, EVERYONE).await?;
        for (log, _) in link.logs.iter().filter(|(_, log)| log.last.is_some()) {
            live.follow(link, log).await?;
        }
        let (missed, newer) = live.collect_during(link.read_missed()).await?;
        live.check_losses(link)?;
        link.catch_up(missed);
        live.caught_up = link.position;
        let keeps_order = link.client.core.is_server_compatible(2, 10, 0);
        live.reorder = Reorder::new(if keeps_order { Duration::ZERO } else { REORDER_WAIT }, link.position);
        live.peers = Peers::new(link.server, Instant::now());
        live.peers.dead(link.holders());
        live.on_messages(link, newer)?;
        Ok(live)
    }

    /// Keeps what comes meanwhile, of which async-nats would hold too little.
    async fn collect_during<T>(
        &mut self,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<(T, Vec<Message>), Fault> {
        let mut work = std::pin::pin!(work);
        let mut messages = Vec::new();
        let mut bytes = 0;
        loop {
            tokio::select! {
                result = &mut work => return Ok((result?, messages)),
                Some(message) = self.messages.next(), if bytes < MOST_BACKLOG => {
                    bytes += message.length + OVERHEAD;
                    messages.push(message);
                }
            }
        }
    }

    async fn subscribe(&mut self, link: &Link, subject: &str) -> Result<AbortHandle, Fault> {
        let subscriber = timeout(PATIENCE, link.client.core.subscribe(format!("{LIVE}.{subject}"))).await??;
        let (subscriber, handle) = stream::abortable(subscriber);
        self.messages.push(subscriber);
        Ok(handle)
    }

    async fn follow(&mut self, link: &Link, log: &Log) -> Result<(), Fault> {
        let subscription = self.subscribe(link, &log.subject()).await?;
        self.subscriptions.insert(log.clone(), subscription);
        Ok(())
    }

    fn check_losses(&self, link: &Link) -> Result<(), Fault> {
        if link.client.losses() == self.losses { Ok(()) } else { Err("the connection was lost".into()) }
    }

    /// Waits for something to happen, and deals with it. False once the hub is gone.
    pub async fn step(&mut self, link: &mut Link) -> Result<bool, Fault> {
        self.start_tasks(link).await?;
        let release = self.reorder.deadline().filter(|_| !self.awaits_previous(link));
        tokio::select! {
            Some(message) = self.messages.next() => self.on_messages(link, vec![message])?,
            Some(done) = self.tasks.next() => self.on_done(link, done?)?,
            order = link.orders.recv() => match order {
                Some(order) => self.on_order(link, order),
                None => return Ok(false),
            },
            () = sleep_until(release.unwrap_or(self.next_check).into()), if release.is_some() => self.pass_on(link)?,
            () = sleep_until(self.next_check.into()) => self.check(link)?,
        }
        Ok(true)
    }

    fn on_order(&mut self, link: &mut Link, order: Order) {
        match order {
            Order::Follow(log) => {
                link.logs.insert(log.clone(), Followed::default());
                self.unread.push_back(log);
            }
            Order::Unfollow(log) => {
                link.logs.remove(&log);
                self.subscriptions.remove(&log).inspect(|subscription| subscription.abort());
            }
            Order::Store(record, expected) => {
                self.unsent.push_back(record.ticket);
                link.proposals.insert(record.ticket, Proposal { record: Arc::new(record), expected });
            }
            Order::Sync(ticket) => self.signal(link, Signal::Synced(ticket), Log::Server(link.server).subject()),
        }
    }

    fn signal(&self, link: &Link, signal: Signal, subject: String) {
        let client = link.client.clone();
        tokio::spawn(async move { signal.send(&client, &subject).await });
    }

    async fn start_tasks(&mut self, link: &mut Link) -> Result<(), Fault> {
        while self.reading.len() < MOST_READS
            && let Some(log) = self.unread.pop_front()
        {
            self.follow(link, &log).await?;
            self.reading.insert(log.clone(), Vec::new());
            let store = link.store.clone();
            self.tasks.push(Box::pin(async move { store.read(&log, 0).await.map(|read| Done::Read(log, read)) }));
        }
        let is_in_doubt = self.peers.last_counted().elapsed() > DOUBT;
        while self.puts < MOST_PUTS
            && !is_in_doubt
            && let Some(ticket) = self.unsent.pop_front()
        {
            let Some(Proposal { record, expected }) = link.proposals.get(&ticket) else { continue };
            if matches!(&record.body, Body::Lines(lines) if self.holds.contains_key(&lines.readers())) {
                self.held.push(ticket);
            } else if !link.holds(expected) {
                link.finish(ticket, Outcome::Conflict);
            } else {
                let (store, record, expected) = (link.store.clone(), record.clone(), expected.id);
                self.tasks.push(Box::pin(async move { Ok(Done::Put(ticket, store.put(&record, expected).await?)) }));
                self.puts += 1;
            }
        }
        Ok(())
    }

    fn on_done(&mut self, link: &mut Link, done: Done) -> Result<(), Fault> {
        self.check_losses(link)?;
        match done {
            Done::Put(ticket, put) => {
                self.puts -= 1;
                self.on_put(link, ticket, put);
            }
            Done::Read(log, read) => {
                let newer = self.reading.remove(&log).unwrap_or_default();
                link.restore(log, read, newer);
            }
            Done::Chores => self.has_chores_under_way = false,
        }
        Ok(())
    }

    fn on_put(&mut self, link: &mut Link, ticket: u64, put: Put) {
        let Some(Proposal { record, expected }) = link.proposals.get(&ticket) else { return };
        match (put, &record.body) {
            // A member cannot be refused its leaving, so that is tried again.
            (Put::Refused(why), Body::Name { holder: None, .. }) => {
                log::debug!("NATS does not free a name: {why:?}");
                self.held.push(ticket);
            }
            // The record that was in the way may be gone again, and then nothing will tell of it.
            (Put::Conflict, _) if expected.id.is_none() && link.holds(expected) => self.held.push(ticket),
            (Put::Refused(why), _) => link.finish(ticket, Outcome::Refused(why)),
            (Put::Stored(_), Body::Lines(lines)) if link.logs.get(&lines.log).is_none_or(|log| log.last.is_none()) => {
                link.finish(ticket, Outcome::Done)
            }
            (Put::Stored(sequence), Body::Lines(_)) => {
                _ = self.due.insert(ticket, Due { since: Instant::now(), sequence: Some(sequence) })
            }
            _ => _ = self.due.insert(ticket, Due { since: Instant::now(), sequence: None }),
        }
        self.finish_due(link);
    }

    /// Finishes the answered tickets whose records will not come: a name that another has got first, and a line that
    /// another server has stored for the same session.
    fn finish_due(&mut self, link: &mut Link) {
        self.due.retain(|&ticket, due| {
            if link.has_conflict(ticket) {
                link.finish(ticket, Outcome::Conflict);
            } else if due.sequence.is_some_and(|sequence| sequence <= link.position) {
                link.finish(ticket, Outcome::Done);
            }
            link.proposals.contains_key(&ticket)
        });
    }

    /// Each subscription has its own queue. What is in all of them together is all that NATS has sent up to some point.
    fn on_messages(&mut self, link: &mut Link, mut messages: Vec<Message>) -> Result<(), Fault> {
        while let Some(Some(message)) = unconstrained(self.messages.next()).now_or_never() {
            messages.push(message);
        }
        self.check_losses(link)?;
        let header = |message: &Message, name| message.headers.as_ref()?.get(name)?.as_str().parse::<u64>().ok();
        let now = Instant::now();
        let mut signals = Vec::new();
        for message in messages {
            match header(&message, NATS_SEQUENCE) {
                Some(sequence) if sequence <= self.caught_up => {}
                Some(sequence) => {
                    let previous = header(&message, NATS_LAST_SEQUENCE).unwrap_or(0);
                    if let Some(stored) = store::decode(sequence, &message.payload) {
                        self.reorder.add_record(Waiting { stored, previous, since: now });
                    }
                }
                None => signals.extend(serde_json::from_slice::<Signal>(&message.payload)),
            }
        }
        // Last, so that a `Synced` comes after all records that were sent before it.
        for signal in signals {
            self.reorder.add_signal(signal);
        }
        self.pass_on(link)
    }

    /// Whether the next record is a line whose log has an earlier one that has not come.
    fn awaits_previous(&self, link: &Link) -> bool {
        let Some(Waiting { stored: (_, record), previous, .. }) = self.reorder.first() else { return false };
        let Body::Lines(lines) = &record.body else { return false };
        link.logs.get(&lines.log).and_then(|log| log.last).is_some_and(|last| *previous > last)
    }

    fn pass_on(&mut self, link: &mut Link) -> Result<(), Fault> {
        let now = Instant::now();
        while !self.awaits_previous(link)
            && let Some(stored) = self.reorder.next_record(now)
        {
            self.on_record(link, stored);
        }
        while let Some(signal) = self.reorder.next_signal() {
            self.on_signal(link, signal);
        }
        // In a cluster, NATS can lose a message and keep the connection.
        if self.reorder.len() > MOST_REORDERED || self.reorder.first().is_some_and(|first| now > first.since + DOUBT) {
            return Err("a record has not arrived".into());
        }
        self.finish_due(link);
        link.check_backlog()
    }

    fn on_record(&mut self, link: &mut Link, stored: Stored) {
        let (sequence, record) = &stored;
        let readers = if let Body::Lines(lines) = &record.body { Some(lines.readers()) } else { None };
        let log = readers.as_ref().map(|(log, _)| log);
        if let Some(newer) = log.and_then(|log| self.reading.get_mut(log)) {
            newer.push(stored);
            return;
        }
        let is_newer = |claim: &Claim| claim.id > link.store.id_of(*sequence);
        if matches!(&record.body, Body::Name { key, .. } if link.names.get(key).is_some_and(is_newer)) {
            return;
        }
        link.pass_on(stored);
        if let Some(readers) = readers
            && !self.behind.contains_key(&readers)
            && link.backlog_of(&readers) > BEHIND
        {
            self.say_behind(link, readers, true);
            self.next_check = Instant::now() + CHECK_WHILE_BEHIND;
        }
    }

    fn say_behind(&mut self, link: &Link, readers: Readers, is_behind: bool) {
        // Those who write a private line do not follow its log.
        let subject = if let (room @ Log::Room(_), _) = &readers { room.subject() } else { EVERYONE.into() };
        self.signal(link, Signal::Behind { server: link.server, readers: readers.clone(), is_behind }, subject);
        if is_behind {
            self.behind.insert(readers, Instant::now());
        } else {
            self.behind.remove(&readers);
        }
    }

    fn on_signal(&mut self, link: &mut Link, signal: Signal) {
        match signal {
            Signal::Alive(server) => {
                if self.peers.on_heartbeat(server, Instant::now()) {
                    self.start_chores(link);
                }
            }
            Signal::Synced(ticket) => link.tell(News::Finished(ticket, Outcome::Done)),
            Signal::Behind { server, readers, is_behind: true } => {
                self.holds.entry(readers).or_default().insert(server, Instant::now());
            }
            Signal::Behind { server, readers, is_behind: false } => {
                self.holds.get_mut(&readers).map(|servers| servers.remove(&server));
                self.end_holds();
            }
        }
    }

    fn end_holds(&mut self) {
        self.holds.retain(|_, servers| {
            servers.retain(|_, since| since.elapsed() < LONGEST_HOLD);
            !servers.is_empty()
        });
        self.unsent.extend(self.held.drain(..));
    }

    fn start_chores(&mut self, link: &Link) {
        let dead = self.peers.dead(link.holders());
        if self.has_chores_under_way || !self.peers.has_chores() {
            return;
        }
        self.has_chores_under_way = true;
        let release = link.release_names(move |server| dead.contains(&server));
        let (store, server, bytes) = (link.store.clone(), link.server, link.limits.bytes);
        self.tasks.push(Box::pin(async move {
            release.await?;
            store.trim(server, bytes).await?;
            Ok(Done::Chores)
        }));
    }

    fn check(&mut self, link: &mut Link) -> Result<(), Fault> {
        self.check_losses(link)?;
        self.pass_on(link)?;
        if self.peers.last_counted().elapsed() > HEARTBEAT + PATIENCE
            || self.due.values().any(|due| due.since.elapsed() > PATIENCE)
        {
            return Err("it does not answer".into());
        }
        if let Some(inbox) = link.logs.get_mut(&Log::Server(link.server)) {
            inbox.backlogs.retain(|_, backlog| backlog.bytes() > 0);
        }
        for (readers, said) in self.behind.clone() {
            let is_behind = link.backlog_of(&readers) > BEHIND / 2;
            if !is_behind || said.elapsed() > LONGEST_HOLD / 2 {
                self.say_behind(link, readers, is_behind);
            }
        }
        self.end_holds();
        self.next_check = Instant::now() + if self.behind.is_empty() { CHECK } else { CHECK_WHILE_BEHIND };
        Ok(())
    }
}

impl Link {
    /// Whether the ticket is for a name whose record is no longer the expected one.
    fn has_conflict(&self, ticket: u64) -> bool {
        self.proposals.get(&ticket).is_some_and(|Proposal { record, expected }| {
            matches!(&record.body, Body::Name { .. }) && !self.holds(expected)
        })
    }

    fn holds(&self, expected: &Expected) -> bool {
        self.names.get(&expected.key).map(|claim| claim.id) == expected.id
    }

    fn backlog_of(&self, (log, to): &Readers) -> usize {
        self.logs.get(log).and_then(|log| log.backlogs.get(to)).map_or(0, |backlog| backlog.bytes())
    }

    /// The servers that hold names.
    fn holders(&self) -> BTreeSet<u64> {
        let mut servers = BTreeSet::new();
        servers.extend(self.names.values().map(|claim| claim.server));
        servers
    }
}
