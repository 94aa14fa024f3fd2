use super::router::{ANSWERS, Incoming, Outgoing, Router, lock};
use super::{Nats, Options, Transport};
use maypole::Error;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

/// The default of a real server.
const MESSAGE_LIMIT: usize = 1024 * 1024;

/// An in-memory NATS server, for tests and simulations. Clones refer to the same server.
///
/// It uses no thread and no socket, and delivers messages immediately. A simulation's faults therefore do not affect
/// it.
#[derive(Clone, Default)]
pub struct MemoryServer(Arc<Mutex<Server>>);

#[derive(Default)]
struct Server {
    is_stopped: bool,
    last_connection: u64,
    connections: BTreeMap<u64, Weak<Router>>,
    /// By their connections and ids.
    subscriptions: BTreeMap<(u64, u64), Subscription>,
    /// How many messages it has shared out.
    turns: u64,
}

struct Subscription {
    subject: String,
    is_shared: bool,
    last_turn: u64,
}

impl Subscription {
    fn matches(&self, subject: &str) -> bool {
        self.subject.strip_suffix('*').map_or(self.subject == subject, |prefix| subject.starts_with(prefix))
    }
}

impl Server {
    fn receivers(&mut self, subject: &str) -> Vec<(Arc<Router>, u64)> {
        self.turns += 1;
        let matching = self.subscriptions.iter_mut().filter(|(_, subscription)| subscription.matches(subject));
        let (shared, mut chosen): (Vec<_>, Vec<_>) = matching.partition(|(_, subscription)| subscription.is_shared);
        if let Some((key, next)) = shared.into_iter().min_by_key(|(_, subscription)| subscription.last_turn) {
            next.last_turn = self.turns;
            chosen.push((key, next));
        }
        let receiver = |&(connection, id): &(u64, u64)| Some((self.connections.get(&connection)?.upgrade()?, id));
        chosen.into_iter().filter_map(|(key, _)| receiver(key)).collect()
    }
}

impl MemoryServer {
    /// Creates a running server.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens a new connection to this server, as a separate process would.
    pub fn connect(&self, options: &Options) -> Nats {
        let mut server = lock(&self.0);
        server.last_connection += 1;
        let id = server.last_connection;
        let router = Arc::new(Router::new(options, id.into()));
        server.connections.insert(id, Arc::downgrade(&router));
        if server.is_stopped {
            router.on_disconnect();
        }
        drop(server);
        Nats::new(router.clone(), Arc::new(Connection { server: self.clone(), id, router }))
    }

    /// Begins an outage: every connection is lost.
    pub fn stop(&self) {
        self.set_stopped(true).iter().for_each(|router| router.on_disconnect());
    }

    /// Ends an outage: every connection is restored, with its subscriptions.
    pub fn start(&self) {
        self.set_stopped(false).iter().for_each(|router| router.on_connect());
    }

    fn set_stopped(&self, is_stopped: bool) -> Vec<Arc<Router>> {
        let mut server = lock(&self.0);
        server.is_stopped = is_stopped;
        server.connections.values().filter_map(Weak::upgrade).collect()
    }

    /// False if nobody has subscribed.
    fn deliver(&self, message: &Outgoing) -> bool {
        let receivers = lock(&self.0).receivers(&message.subject);
        for (router, id) in &receivers {
            let payload = message.payload.clone();
            if *id == ANSWERS {
                router.on_answer(&message.subject, Some(payload));
                continue;
            }
            let incoming = Incoming { reply_to: message.reply_to.clone(), patience: message.patience, payload };
            if let Some(refusal) = router.on_message(*id, incoming) {
                self.deliver(&refusal);
            }
        }
        !receivers.is_empty()
    }
}

impl fmt::Debug for MemoryServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryServer").field("is_stopped", &lock(&self.0).is_stopped).finish_non_exhaustive()
    }
}

struct Connection {
    server: MemoryServer,
    id: u64,
    router: Arc<Router>,
}

impl Transport for Connection {
    fn message_limit(&self) -> usize {
        MESSAGE_LIMIT
    }

    fn publish(&self, message: Outgoing) -> Result<(), Error> {
        if !self.server.deliver(&message)
            && let Some(reply_to) = &message.reply_to
        {
            self.router.on_answer(reply_to, None);
        }
        Ok(())
    }

    fn subscribe(&self, id: u64, subject: &str, is_shared: bool) {
        let subscription = Subscription { subject: subject.into(), is_shared, last_turn: 0 };
        lock(&self.server.0).subscriptions.insert((self.id, id), subscription);
    }

    fn unsubscribe(&self, id: u64) {
        lock(&self.server.0).subscriptions.remove(&(self.id, id));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.unsubscribe(ANSWERS);
        lock(&self.server.0).connections.remove(&self.id);
    }
}
