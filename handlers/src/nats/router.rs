//! Takes what a transport receives to the subscription or the ask that it is for.

use super::Options;
use super::inbox::Inbox;
use super::patience::Patience;
use super::wire::Outcome;
use bytes::Bytes;
use maypole::{Error, ErrorKind, MemoryCharge};
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::oneshot;

/// The id of the one subscription that brings all answers. async-nats's own remembers an unanswered request for ever.
pub(super) const ANSWERS: u64 = 0;
pub(super) const MESSAGE_OVERHEAD: usize = 128;
pub(super) const CONNECTION_LOST: ErrorKind = ErrorKind::Io(io::ErrorKind::ConnectionReset);

pub(super) struct Outgoing {
    pub subject: Arc<str>,
    pub reply_to: Option<Arc<str>>,
    /// What `reply_to` says, for a server that delivers at once and may run in virtual time.
    pub patience: Option<Patience>,
    pub payload: Bytes,
}

impl Outgoing {
    pub fn one_way(subject: Arc<str>, payload: Bytes) -> Self {
        Self { subject, reply_to: None, patience: None, payload }
    }
}

#[derive(Default)]
pub(super) struct Incoming {
    pub reply_to: Option<Arc<str>>,
    /// Only an ask has it.
    pub patience: Option<Patience>,
    pub payload: Bytes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Serve,
    Subscribe,
    /// It gets an empty message when the connection is back.
    Watch,
}

pub(super) type Answer = Result<Bytes, Error>;

pub(super) struct Router {
    namespace: String,
    buffer: usize,
    answer_prefix: String,
    is_connected: AtomicBool,
    outages: AtomicU64,
    routes: Mutex<Routes>,
}

#[derive(Default)]
struct Routes {
    last_id: u64,
    inboxes: BTreeMap<u64, (Purpose, Arc<Inbox>)>,
    asks: BTreeMap<u64, oneshot::Sender<Answer>>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn not_connected() -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::NotConnected), "there is no connection to NATS")
}

impl Router {
    /// No other connection may have the same `identity`.
    pub fn new(options: &Options, identity: u128) -> Self {
        Self {
            namespace: options.namespace.clone(),
            buffer: options.buffer,
            answer_prefix: format!("_INBOX.{identity:x}."),
            is_connected: AtomicBool::new(true),
            outages: AtomicU64::new(0),
            routes: Mutex::default(),
        }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn answer_subjects(&self) -> String {
        format!("{}*", self.answer_prefix)
    }

    /// The subjects that start with it are among those for answers, but no ask has one.
    pub fn probe_prefix(&self) -> String {
        format!("{}probe", self.answer_prefix)
    }

    pub fn check_connected(&self) -> Result<(), Error> {
        if self.is_connected.load(SeqCst) { Ok(()) } else { Err(not_connected()) }
    }

    /// How many have begun.
    pub fn outages(&self) -> u64 {
        self.outages.load(SeqCst)
    }

    pub fn add_inbox(&self, purpose: Purpose, charge: MemoryCharge) -> (u64, Arc<Inbox>) {
        let inbox = Arc::new(Inbox::new(self.buffer, charge));
        let mut routes = lock(&self.routes);
        routes.last_id += 1;
        let id = routes.last_id;
        routes.inboxes.insert(id, (purpose, inbox.clone()));
        if let Err(error) = self.check_connected() {
            inbox.report(error);
        }
        (id, inbox)
    }

    pub fn remove_inbox(&self, id: u64) {
        lock(&self.routes).inboxes.remove(&id);
    }

    /// Returns its id, the subject for its answer, and where that arrives.
    pub fn add_ask(&self, patience: Option<Patience>) -> (u64, Arc<str>, oneshot::Receiver<Answer>) {
        let (sender, receiver) = oneshot::channel();
        let mut routes = lock(&self.routes);
        routes.last_id += 1;
        let id = routes.last_id;
        routes.asks.insert(id, sender);
        let subject = match patience {
            Some(patience) => format!("{}{id}{}", self.answer_prefix, patience.suffix()),
            None => format!("{}{id}", self.answer_prefix),
        };
        (id, subject.into(), receiver)
    }

    pub fn remove_ask(&self, id: u64) {
        lock(&self.routes).asks.remove(&id);
    }

    /// `None` is the server's word that nobody has subscribed.
    pub fn on_answer(&self, subject: &str, payload: Option<Bytes>) {
        let id = Patience::strip_from(subject).strip_prefix(&self.answer_prefix).and_then(|id| id.parse().ok());
        let ask = id.and_then(|id| lock(&self.routes).asks.remove(&id));
        if let Some(ask) = ask {
            let _ = ask.send(payload.ok_or_else(|| Error::new(ErrorKind::Gone, "no handler serves that name")));
        }
    }

    /// Returns what is to be published if the message is refused.
    pub fn on_message(&self, id: u64, message: Incoming) -> Option<Outgoing> {
        let inbox = lock(&self.routes).inboxes.get(&id).map(|(_, inbox)| inbox.clone());
        let (outcome, refused) = match inbox {
            Some(inbox) => (Outcome::Full, inbox.push(message).err()?),
            None => (Outcome::Dropped, message),
        };
        Some(outcome.to(refused.reply_to?))
    }

    /// Tells every subscription, or the log if there is none.
    pub fn report(&self, kind: ErrorKind, problem: &str) {
        let routes = lock(&self.routes);
        if routes.inboxes.is_empty() {
            log::warn!("{problem}");
        }
        for (_, inbox) in routes.inboxes.values() {
            inbox.report(Error::new(kind, problem));
        }
    }

    pub fn on_disconnect(&self) {
        if !self.is_connected.swap(false, SeqCst) {
            return;
        }
        self.outages.fetch_add(1, SeqCst);
        self.report(CONNECTION_LOST, "the connection to NATS is lost, so messages may be missing");
        let asks = std::mem::take(&mut lock(&self.routes).asks);
        for ask in asks.into_values() {
            let _ = ask.send(Err(Error::new(
                CONNECTION_LOST,
                "the connection to NATS is lost, and the message may have arrived",
            )));
        }
    }

    pub fn on_connect(&self) {
        if self.is_connected.swap(true, SeqCst) {
            return;
        }
        for (_, inbox) in lock(&self.routes).inboxes.values().filter(|(purpose, _)| *purpose == Purpose::Watch) {
            let _ = inbox.push(Incoming::default());
        }
    }
}
