//! The chat's one stream in JetStream: making it, and storing and reading records.
//!
//! It is read without consumers, since a purge makes those of NATS 2.9 skip messages.

use super::record::{Body, FORMAT, Log, MOST_LINES, NAMES, Record, TRIMMED};
use crate::chat::history::{HistoryLimits, since_1970};
use async_nats::header::NATS_MESSAGE_ID;
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::stream::{Config, RawMessageError, RawMessageErrorKind, Republish, Stream};
use async_nats::jetstream::{self, Context};
use futures_util::{StreamExt, TryStreamExt, future, stream};
use serde::{Deserialize, Serialize};
use std::error::Error as _;
use std::time::{Duration, SystemTime};

const STREAM: &str = "MAYPOLE_CHAT";
const STORED: &str = "maypole-chat.stored";
/// JetStream publishes each record here too, once it is stored.
pub const LIVE: &str = "maypole-chat.live";

/// Each log keeps at least this many records, for servers that have to catch up.
const LEAST_RECORDS: usize = 1000;
const DUPLICATE_WINDOW: Duration = Duration::from_secs(120);
/// How many requests one read has under way.
const PARALLEL_READS: u64 = 16;

/// Anything after which a server cannot be sure that it has every record.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

/// The stream's description.
#[derive(Serialize, Deserialize)]
struct Label {
    format: u32,
    /// The time of its making, in microseconds. So ids still rise after NATS has lost the stream.
    #[serde(default)]
    first_id: u64,
}

/// A record with its sequence number.
pub type Stored = (u64, Record);

pub enum Put {
    Stored(u64),
    /// The name's record is not the expected one.
    Conflict,
    /// With JetStream's reason, such as a full disk.
    Refused(String),
}

#[derive(Default)]
pub struct Read {
    pub records: Vec<Stored>,
    /// If the log's limit may have taken records that were asked for: the sequence number up to which.
    pub cut: Option<u64>,
    /// That of the log's last record.
    pub last: u64,
}

#[derive(Clone)]
pub struct Store {
    context: Context,
    stream: Stream,
    first_id: u64,
}

pub fn decode(sequence: u64, payload: &[u8]) -> Option<Stored> {
    let record = Record::decode(payload).inspect_err(|why| log::warn!("skipping record {sequence} in NATS: {why:?}"));
    Some((sequence, record.ok()?))
}

fn found(answer: Result<StreamMessage, RawMessageError>) -> Result<Option<StreamMessage>, Fault> {
    match answer {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

impl Store {
    /// Makes the stream, or raises its limit for each log, if need be.
    pub async fn open(context: &Context, limits: HistoryLimits) -> Result<Self, Fault> {
        let label = Label { format: FORMAT, first_id: since_1970(SystemTime::now()).as_micros() as u64 };
        let records = i64::try_from(limits.lines.max(LEAST_RECORDS)).unwrap_or(i64::MAX);
        let config = Config {
            name: STREAM.into(),
            description: Some(serde_json::to_string(&label)?),
            subjects: vec![format!("{STORED}.>")],
            republish: Some(Republish {
                source: format!("{STORED}.>"),
                destination: format!("{LIVE}.>"),
                headers_only: false,
            }),
            max_messages_per_subject: records,
            duplicate_window: DUPLICATE_WINDOW,
            allow_rollup: true,
            ..Config::default()
        };
        let mut stream = match context.get_or_create_stream(config).await {
            Ok(stream) => stream,
            // Another server may have made it at the same moment.
            Err(error) => context.get_stream(STREAM).await.map_err(|_| error)?,
        };
        let config = stream.cached_info().config.clone();
        let label = serde_json::from_str(config.description.as_deref().unwrap_or_default());
        let Label { format, first_id } = label.map_err(|_| format!("the stream {STREAM} is not this chat's"))?;
        if format != FORMAT {
            return Err(
                format!("the stream {STREAM} has format {format}, and this release reads format {FORMAT}").into()
            );
        }
        if (1..records).contains(&config.max_messages_per_subject) {
            context.update_stream(Config { max_messages_per_subject: records, ..config }).await?;
            stream.info().await?;
        }
        Ok(Self { context: context.clone(), stream, first_id })
    }

    /// The id of a record's first line.
    pub fn id_of(&self, sequence: u64) -> u64 {
        self.first_id + sequence * MOST_LINES as u64
    }

    /// The highest id that the record's lines can have.
    pub fn last_id_of(&self, sequence: u64) -> u64 {
        self.id_of(sequence + 1) - 1
    }

    pub fn sequence_of(&self, id: u64) -> u64 {
        id.saturating_sub(self.first_id) / MOST_LINES as u64
    }

    pub async fn last_sequence(&self) -> Result<u64, Fault> {
        Ok(self.stream.get_info().await?.state.last_sequence)
    }

    async fn last(&self, subject: &str) -> Result<Option<StreamMessage>, Fault> {
        found(self.stream.raw_message_builder().last_by_subject(subject).send().await)
    }

    async fn first_from(&self, subject: &str, sequence: u64) -> Result<Option<StreamMessage>, Fault> {
        found(self.stream.raw_message_builder().sequence(sequence).next_by_subject(subject).send().await)
    }

    async fn publish(&self, record: &Record, message: PublishMessage) -> Result<Put, Fault> {
        let subject = format!("{STORED}.{}", record.subject());
        match self.context.send_publish(subject, message.payload(record.encode().into())).await?.await {
            Ok(acknowledgement) => Ok(Put::Stored(acknowledgement.sequence)),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(Put::Conflict),
            Err(error) => match error.source().and_then(|source| source.downcast_ref::<jetstream::Error>()) {
                Some(reason) => Ok(Put::Refused(reason.to_string())),
                None => Err(error.into()),
            },
        }
    }

    /// A name is stored only over the record with the id `expected`, or else if it is free.
    pub async fn put(&self, record: &Record, expected: Option<u64>) -> Result<Put, Fault> {
        if let Some(id) = record.message_id() {
            return self.publish(record, PublishMessage::build().header(NATS_MESSAGE_ID, id)).await;
        }
        let subject = format!("{STORED}.{}", record.subject());
        let mut put = self.replace(record, expected.map_or(0, |id| self.sequence_of(id))).await?;
        if matches!(put, Put::Conflict) && expected.is_none() {
            // The record that freed the name may not have been removed yet, or just now.
            put = match self.last(&subject).await? {
                None => self.replace(record, 0).await?,
                Some(last) => match decode(last.sequence, &last.payload) {
                    Some((_, Record { body: Body::Name { holder: Some(_), .. }, .. })) => Put::Conflict,
                    _ => self.replace(record, last.sequence).await?,
                },
            };
        }
        if let (Put::Stored(sequence), Body::Name { holder: None, .. }) = (&put, &record.body) {
            self.stream.purge().filter(subject).sequence(sequence + 1).await?;
        }
        Ok(put)
    }

    async fn replace(&self, record: &Record, sequence: u64) -> Result<Put, Fault> {
        let message = PublishMessage::build().expected_last_subject_sequence(sequence);
        self.publish(record, if sequence == 0 { message } else { message.header("Nats-Rollup", "sub") }).await
    }

    /// The last record of each name, and that of the last trimming.
    pub async fn state(&self) -> Result<Vec<Stored>, Fault> {
        let names = self.stream.info_with_subjects(format!("{STORED}.{NAMES}.*")).await?;
        let mut subjects: Vec<_> = names.map_ok(|(subject, _)| subject).try_collect().await?;
        subjects.push(format!("{STORED}.{TRIMMED}"));
        let reads = stream::iter(subjects).map(|subject| async move { self.last(&subject).await });
        let records = reads.buffer_unordered(PARALLEL_READS as usize).try_filter_map(|message| {
            future::ok(message.and_then(|message| decode(message.sequence, &message.payload)))
        });
        records.try_collect().await
    }

    /// The log's records after the sequence number `after`.
    pub async fn read(&self, log: &Log, after: u64) -> Result<Read, Fault> {
        let subject = format!("{STORED}.{}", log.subject());
        let Some(last) = self.last(&subject).await?.map(|last| last.sequence).filter(|&last| last > after) else {
            return Ok(Read { last: after, ..Read::default() });
        };
        let oldest =
            async || Ok::<_, Fault>(self.first_from(&subject, 1).await?.map_or(last + 1, |first| first.sequence));
        let oldest_before = oldest().await?;
        let first = oldest_before.max(after + 1);
        let width = (last + 1).saturating_sub(first).div_ceil(PARALLEL_READS).max(1);
        let parts = (first..=last)
            .step_by(width as usize)
            .map(|from| self.read_part(&subject, from, last.min(from + width - 1)));
        let mut records: Vec<_> = future::try_join_all(parts).await?.into_iter().flatten().collect();

        // New records push the oldest ones out, also during the read.
        let oldest = oldest().await?.min(last + 1);
        let limit = self.stream.cached_info().config.max_messages_per_subject;
        let was_full = oldest > oldest_before || usize::try_from(limit).is_ok_and(|limit| records.len() >= limit);
        let cut = (was_full && oldest > after + 1).then(|| oldest - 1);
        records.retain(|(sequence, _)| Some(*sequence) > cut);
        Ok(Read { records, cut, last })
    }

    async fn read_part(&self, subject: &str, mut from: u64, to: u64) -> Result<Vec<Stored>, Fault> {
        let mut records = Vec::new();
        while from <= to
            && let Some(message) = self.first_from(subject, from).await?.filter(|message| message.sequence <= to)
        {
            records.extend(decode(message.sequence, &message.payload));
            from = message.sequence + 1;
        }
        Ok(records)
    }

    /// Removes the oldest lines until the stream has at most `bytes`. The stream's own limit would take names too.
    pub async fn trim(&self, server: u64, bytes: usize) -> Result<(), Fault> {
        let lines = format!("{STORED}.lines.>");
        loop {
            let state = self.stream.get_info().await?.state;
            if state.bytes <= bytes as u64 {
                return Ok(());
            }
            let Some(oldest) = self.first_from(&lines, 1).await? else { return Ok(()) };
            let up_to = oldest.sequence + state.last_sequence.saturating_sub(oldest.sequence) / 8;
            let note = Record::new(server, 0, Body::Trimmed(up_to));
            self.publish(&note, PublishMessage::build().header("Nats-Rollup", "sub")).await?;
            if self.stream.purge().filter(&lines).sequence(up_to + 1).await?.purged == 0 {
                return Ok(());
            }
        }
    }
}
