//! Runs the link on a thread of its own.

use super::client::Client;
use super::link::Link;
use super::store::Store;
use super::streams;
use crate::chat::history::HistoryLimits;
use crate::chat::records::backlog::Counter;
use crate::chat::records::event::{Event, Order};
use async_nats::jetstream::context::AccountErrorKind;
use maypole::{Error, ErrorKind};
use maypole_handlers::nats::Servers;
use std::thread::{self, JoinHandle};
use tokio::runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// The hub's end of the link. Dropping it frees this server's names, and waits a short while for that.
///
/// The default leads nowhere, and is for a replay.
#[derive(Debug, Default)]
pub struct Connection {
    orders: Option<UnboundedSender<Order>>,
    /// They end if the link does.
    pub events: Option<UnboundedReceiver<Vec<Event>>>,
    /// What has been read from NATS, and not yet been taken by members.
    pub backlog: Counter,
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
        let (event_sender, events) = unbounded_channel();
        let backlog = Counter::default();
        let store = Store { node: client.node(), client, server };
        let link = Link::new(store, limits, order_receiver, event_sender, backlog.clone());
        let thread = thread::Builder::new().name("nats".into()).spawn(move || runtime.block_on(link.run()));
        Ok(Self { orders: Some(orders), events: Some(events), backlog, thread: Some(thread.map_err(cannot_start)?) })
    }

    pub fn send(&self, order: Order) {
        // The end of the events tells of a link that is gone.
        if let Some(orders) = &self.orders {
            let _ = orders.send(order);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.orders = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
