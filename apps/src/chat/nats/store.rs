//! Storing records, and reading them.
//!
//! A name is taken by compare-and-set in the stream of names, and that claim is then announced in the log. Whoever meets
//! a claim in its way announces that too, so a crash between the two steps leaves nothing hidden.

use super::client::{Client, Fault, PATIENCE, refusal_of};
use super::streams::{LOG, NAMES, PRIVATE, PRIVATE_TIME, Stream};
use crate::chat::digest::Digest;
use crate::chat::history::HistoryLimits;
use crate::chat::records::{Body, LARGEST_RECORD, Log, NameChange, Record};
use async_nats::header::{HeaderName, NATS_MESSAGE_ID};
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::stream::{RawMessageError, RawMessageErrorKind};
use async_nats::jetstream::{self, Message};
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{StreamExt, TryStreamExt, future};
use serde::de::IgnoredAny;
use serde_json::json;
use std::collections::BTreeSet;
use std::error::Error as _;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How many records are asked for at once.
const BATCH: RangeInclusive<usize> = 2..=128;
const PARALLEL_REQUESTS: usize = 64;
/// After this long without a request, NATS removes a consumer.
const CONSUMER_TIME: Duration = Duration::from_secs(10);
/// A consumer on a dead node is removed without an answer.
const REMOVAL_TIME: Duration = Duration::from_millis(500);
/// For a private text, while its stream may have no leader.
const REMOVAL_TRIES: usize = 10;
const REMOVAL_DELAY: Duration = Duration::from_millis(500);
/// A cluster may put a consumer on a node that is cut off, and then does not answer.
const CREATION_TIMES: [Duration; 4] =
    [Duration::from_secs(1), Duration::from_secs(1), Duration::from_secs(1), PATIENCE];
/// The name's claim is not the expected one, or another is being stored.
const CONFLICTS: [u64; 2] = [10071, 10164];
const NODE: HeaderName = HeaderName::from_static("Node");
const MISSING_TEXT: &str = "* a private message is missing here, since NATS no longer has it";

pub enum Put {
    /// The sequence number of the record, or of the change of its name that was in its way.
    At(u64),
    /// The name is changing just now, or an earlier try is still being stored.
    Later,
    /// With the reason, such as a full disk.
    Refused(String),
}

/// A place in the log. After a power cut, another record can get the same sequence number, but not the same time.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Place {
    pub sequence: u64,
    /// Since 1970.
    pub nanos: u64,
}

/// Records in the log's order. One that cannot be decoded is `None`.
pub type Reader = LocalBoxStream<'static, Result<(Place, Option<Record>), Fault>>;

#[derive(Clone)]
pub struct Store {
    pub client: Client,
    pub server: u64,
    /// `Client::node`, as it was when the link last caught up.
    pub node: Arc<str>,
}

/// The most bytes that a `Reader` holds: a batch, half of the next, and half a batch that waits for private texts.
pub fn read_ahead(limits: HistoryLimits) -> usize {
    2 * batch_size(limits) * LARGEST_RECORD
}

fn batch_size(limits: HistoryLimits) -> usize {
    (limits.bytes / LARGEST_RECORD / 2).clamp(*BATCH.start(), *BATCH.end())
}

fn decode(sequence: u64, payload: &[u8]) -> Option<Record> {
    Record::decode(payload).inspect_err(|why| log::warn!("skipping record {sequence} in NATS: {why:?}")).ok()
}

fn found(answer: Result<StreamMessage, RawMessageError>) -> Result<Option<StreamMessage>, Fault> {
    match answer {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

fn name_subject(key: &str) -> String {
    format!("{}.{}", NAMES.prefix, Digest::of(key))
}

fn text_subject(log: &Log, (server, ticket): (u64, u64)) -> String {
    format!("{}.{}.{server}.{ticket}", PRIVATE.prefix, log.subject())
}

/// Storing.
impl Store {
    /// A name is stored only over the claim with the revision `expected`, or else if it is free.
    pub async fn put(&self, mut record: Record, expected: Option<u64>) -> Result<Put, Fault> {
        let identity = (record.server, record.ticket);
        match &mut record.body {
            Body::Name(NameChange { holder: Some(_), key, .. }) => {
                let key = key.clone();
                return self.claim(&key, record, expected).await;
            }
            Body::Name(release) => match self.claim_at(&name_subject(&release.key)).await? {
                Some((revision, claim)) if revision != release.revision => return self.append(&claim).await,
                Some((revision, _)) if !self.delete(&NAMES, revision).await? => return Ok(Put::Later),
                _ => {}
            },
            Body::Lines(lines) if lines.log.is_private() => {
                let text = PublishMessage::build().payload(std::mem::take(&mut lines.texts).concat().into());
                if let refused @ Put::Refused(_) = self.publish(text_subject(&lines.log, identity), text).await? {
                    return Ok(refused);
                }
            }
            Body::Lines(_) | Body::Lost(_) | Body::Mark | Body::Trimmed(_) => {}
        }
        self.append(&record).await
    }

    async fn claim(&self, key: &Arc<str>, record: Record, expected: Option<u64>) -> Result<Put, Fault> {
        let subject = name_subject(key);
        let message = PublishMessage::build().expected_last_subject_sequence(expected.unwrap_or(0));
        match self.publish(subject.clone(), message.payload(record.encode().into())).await? {
            Put::At(revision) => return self.append(&with_revision(record, revision)).await,
            Put::Later => {}
            refused => return Ok(refused),
        }
        match (self.claim_at(&subject).await?, expected) {
            // It may be this one, from an earlier try.
            (Some((revision, claim)), _) if Some(revision) != expected => self.append(&claim).await,
            (None, Some(revision)) => {
                self.append(&Record::new(self.server, 0, Body::Name(NameChange::release(key, revision)))).await
            }
            _ => match self.last(&NAMES, &subject).await?.map(|claim| Record::decode(&claim.payload)) {
                Some(Err(why)) => Ok(Put::Refused(format!("the name has a record that cannot be read: {why}"))),
                _ => Ok(Put::Later),
            },
        }
    }

    pub async fn append_all(&self, records: Vec<Record>) -> Result<(), Fault> {
        let puts = stream::iter(&records).map(|record| self.append(record));
        puts.buffered(PARALLEL_REQUESTS).try_for_each(|_| future::ok(())).await
    }

    async fn append(&self, record: &Record) -> Result<Put, Fault> {
        let mut message = PublishMessage::build().header(NODE, &*self.node).payload(record.encode().into());
        if let Some((server, ticket)) = record.identity() {
            message = message.header(NATS_MESSAGE_ID, format!("{server}.{ticket}"));
        }
        self.publish(format!("{}.{}", LOG.prefix, record.subject()), message).await
    }

    async fn publish(&self, subject: String, message: PublishMessage) -> Result<Put, Fault> {
        let publish = async { self.client.jetstream.send_publish(subject, message).await?.await };
        let error = match publish.await {
            // A cluster of NATS 2.10 calls it a duplicate of a record that may never be stored.
            Ok(acknowledgement) if acknowledgement.sequence == 0 => return Ok(Put::Later),
            Ok(acknowledgement) => return Ok(Put::At(acknowledgement.sequence)),
            Err(error) => error,
        };
        if error.kind() == PublishErrorKind::MaxPayloadExceeded {
            return Ok(Put::Refused(format!("a message may have {} bytes at most", self.client.core.max_payload())));
        }
        let Some(reason) = error.source().and_then(|source| source.downcast_ref::<jetstream::Error>()) else {
            return Err(error.into());
        };
        let (code, why) = refusal_of(reason)?;
        Ok(if CONFLICTS.contains(&code) { Put::Later } else { Put::Refused(why) })
    }

    /// False if it was not there.
    pub async fn delete(&self, stream: &Stream, sequence: u64) -> Result<bool, Fault> {
        let request = json!({ "seq": sequence, "no_erase": true });
        Ok(self.client.request::<IgnoredAny>(format!("STREAM.MSG.DELETE.{}", stream.name), &request).await?.is_ok())
    }

    /// Removes the text of one private message, or of all that are in `log` now. If that fails, they expire.
    pub async fn forget_texts(self, log: Log, only: Option<(u64, u64)>) -> Result<(), Fault> {
        let subjects = match only {
            Some(identity) => vec![text_subject(&log, identity)],
            None => self.subjects(&PRIVATE, format!("{}.{}.>", PRIVATE.prefix, log.subject())).await?,
        };
        // No purge, since NATS 2.9 goes on counting what is purged against its limit.
        let removals = stream::iter(subjects).for_each_concurrent(PARALLEL_REQUESTS, async |subject| {
            for _ in 0..REMOVAL_TRIES {
                if self.remove_text(&subject).await.is_ok() {
                    break;
                }
                sleep(REMOVAL_DELAY).await;
            }
        });
        removals.await;
        Ok(())
    }

    /// Each try to store it has left a copy.
    async fn remove_text(&self, subject: &str) -> Result<(), Fault> {
        while let Some(text) = self.last(&PRIVATE, subject).await?
            && self.delete(&PRIVATE, text.sequence).await?
        {}
        Ok(())
    }
}

fn with_revision(mut claim: Record, revision: u64) -> Record {
    if let Body::Name(change) = &mut claim.body {
        change.revision = revision;
    }
    claim
}

/// Reading.
impl Store {
    async fn last(&self, stream: &Stream, subject: &str) -> Result<Option<StreamMessage>, Fault> {
        let stream = self.client.jetstream.get_stream_no_info(stream.name).await?;
        found(stream.raw_message_builder().last_by_subject(subject).send().await)
    }

    async fn subjects(&self, stream: &Stream, filter: String) -> Result<Vec<String>, Fault> {
        let stream = self.client.jetstream.get_stream_no_info(stream.name).await?;
        let listed = stream.info_with_subjects(filter).await?;
        Ok(listed.map_ok(|(subject, _)| subject).try_collect().await?)
    }

    /// With its revision.
    async fn claim_at(&self, subject: &str) -> Result<Option<(u64, Record)>, Fault> {
        let Some(StreamMessage { sequence, payload, .. }) = self.last(&NAMES, subject).await? else { return Ok(None) };
        Ok(decode(sequence, &payload).map(|claim| (sequence, with_revision(claim, sequence))))
    }

    /// All claims, the oldest first. A long list of subjects comes in pages, which could miss one of the `known` keys.
    pub async fn claims(&self, known: impl Iterator<Item = &str>) -> Result<Vec<Record>, Fault> {
        let mut subjects = BTreeSet::from_iter(self.subjects(&NAMES, format!("{}.*", NAMES.prefix)).await?);
        subjects.extend(known.map(name_subject));
        let reads = stream::iter(subjects).map(async |subject| self.claim_at(&subject).await);
        let mut claims: Vec<_> =
            reads.buffer_unordered(PARALLEL_REQUESTS).try_filter_map(future::ok).try_collect().await?;
        claims.sort_by_key(|(revision, _)| *revision);
        Ok(claims.into_iter().map(|(_, claim)| claim).collect())
    }

    async fn message_at(&self, sequence: u64) -> Result<Option<StreamMessage>, Fault> {
        let log = self.client.jetstream.get_stream_no_info(LOG.name).await?;
        found(log.raw_message_builder().sequence(sequence).send().await)
    }

    pub async fn place_of(&self, sequence: u64) -> Result<Option<Place>, Fault> {
        let message = self.message_at(sequence).await?;
        Ok(message.map(|message| Place { sequence, nanos: message.time.unix_timestamp_nanos() as u64 }))
    }

    /// The record at `sequence`, if it names another NATS process than this server's.
    pub async fn record_through_another_node(&self, sequence: u64) -> Result<Option<Record>, Fault> {
        let is_foreign =
            |message: &StreamMessage| message.headers.get(NODE).is_some_and(|node| node.as_str() != &*self.node);
        let message = self.message_at(sequence).await?.filter(is_foreign);
        Ok(message.and_then(|message| decode(sequence, &message.payload)))
    }

    /// NATS may limit their number, and one on a dead node never expires.
    pub async fn remove_consumer(&self) {
        let removal = self.client.jetstream.delete_consumer_from_stream(self.server.to_string(), LOG.name);
        let _ = timeout(REMOVAL_TIME, removal).await;
    }

    async fn replace_consumer(&self, sequence: u64) -> Result<PullConsumer, Fault> {
        let config = pull::Config {
            name: Some(self.server.to_string()),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: sequence + 1 },
            ack_policy: AckPolicy::None,
            inactive_threshold: CONSUMER_TIME,
            memory_storage: true,
            num_replicas: 1,
            ..pull::Config::default()
        };
        for &time in if self.client.is_cluster() { &CREATION_TIMES[..] } else { &[PATIENCE] } {
            self.remove_consumer().await;
            let create = self.client.jetstream.create_consumer_on_stream(config.clone(), LOG.name);
            if let Ok(created) = timeout(time, create).await {
                return Ok(created?);
            }
        }
        Err("it does not answer".into())
    }

    /// It asks NATS for more only as it is polled. Any earlier one ends.
    pub async fn read_after(&self, sequence: u64, limits: HistoryLimits) -> Result<Reader, Fault> {
        let consumer = self.replace_consumer(sequence).await?;
        let allowed = usize::try_from(consumer.cached_info().config.max_batch).ok().filter(|&most| most > 0);
        let batch = batch_size(limits).min(allowed.unwrap_or(usize::MAX));
        let texts_since = (consumer.cached_info().created - PRIVATE_TIME).unix_timestamp_nanos() as u64;
        let messages = consumer.stream().max_messages_per_batch(batch).messages().await?;
        let store = Rc::new(self.clone());
        let records = messages.zip(stream::iter(1..)).map(move |(message, number)| {
            let store = store.clone();
            async move { store.open(message?, number, texts_since).await }
        });
        Ok(records.buffered(batch.div_ceil(2)).boxed_local())
    }

    /// `number` is the place in the consumer's deliveries that `message` must have. Private texts from before
    /// `texts_since` have expired.
    async fn open(&self, message: Message, number: u64, texts_since: u64) -> Result<(Place, Option<Record>), Fault> {
        let info = message.info()?;
        if info.consumer_sequence != number {
            return Err("a record has not arrived".into());
        }
        let place = Place { sequence: info.stream_sequence, nanos: info.published.unix_timestamp_nanos() as u64 };
        let mut record = decode(place.sequence, &message.payload);
        if let Some(Record { server, ticket, body: Body::Lines(lines), .. }) = &mut record
            && lines.texts.is_empty()
            && (matches!(lines.log, Log::Session(_)) || lines.log == Log::Server(self.server))
        {
            let subject = text_subject(&lines.log, (*server, *ticket));
            let text = if place.nanos < texts_since { None } else { Box::pin(self.last(&PRIVATE, &subject)).await? };
            lines.texts = vec![text.map_or(MISSING_TEXT.into(), |text| String::from_utf8_lossy(&text.payload).into())];
        }
        Ok((place, record))
    }
}
