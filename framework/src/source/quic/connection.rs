//! One QUIC connection. To its owner it is a stream of datagrams, and each of its streams is a stream too.
//!
//! Those streams call in here, so no borrow is held while a stream is called.

use super::Agenda;
use super::connect::Dialer;
use super::info::{Loss, QuicInfo};
use super::keepalive::Keepalive;
use super::listen::Admission;
use super::memory::Memory;
use super::options::{ConnectionSettings, DATAGRAM_BUFFER};
use super::stream::{FAILURE, SUCCESS, Stream, stopped};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::ListenerId;
use crate::base::table::{Index, Key};
use crate::driver::{Origin, Received};
use crate::stream::Session;
use crate::stream::Streams;
use bytes::Bytes;
use quinn_proto::{ConnectionHandle, Dir, SendDatagramError, StreamId, VarInt};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

pub(super) enum Role {
    Server {
        listener: ListenerId,
        admission: Option<Admission>,
    },
    /// It has a dialer until the handshake is over.
    Client(Option<Box<Dialer>>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Handshake {
    UnderWay,
    /// Its owner is yet to get `on_connect`.
    Finished,
    Announced,
}

/// Every connection moves down this list, skipping what does not apply. It may start to during its handshake.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Open,
    /// Its owner has closed it, and its streams are yet to be told.
    Closing {
        is_cut_short: bool,
    },
    /// It waits for the peer to have the output of its streams.
    Flushing,
    Flushed,
    /// Its stream has ended, and the peer is yet to be told.
    Ended {
        is_clean: bool,
    },
    /// It stays until then, to tell the peer again if that was lost.
    Draining(Instant),
}

/// Where a connection's packets come and go.
#[derive(Clone, Copy)]
pub(super) struct Attachment {
    pub endpoint: Key,
    pub handle: ConnectionHandle,
}

#[derive(Default)]
pub(super) struct StreamLists {
    pub open: BTreeMap<StreamId, Rc<Stream>>,
    /// Two-way and one-way streams that have no id yet, by their age.
    pub waiting: [BTreeMap<Key, Rc<Stream>>; 2],
    /// How many of those have had their turn.
    pub opened: [u64; 2],
    /// How many two-way and one-way streams of the peer's have been accepted.
    pub accepted: [u64; 2],
    /// How many of those are open. quinn frees a stream's place sooner, once all of its input has been taken.
    pub peers_open: [u32; 2],
    /// The limit has kept quinn from being asked for more.
    pub is_at_limit: [bool; 2],
}

pub(super) struct Connection {
    pub key: Key,
    pub settings: ConnectionSettings,
    pub role: RefCell<Role>,
    pub handshake: Cell<Handshake>,
    pub stage: Cell<Stage>,
    pub handshake_deadline: Option<Instant>,
    /// Its own stream, from when its owner has it until that ends.
    pub stream: Cell<Option<Key>>,
    /// The same, and after that too.
    pub last_stream: Cell<Option<Key>>,
    pub streams: RefCell<StreamLists>,
    /// `None` during a look-up.
    protocol: RefCell<Option<quinn_proto::Connection>>,
    pub attachment: Cell<Option<Attachment>>,
    /// Kept apart, since they are asked for while quinn's state is borrowed or gone.
    peer: Cell<Option<SocketAddr>>,
    local: Cell<Option<SocketAddr>>,
    pub loss: RefCell<Option<Loss>>,
    /// Its streams have been told of the loss.
    pub has_reported_loss: Cell<bool>,
    pub close_code: RefCell<Option<(VarInt, Bytes)>>,
    /// The code with which the peer has first refused a stream that this end had opened and finished.
    refusal: Cell<Option<VarInt>>,
    pub memory: Memory,
    /// The most unacknowledged output that quinn takes. It is lowered near the memory budget's limit.
    pub send_window: Cell<usize>,
    pub keepalive: Keepalive,
    agenda: Rc<Agenda>,
    /// It is in the agenda.
    pub is_scheduled: Cell<bool>,
    /// It is in the queue of arrivals.
    pub has_arrivals: Cell<bool>,
}

impl Connection {
    pub fn new(key: Key, agenda: &Rc<Agenda>, role: Role, settings: ConnectionSettings, now: Instant) -> Rc<Self> {
        let connection = Self {
            key,
            handshake_deadline: now.checked_add(settings.handshake_timeout),
            send_window: Cell::new(settings.window),
            settings,
            role: RefCell::new(role),
            handshake: Cell::new(Handshake::UnderWay),
            stage: Cell::new(Stage::Open),
            stream: Cell::new(None),
            last_stream: Cell::new(None),
            streams: RefCell::default(),
            protocol: RefCell::new(None),
            attachment: Cell::new(None),
            peer: Cell::new(None),
            local: Cell::new(None),
            loss: RefCell::new(None),
            has_reported_loss: Cell::new(false),
            close_code: RefCell::new(None),
            refusal: Cell::new(None),
            memory: Memory::default(),
            keepalive: Keepalive::new(now),
            agenda: agenda.clone(),
            is_scheduled: Cell::new(false),
            has_arrivals: Cell::new(false),
        };
        connection.schedule();
        Rc::new(connection)
    }

    pub fn begin(
        &self,
        protocol: quinn_proto::Connection,
        endpoint: Key,
        handle: ConnectionHandle,
        socket: SocketAddr,
    ) {
        self.local.set(Some((protocol.local_ip().unwrap_or(socket.ip()), socket.port()).into()));
        self.peer.set(Some(protocol.remote_address()));
        self.protocol.replace(Some(protocol));
        self.attachment.set(Some(Attachment { endpoint, handle }));
        self.schedule();
    }

    pub fn open_as_stream(self: &Rc<Self>, streams: &mut Streams, owner: Index) -> Key {
        let key = super::report::open_session(streams, owner, self.clone());
        self.stream.set(Some(key));
        self.last_stream.set(Some(key));
        key
    }

    /// Has the next flush look at it.
    pub fn schedule(&self) {
        if !self.is_scheduled.replace(true) {
            self.agenda.add_connection(self.key);
        }
    }

    pub fn with_protocol<T>(&self, operation: impl FnOnce(&mut quinn_proto::Connection) -> T) -> Option<T> {
        self.protocol.borrow_mut().as_mut().map(operation)
    }

    /// After a panic in it.
    pub fn drop_protocol(&self) {
        self.protocol.replace(None);
    }

    /// `None` once the handshake is over, either way.
    pub fn with_dialer<T>(&self, operation: impl FnOnce(&mut Dialer) -> T) -> Option<T> {
        match &mut *self.role.borrow_mut() {
            Role::Client(Some(dialer)) if !self.is_lost() && !self.has_ended() => Some(operation(dialer)),
            _ => None,
        }
    }

    pub fn note_peer(&self, peer: SocketAddr) {
        self.peer.set(Some(peer));
    }

    /// Only the first cause counts.
    pub fn lose(&self, loss: Loss) {
        self.loss.borrow_mut().get_or_insert(loss);
        self.schedule();
    }

    pub fn is_lost(&self) -> bool {
        self.loss.borrow().is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.stage.get() > Stage::Flushed
    }

    pub fn error_for_streams(&self) -> Option<io::Error> {
        self.loss.borrow().as_ref().map(Loss::to_stream_error)
    }

    /// Nobody is there to take a client that is still on its way, and the port should be free soon.
    pub fn on_listener_closed(&self) {
        if self.stream.get().is_none() && !self.has_ended() {
            self.close(false);
        }
        self.schedule();
    }

    pub fn is_peers(&self, id: StreamId) -> bool {
        id.initiator().is_server() == matches!(*self.role.borrow(), Role::Client(_))
    }

    pub fn remove_stream(&self, stream: &Stream) {
        let mut lists = self.streams.borrow_mut();
        match stream.id.get() {
            Some(id) => {
                lists.open.remove(&id);
                lists.peers_open[id.dir() as usize] -= u32::from(self.is_peers(id));
            }
            None => lists.waiting.iter_mut().for_each(|waiting| _ = waiting.remove(&stream.key)),
        }
        let has_waiting = !lists.waiting[Dir::Bi as usize].is_empty();
        drop(lists);
        // The peer frees a place only once its reply is acknowledged, which would otherwise wait for 25 ms.
        if has_waiting {
            self.with_protocol(quinn_proto::Connection::ping);
        }
        self.schedule();
    }

    /// The peer has stopped a stream to which nothing more is written. quinn keeps that until it is reset.
    pub fn give_up_output(&self, id: StreamId, code: VarInt) {
        let was_under_way = self.with_protocol(|protocol| protocol.send_stream(id).reset(code).is_ok()) == Some(true);
        // With the code of success the peer may have read all, and only its acknowledgement be late.
        if was_under_way && code != SUCCESS && !self.is_peers(id) {
            self.refusal.update(|first| first.or(Some(code)));
        }
    }

    /// For its close to report, since the stream's owner may have had `on_close` long before.
    pub fn refusal(&self) -> Option<Error> {
        Some(Error::io("the peer has refused a QUIC stream's output", stopped(self.refusal.get()?)))
    }

    pub fn all_streams(&self) -> Vec<Rc<Stream>> {
        let lists = self.streams.borrow();
        lists.open.values().chain(lists.waiting.iter().flat_map(BTreeMap::values)).cloned().collect()
    }

    pub fn has_streams(&self) -> bool {
        let lists = self.streams.borrow();
        !lists.open.is_empty() || lists.waiting.iter().any(|waiting| !waiting.is_empty())
    }

    pub fn has_unacknowledged_streams(&self) -> bool {
        self.with_protocol(|protocol| protocol.streams().send_streams() > 0) == Some(true)
    }

    pub fn has_undelivered_output(&self) -> bool {
        self.unsent() > 0 && self.has_unacknowledged_streams()
    }

    pub fn info(&self) -> Option<QuicInfo> {
        self.with_protocol(QuicInfo::of).filter(|_| self.handshake.get() > Handshake::UnderWay)
    }

    pub fn close_frame(&self, is_clean: bool) -> (VarInt, Bytes) {
        self.close_code.take().unwrap_or((if is_clean { SUCCESS } else { FAILURE }, Bytes::new()))
    }
}

impl Session for Connection {
    fn peer(&self) -> Option<SocketAddr> {
        self.peer.get()
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.local.get().ok_or(io::ErrorKind::NotConnected.into())
    }

    fn receive(&self, received: &mut Received) -> bool {
        if self.handshake.get() < Handshake::Announced {
            return false;
        }
        let datagram = self.with_protocol(|protocol| protocol.datagrams().recv()).flatten();
        self.memory.note_datagram(datagram.as_ref().map(Bytes::len));
        let Some((datagram, from)) = datagram.zip(self.peer()) else { return false };
        received.set(Origin { from, to: None }, &datagram);
        self.schedule();
        true
    }

    fn send(&self, datagram: &[u8]) -> Result<(), Error> {
        let refuse = |kind, problem: &dyn std::fmt::Display| {
            Err(Error::new(kind, format_args!("cannot send a datagram of {} bytes: {problem}", datagram.len())))
        };
        if self.handshake.get() == Handshake::UnderWay {
            return refuse(ErrorKind::Io(io::ErrorKind::NotConnected), &"the connection has had no `on_connect` yet");
        }
        // Its `on_close` says why.
        if self.is_lost() {
            return Ok(());
        }
        self.schedule();
        let sent = self.with_protocol(|protocol| {
            let result = protocol.datagrams().send(self.memory.count_output(datagram.to_vec(), None), false);
            result.map_err(|error| (error, protocol.datagrams().max_size().unwrap_or(0)))
        });
        match sent {
            None | Some(Ok(())) => Ok(()),
            Some(Err((SendDatagramError::TooLarge, limit))) => {
                refuse(ErrorKind::FrameTooLong, &format_args!("it is too large: the limit is {limit} bytes"))
            }
            Some(Err((SendDatagramError::Blocked(_), _))) => {
                refuse(ErrorKind::Overflow, &format_args!("the queue's limit is {DATAGRAM_BUFFER} bytes"))
            }
            Some(Err(_)) => refuse(ErrorKind::Io(io::ErrorKind::Unsupported), &"the peer takes none"),
        }
    }

    fn unsent(&self) -> usize {
        self.memory.output()
    }

    fn finish(&self, is_cut_short: bool) -> io::Result<()> {
        if self.stage.get() == Stage::Flushed {
            return Ok(());
        }
        self.stage.set(self.stage.get().max(Stage::Closing { is_cut_short }));
        self.schedule();
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn close(&self, is_clean: bool) {
        self.stream.set(None);
        self.stage.set(Stage::Ended { is_clean: is_clean && !self.has_undelivered_output() });
        if let Role::Server { admission, .. } = &mut *self.role.borrow_mut() {
            *admission = None;
        }
        self.schedule();
    }
}
