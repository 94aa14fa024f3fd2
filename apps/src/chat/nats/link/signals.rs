//! What servers tell each other outside the log. None of it is stored, and any of it may be lost.

use super::peers::HEARTBEAT;
use crate::chat::nats::client::{Client, Fault, PATIENCE};
use crate::chat::records::Readers;
use async_nats::Subscriber;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use std::future::ready;
use std::time::Duration;
use tokio::time::timeout;

/// What a server has said holds for this long, so that one that has stopped holds nobody up.
pub const LONGEST_HOLD: Duration = Duration::from_secs(2);
const SUBJECT: &str = "maypole-chat.live.servers";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Alive(u64),
    /// That server has read the log this far.
    At {
        server: u64,
        sequence: u64,
    },
    /// These members of that server are behind, or no longer are.
    Behind {
        server: u64,
        readers: Readers,
        is_behind: bool,
    },
}

impl Signal {
    pub fn send_soon(self, client: &Client) {
        if client.connection().is_some()
            && let Ok(payload) = serde_json::to_vec(&self)
        {
            let core = client.core.clone();
            tokio::spawn(async move { core.publish(SUBJECT, payload.into()).await });
        }
    }
}

/// NATS refuses a subscription only by a notice, so this waits until a heartbeat of `server` has come back.
pub async fn subscribe(client: &Client, server: u64) -> Result<Subscriber, Fault> {
    let mut signals = timeout(PATIENCE, client.core.subscribe(SUBJECT)).await??;
    Signal::Alive(server).send_soon(client);
    if !is_any_heard(&mut signals, PATIENCE, |alive| alive == server).await {
        return Err(format!("no heartbeat comes back on {SUBJECT}; the chat needs three subscriptions").into());
    }
    Ok(signals)
}

/// Whether a heartbeat comes within `time`, from a server that `is_meant`.
pub async fn is_any_heard(signals: &mut Subscriber, time: Duration, is_meant: impl Fn(u64) -> bool) -> bool {
    let heard = signals.any(|message| {
        ready(matches!(serde_json::from_slice(&message.payload), Ok(Signal::Alive(server)) if is_meant(server)))
    });
    timeout(time, heard).await == Ok(true)
}

pub async fn send_heartbeats(client: Client, server: u64) {
    loop {
        Signal::Alive(server).send_soon(&client);
        tokio::time::sleep(HEARTBEAT).await;
    }
}

/// Keeps a flood from running away while this server catches up, but not for long. It never returns.
pub async fn hold_others<T>(client: Client, server: u64, sequence: u64) -> T {
    for _ in 0..8 {
        Signal::At { server, sequence }.send_soon(&client);
        tokio::time::sleep(LONGEST_HOLD / 4).await;
    }
    std::future::pending().await
}
