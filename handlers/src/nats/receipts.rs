//! Makes the server show how much it has read. async-nats takes what is in the socket's buffer for sent.

use async_nats::{Client, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::select;
use maypole::Result;
use std::pin::pin;
use std::sync::Arc;
use tokio::sync::Notify;

/// async-nats's own pings wait behind all that is buffered, so it would give up a server that is only slow to reach.
const BYTES_PER_PING: usize = 64 * 1024;

/// A subject of this connection alone. The server may forbid it, and then its refusal is as good as a receipt.
pub(super) struct Probe {
    subject: String,
    refused: Notify,
}

impl Probe {
    pub fn new(subject: String) -> Arc<Self> {
        Arc::new(Self { subject, refused: Notify::new() })
    }

    fn last_subject(&self) -> String {
        format!("{}.end", self.subject)
    }

    /// False if the server's error is about something else.
    pub fn takes(&self, error: &str) -> bool {
        let names = |subject: &str| error.to_lowercase().contains(&subject.to_lowercase());
        if names(&self.last_subject()) {
            self.refused.notify_waiters();
        }
        names(&self.subject)
    }
}

pub(super) struct Receipts {
    client: Client,
    probe: Arc<Probe>,
    /// Its `drain` is the only call that sends a ping.
    pinger: Option<Subscriber>,
    /// `None` until something is published.
    since_ping: Option<usize>,
}

impl Receipts {
    pub fn new(client: Client, probe: Arc<Probe>) -> Self {
        Self { client, probe, pinger: None, since_ping: None }
    }

    pub async fn note_published(&mut self, size: usize) -> Result {
        let bytes = self.since_ping.get_or_insert(0);
        *bytes += size;
        if *bytes < BYTES_PER_PING {
            return Ok(());
        }
        *bytes = 0;
        let pinger = match &mut self.pinger {
            Some(pinger) => pinger,
            None => self.pinger.insert(self.client.subscribe(format!("{}.ping", self.probe.subject)).await?),
        };
        Ok(pinger.drain().await?)
    }

    /// Waits until the server has read all. Once the socket is closed, any byte from it would discard the rest.
    pub async fn wait_for_all(self) -> Result {
        if self.since_ping.is_none() {
            return Ok(());
        }
        let refused = pin!(self.probe.refused.notified());
        let subject = self.probe.last_subject();
        let mut echoes = self.client.subscribe(subject.clone()).await?;
        self.client.publish(subject, Bytes::new()).await?;
        select(refused, echoes.next()).await;
        Ok(())
    }
}
