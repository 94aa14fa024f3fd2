//! The transport to a real server: async-nats, on the bridge's runtime.

use super::outbox::{Change, Command, Outbox, size_of};
use super::patience::Patience;
use super::receipts::{Probe, Receipts};
use super::router::{ANSWERS, Incoming, Outgoing, Router, lock};
use super::url::Servers;
use super::{Credentials, Options, Transport};
use crate::tokio::{AbortOnDrop, THREAD_NAME, shared_runtime};
use async_nats::connection::State;
use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, Event, StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use maypole::{Error, ErrorKind};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{io, thread};
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::coop::unconstrained;

/// A server that has missed two is given up.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// The last drop waits this long for a word from the server, and so many times in all.
const LAST_SILENCE: Duration = Duration::from_secs(5);
const LAST_WAITS: u32 = 6;
/// How many messages async-nats may hold beyond our buffer.
const CLIENT_CAPACITY: usize = 32;
/// That of all who serve one name.
const QUEUE_GROUP: &str = "maypole";

/// What the tasks of one connection share.
#[derive(Clone)]
struct Link {
    client: async_nats::Client,
    outbox: Arc<Outbox>,
    router: Arc<Router>,
}

pub(super) struct Client {
    link: Link,
    runtime: Handle,
    /// The first is `Link::run`.
    tasks: Vec<AbortOnDrop<()>>,
    /// It is disconnected when the server has read all after a `Close`.
    flushed: Mutex<mpsc::Receiver<()>>,
}

impl Client {
    pub fn connect(url: &str, options: &Options, router: &Arc<Router>) -> Result<Self, Error> {
        let servers = Servers::parse(url)?;

        let runtime = shared_runtime()?;
        let probe = Probe::new(router.probe_prefix());
        let settings = || settings(options, servers.credentials.clone(), router.clone(), probe.clone());
        let dial = dial(settings()?, settings()?, servers.urls.clone());
        let (report, outcome) = mpsc::channel();
        runtime.spawn(async move { report.send(dial.await).is_ok() });
        let client = outcome
            .recv()
            .map_err(|_| Error::new(ErrorKind::Panic, "cannot connect to NATS: async-nats panicked"))??;
        let (outbox, commands) = Outbox::new(router.clone(), options.buffer);
        let link = Link { client, outbox, router: router.clone() };
        let (running, flushed) = mpsc::channel();
        let tasks =
            [runtime.spawn(link.clone().run(commands, probe, running)), runtime.spawn(link.clone().follow_state())];
        Ok(Self { link, runtime, tasks: tasks.map(AbortOnDrop).into(), flushed: Mutex::new(flushed) })
    }

    /// False if it has given up.
    fn wait_for_flush(&self) -> bool {
        let received = || self.link.client.statistics().in_bytes.load(Relaxed);
        for _ in 0..LAST_WAITS {
            let before = received();
            if lock(&self.flushed).recv_timeout(LAST_SILENCE) != Err(mpsc::RecvTimeoutError::Timeout) {
                return true;
            }
            if received() == before {
                break;
            }
        }
        false
    }
}

async fn dial(settings: ConnectOptions, again: ConnectOptions, urls: Vec<String>) -> Result<async_nats::Client, Error> {
    let failure = |error: &ConnectError| format!("cannot connect to NATS at {}: {error}", urls.join(", "));
    match settings.connect(&urls).await {
        // A server that wants TLS first says nothing until then, or until it hangs up.
        Err(error) if error.kind() == ConnectErrorKind::TimedOut || error.to_string().ends_with("got nothing") => {
            let connected = again.tls_first().connect(&urls).await;
            connected.map_err(|second| {
                Error::new(kind_of(&error), format_args!("{}; with TLS first: {second}", failure(&error)))
            })
        }
        connected => connected.map_err(|error| Error::new(kind_of(&error), failure(&error))),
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

fn settings(
    options: &Options,
    from_url: Option<Credentials>,
    router: Arc<Router>,
    probe: Arc<Probe>,
) -> Result<ConnectOptions, Error> {
    let mut settings = match options.credentials.clone().or(from_url) {
        Some(Credentials::Password { user, password }) => ConnectOptions::with_user_and_password(user, password),
        Some(Credentials::Token(token)) => ConnectOptions::with_token(token),
        Some(Credentials::NKey(seed)) => ConnectOptions::with_nkey(seed),
        Some(Credentials::Creds(text)) => ConnectOptions::with_credentials(&text).map_err(|error| {
            Error::new(ErrorKind::Io(error.kind()), "cannot use the NATS credentials").caused_by(error)
        })?,
        None => ConnectOptions::new(),
    };
    if let Some(config) = &options.tls {
        settings = settings.require_tls(true).tls_client_config((**config).clone());
    }
    let last_failure = Mutex::default();
    Ok(settings.ping_interval(PING_INTERVAL).client_capacity(CLIENT_CAPACITY).event_callback(move |event| {
        on_event(&router, &probe, event, &mut lock(&last_failure));
        std::future::ready(())
    }))
}

fn on_event(router: &Router, probe: &Probe, event: Event, last_failure: &mut String) {
    match event {
        Event::Connected => {
            last_failure.clear();
            router.on_connect();
        }
        // `Closed` follows only our own close.
        Event::Disconnected => {
            router.on_disconnect();
            probe.end_wait();
        }
        Event::SlowConsumer(_) => {
            router.report(ErrorKind::Overflow, "NATS sends faster than it can be read, so messages may be missing");
        }
        Event::ServerError(error) if probe.takes(&error.to_string()) => {}
        Event::ServerError(error) => {
            router.report(ErrorKind::Protocol, &format!("the NATS server says {:?}", error.to_string()));
        }
        // Every failed attempt to reconnect raises this event, so warn only when the error changes.
        Event::ClientError(error) if error.to_string() != *last_failure => {
            *last_failure = error.to_string();
            log::warn!("cannot connect to NATS again: {last_failure:?}");
        }
        other => log::debug!("NATS: {other}"),
    }
}

impl Link {
    async fn run(self, mut commands: UnboundedReceiver<Command>, probe: Arc<Probe>, _running: mpsc::Sender<()>) {
        let mut receipts = match Receipts::new(self.client.clone(), probe).await {
            Ok(receipts) => receipts,
            Err(error) => return self.report(&*error),
        };
        let mut subscriptions = BTreeMap::new();
        while let Some(command) = commands.recv().await {
            match command {
                Command::Publish(message, outages) => {
                    let size = size_of(&message);
                    // Drop a message that was queued before an outage. Its sender has been told of the outage, and may
                    // have acted on it.
                    if outages == self.router.outages() {
                        self.publish(message).await;
                        receipts.note_published(size).await.unwrap_or_else(|error| self.report(&*error));
                    }
                    self.outbox.release(size);
                }
                Command::Changes => self.apply_changes(&mut subscriptions).await,
                Command::Close => break,
            }
        }
        receipts.wait_for_all().await.unwrap_or_else(|error| self.report(&*error));
    }

    fn report(&self, error: &dyn std::error::Error) {
        self.router.report(ErrorKind::Protocol, &format!("NATS: {error}"));
    }

    async fn publish(&self, Outgoing { subject, reply_to, payload, .. }: Outgoing) {
        let published = match reply_to {
            Some(reply_to) => self.client.publish_with_reply(subject.to_string(), reply_to.to_string(), payload).await,
            None => self.client.publish(subject.to_string(), payload).await,
        };
        published.unwrap_or_else(|error| self.report(&error));
    }

    async fn apply_changes(&self, subscriptions: &mut BTreeMap<u64, AbortOnDrop<()>>) {
        for (id, change) in self.outbox.take_changes() {
            let subscribed = match change {
                Change::Subscribe { subject, is_shared: true } => {
                    self.client.queue_subscribe(subject, QUEUE_GROUP.into()).await
                }
                Change::Subscribe { subject, is_shared: false } => self.client.subscribe(subject).await,
                Change::Unsubscribe => {
                    subscriptions.remove(&id);
                    continue;
                }
            };
            match subscribed {
                Ok(subscriber) => {
                    let task = tokio::spawn(unconstrained(self.clone().forward(id, subscriber)));
                    subscriptions.insert(id, AbortOnDrop(task));
                }
                Err(error) => self.report(&error),
            }
        }
    }

    /// async-nats limits what waits by count alone, so this takes all of it before the runtime's one thread reads more.
    async fn forward(self, id: u64, mut subscriber: Subscriber) {
        while let Some(message) = subscriber.next().await {
            // A slice would keep the whole of the read buffer, which no limit counts.
            let payload = Bytes::copy_from_slice(&message.payload);
            if id == ANSWERS {
                let answer = (message.status != Some(StatusCode::NO_RESPONDERS)).then_some(payload);
                self.router.on_answer(&message.subject, answer);
                continue;
            }
            let reply_to = message.reply.as_deref();
            let patience = reply_to.and_then(Patience::from_reply_subject);
            let incoming = Incoming { reply_to: reply_to.map(Arc::from), patience, payload };
            if let Some(refusal) = self.router.on_message(id, incoming) {
                // A sender that cannot be told has its timeout.
                let _ = self.outbox.publish(refusal);
            }
        }
    }

    /// Polls the connection's state, because async-nats drops its events when too many are queued.
    async fn follow_state(self) {
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            match self.client.connection_state() {
                State::Connected => self.router.on_connect(),
                State::Disconnected | State::Pending => {
                    self.router.on_disconnect();
                    // The buffer may not drain until the connection is back, and meanwhile publishing fails.
                    self.outbox.end_pauses();
                }
            }
        }
    }
}

impl Transport for Client {
    fn message_limit(&self) -> usize {
        self.link.client.max_payload()
    }

    fn publish(&self, message: Outgoing) -> Result<(), Error> {
        self.link.outbox.publish(message)
    }

    fn poll_room(&self, cx: &mut std::task::Context<'_>) -> std::task::Poll<()> {
        self.link.outbox.poll_room(cx)
    }

    fn subscribe(&self, id: u64, subject: &str, is_shared: bool) {
        self.link.outbox.change(id, Change::Subscribe { subject: subject.into(), is_shared });
    }

    fn unsubscribe(&self, id: u64) {
        self.link.outbox.change(id, Change::Unsubscribe);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.link.router.check_connected().is_err() {
            return;
        }
        self.link.outbox.push(Command::Close);
        if thread::current().name() == Some(THREAD_NAME) {
            // Waiting here would stop the flush itself.
            let mut run = self.tasks.swap_remove(0);
            self.runtime.spawn(async move {
                let _ = tokio::time::timeout(LAST_SILENCE * LAST_WAITS, &mut run.0).await;
                drop(run);
            });
        } else if !self.wait_for_flush() {
            log::warn!("NATS has not read the last messages in time, so some may be lost");
        }
    }
}
