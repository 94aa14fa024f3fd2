//! Which connection a request gets, and when.

use super::connection::Sender;
use super::origin::Origin;
use super::pool::{Event, PoolMessage};
use super::pool_stopped;
use crate::hyper::shared_frames::SharedFrames;
use futures_util::future::select;
use maypole::{Address, Clock, Error};
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Mutex, Notify, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore, oneshot};

/// Over all servers.
const MOST_KEPT: usize = 256;
/// How long a request waits if the process has no descriptor for its connection, and how often it tries meanwhile.
const DESCRIPTOR_WAIT: Duration = Duration::from_secs(5);
const DESCRIPTOR_RETRY: Duration = Duration::from_millis(100);

/// A connection of HTTP/1.1 that is not in use, or one of HTTP/2.
struct Kept {
    origin: Origin,
    sender: Sender,
    used_at: Instant,
    /// When the first request began that no response has followed. Its caller may have left before the timeout.
    unanswered_since: Option<Instant>,
}

/// What the requests for one server wait for. It lasts as long as they do.
#[derive(Clone)]
struct Gate {
    connections: Arc<Semaphore>,
    /// Whether the server is known not to speak HTTP/2. Until then, requests connect one at a time.
    is_http1: Arc<Mutex<bool>>,
    /// Tells a request that has found no descriptor of a connection that is free.
    freed: Rc<Notify>,
}

/// What a request has of its server's gate.
#[derive(Default)]
struct Turn {
    permit: Option<OwnedSemaphorePermit>,
    is_http1: Option<OwnedMutexGuard<bool>>,
}

/// A connection that is being opened. It counts in its server's limit even if its request has ended.
pub(super) struct Dial {
    pub origin: Origin,
    turn: Turn,
    reply: oneshot::Sender<Result<Lease, (Error, Turn)>>,
}

impl Dial {
    pub fn fail(self, error: Error) {
        let _ = self.reply.send(Err((error, self.turn)));
    }
}

pub(super) struct Lease {
    pub sender: Sender,
    pub is_reused: bool,
    /// Its place in the server's limit.
    pub permit: Option<OwnedSemaphorePermit>,
}

impl Lease {
    fn new(sender: Sender, turn: Turn, is_reused: bool) -> Self {
        if let Some(mut is_http1) = turn.is_http1 {
            *is_http1 = sender.is_http1();
        }
        Self { permit: turn.permit.filter(|_| sender.is_http1()), sender, is_reused }
    }
}

pub(super) struct Connections {
    pub clock: Clock,
    pub uploads: SharedFrames,
    pool: Address<PoolMessage>,
    most_per_server: usize,
    timeout: Duration,
    /// The one that was used last is at the back.
    kept: RefCell<VecDeque<Kept>>,
    gates: RefCell<HashMap<Origin, Gate>>,
}

impl Connections {
    pub fn new(
        clock: Clock,
        uploads: SharedFrames,
        pool: Address<PoolMessage>,
        most_per_server: usize,
        timeout: Duration,
    ) -> Self {
        Self { clock, uploads, pool, most_per_server, timeout, kept: RefCell::default(), gates: RefCell::default() }
    }

    pub async fn lease(&self, origin: &Origin, may_be_http2: bool) -> Result<Lease, Error> {
        // Before the gate, which a connect that hangs may hold.
        if let Some(sender) = self.take_kept(origin, |sender| !sender.is_http1()) {
            return Ok(Lease::new(sender, Turn::default(), true));
        }
        let gate = self.gate(origin);
        let permit = gate.connections.acquire_owned().await.ok();
        let is_http1 =
            if may_be_http2 { Some(gate.is_http1.lock_owned().await).filter(|is_http1| !**is_http1) } else { None };
        let mut turn = Turn { permit, is_http1 };
        let start = self.clock.now();
        loop {
            if let Some(sender) = self.take_kept(origin, |_| true) {
                return Ok(Lease::new(sender, turn, true));
            }
            let (reply, lease) = oneshot::channel();
            self.pool.send(PoolMessage(Event::Connect(Dial { origin: origin.clone(), turn, reply })))?;
            let may_wait = |error: &Error| error.is_out_of_descriptors() && self.clock.now() - start < DESCRIPTOR_WAIT;
            turn = match lease.await.map_err(|_| pool_stopped())? {
                Err((error, turn)) if may_wait(&error) => turn,
                result => return result.map_err(|(error, _)| error),
            };
            self.close_one_unless_to(origin);
            select(pin!(gate.freed.notified()), self.clock.sleep(DESCRIPTOR_RETRY)).await;
        }
    }

    fn close_one_unless_to(&self, origin: &Origin) {
        let mut kept = self.kept.borrow_mut();
        if let Some(place) = kept.iter().position(|kept| kept.origin != *origin) {
            kept.remove(place);
        }
    }

    /// If the request that asked for it has ended, the connection is for the next.
    pub fn on_opened(&self, Dial { origin, turn, reply }: Dial, sender: Sender) {
        if let Some(shared) = sender.share() {
            self.keep(&origin, shared, Some(self.clock.now()));
        }
        if let Err(Ok(lease)) = reply.send(Ok(Lease::new(sender, turn, false)))
            && lease.sender.is_http1()
        {
            self.keep(&origin, lease.sender, None);
        }
    }

    fn gate(&self, origin: &Origin) -> Gate {
        let new = || Gate {
            connections: Arc::new(Semaphore::new(self.most_per_server)),
            is_http1: Arc::default(),
            freed: Rc::default(),
        };
        self.gates.borrow_mut().entry(origin.clone()).or_insert_with(new).clone()
    }

    /// One of HTTP/2 also stays, for other requests.
    fn take_kept(&self, origin: &Origin, is_wanted: fn(&Sender) -> bool) -> Option<Sender> {
        let now = self.clock.now();
        let mut all = self.kept.borrow_mut();
        all.retain(|kept| kept.unanswered_since.is_none_or(|since| now - since < self.timeout));
        let place =
            all.iter().rposition(|kept| kept.origin == *origin && kept.sender.has_room() && is_wanted(&kept.sender))?;
        let kept = all.remove(place)?;
        let Some(shared) = kept.sender.share() else { return Some(kept.sender) };
        all.push_back(Kept { used_at: now, unanswered_since: kept.unanswered_since.or(Some(now)), ..kept });
        Some(shared)
    }

    /// The head of a response has come.
    pub fn note_answer(&self, sender: &Sender) {
        if !sender.is_http1()
            && let Some(kept) = self.kept.borrow_mut().iter_mut().rfind(|kept| kept.sender.shares_with(sender))
        {
            kept.unanswered_since = None;
        }
    }

    /// Follows the whole response. A connection of HTTP/1.1 whose lease is just dropped closes.
    pub async fn give_back(&self, origin: &Origin, mut lease: Lease) {
        if let Sender::Http1 { sender, .. } = &mut lease.sender
            && sender.ready().await.is_ok()
        {
            self.keep(origin, lease.sender, None);
            self.gate(origin).freed.notify_one();
        }
    }

    /// Stops reusing the connections to `origin`. Call this when one has failed a request by timing out or closing: after
    /// a restart of the server, the others would too.
    pub fn distrust(&self, origin: &Origin) {
        self.kept.borrow_mut().retain(|kept| kept.origin != *origin);
    }

    fn keep(&self, origin: &Origin, sender: Sender, unanswered_since: Option<Instant>) {
        let mut kept = self.kept.borrow_mut();
        if kept.len() == MOST_KEPT {
            kept.pop_front();
        }
        kept.push_back(Kept { origin: origin.clone(), sender, used_at: self.clock.now(), unanswered_since });
    }

    /// Closes the connections that no request has begun on for `idle_time`. Returns whether any are left.
    pub fn close_idle(&self, idle_time: Duration) -> bool {
        let now = self.clock.now();
        let mut kept = self.kept.borrow_mut();
        kept.retain(|kept| now - kept.used_at < idle_time && !kept.sender.is_closed());
        !kept.is_empty()
    }

    /// Follows each request.
    pub fn forget_servers(&self) {
        let mut gates = self.gates.borrow_mut();
        if gates.len() > MOST_KEPT {
            gates.retain(|_, gate| Arc::strong_count(&gate.connections) > 1);
        }
    }
}
