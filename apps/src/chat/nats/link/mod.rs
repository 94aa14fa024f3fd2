//! Gives the hub the records that concern it, in the stream's order and each once, and stores the hub's own.
//!
//! It takes turns at two things. `catch_up.rs` reads from the stream what the hub lacks. `live.rs` then follows the
//! records as they are stored, until anything goes wrong. This file has what lasts from one turn to the next.

mod catch_up;
mod live;
mod reorder;
mod signals;

use super::backlog::{Backlog, Counter};
use super::connection::Client;
use super::record::{Body, Log, Record};
use super::store::{Fault, Store, Stored};
use super::{Event, Expected, News, Order, Outcome};
use crate::chat::KIB;
use crate::chat::history::HistoryLimits;
use futures_util::{StreamExt, stream};
use live::Live;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// For freeing this server's names at its end. The other servers free what is left.
const LAST_WAIT: Duration = Duration::from_secs(2);
/// How many names are freed at once.
const PARALLEL_RELEASES: usize = 64;
/// With this much that members have not taken, the link stops, and later catches up from the stream.
const MOST_BACKLOG: usize = 32 * KIB * KIB;
/// What a record or a line counts for, beyond its text.
const OVERHEAD: usize = 128;

/// The record that holds a name.
#[derive(Clone, Copy)]
struct Claim {
    id: u64,
    server: u64,
}

#[derive(Default)]
struct Followed {
    /// The sequence number of its last record that the hub has. `None` until it is restored.
    last: Option<u64>,
    /// In a server's log, one for each member that lines are for.
    backlogs: BTreeMap<Option<u64>, Counter>,
}

struct Proposal {
    record: Arc<Record>,
    expected: Expected,
}

pub struct Link {
    client: Client,
    store: Store,
    server: u64,
    limits: HistoryLimits,
    orders: UnboundedReceiver<Order>,
    /// For the hub, at the end of this step.
    events: Vec<Event>,
    backlog: Counter,
    /// The hub has every record of its own up to this sequence number.
    position: u64,
    /// Lines up to this sequence number may have been removed.
    trimmed: u64,
    names: BTreeMap<Arc<str>, Claim>,
    logs: BTreeMap<Log, Followed>,
    /// Those that are not finished, by their tickets.
    proposals: BTreeMap<u64, Proposal>,
}

impl Link {
    pub fn new(
        client: Client,
        store: Store,
        server: u64,
        limits: HistoryLimits,
        orders: UnboundedReceiver<Order>,
    ) -> Self {
        let inbox = Followed { last: Some(0), ..Followed::default() };
        Self {
            client,
            store,
            server,
            limits,
            orders,
            events: Vec::new(),
            backlog: Counter::default(),
            position: 0,
            trimmed: 0,
            names: BTreeMap::new(),
            logs: [(Log::Server(server), inbox)].into(),
            proposals: BTreeMap::new(),
        }
    }

    /// Returns once the hub is gone.
    pub async fn run(mut self, to_hub: Box<dyn Fn(Vec<Event>) + Send>) {
        let heartbeats = tokio::spawn(signals::send_heartbeats(self.client.clone(), self.server));
        let mut is_down = false;
        while let Err(fault) = self.serve(&to_hub, &mut is_down).await {
            if is_down {
                log::debug!("NATS is still away: {fault}");
            } else {
                log::warn!("NATS is away, so lines wait: {:?}", fault.to_string());
                self.tell(News::Down);
            }
            is_down = true;
            to_hub(std::mem::take(&mut self.events));
            sleep(RETRY_DELAY).await;
            if self.orders.is_closed() {
                return;
            }
        }
        heartbeats.abort();
        let release = self.release_names(|server| server == self.server);
        if !matches!(timeout(LAST_WAIT, release).await, Ok(Ok(()))) {
            log::warn!("not all names could be freed in NATS; the other servers will do that");
        }
    }

    async fn serve(&mut self, to_hub: &dyn Fn(Vec<Event>), is_down: &mut bool) -> Result<(), Fault> {
        let mut live = Live::start(self).await?;
        if std::mem::take(is_down) {
            log::warn!("NATS is back");
        }
        loop {
            if !self.events.is_empty() {
                to_hub(std::mem::take(&mut self.events));
            }
            if !live.step(self).await? {
                return Ok(());
            }
        }
    }

    fn tell(&mut self, news: News) {
        self.events.push(Event { news, backlog: Backlog::default() });
    }

    fn finish(&mut self, ticket: u64, outcome: Outcome) {
        if self.proposals.remove(&ticket).is_some() {
            self.tell(News::Finished(ticket, outcome));
        }
    }

    fn check_backlog(&self) -> Result<(), Fault> {
        if self.backlog.bytes() > MOST_BACKLOG { Err("this server is too far behind".into()) } else { Ok(()) }
    }

    /// Gives a record to the hub, unless it has had it.
    fn pass_on(&mut self, (sequence, record): Stored) {
        let id = self.store.id_of(sequence);
        let mut counters = vec![self.backlog.clone()];
        let mut bytes = OVERHEAD;
        match &record.body {
            Body::Name { key, holder: Some(_) } => {
                if self.names.get(key).is_some_and(|claim| claim.id == id) {
                    return;
                }
                self.names.insert(key.clone(), Claim { id, server: record.server });
            }
            Body::Name { key, holder: None } => _ = self.names.remove(key),
            Body::Lines(lines) => {
                let followed = self.logs.get_mut(&lines.log);
                let Some(followed) = followed.filter(|log| log.last.is_some_and(|last| last < sequence)) else {
                    return;
                };
                followed.last = Some(sequence);
                counters.push(followed.backlogs.entry(lines.to).or_default().clone());
                bytes += lines.texts.iter().map(String::len).sum::<usize>();
            }
            &Body::Trimmed(up_to) => {
                self.position = self.position.max(sequence);
                return self.note_trimmed(up_to);
            }
        }
        self.position = self.position.max(sequence);
        if record.server == self.server {
            self.proposals.remove(&record.ticket);
        }
        self.events.push(Event { news: News::Record(id, record), backlog: Backlog::new(counters, bytes) });
    }

    fn note_trimmed(&mut self, up_to: u64) {
        self.trimmed = self.trimmed.max(up_to);
        self.tell(News::Trimmed(self.store.last_id_of(self.trimmed)));
    }

    /// Frees the names that these servers hold.
    fn release_names<F: Fn(u64) -> bool>(&self, is_gone: F) -> impl Future<Output = Result<(), Fault>> + use<F> {
        let claims = self.names.iter().filter(|(_, claim)| is_gone(claim.server));
        let free = |key: &Arc<str>| Record::new(self.server, 0, Body::Name { key: key.clone(), holder: None });
        let releases: Vec<_> = claims.map(|(key, claim)| (free(key), claim.id)).collect();
        let store = self.store.clone();
        async move {
            let puts = stream::iter(&releases).map(|(record, id)| store.put(record, Some(*id)));
            let mut puts = puts.buffer_unordered(PARALLEL_RELEASES);
            while let Some(put) = puts.next().await {
                put?;
            }
            Ok(())
        }
    }
}
