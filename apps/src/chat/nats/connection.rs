//! Connects to NATS, and runs the link on a thread of its own.

use super::link::Link;
use super::store::Store;
use super::{Event, Order};
use crate::chat::history::HistoryLimits;
use async_nats::jetstream::context::AccountErrorKind;
use async_nats::jetstream::{self, Context};
use clap::builder::TypedValueParser;
use maypole::{Error, ErrorKind};
use maypole_handlers::nats::for_apps;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::{self, UnboundedSender};

const PING_INTERVAL: Duration = Duration::from_secs(3);
/// Never longer, or the others could take this server for dead after a restart of NATS.
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
/// How many records of one log async-nats holds while the link catches up.
const SUBSCRIPTION_CAPACITY: usize = 8192;

/// The parser of `--nats`. Unlike `clap`'s own, its error does not quote the value, which may have a password.
#[derive(Clone)]
pub struct UrlParser;

impl TypedValueParser for UrlParser {
    type Value = String;

    fn parse_ref(&self, command: &clap::Command, _: Option<&clap::Arg>, url: &OsStr) -> Result<String, clap::Error> {
        let url = url.to_string_lossy();
        let invalid = |error| command.clone().error(clap::error::ErrorKind::InvalidValue, format!("--nats: {error}"));
        for_apps::check_url(&url).map_err(invalid)?;
        Ok(url.into())
    }
}

/// What the link needs of NATS.
#[derive(Clone)]
pub struct Client {
    pub core: async_nats::Client,
    pub jetstream: Context,
    /// Rises whenever messages may have been lost.
    losses: Arc<AtomicU64>,
}

impl Client {
    pub fn losses(&self) -> u64 {
        self.losses.load(Ordering::Relaxed)
    }

    async fn connect(url: &str) -> Result<Self, Error> {
        let losses = Arc::new(AtomicU64::new(0));
        let counted = losses.clone();
        let on_event = move |event| {
            match event {
                async_nats::Event::Disconnected | async_nats::Event::SlowConsumer(_) => {
                    counted.fetch_add(1, Ordering::Relaxed);
                }
                async_nats::Event::ServerError(error) => log::warn!("the NATS server says {:?}", error.to_string()),
                other => log::debug!("NATS: {other}"),
            }
            std::future::ready(())
        };
        let core = for_apps::connect(url, |options| {
            options
                .name("maypole-chat")
                .ping_interval(PING_INTERVAL)
                .reconnect_delay_callback(|attempts| if attempts > 1 { RECONNECT_DELAY } else { Duration::ZERO })
                .subscription_capacity(SUBSCRIPTION_CAPACITY)
                .event_callback(on_event)
        });
        let core = core.await?;
        Ok(Self { jetstream: jetstream::new(core.clone()), core, losses })
    }

    async fn open_store(&self, limits: HistoryLimits) -> Result<Store, Error> {
        let failure =
            |why: &dyn std::fmt::Display| Error::new(ErrorKind::Protocol, format_args!("cannot use NATS: {why}"));
        match self.jetstream.query_account().await {
            Err(error) if error.kind() == AccountErrorKind::JetStreamUnavailable => {
                Err(failure(&"it has no JetStream; start it as nats-server -js"))
            }
            _ => Store::open(&self.jetstream, limits).await.map_err(|fault| failure(&fault)),
        }
    }
}

/// The hub's end of the link. Dropping it frees this server's names, and waits a short while for that.
pub struct Connection {
    orders: Option<UnboundedSender<Order>>,
    /// Until it is started.
    link: Option<(Runtime, Link)>,
    thread: Option<JoinHandle<()>>,
}

impl Connection {
    /// It blocks until the stream is open.
    pub fn open(url: &str, server: u64, limits: HistoryLimits) -> Result<Self, Error> {
        // With one thread, async-nats hands out no message while the link collects them, which keeps them in order.
        let runtime = runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
        let client = runtime.block_on(Client::connect(url))?;
        let store = runtime.block_on(client.open_store(limits))?;
        // Each member has at most one order under way.
        let (orders, receiver) = mpsc::unbounded_channel();
        let link = Link::new(client, store, server, limits, receiver);
        Ok(Self { orders: Some(orders), link: Some((runtime, link)), thread: None })
    }

    pub fn start(&mut self, to_hub: impl Fn(Vec<Event>) + Send + 'static) -> Result<(), Error> {
        let Some((runtime, link)) = self.link.take() else { return Ok(()) };
        let run = move || runtime.block_on(link.run(Box::new(to_hub)));
        self.thread = Some(thread::Builder::new().name("nats".into()).spawn(run).map_err(cannot_start)?);
        Ok(())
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

fn cannot_start(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io(error.kind()), "cannot start the thread for NATS").caused_by(error)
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
