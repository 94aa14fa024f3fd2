//! Gives the hub every record, in the log's order and each once, and stores the hub's own.
//!
//! It takes turns at two things. `catch_up.rs` reads what the hub lacks. `live.rs` then follows the log and stores
//! records, until anything goes wrong. `state.rs` has what lasts from one turn to the next.

mod catch_up;
mod live;
mod pace;
mod peers;
mod restart;
mod signals;
mod state;

pub use state::Link;

use super::client::PATIENCE;
use crate::chat::records::event::News;
use crate::chat::records::{Body, Log, NO_SERVER, Record};
use live::Live;
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How long a server that starts goes on trying after a fault.
const START_TIME: Duration = Duration::from_secs(15);
/// There it may come to a node that is cut off, several times.
const START_TIME_IN_CLUSTER: Duration = Duration::from_secs(60);
/// For freeing this server's names at its end. The other servers free what is left.
const LAST_WAIT: Duration = Duration::from_secs(2);

impl Link {
    /// Returns once the hub is gone, or if the server cannot start.
    pub async fn run(mut self) {
        let heartbeats = tokio::spawn(signals::send_heartbeats(self.store.client.clone(), self.store.server));
        let mut down_since: Option<Instant> = None;
        let mut last_move: Option<Instant> = None;
        loop {
            let hold = signals::hold_others(self.store.client.clone(), self.store.server, self.place.sequence);
            let was_live = self.has_been_up && down_since.is_none();
            let caught_up = tokio::select! {
                caught_up = self.catch_up() => caught_up,
                never = hold, if was_live => never,
            };
            match caught_up {
                Ok(caught_up) => {
                    if down_since.take().is_some() {
                        log::warn!("NATS is back");
                    }
                    // Members hear of no fault that the next try mends.
                    let Err(fault) = Live::run(&mut self, caught_up).await else { break };
                    log::info!("reading from NATS anew: {:?}", fault.to_string());
                }
                Err(fault) if down_since.is_some() => log::debug!("NATS is still away: {:?}", fault.to_string()),
                Err(fault) => {
                    log::warn!("NATS is away, so lines wait: {:?}", fault.to_string());
                    self.tell(News::Down(fault.to_string()));
                    down_since = Some(Instant::now());
                }
            }
            self.flush();
            // A node that is cut off from the others still answers pings.
            if last_move.is_none_or(|last| last.elapsed() > PATIENCE) {
                self.store.client.move_to_another_node().await;
                last_move = Some(Instant::now());
            }
            sleep(RETRY_DELAY).await;
            let start_time = if self.store.client.is_cluster() { START_TIME_IN_CLUSTER } else { START_TIME };
            let has_given_up = !self.has_been_up && down_since.is_some_and(|since| since.elapsed() > start_time);
            if self.orders.is_closed() || has_given_up {
                return;
            }
        }
        heartbeats.abort();
        let release = self.release_names(|server| server == self.store.server);
        if !matches!(timeout(LAST_WAIT, release).await, Ok(Ok(()))) {
            log::warn!("not all names could be freed in NATS; the other servers will do that");
        }
        // Those that came too late for its members.
        self.forget_texts(Log::Server(self.store.server), None);
        // Without it, sessions may later be told of a gap that is none.
        let _ = timeout(LAST_WAIT / 4, self.store.put(Record::new(NO_SERVER, 0, Body::Mark), None)).await;
        self.store.remove_consumer().await;
        let _ = timeout(LAST_WAIT, self.removals.join_all()).await;
    }
}
