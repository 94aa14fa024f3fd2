//! How far the hub has been told, and what it waits for.

use crate::chat::KIB;
use crate::chat::history::HistoryLimits;
use crate::chat::nats::client::Fault;
use crate::chat::nats::store::{Place, Store};
use crate::chat::records::backlog::{Backlog, Counter};
use crate::chat::records::event::{Event, Expected, News, Order, Outcome};
use crate::chat::records::{Body, FORMAT, Log, MOST_LINES, NO_SERVER, NameChange, Readers, Record};
use futures_util::{StreamExt, TryStreamExt, future, stream};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

/// How many records are remembered, to drop a repeat that JetStream has let through.
const MOST_REMEMBERED: usize = 16 * 1024;
/// The limit on what members have not taken is the size of the history, within these bounds.
const BACKLOG: std::ops::RangeInclusive<usize> = 512 * KIB..=32 * KIB * KIB;
/// What a record or a line counts for, beyond its text.
const OVERHEAD: usize = 128;
/// Every server that notices a loss says so, and members need to hear it only once.
const GAP_TIME: Duration = Duration::from_secs(5);
const PARALLEL_RELEASES: usize = 64;
const IDS: u64 = MOST_LINES as u64;

#[derive(Clone, Copy, PartialEq)]
pub struct Claim {
    pub revision: u64,
    pub server: u64,
    pub ticket: u64,
}

impl Claim {
    pub fn of(record: &Record) -> Option<Self> {
        let Body::Name(NameChange { holder: Some(_), revision, .. }) = record.body else { return None };
        Some(Self { revision, server: record.server, ticket: record.ticket })
    }
}

pub struct Link {
    pub(super) store: Store,
    pub(super) limits: HistoryLimits,
    pub(super) orders: UnboundedReceiver<Order>,
    to_hub: UnboundedSender<Vec<Event>>,
    events: Vec<Event>,
    backlog: Counter,
    /// The parts of that.
    pub(super) backlogs: BTreeMap<Readers, Counter>,
    /// What the ids of format 1 count from.
    pub(super) first_id: u64,
    /// That of the last record that has been read.
    pub(super) place: Place,
    /// The highest id that a line may have had.
    pub(super) last_id: u64,
    /// Once the hub has stopped, the id of the last line that its members have had.
    pub(super) read_until: u64,
    /// From then on the hub has members, who would miss what is lost.
    pub(super) has_been_up: bool,
    /// NATS has lost records, and the other servers are yet to be told.
    pub(super) has_found_loss: bool,
    /// The last record does not show that any server is running.
    pub(super) seems_shut_down: bool,
    last_gap: Option<Instant>,
    /// Lines have gone missing too soon after the last notice.
    has_late_gap: bool,
    /// With whether each is of a name.
    remembered: HashMap<(u64, u64), bool>,
    /// The same, the oldest first.
    remembered_order: VecDeque<(u64, u64)>,
    pub(super) names: BTreeMap<Arc<str>, Claim>,
    /// Records of format 1 that hold a private text, by their sequence numbers.
    pub(super) old_private: Vec<u64>,
    /// Those that are not finished, by their tickets.
    pub(super) proposals: BTreeMap<u64, (Record, Expected)>,
    /// The highest ticket that has gone to NATS.
    pub(super) last_sent: u64,
    /// Up to this ticket, a record may have been stored, and removed before this server could read it.
    last_in_doubt: u64,
    /// Of private texts.
    pub(super) removals: JoinSet<Result<(), Fault>>,
    /// Tickets of `Order::Sync`, each with the sequence number that it waits for, once that is known.
    pub(super) syncs: VecDeque<(u64, Option<u64>)>,
}

impl Link {
    pub fn new(
        store: Store,
        limits: HistoryLimits,
        orders: UnboundedReceiver<Order>,
        to_hub: UnboundedSender<Vec<Event>>,
        backlog: Counter,
    ) -> Self {
        Self {
            store,
            limits,
            orders,
            to_hub,
            events: Vec::new(),
            backlog,
            backlogs: BTreeMap::new(),
            first_id: 0,
            place: Place::default(),
            last_id: 0,
            read_until: 0,
            has_been_up: false,
            has_found_loss: false,
            seems_shut_down: false,
            last_gap: None,
            has_late_gap: false,
            remembered: HashMap::new(),
            remembered_order: VecDeque::new(),
            names: BTreeMap::new(),
            old_private: Vec::new(),
            proposals: BTreeMap::new(),
            last_sent: 0,
            last_in_doubt: 0,
            removals: JoinSet::new(),
            syncs: VecDeque::new(),
        }
    }

    pub(super) fn tell(&mut self, news: News) {
        self.events.push(Event { news, backlog: Backlog::default() });
    }

    pub(super) fn flush(&mut self) {
        if !self.events.is_empty() {
            // The hub is gone only during a shutdown.
            let _ = self.to_hub.send(std::mem::take(&mut self.events));
        }
    }

    pub(super) fn finish(&mut self, ticket: u64, outcome: Outcome) {
        if self.proposals.remove(&ticket).is_some() {
            self.tell(News::Finished(ticket, outcome));
        }
    }

    /// For a record that cannot be stored, since a name has changed.
    pub(super) fn withdraw(&mut self, ticket: u64) {
        let Some((record, _)) = self.proposals.get(&ticket) else { return };
        // A session's line has a number, by which a repeat is known.
        let may_double = matches!(&record.body, Body::Lines(lines) if lines.author.is_none());
        self.finish(
            ticket,
            if may_double && ticket <= self.last_in_doubt { Outcome::Unknown } else { Outcome::Conflict },
        );
    }

    pub(super) fn forget_texts(&mut self, log: Log, only: Option<(u64, u64)>) {
        while self.removals.try_join_next().is_some() {}
        self.removals.spawn(self.store.clone().forget_texts(log, only));
    }

    /// Whether the hub can take more records.
    pub(super) fn has_room(&self) -> bool {
        self.backlog.bytes() < self.limits.bytes.clamp(*BACKLOG.start(), *BACKLOG.end())
    }

    pub(super) fn holds(&self, expected: &Expected) -> bool {
        expected.iter().all(|(key, revision)| self.names.get(key).map(|claim| claim.revision) == *revision)
    }

    /// False if members have only just had a notice.
    pub(super) fn note_gap(&mut self, up_to: u64) -> bool {
        self.tell(News::Trimmed(up_to));
        let is_due = self.last_gap.is_none_or(|last| last.elapsed() > GAP_TIME);
        if self.has_been_up && is_due {
            self.last_gap = Some(Instant::now());
            self.tell(News::Gap);
        }
        is_due
    }

    pub(super) fn announce_late_gap(&mut self) {
        if std::mem::take(&mut self.has_late_gap) {
            self.tell(News::Gap);
        }
    }

    /// After a loss, a server may store a claim again that the others have read and then freed.
    pub(super) fn forget_claims(&mut self) {
        self.remembered.retain(|_, is_name| !*is_name);
    }

    /// The time keeps ids rising when a power cut makes NATS use sequence numbers again.
    fn id_of(&self, place: Place, format: u32) -> u64 {
        let base = if format == 1 { self.first_id } else { place.nanos / 1000 };
        (base + place.sequence * IDS).max(self.last_id + 1)
    }

    /// Takes the log's next record. Returns its readers, if the hub gets lines.
    pub(super) fn on_record(&mut self, place: Place, record: Option<Record>) -> Option<Readers> {
        let before = std::mem::replace(&mut self.place, place);
        let id = self.id_of(place, record.as_ref().map_or(FORMAT, |record| record.format));
        self.last_id = id + IDS - 1;
        // The log's limits have taken those between.
        if place.sequence > before.sequence + 1 {
            self.tell(News::Skipped(id - 1));
            self.last_in_doubt = self.last_sent;
            // In old parts, they were only the oldest of a busy room.
            if self.has_been_up || before.sequence == 0 {
                self.has_late_gap |= !self.note_gap(id - 1);
            }
        }
        let record = record?;
        self.seems_shut_down = record.server == NO_SERVER;
        if record.identity().is_some_and(|identity| !self.remember(identity, matches!(record.body, Body::Name(_)))) {
            return None;
        }
        match &record.body {
            // Their servers have ended.
            Body::Name(_) if record.format == 1 => {}
            Body::Name(_) => self.on_name(id, record),
            &Body::Lost(last_id) => {
                self.last_id = self.last_id.max(last_id);
                self.note_gap(self.last_id);
                self.forget_claims();
            }
            Body::Mark => {}
            &Body::Trimmed(sequence) => self.tell(News::Trimmed(self.first_id + sequence * IDS + IDS - 1)),
            Body::Lines(lines) => {
                if lines.log.is_private() && record.format == 1 {
                    self.old_private.push(place.sequence);
                } else if lines.log == Log::Server(self.store.server) {
                    self.forget_texts(lines.log.clone(), record.identity());
                }
                let readers = lines.readers();
                let bytes = lines.texts.iter().map(|text| OVERHEAD + text.len()).sum();
                let counter = self.backlogs.entry(readers.clone()).or_default().clone();
                self.pass_on(id, record, Some(counter), bytes);
                return Some(readers);
            }
        }
        None
    }

    /// Whether the log has had this claim, and has freed its name since.
    pub(super) fn has_freed(&self, claim: &Record) -> bool {
        let is_free = matches!(&claim.body, Body::Name(change) if !self.names.contains_key(&change.key));
        is_free && claim.identity().is_some_and(|identity| self.remembered.contains_key(&identity))
    }

    /// False if it is known already.
    fn remember(&mut self, identity: (u64, u64), is_name: bool) -> bool {
        if self.remembered.insert(identity, is_name).is_some() {
            return false;
        }
        self.remembered_order.push_back(identity);
        if self.remembered_order.len() > MOST_REMEMBERED
            && let Some(oldest) = self.remembered_order.pop_front()
        {
            self.remembered.remove(&oldest);
        }
        true
    }

    pub(super) fn on_name(&mut self, id: u64, record: Record) {
        let Body::Name(NameChange { key, revision, .. }) = &record.body else { return };
        let is_change = match Claim::of(&record) {
            Some(claim) => self.names.insert(key.clone(), claim) != Some(claim),
            None => {
                self.names.get(key).is_some_and(|claim| claim.revision == *revision) && self.names.remove(key).is_some()
            }
        };
        if is_change {
            self.pass_on(id, record, None, 0);
        } else if record.server == self.store.server {
            self.finish(record.ticket, Outcome::Conflict);
        }
    }

    fn pass_on(&mut self, id: u64, record: Record, counter: Option<Counter>, bytes: usize) {
        if record.server == self.store.server {
            self.proposals.remove(&record.ticket);
        }
        let backlog = Backlog::new([Some(self.backlog.clone()), counter], OVERHEAD + bytes);
        self.events.push(Event { news: News::Record(id, record), backlog });
    }

    pub(super) fn release_of(&self, key: &Arc<str>, claim: &Claim) -> Record {
        let read_until = if claim.server == self.store.server { self.read_until } else { 0 };
        Record::new(
            self.store.server,
            0,
            Body::Name(NameChange { read_until, ..NameChange::release(key, claim.revision) }),
        )
    }

    /// Frees the names that these servers hold.
    pub(super) fn release_names<F: Fn(u64) -> bool>(
        &self,
        is_gone: F,
    ) -> impl Future<Output = Result<(), Fault>> + use<F> {
        let claims = self.names.iter().filter(|(_, claim)| is_gone(claim.server));
        let releases: Vec<_> = claims.map(|(key, claim)| self.release_of(key, claim)).collect();
        let store = self.store.clone();
        async move {
            let puts = stream::iter(releases).map(|record| store.put(record, None));
            puts.buffer_unordered(PARALLEL_RELEASES).try_for_each(|_| future::ok(())).await
        }
    }
}
