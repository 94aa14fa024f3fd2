//! The chat's three streams: making them to fit what NATS allows, and bringing a log of format 1 up to date.

use super::client::{Client, Fault, Refusal};
use crate::chat::KIB;
use crate::chat::history::{HistoryLimits, since_1970};
use crate::chat::records::FORMAT;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::iter;
use std::time::{Duration, SystemTime};

pub struct Stream {
    pub name: &'static str,
    /// What its subjects begin with.
    pub prefix: &'static str,
}

pub const LOG: Stream = Stream { name: "MAYPOLE_CHAT", prefix: "maypole-chat.stored" };
/// The claim that holds each name.
pub const NAMES: Stream = Stream { name: "MAYPOLE_CHAT_NAMES", prefix: "maypole-chat.names" };
/// The texts of private messages.
pub const PRIVATE: Stream = Stream { name: "MAYPOLE_CHAT_PRIVATE", prefix: "maypole-chat.private" };

pub const PRIVATE_TIME: Duration = Duration::from_secs(3600);
/// Each room keeps at least this many records, for servers that have to catch up.
const LEAST_RECORDS: usize = 1000;
const NAMES_BYTES: u64 = 256 * 1024 * KIB as u64;
const PRIVATE_BYTES: u64 = 16 * 1024 * KIB as u64;
const LEAST_BYTES: u64 = 32 * KIB as u64;
const REPLICAS: u64 = 3;
/// A cluster that has just formed takes a while to know all of its nodes.
const TRIES_FOR_REPLICAS: usize = 20;
const REPLICAS_DELAY: Duration = Duration::from_millis(500);

const NAME_IN_USE: u64 = 10058;
const NO_SUCH_STREAM: u64 = 10059;

/// The log's description.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Label {
    format: u32,
    /// What the ids of format 1 count from.
    #[serde(default)]
    pub first_id: u64,
    /// When it got this format, in seconds.
    #[serde(default)]
    pub since: u64,
}

#[derive(Deserialize)]
pub struct Info {
    config: Value,
    pub state: State,
}

#[derive(Deserialize)]
pub struct State {
    bytes: u64,
    first_seq: u64,
    pub last_seq: u64,
}

impl Stream {
    pub async fn info(&self, client: &Client) -> Result<Info, Fault> {
        self.find(client).await?.ok_or_else(|| format!("the stream {} is gone", self.name).into())
    }

    /// Whether the record is known to be gone. That shows only if all older ones are gone too, as after a purge.
    pub async fn has_lost(&self, client: &Client, sequence: u64) -> bool {
        let has = |Info { state, .. }| (state.first_seq..=state.last_seq).contains(&sequence);
        self.find(client).await.is_ok_and(|info| !info.is_some_and(has))
    }

    async fn find(&self, client: &Client) -> Result<Option<Info>, Fault> {
        match client.request(format!("STREAM.INFO.{}", self.name), &json!({})).await? {
            Ok(info) => Ok(Some(info)),
            Err((NO_SUCH_STREAM, _)) => Ok(None),
            Err((_, why)) => Err(why.into()),
        }
    }

    async fn set(&self, client: &Client, verb: &str, config: &Value) -> Result<Result<Info, Refusal>, Fault> {
        client.request(format!("STREAM.{verb}.{}", self.name), config).await
    }

    fn warn_of_replicas(&self, replicas: u64, wanted: u64, problem: &str) {
        if replicas < wanted {
            log::warn!("the stream {} has only {replicas} of {wanted} replicas: {problem:?}", self.name);
        }
    }

    async fn open(&self, client: &Client, mut config: Value, bytes: u64, most_replicas: u64) -> Result<Info, Fault> {
        if let Some(info) = self.find(client).await? {
            return Ok(info);
        }
        config["name"] = self.name.into();
        config["subjects"] = json!([format!("{}.>", self.prefix)]);
        let mut problem = String::new();
        let tries = if most_replicas == REPLICAS { TRIES_FOR_REPLICAS } else { 1 };
        for replicas in iter::repeat_n(most_replicas, tries).chain((1..most_replicas).rev()) {
            config["num_replicas"] = replicas.into();
            // Twice its size must fit, which leaves room for the other streams.
            for size in halvings(bytes, LEAST_BYTES) {
                config["max_bytes"] = (2 * size).into();
                match self.set(client, "CREATE", &config).await? {
                    Ok(mut info) => {
                        self.warn_of_replicas(replicas, most_replicas, &problem);
                        info.config["max_bytes"] = size.into();
                        return Ok(self.set(client, "UPDATE", &info.config).await?.unwrap_or(info));
                    }
                    // Another server has made it meanwhile.
                    Err((NAME_IN_USE, _)) => return self.info(client).await,
                    Err((_, why)) => problem = why,
                }
            }
            tokio::time::sleep(REPLICAS_DELAY).await;
        }
        Err(format!("cannot make the stream {}: {problem}", self.name).into())
    }
}

fn halvings(most: u64, least: u64) -> impl Iterator<Item = u64> {
    iter::successors(Some(most.max(least)), move |size| (*size > least).then_some((size / 2).max(least)))
}

/// Makes whichever streams are missing. Returns the log's label, and its size.
pub async fn open(client: &Client, limits: HistoryLimits) -> Result<(Label, u64), Fault> {
    let now = since_1970(SystemTime::now());
    let fresh = Label { format: FORMAT, first_id: 0, since: now.as_secs() };
    // One more than a server keeps, so that it knows when a room has had older lines.
    let records = i64::try_from(limits.lines.saturating_add(1).max(LEAST_RECORDS)).unwrap_or(i64::MAX);
    let config = json!({ "description": serde_json::to_string(&fresh)?, "max_msgs_per_subject": records });
    let mut log = LOG.open(client, config, limits.bytes as u64, if client.is_cluster() { REPLICAS } else { 1 }).await?;

    let label = serde_json::from_str(log.config["description"].as_str().unwrap_or_default());
    let mut label: Label = label.map_err(|_| format!("the stream {} is not this chat's", LOG.name))?;
    if !(1..=FORMAT).contains(&label.format) {
        let problem = format!("has format {}, and this release reads formats 1 and {FORMAT}", label.format);
        return Err(format!("the stream {} {problem}", LOG.name).into());
    }
    if label.format == 1 {
        label = Label { first_id: label.first_id, ..fresh };
        log = migrate(client, log, label, limits).await?;
    }
    // A lower limit than the chat ever sets is an operator's.
    if log.config["max_msgs_per_subject"].as_i64().is_some_and(|limit| (LEAST_RECORDS as i64..records).contains(&limit))
    {
        log.config["max_msgs_per_subject"] = records.into();
        LOG.set(client, "UPDATE", &log.config).await?.map_err(|(_, why)| why)?;
    }
    let replicas = log.config["num_replicas"].as_u64().unwrap_or(1);
    let config = json!({ "max_msgs_per_subject": 1, "max_age": PRIVATE_TIME.as_nanos() as u64 });
    PRIVATE.open(client, config, PRIVATE_BYTES, replicas).await?;
    NAMES.open(client, json!({ "max_msgs_per_subject": 1, "discard": "new" }), NAMES_BYTES, replicas).await?;
    Ok((label, log.config["max_bytes"].as_u64().unwrap_or(u64::MAX)))
}

/// The records stay as they are, so this is one update, which a crash cannot leave half done.
async fn migrate(
    client: &Client,
    Info { mut config, state }: Info,
    label: Label,
    limits: HistoryLimits,
) -> Result<Info, Fault> {
    config["description"] = serde_json::to_string(&label)?.into();
    // Format 1 had no size, and was trimmed by its servers.
    let sizes: Vec<_> = match config["max_bytes"].as_u64() {
        Some(size) => vec![size],
        None => halvings(limits.bytes as u64, state.bytes.max(LEAST_BYTES)).collect(),
    };
    // Nor was it replicated.
    let replicas = config["num_replicas"].as_u64().unwrap_or(1);
    let wanted = if client.is_cluster() { replicas.max(REPLICAS) } else { replicas };
    let mut problem = String::new();
    for replicas in (replicas..=wanted).rev() {
        config["num_replicas"] = replicas.into();
        for &size in &sizes {
            config["max_bytes"] = size.into();
            match LOG.set(client, "UPDATE", &config).await? {
                Ok(info) => {
                    LOG.warn_of_replicas(replicas, wanted, &problem);
                    return Ok(info);
                }
                Err((_, why)) => problem = why,
            }
        }
    }
    Err(format!("cannot bring the stream {} to format {FORMAT}: {problem}", LOG.name).into())
}
