//! Round trips on QUIC streams, from quinn's client to maypole and to quinn on tokio.

use super::cli::{Flags, Work};
use super::figures::Row;
use super::load::Server;
use super::peers::quic::{endpoint, key, transport};
use super::servers::compare_servers;
use maypole::Result;
use maypole_handlers::tls::client_config_pinned;
use quinn::crypto::rustls::QuicClientConfig;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub fn compare(work: Work, flags: &Flags) -> Result<Row> {
    compare_servers(vec!["maypole", "quinn"], work, flags)
}

/// Counts bytes, so that a long round trip counts in part.
async fn make_round_trips(connection: quinn::Connection, len: usize, received: Arc<AtomicU64>) -> Result {
    let (mut sender, mut receiver) = connection.open_bi().await?;
    let message: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(len).collect();
    loop {
        let receive = async {
            let mut rest = &message[..];
            while !rest.is_empty() {
                let chunk = receiver.read_chunk(rest.len(), true).await?.ok_or("the stream has ended")?.bytes;
                rest = rest.strip_prefix(&chunk[..]).ok_or("the echo differs")?;
                received.fetch_add(chunk.len() as u64, Relaxed);
            }
            Result::<()>::Ok(())
        };
        tokio::try_join!(async { Ok(sender.write_all(&message).await?) }, receive)?;
    }
}

/// It speaks with `servers::Load` as `load::run` does.
pub fn run_load(work: Work, server: Server, time: Duration) -> Result {
    let (connections, len) = if work == Work::QuicSmall { (256, 64) } else { (8, 1024 * 1024) };
    let tls = QuicClientConfig::try_from(client_config_pinned(key().fingerprint())?)?;
    let mut config = quinn::ClientConfig::new(Arc::new(tls));
    config.transport_config(transport());
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let received = Arc::new(AtomicU64::new(0));
        let mut clients = tokio::task::JoinSet::new();
        let mut established = Vec::new();
        for _ in 0..connections {
            // A socket for each, as separate clients have.
            let endpoint = endpoint(([127, 0, 0, 1], 0).into(), None);
            established
                .push(endpoint.connect_with(config.clone(), ([127, 0, 0, 1], server.port).into(), "localhost")?.await?);
        }
        for connection in established {
            clients.spawn(make_round_trips(connection, len, received.clone()));
        }
        tokio::time::sleep(time / 4).await;
        println!();
        tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new())).await??;

        let cpu_before = server.cpu_ns();
        received.store(0, Relaxed);
        tokio::time::sleep(time).await;
        if let Some(ended) = clients.try_join_next() {
            ended??;
        }
        println!("{}", (server.cpu_ns() - cpu_before) as f64 * len as f64 / received.load(Relaxed) as f64);
        Ok(())
    })
}
