//! A power cut that no server has outlived. Nobody knows then what was lost, only that something may have been.
//!
//! Each record names the NATS process that took it. The log may have lost its end if that process is not this server's,
//! and the chat has neither shut down since nor kept running.

use super::peers::HEARTBEAT;
use super::signals;
use super::state::Link;
use crate::chat::nats::client::Fault;
use crate::chat::nats::streams::LOG;
use crate::chat::records::{NO_SERVER, Record};
use std::collections::BTreeSet;
use std::time::Duration;

/// A server that is running is heard within this time.
const WAIT_FOR_SURVIVOR: Duration = HEARTBEAT.saturating_mul(3);

impl Link {
    /// For a server that starts. `end` is the log's last sequence number.
    pub(super) async fn may_have_lost_end(&self, end: u64, claims: &[Record]) -> Result<bool, Fault> {
        let last = self.store.record_through_another_node(end).await?;
        let Some(last) = last.filter(|last| last.server != NO_SERVER) else { return Ok(false) };
        // Any other server may be as new as this one.
        let older: BTreeSet<_> = claims.iter().chain([&last]).map(|record| record.server).collect();
        let mut signals = signals::subscribe(&self.store.client, self.store.server).await?;
        if signals::is_any_heard(&mut signals, WAIT_FOR_SURVIVOR, |server| older.contains(&server)).await {
            return Ok(false);
        }
        // A server that has stored anything meanwhile has outlived NATS, or has come to this question first.
        Ok(LOG.info(&self.store.client).await?.state.last_seq == end)
    }
}
