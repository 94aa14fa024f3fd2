//! Reads from the stream what the hub lacks, at the start and after any fault.

use super::Link;
use crate::chat::nats::record::{Body, Log, Record};
use crate::chat::nats::store::{Fault, Read, Store, Stored};
use crate::chat::nats::{News, Outcome};
use futures_util::{StreamExt, TryStreamExt, stream};
use std::collections::BTreeSet;

const PARALLEL_LOGS: usize = 16;

/// What the stream had after the link had subscribed.
pub struct Missed {
    /// Later records come by the subscriptions.
    end: u64,
    state: Vec<Stored>,
    logs: Vec<(Log, Read)>,
}

impl Link {
    pub(super) async fn reopen_store(&mut self) -> Result<(), Fault> {
        let store = Store::open(&self.client.jetstream, self.limits).await?;
        let end = store.last_sequence().await?;
        let is_new = store.id_of(0) != self.store.id_of(0);
        if is_new || end < self.position {
            log::warn!("NATS has lost records of the chat; the members of this server take their names again");
            self.position = 0;
            self.trimmed = 0;
            for last in self.logs.values_mut().filter_map(|log| log.last.as_mut()) {
                *last = if is_new { 0 } else { end.min(*last) };
            }
        }
        self.store = store;
        Ok(())
    }

    pub(super) async fn read_missed(&self) -> Result<Missed, Fault> {
        let end = self.store.last_sequence().await?;
        let state = self.store.state().await?;
        let mut logs: Vec<_> = self.logs.iter().filter_map(|(key, log)| Some((key.clone(), log.last?))).collect();
        // To see which of this server's private lines have been stored.
        let unseen = self.proposals.values().filter_map(|proposal| match &proposal.record.body {
            Body::Lines(lines) if !self.logs.contains_key(&lines.log) => Some(lines.log.clone()),
            _ => None,
        });
        logs.extend(unseen.collect::<BTreeSet<_>>().into_iter().map(|log| (log, 0)));
        let reads = stream::iter(logs).map(|(log, after)| async move {
            let read = self.store.read(&log, after).await?;
            Ok::<_, Fault>((log, read))
        });
        Ok(Missed { end, state, logs: reads.buffer_unordered(PARALLEL_LOGS).try_collect().await? })
    }

    pub(super) fn catch_up(&mut self, Missed { end, state, logs }: Missed) {
        let mut gone = self.names.clone();
        let mut trimmed = 0;
        for (_, record) in &state {
            match &record.body {
                Body::Name { key, .. } => _ = gone.remove(key),
                Body::Trimmed(up_to) => trimmed = *up_to,
                Body::Lines(_) => {}
            }
        }
        self.note_trimmed(trimmed);
        let mut records = state;
        for (log, read) in logs {
            if !self.logs.contains_key(&log) {
                let own = read.records.iter().filter(|(_, record)| record.server == self.server);
                let tickets: Vec<_> = own.map(|(_, record)| record.ticket).collect();
                tickets.into_iter().for_each(|ticket| self.finish(ticket, Outcome::Done));
                continue;
            }
            if read.cut.is_some() || trimmed > self.position {
                self.tell(News::Gap(log));
            }
            records.extend(read.records);
        }
        records.retain(|(sequence, _)| *sequence <= end);
        records.sort_by_key(|(sequence, _)| *sequence);
        for record in records {
            self.pass_on(record);
        }
        // The records that freed them have been removed since.
        for key in gone.into_keys() {
            self.pass_on((end, Record::new(self.server, 0, Body::Name { key, holder: None })));
        }
        self.position = end;
        self.tell(News::Up(self.store.last_id_of(end)));
    }

    /// Gives the hub a log that it has begun to follow. `newer` came by the subscription during the read.
    pub(super) fn restore(&mut self, log: Log, read: Read, newer: Vec<Stored>) {
        let Some(followed) = self.logs.get_mut(&log) else { return };
        let newer = newer.into_iter().filter(|(sequence, _)| *sequence > read.last);
        let records: Vec<_> = read.records.into_iter().chain(newer).collect();
        followed.last = Some(records.last().map_or(0, |(sequence, _)| *sequence).max(read.last));
        let oldest = records.first().map_or(u64::MAX, |(sequence, _)| *sequence);
        let whole_after = self.store.last_id_of(read.cut.unwrap_or(0).max(self.trimmed).min(oldest - 1));
        let lines = records.into_iter().filter_map(|(sequence, record)| match record.body {
            Body::Lines(lines) => Some((self.store.id_of(sequence), lines)),
            _ => None,
        });
        self.tell(News::Restored(log, whole_after, lines.collect()));
    }
}
