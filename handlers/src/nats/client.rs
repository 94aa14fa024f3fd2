//! The transport to a real server: async-nats, on the bridge's runtime.

use super::options::Credentials;
use super::router::{ANSWERS, Incoming, MESSAGE_OVERHEAD, Outgoing, Router, lock};
use super::url::Servers;
use super::{NatsOptions, Transport};
use crate::tokio::shared_runtime;
use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, Event, StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use maypole::{Error, ErrorKind};
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

/// A server that has missed two is given up.
const PING_INTERVAL: Duration = Duration::from_secs(3);
const LAST_FLUSH: Duration = Duration::from_secs(1);
/// How many messages async-nats may hold beyond our buffer.
const CLIENT_CAPACITY: usize = 32;
/// That of all who serve one name.
const QUEUE_GROUP: &str = "maypole";

enum Command {
    Publish(Outgoing),
    Subscribe { id: u64, subject: String, is_shared: bool },
    Unsubscribe(u64),
    Close,
}

/// The way to the task that owns the connection. One queue keeps subscriptions and messages in order.
#[derive(Clone)]
struct Outbox {
    commands: UnboundedSender<Command>,
    bytes: Arc<AtomicUsize>,
    limit: usize,
}

fn size_of(message: &Outgoing) -> usize {
    message.payload.len() + MESSAGE_OVERHEAD
}

impl Outbox {
    fn publish(&self, message: Outgoing) -> Result<(), Error> {
        let size = size_of(&message);
        let add = |bytes| (bytes == 0 || bytes + size <= self.limit).then_some(bytes + size);
        if self.bytes.try_update(SeqCst, SeqCst, add).is_err() {
            return Err(Error::new(ErrorKind::Overflow, format_args!("{} bytes may wait for NATS", self.limit)));
        }
        self.order(Command::Publish(message));
        Ok(())
    }

    fn order(&self, command: Command) {
        // The task ends only after `Close`.
        let _ = self.commands.send(command);
    }
}

pub(super) struct Client {
    client: async_nats::Client,
    outbox: Outbox,
    /// It is disconnected when the task has ended.
    ended: Mutex<std::sync::mpsc::Receiver<()>>,
}

impl Client {
    pub fn connect(url: &str, options: &NatsOptions, router: &Arc<Router>) -> Result<Self, Error> {
        let servers = Servers::parse(url)?;
        let operation = format!("cannot connect to NATS at {}", servers.describe());
        let runtime = shared_runtime()?;
        let settings = settings(options, servers.credentials, router.clone());
        let (report, outcome) = std::sync::mpsc::channel();
        runtime.spawn(async move { report.send(settings.connect(servers.addresses).await).is_ok() });
        let client = match outcome.recv() {
            Ok(Ok(client)) => client,
            Ok(Err(error)) => return Err(Error::new(kind_of(&error), format_args!("{operation}: {error}"))),
            Err(_) => return Err(Error::new(ErrorKind::Panic, format_args!("{operation}: async-nats panicked"))),
        };
        let (commands, receiver) = mpsc::unbounded_channel();
        let outbox = Outbox { commands, bytes: Arc::default(), limit: options.buffer };
        let (running, ended) = std::sync::mpsc::channel();
        let task = run(client.clone(), receiver, outbox.clone(), router.clone());
        runtime.spawn(async move {
            task.await;
            drop(running);
        });
        Ok(Self { client, outbox, ended: Mutex::new(ended) })
    }
}

fn kind_of(error: &ConnectError) -> ErrorKind {
    use ConnectErrorKind::{Authentication, AuthorizationViolation, TimedOut, Tls};
    match error.kind() {
        Authentication | AuthorizationViolation => ErrorKind::Io(io::ErrorKind::PermissionDenied),
        TimedOut => ErrorKind::Io(io::ErrorKind::TimedOut),
        Tls => ErrorKind::Protocol,
        _ => {
            let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
            ErrorKind::Io(cause.map_or(io::ErrorKind::Other, io::Error::kind))
        }
    }
}

fn settings(options: &NatsOptions, from_url: Option<Credentials>, router: Arc<Router>) -> ConnectOptions {
    let settings = match options.credentials.clone().or(from_url) {
        Some(Credentials::Password { user, password }) => ConnectOptions::with_user_and_password(user, password),
        Some(Credentials::Token(token)) => ConnectOptions::with_token(token),
        None => ConnectOptions::new(),
    };
    let settings = match &options.tls {
        Some(config) => settings.require_tls(true).tls_client_config((**config).clone()),
        None => settings,
    };
    settings.ping_interval(PING_INTERVAL).client_capacity(CLIENT_CAPACITY).event_callback(move |event| {
        on_event(&router, event);
        std::future::ready(())
    })
}

fn on_event(router: &Router, event: Event) {
    match event {
        Event::Connected => router.on_connect(),
        Event::Disconnected | Event::Closed => router.on_disconnect(),
        Event::SlowConsumer(_) => {
            router.report(ErrorKind::Overflow, "NATS sends faster than it can be read, so messages may be missing");
        }
        Event::ServerError(error) => {
            router.report(ErrorKind::Protocol, &format!("the NATS server says {:?}", error.to_string()));
        }
        // Among these is each failed attempt to connect again.
        other => log::debug!("NATS: {other}"),
    }
}

async fn run(
    client: async_nats::Client,
    mut commands: UnboundedReceiver<Command>,
    outbox: Outbox,
    router: Arc<Router>,
) {
    let mut subscriptions = BTreeMap::new();
    let report = |error: &dyn std::fmt::Display| router.report(ErrorKind::Protocol, &format!("NATS: {error}"));
    while let Some(command) = commands.recv().await {
        match command {
            Command::Publish(message) => {
                let size = size_of(&message);
                let subject = message.subject.to_string();
                let published = match message.reply_to {
                    Some(reply_to) => client.publish_with_reply(subject, reply_to.to_string(), message.payload).await,
                    None => client.publish(subject, message.payload).await,
                };
                outbox.bytes.fetch_sub(size, SeqCst);
                published.unwrap_or_else(|error| report(&error));
            }
            Command::Subscribe { id, subject, is_shared } => {
                let subscribed = match is_shared {
                    true => client.queue_subscribe(subject, QUEUE_GROUP.into()).await,
                    false => client.subscribe(subject).await,
                };
                match subscribed {
                    Ok(subscriber) => {
                        subscriptions.insert(id, tokio::spawn(forward(id, subscriber, outbox.clone(), router.clone())));
                    }
                    Err(error) => report(&error),
                }
            }
            Command::Unsubscribe(id) => {
                if let Some(task) = subscriptions.remove(&id) {
                    task.abort();
                    let _cancelled = task.await;
                }
            }
            Command::Close => break,
        }
    }
    subscriptions.into_values().for_each(|task| task.abort());
    if !matches!(tokio::time::timeout(LAST_FLUSH, client.flush()).await, Ok(Ok(()))) {
        log::warn!("the last messages for NATS may not have been sent");
    }
}

/// async-nats limits what waits by count alone, so this moves it on at once.
async fn forward(id: u64, mut subscriber: Subscriber, outbox: Outbox, router: Arc<Router>) {
    while let Some(message) = subscriber.next().await {
        // A slice would keep the whole of the read buffer, which no limit counts.
        let payload = Bytes::copy_from_slice(&message.payload);
        if id == ANSWERS {
            router.on_answer(&message.subject, (message.status != Some(StatusCode::NO_RESPONDERS)).then_some(payload));
        } else if let Some(refusal) =
            router.on_message(id, Incoming { reply_to: message.reply.as_deref().map(Arc::from), payload })
        {
            // A sender that cannot be told has its timeout.
            let _ = outbox.publish(refusal);
        }
    }
}

impl Transport for Client {
    fn message_limit(&self) -> usize {
        self.client.max_payload()
    }

    fn publish(&self, message: Outgoing) -> Result<(), Error> {
        self.outbox.publish(message)
    }

    fn subscribe(&self, id: u64, subject: &str, is_shared: bool) {
        self.outbox.order(Command::Subscribe { id, subject: subject.into(), is_shared });
    }

    fn unsubscribe(&self, id: u64) {
        self.outbox.order(Command::Unsubscribe(id));
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.outbox.order(Command::Close);
        let _ = lock(&self.ended).recv_timeout(LAST_FLUSH);
    }
}
