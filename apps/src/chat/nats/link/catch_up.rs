//! Reads what the hub lacks, at the start and after any fault.

use super::signals;
use super::state::{Claim, Link};
use crate::chat::nats::client::{Fault, PATIENCE};
use crate::chat::nats::store::{Place, Put, Reader};
use crate::chat::nats::streams::{self, LOG, Label};
use crate::chat::records::event::News;
use crate::chat::records::{Body, NO_SERVER, NameChange, Record};
use async_nats::Subscriber;
use futures_util::{FutureExt, StreamExt};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How often the link looks whether the hub has room again.
pub const WAIT_FOR_HUB: Duration = Duration::from_millis(5);

pub struct CaughtUp {
    pub reader: Reader,
    pub signals: Subscriber,
    pub connection: u64,
    pub label: Label,
    pub log_size: u64,
}

struct Reading {
    reader: Reader,
    connection: u64,
    /// The log's end before the claims were read.
    start: u64,
    /// Records up to this time have been had already.
    known_until: u64,
    /// Names for which the claims that were read may be out of date.
    settled: BTreeSet<Arc<str>>,
    /// Claims that have been freed since, which the hub may never have had.
    released: BTreeSet<(Arc<str>, u64)>,
}

impl Link {
    pub(super) async fn catch_up(&mut self) -> Result<CaughtUp, Fault> {
        let client = self.store.client.clone();
        let connection = client.connection().ok_or("there is no connection")?;
        self.store.node = client.node();
        let (label, log_size) = streams::open(&client, self.limits).await?;
        self.first_id = label.first_id;
        self.check_place().await?;

        let start = LOG.info(&client).await?.state.last_seq;
        let mut claims = self.store.claims(self.names.keys().map(|key| &**key)).await?;
        // NATS has lost their removal, or a node that is behind has answered.
        for freed in Vec::from_iter(claims.extract_if(.., |claim| self.has_freed(claim))) {
            if let Some((key, claim)) = key_of(&freed).zip(Claim::of(&freed)) {
                self.store.put(self.release_of(key, &claim), None).await?;
            }
        }
        if self.last_id == 0 && start > 0 && self.may_have_lost_end(start, &claims).await? {
            log::warn!("no chat server has outlived NATS, so the last lines before that may be lost");
            self.has_found_loss = true;
        }
        let end = self.find_end().await?;
        // After a loss it reads the whole log again, and knows by their times which records it has had.
        let known_until = if self.place.sequence == 0 { self.place.nanos } else { 0 };
        let reader = self.store.read_after(self.place.sequence, self.limits).await?;
        let settled = self.proposed_names();
        let mut reading = Reading { reader, connection, start, known_until, settled, released: BTreeSet::new() };
        self.read_up_to(end, &mut reading).await?;

        // Most differences are changes that are yet to be announced. Through the log, all see those in one order.
        let mut differences = self.differences(&claims, &reading);
        // A server that starts lacks only the claims that the log has dropped, which the others have.
        differences.retain(|record| self.has_been_up || Claim::of(record).is_none());
        if !differences.is_empty() {
            self.store.append_all(differences).await?;
            self.read_up_to(LOG.info(&client).await?.state.last_seq, &mut reading).await?;
        }
        for record in self.differences(&claims, &reading) {
            self.on_name(self.last_id, record);
        }
        let signals = signals::subscribe(&client, self.store.server).await?;
        self.announce_late_gap();
        self.has_been_up = true;
        self.tell(News::Reached(self.last_id));
        self.tell(News::Up(client.core.max_payload()));
        Ok(CaughtUp { reader: reading.reader, signals, connection, label, log_size })
    }

    /// Starts over if NATS has lost the last record that was read. Its limits may have removed that, which is no loss.
    async fn check_place(&mut self) -> Result<(), Fault> {
        let Place { sequence, .. } = self.place;
        if sequence == 0 {
            return Ok(());
        }
        let is_lost = match self.store.place_of(sequence).await? {
            Some(place) => place != self.place,
            None => LOG.info(&self.store.client).await?.state.last_seq < sequence,
        };
        if is_lost {
            log::warn!("NATS has lost records of the chat; the members of this server take their names again");
            self.has_found_loss = true;
            self.forget_claims();
            self.place.sequence = 0;
        }
        Ok(())
    }

    /// The sequence number of a record that comes after all that are stored by now, or is the last of them.
    async fn find_end(&mut self) -> Result<u64, Fault> {
        let end = LOG.info(&self.store.client).await?.state.last_seq;
        let is_missing = end > self.place.sequence && self.store.place_of(end).await?.is_none();
        let record = if is_missing || self.has_found_loss {
            Record::new(self.store.server, 0, Body::Lost(self.last_id))
        } else if end == 0 {
            // Ids begin here, and a session with an earlier one is told of a gap. Every server writes the same.
            Record::new(NO_SERVER, 1, Body::Lost(0))
        } else {
            return Ok(end);
        };
        if let Put::Refused(why) = self.store.put(record, None).await?
            && self.has_found_loss
        {
            return Err(format!("NATS has lost lines, and refuses the record of that: {why}").into());
        }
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

    async fn read_up_to(&mut self, end: u64, reading: &mut Reading) -> Result<(), Fault> {
        while self.place.sequence < end {
            let (place, record) = self.next_record(&mut reading.reader).await?;
            if self.store.client.connection() != Some(reading.connection) {
                return Err("the connection was lost".into());
            }
            let key = record.as_ref().and_then(key_of).filter(|_| place.sequence > reading.start).cloned();
            if let (Some(key), Some(Body::Name(NameChange { holder: None, revision, .. }))) =
                (&key, record.as_ref().map(|record| &record.body))
            {
                reading.released.insert((key.clone(), *revision));
            }
            let before = key.as_ref().map(|key| self.names.get(key).copied());
            if place.nanos > reading.known_until {
                self.on_record(place, record);
            } else if place.sequence >= end {
                // NATS's clock has gone back, so the record of the loss looks like one that has been had.
                self.place = place;
                self.note_gap(self.last_id);
            }
            reading.settled.extend(key.filter(|key| before != Some(self.names.get(key).copied())));
        }
        Ok(())
    }

    /// Storing those again announces what has become of them.
    fn proposed_names(&self) -> BTreeSet<Arc<str>> {
        self.proposals.values().filter_map(|(record, _)| key_of(record)).cloned().collect()
    }

    /// The revision of this server's oldest claim that it is not changing.
    pub(super) fn oldest_claim(&self) -> Option<u64> {
        let changing = self.proposed_names();
        let own =
            self.names.iter().filter(|(key, claim)| claim.server == self.store.server && !changing.contains(*key));
        own.map(|(_, claim)| claim.revision).min()
    }

    /// The records that would make the names agree with `claims`, which have the last word.
    fn differences(&self, claims: &[Record], Reading { settled, released, .. }: &Reading) -> Vec<Record> {
        let held: BTreeSet<_> = claims.iter().filter_map(key_of).collect();
        let gone = self.names.iter().filter(|(key, _)| !held.contains(key));
        let is_new = |record: &&Record| {
            let (Some(key), Some(claim)) = (key_of(record), Claim::of(record)) else { return false };
            self.names.get(key) != Some(&claim) && !released.contains(&(key.clone(), claim.revision))
        };
        let all = gone.map(|(key, claim)| self.release_of(key, claim)).chain(claims.iter().filter(is_new).cloned());
        all.filter(|record| key_of(record).is_some_and(|key| !settled.contains(key))).collect()
    }
}

fn key_of(record: &Record) -> Option<&Arc<str>> {
    if let Body::Name(change) = &record.body { Some(&change.key) } else { None }
}
