//! Runs the link on a thread of its own.

use super::backlog::Counter;
use super::client::Client;
use super::event::{Event, Order};
use super::link::{Link, ToHub};
use super::store::Store;
use super::streams;
use crate::chat::history::HistoryLimits;
use async_nats::jetstream::context::AccountErrorKind;
use maypole::{Error, ErrorKind};
use maypole_handlers::nats::Servers;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use tokio::runtime;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

type Wake = Box<dyn Fn() + Send + Sync>;

/// The hub's end of the link. Dropping it frees this server's names, and waits a short while for that.
pub struct Connection {
    orders: Option<UnboundedSender<Order>>,
    pub events: mpsc::Receiver<Vec<Event>>,
    /// What has been read from NATS, and not yet been taken by members.
    pub backlog: Counter,
    wake: Arc<OnceLock<Wake>>,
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
        let (event_sender, events) = mpsc::channel();
        let wake = Arc::<OnceLock<Wake>>::default();
        let shared = wake.clone();
        let to_hub: ToHub = Box::new(move |events| {
            if event_sender.send(events).is_ok()
                && let Some(wake) = shared.get()
            {
                wake();
            }
        });
        let backlog = Counter::default();
        let link = Link::new(Store { client, server }, limits, order_receiver, to_hub, backlog.clone());
        let thread = thread::Builder::new().name("nats".into()).spawn(move || runtime.block_on(link.run()));
        Ok(Self { orders: Some(orders), events, backlog, wake, thread: Some(thread.map_err(cannot_start)?) })
    }

    /// `wake` is called now, and whenever there are new events.
    pub fn wake_with(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.wake.get_or_init(|| Box::new(wake))();
    }

    pub fn send(&self, order: Order) {
        // `has_ended` tells of a link that is gone.
        if let Some(orders) = &self.orders {
            let _ = orders.send(order);
        }
    }

    /// Only a panic ends it early.
    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.orders = None;
        // A panic has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}
