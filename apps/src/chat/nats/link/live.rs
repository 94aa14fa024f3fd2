//! Follows the log, and stores the hub's records. Any fault ends it.

use super::catch_up::{CaughtUp, WAIT_FOR_HUB};
use super::pace::Pace;
use super::peers::Peers;
use super::signals::Signal;
use super::state::Link;
use crate::chat::history::since_1970;
use crate::chat::nats::client::{Fault, PATIENCE};
use crate::chat::nats::store::{Place, Put, Reader};
use crate::chat::nats::streams::{LOG, NAMES, PRIVATE_TIME};
use crate::chat::records::event::{News, Order, Outcome};
use crate::chat::records::{Body, Log, NameChange, Record};
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use std::collections::{BTreeSet, VecDeque};
use std::pin::pin;
use std::time::{Duration, Instant, SystemTime};
use tokio::time::sleep;

/// After this long without its own heartbeat, a server may have been stopped and taken for dead.
const DOUBT: Duration = Duration::from_secs(4);
/// How often the link looks at its clocks.
const CHECK: Duration = Duration::from_millis(200);
/// How many records go to the hub at once, at most.
const MOST_AT_ONCE: usize = 256;

enum Done {
    Put(u64, Put),
    /// The log's last sequence number, for that many syncs.
    End(u64, usize),
    /// With how many of the old private texts have been removed.
    Chores(usize),
    /// The revision of a claim that NATS no longer has.
    Missing(Option<u64>),
}

pub struct Live<'a> {
    link: &'a mut Link,
    reader: Reader,
    connection: u64,
    /// When the private texts of format 1 are to go, since 1970.
    old_private_end: Duration,
    tasks: FuturesUnordered<LocalBoxFuture<'static, Result<Done, Fault>>>,
    peers: Peers,
    pace: Pace,
    has_chores_under_way: bool,
    is_asking_for_end: bool,
    /// The log goes at least this far.
    end: u64,
    /// When the last record came, or none was due.
    last_progress: Instant,
    /// Tickets that wait to be sent.
    unsent: VecDeque<u64>,
    /// Those that wait for a hold to end, or for another try.
    held: Vec<u64>,
    puts: usize,
    /// Those that JetStream has answered, by the sequence number that settles them.
    due: BTreeSet<(u64, u64)>,
}

impl<'a> Live<'a> {
    /// Returns `Ok` once the hub is gone.
    pub async fn run(
        link: &'a mut Link,
        CaughtUp { reader, mut signals, connection, label, log_size }: CaughtUp,
    ) -> Result<(), Fault> {
        let now = Instant::now();
        for (_, sequence) in &mut link.syncs {
            *sequence = None;
        }
        let mut live = Self {
            reader,
            connection,
            old_private_end: Duration::from_secs(label.since) + PRIVATE_TIME,
            tasks: FuturesUnordered::new(),
            peers: Peers::new(link.store.server, link.store.client.is_cluster(), now),
            pace: Pace::new(link.store.server, log_size),
            has_chores_under_way: false,
            is_asking_for_end: false,
            end: 0,
            last_progress: now,
            unsent: link.proposals.keys().copied().collect(),
            held: Vec::new(),
            puts: 0,
            due: BTreeSet::new(),
            link,
        };
        live.peers.dead(live.holders());
        let mut next_check = pin!(sleep(Duration::ZERO));
        loop {
            live.settle()?;
            let is_waiting = !live.link.has_room() || live.pace.has_members_behind();
            if is_waiting && next_check.deadline() > (Instant::now() + WAIT_FOR_HUB).into() {
                next_check.set(sleep(WAIT_FOR_HUB));
            }
            tokio::select! {
                next = live.reader.next(), if live.link.has_room() => live.on_records(next.ok_or("the consumer has ended")??)?,
                Some(done) = live.tasks.next() => live.on_done(done?)?,
                Some(message) = signals.next() => live.on_signal(&message.payload)?,
                order = live.link.orders.recv() => match order {
                    Some(order) => live.on_order(order),
                    None => return Ok(()),
                },
                () = &mut next_check => {
                    live.check()?;
                    next_check.set(sleep(CHECK));
                }
            }
        }
    }

    /// Fails if what this server knows may be out of date.
    fn check_trust(&self) -> Result<(), Fault> {
        if self.link.store.client.connection() != Some(self.connection) {
            return Err("the connection was lost".into());
        }
        if self.peers.last_counted().elapsed() > DOUBT {
            return Err("no heartbeat has come back".into());
        }
        Ok(())
    }

    /// Follows each event: finishes what has waited for it, and starts what can be started.
    fn settle(&mut self) -> Result<(), Fault> {
        self.check_trust()?;
        let sequence = self.link.place.sequence;
        while let Some(&(_, ticket)) = self.due.first().filter(|(due, _)| *due <= sequence) {
            self.due.pop_first();
            self.finish_unseen(ticket)?;
        }
        while let Some((ticket, _)) = self.link.syncs.pop_front_if(|(_, end)| end.is_some_and(|end| end <= sequence)) {
            self.link.tell(News::Reached(self.link.last_id));
            self.link.tell(News::Finished(ticket, Outcome::Done));
        }
        if self.link.syncs.back().is_some_and(|(_, end)| end.is_none()) {
            self.ask_for_end();
        }
        self.start_puts();
        for signal in self.pace.signals.drain(..) {
            signal.send_soon(&self.link.store.client);
        }
        self.link.flush();
        Ok(())
    }

    /// The log has passed the ticket's place. If it is still open, its record was not there to be read.
    fn finish_unseen(&mut self, ticket: u64) -> Result<(), Fault> {
        let Some((record, expected)) = self.link.proposals.get(&ticket) else { return Ok(()) };
        let is_name = matches!(record.body, Body::Name(_));
        let is_out_of_date = is_name && self.link.holds(expected);
        self.link.finish(ticket, if is_name { Outcome::Conflict } else { Outcome::Done });
        if is_out_of_date { Err("a name is not as the log says".into()) } else { Ok(()) }
    }

    fn start_puts(&mut self) {
        // What all servers have under way can put a reader that much further behind than the window.
        let share = (self.pace.window as usize / 2 / self.peers.count()).max(1);
        while self.puts + self.due.len() < share
            && !self.pace.is_ahead(self.link.place.sequence)
            && let Some(ticket) = self.unsent.pop_front()
        {
            let Some((record, expected)) = self.link.proposals.get(&ticket) else { continue };
            if matches!(&record.body, Body::Lines(lines) if self.pace.holds(&lines.readers())) {
                self.held.push(ticket);
            } else if self.link.holds(expected) {
                let store = self.link.store.clone();
                let record = record.clone();
                let revision = expected.first().and_then(|(_, revision)| *revision);
                self.tasks.push(Box::pin(async move { Ok(Done::Put(ticket, store.put(record, revision).await?)) }));
                self.puts += 1;
                self.link.last_sent = self.link.last_sent.max(ticket);
            } else {
                self.link.withdraw(ticket);
            }
        }
    }

    fn ask_for_end(&mut self) {
        if !std::mem::replace(&mut self.is_asking_for_end, true) {
            let client = self.link.store.client.clone();
            let syncs = self.link.syncs.iter().filter(|(_, end)| end.is_none()).count();
            self.tasks.push(Box::pin(async move { Ok(Done::End(LOG.info(&client).await?.state.last_seq, syncs)) }));
        }
    }

    fn on_order(&mut self, order: Order) {
        match order {
            Order::Store(record, expected) => {
                self.unsent.push_back(record.ticket);
                self.link.proposals.insert(record.ticket, (record, expected));
            }
            Order::Sync(ticket) => self.link.syncs.push_back((ticket, None)),
            Order::Stop(read_until) => self.link.read_until = read_until,
            Order::Forget(session) => self.link.forget_texts(Log::Session(session), None),
        }
    }

    fn on_records(&mut self, first: (Place, Option<Record>)) -> Result<(), Fault> {
        self.check_trust()?;
        self.on_record(first)?;
        for _ in 1..MOST_AT_ONCE {
            let Some(Some(next)) = self.link.has_room().then(|| self.reader.next().now_or_never()).flatten() else {
                break;
            };
            self.on_record(next?)?;
        }
        self.last_progress = Instant::now();
        self.pace.note_place(self.link.place.sequence, self.last_progress);
        Ok(())
    }

    fn on_record(&mut self, (place, record): (Place, Option<Record>)) -> Result<(), Fault> {
        if place.sequence <= self.link.place.sequence {
            return Err("the log has gone back".into());
        }
        let has_missed = place.sequence > self.link.place.sequence + 1;
        if let Some(readers) = self.link.on_record(place, record) {
            let backlog = self.link.backlogs.get(&readers).map_or(0, |backlog| backlog.bytes());
            self.pace.note_backlog(readers, backlog);
        }
        if has_missed { Err("records were removed unread, and names may have changed in those".into()) } else { Ok(()) }
    }

    fn on_done(&mut self, done: Done) -> Result<(), Fault> {
        match done {
            Done::Put(ticket, put) => {
                self.puts -= 1;
                self.on_put(ticket, put);
            }
            Done::End(end, syncs) => {
                if end < self.end {
                    return Err("the log has gone back".into());
                }
                self.is_asking_for_end = false;
                self.end = end;
                for (_, sequence) in self.link.syncs.iter_mut().filter(|(_, end)| end.is_none()).take(syncs) {
                    *sequence = Some(end);
                }
            }
            Done::Chores(removed) => {
                self.has_chores_under_way = false;
                self.link.old_private.drain(..removed);
            }
            Done::Missing(revision) if revision.is_some() && revision == self.link.oldest_claim() => {
                return Err("names have been removed".into());
            }
            Done::Missing(_) => {}
        }
        Ok(())
    }

    fn on_put(&mut self, ticket: u64, put: Put) {
        let Some((record, _)) = self.link.proposals.get(&ticket) else { return };
        match put {
            Put::At(sequence) => _ = self.due.insert((sequence, ticket)),
            Put::Later => self.held.push(ticket),
            // A member cannot be refused its leaving.
            Put::Refused(why) if matches!(record.body, Body::Name(NameChange { holder: None, .. })) => {
                log::debug!("NATS does not free a name: {why:?}");
                self.held.push(ticket);
            }
            Put::Refused(why) => self.link.finish(ticket, Outcome::Refused(why)),
        }
    }

    fn on_signal(&mut self, payload: &[u8]) -> Result<(), Fault> {
        self.check_trust()?;
        match serde_json::from_slice(payload) {
            Ok(Signal::Alive(server)) if self.peers.on_heartbeat(server, Instant::now()) => {
                // The last record before a silence may be lost on its way, and nothing else would show that.
                self.ask_for_end();
                self.check_names();
                self.start_chores();
            }
            Ok(Signal::At { server, sequence }) => self.pace.on_place(server, sequence),
            Ok(Signal::Behind { server, readers, is_behind }) => {
                self.pace.on_behind(server, readers, is_behind);
                self.unsent.extend(self.held.drain(..));
            }
            Ok(Signal::Alive(_)) | Err(_) => {}
        }
        Ok(())
    }

    /// A server that starts after a purge would not know this one's members, and would give their names to others.
    fn check_names(&mut self) {
        let Some(revision) = self.link.oldest_claim() else { return };
        let client = self.link.store.client.clone();
        let check = async move { Ok(Done::Missing(NAMES.has_lost(&client, revision).await.then_some(revision))) };
        self.tasks.push(Box::pin(check));
    }

    /// The servers that hold names.
    fn holders(&self) -> BTreeSet<u64> {
        self.link.names.values().map(|claim| claim.server).collect()
    }

    fn start_chores(&mut self) {
        let dead = self.peers.dead(self.holders());
        if self.has_chores_under_way || !self.peers.has_chores() {
            return;
        }
        self.has_chores_under_way = true;
        let release = self.link.release_names(move |server| dead.contains(&server));
        let is_time = since_1970(SystemTime::now()) > self.old_private_end;
        // A server that comes back checks its last record, and would take that one's removal for a loss.
        let is_due = |sequence: &u64| is_time && *sequence < self.link.place.sequence;
        let expired: Vec<_> = self.link.old_private.iter().copied().take_while(is_due).take(MOST_AT_ONCE).collect();
        let store = self.link.store.clone();
        let mark = self.link.seems_shut_down.then(|| Record::new(store.server, 0, Body::Mark));
        self.tasks.push(Box::pin(async move {
            release.await?;
            store.append_all(Vec::from_iter(mark)).await?;
            for &sequence in &expired {
                store.delete(&LOG, sequence).await?;
            }
            Ok(Done::Chores(expired.len()))
        }));
    }

    fn check(&mut self) -> Result<(), Fault> {
        let now = Instant::now();
        let sequence = self.link.place.sequence;
        if sequence >= self.end || !self.link.has_room() {
            self.last_progress = now;
        } else if now > self.last_progress + PATIENCE {
            return Err("a record has not arrived".into());
        }
        if self.link.has_room() {
            self.pace.note_place(sequence, now);
        }
        self.link.backlogs.retain(|_, backlog| backlog.bytes() > 0);
        self.pace.check(&self.link.backlogs);
        self.unsent.extend(self.held.drain(..));
        Ok(())
    }
}
