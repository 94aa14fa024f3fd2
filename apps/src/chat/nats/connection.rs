//! Runs the link on a thread of its own.

use super::client::Client;
use super::link::{Link, ToHub};
use super::store::Store;
use super::streams;
use crate::chat::history::HistoryLimits;
use crate::chat::records::backlog::{Backlog, Counter};
use crate::chat::records::event::{Event, News, Order};
use async_nats::jetstream::context::AccountErrorKind;
use maypole::{Error, ErrorKind};
use maypole_handlers::nats::Servers;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use tokio::runtime;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

/// The hub's end of the link. Dropping it frees this server's names, and waits a short while for that.
pub struct Connection {
    orders: Option<UnboundedSender<Order>>,
    /// Those that come before `send_events_to`.
    pub first_events: mpsc::Receiver<Vec<Event>>,
    /// What has been read from NATS, and not yet been taken by members.
    pub backlog: Counter,
    to_hub: Arc<Mutex<ToHub>>,
    thread: Option<JoinHandle<()>>,
}

pub fn cannot_use(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("cannot use NATS: {why}"))
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io(error.kind()), "cannot start the thread for NATS").caused_by(error)
}

/// Finds the faults that waiting would not mend.
async fn check(client: &Client, limits: HistoryLimits) -> Result<(), Error> {
    match client.jetstream.query_account().await {
        Err(error) if error.kind() == AccountErrorKind::JetStreamUnavailable => {
            Err(cannot_use("it has no JetStream; start it as nats-server -js"))
        }
        // A cluster may be choosing a leader.
        _ => streams::open(client, limits)
            .await
            .map(drop)
            .or_else(|fault| if client.is_cluster() { Ok(()) } else { Err(cannot_use(fault)) }),
    }
}

impl Connection {
    /// It blocks until NATS has answered.
    pub fn open(servers: &Servers, server: u64, limits: HistoryLimits) -> Result<Self, Error> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
        let client = runtime.block_on(Client::connect(servers))?;
        runtime.block_on(check(&client, limits))?;
        // Each member has at most one order under way, and the backlog bounds the events.
        let (orders, order_receiver) = unbounded_channel();
        let (event_sender, first_events) = mpsc::channel();
        let to_hub = Arc::new(Mutex::<ToHub>::new(Box::new(move |events| _ = event_sender.send(events))));
        let shared = to_hub.clone();
        let tell = move |events| shared.lock().unwrap_or_else(PoisonError::into_inner)(events);
        let backlog = Counter::default();
        let store = Store { node: client.node(), client, server };
        let link = Link::new(store, limits, order_receiver, Box::new(tell.clone()), backlog.clone());
        let thread = thread::Builder::new().name("nats".into()).spawn(move || {
            if catch_unwind(AssertUnwindSafe(|| runtime.block_on(link.run()))).is_err() {
                tell(vec![Event { news: News::Failed, backlog: Backlog::default() }]);
            }
        });
        Ok(Self { orders: Some(orders), first_events, backlog, to_hub, thread: Some(thread.map_err(cannot_start)?) })
    }

    pub fn send_events_to(&self, to_hub: ToHub) {
        let mut place = self.to_hub.lock().unwrap_or_else(PoisonError::into_inner);
        self.first_events.try_iter().for_each(&to_hub);
        *place = to_hub;
    }

    pub fn send(&self, order: Order) {
        // `News::Failed` tells of a link that is gone.
        if let Some(orders) = &self.orders {
            let _ = orders.send(order);
        }
    }
}

/// One that leads nowhere, for a replay.
impl Default for Connection {
    fn default() -> Self {
        let to_hub = Arc::new(Mutex::<ToHub>::new(Box::new(drop)));
        Self { orders: None, first_events: mpsc::channel().1, backlog: Counter::default(), to_hub, thread: None }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.orders = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}
