//! Makes the server show how much it has read. async-nats takes what is in the socket's buffer for sent.

use super::router::lock;
use async_nats::{Client, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::select;
use maypole::Result;
use std::sync::{Arc, Mutex};
use tokio::sync::oneshot;

/// async-nats's own pings wait behind all that is buffered, so it would give up a server that is only slow to reach.
const BYTES_PER_PING: usize = 64 * 1024;

/// The subjects that this connection sends to itself. The server may refuse them, which is as good as a receipt.
pub(super) struct Probe {
    prefix: String,
    /// Present during `wait_for_all`.
    waiter: Mutex<Option<oneshot::Sender<()>>>,
}

impl Probe {
    pub fn new(prefix: String) -> Arc<Self> {
        Arc::new(Self { prefix, waiter: Mutex::default() })
    }

    fn last_subject(&self) -> String {
        format!("{}-end", self.prefix)
    }

    /// False if nobody was waiting.
    pub fn end_wait(&self) -> bool {
        lock(&self.waiter).take().is_some()
    }

    /// False if the server's error is about something else.
    pub fn takes(&self, error: &str) -> bool {
        let has = |text: &str| error.to_lowercase().contains(&text.to_lowercase());
        let is_receipt = has(&self.last_subject()) || has("maximum subscriptions");
        is_receipt && self.end_wait() || has(&self.prefix)
    }
}

pub(super) struct Receipts {
    client: Client,
    probe: Arc<Probe>,
    /// It has ended, but its `drain` still sends a ping, which no other call does.
    pinger: Subscriber,
    /// `None` until something is published.
    since_ping: Option<usize>,
}

impl Receipts {
    /// Comes before all subscriptions, which may take all that the server allows.
    pub async fn new(client: Client, probe: Arc<Probe>) -> Result<Self> {
        let mut pinger = client.subscribe(format!("{}-ping", probe.prefix)).await?;
        pinger.drain().await?;
        Ok(Self { client, probe, pinger, since_ping: None })
    }

    pub async fn note_published(&mut self, size: usize) -> Result {
        let bytes = self.since_ping.get_or_insert(0);
        *bytes += size;
        if *bytes >= BYTES_PER_PING {
            *bytes = 0;
            self.pinger.drain().await?;
        }
        Ok(())
    }

    /// Waits until the server has read all. Input for a closed socket makes the OS discard what it has yet to send.
    pub async fn wait_for_all(self) -> Result {
        if self.since_ping.is_none() {
            return Ok(());
        }
        let (waiter, ended) = oneshot::channel();
        *lock(&self.probe.waiter) = Some(waiter);
        let subject = self.probe.last_subject();
        let mut echoes = self.client.subscribe(subject.clone()).await?;
        self.client.publish(subject, Bytes::new()).await?;
        select(ended, echoes.next()).await;
        Ok(())
    }
}
