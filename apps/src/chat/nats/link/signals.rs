//! What servers tell each other outside the stream. None of it is stored, and any of it may be lost.

use crate::chat::nats::connection::Client;
use crate::chat::nats::peers::HEARTBEAT;
use crate::chat::nats::record::Readers;
use crate::chat::nats::store::{Fault, LIVE};
use async_nats::connection::State;
use serde::{Deserialize, Serialize};

/// Every server gets what is sent here.
pub const EVERYONE: &str = "servers";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Alive(u64),
    /// A server's ticket, sent to itself.
    Synced(u64),
    /// These members of that server are behind, or no longer are. Those who speak to them wait meanwhile.
    Behind {
        server: u64,
        readers: Readers,
        is_behind: bool,
    },
}

impl Signal {
    pub async fn send(self, client: &Client, subject: &str) -> Result<(), Fault> {
        Ok(client.core.publish(format!("{LIVE}.{subject}"), serde_json::to_vec(&self)?.into()).await?)
    }
}

pub async fn send_heartbeats(client: Client, server: u64) {
    loop {
        if client.core.connection_state() == State::Connected {
            // The link notices that it does not come back.
            let _ = Signal::Alive(server).send(&client, EVERYONE).await;
        }
        tokio::time::sleep(HEARTBEAT).await;
    }
}
