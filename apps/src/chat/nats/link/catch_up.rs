//! Reads what the hub lacks, at the start and after any fault.

use super::state::Link;
use crate::chat::nats::client::{Fault, PATIENCE};
use crate::chat::nats::event::News;
use crate::chat::nats::record::{Body, Record};
use crate::chat::nats::store::{Place, Reader};
use crate::chat::nats::streams::{self, LOG, Label};
use futures_util::{FutureExt, StreamExt};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How often the link looks whether the hub has room again.
pub const WAIT_FOR_HUB: Duration = Duration::from_millis(5);

pub struct CaughtUp {
    pub reader: Reader,
    pub connection: u64,
    pub label: Label,
    pub log_size: u64,
}

impl Link {
    pub(super) async fn catch_up(&mut self) -> Result<CaughtUp, Fault> {
        let client = self.store.client.clone();
        let connection = client.connection().ok_or("there is no connection")?;
        let (label, log_size) = streams::open(&client, self.limits).await?;
        self.check_place(label).await?;

        // A name that changes while the claims are read is as the log says.
        let start = LOG.info(&client).await?.state.last_seq;
        let claims = self.store.claims(self.names.keys().map(|key| &**key)).await?;
        let mut changed = BTreeSet::new();
        let end = self.find_end().await?;
        // After a loss it reads the whole log again, and knows by their times which records it has had.
        let known_until = if self.place.sequence == 0 { self.place.nanos } else { 0 };
        let mut reader = self.store.read_after(self.place.sequence).await?;
        while self.place.sequence < end {
            let (place, record) = self.next_record(&mut reader).await?;
            if client.connection() != Some(connection) {
                return Err("the connection was lost".into());
            }
            if let Some(Record { body: Body::Name(change), .. }) = record.as_ref().filter(|_| place.sequence > start) {
                changed.insert(change.key.clone());
            }
            if place.nanos > known_until {
                self.on_record(place, record);
            } else if place.sequence >= end {
                self.place = place;
            }
        }
        self.correct_names(claims, changed);
        self.has_been_up = true;
        self.tell(News::Reached(self.last_id));
        self.tell(News::Up(client.core.max_payload()));
        Ok(CaughtUp { reader, connection, label, log_size })
    }

    /// Starts over if the log no longer has the last record that was read.
    async fn check_place(&mut self, label: Label) -> Result<(), Fault> {
        let Place { sequence, .. } = self.place;
        if sequence > 0 && self.store.place_of(sequence).await? != Some(self.place) {
            log::warn!("NATS no longer has the last record that this server has read, so lines may be missing");
            self.has_found_loss |= LOG.info(&self.store.client).await?.state.first_seq <= sequence;
            self.place.sequence = 0;
        }
        if self.first_id != label.first_id {
            self.first_id = label.first_id;
            self.last_id = self.last_id.max(label.first_id);
            self.tell(News::Trimmed(label.first_id));
        }
        Ok(())
    }

    /// The sequence number of a record that comes after all that are stored by now, or is the last of them.
    async fn find_end(&mut self) -> Result<u64, Fault> {
        let end = LOG.info(&self.store.client).await?.state.last_seq;
        let is_missing = end > self.place.sequence && self.store.place_of(end).await?.is_none();
        if !is_missing && !self.has_found_loss {
            return Ok(end);
        }
        self.store.put(Record::new(self.store.server, 0, Body::Lost(self.last_id)), None).await?;
        self.has_found_loss = false;
        Ok(LOG.info(&self.store.client).await?.state.last_seq)
    }

    async fn next_record(&mut self, reader: &mut Reader) -> Result<(Place, Option<Record>), Fault> {
        if self.has_room()
            && let Some(Some(next)) = reader.next().now_or_never()
        {
            return next;
        }
        self.flush();
        self.backlogs.retain(|_, backlog| backlog.bytes() > 0);
        while !self.has_room() && !self.orders.is_closed() {
            sleep(WAIT_FOR_HUB).await;
        }
        let next = timeout(PATIENCE, reader.next()).await.ok().flatten();
        next.filter(|_| !self.orders.is_closed()).ok_or("a record has not arrived")?
    }

    /// The stream of names has the last word where the log's limits, or a loss, have made the two differ.
    fn correct_names(&mut self, claims: Vec<Record>, mut settled: BTreeSet<Arc<str>>) {
        // Storing those again announces what has become of them.
        let proposed = self.proposals.values().filter(|(record, _)| matches!(record.body, Body::Name(_)));
        settled.extend(proposed.map(|(_, expected)| expected.key.clone()));
        let key_of =
            |record: &Record| if let Body::Name(change) = &record.body { Some(change.key.clone()) } else { None };
        let held: BTreeSet<_> = claims.iter().filter_map(key_of).collect();
        let gone = self.names.iter().filter(|(key, _)| !held.contains(*key));
        let releases: Vec<_> = gone.map(|(key, claim)| self.release_of(key, claim)).collect();
        for record in releases.into_iter().chain(claims) {
            if key_of(&record).is_some_and(|key| !settled.contains(&key)) {
                self.on_name(self.last_id, record);
            }
        }
    }
}
