//! Listeners: accepting within a limit, and waiting out a lack of descriptors.

use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::ListenerId;
use crate::base::lock::lock;
use crate::base::table::{Index, Key, Table};
use crate::driver::os::is_out_of_descriptors;
use crate::driver::{CloseMode, Interest, SharedDriver, Token};
use crate::mailbox::shared::{MailboxShared, SystemMessage};
use crate::stream::DetachedStream;
use crate::stream::Streams;
use crate::stream::{ConnectionLimit, ListenOptions, Settings, Transport};
use crate::sync::remote::{Notice, Remote};
use socket2::Socket;
use std::any::Any;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How soon a failed accept is tried again, unless one of the loop's own streams closes first.
const RETRY: Duration = Duration::from_millis(100);
/// How often one listener may report a failed accept, so that peers cannot flood a log.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    /// Waiting for a client.
    Idle,
    /// In the queue of those to accept from.
    Ready,
    /// Waiting for room under its connection limit.
    Full,
    /// Waiting for a descriptor, or whatever else the OS lacked.
    Failing,
}

struct Listener {
    settings: Arc<Settings>,
    /// Whom to deal connections to, the next one first.
    targets: VecDeque<Arc<MailboxShared>>,
    status: Status,
    stays_open: bool,
    reported: Option<Instant>,
    /// A duplicate of its socket, which must close first.
    _spare: Option<Arc<Spare>>,
    /// The listener that it stands in for.
    original: Option<Key>,
    /// A QUIC listener's socket is its endpoint's, which also does the accepting.
    quic: Option<QuicListener>,
}

/// What another thread needs to accept in the place of a listener whose loop is stuck.
pub(crate) struct Spare {
    socket: Socket,
    settings: Arc<Settings>,
    /// Those on other loops.
    targets: VecDeque<Arc<MailboxShared>>,
    key: Key,
}

/// Those of one loop.
pub(crate) type Spares = Arc<Mutex<Vec<Weak<Spare>>>>;

pub(crate) struct QuicListener {
    pub address: SocketAddr,
    /// Dropping it tells the endpoint.
    pub _open: Box<dyn Any>,
}

impl Listener {
    fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            targets: VecDeque::new(),
            status: Status::Idle,

            stays_open: false,
            reported: None,
            _spare: None,
            original: None,
            quic: None,
        }
    }

    fn dispatch(&mut self, stream: Box<DetachedStream>) -> Accepted {
        let mut message = SystemMessage::Stream(stream);
        if let Some(healthy) = self.targets.iter().position(|target| target.remote.stuck_in().is_none()) {
            self.targets.rotate_left(healthy);
        }
        for _ in 0..self.targets.len() {
            let target = &self.targets[0];
            let is_admitted = target.remote.admits(|| "a stream comes from another loop");
            let posted = if is_admitted { target.post(message) } else { Err(message) };
            self.targets.rotate_left(1);
            match posted {
                Ok(()) => return Accepted::Dispatched,
                Err(returned) => message = returned,
            }
        }
        Accepted::Missed
    }
}

pub(crate) enum Accepted {
    Stream(Key),
    /// It has gone to another handler.
    Dispatched,
    /// The client had left already. Others may be waiting.
    Missed,
    /// Accepting is over for now, for a reason that the owner should be told.
    Failed(Error),
    Done,
}

pub(crate) struct Listeners {
    driver: SharedDriver,
    remote: Arc<Remote>,
    table: Table<Listener>,
    ready: VecDeque<Key>,
    failing: Vec<Key>,
    pub accepts: u64,
    pub spares: Spares,
    deadlines: Deadlines,
}

fn token(key: Key) -> Token {
    Token::Listener(key.index())
}

impl Listeners {
    pub fn new(driver: SharedDriver, remote: Arc<Remote>, deadlines: Deadlines) -> Self {
        Self {
            driver,
            remote,
            table: Table::new(),
            ready: VecDeque::new(),
            failing: Vec::new(),
            accepts: 0,
            spares: Spares::default(),
            deadlines,
        }
    }

    pub fn listen(&mut self, owner: Index, endpoint: &Endpoint, options: &ListenOptions) -> Result<Key, Error> {
        let transport = Transport::of(endpoint);
        let spare = token(self.table.next_key());
        let socket = options.stream.socket_for(transport);
        let listen = |address| self.driver.listen(spare, address, options.binding, &socket);
        let bound = match endpoint.as_unix() {
            Some(path) => self.driver.listen_unix(spare, path, options.binding, &socket),
            None => endpoint.bind_first(&*self.driver, listen).map(drop),
        };
        let inserted = bound.and_then(|()| self.insert(owner, options, transport));
        inserted.map_err(|error| Error::io(format_args!("cannot listen on {endpoint}"), error))
    }

    pub fn adopt(
        &mut self,
        owner: Index,
        socket: Socket,
        transport: Transport,
        options: &ListenOptions,
    ) -> Result<Key, Error> {
        let adopted = self.driver.adopt(token(self.table.next_key()), socket, &options.stream.socket_for(transport));
        adopted
            .and_then(|()| self.insert(owner, options, transport))
            .map_err(|error| Error::io("cannot adopt a listener", error))
    }

    fn insert(&mut self, owner: Index, options: &ListenOptions, transport: Transport) -> io::Result<Key> {
        let ListenOptions { stream, limit, address_limit, proxied_limit, stays_open, layers, targets, .. } =
            options.clone();
        let elsewhere = targets.iter().filter(|target| !Arc::ptr_eq(&target.remote, &self.remote));
        let elsewhere: VecDeque<_> = elsewhere.cloned().collect();
        if !elsewhere.is_empty() {
            self.driver.end_recording("a listener deals its connections to another loop");
        }
        let settings =
            Arc::new(Settings { limit, address_limit, proxied_limit, layers, ..Settings::new(stream, transport) });
        let spare = self.make_spare(&settings, elsewhere);
        self.watch(owner, Listener { targets: targets.into(), stays_open, _spare: spare, ..Listener::new(settings) })
    }

    fn watch(&mut self, owner: Index, listener: Listener) -> io::Result<Key> {
        let key = self.table.insert(Some(owner), listener);
        self.driver.watch(token(key), Interest::READ).inspect_err(|_| self.close(key))?;
        Ok(key)
    }

    /// For the next listener.
    fn make_spare(&self, settings: &Arc<Settings>, targets: VecDeque<Arc<MailboxShared>>) -> Option<Arc<Spare>> {
        targets.front()?;
        let key = self.table.next_key();
        let socket = self.driver.duplicate(token(key))?;
        let spare = Arc::new(Spare { socket, settings: settings.clone(), targets, key });
        let mut spares = lock(&self.spares);
        spares.retain(|spare| spare.strong_count() > 0);
        spares.push(Arc::downgrade(&spare));
        Some(spare)
    }

    pub fn stand_in(&mut self, owner: Index, spare: &Spare) -> io::Result<()> {
        self.driver.adopt(token(self.table.next_key()), spare.socket.try_clone()?, &spare.settings.socket())?;
        let listener = Listener::new(spare.settings.clone());
        self.watch(owner, Listener { targets: spare.targets.clone(), original: Some(spare.key), ..listener }).map(drop)
    }

    #[cfg(feature = "quic")]
    pub fn add_quic(&mut self, owner: Index, quic: QuicListener) -> Key {
        let settings = Arc::new(Settings::new(Default::default(), Transport::Carried("QUIC connection")));
        self.table.insert(Some(owner), Listener { quic: Some(quic), ..Listener::new(settings) })
    }

    /// `None` once it has closed.
    #[cfg(feature = "quic")]
    pub fn owner(&self, key: Key) -> Option<Index> {
        self.table.owner(key)
    }

    pub fn close(&mut self, key: Key) {
        if self.table.remove(key).is_some() {
            self.driver.close(token(key), CloseMode::Fin);
        }
    }

    pub fn close_for_shutdown(&mut self) {
        for key in self.table.keys_where(|listener| !listener.stays_open) {
            self.close(key);
        }
    }

    /// Closes one of the owner's listeners that a shutdown ends. False if it has none.
    pub fn close_one_for_shutdown(&mut self, owner: Index) -> bool {
        let first = self.table.entries_of(Some(owner)).find(|(_, listener)| !listener.stays_open).map(|(key, _)| key);
        first.map(|key| self.close(key)).is_some()
    }

    /// Closes one of the owner's listeners. False if it has none.
    pub fn close_one_of(&mut self, owner: Index) -> bool {
        self.table.first_of(Some(owner)).map(|key| self.close(key)).is_some()
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }

    pub fn describe(&self, owner: Index) -> impl Iterator<Item = String> {
        self.table.entries_of(Some(owner)).map(|(key, listener)| {
            let place = self.local_addr(key).map_or("a Unix socket".into(), |address| address.to_string());
            let state = match listener.status {
                Status::Full => ", at its connection limit",
                Status::Failing => ", failing to accept",
                Status::Idle | Status::Ready => "",
            };
            format!("{}, on {place}{state}", ListenerId(key))
        })
    }

    pub fn local_addr(&self, key: Key) -> Result<SocketAddr, Error> {
        let listener = self.table.get(key).ok_or_else(|| Error::gone(ListenerId(key)))?;
        if let Some(quic) = &listener.quic {
            return Ok(quic.address);
        }
        if !matches!(listener.settings.transport, Transport::Tcp) {
            return Err(Error::unsupported(format_args!("{} is a Unix socket", ListenerId(key))));
        }
        self.driver.local_addr(token(key)).map_err(|error| Error::io("cannot get a listener's address", error))
    }

    pub fn on_event(&mut self, index: Index) {
        if let Some(key) = self.table.key_at(index) {
            self.wake(key, Status::Idle);
        }
    }

    pub fn on_room(&mut self, key: Key) {
        self.wake(key, Status::Full);
    }

    /// Gives every failing listener another try.
    pub fn retry(&mut self) {
        self.deadlines.remove(DeadlineKind::ListenerRetry, 0);
        while let Some(key) = self.failing.pop() {
            self.wake(key, Status::Failing);
        }
    }

    /// Queues the listener, if what it waits for is what has happened.
    fn wake(&mut self, key: Key, from: Status) {
        if let Some(listener) = self.table.get_mut(key).filter(|listener| listener.status == from) {
            listener.status = Status::Ready;
            self.ready.push_back(key);
        }
    }

    pub fn waiting(&self) -> usize {
        self.ready.len()
    }

    /// The next listener to accept from, and its owner. Unless `accept` ends its turn, follow it with `requeue`.
    pub fn next_ready(&mut self) -> Option<(Key, Index)> {
        let key = self.ready.pop_front()?;
        Some((key, self.table.owner(key)?))
    }

    pub fn requeue(&mut self, key: Key) {
        self.ready.push_back(key);
    }

    pub fn accept(&mut self, key: Key, owner: Index, streams: &mut Streams) -> Accepted {
        let Some(listener) = self.table.get_mut(key) else { return Accepted::Done };

        let has_room = |limit: &ConnectionLimit| limit.0.acquire_or_wait(|| self.remote.waker(Notice::Room, key));
        if !listener.settings.limit.as_ref().is_none_or(has_room) {
            return self.suspend(key, Status::Full);
        }
        let accepted = if listener.targets.is_empty() {
            streams.accept(owner, key, &listener.settings).map(Accepted::Stream)
        } else {
            let id = ListenerId(listener.original.unwrap_or(key));
            streams.accept_detached(key, id, &listener.settings).map(|stream| listener.dispatch(stream))
        };
        let error = match accepted {
            Ok(accepted) => {
                self.accepts += 1;
                return accepted;
            }
            Err(error) => error,
        };
        listener.settings.leave_connection_limit();
        match error.kind() {
            ErrorKind::WouldBlock => self.suspend(key, Status::Idle),
            ErrorKind::ConnectionAborted | ErrorKind::Interrupted => Accepted::Missed,
            _ => self.retry_later(key, error),
        }
    }

    /// Ends the listener's turn.
    fn suspend(&mut self, key: Key, status: Status) -> Accepted {
        let Some(listener) = self.table.get_mut(key) else { return Accepted::Done };
        listener.status = status;
        let read = status == Status::Idle;
        match self.driver.watch(token(key), Interest { read, write: false }) {
            Err(error) if read => self.retry_later(key, error),
            _ => Accepted::Done,
        }
    }

    fn retry_later(&mut self, key: Key, error: io::Error) -> Accepted {
        let now = self.driver.now();
        self.suspend(key, Status::Failing);
        self.failing.push(key);
        self.deadlines.set_no_later_than(DeadlineKind::ListenerRetry, now + RETRY);
        match self.table.get_mut(key) {
            Some(listener) if listener.reported.is_none_or(|reported| now >= reported + REPORT_INTERVAL) => {
                listener.reported = Some(now);
                let place = self.local_addr(key).map_or_else(|_| ListenerId(key).to_string(), |at| at.to_string());
                let hint =
                    if is_out_of_descriptors(&error) { " (clients do not get the last descriptors)" } else { "" };
                let problem = format_args!("cannot accept on {place}{hint}, and will keep trying");
                Accepted::Failed(Error::io(problem, error))
            }
            _ => Accepted::Done,
        }
    }
}
